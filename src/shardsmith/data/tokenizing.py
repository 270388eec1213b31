"""From files of documents to an indexed dataset. One process reads and writes, and one per core tokenizes."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardsmith.data.documents import Piece, read_pieces
from shardsmith.data.indexed import IndexedWriter, dtype_for
from shardsmith.data.tokenizers import TokenizerChoice, load_tokenizer
from shardsmith.errors import InputError, RunError

_BATCH_CHARACTERS = 2**18
_BATCHES_AHEAD = 3  # per worker, which bounds the memory


class Recipe(NamedTuple):
    tokenizer: TokenizerChoice
    text_key: str
    eod_id: int | None  # put after each document

    @property
    def dtype(self) -> np.dtype:
        return dtype_for(max(load_tokenizer(self.tokenizer).vocab, (self.eod_id or 0) + 1))


Encoded = tuple[np.ndarray, np.ndarray, np.ndarray]  # the arguments of `IndexedWriter.add`


def write_tokens(
    files: list[Path],
    recipe: Recipe,
    prefix: Path,
    workers: int | None = None,
    advance: Callable[[int], object] = lambda _: None,
) -> None:
    """The result is the same for any number of workers. `advance` hears of the input's bytes as they are read."""
    dtype = recipe.dtype  # loads the tokenizer, which the workers then inherit
    most_batches = 1 + sum(file.stat().st_size for file in files) // _BATCH_CHARACTERS
    workers = min(workers or len(os.sched_getaffinity(0)), most_batches)
    batches = _batches(piece for file in files for piece in read_pieces(file, recipe.text_key, advance))
    if (first := next(batches, None)) is None:
        raise InputError(f"There is no text in {files[0]}{' or the other files' * (len(files) > 1)}.")
    batches = chain([first], batches)
    with IndexedWriter(prefix, dtype) as writer:
        in_turn = (_encode(batch, recipe) for batch in batches)
        for encoded in _encode_in_parallel(batches, recipe, workers) if workers > 1 else in_turn:
            writer.add(*encoded)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # so that very short documents fill a batch too
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(batch: list[Piece], recipe: Recipe) -> Encoded:
    tokenizer, dtype = load_tokenizer(recipe.tokenizer), recipe.dtype
    end = np.array([] if recipe.eod_id is None else [recipe.eod_id], dtype)
    parts, lengths = [], []
    for text, ends_document in batch:
        parts += [tokens := tokenizer.encode(text), *[end] * ends_document]
        lengths.append(len(tokens) + len(end) * ends_document)
    return np.concatenate(parts).astype(dtype), np.array(lengths), np.array([piece.ends_document for piece in batch])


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


def _encode_in_parallel(batches: Iterable[list[Piece]], recipe: Recipe, workers: int) -> Iterator[Encoded]:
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
