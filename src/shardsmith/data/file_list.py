"""ALCF's lists of datasets."""

import re
from pathlib import Path

from shardsmith.config.documents import read_text
from shardsmith.errors import InputError


def read_file_list(path: Path) -> list[tuple[str, float, str | None]]:
    """The prefix, the weight and the corpus of each line. A weight of 0 leaves a file out."""
    entries = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not (words := line.split()) or words[0].startswith("#"):
            continue
        if len(words) not in (2, 3) or not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE](-\d+|\+?\d\d?))?", words[0]):
            raise InputError(f"{path}, line {line_number} should have a weight, a prefix and a corpus: {line[:80]!r}.")
        if float(words[0]):
            entries.append((re.sub(r"\.bin[^/]*$", "", words[1]), float(words[0]), next(iter(words[2:]), None)))
    return entries
