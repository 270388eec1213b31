"""From `data.paths` to checked files of tokens, with weights."""

import hashlib
import logging
import math
from collections import Counter
from functools import cache
from itertools import accumulate, chain
from pathlib import Path

import numpy as np

from shardsmith.config.settings import Config, DataSettings
from shardsmith.data.documents import READ_IN_PLACE
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.listing import Match, match_paths, tell_of, unlike_arrays
from shardsmith.data.loss_masks import masked_tables, masks_beside
from shardsmith.data.makers import (
    check_notes,
    of_several_widths,
    shards_of_other_tokenizers,
    too_narrow,
    without_document_ends,
)
from shardsmith.data.objections import raise_first
from shardsmith.data.provenance import Notes, Part, checksum_of, digest_of, spread_blocks
from shardsmith.data.raw_tokens import Packing, mapped, packing_of
from shardsmith.data.source import Origin, Source
from shardsmith.data.streams import Extent, joined
from shardsmith.data.token_cache import Place, TokenCache
from shardsmith.errors import InputError

log = logging.getLogger(__name__)

# Up to this many tokens, every id is checked before the first step. Larger data is checked in evenly spread
# blocks that add up to it, and then sample by sample as it is read.
SCANNED_TOKENS = 2**26
SUMMED_TOKENS = 2**28  # up to this many, a change to any one of them is noticed
_BLOCK_TOKENS = 2**20
_FIRST_ROWS = 1000  # of a table, that are searched for a mask at each start. All are when it is first read


def check_token_range(tokens: np.ndarray, vocab: int, label: str, start: int) -> None:
    if tokens.max() >= vocab or (tokens.dtype.kind == "i" and tokens.min() < 0):
        wide = tokens.astype(np.int64)
        at = int(np.flatnonzero((wide >= vocab) | (wide < 0))[0])
        raise InputError(
            f"{label} has token id {wide[at]} at position {start + at:,}, beyond the vocabulary of {vocab}. "
            "Set model.vocab to the size of the tokenizer that made this data."
        )


def prepare_sources(config: Config, is_quiet: bool = False) -> list[Source]:
    """List, tokenize and check the training data. The config's vocabulary and end-of-document id must be resolved."""
    if not (matches := match_paths(config.data)):
        return []
    if not is_quiet:
        tell_of(matches)
    return checked_sources(matches, config, is_quiet=is_quiet)


def check_files(matches: list[Match], data: DataSettings, is_quiet: bool = False) -> None:
    """Refuse what a quick look at the files shows to be more than plain tokens or text."""
    files = [file for match in matches for file in match.files]
    objections = chain(masks_beside(files), masked_tables(files, _FIRST_ROWS), unlike_arrays(matches, data))
    raise_first(objections, data, is_quiet)


def checked_sources(
    matches: list[Match], config: Config, is_held_out: bool = False, is_quiet: bool = False
) -> list[Source]:
    data = config.data
    check_files(matches, data, is_quiet)
    sources = sources_of(matches, config, is_held_out)
    check_notes(sources, data)
    objections = chain(
        of_several_widths(sources),
        shards_of_other_tokenizers(sources, data),
        too_narrow(sources, config),
        without_document_ends(sources, data),
    )
    raise_first(objections, data, is_quiet)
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
    """Open the matches' files. The text that shares one of `data.weights` becomes one source."""
    groups = [matches] if matches[0].weight is None else [[match] for match in matches]
    token_cache = TokenCache(config.data) if any(match.texts for match in matches) else None
    stores: dict[Path, Source] = {}
    sources: list[Source] = []
    worked_out: Counter[str] = Counter()
    for number, group in enumerate(groups):
        members = []
        if token_cache and any(match.texts for match in group):
            members.append(_of_text(group, token_cache, stores))
        for match in group:
            for path, kind in [file for file in match.files if file.format in READ_IN_PLACE]:
                packing = None
                if kind == "tokens":
                    packing = packing_of(path, config.data.token_dtype, config.model.vocab or 0)
                    if not packing.is_stated:
                        worked_out[packing.dtype] += 1
                source = _open(path.absolute(), str(path), packing)
                source.origins = [_origin(match, path)] * len(source.parts)
                members.append(source)
        if not is_held_out:  # a shard that is too short is left out, unless all are
            _check_length(max(members, key=lambda one: one.num_tokens), config)
        weight = 1 if group[0].weight is None else group[0].weight
        total = sum(one.num_tokens for one in members)
        for source in members:
            source.group = number
            source.weight = weight * source.num_tokens / max(total, 1)
        sources += members
    for dtype, count in worked_out.items():
        _tell_of_width(matches[0].entry, count, dtype)
    if sum(source.num_tokens for source in sources) <= SUMMED_TOKENS:
        for source in sources:
            source.checksum = checksum_of(source.mapped())
    return sources


