"""Saving in the background: training waits only for the copy to the host.

Each rank writes its own files, and says so in the store where the ranks met. Rank 0 then completes the checkpoint. A
process group would have to be a second one, since it talks while training does, and so need a socket for every rank.

The store is torch.distributed's key-value store. A view is a region of a named tensor, with its live values. Several
ranks may hold the same region, and only the one that owns it writes it.
"""

import itertools
import json
import logging
import math
import os
import pickle
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from shardsmith.checkpoint import catalog
from shardsmith.checkpoint.loading import read_metadata
from shardsmith.checkpoint.regions import RegionSavePlanner
from shardsmith.config.run import RunSettings
from shardsmith.devices.host import to_host
from shardsmith.errors import RunError, describe_os_error
from shardsmith.parallel.shards import NamedView

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.01  # a blocking wait would hold the store's one socket, which NCCL needs too
_STANDBY_POLL_SECONDS = 1.0  # all ranks do this one


class _Save:
    """One save in progress: the host's copy of the regions that this rank owns, and the manifest's contents."""

    def __init__(self, number: int, views: list[NamedView], contents: dict[str, Any]) -> None:
        owned = [view for view in views if view.owned]
        self.number = number  # counts this start's saves, alike on every rank, and begins their keys in the store
        self.contents = contents
        self.step = contents["state"]["step"]
        self.planner = RegionSavePlanner([view.region for view in owned])
        self.planner.set_up_planner({view.region.name: to_host(view.tensor) for view in owned})
        # The arguments of `Saver.retain`, for which rank 0 waits before it deletes old checkpoints. It is cancelled
        # for a save that is to delete none.
        self.retention: Future[tuple[int | None, int]] = Future()
        # What `Saver.wait` returns or raises.
        self.done: Future[str | None] = Future()


class Saver:
    """Writes a run's checkpoints in the background.

    Every rank makes the same calls. One save is in flight at a time.
    """

    def __init__(self, root: Path, run: RunSettings) -> None:
        self._root = root
        self._run = run
        self._rank = dist.get_rank()
        self._num_ranks = dist.get_world_size()
        self._numbers = itertools.count()
        # A launcher that restarts its ranks may keep its store, so each start has its own prefix there.
        start_id = [os.urandom(8).hex()]
        dist.broadcast_object_list(start_id)
        self._store = dist.PrefixStore(f"saves/{start_id[0]}", dist.distributed_c10d._get_default_store())
        self._in_flight: _Save | None = None

    def save(self, views: list[NamedView], contents: dict[str, Any]) -> None:
        """Start saving the views, with `contents` in the manifest.

        A call of `retain` must follow before the next `wait` or `save`, or those never return on rank 0. It is a call
        of its own because only the next step's loss shows whether the saved weights are healthy.
        """
        self.wait()
        self._in_flight = _Save(next(self._numbers), views, contents)
        _in_background(self._write, self._in_flight)

    def retain(self, safe_step: int | None, healthy_step: int) -> None:
        """Let the save in flight end by deleting old checkpoints. The arguments are those of `catalog.remove_old`."""
        if self._in_flight and not self._in_flight.retention.done():
            self._in_flight.retention.set_result((safe_step, healthy_step))

    def wait(self) -> str | None:
        """Wait for the save in flight.

        On rank 0, return the name of a tensor that was not finite, if that kept the save from being made.
        """
        save = self._in_flight
        self._in_flight = None
        return save.done.result() if save else None

    def raise_if_failed(self) -> None:
        """Raise the error of a save that has already failed, without waiting for one that is still running."""
        if self._in_flight and self._in_flight.done.done():
            self.wait()

    @contextmanager
    def standing_by(
        self, views: list[NamedView], contents: dict[str, Any], before: Callable[[], object]
    ) -> Iterator[None]:
        """Save the views if the work inside fails on any rank, calling `before` first.

        This guards work between two steps, so that its failure does not lose the steps since the last checkpoint. The
        rank that fails says so in the store, and raises once rank 0 has ended the save. On every rank a thread watches
        for that and does the saving, since the other ranks may be stuck in a collective.
        """
        self.wait()
        save = _Save(next(self._numbers), views, contents)
        is_over = threading.Event()
        save.retention.cancel()
        failed = f"{save.number}/failed"
        saved = f"{save.number}/saved"

        def watch() -> None:
            while not is_over.wait(_STANDBY_POLL_SECONDS):
                if self._store.check([failed]):
                    before()
                    self._write(save)
                    # Only rank 0 knows that the save has ended. For the others, `failed` is set already.
                    self._store.set(saved if self._rank == 0 else failed, "")
                    return

        _in_background(watch)
        try:
            yield
        except Exception:
            self._store.set(failed, "")
            self._await(saved)
            raise
        finally:
            is_over.set()

    def _write(self, save: _Save) -> None:
        """Write this rank's files and report them in the store. Rank 0 then completes the checkpoint."""
        partial = catalog.partial_folder(self._root, save.step)
        final = catalog.step_folder(self._root, save.step)
        try:
            tensors = save.planner.state_dict.items()
            part = {"not finite": next((name for name, tensor in tensors if not tensor.isfinite().all()), None)}
            del tensors  # writing frees them
            files = _write_part(partial, save.planner, self._rank)
            self._store.set(f"{save.number}/{self._rank}", json.dumps(part | {"files": files}))
            save.done.set_result(self._complete(save, partial, final) if self._rank == 0 else None)
        except Exception as error:
            log.exception("saving failed")
            cause = _why_unwritable(self._root) or error.__context__ or error  # torch.save wraps the system's error
            shutil.rmtree(partial, ignore_errors=True)
            save.done.set_exception(RunError(f"Could not save {final}: {cause}. Older checkpoints are intact."))

    def _complete(self, save: _Save, partial: Path, final: Path) -> str | None:
        """Wait for every rank's files, write the manifest, and give the folder its final name.

        If a tensor is not finite, delete the folder and return that tensor's name. A rank that fails ends the run
        itself, so this wait needs no timeout.
        """
        keys = [f"{save.number}/{rank}" for rank in range(self._num_ranks)]
        parts = [json.loads(self._await(key)) for key in keys]
        for key in keys:
            self._store.delete_key(key)
        if name := next(filter(None, (part["not finite"] for part in parts)), None):
            log.warning("%s is not saved: %s is not finite", final, name)
            shutil.rmtree(partial)
            return str(name)
        files = {name: checksum for part in parts for name, checksum in part["files"].items()}
        catalog.write_manifest(partial, save.contents | {"files": files | _merge_metadata(partial, self._num_ranks)})
        if catalog.is_milestone(save.step, self._run):
            (partial / catalog.MILESTONE).touch()
        _sync_folder(partial)
        partial.rename(final)
        _sync_folder(self._root)  # the new checkpoint must be on the disk before an old one goes
        log.info("saved %s", final)
        if not save.retention.cancelled():
            catalog.remove_old(self._root, self._run, *save.retention.result())
        return None

    def _await(self, key: str) -> bytes:
        """Wait until a key is in the store, and return its value."""
        while not self._store.check([key]):
            time.sleep(_POLL_SECONDS)
        return self._store.get(key)


