"""Real numbers through the kernels that Inductor writes for a card, by way of Triton's interpreter.

The null GPU's memory is the host's. So ATen's operators can run on the CPU over the same bytes, while the interpreter
runs the generated kernels, FlexAttention's included. It needs TRITON_INTERPRET=1 before Triton is imported, and
NULL_GPU_COPIES=1. The interpreter's 16-bit matmul is wrong, so everything is in fp32.
"""

import ctypes

import numpy as np
import torch
import torch._inductor.config
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from shardsmith import load_config
from shardsmith.architecture.shape import Shape
from shardsmith.devices.accelerator import claim
from shardsmith.model.transformer import MicroBatch, Transformer
from shardsmith.parallel.compiling import compile_blocks
from shardsmith.resolve.data import resolve_model
from support.null_gpu.events import listening

_FIRST_DOCUMENT_TOKENS = 37
_COMPUTE_NOTHING = ("empty", "set_", "_unsafe_view")


def _give_the_interpreter_libdevice():
    for name in ("exp", "exp2", "log", "log2", "rsqrt", "sqrt"):
        setattr(triton_helpers.libdevice, name, lambda x, name=name: getattr(tl.math, name)(x))
    triton_helpers.libdevice.isinf = lambda x: tl.abs(x) == float("inf")


def _mend_the_interpreters_atomics():
    """Its atomic operations read a broadcast mask or value as if it were contiguous. Triton's compiler does not."""
    atomic = InterpreterBuilder.create_atomic_rmw

    def on_contiguous_operands(builder, operation, pointers, values, mask, *rest):
        operands = (TensorHandle(np.ascontiguousarray(one.data), one.dtype) for one in (pointers, values, mask))
        return atomic(builder, operation, *operands, *rest)

    InterpreterBuilder.create_atomic_rmw = on_contiguous_operands


def _as_host_tensor(x):
    """Return a CPU tensor over the same bytes."""
    if not x.is_cuda:
        return x
    storage = x.untyped_storage()
    if not storage.nbytes():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
    buffer = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(buffer, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def _copy_to_card(x):
    copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")
    _as_host_tensor(copy).copy_(x)
    return copy


class _HostComputes(TorchDispatchMode):
    """Runs each of ATen's operators on the CPU, in place of its kernel that would do nothing."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.name(), kwargs or {}
        if name.startswith("shardsmith::"):
            with self:
                return OPDEFS[name]._init_fn(*args, **kwargs)
        if "_fused_rms_norm" in name:  # the CPU has no such operator
            with self:
                return torch._decomp.decomposition_table[operation](*args, **kwargs)

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        reads_card = any(tensor.is_cuda for tensor in tensors)
        writes_card = torch.device(kwargs["device"]).type == "cuda" if kwargs.get("device") else reads_card
        is_aten = name.startswith("aten::")
        computes = is_aten and not operation.is_view and not any(word in name for word in _COMPUTE_NOTHING)
        if not computes or not (reads_card or writes_card):
            return operation(*args, **kwargs)

        hosts = {id(tensor): _as_host_tensor(tensor) for tensor in tensors}
        originals = {id(hosts[id(tensor)]): tensor for tensor in tensors}
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: hosts[id(tensor)], (args, kwargs))
        if kwargs.get("device"):
            kwargs["device"] = "cpu"

        def returned(result):
            if id(result) in originals:  # it was changed in place
                return originals[id(result)]
            return _copy_to_card(result) if writes_card else result

        return tree_map_only(torch.Tensor, returned, operation(*args, **kwargs))


def _loss_and_gradients(shape, device):
    """Of one sequence of two documents, from the same random weights on either device."""
    torch.manual_seed(0)
    model = Transformer(shape).to_empty(device=device)
    for weight in model.parameters():
        mean = 1 if weight.ndim == 1 else 0
        weight.detach().copy_(mean + 0.2 * torch.randn(weight.shape))
    for state in model.buffers():
        state.zero_()
    if device == "cuda":
        compile_blocks(model)
    tokens, labels = torch.randint(shape.vocab, (2, 1, shape.seq_len))
    index = torch.arange(shape.seq_len)[None]
    starts = (index >= _FIRST_DOCUMENT_TOKENS) * _FIRST_DOCUMENT_TOKENS
    batch = MicroBatch(
        tokens=tokens.to(device),
        positions=(index - starts).to(device),
        document_starts=starts.to(device),
        labels=labels.to(device),
        loss_weights=torch.ones(tokens.shape).to(device),
    )
    loss = model(None, batch)
    loss.backward()
    return {"loss": loss.detach().cpu()} | {name: weight.grad.cpu() for name, weight in model.named_parameters()}


def compare_with_the_cpu(request):
    """Return the relative error of the loss and of each gradient, and the kernels that were lost on the card."""
    shape = Shape.of(resolve_model(load_config(request)))
    expected = _loss_and_gradients(shape, "cpu")
    claim("cuda")
    torch._inductor.config.triton.autotune_pointwise = False
    _give_the_interpreter_libdevice()
    _mend_the_interpreters_atomics()
    with _HostComputes():
        _loss_and_gradients(shape, "cuda")  # the compiler launches some kernels of its own
        with listening() as events:
            found = _loss_and_gradients(shape, "cuda")
    errors = {name: float((found[name] - wanted).norm() / wanted.norm()) for name, wanted in expected.items()}
    return errors, [name for name in events.launches if not name.startswith("copy")]
