"""Tokenizes each text file once, into an indexed dataset where later stages and runs find it again.

A dataset in the cache is named by a hash of its files' stamps and of the way in which they were read. Beside it is a
manifest, with a hash of each file's stamp, so that a run with another selection of files can reuse those that it has.

`data/__init__.py` defines the terms, such as entry, source, part, stream, digest and dropped.

A file's *stamp* is its path, size, time of modification and format. The way of reading is a `Recipe`. So the cache's
folder has, for each dataset, KEY.bin, KEY.idx, its notes, and the manifest KEY.RECIPE_KEY.files. A dataset of
conversations also has KEY.mask, and its files' stamps also say how conversations are read.
"""

import hashlib
import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith import locks
from shardsmith.config.settings import DataSettings
from shardsmith.data.chat_encoding import ChatRecipe
from shardsmith.data.conversation_files import holds_conversations
from shardsmith.data.conversation_writing import write_conversations
from shardsmith.data.documents import DataFile
from shardsmith.data.indexed import MASK_SUFFIX
from shardsmith.data.loss_masks import masked_tables, may_have_mask
from shardsmith.data.objections import raise_first
from shardsmith.data.provenance import NOTES_SUFFIX, Notes
from shardsmith.data.tokenizers import load_tokenizer
from shardsmith.data.tokenizing import Recipe, write_tokens
from shardsmith.errors import InputError
from shardsmith.files import cache_folder, write_atomically
from shardsmith.registry import DATA_FORMATS

log = logging.getLogger(__name__)

_Stamp = list[str | int]  # what identifies one version of a file: its path, size, time of modification and format
_KEY_DIGITS = 24


class CacheLocation(NamedTuple):
    """The place of a file's tokens in the cache."""

    prefix: Path  # of a dataset
    part: int  # an index into the parts in that dataset's notes


def _key(description: Any) -> str:
    """Hash a value that JSON can hold. Checkpoints refer to datasets by these keys, so they must never change."""
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:_KEY_DIGITS]


def _is_complete(prefix: Path) -> bool:
    if not all(Path(f"{prefix}{suffix}").exists() for suffix in (".bin", ".idx", NOTES_SUFFIX)):
        return False
    if Path(f"{prefix}{MASK_SUFFIX}").exists():
        return True
    notes = Notes.read(prefix)
    return not (notes and notes.has_conversations)


def _locations_in(prefix: Path, file_keys: list[str]) -> dict[str, CacheLocation]:
    """Return the location of each of a dataset's files, by the key of its stamp."""
    return {key: CacheLocation(prefix=prefix, part=part) for part, key in enumerate(file_keys)}


