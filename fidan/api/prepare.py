"""`prepare` and `audit`: the corpus stage without training. Neither imports PyTorch."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fidan.common.filesystem import lock_output_directory
from fidan.common.paths import StrPath
from fidan.common.progress_reporter import ProgressReporter
from fidan.common.public_function import wrap_public_function
from fidan.corpus.audit import AuditResult, audit_sources
from fidan.corpus.config import TokenizerConfig
from fidan.corpus.readers.sources import pin_source
from fidan.evaluation.turns.speech_text import get_normalized_text
from fidan.pipeline.corpus_setup import build_or_copy_corpus
from fidan.pipeline.overrides import build_data_config, check_inputs_outside, gather_overrides
from fidan.pipeline.results import CorpusResult
from fidan.pipeline.source_arguments import DataInput, accept_python_sources, resolve_source
from fidan.trainers.config.overrides import RecipeOverrides, TokenizerOverrides
from fidan.trainers.config.validation import validate_config
from fidan.trainers.planning import heuristics

# `prepare` has no budget, so it sizes the vocabulary for the default FLOPs budget divided by this.
FLOPS_BUDGET_DIVISOR = 10


def _build_tokenizer_config(overrides: RecipeOverrides, train_bytes: int) -> TokenizerConfig:
    """Build the `tokenizer` section of `overrides`, with a default `vocab_size` for `train_bytes` of text."""
    flops_budget = heuristics.get_default_flops_budget(train_bytes) / FLOPS_BUDGET_DIVISOR
    size = heuristics.choose_model_size(flops_budget, train_bytes)
    defaults = TokenizerOverrides(vocab_size=size.vocab_size)
    return validate_config(TokenizerConfig, (defaults | overrides.tokenizer).to_dict())


@wrap_public_function
@accept_python_sources
def prepare(
    data: DataInput = (),
    *,
    out: StrPath,
    quiet: bool = False,
    sample: bool = False,
    recipe: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int | None = None,
    validation: DataInput | None = None,
    test: DataInput | None = None,
    mix: Sequence[float | str] | None = None,
    group_column: str | None = None,
    speeches: bool = False,
    chats_as: str | None = None,
    keep_identifiers: Sequence[str] | None = None,
    language: str | None = None,
    encoding: str | None = None,
    text_column: str | None = None,
    prompt_column: str | None = None,
    reply_column: str | None = None,
    subset: str | None = None,
    limit: int | None = None,
) -> CorpusResult:
    """Read, clean, deduplicate, split and tokenize `data` into the directory `out`, and return the report.

    The other keywords are as for `train`.
    """
    overrides = gather_overrides(
        data,
        sample=sample,
        recipe=recipe,
        settings=settings,
        seed=seed,
        validation=validation,
        test=test,
        mix=mix,
        group_column=group_column,
        speeches=speeches,
        chats_as=chats_as,
        keep_identifiers=keep_identifiers,
        language=language,
        encoding=encoding,
        text_column=text_column,
        prompt_column=prompt_column,
        reply_column=reply_column,
        subset=subset,
        limit=limit,
    )
    output_directory = Path(out)
    check_inputs_outside(output_directory, overrides)
    with lock_output_directory(output_directory, "corpus"), ProgressReporter(quiet) as reporter:
        corpus, overrides = build_or_copy_corpus(overrides, output_directory, reporter)
        tokenizer_config = _build_tokenizer_config(overrides, corpus.report.bytes["train"])
        corpus.tokenize(tokenizer_config, reporter.update, get_normalized_text)
    return {
        **corpus.report.model_dump(),
        "corpus": str(output_directory),
        "vocabulary": corpus.load_tokenizer().get_vocab_size(),
        "tokens": [token_file.token_count for token_file in corpus.open_token_files()],
    }


@wrap_public_function
@accept_python_sources
def audit(
    train: DataInput,
    test: DataInput,
    *,
    quiet: bool = False,
    language: str | None = None,
    encoding: str | None = None,
    text_column: str | None = None,
    prompt_column: str | None = None,
    reply_column: str | None = None,
    subset: str | None = None,
    limit: int | None = None,
) -> AuditResult:
    """Find the records of `test` that overlap `train`, and return them with the shared passages."""
    overrides = gather_overrides(
        resolve_source(train, "train"),
        language=language,
        encoding=encoding,
        text_column=text_column,
        prompt_column=prompt_column,
        reply_column=reply_column,
        subset=subset,
        limit=limit,
    )
    data_config = build_data_config(overrides)
    train_source = pin_source(data_config.sources[0], data_config)
    requested_test_source = resolve_source(test, "test")
    test_source = pin_source(requested_test_source, data_config, "test")
    with ProgressReporter(quiet) as reporter:
        if test_source != requested_test_source:
            reporter.log(f"The test data is {test_source}.")
        return audit_sources(train_source, test_source, data_config, reporter.update).to_dict()
