"""What a micro batch's forward pass keeps for backward: the bytes that come free when its result is dropped."""

import ctypes
import gc

import torch

from shardsmith.config.settings import Config
from shardsmith.data.samples import open_samples
from shardsmith.devices.accelerator import DTYPES
from shardsmith.model.context import Routing
from shardsmith.training.batches import BatchLoader
from shardsmith.training.rehearsal import rehearsing
from shardsmith.training.trainer import RankTrainer


def kept_bytes(trainer, live_bytes):
    """Over all of this rank's stages. The trainer is of no use afterwards."""
    config, device, spread = trainer.config, trainer.accelerator.device, trainer.model
    loader = BatchLoader(open_samples([], config, "train"), config, spread.mesh, trainer.accelerator)
    totals = torch.zeros(len(spread.shape.all_specs), config.model.experts + 1, device=device, requires_grad=True)
    one = torch.ones((), device=device)
    batch = loader.load(0).weighted(one, routing=Routing(one, totals) if config.model.experts else None)[0]
    stream = spread.layout.stream_tokens(config.data.seq_len), config.model.hidden
    like = {"dtype": DTYPES[config.train.precision], "device": device, "requires_grad": True}

    def forward():
        return [stage.model(torch.zeros(stream, **like) if stage.index else None, batch) for stage in spread.stages]

    results = forward()
    gc.collect()  # what compiling has left
    before = live_bytes()
    del results
    gc.collect()
    return before - live_bytes()


class _HeapInfo(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def _heap_bytes():
    """Mapped and in-use blocks, by glibc's own count. No dispatch mode sees all that Inductor's kernels allocate."""
    (read := ctypes.CDLL(None).mallinfo2).restype = _HeapInfo
    return (info := read()).field4 + info.field7


def kept_on_this_device(request):
    """With the kernels that Inductor really builds, as one rank with no peers."""
    config = Config.model_validate(request["config"])
    with rehearsing(config, request["rank"]) as accelerator:
        (trainer := RankTrainer(config, accelerator)).model.initialize(0)
        return kept_bytes(trainer, _heap_bytes if accelerator.kind == "cpu" else torch.accelerator.memory_allocated)
