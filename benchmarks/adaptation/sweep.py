"""Short runs from a pretrained model at equal FLOPs, in one process, scored on the validation split only."""

import itertools
import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import typer

from benchmarks.adaptation.corpora import score_records, write_sample
from fidan.common.progress_reporter import ProgressReporter
from fidan.pipeline.overrides import gather_overrides
from fidan.pipeline.run_context import RunContext
from fidan.pipeline.run_state import RunState
from fidan.pipeline.setup import plan_run
from fidan.pipeline.stage_runner import StageRunner
from fidan.trainers.checkpoint_manager import CheckpointManager
from fidan.trainers.config.parser import parse_assignment
from fidan.trainers.data.base import StageData
from fidan.trainers.distributed import DistributedContext
from fidan.trainers.model_setup.trainable_model import TrainableModel
from fidan.trainers.planning.budget import Budget
from fidan.trainers.planning.heuristics import estimate_flops_per_token
from fidan.trainers.planning.planned_model import PlannedModel

EXTEND = "transfer.method=extend"
# Each variant is a comma-separated list of recipe settings. The empty one is the planner's recipe.
SWEEPS = {
    "method": [
        "transfer.method=keep",
        "transfer.method=keep,transfer.prune=true",
        *(f"{EXTEND},transfer.new_token_count={count}" for count in (256, 1024, 4096)),
        "transfer.method=replace,transfer.new_token_count=4096",
    ],
    "init": [f"{EXTEND},transfer.embedding_init={name}" for name in ("mean", "calibrated")],
    "lr": [f"stages.0.adam_lr={lr}" for lr in (1e-4, 2e-4, 4e-4, 8e-4, 1.6e-3)],
    "embedding_lr": [f"stages.0.embedding_lr={lr}" for lr in (4e-4, 1.5e-3, 5e-3, 1.5e-2)],
    "lora": [f"tuning=lora,stages.0.adam_lr={lr}" for lr in (3e-4, 1e-3, 3e-3)],
    "batch": [f"stages.0.micro_batch_size={size}" for size in (1, 2, 4)],
    "warmup": [
        f"{EXTEND},stages.0.kind=pretrain,stages.1.kind=pretrain,stages.0.embeddings_only=true,"
        f"stages.0.budget_weight={weight}"
        for weight in (0.1, 0.3)
    ],
    "muon": [f"stages.0.optimizer=muon,stages.0.adam_lr=1e-3,stages.0.muon_lr={lr}" for lr in (2e-3, 6e-3)],
    "softmax": [
        f"transfer.prune=false,stages.0.sampled_softmax_negatives={count}" for count in (0, 2048, 8192)
    ],
}
# Only the final weights are scored, so the trainer's own validation and checkpoints are minimal.
FIXED_STAGE_SETTINGS = {"evaluations": 1, "validation_tokens": 256, "checkpoint_steps": 10**9}


@dataclass(frozen=True)
class Sweep:
    """The inputs that all runs of a sweep share. `base_tokens` is the budget at the base's vocabulary."""

    base: str
    data: Path
    base_tokens: int
    validation_bytes: int
    device: str

    def _plan(self, settings: dict[str, object], token_count: int) -> RunContext:
        overrides = gather_overrides(self.data, start_from=self.base, settings=settings)
        corpus_directory = self.data.with_name("corpus")
        budget = Budget(tokens=token_count)
        reporter = ProgressReporter(quiet=True)
        return plan_run(overrides, budget, corpus_directory, time.monotonic(), self.device, False, reporter)

    def plan_at_equal_flops(self, settings: dict[str, object]) -> RunContext:
        """Plan a run whose vocabulary size, if it is smaller than the base's, pays for more tokens."""
        context = self._plan(settings, self.base_tokens)
        recipe = context.plan.recipe
        base_vocab_size = context.pretrained.text_config.vocab_size
        base_flops, flops = (
            estimate_flops_per_token(PlannedModel.from_config(recipe.model, vocab_size))
            for vocab_size in (base_vocab_size, context.vocab_size)
        )
        settings = settings | {f"transfer.{key}": value for key, value in recipe.transfer}
        for index in range(len(recipe.stages)):
            settings |= {f"stages.{index}.{key}": value for key, value in FIXED_STAGE_SETTINGS.items()}
        return self._plan(settings, round(self.base_tokens * base_flops / flops))

    def run_variant(self, variant: str) -> dict[str, object]:
        """Train with the settings of `variant`, and return the recipe's main values and the results."""
        context = self.plan_at_equal_flops(dict(map(parse_assignment, filter(None, variant.split(",")))))
        recipe = context.plan.recipe
        distributed = DistributedContext.from_environment(self.device)
        trainable_model = TrainableModel(
            recipe, context.vocab_size, context.pretrained, distributed.device, context.new_token_ids
        )
        # The trainer keeps the weights of the lowest validation loss, which must be the final ones here.
        decreasing_losses = ((-index, 1) for index in itertools.count())
        with (
            tempfile.TemporaryDirectory() as directory,
            patch.object(StageData, "compute_validation_loss", side_effect=decreasing_losses),
        ):
            runner = StageRunner(
                context,
                trainable_model,
                CheckpointManager(Path(directory), distributed),
                RunState(Path(directory), context.plan, time.monotonic(), {}),
                ProgressReporter(quiet=True),
            )
            stages = list(runner.run_stages(None))
        bits_per_byte = score_records(
            trainable_model.get_eval_model(),
            context.tokenizer,
            context.corpus.iter_records("validation"),
            recipe.model.context_length,
            self.validation_bytes,
        )
        return {
            "variant": variant,
            "validation_bits_per_byte": round(bits_per_byte, 4),
            "transfer": recipe.transfer.model_dump(),
            "vocab_size": context.vocab_size,
            "adam_lr": recipe.stages[-1].adam_lr,
            "embedding_lr": recipe.stages[-1].embedding_lr,
            **{key: round(sum(stage[key] for stage in stages), 1) for key in ("steps", "tokens", "seconds")},
        }


def main(
    base: str,
    text: str,
    variants: list[str],
    tokens: int = 80_000,
    kilobytes: int = 400,
    validation_bytes: int = 20_000,
    common: Annotated[str, typer.Option(help="Settings that every variant starts from.")] = "",
    device: str = "cpu",
) -> None:
    """Train BASE on TEXT once for each of VARIANTS, and print one line of JSON for each.

    TEXT is turkish, uzbek, cyrillic, greek, georgian, korean or a JSON Lines file. A variant is a
    comma-separated list of settings, "" for the planner's recipe, or the name of a list of variants: method,
    init, lr, embedding_lr, lora, batch, warmup, muon or softmax.
    """
    with tempfile.TemporaryDirectory() as directory:
        sweep = Sweep(base, write_sample(text, kilobytes, Path(directory)), tokens, validation_bytes, device)
        for name in variants:
            for variant in SWEEPS.get(name, [name]):
                result = sweep.run_variant(f"{common},{variant}".strip(","))
                print(json.dumps({"base": base, "text": text, "budget": tokens, **result}), flush=True)


if __name__ == "__main__":
    typer.run(main)
