"""How a process becomes a rank: it reads its place from the environment, takes a device and joins the others."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from shardsmith.devices.accelerator import Accelerator, claim
from shardsmith.devices.host import to_host


def _store(rank: int, world_size: int, timeout: timedelta) -> dist.Store | None:
    """Open the store where our own launcher has the ranks meet. None leaves that to torchrun's variables."""
    if path := os.environ.get("SHARDSMITH_RENDEZVOUS_FILE"):
        return dist.FileStore(path, world_size)
    if "SHARDSMITH_RENDEZVOUS_SOCKET" not in os.environ:
        return None
    # Rank 0 serves the store, on a socket that is already open. The variable has that socket's file descriptor.
    listening = int(os.environ.pop("SHARDSMITH_RENDEZVOUS_SOCKET")) if rank == 0 else None
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    return dist.TCPStore(address, port, world_size, rank == 0, timeout, master_listen_fd=listening)


@contextmanager
def joined(
    device_kind: str, timeout: timedelta = dist.default_pg_timeout, stays: bool = False
) -> Iterator[Accelerator]:
    """Join the other ranks by torchrun's variables, which every launcher sets. With `stays`, they remain joined."""
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    accelerator = claim(device_kind, int(os.environ.get("LOCAL_RANK", 0)), local_ranks)
    if not dist.is_initialized():
        store = _store(rank, world_size, timeout)
        dist.init_process_group(accelerator.backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    with accelerator.watched():
        yield accelerator
        # Not after a failure: closing the connections first would let the other ranks' errors overtake the real one.
        dist.barrier()
    if not stays:
        dist.destroy_process_group()


def leads() -> bool:
    """Whether this process writes the run's files: the first that was launched, whichever rank it plays."""
    return os.environ["RANK"] == "0"


def largest(values: list[int], accelerator: Accelerator) -> list[int]:
    """Return each value's maximum over all ranks.

    It goes by the devices, since a group of hosts would need a socket for every rank.
    """
    tensor = accelerator.upload(torch.tensor(values))
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return to_host(tensor).tolist()


def first_of_any(messages: list[str]) -> str:
    """Return the first message of the first rank that has any. At least one must."""
    gathered = [messages[:1]] * dist.get_world_size()
    dist.all_gather_object(gathered, messages[:1])
    return next(message for of_rank in gathered for message in of_rank)
