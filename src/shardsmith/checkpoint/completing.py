"""Manifests that lack some of today's fields get them here, from the rules that held when they were written."""

import re
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from shardsmith.config.names import folder_and_name
from shardsmith.config.settings import Config
from shardsmith.config.stages import stage_steps
from shardsmith.config.stored import read_stored
from shardsmith.data.listing import list_entry
from shardsmith.data.provenance import Notes
from shardsmith.errors import InputError
from shardsmith.run_folder import RunFolder

_IN_THE_CACHE = re.compile("[0-9a-f]{24}")  # the name of a dataset of tokenized text
_UNLISTED_FILES = re.compile(r" and [\d,]+ more$")  # at the end of a stream's label


def completed(manifest: dict[str, Any], folder: RunFolder, config: Config) -> dict[str, Any]:
    """Add to a version 2 manifest how its data was read, and at which steps its stages began, if it lacks those.

    `unchecked` lists the files that the run already reads, as `folder/name`. They are exempt from the checks that would
    refuse them or leave them out in a new run. `stage_steps` is as in `config.consumed.History`.
    """
    identity = manifest["identity"]
    state = manifest["state"]
    if "unchecked" not in identity["kept"]:
        order = manifest["data"]
        files = _files_trained_on(order) | _files_validated_on(folder)
        reading = {"data.rebuild_tokenizer": _was_rebuilt(order), "unchecked": sorted(set(map(folder_and_name, files)))}
        identity = identity | {"kept": identity["kept"] | reading}
    if "stage_steps" not in state:
        state = state | {"stage_steps": _stage_steps(folder, config, state["step"])}
    return manifest | {"identity": identity, "state": state}


def _was_rebuilt(order: dict[str, Any]) -> bool:
    """Tell whether transformers rebuilt the run's tokenizer.

    It did for all text that Shardsmith tokenized when such manifests were written, for the cache or ahead.
    """
    for source in order["sources"]:
        prefix = Path(source["prefix"])
        if _IN_THE_CACHE.fullmatch(prefix.name) or ((notes := Notes.read(prefix)) and notes.is_of_rebuilt_tokenizer):
            return True
    return False


def _files_trained_on(order: dict[str, Any]) -> set[Path]:
    """List the files that a stored data order reads.

    A stream of many small files names only its first few. The others are taken to be their neighbours.
    """
    files = {Path(source["prefix"]) for source in order["sources"]}
    for stream in order["streams"]:
        named = [Path(name) for name in _UNLISTED_FILES.sub("", stream["label"]).split(", ")]
        files |= {Path(stream["path"]), *named}
        if _UNLISTED_FILES.search(stream["label"]):
            folders = {Path(stream["path"]).parent, *(path.parent for path in named)}
            files |= {path for folder in folders for path in folder.glob("*")}
    return files


def _files_validated_on(folder: RunFolder) -> set[Path]:
    """List all that the run's `data.validation_paths` reach, whether it would be left out today or not."""
    files: set[Path] = set()
    if stored := read_stored(folder):
        for entry in chain.from_iterable(stored.data.validation_paths.values()):
            with suppress(InputError):
                match = list_entry(entry, stored.data)
                files |= {file.path for file in match.files} | {path for path, _ in match.left}
    return files


def _stage_steps(folder: RunFolder, config: Config, step: int) -> tuple[tuple[int, int], ...]:
    """Work out the steps at which stages began by a count of tokens.

    Tokens were counted as if every step had had the sizes of the config that the run last had.
    """
    if not any(stage.tokens for stage in config.data.stages):
        return ()
    stored = read_stored(folder)
    if stored and any(stage.tokens for stage in stored.data.stages):  # a branch's has steps in their place
        config = stored
    return stage_steps(config, step)
