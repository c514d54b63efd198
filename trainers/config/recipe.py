"""The recipe schema: every setting of a run, typed and described."""

import re
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Annotated, Final, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticKnownError

from fidan.corpus.config import BaseConfig, DataConfig, Seed, TokenizerConfig
from fidan.models.registry import MODEL_FAMILIES, ModelFamily
from fidan.trainers.tasks.registry import TASKS, TaskSpec

RECIPE_FORMAT: Final = 2
MAX_STAGES = 16
MIN_CONTEXT_LENGTH = 8
MIN_INDUCTION_HEAD_DIM = 32
MAX_SUGGESTED_DIVISOR = 4096
# Phase ratios that sum to within this distance of 1 cover the entire stage.
PHASE_RATIO_TOLERANCE = 0.001
DECODER_ONLY_KEYS = ("qk_norm", "output_projection", "interleaved_rope", "head_bias")
DEFAULT_FAMILY = "decoder"
DEFAULT_STAGE_KIND = "pretrain"
DEFAULT_EXPERTS_PER_TOKEN = 2


def _validate_registry_key(key: str, registry: Iterable[str]) -> str:
    """Reject an unregistered `key` with the error of a `Literal`, which lists the valid values."""
    if key not in registry:
        *other_keys, last_key = map(repr, registry)
        raise PydanticKnownError("literal_error", {"expected": f"{', '.join(other_keys)} or {last_key}"})
    return key


FamilyName = Annotated[str, AfterValidator(lambda name: _validate_registry_key(name, MODEL_FAMILIES))]
StageKind = Annotated[str, AfterValidator(lambda kind: _validate_registry_key(kind, TASKS))]
Ratio = Annotated[float, Field(ge=0, le=1)]
RatioBelowOne = Annotated[float, Field(ge=0, lt=1)]
ContextLength = Annotated[int, Field(ge=MIN_CONTEXT_LENGTH)]
Precision = Literal["fp32", "bf16", "fp16"]
InductionHeadMode = Literal["none", "match", "match_and_copy"]
InitMethod = Literal["family", "pytorch"]
OptimizerName = Literal["muon", "normuon", "adamw", "adamw8bit"]
LrDecayType = Literal["linear", "cosine"]
Tuning = Literal["full", "lora", "qlora"]
TransferMethod = Literal["keep", "extend", "replace"]
EmbeddingInit = Literal["mean", "calibrated"]
CommitHash = Annotated[str, Field(pattern="^[0-9a-f]{40}$")]


def _find_closest_divisor(dividend: int, target: int) -> int:
    candidates = range(1, min(dividend, MAX_SUGGESTED_DIVISOR) + 1)
    divisors = (candidate for candidate in candidates if dividend % candidate == 0)
    return min(divisors, key=lambda divisor: abs(divisor - target))


class MoeConfig(BaseConfig):
    """Mixture-of-experts settings, shared by a model and a `grow` stage."""

    num_experts: Annotated[int, Field(ge=2, le=256)] | None = Field(
        default=None, description="Number of experts in each layer. Unset means a dense MLP."
    )
    # With top-1 routing the normalized expert weight is always 1, so the router would get no gradient.
    num_experts_per_tok: int = Field(
        default=DEFAULT_EXPERTS_PER_TOKEN, ge=2, description="Number of experts that each token is routed to."
    )
    router_bias: bool = Field(default=False, description="Whether the router has a bias.")
    router_aux_loss_coef: NonNegativeFloat = Field(
        default=0.01, description="Weight of the load-balancing loss, relative to the next-token loss."
    )

    @model_validator(mode="after")
    def _validate_expert_counts(self) -> Self:
        if self.num_experts and self.num_experts_per_tok > self.num_experts:
            raise ValueError(
                f"num_experts_per_tok = {self.num_experts_per_tok} must be at most "
                f"num_experts = {self.num_experts}"
            )
        return self

    @model_serializer(mode="wrap")
    def _drop_unused_moe_fields(self, serialize: Callable[[Self], dict[str, object]]) -> dict[str, object]:
        """Serialize a dense config without the mixture-of-experts fields that were never set."""
        values = serialize(self)
        if self.num_experts:
            return values
        unused_keys = MoeConfig.model_fields.keys() - self.model_fields_set
        return {key: value for key, value in values.items() if key not in unused_keys}


