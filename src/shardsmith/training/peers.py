"""Times each device and each link by itself, for `calibrate`, so that a slow one can be named."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shardsmith.devices.accelerator import Accelerator
from shardsmith.model.kernels.matmul import matmul
from shardsmith.planner.peers import ring_rounds

_TRIES = 3
_ENOUGH_SECONDS = 0.1  # for a message: the size stops growing here, so a slow link does not take minutes
_SMALL_MESSAGES = 20


def _best_seconds(work: Callable[[], object], accelerator: Accelerator, tries: int = _TRIES) -> float:
    """The first try also warms up."""
    seconds = []
    for _ in range(tries + 1):
        dist.barrier()
        started = time.perf_counter()
        work()
        accelerator.synchronize()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _link(peer: int | None, accelerator: Accelerator) -> dict[str, Any]:
    """Both ways at once. Ranks with no peer in this round only keep in step."""
    largest = 2**24 if accelerator.kind == "cpu" else 2**28
    sent, received = torch.zeros(2, largest, dtype=torch.uint8, device=accelerator.device)

    def exchange(size: int, times: int = 1) -> None:
        for _ in range(times if peer is not None else 0):
            both = [dist.P2POp(dist.irecv, received[:size], peer), dist.P2POp(dist.isend, sent[:size], peer)]
            for transfer in dist.batch_isend_irecv(both):
                transfer.wait()

    latency = _best_seconds(lambda: exchange(8, _SMALL_MESSAGES), accelerator) / _SMALL_MESSAGES
    size, slowest = 2**16, torch.zeros((), device=accelerator.device)
    while size < largest and slowest < _ENOUGH_SECONDS:
        size *= 4
        seconds = _best_seconds(lambda: exchange(size), accelerator)  # noqa: B023
        dist.all_reduce(slowest.fill_(seconds), dist.ReduceOp.MAX)
    return {"peer": peer, "latency": latency, "bytes_per_second": size / max(seconds - latency, seconds / 2)}


def measure(accelerator: Accelerator, local_ranks: int) -> dict[str, Any]:
    """This rank's rates, and those of its links to its neighbours in its node and in the neighbouring nodes."""
    on_cpu, (node, place) = accelerator.kind == "cpu", divmod(dist.get_rank(), local_ranks)
    side, dtype = (384, torch.float32) if on_cpu else (8192, torch.float16)
    square = torch.randn(side, side, device=accelerator.device).to(dtype)
    total, term = torch.zeros(2, 2**22 if on_cpu else 2**27, device=accelerator.device)
    rates = {
        "flops": 2 * side**3 / _best_seconds(lambda: matmul(square, square.T), accelerator, 30),
        "memory": 3 * total.nbytes / _best_seconds(lambda: total.add_(term), accelerator, 30),
    }
    inside = [node * local_ranks + pairs[place] if place in pairs else None for pairs in ring_rounds(local_ranks)]
    nodes = dist.get_world_size() // local_ranks
    between = [pairs[node] * local_ranks + place if node in pairs else None for pairs in ring_rounds(nodes)]
    links = [_link(peer, accelerator) for peer in inside + between]
    return rates | {"links": [link for link in links if link["peer"] is not None]}
