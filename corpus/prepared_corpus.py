"""A prepared corpus on disk: the split files, a manifest, a report, a tokenizer and token files."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from math import ceil
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError, model_validator
from tokenizers import Tokenizer
from xxhash import xxh3_128

from fidan.common.errors import UserError, wrap_parse_errors
from fidan.common.filesystem import find_run_directory, hash_file, stage_directory
from fidan.common.paths import StrPath
from fidan.common.progress import ProgressFn
from fidan.common.shell import quote_path
from fidan.corpus.config import DataConfig, TokenizerConfig, migrate_tokenizer_config
from fidan.corpus.records import Record, batch_by_size, read_records
from fidan.corpus.redaction.identifiers import IDENTIFIER_DESCRIPTIONS
from fidan.corpus.redaction.replacement import redact_record, remove_identifiers
from fidan.corpus.report import CorpusReport
from fidan.corpus.tokenization.token_file import TokenFile
from fidan.corpus.tokenization.tokenizer import (
    TOKENIZER_TRAINERS,
    build_tokenizer,
    choose_sample_bytes,
    load_tokenizer,
    wrap_unknown_character_errors,
)

MANIFEST_FILENAME = "corpus.json"
SPLIT_FILENAMES = {split: f"{split}.jsonl" for split in ("train", "validation", "test")}
TOKENIZER_FILENAME = "tokenizer.json"
CORPUS_LINK_FILENAME = ".fidan.corpus"
TOKENS_DIRECTORY = "tokens"
# Contains copies of the training files of the runs that a model was initialized from.
PRIOR_TRAINING_DIRECTORY = "seen"
# The corpus of a finished run, relative to the run directory.
RUN_CORPUS_DIRECTORY = Path("work", "corpus")
# FAT stores modification times at this resolution.
MTIME_TOLERANCE_SECONDS = 2

# Maps a record and the corpus language to the text that a tokenizer is trained on.
type TextExtractor = Callable[[Record, str | None], str]


def get_record_text(record: Record, language: str | None) -> str:
    """Return the text of `record`, including system messages. This is the default `TextExtractor`."""
    return record.full_text


def hash_files(directory: Path, paths: Iterable[StrPath]) -> dict[str, str]:
    """Return the digest of each of `paths`, which are relative to `directory`, by its POSIX form."""
    return {Path(path).as_posix(): hash_file(directory / path).hex() for path in paths}


def _hash_tokenizer_files(directory: Path) -> dict[str, str]:
    """Return the digests of tokenizer.json and the token files in `directory`, as far as they exist."""
    paths = [*directory.glob(TOKENIZER_FILENAME), *directory.glob(f"{TOKENS_DIRECTORY}/[0-9]*")]
    return hash_files(directory, sorted(path.relative_to(directory) for path in paths))


class Manifest(BaseModel):
    """The content of corpus.json. Format 1 has other keys in `tokenizer`, and no digest but `fingerprint`."""

    format: Literal[2] = 2
    # A digest of all inputs that determine the splits, including any edits to the split files.
    fingerprint: str
    # The fingerprint before the first edit, or None if there was none.
    original_fingerprint: str | None = None
    # A digest of the content of the sources, or of the edited split files, without paths or settings.
    data_digest: str | None = None
    # The digests of the split files, the tokenizer and the token files, by relative path.
    file_digests: dict[str, str] = {}
    data: DataConfig
    tokenizer: TokenizerConfig | None = None
    report: CorpusReport

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, values: object) -> object:
        if not isinstance(values, dict) or values.get("format") != 1:
            return values
        migrated = values | {"format": 2}
        if isinstance(values.get("data"), dict):
            # No identifier was redacted in format 1.
            migrated["data"] = values["data"] | {"keep_identifiers": list(IDENTIFIER_DESCRIPTIONS)}
        if isinstance(values.get("tokenizer"), dict):
            migrated["tokenizer"] = migrate_tokenizer_config(values["tokenizer"])
        return migrated

    @model_validator(mode="after")
    def _validate_split_names(self) -> Self:
        if not self.report.splits.keys() == self.report.bytes.keys() == SPLIT_FILENAMES.keys():
            raise ValueError(f"the report must have the splits {', '.join(SPLIT_FILENAMES)}")
        return self

    @property
    def predates_redaction(self) -> bool:
        """Whether the split files are those of format 1, which alone has no `data_digest`."""
        return self.data_digest is None

    def save(self, directory: Path) -> None:
        (directory / MANIFEST_FILENAME).write_text(self.model_dump_json(indent=2), "utf-8")


class Corpus:
    """The prepared corpus in `directory`. Opening it does not modify any file."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        try:
            self.manifest = Manifest.model_validate_json((directory / MANIFEST_FILENAME).read_bytes())
            for split in self.manifest.report.splits:
                self.get_split_path(split).stat()
        except FileNotFoundError as error:
            raise UserError(
                f"{directory} is an incomplete corpus: {error.filename} is missing. "
                "Run `fidan prepare` again."
            ) from None
        except ValidationError:
            raise UserError(
                f"{directory / MANIFEST_FILENAME} is damaged, or from a later fidan version. "
                "Restore it, or run `fidan prepare` again."
            ) from None
        self.report = self.manifest.report
        self._opened_token_files: list[TokenFile] = []

    def get_split_path(self, split: str) -> Path:
        return self.directory / SPLIT_FILENAMES[split]

    @cached_property
    def split_digests(self) -> dict[str, str]:
        """The current digest of each split file, by file name."""
        return hash_files(self.directory, SPLIT_FILENAMES.values())

    @property
    def content_digest(self) -> str:
        """A digest of the current split files, and of the prior training files."""
        prior_digests = [hash_file(path).hex() for path in self.list_training_files()[:-1]]
        return xxh3_128("".join([*self.split_digests.values(), *prior_digests]).encode()).hexdigest()

    def has_pending_edits(self) -> bool:
        """Return whether a split file has changed since the report and the token files were written."""
        if recorded_digests := self.manifest.file_digests:
            return not self.split_digests.items() <= recorded_digests.items()
        return self._has_format_1_edits()

    def _has_format_1_edits(self) -> bool:
        """Detect edits without digests, from modification times, record counts and the token files."""
        manifest_time = (self.directory / MANIFEST_FILENAME).stat().st_mtime
        for split, record_count in self.report.splits.items():
            is_newer = self.get_split_path(split).stat().st_mtime > manifest_time + MTIME_TOLERANCE_SECONDS
            if is_newer or sum(1 for _ in self.iter_records(split)) != record_count:
                return True
        if not self.manifest.tokenizer or not (self.directory / TOKENIZER_FILENAME).is_file():
            return False
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            self._write_token_files(directory, self.load_tokenizer(), lambda *_: None)
            token_digests = _hash_tokenizer_files(directory)
        return not token_digests.items() <= _hash_tokenizer_files(self.directory).items()

    def has_unscreened_identifiers(self) -> bool:
        """Return whether the corpus predates redaction, and its text or learned tokens have an identifier."""
        if not self.manifest.predates_redaction:
            return False
        records = chain.from_iterable(map(self.iter_records, self.list_redactable_splits()))
        if any(redact_record(record) != record for record in records):
            return True
        config = self.manifest.tokenizer
        if not (config and config.name == "bpe" and (self.directory / TOKENIZER_FILENAME).is_file()):
            return False
        tokenizer = self.load_tokenizer()
        tokens = tokenizer.decode_batch([[token_id] for token_id in range(tokenizer.get_vocab_size())])
        return any(remove_identifiers(token) != token for token in tokens)

    def check_tokenizer_current(self) -> None:
        """Raise `UserError` if tokenizer.json can contain an identifier, or text that an edit has removed."""
        if self.has_pending_edits():
            cause = "was edited after its tokenizer was trained"
        elif self.has_unscreened_identifiers():
            cause = "was prepared by fidan 0.1.0, so its tokenizer can contain identifiers"
        else:
            return
        path = quote_path(self.directory)
        raise UserError(f"{self.directory} {cause}. Update it with `fidan prepare {path} --out {path}`.")

    def list_redactable_splits(self) -> list[str]:
        """Return the names of the splits that the user did not supply."""
        overlap = self.report.overlap
        return [split for split in SPLIT_FILENAMES if not (split in overlap and overlap[split].supplied)]

    def iter_records(self, split: str, kind: str | None = None) -> Iterator[Record]:
        """Iterate over the records of `split`, restricted to `kind` unless it is None."""
        records = read_records(self.get_split_path(split))
        return (record for record in records if kind is None or record.kind == kind)

    def iter_all_records(self, kind: str | None = None) -> Iterator[Record]:
        """Iterate over the records of all splits, restricted to `kind` unless it is None."""
        return (record for split in self.report.splits for record in self.iter_records(split, kind))

    def list_training_files(self) -> list[Path]:
        """Return the training files of the runs that the model was initialized from, then train.jsonl."""
        prior_files = sorted(self.directory.glob(f"{PRIOR_TRAINING_DIRECTORY}/*.jsonl"))
        return [*prior_files, self.get_split_path("train")]

    def iter_training_records(self) -> Iterator[Record]:
        """Iterate over the records of all training files, starting with train.jsonl."""
        return chain.from_iterable(map(read_records, reversed(self.list_training_files())))

    def iter_training_and_validation_records(self) -> Iterator[Record]:
        """Iterate over all records that influenced the model. Validation records select its checkpoint."""
        return chain(self.iter_training_records(), self.iter_records("validation"))

    def load_tokenizer(self) -> Tokenizer:
        return load_tokenizer(str(self.directory))

    @property
    def _token_file_count(self) -> int:
        """The number of token files: one per source of a mixture, and otherwise one."""
        return max(len(self.manifest.data.mix), 1)

    def open_token_files(self) -> list[TokenFile]:
        """Open the tokenized training documents."""
        token_files = [
            TokenFile.open(self.directory / TOKENS_DIRECTORY / str(source_index))
            for source_index in range(self._token_file_count)
        ]
        self._opened_token_files += token_files
        return token_files

    def close(self) -> None:
        """Unmap the token files, so that Windows can rename or delete `directory`."""
        for token_file in self._opened_token_files:
            token_file.close()

    def sample_training_records(self, max_bytes: int) -> Iterator[Record]:
        """Iterate over evenly spaced training records of about `max_bytes` in total, to learn tokens from."""
        stride = max(ceil(self.report.bytes["train"] / max_bytes), 1)
        records = islice(self.iter_records("train"), 0, None, stride)
        # A dialogue's text has no punctuation, without which `remove_identifiers` would miss an identifier.
        return (redact_record(record) if record.kind == "dialogues" else record for record in records)

    def train_tokenizer(
        self, config: TokenizerConfig, extract_text: TextExtractor = get_record_text
    ) -> Tokenizer:
        """Train a tokenizer on a strided sample of the training split, or load the one that `config` names.

        A character vocabulary without byte fallback must cover every split, so it is built from all records.
        """
        language = self.manifest.data.language
        texts: Iterator[str]
        if config.name == "characters" and not config.byte_fallback:
            texts = (
                text
                for record in self.iter_all_records()
                for text in (extract_text(record, language), *(text for _, text in record.parts))
            )
        else:
            records = self.sample_training_records(choose_sample_bytes(config))
            texts = (extract_text(record, language) for record in records)
        # An existing tokenizer receives chat tokens later, and only if it has no chat template.
        chat = "conversations" in self.report.kinds and config.name in TOKENIZER_TRAINERS
        return build_tokenizer(config, texts, language, chat)

    def _has_valid_token_files(self) -> bool:
        """Return whether the tokenizer and the token files exist and are unchanged."""
        recorded_digests = self.manifest.file_digests
        digests = _hash_tokenizer_files(self.directory)
        if TOKENIZER_FILENAME not in digests or not (self.directory / TOKENS_DIRECTORY).is_dir():
            return False
        if TOKENIZER_FILENAME not in recorded_digests:
            # For format 1, `has_pending_edits` has compared the token files with the text.
            return True
        return recorded_digests == digests | self._get_recorded_split_digests()

    def _get_recorded_split_digests(self) -> dict[str, str]:
        recorded_digests = self.manifest.file_digests or self.split_digests
        return {name: digest for name, digest in recorded_digests.items() if name in SPLIT_FILENAMES.values()}

    def check_tokenizer_unmodified(self) -> None:
        """Raise `UserError` if tokenizer.json was modified, since the token files would not match it."""
        path = self.directory / TOKENIZER_FILENAME
        recorded_digest = self.manifest.file_digests.get(TOKENIZER_FILENAME)
        if recorded_digest and path.is_file() and hash_file(path).hex() != recorded_digest:
            raise UserError(
                f"{path} is damaged or was edited. Delete it to have it trained again. To use an edited "
                "tokenizer, move it elsewhere and pass --set tokenizer.name=PATH."
            )

    def _is_tokenized(self, config: TokenizerConfig, tokenizer: Tokenizer | None) -> bool:
        if config != self.manifest.tokenizer or not self._has_valid_token_files():
            return False
        if tokenizer:
            return tokenizer.to_str() == self.load_tokenizer().to_str()
        # The content of a local tokenizer can change while its path stays the same.
        path = Path(config.name)
        is_local_tokenizer = path.is_absolute() and path.exists()
        return (
            not is_local_tokenizer or self.train_tokenizer(config).to_str() == self.load_tokenizer().to_str()
        )

    def _write_token_files(self, directory: Path, tokenizer: Tokenizer, progress: ProgressFn) -> None:
        """Tokenize the training documents into `TOKENS_DIRECTORY` of `directory`."""
        total_bytes = self.report.bytes["train"]
        completed_bytes = 0

        def iter_text_batches(source_index: int) -> Iterator[list[str]]:
            nonlocal completed_bytes
            records = self.iter_records("train", "text")
            if self.manifest.data.mix:
                records = (record for record in records if record.source == source_index)
            texts = (record.text for record in records)
            for batch in batch_by_size(texts, len):
                yield batch
                completed_bytes += sum(len(text.encode()) for text in batch)
                progress("Tokenizing", completed_bytes, total_bytes)

        tokens_directory = directory / TOKENS_DIRECTORY
        tokens_directory.mkdir()
        with wrap_unknown_character_errors():
            for source_index in range(self._token_file_count):
                batches = iter_text_batches(source_index)
                TokenFile.write(tokens_directory / str(source_index), batches, tokenizer, total_bytes)

    def tokenize(
        self,
        config: TokenizerConfig,
        progress: ProgressFn,
        extract_text: TextExtractor = get_record_text,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """Write tokenizer.json and the token files, unless they already exist for the same arguments.

        `tokenizer`, if given, is used instead of the one that `config` describes.
        """
        if self._is_tokenized(config, tokenizer):
            return
        if not tokenizer:
            progress("Training the tokenizer", 0, None)
            tokenizer = self.train_tokenizer(config, extract_text)
        self.close()
        with stage_directory(self.directory) as staged_directory:
            (staged_directory / TOKENIZER_FILENAME).write_text(tokenizer.to_str(pretty=True), "utf-8")
            self._write_token_files(staged_directory, tokenizer, progress)
            self.manifest.tokenizer = config
            self.manifest.file_digests = self._get_recorded_split_digests() | _hash_tokenizer_files(
                staged_directory
            )
            self.manifest.save(staged_directory)


def write_corpus_link(model_directory: Path, corpus: Corpus) -> None:
    """Record `corpus` as the training data of a model outside its run, such as a grown model."""
    link = [str(corpus.directory), corpus.manifest.fingerprint]
    (model_directory / CORPUS_LINK_FILENAME).write_text(json.dumps(link), "utf-8")


def _open_training_corpus(directory: Path) -> Corpus:
    """Open the corpus of a finished run. Leak checks rely on it, so it must be as the run left it."""
    corpus = Corpus(directory)
    for filename, digest in corpus.split_digests.items():
        if corpus.manifest.file_digests.get(filename, digest) != digest:
            raise UserError(
                f"{directory / filename} has changed since training, so the model's training data is "
                "unknown. Restore it, or pass a copy of the model directory instead of the run."
            )
    return corpus


def find_training_corpus(model: StrPath) -> Corpus | None:
    """Return the corpus of the run that `model` belongs to or was grown from, if it still exists."""
    link_path = Path(model, CORPUS_LINK_FILENAME)
    if link_path.is_file():
        with wrap_parse_errors(link_path, "Restore it, or grow the model again."):
            directory_name, fingerprint = json.loads(link_path.read_bytes())
            corpus_directory = Path(directory_name)
        if not corpus_directory.is_dir():
            return None
        corpus = _open_training_corpus(corpus_directory)
        return corpus if corpus.manifest.fingerprint == fingerprint else None
    run_directory = find_run_directory(model)
    if run_directory and (run_directory / RUN_CORPUS_DIRECTORY).is_dir():
        return _open_training_corpus(run_directory / RUN_CORPUS_DIRECTORY)
    return None
