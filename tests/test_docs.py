"""Runs the code blocks of the manual with small data, models and budgets, and checks its links and keys."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
from factories import generate_chats, generate_dialogues, generate_documents, write_jsonl
from typer.main import get_command

import fidan
from fidan.cli.app import app
from fidan.corpus.language import LanguageRules
from fidan.trainers.config.parser import VALID_KEYS

REPOSITORY_ROOT = Path(__file__).parents[1]
CODE_BLOCK_PATTERN = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
RECIPE_KEY_PATTERN = re.compile(
    r"""(?:--set|--variant) ([a-z][\w.]*)=|[`"]((?:data|model|tokenizer|stages)\.[\w.]*\w)[`"=]"""
)
README = REPOSITORY_ROOT / "README.md"
MANUAL_PAGES = sorted(REPOSITORY_ROOT.glob("docs/*.md"))
PAGES = [README, *MANUAL_PAGES]
PAGES_WITH_CODE = [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text("utf-8"))]
SMALL_MODEL_SETTINGS = {
    "model.hidden_size": 48,
    "model.num_attention_heads": 2,
    "model.intermediate_size": 16,
    "model.context_length": 64,
    "tokenizer.vocab_size": 300,
}
TEXT_FILE_STEMS = ("texts/a", "my-texts/a", "news/a", "books/a", "news", "law", "new", "train", "test")
DIALOGUE_FILE_STEMS = ("dialogues", "synthetic", "real")
# A local model directory that replaces the Hub models of the examples.
LOCAL_MODEL_NAME = "other"
# These commands need a browser or a Hub, and have dedicated tests.
PARSE_ONLY_COMMANDS = ("demo", "push")
# `make` installs with pip and runs these tests, and the export tests run llama.cpp.
SKIPPED_PROGRAMS = ("make", "pip", "llama-completion")
BUDGET_OPTIONS = ("--minutes", "--steps", "--tokens", "--epochs")
# Strings that match `RECIPE_KEY_PATTERN`, but are file names or placeholders.
NON_KEY_NAMES = {"key", "model.gguf", "model.safetensors", "tokenizer.json"}
# Options of pip, distributed launchers and lm-evaluation-harness.
THIRD_PARTY_OPTIONS = {
    "--cpu",
    "--index-url",
    "--model_args",
    "--multi_gpu",
    "--nproc-per-node",
    "--num_processes",
}
COMMANDS = get_command(app).commands


def extract_code(text):
    """Return the concatenated shell and Python code blocks of the Markdown `text`."""
    return "".join(code for _, code in CODE_BLOCK_PATTERN.findall(text))


def scale_down_arguments(arguments):
    """Return the `fidan` arguments of an example, with a local model and a minimal size and budget."""
    arguments = [
        LOCAL_MODEL_NAME if re.search("SmolLM2|/gpt2", argument) else argument for argument in arguments
    ]
    command = arguments[0]
    for option in BUDGET_OPTIONS:
        while option in arguments:
            index = arguments.index(option)
            del arguments[index : index + 2]
    if command == "adapt":
        return [*arguments, "--tokens", "500", "--minutes", "0.02"]
    has_data = "--sample" in arguments or "--continue" in arguments or not arguments[1].startswith("--")
    if command in ("train", "plan", "crossvalidate", "ablate") and has_data:
        arguments += ["--epochs", "0.02", "--set", "precision=fp32", "--set", "max_eval_bytes=2000"]
        if not {"--from", "--continue"} & {*arguments}:
            arguments += [f"--set={key}={value}" for key, value in SMALL_MODEL_SETTINGS.items()]
        if "turnturk" in arguments:
            arguments.append("--set=model.context_length=32")
    if command in ("crossvalidate", "ablate"):
        arguments += ["--seeds", "1"]
    if command == "crossvalidate":
        arguments += ["--folds", "2"]
    return arguments


