"""Finds the masks that Shardsmith applies to files of tokens, and reads where their conversations lie.

| Tokens           | Mask, with a byte for each token | Bounds of the conversations                    |
| PREFIX.bin       | PREFIX.mask                      | the documents of PREFIX.idx                    |
| datatrove's a.ds | a.ds.loss                        | a.ds.index                                     |
| OLMo's ids_0.npy | labels_mask_0.npy                | ids_0.csv.gz, or else after each end token     |
"""

import csv
import gzip
import re
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from shardsmith.config.settings import DataSettings
from shardsmith.data.documents import DataFile
from shardsmith.data.indexed import MASK_SUFFIX, read_document_bounds
from shardsmith.data.provenance import Notes, Tokens, spread_blocks
from shardsmith.data.raw_tokens import map_file
from shardsmith.data.tokenizers import TokenizerChoice, load_tokenizer
from shardsmith.errors import InputError, first_line

_LABEL_MASK_NAME = re.compile(r"labels?[-_.]?masks?", re.IGNORECASE)
_BLOCK_TOKENS = 2**22


class MaskFile(NamedTuple):
    """A file with a byte for each token."""

    path: Path
    offset: int = 0  # bytes before the first value


class BoundsRule(NamedTuple):
    """How the conversations of a file of tokens are told apart."""

    kind: Literal["indexed", "datatrove", "olmo", "end_tokens"]
    path: str = ""  # of the index
    end_id: int | None = None  # for `end_tokens`: a conversation ends with this token
    start_id: int | None = None  # and, if there is one, only where this token follows


def is_label_mask(path: Path) -> bool:
    """Say whether a file is named as OLMo's label masks are."""
    return path.suffix == ".npy" and bool(_LABEL_MASK_NAME.search(path.name))


