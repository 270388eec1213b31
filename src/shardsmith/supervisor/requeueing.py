"""Puts the Slurm job that this process is in back in the queue when it is cut short, without its faulty nodes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from shardsmith.config.settings import AnyConfig
from shardsmith.errors import HostError, RunError, first_line
from shardsmith.launch import sbatch, slurm
from shardsmith.launch.places import place_from_launcher
from shardsmith.run_folder import RunFolder
from shardsmith.signals import StopSignal, leave_at_once, on_stop_signals
from shardsmith.supervisor.restarts import Restarts

log = logging.getLogger(__name__)


def note_faulty_node(config: AnyConfig, fault: HostError) -> bool:
    """Exclude a node from the run's next submission. Return whether the job could be requeued to go on without it."""
    if config.cluster.launcher != "slurm":
        return False
    job = slurm.SlurmJob.own()
    if not job.is_running:
        return False
    folder = RunFolder(Path(config.run.dir)).slurm
    excluded = sbatch.faulty_nodes(folder)
    if fault.host not in excluded:
        if not job.can_do_without([*excluded, fault.host]):
            log.warning("%s is not excluded from the next submission: the partition has too few others.", fault.host)
            return False
        folder.root.mkdir(parents=True, exist_ok=True)
        with folder.faulty_nodes.open("a") as file:
            print(fault.host, "#", first_line(fault), file=file)
        log.warning(
            "%s is excluded from the next submission, until you remove it from %s", fault.host, folder.faulty_nodes
        )
    return job.may_requeue


@contextmanager
def requeued_if_cut_short(config: AnyConfig) -> Iterator[Callable[[str | None], object]]:
    """Requeue the Slurm job if the work inside is ended by a time limit, a preemption or a node's fault.

    This yields a function, which work that returns normally calls with the reason why it stopped early, or with None.
    """
    if config.cluster.launcher != "slurm" or not slurm.current_job_id() or place_from_launcher():
        yield lambda reason: None
        return
    Restarts(config, RunFolder(Path(config.run.dir)))  # making this records how far the run has come
    try:
        with on_stop_signals(leave_at_once):
            yield lambda reason: _requeue_after_stop(config, reason)
    except StopSignal as stop:
        _requeue_after_stop(config, stop.name)
        raise
    except RunError as fault:
        if fault.stopped_by:
            _requeue_after_stop(config, fault.stopped_by)
        elif isinstance(fault, HostError) and note_faulty_node(config, fault):
            _requeue(config, f"the fault of {fault.host}", is_fault=True)
        raise


def _requeue_after_stop(config: AnyConfig, reason: str | None) -> None:
    """Requeue the job if the signal that stopped it came from a preemption or from its time limit.

    SIGUSR1 warns of the time limit. SIGTERM comes with a preemption, at that limit, and from scancel.
    """
    if reason not in ("SIGUSR1", "SIGTERM"):
        return
    job = slurm.SlurmJob.own()
    if job.is_preempted:
        _requeue(config, "its preemption", counts_as_restart=False)
    elif job.is_out_of_time:
        _requeue(config, "its time limit")
    elif job.is_running and reason == "SIGUSR1":
        _requeue(config, reason)


def _requeue(config: AnyConfig, cause: str, *, is_fault: bool = False, counts_as_restart: bool = True) -> None:
    """Put the job back in the queue, unless the kill switch, Slurm or `run.max_restarts` forbids that.

    `cause` ends the sentence "Requeueing job 123 after ...". A preemption is not counted against `run.max_restarts` at
    all. A time limit is counted only if the run has got no further, and a fault (`is_fault`) always is.
    """
    folder = RunFolder(Path(config.run.dir))
    job = slurm.SlurmJob.own()
    if config.run.kill_switch_is_on or not job.may_requeue or not (job.is_running or job.is_out_of_time):
        return
    if counts_as_restart:
        restarts = Restarts(config, folder)
        if not restarts.take(is_fault):
            log.warning("Not requeued: %d restart(s) got the run no further. See run.max_restarts.", restarts.count)
            return
    log.info("Requeueing job %s after %s.", job.id, cause)
    job.requeue(without=sbatch.faulty_nodes(folder.slurm))
