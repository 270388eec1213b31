"""Times each device and each link by itself, for `calibrate`, so that a slow one can be named."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from shardsmith.devices.accelerator import Accelerator
from shardsmith.planner.peers import ring_rounds
from shardsmith.training.timing import best_seconds, matmul_flops

_TRIES = 3
_ENOUGH_SECONDS = 0.1  # for a message: the size stops growing here, so a slow link does not take minutes
_SMALL_MESSAGES = 20


def _link(peer: int | None, accelerator: Accelerator) -> dict[str, Any]:
    """Time the link to a peer, in both directions at once. A rank with no peer in this round only keeps in step."""
    largest_bytes = 2**24 if accelerator.kind == "cpu" else 2**28
    sent, received = torch.zeros(2, largest_bytes, dtype=torch.uint8, device=accelerator.device)

    def exchange(size: int, times: int) -> None:
        if peer is None:
            return
        for _ in range(times):
            both_ways = [dist.P2POp(dist.irecv, received[:size], peer), dist.P2POp(dist.isend, sent[:size], peer)]
            for transfer in dist.batch_isend_irecv(both_ways):
                transfer.wait()

    latency = best_seconds(partial(exchange, 8, _SMALL_MESSAGES), accelerator, _TRIES) / _SMALL_MESSAGES
    size = 2**16
    slowest_seconds = torch.zeros((), device=accelerator.device)  # of any rank, so that all stop at the same size
    while size < largest_bytes and slowest_seconds < _ENOUGH_SECONDS:
        size *= 4
        seconds = best_seconds(partial(exchange, size, 1), accelerator, _TRIES)
        dist.all_reduce(slowest_seconds.fill_(seconds), dist.ReduceOp.MAX)
    # The latency is taken off, but never more than half of the time, so the result stays above zero.
    transfer_seconds = max(seconds - latency, seconds / 2)
    return {"peer": peer, "latency": latency, "bytes_per_second": size / transfer_seconds}


def measure(accelerator: Accelerator, local_ranks: int) -> dict[str, Any]:
    """Measure this rank's rates, and those of its links to its neighbours in its node and in the neighbouring nodes.

    `flops` is per second, `memory` is in bytes per second, and a link's `latency` is in seconds.
    """
    on_cpu = accelerator.kind == "cpu"
    total, term = torch.zeros(2, 2**22 if on_cpu else 2**27, device=accelerator.device)
    flops = matmul_flops(accelerator, torch.float32 if on_cpu else torch.float16)
    moved_bytes = 3 * total.nbytes  # a sum reads two tensors and writes one
    memory_rate = moved_bytes / best_seconds(lambda: total.add_(term), accelerator, 30)

    node, place = divmod(dist.get_rank(), local_ranks)
    num_nodes = dist.get_world_size() // local_ranks
    # This rank's peer in each round, or None if it sits that round out: first in its own node, and then among the ranks
    # that have its place in the other nodes.
    inside = [node * local_ranks + pairs[place] if place in pairs else None for pairs in ring_rounds(local_ranks)]
    between = [pairs[node] * local_ranks + place if node in pairs else None for pairs in ring_rounds(num_nodes)]
    links = [_link(peer, accelerator) for peer in inside + between]
    return {"flops": flops, "memory": memory_rate, "links": [link for link in links if link["peer"] is not None]}
