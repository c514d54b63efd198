"""Rewrite the generated part of each reference page, from the schemas, the CLI and the API's source."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import typer
from typer.main import get_command

import fidan
from fidan.cli.app import app
from fidan.common.run_metrics import RunMetrics
from fidan.trainers.config.recipe import GrowthConfig, MoeConfig, Recipe

DOCS_DIRECTORY = Path(__file__).parent
MARKER = "<!-- docs/generate_reference.py writes everything below this line. -->"
MAX_SIGNATURE_LENGTH = 100

# The heading of each recipe section, by the name of its schema, in page order.
RECIPE_HEADINGS = {
    "Recipe": "Top level",
    "DataConfig": "`[data]`",
    "TokenizerConfig": "`[tokenizer]`",
    "TransferConfig": "`[transfer]`",
    "ReplayConfig": "`[replay]`",
    "ModelConfig": "`[model]`",
    "StageConfig": "`[[stages]]`",
    "ContextLengthPhase": "`[[stages.phases]]`",
    "ParamGroupConfig": "`[[stages.param_groups]]`",
    "StageHistory": "`[stages.history]`",
}
# The optional keys that the planner may set. It also sets every required key of these schemas.
PLANNED_KEYS = {
    "Recipe": "precision compile max_eval_bytes checkpoint_minutes",
    "TokenizerConfig": "vocab_size",
    "TransferConfig": "method new_token_count prune",
    "ModelConfig": "tie_word_embeddings dropout induction_heads rope_base",
    "StageConfig": """
        kind gradient_accumulation_steps gradient_checkpointing optimizer muon_lr muon_momentum weight_decay
        adam_lr adam_betas adam_epsilon embedding_weight_decay char_ngram_lr sampled_softmax_negatives
        bpe_dropout exact_loss_ratio max_grad_norm warmup_steps lr_decay_ratio min_lr_ratio ema_window_ratio
        evaluations validation_tokens calibration_steps checkpoint_steps
    """,
}
# pydantic lists inherited keys first. The page lists them last, because few runs set them.
INHERITED_KEYS = {"ModelConfig": MoeConfig.model_fields, "StageConfig": GrowthConfig.model_fields}
TYPE_NAMES = {"integer": "int", "number": "float", "string": "str", "boolean": "bool"}
BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}

type JsonSchema = dict[str, Any]


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)


def format_link(heading: str) -> str:
    """Return a Markdown link to `heading` on the same page."""
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{heading}](#{anchor})"


def format_type(schema: JsonSchema, definitions: dict[str, JsonSchema], headings: dict[str, str]) -> str:
    """Return the type and bounds of `schema`. A definition in `headings` becomes a link to its section."""

    def format_nested(nested_schema: JsonSchema) -> str:
        return format_type(nested_schema, definitions, headings)

    match schema:
        case {"$ref": reference}:
            name = reference.rpartition("/")[2]
            return format_link(headings[name]) if name in headings else format_nested(definitions[name])
        case {"anyOf": alternatives}:
            return " or ".join(map(format_nested, alternatives))
        case {"const": value}:
            return f"`{json.dumps(value)}`"
        case {"enum": values}:
            return ", ".join(f"`{value}`" for value in values)
        case {"prefixItems": items}:
            return f"[{'; '.join(map(format_nested, items))}]"
        case {"items": item}:
            return f"list of {format_nested(item)}"
        case {"additionalProperties": dict(value)}:
            return f"map to {format_nested(value)}"
    bounds = [f"{symbol} {schema[key]:,}" for key, symbol in BOUND_SYMBOLS.items() if key in schema]
    return f"{TYPE_NAMES.get(schema['type'], schema['type'])} {', '.join(bounds)}".strip()


def get_definitions(root_schema: JsonSchema) -> dict[str, JsonSchema]:
    return {root_schema["title"]: root_schema, **root_schema["$defs"]}


def get_description(field: JsonSchema, definitions: dict[str, JsonSchema]) -> str:
    # pydantic omits a field's description if it equals that of the definition that the field refers to.
    return field.get("description") or definitions[field["$ref"].rpartition("/")[2]]["description"]


def format_recipe_default(schema_name: str, key: str, field: JsonSchema) -> str:
    default = field.get("default")
    if "$ref" in field or (schema_name == "Recipe" and key == "stages"):
        return ""
    if "default" not in field:
        return "Planned" if schema_name in PLANNED_KEYS else "Required"
    default_text = "unset" if default is None else f"`{json.dumps(default)}`"
    if key in PLANNED_KEYS.get(schema_name, "").split():
        return f"Planned, or {default_text}"
    return "Unset" if default is None else default_text


def iter_recipe_blocks() -> Iterator[str]:
    definitions = get_definitions(Recipe.model_json_schema())
    for name, heading in RECIPE_HEADINGS.items():
        rows = []
        fields = definitions[name]["properties"]
        for key in sorted(fields, key=lambda key: key in INHERITED_KEYS.get(name, ())):
            field = fields[key]
            # TOML has no null.
            type_text = format_type(field, definitions, RECIPE_HEADINGS).removesuffix(" or null")
            default_text = format_recipe_default(name, key, field)
            rows.append((f"`{key}`", type_text, default_text, get_description(field, definitions)))
        yield f"### {heading}"
        yield definitions[name]["description"].partition("\n\n")[0]
        yield format_table(("Key", "Type", "Default", "Description"), rows)


def iter_metrics_blocks() -> Iterator[str]:
    definitions = get_definitions(RunMetrics.model_json_schema())
    headings = {name: name for name, schema in definitions.items() if "properties" in schema}
    for name in headings:
        schema = definitions[name]
        rows = []
        for key, field in schema["properties"].items():
            suffix = "" if key in schema.get("required", ()) else " (optional)"
            type_text = format_type(field, definitions, headings)
            rows.append((f"`{key}`{suffix}", type_text, get_description(field, definitions)))
        yield f"## {name}"
        if "description" in schema:
            yield schema["description"]
        yield format_table(("Key", "Type", "Description"), rows)


# Commands and parameters are `Any`, because their classes are private to Typer.
def format_parameter_name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.name.upper() + ("..." if parameter.nargs == -1 else "")
    return ", ".join(parameter.opts + parameter.secondary_opts)


def format_parameter_row(parameter: Any, context: typer.Context) -> tuple[str, str, str]:
    is_flag = getattr(parameter, "is_flag", False)
    type_text = "flag" if is_flag else re.sub(r"[<>\]]|list\[", "", parameter.display_type(context))
    description = parameter.help
    if parameter.required:
        description += " Required."
    elif parameter.secondary_opts:
        default_flags = parameter.opts if parameter.default else parameter.secondary_opts
        description += f" Default: `{default_flags[0]}`."
    elif parameter.show_default and not is_flag and parameter.default not in (None, ""):
        description += f" Default: {parameter.default}."
    return f"`{format_parameter_name(parameter)}`", type_text, description


def iter_command_blocks() -> Iterator[str]:
    """Yield a section per command, and then one per help panel, whose options are listed only there."""
    header = ("Parameter", "Type", "Description")
    rows_by_panel: dict[str, list[tuple[str, str, str]]] = {}
    group: Any = get_command(app)
    for name, command in group.commands.items():
        context = typer.Context(command)
        rows = []
        flags_by_panel: dict[str, list[str]] = {}
        for parameter in command.params:
            row = format_parameter_row(parameter, context)
            if parameter.rich_help_panel:
                heading = f"{parameter.rich_help_panel} options"
                rows_by_panel.setdefault(heading, []).append(row)
                flags_by_panel.setdefault(heading, []).append(row[0])
            else:
                rows.append(row)
        yield f"## `fidan {name}`"
        yield command.help
        yield format_table(header, rows)
        if flags_by_panel:
            yield "\n".join(
                f"- {format_link(heading)}: {', '.join(flags)}" for heading, flags in flags_by_panel.items()
            )
    yield "## Shared options"
    for heading, rows in rows_by_panel.items():
        yield f"### {heading}"
        yield format_table(header, dict.fromkeys(rows))


def parse_module(module_name: str) -> ast.Module:
    """Parse a module's source without importing it, since the API's modules import PyTorch."""
    spec = find_spec(module_name)
    assert spec and spec.origin, module_name
    return ast.parse(Path(spec.origin).read_text("utf-8"))


def format_signature(function: ast.FunctionDef) -> str:
    """Return the call signature of `function` without annotations, wrapped between parameters."""
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    lines = [f"fidan.{function.name}("]
    for parameter in ast.unparse(function.args).split(", "):
        if len(lines[-1]) + len(parameter) > MAX_SIGNATURE_LENGTH:
            lines.append("    ")
        lines[-1] += f"{parameter}, "
    return "\n".join(line.rstrip() for line in lines).removesuffix(",") + ")"


def format_docstring(docstring: str) -> str:
    """Convert the indented entries of a Google-style docstring's sections to Markdown."""
    text = re.sub(r"\n {8}", " ", docstring)
    text = re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^(Args|Returns|Raises):$", r"**\1**\n", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}", "", text, flags=re.MULTILINE)


