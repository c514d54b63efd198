"""The inputs of a run: its corpus, tokenizer, tasks and plan."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Self, cast

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from fidan.common.progress_reporter import ProgressReporter
from fidan.corpus.config import TokenizerConfig
from fidan.corpus.prepared_corpus import Corpus
from fidan.evaluation.encoding import RecordEncoder
from fidan.evaluation.turns.speech_text import get_normalized_text
from fidan.pipeline import tokenizer_setup
from fidan.pipeline.replay import open_replay_corpus
from fidan.trainers.config.overrides import RecipeOverrides, TokenizerOverrides, TransferOverrides
from fidan.trainers.distributed import DistributedContext
from fidan.trainers.model_setup.pretrained import PretrainedSource
from fidan.trainers.planning.budget import Budget, Plan
from fidan.trainers.planning.compute_budget import ComputeBudget, estimate_compute_budget
from fidan.trainers.planning.growth_planning import plan_growth
from fidan.trainers.planning.planner import plan_recipe, plan_tokenizer
from fidan.trainers.planning.request import PlanRequest, resolve_request
from fidan.trainers.planning.stage_allocation import scale_dataset_stats
from fidan.trainers.planning.throughput import DeviceProfiler
from fidan.trainers.tasks.base import Task, TaskInputs
from fidan.trainers.tasks.registry import TASKS, TaskSpec, get_default_stage_kinds


def _wrap_corpus_tokenizer(
    corpus: Corpus, config: TokenizerConfig, has_conversations: bool
) -> PreTrainedTokenizerFast:
    """Wrap the corpus's tokenizer for transformers, with the BOS, EOS and padding tokens of `config`."""
    return PreTrainedTokenizerFast(
        tokenizer_object=corpus.load_tokenizer(),
        bos_token=config.bos_token,
        eos_token=config.chat_tokens[-1] if has_conversations else config.bos_token,
        pad_token=config.pad_token or config.bos_token,
    )


def _constrain_overrides(
    pretrained: PretrainedSource, requested: RecipeOverrides, reporter: ProgressReporter
) -> RecipeOverrides:
    """Constrain `requested` to the pretrained model, and warn about tokenizer settings that are ignored."""
    overrides = pretrained.constrain_overrides(requested)
    if ignored_keys := pretrained.list_ignored_keys(requested):
        reporter.log(f"--from uses its model's tokenizer, and ignores {', '.join(ignored_keys)}.", "yellow")
    return overrides


def _select_task_specs(stage_kinds: Iterable[str]) -> list[TaskSpec]:
    """Return one spec for each task class that `stage_kinds` use, in order of first use."""
    specs_by_class_path: dict[str, TaskSpec] = {}
    for stage_kind in stage_kinds:
        specs_by_class_path.setdefault(TASKS[stage_kind].class_path, TASKS[stage_kind])
    return list(specs_by_class_path.values())


def _reserve_special_tokens(corpus: Corpus, overrides: RecipeOverrides) -> RecipeOverrides:
    """Count the default tasks' special tokens toward `vocab_size`, which is an efficient matmul dimension."""
    special_tokens = [
        token
        for record_kind, stage_kind in get_default_stage_kinds().items()
        if record_kind in corpus.report.kinds
        for token in TASKS[stage_kind].load_class().get_special_tokens(corpus)
    ]
    if not special_tokens:
        return overrides
    return RecipeOverrides(tokenizer=TokenizerOverrides(extra_special_tokens=special_tokens)) | overrides


def _get_pinned_revision(overrides: RecipeOverrides, hub_id: str) -> str | None:
    return dict(overrides.hub_revisions or ()).get(hub_id)


def _adapt_pretrained_tokenizer(
    corpus: Corpus, request: PlanRequest, compute_budget: ComputeBudget, reporter: ProgressReporter
) -> PlanRequest:
    """Plan `transfer`, and return `request` with it and with the pretrained model that results."""
    pretrained = request.pretrained
    assert pretrained
    config = tokenizer_setup.choose_transfer(corpus, request, compute_budget)
    if config.changes_vocabulary:
        has_replay = bool(request.overrides.replay.source)
        original_size = pretrained.vocab_size
        pretrained = tokenizer_setup.learn_transfer(corpus, pretrained, config, has_replay, reporter)
        changes = []
        if pretrained.learned_token_ids:
            changes.append(f"{len(pretrained.learned_token_ids):,} tokens learned from the data")
        if config.prune:
            changes.append("tokens that the data does not use removed, so other languages will suffer")
        changes.append(f"the vocabulary goes from {original_size:,} to {pretrained.vocab_size:,} tokens")
        reporter.log(f"Tokenizer: {'; '.join(changes)}. --set transfer.method=keep leaves it unchanged.")
    settings = RecipeOverrides(
        transfer=TransferOverrides(**config.model_dump()),
        tokenizer=TokenizerOverrides(vocab_size=pretrained.vocab_size),
    )
    return replace(request, overrides=request.overrides | settings, pretrained=pretrained)


