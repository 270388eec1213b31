"""Which kernels PyTorch has for each vendor's cards."""

from itertools import combinations

import torch

from shardsmith.devices.kernels import Kernels

_AMPERE, _HOPPER, _BLACKWELL = 8, 9, 10  # the major capability. 10 is the data centres' Blackwell, and 12 the desktops'
_ADA = (8, 9)


def nvidia_kernels(capability: tuple[int, int], has_triton: bool, visible_ranks: int) -> Kernels:
    """`visible_ranks` are the ranks of this node whose devices this process can see."""
    generation = capability[0]
    cuda_version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    recipes: list[str] = []
    if capability >= _ADA:
        recipes += ["tensorwise", "rowwise"]
    if generation == _HOPPER and cuda_version >= (12, 9):
        recipes.append("blockwise")
    if generation >= _BLACKWELL:
        recipes.append("mxfp8")

    kernels = Kernels(
        flex_attention=has_triton and generation >= _AMPERE,
        matmul_into_fp32=generation >= _AMPERE,
        fp8_recipes=tuple(recipes),
    )
    if generation not in (_HOPPER, _BLACKWELL):
        return kernels
    return kernels._replace(
        cudnn_attention=True,
        grouped_matmul=torch.bfloat16,
        zeroes_empty_groups=generation == _HOPPER,
        grouped_fp8_recipes=("rowwise",) if generation == _HOPPER else ("mxfp8",),
        linked_devices=visible_ranks if visible_ranks > 1 and _are_nvlinked(visible_ranks) else 1,
    )


def _are_nvlinked(count: int) -> bool:
    """Tell whether NVLink joins every two of the first devices. Peer access would not say: PCIe has that too."""
    detect = torch._C._distributed_c10d._detect_dma_connectivity  # type: ignore[attr-defined]
    links = detect(torch._C._autograd.DeviceType.CUDA, "nvlink").matrix
    return all(links[one][other] > 0 for one, other in combinations(range(count), 2))


def amd_kernels(architecture: str, has_triton: bool) -> Kernels:
    kernels = Kernels(flex_attention=has_triton)
    if architecture.startswith(("gfx94", "gfx95")):
        kernels = kernels._replace(fp8_recipes=("tensorwise", "rowwise"))
    if architecture.startswith("gfx94"):  # an MI300's types have no negative zero, and another range
        kernels = kernels._replace(fp8_types=(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz))
    return kernels
