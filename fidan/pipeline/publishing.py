"""Collects the files that `push` uploads: of a model, its Space, its adapter or its tokenizer."""

import fnmatch
import json
import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

lazy from transformers import PreTrainedModel, PreTrainedTokenizerFast

from fidan.common.errors import UserError, wrap_parse_errors
from fidan.common.filesystem import ADAPTER_DIRECTORY, CARD_FILENAME
from fidan.common.run_metrics import RunMetrics
from fidan.corpus.prepared_corpus import Corpus
from fidan.exporters.documentation import SPACE_SETTINGS_FILENAME, load_space_settings
from fidan.exporters.space_upload import SpaceType, UnsupportedSpaceError
from fidan.exporters.static_space import build_static_page, check_static_model_size
from fidan.exporters.upload import UploadFiles, list_upload_files, read_content
from fidan.model_cards.adapter_card import render_adapter_card
from fidan.model_cards.card import render_card, render_tokenizer_card
from fidan.model_cards.license import LICENSE_FILENAME, load_license
from fidan.model_cards.merge import decode_card, encode_card, merge_cards
from fidan.model_cards.space_card import render_gradio_space_card, render_static_space_card
from fidan.pipeline.overrides import resolve_license
lazy from fidan.exporters.errors import ExportError, wrap_export_errors
lazy from fidan.exporters.formats.gguf_file import write_gguf
lazy from fidan.exporters.formats.gguf_modelfile import format_modelfile, get_modelfile_path
lazy from fidan.exporters.model_directory import write_tokenizer
lazy from fidan.models.loading import ModelLoader
lazy from fidan.models.progress_bars import disable_progress_bars

GGUF_FILENAME = "model.gguf"
# An adapter names a local base model by its absolute path, which this does not match.
HUB_ID_PATTERN = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
ADAPTER_CONFIG_FILENAME = "adapter_config.json"
# Maps a directory of a run to glob patterns, each of which must match one of its files.
REQUIRED_FILE_PATTERNS = {
    "model": ("*.safetensors", "config.json", "tokenizer.json"),
    "space": ("app.py", SPACE_SETTINGS_FILENAME),
    ADAPTER_DIRECTORY: ("adapter_model.safetensors", ADAPTER_CONFIG_FILENAME),
}
TOKENIZER_REPO_FILENAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    LICENSE_FILENAME,
)


def _merge_local_card(generated_card: str, local_files: UploadFiles) -> bytes:
    """Return `generated_card` with the author's edits to the card among `local_files`."""
    local_card = decode_card(read_content(local_files.get(CARD_FILENAME, b"")))
    return encode_card(merge_cards(generated_card, local_card))


