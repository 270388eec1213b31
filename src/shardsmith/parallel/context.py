"""Context parallelism: each rank holds a part of every sequence, and only attention needs the others'."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.model.attention import AttentionCore
from shardsmith.model.experts import Moe
from shardsmith.model.kernels.attention import attention
from shardsmith.model.kernels.keeping import ALWAYS, kept
from shardsmith.model.kernels.masks import Mask
from shardsmith.model.transformer import Transformer
from shardsmith.parallel.collectives import Group, all_reduce, enter, exchange, wait


def _local_chunks(shape: Shape, layout: Layout, cp_rank: int) -> list[range]:
    is_whole = shape.exchanges_heads(layout.tp, layout.cp)
    # Otherwise an early chunk and a late one, so that every rank's queries see equally many keys.
    numbers = [cp_rank] if is_whole else [cp_rank, 2 * layout.cp - 1 - cp_rank]
    length = shape.seq_len // (layout.cp * len(numbers))
    return [range(number * length, (number + 1) * length) for number in numbers]


def local_positions(shape: Shape, layout: Layout, cp_rank: int) -> np.ndarray:
    """The positions of a sequence that this rank holds."""
    return np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in _local_chunks(shape, layout, cp_rank)])


def _ulysses(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, dropout: float, sinks: Tensor | None, group: Group
) -> Tensor:
    """Trades (some positions, all heads) for (all positions, some heads), attends, and trades back."""
    batch, local_seq = query.shape[:2]
    if (repeats := group.size // math.gcd(key.shape[2], group.size)) > 1:  # so that the KV heads divide too
        key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
    # (rank, batch, local_seq, channels): by the receiver of those heads, and then by the sender of those positions.
    parts = [x.flatten(2).unflatten(2, (group.size, -1)).permute(2, 0, 1, 3) for x in (query, key, value)]
    received = exchange(torch.cat(parts, 3), group).transpose(0, 1).flatten(1, 2)
    query, key, value = (
        channels.unflatten(2, (-1, x.shape[3]))
        for channels, x in zip(received.split([part.shape[3] for part in parts], 2), (query, key, value), strict=True)
    )
    sinks = None if sinks is None else sinks.chunk(group.size)[group.rank]
    mixed = kept(ALWAYS, attention, query, key, value, mask, dropout, sinks)
    mixed = mixed.unflatten(1, (group.size, local_seq)).transpose(0, 1)
    return exchange(mixed, group).permute(1, 2, 0, 3, 4).reshape(batch, local_seq, -1, value.shape[3])


def _gathered(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, dropout: float, sinks: Tensor | None, group: Group
) -> Tensor:
    """Gathers all keys and values, and attends with this rank's two chunks of queries, which the mask places."""
    by_rank = enter(torch.cat([key.flatten(2), value.flatten(2)], 2)[None], group, scattered=True).unbind()
    early, late = zip(*(part.chunk(2, 1) for part in by_rank), strict=True)
    kv_heads = key.shape[2]
    gathered = torch.cat([*early, *late[::-1]], 1).split([kv_heads * key.shape[3], kv_heads * value.shape[3]], 2)
    key, value = (x.unflatten(2, (kv_heads, -1)) for x in gathered)
    return kept(ALWAYS, attention, query, key, value, mask, dropout, sinks)


def apply_context_parallel(model: Transformer, layout: Layout, group: Group) -> None:
    kernel = partial(_ulysses, group=group)
    if not model.shape.exchanges_heads(layout.tp, layout.cp):
        kernel, model.query_chunks = partial(_gathered, group=group), _local_chunks(model.shape, layout, group.rank)
    for module in model.modules():
        if isinstance(module, AttentionCore):
            module.kernel = kernel
        elif isinstance(module, Moe):
            module.over_whole_sequence = lambda counts: wait(all_reduce(counts, group))
