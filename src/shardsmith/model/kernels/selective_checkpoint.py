"""Selective activation checkpointing, by marked calls.

`checkpoint_selectively` runs a function without saving its activations, and runs it again in the backward pass. A call
inside it that is made through `saving_result` may be exempt: its result is then saved, and the second run reuses that
result.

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
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import traceback
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

# The priorities of marked calls. A call with a higher one is more worth saving.
SAVE_MLP_UP = 0  # an MLP's first matmul, whose result is large
SAVE_MATMUL = 1  # any other matmul, or a collective
SAVE_ALWAYS = 2  # a call that is never repeated, such as attention's kernel or the choice of experts

_this_thread = threading.local()  # its `tape` is the `_Tape` whose function is running, if there is one


class _Slot:
    """The place of a tensor that autograd wanted to save. It gets its value when the function runs again."""

    value: Tensor


class _Placeholder(NamedTuple):
    """What autograd holds instead of a saved tensor."""

    slot: _Slot
    view: tuple[Any, ...] | None  # the arguments of `as_strided`, where the tensor is a view of the slot's value


class _SavedResult(NamedTuple):
    """The result of a marked call, for the second run to reuse."""

    result: Any
    versions: Any  # its tensors' version counters, which reveal a change in place


class _AllSlotsFilled(Exception):
    """Stops the second run early, since the rest of the function saves nothing."""


def _map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to a tensor, or to every tensor in nested tuples. Other values stay as they are."""
    if isinstance(tree, tuple):
        parts = [_map_tensors(function, part) for part in tree]
        is_named_tuple = hasattr(tree, "_fields")
        return type(tree)(*parts) if is_named_tuple else tuple(parts)
    return function(tree) if isinstance(tree, Tensor) else tree


def _detached(x: Tensor) -> Tensor:
    """Cut x off from its graph, but leave `requires_grad` as it is, since that decides what autograd saves."""
    return x.detach().requires_grad_(x.requires_grad)


def _versions(tree: Any) -> Any:
    return _map_tensors(lambda x: x._version, tree)


