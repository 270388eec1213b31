"""The kernels' working sizes. They decide memory, so the model and the planner both read them here."""

import math
from collections.abc import Mapping
from typing import Literal

MASK_BLOCK = 128  # FlexAttention visits or skips squares of this many queries and keys
ASYNC_TP_ROWS = 512  # a rank's least for async tensor parallelism; a guess at where its matmuls stop filling the device
# Tokens go to their experts in this many chunks, where no shared experts fill the time that they travel. Each one more
# is another pass over the experts' weights.
EXPERT_CHUNKS = 2
_NEWTON_SCHULZ_ELEMENTS = 2**25  # in a batch of matrices; a guess at what fills an accelerator

# FlexAttention's lists of blocks; a (queries, keys) tensor for PyTorch's fused kernels; or none, for tiles of queries.
MaskForm = Literal["blocks", "square", "tiles"]


def is_compiled(setting: bool | None, on_cpu: bool) -> bool:
    """`setting` is `train.compile`."""
    return not on_cpu if setting is None else setting


def mask_form(on_cpu: bool, has_flex_attention: bool, head_dim: int, dropout: float, sinks: bool = False) -> MaskForm:
    """For attention that is not plainly causal. FlexAttention has no dropout, and no heads under 16 channels. The
    fused kernels have no sinks."""
    if on_cpu or (dropout and sinks):
        return "tiles"
    return "square" if dropout else "blocks" if has_flex_attention and head_dim >= 16 else "tiles"


def pads_values(key_dim: int, value_dim: int, element_bytes: int, on_cpu: bool, has_cudnn: bool) -> bool:
    """Tell whether plainly causal attention, in a fused kernel, pads narrower values to the keys' width.

    Only flash attention needs that. It is PyTorch's kernel on the CPU, and in 16 bits wherever cuDNN's is not.
    """
    if value_dim == key_dim:
        return False
    if on_cpu:
        return True
    suits_cudnn = key_dim <= 128 or (key_dim, value_dim) == (192, 128)
    return element_bytes == 2 and not (has_cudnn and suits_cudnn)


def attention_tile(keys: int) -> int:
    """Query positions per matmul on the CPU; measured. Each tile passes over the keys, and half wastes a square."""
    return 64 if keys <= 512 else 128 if keys <= 2048 else 256


def keeps_attention_probabilities(keys: int, element_bytes: int) -> bool:
    """On the CPU. Up to this size they take about as much memory as the rest of a layer's activations."""
    return keys * element_bytes <= 2048


def loss_chunk_tokens(tokens: int, width: int, on_cpu: bool) -> int:
    """Tokens whose logits exist at once: enough for an efficient matmul.

    Several chunks need an fp32 sum of the table's gradient, which is as large as the logits of 2 x `width` tokens. So
    fewer tokens than that take less memory, and less time, as one chunk.
    """
    usual = 512 if on_cpu else 4096
    return tokens if tokens <= 2 * width else -(-tokens // max(2, -(-tokens // usual)))


def newton_schulz_batches(counts: Mapping[tuple[int, ...], int], num_workers: int) -> list[tuple[tuple[int, ...], int]]:
    """From the number of matrices of each shape: how many a rank takes at once. The costliest batches come first."""
    sizes = {
        shape: max(1, min(-(-count // num_workers), _NEWTON_SCHULZ_ELEMENTS // math.prod(shape)))
        for shape, count in counts.items()
    }
    return sorted(sizes.items(), key=lambda batch: -batch[1] * math.prod(batch[0]) * min(batch[0]))