class GrowthConfig(MoeConfig):
    """The target sizes of model growth. It preserves the model's function unless a noise field is set."""

    num_hidden_layers: Annotated[int, Field(ge=2, le=1024)] | None = Field(
        default=None, description="Number of layers after growth."
    )
    intermediate_size: Annotated[int, Field(ge=2, le=2**20)] | None = Field(
        default=None, description="Number of neurons in each MLP or expert after growth."
    )
    copied_layers: list[NonNegativeInt] | None = Field(
        default=None,
        description="Index of the layer that each new layer copies. Unset spreads the copies evenly.",
    )
    copy_noise: NonNegativeFloat | None = Field(
        default=None,
        description="Standard deviation of the noise added to the weights of a copied layer. If set, the "
        "copy keeps its output projections, which are otherwise zeroed.",
    )
    unit_noise: tuple[PositiveFloat, NonNegativeFloat] | None = Field(
        default=None, description="Standard deviations of the input and output weights of new MLP neurons."
    )

    @property
    def has_growth_target(self) -> bool:
        return bool(self.num_hidden_layers or self.intermediate_size or self.num_experts)


class ModelConfig(MoeConfig):
    """The architecture of the model before its first stage."""

    family: FamilyName = Field(
        default=DEFAULT_FAMILY,
        description="Model family. `pretrained` is any third-party architecture; it and `turn` come from "
        "`start_from`.",
    )
    num_hidden_layers: PositiveInt = Field(description="Number of transformer layers.")
    hidden_size: Annotated[int, Field(gt=0, le=2**20)] = Field(
        description="Number of dimensions of the residual stream."
    )
    num_attention_heads: Annotated[int, Field(gt=0, le=2**14)] = Field(
        description="Number of query heads in each layer."
    )
    num_key_value_heads: PositiveInt | None = Field(
        default=None, description="Number of key and value heads. Unset means `num_attention_heads`."
    )
    intermediate_size: PositiveInt = Field(description="Number of neurons in each MLP or expert.")
    context_length: ContextLength = Field(description="Length of a training sequence, in tokens.")
    tie_word_embeddings: bool = Field(
        default=False, description="Whether the LM head shares its weight with the input embeddings."
    )
    dropout: RatioBelowOne = Field(
        default=0.0,
        description="Dropout probability on the embeddings and both residual branches, and in `gpt` on the "
        "attention weights.",
    )
    init_method: InitMethod = Field(
        default="family", description="Weight initialization: the family's scheme, or PyTorch's defaults."
    )
    induction_heads: InductionHeadMode = Field(
        default="none",
        description="Induction heads built into a new model. `match` attends to the token that followed a "
        "previous occurrence of the phrase; `match_and_copy` also predicts that token.",
    )
    rope_base: PositiveFloat | None = Field(
        default=None, description="Base of the RoPE frequencies. Unset means the family's default."
    )
    norm_eps: PositiveFloat | None = Field(
        default=None, description="Epsilon of the normalization layers. Unset means the family's default."
    )
    qk_norm: bool | None = Field(
        default=None, description="Whether queries and keys are normalized. For `decoder` and `moe` only."
    )
    output_projection: bool | None = Field(
        default=None, description="Whether attention has an output projection. For `decoder` and `moe` only."
    )
    interleaved_rope: bool | None = Field(
        default=None, description="Whether RoPE pairs adjacent dimensions. For `decoder` and `moe` only."
    )
    head_bias: bool | None = Field(
        default=None, description="Whether the LM head has a bias. For `decoder` and `moe` only."
    )

    def get_family(self) -> ModelFamily:
        """Return the registry entry of `family`."""
        return MODEL_FAMILIES[self.family]

    @property
    def supports_induction_heads(self) -> bool:
        has_standard_attention = (
            self.qk_norm is not False
            and self.output_projection is not False
            and not self.interleaved_rope
            and self.num_key_value_heads in (None, self.num_attention_heads)
        )
        is_large_enough = (
            self.num_hidden_layers >= 2
            and self.num_attention_heads >= 2
            and self.hidden_size >= MIN_INDUCTION_HEAD_DIM * self.num_attention_heads
        )
        return self.get_family().has_decoder_layers and has_standard_attention and is_large_enough

    @model_validator(mode="after")
    def _validate_architecture(self) -> Self:
        if not self.get_family().requires_start_from:
            self._validate_dimensions()
            self._validate_family_options()
        return self

    def _validate_dimensions(self) -> None:
        head_count = self.num_attention_heads
        multiple = 2 * head_count
        if self.hidden_size % multiple:
            suggestion = f"hidden_size = {max(round(self.hidden_size / multiple), 1) * multiple}"
            if self.hidden_size % 2 == 0:
                valid_head_count = _find_closest_divisor(self.hidden_size // 2, head_count)
                suggestion += f", or num_attention_heads = {valid_head_count}"
            raise ValueError(
                f"hidden_size = {self.hidden_size} must be a multiple of twice num_attention_heads = "
                f"{head_count}; the closest valid setting is {suggestion}"
            )
        if self.num_key_value_heads and head_count % self.num_key_value_heads:
            closest_divisor = _find_closest_divisor(head_count, self.num_key_value_heads)
            raise ValueError(
                f"num_key_value_heads = {self.num_key_value_heads} must divide num_attention_heads = "
                f"{head_count}; the closest valid value is {closest_divisor}"
            )

    def _validate_family_options(self) -> None:
        family = self.get_family()
        if family.has_experts != bool(self.num_experts):
            raise ValueError('num_experts and family = "moe" require each other; set both, or neither')
        if not family.has_decoder_layers:
            for key in DECODER_ONLY_KEYS:
                if getattr(self, key) is not None:
                    raise ValueError(
                        f'{key} is an option of the decoder family; remove it for family = "{self.family}"'
                    )
        if self.tie_word_embeddings and not family.supports_tied_embeddings:
            raise ValueError(f'family = "{self.family}" requires tie_word_embeddings = false')
        if self.hidden_size < family.min_hidden_size:
            raise ValueError(
                f'family = "{self.family}" requires a hidden_size of at least {family.min_hidden_size}'
            )
        if self.induction_heads != "none" and not self.supports_induction_heads:
            raise ValueError(
                f'induction_heads = "{self.induction_heads}" requires a decoder or moe model with default '
                f"attention, and at least 2 layers and 2 heads of {MIN_INDUCTION_HEAD_DIM} dimensions; "
                'set induction_heads = "none"'
            )


class TransferConfig(BaseConfig):
    """How the tokenizer of `start_from` is adapted to the data."""

    method: TransferMethod = Field(
        default="keep",
        description="`keep` learns no tokens, `extend` continues the BPE merges on the training split, and "
        "`replace` discards the merges and learns new ones.",
    )
    new_token_count: Annotated[int, Field(ge=1, le=2**18)] = Field(
        default=1024, description="Maximum number of tokens that `extend` or `replace` learns."
    )
    prune: bool = Field(
        default=False,
        description="Whether to remove the tokens that neither the training split nor the replay text needs.",
    )
    embedding_init: EmbeddingInit = Field(
        default="calibrated",
        description="`mean` initializes a new token to the mean of its old subwords' embeddings. "
        "`calibrated` then shifts the LM head so that it predicts each token at its frequency in the data.",
    )

    @property
    def changes_vocabulary(self) -> bool:
        return self.method != "keep" or self.prune

    @property
    def preserves_token_ids(self) -> bool:
        return self.method != "replace" and not self.prune


class ReplayConfig(BaseConfig):
    """Text like that which `start_from` was trained on. Mixing it in limits forgetting."""

    source: str | None = Field(
        default=None,
        description="File, directory or Hub dataset of plain text. Its test split is scored before and after "
        "training.",
    )
    ratio: RatioBelowOne = Field(
        default=0.1, description="Fraction of the training sequences that are replay text. 0 only scores it."
    )


class ParamGroupConfig(BaseConfig):
    """An AdamW parameter group with separate hyperparameters."""

    pattern: str = Field(description="Regular expression that is searched for in each parameter's name.")
    lr: PositiveFloat | None = Field(
        default=None, description="Peak learning rate. Unset means the stage's `adam_lr`."
    )
    betas: tuple[RatioBelowOne, RatioBelowOne] | None = Field(
        default=None,
        description="Decay rates of the moments, per step. Unset means the stage's `adam_betas`.",
    )
    weight_decay: NonNegativeFloat = Field(default=0.0, description="Decoupled weight decay coefficient.")

    @field_validator("pattern")
    @classmethod
    def _validate_regex(cls, pattern: str) -> str:
        try:
            return re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"not a valid regular expression ({error})") from None


