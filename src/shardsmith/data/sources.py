"""Turns `data.paths` into sources: files of tokens that have been checked, each with its weight.

`data/__init__.py` defines the terms, such as entry, source, part, stream, digest and dropped.

`prepare_sources` lists the files and calls `checked_sources`, which runs the checks before and after `sources_of` opens
them. Of the two hashes here, `mix_digest` tells a resume whether the mix has changed, and `fingerprint` tells a search
whether its earlier trials read the same data.
"""

import hashlib
import logging
import math
from collections import Counter
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from shardsmith.config.settings import Config, DataSettings
from shardsmith.data.conversation_checks import check_conversations
from shardsmith.data.conversation_files import has_no_records, warn_of_unread_conversations
from shardsmith.data.conversation_sources import as_conversations, range_digester
from shardsmith.data.documents import READ_IN_PLACE, DataFile
from shardsmith.data.indexed import MASK_SUFFIX, IndexedDataset
from shardsmith.data.listing import Match, log_matches, match_paths
from shardsmith.data.loss_masks import masked_tables, masks_beside
from shardsmith.data.mask_files import bounds_rule_of, has_conversations, mask_beside
from shardsmith.data.objections import raise_first
from shardsmith.data.provenance import FilePart, Notes, canonical_bytes, checksum_of, digest_of, spread_blocks
from shardsmith.data.raw_tokens import Packing, map_file, packing_of
from shardsmith.data.source import Origin, Source, recorded_chat_format
from shardsmith.data.streams import Extent, join_adjacent
from shardsmith.data.token_cache import CacheLocation, TokenCache
from shardsmith.data.token_checks import (
    check_notes,
    datasets_without_document_ends,
    entries_of_several_widths,
    entries_of_unlike_arrays,
    shards_of_other_tokenizers,
    too_narrow_files,
)
from shardsmith.errors import InputError

log = logging.getLogger(__name__)

# Up to this many tokens, every id is checked before the first step. Larger data is checked in evenly spread
# blocks that add up to it, and then sample by sample as it is read.
SCANNED_TOKENS = 2**26
_BLOCK_TOKENS = 2**20
_MAX_CHECKSUMMED_TOKENS = 2**28  # up to this many, a change to any one token is noticed
_SEARCHED_ROWS = 1000  # of a table, these are searched for a mask at each start. All are when it is first tokenized
# Stored runs and searches have fingerprints, so these two must never change.
_FINGERPRINT_TOKENS = 2**24
_FINGERPRINT_BLOCK_TOKENS = 2**16


def prepare_sources(config: Config, is_quiet: bool = False) -> list[Source]:
    """List, tokenize and check the training data. The config's vocabulary and end-of-document id must be resolved."""
    matches = match_paths(config.data)
    if not matches:
        return []
    if not is_quiet:
        log_matches(matches)
    return checked_sources(matches, config, is_quiet=is_quiet)


def check_files(matches: list[Match], data: DataSettings, is_quiet: bool = False) -> None:
    """Refuse what a quick look at the files shows to be more than plain tokens or text."""
    files = [file for match in matches for file in match.files]
    objections = chain(
        masks_beside(files, data),
        masked_tables(files, data, _SEARCHED_ROWS),
        entries_of_unlike_arrays(matches, data),
    )
    raise_first(objections, data, is_quiet)
    if not is_quiet:
        warn_of_unread_conversations(files, data.text_key)


def checked_sources(
    matches: list[Match], config: Config, is_held_out: bool = False, is_quiet: bool = False
) -> list[Source]:
    """Open the matches' files as sources, and run every check on the files and on their tokens.

    `is_held_out` marks a validation set, which needs no room for a training sample. `is_quiet` drops the warnings about
    unchecked files.
    """
    data = config.data
    check_files(matches, data, is_quiet)
    sources = sources_of(matches, config, is_held_out)
    check_notes(sources, data)
    check_conversations(sources, data)
    objections = chain(
        entries_of_several_widths(sources),
        shards_of_other_tokenizers(sources, data),
        too_narrow_files(sources, config),
        datasets_without_document_ends(sources, data),
    )
    raise_first(objections, data, is_quiet)
    assert config.model.vocab is not None
    _scan_token_ranges(sources, config.model.vocab)
    return sources


def _total_tokens(sources: list[Source]) -> int:
    return sum(source.num_tokens for source in sources)


def _scan_token_ranges(sources: list[Source], vocab: int) -> None:
    """Check about `SCANNED_TOKENS` ids against the vocabulary, taking the same share of each source."""
    share = min(1.0, SCANNED_TOKENS / max(1, _total_tokens(sources)))
    for source in sources:
        for start, block in spread_blocks(source.mapped(), round(share * source.num_tokens), _BLOCK_TOKENS):
            check_token_range(block, vocab, source.label, start)


