"""A device that is not the CPU, whose tensors have shapes and no values. It notes what would go wrong on a real one."""

import contextlib
import traceback
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import shardsmith
from shardsmith.devices.accelerator import Accelerator, Memory
from shardsmith.devices.tensor_meter import TensorMeter
from shardsmith.model.kernels.pointwise import _RmsNorm

KIND = "standin"
_SOURCE = Path(shardsmith.__file__).parent
aten = torch.ops.aten


class _Idle:
    """A stream or an event."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _):
        return lambda *_: self


def _fused_attention(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa):
    """The operators that CUDA would choose. An unknown device would get the unfused formula."""
    if attn_mask is None and query.element_size() == 2:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
    assert not enable_gqa
    bias = attn_mask if attn_mask is None else attn_mask.expand(-1, query.shape[1], -1, -1)
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p, is_causal)[0]


def _fused_rms_norm(x, shape, weight, eps, unfused=functional.rms_norm):
    """Run eagerly, CUDA's keeps only its input and a factor per row, as the CPU's of the product does."""
    return unfused(x, shape, weight, eps) if torch.compiler.is_compiling() else _RmsNorm.apply(x, weight, eps)


class FakeAccelerator(Accelerator):
    def __init__(self):
        _setup_privateuseone_for_python_backend(KIND)
        self.kind, self.device = KIND, torch.device(KIND, 0)
        module = SimpleNamespace(Stream=_Idle, Event=_Idle, current_stream=_Idle, set_device=_Idle, set_rng_state=_Idle)
        module.stream = module.device = lambda _: contextlib.nullcontext()
        module.get_rng_state, module.get_amp_supported_dtype = lambda _: torch.get_rng_state(), lambda: [torch.float16]
        vars(getattr(torch, KIND)).update(vars(module))
        torch.autograd.set_multithreading_enabled(False)  # such a device has no thread for its backward pass
        FakeTensorMode.avoid_device_init = True
        torch._C._set_only_lift_cpu_tensors(True)
        torch.accelerator.is_available, torch.accelerator.current_stream = (
            lambda: False,
            _Idle,
        )  # for the compiler; FSDP
        dist.batch_isend_irecv = lambda _: []
        functional.scaled_dot_product_attention, functional.rms_norm = _fused_attention, _fused_rms_norm

    def upload(self, tensor):
        return tensor.to(self.device, non_blocking=True)

    def synchronize(self):
        torch.zeros((), device=self.device).item()

    def memory(self):
        return Memory(0, 0)


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == KIND


def _caller():
    """The innermost function of the product that does more than pass a copy on."""
    frames = [frame for frame in traceback.extract_stack() if Path(frame.filename).is_relative_to(_SOURCE)]
    return next((frame.name for frame in reversed(frames) if frame.name != "to_host"), "?")


class Watch(TensorMeter):
    """While it is entered, operations on the device give fake tensors, and those on the host stay real.

    An operation on tensors of both raises, as it does on a GPU. `read` makes up the values that the host asks for.
    """

    def __init__(self, read):
        super().__init__()
        self._fake, self._read = FakeTensorMode(allow_non_fake_inputs=True), read
        self.waits = Counter()  # by the function in which the host would wait
        self.on_operation = lambda operation, results: None
        FakeTensor.tolist = lambda tensor: self._wait_for(tensor).tolist()

    def _wait_for(self, tensor):
        self.waits[caller := _caller()] += 1
        return self._read(tensor, caller)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(is_traceable_wrapper_subclass_type(kind) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if operation.name() == "run_and_save_rng_state":  # it knows each kind of device's generator by name
            with self:
                return torch.get_rng_state(), args[0](*args[1:], **kwargs)
        if operation.name() == "run_with_rng_state":
            with self:
                return args[1](*args[2:], **kwargs)
        if operation.namespace == "shardsmith":  # what it does inside counts too
            with self:
                return OPDEFS[operation.name()]._init_fn(*args, **kwargs)
        if operation is aten._scaled_mm.out:  # only its other form has a fake kernel
            result = kwargs.pop("out")
            with self:
                return result.copy_(aten._scaled_mm(*args, **kwargs))
        if operation is torch.ops.prim.device.default:
            return operation(*args)
        if isinstance(operation, torch._ops.OpOverload) and operation._can_decompose():  # as autograd would have
            with self:
                return operation.decompose(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target = kwargs.get("device") and torch.device(kwargs["device"]).type
        if "c10d" in operation.namespace:
            assert all(map(_is_on_device, tensors)), f"{operation} got a tensor of the host, in {_caller()}"
        if target != KIND and not any(map(_is_on_device, tensors)):
            return operation(*args, **kwargs)
        if operation is aten._local_scalar_dense.default:
            return self._wait_for(args[0]).item()
        if operation is aten._to_copy.default and target == "cpu":
            return self._wait_for(args[0])
        if operation in (aten._to_copy.default, aten.copy_.default) and not all(map(_is_on_device, tensors)):
            self.waits[_caller()] += not (kwargs.get("non_blocking") or args[2:] == (True,) or tensors[-1].is_meta)
            args = [self._fake.from_tensor(x) if type(x) is torch.Tensor else x for x in args]
        with self._fake:  # it refuses operations whose result's shape depends on values, for which a host would wait
            result = operation(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(result) if _is_on_device(leaf)]
        for tensor in results:
            tensor.constant = None
            self.count(tensor.untyped_storage())
        self.on_operation(operation, results)
        return result
