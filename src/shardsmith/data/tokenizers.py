"""Text to token ids, and back: what a tokenizer offers, and which one a name stands for."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from shardsmith.config.settings import Config, DataSettings
from shardsmith.data.huggingface_tokenizer import END_OF_TEXT, HuggingFaceTokenizer, byte_level
from shardsmith.data.sentencepiece_tokenizer import SentencePieceTokenizer, model_file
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
    *(DEFINITION_FILE, SETTINGS_FILE, "config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*"),
]


class TokenizerChoice(NamedTuple):
    """The fields mean what they do in `DataSettings`."""

    name: str = "bytes"
    merge_file: str | None = None
    trust_remote_code: bool = False
    rebuild_tokenizer: bool = False

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        return cls(
            name=data.tokenizer,
            merge_file=data.merge_file,
            trust_remote_code=data.trust_remote_code,
            rebuild_tokenizer=bool(data.rebuild_tokenizer),
        )


class Tokenizer(Protocol):
    vocab: int  # with the added tokens
    eod_id: int | None
    bos_id: int | None
    adds_space: bool  # before any text, even one that begins with a space

    @property
    def fingerprint(self) -> str:
        """Differs between tokenizers that would give different ids."""

    @property
    def vocabulary_digest(self) -> str:
        """The same for tokenizers that differ only in their added tokens, as a base model's and a chat model's do."""

    @property
    def start_id(self) -> int | None:
        """What it puts before a text, when left to itself."""

    def encode(self, text: str, parses_specials: bool = False) -> tuple[np.ndarray, int]:
        """With no special token added. Also returns how many of those the text spells out."""

    def decode(self, ids: list[int]) -> str: ...

    def save(self, folder: Path) -> None:
        """Write it into a folder, for the `AutoTokenizer` of transformers 4 and 5."""


class ByteTokenizer:
    """UTF-8 bytes as they are, and one more id to end a document."""

    vocab, adds_space = 257, False
    eod_id: int | None = 256
    bos_id: int | None = None
    start_id: int | None = None
    fingerprint = vocabulary_digest = "bytes"

    def encode(self, text: str, parses_specials: bool = False) -> tuple[np.ndarray, int]:
        return np.frombuffer(text.encode(), np.uint8), 0

    def decode(self, ids: list[int]) -> str:
        return b"".join(bytes([one]) if one < 256 else END_OF_TEXT.encode() for one in ids).decode(errors="replace")

    def save(self, folder: Path) -> None:
        import tokenizers

        # GPT-2's spelling of bytes: a printable one stands for itself, and the others take the letters from 256 on.
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        foreign = (letter for letter in letters if ord(letter) > 255)
        vocabulary = {chr(byte) if chr(byte) in letters else next(foreign): byte for byte in range(256)}
        model = tokenizers.models.BPE(vocabulary | {END_OF_TEXT: 256}, [])
        write_definition(folder, byte_level(model), self.eod_id, self.bos_id, wrapper=None)


def _bare_definition(choice: TokenizerChoice) -> Any:
    """Load a tokenizer that has no settings for transformers. Return None for one that has, or for a hub's name."""
    import tokenizers

    path = Path(choice.name)
    if choice.merge_file:
        return byte_level(tokenizers.models.BPE.from_file(choice.name, choice.merge_file))
    if path.is_dir() and not any((path / name).exists() for name in ("config.json", SETTINGS_FILE)):
        if not (path / DEFINITION_FILE).exists():
            return _bare_definition(TokenizerChoice(str(path / "vocab.json"), str(path / "merges.txt")))
        path /= DEFINITION_FILE
    return tokenizers.Tokenizer.from_file(str(path)) if path.is_file() or path.suffix == ".json" else None


def _folder_of(name: str) -> Path:
    return Path(name) if Path(name).is_dir() else download(name, _HUB_FILES)


