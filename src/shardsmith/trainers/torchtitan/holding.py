"""The layout keys on which torchtitan's gradient and its checkpoints depend."""

import re
from collections.abc import Iterator
from pathlib import Path

from shardsmith.architecture.holds import Hold, as_they_are
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.trainers.common.holding import Checkpoint, checkpoint_path, layout_in_files
from shardsmith.trainers.common.pickles import distributed_entries
from shardsmith.trainers.torchtitan.job import TitanJob

_CONVERSION = (
    "It keeps each data parallel rank's place in the data, which cannot be converted. With "
    "--checkpoint.exclude_from_loading dataloader, any layout loads the rest, and starts the data afresh."
)


def ties_of(config: AnyConfig, job: TitanJob) -> Iterator[Hold]:
    """Measured on 0.2.2. A gradient of another scale changes what `max_norm` clips."""
    if job.is_function:
        return
    own = Layout.of(config)
    yield Hold(as_they_are(own, "pp"), "torchtitan 0.2 divides the gradient by the tokens only without a pipeline")
    keeps_a_pipeline = own.pp > 1 and config.tune.space.pp is None
    if keeps_a_pipeline or config.num_devices == 1:  # so there is no DDP
        return
    cause = "torchtitan 0.2 divides the gradient by dp once more with DDP, which is zero 0"
    if config.layout.zero == 0 and own.num_devices == own.dp:
        yield Hold(as_they_are(own, "zero", "tp", "cp"), cause)
    else:
        yield Hold({"zero": [1, 2, 3]}, cause)


def checkpoint_of(job: TitanJob, dp: int) -> Checkpoint:
    """What a job with that many data parallel ranks saves."""
    if "dataloader" in (job["checkpoint.exclude_from_loading"] or []):
        return Checkpoint({}, "")
    return Checkpoint({"dp": [dp]}, _CONVERSION)


def find_checkpoint(config: AnyConfig, job: TitanJob) -> Checkpoint | None:
    """The one that the job would load: its own, or else the one that it starts from."""
    if not job["checkpoint.enable"]:
        return None
    root = checkpoint_path(config, job["job.dump_folder"] or "outputs") / (job["checkpoint.folder"] or "checkpoint")
    steps = {int(found[1]): folder for folder in root.glob("step-*") if (found := _saved_step(folder))}
    if steps:
        folder = steps.get(job["checkpoint.load_step"]) or steps[max(steps)]
        is_model_only = folder.name == "step-0"
    elif job["checkpoint.initial_load_path"]:
        folder = checkpoint_path(config, job["checkpoint.initial_load_path"])
        is_model_only = job["checkpoint.initial_load_model_only"] is not False
    else:
        return None
    entries = distributed_entries(folder)
    ranks = [name for name in entries if name.startswith("dataloader.dp_rank_")]
    if is_model_only or (entries and not ranks):
        return Checkpoint({}, "", folder)
    dp = len(ranks) or layout_in_files(config).get("dp", 1)
    return checkpoint_of(job, dp)._replace(folder=folder)


def _saved_step(folder: Path) -> re.Match[str] | None:
    """Matches the folder's name, if it holds a whole checkpoint."""
    return re.fullmatch(r"step-(\d+)", folder.name) if (folder / ".metadata").is_file() else None