class ContextLengthPhase(BaseConfig):
    """A fraction of a stage in which each sequence is split into shorter sequences."""

    context_length: ContextLength = Field(description="Sequence length during the phase, in tokens.")
    ratio: Ratio = Field(description="Length of the phase, as a fraction of the stage's steps.")


class StageHistory(BaseConfig):
    """Events that a run recorded during a stage. Replaying them reproduces its learning-rate schedule."""

    lr_backoff_steps: list[NonNegativeInt] = Field(
        default=[],
        description="Steps to which the run rolled back after diverging. The learning rates drop at each.",
    )
    step_count_revisions: list[tuple[PositiveInt, PositiveInt]] = Field(
        default=[],
        description="(step, step count) pairs of a time-budgeted run: up to that step, the schedule targeted "
        "that step count.",
    )


class StageConfig(GrowthConfig):
    """One training stage. A `grow` stage enlarges the model before it trains."""

    kind: StageKind = Field(
        default=DEFAULT_STAGE_KIND,
        description="Task of the stage: `pretrain` and `grow` train on text, `chat` on conversations and "
        "`turns` on dialogues.",
    )
    budget_weight: PositiveFloat | None = Field(
        default=None,
        description="Weight of the stage when a budget's tokens are divided between the stages on the same "
        "kind of data. Unset means 1.",
    )
    steps: PositiveInt = Field(description="Number of optimizer steps.")
    micro_batch_size: PositiveInt = Field(description="Number of sequences in each micro-batch.")
    gradient_accumulation_steps: PositiveInt = Field(
        default=1, description="Gradient accumulation: the number of micro-batches in each optimizer step."
    )
    phases: list[ContextLengthPhase] = Field(
        default=[],
        description="Initial phases with shorter sequences, at the same number of tokens per step.",
    )
    gradient_checkpointing: bool = Field(
        default=False, description="Whether activations are recomputed in the backward pass to save memory."
    )
    embeddings_only: bool = Field(
        default=False,
        description="Whether only the embeddings and the LM head train. For the first stage only.",
    )
    optimizer: OptimizerName = Field(
        default="muon", description="Optimizer of the layers' matrices. AdamW updates all other weights."
    )
    muon_lr: PositiveFloat = Field(default=0.02, description="Peak learning rate of Muon and NorMuon.")
    muon_momentum: RatioBelowOne = Field(
        default=0.85, description="Decay rate of the momentum of Muon and NorMuon, per step."
    )
    weight_decay: NonNegativeFloat = Field(
        default=0.0, description="Decoupled weight decay coefficient of the layers' matrices."
    )
    adam_lr: PositiveFloat = Field(default=0.02, description="Peak learning rate of AdamW.")
    adam_betas: tuple[RatioBelowOne, RatioBelowOne] = Field(
        default=(0.7, 0.995), description="Decay rates of AdamW's first and second moments, per step."
    )
    adam_epsilon: PositiveFloat = Field(default=1e-10, description="Term added to AdamW's denominator.")
    embedding_lr: PositiveFloat | None = Field(
        default=None, description="Peak learning rate of the embedding matrices. Unset means `adam_lr`."
    )
    embedding_weight_decay: NonNegativeFloat = Field(
        default=0.0, description="Decoupled weight decay coefficient of the embedding matrices."
    )
    param_groups: list[ParamGroupConfig] = Field(
        default=[], description="AdamW parameter groups with separate hyperparameters."
    )
    char_ngram_lr: NonNegativeFloat = Field(
        default=0.0,
        description="Peak learning rate of the character n-gram embedding updates. 0 disables them.",
    )
    sampled_softmax_negatives: NonNegativeInt = Field(
        default=0, description="Number of negative tokens sampled in each step. 0 means the full softmax."
    )
    bpe_dropout: RatioBelowOne = Field(
        default=0.0, description="Probability that a token of plain text is replaced by its merge pair."
    )
    exact_loss_ratio: Ratio = Field(
        default=0.1,
        description="Final fraction of the stage's steps, without sampled softmax or BPE dropout.",
    )
    max_grad_norm: NonNegativeFloat = Field(
        default=0.0, description="Maximum L2 norm for gradient clipping. 0 disables it."
    )
    warmup_steps: NonNegativeInt = Field(
        default=10, description="Length of the linear learning-rate warmup, in optimizer steps."
    )
    lr_decay_type: LrDecayType = Field(default="linear", description="Curve of the learning-rate decay.")
    lr_decay_ratio: Ratio = Field(
        default=0.7, description="Final fraction of the stage's steps, over which the learning rates decay."
    )
    min_lr_ratio: Ratio = Field(
        default=0.1, description="Learning rate at the end of the decay, as a fraction of the peak."
    )
    ema_window_ratio: Ratio = Field(
        default=0.05,
        description="Window of the EMA of the weights, as a fraction of the stage's steps. 0 disables it.",
    )
    evaluations: PositiveInt = Field(default=4, description="Number of evaluations on the validation split.")
    validation_tokens: PositiveInt = Field(
        default=50_000, description="Number of validation tokens scored in each evaluation."
    )
    calibration_steps: NonNegativeInt = Field(
        default=0,
        description="Number of steps that fit a few gains of the selected weights to the validation split. "
        "For `decoder` and `moe` without adapters. 0 disables it.",
    )
    early_stopping_patience: PositiveInt | None = Field(
        default=None,
        description="Number of evaluations without improvement after which the stage stops. Unset disables "
        "early stopping.",
    )
    source: int | None = Field(
        default=None,
        description="For `turns`: index of the entry of `data.sources` to train on, counted from the end if "
        "negative. Unset means all sources.",
    )
    turn_weight: NonNegativeFloat = Field(
        default=2.0,
        description="For `turns`: weight of the end-of-turn loss, relative to the next-token loss.",
    )
    checkpoint_steps: PositiveInt | None = Field(
        default=None,
        description="Interval between checkpoints, in optimizer steps. `checkpoint_minutes` applies too.",
    )
    history: StageHistory = Field(
        default_factory=StageHistory,
        description="Events recorded by a run, which are not settings. Delete them when you edit `steps`.",
    )

    @property
    def task_spec(self) -> TaskSpec:
        """The registry entry of `kind`."""
        return TASKS[self.kind]

    @property
    def batch_size(self) -> int:
        """The number of sequences in one optimizer step."""
        return self.micro_batch_size * self.gradient_accumulation_steps

    @model_validator(mode="after")
    def _validate_step_count_revisions(self) -> Self:
        previous_step = 0
        for step, step_count in self.history.step_count_revisions:
            if not previous_step < step < min(step_count, self.steps):
                raise ValueError(
                    f"history.step_count_revisions is inconsistent with steps = {self.steps}; "
                    "remove it to change the length of a run"
                )
            previous_step = step
        return self

    @model_validator(mode="after")
    def _validate_stage_options(self) -> Self:
        if self.has_growth_target != self.task_spec.grows_model:
            raise ValueError(
                'a stage has kind = "grow" if, and only if, it sets num_hidden_layers, intermediate_size or '
                "num_experts"
            )
        if self.phases and not self.task_spec.has_token_stream:
            raise ValueError(f'phases require a stage that trains on text, not kind = "{self.kind}"')
        total_ratio = sum(phase.ratio for phase in self.phases)
        if total_ratio > 1 + PHASE_RATIO_TOLERANCE:
            raise ValueError(f"the ratios of phases must sum to at most 1, not {total_ratio:g}")
        if self.char_ngram_lr and self.optimizer == "adamw8bit":
            raise ValueError(
                'char_ngram_lr requires 32-bit AdamW state; set it to 0 for optimizer = "adamw8bit"'
            )
        return self


