"""Tokenizes text files once, into an indexed dataset that later runs find again."""

import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from shardsmith.config.settings import DataSettings
from shardsmith.data.documents import Piece, read_pieces
from shardsmith.data.indexed import IndexedWriter, dtype_for
from shardsmith.data.tokenizers import Tokenizer, load_tokenizer
from shardsmith.errors import InputError
from shardsmith.files import cache_folder

log = logging.getLogger(__name__)

_BATCH_CHARACTERS = 2**22  # enough pieces to keep a tokenizer's threads busy


def tokenized(files: list[Path], data: DataSettings) -> Path:
    """The prefix of the files' tokens. A change to a file, the tokenizer or the text's field gives another."""
    tokenizer = load_tokenizer(data.tokenizer)
    assert data.eod_id is not None
    stamps = [(str(file.resolve()), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
    key = json.dumps([stamps, tokenizer.fingerprint, data.eod_id, data.text_key])
    folder = Path(data.cache_dir) if data.cache_dir else cache_folder() / "tokens"
    prefix = folder.absolute() / hashlib.sha256(key.encode()).hexdigest()[:24]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot keep tokens in {folder}: {error.strerror}. Set data.cache_dir.") from None
    with filelock.FileLock(f"{prefix}.lock"):
        if not all(Path(f"{prefix}.{suffix}").exists() for suffix in ("bin", "idx")):
            log.info("Tokenizing %d file(s), %.1f MB, into %s", len(files), sum(s[1] for s in stamps) / 1e6, folder)
            _write(files, data.text_key, tokenizer, data.eod_id, prefix)
    return prefix


def _batches(files: list[Path], text_key: str) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for file in files:
        for piece in read_pieces(file, text_key):
            batch.append(piece)
            size += len(piece.text)
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _write(files: list[Path], text_key: str, tokenizer: Tokenizer, eod_id: int, prefix: Path) -> None:
    with IndexedWriter(prefix, dtype_for(max(tokenizer.vocab, eod_id + 1))) as writer:
        for batch in _batches(files, text_key):
            for piece, tokens in zip(batch, tokenizer.encode([piece.text for piece in batch]), strict=True):
                writer.add_sequence(np.append(tokens, [eod_id]) if piece.ends_document else tokens)
                if piece.ends_document:
                    writer.end_document()
