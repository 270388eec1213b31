"""This rank's share of the model's named tensors, whatever the layout."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardsmith.model.weights import Region, declared_parameters
from shardsmith.parallel.collectives import Group, all_reduce_in_place, wait
from shardsmith.parallel.lone import LoneWeight, LoneWeights


class Copies(NamedTuple):
    """Ranks that hold the same region, besides the data parallel replicas that FSDP looks after."""

    group: Group
    see_different_work: bool  # then each has a term of the gradient; otherwise each has all of it


class Piece(NamedTuple):
    region: Region
    rows: slice  # where it lies in the shard
    owned: bool  # of all the ranks that hold this region, exactly one owns it
    copies: Copies | None


@dataclass(frozen=True)
class Shard:
    """The rows of one parameter that this rank stores and updates."""

    holder: DTensor | LoneWeight  # FSDP's parameter, or the weight that FSDP does not manage
    weights: Tensor  # fp32, sharing the holder's memory
    pieces: list[Piece]

    @property
    def gradient(self) -> Tensor:
        gradient = self.holder.gradient if isinstance(self.holder, LoneWeight) else self.holder.grad
        assert gradient is not None, f"{self.pieces[0].region.name} got no gradient"
        return gradient._local_tensor if isinstance(gradient, DTensor) else gradient


class NamedView(NamedTuple):
    region: Region
    tensor: Tensor
    owned: bool


def named_views(shards: Iterable[Shard], tensors: Iterable[Tensor]) -> Iterator[NamedView]:
    """Takes apart one tensor per shard, shaped like it: its weights, its gradient, or a state of the optimizer."""
    for shard, tensor in zip(shards, tensors, strict=True):
        for piece in shard.pieces:
            yield NamedView(piece.region, tensor[piece.rows], piece.owned)


def stored_regions(regions: list[Region], num_shards: int, shards: range) -> Iterator[tuple[int, slice, Region]]:
    """Of a parameter that stacks `regions`: one of `shards`, some of its rows, and what they hold."""
    height, top = -(-sum(region.size[0] for region in regions) // num_shards), 0  # FSDP splits as torch.chunk does
    for region in regions:
        start, bottom = max(top, shards.start * height), min(top + region.size[0], shards.stop * height)
        while start < bottom:
            shard, row = divmod(start, height)
            length = min(height - row, bottom - start)
            yield shard, slice(row, row + length), region.narrow(0, start - top, length)
            start += length
        top += region.size[0]


def find_shards(model: nn.Module, copied: dict[str, Copies], lone: LoneWeights) -> list[Shard]:
    """For a sharded model whose parameters are allocated. A parameter with no rows here is left out."""
    shards = []
    for module, attribute, regions in declared_parameters(model):
        holder = getattr(module, attribute)
        if isinstance(holder, DTensor):
            weights, fsdp = holder.to_local().detach(), holder.device_mesh
            replica, own, num_shards = fsdp.get_local_rank(0), fsdp.get_local_rank(1), fsdp.size(1)
        else:
            holder = lone.by_parameter[holder]
            weights = holder.weights
            replica, own, num_shards = 0, 0, 1
        pieces = []
        for _, rows, region in stored_regions(regions, num_shards, range(own, own + 1)):
            copies = copied.get(region.name)
            owned = replica == 0 and (copies is None or copies.group.rank == 0)
            pieces.append(Piece(region, rows, owned, copies))
        if pieces:
            shards.append(Shard(holder, weights, pieces))
    return shards


def reconcile_copies(shards: list[Shard]) -> None:
    """Gives all copies of a region the same gradient, to the bit, so that their weights never drift apart.

    Copies that did the same work are averaged too, since an accelerator's kernels need not repeat their rounding.
    """
    gradients: dict[Copies, list[Tensor]] = defaultdict(list)
    for shard in shards:
        for piece in shard.pieces:
            if piece.copies:
                gradients[piece.copies].append(shard.gradient[piece.rows].view(-1))
    for copies, parts in gradients.items():
        total = wait(all_reduce_in_place(torch.cat(parts) if len(parts) > 1 else parts[0], copies.group))
        if not copies.see_different_work:
            total /= copies.group.size
        if len(parts) > 1:
            torch._foreach_copy_(parts, total.split([len(part) for part in parts]))
