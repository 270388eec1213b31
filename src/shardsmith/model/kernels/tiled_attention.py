"""Attention as batched matmuls over tiles of queries, for the CPU and for masks that a device has no kernel for.

PyTorch's flash kernel for the CPU is slower in 16 bits and on short sequences, and takes quadratic memory with a mask
or dropout.

Tensors have two layouts here. "By position" is the model's: (batch, seq, heads, dim). "By KV head" is the matmuls':
(batch x kv_heads, seq x group, dim), where `group` heads share a KV head, and so become rows of one matmul.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardsmith.architecture.kernels import attention_tile
from shardsmith.devices.kernels import on_cpu
from shardsmith.model.kernels.compiling import opaque
from shardsmith.model.kernels.masks import Mask
from shardsmith.model.kernels.matmul import matmul_dtype
from shardsmith.model.kernels.selective_checkpoint import may_recompute_inputs


def _copy_scaled(source: Tensor, target: Tensor, factor: float) -> None:
    if factor == 1:
        target.copy_(source)
    else:
        torch.mul(source, factor, out=target)


def _by_kv_head(x: Tensor, kv_heads: int, factor: float = 1) -> Tensor:
    """Copy x, times `factor`, from the layout by position into the layout by KV head."""
    grouped = x.unflatten(2, (kv_heads, -1)).transpose(1, 2)  # (batch, kv_heads, seq, group, dim)
    copy = x.new_empty(grouped.shape)
    _copy_scaled(grouped, copy, factor)
    return copy.flatten(2, 3).flatten(0, 1)


def _put_by_position(target: Tensor, x: Tensor, factor: float = 1) -> None:
    """Copy x, times `factor`, from the layout by KV head into `target`, which is by position."""
    kv_heads = len(x) // len(target)
    grouped = target.unflatten(2, (kv_heads, -1)).transpose(1, 2)  # (batch, kv_heads, seq, group, dim)
    _copy_scaled(x.view(grouped.shape), grouped, factor)


def _empty_output(query: Tensor, value: Tensor) -> Tensor:
    return query.new_empty(*query.shape[:3], value.shape[-1])


@lru_cache(8)
def _causal_bias(length: int, group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return what hides later keys among a tile's own positions: (length x group, length), -inf above the diagonal."""
    square = torch.full((length, length), -torch.inf, dtype=dtype, device=device).triu_(1)
    return square.repeat_interleave(group, 0)


def _accumulate(total: Tensor | None, term: Tensor, keys: slice, num_keys: int) -> Tensor:
    """Add one tile's term for these `keys` to an fp32 sum of (batch x kv_heads, num_keys, dim), and return the sum."""
    if total is None and term.shape[1] == num_keys:
        return term.float()
    if total is None:
        total = term.new_zeros(len(term), num_keys, term.shape[2], dtype=torch.float32)
    total[:, keys].add_(term)
    return total


class _Options(NamedTuple):
    """All that attention depends on besides the query, the key and the value."""

    first_keys: Tensor | None  # the `Mask`'s: (batch, queries)
    chunk_starts: list[int]  # the `Mask`'s: the position at which each chunk of queries begins
    dropout: float
    seed: Tensor | None  # a scalar on the host, from which both passes draw the same dropout masks
    sinks: Tensor | None  # (heads,)


