"""Layout keys that another trainer's job holds at fixed values, and where that job looks for its checkpoint.

A tie is a hold on the keys whose change would alter what the job learns. The user frees such a key by listing it in
`tune.space`. A checkpoint holds the keys that it needs in order to load.

`Hold` is in `architecture/holds.py`, and `Trainer.holds` gathers both kinds.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.architecture.holds import Hold, Values, listed
from shardsmith.config.layout import KEYS
from shardsmith.config.settings import AnyConfig

# The cause of a tie, as `Hold.cause` takes it.
MASKED_MEAN = "the loss is a mean over each micro batch's unmasked tokens, whose number varies"
_THIS_FOLDER = re.compile(r"^(\$PWD\b|\$\{PWD\}|\$\(pwd\)|`pwd`)")


class ForeignCheckpoint(NamedTuple):
    """A job's checkpoint, with the layout that it takes to load it."""

    # By layout key, the values with which it loads, as in {"tp": [2], "pp": [4]}. Empty if any layout can load it.
    values: Values
    conversion: str  # whole sentences, on how to load it in another layout
    folder: Path | None = None  # None for one that is not saved yet

    def as_hold(self) -> Hold:
        """Return the hold that keeps a search to the layouts which can load this checkpoint."""
        where = f"the job's checkpoint in {self.folder}" if self.folder else "the job's checkpoints"
        return Hold(
            values=self.values,
            cause=f"no other layout can load {where}",
            remedy=self.conversion,
            is_for_checkpoint=True,
        )


def unless_listed(tie: Hold, config: AnyConfig) -> Hold | None:
    """Return the hold on those keys of a tie that the user has not listed in `tune.space`, if any are left."""
    values = {key: held for key, held in tie.values.items() if getattr(config.tune.space, key) is None}
    if not values:
        return None
    settings = listed(f"tune.space.{key}" for key in values)
    return Hold(
        values=values,
        cause=f"{tie.cause}, so a change would alter what the job learns",
        remedy=f"To search other values anyway, list them in {settings}. {tie.remedy}".strip(),
    )


def freed_sentence(tie: Hold, config: AnyConfig) -> str | None:
    """Return the sentence that says that `tune.space` lets the search change what is learned, if it does."""
    freed = []
    for key, held in tie.values.items():
        searched = getattr(config.tune.space, key) or []
        if set(searched) - set(held):
            freed.append(key)
    if not freed:
        return None
    return f"As tune.space asks, {listed(freed)} may change, and with that what the job learns: {tie.cause}."


def layout_in_files(config: AnyConfig) -> dict[str, Any]:
    """Return the layout keys that the job's own files state, whatever has been set over them."""
    imported = config._imported
    if imported and imported.dialect:
        values = {key: imported.values.get(f"layout.{key}") for key in KEYS}
    else:
        values = config.layout.model_dump()
    stated = {key: value for key, value in values.items() if value is not None}
    if "dp" not in stated and config.cluster.devices_per_node:
        ranks_per_copy = stated.get("tp", 1) * stated.get("pp", 1) * stated.get("cp", 1)
        stated["dp"] = max(1, config.num_devices // ranks_per_copy)
    return stated


def job_path(config: AnyConfig, path: object) -> Path:
    """Return where a path in the job's own settings leads from the folder that it runs in."""
    return Path(config.backend.workdir, Path(str(path)).expanduser())


class UnknownPathError(Exception):
    """Only a shell could tell where a path of the job leads. The message is that path."""


def checkpoint_path(config: AnyConfig, path: object) -> Path:
    """Find where a job looks for a checkpoint, from the folder to which its script has changed by then.

    Raise `UnknownPathError` if the path, or the folder that it is relative to, depends on a shell's expansion.
    """
    start = config._imported.start_folder if config._imported else "."  # None where only a shell could tell
    written = str(path)
    if start == ".":
        written = _THIS_FOLDER.sub(".", written)
    if "$" in written or "`" in written:
        raise UnknownPathError(written)
    if start is None and not Path(written).expanduser().is_absolute():
        raise UnknownPathError(written)
    after_cd = job_path(config, Path(start or ".") / Path(written).expanduser())
    if after_cd.exists() or config.backend.workdir == ".":
        return after_cd
    return job_path(config, written)  # backend.workdir may stand for the script's `cd`
