"""Finds out what a plug-in's module costs, by running it on fake tensors, which have shapes and no memory."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from shardsmith.architecture.specs import Matmul
from shardsmith.plugins.blueprint import Blueprint, call_module

_aten = torch.ops.aten


class Trace(NamedTuple):
    """The forward pass of some whole sequences, on one rank."""

    matmuls: tuple[Matmul, ...]  # with its weights
    core_flops: float  # of all other matmuls, convolutions and attention
    traffic_bytes: float  # read and written by all other operators
    saved_bytes: float  # for the backward pass, besides its input and its own tensors
    largest_bytes: float  # of any one result


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    """Return an object that all views of a tensor share."""
    return tensor.untyped_storage()


def _total_bytes(values: Any) -> int:
    """Count the bytes of the tensors among some values. One that is broadcast counts only once."""
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    return sum(min(tensor.nbytes, _storage(tensor).nbytes()) for tensor in tensors)


class _Recorder(TorchDispatchMode):
    """Sorts the operators that run into the kinds of cost."""

    def __init__(self, weights: set[torch.UntypedStorage]) -> None:
        super().__init__()
        self._weights = weights
        self.matmul_rows: dict[tuple[torch.UntypedStorage, int, int], int] = {}  # by the weight and its two widths
        self.core_flops = 0
        self.traffic_bytes = 0
        self.largest_bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        result_bytes = _total_bytes(result)
        if operator.is_view or operator is _aten._unsafe_view.default or not result_bytes:
            return result
        self.largest_bytes = max(self.largest_bytes, result_bytes)

        name = operator.overloadpacket
        if name in (_aten.mm, _aten.addmm) and _storage(args[-1]) in self._weights:
            activations, weight = args[-2:]
            width_in, width_out = weight.shape
            key = (_storage(weight), width_in, width_out)
            self.matmul_rows[key] = self.matmul_rows.get(key, 0) + len(activations)
            return result
        self.traffic_bytes += _total_bytes((args, kwargs)) + result_bytes
        if name in flop_registry:
            self.core_flops += flop_registry[name](*args, **kwargs, out_val=result)
        elif name is _aten._scaled_dot_product_flash_attention_for_cpu:  # which PyTorch's counter lacks
            query, key, value = args[:3]
            self.core_flops += 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
        return result


def trace(blueprint: Blueprint, num_parts: int, element_bytes: int, sequences: float) -> Trace:
    """Work out the pass of so many sequences through one of `num_parts` slices of a module, in fp32 or in 16 bits.

    Some tensors are shared by all sequences of a batch, so sizes lie on the line through those of one and of two.
    """
    one = _trace_batch(blueprint, num_parts, element_bytes, batch=1)
    two = _trace_batch(blueprint, num_parts, element_bytes, batch=2)

    def extrapolated(of_one: float, of_two: float) -> float:
        return of_one + (of_two - of_one) * (sequences - 1)

    return Trace(
        matmuls=tuple(matmul._replace(rows=matmul.rows * sequences) for matmul in one.matmuls),
        core_flops=one.core_flops * sequences,
        traffic_bytes=extrapolated(one.traffic_bytes, two.traffic_bytes),
        saved_bytes=extrapolated(one.saved_bytes, two.saved_bytes),
        largest_bytes=extrapolated(one.largest_bytes, two.largest_bytes),
    )


@cache
def _trace_batch(blueprint: Blueprint, num_parts: int, element_bytes: int, batch: int) -> Trace:
    dtype = torch.float32 if element_bytes == 4 else torch.bfloat16
    template = blueprint.template
    tensors: dict[str, Tensor] = {}
    module = blueprint.bound_to(tensors.__getitem__)
    sizes = blueprint.sizes
    shape = (batch, sizes.seq_len, sizes.hidden) if blueprint.is_mixer else (batch * sizes.seq_len, sizes.hidden)

    activity = (
        f"in a pass on fake tensors of {dtype}, from which it is planned. "
        "Those have shapes and no values, and must not be cached between calls"
    )
    with blueprint.explaining_failure(activity), FakeTensorMode(), torch.enable_grad():
        for name, parameter in template.named_parameters():
            tensors[name] = torch.empty(parameter.shape, dtype=dtype, requires_grad=True)
        for name, buffer in template.named_buffers():
            tensors[name] = torch.empty(buffer.shape, dtype=buffer.dtype)
        for name, tensor in tensors.items():
            tensors[name] = blueprint.slice_of(name, tensor, 0, num_parts)
        x = torch.empty(shape, dtype=dtype, requires_grad=True)
        return _record(lambda: call_module(blueprint, module, x), x, list(tensors.values()))


def _record(forward: Callable[[], Tensor], x: Tensor, weights: list[Tensor]) -> Trace:
    own_storages = set(map(_storage, weights))
    saved: set[torch.UntypedStorage] = set()

    def note_saved(tensor: Tensor) -> None:
        saved.add(_storage(tensor))

    with saved_tensors_hooks(note_saved, lambda nothing: nothing), _Recorder(own_storages) as recorder:
        forward()
    matmuls = [Matmul(rows, width_in, width_out) for (_, width_in, width_out), rows in recorder.matmul_rows.items()]
    return Trace(
        matmuls=tuple(matmuls),
        core_flops=recorder.core_flops,
        traffic_bytes=recorder.traffic_bytes,
        saved_bytes=sum(storage.nbytes() for storage in saved - own_storages - {_storage(x)}),
        largest_bytes=recorder.largest_bytes,
    )
