"""The functions that a launcher starts. Importing this does all the slow imports and touches no device."""

import gc
import logging
import os
from pathlib import Path
from typing import Any

import torch._dynamo  # noqa: F401  PyTorch would import it during the first step, once per rank
import torch.distributed as dist

from shardsmith.architecture.shape import Shape
from shardsmith.checkpoint.averaging import Average
from shardsmith.checkpoint.exporting import export_weights
from shardsmith.checkpoint.pretrained import has_own_head, passed_over_in, prediction_layers_in
from shardsmith.config.run import RunSettings
from shardsmith.config.settings import Config
from shardsmith.devices.accelerator import DTYPES, claim, find_devices
from shardsmith.devices.cpu import keep_freed_memory
from shardsmith.devices.kernels import KERNELS
from shardsmith.errors import InputError
from shardsmith.huggingface.hub import read_json
from shardsmith.huggingface.kinds import text_model
from shardsmith.planner.machine import this_cpu
from shardsmith.plugin_loading import load_plugins
from shardsmith.signals import on_stop_signals
from shardsmith.training import evaluation, generating, loop, peers, probes
from shardsmith.training.allowance import Allowance
from shardsmith.training.job import Job
from shardsmith.training.ranks import joined
from shardsmith.training.rehearsal import rehearsing
from shardsmith.training.stopping import Stopping
from shardsmith.training.timing import matmul_flops

log = logging.getLogger(__name__)

# An export gives larger blocks back to the system when it frees them, so that its peak is only what it holds at once.
_EXPORT_KEPT_BYTES = 2**17


def _load_plugins_of(config: dict[str, Any]) -> None:
    """Run a config's plug-ins from this host's disk, if their source is what the launching host has."""
    load_plugins(config["run"]["plugins"], expected=config["run"]["plugin_digests"])


def _check_plugins_agree(run: RunSettings) -> None:
    """Compare the ranks' plug-ins. Ranks that another launcher started have each read the config on their own host."""
    digests: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(digests, run.plugin_digests)
    for rank, theirs in enumerate(digests):
        if theirs != digests[0]:
            raise InputError(f"Rank {rank} has other source of run.plugins than rank 0. Give all hosts the same files.")


def train(payload: dict[str, Any]) -> str | None:
    """Run one rank of a `Job`, and return why it stopped early, if it did."""
    _load_plugins_of(payload["config"])
    job = Job.model_validate(payload)
    if job.earliest_step:  # this process may have held the stage before
        gc.collect()
    allowance = Allowance(job.config.run)
    allowance.for_slow_work("starting")
    stopping = Stopping(job)
    if job.rehearsed_rank is None:
        ranks = joined(job.config.cluster.device, allowance.timeout, stays=job.keeps_group)
    else:
        ranks = rehearsing(job.config, job.rehearsed_rank)
    with on_stop_signals(stopping.signals.add), ranks as accelerator:
        log.info("%s on %s, from step %d", accelerator.name, accelerator.device, job.resume_step + 1)
        if job.config.run.plugins and job.rehearsed_rank is None:
            _check_plugins_agree(job.config.run)
        return loop.train(job, accelerator, stopping, allowance)


def evaluate(request: dict[str, Any]) -> dict[str, Any]:
    """Run one rank of an evaluation, and return the held-out losses of the checkpoint that its job names."""
    _load_plugins_of(request["job"]["config"])
    job = Job.model_validate(request["job"])
    with joined(job.config.cluster.device) as accelerator:
        return evaluation.evaluate(job, accelerator, request["only_further"])


def generate(request: dict[str, Any]) -> list[int]:
    return generating.generate(request)


def export(request: dict[str, Any]) -> None:
    """Write a checkpoint's weights, or the mean of several, as Hugging Face's files. It runs on the CPU."""
    _load_plugins_of(request["config"])
    shape = Shape.of(Config.model_validate(request["config"]))
    with joined("cpu"):
        keep_freed_memory(_EXPORT_KEPT_BYTES)
        weights = Average(Path(request["checkpoints"]), request["steps"])
        export_weights(weights, request["model_type"], shape, DTYPES[request["precision"]], Path(request["folder"]))


def look_at_pretrained(request: dict[str, Any]) -> dict[str, Any]:
    """Find out what only a published model's weights, or transformers, can say of it."""
    folder = Path(request["folder"])
    rope_parameters = None
    if request["has_scaling"]:
        from transformers import AutoConfig  # takes seconds

        their_config = AutoConfig.for_model(**text_model(read_json(folder / "config.json")))
        their_config.standardize_rope_params()
        rope_parameters = their_config.rope_parameters
    return {
        "has_own_head": request["is_tied"] and has_own_head(folder),
        "rope_parameters": rope_parameters,
        "passed_over": passed_over_in(folder),
        "prediction_layers": prediction_layers_in(folder) if request["prediction_layers"] else 0,
    }


def count_devices(wanted: str) -> tuple[str, int]:
    return find_devices(wanted)


def describe_device(kind: str) -> tuple[str, str, float, int]:
    """Return the kind, the name and the GiB of this rank's device, and how many its host has."""
    if kind == "cpu":
        return this_cpu()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # each of which may see only its own device
    accelerator = claim(kind, int(os.environ.get("LOCAL_RANK", 0)), local_ranks)
    return kind, accelerator.name, accelerator.total_bytes / 2**30, max(find_devices(kind)[1], local_ranks)


def linear_attention_remedy(kind: str) -> str:
    """Say what to install for this rank's device to run recurrent mixers on Triton's kernels, if anything."""
    claim(kind, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return KERNELS[kind].linear_attention_remedy


def probe(request: dict[str, Any]) -> dict[str, Any]:
    """Time kernels and collectives on all ranks at once, for `calibrate`."""
    with joined(request["device"]) as accelerator:
        return probes.measure(accelerator, request["precisions"])


def probe_peers(kind: str) -> dict[str, Any]:
    """Time this rank's device and each of its links separately, for `calibrate`."""
    with joined(kind) as accelerator:
        return peers.measure(accelerator, int(os.environ["LOCAL_WORLD_SIZE"]))


def measure_peak_flops(request: dict[str, Any]) -> float:
    """Return the FLOPs per second that one device reaches in a large matmul."""
    accelerator = claim(request["device"], 0, request["local_ranks"])
    return matmul_flops(accelerator, DTYPES[request["precision"]])
