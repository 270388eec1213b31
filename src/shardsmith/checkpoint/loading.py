"""Loading into any layout: only after every file has matched its checksum, and without running code from one."""

import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from shardsmith.checkpoint import catalog
from shardsmith.checkpoint.regions import RegionLoadPlanner
from shardsmith.errors import InputError, in_one_line
from shardsmith.parallel.shards import NamedView

# All that the metadata of a checkpoint of fp32 tensors refers to.
_ALLOWED = {
    "torch": {"Size", "float32"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _MetadataUnpickler(pickle.Unpickler):
    """An unpickler that builds only the classes that a checkpoint's metadata needs."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":  # its module moves between Python releases
            return PurePosixPath
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


def read_metadata(path: Path) -> Metadata:
    with path.open("rb") as file:
        return _MetadataUnpickler(file).load()


class _Reader(dcp.FileSystemReader):
    """A reader that accepts only tensors, from files whose checksums were checked.

    PyTorch's reader would unpickle the metadata freely, and also any value that is not a tensor.
    """

    def __init__(self, folder: Path, checked_files: set[str]) -> None:
        super().__init__(folder)
        try:
            self._metadata = read_metadata(folder / ".metadata")
            only_tensors = all(
                type(item) is TensorStorageMetadata for item in self._metadata.state_dict_metadata.values()
            )
            files = {".metadata", *(item.relative_path for item in self._metadata.storage_data.values())}
        except Exception as error:  # a bad pickle can raise anything
            raise catalog.damaged(folder, f".metadata was refused: {error}", _file_faults) from None
        if not only_tensors or not files <= checked_files:
            raise catalog.damaged(
                folder, ".metadata lists something other than this checkpoint's tensors", _file_faults
            )

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._metadata


def _gathered(faults: list[str]) -> list[str]:
    """Return the first fault of each rank, on all ranks."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, faults[:1])
    return [fault for of_rank in gathered for fault in of_rank]


def _file_faults(folder: Path, checksums: dict[str, str]) -> list[str]:
    """Check a checkpoint's files, which the ranks share out, and return the faults on all ranks."""
    return _gathered(catalog.file_faults(folder, checksums, slice(dist.get_rank(), None, dist.get_world_size())))


def _raise_if(folder: Path, faults: list[str]) -> None:
    if faults:
        raise catalog.damaged(folder, faults[0], _file_faults)


class Checkpoint:
    """A checkpoint whose files have been checked. Every rank opens it, and then fills its own views."""

    def __init__(self, root: Path, step: int) -> None:
        self._folder = catalog.step_folder(root, step)
        self.manifest = catalog.read_manifest(self._folder)
        _raise_if(self._folder, _file_faults(self._folder, self.manifest["files"]))
        self._reader = _Reader(self._folder, set(self.manifest["files"]))
        self._faults: list[str] = []  # of this rank's reads

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Return the shape of a stored tensor."""
        stored = self._reader.read_metadata().state_dict_metadata[name]
        assert isinstance(stored, TensorStorageMetadata)
        return tuple(stored.size)

    def fill(self, views: list[NamedView]) -> None:
        """Copy the stored values into this rank's views. All ranks call this together."""
        self.check_shapes(views)
        self.read(views)
        self.check_reads()

    def read(self, views: list[NamedView]) -> None:
        """Copy the stored values into views, without the other ranks. A failure is kept for `check_reads`.

        Each rank plans its own reads. `dcp.load` would send them all to rank 0, over a connection from each.
        """
        planner = RegionLoadPlanner([view.region for view in views])
        metadata = self._reader.read_metadata()
        planner.set_up_planner({view.region.name: view.tensor for view in views}, metadata)
        self._reader.set_up_storage_reader(metadata, is_coordinator=False)
        try:
            self._reader.read_data(planner.create_local_plan(), planner).wait()
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a bad file can raise anything
            self._faults.append(in_one_line(error))

    def check_reads(self) -> None:
        """Raise on all ranks if a read has failed on any."""
        _raise_if(self._folder, _gathered(self._faults))

    def check_shapes(self, views: list[NamedView]) -> None:
        """Refuse tensors that a plug-in now builds in another way, which no comparison of settings would show."""
        if not self.manifest["identity"]["recipe"].get("run.plugin_digests"):
            return
        metadata = self._reader.read_metadata()
        misfits = []
        for region in (view.region for view in views):
            stored = metadata.state_dict_metadata.get(region.name)
            if not isinstance(stored, TensorStorageMetadata):
                misfits.append(f"it lacks {region.name}, which a plug-in now has.")
            elif stored.size != region.shape:
                misfits.append(
                    f"{region.name} has the shape {tuple(stored.size)} in it, and now has {region.shape}. If that is a "
                    "buffer that follows the sequence's length, register it with persistent=False."
                )
        if misfits := _gathered(misfits):
            raise InputError(f"{self._folder} does not fit this model: {misfits[0]}")
