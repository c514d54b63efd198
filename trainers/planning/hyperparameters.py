"""The defaults of one stage: its batch size, optimizer and validation."""

import math

from fidan.common.errors import UserError
from fidan.trainers.config.overrides import StageOverrides
from fidan.trainers.hardware import OUT_OF_MEMORY_MESSAGE
from fidan.trainers.planning import eval_budget, gpu_heuristics, heuristics
from fidan.trainers.planning.model_planning import estimate_training_flops_per_token
from fidan.trainers.planning.planned_model import PlannedModel
from fidan.trainers.planning.request import PlanRequest
from fidan.trainers.planning.stage_allocation import find_stages_with_same_data

MAX_TOKENS_PER_STEP = 2**26
STEPS_PER_EVALUATION = 250
FINETUNING_EVALUATIONS_PER_EPOCH = 2
# The number of points that make a validation curve readable.
MIN_CURVE_EVALUATIONS = 5
MAX_EVALUATIONS = 10
# In a shorter stage the EMA spans one or two updates, which is not worth a large model's extra validation.
MIN_THIRD_PARTY_EMA_STEPS = 160


def plan_batch_size(
    request: PlanRequest, model: PlannedModel, stage: StageOverrides, token_count: float
) -> StageOverrides:
    """Return `stage` with a default batch size for a schedule of `token_count` tokens."""
    # Fine-tuning needs more steps than training from scratch on as many tokens.
    if request.is_cuda and not request.pretrained:
        batch_tokens = gpu_heuristics.choose_batch_tokens(token_count)
    else:
        batch_tokens = heuristics.choose_batch_tokens(token_count)
    target_size = batch_tokens / model.context_length
    # A multiple of a large power of two can be split into equal micro-batches of many sizes.
    multiple = 2 ** max(int(math.log2(target_size)) - 1, 1) if request.is_cuda else 2
    batch_size = max(round(target_size / multiple), 1) * multiple
    stage = StageOverrides(micro_batch_size=batch_size, gradient_accumulation_steps=1) | stage
    if stage.batch_size * model.context_length > MAX_TOKENS_PER_STEP:
        raise UserError(OUT_OF_MEMORY_MESSAGE)
    return stage


def _plan_optimizer(
    request: PlanRequest,
    model: PlannedModel,
    stage: StageOverrides,
    is_finetuning: bool,
    epochs: float,
    schedule_ratio: float,
) -> StageOverrides:
    """Return the optimizer of `stage`, and the settings that depend on it."""
    uses_adapters = request.overrides.uses_adapters
    # Muon suits weights that Muon has trained. Third-party models and adapters use AdamW.
    optimizer = stage.optimizer or ("adamw" if uses_adapters or request.is_third_party else "muon")
    if optimizer.startswith("adamw"):
        settings = heuristics.choose_adamw_settings(
            model.hidden_size, stage.step_count, is_finetuning, uses_adapters
        )
        if request.is_third_party and stage.step_count < MIN_THIRD_PARTY_EMA_STEPS:
            settings |= StageOverrides(ema_window_ratio=0)
        return settings | StageOverrides(optimizer=optimizer)

    uses_char_ngrams = request.uses_char_ngrams and not stage.task_spec.converts_model
    schedule_epochs = epochs / schedule_ratio
    schedule_steps = round(stage.step_count / schedule_ratio)
    settings = heuristics.choose_muon_settings(
        model.hidden_size, schedule_epochs, schedule_steps, is_finetuning, uses_char_ngrams
    )
    if request.is_cuda:
        settings |= gpu_heuristics.scale_muon_settings(settings, stage.batch_size * model.context_length)
    negative_count = 0
    if uses_char_ngrams and request.uses_sampled_softmax:
        negative_count = heuristics.choose_negative_count(model.vocab_size)
    if uses_char_ngrams and stage.task_spec.has_token_stream:
        settings |= heuristics.choose_bpe_dropout(schedule_epochs)
    return settings | StageOverrides(optimizer=optimizer, sampled_softmax_negatives=negative_count)


def _plan_validation(
    request: PlanRequest, model: PlannedModel, stage: StageOverrides, is_finetuning: bool, epochs: float
) -> StageOverrides:
    """Return the number of evaluations of `stage`, and their size."""
    token_count = stage.step_count * stage.batch_size * model.context_length
    stage_flops = token_count * estimate_training_flops_per_token(request, model)
    # Validation uses the full softmax.
    flops_per_token = heuristics.estimate_flops_per_token(model)
    affordable_count = eval_budget.count_affordable_validations(stage_flops, flops_per_token)
    evaluation_count = max(
        stage.step_count // STEPS_PER_EVALUATION, min(affordable_count, MIN_CURVE_EVALUATIONS), 1
    )
    if is_finetuning:
        evaluation_count = max(evaluation_count, round(FINETUNING_EVALUATIONS_PER_EPOCH * epochs))
    evaluation_count = min(evaluation_count, MAX_EVALUATIONS, stage.step_count)
    validation_tokens = eval_budget.choose_validation_tokens(stage_flops, flops_per_token, evaluation_count)
    return StageOverrides(evaluations=evaluation_count, validation_tokens=validation_tokens)


def plan_hyperparameters(
    request: PlanRequest,
    model: PlannedModel,
    stage: StageOverrides,
    stage_index: int,
    epochs: float,
    schedule_ratio: float,
) -> StageOverrides:
    """Return `stage`, which has its step count and batch size, with defaults for its other settings.

    Stages on the same data, and any runs that they continue, share one learning-rate schedule, of which this
    is the fraction `schedule_ratio`. Only the last of them decays.
    """
    is_finetuning = request.is_finetuning(stage_index)
    ends_schedule = stage_index == find_stages_with_same_data(request.stages, stage_index)[-1]
    lr_decay_ratio = min(heuristics.LR_DECAY_RATIO / schedule_ratio, 1) if ends_schedule else 0
    is_calibrated = (
        request.uses_char_ngrams
        and stage.task_spec.has_token_stream
        and stage_index == len(request.stages) - 1
        and epochs / schedule_ratio > heuristics.LONG_RUN_EPOCHS
    )
    return (
        _plan_optimizer(request, model, stage, is_finetuning, epochs, schedule_ratio)
        | _plan_validation(request, model, stage, is_finetuning, epochs)
        | StageOverrides(lr_decay_ratio=lr_decay_ratio)
        | StageOverrides(calibration_steps=heuristics.CALIBRATION_STEPS if is_calibrated else 0)
        | stage
    )