def check_token_range(tokens: np.ndarray, vocab: int, label: str, start: int) -> None:
    """Refuse ids outside the vocabulary. For the message, the tokens begin at `start` in the source `label`."""
    if tokens.max() >= vocab or (tokens.dtype.kind == "i" and tokens.min() < 0):
        ids = tokens.astype(np.int64)
        first_bad = int(np.flatnonzero((ids >= vocab) | (ids < 0))[0])
        raise InputError(
            f"{label} has token id {ids[first_bad]} at position {start + first_bad:,}, beyond the vocabulary of "
            f"{vocab}. Set model.vocab to the size of the tokenizer that made this data."
        )


def sources_of(matches: list[Match], config: Config, is_held_out: bool = False) -> list[Source]:
    """Open the matches' files as weighted sources, tokenizing them where needed.

    With `data.weights`, each match is a group with its own weight. Without, all are one group. A group's plain text
    becomes one source, its conversations another, and so does each of its files of tokens.
    """
    has_weights = matches[0].weight is not None
    groups = [[match] for match in matches] if has_weights else [matches]
    opener = _SourceOpener(config, has_text=any(match.texts for match in matches))
    sources: list[Source] = []
    for number, group in enumerate(groups):
        members = opener.open_group(group)
        if not is_held_out:  # a shard that is too short is left out, unless all are
            _check_length(max(members, key=lambda source: source.num_tokens), config)
        _share_weight(members, number, group[0].weight)
        sources += members

    for dtype, count in opener.inferred_dtypes.items():
        _log_inferred_dtype(matches[0].entry, count, dtype)
    if _total_tokens(sources) <= _MAX_CHECKSUMMED_TOKENS:
        for source in sources:
            source.checksum = checksum_of(source.mapped())
    return sources


def _share_weight(members: list[Source], group: int, weight: float | None) -> None:
    """Put sources into a group, and divide its weight among them by their sizes."""
    group_weight = 1 if weight is None else weight
    group_tokens = max(_total_tokens(members), 1)
    for source in members:
        source.group = group
        source.weight = group_weight * source.num_tokens / group_tokens


@cache
def _log_inferred_dtype(first_entry: str, count: int, dtype: str) -> None:
    """Log an inferred type only once, though each stage opens the files again. `first_entry` tells data apart."""
    log.info("%d file(s) state no width, and by the vocabulary are %s.", count, np.dtype(dtype))


class _SourceOpener:
    """Opens the files of matches as sources that have no weights yet."""

    def __init__(self, config: Config, has_text: bool) -> None:
        self._config = config
        self._token_cache = TokenCache(config.data) if has_text else None  # it loads the tokenizer
        self._stores: dict[Path, Source] = {}  # the cache's datasets that are open so far, by their prefixes
        self.inferred_dtypes: Counter[str] = Counter()  # counts the files whose type nothing stated

    def open_group(self, group: list[Match]) -> list[Source]:
        """Return a source for a group's plain text, one for its conversations, and one for each file of tokens."""
        texts_by_kind: dict[bool, list[tuple[Match, DataFile]]] = {False: [], True: []}
        for match in group:
            for file in match.texts:
                assert self._token_cache is not None
                texts_by_kind[self._token_cache.holds_conversations(file)].append((match, file))
        if texts_by_kind[True] and all(
            has_no_records(file, self._config.data.text_key) for _, file in texts_by_kind[False]
        ):
            del texts_by_kind[False]
        sources = [self._open_text(texts, kind) for kind, texts in texts_by_kind.items() if texts]
        for match in group:
            sources += [self._open_in_place(match, file) for file in match.files if file.format in READ_IN_PLACE]
        return sources

    def _open_in_place(self, match: Match, file: DataFile) -> Source:
        """Open one of the user's indexed datasets or files of raw tokens."""
        packing = None
        if file.format == "tokens":
            packing = packing_of(file.path, self._config.data.token_dtype, self._config.model.vocab or 0)
            if not packing.is_stated:
                self.inferred_dtypes[packing.dtype] += 1
        source = _open_dataset(file, str(file.path), self._config.data, packing)
        source.origins = [_origin(match, file)] * len(source.parts)
        return source

    def _open_text(self, texts: list[tuple[Match, DataFile]], are_conversations: bool) -> Source:
        """Tokenize these matches' files, as far as the cache lacks them, and open them as one source."""
        assert self._token_cache is not None
        data = self._config.data
        label = ", ".join(dict.fromkeys(match.entry for match, _ in texts))
        prefix, locations = self._token_cache.tokenize([file for _, file in texts], are_conversations)
        # Either one dataset has exactly these files, or their tokens are spread over datasets of other selections.
        if all(location.prefix == prefix for location in locations):
            source = _open_dataset(DataFile(prefix, "indexed"), label, data)
        else:
            for location in locations:
                if location.prefix not in self._stores:
                    self._stores[location.prefix] = _open_dataset(DataFile(location.prefix, "indexed"), label, data)
            source = _join_stores(prefix, label, locations, self._stores)

        origins = [_origin(match, file) for match, file in texts]
        if len(origins) != len(source.parts):  # without its notes, a dataset does not show where its files meet
            origins = [origins[0]] * len(source.parts)
        source.origins = origins
        return source


