"""The decision whether a continued run adds layers to its model."""

from dataclasses import replace

from fidan.trainers.config.overrides import StageOverrides
from fidan.trainers.planning.compute_budget import ComputeBudget
from fidan.trainers.planning.model_planning import (
    choose_model_size,
    estimate_training_flops_per_token,
    plan_model,
)
from fidan.trainers.planning.request import PlanRequest

GROW_STAGE_KIND = "grow"
# New layers start as the identity, and repay their cost only in a run this many times as long as the prior.
MIN_GROWTH_FLOPS_RATIO = 2
MAX_GROWTH_FACTOR = 3


def plan_growth(request: PlanRequest, compute: ComputeBudget) -> PlanRequest:
    """Return `request` with a `grow` stage first, if a new model for the total FLOPs would be larger.

    The hidden size cannot grow, so the layer count is chosen to match that model's product of the two.
    """
    if not request.continues_pretraining or any(stage.task_spec.grows_model for stage in request.stages):
        return request
    model = plan_model(request, compute.flops)
    prior_flops = (request.overrides.prior_tokens or 0) * estimate_training_flops_per_token(request, model)
    size = choose_model_size(request, prior_flops + compute.flops)
    layer_count = min(
        round(size.num_hidden_layers * size.hidden_size / model.hidden_size),
        MAX_GROWTH_FACTOR * model.num_hidden_layers,
    )
    if layer_count <= model.num_hidden_layers or compute.flops < MIN_GROWTH_FLOPS_RATIO * prior_flops:
        return request
    first_stage, *later_stages = request.stages
    growth = StageOverrides(kind=GROW_STAGE_KIND, num_hidden_layers=layer_count)
    return replace(request, stages=(first_stage | growth, *later_stages))
