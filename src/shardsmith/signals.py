"""The signals that ask a run to save and stop."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

log = logging.getLogger(__name__)

STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGTERM, signal.SIGUSR1)
# Under nohup, SIGHUP is ignored from the start, and stays so in every process of ours.
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
    STOP_SIGNALS += (signal.SIGHUP,)


class StopSignal(SystemExit):
    """A stop signal came while there was nothing to save. Nothing failed, so the exit status is 0."""

    def __init__(self, name: str) -> None:
        super().__init__(0)
        self.name = name


def leave_at_once(signal_name: str) -> None:
    """Handle a stop signal by raising `StopSignal`, for times when there is nothing to save."""
    log.info("Stopped by %s, with no step in flight.", signal_name)
    raise StopSignal(signal_name)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def on_stop_signals(handle: Callable[[str], object]) -> Iterator[None]:
    """Call `handle` with the name of each stop signal that comes during the block.

    Python lets only the main thread handle signals, so in another thread this does nothing.
    """

    def on_signal(number: int, frame: FrameType | None) -> None:
        handle(signal.Signals(number).name)

    earlier_handlers = {}
    if _is_main_thread():
        for number in STOP_SIGNALS:
            earlier_handlers[number] = signal.signal(number, on_signal)
    try:
        yield
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


@contextmanager
def on_first_interrupt(handle: Callable[[], bool]) -> Iterator[None]:
    """Call `handle` on the first Ctrl-C during the block, and interrupt as usual only if it returns False.

    A second Ctrl-C always interrupts. Outside the main thread, or if SIGINT is already handled or ignored, this does
    nothing.
    """

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if not handle():
            raise KeyboardInterrupt

    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
