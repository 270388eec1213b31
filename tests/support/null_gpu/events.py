"""Hears of the launches and waits that reach the null GPU."""

import ctypes
import os
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import shardsmith
from support.null_gpu import LIBRARY_VARIABLE

FLEX_REFERENCE = "FlexAttention's reference form"  # which runs where no kernel is built, and waits
_PACKAGE = Path(shardsmith.__file__).parent
_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)


class Events:
    def __init__(self):
        self.launches = Counter()  # by "kind name": kernels, the libraries' calls, copies and collectives
        self.waits = Counter()  # by the product's function in which the host waited

    def note(self, kind, name):
        if kind == b"wait":
            self.waits[_waiting_function()] += 1
        else:
            self.launches[f"{kind.decode()} {name.decode()}"] += 1


def _waiting_function():
    """Return the name of the product's innermost function that does more than pass a copy on."""
    for frame in reversed(traceback.extract_stack()):
        if frame.filename.endswith("_higher_order_ops/flex_attention.py"):
            return FLEX_REFERENCE
        if Path(frame.filename).is_relative_to(_PACKAGE) and frame.name != "to_host":
            return frame.name
    return "outside the product"


@contextmanager
def listening():
    library = ctypes.CDLL(os.environ[LIBRARY_VARIABLE])
    events = Events()
    listener = _Listener(events.note)
    library.null_gpu_listen(listener)
    try:
        yield events
    finally:
        library.null_gpu_listen(None)
