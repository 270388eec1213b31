"""Text to token ids, and back."""

import hashlib
import json
import re
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from shardsmith.config.settings import Config, DataSettings
from shardsmith.data.sentencepiece_tokenizer import SentencePieceTokenizer, model_file
from shardsmith.errors import InputError, first_line

_END_OF_TEXT = "<|endoftext|>"


class TokenizerChoice(NamedTuple):
    """The fields mean what they do in `DataSettings`."""

    name: str = "bytes"
    merge_file: str | None = None
    trust_remote_code: bool = False

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        return cls(data.tokenizer, data.merge_file, data.trust_remote_code)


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
        """For `AutoTokenizer`."""


def _save_definition(definition: Any, eod_id: int | None, bos_id: int | None, folder: Path) -> None:
    definition.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    for name, number in (("eos_token", eod_id), ("bos_token", bos_id)):
        settings[name] = None if number is None else definition.id_to_token(number)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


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
        return b"".join(bytes([one]) if one < 256 else _END_OF_TEXT.encode() for one in ids).decode(errors="replace")

    def save(self, folder: Path) -> None:
        import tokenizers

        # GPT-2's spelling of bytes: a printable one stands for itself, and the others take the letters from 256 on.
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        foreign = (letter for letter in letters if ord(letter) > 255)
        vocabulary = {chr(byte) if chr(byte) in letters else next(foreign): byte for byte in range(256)}
        _save_definition(_byte_level(tokenizers.models.BPE(vocabulary | {_END_OF_TEXT: 256}, [])), 256, None, folder)


class HuggingFaceTokenizer:
    """`definition` is of the tokenizers library, and `wrapper` of transformers. Either may be None."""

    adds_space = False

    def __init__(self, definition: Any, wrapper: Any) -> None:
        self._definition, self._wrapper = definition, wrapper
        self._ids: dict[str, int] = (definition if wrapper is None else wrapper).get_vocab()
        self.vocab = max(self._ids.values()) + 1
        self.eod_id = self._ids.get(_END_OF_TEXT) if wrapper is None else wrapper.eos_token_id
        if definition:
            definition.no_truncation()
            definition.no_padding()
        self.bos_id = self.start_id if wrapper is None else wrapper.bos_token_id
        added = definition.get_added_tokens_decoder() if definition else wrapper.added_tokens_decoder
        self._added = set(added)
        self._specials = {number: token.content for number, token in added.items() if token.special}
        self._is_special = np.zeros(self.vocab, bool)
        self._is_special[list(self._specials)] = True

    @cached_property
    def fingerprint(self) -> str:
        described = self._definition.to_str() if self._definition else json.dumps(self._ids, sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    @cached_property
    def vocabulary_digest(self) -> str:
        tokens = sorted((number, token) for token, number in self._ids.items() if number not in self._added)
        tokens = [one for one in tokens if one[1] != _END_OF_TEXT]  # which GPT-2's vocab.json has as a plain one
        return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]

    @cached_property
    def start_id(self) -> int | None:
        framed = self._definition.encode("a").ids if self._wrapper is None else self._wrapper.encode("a")
        return framed[0] if framed and framed[:1] != self._encode("a", True)[:1].tolist() else None

    def _encode(self, text: str, parses_specials: bool) -> np.ndarray:
        if self._definition:
            self._definition.encode_special_tokens = not parses_specials
            ids = self._definition.encode_batch_fast([text], add_special_tokens=False)[0].ids  # works out no offsets
        else:
            options = {"add_special_tokens": False, "split_special_tokens": not parses_specials, "verbose": False}
            ids = self._wrapper.encode(text, **options)
        return np.array(ids, np.int32)

    def _spelt_out(self, ids: np.ndarray, text: str) -> list[str]:
        """Of the special tokens among the ids. The one for an unknown letter is not."""
        found = (self._specials[number] for number in set(ids[self._is_special[ids]].tolist()))
        return [token for token in found if token in text]

    def encode(self, text: str, parses_specials: bool = False) -> tuple[np.ndarray, int]:
        literals = self._spelt_out(ids := self._encode(text, True), text)
        if literals and not parses_specials and (still := self._spelt_out(ids := self._encode(text, False), text)):
            # A unigram or word model also has them in its own vocabulary, so it must not see one whole.
            cuts = "|".join(f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in still)
            ids = np.concatenate([self._encode(piece, False) for piece in re.split(cuts, text)])
        return ids, sum(map(text.count, literals))

    def decode(self, ids: list[int]) -> str:
        return (self._definition or self._wrapper).decode(ids, skip_special_tokens=False)

    def save(self, folder: Path) -> None:
        if self._wrapper is None:
            _save_definition(self._definition, self.eod_id, self.bos_id, folder)
        else:
            self._wrapper.save_pretrained(folder)


def _byte_level(model: Any) -> Any:
    import tokenizers

    definition = tokenizers.Tokenizer(model)
    definition.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    definition.decoder = tokenizers.decoders.ByteLevel()
    return definition


def _from_files(choice: TokenizerChoice) -> Any:
    """None for a name or a folder that is transformers' to read."""
    import tokenizers

    path = Path(choice.name)
    if choice.merge_file:
        return _byte_level(tokenizers.models.BPE.from_file(choice.name, choice.merge_file))
    if path.is_dir() and not any((path / name).exists() for name in ("config.json", "tokenizer_config.json")):
        if not (path / "tokenizer.json").exists():
            return _from_files(TokenizerChoice(str(path / "vocab.json"), str(path / "merges.txt")))
        path /= "tokenizer.json"
    return tokenizers.Tokenizer.from_file(str(path)) if path.is_file() or path.suffix == ".json" else None


@cache
def load_tokenizer(choice: TokenizerChoice) -> Tokenizer:
    if choice.name == "bytes":
        return ByteTokenizer()
    try:
        if path := model_file(choice.name):
            return SentencePieceTokenizer(path)
        if definition := _from_files(choice):
            return HuggingFaceTokenizer(definition, None)
        from transformers import AutoTokenizer  # takes seconds

        wrapper = AutoTokenizer.from_pretrained(choice.name, trust_remote_code=choice.trust_remote_code)
        if len(wrapper) <= len(wrapper.added_tokens_decoder):  # what it makes of a model's folder with no tokenizer
            raise ValueError("it has no vocabulary.")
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


def vocabulary_size(choice: TokenizerChoice) -> int:
    """From the tokenizer's definition alone, since transformers would import torch."""
    if choice.name == "bytes":
        return ByteTokenizer.vocab
    if model_file(choice.name):
        return load_tokenizer(choice).vocab
    from tokenizers import Tokenizer as Definition

    try:
        folder = Path(choice.name)
        definition = _from_files(choice) or (
            Definition.from_file(str(folder / "tokenizer.json"))
            if folder.is_dir()
            else Definition.from_pretrained(choice.name)
        )
    except Exception as error:
        raise InputError(
            f"The vocabulary of data.tokenizer = {choice.name!r} cannot be read: {first_line(error)}\nSet model.vocab."
        ) from None
    return max(definition.get_vocab().values()) + 1


def with_vocabulary(config: Config) -> Config:
    """Its size alone, for where the data is not opened."""
    return config.updated(model={"vocab": config.model.vocab or vocabulary_size(TokenizerChoice.of(config.data))})
