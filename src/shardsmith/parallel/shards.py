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
    # True if the ranks use their copies on different tokens or heads. Each then has a term of the gradient, and
    # `reconcile_copies` sums them. If False, each has the whole gradient already, and they are averaged.
    see_different_work: bool


class Piece(NamedTuple):
    """Some rows of a shard that are one region of a named tensor."""

    region: Region
    rows: slice  # where it lies in the shard
    # Of all the ranks that hold this region, exactly one owns it. The gradient norm counts only owned pieces.
    owned: bool
    copies: Copies | None  # None if only data parallel replicas hold the same region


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
    """The values of one region, as a view of a live tensor."""

    region: Region
    tensor: Tensor
    owned: bool


def named_views(shards: Iterable[Shard], tensors: Iterable[Tensor]) -> Iterator[NamedView]:
    """Take apart one tensor for each shard, shaped like it: its weights, its gradient, or a moment of the optimizer."""
    for shard, tensor in zip(shards, tensors, strict=True):
        for piece in shard.pieces:
            yield NamedView(region=piece.region, tensor=tensor[piece.rows], owned=piece.owned)


def stored_regions(regions: list[Region], num_shards: int, shards: range) -> Iterator[tuple[int, slice, Region]]:
    """Say what some shards store of a parameter that stacks `regions`.

    Each item has the number of one of `shards`, some of that shard's rows, and the region that those rows hold.

    For example, take a query of 6 rows stacked on a key of 2, in two shards. Shard 0 has the query's first 4 rows.
    Shard 1 yields two items: the query's last 2 rows, and then the key.
    """
    total_rows = sum(region.size[0] for region in regions)
    shard_rows = -(-total_rows // num_shards)  # FSDP splits as torch.chunk does
    top = 0  # the parameter's row at which the region begins
    for region in regions:
        start = max(top, shards.start * shard_rows)
        end = min(top + region.size[0], shards.stop * shard_rows)
        while start < end:
            shard, row = divmod(start, shard_rows)
            length = min(shard_rows - row, end - start)
            yield shard, slice(row, row + length), region.narrow(0, start - top, length)
            start += length
        top += region.size[0]


def find_shards(model: nn.Module, copied: dict[str, Copies], lone: LoneWeights) -> list[Shard]:
    """List this rank's shards of a model whose parameters are allocated. A parameter with no rows here is left out."""
    shards = []
    for module, attribute, regions in declared_parameters(model):
        holder = getattr(module, attribute)
        if isinstance(holder, DTensor):
            weights = holder.to_local().detach()
            mesh = holder.device_mesh  # (replicas, shards)
            replica = mesh.get_local_rank(0)
            own_shard = mesh.get_local_rank(1)
            num_shards = mesh.size(1)
        else:
            holder = lone.by_parameter[holder]
            weights = holder.weights
            replica = 0
            own_shard = 0
            num_shards = 1

        pieces = []
        for _, rows, region in stored_regions(regions, num_shards, range(own_shard, own_shard + 1)):
            copies = copied.get(region.name)
            owned = replica == 0 and (copies is None or copies.group.rank == 0)
            pieces.append(Piece(region=region, rows=rows, owned=owned, copies=copies))
        if pieces:
            shards.append(Shard(holder=holder, weights=weights, pieces=pieces))
    return shards


def reconcile_copies(shards: list[Shard]) -> None:
    """Give all copies of a region the same gradient, to the bit, so that their weights never drift apart.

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
