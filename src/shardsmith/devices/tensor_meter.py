"""Measures the peak of allocated tensors on the CPU, whose allocator keeps no count."""

import weakref
from itertools import chain
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, is_traceable_wrapper_subclass_type

from shardsmith.errors import OutOfMemoryError

_dynamo_guards: Any = torch._C._dynamo.guards  # the module with the function through which compiled code allocates
_uncounted_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def on_host(size: int, dtype: torch.dtype, pinned: bool = False) -> torch.Tensor:
    """Allocate an empty tensor in the host's memory. No meter counts it, just as a device's allocator would not."""
    with _disable_current_modes():
        tensor = torch.empty(size, dtype=dtype, device="cpu", pin_memory=pinned)
    _uncounted_storages.add(tensor.untyped_storage())
    return tensor


class TensorMeter(TorchDispatchMode):
    """Counts the storages that operations take or return while it is entered, until they are freed.

    It costs some microseconds per operation, so it is for an untimed step. It may be entered again.
    """

    supports_higher_order_operators = True  # which compiled graphs call

    def __init__(self) -> None:
        super().__init__()
        self.limit_bytes: int | None = None
        self.live_bytes = 0
        self.peak_bytes = 0
        self._depth = 0  # how many times the meter has been entered and not yet left
        self._bytes_by_storage: dict[int, int] = {}  # by the storage's id

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would leave every function to run eagerly

    def __enter__(self) -> Self:
        """Start to count, also in the two functions that allocate without going through an operation."""
        resize = torch.UntypedStorage.resize_
        allocate = _dynamo_guards._empty_strided_cpu

        def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
            resized = resize(storage, size)
            self.count(storage)
            return resized

        def counted_allocate(*arguments: Any) -> torch.Tensor:
            tensor = allocate(*arguments)
            if self._depth:  # compiled code goes on calling this wrapper after the meter has been left
                self.count(tensor.untyped_storage())
            return tensor

        # Compiled code allocates without an operation, through a function that it looks up once, as it is loaded.
        if not self._depth:
            self._original_allocate = allocate
            _dynamo_guards._empty_strided_cpu = counted_allocate
            # FSDP frees and restores whole weights by resizing their storage, which is not an operation.
            self._original_resize = resize
            torch.UntypedStorage.resize_ = counted_resize  # type: ignore[method-assign, assignment]
        self._depth += 1
        return super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._depth -= 1
        if not self._depth:
            torch.UntypedStorage.resize_ = self._original_resize  # type: ignore[method-assign]
            _dynamo_guards._empty_strided_cpu = self._original_allocate
        super().__exit__(*failure)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an operation, and count the storages of its arguments and its results."""
        if any(is_traceable_wrapper_subclass_type(tensor_type) for tensor_type in types):
            return NotImplemented  # a DTensor comes back as operations on its local tensor
        result = operation(*args, **(kwargs or {}))
        outputs = result if isinstance(result, tuple | list) else (result,)
        for item in chain(args, outputs):
            if type(item) is torch.Tensor and item.is_cpu and item.layout == torch.strided:
                self.count(item.untyped_storage())
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        """Note a storage's present size. Raises `OutOfMemoryError` if that takes the peak past `limit_bytes`."""
        key = id(storage)
        size_bytes = storage.nbytes()
        if key not in self._bytes_by_storage:
            if storage in _uncounted_storages:
                return
            weakref.finalize(storage, self._forget, key)
        self.live_bytes += size_bytes - self._bytes_by_storage.get(key, 0)
        self._bytes_by_storage[key] = size_bytes
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
            if self.limit_bytes is not None and self.peak_bytes > self.limit_bytes:
                raise OutOfMemoryError(
                    f"tensors reached {self.peak_bytes / 2**30:.4g} GiB, past "
                    f"cluster.memory_limit_gib = {self.limit_bytes / 2**30:.4g}"
                )

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._bytes_by_storage.pop(key)
