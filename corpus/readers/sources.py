"""Reads the records of a source: a file, a directory, a Hub dataset, a Python object or the sample text."""

import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
lazy from pydoc_data.topics import topics

from fidan.common.errors import UserError
from fidan.common.filesystem import get_output_kind
from fidan.corpus.config import DataConfig
from fidan.corpus.readers.data_file import DataFile, ReadContext, RecordIterator
from fidan.corpus.readers.file_readers import read_file, read_files
from fidan.corpus.readers.files import list_files
from fidan.corpus.readers.format_detection import find_suffix_format
from fidan.corpus.readers.hub_datasets import create_hub_files, list_hub_source, pin_revision
from fidan.corpus.readers.hub_source import HUB_PREFIX, HubSource
from fidan.corpus.readers.python_objects import PYTHON_PREFIX, get_python_source
from fidan.corpus.readers.row_conversion import convert_rows
from fidan.corpus.readers.sampling import sample_files
from fidan.corpus.readers.saved_datasets import SplitRole, choose_split_directory, is_saved_dataset_dict
from fidan.corpus.records import Record, read_records
from fidan.corpus.splits import SPLIT_NAMES, get_split_path

# The language reference that is distributed with Python.
SAMPLE_SOURCE = "sample://python-reference"


def list_local_files(source: str, skipped: list[str]) -> list[Path]:
    """Return the files of `source`. A Hub dataset, a Python object and the built-in sample have none."""
    if source == SAMPLE_SOURCE or source.startswith((HUB_PREFIX, PYTHON_PREFIX)):
        return []
    path = Path(source)
    if get_output_kind(path):
        raise UserError(
            f"{source} was written by fidan. Pass a prepared corpus as the only source, or pass a file in it."
        )
    if path.is_dir():
        return list(list_files(path, skipped))
    if not path.is_file():
        raise UserError(
            f"There is no file or directory {source}. For a Hub dataset, use hf://datasets/owner/name."
        )
    return [path]


def pin_source(source: str, config: DataConfig, role: SplitRole = "train") -> str:
    """Return `source` with the commit of a Hub dataset and, for a held-out `role`, a dataset's split."""
    if source.startswith(HUB_PREFIX):
        hub_source = pin_revision(HubSource.parse(source))
        if role != "train":
            hub_source = replace(hub_source, split=list_hub_source(hub_source, config.subset, role).split)
        return str(hub_source)
    if role != "train" and is_saved_dataset_dict(Path(source)):
        return str(choose_split_directory(Path(source), role))
    return source


def list_data_files(source: str, context: ReadContext, is_sampled: bool) -> list[DataFile]:
    """Return the files of a local or Hub `source`, except those of a held-out split."""
    config = context.config
    if source.startswith(HUB_PREFIX):
        hub_source = pin_revision(HubSource.parse(source))
        return create_hub_files(hub_source, list_hub_source(hub_source, config.subset), is_sampled)
    held_out_paths = [Path(split_source) for split_source in (config.validation, config.test) if split_source]
    files = []
    for path in list_local_files(source, context.skipped):
        if any(map(path.is_relative_to, held_out_paths)):
            context.skipped.append(f"{path}: held out, so not trained on.")
        else:
            files.append(DataFile.from_path(path))
    return files


def _read_directory(files: Iterable[DataFile], root: Path, context: ReadContext) -> RecordIterator:
    """Yield the records of `files`, each with the name of the entry of `root` that contains it."""
    for file in files:
        directory_entry = Path(file.name).relative_to(root).parts[0]
        for record in read_files([file], context):
            if isinstance(record, Record):
                record.directory_entry = directory_entry
            yield record


def _is_split_file(path: Path) -> bool:
    split_paths = [get_split_path(path.parent, split) for split in SPLIT_NAMES]
    return path in split_paths and get_output_kind(path.parent) == "corpus" and path.is_file()


def _read_split_file(path: Path, fraction: float, context: ReadContext) -> RecordIterator:
    """Yield a sample of a prepared corpus's split. The column and encoding settings do not apply to it."""
    for number, record in enumerate(read_records(path), 1):
        if fraction == 1 or context.random.random() < fraction:
            yield replace(record, location=f"{path}, record {number}", reported_source=0, unscored_spans=())


def _read_sample(source: str, fraction: float, context: ReadContext) -> RecordIterator:
    if source == SAMPLE_SOURCE:
        return (Record("text", [("", text)], location=f"topic {name}") for name, text in topics.items())
    if source.startswith(PYTHON_PREFIX):
        return convert_rows(get_python_source(source).iter_rows(fraction, context), context.config)
    if _is_split_file(Path(source)):
        return _read_split_file(Path(source), fraction, context)
    files = list_data_files(source, context, is_sampled=fraction < 1)
    if len(files) == 1 and (files[0].name == source or files[0].is_remote):
        # As the only file of its source, an unsupported file is an error.
        return read_file(replace(files[0], sample_fraction=fraction), context)
    total_bytes = sum(file.size for file in files if find_suffix_format(file))
    sampled_files = sample_files(files, fraction, total_bytes, context.random)
    if source.startswith(HUB_PREFIX) or len(files) < 2:
        return read_files(sampled_files, context)
    return _read_directory(sampled_files, Path(os.path.commonpath(file.name for file in files)), context)


def _describe_selection(source: str, fraction: float, config: DataConfig) -> list[str]:
    """Return the notes that say which part of `source` is read."""
    notes = []
    if source.startswith(HUB_PREFIX):
        hub_source = HubSource.parse(source)
        if split := list_hub_source(hub_source, config.subset).split:
            notes.append(f"Read the {split} split of {replace(hub_source, revision=None, split=None)}.")
    elif source.startswith(PYTHON_PREFIX):
        if split := get_python_source(source).split:
            notes.append(f"Read the {split} split of {source}.")
    elif is_saved_dataset_dict(Path(source).parent):
        notes.append(f"Read the {Path(source).name} split of {Path(source).parent}.")
    if fraction < 1:
        notes.append(f"Read a random {100 * fraction:.3g}% of {source}.")
    return notes


def read_source(
    source: str, config: DataConfig, skipped: list[str], notes: list[str] | None = None
) -> RecordIterator:
    """Yield up to `config.limit` records of `source`, or of its sample if `config` has a fraction for it.

    Report each skipped file in `skipped`, and in `notes` which split was read and what was left out.
    """
    fraction = config.get_sample_fraction(source)
    context = ReadContext(config, skipped)
    yield from islice(_read_sample(source, fraction, context), config.limit)
    if notes is not None:
        notes += _describe_selection(source, fraction, config)
        notes += [note.format(count=f"{count:,}") for note, count in context.note_counts.items()]
