"""Context parallelism: each rank holds some positions of every sequence, and only mixers need the other ranks'.

A mixer is the part of a layer that lets positions see each other, such as attention. Attention has two methods here.
`_ulysses` is used where the heads divide among the ranks (`Shape.exchanges_heads`), and `_with_gathered_keys`
otherwise. Recurrent mixers always trade positions for heads.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.model.hooks import part_modules
from shardsmith.model.kernels.attention import attention
from shardsmith.model.kernels.masks import Mask
from shardsmith.model.kernels.selective_checkpoint import SAVE_ALWAYS, saving_result
from shardsmith.model.transformer import Transformer
from shardsmith.parallel.collectives import Group, all_reduce, enter, exchange, leave, wait


def _chunk_numbers(shape: Shape, layout: Layout, cp_rank: int) -> list[int]:
    """Say which of a sequence's equal chunks a rank holds.

    With cp = 2, Ulysses has two chunks, one on each rank. Gathering keys has four: rank 0 holds 0 and 3, and rank 1
    holds 1 and 2.
    """
    if shape.exchanges_heads(layout.tp, layout.cp):
        return [cp_rank]
    # An early chunk and a late one, so that every rank's queries see equally many keys.
    return [cp_rank, 2 * layout.cp - 1 - cp_rank]


def _local_chunks(shape: Shape, layout: Layout, cp_rank: int) -> list[range]:
    numbers = _chunk_numbers(shape, layout, cp_rank)
    length = shape.seq_len // (layout.cp * len(numbers))
    return [range(number * length, (number + 1) * length) for number in numbers]


def local_positions(shape: Shape, layout: Layout, cp_rank: int) -> np.ndarray:
    """Return the positions of a sequence that a rank holds."""
    return np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in _local_chunks(shape, layout, cp_rank)])


def _ulysses(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, dropout: float, sinks: Tensor | None, group: Group
) -> Tensor:
    """Trade (some positions, all heads) for (all positions, some heads), attend, and trade back."""
    batch, local_seq = query.shape[:2]
    repeats = group.size // math.gcd(key.shape[2], group.size)
    if repeats > 1:  # so that the KV heads divide too
        key, value = (x.repeat_interleave(repeats, 2) for x in (key, value))

    # (rank, batch, local_seq, channels): by the receiver of those heads, and then by the sender of those positions.
    parts = [x.flatten(2).unflatten(2, (group.size, -1)).permute(2, 0, 1, 3) for x in (query, key, value)]
    received = exchange(torch.cat(parts, 3), group).transpose(0, 1).flatten(1, 2)  # (batch, seq, channels)
    received_parts = received.split([part.shape[3] for part in parts], 2)
    query, key, value = (
        channels.unflatten(2, (-1, x.shape[3])) for channels, x in zip(received_parts, (query, key, value), strict=True)
    )
    if sinks is not None:
        sinks = sinks.chunk(group.size)[group.rank]

    mixed = saving_result(SAVE_ALWAYS, attention, query, key, value, mask, dropout, sinks)
    # (batch, seq, own heads, value_dim) -> (rank, batch, local_seq, own heads, value_dim), by who holds the positions.
    mixed = mixed.unflatten(1, (group.size, local_seq)).transpose(0, 1)
    return exchange(mixed, group).permute(1, 2, 0, 3, 4).reshape(batch, local_seq, -1, value.shape[3])


def _with_gathered_keys(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, dropout: float, sinks: Tensor | None, group: Group
) -> Tensor:
    """Gather all keys and values, and attend with this rank's two chunks of queries, which the mask places."""
    # For each rank, (batch, local_seq, the keys' and the values' channels). `enter` serves as an all-gather whose
    # backward pass returns the summed gradients to the rank that the keys came from.
    by_rank = enter(torch.cat([key.flatten(2), value.flatten(2)], 2)[None], group, scattered=True).unbind()
    early, late = zip(*(part.chunk(2, 1) for part in by_rank), strict=True)
    kv_heads = key.shape[2]
    # The early chunks rise with the rank and the late ones fall, so this restores the sequence's order.
    gathered = torch.cat([*early, *late[::-1]], 1).split([kv_heads * key.shape[3], kv_heads * value.shape[3]], 2)
    key, value = (x.unflatten(2, (kv_heads, -1)) for x in gathered)
    return saving_result(SAVE_ALWAYS, attention, query, key, value, mask, dropout, sinks)


class _ContextRanks:
    """The services that `model.hooks.ContextRanks` describes."""

    def __init__(self, shape: Shape, layout: Layout, group: Group) -> None:
        self.size = group.size
        self.rank = group.rank
        kernel = _ulysses if shape.exchanges_heads(layout.tp, layout.cp) else _with_gathered_keys
        self.attention: Callable[..., Tensor] = partial(kernel, group=group)
        self._group = group
        # The numbers of the ranks' chunks, one rank after another, and for each number its place in that list.
        self._held_chunks = [number for rank in range(self.size) for number in _chunk_numbers(shape, layout, rank)]
        self._places = [self._held_chunks.index(number) for number in range(len(self._held_chunks))]

    def sum(self, x: Tensor) -> Tensor:
        return wait(all_reduce(x, self._group))

    def gather_sequences(self, x: Tensor) -> Tensor:
        by_rank = enter(x.transpose(0, 1), self._group, scattered=True)  # (seq, batch, width)
        chunks = by_rank.transpose(0, 1).chunk(len(self._places), 1)
        return torch.cat([chunks[place] for place in self._places], 1)

    def sum_and_scatter(self, x: Tensor) -> Tensor:
        chunks = x.transpose(0, 1).chunk(len(self._places))
        by_rank = torch.cat([chunks[number] for number in self._held_chunks])  # (seq, batch, width)
        return leave(by_rank, self._group, scattered=True).transpose(0, 1)

    def to_heads(self, x: Tensor) -> Tensor:
        received = exchange(x.movedim(2, 0), self._group)  # (senders, batch, their positions, width)
        chunks = [chunk for sent in received.unbind() for chunk in sent.chunk(len(self._places) // self.size, 1)]
        return torch.cat([chunks[place] for place in self._places], 1)

    def to_positions(self, x: Tensor) -> Tensor:
        chunks = x.transpose(0, 1).chunk(len(self._places))
        by_rank = torch.cat([chunks[number] for number in self._held_chunks]).unflatten(0, (self.size, -1))
        return exchange(by_rank, self._group).permute(2, 1, 0, 3)  # from (senders, positions, batch, width)


def apply_context_parallel(model: Transformer, layout: Layout, group: Group) -> None:
    """Adapt a model to holding only this rank's positions."""
    if not model.shape.exchanges_heads(layout.tp, layout.cp):
        model.query_chunks = _local_chunks(model.shape, layout, group.rank)
    ranks = _ContextRanks(model.shape, layout, group)
    for module in part_modules(model):
        module.split_context(ranks)
