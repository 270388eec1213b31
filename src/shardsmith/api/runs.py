"""`status`, `stop` and `export`, which take a run's folder."""

import json
import logging
import os
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

from shardsmith.api.configs import load_config
from shardsmith.api.queueing import queued_job
from shardsmith.checkpoint import catalog
from shardsmith.config.settings import Config
from shardsmith.config.validation import with_shape
from shardsmith.config.values import Precision
from shardsmith.data.tokenizers import ByteTokenizer, Tokenizer, TokenizerChoice, load_tokenizer
from shardsmith.dialects.huggingface.writing import config_json
from shardsmith.errors import InputError
from shardsmith.files import last_lines
from shardsmith.launch import slurm
from shardsmith.launch.launcher import WORKER, Launcher
from shardsmith.launch.status import ALIVE, read_status
from shardsmith.run_folder import RunFolder

log = logging.getLogger(__name__)

_LEAVING_SECONDS = 10  # that a job may stay in the queue after its trainer has ended
_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def _standing(folder: RunFolder) -> dict[str, Any]:
    """What the trainer last said, or else what its Slurm job is doing. `in_queue` is that job's id, until it ends."""
    if not folder.slurm.job.exists() or not shutil.which("squeue"):
        return read_status(folder.status) | {"in_queue": None}
    job = queued_job(folder.slurm) or {}
    said = read_status(folder.status) if folder.status.exists() else {"written_at": 0}
    in_queue = {"in_queue": job["id"] if job["state"] else None}
    if said["written_at"] > folder.slurm.job.stat().st_mtime:
        if said["state"] in ALIVE and said["job"] == job["id"] and job["state"] not in ("RUNNING", "COMPLETING"):
            said |= {"state": "dead", "reason": "its Slurm job has ended"}
        has_just_ended = job["state"] != "PENDING" and time.time() < said["written_at"] + _LEAVING_SECONDS
        if said["state"] in ALIVE or not job["state"] or has_just_ended:
            return said | in_queue
    state = {None: "stopped", "COMPLETING": "stopped", "RUNNING": "starting"}.get(job["state"], "queued")
    doing = {None: "has ended", "RUNNING": "is setting up or tuning"}.get(job["state"], f"is {job['state']}")
    reason = f"Slurm job {job['id']} {doing}; see {folder.slurm.log(job['id'])}"
    return {"state": state, "reason": reason, "host": None, "pid": None, "steps": job["steps"]} | in_queue


def status(run_dir: Path) -> dict[str, Any]:
    folder = RunFolder(run_dir)
    said, lines = _standing(folder), last_lines(folder.metrics)
    computed = [line for line in lines if line["tokens_per_second"]]
    step, is_alive = lines[-1]["step"] if lines else 0, said["state"] in ALIVE
    checkpoint = catalog.chosen_step(folder.checkpoints, None)
    step_seconds = statistics.median(line["step_seconds"] for line in computed) if computed else None
    return {
        **{key: said[key] for key in ("state", "reason", "host", "pid")},
        "alive": is_alive,
        "stopping": is_alive and folder.read_stop_request() is not None,
        "step": step,
        "steps": said["steps"],
        **{key: computed[-1][key] if computed else None for key in ("loss", "tokens_per_second", "mfu")},
        "checkpoint": checkpoint or None,
        "seconds_since_step": time.time() - folder.metrics.stat().st_mtime if lines else None,
        "seconds_left": step_seconds and step_seconds * (said["steps"] - (step if is_alive else checkpoint)),
    }


def stop(run_dir: Path, wait: bool = False) -> dict[str, Any]:
    """Asks a live run to save and end, or cancels its Slurm job if that is not training. Returns its status."""
    folder = RunFolder(run_dir)
    if (said := _standing(folder))["state"] in ALIVE and said["pid"]:
        folder.request_stop("shardsmith stop")
    elif said["in_queue"]:
        slurm.cancel(said["in_queue"])
    else:
        log.info("There is nothing to stop.")
    while wait and ((said := _standing(folder))["state"] in ALIVE or said["in_queue"]):
        time.sleep(2 if said["in_queue"] else 0.2)
    return status(run_dir)


def _tokenizer_of(config: Config, choice: TokenizerChoice | None) -> Tokenizer | None:
    if choice is None and config.data.tokenizer == "bytes":  # which beside indexed data is only the default
        if config.model.vocab == ByteTokenizer.vocab or config.data.eod_id == ByteTokenizer.eod_id:
            return ByteTokenizer()
        log.warning("The run names no tokenizer, so the folder has none. Pass --tokenizer to add the data's.")
        return None
    try:
        tokenizer = load_tokenizer(choice or TokenizerChoice.of(config.data))
    except InputError as error:
        raise InputError(f"{error}\nPass --tokenizer if it has moved.") from None
    if tokenizer.vocab > (config.model.vocab or 0):
        log.warning("The tokenizer has %d ids, and the model only %d.", tokenizer.vocab, config.model.vocab)
    return tokenizer


def export(
    run_dir: Path,
    output: Path,
    step: int | None = None,
    precision: Precision = "fp32",
    tokenizer: TokenizerChoice | None = None,
) -> dict[str, Any]:
    """Writes a checkpoint as a Hugging Face folder, which appears only when it is whole."""
    with Launcher() as launcher:
        return export_with(launcher, run_dir, output, step, precision, tokenizer)


def export_with(
    launcher: Launcher,
    run_dir: Path,
    output: Path,
    step: int | None = None,
    precision: Precision = "fp32",
    choice: TokenizerChoice | None = None,
) -> dict[str, Any]:
    folder, output = RunFolder(run_dir), output.resolve()
    if not (step := catalog.chosen_step(folder.checkpoints, step)):
        raise InputError(f"{run_dir} has no checkpoints folder with one in it. Give the run.dir, and --step to choose.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} is there already. Remove it, or choose another folder.")
    config = with_shape(load_config(folder.config))
    theirs, tokenizer = config_json(config), _tokenizer_of(config, choice)
    end = tokenizer.eod_id if config.data.eod_id is None and tokenizer else config.data.eod_id
    theirs |= {"torch_dtype": _DTYPE_NAMES[precision], "eos_token_id": end}
    theirs["bos_token_id"] = end if tokenizer is None or tokenizer.bos_id is None else tokenizer.bos_id

    (partial := output.with_name(f".{output.name}.{os.getpid()}.partial")).mkdir(parents=True)
    try:
        request = {"checkpoints": str(folder.checkpoints), "step": step, "folder": str(partial), "precision": precision}
        launcher.run(f"{WORKER}:export", request | {"config": config.model_dump(), "model_type": theirs["model_type"]})
        (partial / "config.json").write_text(json.dumps(theirs, indent=2, sort_keys=True))
        if tokenizer:
            tokenizer.save(partial)
        partial.rename(output)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return {"folder": str(output), "step": step, "architecture": theirs["architectures"][0]}
