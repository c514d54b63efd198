"""Writing the published files of a finished run: its models, space/ and recipe.toml."""

import shutil
from pathlib import Path

from transformers import PreTrainedModel

from fidan.common.filesystem import ADAPTER_DIRECTORY, BASE_DIRECTORY, stage_directory, write_json
from fidan.common.run_metrics import RunMetrics
from fidan.corpus.prepared_corpus import RUN_CORPUS_DIRECTORY
from fidan.exporters.documentation import write_documentation, write_space_app
from fidan.exporters.model_directory import write_verified_model
from fidan.model_cards.license import LICENSE_FILENAME
from fidan.pipeline.redaction import redact_recipe
from fidan.pipeline.run_arguments import CHECKPOINT_DIRECTORY, PENDING_CORPUS_DIRECTORY
from fidan.pipeline.run_context import RunContext
from fidan.pipeline.stage_outputs import get_stage_outputs
from fidan.trainers.config.recipe_files import format_recipe_toml

# Lists the published files that fidan wrote, one path per line, relative to the run directory.
OUTPUT_LIST_FILE = Path("work", "written.txt")


def _remove_stale_outputs(run_directory: Path, output_names: set[str]) -> None:
    """Delete the previous run's outputs that are not in `output_names`, and record `output_names`."""
    list_path = run_directory / OUTPUT_LIST_FILE
    previous_names = (
        set(list_path.read_text("utf-8", "replace").splitlines()) if list_path.is_file() else set()
    )
    stale_names = previous_names - output_names
    for name in ("model", "space", ADAPTER_DIRECTORY, BASE_DIRECTORY):
        directory = run_directory / name
        for path in list(directory.rglob("*")):
            if path.relative_to(run_directory).as_posix() in stale_names and path.name != LICENSE_FILENAME:
                path.unlink()
        if directory.is_dir() and not any(directory.iterdir()):
            directory.rmdir()
    list_path.write_text("\n".join(sorted(output_names)), "utf-8")


def write_run_outputs(
    context: RunContext, model: PreTrainedModel, metrics: RunMetrics, run_directory: Path
) -> None:
    """Replace the outputs and the corpus of any previous run in `run_directory`.

    Files that the user added to the published directories, such as a git repository, are preserved.
    """
    recipe = context.plan.recipe
    trust_remote_code = bool(context.pretrained and context.pretrained.trust_remote_code)
    dtype = context.get_export_dtype(model)
    with stage_directory(run_directory, merge=True) as temporary_directory:
        model_directory = temporary_directory / "model"
        write_verified_model(
            model_directory, model, context.tokenizer, context.eos_token_ids, trust_remote_code, dtype
        )
        for name in get_stage_outputs(recipe):
            saved_directory = run_directory / CHECKPOINT_DIRECTORY / name
            # A run that version 0.1.0 started may have passed the stage without saving its model.
            if saved_directory.is_dir():
                shutil.copytree(saved_directory, temporary_directory / name)
        write_json(model_directory / "training_args.json", redact_recipe(recipe))
        write_space_app(temporary_directory / "space", metrics)
        write_documentation(temporary_directory, metrics, recipe.license, run_directory)
        (temporary_directory / "recipe.toml").write_text(format_recipe_toml(recipe), "utf-8")
        output_names = {
            path.relative_to(temporary_directory).as_posix()
            for path in temporary_directory.rglob("*")
            if path.is_file()
        }
    _remove_stale_outputs(run_directory, output_names)
    pending_corpus_directory = run_directory / PENDING_CORPUS_DIRECTORY
    if pending_corpus_directory.is_dir():
        shutil.rmtree(run_directory / RUN_CORPUS_DIRECTORY, ignore_errors=True)
        pending_corpus_directory.rename(run_directory / RUN_CORPUS_DIRECTORY)
