"""Reads ALCF's lists of datasets, in which each line has a weight, a dataset's prefix and perhaps a corpus's name.

ALCF is the Argonne Leadership Computing Facility. `data.file_list` names such a list, with lines like `0.25
/data/books_text_document books`.
"""

import re
from pathlib import Path
from typing import NamedTuple

from shardsmith.config.documents import read_text
from shardsmith.errors import InputError

# A number that is not negative. A positive exponent has at most two digits.
_WEIGHT = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE](-\d+|\+?\d\d?))?")
_BIN_SUFFIX = re.compile(r"\.bin[^/]*$")


class ListedDataset(NamedTuple):
    """One line of a list of datasets."""

    prefix: str
    weight: float
    corpus: str | None


def read_file_list(path: Path) -> list[ListedDataset]:
    """Read the datasets of a list, leaving out those whose weight is 0."""
    datasets = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        if len(words) not in (2, 3) or not _WEIGHT.fullmatch(words[0]):
            raise InputError(f"{path}, line {line_number} should have a weight, a prefix and a corpus: {line[:80]!r}.")
        weight = float(words[0])
        if weight:
            corpus = words[2] if len(words) == 3 else None
            datasets.append(ListedDataset(prefix=_BIN_SUFFIX.sub("", words[1]), weight=weight, corpus=corpus))
    return datasets
