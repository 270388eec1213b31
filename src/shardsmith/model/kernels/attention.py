"""Causal attention with grouped heads, by the faster method for the device and the shape."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from shardsmith.config.kernels import ATTENTION_TILE, keeps_attention_probabilities
from shardsmith.model.kernels.matmul import product_dtype


def attention(query: Tensor, key: Tensor, value: Tensor, documents: Tensor | None, dropout: float) -> Tensor:
    """query: (batch, queries, heads, dim); key, value: (batch, keys, kv_heads, dim); documents: (batch, keys).

    The queries are the last positions of the keys' sequence. The result is shaped like `query`.
    """
    if query.is_cpu and not torch.compiler.is_compiling():
        return _TiledAttention.apply(query, key, value, documents, dropout)
    return fused_attention(query, key, value, documents, dropout)


def fused_attention(query: Tensor, key: Tensor, value: Tensor, documents: Tensor | None, dropout: float) -> Tensor:
    """PyTorch's own kernels: flash attention, or the memory-efficient one for a mask or fp32."""
    queries, keys, group = query.shape[1], key.shape[1], query.shape[2] // key.shape[2]
    mask: Any = None
    if documents is not None:
        mask = (documents[:, -queries:, None] == documents[:, None, :]).tril(keys - queries)[:, None]
    elif queries != keys:
        mask = causal_lower_right(queries, keys)
    if group > 1 and (mask is not None or query.dtype != torch.bfloat16):
        # Only flash attention takes grouped heads, and only bf16 implies a device that has it. Any other case
        # could fall back to the quadratic kernel.
        key, value = key.repeat_interleave(group, 2), value.repeat_interleave(group, 2)
    return functional.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        enable_gqa=key.shape[2] != query.shape[2],
    ).transpose(1, 2)


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """(batch, seq, heads, dim) -> (batch x kv_heads, seq x group, dim): a group's heads become rows of one product."""
    batch, seq, heads, dim = x.shape
    grouped = x.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    return grouped.reshape(batch * kv_heads, seq * heads // kv_heads, dim)


def _by_position(x: Tensor, shape: torch.Size) -> Tensor:
    """The inverse of `_by_kv_head`."""
    batch, seq, _, dim = shape
    return x.view(batch, x.shape[0] // batch, seq, -1, dim).transpose(1, 2).reshape(shape)


class _Tiles:
    """Queries in runs of ATTENTION_TILE positions, each against only the keys that it can see."""

    def __init__(self, query: Tensor, key: Tensor, documents: Tensor | None, group: int) -> None:
        self.query, self.key, self.documents, self.group = query, key, documents, group
        self.scale = query.shape[-1] ** -0.5
        future = torch.full((ATTENTION_TILE, ATTENTION_TILE), -torch.inf, dtype=query.dtype).triu_(1)
        self._future = future.repeat_interleave(group, 0)

    def __iter__(self) -> Iterator[tuple[slice, int]]:
        """Each tile's rows, and how many keys it sees."""
        queries = self.query.shape[1] // self.group
        for start in range(0, queries, ATTENTION_TILE):
            end = min(start + ATTENTION_TILE, queries)
            yield slice(start * self.group, end * self.group), self.key.shape[1] - queries + end

    def scaled_product(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=self.scale)

    def probabilities(self, rows: slice, seen: int) -> Tensor:
        scores = self.scaled_product(self.query[:, rows], self.key[:, :seen].mT)
        length = scores.shape[1] // self.group
        scores[..., -length:].add_(self._future[: scores.shape[1], :length])
        if self.documents is not None:
            foreign = self.documents[:, seen - length : seen, None] != self.documents[:, None, :seen]
            by_sample = scores.view(len(foreign), -1, length, self.group, seen)
            by_sample.masked_fill_(foreign[:, None, :, None], -torch.inf)
        return torch.softmax(scores, -1, out=scores)


def _dropout_factors(like: Tensor, share: float, generator: torch.Generator) -> Tensor:
    return (torch.rand(like.shape, generator=generator) >= share).to(like.dtype).div_(1 - share)


class _TiledAttention(torch.autograd.Function):
    """Batched products over tiles. On the CPU this beats PyTorch's flash kernel, whose backward pass is slow.

    A short sequence keeps its probabilities for the backward pass. A long one computes them again, so that memory
    stays linear in its length.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, documents: Tensor | None, dropout: float
    ) -> Tensor:
        ctx.query_shape, ctx.key_shape, ctx.dropout = query.shape, key.shape, dropout
        ctx.seed = int(torch.randint(2**31, ())) if dropout else 0
        generator = torch.Generator().manual_seed(ctx.seed)
        stored = [_by_kv_head(x, key.shape[2]).contiguous() for x in (query, key, value)]
        q, k, v = (x.to(product_dtype(query)) for x in stored)
        tiles, kept, output = _Tiles(q, k, documents, query.shape[2] // key.shape[2]), [], torch.empty_like(stored[0])
        for rows, seen in tiles:
            weights = tiles.probabilities(rows, seen)
            if keeps_attention_probabilities(key.shape[1]):
                kept.append(weights.to(query.dtype))
            if dropout:
                weights = weights * _dropout_factors(weights, dropout, generator)
            output[:, rows] = weights @ v[:, :seen]
        ctx.save_for_backward(documents, *stored, *kept)
        return _by_position(output, query.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        documents, q, k, v, *kept = ctx.saved_tensors
        kv_heads, dtype = ctx.key_shape[2], product_dtype(grad)
        generator = torch.Generator().manual_seed(ctx.seed)
        grad_q = torch.empty_like(q)
        grad_k, grad_v = (torch.zeros_like(k, dtype=torch.float32) for _ in range(2))
        q, k, v, grad_out = (x.to(dtype) for x in (q, k, v, _by_kv_head(grad, kv_heads)))
        tiles = _Tiles(q, k, documents, ctx.query_shape[2] // kv_heads)
        for number, (rows, seen) in enumerate(tiles):
            weights = dropped = kept[number].to(dtype) if kept else tiles.probabilities(rows, seen)
            grad_weights = grad_out[:, rows] @ v[:, :seen].mT
            if ctx.dropout:
                factors = _dropout_factors(weights, ctx.dropout, generator)
                grad_weights *= factors
                dropped = weights * factors
            grad_v[:, :seen] += dropped.mT @ grad_out[:, rows]
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, dtype)
            grad_q[:, rows] = tiles.scaled_product(grad_scores, k[:, :seen])
            grad_k[:, :seen] += tiles.scaled_product(grad_scores.mT, q[:, rows])
        grad_key, grad_value = (_by_position(x.to(grad.dtype), ctx.key_shape) for x in (grad_k, grad_v))
        return _by_position(grad_q, ctx.query_shape), grad_key, grad_value, None, None
