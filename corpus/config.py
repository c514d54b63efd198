"""The configuration of the data sources and of the tokenizer."""

import codecs
import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fidan.corpus.redaction.identifiers import IdentifierKind

SEED_COUNT = 2**32
Seed = Annotated[int, Field(ge=0, lt=SEED_COUNT)]
SpecialToken = Annotated[str, Field(pattern=r"^\S{3,}$")]
ChatTokens = tuple[SpecialToken, SpecialToken | Literal[""], SpecialToken, SpecialToken]
PreTokenizer = Literal["bloom", "gpt2"]
ChatExportMode = Literal["dialogues", "conversations", "text"]
SampleFraction = Annotated[float, Field(gt=0, le=1)]

END_OF_TEXT = "<|endoftext|>"
DEFAULT_CHAT_TOKENS = ("<|user|>", "", "<|assistant|>", "<|end|>")
# One token for each byte value, and the BOS token.
MIN_BYTE_VOCAB_SIZE = 257

# Maps each renamed key of format 1 to its name in format 2, for both recipes and corpus manifests.
RENAMED_TOKENIZER_KEYS = {
    "vocabulary": "vocab_size",
    "normalise": "normalize",
    "split": "pre_tokenizer",
    "begin": "bos_token",
    "markers": "chat_tokens",
    "pad": "pad_token",
    "extra_tokens": "extra_special_tokens",
}


def migrate_tokenizer_config[T](values: Mapping[str, T]) -> dict[str, T]:
    """Return `values` with the keys of format 1 renamed to those of format 2. Other keys are unchanged."""
    return {RENAMED_TOKENIZER_KEYS.get(key, key): value for key, value in values.items()}


def _normalize_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError("unknown encoding; valid examples are utf-16, cp1254 and cp1251") from None


def _normalize_language_code(code: str) -> str:
    if not re.fullmatch("[A-Za-z]{2,3}", code):
        raise ValueError("expected an ISO 639 code of two or three letters, such as tr or uz")
    return code.lower()


Encoding = Annotated[str, AfterValidator(_normalize_encoding)]
LanguageCode = Annotated[str, AfterValidator(_normalize_language_code)]


class BaseConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class DataConfig(BaseConfig):
    """How sources are read, cleaned and split.

    Its JSON form is part of the corpus fingerprint, so changing a field invalidates every stored corpus.
    """

    sources: list[str] = Field(
        default=[],
        description="Files, directories or Hub datasets (hf://datasets/owner/name) to read. "
        "A run pins each Hub dataset to a commit.",
    )
    mix: list[PositiveFloat] = Field(
        default=[], description="One sampling weight per source. If empty, the sources are pooled."
    )
    by_source: bool = Field(
        default=False, description="Whether to store each dialogue's source, so that a stage can select one."
    )
    validation: str | None = Field(
        default=None, description="A source to use unchanged as the validation split."
    )
    test: str | None = Field(default=None, description="A source to use unchanged as the test split.")
    language: LanguageCode | None = Field(
        default=None, description="The ISO 639 code that selects casing, apostrophe and normalizer rules."
    )
    encoding: Encoding = Field(
        default="utf-8", description="The encoding of text files without a byte-order mark."
    )
    text_column: str | None = Field(default=None, description="The column that contains a document's text.")
    prompt_column: str | None = Field(
        default=None, description="The column that contains the user message. Requires reply_column."
    )
    reply_column: str | None = Field(
        default=None, description="The column that contains the assistant message. Requires prompt_column."
    )
    group_column: str | None = Field(
        default=None,
        description='Records with equal values in this column share a split. Defaults to "group".',
    )
    speeches: bool = Field(
        default=False,
        description="Whether to convert each two consecutive speeches of a play into a conversation.",
    )
    speaker_twins: bool = Field(
        default=False,
        description="With speeches, whether to add a variant whose response starts with the speaker's name.",
    )
    drop_near_duplicates: bool = Field(
        default=True, description="Whether to drop near duplicates in addition to exact duplicates."
    )
    longest_message: PositiveInt | None = Field(
        default=None,
        description="Conversations with a message above this length, in characters, are dropped.",
    )
    subset: str | None = Field(
        default=None, description="The subset (configuration name) of each Hub dataset that names none."
    )
    limit: PositiveInt | None = Field(
        default=None, description="The maximum number of records read from each source."
    )
    sample_fractions: list[SampleFraction] = Field(
        default=[],
        exclude_if=lambda fractions: not fractions,
        description="The fraction of each source that is read, as a random sample. If empty, it follows "
        "from the budget.",
    )
    chats_as: ChatExportMode = Field(
        default="dialogues",
        exclude_if=lambda mode: mode == "dialogues",
        description="The kind of record that WhatsApp and Telegram exports become.",
    )
    keep_identifiers: list[IdentifierKind] = Field(
        default=[],
        description="The kinds of identifier that cleaning keeps instead of replacing them with "
        "placeholders.",
    )

    def get_sample_fraction(self, source: str) -> float:
        """Return the fraction of `source` that is read. A source outside `sources` is read entirely."""
        return dict(zip(self.sources, self.sample_fractions, strict=False)).get(source, 1.0)

    @model_validator(mode="after")
    def _validate_related_fields(self) -> Self:
        if self.mix and len(self.mix) != len(self.sources):
            raise ValueError(
                f"mix has {len(self.mix)} weights for {len(self.sources)} sources; expected one per source"
            )
        if self.sample_fractions and len(self.sample_fractions) != len(self.sources):
            raise ValueError(
                f"sample_fractions has {len(self.sample_fractions)} values for {len(self.sources)} sources; "
                "expected one per source"
            )
        if (self.prompt_column is None) != (self.reply_column is None):
            raise ValueError("prompt_column and reply_column must be set together")
        return self