class TokenCache:
    """The cache's datasets for one way of reading text."""

    def __init__(self, data: DataSettings) -> None:
        self._data = data
        self._recipe = Recipe.of(data)
        tokenizer_choice, *options = self._recipe
        # The tokenizer counts by its content, and not by its name.
        self._recipe_description = [load_tokenizer(tokenizer_choice).fingerprint, *options]
        self._manifest_suffix = f".{_key(self._recipe_description)}.files"
        folder = Path(data.cache_dir) if data.cache_dir else cache_folder() / "tokens"
        self._folder = folder.absolute()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot keep tokens in {self._folder}: {error.strerror}. Set data.cache_dir.") from None

    def holds_conversations(self, file: DataFile) -> bool:
        """Say whether a file is conversations. Ids that the cache has as plain ones are not searched again."""
        if file.holds_ids(self._data.text_key) and _key(self._stamp(file)) in self._locations:
            return False
        return holds_conversations(file, self._data)

    def tokenize(self, files: list[DataFile], are_conversations: bool = False) -> tuple[Path, list[CacheLocation]]:
        """Tokenize the files that the cache lacks. Return the prefix that stands for all, and each one's location.

        A change to a file, or to the way in which it is read, gives another prefix. No dataset lies at that prefix if
        other datasets already had some of the files.
        """
        stamps = [self._conversation_stamp(file) if are_conversations else self._stamp(file) for file in files]
        file_keys = [_key(stamp) for stamp in stamps]
        prefix = self._prefix(stamps)
        if _is_complete(prefix):
            self._write_manifest(prefix, file_keys)
            return prefix, [CacheLocation(prefix=prefix, part=part) for part in range(len(files))]
        missing = [number for number, key in enumerate(file_keys) if key not in self._locations]
        if missing:
            self._add_dataset(
                files=[files[number] for number in missing],
                stamps=[stamps[number] for number in missing],
                may_be_empty=len(missing) < len(files),
                are_conversations=are_conversations,
            )
        return prefix, [self._locations[key] for key in file_keys]

    def _stamp(self, file: DataFile) -> _Stamp:
        """Describe the present version of a file, without reading its documents."""
        stat = file.path.stat()
        stamp: _Stamp = [str(file.path.resolve()), stat.st_size, stat.st_mtime_ns, file.format]
        if may_have_mask(file) and not self._data.is_unchecked(file.path):
            stamp.append("has no mask")  # so that tokens which were cached in spite of a mask are not taken
        if file.options is not None:
            stamp += [file.options, DATA_FORMATS[file.format].source_digest]
        return stamp

    def _conversation_stamp(self, file: DataFile) -> _Stamp:
        stamp = [*self._stamp(file), "conversations", self._data.loss_on]
        return stamp if file.holds_ids(self._data.text_key) else [*stamp, self._template_key]

    @cached_property
    def _template_key(self) -> str:
        """A hash of the chat templates, and of the tokens that they know by name."""
        encoder = ChatRecipe.of(self._data).encoder()
        return _key([sorted(encoder.templates.items()), sorted(encoder.named_tokens.items())])

    def _prefix(self, stamps: list[_Stamp]) -> Path:
        return self._folder / _key([stamps, *self._recipe_description])

    @cached_property
    def _locations(self) -> dict[str, CacheLocation]:
        """The locations of all files that the cache has, by the keys of their stamps."""
        locations: dict[str, CacheLocation] = {}
        for manifest in sorted(self._folder.glob(f"*{self._manifest_suffix}")):
            prefix = manifest.with_name(manifest.name.removesuffix(self._manifest_suffix))
            if _is_complete(prefix):
                locations |= _locations_in(prefix, manifest.read_text().split())
        return locations

    def _write_manifest(self, prefix: Path, file_keys: list[str]) -> None:
        """List a dataset's files beside it, unless they already are."""
        manifest = Path(f"{prefix}{self._manifest_suffix}")
        if not manifest.exists():
            write_atomically(manifest, "\n".join(file_keys))

    def _add_dataset(
        self, files: list[DataFile], stamps: list[_Stamp], may_be_empty: bool, are_conversations: bool
    ) -> None:
        """Tokenize files into a new dataset, or wait for another process that is doing so.

        `may_be_empty` accepts files without any text, which is right when they are only some of a source's files.
        """
        prefix = self._prefix(stamps)
        lock = locks.acquire(prefix.with_suffix(".lock"), waits=True)
        try:
            if not _is_complete(prefix):
                raise_first(masked_tables(files, self._data), self._data, is_quiet=True)
                megabytes = sum(file.path.stat().st_size for file in files) / 1e6
                log.info("Tokenizing %d file(s), %.1f MB, into %s", len(files), megabytes, self._folder)
                if are_conversations:
                    write_conversations(files, self._data, prefix, may_be_empty=may_be_empty)
                else:
                    write_tokens(files, self._recipe, prefix, may_be_empty=may_be_empty)
        finally:
            lock.release()
        file_keys = [_key(stamp) for stamp in stamps]
        self._write_manifest(prefix, file_keys)
        self._locations.update(_locations_in(prefix, file_keys))
