"""Defines what a tokenizer offers, and loads the one that a name stands for.

Of Hugging Face's tokenizers, a *definition* is an object of the tokenizers library, as a tokenizer.json describes it.
A *wrapper* is an object of transformers, which adds settings such as the names of the special tokens.

To *rebuild* a tokenizer is to let transformers load it by the class that it has for the model's type. That class may
split text otherwise than the tokenizer.json says, and so give other ids. Where there is a tokenizer.json, this is done
only with `data.rebuild_tokenizer`, which keeps the ids of data that was tokenized that way.

A text *spells out* a special token if it contains that token's characters, such as `<|endoftext|>`.
"""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from shardsmith.config.settings import Config, DataSettings
from shardsmith.data.huggingface_tokenizer import END_OF_TEXT, HuggingFaceTokenizer, byte_level
from shardsmith.data.sentencepiece_tokenizer import SentencePieceTokenizer, sentencepiece_file
from shardsmith.data.tokenizer_files import DEFINITION_FILE, SETTINGS_FILE, write_definition
from shardsmith.errors import InputError, first_line
from shardsmith.huggingface.hub import download

# What ways of splitting text disagree about: spaces, digits, case, punctuation, accents and other scripts.
_SAMPLE_TEXTS = (
    "the old mill stood by the river in 2023, and 1234567 sacks of it weighed 3.14159 tons",
    "Don't SHOUT: it's CamelCase, snake_case and $9.99!!! (Isn't it?)",
    " a space first,  two spaces,   three\n\nand a blank line \n",
    "def double(x):\n\tif x:\n        return x*2  # twice\r\n",
    "caf\u00e9 cafe\u0301 \ufb01n \u041c\u0438\u0440 \u4e16\u754c \U0001f600",
)
_HUB_FILES = [
    DEFINITION_FILE,
    SETTINGS_FILE,
    "config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*",
]
_BYTE_VALUES = 256
_MAX_CAUSE_CHARACTERS = 300  # of a library's error, in our message


class TokenizerChoice(NamedTuple):
    """The settings that choose a tokenizer. The fields mean what they do in `DataSettings`."""

    name: str = "bytes"
    merge_file: str | None = None
    trust_remote_code: bool = False
    rebuild_tokenizer: bool = False

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        """Take the choice from a config's data settings."""
        return cls(
            name=data.tokenizer,
            merge_file=data.merge_file,
            trust_remote_code=data.trust_remote_code,
            rebuild_tokenizer=bool(data.rebuild_tokenizer),
        )


class Tokenizer(Protocol):
    """Turns text into token ids, and back."""

    vocab: int  # the number of ids, with the added tokens
    eod_id: int | None  # ends a document
    bos_id: int | None  # begins a document
    adds_space: bool  # it puts a space before any text, even one that begins with a space

    @property
    def fingerprint(self) -> str:
        """A hash that differs between tokenizers that would give different ids."""

    @property
    def vocabulary_digest(self) -> str:
        """A hash that ignores added tokens, so that a base model's tokenizer and a chat model's have the same one."""

    @property
    def start_id(self) -> int | None:
        """The id that the tokenizer puts before a text when it may add special tokens, if it puts one there.

        It differs from `bos_id`, which only names a token: GPT-2's tokenizer has a `bos_id`, and puts nothing before a
        text.
        """

    def encode(self, text: str, parses_specials: bool = False) -> tuple[np.ndarray, int]:
        """Return a text's ids, with no special token added, and how many special tokens the text spells out.

        With `parses_specials`, those become their own ids. Otherwise they are encoded as ordinary text.
        """

    def decode(self, ids: list[int]) -> str:
        """Turn ids back into text, with the special tokens spelt out."""

    def save(self, folder: Path) -> None:
        """Write the tokenizer into a folder, for the `AutoTokenizer` of transformers 4 and 5."""


