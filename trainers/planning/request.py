"""The inputs of the planner: the user's overrides and budget, resolved for the data and the device."""

import math
from dataclasses import dataclass

from fidan.common.errors import UserError
from fidan.models.device import supports_8bit_adamw
from fidan.trainers.config.overrides import ModelOverrides, RecipeOverrides, StageOverrides
from fidan.trainers.distributed import DistributedContext
from fidan.trainers.model_setup.pretrained import PretrainedSource
from fidan.trainers.planning.budget import Budget
from fidan.trainers.planning.stage_allocation import find_stages_with_same_data, resolve_stages
from fidan.trainers.planning.throughput import DeviceProfiler


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    """The constraints on a plan. The planner keeps every value of `overrides` and `stages`.

    Attributes:
        overrides: The user's settings without the stages, and with a precision.
        stages: The user's settings for each stage of the run, with its `kind`.
        corpus_bytes: The size of the training split.
        warnings: Messages about overrides that are slow or unsupported on the device.
    """

    overrides: RecipeOverrides
    stages: tuple[StageOverrides, ...]
    budget: Budget
    corpus_bytes: int
    distributed: DistributedContext
    pretrained: PretrainedSource | None
    warnings: tuple[str, ...]

    @property
    def is_cuda(self) -> bool:
        return self.distributed.device.type == "cuda"

    @property
    def is_third_party(self) -> bool:
        return bool(self.pretrained and self.pretrained.is_third_party)

    @property
    def step_budget(self) -> int:
        """The total step count that the budget or the stages specify, or 0."""
        return self.budget.steps or sum(stage.step_count for stage in self.stages)

    @property
    def continues_pretraining(self) -> bool:
        """Whether the first stage goes on with the pretraining of a decoder that fidan has initialized."""
        return (
            bool(self.pretrained and self.overrides.prior_tokens)
            and not (self.is_third_party or self.overrides.uses_adapters)
            and self.overrides.model.get_family().has_decoder_layers
            and self.stages[0].task_spec.has_token_stream
        )

    @property
    def uses_char_ngrams(self) -> bool:
        """Whether character n-gram updates, BPE dropout and induction heads are planned.

        They were measured only on decoders that Muon trains from scratch.
        """
        first_stage = self.stages[0]
        return (
            (not self.pretrained or self.continues_pretraining)
            and self.overrides.model.get_family().has_decoder_layers
            and first_stage.optimizer in (None, "muon")
            and not first_stage.task_spec.converts_model
        )

    @property
    def uses_sampled_softmax(self) -> bool:
        """Whether sampled softmax is planned. It was measured only on a CPU."""
        return (
            self.uses_char_ngrams
            and self.distributed.device.type == "cpu"
            and self.stages[0].sampled_softmax_negatives != 0
        )

    def is_finetuning(self, stage_index: int) -> bool:
        """Return whether the stage starts from weights that were trained on other data."""
        if 0 not in find_stages_with_same_data(self.stages, stage_index):
            return True
        return bool(self.pretrained) and not self.continues_pretraining

    def get_prior_tokens(self, stage_index: int) -> int:
        """Return the number of tokens of previous runs whose schedule the stage continues."""
        return 0 if self.is_finetuning(stage_index) else self.overrides.prior_tokens or 0


def get_max_context_length(pretrained: PretrainedSource | None) -> float:
    return pretrained.max_context_length if pretrained else math.inf


def _validate_budget(budget: Budget, stages: list[StageOverrides]) -> None:
    has_step_count = [stage.steps is not None for stage in stages]
    if budget and any(has_step_count) and not all(has_step_count):
        raise UserError("A budget scales the length of every stage. Set steps for all stages, or for none.")
    if budget.steps and budget.steps < len(stages):
        raise UserError(
            f"This run has {len(stages)} stages, so --steps must be at least {len(stages)}, "
            f"not {budget.steps}."
        )


def _get_task_defaults(stages: list[StageOverrides], pretrained: PretrainedSource | None) -> ModelOverrides:
    """Return the default context length of the last task, if it has one."""
    context_length = stages[-1].task_spec.default_context_length
    if context_length is None:
        return ModelOverrides()
    return ModelOverrides(context_length=int(min(context_length, get_max_context_length(pretrained))))


def resolve_request(
    overrides: RecipeOverrides,
    budget: Budget,
    record_kinds: list[str],
    corpus_bytes: int,
    profiler: DeviceProfiler,
    pretrained: PretrainedSource | None = None,
) -> PlanRequest:
    """Match the stages of `overrides` to `record_kinds`, and its optimizers and precision to the device.

    With `pretrained`, `overrides` must be the result of its `constrain_overrides`.
    """
    device = profiler.distributed.device
    stages = list(resolve_stages(overrides, record_kinds))
    _validate_budget(budget, stages)
    if pretrained and pretrained.family.predicts_turns and not stages[-1].task_spec.converts_model:
        raise UserError(f"{pretrained.name} is a turn model, which trains only on dialogues.")

    warnings = []
    for index, stage in enumerate(stages):
        if stage.optimizer == "adamw8bit" and not supports_8bit_adamw(device):
            stages[index] = stage | StageOverrides(optimizer="adamw")
            warnings.append(f"adamw8bit has no {device.type} kernel; stage {index} uses adamw.")

    fastest_precision = profiler.select_precision()
    if fastest_precision == "fp32" and overrides.precision not in (None, "fp32"):
        warnings.append(
            f"{overrides.precision} can be many times slower than fp32 on this machine. "
            "To change it, pass --set precision=fp32."
        )
    defaults = RecipeOverrides(precision=fastest_precision, model=_get_task_defaults(stages, pretrained))
    return PlanRequest(
        overrides=defaults | overrides.unset_fields("stages", "run_stages"),
        stages=tuple(stages),
        budget=budget,
        corpus_bytes=corpus_bytes,
        distributed=profiler.distributed,
        pretrained=pretrained,
        warnings=tuple(warnings),
    )
