"""Reports on a run and ends it, for `status` and `stop`. Both work from the run's folder and Slurm's queue.

Two things tell how a run stands: the status file that its trainer writes, and for a submitted run, its job in Slurm's
queue. The job knows more before the trainer has started, and after the job has been queued again.
"""

import logging
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

from shardsmith.checkpoint import catalog
from shardsmith.files import last_lines
from shardsmith.launch import slurm
from shardsmith.run_folder import RunFolder
from shardsmith.supervisor.queueing import queued_job
from shardsmith.supervisor.status import ALIVE, read_status

log = logging.getLogger(__name__)

_LEAVING_SECONDS = 10  # how long a job may stay in the queue after its trainer has ended
_QUEUE_POLL_SECONDS = 2  # each look at the queue is a request to Slurm's controller
_FILE_POLL_SECONDS = 0.2


def status(run_dir: Path) -> dict[str, Any]:
    """Say whether a run is alive, how far it has come, and how long it has left."""
    folder = RunFolder(run_dir)
    standing = _standing(folder)
    is_alive = standing["state"] in ALIVE
    lines = last_lines(folder.metrics)
    step = lines[-1]["step"] if lines else 0
    checkpoint = catalog.chosen_step(folder.checkpoints, None)

    # Only the lines that have a rate of tokens count towards the latest figures and the time that is left.
    computed = [line for line in lines if line["tokens_per_second"]]
    latest = dict.fromkeys(("loss", "tokens_per_second", "mfu"))
    seconds_left = None
    if computed:
        latest = {key: computed[-1][key] for key in latest}
        steps_done = step if is_alive else checkpoint  # a run that has ended would go on from its checkpoint
        step_seconds = statistics.median(line["step_seconds"] for line in computed)
        seconds_left = step_seconds * (standing["steps"] - steps_done)
    return {
        "state": standing["state"],
        "reason": standing["reason"],
        "host": standing["host"],
        "pid": standing["pid"],
        "alive": is_alive,
        "stopping": is_alive and folder.read_stop_request() is not None,
        "step": step,
        "steps": standing["steps"],
        **latest,
        "checkpoint": checkpoint or None,
        "seconds_since_step": time.time() - folder.metrics.stat().st_mtime if lines else None,
        "seconds_left": seconds_left,
    }


def stop(run_dir: Path, wait: bool = False) -> dict[str, Any]:
    """Ask a live run to save and end, or cancel its Slurm job if that is not training. Return the run's status."""
    folder = RunFolder(run_dir)
    standing = _standing(folder)
    if standing["state"] in ALIVE and standing["pid"]:
        folder.request_stop("shardsmith stop")
    elif standing["in_queue"]:
        slurm.cancel(standing["in_queue"])
    else:
        log.info("There is nothing to stop.")
    if wait:
        _wait_until_ended(folder)
    return status(run_dir)


def _wait_until_ended(folder: RunFolder) -> None:
    """Return once a run's trainer has ended and its Slurm job, if any, has left the queue."""
    while True:
        standing = _standing(folder)
        if standing["in_queue"]:
            time.sleep(_QUEUE_POLL_SECONDS)
        elif standing["state"] in ALIVE:
            time.sleep(_FILE_POLL_SECONDS)
        else:
            return


def _standing(folder: RunFolder) -> dict[str, Any]:
    """Return the status that a run's trainer last wrote, or else one that says what its Slurm job is doing.

    The added key `in_queue` is that job's id, until the job ends.
    """
    if not folder.slurm.job.exists() or not shutil.which("squeue"):
        return read_status(folder.status) | {"in_queue": None}
    job = queued_job(folder.slurm) or {}
    standing = _trainer_status(folder, job) or _job_status(folder, job)
    return standing | {"in_queue": job["id"] if job["state"] else None}


def _trainer_status(folder: RunFolder, job: dict[str, Any]) -> dict[str, Any] | None:
    """Return the status that the trainer of a submitted run wrote, or None if its Slurm job has newer news.

    `job` has the `id` and the `state` of that job. The state is Slurm's, such as "PENDING", or None once it has ended.
    """
    if not folder.status.exists():
        return None
    written = read_status(folder.status)
    if written["written_at"] <= folder.slurm.job.stat().st_mtime:  # it is from before the submission
        return None
    if written["state"] in ALIVE and written["job"] == job["id"] and job["state"] not in ("RUNNING", "COMPLETING"):
        written |= {"state": "dead", "reason": "its Slurm job has ended"}
    # A job stays in the queue for a moment after its trainer's last word, and is not then starting anew.
    has_just_ended = job["state"] != "PENDING" and time.time() < written["written_at"] + _LEAVING_SECONDS
    if written["state"] in ALIVE or not job["state"] or has_just_ended:
        return written
    return None


def _job_status(folder: RunFolder, job: dict[str, Any]) -> dict[str, Any]:
    """Make a run's status from the state of its Slurm job, which is None once the job has left the queue."""
    if job["state"] is None:
        state = "stopped"
        activity = "has ended"
    elif job["state"] == "RUNNING":
        state = "starting"
        activity = "is setting up or tuning"
    else:
        state = "stopped" if job["state"] == "COMPLETING" else "queued"
        activity = f"is {job['state']}"
    reason = f"Slurm job {job['id']} {activity}; see {folder.slurm.log(job['id'])}"
    return {"state": state, "reason": reason, "host": None, "pid": None, "steps": job["steps"]}