class ByteTokenizer:
    """A `Tokenizer` whose ids are a text's UTF-8 bytes, with one more id to end a document."""

    vocab = _BYTE_VALUES + 1
    eod_id: int | None = _BYTE_VALUES
    bos_id: int | None = None
    start_id: int | None = None
    adds_space = False
    fingerprint = "bytes"
    vocabulary_digest = "bytes"

    def encode(self, text: str, parses_specials: bool = False) -> tuple[np.ndarray, int]:
        """Return a text's bytes, and 0, since no text spells out this tokenizer's special token."""
        return np.frombuffer(text.encode(), np.uint8), 0

    def decode(self, ids: list[int]) -> str:
        """Turn ids back into text. Bytes that are not UTF-8 become replacement characters."""
        pieces = [bytes([token_id]) if token_id < _BYTE_VALUES else END_OF_TEXT.encode() for token_id in ids]
        return b"".join(pieces).decode(errors="replace")

    def save(self, folder: Path) -> None:
        """Write a byte-level BPE tokenizer with no merges, which gives the same ids."""
        import tokenizers

        # GPT-2's spelling of bytes: a printable one stands for itself, and the others take the letters from 256 on.
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (letter for letter in letters if ord(letter) >= _BYTE_VALUES)
        vocabulary = {}
        for byte in range(_BYTE_VALUES):
            letter = chr(byte) if chr(byte) in letters else next(stand_ins)
            vocabulary[letter] = byte
        vocabulary[END_OF_TEXT] = _BYTE_VALUES
        model = tokenizers.models.BPE(vocabulary, merges=[])
        write_definition(folder, byte_level(model), self.eod_id, self.bos_id, wrapper=None)


def _load_bare_definition(choice: TokenizerChoice) -> Any:
    """Load a tokenizer that has no settings for transformers. Return None for one that has, or for a hub's name."""
    import tokenizers

    path = Path(choice.name)
    if choice.merge_file:
        return byte_level(tokenizers.models.BPE.from_file(choice.name, choice.merge_file))
    if path.is_dir() and not any((path / name).exists() for name in ("config.json", SETTINGS_FILE)):
        if not (path / DEFINITION_FILE).exists():
            gpt2_files = TokenizerChoice(name=str(path / "vocab.json"), merge_file=str(path / "merges.txt"))
            return _load_bare_definition(gpt2_files)
        path /= DEFINITION_FILE
    if path.is_file() or path.suffix == ".json":
        return tokenizers.Tokenizer.from_file(str(path))
    return None


def _folder_of(name: str) -> Path:
    """Return the folder of a tokenizer's files, downloading them if the name is not a folder's."""
    return Path(name) if Path(name).is_dir() else download(name, _HUB_FILES)


def _load_by_model_type(choice: TokenizerChoice) -> Any:
    """Load the tokenizer class that transformers has for the model. It may split text in a way of its own."""
    from transformers import AutoTokenizer  # takes seconds

    name = choice.name
    revision = ""
    if not Path(name).exists():
        name, _, revision = name.partition("@")
    wrapper = AutoTokenizer.from_pretrained(name, revision=revision or None, trust_remote_code=choice.trust_remote_code)
    if len(wrapper) <= len(wrapper.added_tokens_decoder):  # what it makes of a model's folder with no tokenizer
        raise ValueError("it has no vocabulary.")
    return wrapper


def _load_wrapper(choice: TokenizerChoice) -> Any:
    """Load a tokenizer of transformers. Where there is a tokenizer.json, that decides the ids."""
    from transformers import PreTrainedTokenizerFast  # takes seconds

    if choice.rebuild_tokenizer:
        return _load_by_model_type(choice)
    folder = _folder_of(choice.name)
    if not (folder / DEFINITION_FILE).is_file():
        return _load_by_model_type(choice)
    wrapper = PreTrainedTokenizerFast.from_pretrained(folder)
    if wrapper.eos_token is None:  # GPT-2's files leave the names of its special tokens to its class
        vocabulary = wrapper.get_vocab()
        special_tokens = _load_by_model_type(choice).special_tokens_map
        wrapper.add_special_tokens({name: token for name, token in special_tokens.items() if token in vocabulary})
    return wrapper


