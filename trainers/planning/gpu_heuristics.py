"""The heuristics that differ on a CUDA device. docs/gpu.md gives the source of each."""

from fidan.trainers.config.overrides import ModelOverrides, StageOverrides
from fidan.trainers.planning import heuristics
from fidan.trainers.planning.planned_model import ModelProportions, ModelSize

# The ratio of a step's FLOP/s to a large matmul's, before any step has been timed.
ASSUMED_UTILIZATION = 0.2
# A small corpus gets the model for this multiple of its maximum useful FLOPs, with matching regularization.
OVERSIZE_FACTOR = 8
# nanochat's batch size in tokens at its reference run, and the exponent by which it grows beyond.
REFERENCE_BATCH_TOKENS = 2**19
REFERENCE_TOKENS = 1.3e9
LARGE_BATCH_EXPONENT = 0.383
# Shorter runs need more steps than that exponent gives them.
SMALL_BATCH_EXPONENT = 0.9
MIN_BATCH_TOKENS = 4096
MAX_BATCH_TOKENS = 2**22
# Larger micro-batches use more memory and run no faster.
MAX_MICRO_BATCH_TOKENS = 2**16
# From these hidden sizes on, heads have 128 dimensions, and the MLP has SwiGLU's usual ratio of 8/3.
LARGE_HEAD_HIDDEN_SIZE = 512
WIDE_MLP_HIDDEN_SIZE = 768
LARGE_HEAD_DIM = 128
WIDE_MLP_RATIO = 8 / 3
INTERMEDIATE_SIZE_MULTIPLE = 128
# From this batch size on, Muon's momentum is the published one.
HIGH_MOMENTUM_BATCH_TOKENS = 2**17
HIGH_MOMENTUM = 0.95


def choose_proportions(
    size: ModelSize, overrides: ModelOverrides, uses_char_ngrams: bool
) -> ModelProportions:
    """Return the values that suit `size`, and the family and key-value head count of `overrides`."""
    proportions = heuristics.choose_proportions(size, overrides, uses_char_ngrams)
    hidden_size = size.hidden_size
    family = overrides.get_family()
    head_count, remainder = divmod(hidden_size, LARGE_HEAD_DIM)
    key_value_head_count = overrides.num_key_value_heads or 1
    if hidden_size >= LARGE_HEAD_HIDDEN_SIZE and remainder == 0 and head_count % key_value_head_count == 0:
        proportions = proportions._replace(num_attention_heads=head_count)
    if hidden_size >= WIDE_MLP_HIDDEN_SIZE and family.has_decoder_layers and not family.has_experts:
        block_count = round(WIDE_MLP_RATIO * hidden_size / INTERMEDIATE_SIZE_MULTIPLE)
        proportions = proportions._replace(intermediate_size=block_count * INTERMEDIATE_SIZE_MULTIPLE)
    return proportions


def choose_batch_tokens(token_count: float) -> float:
    """Return the tokens of one step, in a run of `token_count` tokens."""
    ratio = token_count / REFERENCE_TOKENS
    exponent = LARGE_BATCH_EXPONENT if ratio > 1 else SMALL_BATCH_EXPONENT
    return heuristics.clip_to_range(
        REFERENCE_BATCH_TOKENS * ratio**exponent, MIN_BATCH_TOKENS, MAX_BATCH_TOKENS
    )


def scale_muon_settings(settings: StageOverrides, batch_tokens: int) -> StageOverrides:
    """Return the values that replace those of `heuristics.choose_muon_settings` at a large batch size."""
    lr_scale = max(batch_tokens / REFERENCE_BATCH_TOKENS, 1) ** 0.5
    values = settings.model_dump()
    scaled = {key: round(values[key] * lr_scale, 4) for key in ("muon_lr", "adam_lr", "char_ngram_lr")}
    # This preserves the product of learning rate, weight decay and step count.
    for key in ("weight_decay", "embedding_weight_decay"):
        scaled[key] = round(values[key] / lr_scale, 4)
    if batch_tokens >= HIGH_MOMENTUM_BATCH_TOKENS:
        scaled["muon_momentum"] = HIGH_MOMENTUM
    return StageOverrides(**scaled)
