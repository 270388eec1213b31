"""How a rank notices that it has hung. It says what it is about to do and how long that may take, and a thread watches.

The thread also counts its own ticks in a `Pulse` that another process can read, since a frozen rank notices nothing.
Time counts only while the watcher runs, so a job that a queue suspends has not hung.

A rank is stuck by itself only if it is neither in a place where ranks wait, nor has work queued on its device. With
work queued, any line that calls the device may be waiting for a collective, and so for another rank.
"""

import ctypes
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

TICK_SECONDS = 0.25
_LINGER_SECONDS = 2  # so that the other ranks say where they stand before they lose this one
_DEVICE_BUSY_SECONDS = 4 * TICK_SECONDS  # a device that has not been seen idle for this long has work queued
_STDERR = 2
# A rank whose innermost frame is in one of these files is waiting for the other ranks, or for its device.
_WAITING_PATHS = ("/torch/", "/parallel/collectives.py", "/devices/host.py", "/threading.py")


class Pulse(ctypes.Structure):
    """A rank's signs of life, laid out so that they can be kept in memory that its fork server shares."""

    _fields_ = (
        ("ticks", ctypes.c_uint64),  # how often the watching thread has looked at the rank
        ("max_silent_seconds", ctypes.c_double),  # how long `ticks` may stand still; 0 means for ever
        ("stuck_seconds", ctypes.c_double),  # how long the rank has been on one line, and not waiting for others
    )


@dataclass
class _Expectation:
    """What a rank has said that it is about to do, and how long that may take."""

    doing: str  # as the report of a hang names it, such as "saving step 100"
    max_seconds: float  # how long the work may take
    max_silent_seconds: float  # how long the watching thread itself may go without a tick
    spent_seconds: float = 0  # counted in ticks, and not by the clock


_expectation: _Expectation | None = None
_device_idle_at: float | None = None  # when the device was last seen idle; None if it has no queue of work


def expect(doing: str, seconds: float, max_silent_seconds: float) -> None:
    """Announce what this rank does next. It has hung unless it calls `expect` again within `seconds`.

    It is frozen if, meanwhile, its watching thread does not tick for `max_silent_seconds`.
    """
    global _expectation
    _expectation = _Expectation(doing=doing, max_seconds=seconds, max_silent_seconds=max_silent_seconds)


@contextmanager
def watching_device(is_idle: Callable[[], bool]) -> Iterator[None]:
    """Keep noting when the device was last idle. A separate thread asks, since a stuck driver may never answer."""
    global _device_idle_at
    done = threading.Event()
    _device_idle_at = 0

    def watch() -> None:
        global _device_idle_at
        with suppress(RuntimeError):  # a device's fault is for the rank itself to report
            while not done.wait(TICK_SECONDS):
                if is_idle():
                    _device_idle_at = time.monotonic()

    threading.Thread(target=watch, name="device watch", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _is_waiting(frame: FrameType) -> bool:
    """Tell whether a rank with this innermost frame may be waiting for another rank, or for its device."""
    is_device_busy = _device_idle_at is not None and time.monotonic() > _device_idle_at + _DEVICE_BUSY_SECONDS
    return is_device_busy or any(path in frame.f_code.co_filename for path in _WAITING_PATHS)


def _describe_hang(overdue: _Expectation, innermost: FrameType) -> dict[str, Any]:
    """Build the report of a missed deadline. It names the innermost line of Shardsmith's code, if there is one."""
    frames = traceback.extract_stack(innermost)
    package_folder = str(Path(__file__).parent)
    package_frames = [frame for frame in frames if frame.filename.startswith(package_folder)]
    frame = (package_frames or frames)[-1]
    return {
        "kind": "waiting" if _is_waiting(innermost) else "hung",
        "message": f"{overdue.doing} took more than {overdue.max_seconds:.3g} s",
        "where": f"{frame.name} ({Path(frame.filename).name}, line {frame.lineno})",
    }


@contextmanager
def watching(report: Callable[[dict[str, Any]], object], pulse: Pulse | None = None) -> Iterator[None]:
    """Watch the calling thread. If it hangs, call `report`, print every thread's stack, and end the process.

    Nothing is watched until the first call of `expect`. `pulse` is shared with the fork server that started this rank,
    which uses it to notice a frozen rank. Without one, only this process's own thread watches.
    """
    global _expectation, _device_idle_at
    done = threading.Event()
    watched_thread = threading.get_ident()
    signs = pulse or Pulse()

    def tick(expectation: _Expectation, earlier_position: object) -> object:
        """Look at the watched thread once, and return its position for the next tick to compare."""
        # The frame holds the rank's tensors, so it must not outlive this call.
        frame = sys._current_frames()[watched_thread]
        position = (id(expectation), frame.f_code, frame.f_lineno)
        expectation.spent_seconds += TICK_SECONDS
        signs.ticks += 1
        signs.max_silent_seconds = expectation.max_silent_seconds
        if position == earlier_position and not _is_waiting(frame):
            signs.stuck_seconds += TICK_SECONDS
        else:
            signs.stuck_seconds = 0
        if expectation.spent_seconds > expectation.max_seconds:
            signs.max_silent_seconds = 0
            report(_describe_hang(expectation, frame))
            faulthandler.dump_traceback(_STDERR)
            time.sleep(_LINGER_SECONDS)
            os._exit(1)
        return position

    def watch() -> None:
        position = None
        while not done.wait(TICK_SECONDS):
            expectation = _expectation  # read once, since the watched thread replaces it
            position = tick(expectation, position) if expectation else None

    threading.Thread(target=watch, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        _expectation = None
        _device_idle_at = None
        signs.max_silent_seconds = 0
