"""Timing a piece of work on a device, with all the ranks there are doing it at once."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from shardsmith.devices.accelerator import Accelerator
from shardsmith.model.kernels.matmul import matmul

Work = Callable[[], object]


def own_seconds(work: Work, accelerator: Accelerator) -> float:
    """Time some work on this rank. All ranks start it together."""
    if dist.is_initialized():
        dist.barrier()
    started = time.perf_counter()
    work()
    accelerator.synchronize()
    return time.perf_counter() - started


def best_seconds(work: Work, accelerator: Accelerator, tries: int) -> float:
    """Return the shortest time of some tries, and of one more that warms up."""
    return min(own_seconds(work, accelerator) for _ in range(tries + 1))


def matmul_flops(accelerator: Accelerator, dtype: torch.dtype) -> float:
    """Measure the best FLOPs per second of a large matmul on this rank's device."""
    side = 768 if accelerator.kind == "cpu" else 8192
    square = torch.randn(side, side, device=accelerator.device).to(dtype)
    return 2 * side**3 / best_seconds(lambda: matmul(square, square.T), accelerator, 12)
