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

# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_C_INT = 2**31 - 1

# Room beyond the tensors' cap for a fragmented heap, thread stacks and the kernels' scratch space. Both are guesses.
_HEAP_SLACK_FACTOR = 2
_FIXED_SLACK_BYTES = 2**29

_STATM_DATA_FIELD = 5  # in /proc/self/statm: the pages of data and stack


def num_cores() -> int:
    """Count the cores that this process may run on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def keep_freed_memory(largest_bytes: int = 2**30) -> None:
    """Make glibc reuse the memory of freed tensors of up to `largest_bytes`.

    By default glibc returns each large tensor to the kernel, and the next one pays for fresh pages.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, largest_bytes)
        libc.mallopt(_M_TRIM_THRESHOLD, _MAX_C_INT)


def stop_threads_preempting() -> None:
    """Ask the scheduler not to let this process's threads preempt others when they wake up.

    gloo's network thread spins on a lock, so it must not wake up by preempting the thread that holds that lock.
    Where ranks fill the cores, this halves the latency of a small collective. Threads started later inherit it.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may forbid it, and only speed depends on it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def limit_growth(limit_bytes: int) -> None:
    """Make the system refuse memory well past `limit_bytes`, as a backstop for steps whose tensors are not counted."""
    if sys.platform == "linux":
        statm_fields = Path("/proc/self/statm").read_text().split()
        used_bytes = int(statm_fields[_STATM_DATA_FIELD]) * resource.getpagesize()
        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        soft_limit = used_bytes + _HEAP_SLACK_FACTOR * limit_bytes + _FIXED_SLACK_BYTES
        if hard_limit != resource.RLIM_INFINITY:
            soft_limit = min(soft_limit, hard_limit)
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))


def peak_resident_bytes() -> int:
    """Return the most physical memory that this process has had."""
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


@cache
def multiplies_natively(dtype: torch.dtype) -> bool:
    """Tell whether the processor has matrix instructions for `dtype`. Emulation is several times slower than fp32."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    if dtype == torch.float16:
        return torch.cpu._is_amx_fp16_supported()
    return True
