"""From `data.paths` to checked files of tokens, with weights."""

import hashlib
import logging
import math
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from shardsmith.config.settings import Config
from shardsmith.data.documents import READ_IN_PLACE
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.listing import Match, match_paths, tell_of
from shardsmith.data.provenance import Notes, Part, checksum_of, digest_of, spread_blocks
from shardsmith.data.raw_tokens import Packing, mapped, packing_of
from shardsmith.data.token_cache import tokenized
from shardsmith.data.tokenizers import TokenizerChoice, load_tokenizer
from shardsmith.data.tokenizing import tell_of_special_tokens
from shardsmith.errors import InputError

log = logging.getLogger(__name__)

# Up to this many tokens, every id is checked before the first step. Larger data is checked in evenly spread
# blocks that add up to it, and then sample by sample as it is read.
SCANNED_TOKENS = 2**26
SUMMED_TOKENS = 2**28  # up to this many, a change to any one of them is noticed
_BLOCK_TOKENS = 2**20


class Origin(NamedTuple):
    entry: str
    file: str
    name: str = ""

    @property
    def path(self) -> str:
        return str(Path(self.file).resolve())


class Source(BaseModel):
    """One file of tokens and its share of the samples."""

    prefix: str  # of a .bin/.idx pair, or the whole name of another file
    offset: int | None = None  # in such a file, of its first token
    label: str  # what the user called it
    weight: float
    group: int  # sources of one group share one of `data.weights`
    num_tokens: int
    dtype: str
    modified_ns: int
    digest: str
    checksum: int | None
    parts: list[Part]
    origins: list[Origin] = Field([], exclude=True)  # of each part

    @property
    def path(self) -> Path:
        return Path(f"{self.prefix}.bin" if self.offset is None else self.prefix)

    def mapped(self) -> np.ndarray:
        """It holds a file open for as long as it is referred to."""
        return mapped(self.path, self.dtype, self.offset or 0)


def check_token_range(tokens: np.ndarray, vocab: int, label: str, start: int) -> None:
    if tokens.max() >= vocab or (tokens.dtype.kind == "i" and tokens.min() < 0):
        wide = tokens.astype(np.int64)
        at = int(np.flatnonzero((wide >= vocab) | (wide < 0))[0])
        raise InputError(
            f"{label} has token id {wide[at]} at position {start + at:,}, beyond the vocabulary of {vocab}. "
            "Set model.vocab to the size of the tokenizer that made this data."
        )


def prepare_sources(config: Config, is_quiet: bool = False) -> list[Source]:
    """Tokenizes what needs it. The config's vocabulary and end-of-document id must be resolved."""
    if not (matches := match_paths(config.data)):
        return []
    if not is_quiet:
        tell_of(matches)
    return checked_sources(matches, config)


def checked_sources(matches: list[Match], config: Config, is_held_out: bool = False) -> list[Source]:
    sources = sources_of(matches, config, is_held_out)
    _check_what_made_them(sources, config)
    assert config.model.vocab is not None
    share = min(1.0, SCANNED_TOKENS / max(1, sum(source.num_tokens for source in sources)))
    for source in sources:
        for start, block in spread_blocks(source.mapped(), round(share * source.num_tokens), _BLOCK_TOKENS):
            check_token_range(block, config.model.vocab, source.label, start)
    return sources


@cache  # each stage opens them again
def _tell_of_width(first_entry: str, count: int, dtype: str) -> None:
    log.info("%d file(s) state no width, and by the vocabulary are %s.", count, np.dtype(dtype))


