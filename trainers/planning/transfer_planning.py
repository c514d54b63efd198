"""The choice of whether, and how far, to adapt a pretrained tokenizer to the data.

docs/from-a-model.md gives the measurements behind the constants, and says which of them are not fitted.
"""

from fidan.common.errors import UserError
from fidan.trainers.config.overrides import TransferOverrides
from fidan.trainers.config.recipe import TransferConfig
from fidan.trainers.config.validation import validate_config
from fidan.trainers.planning import heuristics
from fidan.trainers.planning.compute_budget import ComputeBudget
from fidan.trainers.planning.model_planning import estimate_training_flops_per_token, plan_model
from fidan.trainers.planning.request import PlanRequest

# (bytes per token, training tokens): below the first, extension is planned from a budget of the second.
# The better a model knows a language, the more it loses from new tokens, and the longer it takes to recover.
EXTENSION_THRESHOLDS = ((2.0, 4000), (3.0, 256_000))
# The training tokens for each new token, which it needs in order to be learned.
TRAINING_TOKENS_PER_NEW_TOKEN = 100
NEW_TOKEN_RANGE = (256, 8192)
# Pruning is planned if the LM head has at least this fraction of the FLOPs.
MIN_PRUNED_HEAD_RATIO = 0.1


def is_extension_worthwhile(bytes_per_token: float, token_budget: float) -> bool:
    """Return whether new tokens should pay for themselves within `token_budget` training tokens."""
    return any(
        bytes_per_token < max_bytes_per_token and token_budget >= min_budget
        for max_bytes_per_token, min_budget in EXTENSION_THRESHOLDS
    )


def choose_new_token_count(distinct_token_budget: float) -> int:
    """Return the number of tokens to learn, for a run that trains on that many tokens without repetition."""
    return heuristics.round_to_power_of_two(
        distinct_token_budget / TRAINING_TOKENS_PER_NEW_TOKEN, *NEW_TOKEN_RANGE
    )


def _validate_transfer(config: TransferConfig, request: PlanRequest, is_supported: bool) -> None:
    assert request.pretrained
    if config.changes_vocabulary and not is_supported:
        raise UserError(
            f"transfer needs a BPE tokenizer without word affixes, which {request.pretrained.name} lacks. "
            "Set transfer.method=keep and transfer.prune=false."
        )
    if (
        request.overrides.uses_adapters
        and not config.preserves_token_ids
        and request.pretrained.has_head_bias
    ):
        raise UserError(
            f"An adapter cannot renumber the LM head's bias of {request.pretrained.name}. "
            "Set transfer.method=extend and transfer.prune=false, or omit --lora and --qlora."
        )


def plan_transfer(
    request: PlanRequest, compute: ComputeBudget, bytes_per_token: float, is_supported: bool
) -> TransferConfig:
    """Return the `transfer` settings of `request`, with defaults for those that are unset.

    `bytes_per_token` is that of the pretrained tokenizer on the training split, and `is_supported` is whether
    that tokenizer can be transferred.
    """
    assert request.pretrained
    overrides = request.overrides
    model = plan_model(request, compute.flops)
    token_budget = compute.flops / estimate_training_flops_per_token(request, model)
    corpus_tokens = request.corpus_bytes / bytes_per_token
    if compute.time_budget:
        token_budget = min(token_budget, heuristics.FINETUNING_EPOCHS * corpus_tokens)

    is_eligible = (
        is_supported
        and request.is_third_party
        and request.stages[0].task_spec.has_token_stream
        and not any(stage.task_spec.converts_model for stage in request.stages)
    )
    is_worthwhile = is_eligible and is_extension_worthwhile(bytes_per_token, token_budget)
    method = overrides.transfer.method or ("extend" if is_worthwhile else "keep")
    head_ratio = heuristics.estimate_head_flops(model) / heuristics.estimate_flops_per_token(model)
    # Adapters, replay and chat models all imply that the base's other abilities still matter.
    keeps_other_languages = (
        overrides.uses_adapters or overrides.replay.source or request.pretrained.has_chat_template
    )
    defaults = TransferOverrides(
        method=method,
        new_token_count=choose_new_token_count(min(token_budget, corpus_tokens)),
        prune=method == "extend" and head_ratio >= MIN_PRUNED_HEAD_RATIO and not keeps_other_languages,
    )
    config = validate_config(TransferConfig, (defaults | overrides.transfer).to_dict(), "transfer")
    _validate_transfer(config, request, is_supported)
    return config
