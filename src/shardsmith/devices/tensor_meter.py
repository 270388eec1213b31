"""The peak of allocated tensors on the CPU, whose allocator keeps no count."""

import weakref
from itertools import chain
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, is_traceable_wrapper_subclass_type

from shardsmith.errors import OutOfMemoryError

_compiled_code: Any = torch._C._dynamo.guards
_of_host: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def on_host(size: int, dtype: torch.dtype, pinned: bool = False) -> torch.Tensor:
    """An empty tensor that no meter counts, as the device's allocator would not."""
    with _disable_current_modes():
        tensor = torch.empty(size, dtype=dtype, device="cpu", pin_memory=pinned)
    _of_host.add(tensor.untyped_storage())
    return tensor


class TensorMeter(TorchDispatchMode):
    """Counts the storages that operations take or return while it is entered, until they are freed.

    It costs some microseconds per operation, so it is for an untimed step. It may be entered again.
    """

    supports_higher_order_operators = True  # which compiled graphs call

    def __init__(self) -> None:
        super().__init__()
        self.limit_bytes: int | None = None
        self.live_bytes = self.peak_bytes = 0
        self._depth = 0  # how often it is entered
        self._sizes: dict[int, int] = {}  # by the id of the storage

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would leave every function to run eagerly

    def __enter__(self) -> Self:
        resize, allocate = torch.UntypedStorage.resize_, _compiled_code._empty_strided_cpu

        def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
            resized = resize(storage, size)
            self.count(storage)
            return resized

        def counted_allocate(*arguments: Any) -> torch.Tensor:
            tensor = allocate(*arguments)
            if self._depth:
                self.count(tensor.untyped_storage())
            return tensor

        # Compiled code allocates without an operation, through a function that it looks up once, as it is loaded.
        if not self._depth:
            self._allocate, _compiled_code._empty_strided_cpu = allocate, counted_allocate
        self._depth += 1
        # FSDP frees and restores whole weights by resizing their storage, which is not an operation.
        self._resize = resize
        torch.UntypedStorage.resize_ = counted_resize  # type: ignore[method-assign, assignment]
        return super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        self._depth -= 1
        if not self._depth:
            _compiled_code._empty_strided_cpu = self._allocate
        super().__exit__(*failure)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(is_traceable_wrapper_subclass_type(kind) for kind in types):
            return NotImplemented  # a DTensor comes back as operations on its local tensor
        result = operation(*args, **(kwargs or {}))
        for item in chain(args, result if isinstance(result, tuple | list) else (result,)):
            if type(item) is torch.Tensor and item.is_cpu and item.layout == torch.strided:
                self.count(item.untyped_storage())
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key not in self._sizes:
            if storage in _of_host:
                return
            weakref.finalize(storage, self._forget, key)
        self.live_bytes += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
            if self.limit_bytes is not None and self.peak_bytes > self.limit_bytes:
                raise OutOfMemoryError(
                    f"tensors reached {self.peak_bytes / 2**30:.4g} GiB, past "
                    f"cluster.memory_limit_gib = {self.limit_bytes / 2**30:.4g}"
                )

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)