class TokenizerConfig(BaseConfig):
    """Which tokenizer is trained or loaded, and its special tokens."""

    name: str = Field(
        default="bpe", description='"bpe", "characters", or the Hub id or path of an existing tokenizer.'
    )
    vocab_size: Annotated[int, Field(ge=2, le=2**20)] | None = Field(
        default=None,
        description="The maximum number of tokens of a trained tokenizer, including special tokens.",
    )
    normalize: bool = Field(
        default=False, description="Whether to apply the normalizer rules of data.language."
    )
    pre_tokenizer: PreTokenizer = Field(
        default="bloom", description="The pattern that splits text into words before BPE."
    )
    byte_fallback: bool = Field(
        default=True,
        description='For "characters", whether an unknown character is encoded as bytes or is an error.',
    )
    bos_token: SpecialToken = Field(
        default=END_OF_TEXT, description="The special token that starts every document and conversation."
    )
    chat_tokens: ChatTokens = Field(
        default=DEFAULT_CHAT_TOKENS,
        description="The start and end tokens of a user message, then those of an assistant message.",
    )
    pad_token: SpecialToken | None = Field(default=None, description="A dedicated special token for padding.")
    extra_special_tokens: list[SpecialToken] = Field(
        default=[], description="Additional special tokens to reserve in the vocabulary."
    )

    def get_special_tokens(self, chat: bool) -> list[str]:
        """Return the distinct special tokens in id order, including `chat_tokens` only if `chat`."""
        chat_tokens = self.chat_tokens if chat else ()
        tokens = [self.bos_token, *chat_tokens, self.pad_token, *self.extra_special_tokens]
        return list(dict.fromkeys(token for token in tokens if token))

    @model_validator(mode="after")
    def _validate_vocab_size(self) -> Self:
        has_byte_tokens = self.name == "bpe" or (self.name == "characters" and self.byte_fallback)
        if has_byte_tokens and self.vocab_size and self.vocab_size < MIN_BYTE_VOCAB_SIZE:
            raise ValueError(
                f"vocab_size={self.vocab_size} is too small for one token per byte; "
                f"the nearest valid size is {MIN_BYTE_VOCAB_SIZE}"
            )
        return self
