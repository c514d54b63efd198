"""The models that a run keeps besides model/: its adapter, and the model from before chat tuning.

They exist only during training, so they are saved beside the checkpoints until the run's outputs are written.
"""

import copy
import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from fidan.common.filesystem import ADAPTER_DIRECTORY, BASE_DIRECTORY, CARD_FILENAME, write_json
from fidan.exporters.model_directory import merge_eos_token_ids, write_model, write_tokenizer
from fidan.models.adapters import ADAPTER_NAME
from fidan.models.progress_bars import disable_progress_bars
from fidan.pipeline.run_context import RunContext
from fidan.trainers.config.recipe import Recipe
from fidan.trainers.model_setup.trainable_model import TrainableModel


def get_stage_outputs(recipe: Recipe) -> dict[str, int]:
    """Map the name of each directory that the run keeps to the index of the stage that produces it."""
    record_kinds = [stage.task_spec.record_kind for stage in recipe.stages]
    stage_indices = {}
    if recipe.uses_adapters:
        stage_indices[ADAPTER_DIRECTORY] = len(record_kinds) - 1
    if record_kinds[0] == "text" and record_kinds[-1] == "conversations":
        stage_indices[BASE_DIRECTORY] = record_kinds.index("conversations") - 1
    return stage_indices


def _write_adapter(
    directory: Path,
    trainable_model: TrainableModel,
    tokenizer: PreTrainedTokenizerFast,
    eos_token_ids: list[int],
) -> None:
    """Write a PEFT adapter that names its base at the pinned commit, with its tokenizer and EOS tokens."""
    peft_model = trainable_model.peft_model
    pretrained = trainable_model.pretrained
    assert peft_model
    assert pretrained
    base = pretrained.base_loader or pretrained
    config = peft_model.peft_config[ADAPTER_NAME]
    config.base_model_name_or_path = base.name
    config.revision = base.revision
    # Every modified row is among the adapter's trainable tokens.
    peft_model.save_pretrained(str(directory), save_embedding_layers=False)
    (directory / CARD_FILENAME).unlink(missing_ok=True)
    write_tokenizer(directory, tokenizer)
    generation_config = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": merge_eos_token_ids(trainable_model.model, eos_token_ids),
        "pad_token_id": tokenizer.pad_token_id,
    }
    write_json(directory / "generation_config.json", generation_config)


def _build_completion_tokenizer(context: RunContext) -> PreTrainedTokenizerFast:
    """Return the run's tokenizer without a chat template that the model has not learned yet."""
    tokenizer = copy.deepcopy(context.tokenizer)
    if not context.had_chat_template:
        tokenizer.chat_template = None
    if not context.pretrained:
        tokenizer.eos_token = tokenizer.bos_token
    return tokenizer


def write_stage_outputs(
    context: RunContext, trainable_model: TrainableModel, stage_index: int, parent_directory: Path
) -> None:
    """Write the directories that the stage `stage_index`, which has just finished, produces."""
    for name, producing_index in get_stage_outputs(context.plan.recipe).items():
        if producing_index != stage_index:
            continue
        directory = parent_directory / name
        shutil.rmtree(directory, ignore_errors=True)
        tokenizer = _build_completion_tokenizer(context) if name == BASE_DIRECTORY else context.tokenizer
        model = trainable_model.model
        if trainable_model.peft_model:
            _write_adapter(directory, trainable_model, tokenizer, context.eos_token_ids)
        else:
            with disable_progress_bars():
                write_model(
                    directory, model, tokenizer, context.eos_token_ids, context.get_export_dtype(model)
                )
