"""From files of documents to an indexed dataset. One process reads and writes, and one per core tokenizes."""

import logging
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from shardsmith.config.settings import DataSettings
from shardsmith.data.documents import DataFile, Piece, read_pieces
from shardsmith.data.indexed import IndexedDataset, IndexedWriter, dtype_for
from shardsmith.data.provenance import Notes, Part, digest_of
from shardsmith.data.tokenizers import TokenizerChoice, load_tokenizer
from shardsmith.errors import InputError, RunError

log = logging.getLogger(__name__)

_BATCH_CHARACTERS = 2**18
_BATCHES_AHEAD = 3  # per worker, which bounds the memory


class Recipe(NamedTuple):
    tokenizer: TokenizerChoice
    text_key: str
    eod_id: int | None  # put after each document
    bos_id: int | None = None  # and before it
    parses_specials: bool = False

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        tokenizer = load_tokenizer(choice := TokenizerChoice.of(data))
        start = next((one for one in (tokenizer.start_id, tokenizer.bos_id) if data.bos and one is not None), None)
        if data.bos and start is None:
            raise InputError(f"data.bos is true, and {data.tokenizer} has no token that starts a document.")
        end = tokenizer.eod_id if data.eod_id is None else data.eod_id
        return cls(choice, data.text_key, end, start, data.special_tokens == "parse")

    @property
    def dtype(self) -> np.dtype:
        return dtype_for(max(load_tokenizer(self.tokenizer).vocab, (self.eod_id or 0) + 1))


class Encoded(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray  # of each piece, as are the next two
    ends_document: np.ndarray
    files: np.ndarray
    special_tokens: int


Batch = list[tuple[int, Piece]]  # with the number of its file


def write_tokens(
    files: list[DataFile],
    recipe: Recipe,
    prefix: Path,
    workers: int | None = None,
    advance: Callable[[int], object] = lambda _: None,
    may_be_empty: bool = False,
) -> Notes:
    """The result is the same for any number of workers. `advance` hears of the input's bytes as they are read."""
    tokenizer = load_tokenizer(recipe.tokenizer)  # which the workers then inherit
    most_batches = 1 + sum(file.path.stat().st_size for file in files) // _BATCH_CHARACTERS
    workers = min(workers or len(os.sched_getaffinity(0)), most_batches)
    batches = _batches((n, one) for n, file in enumerate(files) for one in read_pieces(file, recipe.text_key, advance))
    first = list(islice(batches, 1))
    if not first and not may_be_empty:
        raise InputError(f"There is no text in {files[0].path}{' or the other files' * (len(files) > 1)}.")
    batches, sizes, special_tokens = chain(first, batches), np.zeros(len(files), np.int64), 0
    has_ids = [file.holds_ids(recipe.text_key) for file in files]
    with IndexedWriter(prefix, np.dtype("<i4") if any(has_ids) else recipe.dtype) as writer:
        in_turn = (_encode(batch, recipe) for batch in batches)
        for encoded in _encode_in_parallel(batches, recipe, workers) if workers > 1 else in_turn:
            writer.add(encoded.tokens, encoded.lengths, encoded.ends_document)
            np.add.at(sizes, encoded.files, encoded.lengths)
            special_tokens += encoded.special_tokens
    tokens = IndexedDataset(prefix).tokens
    notes = Notes(
        digest=digest_of(tokens),
        tokenizer=recipe.tokenizer.name,
        vocabulary="" if all(has_ids) else tokenizer.vocabulary_digest,
        rebuild_tokenizer=recipe.tokenizer.rebuild_tokenizer,
        bos_id=recipe.bos_id,
        special_tokens=0 if recipe.parses_specials else special_tokens,
        parts=[Part(digest_of(part), len(part)) for part in np.split(tokens, sizes.cumsum()[:-1])],
    )
    notes.write(prefix)
    return notes


def tell_of_special_tokens(count: int) -> None:
    if count:
        remedy = "If they are meant as control tokens, tokenize with data.special_tokens=parse."
        log.info("%s special token(s) are spelt out in the documents, and stay text. %s", f"{count:,}", remedy)


def _batches(pieces: Iterable[tuple[int, Piece]]) -> Iterator[Batch]:
    batch, size = [], 0
    for number, piece in pieces:
        batch.append((number, piece))
        size += len(piece.text) + 64  # so that very short documents fill a batch too
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(batch: Batch, recipe: Recipe) -> Encoded:
    tokenizer, dtype = load_tokenizer(recipe.tokenizer), recipe.dtype
    start, end = (np.array([] if one is None else [one], dtype) for one in (recipe.bos_id, recipe.eod_id))
    parts, rows, special_tokens = [], [], 0
    for number, (text, ends, begins) in batch:
        if not isinstance(text, str):  # ids are taken as they are
            parts.append(text.astype(np.int32))
            rows.append((len(text), True, number))
            continue
        if not begins and tokenizer.adds_space:
            text = text.removeprefix(" ")
        tokens, count = tokenizer.encode(text, recipe.parses_specials)
        parts += [*[start] * begins, tokens, *[end] * ends]
        rows.append((len(start) * begins + len(tokens) + len(end) * ends, ends, number))
        special_tokens += count
    lengths, ends_document, files = np.array(rows).T
    return Encoded(np.concatenate(parts), lengths, ends_document, files, special_tokens)


def _become_worker() -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _encode_in_parallel(batches: Iterable[Batch], recipe: Recipe, workers: int) -> Iterator[Encoded]:
    """In processes: threads would not speed up a tokenizer written in Python, nor the turning of ids into arrays."""
    pending: deque[Future[Encoded]] = deque()
    try:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _become_worker) as pool:
            for batch in batches:
                pending.append(pool.submit(_encode, batch, recipe))
                if len(pending) >= _BATCHES_AHEAD * workers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise RunError("A tokenizing process was killed, as happens when memory runs out. Try fewer workers.") from None
