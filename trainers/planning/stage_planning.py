"""The length of each stage, from the token count of the run."""

import math
from dataclasses import dataclass, replace

from fidan.trainers.config.overrides import StageOverrides
from fidan.trainers.planning import heuristics
from fidan.trainers.planning.hyperparameters import plan_batch_size, plan_hyperparameters
from fidan.trainers.planning.model_planning import estimate_training_flops_per_token, get_stage_models
from fidan.trainers.planning.planned_model import PlannedModel
from fidan.trainers.planning.request import PlanRequest
from fidan.trainers.planning.stage_allocation import (
    DatasetStats,
    add_checkpoint_intervals,
    allocate_steps,
    compute_token_ratios,
    find_stages_with_same_data,
    resize_to_sequence_count,
    resize_to_step_count,
)


@dataclass(frozen=True, kw_only=True)
class PlannedStage:
    """The complete settings of a stage, and the values that a plan reports about it.

    Attributes:
        time_ratio: The stage's fraction of the training time.
        max_steps: The step count at which the stage ends early under a time budget.
    """

    settings: StageOverrides
    epochs: float
    time_ratio: float
    max_steps: int


def _get_max_epochs(request: PlanRequest, stage_index: int) -> float:
    """Return the number of epochs at which a time-budgeted stage ends early."""
    stage = request.stages[stage_index]
    overfits_quickly = request.is_finetuning(stage_index) and (
        stage.task_spec.overfits_quickly or request.is_third_party
    )
    if overfits_quickly and stage.steps is None:
        return heuristics.FINETUNING_EPOCHS
    return heuristics.MAX_EPOCHS


def plan_stages(
    request: PlanRequest,
    model: PlannedModel,
    dataset_stats: list[DatasetStats],
    token_count: float,
    is_time_budgeted: bool,
) -> list[PlannedStage]:
    """Return the stages for a total of `token_count` tokens.

    Under a time budget, `token_count` is what `model` could train on before any growth.
    """
    budget = request.budget
    has_budget = is_time_budgeted or bool(budget)
    flops_per_token = [
        estimate_training_flops_per_token(request, grown) for grown in get_stage_models(request, model)
    ]
    token_ratios = compute_token_ratios(token_count, request.stages, dataset_stats)
    stage_costs = [ratio * flops for ratio, flops in zip(token_ratios, flops_per_token, strict=True)]
    if is_time_budgeted:
        token_count *= estimate_training_flops_per_token(request, model) / sum(stage_costs)
    step_counts = allocate_steps(budget.steps, token_ratios) if budget.steps else None

    planned_stages = []
    for index, (stage, stats) in enumerate(zip(request.stages, dataset_stats, strict=True)):
        group = find_stages_with_same_data(request.stages, index)
        schedule_ratio = token_ratios[index] / sum(token_ratios[other_index] for other_index in group)
        max_tokens = schedule_ratio * _get_max_epochs(request, index) * stats.token_count
        if budget.epochs or not (has_budget or stage.steps):
            schedule_epochs = budget.epochs or heuristics.FINETUNING_EPOCHS
            target_tokens = schedule_ratio * schedule_epochs * stats.token_count
        elif is_time_budgeted:
            target_tokens = min(token_ratios[index] * token_count, max_tokens)
        else:
            target_tokens = token_ratios[index] * token_count

        stage = plan_batch_size(request, model, stage, target_tokens / schedule_ratio)
        if step_counts:
            stage = resize_to_step_count(stage, step_counts[index])
        elif has_budget or not stage.steps:
            stage = resize_to_sequence_count(stage, target_tokens / model.context_length)

        tokens_per_step = stage.batch_size * model.context_length
        epochs = stage.step_count * tokens_per_step / stats.token_count
        schedule_tokens = stage.step_count * tokens_per_step / schedule_ratio
        schedule_ratio *= schedule_tokens / (schedule_tokens + request.get_prior_tokens(index))
        planned_stages.append(
            PlannedStage(
                settings=plan_hyperparameters(request, model, stage, index, epochs, schedule_ratio),
                epochs=epochs,
                time_ratio=stage_costs[index] / sum(stage_costs),
                max_steps=math.ceil(max_tokens / tokens_per_step),
            )
        )

    if is_time_budgeted:
        return planned_stages
    stages = add_checkpoint_intervals([planned.settings for planned in planned_stages], flops_per_token)
    return [replace(planned, settings=stage) for planned, stage in zip(planned_stages, stages, strict=True)]
