"""The settings with which a run continues a finished one. Imports no PyTorch."""

from fidan.common.errors import UserError
from fidan.common.filesystem import ADAPTER_DIRECTORY, find_run_directory
from fidan.common.paths import StrPath, resolve_path
from fidan.common.run_metrics import RunMetrics
from fidan.corpus.config import SEED_COUNT
from fidan.corpus.prepared_corpus import Corpus, find_training_corpus
from fidan.trainers.config.overrides import DataOverrides, RecipeOverrides
from fidan.trainers.config.recipe_files import load_recipe


def _get_extended_data(corpus: Corpus, requested: DataOverrides) -> DataOverrides:
    """Return the training split of `corpus` and the `requested` sources, with any supplied held-out split."""
    validation, test = (
        str(corpus.get_split_path(split)) if corpus.report.overlap[split].supplied else None
        for split in ("validation", "test")
    )
    sources = [str(corpus.get_split_path("train")), *(requested.sources or ())]
    return DataOverrides(validation=validation, test=test) | requested | DataOverrides(sources=sources)


def add_continuation(overrides: RecipeOverrides, run: StrPath) -> RecipeOverrides:
    """Return `overrides` for a run that starts from the model of `run`, on its data and any new sources."""
    if overrides.start_from:
        raise UserError("--continue starts from the model of its run, so it excludes --from. Pass only one.")
    run_directory = find_run_directory(resolve_path(run))
    corpus = run_directory and find_training_corpus(run_directory)
    if not run_directory or not corpus:
        raise UserError(
            f"{run} is not a finished run with its work/corpus. Use `fidan resume` for an interrupted run, "
            "and --from with data for any other model."
        )
    recipe = load_recipe(str(run_directory / "recipe.toml"))
    metrics = RunMetrics.load(run_directory / "model")
    adapter_directory = run_directory / ADAPTER_DIRECTORY
    inherited = RecipeOverrides(
        start_from=str(adapter_directory if adapter_directory.is_dir() else run_directory),
        prior_tokens=recipe.prior_tokens + metrics.train["tokens"],
        # Another seed gives another data order.
        seed=(recipe.seed + 1) % SEED_COUNT,
    )
    data = DataOverrides(sources=[str(corpus.directory)])
    if overrides.data.sources:
        data = _get_extended_data(corpus, overrides.data)
    return inherited | overrides | RecipeOverrides(data=data)