def sources_of(matches: list[Match], config: Config, is_held_out: bool = False) -> list[Source]:
    groups = [matches] if matches[0].weight is None else [[match] for match in matches]
    sources: list[Source] = []
    worked_out: Counter[str] = Counter()
    for number, group in enumerate(groups):
        members = []
        if texts := [(match, file) for match in group for file in match.texts]:
            label = ", ".join(match.entry for match in group if match.texts)
            origins = [Origin(match.entry, str(file.path), match.name) for match, file in texts]
            members.append(_open(tokenized([file for _, file in texts], config.data), label, number, origins))
        for match, (path, kind) in ((m, file) for m in group for file in m.files if file.format in READ_IN_PLACE):
            packing = packing_of(path, config.data.token_dtype, config.model.vocab or 0) if kind == "tokens" else None
            worked_out.update([packing.dtype] if packing and not packing.is_stated else [])
            members.append(
                _open(path.absolute(), str(path), number, [Origin(match.entry, str(path), match.name)], packing)
            )
            if packing and Path(f"{path}.loss").exists():
                raise InputError(
                    f"{path} has a mask for its loss, which is not read. Move {path}.loss away to train without."
                )
        if not is_held_out:  # a shard that is too short is left out, unless all are
            _check_length(max(members, key=lambda one: one.num_tokens), config)
        weight, total = 1 if group[0].weight is None else group[0].weight, sum(one.num_tokens for one in members)
        for source in members:
            source.weight = weight * source.num_tokens / max(total, 1)
        sources += members
    for dtype, count in worked_out.items():
        _tell_of_width(matches[0].entry, count, dtype)
    for source in sources if sum(source.num_tokens for source in sources) <= SUMMED_TOKENS else []:
        source.checksum = checksum_of(source.mapped())
    return sources


def _open(prefix: Path, label: str, group: int, origins: list[Origin], packing: Packing | None = None) -> Source:
    tokens = mapped(prefix, packing.dtype, packing.offset) if packing else IndexedDataset(prefix).tokens
    notes = Notes.read(prefix, digest := digest_of(tokens))
    parts = notes.parts if notes else [Part(digest, len(tokens))]
    return Source(
        prefix=str(prefix),
        offset=packing.offset if packing else None,
        label=label,
        weight=0,
        group=group,
        num_tokens=len(tokens),
        dtype=tokens.dtype.str,
        modified_ns=(prefix if packing else Path(f"{prefix}.bin")).stat().st_mtime_ns,
        digest=digest,
        checksum=None,
        parts=parts,
        origins=origins if len(origins) == len(parts) else origins[:1] * len(parts),
    )


def _check_length(source: Source, config: Config) -> None:
    split = config.data.split
    if (for_training := round(source.num_tokens * split[0] / sum(split))) <= config.data.seq_len:
        raise too_little_text(config, f"{source.label} has {for_training} for training")


def too_little_text(config: Config, detail: str) -> InputError:
    problem = f"needs {config.data.seq_len + 1} tokens for one sample, and there is too little text: {detail}."
    return config.blame("data.seq_len", f"{problem} Add text or shorten the sequence.")


def _check_what_made_them(sources: list[Source], config: Config) -> None:
    """As far as there are notes."""
    data = config.data
    known = [(one.label, notes) for one in sources if (notes := Notes.read(Path(one.prefix), one.digest))]
    known = [(label, notes) for label, notes in known if notes.vocabulary]
    makers = {notes.vocabulary: f"{label} was tokenized with {notes.tokenizer}" for label, notes in known}
    if data.tokenizer != "bytes" and any(notes.tokenizer != data.tokenizer for _, notes in known):
        vocabulary = load_tokenizer(TokenizerChoice.of(data)).vocabulary_digest
        makers.setdefault(vocabulary, f"data.tokenizer is {data.tokenizer}")
    if len(makers) > 1:
        conflict = ", and ".join(list(makers.values())[:2])
        raise InputError(f"{conflict}, whose ids mean other things. Prepare all data with the model's tokenizer.")
    for label in [label for label, notes in known if data.bos and notes.bos_id is None]:
        log.warning("data.bos is not honoured in %s, which was prepared without --bos.", label)
    tell_of_special_tokens(sum(notes.special_tokens for _, notes in known))


def mix_digest(sources: list[Source]) -> str:
    """Follows each file's tokens and their share, and neither the files' names nor their order."""
    total = math.fsum(source.weight for source in sources)
    shares = sorted(
        f"{part.digest} {source.weight / total * part.num_tokens / source.num_tokens:.8e}"
        for source in sources
        for part in source.parts
        if part.num_tokens
    )
    return hashlib.sha256(" ".join(shares).encode()).hexdigest()[:16]


def fingerprint(sources: list[Source]) -> str:
    """Follows the sources' tokens, weights and order, which decide what a trial reads."""
    digest = hashlib.sha256()
    total_weight = sum(source.weight for source in sources)
    for source in sources:
        tokens = source.mapped()
        digest.update(f"{len(tokens)} {source.weight / total_weight:.9f}".encode())
        for _, block in spread_blocks(tokens, 2**24 // len(sources), 2**16):
            digest.update(block.astype("<i4").tobytes())
    return digest.hexdigest()[:16]
