"""Knowing tokens again, wherever they have moved, and what made them."""

import hashlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel, ValidationError

from shardsmith.files import write_atomically

NOTES_SUFFIX = ".shardsmith.json"
_DIGEST_TOKENS, _DIGEST_BLOCK, _CHECKSUM_BLOCK = 2**16, 2**12, 2**22


class Tokens(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, where: slice, /) -> np.ndarray: ...


def spread_blocks(tokens: Tokens, amount: int, block_tokens: int) -> Iterator[tuple[int, np.ndarray]]:
    """Evenly spread blocks, with their positions, that hold about `amount` tokens."""
    block_tokens = min(block_tokens, max(amount, 1))
    stride = max(block_tokens, block_tokens * len(tokens) // max(amount, 1))
    for start in range(0, len(tokens), stride):
        yield start, tokens[start : start + block_tokens]


def sample_of(tokens: Tokens, amount: int) -> np.ndarray:
    """Return about `amount` tokens, in 16 evenly spread runs. There must be at least one."""
    return np.concatenate([block for _, block in spread_blocks(tokens, amount, amount // 16)])


def digest_of(tokens: Tokens) -> str:
    """Of their number and of some blocks, so it takes as long for any size. Checkpoints store it."""
    digest = hashlib.blake2b(str(len(tokens)).encode(), digest_size=8)
    for _, block in spread_blocks(tokens, _DIGEST_TOKENS, _DIGEST_BLOCK):
        digest.update(block.astype("<i4").tobytes())
    return digest.hexdigest()


def checksum_of(tokens: Tokens) -> int:
    """Of every one."""
    crc = 0
    for _, block in spread_blocks(tokens, len(tokens), _CHECKSUM_BLOCK):
        crc = zlib.crc32(block.astype("<i4").tobytes(), crc)
    return crc


class Part(NamedTuple):
    """The tokens of one file, among those of a dataset."""

    digest: str
    num_tokens: int


class Notes(BaseModel):
    """Beside a dataset that Shardsmith made. Megatron's format has no room for them."""

    digest: str  # of the dataset that they are about, which another tool may since have replaced
    tokenizer: str
    vocabulary: str  # `Tokenizer.vocabulary_digest`; empty if it was made from ids
    bos_id: int | None
    special_tokens: int  # the times that a document spells one out, which stayed text
    parts: list[Part]  # one for each file
    rebuild_tokenizer: bool = True  # as in `DataSettings`. Notes that do not say were all made so

    @property
    def is_of_rebuilt_tokenizer(self) -> bool:
        """Say whether transformers chose how the text was split. It has no say in a tokenizer that is one file."""
        is_one_file = self.tokenizer == "bytes" or self.tokenizer.endswith((".json", ".model", ".spm"))
        return self.rebuild_tokenizer and bool(self.vocabulary) and not is_one_file

    def write(self, prefix: Path) -> None:
        write_atomically(Path(f"{prefix}{NOTES_SUFFIX}"), self.model_dump_json())

    @classmethod
    def read(cls, prefix: Path, digest: str | None = None) -> "Notes | None":
        """Read the notes beside a dataset. With a `digest`, only if they are about the tokens that have it."""
        try:
            notes = cls.model_validate_json(Path(f"{prefix}{NOTES_SUFFIX}").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        return notes if digest in (None, notes.digest) else None
