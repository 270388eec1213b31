"""The checkpoints of a run, as folders. Nothing here reads a tensor, or imports torch.

A checkpoint is written as `.partial-N` and renamed to `step-N` when whole, so a folder of that name is complete.
`root` is always the run's `checkpoints` folder.

A checkpoint's manifest holds all but its tensors: `state` (the step and other scalars), `identity` (see
`identity.py`), `data` (the order of samples), and `files` (each file's checksum). Its seal is its own checksum.
"""

import json
import math
import re
import shutil
import zlib
from bisect import bisect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardsmith.config.run import RunSettings
from shardsmith.errors import InputError
from shardsmith.files import check_format_version, write_atomically
from shardsmith.run_folder import Parent, RunFolder

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
AVERAGE_RECORD = "shardsmith.json"  # the manifest of an exported average, with `averaged_steps` in place of `files`
MILESTONE = "milestone"  # an empty file, with which a checkpoint is never deleted


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step}"


def start_folder(branch: RunFolder, parent: Parent) -> Path:
    """Return the folder of the checkpoint or the export that a branch starts from: its own copy, if it has one."""
    checkpoints = branch.checkpoints_of(parent)
    if parent.is_export and checkpoints != branch.parent_checkpoint:
        return Path(parent.run)
    return step_folder(checkpoints, parent.step)


def partial_folder(root: Path, step: int) -> Path:
    return root / f".partial-{step}"


def saved_steps(root: Path) -> list[int]:
    """Return the steps that have a complete checkpoint, in ascending order."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in root.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def chosen_step(root: Path, wanted: int | None) -> int:
    """Return the step to load: the wanted one, or else the newest, or 0 if nothing is saved."""
    saved = saved_steps(root)
    if wanted is not None and wanted not in saved:
        raise InputError(f"{root} has no checkpoint of step {wanted}. It has: {saved or 'none'}.")
    return wanted or max(saved, default=0)


def checksum(path: Path) -> str:
    """Return a file's size and CRC-32. The checksum guards against damage, not forgery, so a fast one serves."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return f"{path.stat().st_size}:{crc:08x}"


def file_faults(folder: Path, checksums: dict[str, str], share: slice = slice(None)) -> list[str]:
    """Check a checkpoint's files. Return a list of the first fault, or an empty list.

    `share` is a slice of the sorted names, with which ranks divide the files among themselves.
    """
    for name in sorted(checksums)[share]:
        if not (folder / name).is_file():
            return [f"{name} is missing"]
        if checksum(folder / name) != checksums[name]:
            return [f"{name} does not match its checksum"]
    return []


def damaged(
    folder: Path, fault: str, find_faults: Callable[[Path, dict[str, str]], list[str]] = file_faults
) -> InputError:
    """Build the error for a damaged checkpoint. It advises the newest other checkpoint that is whole."""
    remedy = "No other is whole. Restore it, or choose a new run.dir."
    for step in reversed(saved_steps(folder.parent)):
        other = step_folder(folder.parent, step)
        if other != folder and (manifest := _sealed_manifest(other)) and not find_faults(other, manifest["files"]):
            remedy = f"Resume with --step {step}, which is whole."
            break
    return InputError(f"The checkpoint {folder} is damaged: {fault}. Nothing was loaded. {remedy}")


def _seal(manifest: dict[str, Any]) -> str:
    """Return the checksum of a manifest's contents."""
    return f"{zlib.crc32(json.dumps(manifest, sort_keys=True).encode()):08x}"


def write_manifest(folder: Path, contents: dict[str, Any], name: str = MANIFEST) -> None:
    manifest = {"format_version": FORMAT_VERSION, **contents}
    write_atomically(folder / name, json.dumps(manifest | {"checksum": _seal(manifest)}, indent=1))


