"""Causal attention with grouped heads, by the faster method for the device and the shape."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from shardsmith.config.kernels import attention_tile, keeps_attention_probabilities
from shardsmith.model.kernels.matmul import product_dtype


def attention(query: Tensor, key: Tensor, value: Tensor, documents: Tensor | None, dropout: float) -> Tensor:
    """query: (batch, queries, heads, dim); key, value: (batch, keys, kv_heads, dim); documents: (batch, keys).

    The queries are the last positions of the keys' sequence. The result is shaped like `query`.
    """
    if not query.is_cpu or torch.compiler.is_compiling():
        return fused_attention(query, key, value, documents, dropout)
    keeps = keeps_attention_probabilities(key.shape[1], key.element_size())
    is_plain = documents is None and not dropout and query.shape[1] == key.shape[1]
    if is_plain and not keeps and key.dtype == torch.float32:  # where the CPU's flash kernel wins; measured
        # A view would keep the whole of the fused projection's output for the backward pass.
        return fused_attention(query.contiguous(), key.contiguous(), value.contiguous(), None, 0.0)
    return _TiledAttention.apply(query, key, value, documents, dropout, keeps)


def fused_attention(query: Tensor, key: Tensor, value: Tensor, documents: Tensor | None, dropout: float) -> Tensor:
    """PyTorch's own kernels: flash attention, or the memory-efficient one for a mask or fp32."""
    queries, keys, group = query.shape[1], key.shape[1], query.shape[2] // key.shape[2]
    mask: Any = None
    if documents is not None:
        mask = (documents[:, -queries:, None] == documents[:, None, :]).tril(keys - queries)[:, None]
    elif queries != keys:
        mask = causal_lower_right(queries, keys)
    if group > 1 and (mask is not None or not (query.is_cpu or query.dtype == torch.bfloat16)):
        # Only flash attention takes grouped heads, and only bf16 implies an accelerator that has it. Any other case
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


def _by_kv_head(x: Tensor, kv_heads: int, factor: float = 1) -> Tensor:
    """(batch, seq, heads, dim) -> (batch x kv_heads, seq x group, dim): a group's heads become rows of one product."""
    grouped = x.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    return _copy(grouped, x.new_empty(grouped.shape), factor).flatten(2, 3).flatten(0, 1)