@cache
def load_tokenizer(choice: TokenizerChoice) -> Tokenizer:
    """Load the tokenizer that a choice stands for, once in each process."""
    if choice.name == "bytes":
        return ByteTokenizer()
    try:
        if path := sentencepiece_file(choice.name):
            return SentencePieceTokenizer(path)
        if definition := _load_bare_definition(choice):
            return HuggingFaceTokenizer(definition=definition, wrapper=None)
        wrapper = _load_wrapper(choice)
        return HuggingFaceTokenizer(definition=getattr(wrapper, "backend_tokenizer", None), wrapper=wrapper)
    except Exception as error:  # the libraries raise no narrower class
        raise _loading_error(choice, error) from None


def _loading_error(choice: TokenizerChoice, error: Exception) -> InputError:
    """Explain a library's failure to load a tokenizer, with the likeliest remedy."""
    if "trust_remote_code" in str(error):
        return InputError(
            f"The tokenizer {choice.name!r} needs its own Python code to run. "
            "If you trust it, set data.trust_remote_code or --trust-remote-code."
        )
    path = Path(choice.name)
    if not path.exists():
        cause = f"there is no such file or folder in {Path.cwd()}, and as a name on the hub: {first_line(error)}"
    elif path.name.endswith("vocab.json") and not choice.merge_file:
        cause = "a vocab.json needs its merges.txt, in data.merge_file or --merge-file."
    else:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_CHARACTERS]
    return InputError(
        f"The tokenizer {choice.name!r} cannot be loaded: {cause}\n"
        "Give `bytes`, a Hugging Face name or folder, a tokenizer.json, a sentencepiece model, or a vocab.json "
        "with its merge file."
    )


def sample_ids(encode: Callable[[str], Iterable[int]]) -> list[list[int] | None]:
    """Encode texts by which two tokenizers can be told apart. A text that cannot be encoded gives None."""
    encodings: list[list[int] | None] = []
    for text in _SAMPLE_TEXTS:
        try:
            encodings.append([int(token_id) for token_id in encode(text)])
        except Exception:  # the libraries raise this for a letter that a vocabulary lacks
            encodings.append(None)
    return encodings


def is_changed_by_rebuilding(choice: TokenizerChoice) -> bool:
    """Say whether `data.rebuild_tokenizer` changes the ids that this tokenizer gives to the sample texts."""
    try:
        as_written = load_tokenizer(choice._replace(rebuild_tokenizer=False))
        rebuilt = load_tokenizer(choice._replace(rebuild_tokenizer=True))
    except InputError:  # a run on tokens needs no tokenizer, and one on text reports it
        return False
    return sample_ids(lambda text: as_written.encode(text)[0]) != sample_ids(lambda text: rebuilt.encode(text)[0])


def vocabulary_size(choice: TokenizerChoice) -> int:
    """Read the vocabulary's size from the tokenizer's definition alone, since transformers would import torch."""
    if choice.name == "bytes":
        return ByteTokenizer.vocab
    if sentencepiece_file(choice.name):
        return load_tokenizer(choice).vocab
    from tokenizers import Tokenizer as Definition

    try:
        definition = _load_bare_definition(choice)
        if not definition:
            definition = Definition.from_file(str(_folder_of(choice.name) / DEFINITION_FILE))
    except Exception as error:
        raise InputError(
            f"The vocabulary of data.tokenizer = {choice.name!r} cannot be read: {first_line(error)}\nSet model.vocab."
        ) from None
    return max(definition.get_vocab().values()) + 1


def with_vocabulary(config: Config) -> Config:
    """Fill in `model.vocab` from the tokenizer if it is not set, for commands that do not open the data."""
    vocab = config.model.vocab or vocabulary_size(TokenizerChoice.of(config.data))
    return config.updated(model={"vocab": vocab})
