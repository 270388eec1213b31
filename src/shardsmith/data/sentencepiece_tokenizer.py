"""A sentencepiece model, run by sentencepiece itself."""

import hashlib
import json
import re
import tempfile
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from shardsmith.data.tokenizer_files import write_definition


def model_file(name: str) -> Path | None:
    """A folder that also has a tokenizer.json is transformers' to read."""
    path = Path(name)
    if path.is_dir() and not (path / "tokenizer.json").exists():
        path /= "spiece.model" if (path / "spiece.model").exists() else "tokenizer.model"
    return path if path.suffix in (".model", ".spm") and path.is_file() else None


class SentencePieceTokenizer:
    def __init__(self, path: Path) -> None:
        import sentencepiece

        self._content = path.read_bytes()
        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=self._content)
        self.vocab: int = model.get_piece_size()
        self.eod_id: int | None = model.eos_id() if model.eos_id() >= 0 else None
        self.bos_id: int | None = model.bos_id() if model.bos_id() >= 0 else None
        self.adds_space: bool = "".join(model.encode("a", out_type=str)).startswith("\u2581")
        self.fingerprint = hashlib.sha256(self._content).hexdigest()
        self._controls = {model.id_to_piece(one): one for one in range(self.vocab) if model.is_control(one)}
        self._spelt_out = re.compile(f"({'|'.join(map(re.escape, sorted(self._controls, key=len)[::-1])) or '(?!)'})")

    @property
    def start_id(self) -> int | None:
        return self.bos_id

    @cached_property
    def vocabulary_digest(self) -> str:
        """As that of its conversion to a tokenizer.json, which has the special tokens as added ones."""
        model = self._model
        plain = [(one, model.id_to_piece(one)) for one in range(self.vocab)]
        plain = [(one, piece) for one, piece in plain if not (model.is_control(one) or model.is_unknown(one))]
        return hashlib.sha256(json.dumps(plain).encode()).hexdigest()[:16]

    def encode(self, text: str, parses_specials: bool = False) -> tuple[np.ndarray, int]:
        pieces = self._spelt_out.split(text)  # with the control tokens at the odd places
        ids: list[int] = []
        for place, piece in enumerate(pieces if parses_specials else [text]):
            ids += [self._controls[piece]] if place % 2 else self._model.encode(piece)
        return np.array(ids, np.int32), len(pieces) // 2

    def decode(self, ids: list[int]) -> str:
        runs = ((is_control, list(run)) for is_control, run in groupby(ids, self._model.is_control))
        return "".join(
            "".join(self._model.id_to_piece(run)) if is_control else self._model.decode(run) for is_control, run in runs
        )

    def save(self, folder: Path) -> None:
        """Write the model, and its conversion to a tokenizer.json, which is what both versions of transformers load."""
        from transformers import PreTrainedTokenizerFast

        (folder / "tokenizer.model").write_bytes(self._content)
        with tempfile.TemporaryDirectory() as alone:
            Path(alone, "tokenizer.model").write_bytes(self._content)
            converted = PreTrainedTokenizerFast.from_pretrained(alone)
        write_definition(folder, converted.backend_tokenizer, self.eod_id, self.bos_id, converted)
