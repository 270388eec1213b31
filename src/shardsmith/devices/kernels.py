"""Which kernels a device has. The model chooses its paths by this table alone, so any path can run on any device."""

from typing import NamedTuple, get_args

import torch
from torch import Tensor

from shardsmith.architecture.kernels import ASYNC_TP_ROWS
from shardsmith.config.values import Fp8Recipe
from shardsmith.devices.cpu import multiplies_natively


class Kernels(NamedTuple):
    """The kernels that one kind of device has. The defaults describe an accelerator with none of the optional ones."""

    is_cpu: bool = False  # the device computes as it is called, and fastest on what fits its caches
    emulated_types: tuple[torch.dtype, ...] = ()  # 16-bit types whose matmuls are faster on fp32 copies
    flex_attention: bool = False
    cudnn_attention: bool = False  # PyTorch's first choice, which takes values that are narrower than the keys
    linear_attention: bool = False  # flash-linear-attention's Triton kernels run here, and are installed
    linear_attention_remedy: str = ""  # what to install, where only that keeps them from running
    matmul_into_fp32: bool = False  # a 16-bit matmul can add its result to an fp32 sum
    grouped_matmul: torch.dtype | None = None  # the type for which a grouped matmul reads the groups' sizes itself
    zeroes_empty_groups: bool = False  # that kernel gives zeros for a sum over no rows; Blackwell's gives garbage
    fp8_recipes: tuple[str, ...] = ()  # the values of `train.fp8` that it has a matmul for, such as "rowwise"
    grouped_fp8_recipes: tuple[str, ...] = ()  # the recipes that have a grouped matmul too
    # The more precise type, and the one with the wider range.
    fp8_types: tuple[torch.dtype, torch.dtype] = (torch.float8_e4m3fn, torch.float8_e5m2)
    linked_devices: int = 1  # neighbouring ranks that NVLink joins, as async tensor parallelism needs
    async_tp_rows: int = ASYNC_TP_ROWS  # the fewest rows per rank for which async tensor parallelism is used


# The kernels by type of device. Claiming an accelerator adds its entry.
KERNELS: dict[str, Kernels] = {
    "cpu": Kernels(
        is_cpu=True,
        emulated_types=tuple(dtype for dtype in (torch.bfloat16, torch.float16) if not multiplies_natively(dtype)),
        fp8_recipes=get_args(Fp8Recipe),
    )
}


def kernels_for(tensor: Tensor) -> Kernels:
    """Return the kernels of the device that this tensor is on."""
    return KERNELS[tensor.device.type]


def on_cpu(tensor: Tensor) -> bool:
    """Tell whether this tensor takes the CPU's paths. The table decides that, and not the tensor's device itself."""
    return kernels_for(tensor).is_cpu
