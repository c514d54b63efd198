"""Building, reusing and checking the corpus of a command. Imports no PyTorch."""

import filecmp
import shutil
from collections.abc import Sequence
from pathlib import Path

from fidan.common.errors import UserError
from fidan.common.filesystem import find_run_directory, get_output_kind
from fidan.common.progress_reporter import ProgressReporter
from fidan.common.text import format_size
from fidan.corpus.config import DataConfig
from fidan.corpus.language import load_language_rules
from fidan.corpus.preparation import copy_corpus, prepare_corpus
from fidan.corpus.prepared_corpus import Corpus, find_training_corpus
from fidan.corpus.redaction.identifiers import IDENTIFIER_DESCRIPTIONS
from fidan.corpus.report import CorpusReport
from fidan.pipeline.data_digest import record_data_digest
from fidan.pipeline.overrides import build_data_config
from fidan.pipeline.source_arguments import pin_sources
from fidan.trainers.config.overrides import DataOverrides, RecipeOverrides, TokenizerOverrides

MIN_CORPUS_BYTES = 20_000


def build_corpus(
    overrides: RecipeOverrides,
    corpus_directory: Path,
    reporter: ProgressReporter,
    prior_training_files: Sequence[Path] = (),
) -> Corpus:
    """Prepare the data of `overrides` in `corpus_directory`, or reuse an identical corpus there.

    Text in `prior_training_files` is excluded from the validation and test splits.
    """
    corpus, is_reused = prepare_corpus(
        build_data_config(overrides),
        overrides.seed or 0,
        corpus_directory,
        list(prior_training_files),
        reporter.update,
    )
    if is_reused:
        reporter.log("The data and its settings have not changed, so the prepared corpus is reused.")
    return corpus


def _find_corpus_problem(report: CorpusReport) -> str | None:
    """Return the reason that the corpus cannot be trained on, or None."""
    if {"dialogues", "conversations"} <= report.kinds.keys():
        return "The data has both dialogues and conversations, which train different models. Pass one kind."
    total_bytes = sum(report.bytes.values())
    train_bytes = report.bytes["train"]
    if total_bytes < MIN_CORPUS_BYTES or train_bytes < MIN_CORPUS_BYTES / 2:
        return (
            f"There is too little text: {format_size(total_bytes)} after cleaning, "
            f"{format_size(train_bytes)} of it in the training split. "
            f"At least {MIN_CORPUS_BYTES // 1000} KB is needed, or about 3,500 words."
        )
    empty_splits = [split for split, record_count in report.splits.items() if not record_count]
    if empty_splits:
        return (
            f"Nothing can be held out for {' or '.join(empty_splits)}. "
            "Add more text, or pass explicit splits with --validation and --test."
        )
    return None


def _list_prior_training_files(start_from: str | None) -> list[Path]:
    """List the files that the run `start_from` was trained on. For any other model they are unknown."""
    if not start_from:
        return []
    if corpus := find_training_corpus(start_from):
        return corpus.list_training_files()
    if run_directory := find_run_directory(start_from):
        raise UserError(
            f"{run_directory} is unfinished or has lost its work/corpus, so its training data is unknown. "
            "To continue without excluding that data from the test split, pass a copy of its model directory."
        )
    return []


def _check_prepared_corpus(corpus: Corpus, data_config: DataConfig, prior_training_files: list[Path]) -> None:
    """Raise `UserError` if `data_config` or `prior_training_files` would require splitting `corpus` again."""
    requested_values = data_config.model_dump(exclude_defaults=True, exclude={"sources"})
    if corpus.manifest.predates_redaction:
        # `copy_corpus` applies this setting.
        requested_values.pop("keep_identifiers", None)
    changed_keys = [
        key for key, value in requested_values.items() if value != getattr(corpus.manifest.data, key)
    ]
    # These were excluded from the corpus's held-out splits.
    excluded_files = corpus.list_training_files()
    is_prior_data_excluded = all(
        any(filecmp.cmp(prior_file, excluded_file, shallow=False) for excluded_file in excluded_files)
        for prior_file in prior_training_files
    )
    if changed_keys or not is_prior_data_excluded:
        option = f"data.{changed_keys[0]}" if changed_keys else "--from a run, or replay.source,"
        raise UserError(
            f"{data_config.sources[0]} is split already, so {option} cannot apply. Pass the original data."
        )


def _get_corpus_settings(corpus: Corpus, uses_tokenizer: bool) -> RecipeOverrides:
    """Return the language of `corpus` and, with `uses_tokenizer`, the settings of its tokenizer."""
    manifest = corpus.manifest
    tokenizer_values = manifest.tokenizer.model_dump() if manifest.tokenizer and uses_tokenizer else {}
    return RecipeOverrides(
        data=DataOverrides(language=manifest.data.language), tokenizer=TokenizerOverrides(**tokenizer_values)
    )


def build_or_copy_corpus(
    overrides: RecipeOverrides,
    corpus_directory: Path,
    reporter: ProgressReporter,
    extra_training_files: Sequence[Path] = (),
) -> tuple[Corpus, RecipeOverrides]:
    """Build the corpus in `corpus_directory`, or copy it there if the only source is a prepared corpus."""
    overrides = pin_sources(overrides, build_data_config(overrides))
    data_config = build_data_config(overrides)
    prior_training_files = [*_list_prior_training_files(overrides.start_from), *extra_training_files]
    source_path = Path(data_config.sources[0])
    if len(data_config.sources) > 1 or get_output_kind(source_path) != "corpus":
        return build_corpus(overrides, corpus_directory, reporter, prior_training_files), overrides

    prepared_corpus = Corpus(source_path)
    _check_prepared_corpus(prepared_corpus, data_config, prior_training_files)
    # A run keeps a copy of its training data, because the prepared corpus may be changed or deleted.
    corpus = copy_corpus(prepared_corpus, corpus_directory, reporter.update, data_config.keep_identifiers)
    return corpus, _get_corpus_settings(prepared_corpus, uses_tokenizer=not overrides.start_from) | overrides


def build_training_corpus(
    overrides: RecipeOverrides,
    corpus_directory: Path,
    reporter: ProgressReporter,
    extra_training_files: Sequence[Path] = (),
) -> tuple[Corpus, RecipeOverrides]:
    """Create the corpus in `corpus_directory`, log its summary, and check that it can be trained on.

    Also return `overrides`. If the source is a prepared corpus, its settings are the defaults of those.
    Text in `extra_training_files` is excluded from the validation and test splits.
    """
    corpus, overrides = build_or_copy_corpus(overrides, corpus_directory, reporter, extra_training_files)
    for line in corpus.report.format_summary():
        reporter.log(line)
    if language := corpus.manifest.data.language:
        hint = "" if overrides.data.language else " If that is wrong, pass --language."
        reporter.log(f"Language: {load_language_rules(language).name or language}.{hint}")
    if kept_kinds := corpus.manifest.data.keep_identifiers:
        descriptions = ", ".join(IDENTIFIER_DESCRIPTIONS[kind] for kind in kept_kinds)
        reporter.log(f"Not replaced, so the model can repeat them: {descriptions}.")
    if problem := _find_corpus_problem(corpus.report):
        if str(corpus_directory.resolve()) not in (overrides.data.sources or ()):
            shutil.rmtree(corpus_directory)
        raise UserError(problem)
    return corpus, record_data_digest(corpus, overrides, reporter)
