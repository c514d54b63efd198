"""Output directories, locks and atomic writes.

fidan writes only into a directory that is empty or contains its marker file, and replaces results atomically.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from xxhash import xxh3_128

from fidan.common.errors import TEMPORARY_DIRECTORY_PREFIX, UserError
from fidan.common.paths import StrPath

# Marks a directory as fidan's output. Its content is the output kind, such as "run" or "corpus".
MARKER_FILENAME = ".fidan"
LOCK_FILENAME = ".fidan.lock"
ADAPTER_DIRECTORY = "adapter"
BASE_DIRECTORY = "base"
RUN_MODEL_DIRECTORY_NAMES = ("model", BASE_DIRECTORY, ADAPTER_DIRECTORY)
# A card can contain text that the user wrote, so it is replaced by a single rename and is never absent.
CARD_FILENAME = "README.md"
# The content of requirements.txt that a model directory and its Space share. It is defined here because
# regenerating a model card must not import PyTorch.
REQUIREMENTS = "torch>=2.5\ntransformers>=4.51.3\n"


def write_json(path: Path, content: object) -> None:
    """Write `content` as indented UTF-8 JSON. Raise ValueError if it contains NaN or infinity."""
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")


def hash_file(path: Path) -> bytes:
    """Return the XXH3-128 digest of the content of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).digest()


def get_output_kind(directory: Path) -> str | None:
    """Return the output kind in the marker file of `directory`, or None if it has no marker file."""
    marker_path = directory / MARKER_FILENAME
    return marker_path.read_text("utf-8", "replace").strip() if marker_path.is_file() else None


def find_run_directory(model: StrPath) -> Path | None:
    """Return the run directory if `model` is one or is a model directory of one, and None otherwise."""
    path = Path(model).resolve()
    candidates = (path, path.parent) if path.name in RUN_MODEL_DIRECTORY_NAMES else (path,)
    return next((directory for directory in candidates if get_output_kind(directory) == "run"), None)


def resolve_model_directory(model: StrPath) -> StrPath:
    """Return the `model` subdirectory of `model` if it has one, as a run does, and otherwise `model`."""
    subdirectory = Path(model, "model")
    return subdirectory if subdirectory.is_dir() else model


def check_overwrite(path: Path, overwrite: bool, option: str = "--out") -> None:
    """Raise `UserError` if `path`, which a command writes because of `option`, exists without `overwrite`."""
    if os.path.lexists(path) and not overwrite:
        raise UserError(f"{path} exists. Choose another {option}, or replace it with --overwrite.")


def check_output_directory(directory: Path, kind: str) -> None:
    """Raise `UserError` unless `directory` is absent, empty or an output of `kind`."""
    is_unmarked = directory.exists() and get_output_kind(directory) != kind
    if is_unmarked and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(
            f"{directory} already holds something that is not a fidan {kind}. Choose another --out."
        )


def mark_output_directory(directory: Path, kind: str) -> None:
    """Create `directory` if necessary, and write `kind` to its marker file."""
    directory.mkdir(parents=True, exist_ok=True)
    if get_output_kind(directory) != kind:
        (directory / MARKER_FILENAME).write_text(f"{kind}\n", "utf-8")


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path. On success, flush that file to disk and rename it to `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=TEMPORARY_DIRECTORY_PREFIX) as temporary_root:
        temporary_path = Path(temporary_root, target.name)
        yield temporary_path
        _fsync_path(temporary_path)
        temporary_path.replace(target)
    if os.name == "posix":
        _fsync_path(target.parent)


def remove_temporary_directories(directory: Path) -> None:
    """Remove the temporary directories that a killed process left in `directory`, which must be locked."""
    for temporary_directory in directory.glob(f"{TEMPORARY_DIRECTORY_PREFIX}*"):
        shutil.rmtree(temporary_directory)


def _remove_unused_output(directory: Path, keep_directory: bool) -> None:
    """Delete the contents of `directory` if its only files are marker and lock files."""
    bookkeeping_filenames = (MARKER_FILENAME, LOCK_FILENAME)
    if any(path.name not in bookkeeping_filenames for path in directory.rglob("*") if not path.is_dir()):
        return
    # This runs while another error is handled, which it must not replace.
    with suppress(OSError):
        for filename in bookkeeping_filenames:
            (directory / filename).unlink(missing_ok=True)
        for removed_directory in directory.iterdir() if keep_directory else [directory]:
            shutil.rmtree(removed_directory)


@contextmanager
def lock_output_directory(directory: Path, kind: str) -> Iterator[None]:
    """Mark `directory` as an output of `kind`, and lock it against other fidan commands.

    If the body raises before it writes a file, the directory is restored to empty or absent.
    """
    check_output_directory(directory, kind)
    existed = directory.exists()
    try:
        mark_output_directory(directory, kind)
        lock = FileLock(directory / LOCK_FILENAME).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another fidan command is writing to {directory}. Choose another --out.") from None
    except BaseException:
        _remove_unused_output(directory, keep_directory=existed)
        raise
    try:
        with lock:
            remove_temporary_directories(directory)
            yield
    except BaseException:
        _remove_unused_output(directory, keep_directory=existed)
        raise


def _replace_entries(moves: list[tuple[Path, Path]], backup_directory: Path) -> None:
    """Rename each source to its target. After an error or a signal, the previous targets are restored."""
    # A card is replaced last and by a single rename, so that it never needs restoring.
    card_moves = [(source, target) for source, target in moves if target.name == CARD_FILENAME]
    entries = [
        (source, target, backup_directory / str(index))
        for index, (source, target) in enumerate(moves)
        if target.name != CARD_FILENAME
    ]
    try:
        for _, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
        # All old entries are removed first. If the process is killed, entries can be missing, but old and
        # new entries are never mixed.
        for _, target, backup in entries:
            if os.path.lexists(target):
                target.rename(backup)
        for source, target in [*(entry[:2] for entry in entries), *card_moves]:
            source.replace(target)
    except BaseException:
        for source, target, backup in entries:
            if not source.exists():
                target.rename(source)
            if os.path.lexists(backup):
                backup.rename(target)
        raise


@contextmanager
def stage_directory(directory: Path, merge: bool = False) -> Iterator[Path]:
    """Yield a temporary directory. On success, its entries replace those of the same name in `directory`.

    With `merge`, files are replaced individually, so subdirectories keep their other contents.
    """
    with tempfile.TemporaryDirectory(dir=directory, prefix=TEMPORARY_DIRECTORY_PREFIX) as temporary_root:
        staged_directory = Path(temporary_root, "new")
        replaced_directory = Path(temporary_root, "old")
        staged_directory.mkdir()
        replaced_directory.mkdir()
        yield staged_directory

        staged_files = [path for path in staged_directory.rglob("*") if path.is_file()]
        for path in staged_files:
            _fsync_path(path)
        sources = staged_files if merge else staged_directory.iterdir()
        moves = [(source, directory / source.relative_to(staged_directory)) for source in sources]
        _replace_entries(moves, replaced_directory)
