"""How a process becomes a rank: it reads its place from the environment, takes a device and joins the others."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from shardsmith.devices.accelerator import Accelerator, claim


@contextmanager
def joined(device_kind: str) -> Iterator[Accelerator]:
    """Takes torchrun's variables, which the local launcher sets too."""
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    accelerator = claim(device_kind, int(os.environ.get("LOCAL_RANK", 0)), local_ranks)
    path = os.environ.get("SHARDSMITH_RENDEZVOUS_FILE")
    store = dist.FileStore(path, world_size) if path else None
    dist.init_process_group(accelerator.backend, store=store, rank=rank, world_size=world_size)
    yield accelerator
    # Not after a failure: closing the connections first would let the other ranks' errors overtake the real one.
    dist.barrier()
    dist.destroy_process_group()


def host_group(accelerator: Accelerator) -> dist.ProcessGroup:
    """All ranks, for tensors on the host."""
    group = dist.group.WORLD if accelerator.kind == "cpu" else dist.new_group(backend="gloo")
    assert isinstance(group, dist.ProcessGroup)
    return group
