"""From `data.paths` to checked indexed datasets with weights."""

import glob
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardsmith.config.job import Source
from shardsmith.config.settings import Config
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.samples import check_token_range, split_bounds
from shardsmith.data.token_cache import tokenized
from shardsmith.dialects.corpus import read_file_list

# Up to this many tokens, every id is checked before the first step. Larger data is checked in evenly spread
# blocks that add up to it, and then sample by sample as it is read.
SCANNED_TOKENS = 2**26
_BLOCK_TOKENS = 2**20


class Match(NamedTuple):
    """What one entry of `data.paths` stands for."""

    entry: str
    texts: list[Path]
    prefixes: list[Path]
    weight: float | None = None


def files_of(entry: str) -> list[Path]:
    path = Path(entry).expanduser()
    if pair := [file for suffix in (".idx", ".bin") if (file := Path(f"{path}{suffix}")).is_file()]:
        return pair
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    names = glob.glob(pattern, recursive=True) or glob.glob(f"{pattern}.idx", recursive=True)  # noqa: PTH207
    return [Path(name) for name in sorted(names) if Path(name).is_file()]  # glob leaves out hidden files


def match_paths(config: Config) -> list[Match]:
    if config.data.synthetic:
        return []
    key, paths, weights = "data.paths", config.data.paths, config.data.weights
    if config.data.file_list:
        key, (paths, weights) = "data.file_list", read_file_list(Path(config.data.file_list))
    if not paths:
        raise config.blame(key, "names no data. List some files, or set data.synthetic=true.")
    matches = []
    for number, entry in enumerate(paths):
        if not (files := files_of(entry)):
            raise config.blame(key, f"has {entry!r}, and there is no such file (looked from {Path.cwd()}).")
        indexed = {file: file.with_suffix("") for file in files if file.suffix in (".bin", ".idx")}
        texts = [file for file in files if file not in indexed]
        if texts and indexed:  # most likely notes, or the very text that the datasets were made from
            problem = f"has {entry!r}, which holds both indexed datasets and other files, such as {texts[0].name}."
            raise config.blame(key, f"{problem} Choose one kind with a pattern, such as *.idx.")
        matches.append(Match(entry, texts, list(dict.fromkeys(indexed.values())), weights[number] if weights else None))
    return matches


def prepare_sources(config: Config) -> list[Source]:
    """Tokenizes what needs it. The config's vocabulary and end-of-document id must be resolved."""
    if not (matches := match_paths(config)):
        return []
    if matches[0].weight is None:  # one pool, so that many short files still make samples
        texts = [file for match in matches for file in match.texts]
        label = ", ".join(match.entry for match in matches if match.texts)
        matches = [Match(label, texts, [prefix for match in matches for prefix in match.prefixes])]

    sources = []
    for match in matches:
        labelled = [(match.entry, tokenized(match.texts, config.data))] if match.texts else []
        labelled += [(str(prefix), prefix.absolute()) for prefix in match.prefixes]
        sizes = [len(IndexedDataset(prefix).tokens) for _, prefix in labelled]
        total = sum(sizes)
        for (label, prefix), size in zip(labelled, sizes, strict=True):
            _check_length(size, label, config)
            weight = (match.weight or 1) * size / total
            sources.append(Source(prefix=str(prefix), label=label, weight=weight, num_tokens=size))

    assert config.model.vocab is not None
    share = min(1.0, SCANNED_TOKENS / sum(source.num_tokens for source in sources))
    for source in sources:
        tokens = IndexedDataset(source.prefix).tokens
        for start, block in _blocks(tokens, round(share * len(tokens)), _BLOCK_TOKENS):
            check_token_range(block, config.model.vocab, source.label, start)
    return sources


def _check_length(num_tokens: int, label: str, config: Config) -> None:
    _, for_training = split_bounds(num_tokens, config.data.split, "train")
    if for_training <= config.data.seq_len:
        raise config.blame(
            "data.seq_len",
            f"needs {config.data.seq_len + 1} tokens for one sample, and there is too little text: {label} has "
            f"{for_training} for training. Add text or shorten the sequence.",
        )


def _blocks(tokens: np.ndarray, amount: int, block_tokens: int) -> Iterator[tuple[int, np.ndarray]]:
    """Evenly spread blocks, with their positions, that hold about `amount` tokens."""
    block_tokens = min(block_tokens, max(amount, 1))
    stride = max(block_tokens, block_tokens * len(tokens) // max(amount, 1))
    for start in range(0, len(tokens), stride):
        yield start, tokens[start : start + block_tokens]


def fingerprint(sources: list[Source]) -> str:
    """Follows the tokens and the weights, not the files' names, so moved data is still the same data."""
    digest = hashlib.sha256()
    total_weight = sum(source.weight for source in sources)
    for source in sources:
        tokens = IndexedDataset(source.prefix).tokens
        digest.update(f"{len(tokens)} {source.weight / total_weight:.9f}".encode())
        for _, block in _blocks(tokens, 2**24 // len(sources), 2**16):
            digest.update(block.astype("<i4").tobytes())
    return digest.hexdigest()[:16]
