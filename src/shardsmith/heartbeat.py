"""How a rank notices that it has hung. It says what it is about to do and how long that may take, and a thread watches.

The thread also counts its own ticks in a `Pulse` that another process can read, since a frozen rank notices nothing.
Time counts only while the watcher runs, so a job that a queue suspends has not hung.
"""

import ctypes
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TICK_SECONDS = 0.25
_LINGER_SECONDS = 2  # so that the other ranks say where they stand before they lose this one
# Innermost frames that mean a rank is waiting for the others, or for its device.
_WAITS_IN = ("/torch/", "/parallel/collectives.py", "/threading.py")


class Pulse(ctypes.Structure):
    _fields_ = (("ticks", ctypes.c_uint64), ("max_silent_seconds", ctypes.c_double))  # 0: it may be silent for ever


@dataclass
class _Expectation:
    doing: str
    seconds: float
    max_silent_seconds: float
    spent: float = 0


_current: _Expectation | None = None


def expect(doing: str, seconds: float, max_silent_seconds: float) -> None:
    """The next call is due within `seconds`."""
    global _current
    _current = _Expectation(doing, seconds, max_silent_seconds)


def _describe(late: _Expectation, thread: int) -> dict[str, Any]:
    frames = traceback.extract_stack(sys._current_frames()[thread])
    ours = [frame for frame in frames if frame.filename.startswith(str(Path(__file__).parent))] or frames
    where = f"{ours[-1].name} ({Path(ours[-1].filename).name}, line {ours[-1].lineno})"
    kind = "waiting" if any(part in frames[-1].filename for part in _WAITS_IN) else "hung"
    return {"kind": kind, "message": f"{late.doing} took more than {late.seconds:.3g} s", "where": where}


@contextmanager
def watching(report: Callable[[dict[str, Any]], object], pulse: Pulse | None = None) -> Iterator[None]:
    """On a hang it calls `report`, prints every thread's stack, and ends the process."""
    global _current
    done, watched, shown = threading.Event(), threading.get_ident(), pulse or Pulse()

    def watch() -> None:
        while not done.wait(TICK_SECONDS):
            if (current := _current) is None:
                continue
            current.spent += TICK_SECONDS
            shown.ticks, shown.max_silent_seconds = shown.ticks + 1, current.max_silent_seconds
            if current.spent > current.seconds:
                shown.max_silent_seconds = 0
                report(_describe(current, watched))
                faulthandler.dump_traceback(2)
                time.sleep(_LINGER_SECONDS)
                os._exit(1)

    threading.Thread(target=watch, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        _current, shown.max_silent_seconds = None, 0
