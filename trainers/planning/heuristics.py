"""Heuristics that choose hyperparameters from the compute budget, in FLOPs, and the corpus size, in bytes.

The coefficients and exponents of the formulas are fitted. docs/planner.md describes the experiments.
"""

import math

from fidan.models.registry import ModelFamily
from fidan.trainers.config.overrides import ModelOverrides, StageOverrides
from fidan.trainers.config.recipe import InductionHeadMode, ModelConfig
from fidan.trainers.planning.planned_model import ModelProportions, ModelSize, PlannedModel

# (num_hidden_layers, hidden_size). Each costs about twice as much as the previous one.
MODEL_SIZES = (
    (1, 64), (2, 64), (2, 96), (3, 96), (3, 128), (4, 128), (4, 160), (5, 192), (6, 256), (6, 320),
    (8, 384), (10, 512), (12, 640), (12, 768), (16, 1024), (20, 1280), (24, 1536), (28, 2048),
)  # fmt: skip
# Model sizes were fitted up to this budget. Beyond it, size grows as its square root (Hoffmann et al., 2022).
MAX_FITTED_FLOPS = 1e14
# Far beyond that, there is no evidence that fixed induction heads beat those that a model would learn.
MAX_INDUCTION_HEAD_FLOPS = 1e15
MIN_INDUCTION_HEAD_HIDDEN_SIZE = 96
SMALL_CORPUS_BYTES = 1e6
# From this many FLOPs per byte of text on, about 5 epochs of such a model, it is planned wide and shallow.
MIN_WIDE_MODEL_FLOPS_PER_BYTE = 8e6
WIDE_HIDDEN_SIZE = 192
WIDE_CONTEXT_LENGTH = 512
WIDE_VOCAB_SIZE_FACTOR = 1.25

# Epoch counts above which the embeddings are tied, the final learning rate and the EMA window are larger,
# and the model starts to memorize its text.
TIED_EMBEDDING_EPOCHS = 1.7
LONG_RUN_EPOCHS = 4
MEMORIZATION_EPOCHS = 7
MAX_EPOCHS = 60
# A trained model gains nothing more from a small dataset after this many epochs.
FINETUNING_EPOCHS = 3
MAX_FINETUNING_BUDGET_RATIO = 0.4
LR_DECAY_RATIO = 0.7
# A shorter run cannot recover from the noise of the full fine-tuning learning rate.
FULL_FINETUNING_LR_STEPS = 100

VOCAB_SIZE_RANGE = (512, 32768)
CONTEXT_LENGTH_RANGE = (32, 4096)
BATCH_TOKEN_RANGE = (1024, 2**18)
MIN_ROPE_BASE = 1000.0
MIN_SAMPLED_SOFTMAX_VOCAB_SIZE = 4096
MAX_SAMPLED_NEGATIVES = 2048
MAX_DROPOUT = 0.2
MIN_BPE_DROPOUT = 0.05
MAX_BPE_DROPOUT = 0.3
CALIBRATION_STEPS = 16
# On a CPU, the maximum of tokens * num_hidden_layers * hidden_size in a micro-batch, and the token count that
# is allowed regardless.
MAX_CPU_MICRO_BATCH_ACTIVATIONS = 2**22
MIN_CPU_MICRO_BATCH_TOKENS = 1024


def clip_to_range[Number: float](value: Number, minimum: Number, maximum: Number) -> Number:
    return min(max(value, minimum), maximum)


def round_to_power_of_two(value: float, minimum: int, maximum: int) -> int:
    return clip_to_range(2 ** round(math.log2(max(value, 1))), minimum, maximum)