def _origin(match: Match, file: DataFile) -> Origin:
    return Origin(entry=match.entry, file=str(file.path), name=match.name, is_named=match.is_named)


def _join_stores(prefix: Path, label: str, locations: list[CacheLocation], stores: dict[Path, Source]) -> Source:
    """Make the source that a dataset of some files would be, out of the cached datasets that have their tokens.

    `locations` has an item for each file, in order. `stores` are the opened datasets, by their prefixes.
    """
    used = {location.prefix: stores[location.prefix] for location in locations}
    part_bounds = {store_prefix: store.part_bounds for store_prefix, store in used.items()}
    parts = []
    extents = []
    for store_prefix, part_number in locations:
        bounds = part_bounds[store_prefix]
        parts.append(used[store_prefix].parts[part_number])
        extents.append(Extent(prefix=str(store_prefix), start=bounds[part_number], end=bounds[part_number + 1]))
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
        stores={store.prefix: store.model_copy(update={"parts": [], "chat_format": None}) for store in used.values()},
        extents=join_adjacent(extents),
        has_conversations=any(store.has_conversations for store in used.values()),
        chat_format=recorded_chat_format(list(used.values())),
    )
    source.digest = range_digester(source)(0, source.num_tokens)
    return source


def _open_dataset(file: DataFile, label: str, data: DataSettings, packing: Packing | None = None) -> Source:
    """Open an indexed dataset, or with `packing` a file of raw tokens, as a source that has no weight yet."""
    prefix = file.path.absolute()
    if packing:
        token_file = prefix
        tokens = map_file(prefix, packing.dtype, packing.offset)
    else:
        token_file = Path(f"{prefix}.bin")
        tokens = IndexedDataset(prefix).tokens
    digest = digest_of(tokens)
    notes = Notes.read(prefix, digest)
    source = Source(
        prefix=str(prefix),
        offset=packing.offset if packing else None,
        label=label,
        weight=0,
        group=0,
        num_tokens=len(tokens),
        dtype=tokens.dtype.str,
        modified_ns=token_file.stat().st_mtime_ns,
        digest=digest,
        checksum=None,
        parts=notes.parts if notes else [FilePart(digest=digest, num_tokens=len(tokens))],
        chat_format=notes.chat_format if notes else None,
    )
    mask = mask_beside(file, data)
    if mask and has_conversations(file, data):
        return as_conversations(source, mask, bounds_rule_of(file, tokens, data), counts_all=data.loss_on == "all")
    if notes and notes.has_conversations:
        raise InputError(
            f"{label} was prepared from conversations, and its loss mask {file.path}{MASK_SUFFIX} is missing. Copy "
            "that file too, or prepare it again."
        )
    return source


def _check_length(source: Source, config: Config) -> None:
    """Refuse a source whose training split is too short for one sample."""
    split = config.data.split
    training_tokens = round(source.num_tokens * split[0] / sum(split))
    if training_tokens <= config.data.seq_len and not source.has_conversations:
        raise too_little_text(config, f"{source.label} has {training_tokens} for training")


def too_little_text(config: Config, detail: str) -> InputError:
    """Make the error for data that cannot fill one sample. `detail` says which data, and how much there is."""
    problem = f"needs {config.data.seq_len + 1} tokens for one sample, and there is too little text: {detail}."
    return config.blame("data.seq_len", f"{problem} Add text or shorten the sequence.")


def mix_digest(sources: list[Source]) -> str:
    """Hash each file's tokens and their share of the samples. Neither the files' names nor their order count."""
    total_weight = math.fsum(source.weight for source in sources)
    descriptions = []
    for source in sources:
        for part in source.parts:
            if part.num_tokens:
                share = source.weight / total_weight * part.num_tokens / source.num_tokens
                descriptions.append(f"{part.digest} {share:.8e}")
    return hashlib.sha256(" ".join(sorted(descriptions)).encode()).hexdigest()[:16]


def fingerprint(sources: list[Source]) -> str:
    """Hash the sources' tokens, weights and order, which decide what a trial reads."""
    digest = hashlib.sha256()
    total_weight = sum(source.weight for source in sources)
    for source in sources:
        tokens = source.mapped()
        digest.update(f"{len(tokens)} {source.weight / total_weight:.9f}".encode())
        if source.has_conversations:
            digest.update(source.digest.encode())  # which covers the mask and the bounds
        for _, block in spread_blocks(tokens, _FINGERPRINT_TOKENS // len(sources), _FINGERPRINT_BLOCK_TOKENS):
            digest.update(canonical_bytes(block))
    return digest.hexdigest()[:16]
