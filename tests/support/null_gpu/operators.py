"""Watches a step's operators: the bytes that they move, and how many matmuls run while a transfer is under way."""

from collections import Counter

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

_MATMULS = {"mm", "addmm", "bmm", "_grouped_mm", "_scaled_mm", "_scaled_grouped_mm"}
_MATMULS |= {"fused_all_gather_matmul", "fused_matmul_reduce_scatter"}
_MOVE_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_MOVE_NOTHING |= {"_reinterpret_tensor", "record_stream", "resize_", "set_", "_pin_memory", "is_pinned"}
_OVERWRITE_THEIR_FIRST = {"copy_", "_foreach_copy_", "fill_", "zero_"}
_ONLY_WRITE = {"new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like"}
# Of the weight, its gradient and two moments, each is read and written: the gradient is stored back, once divided.
_ADAMW_PASSES = 8


def _bytes_of(*values):
    """Return the size of the tensors among `values` that are on the card. A broadcast dimension counts once."""
    total = 0
    for tensor in tree_leaves(values):
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
            total += torch.Size(sizes).numel() * tensor.element_size()
    return total


def _moved_bytes(name, args, kwargs, result):
    """Return what an operator reads and writes, taking each operand as passed over once."""
    if name == "_fused_adamw_":
        return _ADAMW_PASSES * _bytes_of(args[0])
    if name in _OVERWRITE_THEIR_FIRST:
        return 0 if args[0] is args[-1] else _bytes_of(args)
    if name in _ONLY_WRITE:
        return _bytes_of(result)
    if name in ("index_select", "embedding"):  # they read only the rows that they write
        return 2 * _bytes_of(result)
    written = result
    if result is None:
        written = kwargs.get("out", args[0])
    return _bytes_of(args, written)


class Operators(TorchDispatchMode):
    """It sees ATen's operators, also those that a compiled graph calls. It does not see Triton's kernels."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.moved_bytes = Counter()  # by operator
        self.shapes = set()  # of all results
        self.matmuls = 0
        self.exchanges_hidden_by = []  # for each exchange of the experts' rows, the matmuls that ran meanwhile
        self._under_way = {}  # by the storage that an exchange fills: the matmuls that had run when it began

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(is_traceable_wrapper_subclass_type(kind) for kind in types):
            return NotImplemented  # a DTensor comes back as operations on its local tensor
        kwargs = kwargs or {}
        if not isinstance(operation, torch._ops.OpOverload):
            return operation(*args, **kwargs)
        if operation.namespace == "shardsmith":  # what it does inside counts
            with self:
                return OPDEFS[operation.name()]._init_fn(*args, **kwargs)
        result = operation(*args, **kwargs)
        self._note(operation, args, kwargs, result)
        return result

    def _note(self, operation, args, kwargs, result):
        name = operation.overloadpacket.__name__
        self.shapes.update(tuple(leaf.shape) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        if name in _MATMULS:
            self.matmuls += 1
        elif name == "all_to_all_single" and result.is_floating_point() and result.dim() == 2:
            self._under_way[result.untyped_storage()] = self.matmuls
        elif name == "wait_tensor" and args[0].untyped_storage() in self._under_way:
            self.exchanges_hidden_by.append(self.matmuls - self._under_way.pop(args[0].untyped_storage()))
        if operation.namespace in ("aten", "fsdp", "symm_mem") and not operation.is_view and name not in _MOVE_NOTHING:
            self.moved_bytes[name] += _moved_bytes(name, args, kwargs, result)
