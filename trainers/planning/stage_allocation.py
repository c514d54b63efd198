"""The stages of a run, and the allocation of its budget to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from fidan.common.errors import UserError
from fidan.trainers.config.overrides import RecipeOverrides, StageOverrides, apply_stage_overrides
from fidan.trainers.planning import heuristics
from fidan.trainers.tasks.registry import get_default_stage_kinds

# Fewer steps make a poor learning-rate schedule, so a smaller budget reduces the batch size instead.
MIN_SCALED_STEPS = 32
# The maximum fraction of a run between two checkpoints. `checkpoint_minutes` may shorten the interval.
CHECKPOINT_INTERVAL_RATIO = 0.1
# Keeps a quotient that should be an integer from being truncated to the one below.
ROUNDING_EPSILON = 1e-6
NON_INHERITED_FIELDS = (
    "history",
    "phases",
    "budget_weight",
    "source",
    "embeddings_only",
    "calibration_steps",
)
STEP_DEPENDENT_FIELDS = ("history", "evaluations", "validation_tokens")


@dataclass
class DatasetStats:
    """The sizes of a stage's dataset. `token_count` and `conversation_lengths` count training tokens."""

    token_count: int
    test_bytes: int
    test_token_count: float
    conversation_lengths: list[int]
    min_eval_bytes: int = 2000


def scale_dataset_stats(dataset_stats: list[DatasetStats], scale: float) -> list[DatasetStats]:
    """Multiply each training token count by `scale`. Stages that shared an object still share one."""
    scaled_stats = {
        id(stats): replace(stats, token_count=round(scale * stats.token_count)) for stats in dataset_stats
    }
    return [scaled_stats[id(stats)] for stats in dataset_stats]


def _get_inherited_settings(recipe_stages: Sequence[StageOverrides]) -> StageOverrides:
    """Return the settings of a stage that the recipe lacks.

    They are those of its first stage that is not `grow`, because a recipe's optimizer is tuned for its model.
    """
    templates = (stage for stage in recipe_stages if stage.kind and not stage.task_spec.grows_model)
    return next(templates, StageOverrides()).unset_fields(*NON_INHERITED_FIELDS)


def _select_stages(recipe_stages: Sequence[StageOverrides], default_kind: str) -> list[StageOverrides]:
    """Return the run's stages that train on the same records as `default_kind`. There is at least one."""
    default_stage = StageOverrides(kind=default_kind)
    stages = [
        stage for stage in recipe_stages if stage.kind and stage.record_kind == default_stage.record_kind
    ]
    if not stages:
        return [_get_inherited_settings(recipe_stages) | default_stage]
    # A first stage without a kind is the training that precedes growth.
    if stages[0].task_spec.grows_model and not recipe_stages[0].kind:
        return [default_stage, *stages]
    return stages


def resolve_stages(overrides: RecipeOverrides, record_kinds: list[str]) -> tuple[StageOverrides, ...]:
    """Return the stages of a run on `record_kinds`.

    A recipe's stages are matched to them by `kind` or, if they have none, by position.
    """
    recipe_stages = overrides.stages
    for index, stage in enumerate(recipe_stages):
        if stage.task_spec.grows_model and stage.record_kind not in record_kinds:
            raise UserError(
                f'stages.{index}.kind = "{stage.kind}" continues training on plain text, but data.sources '
                "has none. Add a text source."
            )

    stages: list[StageOverrides] = []
    for record_kind, default_kind in get_default_stage_kinds().items():
        if record_kind in record_kinds:
            stages += _select_stages(recipe_stages, default_kind)

    stage_count = len(stages)
    empty_stage = StageOverrides()
    has_unmatched_stage = any(
        stage != empty_stage and not stage.kind for stage in recipe_stages[stage_count:]
    )
    if len(overrides.run_stages) > stage_count or has_unmatched_stage:
        noun = "stages" if stage_count > 1 else "stage"
        raise UserError(
            f"This run has {stage_count} {noun}, indexed from 0, so there is no stages.{stage_count} to set. "
            f"To add a stage that grows the model, also set stages.{stage_count}.kind=grow."
        )

    positional_stages = [empty_stage if stage.kind else stage for stage in recipe_stages[:stage_count]]
    stage_pairs = zip_longest(stages, positional_stages, fillvalue=empty_stage)
    return apply_stage_overrides([stage | settings for stage, settings in stage_pairs], overrides.run_stages)