class _Tiles:
    """One pass of attention over short runs of queries, each against only the keys that it can see."""

    def __init__(
        self, query_shape: torch.Size, key: Tensor, value: Tensor, options: _Options, saves_probabilities: bool
    ) -> None:
        """Prepare a pass. `query_shape` is by position, and `key` and `value` are by KV head."""
        batch, num_queries, heads, _ = query_shape
        self._num_queries = num_queries
        self._options = options
        self._saves_probabilities = saves_probabilities
        self._kv_heads = len(key) // batch
        self._group = heads // self._kv_heads
        self._scale = key.shape[2] ** -0.5
        self._dtype = matmul_dtype(key)
        self._key = key.to(self._dtype)
        self._value = value.to(self._dtype)
        self._generator: torch.Generator | None = None
        if options.seed is not None:
            self._generator = torch.Generator(key.device).manual_seed(int(options.seed))

    def _spans(self) -> Iterator[tuple[slice, slice]]:
        """Yield each tile's slice of the queries, and its slice of the keys.

        The last tile, which has the most keys, comes first, so that each fits into memory that the one before freed.
        """
        chunk_starts = self._options.chunk_starts
        chunk_length = self._num_queries // len(chunk_starts)
        tile_length = attention_tile(self._key.shape[1])
        for chunk in reversed(range(len(chunk_starts))):
            for offset in reversed(range(0, chunk_length, tile_length)):
                length = min(tile_length, chunk_length - offset)
                first_query = chunk * chunk_length + offset
                first_key = self._first_key(first_query, tile_length)
                end_key = chunk_starts[chunk] + offset + length
                yield slice(first_query, first_query + length), slice(first_key, end_key)

    def _first_key(self, first_query: int, tile_length: int) -> int:
        """Return the key at which a tile begins. The mask hides all earlier keys from all of its queries."""
        first_keys = self._options.first_keys
        # What is saved must not depend on the data, or a run could outgrow its trial.
        if first_keys is None or not on_cpu(first_keys) or self._saves_probabilities:
            return 0
        earliest = int(first_keys[:, first_query].min())
        return earliest // tile_length * tile_length  # few shapes, since each needs its own kernel

    def _keys_and_values(self, keys: slice) -> tuple[Tensor, Tensor]:
        """Return a tile's keys and values. They are made contiguous here, since a bmm would copy them anyway."""
        return self._key[:, keys].contiguous(), self._value[:, keys].contiguous()

    def _matmul_rows(self, x: Tensor, factor: float = 1) -> Tensor:
        """Turn a tile that is by position into rows by KV head, times `factor`, in the matmuls' type."""
        return _by_kv_head(x, self._kv_heads, factor).to(self._dtype)

    def _by_head(self, rows: Tensor) -> Tensor:
        """View (batch x kv_heads, queries x group) as (batch, kv_heads, queries, group)."""
        return rows.view(-1, self._kv_heads, rows.shape[1] // self._group, self._group)

    def _probabilities(self, scaled_query: Tensor, key: Tensor, queries: slice, keys: slice) -> Tensor:
        """Return the softmax of a tile's masked scores: (batch x kv_heads, queries x group, keys)."""
        length = queries.stop - queries.start
        scores = torch.bmm(scaled_query, key.mT)
        scores[..., -length:].add_(_causal_bias(length, self._group, self._dtype, key.device))

        first_keys = self._options.first_keys
        if first_keys is not None:
            # (batch, queries, keys)
            is_hidden = torch.arange(keys.start, keys.stop, device=key.device) < first_keys[:, queries, None]
            by_sample = scores.view(len(first_keys), -1, length, self._group, key.shape[1])
            by_sample.masked_fill_(is_hidden[:, None, :, None], -torch.inf)

        sinks = self._options.sinks
        if sinks is None:
            return torch.softmax(scores, -1, out=scores)
        # A row's log-sum-exp is its largest score less the log of its largest probability. Beside a sink, the real
        # keys have the share exp(lse) / (exp(lse) + exp(sink)) of the softmax.
        max_score = self._by_head(scores.amax(-1)).float()
        probabilities = torch.softmax(scores, -1, out=scores)
        max_probability = self._by_head(probabilities.amax(-1)).float()
        share_of_keys = torch.sigmoid(max_score - max_probability.log() - sinks.view(self._kv_heads, 1, -1))
        return probabilities.mul_(share_of_keys.view(len(probabilities), -1, 1).to(self._dtype))

    def _dropout_factors(self, like: Tensor) -> Tensor:
        """Draw the next tile's dropout mask: 0 for a dropped probability, and 1 / (1 - dropout) for the others."""
        dropout = self._options.dropout
        draws = torch.rand(like.shape, generator=self._generator, device=like.device)
        return (draws >= dropout).to(like.dtype).div_(1 - dropout)

    def scaled_queries(self, query: Tensor) -> Iterator[Tensor]:
        """Yield each tile's queries by KV head, divided by the square root of their width."""
        for queries, _ in self._spans():
            yield self._matmul_rows(query[:, queries], self._scale)

    def forward(self, query: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor | None]]:
        """Return the output, each tile's scaled queries, and each tile's probabilities or None if it saves none."""
        output = _empty_output(query, self._value)
        saved_queries = []
        saved_probabilities = []
        for (queries, keys), tile_query in zip(self._spans(), self.scaled_queries(query), strict=True):
            tile_key, tile_value = self._keys_and_values(keys)
            probabilities = self._probabilities(tile_query, tile_key, queries, keys)
            saved_queries.append(tile_query.to(query.dtype))
            saved_probabilities.append(probabilities.to(query.dtype) if self._saves_probabilities else None)
            if self._options.dropout:
                probabilities = probabilities * self._dropout_factors(probabilities)
            _put_by_position(output[:, queries], torch.bmm(probabilities, tile_value))
        return output, saved_queries, saved_probabilities

    def backward(
        self, grad: Tensor, scaled_queries: Iterator[Tensor], saved_probabilities: Iterator[Tensor | None]
    ) -> list[Tensor]:
        """Return the gradients of the query, the key and the value, all by position, and that of the sinks.

        A tile for which `saved_probabilities` gives None, or nothing, has its probabilities recomputed.
        """
        _, num_keys, key_dim = self._key.shape
        grad_query = grad.new_empty(*grad.shape[:3], key_dim)
        grad_key_sum = None  # these two are by KV head, in fp32
        grad_value_sum = None
        grad_sinks = grad.new_zeros(self._kv_heads, self._group, dtype=torch.float32)

        for (queries, keys), tile_query in zip(self._spans(), scaled_queries, strict=True):
            tile_query = tile_query.to(self._dtype)
            tile_key, tile_value = self._keys_and_values(keys)
            probabilities = next(saved_probabilities, None)
            if probabilities is None:
                probabilities = self._probabilities(tile_query, tile_key, queries, keys)
            else:
                probabilities = probabilities.to(self._dtype)
            after_dropout = probabilities

            # Back through the matmul with the values, and through dropout.
            grad_output = self._matmul_rows(grad[:, queries])
            grad_scores = torch.bmm(grad_output, tile_value.mT)  # so far, the gradient of the probabilities
            if self._options.dropout:
                factors = self._dropout_factors(probabilities)
                grad_scores *= factors
                after_dropout = probabilities * factors
            grad_value_sum = _accumulate(grad_value_sum, torch.bmm(after_dropout.mT, grad_output), keys, num_keys)

            # Back through the softmax, in place.
            torch._softmax_backward_data(grad_scores, probabilities, -1, self._dtype, grad_input=grad_scores)
            if self._options.sinks is not None:  # the gradients of a softmax's scores, with the sink's, add up to 0
                grad_sinks -= self._by_head(grad_scores.sum(-1, dtype=torch.float32)).sum((0, 2))

            # Back through the matmul of the queries with the keys.
            _put_by_position(grad_query[:, queries], torch.bmm(grad_scores, tile_key), self._scale)
            grad_key_sum = _accumulate(grad_key_sum, torch.bmm(grad_scores.mT, tile_query), keys, num_keys)

        assert grad_key_sum is not None and grad_value_sum is not None
        grad_key = self._by_position(grad_key_sum, like=grad)
        grad_value = self._by_position(grad_value_sum, like=grad)
        del grad_key_sum, grad_value_sum
        return [grad_query, grad_key, grad_value, grad_sinks.flatten().to(grad.dtype)]

    def _by_position(self, x: Tensor, like: Tensor) -> Tensor:
        """Copy (batch x kv_heads, keys, dim) into a new (batch, keys, kv_heads, dim), in `like`'s type."""
        _, num_keys, dim = x.shape
        result = like.new_empty(len(like), num_keys, self._kv_heads, dim)
        _put_by_position(result, x)
        return result