def _in_background(work: Callable[..., object], *arguments: object) -> None:
    """Run `work` in a daemon thread.

    With any other, a rank 0 that has failed would wait at its exit for ranks that are gone.
    """
    threading.Thread(target=work, args=arguments, name="checkpoint", daemon=True).start()


def _why_unwritable(folder: Path) -> str | None:
    """Try a write to the folder, and describe the system's error, if any. PyTorch's writer loses that error."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            for _ in range(2):  # the first may be cut short without an error
                file.write(bytes(2**20))
            os.fsync(file.fileno())
    except OSError as error:
        return describe_os_error(error)
    return None


def _write_part(folder: Path, planner: RegionSavePlanner, rank: int) -> dict[str, str]:
    """Write a rank's tensors, and metadata that lists only those. Return the checksums of the tensors' files."""
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # 0: the tensors are on the host already
    writer.set_up_storage_writer(rank == 0, rank=rank, use_collectives=False)
    plan = writer.prepare_local_plan(planner.create_local_plan())
    try:
        results = writer.write_data(plan, planner).wait()
    finally:
        planner.state_dict.clear()
    writer.finish(planner.own_metadata(plan), [results])
    names = {result.storage_data.relative_path for result in results}
    return {name: catalog.checksum(folder / name) for name in names}


def _merge_metadata(folder: Path, num_ranks: int) -> dict[str, str]:
    """Merge the ranks' metadata into the one file that a checkpoint has. Return that file's name and checksum."""
    whole = read_metadata(folder / "__0.metadata")
    for rank in range(1, num_ranks):
        part = read_metadata(folder / f"__{rank}.metadata")
        whole.storage_data |= part.storage_data
        for name, tensor in part.state_dict_metadata.items():
            if (known := whole.state_dict_metadata.setdefault(name, tensor)) is not tensor:
                known.chunks += tensor.chunks  # type: ignore[union-attr]
    for name, tensor in whole.state_dict_metadata.items():
        assert isinstance(tensor, dcp.TensorStorageMetadata)
        assert sum(math.prod(chunk.sizes) for chunk in tensor.chunks) == math.prod(tensor.size), f"{name} is not whole"
    whole.storage_meta = None  # it holds the name `.partial-N`, which the folder is about to lose
    path = folder / ".metadata"
    with path.open("wb") as file:
        pickle.dump(whole, file)
        file.flush()
        os.fsync(file.fileno())
    for rank in range(num_ranks):
        (folder / f"__{rank}.metadata").unlink()
    return {path.name: catalog.checksum(path)}


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