def find_stages_with_same_data(stages: Sequence[StageOverrides], stage_index: int) -> list[int]:
    """Return the indices of the stages that train on the same record kind as `stage_index`, including it."""
    record_kind = stages[stage_index].record_kind
    return [index for index, stage in enumerate(stages) if stage.record_kind == record_kind]


def compute_token_ratios(
    token_budget: float, stages: Sequence[StageOverrides], dataset_stats: list[DatasetStats]
) -> list[float]:
    """Return each stage's fraction of `token_budget`.

    If all stages have `steps`, their proportions are kept. Otherwise fine-tuning gets the few epochs that it
    can use, and pretraining gets the rest.
    """
    if all(stage.steps for stage in stages):
        sequence_counts = [stage.step_count * stage.batch_size for stage in stages]
        return [sequence_count / sum(sequence_counts) for sequence_count in sequence_counts]

    finetuning_tokens = heuristics.FINETUNING_EPOCHS * dataset_stats[-1].token_count
    finetuning_ratio = min(finetuning_tokens / token_budget, heuristics.MAX_FINETUNING_BUDGET_RATIO)
    weights = [stage.budget_weight or 1 for stage in stages]
    token_ratios = []
    for stage_index, weight in enumerate(weights):
        group = find_stages_with_same_data(stages, stage_index)
        if len(group) == len(stages):
            group_ratio = 1.0
        elif 0 in group:
            group_ratio = 1 - finetuning_ratio
        else:
            group_ratio = finetuning_ratio
        token_ratios.append(group_ratio * weight / sum(weights[index] for index in group))
    return token_ratios


def allocate_steps(step_budget: int, token_ratios: list[float]) -> list[int]:
    """Divide `step_budget` between the stages, at least one step each."""
    step_counts = []
    remaining_steps = step_budget
    for stage_index, token_ratio in enumerate(token_ratios[:-1]):
        later_stage_count = len(token_ratios) - 1 - stage_index
        step_count = min(max(int(token_ratio * step_budget), 1), remaining_steps - later_stage_count)
        step_counts.append(step_count)
        remaining_steps -= step_count
    return [*step_counts, remaining_steps]


def resize_to_step_count(stage: StageOverrides, step_count: int) -> StageOverrides:
    """Return `stage` with `step_count` steps. Settings that depend on its old count are scaled or dropped."""
    if stage.steps:
        stage = stage.unset_fields(*STEP_DEPENDENT_FIELDS)
        if stage.warmup_steps:
            stage |= StageOverrides(warmup_steps=round(stage.warmup_steps * step_count / stage.step_count))
    return stage | StageOverrides(steps=step_count)


def resize_to_sequence_count(stage: StageOverrides, sequence_count: float) -> StageOverrides:
    """Return `stage` with enough steps to train on `sequence_count` sequences."""
    if stage.steps:
        max_batch_size = max(int(sequence_count / MIN_SCALED_STEPS), 1)
        micro_batch_size = min(stage.micro_batch_size or 1, max_batch_size)
        accumulation_steps = min(stage.gradient_accumulation_steps or 1, max_batch_size // micro_batch_size)
        stage |= StageOverrides(
            micro_batch_size=micro_batch_size, gradient_accumulation_steps=accumulation_steps
        )
    step_count = max(math.ceil(sequence_count / stage.batch_size), 1)
    return resize_to_step_count(stage, step_count)


def add_checkpoint_intervals(
    stages: Sequence[StageOverrides], flops_per_token: list[float]
) -> list[StageOverrides]:
    """Return `stages` with a default `checkpoint_steps` that spans the same FLOPs in each of them."""
    # Proportional to the FLOPs of a step, since all stages have the same context length.
    step_costs = [stage.batch_size * flops for stage, flops in zip(stages, flops_per_token, strict=True)]
    total_cost = sum(stage.step_count * cost for stage, cost in zip(stages, step_costs, strict=True))
    interval_cost = CHECKPOINT_INTERVAL_RATIO * total_cost
    return [
        StageOverrides(checkpoint_steps=max(int(interval_cost / step_cost + ROUNDING_EPSILON), 1)) | stage
        for stage, step_cost in zip(stages, step_costs, strict=True)
    ]
