"""Lets an unchanged Megatron import, check its arguments and train, on a machine with no GPU."""

import sys
import time
import typing
import warnings
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch._dynamo
import typing_extensions
from torch._dynamo.trace_rules import get_torch_obj_rule_map
from torch.overrides import TorchFunctionMode

HOPPER = SimpleNamespace(major=9, minor=0, total_memory=2**33, name="cpu")


def import_megatron():
    """Its wheel is for Python 3.12, and names Triton for kernels that a CPU never calls."""
    warnings.simplefilter("ignore")
    typing.override = typing_extensions.override
    get_torch_obj_rule_map()  # which must see the real functions
    torch.compile = lambda function=None, **_: function or (lambda later: later)
    torch.utils._triton.has_triton_package()  # remembers that there is none
    for name in ("triton", "triton.language"):
        sys.modules[name] = MagicMock(__version__="3.9.0", __spec__=MagicMock())
    import megatron.training.arguments  # noqa: F401

    torch.cuda.get_device_capability = lambda *_: (HOPPER.major, HOPPER.minor)
    torch.cuda.get_device_properties = lambda *_: HOPPER


def _nothing(*_, **__):
    pass


class _Stream(nullcontext):
    """Also an event."""

    def __init__(self, *_, **__):
        super().__init__()

    wait_stream = wait_event = wait = synchronize = _nothing

    def record_event(self):
        return self

    def record(self, *_):
        self.at = time.perf_counter()

    def elapsed_time(self, later):
        return 1000 * (later.at - self.at)


def _on_cpu(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class _CudaIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        args = [_on_cpu(one) for one in args]
        if function is torch.device and args[:1] == ["cpu"]:
            return function("cpu")
        return function(*args, **{name: _on_cpu(one) for name, one in (kwargs or {}).items()})


def pretend_cuda(devices):
    """After `import_megatron`, so that its imports see no device."""
    from megatron.core.tensor_parallel import random
    from megatron.training import initialize, training

    def get_state(*_, **__):
        return torch.get_rng_state()

    def set_state(state, *_, **__):
        torch.set_rng_state(state)

    sizes = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved device_memory_used"
    vars(torch.cuda).update(
        dict.fromkeys(["set_device", "synchronize", "empty_cache", "manual_seed_all"], _nothing),
        **dict.fromkeys(["Stream", "Event", "stream", "current_stream", "default_stream"], _Stream),
        **dict.fromkeys(sizes.split(), lambda *_: 2**20),
        is_available=lambda: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: devices,
        current_device=lambda: "cpu",
        memory_stats=lambda *_: defaultdict(int),
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=get_state,
        set_rng_state=set_state,
    )
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _nothing
    torch.Tensor.cuda = torch.nn.Module.cuda = torch.Tensor.pin_memory = lambda self, *_, **__: self
    cast = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: cast(self, *to) if to else f"torch.cuda.{cast(self).split('.')[-1]}"
    random._get_cuda_rng_state, random._set_cuda_rng_state = get_state, set_state
    initialize._compile_dependencies = initialize.set_jit_fusion_options = _nothing
    training.set_jit_fusion_options = training.warmup_training_kernels = _nothing
    _CudaIsTheCpu().__enter__()
