"""Data parallelism. FSDP2 gives every ZeRO stage: they differ only in when weights are let go and gradients summed."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from shardsmith.config.layout import Layout
from shardsmith.devices.kernels import KERNELS
from shardsmith.model.transformer import Transformer
from shardsmith.parallel import gloo
from shardsmith.parallel.expert import ExpertUnit
from shardsmith.parallel.mesh import Mesh


def lone_parts(model: nn.Module, layout: Layout) -> list[nn.Module]:
    """Return the modules whose weights FSDP leaves to `parallel/lone.py`."""
    if layout.has_lone_weights:
        return [model]
    if layout.has_lone_experts:
        return [module for module in model.modules() if isinstance(module, ExpertUnit)]
    return []


def apply_data_parallel(model: Transformer, mesh: Mesh, dtype: torch.dtype, passes: int, cpu: gloo.Reductions) -> None:
    """Shard a model with FSDP, a unit for each block. A unit is a set of weights that are gathered together.

    `dtype` is the type that the model computes in, and `passes` is the most backward passes that a step has. `cpu` runs
    the reduce-scatters if the device is a CPU, and is unused otherwise.
    """
    if mesh.layout.has_lone_weights:
        return
    lone = {weight for part in lone_parts(model, mesh.layout) for weight in part.parameters()}
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    layout = mesh.layout
    reshard = layout.zero == 3
    gradient_dtype = torch.float32 if layout.accumulates_before_reducing(passes) else dtype

    def shard(module: nn.Module, reshard_after_forward: bool, over: DeviceMesh = mesh.fsdp) -> None:
        sharded = fully_shard(
            module, mesh=over, mp_policy=policy, reshard_after_forward=reshard_after_forward, ignored_params=lone
        )
        if over.size() > 1:  # the loss is already divided by the global count. Alone, FSDP would still divide by 1.
            sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
        if KERNELS[over.device_type].is_cpu:
            # FSDP goes on to add the result to that of an earlier pass, or to those of the replicas.
            is_read_at_once = (layout.zero >= 2 and passes > 1) or over.size(0) > 1
            reduce_scatter = gloo.ReduceScatter(cpu, gradient_dtype, is_read_at_once)
            sharded.set_custom_reduce_scatter(reduce_scatter)  # type: ignore[arg-type]
            sharded.set_custom_all_gather(gloo.AllGather())  # type: ignore[arg-type]

    layers: list[list[Any]] = [[model]]  # the units that each part of the forward pass needs
    for block in [*model.blocks, *model.prediction_blocks]:
        experts = [module for module in block.modules() if isinstance(module, ExpertUnit) and not lone]
        for unit in experts:
            shard(unit, reshard, mesh.expert_fsdp)
            block.forward = partial(unit, block.forward)  # `ExpertUnit` says why it wraps the whole block
        shard(block, reshard)
        layers.append([block, *experts])
    if model.output is not None:
        shard(model.output, False)  # its backward pass follows at once
        layers.append([model.output])
    shard(model, False)  # the rest: embeddings and the final norm
    _gather_ahead(layers)


def _gather_ahead(layers: list[list[FSDPModule]]) -> None:
    """Have each block's weights, and its experts', travel while the block before computes, in both passes.

    An accelerator's host runs ahead and does so by itself, but not after it has waited for the experts' counts.
    """
    for earlier, later in pairwise(layers):
        earlier[0].set_modules_to_forward_prefetch(later)
        for unit in later:  # or FSDP would guess, in a pipeline wrongly
            unit.set_modules_to_backward_prefetch(earlier)
    layers[0][0].set_modules_to_backward_prefetch(layers[-1])  # the whole model's pass begins before its last part's


def prepare_backward(model: nn.Module, zero: int, is_last: bool) -> None:
    """Say what backward passes should communicate from now on, given whether the next is the step's last.

    This is for a model without a pipeline. ZeRO 0 and 1 sum the gradients over ranks only in the last pass, and ZeRO 2
    and 3 in every pass. Only ZeRO 3 lets go of the gathered weights between passes.
    """
    assert isinstance(model, FSDPModule)
    model.set_requires_gradient_sync(is_last or zero >= 2)
    model.set_requires_all_reduce(is_last)  # between the replicas of hybrid sharding
    model.set_reshard_after_backward(is_last or zero == 3)
    # Or the embedding's whole fp32 gradient would stay through the next forward pass, whose gathers queue behind it.
    model.set_is_last_backward(is_last or zero == 3)


def leave_reduction_to_schedule(stage: nn.Module, mesh: Mesh) -> None:
    """Set a stage up for ZeRO 0 or 1.

    A pipeline schedule that is handed an FSDP module reduces once, after its last pass.
    """
    fully_shard(stage, mesh=mesh.fsdp, reshard_after_forward=False)


def reduce_after_every_backward(model: nn.Module, zero: int) -> None:
    """Set a stage up for ZeRO 2 or 3. The schedule must not see FSDP, or it would keep whole gradients and weights."""
    assert isinstance(model, FSDPModule)
    model.set_reshard_after_backward(zero == 3)


def release_weights(model: nn.Module) -> None:
    """Free the gathered weights, which would otherwise be used again after the update, out of date."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
