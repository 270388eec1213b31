"""Context parallelism: each rank holds a part of every sequence, and only attention needs the others'."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from shardsmith.config.layout import Layout
from shardsmith.config.rules import exchanges_heads
from shardsmith.config.shape import Shape
from shardsmith.model.experts import Moe
from shardsmith.model.kernels.attention import attention
from shardsmith.model.layers import AttentionCore
from shardsmith.parallel.collectives import Group, all_reduce, enter, exchange, wait


def local_positions(shape: Shape, layout: Layout, cp_rank: int) -> np.ndarray:
    """The positions of a sequence that this rank holds."""
    if exchanges_heads(shape, layout):
        return np.arange(shape.seq_len).reshape(layout.cp, -1)[cp_rank]
    # An early chunk and a late one, so that every rank's queries see equally many keys.
    return np.arange(shape.seq_len).reshape(2 * layout.cp, -1)[[cp_rank, -1 - cp_rank]].flatten()


def _ulysses(
    query: Tensor, key: Tensor, value: Tensor, documents: Tensor | None, dropout: float, group: Group
) -> Tensor:
    """Trades (some positions, all heads) for (all positions, some heads), attends, and trades back."""
    batch, local_seq, _, dim = query.shape
    if (repeats := group.size // math.gcd(key.shape[2], group.size)) > 1:  # so that the KV heads divide too
        key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
    one_each = [1] * group.size
    # (rank, batch, local_seq, heads, dim): by the receiver of those heads, and then by the sender of those positions.
    parts = [x.unflatten(2, (group.size, -1)).permute(2, 0, 1, 3, 4) for x in (query, key, value)]
    received = exchange(torch.cat(parts, 3), group, one_each, one_each)
    query, key, value = received.transpose(0, 1).flatten(1, 2).split([part.shape[3] for part in parts], 2)
    mixed = attention(query, key, value, documents, dropout).unflatten(1, (group.size, local_seq)).transpose(0, 1)
    return exchange(mixed, group, one_each, one_each).permute(1, 2, 0, 3, 4).reshape(batch, local_seq, -1, dim)


def _gathered(
    query: Tensor, key: Tensor, value: Tensor, documents: Tensor | None, dropout: float, group: Group
) -> Tensor:
    """Gathers all keys and values, and attends with this rank's two chunks of queries."""
    chunk = query.shape[1] // 2
    by_rank = enter(torch.cat([key, value], 2)[None], group, scattered=True).unbind()
    early, late = zip(*(part.chunk(2, 1) for part in by_rank), strict=True)
    key, value = torch.cat([*early, *late[::-1]], 1).chunk(2, 2)
    mixed = []
    for queries, chunks_seen in zip(query.chunk(2, 1), (group.rank + 1, 2 * group.size - group.rank), strict=True):
        seen = chunks_seen * chunk
        seen_documents = None if documents is None else documents[:, :seen]
        mixed.append(attention(queries, key[:, :seen], value[:, :seen], seen_documents, dropout))
    return torch.cat(mixed, 1)


def apply_context_parallel(model: nn.Module, shape: Shape, layout: Layout, group: Group) -> None:
    kernel = partial(_ulysses if exchanges_heads(shape, layout) else _gathered, group=group)
    for module in model.modules():
        if isinstance(module, AttentionCore):
            module.kernel = kernel
        elif isinstance(module, Moe):
            module.over_whole_sequence = lambda counts: wait(all_reduce(counts, group))
