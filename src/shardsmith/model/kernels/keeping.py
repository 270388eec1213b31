"""Runs a function again in the backward pass, except for the calls in it that are marked as `kept`.

The marks are on calls and not on operators, so what a matmul or a collective is made of does not matter. Run eagerly,
this needs only the hooks for saved tensors; PyTorch's selective checkpointing would enter Python for every operator.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import traceback
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

# What a call's result is worth keeping: an MLP's first matmul, any other matmul or a collective, and what is never
# repeated.
WIDE, MATMUL, ALWAYS = range(3)
_running = threading.local()


class _Slot:
    """A saved tensor that exists once the function has run again."""

    value: Tensor


class _Filled(Exception):
    """The rest of the function saves nothing."""


def _each(function: Callable[[Tensor], Any], result: Any) -> Any:
    if isinstance(result, tuple):
        parts = [_each(function, part) for part in result]
        is_named = hasattr(result, "_fields")
        return type(result)(*parts) if is_named else tuple(parts)
    return function(result) if isinstance(result, Tensor) else result


def _cut_off(x: Tensor) -> Tensor:
    """From the graph. What autograd saves depends on which tensors need gradients."""
    return x.detach().requires_grad_(x.requires_grad)


class _Tape:
    """Of one eager call. Both of its runs number the tensors that they save, and those given to kept calls, alike."""

    def __init__(self, least: int, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> None:
        self._least, self._again = least, deque([partial(function, *_each(_cut_off, arguments))])
        self._slots: deque[weakref.ref[_Slot]] = deque()
        self._results: deque[tuple[Any, Any]] = deque()  # of the kept calls, with their versions
        self._needed = 0, 0  # slots and results, up to the last slot that is used
        self.is_in_kept_call = False

    @contextmanager
    def _active(self, pack: Callable[[Tensor], Any]) -> Iterator[None]:
        _running.tape = self
        try:
            with saved_tensors_hooks(pack, self._unpack):
                yield
        finally:
            _running.tape = None

    def record(self, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Tensor:
        with self._active(lambda _: self._use(self._new_slot())):
            result = function(*arguments)
        slots, results = self._needed
        self._slots, self._results = deque(islice(self._slots, slots)), deque(islice(self._results, results))
        return result

    def _new_slot(self) -> _Slot:
        self._slots.append(weakref.ref(slot := _Slot()))
        return slot

    def _use(self, slot: _Slot, view: tuple[Any, ...] | None = None) -> Any:
        self._needed = len(self._slots), len(self._results)
        return slot, view

    def _fill(self, x: Tensor) -> None:
        if slot := self._slots.popleft()():
            slot.value = x.detach()
        if not self._slots:
            raise _Filled

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        if self._again:
            with suppress(_Filled), torch.enable_grad(), self._active(self._fill):
                self._again.pop()()
        slot, view = packed
        return slot.value if view is None else slot.value.as_strided(*view)

    def call(self, worth: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if worth < self._least or self.is_in_kept_call:
            return function(*arguments)
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if not self._again:
            for x in tensors:
                self._fill(x)
            result, versions = self._results.popleft()
            assert _each(lambda x: x._version, result) == versions, "a kept result was changed in place"
            return result
        inputs = [(x, self._new_slot()) for x in tensors]

        def pack(saved: Tensor) -> Any:
            for x, slot in inputs:
                if saved.untyped_storage() is x.untyped_storage() and saved.dtype == x.dtype:
                    return self._use(slot, (saved.shape, saved.stride(), saved.storage_offset()))
            return saved.detach()

        self.is_in_kept_call = True
        with saved_tensors_hooks(pack, self._unpack):
            result = function(*arguments)
        self.is_in_kept_call = False
        inputs.clear()  # autograd may hold on to the hook
        self._results.append((_each(_cut_off, result), _each(lambda x: x._version, result)))
        return result


def kept(worth: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it. Inside `recomputed`, its result and what it saves are kept, except for its tensor arguments."""
    if torch.compiler.is_compiling():
        with traceback.annotate({f"kept_{worth}": True}):
            return function(*arguments)
    tape = getattr(_running, "tape", None)
    return tape.call(worth, function, arguments) if tape else function(*arguments)


def are_inputs_free() -> bool:
    """Whether a kernel should save its inputs as they came, since those may be computed again, and copies would not."""
    return torch.compiler.is_compiling() or getattr(_running, "tape", None) is not None


def _policy(least: int, *_: Any, **__: Any) -> CheckpointPolicy:
    marks = traceback.get_current_meta().get("custom", {})
    is_kept = any(f"kept_{worth}" in marks for worth in range(least, ALWAYS + 1))
    return CheckpointPolicy.PREFER_SAVE if is_kept else CheckpointPolicy.MUST_RECOMPUTE


def _contexts(least: int) -> Any:
    return create_selective_checkpoint_contexts(partial(_policy, least), allow_cache_entry_mutation=True)


def recomputed(least: int, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Keeps its arguments, and the calls in it that are worth at least `least`. Only those may draw random numbers."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    if torch.compiler.is_compiling():
        return checkpoint(function, *arguments, use_reentrant=False, context_fn=partial(_contexts, least))
    return _Tape(least, function, arguments).record(function, arguments)
