"""A step's peak memory on the CPU, by the kernel's own count of resident pages, which misses no allocator or kernel."""

import ctypes
import gc
import re
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_LEAST_MAPPED_BYTES = 2**15
_RESET_PEAK = "5"  # as /proc/self/clear_refs takes it


def return_freed_memory_at_once():
    """Give each tensor pages of its own, so that resident memory follows the tensors. That is too slow to time."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LEAST_MAPPED_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _LEAST_MAPPED_BYTES)


def _status_bytes(field):
    kibibytes = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]
    return int(kibibytes) * 1024


def growth_bytes(step):
    """Run `step`, and return the most that resident memory rose above where it began."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    before = _status_bytes("VmRSS")
    step()
    return _status_bytes("VmHWM") - before
