"""Migration of recipes and overrides from format 1 to format 2.

The tables describe a released format, so they never change with the schema or its defaults.
"""

import copy
import re
from collections.abc import Iterator, Mapping

from fidan.common.errors import UserError
from fidan.corpus.config import RENAMED_TOKENIZER_KEYS
from fidan.trainers.config.dotted_keys import flatten_dict, get_stages, unflatten_dict
from fidan.trainers.config.recipe import RECIPE_FORMAT

_GROWTH_KEY_RENAMES = {
    "layers": "num_hidden_layers",
    "mlp_width": "intermediate_size",
    "experts": "num_experts",
    "experts_per_token": "num_experts_per_tok",
    "balance": "router_aux_loss_coef",
}
# For each section, the format 2 name of each format 1 key that changed. "" is the top level.
KEY_RENAMES: dict[str, Mapping[str, str]] = {
    "": {"scored_bytes": "max_eval_bytes"},
    "tokenizer": RENAMED_TOKENIZER_KEYS,
    "model": {
        **_GROWTH_KEY_RENAMES,
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "context": "context_length",
        "tied": "tie_word_embeddings",
        "copying": "induction_heads",
        "initialisation": "init_method",
    },
    "stages": {
        **_GROWTH_KEY_RENAMES,
        "share": "budget_weight",
        "batch": "micro_batch_size",
        "accumulation": "gradient_accumulation_steps",
        "optimiser": "optimizer",
        "muon_rate": "muon_lr",
        "momentum": "muon_momentum",
        "adam_rate": "adam_lr",
        "embedding_decay": "embedding_weight_decay",
        "groups": "param_groups",
        "spelling_rate": "char_ngram_lr",
        "negatives": "sampled_softmax_negatives",
        "splitting": "bpe_dropout",
        "exact_share": "exact_loss_ratio",
        "clip": "max_grad_norm",
        "decay_shape": "lr_decay_type",
        "decay_share": "lr_decay_ratio",
        "final_rate": "min_lr_ratio",
        "average_share": "ema_window_ratio",
        "patience": "early_stopping_patience",
        "rate_cuts": "history.lr_backoff_steps",
        "earlier_counts": "history.step_count_revisions",
    },
}
# The same for the items of a stage's lists, by the format 2 name of the list.
ITEM_KEY_RENAMES = {
    "phases": {"context": "context_length", "share": "ratio"},
    "param_groups": {"match": "pattern", "rate": "lr", "decay": "weight_decay"},
}
VALUE_RENAMES = {"model.induction_heads": {"finds": "match", "repeats": "match_and_copy"}}

# The defaults of format 1, under their format 2 keys. Keys that the planner may choose are not listed, nor
# are the tokenizer's, which a prepared corpus may supply: pinning a default would replace the value that the
# run used. A recipe that a run wrote has all of those keys.
_RUN_DEFAULTS = {
    "seed": 0,
    "tuning": "full",
    "lora_rank": 16,
    "data.by_source": False,
    "data.encoding": "utf-8",
    "data.speeches": False,
    "data.speaker_twins": False,
    "data.drop_near_duplicates": True,
}
# With `start_from`, these come from the pretrained model.
_NEW_MODEL_DEFAULTS = {"model.family": "decoder", "model.init_method": "family"}
_MOE_DEFAULTS = {"num_experts_per_tok": 2, "router_bias": False, "router_aux_loss_coef": 0.01}
_STAGE_DEFAULTS = {
    "gradient_accumulation_steps": 1,
    "gradient_checkpointing": False,
    "lr_decay_type": "linear",
    "turn_weight": 2.0,
}
_MUON_DEFAULTS = {"adam_betas": [0.7, 0.995], "adam_epsilon": 1e-10, "max_grad_norm": 0.0}
_ADAMW_DEFAULTS = {
    "embedding_weight_decay": 0.0,
    "char_ngram_lr": 0.0,
    "sampled_softmax_negatives": 0,
    "bpe_dropout": 0.0,
    "exact_loss_ratio": 0.1,
    "min_lr_ratio": 0.1,
    "ema_window_ratio": 0.05,
}
_OPTIMIZER_DEFAULTS: dict[str, Mapping[str, object]] = {
    "muon": _MUON_DEFAULTS,
    "normuon": _MUON_DEFAULTS,
    "adamw": _ADAMW_DEFAULTS,
    "adamw8bit": _ADAMW_DEFAULTS,
}
_PARAM_GROUP_DEFAULTS = {"weight_decay": 0.0}

# The keys that a complete format 1 recipe has, under their format 2 names.
_REQUIRED_KEYS = {
    "tokenizer.vocab_size",
    "model.num_hidden_layers",
    "model.hidden_size",
    "model.num_attention_heads",
    "model.intermediate_size",
    "model.context_length",
}
_REQUIRED_STAGE_KEYS = {"steps", "micro_batch_size"}

_SECTION_PREFIX = re.compile(r"(?:tokenizer|model|stages(?:\.set)?\.\d+)\.|")


def _split_key(key: str) -> tuple[str, str, Mapping[str, str]]:
    """Return the section prefix of a dotted key, the name after it, and the renames of that section."""
    name = _SECTION_PREFIX.sub("", key, count=1)
    prefix = key.removesuffix(name)
    return prefix, name, KEY_RENAMES[prefix.partition(".")[0]]


def rename_key(key: str) -> str:
    """Return the format 2 name of a dotted format 1 key. Any other key is returned unchanged."""
    prefix, name, renames = _split_key(key)
    return prefix + renames.get(name, name)


def _get_item_renames(key: str) -> Mapping[str, str]:
    """Return the renames of the items of the list at `key`, which may be of either format."""
    return ITEM_KEY_RENAMES.get(rename_key(key).rpartition(".")[2], {})


