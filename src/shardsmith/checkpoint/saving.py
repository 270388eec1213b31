"""Saving in the background: training waits only for the copy to the host."""

import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from shardsmith.checkpoint import catalog
from shardsmith.checkpoint.regions import RegionSavePlanner
from shardsmith.config.run import RunSettings
from shardsmith.errors import RunError
from shardsmith.parallel.shards import NamedView

log = logging.getLogger(__name__)


class Saver:
    """Every rank makes the same calls. One save is in flight at a time."""

    def __init__(self, root: Path, run: RunSettings, identity: dict[str, Any]) -> None:
        self._root, self._run, self._identity = root, run, identity
        self._group = dist.new_group(backend="gloo")  # its own, since it talks while training does
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._in_flight: Future[None] | None = None

    def save(self, views: list[NamedView], scalars: dict[str, Any], safe_step: int | None) -> None:
        """`safe_step` is for `catalog.remove_old`."""
        self.wait()
        owned = [view for view in views if view.owned]
        copies = {view.region.name: view.tensor.to("cpu", copy=True) for view in owned}
        planner = RegionSavePlanner([view.region for view in owned])
        self._in_flight = self._thread.submit(self._write, copies, planner, scalars, safe_step)

    def wait(self) -> None:
        if self._in_flight is not None:
            self._in_flight.result()
            self._in_flight = None

    def raise_if_failed(self) -> None:
        if self._in_flight is not None and self._in_flight.done():
            self.wait()

    def _write(
        self, tensors: dict[str, Tensor], planner: RegionSavePlanner, scalars: dict[str, Any], safe_step: int | None
    ) -> None:
        partial, final = (path(self._root, scalars["step"]) for path in (catalog.partial_folder, catalog.step_folder))
        try:
            writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)  # 0: the tensors are on the host already
            dcp.save(tensors, storage_writer=writer, planner=planner, process_group=self._group)
        except dcp.CheckpointException as failure:
            cause, _ = next(iter(failure.failures.values()))
            raise RunError(
                f"Could not save {final}: {cause.__context__ or cause}. Older checkpoints are intact."
            ) from cause
        finally:
            tensors.clear()

        rank = dist.get_rank()
        own_files = [*partial.glob(f"__{rank}_*.distcp"), *([partial / ".metadata"] if rank == 0 else [])]
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, {path.name: catalog.checksum(path) for path in own_files}, self._group)
        if rank == 0:
            files = {name: checksum for of_rank in gathered for name, checksum in of_rank.items()}
            catalog.write_manifest(partial, {"state": scalars, "identity": self._identity, "files": files})
            _sync_folder(partial)
            partial.rename(final)
            _sync_folder(self._root)  # the new checkpoint must be on the disk before an old one goes
            catalog.remove_old(self._root, self._run, safe_step)
            log.info("saved %s", final)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