def _numbers_in(path: Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", path.stem)))


@lru_cache(maxsize=2**10)
def _label_masks_in(folder: Path, modified_ns: int) -> dict[Path, Path]:
    """Pair each label mask with the one other array that has the same numbers in its name."""
    by_numbers: dict[tuple[int, ...], list[Path]] = {}
    for path in folder.glob("*.npy"):
        by_numbers.setdefault(_numbers_in(path), []).append(path)
    pairs = [sorted(paths, key=is_label_mask) for paths in by_numbers.values() if len(paths) == 2]
    return {tokens: mask for tokens, mask in pairs if is_label_mask(mask) and not is_label_mask(tokens)}


def label_masks_in(folder: Path) -> dict[Path, Path]:
    """Map each array of tokens in a folder that has one of OLMo's label masks to that mask."""
    return _label_masks_in(folder, folder.stat().st_mtime_ns) if folder.is_dir() else {}


def mask_beside(file: DataFile, data: DataSettings) -> MaskFile | None:
    """Find the mask of a file of tokens, if it is of a kind that is applied, whether or not it hides any token."""
    if file.format == "indexed":
        path = Path(f"{file.path}{MASK_SUFFIX}")
        if path.exists() and data.is_unchecked(file.path):  # that holds only as long as it is another tool's file
            notes = Notes.read(file.path)
            return MaskFile(path) if notes and notes.has_conversations else None
        return MaskFile(path) if path.exists() else None
    if file.format != "tokens" or data.is_unchecked(file.path):
        return None
    if file.path.suffix == ".ds":
        path = Path(f"{file.path}.loss")
        return MaskFile(path) if path.exists() else None
    label_mask = label_masks_in(file.path.parent).get(file.path)
    return _as_mask_file(label_mask) if label_mask else None


def _as_mask_file(path: Path) -> MaskFile | None:
    """Skip a label mask's header, if it has one. Return None if the header shows another type or shape."""
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            return MaskFile(path)
    try:
        values = np.load(path, mmap_mode="r")
    except ValueError as error:
        raise InputError(f"{path} is truncated or damaged: {first_line(error)}. Copy it again.") from None
    return MaskFile(path, values.offset) if values.ndim == 1 and values.itemsize == 1 else None


def has_conversations(file: DataFile, data: DataSettings, most_tokens: int | None = None) -> bool:
    """Say whether a file of tokens is conversations. Another tool's mask that hides nothing leaves it plain.

    With `most_tokens`, only the beginning of such a mask is searched.
    """
    mask = mask_beside(file, data)
    if mask is None:
        return False
    return file.format == "indexed" or _hides_a_token(mask, most_tokens, mask.path.stat().st_mtime_ns)


@lru_cache(maxsize=2**16)
def _hides_a_token(mask: MaskFile, most_tokens: int | None, modified_ns: int) -> bool:
    values = map_file(mask.path, "u1", mask.offset)[:most_tokens]
    return not all((block == 1).all() for _, block in spread_blocks(values, len(values), _BLOCK_TOKENS))


def bounds_rule_of(file: DataFile, tokens: Tokens, data: DataSettings) -> BoundsRule:
    """Choose how to find the conversations of a file of tokens that has a mask."""
    path = file.path.absolute()
    if file.format == "indexed":
        return BoundsRule(kind="indexed", path=f"{path}.idx")
    if path.suffix == ".ds":
        return BoundsRule(kind="datatrove", path=f"{path}.index")
    if (metadata := path.with_suffix(".csv.gz")).exists():
        return BoundsRule(kind="olmo", path=str(metadata))

    end_id = data.eod_id
    start_id = end_id  # as in OLMo's own tokenizers
    if data.tokenizer != "bytes":
        tokenizer = load_tokenizer(TokenizerChoice.of(data))
        end_id = tokenizer.eod_id if end_id is None else end_id
        start_id = end_id if tokenizer.bos_id is None else tokenizer.bos_id
    if end_id is None:
        raise InputError(
            f"{file.path} has a label mask, and no {metadata.name} says where its conversations end. Copy that file "
            "too, or set data.eod_id to the token that ends each."
        )
    uses_start_token = tokens[:1].tolist() == [start_id]
    return BoundsRule(kind="end_tokens", end_id=end_id, start_id=start_id if uses_start_token else None)


def read_bounds(rule: BoundsRule, tokens: Tokens) -> np.ndarray:
    """Return where each conversation begins, and lastly where they end. Empty ones are dropped. No file is mapped."""
    if rule.kind == "end_tokens":
        return np.unique(np.concatenate([[0], *_ends_by_tokens(rule, tokens), [len(tokens)]]))
    try:
        bounds = _indexed_bounds(rule)
    except (OSError, ValueError, IndexError, EOFError, csv.Error) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(
            f"Cannot read {rule.path}, which says where the conversations lie: {reason}. Copy it again."
        ) from None
    if bounds[:1].tolist() != [0] or bounds[-1] != len(tokens) or (np.diff(bounds) < 0).any():
        raise InputError(f"{rule.path} does not divide its {len(tokens):,} tokens into conversations. Copy it again.")
    return np.unique(bounds)


def _indexed_bounds(rule: BoundsRule) -> np.ndarray:
    if rule.kind == "indexed":
        return read_document_bounds(Path(rule.path))
    if rule.kind == "datatrove":
        return np.concatenate([[0], np.fromfile(rule.path, "<i8")])
    bounds = [0]
    with gzip.open(rule.path, "rt", encoding="utf-8-sig", newline="") as text:
        for start, end, *_ in filter(None, csv.reader(text)):
            if int(start) != bounds[-1]:
                raise ValueError(f"the conversation at token {start} does not begin where the one before ends")
            bounds.append(int(end))
    return np.array(bounds, np.int64)


def _ends_by_tokens(rule: BoundsRule, tokens: Tokens) -> list[np.ndarray]:
    """Find the conversations' ends as OLMo does without metadata, a block at a time."""
    ends = []
    for start in range(0, len(tokens), _BLOCK_TOKENS):
        block = tokens[start : start + _BLOCK_TOKENS + 1]  # with the token that follows it
        is_end = block[:-1] == rule.end_id
        if rule.start_id is not None:
            is_end &= block[1:] == rule.start_id
        ends.append(start + 1 + np.flatnonzero(is_end))
    return ends
