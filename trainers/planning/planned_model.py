"""The sizes of a model during planning, from which its FLOPs follow."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from fidan.trainers.config.overrides import (
    ModelOverrides,
    RecipeOverrides,
    StageOverrides,
    TokenizerOverrides,
)
from fidan.trainers.config.recipe import DEFAULT_EXPERTS_PER_TOKEN, ModelConfig


class ModelSize(NamedTuple):
    """The sizes that follow from a compute budget. Only a wide model has its own `intermediate_size`."""

    vocab_size: int
    num_hidden_layers: int
    hidden_size: int
    context_length: int
    intermediate_size: int | None = None


class ModelProportions(NamedTuple):
    """The values that follow from a `ModelSize`."""

    num_attention_heads: int
    intermediate_size: int
    rope_base: float | None


@dataclass(frozen=True, kw_only=True)
class PlannedModel:
    """The user's sizes, completed with the planner's."""

    vocab_size: int
    num_hidden_layers: int
    hidden_size: int
    context_length: int
    num_attention_heads: int
    intermediate_size: int
    rope_base: float | None = None
    num_experts: int | None = None
    num_experts_per_tok: int = DEFAULT_EXPERTS_PER_TOKEN

    @classmethod
    def from_config(cls, config: ModelConfig, vocab_size: int) -> Self:
        return cls(
            vocab_size=vocab_size,
            num_hidden_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            context_length=config.context_length,
            num_attention_heads=config.num_attention_heads,
            intermediate_size=config.intermediate_size,
            rope_base=config.rope_base,
            num_experts=config.num_experts,
            num_experts_per_tok=config.num_experts_per_tok,
        )

    def apply_growth(self, stage: StageOverrides) -> Self:
        """Return the model with the growth targets of `stage`, if it has any."""
        return replace(
            self,
            num_hidden_layers=stage.num_hidden_layers or self.num_hidden_layers,
            intermediate_size=stage.intermediate_size or self.intermediate_size,
            num_experts=stage.num_experts or self.num_experts,
            num_experts_per_tok=stage.num_experts_per_tok or self.num_experts_per_tok,
        )

    def to_overrides(self) -> RecipeOverrides:
        """Return the values that the planner may have chosen. It never chooses the experts."""
        return RecipeOverrides(
            tokenizer=TokenizerOverrides(vocab_size=self.vocab_size),
            model=ModelOverrides(
                num_hidden_layers=self.num_hidden_layers,
                hidden_size=self.hidden_size,
                context_length=self.context_length,
                num_attention_heads=self.num_attention_heads,
                intermediate_size=self.intermediate_size,
                rope_base=self.rope_base,
            ),
        )
