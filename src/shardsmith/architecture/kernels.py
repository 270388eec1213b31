"""The kernels' working sizes. They decide memory, so the model and the planner both read them here."""

import math
from collections.abc import Mapping
from typing import Literal

MASK_BLOCK = 128  # FlexAttention visits or skips squares of this many queries and keys
# Async tensor parallelism is used only where a rank has at least this many tokens. That is a guess at where its matmuls
# stop filling the device.
ASYNC_TP_ROWS = 512
# Tokens go to their experts in this many chunks, where no shared experts fill the time that they travel. Each one more
# is another pass over the experts' weights.
EXPERT_CHUNKS = 2
SCAN_CHUNK = 64  # a recurrent mixer's state moves on by this many tokens at a time
_FUSED_SCAN_MAX_KEY_DIM = 256
_NEWTON_SCHULZ_ELEMENTS = 2**25  # in a batch of matrices; a guess at what fills an accelerator
_FLEX_MIN_HEAD_DIM = 16

# How attention is told which keys a query may see. "blocks" is FlexAttention's lists of the blocks to visit. "square"
# is a whole (queries, keys) tensor, for PyTorch's fused kernels. With "tiles" no such mask is stored, and attention is
# computed for one tile of queries at a time.
MaskForm = Literal["blocks", "square", "tiles"]


def is_compiled(setting: bool | None, on_cpu: bool) -> bool:
    """Tell whether the blocks are compiled. `setting` is `train.compile`, whose default is on accelerators only."""
    return not on_cpu if setting is None else setting


def mask_form(on_cpu: bool, has_flex_attention: bool, head_dim: int, dropout: float, sinks: bool = False) -> MaskForm:
    """Choose the form of the mask for attention that is not plainly causal.

    FlexAttention has no dropout, and no heads under 16 channels. The fused kernels have no sinks.
    """
    if on_cpu or (dropout and sinks):
        return "tiles"
    if dropout:
        return "square"
    if has_flex_attention and head_dim >= _FLEX_MIN_HEAD_DIM:
        return "blocks"
    return "tiles"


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


def suits_fused_scan(key_dim: int, element_bytes: int) -> bool:
    """Tell whether flash-linear-attention's kernels serve a scan. They would round fp32 operands to 19 bits."""
    return element_bytes == 2 and key_dim <= _FUSED_SCAN_MAX_KEY_DIM


def attention_tile(keys: int) -> int:
    """Return the number of query positions per matmul on the CPU.

    The sizes were measured. Each tile passes over the keys, and wastes half of its square on the diagonal.
    """
    if keys <= 512:
        return 64
    if keys <= 2048:
        return 128
    return 256


def keeps_attention_probabilities(keys: int, element_bytes: int) -> bool:
    """Tell whether attention on the CPU saves its probabilities for the backward pass.

    Up to this size they take about as much memory as the rest of a layer's activations.
    """
    return keys * element_bytes <= 2048


def loss_chunk_tokens(tokens: int, width: int, on_cpu: bool) -> int:
    """Return the number of tokens whose logits exist at once: enough for an efficient matmul.

    Several chunks need an fp32 sum of the table's gradient, which is as large as the logits of 2 x `width` tokens. So
    fewer tokens than that take less memory, and less time, as one chunk.
    """
    if tokens <= 2 * width:
        return tokens
    usual_tokens = 512 if on_cpu else 4096
    num_chunks = max(2, -(-tokens // usual_tokens))
    return -(-tokens // num_chunks)


def newton_schulz_batches(counts: Mapping[tuple[int, ...], int], num_workers: int) -> list[tuple[tuple[int, ...], int]]:
    """Pair each shape of matrix with how many of them a rank orthogonalises at once, the costliest batch first.

    `counts` has the number of matrices of each shape.
    """
    batches = []
    for shape, count in counts.items():
        per_worker = -(-count // num_workers)
        filling_device = _NEWTON_SCHULZ_ELEMENTS // math.prod(shape)
        batches.append((shape, max(1, min(per_worker, filling_device))))

    def cost(batch: tuple[tuple[int, ...], int]) -> int:
        shape, size = batch
        return size * math.prod(shape) * min(shape)

    return sorted(batches, key=cost, reverse=True)
