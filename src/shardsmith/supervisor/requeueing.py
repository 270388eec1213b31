"""Inside a Slurm job: putting it back in the queue when it is cut short, and without its faulty nodes."""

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
    """Returns whether the job could wait for other nodes, and go on without this one."""
    if config.cluster.launcher != "slurm" or not (job := slurm.Job.own()).is_running:
        return False
    folder = RunFolder(Path(config.run.dir)).slurm
    if fault.host not in (known := sbatch.faulty_nodes(folder)):
        if not job.can_do_without([*known, fault.host]):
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
    """The work tells the function that it is given why it stopped early, if it did."""
    if config.cluster.launcher != "slurm" or not slurm.current_job_id() or place_from_launcher():
        yield lambda _: None
        return
    Restarts(config, RunFolder(Path(config.run.dir)))  # which notes how far the run has come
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
    """SIGUSR1 warns of the time limit. SIGTERM comes with a preemption, at that limit, and from scancel."""
    if reason in ("SIGUSR1", "SIGTERM"):
        job = slurm.Job.own()
        if job.is_preempted:
            _requeue(config, "its preemption", is_fault=None)
        elif job.is_out_of_time or (job.is_running and reason == "SIGUSR1"):
            _requeue(config, "its time limit" if job.is_out_of_time else reason, is_fault=False)


def _requeue(config: AnyConfig, cause: str, is_fault: bool | None) -> None:
    """With `is_fault` None, it does not count as a restart."""
    folder, job = RunFolder(Path(config.run.dir)), slurm.Job.own()
    if config.run.kill_switch_is_on or not job.may_requeue or not (job.is_running or job.is_out_of_time):
        return
    if is_fault is not None and not (restarts := Restarts(config, folder)).take(is_fault):
        log.warning("Not requeued: %d restart(s) got the run no further. See run.max_restarts.", restarts.count)
        return
    log.info("Requeueing job %s after %s.", job.id, cause)
    job.requeue(without=sbatch.faulty_nodes(folder.slurm))