def choose_negative_count(vocab_size: int) -> int:
    """Return the number of sampled softmax negatives, or 0 if they would cover most of `vocab_size`."""
    if vocab_size < MIN_SAMPLED_SOFTMAX_VOCAB_SIZE:
        return 0
    return min(vocab_size // 8, MAX_SAMPLED_NEGATIVES)


def estimate_head_flops(model: PlannedModel) -> float:
    """Return the part of `estimate_flops_per_token` that the LM head takes with the full softmax."""
    return 6.0 * model.hidden_size * model.vocab_size


def estimate_flops_per_token(model: PlannedModel, uses_sampled_softmax: bool = False) -> float:
    """Return the FLOPs per token of a training step, forward and backward."""
    vocab_size = model.vocab_size
    hidden_size = model.hidden_size
    negative_count = choose_negative_count(vocab_size) if uses_sampled_softmax else 0
    # The candidates of a sampled softmax include about as many labels as negatives.
    logit_count = 2 * negative_count if negative_count else vocab_size
    active_expert_count = model.num_experts_per_tok if model.num_experts else 1

    projection_macs = 4 * hidden_size**2
    mlp_macs = 3 * active_expert_count * hidden_size * model.intermediate_size
    attention_macs = 2 * hidden_size * model.context_length
    layer_macs = projection_macs + mlp_macs + attention_macs
    # A multiply-accumulate (MAC) is 2 FLOPs, and the backward pass costs twice the forward pass.
    return 6.0 * (model.num_hidden_layers * layer_macs + hidden_size * logit_count)


def get_max_useful_flops(corpus_bytes: int) -> float:
    """Return the budget beyond which more training on the corpus gives a negligible improvement."""
    return max(1e14 * (corpus_bytes / 1e6) ** 1.4, 2e12)


def get_default_flops_budget(corpus_bytes: int) -> float:
    """Return the target of a run without a budget, which achieves most of the possible improvement."""
    return get_max_useful_flops(corpus_bytes) / 4


def _estimate_vocab_size(flops_budget: float, corpus_bytes: int, uses_char_ngrams: bool) -> float:
    """Return the largest vocabulary size at which each token occurs often enough to be learned.

    Longer tokens cover more text per step. With character n-gram updates a token needs fewer occurrences,
    because it also learns from tokens that share its n-grams.
    """
    compute_limit = min(2048 * (flops_budget / 5e10) ** 0.45, 8192 * max(1, flops_budget / 1e15) ** 0.15)
    # Rare tokens are memorized first, so a run of many epochs needs a smaller vocabulary. On a corpus so
    # small that every run has many epochs, BPE dropout regularizes them.
    exponent = 0.35 if uses_char_ngrams and corpus_bytes < SMALL_CORPUS_BYTES else 0.7
    data_limit = 2048 * (corpus_bytes / 1e6) ** exponent
    if flops_budget < get_max_useful_flops(corpus_bytes) / 100:
        data_limit *= 2
    return min(compute_limit, data_limit) * (2 if uses_char_ngrams else 1)


def _choose_wide_model_size(layer_count: int, vocab_size: float) -> ModelSize:
    """Return the size that replaces a narrower model of `layer_count` layers, in a run of many epochs.

    Most of what remains to be gained then is in the context. Induction heads copy a token from it through its
    embedding, which takes many dimensions to tell it from the others. A small MLP and one layer less pay for
    the width.
    """
    layer_count = max(layer_count - 1, 2)
    return ModelSize(
        vocab_size=round_to_power_of_two(WIDE_VOCAB_SIZE_FACTOR * vocab_size, *VOCAB_SIZE_RANGE),
        num_hidden_layers=layer_count,
        hidden_size=WIDE_HIDDEN_SIZE,
        context_length=WIDE_CONTEXT_LENGTH,
        intermediate_size=128 * (layer_count - 1),
    )


def choose_model_size(
    flops_budget: float,
    corpus_bytes: int,
    uses_char_ngrams: bool = True,
    oversize_factor: float = 1,
    can_be_wide: bool = False,
) -> ModelSize:
    """Return the vocabulary size, depth, hidden size and context length for `flops_budget`.

    The budget is capped at `oversize_factor` times the corpus's maximum useful FLOPs.
    """
    flops = min(flops_budget, oversize_factor * get_max_useful_flops(corpus_bytes))
    fitted_scale = (min(flops, MAX_FITTED_FLOPS) / 6e12) ** 0.65
    extrapolated_scale = max(flops / MAX_FITTED_FLOPS, 1) ** 0.5
    # In units of num_hidden_layers * hidden_size**2.
    target_size = 2 * 96**2 * fitted_scale * extrapolated_scale
    layer_count, hidden_size = min(
        MODEL_SIZES, key=lambda size: abs(math.log(size[0] * size[1] ** 2 / target_size))
    )
    vocab_size = _estimate_vocab_size(flops, corpus_bytes, uses_char_ngrams)
    has_many_epochs = flops >= MIN_WIDE_MODEL_FLOPS_PER_BYTE * corpus_bytes
    if can_be_wide and has_many_epochs and layer_count > 1 and hidden_size < WIDE_HIDDEN_SIZE:
        return _choose_wide_model_size(layer_count, vocab_size)
    # Induction heads need a minimum hidden size, and give most of the possible gain on a small corpus.
    if uses_char_ngrams and layer_count > 1 and corpus_bytes < SMALL_CORPUS_BYTES:
        hidden_size = max(hidden_size, MIN_INDUCTION_HEAD_HIDDEN_SIZE)
    # They also benefit from a longer context.
    if uses_char_ngrams and hidden_size >= MIN_INDUCTION_HEAD_HIDDEN_SIZE:
        context_length = 256 * (flops / 5e12) ** 0.15
    else:
        context_length = 128 * (flops / 5e12) ** 0.25
    return ModelSize(
        vocab_size=round_to_power_of_two(vocab_size, *VOCAB_SIZE_RANGE),
        num_hidden_layers=layer_count,
        hidden_size=hidden_size,
        context_length=round_to_power_of_two(context_length, *CONTEXT_LENGTH_RANGE),
    )


def choose_proportions(
    size: ModelSize, overrides: ModelOverrides, uses_char_ngrams: bool = True
) -> ModelProportions:
    """Return the values that suit `size`, and the family and key-value head count of `overrides`."""
    hidden_size = size.hidden_size
    family = overrides.get_family()

    preferred_head_dim = 64 if hidden_size >= 192 else 32
    head_dim = next(dim for dim in (preferred_head_dim, 32, 16, 8, 4, 2, 1) if hidden_size % dim == 0)
    head_count = hidden_size // head_dim
    key_value_head_count = overrides.num_key_value_heads or 1
    if head_count % key_value_head_count:
        head_count = key_value_head_count

    mlp_ratio = 2 if family.has_decoder_layers else 3
    # Induction heads compare tokens in the low-frequency RoPE pairs, which must barely rotate in the context.
    rope_base = max(MIN_ROPE_BASE, (40.0 if uses_char_ngrams else 10.0) * size.context_length)
    return ModelProportions(
        num_attention_heads=head_count,
        intermediate_size=size.intermediate_size or mlp_ratio * hidden_size,
        rope_base=rope_base if family.has_rope else None,
    )


def choose_batch_tokens(token_count: float) -> float:
    """Return the tokens of one step, in a run of `token_count` tokens."""
    return clip_to_range(2048 * (token_count / 2e6) ** 0.4, *BATCH_TOKEN_RANGE)


def get_max_cpu_micro_batch_size(layer_count: int, hidden_size: int, context_length: int) -> int:
    """Return the number of sequences beyond which a micro-batch uses more memory, and is barely faster."""
    max_tokens = MAX_CPU_MICRO_BATCH_ACTIVATIONS // (layer_count * hidden_size)
    return max(max(max_tokens, MIN_CPU_MICRO_BATCH_TOKENS) // context_length, 1)


def choose_regularization(epochs: float, family: ModelFamily) -> ModelOverrides:
    """Return weight tying and dropout. More `epochs` need more regularization against memorization."""
    dropout = round(clip_to_range(0.08 * math.log2(epochs / 6), 0.0, MAX_DROPOUT), 2)
    return ModelOverrides(
        tie_word_embeddings=epochs > TIED_EMBEDDING_EPOCHS and family.supports_tied_embeddings,
        dropout=dropout if family.is_builtin else 0.0,
    )


def choose_induction_heads(
    flops_budget: float, corpus_bytes: int, epochs: float, model: ModelConfig
) -> InductionHeadMode:
    if min(flops_budget, get_max_useful_flops(corpus_bytes)) > MAX_INDUCTION_HEAD_FLOPS:
        return "none"
    # A narrow model has few channels to spare for copying.
    min_epochs = LONG_RUN_EPOCHS if model.hidden_size >= WIDE_HIDDEN_SIZE else MEMORIZATION_EPOCHS
    return "match_and_copy" if model.tie_word_embeddings and epochs > min_epochs else "match"


def choose_bpe_dropout(epochs: float) -> StageOverrides:
    """Return the BPE dropout settings of a stage, or none if `epochs` is too small to need it."""
    probability = round(min(0.1 * math.log2(epochs / MEMORIZATION_EPOCHS), MAX_BPE_DROPOUT), 2)
    if probability < MIN_BPE_DROPOUT:
        return StageOverrides()
    # The model needs a longer final phase without dropout to readapt to the canonical tokenization.
    return StageOverrides(bpe_dropout=probability, exact_loss_ratio=0.2)


def choose_muon_settings(
    hidden_size: int, epochs: float, step_count: int, is_finetuning: bool, uses_char_ngrams: bool
) -> StageOverrides:
    """Return the learning rates, weight decay, warmup and EMA window of a stage that uses Muon."""
    muon_lr = clip_to_range(0.028 * (step_count / 2000) ** -0.2, 0.01, 0.035)
    if is_finetuning:
        muon_lr *= 0.5
    elif uses_char_ngrams:
        muon_lr *= 0.6

    # The timescale of weight decay is about one epoch. Trained weights must be retained for longer.
    max_weight_decay = 2.0 if uses_char_ngrams else 1.0
    weight_decay = min(0.8 * epochs / (muon_lr * step_count), max_weight_decay)
    if is_finetuning:
        weight_decay *= 0.25
    embedding_weight_decay = weight_decay
    if uses_char_ngrams and epochs > MEMORIZATION_EPOCHS:
        # The embeddings of rare tokens memorize more than the layers do.
        embedding_weight_decay = min(1.5 * weight_decay, max_weight_decay)
        weight_decay *= 0.5

    adam_lr = 0.75 * muon_lr
    char_ngram_lr = 0.0
    if uses_char_ngrams:
        epoch_scale = 2 if epochs > TIED_EMBEDDING_EPOCHS else 1
        # An update of every dimension changes a logit in proportion to `hidden_size`.
        char_ngram_lr = adam_lr * epoch_scale * min(128 / hidden_size, 1)

    is_long_run = epochs > LONG_RUN_EPOCHS
    return StageOverrides(
        muon_lr=round(muon_lr, 4),
        adam_lr=round(adam_lr, 4),
        char_ngram_lr=round(char_ngram_lr, 4),
        warmup_steps=clip_to_range(step_count // 60, 10, 500),
        weight_decay=round(weight_decay, 3),
        embedding_weight_decay=round(embedding_weight_decay, 3),
        min_lr_ratio=0.3 if is_long_run else 0.1,
        ema_window_ratio=0.1 if is_long_run else 0.05,
    )


def choose_adamw_settings(
    hidden_size: int, step_count: int, is_finetuning: bool, uses_adapters: bool
) -> StageOverrides:
    """Return AdamW's settings. Each learning rate was swept at a single hidden size."""
    if uses_adapters:
        adam_lr = 1e-3
    elif is_finetuning:
        adam_lr = 0.25 / hidden_size * min(step_count / FULL_FINETUNING_LR_STEPS, 1) ** 0.5
    else:
        adam_lr = 0.75 / hidden_size
    return StageOverrides(
        adam_lr=float(f"{adam_lr:.2g}"),
        adam_betas=(0.9, 0.95),
        adam_epsilon=1e-8,
        weight_decay=0.0 if is_finetuning else 0.1,
        max_grad_norm=1.0,
        warmup_steps=round(step_count / 20),
    )