def iter_function_blocks() -> Iterator[str]:
    functions = {}
    for statement in parse_module("fidan").body:
        if isinstance(statement, ast.ImportFrom) and statement.module:
            names = {alias.name for alias in statement.names}
            for node in parse_module(statement.module).body:
                if isinstance(node, ast.FunctionDef) and node.name in names:
                    functions[node.name] = node
    for name in fidan.__all__:
        if name in functions:
            yield f"## `fidan.{name}`"
            yield f"```text\n{format_signature(functions[name])}\n```"
            yield format_docstring(ast.get_docstring(functions[name]) or "")


PAGE_GENERATORS: dict[str, Callable[[], Iterator[str]]] = {
    "commands.md": iter_command_blocks,
    "metrics.md": iter_metrics_blocks,
    "python.md": iter_function_blocks,
    "recipes.md": iter_recipe_blocks,
}


def render_page(filename: str) -> str:
    """Return the page `filename` with its text up to `MARKER` kept, and the rest generated."""
    text = (DOCS_DIRECTORY / filename).read_text("utf-8")
    introduction = text[: text.index(MARKER) + len(MARKER)]
    return "\n\n".join([introduction, *PAGE_GENERATORS[filename]()]) + "\n"


def main() -> None:
    for filename in PAGE_GENERATORS:
        (DOCS_DIRECTORY / filename).write_text(render_page(filename), "utf-8")


if __name__ == "__main__":
    main()
