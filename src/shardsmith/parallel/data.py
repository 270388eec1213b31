"""Data parallelism. FSDP2 gives every ZeRO stage: they differ only in when weights are let go and gradients summed."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from shardsmith.model.experts import Experts
from shardsmith.model.transformer import Transformer
from shardsmith.parallel.mesh import Mesh


class _ReduceScatterByExchange:
    """gloo's own reduce-scatter is a whole all-reduce. Exchanging the parts and adding them takes 40% of its time."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        parts = torch.empty_like(input_tensor)
        dist.all_to_all_single(parts, input_tensor, group=group)
        torch.sum(parts.view(group.size(), -1), 0, out=output_tensor)


def apply_data_parallel(model: Transformer, mesh: Mesh, dtype: torch.dtype) -> None:
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    reshard = mesh.layout.zero == 3

    def shard(module: nn.Module, reshard_after_forward: bool, over: DeviceMesh = mesh.fsdp) -> None:
        fully_shard(module, mesh=over, mp_policy=policy, reshard_after_forward=reshard_after_forward)

    for block in model.blocks:
        for experts in [module for module in block.modules() if mesh.ep and isinstance(module, Experts)]:
            shard(experts, reshard, mesh.expert_fsdp)
        shard(block, reshard)
    if model.output is not None:
        shard(model.output, False)  # its backward pass follows at once
    shard(model, False)  # the rest: embeddings and the final norm

    for module in model.modules():
        if isinstance(module, FSDPModule):
            # The loss is already divided by the global count, so gradients are plain sums.
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)
            if mesh.fsdp.device_type == "cpu":
                module.set_custom_reduce_scatter(_ReduceScatterByExchange())  # type: ignore[arg-type]


def prepare_backward(model: nn.Module, zero: int, is_last: bool) -> None:
    """Says what the next backward pass should communicate, given whether its micro batch is the step's last."""
    assert isinstance(model, FSDPModule)
    model.set_requires_gradient_sync(is_last or zero >= 2)
    model.set_requires_all_reduce(is_last)  # between the replicas of hybrid sharding
    model.set_reshard_after_backward(is_last or zero == 3)
    model.set_is_last_backward(is_last)


def leave_reduction_to_schedule(stage: nn.Module, mesh: Mesh) -> None:
    """For ZeRO 0 and 1. A pipeline schedule that is handed an FSDP module reduces once, after its last pass."""
    fully_shard(stage, mesh=mesh.fsdp, reshard_after_forward=False)


def reduce_after_every_backward(model: nn.Module, zero: int) -> None:
    """For ZeRO 2 and 3 in a pipeline. The schedule must not see FSDP, or it would keep whole gradients and weights."""
    assert isinstance(model, FSDPModule)
    model.set_reshard_after_backward(zero == 3)


def release_weights(model: nn.Module) -> None:
    """Gathered weights that are left in place would be used again after the update, out of date."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