def _by_model_type(choice: TokenizerChoice) -> Any:
    """Load the tokenizer class that transformers has for the model. It may split text in a way of its own."""
    from transformers import AutoTokenizer  # takes seconds

    name, revision = choice.name, ""
    if not Path(name).exists():
        name, _, revision = name.partition("@")
    wrapper = AutoTokenizer.from_pretrained(name, revision=revision or None, trust_remote_code=choice.trust_remote_code)
    if len(wrapper) <= len(wrapper.added_tokens_decoder):  # what it makes of a model's folder with no tokenizer
        raise ValueError("it has no vocabulary.")
    return wrapper


def _wrapper(choice: TokenizerChoice) -> Any:
    """Load a tokenizer of transformers. Where there is a tokenizer.json, that decides the ids."""
    from transformers import PreTrainedTokenizerFast  # takes seconds

    if choice.rebuild_tokenizer:
        return _by_model_type(choice)
    folder = _folder_of(choice.name)
    if not (folder / DEFINITION_FILE).is_file():
        return _by_model_type(choice)
    wrapper = PreTrainedTokenizerFast.from_pretrained(folder)
    if wrapper.eos_token is None:  # GPT-2's files leave the names of its special tokens to its class
        vocabulary = wrapper.get_vocab()
        named = _by_model_type(choice).special_tokens_map
        known = {name: token for name, token in named.items() if token in vocabulary}
        wrapper.add_special_tokens(known)
    return wrapper


@cache
def load_tokenizer(choice: TokenizerChoice) -> Tokenizer:
    if choice.name == "bytes":
        return ByteTokenizer()
    try:
        if path := model_file(choice.name):
            return SentencePieceTokenizer(path)
        if definition := _bare_definition(choice):
            return HuggingFaceTokenizer(definition, None)
        wrapper = _wrapper(choice)
        return HuggingFaceTokenizer(getattr(wrapper, "backend_tokenizer", None), wrapper)
    except Exception as error:  # the libraries raise no narrower class
        if "trust_remote_code" in str(error):
            problem = f"The tokenizer {choice.name!r} needs its own Python code to run."
            raise InputError(f"{problem} If you trust it, set data.trust_remote_code or --trust-remote-code.") from None
        cause = " ".join(str(error).split())[:300]
        if not Path(choice.name).exists():
            cause = f"there is no such file or folder in {Path.cwd()}, and as a name on the hub: {first_line(error)}"
        elif Path(choice.name).name.endswith("vocab.json") and not choice.merge_file:
            cause = "a vocab.json needs its merges.txt, in data.merge_file or --merge-file."
        raise InputError(
            f"The tokenizer {choice.name!r} cannot be loaded: {cause}\n"
            "Give `bytes`, a Hugging Face name or folder, a tokenizer.json, a sentencepiece model, or a vocab.json "
            "with its merge file."
        ) from None


def sample_ids(encode: Callable[[str], Iterable[int]]) -> list[list[int] | None]:
    """Encode texts by which two tokenizers can be told apart. A text that cannot be encoded gives None."""
    found: list[list[int] | None] = []
    for text in _SAMPLE_TEXTS:
        try:
            found.append([int(one) for one in encode(text)])
        except Exception:  # which the libraries raise for a letter that a vocabulary lacks
            found.append(None)
    return found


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
    if model_file(choice.name):
        return load_tokenizer(choice).vocab
    from tokenizers import Tokenizer as Definition

    try:
        definition = _bare_definition(choice) or Definition.from_file(str(_folder_of(choice.name) / DEFINITION_FILE))
    except Exception as error:
        raise InputError(
            f"The vocabulary of data.tokenizer = {choice.name!r} cannot be read: {first_line(error)}\nSet model.vocab."
        ) from None
    return max(definition.get_vocab().values()) + 1


def with_vocabulary(config: Config) -> Config:
    """Its size alone, for where the data is not opened."""
    return config.updated(model={"vocab": config.model.vocab or vocabulary_size(TokenizerChoice.of(config.data))})
