"""The layouts that can load a checkpoint of DeepSpeed's engine, which NeoX and Megatron-DeepSpeed save too."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import flatten
from shardsmith.trainers.common.holding import ForeignCheckpoint, checkpoint_path, layout_in_files
from shardsmith.trainers.common.pickles import fields_of, read_pickle
from shardsmith.trainers.common.script_flags import checkpoint_paths
from shardsmith.trainers.deepspeed.tables import STAGE

LOAD_UNIVERSAL = "checkpoint.load_universal"
_HOW_TO_CONVERT = "To convert a checkpoint, run DeepSpeed's ds_to_universal.py on it, and load that with {switch}."


class SavedJob(NamedTuple):
    """What a checkpoint's files say about the job that saved it. A field is empty where they cannot be read."""

    layout: dict[str, Any]  # the layout keys dp and zero
    model_ranks: int  # tp x pp, or 0
    args: dict[str, Any]  # the trainer's own settings


def is_saved(folder: Path) -> bool:
    """Tell whether DeepSpeed's engine has saved a checkpoint in the folder."""
    return (folder / "latest").is_file()


def is_universal(folder: Path) -> bool:
    """Tell whether the folder's checkpoint has been converted to the universal format, which loads in any layout."""
    return (folder / "latest_universal").is_file()


def read_saved(folder: Path) -> SavedJob:
    """Read the newest checkpoint in a folder for which `is_saved` holds.

    The file `latest` names the subfolder of that checkpoint. It has a file of model states for each rank that holds
    another part of the model, and the first of those is read for the job's settings.
    """
    tag = (folder / "latest").read_text(errors="replace").strip()
    files = sorted((folder / tag).glob("*mp_rank_*_model_states.pt"))
    files = [file for file in files if "expert" not in file.name]
    state = fields_of(read_pickle(files[0])) if files else {}
    layout = {}
    if isinstance(state.get("dp_world_size"), int):
        layout["dp"] = state["dp_world_size"]
    if settings := fields_of(state.get("ds_config")):
        layout["zero"] = flatten(settings).get(STAGE, 0)
    model_ranks = {re.sub(r".*mp_rank_", "", file.name) for file in files}
    return SavedJob(layout=layout, model_ranks=len(model_ranks), args=fields_of(state.get("args")))


def engine_checkpoint(
    layout: Mapping[str, Any], keys: Iterable[str], switch: str = LOAD_UNIVERSAL, has_optimizer: bool = True
) -> ForeignCheckpoint:
    """Return what it takes to load the checkpoint that a job saves in this layout.

    `keys` are the layout keys that split the job's model. `switch` is the trainer's setting that loads a universal
    checkpoint.
    """
    held_keys = [*keys, "zero"]
    if has_optimizer and layout.get("zero") != 0:  # ZeRO saves a shard of the optimizer's state for each dp rank
        held_keys.append("dp")
    values = {key: [layout[key]] for key in held_keys if key in layout}
    return ForeignCheckpoint(values=values, conversion=_HOW_TO_CONVERT.format(switch=switch))


def find_scripts_checkpoint(config: AnyConfig) -> ForeignCheckpoint | None:
    """Look for a checkpoint in the folders that the flags of the user's script name."""
    for path in checkpoint_paths(config.backend.args):
        root = checkpoint_path(config, path)
        newest_numbered = _numbered_folders(root)[-1:]
        for folder in [*newest_numbered, root]:
            if is_universal(folder) and flatten(config.backend.settings).get(LOAD_UNIVERSAL):
                return ForeignCheckpoint(values={}, conversion="", folder=folder)
            if is_saved(folder):
                return _scripts_checkpoint(config, folder)
    return None


def _numbered_folders(root: Path) -> list[Path]:
    """List the checkpoints that transformers' Trainer keeps in its output folder, oldest first."""
    folders = [folder for folder in root.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", folder.name)]
    return sorted(filter(is_saved, folders), key=lambda folder: int(folder.name.removeprefix("checkpoint-")))


def _scripts_checkpoint(config: AnyConfig, folder: Path) -> ForeignCheckpoint:
    """Return what it takes to load the checkpoint that the user's script has saved in the folder."""
    saved = read_saved(folder)
    layout = layout_in_files(config) | saved.layout
    if saved.model_ranks > 1:  # the script splits its model, so its dp is not the one that we count
        layout.pop("dp", None)
    checkpoint = engine_checkpoint(layout, keys=[])._replace(folder=folder)

    # transformers 4 resumes with the micro batch in this file, whatever its flags say.
    trainer_state = folder / "trainer_state.json"
    if not trainer_state.is_file():
        return checkpoint
    batch_match = re.search(rb'"train_batch_size": (\d+)', trainer_state.read_bytes())
    if not batch_match:
        return checkpoint
    return checkpoint._replace(
        values=checkpoint.values | {"micro_batch": [int(batch_match[1])]},
        conversion=f"{checkpoint.conversion} For another micro_batch, set train_batch_size in {trainer_state} to null.",
    )
