"""The training speed beside one busy process, relative to that on an idle machine."""

import json
import subprocess
import sys
from pathlib import Path

import typer

from benchmarks.harness import SMALL_NEWS_PATH, measure_training

# The model that the planner chooses for three minutes on a few megabytes.
MODEL_SETTINGS = ("model.num_hidden_layers=3", "model.hidden_size=96", "model.context_length=256")


def measure_tokens_per_second(data: Path, tokens: int) -> float:
    options = (f"--set={setting}" for setting in MODEL_SETTINGS)
    totals = measure_training(data, "--tokens", tokens, *options).result["train"]
    return totals["tokens"] / totals["seconds"]


def main(data: Path = SMALL_NEWS_PATH, tokens: int = 200_000) -> None:
    """Train on --tokens of --data twice, the second time beside a process that loops."""
    idle_speed = measure_tokens_per_second(data, tokens)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            busy_speed = measure_tokens_per_second(data, tokens)
        finally:
            busy_process.kill()
    speeds = {"idle_tokens_per_second": idle_speed, "busy_tokens_per_second": busy_speed}
    print(json.dumps(speeds | {"ratio": busy_speed / idle_speed}))


if __name__ == "__main__":
    typer.run(main)
