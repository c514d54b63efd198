"""The planner: derives a recipe from a request, its compute budget and the dataset statistics.

The tokenizer is planned first, because the tokens cannot be counted without it. Neither function measures
anything: `resolve_request` and `estimate_compute_budget` do that, through the profiler that they are given.
"""

from dataclasses import replace

from fidan.corpus.config import TokenizerConfig
from fidan.trainers.config.overrides import RecipeOverrides
from fidan.trainers.config.recipe import Recipe
from fidan.trainers.config.validation import build_recipe, validate_config
from fidan.trainers.planning import eval_budget, heuristics
from fidan.trainers.planning.budget import Plan
from fidan.trainers.planning.compute_budget import ComputeBudget, estimate_token_count, get_compile_cost
from fidan.trainers.planning.memory_estimate import fit_stages_to_memory
from fidan.trainers.planning.model_planning import (
    estimate_training_flops_per_token,
    plan_context_length,
    plan_model,
)
from fidan.trainers.planning.planned_model import PlannedModel
from fidan.trainers.planning.request import PlanRequest
from fidan.trainers.planning.stage_allocation import (
    CHECKPOINT_INTERVAL_RATIO,
    DatasetStats,
    find_stages_with_same_data,
)
from fidan.trainers.planning.stage_planning import PlannedStage, plan_stages

# A third-party model's checkpoint takes seconds to write.
MIN_THIRD_PARTY_CHECKPOINT_MINUTES = 2


def plan_tokenizer(request: PlanRequest, compute: ComputeBudget) -> TokenizerConfig:
    """Return the tokenizer settings of `request`, with a default `vocab_size` for `compute`."""
    tokenizer = plan_model(request, compute.flops).to_overrides().tokenizer | request.overrides.tokenizer
    return validate_config(TokenizerConfig, tokenizer.to_dict(), "tokenizer")


def _plan_max_eval_bytes(
    request: PlanRequest, compute: ComputeBudget, model: PlannedModel, dataset_stats: list[DatasetStats]
) -> int | None:
    if compute.time_budget:
        tokens_per_second = compute.eval_flops_per_second / estimate_training_flops_per_token(request, model)
        token_budget = eval_budget.get_test_tokens_for_minutes(compute.time_budget.minutes, tokens_per_second)
    else:
        flops_per_token = heuristics.estimate_flops_per_token(model)
        token_budget = eval_budget.get_test_tokens_for_flops(compute.flops, flops_per_token)
    return eval_budget.choose_max_eval_bytes(dataset_stats, bool(request.pretrained), token_budget)


def _plan_checkpoint_minutes(request: PlanRequest, budget_minutes: float) -> float:
    interval_minutes = round(CHECKPOINT_INTERVAL_RATIO * budget_minutes, 6)
    if request.is_third_party:
        interval_minutes = max(interval_minutes, MIN_THIRD_PARTY_CHECKPOINT_MINUTES)
    return min(interval_minutes, Recipe.model_fields["checkpoint_minutes"].default)


def _build_planned_recipe(
    request: PlanRequest,
    compute: ComputeBudget,
    overrides: RecipeOverrides,
    stages: list[PlannedStage],
    prior_epochs: float,
) -> Recipe:
    """Return the recipe of `overrides` and `stages`, with the model settings that depend on the epochs."""
    stage_indices = find_stages_with_same_data(request.stages, 0)
    epochs = prior_epochs + sum(stages[index].epochs for index in stage_indices)
    regularization = heuristics.choose_regularization(epochs, overrides.model.get_family())
    defaults = RecipeOverrides(model=regularization, stages=tuple(stage.settings for stage in stages))
    recipe = build_recipe(defaults | overrides)

    can_use_induction_heads = request.uses_char_ngrams and recipe.model.supports_induction_heads
    if overrides.model.induction_heads or request.pretrained or not can_use_induction_heads:
        return recipe
    induction_heads = heuristics.choose_induction_heads(
        compute.flops, request.corpus_bytes, epochs, recipe.model
    )
    model_config = recipe.model.model_copy(update={"induction_heads": induction_heads})
    return recipe.model_copy(update={"model": model_config})


