"""Attention as batched matmuls over tiles of queries, for the CPU and for masks that a device has no kernel for.

PyTorch's flash kernel for the CPU is slower in 16 bits and on short sequences, and takes quadratic memory with a mask
or dropout.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardsmith.architecture.kernels import attention_tile
from shardsmith.devices.kernels import on_cpu
from shardsmith.model.kernels.compiling import opaque
from shardsmith.model.kernels.keeping import are_inputs_free
from shardsmith.model.kernels.masks import Mask
from shardsmith.model.kernels.matmul import matmul_dtype


def _by_kv_head(x: Tensor, kv_heads: int, factor: float = 1) -> Tensor:
    """(batch, seq, heads, dim) -> (batch x kv_heads, seq x group, dim): a group's heads become rows of one matmul."""
    grouped = x.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    return _copy(grouped, x.new_empty(grouped.shape), factor).flatten(2, 3).flatten(0, 1)


def _put_by_position(target: Tensor, x: Tensor, factor: float = 1) -> Tensor:
    """The inverse of `_by_kv_head`, into `target`."""
    grouped = target.unflatten(2, (len(x) // len(target), -1)).transpose(1, 2)
    _copy(x.view(grouped.shape), grouped, factor)
    return target


def _copy(source: Tensor, target: Tensor, factor: float) -> Tensor:
    return target.copy_(source) if factor == 1 else torch.mul(source, factor, out=target)


def _output(query: Tensor, value: Tensor) -> Tensor:
    return query.new_empty(*query.shape[:3], value.shape[-1])


@lru_cache(8)
def _future(length: int, group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((length, length), -torch.inf, dtype=dtype, device=device).triu_(1).repeat_interleave(group, 0)


def _accumulate(total: Tensor | None, term: Tensor, keys: slice, num_keys: int) -> Tensor:
    """In fp32."""
    if total is None and term.shape[1] == num_keys:
        return term.float()
    if total is None:
        total = term.new_zeros(len(term), num_keys, term.shape[2], dtype=torch.float32)
    total[:, keys].add_(term)
    return total


class _Options(NamedTuple):
    first_keys: Tensor | None  # these two are a `Mask`'s
    chunk_starts: list[int]
    dropout: float
    seed: Tensor | None  # on the host
    sinks: Tensor | None


class _Tiles:
    """Queries in short runs, each against only the keys that it can see."""

    def __init__(self, query_shape: torch.Size, key: Tensor, value: Tensor, options: _Options, keeps: bool) -> None:
        """`key` and `value` are by KV head."""
        batch, self._queries, heads, _ = query_shape
        dim = key.shape[2]
        self._options, self._keeps, self._kv_heads = options, keeps, len(key) // batch
        self._group, self._scale, self._dtype = heads // self._kv_heads, dim**-0.5, matmul_dtype(key)
        self._key, self._value = key.to(self._dtype), value.to(self._dtype)
        self._generator = None if options.seed is None else torch.Generator(key.device).manual_seed(int(options.seed))

    def _spans(self) -> Iterator[tuple[slice, slice]]:
        """Of each tile's queries, and of its keys. The last comes first, so that each fits into the memory that the
        one before has freed.
        """
        first_keys, starts = self._options[:2]
        size, chunk = attention_tile(self._key.shape[1]), self._queries // len(starts)
        for number, offset in reversed(list(product(range(len(starts)), range(0, chunk, size)))):
            row, length, first = number * chunk + offset, min(size, chunk - offset), 0
            # What is kept must not depend on the data, or a run could outgrow its trial.
            if first_keys is not None and on_cpu(first_keys) and not self._keeps:
                first = int(first_keys[:, row].min()) // size * size  # few shapes, since each needs its own kernel
            yield slice(row, row + length), slice(first, starts[number] + offset + length)

    def _rows(self, x: Tensor, factor: float = 1) -> Tensor:
        return _by_kv_head(x, self._kv_heads, factor).to(self._dtype)

    def _probabilities(self, scaled_query: Tensor, key: Tensor, queries: slice, keys: slice) -> Tensor:
        scores, length = torch.bmm(scaled_query, key.mT), queries.stop - queries.start
        scores[..., -length:].add_(_future(length, self._group, self._dtype, key.device))
        if (first_keys := self._options.first_keys) is not None:
            is_earlier = torch.arange(keys.start, keys.stop, device=key.device) < first_keys[:, queries, None]
            by_sample = scores.view(len(first_keys), -1, length, self._group, key.shape[1])
            by_sample.masked_fill_(is_earlier[:, None, :, None], -torch.inf)
        if self._options.sinks is None:
            return torch.softmax(scores, -1, out=scores)
        largest = self._by_head(scores.amax(-1)).float()
        likeliest = self._by_head(torch.softmax(scores, -1, out=scores).amax(-1)).float()
        left_to_keys = torch.sigmoid(largest - likeliest.log() - self._options.sinks.view(self._kv_heads, 1, -1))
        return scores.mul_(left_to_keys.view(len(scores), -1, 1).to(self._dtype))

    def _by_head(self, rows: Tensor) -> Tensor:
        """(batch x kv_heads, queries x group) -> (batch, kv_heads, queries, group)."""
        return rows.view(-1, self._kv_heads, rows.shape[1] // self._group, self._group)

    def _dropout_factors(self, like: Tensor) -> Tensor:
        draws, share = torch.rand(like.shape, generator=self._generator, device=like.device), self._options.dropout
        return (draws >= share).to(like.dtype).div_(1 - share)

    def scaled_queries(self, query: Tensor) -> Iterator[Tensor]:
        return (self._rows(query[:, queries], self._scale) for queries, _ in self._spans())

    def forward(self, query: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor | None]]:
        """The output, and each tile's scaled queries and, if they are kept, its probabilities."""
        output, scaled, kept = _output(query, self._value), [], []
        for (queries, keys), q in zip(self._spans(), self.scaled_queries(query), strict=True):
            k, v = self._key[:, keys].contiguous(), self._value[:, keys].contiguous()  # a bmm would copy them anyway
            weights = self._probabilities(q, k, queries, keys)
            scaled.append(q.to(query.dtype))
            kept.append(weights.to(query.dtype) if self._keeps else None)
            if self._options.dropout:
                weights = weights * self._dropout_factors(weights)
            _put_by_position(output[:, queries], torch.bmm(weights, v))
        return output, scaled, kept

    def backward(self, grad: Tensor, scaled: Iterator[Tensor], kept: Iterator[Tensor | None]) -> list[Tensor]:
        _, num_keys, key_dim = self._key.shape
        grad_query = grad.new_empty(*grad.shape[:3], key_dim)
        grad_k = grad_v = None
        grad_sinks = grad.new_zeros(self._kv_heads, self._group, dtype=torch.float32)
        for (queries, keys), q in zip(self._spans(), scaled, strict=True):
            q, k, v = q.to(self._dtype), self._key[:, keys].contiguous(), self._value[:, keys].contiguous()
            weights = next(kept, None)
            weights = dropped = self._probabilities(q, k, queries, keys) if weights is None else weights.to(self._dtype)
            grad_out = self._rows(grad[:, queries])
            grad_scores = torch.bmm(grad_out, v.mT)
            if self._options.dropout:
                factors = self._dropout_factors(weights)
                grad_scores *= factors
                dropped = weights * factors
            grad_v = _accumulate(grad_v, torch.bmm(dropped.mT, grad_out), keys, num_keys)
            torch._softmax_backward_data(grad_scores, weights, -1, self._dtype, grad_input=grad_scores)
            if self._options.sinks is not None:  # the gradients of a softmax's scores add up to 0
                grad_sinks -= self._by_head(grad_scores.sum(-1, dtype=torch.float32)).sum((0, 2))
            _put_by_position(grad_query[:, queries], torch.bmm(grad_scores, k), self._scale)
            grad_k = _accumulate(grad_k, torch.bmm(grad_scores.mT, q), keys, num_keys)
        assert grad_k is not None and grad_v is not None
        by_position = len(grad), num_keys, self._kv_heads
        grad_k, grad_v = (_put_by_position(grad.new_empty(*by_position, x.shape[2]), x) for x in (grad_k, grad_v))
        return [grad_query, grad_k, grad_v, grad_sinks.flatten().to(grad.dtype)]


class _Eager(torch.autograd.Function):
    """Saves its operands as it has rearranged them."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, options: _Options, keeps: bool) -> Tensor:
        """`_` are the options' sinks, which get a gradient."""
        ctx.options, ctx.keeps, (key, value) = options, keeps, (_by_kv_head(x, key.shape[2]) for x in (key, value))
        output, scaled, kept = _Tiles(query.shape, key, value, options, keeps).forward(query)
        ctx.save_for_backward(key, value, *scaled, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        key, value, *rest = ctx.saved_tensors
        scaled, kept = iter(rest[: len(rest) // 2]), iter(rest[len(rest) // 2 :])
        *grads, grad_sinks = _Tiles(grad.shape, key, value, ctx.options, ctx.keeps).backward(grad, scaled, kept)
        return *grads, None if ctx.options.sinks is None else grad_sinks, None, None


def _fresh_tiles(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> _Tiles:
    key, value = (_by_kv_head(x, key.shape[2]) for x in (key, value))
    return _Tiles(query.shape, key, value, _Options(*options), keeps=False)


@opaque(like=lambda query, key, value, *_: _output(query, value))
def _tiled_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first_keys: Tensor | None,
    chunk_starts: list[int],
    dropout: float,
    seed: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    return _fresh_tiles(query, key, value, first_keys, chunk_starts, dropout, seed, sinks).forward(query)[0]


@opaque(like=lambda _, *inputs: [*(x.new_empty(x.shape) for x in inputs[:3]), inputs[0].new_empty(inputs[0].shape[2])])
def _tiled_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first_keys: Tensor | None,
    chunk_starts: list[int],
    dropout: float,
    seed: Tensor | None,
    sinks: Tensor | None,
) -> list[Tensor]:
    tiles = _fresh_tiles(query, key, value, first_keys, chunk_starts, dropout, seed, sinks)
    return tiles.backward(grad, tiles.scaled_queries(query), iter(()))


class _InGraph(torch.autograd.Function):
    """Saves its inputs alone, which leaves the compiler free to compute them again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        first_keys, ctx.chunk_starts, ctx.dropout, seed, sinks = options
        ctx.save_for_backward(query, key, value, first_keys, seed, sinks)
        return _tiled_forward(query, key, value, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, first_keys, seed, sinks = ctx.saved_tensors
        *grads, grad_sinks = _tiled_backward(
            grad, query, key, value, first_keys, ctx.chunk_starts, ctx.dropout, seed, sinks
        )
        return *grads, None, None, None, None, None if sinks is None else grad_sinks


def tiled_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, dropout: float, keeps: bool, sinks: Tensor | None
) -> Tensor:
    """As `attention`. Run eagerly, a short sequence `keeps` its probabilities for the backward pass. Otherwise they are
    computed again, so that memory stays linear in its length.
    """
    first_keys, starts = (None, [0]) if mask is None else (mask.first_keys, mask.chunk_starts)
    seed = torch.randint(2**31, ()) if dropout else None
    if are_inputs_free():
        return _InGraph.apply(query, key, value, first_keys, starts, dropout, seed, sinks)
    options = _Options(first_keys, starts, dropout, seed, None if sinks is None else sinks.detach())
    return _Eager.apply(query, key, value, sinks, options, keeps)