class Recipe(BaseConfig):
    """The complete configuration of a run."""

    format: Literal[2] = Field(
        default=RECIPE_FORMAT, description="Version of the recipe format. Format 1 is migrated when read."
    )
    seed: Seed = Field(
        default=0,
        description="Random seed of the initial weights, the data order and, unless the corpus is already "
        "prepared, the splits.",
    )
    start_from: str | None = Field(
        default=None, description="Hub id, model directory or run directory of the model to start from."
    )
    prior_tokens: NonNegativeInt = Field(
        default=0,
        description="Number of tokens that `start_from` was trained on, if this run continues that training. "
        "`--continue` sets it, and the planner then plans pretraining instead of fine-tuning.",
    )
    hub_revisions: list[tuple[str, CommitHash]] = Field(
        default=[],
        description="(Hub id, commit) pairs that pin `start_from` and `tokenizer.name`. A run records them. "
        "Delete one to use that repository's latest commit.",
    )
    tuning: Tuning = Field(
        default="full",
        description="What is trained: all weights, LoRA adapters, or LoRA adapters on a 4-bit model.",
    )
    lora_rank: PositiveInt = Field(default=16, description="Rank of the LoRA adapters.")
    lora_trains_added_tokens: bool = Field(
        default=False,
        description="Whether adapters include the embedding and LM head rows of the chat template's tokens, "
        "and the LM head rows of other added tokens. The planner sets it.",
    )
    precision: Precision = Field(
        default="fp32", description="Precision of the computation. The weights are kept in fp32."
    )
    compile: bool = Field(default=False, description="Whether training steps use `torch.compile`.")
    max_eval_bytes: PositiveInt | None = Field(
        default=None,
        description="Maximum amount of test data scored for each record kind, in bytes. Unset means all.",
    )
    memory: PositiveFloat | None = Field(
        default=None,
        description="Memory limit of the training tensors, in gigabytes. Unset derives it from the device.",
    )
    turn_recall: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None,
        description="Target recall of a turn model's threshold, as a fraction. Unset maximizes F1.",
    )
    checkpoint_minutes: PositiveFloat = Field(
        default=30, description="Interval between checkpoints, in minutes."
    )
    license: str | None = Field(
        default=None, description="License of the model: an id such as apache-2.0, or the path of a file."
    )
    credits: list[str] = Field(
        default=[],
        description="The data sources to name on the model card: one line of text each, such as a title, an "
        "author and a URL.",
    )
    data_digest: str | None = Field(
        default=None, description="Digest of the data, recorded by a run. A replay on other data warns."
    )
    trackers: list[str] = Field(default=[], description="Names of the experiment trackers to log metrics to.")
    data: DataConfig = Field(default=DataConfig(), description="Data sources and their preprocessing.")
    tokenizer: TokenizerConfig = Field(
        default=TokenizerConfig(), description="The tokenizer to train or load."
    )
    transfer: TransferConfig = Field(
        default=TransferConfig(), description="How the tokenizer of `start_from` is adapted to the data."
    )
    replay: ReplayConfig = Field(default=ReplayConfig(), description="Text that limits forgetting.")
    model: ModelConfig = Field(description="The architecture of the model before its first stage.")
    stages: list[StageConfig] = Field(
        min_length=1, max_length=MAX_STAGES, description="The training stages, in order."
    )

    @property
    def uses_adapters(self) -> bool:
        return self.tuning != "full"

    @model_validator(mode="after")
    def _validate_tuning(self) -> Self:
        if not self.start_from and (self.uses_adapters or self.model.get_family().requires_start_from):
            raise ValueError(
                "LoRA, QLoRA and the pretrained and turn families require start_from; give --from"
            )
        if self.uses_adapters and any(stage.task_spec.replaces_model for stage in self.stages):
            raise ValueError(
                f'grow and turns stages do not support adapters (tuning = "{self.tuning}"); '
                "omit --lora and --qlora"
            )
        return self

    @model_validator(mode="after")
    def _validate_adaptation(self) -> Self:
        adapts_model = self.transfer.changes_vocabulary or self.replay.source
        if adapts_model and not self.start_from:
            raise ValueError("transfer and replay require start_from; give --from")
        if adapts_model and any(stage.task_spec.converts_model for stage in self.stages):
            raise ValueError("a turns stage does not support transfer or replay")
        # A checkpoint holds only trainable weights, so it would lose the layers that a prior stage trained.
        if any(stage.embeddings_only for stage in self.stages[1:]):
            raise ValueError("only stages.0 can set embeddings_only")
        if self.stages[0].embeddings_only and (
            not self.start_from or self.stages[0].task_spec.replaces_model
        ):
            raise ValueError("embeddings_only requires start_from, and a pretrain or chat stage")
        return self

    @model_validator(mode="after")
    def _validate_calibration(self) -> Self:
        is_supported = self.model.get_family().has_decoder_layers and not self.uses_adapters
        for stage in self.stages:
            if stage.calibration_steps and not (is_supported and stage.task_spec.has_token_stream):
                raise ValueError(
                    "calibration_steps requires a decoder or moe model without adapters, and a stage that "
                    "trains on text; set it to 0"
                )
        return self

    @model_validator(mode="after")
    def _validate_context_lengths(self) -> Self:
        context_length = self.model.context_length
        last_stage = self.stages[-1]
        multiple = last_stage.task_spec.context_length_multiple
        if context_length % multiple:
            raise ValueError(
                f"a {last_stage.kind} stage requires a model.context_length that is a multiple of "
                f"{multiple}, not {context_length}"
            )
        for stage in self.stages:
            for phase in stage.phases:
                if context_length % min(phase.context_length, context_length):
                    raise ValueError(
                        f"a phase's context_length = {phase.context_length} must divide "
                        f"model.context_length = {context_length}"
                    )
        if self.get_context_length(len(self.stages) - 1) < context_length:
            raise ValueError(
                f"the last stage must reach model.context_length = {context_length}; shorten its phases"
            )
        return self

    def get_hub_revision(self, hub_id: str | None) -> str | None:
        """Return the commit at which `hub_id` is pinned, or None."""
        return next((commit for name, commit in self.hub_revisions if name == hub_id), None)

    def replace_stage(self, stage_index: int, stage: StageConfig) -> Self:
        """Return a copy with `stage` at `stage_index`."""
        stages = list(self.stages)
        stages[stage_index] = stage
        return self.model_copy(update={"stages": stages})

    def get_context_length(self, stage_index: int, progress: float = 1.0) -> int:
        """Return the sequence length of a stage at `progress`, the fraction of it that is complete.

        After its phases, a stage runs at `model.context_length`.
        """
        phases = self.stages[stage_index].phases
        phase_ends = accumulate(phase.ratio for phase in phases)
        for phase, phase_end in zip(phases, phase_ends, strict=True):
            if progress < phase_end or phase_end > 1 - PHASE_RATIO_TOLERANCE:
                return min(phase.context_length, self.model.context_length)
        return self.model.context_length
