"""Adapts the tokenizers of Hugging Face's libraries to Shardsmith's `Tokenizer` protocol."""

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
    """A `Tokenizer` made of a `definition` of the tokenizers library, a `wrapper` of transformers, or both.

    The definition is None for a tokenizer that is written in Python. The wrapper is None for one that has no settings
    for transformers.

    `tokenizers.py` defines the two terms, and describes the attributes.
    """

    adds_space = False

    def __init__(self, definition: Any, wrapper: Any) -> None:
        self._definition = definition
        self._wrapper = wrapper
        self._ids: dict[str, int] = definition.get_vocab() if wrapper is None else wrapper.get_vocab()
        self.vocab = max(self._ids.values()) + 1
        self.eod_id = self._ids.get(END_OF_TEXT) if wrapper is None else wrapper.eos_token_id
        if definition:
            definition.no_truncation()
            definition.no_padding()
        self.bos_id = self.start_id if wrapper is None else wrapper.bos_token_id

        added_tokens = definition.get_added_tokens_decoder() if definition else wrapper.added_tokens_decoder
        self._added_ids = set(added_tokens)
        self._specials = {token_id: token.content for token_id, token in added_tokens.items() if token.special}
        self._is_special = np.zeros(self.vocab, bool)  # by id
        self._is_special[list(self._specials)] = True

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the whole definition, or of the vocabulary where there is no definition."""
        description = self._definition.to_str() if self._definition else json.dumps(self._ids, sort_keys=True)
        return hashlib.sha256(description.encode()).hexdigest()

    @cached_property
    def vocabulary_digest(self) -> str:
        """A hash of the ids and spellings of all tokens but the added ones."""
        plain_tokens = []
        for token, token_id in self._ids.items():
            # GPT-2's vocab.json has END_OF_TEXT as a plain token.
            if token_id not in self._added_ids and token != END_OF_TEXT:
                plain_tokens.append((token_id, token))
        return hashlib.sha256(json.dumps(sorted(plain_tokens)).encode()).hexdigest()[:16]

    @cached_property
    def start_id(self) -> int | None:
        """The id that the tokenizer puts before a text when it may add special tokens, if it puts one there."""
        # Encode any text with and without the special tokens. If the first ids differ, one was put before it.
        framed = self._definition.encode("a").ids if self._wrapper is None else self._wrapper.encode("a")
        if framed and framed[:1] != self._encode("a", parses_specials=True)[:1].tolist():
            return framed[0]
        return None

    def _encode(self, text: str, parses_specials: bool) -> np.ndarray:
        """Call the library, and let it add no special token."""
        if self._definition:
            self._definition.encode_special_tokens = not parses_specials
            ids = self._definition.encode_batch_fast([text], add_special_tokens=False)[0].ids  # works out no offsets
        else:
            ids = self._wrapper.encode(
                text, add_special_tokens=False, split_special_tokens=not parses_specials, verbose=False
            )
        return np.array(ids, np.int32)

    def _specials_spelt_out(self, ids: np.ndarray, text: str) -> list[str]:
        """List the special tokens among the ids that the text spells out, unlike the one for an unknown letter."""
        special_ids = set(ids[self._is_special[ids]].tolist())
        specials = (self._specials[token_id] for token_id in special_ids)
        return [token for token in specials if token in text]

    def _encode_specials_as_text(self, text: str) -> np.ndarray:
        """Encode a text so that the special tokens which it spells out become ordinary tokens."""
        ids = self._encode(text, parses_specials=False)
        remaining = self._specials_spelt_out(ids, text)
        if not remaining:
            return ids
        # A unigram or word model also has them in its own vocabulary, so it must not see one whole. The text is cut
        # after the first character of each.
        cuts = "|".join(f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in remaining)
        return np.concatenate([self._encode(piece, parses_specials=False) for piece in re.split(cuts, text)])

    def encode(self, text: str, parses_specials: bool = False) -> tuple[np.ndarray, int]:
        """Return a text's ids, with no special token added, and how many special tokens the text spells out."""
        ids = self._encode(text, parses_specials=True)
        specials = self._specials_spelt_out(ids, text)
        if specials and not parses_specials:
            ids = self._encode_specials_as_text(text)
        return ids, sum(text.count(token) for token in specials)

    def decode(self, ids: list[int]) -> str:
        """Turn ids back into text, with the special tokens spelt out."""
        decoder = self._definition or self._wrapper
        return decoder.decode(ids, skip_special_tokens=False)

    def save(self, folder: Path) -> None:
        """Write the tokenizer into a folder, for the `AutoTokenizer` of transformers 4 and 5."""
        if self._definition is None:  # it is Python code, which only transformers can write
            self._wrapper.save_pretrained(folder)
            return
        write_definition(folder, self._definition, self.eod_id, self.bos_id, self._wrapper)