def plan_recipe(
    request: PlanRequest,
    compute: ComputeBudget,
    vocab_size: int,
    dataset_stats: list[DatasetStats],
    evaluate_full_test: bool = False,
) -> Plan:
    """Return the plan of the run, fitted to the device's memory.

    Args:
        vocab_size: The actual size of the tokenizer, which may be smaller than the requested size.
        dataset_stats: One entry per stage.
        evaluate_full_test: Whether to leave `max_eval_bytes` unset, unless the user has set it.
    """
    model = plan_model(request, compute.flops)
    model = replace(model, context_length=plan_context_length(request, model, dataset_stats))
    actual_model = replace(model, vocab_size=vocab_size)
    flops_per_token = estimate_training_flops_per_token(request, actual_model)
    max_eval_bytes = request.overrides.max_eval_bytes
    if not max_eval_bytes and not evaluate_full_test:
        max_eval_bytes = _plan_max_eval_bytes(request, compute, actual_model, dataset_stats)

    compile_cost = get_compile_cost(request, model)
    time_budget = compute.time_budget
    if time_budget:
        eval_tokens_per_second = compute.eval_flops_per_second / flops_per_token
        initial_seconds, *eval_seconds = eval_budget.estimate_eval_seconds(
            dataset_stats, bool(request.pretrained), max_eval_bytes, eval_tokens_per_second
        )
        if request.is_third_party:
            eval_seconds[-1] += eval_budget.THIRD_PARTY_FINAL_TOKENS / eval_tokens_per_second
        if request.overrides.replay.source:
            # The replay text is scored on as many bytes as the test split, before and after training.
            eval_seconds[-1] += initial_seconds
            initial_seconds *= 2
        seconds = time_budget.get_remaining_seconds(initial_seconds + sum(eval_seconds))
        token_count = (
            compile_cost.get_eager_seconds(seconds) * compute.train_flops_per_second / flops_per_token
        )
    else:
        token_count = estimate_token_count(request, model, compute.flops)
    stages = plan_stages(request, model, dataset_stats, token_count, is_time_budgeted=bool(time_budget))
    if time_budget:
        time_budget = replace(
            time_budget,
            stage_ratios=[stage.time_ratio for stage in stages],
            max_steps=[stage.max_steps for stage in stages],
            eval_seconds=eval_seconds,
        )

    # The duration of the training steps without compilation, or 0 if it is unknown.
    eager_seconds = 0.0
    if compute.train_flops_per_second:
        sequence_count = sum(stage.settings.step_count * stage.settings.batch_size for stage in stages)
        eager_seconds = (
            sequence_count * model.context_length * flops_per_token / compute.train_flops_per_second
        )
    defaults = RecipeOverrides(
        compile=compile_cost.is_amortized(eager_seconds),
        lora_trains_added_tokens=request.overrides.uses_adapters,
        max_eval_bytes=max_eval_bytes,
        checkpoint_minutes=_plan_checkpoint_minutes(request, time_budget.minutes) if time_budget else None,
    )
    # Other tokenizers ignore the requested size, and the recipe must determine the model's size.
    is_bpe = request.overrides.tokenizer.name in (None, "bpe")
    sizes = (model if is_bpe else actual_model).to_overrides()
    prior_epochs = request.get_prior_tokens(0) / dataset_stats[0].token_count
    overrides = defaults | request.overrides | sizes
    recipe = _build_planned_recipe(request, compute, overrides, stages, prior_epochs)

    recipe, parameter_counts = fit_stages_to_memory(
        recipe, vocab_size, request.pretrained, request.distributed
    )
    stage_epochs = [stage.epochs for stage in stages]
    return Plan(
        recipe, vocab_size, parameter_counts.total, parameter_counts.active, time_budget, stage_epochs
    )
