"""Recipe overrides: the user's settings, as a recipe whose fields are all optional.

The planner supplies the rest. `recipe.py` defines the meaning, default and valid range of each field.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal, Self

from fidan.corpus.config import BaseConfig, ChatExportMode, ChatTokens, Encoding, LanguageCode, PreTokenizer
from fidan.corpus.redaction.identifiers import IdentifierKind
from fidan.models.registry import MODEL_FAMILIES, ModelFamily
from fidan.trainers.config.recipe import (
    DEFAULT_FAMILY,
    DEFAULT_STAGE_KIND,
    ContextLengthPhase,
    EmbeddingInit,
    FamilyName,
    InductionHeadMode,
    InitMethod,
    LrDecayType,
    OptimizerName,
    ParamGroupConfig,
    Precision,
    StageKind,
    TransferMethod,
    Tuning,
)
from fidan.trainers.tasks.registry import TASKS, TaskSpec


class BaseOverrides(BaseConfig):
    """A partial config. A field is unset if it is at its default: None, or an empty section."""

    def __or__(self, other: Self) -> Self:
        """Return a copy with the fields that `other` sets. Sections are merged, and lists are replaced."""
        update = {}
        for name, value in other:
            if isinstance(value, BaseOverrides):
                update[name] = getattr(self, name) | value
            elif value != type(self).model_fields[name].default:
                update[name] = value
        return self.model_copy(update=update)

    def unset_fields(self, *names: str) -> Self:
        """Return a copy in which the fields `names` are unset."""
        return self.model_copy(update={name: type(self).model_fields[name].default for name in names})

    def to_dict(self) -> dict[str, object]:
        """Return the values that are set, with a nested dict for each section."""
        return self.model_dump(exclude_none=True)


class DataOverrides(BaseOverrides):
    sources: list[str] | None = None
    mix: list[float] | None = None
    by_source: bool | None = None
    validation: str | None = None
    test: str | None = None
    language: LanguageCode | None = None
    encoding: Encoding | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    reply_column: str | None = None
    group_column: str | None = None
    speeches: bool | None = None
    speaker_twins: bool | None = None
    drop_near_duplicates: bool | None = None
    longest_message: int | None = None
    subset: str | None = None
    limit: int | None = None
    chats_as: ChatExportMode | None = None
    sample_fractions: list[float] | None = None
    keep_identifiers: list[IdentifierKind] | None = None


class TokenizerOverrides(BaseOverrides):
    name: str | None = None
    vocab_size: int | None = None
    normalize: bool | None = None
    pre_tokenizer: PreTokenizer | None = None
    byte_fallback: bool | None = None
    bos_token: str | None = None
    chat_tokens: ChatTokens | None = None
    pad_token: str | None = None
    extra_special_tokens: list[str] | None = None


class TransferOverrides(BaseOverrides):
    method: TransferMethod | None = None
    new_token_count: int | None = None
    prune: bool | None = None
    embedding_init: EmbeddingInit | None = None


class ReplayOverrides(BaseOverrides):
    source: str | None = None
    ratio: float | None = None


class MoeOverrides(BaseOverrides):
    num_experts: int | None = None
    num_experts_per_tok: int | None = None
    router_bias: bool | None = None
    router_aux_loss_coef: float | None = None


class ModelOverrides(MoeOverrides):
    family: FamilyName | None = None
    num_hidden_layers: int | None = None
    hidden_size: int | None = None
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    intermediate_size: int | None = None
    context_length: int | None = None
    tie_word_embeddings: bool | None = None
    dropout: float | None = None
    init_method: InitMethod | None = None
    induction_heads: InductionHeadMode | None = None
    rope_base: float | None = None
    norm_eps: float | None = None
    qk_norm: bool | None = None
    output_projection: bool | None = None
    interleaved_rope: bool | None = None
    head_bias: bool | None = None

    def get_family(self) -> ModelFamily:
        """Return the registry entry of `family`, or of the default family if it is unset."""
        return MODEL_FAMILIES[self.family or DEFAULT_FAMILY]


class HistoryOverrides(BaseOverrides):
    lr_backoff_steps: list[int] | None = None
    step_count_revisions: list[tuple[int, int]] | None = None


class StageOverrides(MoeOverrides):
    num_hidden_layers: int | None = None
    intermediate_size: int | None = None
    copied_layers: list[int] | None = None
    copy_noise: float | None = None
    unit_noise: tuple[float, float] | None = None
    kind: StageKind | None = None
    budget_weight: float | None = None
    steps: int | None = None
    micro_batch_size: int | None = None
    gradient_accumulation_steps: int | None = None
    phases: list[ContextLengthPhase] | None = None
    gradient_checkpointing: bool | None = None
    embeddings_only: bool | None = None
    optimizer: OptimizerName | None = None
    muon_lr: float | None = None
    muon_momentum: float | None = None
    weight_decay: float | None = None
    adam_lr: float | None = None
    adam_betas: tuple[float, float] | None = None
    adam_epsilon: float | None = None
    embedding_lr: float | None = None
    embedding_weight_decay: float | None = None
    param_groups: list[ParamGroupConfig] | None = None
    char_ngram_lr: float | None = None
    sampled_softmax_negatives: int | None = None
    bpe_dropout: float | None = None
    exact_loss_ratio: float | None = None
    max_grad_norm: float | None = None
    warmup_steps: int | None = None
    lr_decay_type: LrDecayType | None = None
    lr_decay_ratio: float | None = None
    min_lr_ratio: float | None = None
    ema_window_ratio: float | None = None
    evaluations: int | None = None
    validation_tokens: int | None = None
    calibration_steps: int | None = None
    early_stopping_patience: int | None = None
    source: int | None = None
    turn_weight: float | None = None
    checkpoint_steps: int | None = None
    history: HistoryOverrides = HistoryOverrides()

    @property
    def task_spec(self) -> TaskSpec:
        """The registry entry of `kind`, or of the default kind if it is unset."""
        return TASKS[self.kind or DEFAULT_STAGE_KIND]

    @property
    def record_kind(self) -> str:
        return self.task_spec.record_kind

    @property
    def batch_size(self) -> int:
        """The number of sequences in one optimizer step. An unset factor counts as 1."""
        return (self.micro_batch_size or 1) * (self.gradient_accumulation_steps or 1)

    @property
    def step_count(self) -> int:
        """The value of `steps`, or 0 if it is unset."""
        return self.steps or 0


def apply_stage_overrides(
    stages: Sequence[StageOverrides], stage_overrides: Sequence[StageOverrides]
) -> tuple[StageOverrides, ...]:
    """Return `stages`, updated by position."""
    updated_stages = []
    for stage, override in zip_longest(stages, stage_overrides, fillvalue=StageOverrides()):
        # A stage's history is valid only for the step count with which it was recorded.
        if override.steps is not None:
            stage = stage.unset_fields("history")
        updated_stages.append(stage | override)
    return tuple(updated_stages)


class RecipeOverrides(BaseOverrides):
    """A partial recipe.

    Attributes:
        stages: The recipe's stages, which the planner matches to the run's data by `kind`.
        run_stages: Settings by the index of the run's stage. `--set stages.0.KEY` refers to the run's first
            stage, which need not be the recipe's first stage.
    """

    format: Literal[2] | None = None
    seed: int | None = None
    start_from: str | None = None
    prior_tokens: int | None = None
    hub_revisions: list[tuple[str, str]] | None = None
    tuning: Tuning | None = None
    lora_rank: int | None = None
    lora_trains_added_tokens: bool | None = None
    precision: Precision | None = None
    compile: bool | None = None
    max_eval_bytes: int | None = None
    memory: float | None = None
    turn_recall: float | None = None
    checkpoint_minutes: float | None = None
    license: str | None = None
    credits: list[str] | None = None
    data_digest: str | None = None
    trackers: list[str] | None = None
    data: DataOverrides = DataOverrides()
    tokenizer: TokenizerOverrides = TokenizerOverrides()
    transfer: TransferOverrides = TransferOverrides()
    replay: ReplayOverrides = ReplayOverrides()
    model: ModelOverrides = ModelOverrides()
    stages: tuple[StageOverrides, ...] = ()
    run_stages: tuple[StageOverrides, ...] = ()

    @property
    def uses_adapters(self) -> bool:
        return self.tuning not in (None, "full")

    def merge_stages(self) -> tuple[StageOverrides, ...]:
        """Return the stages of a run that has exactly the recipe's stages."""
        return apply_stage_overrides(self.stages, self.run_stages)
