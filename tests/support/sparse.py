"""A huge indexed dataset of zeros, whose .bin takes no room on the disk."""

import struct
from pathlib import Path

import numpy as np


def write_sparse_corpus(prefix, num_tokens, document_tokens):
    count = num_tokens // document_tokens
    with Path(f"{prefix}.idx").open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1))
        np.full(count, document_tokens, "<i4").tofile(file)
        (np.arange(count, dtype="<i8") * (2 * document_tokens)).tofile(file)
        np.arange(count + 1, dtype="<i8").tofile(file)
    with Path(f"{prefix}.bin").open("wb") as file:
        file.truncate(2 * count * document_tokens)
    return prefix
