"""Type aliases for the arguments and options that several commands share, and parsers of their values."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option
from typer.models import OptionInfo

from fidan.common.paths import StrPath, resolve_path
lazy from fidan.trainers.config.parser import parse_assignment


def create_option(*flags: str, panel: str, help: str) -> OptionInfo:
    """Create an option that `--help` lists under `panel`. Its `help` text states any default."""
    return Option(*flags, help=help, rich_help_panel=panel, show_default=False)


DataArgument = Annotated[
    list[str] | None,
    Argument(help="Files, archives, directories or hf://datasets/owner/name.", show_default=False),
]
ModelArgument = Annotated[str, Argument(help="A run directory, a model directory or a Hub id.")]
RunArgument = Annotated[Path, Argument(help="The run directory.")]
JsonOption = Annotated[bool, Option("--json", help="Print the result as one JSON value.")]

MinutesOption = Annotated[
    float | None, create_option("--minutes", panel="Budget", help="Time budget for the entire command.")
]
StepsOption = Annotated[
    int | None, create_option("--steps", panel="Budget", help="Number of optimizer steps.")
]
TokensOption = Annotated[
    int | None, create_option("--tokens", panel="Budget", help="Number of training tokens.")
]
EpochsOption = Annotated[
    float | None, create_option("--epochs", panel="Budget", help="Number of epochs over the training data.")
]

RecipeOption = Annotated[
    str | None,
    create_option(
        "--recipe", panel="Recipe", help="A TOML file, or a built-in recipe such as uzbek-gpt or oguz-moe."
    ),
]
SettingsOption = Annotated[
    list[str] | None,
    create_option(
        "--set", panel="Recipe", help="A key=value override, such as model.num_hidden_layers=4. Repeatable."
    ),
]
SeedOption = Annotated[
    int | None,
    create_option(
        "--seed", panel="Recipe", help="Random seed of the data split and of training. Default: 0."
    ),
]

StartFromOption = Annotated[
    str | None,
    create_option(
        "--from", panel="Model", help="A run directory, a model directory or a Hub id to fine-tune."
    ),
]
ContinueOption = Annotated[
    Path | None,
    create_option(
        "--continue", panel="Model", help="A finished run to train further, on its own data and any new DATA."
    ),
]
LoraOption = Annotated[
    bool,
    create_option("--lora", panel="Model", help="Train only LoRA adapters, and merge them after training."),
]
QloraOption = Annotated[
    bool, create_option("--qlora", panel="Model", help="Train LoRA adapters on a model quantized to 4 bits.")
]
TrustRemoteCodeOption = Annotated[
    bool,
    create_option("--trust-remote-code", panel="Model", help="Run the remote code of a third-party model."),
]

DeviceOption = Annotated[
    str, create_option("--device", panel="Runtime", help="auto (the default), cpu, cuda, cuda:N or mps.")
]
MemoryOption = Annotated[
    float | None,
    create_option("--memory", panel="Runtime", help="Memory limit for the training tensors, in GB."),
]
TrackersOption = Annotated[
    list[str] | None,
    create_option(
        "--track", panel="Runtime", help="Also log to a tracker, such as tensorboard or trackio. Repeatable."
    ),
]
Int8Option = Annotated[
    bool,
    create_option(
        "--int8", panel="Runtime", help="Quantize the weights to int8, on the CPU. Faster for a large model."
    ),
]

LicenseOption = Annotated[
    str | None,
    create_option(
        "--license",
        panel="Model card",
        help="A license id, such as apache-2.0 or cc-by-4.0, or a license file.",
    ),
]
CreditOption = Annotated[
    list[str] | None,
    create_option(
        "--credit",
        panel="Model card",
        help="A data source to name on the model card, such as a title and a URL. Repeatable.",
    ),
]

PairsOption = Annotated[
    str | None,
    create_option(
        "--pairs", panel="Benchmarks", help="A file or directory of minimal pairs, such as BLiMP's."
    ),
]
PairsNameOption = Annotated[
    str | None,
    create_option("--pairs-name", panel="Benchmarks", help="The name of --pairs on the model card."),
]
TasksOption = Annotated[
    list[str] | None,
    create_option(
        "--task", panel="Benchmarks", help="An lm-evaluation-harness task, by name or YAML file. Repeatable."
    ),
]
AllowTaskCodeOption = Annotated[
    bool,
    create_option(
        "--allow-task-code",
        panel="Benchmarks",
        help="Run task files, and tasks that execute downloaded or generated code.",
    ),
]

MaxNewTokensOption = Annotated[
    int | None,
    create_option(
        "--max-new-tokens", panel="Sampling", help="Maximum number of tokens to generate. Default: 200."
    ),
]
TemperatureOption = Annotated[
    float | None,
    create_option(
        "--temperature", panel="Sampling", help="Softmax temperature; 0 is greedy decoding. Default: 1."
    ),
]
TopKOption = Annotated[
    int | None, create_option("--top-k", panel="Sampling", help="Top-k sampling; 0 disables it. Default: 50.")
]
TopPOption = Annotated[
    float | None, create_option("--top-p", panel="Sampling", help="Nucleus sampling probability. Default: 1.")
]
RepetitionPenaltyOption = Annotated[
    float | None,
    create_option("--repetition-penalty", panel="Sampling", help="Penalty on repeated tokens. Default: 1."),
]
SamplingSeedOption = Annotated[
    int | None, create_option("--seed", panel="Sampling", help="Random seed, for reproducible sampling.")
]

SampleOption = Annotated[
    bool, create_option("--sample", panel="Corpus", help="Use the Python language reference as the data.")
]
ValidationOption = Annotated[
    str | None,
    create_option("--validation", panel="Corpus", help="A predefined validation split, used as supplied."),
]
TestOption = Annotated[
    str | None, create_option("--test", panel="Corpus", help="A predefined test split, used as supplied.")
]
MixOption = Annotated[
    str | None,
    create_option(
        "--mix", panel="Corpus", help="Token mixture weight of each source, in order, such as 30,70."
    ),
]
GroupColumnOption = Annotated[
    str | None,
    create_option(
        "--group-column", panel="Corpus", help="Keep records with equal values of this column in one split."
    ),
]
SpeechesOption = Annotated[
    bool,
    create_option(
        "--speeches", panel="Corpus", help="Also use consecutive speeches of a play as conversations."
    ),
]
ChatsAsOption = Annotated[
    str | None,
    create_option(
        "--chats-as",
        panel="Corpus",
        help="Read WhatsApp and Telegram exports as dialogues (the default), conversations or text.",
    ),
]
KeepIdentifiersOption = Annotated[
    list[str] | None,
    create_option(
        "--keep-identifiers",
        panel="Corpus",
        help="Identifier kinds to keep in the training data instead of replacing them: "
        "email, phone, account, card, ip, credential.",
    ),
]

LanguageOption = Annotated[
    str | None,
    create_option("--language", panel="Input format", help="An ISO 639 language code, such as tr or uz."),
]
EncodingOption = Annotated[
    str | None,
    create_option(
        "--encoding",
        panel="Input format",
        help="The encoding of text files without a byte-order mark. Default: UTF-8.",
    ),
]
TextColumnOption = Annotated[
    str | None,
    create_option("--text-column", panel="Input format", help="The column that contains documents."),
]
PromptColumnOption = Annotated[
    str | None,
    create_option("--prompt-column", panel="Input format", help="The column that contains user messages."),
]
ReplyColumnOption = Annotated[
    str | None,
    create_option(
        "--reply-column", panel="Input format", help="The column that contains assistant messages."
    ),
]
SubsetOption = Annotated[
    str | None,
    create_option("--subset", panel="Input format", help="The subset of a Hub dataset, such as uzn_Latn."),
]
LimitOption = Annotated[
    int | None,
    create_option(
        "--limit", panel="Input format", help="Maximum number of records to read from each source."
    ),
]


def parse_sources(arguments: list[str] | None) -> list[StrPath]:
    """Convert local sources to `Path`, since the public functions can take a list of strings as documents."""
    return [argument if "://" in argument else Path(resolve_path(argument)) for argument in arguments or []]


def parse_settings(assignments: list[str] | None) -> dict[str, object]:
    """Parse `key=value` assignments into recipe overrides with dotted keys."""
    return dict(parse_assignment(assignment) for assignment in assignments or [])


def parse_mix(mix: str | None) -> list[str] | None:
    """Split the value of `--mix` at commas and slashes. The data config validates the weights."""
    if mix is None:
        return None
    return mix.replace("/", ",").split(",")


def split_commas(values: list[str] | None) -> list[str]:
    """Return the items of a repeatable option whose values can be comma-separated lists."""
    return [item.strip() for value in values or [] for item in value.split(",") if item.strip()]


def select_tuning(lora: bool, qlora: bool) -> str | None:
    """Return the `tuning` argument for `--lora` and `--qlora`, or None if neither flag is set."""
    if qlora:
        return "qlora"
    if lora:
        return "lora"
    return None
