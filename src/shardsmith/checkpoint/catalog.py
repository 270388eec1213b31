"""The checkpoints of a run, as folders. Nothing here reads a tensor, or imports torch.

A checkpoint is written as `.partial-N` and renamed to `step-N` when whole, so a folder of that name is complete.
"""

import json
import re
import shutil
import zlib
from bisect import bisect
from pathlib import Path
from typing import Any

from shardsmith.config.run import RunSettings
from shardsmith.errors import InputError
from shardsmith.files import check_format_version, write_atomically

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step}"


def partial_folder(root: Path, step: int) -> Path:
    return root / f".partial-{step}"


def saved_steps(root: Path) -> list[int]:
    return sorted(int(found[1]) for path in root.glob("step-*") if (found := re.fullmatch(r"step-(\d+)", path.name)))


def chosen_step(root: Path, wanted: int | None) -> int:
    """The newest, unless one is wanted; 0 if there is none."""
    saved = saved_steps(root)
    if wanted is not None and wanted not in saved:
        raise InputError(f"{root} has no checkpoint of step {wanted}. It has: {saved or 'none'}.")
    return wanted or max(saved, default=0)


def checksum(path: Path) -> str:
    """Guards against damage, not forgery, so the fast CRC-32 serves."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return f"{path.stat().st_size}:{crc:08x}"


def damaged(folder: Path, fault: str) -> InputError:
    others = [step for step in saved_steps(folder.parent) if step_folder(folder.parent, step) != folder]
    remedy = f"Resume from another with --step {others[-1]}." if others else "Restore it, or choose a new run.dir."
    return InputError(f"The checkpoint {folder} is damaged: {fault}. Nothing was loaded. {remedy}")


def _seal(manifest: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(manifest, sort_keys=True).encode()):08x}"


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    manifest = {"format_version": FORMAT_VERSION, **contents}
    write_atomically(folder / MANIFEST, json.dumps(manifest | {"checksum": _seal(manifest)}, indent=1))


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        raise damaged(folder, f"{MANIFEST} is missing or unreadable") from None
    check_format_version(manifest, FORMAT_VERSION, folder / MANIFEST)
    if manifest.pop("checksum", None) != _seal(manifest):
        raise damaged(folder, f"{MANIFEST} does not match its checksum")
    return manifest


def is_milestone(step: int, run: RunSettings) -> bool:
    return step in run.keep_steps or (run.keep_every is not None and step % run.keep_every == 0)


def is_due(step: int, run: RunSettings) -> bool:
    return is_milestone(step, run) or (run.save_every > 0 and step % run.save_every == 0)


def remove_old(root: Path, run: RunSettings, safe_step: int | None = None) -> None:
    """Called only after a save has completed, so the newest is whole and always stays.

    A rollback may need the newest checkpoint up to `safe_step`, and the one after it is next in that role.
    """
    saved = saved_steps(root)
    safe_count = 0 if safe_step is None else bisect(saved, safe_step)
    for_rollback = [] if safe_step is None else saved[max(safe_count - 1, 0) : safe_count + 1]
    for step in saved[: -run.keep_last] if run.keep_last else []:
        if not is_milestone(step, run) and step not in for_rollback:
            # Renamed first: a folder half deleted must not look like a checkpoint.
            shutil.rmtree(step_folder(root, step).rename(partial_folder(root, step)))


def set_aside_after(root: Path, step: int) -> None:
    """Before a run goes on from `step`: later checkpoints move to `discarded/`, and unfinished ones are deleted."""
    for partial in root.glob(".partial-*"):
        shutil.rmtree(partial)
    discarded = root / "discarded"
    for later in reversed([saved for saved in saved_steps(root) if saved > step]):
        discarded.mkdir(exist_ok=True)
        number = 1
        while (target := discarded / f"step-{later}.{number}").exists():
            number += 1
        step_folder(root, later).rename(target)
