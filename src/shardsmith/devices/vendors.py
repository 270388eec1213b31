"""Which kernels PyTorch has for each vendor's cards."""

from importlib import metadata
from itertools import combinations

import torch
from packaging.specifiers import SpecifierSet

from shardsmith.devices.kernels import Kernels

# NVIDIA's generations, by their major compute capability.
_AMPERE = 8
_HOPPER = 9
_BLACKWELL = 10  # the data centres' Blackwell. That of the desktops is 12
_ADA_CAPABILITY = (8, 9)  # the first with FP8
_CUDA_WITH_BLOCKWISE_FP8 = (12, 9)

# AMD's generations, by the start of their architecture's name.
_MI300 = "gfx94"
_MI350 = "gfx95"


# The releases of fla-core whose inner functions `model/kernels/fused_scan.py` calls, as in the extra `hybrid`.
_FLA_RELEASES = SpecifierSet(">=0.6.2,<0.7")
# With these releases of Triton, fla-core's gated backward pass is wrong on Hopper, and refuses to run.
_TRITON_WRONG_ON_HOPPER = SpecifierSet(">=3.4,<3.7.1")


def _is_installed(package: str, releases: SpecifierSet) -> bool:
    return any(releases.contains(found.version, prereleases=True) for found in metadata.distributions(name=package))


def with_linear_attention(kernels: Kernels, is_hopper: bool = False) -> Kernels:
    """Add flash-linear-attention's kernels, or what keeps them away. They run on the cards that FlexAttention does."""
    if not kernels.flex_attention:
        return kernels
    if not _is_installed("fla-core", _FLA_RELEASES):
        remedy = f"Install Shardsmith's extra `hybrid`, which is `pip install 'fla-core{_FLA_RELEASES}'`."
        return kernels._replace(linear_attention_remedy=remedy)
    if is_hopper and _is_installed("triton", _TRITON_WRONG_ON_HOPPER):
        remedy = "On this card fla-core needs Triton 3.7.1 or newer, so install a newer PyTorch."
        return kernels._replace(linear_attention_remedy=remedy)
    return kernels._replace(linear_attention=True)


def _nvidia_fp8_recipes(capability: tuple[int, int]) -> tuple[str, ...]:
    """Return the FP8 recipes for which PyTorch has a matmul on a card of this compute capability."""
    generation = capability[0]
    cuda_version = tuple(int(part) for part in (torch.version.cuda or "0").split("."))
    recipes: list[str] = []
    if capability >= _ADA_CAPABILITY:
        recipes += ["tensorwise", "rowwise"]
    if generation == _HOPPER and cuda_version >= _CUDA_WITH_BLOCKWISE_FP8:
        recipes.append("blockwise")
    if generation >= _BLACKWELL:
        recipes.append("mxfp8")
    return tuple(recipes)


def nvidia_kernels(capability: tuple[int, int], has_triton: bool, visible_ranks: int) -> Kernels:
    """Return the kernels of an NVIDIA card. `visible_ranks` counts this node's ranks whose devices are visible."""
    generation = capability[0]
    kernels = Kernels(
        flex_attention=has_triton and generation >= _AMPERE,
        matmul_into_fp32=generation >= _AMPERE,
        fp8_recipes=_nvidia_fp8_recipes(capability),
    )
    kernels = with_linear_attention(kernels, is_hopper=generation == _HOPPER)
    if generation not in (_HOPPER, _BLACKWELL):
        return kernels

    are_linked = visible_ranks > 1 and _are_nvlinked(visible_ranks)
    return kernels._replace(
        cudnn_attention=True,
        grouped_matmul=torch.bfloat16,
        zeroes_empty_groups=generation == _HOPPER,
        grouped_fp8_recipes=("rowwise",) if generation == _HOPPER else ("mxfp8",),
        linked_devices=visible_ranks if are_linked else 1,
    )


def _are_nvlinked(count: int) -> bool:
    """Tell whether NVLink joins every two of the first `count` devices. Peer access would not say: PCIe has it too."""
    detect = torch._C._distributed_c10d._detect_dma_connectivity  # type: ignore[attr-defined]
    links = detect(torch._C._autograd.DeviceType.CUDA, "nvlink").matrix
    return all(links[first][second] > 0 for first, second in combinations(range(count), 2))


def amd_kernels(architecture: str, has_triton: bool) -> Kernels:
    """Return the kernels of an AMD card, whose `architecture` is a name such as "gfx942:xnack-"."""
    kernels = with_linear_attention(Kernels(flex_attention=has_triton))
    if architecture.startswith((_MI300, _MI350)):
        kernels = kernels._replace(fp8_recipes=("tensorwise", "rowwise"))
    if architecture.startswith(_MI300):  # its FP8 types have no negative zero, and another range
        kernels = kernels._replace(fp8_types=(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz))
    return kernels
