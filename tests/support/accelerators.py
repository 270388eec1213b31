"""Lets a rank with no accelerator take an accelerator's paths. It changes PyTorch for good, so it is for forks."""

from functools import partial

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.distributed import _symmetric_memory as symmetric_memory
from torch.nn.attention import flex_attention

from shardsmith.config.values import Precision
from shardsmith.devices.accelerator import DTYPES
from shardsmith.devices.kernels import KERNELS, Kernels
from shardsmith.model.kernels.fp8 import RECIPES

CARDS = ("h100", "a100", "v100")


def take_kernels_of(card, device_type, precision: Precision):
    """The H100's grouped kernel is lent to every precision, so that it can be held to fp32's tolerance."""
    grouped = DTYPES[precision] if card == "h100" else None
    KERNELS[device_type] = Kernels(flex_attention=card != "v100", grouped_matmul=grouped)
    if card == "h100":  # it is also lent Blackwell's recipe, and overlaps matmuls of any size
        more = {"fp8_recipes": tuple(RECIPES), "linked_devices": 8, "async_tp_rows": 1}
        KERNELS[device_type] = KERNELS[device_type]._replace(**more)
        for name in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):  # by PyTorch's own plain forms
            symmetric_memory.lib.impl(name, getattr(symmetric_memory, f"_{name}_fallback"), "CPU")
    flex_attention._validate_device = lambda *_: None  # its reference form has a backward pass on any device


def compile_without_kernels():
    """From now on torch.compile traces, decomposes and chooses what to keep for the backward pass as Inductor does, and
    then runs the graphs operation by operation.
    """

    def as_it_is(graph, _):
        return make_boxed_func(graph.forward)

    partition = partial(min_cut_rematerialization_partition, compiler="inductor")
    partitioned = aot_autograd(fw_compiler=as_it_is, partition_fn=partition, decompositions=select_decomp_table())
    compile_ = torch.compile
    torch.compile = lambda function, dynamic, options=None: compile_(function, dynamic=dynamic, backend=partitioned)
