"""Causal attention with grouped heads, by the fastest method for the device, the shape and the mask."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

from shardsmith.architecture.kernels import keeps_attention_probabilities, pads_values
from shardsmith.devices.kernels import KERNELS, kernels_for, on_cpu
from shardsmith.model.kernels.compiling import not_kept
from shardsmith.model.kernels.keeping import are_inputs_free
from shardsmith.model.kernels.masks import Mask
from shardsmith.model.kernels.tiled_attention import tiled_attention
from shardsmith.model.kernels.widened_attention import widened_flash_attention


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, dropout: float, sinks: Tensor | None = None
) -> Tensor:
    """query: (batch, queries, heads, dim); key: (batch, keys, kv_heads, dim); value: the same, or with fewer channels.

    The result has the queries' positions and heads, and the values' channels. With no mask, the queries and the keys
    are the same positions, and each sees all up to its own. `sinks`, which need a mask, are (heads,): a further score
    in each softmax, whose key has no value.
    """
    keeps = on_cpu(key) and keeps_attention_probabilities(key.shape[1], key.element_size())
    if mask is None:  # the CPU's flash kernel wins only on long sequences that it multiplies in fp32; measured
        is_widened = key.dtype in kernels_for(key).emulated_types and value.shape == key.shape
        is_tiled = on_cpu(key) and (keeps or dropout > 0 or not (key.dtype == torch.float32 or is_widened))
    else:
        is_widened = False
        is_tiled = mask.blocks is None and mask.bias is None
    if is_tiled:
        return tiled_attention(query, key, value, mask, dropout, keeps, sinks)
    if query.is_contiguous() and not are_inputs_free():  # the last view of the fused projection's output
        value = value.contiguous()
    if is_widened:
        return widened_flash_attention(query, key, value)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if mask is None or mask.blocks is None:
        return _fused(query, key, value, None if mask is None else mask.bias, dropout).transpose(1, 2)
    kernel: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex_attention(query.device)
    if sinks is None:
        return kernel(query, key, value, block_mask=mask.blocks, enable_gqa=True).transpose(1, 2)
    mixed, found = kernel(query, key, value, block_mask=mask.blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
    left_to_keys = torch.sigmoid(found.lse - sinks.float()[:, None])  # (batch, heads, queries)
    return (mixed * left_to_keys[..., None].to(mixed.dtype)).transpose(1, 2)


def flex_compiler_options(device: torch.device) -> dict[str, Any]:
    """Return the options of torch.compile for a graph that has FlexAttention.

    The compiler then times a few sizes of tile on the device, and keeps the winner in its cache. The matmuls are left
    to the vendor's library, so that nothing else takes long to tune. A user who sets PyTorch's variable has chosen.
    """
    if KERNELS[device.type].is_cpu or "TORCHINDUCTOR_MAX_AUTOTUNE" in os.environ:
        return {}
    return {"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}


@cache
def _compiled_flex_attention(device: torch.device) -> Callable[..., Any]:
    """Uncompiled, it would hold every score."""
    return torch.compile(flex_attention, dynamic=False, options=flex_compiler_options(device))


def _fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """PyTorch's own kernels: cuDNN's or flash attention, or the memory-efficient one for a bias or fp32.

    Here the heads come before the positions.
    """
    group = query.shape[1] // key.shape[1]
    if group > 1 and (bias is not None or not (on_cpu(query) or query.dtype == torch.bfloat16)):
        # Only flash attention takes grouped heads, and only bf16 implies an accelerator that has it. Any other case
        # could fall back to the quadratic kernel.
        key, value = (not_kept(lambda x: x.repeat_interleave(group, 1), x) for x in (key, value))
    key_dim = key.shape[3]
    value_dim = value.shape[3]
    has_cudnn = kernels_for(key).cudnn_attention
    if bias is None and pads_values(key_dim, value_dim, key.element_size(), on_cpu(key), has_cudnn):
        value = functional.pad(value, (0, key_dim - value_dim))
    mixed = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=bias,
        dropout_p=dropout,
        is_causal=bias is None,
        enable_gqa=key.shape[1] != query.shape[1],
    )
    return mixed if mixed.shape[3] == value_dim else mixed[..., :value_dim]
