"""Tokenizes each text file once, into an indexed dataset where later stages and runs find it again."""

import hashlib
import json
import logging
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith import locks
from shardsmith.config.settings import DataSettings
from shardsmith.data.documents import DataFile
from shardsmith.data.loss_masks import masked_tables, may_have_mask
from shardsmith.data.objections import raise_first
from shardsmith.data.provenance import NOTES_SUFFIX
from shardsmith.data.tokenizers import load_tokenizer
from shardsmith.data.tokenizing import Recipe, write_tokens
from shardsmith.errors import InputError
from shardsmith.files import cache_folder, write_atomically

log = logging.getLogger(__name__)


class Place(NamedTuple):
    """Where the cache has a file's tokens."""

    prefix: Path  # of a dataset
    part: int  # among those in its notes


def _key(described: Any) -> str:
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:24]


def _is_whole(prefix: Path) -> bool:
    return all(Path(f"{prefix}{suffix}").exists() for suffix in (".bin", ".idx", NOTES_SUFFIX))


class TokenCache:
    """The cache's datasets for one way of reading text. Beside each is a list of the files that it holds."""

    def __init__(self, data: DataSettings) -> None:
        self._data = data
        self._recipe = Recipe.of(data)
        self._reading = [load_tokenizer(self._recipe.tokenizer).fingerprint, *self._recipe[1:]]
        self._list_suffix = f".{_key(self._reading)}.files"
        self._folder = (Path(data.cache_dir) if data.cache_dir else cache_folder() / "tokens").absolute()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot keep tokens in {self._folder}: {error.strerror}. Set data.cache_dir.") from None

    def tokenize(self, files: list[DataFile]) -> tuple[Path, list[Place]]:
        """Tokenize the files that the cache lacks. Return the prefix that stands for all of them, and each one's place.

        A change to a file, or to the way in which it is read, gives another prefix.
        """
        stamps = [self._stamp(file) for file in files]
        keys = [_key(stamp) for stamp in stamps]
        prefix = self._prefix(stamps)
        if _is_whole(prefix):
            self._list(prefix, keys)
            return prefix, [Place(prefix, part) for part in range(len(files))]
        if missing := [number for number, key in enumerate(keys) if key not in self._places]:
            self._add([files[n] for n in missing], [stamps[n] for n in missing], may_be_empty=len(missing) < len(files))
        return prefix, [self._places[key] for key in keys]

    def _stamp(self, file: DataFile) -> list[Any]:
        stat = file.path.stat()
        stamp = [str(file.path.resolve()), stat.st_size, stat.st_mtime_ns, file.format]
        if may_have_mask(file) and not self._data.is_unchecked(file.path):
            stamp.append("has no mask")  # so that tokens which were cached in spite of one are not taken
        return stamp

    def _prefix(self, stamps: list[list[Any]]) -> Path:
        return self._folder / _key([stamps, *self._reading])

    @cached_property
    def _places(self) -> dict[str, Place]:
        """The places of all files that the cache has, by the keys of their stamps."""
        places: dict[str, Place] = {}
        for listing in sorted(self._folder.glob(f"*{self._list_suffix}")):
            prefix = listing.with_name(listing.name.removesuffix(self._list_suffix))
            if _is_whole(prefix):
                places |= {key: Place(prefix, part) for part, key in enumerate(listing.read_text().split())}
        return places

    def _list(self, prefix: Path, keys: list[str]) -> None:
        if not (listing := Path(f"{prefix}{self._list_suffix}")).exists():
            write_atomically(listing, "\n".join(keys))

    def _add(self, files: list[DataFile], stamps: list[list[Any]], may_be_empty: bool) -> None:
        prefix = self._prefix(stamps)
        with ExitStack() as stack:
            stack.callback(locks.acquire(prefix.with_suffix(".lock"), waits=True).release)
            if not _is_whole(prefix):
                raise_first(masked_tables(files), self._data, is_quiet=True)
                megabytes = sum(file.path.stat().st_size for file in files) / 1e6
                log.info("Tokenizing %d file(s), %.1f MB, into %s", len(files), megabytes, self._folder)
                write_tokens(files, self._recipe, prefix, may_be_empty=may_be_empty)
        keys = [_key(stamp) for stamp in stamps]
        self._list(prefix, keys)
        self._places.update({key: Place(prefix, part) for part, key in enumerate(keys)})
