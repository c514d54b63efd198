"""Conversion of the public functions' arguments to validated recipe overrides. Imports no PyTorch."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fidan.common.errors import UserError
from fidan.common.paths import StrPath, resolve_path
from fidan.corpus.config import DataConfig
from fidan.corpus.readers.hub_source import HUB_PREFIX, HubSource
from fidan.corpus.readers.sources import SAMPLE_SOURCE
from fidan.corpus.tokenization.tokenizer import TOKENIZER_TRAINERS
from fidan.model_cards.license import load_license
from fidan.pipeline.continuation import add_continuation
from fidan.pipeline.source_arguments import DataInput, resolve_source, resolve_sources
from fidan.trainers.config.overrides import RecipeOverrides
from fidan.trainers.config.parser import flatten_overrides, mark_stage_overrides, parse_overrides
from fidan.trainers.config.recipe_files import load_recipe_values
from fidan.trainers.config.validation import validate_config

# These describe the recipe's `data.sources`, so they are dropped when the caller passes other sources.
DATASET_SPECIFIC_KEYS = (
    "data.subset",
    "data.mix",
    "data.limit",
    "data.validation",
    "data.test",
    "data.encoding",
    "data.text_column",
    "data.prompt_column",
    "data.reply_column",
    "data.group_column",
    "data.sample_fractions",
    "data.keep_identifiers",
    "data_digest",
    "credits",
)


def resolve_license(license: str) -> str:
    """Return the id of a standard license, or the absolute path of a license file."""
    try:
        license_id, _ = load_license(license)
    except ValueError as error:
        raise UserError(str(error)) from None
    return resolve_path(license) if license_id == "other" else license_id


def _remove_revisions(sources: Sequence[object]) -> list[object]:
    return [
        replace(HubSource.parse(source), revision=None)
        if isinstance(source, str) and source.startswith(HUB_PREFIX)
        else source
        for source in sources
    ]


def _load_recipe_for_sources(recipe: StrPath, sources: list[str]) -> dict[str, object]:
    """Load `recipe`, without `DATASET_SPECIFIC_KEYS` if `sources` replace its `data.sources`."""
    values = load_recipe_values(os.fspath(recipe))
    recipe_sources = values.get("data.sources")
    if (
        sources
        and isinstance(recipe_sources, list)
        and _remove_revisions(recipe_sources) != _remove_revisions(sources)
    ):
        return {key: value for key, value in values.items() if key not in DATASET_SPECIFIC_KEYS}
    return values


def _resolve_paths(values: Mapping[str, object]) -> dict[str, object]:
    """Return `values` with absolute local paths. A value of the wrong type is left for the parser."""
    resolved = dict(values)
    for key in ("data.validation", "data.test", "replay.source"):
        if isinstance(path := values.get(key), str | os.PathLike):
            resolved[key] = resolve_path(path)
    # Either may be a Hub id instead of a path.
    for key in ("start_from", "tokenizer.name"):
        name = values.get(key)
        if isinstance(name, str) and name not in TOKENIZER_TRAINERS and Path(name).expanduser().exists():
            resolved[key] = resolve_path(name)
    if isinstance(sources := values.get("data.sources"), list):
        resolved["data.sources"] = [resolve_path(str(source)) for source in sources]
    if isinstance(license := values.get("license"), str):
        resolved["license"] = resolve_license(license)
    return resolved


def _to_list(values: Sequence[str] | None) -> list[str] | None:
    """Return `values` as a list, wrapping a single string, or None if it is empty."""
    if not values:
        return None
    return [values] if isinstance(values, str) else list(values)


def gather_overrides(
    data: DataInput,
    *,
    sample: bool = False,
    recipe: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int | None = None,
    start_from: StrPath | None = None,
    continue_from: StrPath | None = None,
    tuning: str | None = None,
    license: str | None = None,
    credits: Sequence[str] | None = None,
    memory: float | None = None,
    trackers: Sequence[str] | None = None,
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
) -> RecipeOverrides:
    """Merge and validate the arguments. The other keywords override `settings`, which override `recipe`."""
    sources = resolve_sources(data)
    if sample:
        sources.append(SAMPLE_SOURCE)
    keyword_values = {
        "seed": seed,
        "start_from": start_from and os.fspath(start_from),
        "tuning": tuning,
        "license": license,
        "credits": _to_list(credits),
        "memory": memory,
        "trackers": _to_list(trackers),
        "data.sources": sources or None,
        "data.validation": None if validation is None else resolve_source(validation, "validation"),
        "data.test": None if test is None else resolve_source(test, "test"),
        "data.mix": mix or None,
        "data.group_column": group_column,
        "data.speeches": speeches or None,
        "data.chats_as": chats_as,
        "data.keep_identifiers": _to_list(keep_identifiers),
        "data.language": language,
        "data.encoding": encoding,
        "data.text_column": text_column,
        "data.prompt_column": prompt_column,
        "data.reply_column": reply_column,
        "data.subset": subset,
        "data.limit": limit,
    }
    values = _load_recipe_for_sources(recipe, sources) if recipe else {}
    values |= mark_stage_overrides(settings or {})
    values |= {key: value for key, value in keyword_values.items() if value is not None}
    overrides = parse_overrides(_resolve_paths(values))
    return add_continuation(overrides, continue_from) if continue_from else overrides


def apply_settings(overrides: RecipeOverrides, settings: Mapping[str, object]) -> RecipeOverrides:
    """Return `overrides` with `settings`, which have dotted keys as for `--set`, and validate the result."""
    return parse_overrides(_resolve_paths(flatten_overrides(overrides) | mark_stage_overrides(settings)))


def build_data_config(overrides: RecipeOverrides) -> DataConfig:
    """Build the `data` section of `overrides`, which must have at least one source."""
    data_config = validate_config(DataConfig, overrides.data.to_dict(), "data")
    if not data_config.sources:
        raise UserError("No data was given. Pass files, directories or a Hub dataset, or use --sample.")
    return data_config


def check_inputs_outside(output_directory: Path, overrides: RecipeOverrides) -> None:
    """Raise `UserError` if a data file of `overrides` is inside `output_directory`."""
    data = overrides.data
    for source in (*(data.sources or ()), data.validation, data.test, overrides.replay.source):
        if source and Path(source).is_file() and Path(source).is_relative_to(output_directory.resolve()):
            raise UserError(
                f"{source} is inside {output_directory}, where it could be overwritten. Choose another --out."
            )
