"""A tokenizer of Hugging Face's libraries."""

import hashlib
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shardsmith.data.tokenizer_files import write_definition

END_OF_TEXT = "<|endoftext|>"


def byte_level(model: Any) -> Any:
    """Make a definition that splits text as GPT-2 does, around a BPE model of the tokenizers library."""
    import tokenizers

    definition = tokenizers.Tokenizer(model)
    definition.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    definition.decoder = tokenizers.decoders.ByteLevel()
    return definition


class HuggingFaceTokenizer:
    """`definition` is of the tokenizers library, and `wrapper` of transformers. Either may be None."""

    adds_space = False

    def __init__(self, definition: Any, wrapper: Any) -> None:
        self._definition, self._wrapper = definition, wrapper
        self._ids: dict[str, int] = (definition if wrapper is None else wrapper).get_vocab()
        self.vocab = max(self._ids.values()) + 1
        self.eod_id = self._ids.get(END_OF_TEXT) if wrapper is None else wrapper.eos_token_id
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
        tokens = [one for one in tokens if one[1] != END_OF_TEXT]  # which GPT-2's vocab.json has as a plain one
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
        if self._definition is None:  # it is Python code, which only transformers can write
            self._wrapper.save_pretrained(folder)
            return
        write_definition(folder, self._definition, self.eod_id, self.bos_id, self._wrapper)