def write_example_data(directory):
    """Write the data files that the examples name."""
    for file_number, stem in enumerate(TEXT_FILE_STEMS, start=1):
        path = directory / f"{stem}.jsonl"
        path.parent.mkdir(exist_ok=True)
        write_jsonl(path, generate_documents(40, first_seed=1000 * file_number))
    for index, stem in enumerate(DIALOGUE_FILE_STEMS):
        write_jsonl(directory / f"{stem}.jsonl", generate_dialogues(80, first_seed=100 * index))
    (directory / "pairs.csv").write_text("good,bad\nBiz geldik.,Biz geldi.\nO geldi.,O geldik.\n", "utf-8")
    csv_rows = (f'"{chat["question"]}","{chat["answer"]}"\n' for chat in generate_chats(300))
    (directory / "instructions.csv").write_text("question,answer\n" + "".join(csv_rows), "utf-8")


def run_python_example(code, monkeypatch):
    original_train = fidan.train

    def train_two_steps(*data, minutes, **options):
        return original_train(*data, steps=2, **options)

    with monkeypatch.context() as patch:
        patch.setattr(fidan, "train", train_two_steps)
        exec(code, {"fidan": fidan, "texts": generate_documents(3, first_seed=99)})


def run_shell_example(line, cli):
    program, *arguments = shlex.split(line, comments=True)
    if program in SKIPPED_PROGRAMS:
        return
    # The distributed tests start the launcher. Here, a single process runs with the same arguments.
    if program == "torchrun":
        program, *arguments = arguments[arguments.index("-m") + 1 :]
    assert program == "fidan", line
    command = arguments[0]
    if command in PARSE_ONLY_COMMANDS:
        COMMANDS[command].make_context(command, arguments[1:])
        return
    redirect_path = None
    if ">" in arguments:
        redirect_path = Path(arguments[-1])
        arguments = arguments[:-2]
    result = cli(*scale_down_arguments(arguments))
    assert result.exit_code == 0, f"{line}\n{result.stderr}"
    if redirect_path:
        redirect_path.write_text(result.stdout, "utf-8")


def list_anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.stem)
@pytest.mark.slow
def test_page_examples_run(page, run, cli, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    write_example_data(tmp_path)
    shutil.copytree(run / "model", tmp_path / LOCAL_MODEL_NAME)
    page_creates_run = re.search(r"^fidan train.*--out run\b", extract_code(text), re.MULTILINE)
    if not page_creates_run:
        shutil.copytree(run, tmp_path / "run")
    monkeypatch.syspath_prepend(".")
    for language, code in CODE_BLOCK_PATTERN.findall(text):
        if language == "python":
            run_python_example(code, monkeypatch)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run_shell_example(line, cli)


def test_every_command_has_example_and_documented_options_exist():
    text = "".join(page.read_text("utf-8") for page in PAGES_WITH_CODE)
    assert set(re.findall(r"^fidan (\w+)", extract_code(text), re.MULTILINE)) == set(COMMANDS)
    assert set(re.findall(r"`fidan (\w+)", text)) <= set(COMMANDS)
    defined_options = {
        flag
        for command in COMMANDS.values()
        for parameter in command.params
        for flag in parameter.opts + parameter.secondary_opts
    }
    documented_options = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))
    assert documented_options - THIRD_PARTY_OPTIONS <= defined_options


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_documented_recipe_keys_exist(page):
    text = page.read_text("utf-8").replace("stages.N.", "stages.0.")
    documented_keys = {
        option_key or quoted_key for option_key, quoted_key in RECIPE_KEY_PATTERN.findall(text)
    }
    assert documented_keys - NON_KEY_NAMES - set(VALID_KEYS) == set()


def test_readme_links_to_every_page():
    targets = {target for target, _ in RELATIVE_LINK_PATTERN.findall(README.read_text("utf-8"))}
    assert {f"docs/{page.name}" for page in MANUAL_PAGES} <= targets


def test_language_rules_example_is_valid():
    text = (REPOSITORY_ROOT / "docs" / "tokenizers.md").read_text("utf-8")
    (rules_toml,) = re.findall("```toml\n(.*?)```", text, re.DOTALL)
    assert LanguageRules(**tomllib.loads(rules_toml)).to_lowercase("IŞIK") == "ışık"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    for target, anchor in RELATIVE_LINK_PATTERN.findall(page.read_text("utf-8")):
        target_path = page.parent / target if target else page
        assert target_path.exists(), (page.name, target)
        if anchor:
            assert anchor in list_anchors(target_path), (page.name, anchor)
