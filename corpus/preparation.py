"""Creating a prepared corpus: building it, reusing it, copying it, and applying the user's edits to it."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from xxhash import xxh3_128

from fidan.common.errors import UserError
from fidan.common.filesystem import get_output_kind, hash_file, mark_output_directory, stage_directory
from fidan.common.progress import ProgressFn
from fidan.corpus.builder import CorpusBuilder
from fidan.corpus.cleaning import is_empty
from fidan.corpus.config import DataConfig
from fidan.corpus.prepared_corpus import (
    MANIFEST_FILENAME,
    PRIOR_TRAINING_DIRECTORY,
    SPLIT_FILENAMES,
    TOKENIZER_FILENAME,
    TOKENS_DIRECTORY,
    Corpus,
    Manifest,
    hash_files,
)
from fidan.corpus.readers.fingerprint import hash_source
from fidan.corpus.readers.sources import list_local_files
from fidan.corpus.records import write_records
from fidan.corpus.recount import recount_report
from fidan.corpus.redaction.identifiers import IdentifierKind
from fidan.corpus.redaction.replacement import redact_record
from fidan.corpus.report import DROP_REASONS

REPORT_FILENAME = "report.txt"


@dataclass(frozen=True)
class _InputSummary:
    """The `fingerprint` and `data_digest` of a manifest, and the number of bytes to read, or 0 if unknown."""

    fingerprint: str
    data_digest: str
    byte_count: int


def _summarize_inputs(config: DataConfig, seed: int, prior_training_files: list[Path]) -> _InputSummary:
    data_digest = xxh3_128()
    fingerprint = xxh3_128(f"{version('fidan')} {seed} {config.model_dump_json()}".encode())
    byte_count = 0
    for source in filter(None, [*config.sources, config.validation, config.test]):
        source_digest, source_bytes = hash_source(source, config)
        data_digest.update(source_digest.encode())
        byte_count += source_bytes
        if config.get_sample_fraction(source) < 1:
            # The digest of a sampled source covers only part of its content.
            for path in list_local_files(source, skipped=[]):
                fingerprint.update(f"{path.stat().st_mtime_ns} ".encode())
    fingerprint.update(data_digest.digest())
    for path in prior_training_files:
        fingerprint.update(hash_file(path))
    return _InputSummary(fingerprint.hexdigest(), data_digest.hexdigest(), byte_count)


def _copy_prior_training_files(paths: list[Path], directory: Path) -> None:
    prior_directory = directory / PRIOR_TRAINING_DIRECTORY
    prior_directory.mkdir()
    for index, path in enumerate(paths):
        shutil.copyfile(path, prior_directory / f"{index}.jsonl")


def _save_manifest(manifest: Manifest, directory: Path) -> None:
    """Write the report, and `manifest` with the digests of the new split files in `directory`."""
    (directory / REPORT_FILENAME).write_text(manifest.report.to_text(), "utf-8")
    manifest.file_digests = hash_files(directory, SPLIT_FILENAMES.values())
    manifest.save(directory)


def _remove_tokenizer_files(directory: Path) -> None:
    (directory / TOKENIZER_FILENAME).unlink(missing_ok=True)
    if (directory / TOKENS_DIRECTORY).exists():
        shutil.rmtree(directory / TOKENS_DIRECTORY)


def _check_edited_records(corpus: Corpus) -> None:
    """Parse every record, and raise `UserError` for one that is empty or has no source of the mixture."""
    weight_count = len(corpus.manifest.data.mix)
    for split, filename in SPLIT_FILENAMES.items():
        for record_number, record in enumerate(corpus.iter_records(split), 1):
            location = f"{corpus.directory / filename}, record {record_number},"
            if is_empty(record) or not any(text for _, text in record.iter_scored_parts()):
                raise UserError(f"{location} is {DROP_REASONS['empty']}. Complete it, or delete its line.")
            if weight_count and record.source not in range(weight_count):
                raise UserError(
                    f'{location} has "source": {record.source}, '
                    f"but the mixture has the sources 0 to {weight_count - 1}. Correct it."
                )


def _write_redacted_splits(
    corpus: Corpus, directory: Path, kept_identifiers: Sequence[IdentifierKind]
) -> Manifest:
    """Write the splits of `corpus` that were not supplied to `directory`, and return the new manifest."""
    counts: Counter[IdentifierKind] = Counter()
    for split in corpus.list_redactable_splits():
        records = (redact_record(record, kept_identifiers, counts) for record in corpus.iter_records(split))
        write_records(directory / SPLIT_FILENAMES[split], records)
    data_config = corpus.manifest.data.model_copy(update={"keep_identifiers": list(kept_identifiers)})
    report = corpus.report.model_copy(update={"redacted": dict(sorted(counts.items()))})
    return corpus.manifest.model_copy(update={"data": data_config, "report": report})


def _rewrite_corpus(
    corpus: Corpus,
    directory: Path,
    is_edited: bool,
    kept_identifiers: Sequence[IdentifierKind],
    progress: ProgressFn,
) -> None:
    """Write `corpus` to `directory` with a new report, and without tokenizer and token files."""
    if is_edited:
        _check_edited_records(corpus)
    manifest = corpus.manifest
    prior_training_files = corpus.list_training_files()[:-1]
    with stage_directory(directory) as staged_directory:
        for filename in SPLIT_FILENAMES.values():
            shutil.copyfile(corpus.directory / filename, staged_directory / filename)
        if manifest.predates_redaction:
            manifest = _write_redacted_splits(corpus, staged_directory, kept_identifiers)
        _copy_prior_training_files(prior_training_files, staged_directory)
        report = recount_report(
            manifest.report, staged_directory, manifest.data, prior_training_files, progress
        )
        report.edited = is_edited
        content_digest = corpus.content_digest
        original_fingerprint = manifest.original_fingerprint or manifest.fingerprint
        changes = {
            "fingerprint": content_digest,
            "original_fingerprint": original_fingerprint if is_edited else None,
            "data_digest": content_digest,
            "report": report,
        }
        _save_manifest(manifest.model_copy(update=changes), staged_directory)
        _remove_tokenizer_files(directory)


def _copy_files(source_directory: Path, directory: Path) -> None:
    """Replace the corpus in `directory` with that in `source_directory`. Other files are not copied."""
    names = [
        *SPLIT_FILENAMES.values(),
        PRIOR_TRAINING_DIRECTORY,
        TOKENIZER_FILENAME,
        TOKENS_DIRECTORY,
        REPORT_FILENAME,
        MANIFEST_FILENAME,
    ]
    with stage_directory(directory) as staged_directory:
        # `Path.copy` does not copy permissions, so a read-only corpus gives a writable copy.
        for path in filter(Path.exists, (source_directory / name for name in names)):
            path.copy_into(staged_directory)
        _remove_tokenizer_files(directory)


def copy_corpus(
    corpus: Corpus, directory: Path, progress: ProgressFn, kept_identifiers: Sequence[IdentifierKind] = ()
) -> Corpus:
    """Copy `corpus` to `directory`, which may be its own, and apply any edits to its split files there.

    If `corpus` predates redaction, the copy has placeholders for all but `kept_identifiers`.
    """
    is_same_directory = corpus.directory.resolve() == directory.resolve()
    if not is_same_directory:
        _check_edits_not_discarded(directory, corpus)
        mark_output_directory(directory, "corpus")
    is_edited = corpus.has_pending_edits()
    if is_edited or corpus.has_unscreened_identifiers():
        _rewrite_corpus(corpus, directory, is_edited, kept_identifiers, progress)
    else:
        corpus.check_tokenizer_unmodified()
        if not is_same_directory:
            _copy_files(corpus.directory, directory)
    return Corpus(directory)


def _open_existing_corpus(directory: Path) -> Corpus | None:
    """Return the corpus in `directory`, or None if there is none or it is incomplete."""
    try:
        return Corpus(directory)
    except UserError:
        return None


def _check_edits_not_discarded(directory: Path, replacement: Corpus | None = None) -> None:
    """Raise `UserError` if `directory` has a corpus with edits that `replacement` does not have."""
    corpus = _open_existing_corpus(directory)
    is_working_copy = (
        get_output_kind(directory.parent) == "experiment" or get_output_kind(directory.parent.parent) == "run"
    )
    if not corpus or is_working_copy:
        return
    manifest = corpus.manifest
    is_previous_copy = replacement and manifest.fingerprint in (
        replacement.manifest.fingerprint,
        replacement.content_digest,
    )
    if corpus.has_pending_edits() or (manifest.original_fingerprint and not is_previous_copy):
        raise UserError(
            f"The split files in {directory} were edited, and preparing other data or settings there would "
            "discard the edits. Choose another --out, or delete that directory."
        )


def prepare_corpus(
    config: DataConfig, seed: int, directory: Path, prior_training_files: list[Path], progress: ProgressFn
) -> tuple[Corpus, bool]:
    """Build the corpus in `directory`, unless it has one from the same inputs, whose edits are then kept.

    Return the corpus and whether it was reused. The held-out splits do not overlap `prior_training_files`.
    """
    inputs = _summarize_inputs(config, seed, prior_training_files)
    if corpus := _open_existing_corpus(directory):
        manifest = corpus.manifest
        if inputs.fingerprint == (manifest.original_fingerprint or manifest.fingerprint):
            return copy_corpus(corpus, directory, progress), True
    _check_edits_not_discarded(directory)
    mark_output_directory(directory, "corpus")
    with stage_directory(directory) as staged_directory:
        builder = CorpusBuilder(
            config, seed, prior_training_files, staged_directory, progress, inputs.byte_count or None
        )
        report = builder.build()
        _copy_prior_training_files(prior_training_files, staged_directory)
        manifest = Manifest(
            fingerprint=inputs.fingerprint, data_digest=inputs.data_digest, data=config, report=report
        )
        _save_manifest(manifest, staged_directory)
        _remove_tokenizer_files(directory)
    return Corpus(directory), False
