"""Writes a checkpoint's weights as Hugging Face's files, holding only one file's tensors in memory at a time."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from shardsmith.architecture.shape import Shape
from shardsmith.checkpoint.averaging import Average
from shardsmith.checkpoint.huggingface_names import Stored, stored_tensors
from shardsmith.parallel.shards import NamedView

FILE_BYTES = 2 * 10**9


def _in_files(tensors: list[Stored], element_bytes: int) -> list[list[Stored]]:
    """Group the tensors, in order, into files of at most `FILE_BYTES`. A larger tensor gets a file to itself."""
    files: list[list[Stored]] = []
    room = 0
    for stored in tensors:
        if (size := math.prod(stored.shape) * element_bytes) > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(stored)
        room -= size
    return files


def _read(weights: Average, tensors: list[Stored], dtype: torch.dtype) -> dict[str, Tensor]:
    """Read one file's tensors from the checkpoints, under their Hugging Face names."""
    # State that is not a trained weight, such as the experts' balancing bias, stays in fp32.
    parts = {
        part.name: torch.empty(part.shape, dtype=torch.float32 if part.spec.is_state else dtype)
        for stored in tensors
        for part in stored.parts
    }
    regions = (part for stored in tensors for part in stored.parts)
    views = []
    for region in regions:
        in_checkpoint = region._replace(name=f"weights/{region.name}")
        views.append(NamedView(region=in_checkpoint, tensor=parts[region.name], owned=True))
    weights.fill(views)
    views.clear()  # so that each part is freed as soon as it has been joined
    return {stored.name: stored.join([parts.pop(part.name) for part in stored.parts]) for stored in tensors}


def export_weights(weights: Average, model_type: str, shape: Shape, dtype: torch.dtype, folder: Path) -> None:
    """Write the weights to `folder` as safetensors, with an index if they take several files."""
    files = _in_files(list(stored_tensors(model_type, shape)), dtype.itemsize)
    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(files, 1):
        name = "model.safetensors" if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        save_file(_read(weights, tensors, dtype), folder / name, {"format": "pt"})
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # it comes readable by its owner alone
        weight_map |= dict.fromkeys((stored.name for stored in tensors), name)
    if len(files) > 1:
        size = sum(math.prod(stored.shape) for tensors in files for stored in tensors) * dtype.itemsize
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