def _tokenize_corpus(
    corpus: Corpus, request: PlanRequest, config: TokenizerConfig, reporter: ProgressReporter
) -> PlanRequest:
    """Tokenize `corpus` and its replay text. Return `request`, with a Hub tokenizer's commit."""
    tokenizer = None
    if request.pretrained:
        tokenizer = tokenizer_setup.get_text_tokenizer(request.pretrained.load_tokenizer())
    elif tokenizer_setup.is_hub_tokenizer(config):
        revision = _get_pinned_revision(request.overrides, config.name)
        tokenizer, commit_hash = tokenizer_setup.load_hub_tokenizer(corpus, config, revision)
        pin = RecipeOverrides(hub_revisions=[(config.name, commit_hash)])
        request = replace(request, overrides=request.overrides | pin)
    corpus.tokenize(config, reporter.update, get_normalized_text, tokenizer)
    if request.overrides.replay.source:
        open_replay_corpus(corpus).tokenize(config, reporter.update, tokenizer=tokenizer)
    return request


class RunContext:
    """Everything that the stages of a run read. Create it with `from_overrides` or `from_plan`.

    `tokenizer` is the one that is exported. It encodes plain text to the same ids as the corpus's tokenizer.
    `tasks` holds the task of each stage under its `TaskSpec.class_path`, in training order.
    """

    plan: Plan

    def __init__(
        self,
        corpus: Corpus,
        pretrained: PretrainedSource | None,
        tokenizer_config: TokenizerConfig,
        stage_kinds: Iterable[str],
        reporter: ProgressReporter,
    ) -> None:
        self.corpus = corpus
        self.pretrained = pretrained
        special_tokens_by_spec = {
            spec: spec.load_class().get_special_tokens(corpus) for spec in _select_task_specs(stage_kinds)
        }
        self._init_tokenizer(tokenizer_config, special_tokens_by_spec)
        self.tasks: dict[str, Task] = {}
        for spec, special_tokens in special_tokens_by_spec.items():
            if spec.setup_label:
                reporter.update(spec.setup_label, 0, None)
            inputs = TaskInputs(spec, corpus, self.tokenizer, self.encoder, special_tokens)
            self.tasks[spec.class_path] = spec.load_class()(inputs)

    @classmethod
    def from_overrides(
        cls,
        corpus: Corpus,
        overrides: RecipeOverrides,
        budget: Budget,
        start_time: float,
        device: str,
        trust_remote_code: bool,
        reporter: ProgressReporter,
        data_scale: float = 1.0,
    ) -> Self:
        """Tokenize `corpus`, and plan a new run on `data_scale` times its training data."""
        pretrained = None
        if overrides.start_from:
            revision = _get_pinned_revision(overrides, overrides.start_from)
            pretrained = PretrainedSource(overrides.start_from, trust_remote_code, revision)
            if "dialogues" in corpus.report.kinds:
                # A turn model cannot have adapters, so one that the run starts from is merged.
                overrides = RecipeOverrides(tuning="full") | overrides
            overrides = _constrain_overrides(pretrained, overrides, reporter)
        else:
            overrides = _reserve_special_tokens(corpus, overrides)

        report = corpus.report
        profiler = DeviceProfiler(DistributedContext.from_environment(device))
        corpus_bytes = round(data_scale * report.bytes["train"])
        request = resolve_request(overrides, budget, list(report.kinds), corpus_bytes, profiler, pretrained)
        for warning in request.warnings:
            reporter.log(warning, "yellow")
        compute_budget = estimate_compute_budget(request, start_time, profiler)
        if pretrained:
            request = _adapt_pretrained_tokenizer(corpus, request, compute_budget, reporter)
            request = plan_growth(request, compute_budget)
        tokenizer_config = plan_tokenizer(request, compute_budget)
        request = _tokenize_corpus(corpus, request, tokenizer_config, reporter)

        stage_kinds = [cast(str, stage.kind) for stage in request.stages]
        context = cls(corpus, request.pretrained, tokenizer_config, stage_kinds, reporter)
        dataset_stats = [
            context.tasks[TASKS[stage_kind].class_path].get_dataset_stats(stage.source)
            for stage_kind, stage in zip(stage_kinds, request.stages, strict=True)
        ]
        context.plan = plan_recipe(
            request,
            compute_budget,
            context.vocab_size,
            scale_dataset_stats(dataset_stats, data_scale),
            evaluate_full_test=report.overlap["test"].supplied,
        )
        return context

    @classmethod
    def from_plan(
        cls, corpus: Corpus, plan: Plan, trust_remote_code: bool, reporter: ProgressReporter
    ) -> Self:
        """Recreate the context of a run that was planned before, whose `corpus` is already tokenized."""
        recipe = plan.recipe
        pretrained = PretrainedSource.from_recipe(recipe, trust_remote_code) if recipe.start_from else None
        if pretrained and recipe.transfer.changes_vocabulary:
            pretrained = tokenizer_setup.load_transfer(corpus, pretrained, recipe.transfer)
        return cls._from_pretrained(corpus, plan, pretrained, reporter)

    @classmethod
    def _from_pretrained(
        cls, corpus: Corpus, plan: Plan, pretrained: PretrainedSource | None, reporter: ProgressReporter
    ) -> Self:
        stage_kinds = [stage.kind for stage in plan.recipe.stages]
        context = cls(corpus, pretrained, plan.recipe.tokenizer, stage_kinds, reporter)
        context.plan = plan
        return context

    def with_pretrained(self, pretrained: PretrainedSource) -> Self:
        """Return a context in which `pretrained` can be evaluated. It must not be used for training."""
        return self._from_pretrained(self.corpus, self.plan, pretrained, ProgressReporter(quiet=True))

    @property
    def replay_corpus(self) -> Corpus | None:
        return open_replay_corpus(self.corpus) if self.plan.recipe.replay.source else None

    @property
    def new_token_ids(self) -> tuple[int, ...]:
        """The tokens that the tasks add or the chat template writes, which a base may not have learned."""
        chat_encoder = self.encoder.chat_encoder
        if not chat_encoder or not self.plan.recipe.lora_trains_added_tokens:
            return self._added_token_ids
        return tuple({*self._added_token_ids, *chat_encoder.template_token_ids})

    def get_export_dtype(self, model: PreTrainedModel) -> torch.dtype:
        return self.pretrained.get_export_dtype(model) if self.pretrained else torch.float32

    def _init_tokenizer(
        self, config: TokenizerConfig, special_tokens_by_spec: dict[TaskSpec, list[str]]
    ) -> None:
        """Load the tokenizer, add the special tokens that the tasks need, and set the derived attributes."""
        has_conversations = "conversations" in self.corpus.report.kinds
        if self.pretrained:
            self.tokenizer = self.pretrained.load_tokenizer()
        else:
            self.tokenizer = _wrap_corpus_tokenizer(self.corpus, config, has_conversations)
        original_vocab_size = len(self.tokenizer)
        self.had_chat_template = bool(self.tokenizer.chat_template)
        for spec, special_tokens in special_tokens_by_spec.items():
            self.tokenizer.add_tokens(special_tokens, special_tokens=True)
            spec.load_class().configure_tokenizer(self.tokenizer, config)

        self._added_token_ids = tuple(range(original_vocab_size, len(self.tokenizer)))
        pretrained_vocab_size = self.pretrained.vocab_size if self.pretrained else 0
        self.vocab_size = max(len(self.tokenizer), pretrained_vocab_size)
        self.encoder = RecordEncoder.from_tokenizer(self.tokenizer, has_conversations)
        # An assistant message ends at its EOS token, and a document at the BOS token of the next one.
        chat_encoder = self.encoder.chat_encoder
        self.eos_token_ids = list(chat_encoder.eos_token_ids) if chat_encoder else []
        bos_token_id = cast(int, self.tokenizer.convert_tokens_to_ids(config.bos_token))
        self.eos_token_ids += [self.tokenizer.eos_token_id, bos_token_id]

    def get_task(self, stage_index: int) -> Task:
        """Return the task of `recipe.stages[stage_index]`. A negative index counts from the end."""
        return self.tasks[self.plan.recipe.stages[stage_index].task_spec.class_path]

    def get_evaluation_tasks(self, stage_index: int) -> list[Task]:
        """Return the tasks on which the model can be evaluated after `stage_index`, in training order."""
        task = self.get_task(stage_index)
        if task.converts_model:
            return [task]
        return list(dict.fromkeys(self.get_task(index) for index in range(stage_index + 1)))