class _SavingRearranged(torch.autograd.Function):
    """Tiled attention that saves its operands by KV head, so that the backward pass need not rearrange them again."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,  # the options have their values. They are passed here to get a gradient
        options: _Options,
        saves_probabilities: bool,
    ) -> Tensor:
        ctx.options = options
        ctx.saves_probabilities = saves_probabilities
        kv_heads = key.shape[2]
        key = _by_kv_head(key, kv_heads)
        value = _by_kv_head(value, kv_heads)
        tiles = _Tiles(query.shape, key, value, options, saves_probabilities)
        output, scaled_queries, probabilities = tiles.forward(query)
        ctx.save_for_backward(key, value, *scaled_queries, *probabilities)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        key, value, *by_tile = ctx.saved_tensors
        num_tiles = len(by_tile) // 2
        scaled_queries = iter(by_tile[:num_tiles])
        probabilities = iter(by_tile[num_tiles:])
        tiles = _Tiles(grad.shape, key, value, ctx.options, ctx.saves_probabilities)
        grad_query, grad_key, grad_value, grad_sinks = tiles.backward(grad, scaled_queries, probabilities)
        has_sinks = ctx.options.sinks is not None
        return grad_query, grad_key, grad_value, grad_sinks if has_sinks else None, None, None


def _tiles_from_inputs(query: Tensor, key: Tensor, value: Tensor, options: _Options) -> _Tiles:
    """Prepare a pass that saves no probabilities, from operands that are by position."""
    kv_heads = key.shape[2]
    key = _by_kv_head(key, kv_heads)
    value = _by_kv_head(value, kv_heads)
    return _Tiles(query.shape, key, value, options, saves_probabilities=False)


@opaque(like=lambda query, key, value, *_: _empty_output(query, value))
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
    """Run the forward pass as one operator. An operator cannot take a record, so the options come one by one."""
    options = _Options(first_keys=first_keys, chunk_starts=chunk_starts, dropout=dropout, seed=seed, sinks=sinks)
    output, _, _ = _tiles_from_inputs(query, key, value, options).forward(query)
    return output


def _fake_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    heads = query.shape[2]
    return [
        query.new_empty(query.shape),
        key.new_empty(key.shape),
        value.new_empty(value.shape),
        query.new_empty(heads),
    ]


@opaque(like=_fake_backward)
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
    """Run the backward pass as one operator, and return the gradients of the query, key, value and sinks."""
    options = _Options(first_keys=first_keys, chunk_starts=chunk_starts, dropout=dropout, seed=seed, sinks=sinks)
    tiles = _tiles_from_inputs(query, key, value, options)
    return tiles.backward(grad, tiles.scaled_queries(query), saved_probabilities=iter(()))


class _SavingInputs(torch.autograd.Function):
    """Tiled attention that saves only its inputs, which the compiler or selective checkpointing may recompute."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        first_keys: Tensor | None,
        chunk_starts: list[int],
        dropout: float,
        seed: Tensor | None,
        sinks: Tensor | None,
    ) -> Tensor:
        ctx.chunk_starts = chunk_starts
        ctx.dropout = dropout
        ctx.save_for_backward(query, key, value, first_keys, seed, sinks)
        return _tiled_forward(query, key, value, first_keys, chunk_starts, dropout, seed, sinks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, first_keys, seed, sinks = ctx.saved_tensors
        grad_query, grad_key, grad_value, grad_sinks = _tiled_backward(
            grad, query, key, value, first_keys, ctx.chunk_starts, ctx.dropout, seed, sinks
        )
        return grad_query, grad_key, grad_value, None, None, None, None, None if sinks is None else grad_sinks


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | None,
    dropout: float,
    saves_probabilities: bool,
    sinks: Tensor | None,
) -> Tensor:
    """Compute attention tile by tile. The shapes are those of `attention`.

    `saves_probabilities` is for short sequences, and counts only in eager code that is not recomputed. Otherwise the
    backward pass recomputes the probabilities, so that memory stays linear in the sequence's length.
    """
    if mask is None:
        first_keys = None
        chunk_starts = [0]
    else:
        first_keys = mask.first_keys
        chunk_starts = mask.chunk_starts
    seed = torch.randint(2**31, ()) if dropout else None
    if may_recompute_inputs():
        return _SavingInputs.apply(query, key, value, first_keys, chunk_starts, dropout, seed, sinks)

    options = _Options(
        first_keys=first_keys,
        chunk_starts=chunk_starts,
        dropout=dropout,
        seed=seed,
        sinks=None if sinks is None else sinks.detach(),
    )
    return _SavingRearranged.apply(query, key, value, sinks, options, saves_probabilities)
