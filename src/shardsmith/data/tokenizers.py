"""Text to token ids."""

import hashlib
import json
from functools import cache, cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from shardsmith.errors import InputError


class Tokenizer(Protocol):
    vocab: int
    eod_id: int | None

    @property
    def fingerprint(self) -> str:
        """Differs between tokenizers that would give different ids."""

    def encode(self, texts: list[str]) -> list[np.ndarray]: ...


class ByteTokenizer:
    """UTF-8 bytes as they are, and one more id to end a document."""

    vocab = 257
    eod_id: int | None = 256
    fingerprint = "bytes"

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class HuggingFaceTokenizer:
    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer  # takes seconds

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"data.tokenizer = {name!r} cannot be loaded: {str(error).strip().splitlines()[0]}\n"
                "Give `bytes`, a Hugging Face name, or a folder with a tokenizer's files."
            ) from None
        self.vocab: int = max(self._tokenizer.get_vocab().values()) + 1  # with the added tokens
        self.eod_id: int | None = self._tokenizer.eos_token_id

    @cached_property
    def fingerprint(self) -> str:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        definition = backend.to_str() if backend else json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        return hashlib.sha256(definition.encode()).hexdigest()

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(ids, np.int32) for ids in encoded["input_ids"]]


@cache
def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)


def vocabulary_size(name: str) -> int:
    """From the tokenizer's definition alone, since transformers would import torch."""
    if name == "bytes":
        return ByteTokenizer.vocab
    from tokenizers import Tokenizer as Definition

    try:
        folder = Path(name)
        definition = (
            Definition.from_file(str(folder / "tokenizer.json"))
            if folder.is_dir()
            else Definition.from_pretrained(name)
        )
    except Exception as error:  # the library raises no narrower class
        raise InputError(
            f"The vocabulary of data.tokenizer = {name!r} cannot be read: {str(error).strip().splitlines()[0]}\n"
            "Set model.vocab."
        ) from None
    return max(definition.get_vocab().values()) + 1