def _origin(match: Match, path: Path) -> Origin:
    return Origin(entry=match.entry, file=str(path), name=match.name, is_named=match.is_named)


def _of_text(group: list[Match], token_cache: TokenCache, stores: dict[Path, Source]) -> Source:
    """Tokenize the text of these matches as one source. `stores` are the cache's datasets that are open so far."""
    label = ", ".join(match.entry for match in group if match.texts)
    prefix, places = token_cache.tokenize([file for match in group for file in match.texts])
    if all(place.prefix == prefix for place in places):
        source = _open(prefix, label)
    else:
        for other in {place.prefix for place in places} - stores.keys():
            stores[other] = _open(other, label)
        source = _out_of_stores(prefix, label, places, stores)
    origins = [_origin(match, file.path) for match in group for file in match.texts]
    source.origins = origins if len(origins) == len(source.parts) else origins[:1] * len(source.parts)
    return source


def _out_of_stores(prefix: Path, label: str, places: list[Place], stores: dict[Path, Source]) -> Source:
    """Make the source that a dataset of these files would be, out of the datasets that have their tokens."""
    used = {place.prefix: stores[place.prefix] for place in places}
    starts = {at: [0, *accumulate(part.num_tokens for part in store.parts)] for at, store in used.items()}
    extents = [Extent(str(at), starts[at][part], starts[at][part + 1]) for at, part in places]
    parts = [used[at].parts[part] for at, part in places]
    source = Source(
        prefix=str(prefix),
        label=label,
        weight=0,
        group=0,
        num_tokens=sum(part.num_tokens for part in parts),
        dtype=np.result_type(*{store.dtype for store in used.values()}).str,
        modified_ns=0,
        digest="",
        checksum=None,
        parts=parts,
        stores={store.prefix: store.model_copy(update={"parts": []}) for store in used.values()},
        extents=joined(extents),
    )
    source.digest = digest_of(source.mapped())
    return source


def _open(prefix: Path, label: str, packing: Packing | None = None) -> Source:
    """Open a dataset, or with `packing` a file of raw tokens, as a source that has no weight yet."""
    tokens = mapped(prefix, packing.dtype, packing.offset) if packing else IndexedDataset(prefix).tokens
    digest = digest_of(tokens)
    notes = Notes.read(prefix, digest)
    return Source(
        prefix=str(prefix),
        offset=packing.offset if packing else None,
        label=label,
        weight=0,
        group=0,
        num_tokens=len(tokens),
        dtype=tokens.dtype.str,
        modified_ns=(prefix if packing else Path(f"{prefix}.bin")).stat().st_mtime_ns,
        digest=digest,
        checksum=None,
        parts=notes.parts if notes else [Part(digest, len(tokens))],
    )


def _check_length(source: Source, config: Config) -> None:
    split = config.data.split
    if (for_training := round(source.num_tokens * split[0] / sum(split))) <= config.data.seq_len:
        raise too_little_text(config, f"{source.label} has {for_training} for training")


def too_little_text(config: Config, detail: str) -> InputError:
    problem = f"needs {config.data.seq_len + 1} tokens for one sample, and there is too little text: {detail}."
    return config.blame("data.seq_len", f"{problem} Add text or shorten the sequence.")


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
