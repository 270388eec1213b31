"""Causal attention with grouped heads, by the fastest method for the device, the shape and the mask.

There are four methods: PyTorch's fused kernels, FlexAttention, `tiled_attention` and `widened_flash_attention`.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from shardsmith.architecture.kernels import keeps_attention_probabilities, pads_values
from shardsmith.devices.kernels import KERNELS, kernels_for, on_cpu
from shardsmith.model.kernels.compiling import recomputed_in_backward
from shardsmith.model.kernels.masks import Mask
from shardsmith.model.kernels.selective_checkpoint import may_recompute_inputs
from shardsmith.model.kernels.tiled_attention import tiled_attention
from shardsmith.model.kernels.widened_attention import widened_flash_attention


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, dropout: float, sinks: Tensor | None = None
) -> Tensor:
    """Compute causal attention, and return (batch, queries, heads, value_dim).

    query: (batch, queries, heads, dim); key: (batch, keys, kv_heads, dim); value: (batch, keys, kv_heads, value_dim),
    where value_dim is at most dim.

    With no mask, the queries and the keys are the same positions, and each query sees all keys up to its own. `sinks`,
    which need a mask, are (heads,): a further score in each softmax, whose key has no value.
    """
    saves_probabilities = on_cpu(key) and keeps_attention_probabilities(key.shape[1], key.element_size())
    if _should_tile(key, value, mask, dropout, saves_probabilities):
        return tiled_attention(query, key, value, mask, dropout, saves_probabilities, sinks)

    if query.is_contiguous() and not may_recompute_inputs():
        # The value is the last view of the fused projection's output. Saving it would hold on to all of that output.
        value = value.contiguous()
    if mask is None and _should_widen(key, value):
        return widened_flash_attention(query, key, value)

    # PyTorch's kernels take (batch, heads, positions, dim).
    query = query.transpose(1, 2)
    key = key.transpose(1, 2)
    value = value.transpose(1, 2)
    if mask is None:
        output = _fused_attention(query, key, value, None, dropout)
    elif mask.blocks is None:
        output = _fused_attention(query, key, value, mask.bias, dropout)
    else:
        output = _block_sparse_attention(query, key, value, mask.blocks, sinks)
    return output.transpose(1, 2)


def _should_widen(key: Tensor, value: Tensor) -> bool:
    """Tell whether the flash kernel can run on fp32 copies, and would be faster there than in the operands' type."""
    return key.dtype in kernels_for(key).emulated_types and value.shape == key.shape


def _should_tile(key: Tensor, value: Tensor, mask: Mask | None, dropout: float, saves_probabilities: bool) -> bool:
    """Tell whether `tiled_attention` is the method to use."""
    if mask is not None:
        return mask.blocks is None and mask.bias is None
    if not on_cpu(key):
        return False
    # The CPU's flash kernel wins only on long sequences that it multiplies in fp32; measured. Only short sequences
    # save their probabilities.
    flash_multiplies_in_fp32 = key.dtype == torch.float32 or _should_widen(key, value)
    return saves_probabilities or dropout > 0 or not flash_multiplies_in_fp32


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """Call PyTorch's own kernels: cuDNN's or flash attention, or the memory-efficient one for a bias or fp32.

    The operands and the result are (batch, heads, positions, dim). Without a bias, attention is plainly causal.
    """
    heads_per_kv_head = query.shape[1] // key.shape[1]
    # Only flash attention takes grouped heads, and only bf16 implies an accelerator that has it. Any other case could
    # fall back to the quadratic kernel.
    has_flash = bias is None and (on_cpu(query) or query.dtype == torch.bfloat16)
    if heads_per_kv_head > 1 and not has_flash:

        def repeat_heads(x: Tensor) -> Tensor:
            return x.repeat_interleave(heads_per_kv_head, 1)

        key = recomputed_in_backward(repeat_heads, key)
        value = recomputed_in_backward(repeat_heads, value)

    key_dim = key.shape[3]
    value_dim = value.shape[3]
    has_cudnn = kernels_for(key).cudnn_attention
    if bias is None and pads_values(key_dim, value_dim, key.element_size(), on_cpu(key), has_cudnn):
        value = functional.pad(value, (0, key_dim - value_dim))

    output = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=bias,
        dropout_p=dropout,
        is_causal=bias is None,
        enable_gqa=key.shape[1] != query.shape[1],
    )
    return output if output.shape[3] == value_dim else output[..., :value_dim]


def _block_sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, blocks: BlockMask, sinks: Tensor | None
) -> Tensor:
    """Call FlexAttention. The operands and the result are (batch, heads, positions, dim)."""
    kernel: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex_attention(query.device)
    if sinks is None:
        return kernel(query, key, value, block_mask=blocks, enable_gqa=True)

    output, auxiliary = kernel(query, key, value, block_mask=blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
    # Beside a sink, the real keys have this share of the softmax: exp(lse) / (exp(lse) + exp(sink)).
    share_of_keys = torch.sigmoid(auxiliary.lse - sinks.float()[:, None])  # (batch, heads, queries)
    return output * share_of_keys[..., None].to(output.dtype)


def flex_compiler_options(device: torch.device) -> dict[str, Any]:
    """Return the options of torch.compile for a graph that has FlexAttention.

    The compiler then times a few sizes of tile on the device, and stores the winner in its cache. The matmuls are left
    to the vendor's library, so that nothing else takes long to tune. A user who sets PyTorch's variable has chosen.
    """
    if KERNELS[device.type].is_cpu or "TORCHINDUCTOR_MAX_AUTOTUNE" in os.environ:
        return {}
    return {"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}


@cache
def _compiled_flex_attention(device: torch.device) -> Callable[..., Any]:
    """Compile FlexAttention for a model that runs eagerly. Uncompiled, FlexAttention would hold every score."""
    return torch.compile(flex_attention, dynamic=False, options=flex_compiler_options(device))
