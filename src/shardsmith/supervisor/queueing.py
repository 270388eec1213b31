"""Submitting a command to Slurm, and finding its job in the queue."""

import json
import logging
import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardsmith.config.cluster import ClusterSettings
from shardsmith.config.native import to_yaml
from shardsmith.config.secrets import (
    References,
    Secrets,
    all_secrets,
    as_shell,
    find_secrets,
    marked,
    refuse_secrets_in,
    sbatch_option,
    secrets_of,
    typed_secrets,
    with_marks,
    without_secrets,
    words_with_marks,
)
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.data.listing import match_paths
from shardsmith.data.sources import check_files
from shardsmith.errors import InputError, RunError
from shardsmith.files import write_atomically
from shardsmith.launch import sbatch, slurm
from shardsmith.locks import hold_folder
from shardsmith.planner.choice import choose_layout
from shardsmith.planner.hardware import built_in, load_hardware
from shardsmith.planner.predictor import Predictor
from shardsmith.resolve.data import warn_of_unused_vocabulary
from shardsmith.resolve.parents import owning_its_start_early
from shardsmith.resolve.resuming import check_can_resume
from shardsmith.resolve.saved import filled_in
from shardsmith.run_folder import RunFolder, SlurmFolder
from shardsmith.trainers.registry import setting_of, trainer_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    script: str  # its text
    job_id: str | None = None  # None after a dry run
    log: str | None = None  # where the job's output goes


def queued_job(folder: SlurmFolder) -> dict[str, Any] | None:
    """The job that was last submitted for this run, with its `state`, which is None once it has left the queue."""
    if not folder.job.exists():
        return None
    job = json.loads(folder.job.read_bytes())
    return dict(job, state=slurm.state_in_queue(job["id"], str(folder.script)))  # a copied run has no job


def submit(
    config: AnyConfig, command: str = "train", *flags: str, dry_run: bool = False, sources: Sequence[str] | None = None
) -> Submission:
    """Queues `shardsmith COMMAND CONFIG FLAGS` with Slurm. The job reads a copy of the config as it is now, or else
    `sources`, which keep what a foreign file has beyond it.
    """
    folder = RunFolder(Path(config.run.dir)).slurm
    config = filled_in(config, _step_in(flags)).updated(run={"started_in": str(Path.cwd())})
    if not dry_run:
        config.run.obey_kill_switch()
        _check_before_queueing(config, [command, *flags])
    secrets = find_secrets(config.backend.env, config.backend.setup) | typed_secrets(config.model_dump())
    words = (
        [command, *flags, *sources]
        if sources and "--" in sources
        else [command, *(sources or [str(folder.config)]), *flags]
    )
    hidden = secrets_of(config)
    exported = {name: value for value, name in [*hidden.items(), *secrets.items()]}  # which the files leave out
    words = words_with_marks(words, hidden)
    cluster = _for_a_script(config.cluster, config._references, secrets, hidden)
    owning = owning_its_start_early(config) if {"train", "--train"} & {command, *flags} else None
    return _submit(cluster, folder, words, to_yaml(config), dry_run, exported, config.train.steps, owning)


def _step_in(words: Sequence[str]) -> int | None:
    found = re.search(r"--step[= ](\d+)", " ".join(words))
    return int(found[1]) if found else None


def _for_a_script(cluster: ClusterSettings, references: References, typed: Secrets, hidden: Secrets) -> ClusterSettings:
    """The job inherits our environment, so the script can refer to it. `hidden` are all known secrets."""
    setup = [as_shell(with_marks(marked("cluster.setup", line, references, typed), hidden)) for line in cluster.setup]
    options = [sbatch_option(f" {option}", hidden)[1:] for option in cluster.slurm.options]
    refuse_secrets_in(" ".join(options), hidden, "cluster.slurm.options, in the job's script,")
    return cluster.model_copy(update={"setup": setup, "slurm": cluster.slurm.model_copy(update={"options": options})})


def _check_before_queueing(config: AnyConfig, words: Sequence[str]) -> None:
    """What can be found wrong now should not cost a wait in the queue."""
    if not (trainer := trainer_of(config)).is_ours and config.backend.entrypoint:
        trainer.check_can_start(config)
    elif isinstance(config, Config):
        matches = match_paths(config.data)
        if any(match.texts for match in matches):
            warn_of_unused_vocabulary(config)
        if trainer.is_ours:
            check_files(matches, config.data)
        if trainer.is_ours and {"train", "--train"} & {*words}:
            check_can_resume(config, _step_in(words), "--allow-changes" in words)
        if config.cluster.devices_per_node and config.model.vocab and config.layout.model_dump(exclude_none=True):
            choose_layout(config, Predictor(setting_of(config, built_in("a100-80gb"))))  # any hardware has its rules


def submit_calibration(cluster: ClusterSettings, references: References, flags: list[str], dry_run: bool) -> Submission:
    if cluster.launcher != "slurm":
        raise InputError("Only Slurm has a script for --dry-run to print. Pass cluster.launcher=slurm.")
    folder = RunFolder(Path("runs/calibrate")).slurm
    secrets = typed_secrets(values := {"cluster": cluster.model_dump(mode="json")})
    hidden = all_secrets(values, references)
    exported = {name: value for value, name in [*hidden.items(), *secrets.items()]}
    text = to_yaml(without_secrets(values, references))
    words = ["calibrate", str(folder.config), *flags]
    return _submit(_for_a_script(cluster, references, secrets, hidden), folder, words, text, dry_run, exported)


def _submit(
    cluster: ClusterSettings,
    folder: SlurmFolder,
    words: list[str],
    config_text: str,
    dry_run: bool,
    env: dict[str, str],
    steps: int = 1,
    owning: AbstractContextManager[None] | None = None,
) -> Submission:
    """`owning` is entered for the submission itself, once it is clear that the run has no other job."""
    kind = load_hardware(cluster.hardware).device if cluster.device == "auto" and cluster.hardware else cluster.device
    script = sbatch.script_text(cluster, folder, kind == "cuda", [sys.executable, "-m", "shardsmith", *words])
    if kind != "cpu" and not re.search(r"^#SBATCH (--gres|--gpus|-G)", script, re.MULTILINE):
        log.warning("The job asks for no GPUs. If it should, set cluster.device=cuda and cluster.devices_per_node.")
    if dry_run:
        return Submission(script)
    with hold_folder(folder.root, "submission"):
        if (job := queued_job(folder)) and job["state"]:
            remedy = f"Wait for it, or end it with `shardsmith stop {folder.root.parent}`."
            raise InputError(f"Job {job['id']} of this run is still in the queue ({job['state']}). {remedy}")
        write_atomically(folder.config, config_text)
        write_atomically(folder.script, script)
        with owning or nullcontext():
            job_id = _sbatch(folder, env)
        write_atomically(folder.job, json.dumps({"id": job_id, "steps": steps}))
    return Submission(script, job_id, str(folder.log(job_id)))


def _sbatch(folder: SlurmFolder, env: dict[str, str]) -> str:
    try:
        return slurm.submit(folder.script, env)
    except RunError as refusal:
        excluding = f" It excludes the nodes of {folder.faulty_nodes}." if sbatch.faulty_nodes(folder) else ""
        raise InputError(f"{refusal}\nThe script is {folder.script}.{excluding}") from None