def _iter_names(values: Mapping[str, object]) -> Iterator[tuple[str, str, Mapping[str, str]]]:
    """Yield what `_split_key` returns for each key of `values`, and for each key of its list items."""
    for key, value in values.items():
        yield _split_key(key)
        if isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, dict):
                    yield from ((f"{key}.{index}.", name, _get_item_renames(key)) for name in item)


def _detect_format(values: Mapping[str, object], source_name: str) -> int:
    """Return the format that `values` declares or, without a `format` key, that its keys belong to."""
    declared_format = values.get("format")
    if declared_format not in (None, 1, RECIPE_FORMAT):
        raise UserError(
            f"{source_name} has format = {declared_format!r}, and this version reads formats 1 and "
            f"{RECIPE_FORMAT}. Upgrade fidan."
        )

    old_keys = []
    new_keys = []
    for prefix, name, renames in _iter_names(values):
        if name in renames:
            old_keys.append(f"{prefix}{name} (now {prefix}{renames[name]})")
        elif name in renames.values():
            new_keys.append(prefix + name)

    if declared_format == 1 and new_keys and not old_keys:
        raise UserError(f"{source_name} has format = 1, but {new_keys[0]} is a format 2 key. Set format = 2.")
    if declared_format == RECIPE_FORMAT and old_keys:
        raise UserError(
            f"{source_name} has format = 2, but uses format 1 keys. Rename {', '.join(old_keys)}."
        )
    if old_keys and new_keys:
        raise UserError(
            f"{source_name} mixes recipe formats 1 and 2: {new_keys[0]} is a format 2 key. Set format = 2, "
            f"and rename {', '.join(old_keys)}."
        )
    return 1 if declared_format == 1 or old_keys else RECIPE_FORMAT


def _migrate_value(new_key: str, value: object) -> object:
    """Return `value` in format 2. A value of the wrong type is left for validation to report."""
    if isinstance(value, str):
        return VALUE_RENAMES.get(new_key, {}).get(value, value)
    if isinstance(value, list):
        return [_migrate_value(new_key, item) for item in value]
    if isinstance(value, dict):
        renames = _get_item_renames(new_key)
        return {renames.get(name, name): item_value for name, item_value in value.items()}
    return value


def _rename_keys(values: Mapping[str, object]) -> dict[str, object]:
    renamed = {}
    for key, value in values.items():
        new_key = rename_key(key)
        renamed[new_key] = RECIPE_FORMAT if key == "format" else _migrate_value(new_key, value)
    return renamed


def _is_complete(values: Mapping[str, object]) -> bool:
    stages = get_stages(values)
    if not stages or not values.keys() >= _REQUIRED_KEYS:
        return False
    return all(stage.keys() >= _REQUIRED_STAGE_KEYS for stage in stages)


def _pin_stage_defaults(stage: dict[str, object]) -> dict[str, object]:
    defaults = {**_STAGE_DEFAULTS, **_OPTIMIZER_DEFAULTS.get(str(stage.get("optimizer")), {})}
    if stage.get("num_experts"):
        defaults |= _MOE_DEFAULTS
    # A stage that a run recorded leaves no method to the planner, which would add calibration.
    if "char_ngram_lr" in stage:
        defaults["calibration_steps"] = 0
    pinned = defaults | stage
    groups = stage.get("param_groups")
    if isinstance(groups, list):
        pinned["param_groups"] = [
            _PARAM_GROUP_DEFAULTS | group if isinstance(group, dict) else group for group in groups
        ]
    return pinned


def _pin_defaults(values: dict[str, object]) -> dict[str, object]:
    """Return a complete, renamed recipe with the format 1 defaults of the keys that it omits."""
    defaults: dict[str, object] = dict(_RUN_DEFAULTS)
    if values.get("start_from"):
        defaults["transfer.method"] = "keep"
    else:
        defaults |= _NEW_MODEL_DEFAULTS
        if values.get("model.num_experts"):
            defaults.update(flatten_dict(_MOE_DEFAULTS, "model."))
    pinned = defaults | values

    stages = get_stages(values)
    has_stage_kinds = any("kind" in stage for stage in stages)
    for index, stage in enumerate(stages):
        # Beside stages with a `kind`, one without it inherits the keys that it omits from them.
        if "kind" in stage or not has_stage_kinds:
            pinned.update(flatten_dict(_pin_stage_defaults(stage), f"stages.{index}."))
    return copy.deepcopy(pinned)


def migrate_overrides(overrides: Mapping[str, object]) -> dict[str, object]:
    """Return stored overrides, which have dotted keys of either format, in format 2. No key is added."""
    if _detect_format(overrides, "The stored request") == RECIPE_FORMAT:
        return dict(overrides)
    return _rename_keys(overrides)


def migrate_flat_recipe(values: Mapping[str, object], source_name: str = "The recipe") -> dict[str, object]:
    """Return a recipe that has dotted keys of either format in format 2.

    A complete format 1 recipe gets that format's defaults for the keys that it omits, so that a later change
    of a default does not affect it. A partial recipe stays partial.

    Raises:
        UserError: If the format is unknown, or the keys mix formats. The message starts with `source_name`.
    """
    if _detect_format(values, source_name) == RECIPE_FORMAT:
        return dict(values)
    renamed = _rename_keys(values)
    return _pin_defaults(renamed) if _is_complete(renamed) else renamed


def migrate_recipe(recipe: Mapping[str, object]) -> dict[str, object]:
    """Return a nested recipe, complete or partial, in format 2. See `migrate_flat_recipe`."""
    values = migrate_flat_recipe(dict(flatten_dict(recipe)))
    return unflatten_dict(values) | {"format": RECIPE_FORMAT}