def _put_by_position(target: Tensor, x: Tensor, factor: float = 1) -> Tensor:
    """The inverse of `_by_kv_head`, into `target`."""
    grouped = target.unflatten(2, (len(x) // len(target), -1)).transpose(1, 2)
    _copy(x.view(grouped.shape), grouped, factor)
    return target


def _copy(source: Tensor, target: Tensor, factor: float) -> Tensor:
    return target.copy_(source) if factor == 1 else torch.mul(source, factor, out=target)


@lru_cache(8)
def _future(length: int, group: int, dtype: torch.dtype) -> Tensor:
    return torch.full((length, length), -torch.inf, dtype=dtype).triu_(1).repeat_interleave(group, 0)


class _Tiles:
    """Queries in short runs, each against only the keys that it can see."""

    def __init__(self, query_shape: torch.Size, key: Tensor, value: Tensor, documents: Tensor | None) -> None:
        """`key` and `value` are by KV head."""
        batch, self._queries, heads, dim = query_shape
        self._documents, self._kv_heads, self._size = documents, len(key) // batch, attention_tile(key.shape[1])
        self._group, self.scale, self.dtype = heads // self._kv_heads, dim**-0.5, product_dtype(key)
        self._key, self._value = key.to(self.dtype), value.to(self.dtype)

    def __iter__(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each tile's positions, and the keys and values that it sees. The last tile comes first, so that each fits
        into the memory that the one before has freed. A batched product would copy a slice anyway.
        """
        for start in reversed(range(0, self._queries, self._size)):
            end = min(start + self._size, self._queries)
            seen = self._key.shape[1] - self._queries + end
            yield slice(start, end), self._key[:, :seen].contiguous(), self._value[:, :seen].contiguous()

    def rows(self, x: Tensor, factor: float = 1) -> Tensor:
        return _by_kv_head(x, self._kv_heads, factor).to(self.dtype)

    def probabilities(self, scaled_query: Tensor, key: Tensor) -> Tensor:
        scores = torch.bmm(scaled_query, key.mT)
        length, seen = scores.shape[1] // self._group, key.shape[1]
        scores[..., -length:].add_(_future(length, self._group, self.dtype))
        if self._documents is not None:
            foreign = self._documents[:, seen - length : seen, None] != self._documents[:, None, :seen]
            by_sample = scores.view(len(foreign), -1, length, self._group, seen)
            by_sample.masked_fill_(foreign[:, None, :, None], -torch.inf)
        return torch.softmax(scores, -1, out=scores)


def _accumulate(total: Tensor | None, term: Tensor) -> Tensor:
    """In fp32. The first term is the longest."""
    if total is None:
        return term.float()
    total[:, : term.shape[1]].add_(term)
    return total


def _dropout_factors(like: Tensor, share: float, generator: torch.Generator) -> Tensor:
    return (torch.rand(like.shape, generator=generator) >= share).to(like.dtype).div_(1 - share)


class _TiledAttention(torch.autograd.Function):
    """Batched products over tiles. PyTorch's flash kernel for the CPU is slower in 16 bits and on short sequences,
    and takes quadratic memory with a mask or dropout.

    A short sequence `keeps` its probabilities for the backward pass. A long one computes them again, so that memory
    stays linear in its length.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, documents: Tensor | None, dropout: float, keeps: bool
    ) -> Tensor:
        ctx.dropout, ctx.seed = dropout, int(torch.randint(2**31, ())) if dropout else 0
        generator = torch.Generator().manual_seed(ctx.seed)
        ctx.key_shape, (key, value) = key.shape, (_by_kv_head(x, key.shape[2]) for x in (key, value))
        tiles, kept, output = _Tiles(query.shape, key, value, documents), [], query.new_empty(query.shape)
        for positions, k, v in tiles:
            q = tiles.rows(query[:, positions], tiles.scale)
            weights = tiles.probabilities(q, k)
            kept += [q.to(key.dtype), weights.to(key.dtype) if keeps else None]
            if dropout:
                weights = weights * _dropout_factors(weights, dropout, generator)
            _put_by_position(output[:, positions], torch.bmm(weights, v))
        ctx.save_for_backward(documents, key, value, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        documents, key, value, *kept = ctx.saved_tensors
        generator = torch.Generator().manual_seed(ctx.seed)
        tiles, grad_query = _Tiles(grad.shape, key, value, documents), grad.new_empty(grad.shape)
        grad_k = grad_v = None
        for (positions, k, v), q, weights in zip(tiles, kept[::2], kept[1::2], strict=True):
            q = q.to(tiles.dtype)
            weights = dropped = tiles.probabilities(q, k) if weights is None else weights.to(tiles.dtype)
            grad_out = tiles.rows(grad[:, positions])
            grad_scores = torch.bmm(grad_out, v.mT)
            if ctx.dropout:
                factors = _dropout_factors(weights, ctx.dropout, generator)
                grad_scores *= factors
                dropped = weights * factors
            grad_v = _accumulate(grad_v, torch.bmm(dropped.mT, grad_out))
            torch._softmax_backward_data(grad_scores, weights, -1, tiles.dtype, grad_input=grad_scores)
            _put_by_position(grad_query[:, positions], torch.bmm(grad_scores, k), tiles.scale)
            grad_k = _accumulate(grad_k, torch.bmm(grad_scores.mT, q))
        assert grad_k is not None and grad_v is not None
        grad_key, grad_value = (_put_by_position(key.new_empty(ctx.key_shape), x) for x in (grad_k, grad_v))
        return grad_query, grad_key, grad_value, None, None, None