def _sealed_manifest(folder: Path, name: str = MANIFEST) -> dict[str, Any] | None:
    """Read a checkpoint's manifest. Return None if it is missing or does not match its checksum."""
    try:
        manifest = json.loads((folder / name).read_bytes())
    except (OSError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) and manifest.pop("checksum", None) == _seal(manifest) else None


def read_manifest(folder: Path) -> dict[str, Any]:
    """Read a checkpoint's manifest, refusing one that is damaged or of a newer format."""
    if (manifest := _sealed_manifest(folder)) is None:
        raise damaged(
            folder, f"{MANIFEST} {'does not match its checksum' if (folder / MANIFEST).exists() else 'is missing'}"
        )
    check_format_version(manifest, FORMAT_VERSION, folder / MANIFEST)
    return manifest


def is_average(folder: Path) -> bool:
    """Tell whether a folder is an exported average."""
    return (folder / AVERAGE_RECORD).is_file()


def read_average_record(export: Path) -> dict[str, Any]:
    """Read the manifest of an exported average, refusing one that is damaged or of a newer format."""
    if (record := _sealed_manifest(export, AVERAGE_RECORD)) is None:
        raise InputError(f"{export / AVERAGE_RECORD} is missing or damaged. Export the average again.")
    check_format_version(record, FORMAT_VERSION, export / AVERAGE_RECORD)
    return record


def consumed_tokens(manifest: dict[str, Any]) -> int:
    """Return the tokens trained on so far. Version 1 stored only the samples, and their last length."""
    state = manifest["state"]
    seq_len = manifest["identity"]["recipe"]["data.seq_len"]
    return int(state.get("consumed_tokens", state["consumed_samples"] * seq_len))


def mark_milestones(root: Path, steps: list[int]) -> None:
    """Mark the checkpoints of these steps as milestones, which are never deleted."""
    for step in set(steps) & set(saved_steps(root)):
        (step_folder(root, step) / MILESTONE).touch()


def is_milestone(step: int, run: RunSettings) -> bool:
    return step in run.keep_steps or (run.keep_every is not None and step % run.keep_every == 0)


def is_due(step: int, run: RunSettings) -> bool:
    """Tell whether the run's settings ask for a checkpoint after this step."""
    return is_milestone(step, run) or (run.save_every > 0 and step % run.save_every == 0)


def remove_old(root: Path, run: RunSettings, safe_step: int | None = None, healthy_step: float = math.inf) -> None:
    """Delete the checkpoints beyond `run.keep_last`, except milestones and the newest healthy one.

    This is called only after a save has completed, so the newest is whole and always stays. A rollback may need the
    newest checkpoint up to `safe_step`, and the one after it is next in that role.

    `safe_step` is the last step that no future rollback of the guard against spikes can skip, or None if the guard is
    off. `healthy_step` is the last step whose loss was near the run's best, to which a run that diverges can return.
    """
    saved = saved_steps(root)
    safe_count = 0 if safe_step is None else bisect(saved, safe_step)
    spared = [] if safe_step is None else saved[max(safe_count - 1, 0) : safe_count + 1]
    spared += saved[: max(1, bisect(saved, healthy_step))][-1:]  # or else the nearest to that
    if not run.keep_last:
        return
    for step in saved[: -run.keep_last]:
        if step not in spared and not (step_folder(root, step) / MILESTONE).exists():
            # Renamed first: a folder half deleted must not look like a checkpoint.
            shutil.rmtree(step_folder(root, step).rename(partial_folder(root, step)))


def set_aside_after(root: Path, step: int) -> None:
    """Prepare to go on from `step`: move later checkpoints to `discarded/`, and delete unfinished ones."""
    for partial in root.glob(".partial-*"):
        shutil.rmtree(partial)
    discarded = root / "discarded"
    for later in reversed([saved for saved in saved_steps(root) if saved > step]):
        discarded.mkdir(exist_ok=True)
        number = 1
        while (target := discarded / f"step-{later}.{number}").exists():
            number += 1
        step_folder(root, later).rename(target)
