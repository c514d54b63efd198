"""The shared benchmark harness: subprocess measurement, in-process timing and Markdown table rows."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
NEWS_PATH = DATA_DIRECTORY / "tr_news_ttc3600.jsonl"
SMALL_NEWS_PATH = DATA_DIRECTORY / "tr_news_newscat.jsonl"
SHAKESPEARE_PATH = DATA_DIRECTORY / "tinyshakespeare.txt"
# Makes `fidan train` evaluate the entire test split.
FULL_EVALUATION_OPTION = f"--set=max_eval_bytes={2**40}"

POLL_INTERVAL_SECONDS = 0.1
MAX_ERROR_CHARACTERS = 3000
WARMUP_STEP_COUNT = 2


@dataclass
class Measurement:
    """The wall-clock time, peak memory and stdout of one process."""

    seconds: float
    # Resident set size, summed over the process and its descendants.
    peak_gigabytes: float
    stdout: str

    @property
    def result(self) -> Any:
        """The last line of stdout, parsed as JSON."""
        return json.loads(self.stdout.splitlines()[-1])


def measure_process(*arguments: object, python: str = sys.executable) -> Measurement:
    """Run `python` with `arguments`. Raise `SubprocessError` with the tail of stderr if it fails."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as stdout, tempfile.TemporaryFile() as stderr:
        peak_bytes = 0
        start_time = time.perf_counter()
        process = psutil.Popen([python, *map(str, arguments)], stdout=stdout, stderr=stderr)
        while process.poll() is None:
            with suppress(psutil.Error, psutil.TimeoutExpired):
                process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
                process.wait(POLL_INTERVAL_SECONDS)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if process.wait() != 0:
            raise subprocess.SubprocessError(stderr.read().decode()[-MAX_ERROR_CHARACTERS:])
        return Measurement(seconds, peak_bytes / 1e9, stdout.read())


def measure_module(module: str, *arguments: object, python: str = sys.executable) -> Measurement:
    """Measure `python -m module arguments`."""
    return measure_process("-m", module, *arguments, python=python)


def measure_fidan(*arguments: object) -> Measurement:
    """Measure one `fidan` command."""
    return measure_module("fidan", *arguments)


def measure_training(data: Path | str, *options: object) -> Measurement:
    """Measure `fidan train --json` on `data`, with a temporary run directory."""
    with tempfile.TemporaryDirectory() as run_directory:
        return measure_fidan("train", data, "--out", run_directory, "--json", *options)


def time_call(function: Callable[..., object], *arguments: object) -> float:
    """Return the wall-clock seconds of `function(*arguments)`."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def time_steps(run_step: Callable[[int], object], step_count: int) -> tuple[float, float]:
    """Time `step_count` calls of `run_step(step)`. Return the first time and the median after warmup."""
    durations = [time_call(run_step, step) for step in range(step_count)]
    return durations[0], statistics.median(durations[WARMUP_STEP_COUNT:])


def print_row(*cells: object) -> None:
    """Print one Markdown table row, with floats rounded to 4 significant digits."""
    texts = [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)
