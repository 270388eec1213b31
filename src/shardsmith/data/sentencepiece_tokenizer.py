"""Adapts a sentencepiece model, run by sentencepiece itself, to Shardsmith's `Tokenizer` protocol."""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from shardsmith.data.tokenizer_files import DEFINITION_FILE, write_definition

_MODEL_FILE = "tokenizer.model"
_T5_MODEL_FILE = "spiece.model"
_SPACE_MARK = "\u2581"  # how sentencepiece spells a space
_MATCHES_NOTHING = "(?!)"


def sentencepiece_file(name: str) -> Path | None:
    """Return the sentencepiece model that a name stands for, if any. A folder with a tokenizer.json is not one."""
    path = Path(name)
    if path.is_dir() and not (path / DEFINITION_FILE).exists():
        path /= _T5_MODEL_FILE if (path / _T5_MODEL_FILE).exists() else _MODEL_FILE
    if path.suffix in (".model", ".spm") and path.is_file():
        return path
    return None


def _pattern_of_any(tokens: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that captures any of these tokens, preferring the longest."""
    longest_first = sorted(tokens, key=len, reverse=True)
    alternatives = "|".join(re.escape(token) for token in longest_first)
    return re.compile(f"({alternatives or _MATCHES_NOTHING})")


class SentencePieceTokenizer:
    """A `Tokenizer` made from a sentencepiece model's file. The model's control tokens are its special tokens."""

    def __init__(self, path: Path) -> None:
        import sentencepiece

        self._model_bytes = path.read_bytes()
        model = sentencepiece.SentencePieceProcessor(model_proto=self._model_bytes)
        self._model = model
        self.vocab: int = model.get_piece_size()
        self.eod_id: int | None = model.eos_id() if model.eos_id() >= 0 else None
        self.bos_id: int | None = model.bos_id() if model.bos_id() >= 0 else None
        self.adds_space: bool = "".join(model.encode("a", out_type=str)).startswith(_SPACE_MARK)
        self.fingerprint = hashlib.sha256(self._model_bytes).hexdigest()
        control_ids = filter(model.is_control, range(self.vocab))
        self._control_ids = {model.id_to_piece(token_id): token_id for token_id in control_ids}
        self._control_pattern = _pattern_of_any(self._control_ids)

    @property
    def start_id(self) -> int | None:
        """The id that goes before a text, if any. `bos_id` only names a token, and for other tokenizers may differ.

        A sentencepiece model does not say whether texts begin with that token, so they are taken to if it has one.
        """
        return self.bos_id

    @cached_property
    def vocabulary_digest(self) -> str:
        """A hash of the plain tokens. It equals that of a conversion to tokenizer.json, which adds the special ones."""
        model = self._model
        plain_tokens = []
        for token_id in range(self.vocab):
            if not model.is_control(token_id) and not model.is_unknown(token_id):
                plain_tokens.append((token_id, model.id_to_piece(token_id)))
        return hashlib.sha256(json.dumps(plain_tokens).encode()).hexdigest()[:16]

    def encode(self, text: str, parses_specials: bool = False) -> tuple[np.ndarray, int]:
        """Return a text's ids, with no special token added, and how many special tokens the text spells out."""
        pieces = self._control_pattern.split(text)  # with the control tokens at the odd places
        num_controls = len(pieces) // 2
        if not parses_specials:
            return np.array(self._model.encode(text), np.int32), num_controls
        ids: list[int] = []
        for place, piece in enumerate(pieces):
            if place % 2:
                ids.append(self._control_ids[piece])
            else:
                ids += self._model.encode(piece)
        return np.array(ids, np.int32), num_controls

    def decode(self, ids: list[int]) -> str:
        """Turn ids back into text, spelling out the control tokens, which sentencepiece would drop."""
        texts = []
        for is_control, run in groupby(ids, self._model.is_control):
            if is_control:
                texts += self._model.id_to_piece(list(run))
            else:
                texts.append(self._model.decode(list(run)))
        return "".join(texts)

    def save(self, folder: Path) -> None:
        """Write the model, and its conversion to a tokenizer.json, which transformers 4.57 and 5 both load."""
        from transformers import PreTrainedTokenizerFast

        (folder / _MODEL_FILE).write_bytes(self._model_bytes)
        with tempfile.TemporaryDirectory() as model_only_folder:
            Path(model_only_folder, _MODEL_FILE).write_bytes(self._model_bytes)
            converted = PreTrainedTokenizerFast.from_pretrained(model_only_folder)
        write_definition(folder, converted.backend_tokenizer, self.eod_id, self.bos_id, converted)