@dataclass
class RunFiles:
    """The files of a finished run, for the repositories named `repo_id`.

    Attributes:
        temporary_directory: Receives the GGUF export. It must exist until the files are uploaded.
    """

    run_directory: Path
    metrics: RunMetrics
    repo_id: str
    temporary_directory: Path

    def _list_files(self, directory_name: str) -> UploadFiles:
        directory = self.run_directory / directory_name
        files = list_upload_files(directory)
        for pattern in REQUIRED_FILE_PATTERNS[directory_name]:
            if not fnmatch.filter(files, pattern):
                hint = "Restore it, or pass --no-space." if directory_name == "space" else "Restore it."
                raise UserError(f"{directory} has no {pattern}. {hint}")
        return files

    def _list_license_file(self) -> UploadFiles:
        return {name: file for name, file in self._list_files("model").items() if name == LICENSE_FILENAME}

    @cached_property
    def _model_and_tokenizer(self) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
        loader = ModelLoader(self.run_directory / "model")
        return loader.load_model(), loader.load_tokenizer()

    @cached_property
    def _gguf_path(self) -> Path:
        """The GGUF export of the model. Raise `ExportError` if it is unsupported."""
        path = self.temporary_directory / GGUF_FILENAME
        with disable_progress_bars():
            write_gguf(path, *self._model_and_tokenizer, "f16")
        return path

    def collect_model_files(self, include_gguf: bool) -> UploadFiles:
        files = self._list_files("model")
        files[CARD_FILENAME] = _merge_local_card(render_card(self.metrics, self.repo_id), files)
        if include_gguf:
            with wrap_export_errors():
                files[GGUF_FILENAME] = self._gguf_path
                modelfile = format_modelfile(GGUF_FILENAME, *self._model_and_tokenizer)
                files[get_modelfile_path(self._gguf_path).name] = modelfile.encode()
        return files

    def _collect_gradio_space_files(self) -> UploadFiles:
        files = self._list_files("space")
        settings = load_space_settings(self.run_directory / "space") | {"model": self.repo_id}
        files[SPACE_SETTINGS_FILENAME] = json.dumps(settings, indent=2, ensure_ascii=False).encode()
        files[CARD_FILENAME] = _merge_local_card(render_gradio_space_card(self.metrics, self.repo_id), files)
        return files

    def _collect_static_space_files(self) -> UploadFiles:
        """Return the static page with its own copy of the GGUF, which is as private as the Space."""
        check_static_model_size(self.metrics.parameters)
        try:
            gguf_file = self._gguf_path
        except (ExportError, UserError) as error:
            raise UnsupportedSpaceError(f"The model does not convert to GGUF. {error}") from None
        gradio_files = self._list_files("space")
        plot_files = {name: gradio_files[name] for name in fnmatch.filter(gradio_files, "assets/*.png")}
        card = _merge_local_card(render_static_space_card(self.metrics, self.repo_id), gradio_files)
        settings = load_space_settings(self.run_directory / "space")
        return {
            GGUF_FILENAME: gguf_file,
            CARD_FILENAME: card,
            **build_static_page(self.metrics, settings, GGUF_FILENAME, list(plot_files)),
            **plot_files,
            **self._list_license_file(),
        }

    def collect_space_files(self, space_type: SpaceType) -> UploadFiles:
        """Return the Space's files, or raise `UnsupportedSpaceError` if the run cannot have `space_type`."""
        if space_type == "static":
            return self._collect_static_space_files()
        files = self._collect_gradio_space_files()
        if space_type == "zerogpu" and b"spaces.GPU" not in read_content(files["app.py"]):
            raise UnsupportedSpaceError("space/app.py has no `spaces.GPU` function.")
        return files

    def collect_adapter_files(self) -> UploadFiles:
        adapter_directory = self.run_directory / ADAPTER_DIRECTORY
        if not adapter_directory.is_dir():
            raise UserError(f"{adapter_directory} does not exist. Only a run with --lora has an adapter.")
        files = self._list_files(ADAPTER_DIRECTORY)
        with wrap_parse_errors(adapter_directory / ADAPTER_CONFIG_FILENAME):
            adapter_config = json.loads(read_content(files[ADAPTER_CONFIG_FILENAME]))
            base_model_id = str(adapter_config["base_model_name_or_path"])
        if not HUB_ID_PATTERN.fullmatch(base_model_id):
            raise UserError(
                f"The adapter's base model is the local directory {base_model_id}, which others cannot load. "
                "Omit --adapter to upload the merged model."
            )
        card = render_adapter_card(self.metrics, self.repo_id, base_model_id, adapter_config.get("revision"))
        return files | self._list_license_file() | {CARD_FILENAME: _merge_local_card(card, files)}

    def collect_tokenizer_files(self) -> UploadFiles:
        model_files = list_upload_files(self.run_directory / "model")
        files = {name: path for name, path in model_files.items() if name in TOKENIZER_REPO_FILENAMES}
        files[CARD_FILENAME] = render_tokenizer_card(
            self.repo_id,
            self.metrics.architecture["vocabulary"],
            self.metrics.data["language"],
            self.metrics.license,
        ).encode()
        return files


def collect_corpus_tokenizer_files(corpus_directory: Path, repo_id: str, license: str | None) -> UploadFiles:
    corpus = Corpus(corpus_directory)
    corpus.check_tokenizer_current()
    bos_token = corpus.manifest.tokenizer.bos_token if corpus.manifest.tokenizer else None
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=corpus.load_tokenizer(),
        bos_token=bos_token,
        eos_token=bos_token,
        pad_token=bos_token,
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_tokenizer(Path(temporary_directory), tokenizer)
        files: UploadFiles = {path.name: path.read_bytes() for path in Path(temporary_directory).iterdir()}

    license_id, license_text = load_license(resolve_license(license)) if license else (None, "")
    language = corpus.manifest.data.language
    files[CARD_FILENAME] = render_tokenizer_card(repo_id, len(tokenizer), language, license_id).encode()
    if license_text:
        files[LICENSE_FILENAME] = license_text.encode()
    return files