class _Tape:
    """The state of one eager call of `checkpoint_selectively`, from its first run to its replay in the backward pass.

    The first run makes a slot for each tensor that autograd saves, and for each tensor argument of a saved call. The
    replay meets the same tensors in the same order, and puts each into the next slot.
    """

    def __init__(self, min_priority: int, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> None:
        self._min_priority = min_priority
        # This is None once the replay has begun.
        self._pending_replay: Callable[[], Tensor] | None = partial(function, *_map_tensors(_detached, arguments))
        # Only autograd's placeholders hold the slots, so each value is freed as soon as autograd is done with it.
        self._slots: deque[weakref.ref[_Slot]] = deque()
        self._results: deque[_SavedResult] = deque()
        # The replay stops at the last slot that has a placeholder, and needs nothing that comes after it.
        self._num_needed_slots = 0
        self._num_needed_results = 0
        self._is_in_saved_call = False

    def record(self, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Tensor:
        """Run the function for the first time, giving autograd a placeholder for each tensor that it would save."""
        with self._active(pack=lambda _: self._placeholder(self._new_slot())):
            result = function(*arguments)
        self._slots = deque(islice(self._slots, self._num_needed_slots))
        self._results = deque(islice(self._results, self._num_needed_results))
        return result

    def call(self, priority: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Make a marked call, in the first run or in the replay."""
        if priority < self._min_priority or self._is_in_saved_call:
            return function(*arguments)
        if self._pending_replay is None:
            return self._reuse_result(arguments)
        return self._call_and_save(function, arguments)

    def _call_and_save(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Make a call that the replay will skip. Autograd saves its tensors as usual, except for its arguments."""
        inputs = [(x, self._new_slot()) for x in arguments if isinstance(x, Tensor)]

        def pack(saved: Tensor) -> Tensor | _Placeholder:
            for x, slot in inputs:
                is_view_of_input = saved.untyped_storage() is x.untyped_storage() and saved.dtype == x.dtype
                if is_view_of_input:
                    return self._placeholder(slot, view=(saved.shape, saved.stride(), saved.storage_offset()))
            return saved.detach()

        self._is_in_saved_call = True
        with saved_tensors_hooks(pack, self._unpack):
            result = function(*arguments)
        self._is_in_saved_call = False
        inputs.clear()  # autograd may hold on to the hook, and so to this list
        self._results.append(_SavedResult(result=_map_tensors(_detached, result), versions=_versions(result)))
        return result

    def _reuse_result(self, arguments: tuple[Any, ...]) -> Any:
        """Skip a saved call in the replay: put its arguments into their slots, and return its first result."""
        for x in arguments:
            if isinstance(x, Tensor):
                self._fill_next_slot(x)
        result, versions = self._results.popleft()
        assert _versions(result) == versions, "a kept result was changed in place"
        return result

    @contextmanager
    def _active(self, pack: Callable[[Tensor], Any]) -> Iterator[None]:
        """Send this thread's marked calls to this tape, and the tensors that autograd saves to `pack`."""
        _this_thread.tape = self
        try:
            with saved_tensors_hooks(pack, self._unpack):
                yield
        finally:
            _this_thread.tape = None

    def _new_slot(self) -> _Slot:
        slot = _Slot()
        self._slots.append(weakref.ref(slot))
        return slot

    def _placeholder(self, slot: _Slot, view: tuple[Any, ...] | None = None) -> _Placeholder:
        """Return a placeholder for autograd to hold, and note that the replay has to get this far."""
        self._num_needed_slots = len(self._slots)
        self._num_needed_results = len(self._results)
        return _Placeholder(slot=slot, view=view)

    def _fill_next_slot(self, x: Tensor) -> None:
        reference = self._slots.popleft()
        slot = reference()
        if slot is not None:
            slot.value = x.detach()
        if not self._slots:
            raise _AllSlotsFilled

    def _replay_once(self) -> None:
        """Run the function again to fill the slots, unless that has been done."""
        replay = self._pending_replay
        if replay is None:
            return
        self._pending_replay = None  # so that the function's arguments are freed after the replay
        with suppress(_AllSlotsFilled), torch.enable_grad(), self._active(pack=self._fill_next_slot):
            replay()

    def _unpack(self, packed: Tensor | _Placeholder) -> Tensor:
        """Give autograd a saved tensor. The first placeholder that it asks for starts the replay."""
        if isinstance(packed, Tensor):
            return packed
        self._replay_once()
        if packed.view is None:
            return packed.slot.value
        return packed.slot.value.as_strided(*packed.view)


def _active_tape() -> _Tape | None:
    return getattr(_this_thread, "tape", None)


def _annotation(priority: int) -> str:
    """Return the name that marks, in a compiled graph, the operators of a call with this priority."""
    return f"save_priority_{priority}"


def saving_result(priority: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, and mark the call as one whose result may be saved instead of being recomputed.

    Inside `checkpoint_selectively`, a call of a high enough priority is not repeated. Its result and its own saved
    activations are saved, and only its tensor arguments are recomputed. Anywhere else this is a plain call.
    """
    if torch.compiler.is_compiling():
        with traceback.annotate({_annotation(priority): True}):
            return function(*arguments)
    tape = _active_tape()
    if tape is None:
        return function(*arguments)
    return tape.call(priority, function, arguments)


def may_recompute_inputs() -> bool:
    """Tell whether a kernel's inputs may be recomputed in the backward pass.

    If so, the kernel should save its inputs as they came, since copies of them would have to be stored.
    """
    return torch.compiler.is_compiling() or _active_tape() is not None


def _policy(min_priority: int, *_: Any, **__: Any) -> CheckpointPolicy:
    """Tell the compiler whether to save the result of the operator that it is tracing."""
    annotations = traceback.get_current_meta().get("custom", {})
    is_saved = any(_annotation(priority) in annotations for priority in range(min_priority, SAVE_ALWAYS + 1))
    return CheckpointPolicy.PREFER_SAVE if is_saved else CheckpointPolicy.MUST_RECOMPUTE


def _checkpoint_contexts(min_priority: int) -> Any:
    return create_selective_checkpoint_contexts(partial(_policy, min_priority), allow_cache_entry_mutation=True)


def checkpoint_selectively(min_priority: int, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call `function`, and recompute its activations in the backward pass.

    Only its arguments are saved, and the marked calls in it whose priority is at least `min_priority`. Nothing but
    those calls may draw random numbers.
    """
    if not torch.is_grad_enabled():
        return function(*arguments)
    if torch.compiler.is_compiling():
        contexts = partial(_checkpoint_contexts, min_priority)
        return checkpoint(function, *arguments, use_reentrant=False, context_fn=contexts)
    return _Tape(min_priority, function, arguments).record(function, arguments)
