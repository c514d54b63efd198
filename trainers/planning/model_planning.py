"""Selection of the model sizes and the context length that the user has not set."""

import math

from fidan.trainers.config.recipe import DEFAULT_EXPERTS_PER_TOKEN
from fidan.trainers.data.packing import choose_context_length
from fidan.trainers.planning import gpu_heuristics, heuristics
from fidan.trainers.planning.planned_model import ModelSize, PlannedModel
from fidan.trainers.planning.request import PlanRequest, get_max_context_length
from fidan.trainers.planning.stage_allocation import DatasetStats

MAX_PLANNED_CONTEXT_LENGTH = 4096


def choose_model_size(request: PlanRequest, flops_budget: float) -> ModelSize:
    """Return the size of a new model for `flops_budget`, before the sizes that `request` sets."""
    model = request.overrides.model
    # Wide models were measured only on text, and their other sizes suit no other depth or hidden size.
    can_be_wide = (
        request.uses_char_ngrams
        and request.stages[0].task_spec.has_token_stream
        and (bool(request.pretrained) or not (model.num_hidden_layers or model.hidden_size))
    )
    oversize_factor = gpu_heuristics.OVERSIZE_FACTOR if request.is_cuda else 1
    return heuristics.choose_model_size(
        flops_budget, request.corpus_bytes, request.uses_char_ngrams, oversize_factor, can_be_wide
    )


def _plan_size(request: PlanRequest, flops_budget: float) -> ModelSize:
    model = request.overrides.model
    size = choose_model_size(request, flops_budget)
    multiple = 2 * (model.num_attention_heads or model.num_key_value_heads or 1)
    context_length = request.pretrained.default_context_length if request.pretrained else size.context_length
    return ModelSize(
        vocab_size=request.overrides.tokenizer.vocab_size or size.vocab_size,
        num_hidden_layers=model.num_hidden_layers or size.num_hidden_layers,
        hidden_size=model.hidden_size or math.ceil(size.hidden_size / multiple) * multiple,
        context_length=model.context_length or context_length,
        intermediate_size=size.intermediate_size,
    )


def plan_model(request: PlanRequest, flops_budget: float) -> PlannedModel:
    """Return the model for `flops_budget`. The sizes of a pretrained model are all in the overrides."""
    model = request.overrides.model
    size = _plan_size(request, flops_budget)
    choose = gpu_heuristics.choose_proportions if request.is_cuda else heuristics.choose_proportions
    proportions = choose(size, model, request.uses_char_ngrams)
    return PlannedModel(
        vocab_size=size.vocab_size,
        num_hidden_layers=size.num_hidden_layers,
        hidden_size=size.hidden_size,
        context_length=size.context_length,
        num_attention_heads=model.num_attention_heads or proportions.num_attention_heads,
        intermediate_size=model.intermediate_size or proportions.intermediate_size,
        rope_base=model.rope_base or (None if request.pretrained else proportions.rope_base),
        num_experts=model.num_experts,
        num_experts_per_tok=model.num_experts_per_tok or DEFAULT_EXPERTS_PER_TOKEN,
    )


def plan_context_length(request: PlanRequest, model: PlannedModel, dataset_stats: list[DatasetStats]) -> int:
    """Return the context length of `model`, adapted to the lengths of the conversations, if any."""
    conversation_lengths = dataset_stats[-1].conversation_lengths
    if not conversation_lengths or request.overrides.model.context_length:
        return model.context_length
    # A third-party model that trains only on chat needs no context beyond its conversations.
    is_chat_only = len(dataset_stats) == 1 and not request.overrides.model.get_family().is_builtin
    min_length = 0 if is_chat_only else model.context_length
    max_length = int(min(get_max_context_length(request.pretrained), MAX_PLANNED_CONTEXT_LENGTH))
    return choose_context_length(conversation_lengths, min_length, max(max_length, min_length))


def get_stage_models(request: PlanRequest, model: PlannedModel) -> list[PlannedModel]:
    """Return `model` with the sizes that it has in each stage."""
    stage_models = []
    for stage in request.stages:
        model = model.apply_growth(stage)
        stage_models.append(model)
    return stage_models


def estimate_training_flops_per_token(request: PlanRequest, model: PlannedModel) -> float:
    """Return the FLOPs per token of a training step of `model`, with the softmax that is planned."""
    return heuristics.estimate_flops_per_token(model, request.uses_sampled_softmax)
