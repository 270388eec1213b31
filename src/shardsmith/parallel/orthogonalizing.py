"""Orthogonalises the gradient of each whole matrix of the layers, however it is sharded, on one rank only.

The work goes in waves, in each of which a rank takes one batch of matrices of one shape. An all-to-all inside each
replica brings it their regions, and another takes them back. Then the replicas broadcast their results in turn.

Every rank works out by itself where all regions lie, so the plan needs no messages, and holds in a rehearsal too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardsmith.architecture.kernels import newton_schulz_batches
from shardsmith.model.kernels.newton_schulz import newton_schulz
from shardsmith.model.weights import Region, declared_parameters
from shardsmith.parallel.collectives import Group
from shardsmith.parallel.mesh import Mesh
from shardsmith.parallel.shards import Shard, named_views, stored_regions


class _Matrix(NamedTuple):
    shape: tuple[int, ...]
    regions: dict[int, Region]  # by the rank that stores it, among those of one replica

    @property
    def first_holder(self) -> int:
        return min(self.regions)


class _Slot(NamedTuple):
    """A region, in the batch of the rank that orthogonalises it."""

    matrix: int
    region: Region


class _Wave(NamedTuple):
    """One rank's part. The lists have an entry for each rank of its replica."""

    batch_shape: tuple[int, ...]
    sent: list[list[Region]]
    received: list[list[_Slot]]
    returned: list[list[_Slot]]  # more than `received`, where ranks hold copies
    results: dict[int, list[list[Region]]]  # what comes back to it, and to the rank in its place in other replicas


def _is_covered(region: Region) -> bool:
    return region.name.startswith("layers.") and region.spec.is_linear_map


def _matrices(regions: list[Region], num_shards: int, tp: int) -> Iterator[_Matrix]:
    """Of one parameter. A replica's ranks are numbered as (shard, tp)."""
    assert all(map(_is_covered, regions)), f"{regions[0].name} shares a parameter with another optimizer's tensor"
    stored: dict[str, dict[int, Region]] = defaultdict(dict)
    for tp_rank in range(tp):
        parts = [region.tp_part(tp_rank, tp) for region in regions]
        for shard, _, region in stored_regions(parts, num_shards, range(num_shards)):
            stored[region.name][shard * tp + tp_rank] = region
    return (_Matrix(region.shape, stored[region.name]) for region in regions)


