"""`fidan train --from` compared with other ways to spend the same minutes, on the same base and splits."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import PreTrainedModel, PreTrainedTokenizerFast

import fidan
from benchmarks.adaptation.baselines import CONTEXT_LENGTH, LEARNING_RATES, Baseline
from benchmarks.adaptation.corpora import score_records, write_sample, write_texts
from fidan.corpus.prepared_corpus import Corpus
from fidan.models.loading import ModelLoader, get_eval_context_length

# The options of `fidan train` for each system, where BASE stands for the base model.
FIDAN_OPTIONS = {
    "planned": ["--from", "BASE"],
    "own_tokenizer": ["--from", "BASE", "--set", "transfer.method=keep"],
    "extended": ["--from", "BASE", "--set", "transfer.method=extend"],
    "pruned": ["--from", "BASE", "--set", "transfer.method=keep", "--set", "transfer.prune=true"],
    "lora": ["--from", "BASE", "--lora"],
    "scratch": [],
    "version_0_1": ["--from", "BASE"],
}
GENERATED_TOKENS = 64
PROMPT_CHARACTERS = 100
# The test bytes that a run scores itself. The comparison scores its model again, outside the budget.
RUN_TEST_BYTES = 4000


@dataclass(frozen=True)
class Comparison:
    """The inputs that all systems share. `corpus` holds the splits."""

    base: str
    corpus: Corpus
    scored_bytes: int
    device: str
    other_python: str | None

    def score_model(self, tokenizer: PreTrainedTokenizerFast, model: PreTrainedModel) -> dict[str, float]:
        context_length = min(CONTEXT_LENGTH, get_eval_context_length(model))
        return {
            split: score_records(
                model, tokenizer, self.corpus.iter_records(split), context_length, self.scored_bytes
            )
            for split in ("validation", "test")
        }

    def _measure_generation(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> float:
        """Return the characters per second that `model` samples after the start of a validation text."""
        prompt = next(self.corpus.iter_records("validation")).text[:PROMPT_CHARACTERS]
        inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
        torch.manual_seed(0)
        start_time = time.perf_counter()
        output_ids = model.generate(
            **inputs, do_sample=True, min_new_tokens=GENERATED_TOKENS, max_new_tokens=GENERATED_TOKENS
        )
        text = tokenizer.decode(output_ids[0, inputs.input_ids.shape[1] :])
        return len(text) / (time.perf_counter() - start_time)

    def measure_model(self, name: str | Path) -> dict[str, float]:
        loader = ModelLoader(name, device=torch.device(self.device))
        model = loader.load_on_device()
        tokenizer = loader.load_tokenizer()
        scores = self.score_model(tokenizer, model)
        return scores | {"characters_per_second": self._measure_generation(model, tokenizer)}

    def _write_split(self, split: str, directory: Path) -> Path:
        texts = (record.text for record in self.corpus.iter_records(split))
        return write_texts(directory / f"{split}.jsonl", texts)

    def run_fidan(self, system: str, minutes: float) -> dict[str, object]:
        """Run `fidan train` in a new process, so that its seconds include all overhead."""
        options = [self.base if option == "BASE" else option for option in FIDAN_OPTIONS[system]]
        python = sys.executable
        environment = dict(os.environ)
        limit_key = "max_eval_bytes"
        if system == "version_0_1":
            if not self.other_python:
                raise typer.BadParameter("version_0_1 needs --other-python.")
            python = self.other_python
            environment.pop("PYTHONPATH", None)
            limit_key = "scored_bytes"
        else:
            options += ["--device", self.device]
        with tempfile.TemporaryDirectory() as directory:
            train, validation, test = (
                self._write_split(split, Path(directory)) for split in ("train", "validation", "test")
            )
            run_directory = Path(directory, "run")
            options += ["--validation", validation, "--test", test, "--out", run_directory, "--json"]
            # A supplied test split would otherwise be scored in full, within the budget.
            options += ["--minutes", str(minutes), "--set", f"{limit_key}={RUN_TEST_BYTES}"]
            start_time = time.perf_counter()
            command = [python, "-m", "fidan", "train", train, *options]
            output = subprocess.run(
                command, stdout=subprocess.PIPE, check=True, cwd=directory, env=environment
            )
            seconds = time.perf_counter() - start_time
            result = json.loads(output.stdout)
            return {
                "seconds": seconds,
                "step_seconds": result["train"]["seconds"],
                "tokens": result["train"]["tokens"],
                "transfer": (result["base"] or {}).get("transfer"),
                **self.measure_model(run_directory),
            }

    def run_baseline(self, system: str, minutes: float) -> dict[str, float]:
        baseline = Baseline(system, self.base, self.corpus, self.device)
        # Trainer prints its totals.
        with redirect_stdout(sys.stderr):
            return baseline.find_best_point(60 * minutes, partial(self.score_model, baseline.tokenizer))


def main(
    base: str,
    text: str,
    systems: list[str],
    minutes: float = 20,
    kilobytes: int = 400,
    scored_bytes: int = 20_000,
    device: str = "cpu",
    other_python: Annotated[str | None, typer.Option(help="A Python that has fidan 0.1.0.")] = None,
) -> None:
    """Train each of SYSTEMS on TEXT for --minutes, and print one line of JSON for each.

    The systems are untrained, planned, own_tokenizer, extended, pruned, lora, scratch, version_0_1, trainer
    and sft_lora. The last two train once for each of three learning rates, and report their best point on the
    validation split. SYSTEM@MINUTES gives one system another budget. TEXT is as for the sweep.
    """
    with tempfile.TemporaryDirectory() as directory:
        corpus_directory = Path(directory, "corpus")
        fidan.prepare(write_sample(text, kilobytes, Path(directory)), out=corpus_directory, quiet=True)
        comparison = Comparison(base, Corpus(corpus_directory), scored_bytes, device, other_python)
        for entry in systems:
            system, _, minutes_text = entry.partition("@")
            budget = float(minutes_text or minutes)
            if system == "untrained":
                result = comparison.measure_model(base)
            elif system in LEARNING_RATES:
                result = comparison.run_baseline(system, budget)
            else:
                result = comparison.run_fidan(system, budget)
            header = {"base": base, "text": text, "kilobytes": kilobytes, "system": system, "minutes": budget}
            print(json.dumps(header | result), flush=True)


if __name__ == "__main__":
    typer.run(main)
