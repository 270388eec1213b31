"""The layout keys on which torchtitan's gradient and its checkpoints depend."""

import re
from collections.abc import Iterator
from pathlib import Path

from shardsmith.architecture.holds import Hold, held_at_current_values
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.trainers.common.holding import ForeignCheckpoint, checkpoint_path, layout_in_files
from shardsmith.trainers.common.pickles import distributed_entries
from shardsmith.trainers.torchtitan import tables
from shardsmith.trainers.torchtitan.job import TitanJob

_CONVERSION = (
    "It keeps each data parallel rank's place in the data, which cannot be converted. With "
    "{}, any layout loads the rest, and starts the data afresh."
)


def ties_of(config: AnyConfig, job: TitanJob) -> Iterator[Hold]:
    """Yield holds on the layout keys that a recipe's experts depend on, or that scale torchtitan 0.2's gradient.

    The scales were measured on 0.2.2. A gradient of another scale changes what `max_norm` clips.

    A tie holds layout keys at the job's own values during a search, because a change would alter what the job learns.
    The last tie keeps a job that uses DDP on DDP, and keeps any other job off it.
    """
    own_layout = Layout.of(config)
    if cause := (job.flavour or {}).get("ties_micro_batch"):
        yield Hold(values=held_at_current_values(own_layout, "micro_batch"), cause=cause)
    if job.is_function:
        return
    cause = "torchtitan 0.2 divides the gradient by the tokens only without a pipeline"
    yield Hold(values=held_at_current_values(own_layout, "pp"), cause=cause)

    keeps_a_pipeline = own_layout.pp > 1 and config.tune.space.pp is None
    if keeps_a_pipeline or config.num_devices == 1:  # so no layout uses DDP
        return
    cause = "torchtitan 0.2 divides the gradient by dp once more with DDP, which is zero 0"
    uses_ddp = config.layout.zero == 0 and own_layout.num_devices == own_layout.dp
    if uses_ddp:
        yield Hold(values=held_at_current_values(own_layout, "zero", "tp", "cp"), cause=cause)
    else:
        yield Hold(values={"zero": [1, 2, 3]}, cause=cause)


def checkpoint_of(job: TitanJob, dp: int) -> ForeignCheckpoint:
    """Return what it takes to load the checkpoint that a job saves with this many data parallel ranks."""
    if "dataloader" in (job["checkpoint.exclude_from_loading"] or []):
        return ForeignCheckpoint(values={}, conversion="")
    exclusion = "--checkpoint.exclude_from_loading dataloader"
    if job.is_recipe:
        exclusion = 'checkpointer.exclude_from_loading = ["dataloader"] in the recipe'
    return ForeignCheckpoint(values={"dp": [dp]}, conversion=_CONVERSION.format(exclusion))


def find_checkpoint(config: AnyConfig, job: TitanJob) -> ForeignCheckpoint | None:
    """Find the checkpoint that the job would load: one that it has saved, or else the one that it starts from.

    The result's `values` are the layout keys that loading needs. That is at most dp, since a checkpoint holds one state
    of the data loader for each data parallel rank. The result is None if the job would load nothing.
    """
    if not job[tables.SAVES]:
        return None
    dump_folder = checkpoint_path(config, job["job.dump_folder"] or "outputs")
    saved = _saved_checkpoints(dump_folder / (job["checkpoint.folder"] or "checkpoint"))
    if saved:
        folder = saved.get(job["checkpoint.load_step"]) or saved[max(saved)]
        is_model_only = folder.name == "step-0"
    elif job["checkpoint.initial_load_path"]:
        folder = checkpoint_path(config, job["checkpoint.initial_load_path"])
        is_model_only = job["checkpoint.initial_load_model_only"] is not False
    else:
        return None

    entries = distributed_entries(folder)
    loader_states = {name.split(".")[1] for name in entries if name.startswith("dataloader.dp_rank_")}
    if is_model_only or (entries and not loader_states):  # any layout can load it
        return ForeignCheckpoint(values={}, conversion="", folder=folder)
    # If the checkpoint's entries could not be read, it is taken to have been saved with the dp of the job's files.
    dp = len(loader_states) or layout_in_files(config).get("dp", 1)
    return checkpoint_of(job, dp)._replace(folder=folder)


def _saved_checkpoints(root: Path) -> dict[int, Path]:
    """Return the folders under `root` that hold a whole checkpoint, by step."""
    folders = {}
    for folder in root.glob("step-*"):
        if (folder / ".metadata").is_file() and (step := re.fullmatch(r"step-(\d+)", folder.name)):
            folders[int(step[1])] = folder
    return folders