def _batches(matrices: list[_Matrix], num_workers: int) -> Iterator[list[_Matrix]]:
    """Neighbours in this order are stored on different ranks, and a batch's matrices on the same, where possible."""
    alike: dict[tuple[int, ...], list[_Matrix]] = defaultdict(list)
    for matrix in sorted(matrices, key=lambda one: one.first_holder):
        alike[matrix.shape].append(matrix)
    for shape, size in newton_schulz_batches({shape: len(some) for shape, some in alike.items()}, num_workers):
        batches = [alike[shape][start : start + size] for start in range(0, len(alike[shape]), size)]
        stride = -(-len(batches) // num_workers)
        yield from chain.from_iterable(batches[first::stride] for first in range(stride))


def _assign(batches: list[list[_Matrix]], num_replicas: int, num_ranks: int) -> dict[tuple[int, int], list[_Matrix]]:
    """One wave, by (replica, rank). A rank that stores some of a batch has less to receive."""
    free = {rank: list(range(num_replicas)) for rank in range(num_ranks)}
    assigned = {}
    for batch in batches:
        rank = next(rank for rank in chain(batch[0].regions, free) if rank in free)
        assigned[free[rank].pop(), rank] = batch
        if not free[rank]:
            del free[rank]
    return assigned


def _sources(matrix: _Matrix, worker: int) -> dict[int, Region]:
    """One holder of each region: the worker itself, or else the nearest."""
    farthest_first = sorted(matrix.regions, key=lambda rank: -abs(rank - worker))
    return {rank: matrix.regions[rank] for rank in {matrix.regions[one].offset: one for one in farthest_first}.values()}


def _plan_wave(batches: list[list[_Matrix]], replicas: Group, ranks: Group) -> _Wave:
    assigned, everyone = _assign(batches, replicas.size, ranks.size), range(ranks.size)
    own = assigned.get((replicas.rank, ranks.rank), [])
    shape = (len(own), *own[0].shape) if own else (0, 0, 0)
    wave = _Wave(shape, [[] for _ in everyone], [[] for _ in everyone], [[] for _ in everyone], {})
    for index, matrix in enumerate(own):
        for slots, regions in ((wave.received, _sources(matrix, ranks.rank)), (wave.returned, matrix.regions)):
            for rank, region in regions.items():
                slots[rank].append(_Slot(index, region))
    for (replica, worker), batch in sorted(assigned.items()):
        if replica not in wave.results:
            wave.results[replica] = [[] for _ in everyone]
        for matrix in (matrix for matrix in batch if ranks.rank in matrix.regions):
            wave.results[replica][worker].append(region := matrix.regions[ranks.rank])
            if replica == replicas.rank and ranks.rank in _sources(matrix, worker):
                wave.sent[worker].append(region)
    return wave


def _sizes(parts: list[list[Tensor]]) -> list[int]:
    return [sum(tensor.numel() for tensor in part) for part in parts]


def _parts_of(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    return [part.view(one.shape) for part, one in zip(flat.split([one.numel() for one in like]), like, strict=True)]


def _pack(parts: list[list[Tensor]], like: Tensor) -> Tensor:
    flat = like.new_empty(sum(_sizes(parts)))
    if tensors := list(chain(*parts)):
        torch._foreach_copy_(_parts_of(flat, tensors), tensors)
    return flat


def _unpack(flat: Tensor, parts: list[list[Tensor]]) -> None:
    if tensors := list(chain(*parts)):
        torch._foreach_copy_(tensors, _parts_of(flat, tensors))


def exchange(sent: Tensor, sent_sizes: list[int], received_sizes: list[int], group: Group) -> Tensor:
    if group.size == 1:
        return sent
    received = sent.new_empty(sum(received_sizes))
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group.handle)
    return received


def broadcast(flat: Tensor, source: int, group: Group) -> Tensor:
    if group.size > 1 and len(flat):
        dist.broadcast(flat, group=group.handle, group_src=source)
    return flat


class _Team:
    """The ranks that store the same matrices: `replicas` of as many `ranks` as hold them all once."""

    def __init__(self, matrices: list[_Matrix], replicas: Group, ranks: Group) -> None:
        self._replicas, self._ranks, num_workers = replicas, ranks, replicas.size * ranks.size
        batches = list(_batches(matrices, num_workers))
        starts = range(0, len(batches), num_workers)
        self.waves = [_plan_wave(batches[start : start + num_workers], replicas, ranks) for start in starts]

    def run(self, wave: _Wave, gradients: dict[str, Tensor], like: Tensor, steps: int) -> None:
        def stored(regions: list[list[Region]]) -> list[list[Tensor]]:
            return [[gradients[region.name] for region in part] for part in regions]

        own_result = self._work(wave, stored, like, steps) if self._replicas.rank in wave.results else like
        for replica, regions in wave.results.items():
            parts = stored(regions)
            flat = own_result if replica == self._replicas.rank else like.new_empty(sum(_sizes(parts)))
            _unpack(broadcast(flat, replica, self._replicas), parts)

    def _work(
        self, wave: _Wave, stored: Callable[[list[list[Region]]], list[list[Tensor]]], like: Tensor, steps: int
    ) -> Tensor:
        batch = like.new_empty(wave.batch_shape)
        sent, results = stored(wave.sent), stored(wave.results[self._replicas.rank])
        received, returned = (
            [[batch[index][region.slices] for index, region in part] for part in slots]
            for slots in (wave.received, wave.returned)
        )
        _unpack(exchange(_pack(sent, like), _sizes(sent), _sizes(received), self._ranks), received)
        if len(batch):
            newton_schulz(batch, steps)
        return exchange(_pack(returned, like), _sizes(returned), _sizes(results), self._ranks)


class Orthogonalizer:
    """Every rank must build it, since it creates process groups, and every rank must call it."""

    def __init__(self, model: nn.Module, shards: list[Shard], mesh: Mesh, like: Tensor) -> None:
        """The matrices travel, and are multiplied, on `like`'s device and in its type."""
        self._shards, self._like = [shard for shard in shards if self.covers(shard)], like
        self._teams = []
        planned: dict[str, Region] = {}
        for of_experts in (False, True) if mesh.has_expert_units else (False,):
            tp = mesh.layout.expert_parts if of_experts else mesh.layout.tp
            replicas, ranks = mesh.holders(of_experts)
            matrices = [
                matrix
                for _, _, regions in declared_parameters(model)
                if any(map(_is_covered, regions))
                and of_experts == (mesh.has_expert_units and regions[0].spec.is_expert)
                for matrix in _matrices(regions, ranks.size // tp, tp)
            ]
            self._teams.append(_Team(matrices, replicas, ranks))
            planned |= {own.name: own for matrix in matrices if (own := matrix.regions.get(ranks.rank))}
        assert planned == {piece.region.name: piece.region for shard in self._shards for piece in shard.pieces}

    def covers(self, shard: Shard) -> bool:
        return _is_covered(shard.pieces[0].region)

    def orthogonalize_gradients(self, steps: int) -> None:
        """In place. Copies of a region must be equal, and stay so to the bit."""
        views = named_views(self._shards, (shard.gradient for shard in self._shards))
        gradients = {view.region.name: view.tensor for view in views}
        for team in self._teams:
            for wave in team.waves:
                team.run(wave, gradients, self._like, steps)
