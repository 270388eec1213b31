"""What training on the CPU needs from the operating system and the processor."""

import contextlib
import ctypes
import os
import platform
import resource
import sys
from functools import cache
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# Room beyond the tensors' cap for a fragmented heap, thread stacks and the kernels' scratch space. A guess.
_HEAP_SLACK, _FIXED_SLACK_BYTES = 2, 2**29


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def keep_freed_memory(largest_bytes: int = 2**30) -> None:
    """By default glibc returns each large tensor to the kernel, and the next one pays for fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, largest_bytes)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def stop_threads_preempting() -> None:
    """gloo's network thread spins on a lock, so it must not wake up by preempting the thread that holds it.

    Where ranks fill the cores, this halves the latency of a small collective. Threads started later inherit it.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may forbid it, and only speed depends on it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def limit_growth(limit_bytes: int) -> None:
    """A backstop for the steps whose tensors are not counted: the system refuses memory well past the cap."""
    if sys.platform == "linux":
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        soft = used + _HEAP_SLACK * limit_bytes + _FIXED_SLACK_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard))


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@cache
def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether the processor has matrix instructions for `dtype`. Emulation is several times slower than fp32."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    if dtype == torch.float16:
        return torch.cpu._is_amx_fp16_supported()
    return True
