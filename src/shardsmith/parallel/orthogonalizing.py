"""Orthogonalises the gradient of each whole matrix of the layers for Muon, however it is sharded, on one rank only.

A replica is a set of ranks that together store each matrix once. The work goes in waves, in each of which a rank is the
worker for one batch of matrices of one shape. An all-to-all inside each replica brings a worker the regions of its
batch, and another takes them back. Then the replicas broadcast their results in turn.

Every rank works out by itself where all regions lie, so the plan needs no messages, and holds in a rehearsal too.

A holder of a matrix is a rank that stores a region of it. For example, dp = 4 and tp = 2 with weights sharded over 2
ranks make two replicas of four holders each. A wave then has eight workers, and so up to eight batches.
"""

from collections import defaultdict
from collections.abc import Iterator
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
    """A whole matrix, and where its regions are stored."""

    shape: tuple[int, ...]
    regions: dict[int, Region]  # by the rank that stores each, among the ranks of one replica

    @property
    def first_holder(self) -> int:
        return min(self.regions)


_Batch = list[_Matrix]  # matrices of one shape, which a worker orthogonalises together
_TensorsByRank = list[list[Tensor]]  # the tensors that go to, or come from, each rank of a replica


class _Slot(NamedTuple):
    """The place of a region in the batch of the worker that orthogonalises it."""

    matrix_index: int
    region: Region


class _Wave(NamedTuple):
    """One rank's part in a wave. Each outer list has an entry for each rank of its replica."""

    # As a worker:
    batch_shape: tuple[int, ...]
    received: list[list[_Slot]]  # from each holder
    returned: list[list[_Slot]]  # to each holder. These are more than `received`, where ranks hold copies
    # As a holder of regions:
    sent: list[list[Region]]  # to each worker
    # By replica, and then by worker: what comes back to the rank that has this rank's place in that replica.
    results: dict[int, list[list[Region]]]


def _is_covered(region: Region) -> bool:
    """Tell whether the region is of a matrix that Muon updates."""
    return region.name.startswith("layers.") and region.spec.is_linear_map


def _matrices_of_parameter(regions: list[Region], num_shards: int, tp: int) -> list[_Matrix]:
    """Return the matrices of a parameter that stacks `regions`. A replica's ranks are numbered as (shard, tp)."""
    assert all(map(_is_covered, regions)), f"{regions[0].name} shares a parameter with another optimizer's tensor"
    stored_by_name: dict[str, dict[int, Region]] = defaultdict(dict)
    for tp_rank in range(tp):
        tp_parts = [region.tp_part(tp_rank, tp) for region in regions]
        for shard, _, stored in stored_regions(tp_parts, num_shards, range(num_shards)):
            rank = shard * tp + tp_rank
            stored_by_name[stored.name][rank] = stored
    return [_Matrix(shape=region.shape, regions=stored_by_name[region.name]) for region in regions]


def _batches(matrices: list[_Matrix], num_workers: int) -> Iterator[_Batch]:
    """Group the matrices into batches, and yield those in the order in which the waves take them.

    Where possible, a batch's matrices are stored on the same ranks, and consecutive batches on different ranks.
    """
    by_shape: dict[tuple[int, ...], list[_Matrix]] = defaultdict(list)
    for matrix in sorted(matrices, key=lambda matrix: matrix.first_holder):
        by_shape[matrix.shape].append(matrix)

    counts = {shape: len(same_shape) for shape, same_shape in by_shape.items()}
    for shape, batch_size in newton_schulz_batches(counts, num_workers):
        same_shape = by_shape[shape]
        batches = [same_shape[start : start + batch_size] for start in range(0, len(same_shape), batch_size)]
        num_waves = -(-len(batches) // num_workers)
        for wave in range(num_waves):
            # The batches are sorted by holder, so a stride takes them from holders that are far apart.
            yield from batches[wave::num_waves]


def _assign_workers(batches: list[_Batch], num_replicas: int, num_ranks: int) -> dict[tuple[int, int], _Batch]:
    """Give each batch of a wave to a worker, and return the batches by their worker's (replica, rank)."""
    free_replicas = {rank: list(range(num_replicas)) for rank in range(num_ranks)}  # in which each rank has no batch
    assigned = {}
    for batch in batches:
        # A rank that stores some of the batch has less to receive, so those are tried first.
        candidates = chain(batch[0].regions, free_replicas)
        rank = next(candidate for candidate in candidates if candidate in free_replicas)
        replica = free_replicas[rank].pop()
        assigned[replica, rank] = batch
        if not free_replicas[rank]:
            del free_replicas[rank]
    return assigned


def _sources(matrix: _Matrix, worker: int) -> dict[int, Region]:
    """Choose one holder to send each region of a matrix: the worker itself, or else the nearest. Keyed by holder."""
    farthest_first = sorted(matrix.regions, key=lambda rank: -abs(rank - worker))
    holder_by_offset = {}
    for rank in farthest_first:
        holder_by_offset[matrix.regions[rank].offset] = rank  # a nearer holder of a copy replaces a farther one
    return {rank: matrix.regions[rank] for rank in holder_by_offset.values()}


def _slots_by_rank(regions_by_matrix: list[dict[int, Region]], num_ranks: int) -> list[list[_Slot]]:
    """List each rank's slots in a batch, given the regions of each of the batch's matrices by rank."""
    slots: list[list[_Slot]] = [[] for _ in range(num_ranks)]
    for matrix_index, regions in enumerate(regions_by_matrix):
        for rank, region in regions.items():
            slots[rank].append(_Slot(matrix_index=matrix_index, region=region))
    return slots


def _plan_wave(batches: list[_Batch], replicas: Group, ranks: Group) -> _Wave:
    """Work out this rank's part in the wave that orthogonalises `batches`."""
    assigned = _assign_workers(batches, replicas.size, ranks.size)

    own_batch = assigned.get((replicas.rank, ranks.rank), [])
    batch_shape = (len(own_batch), *own_batch[0].shape) if own_batch else (0, 0, 0)
    received = _slots_by_rank([_sources(matrix, ranks.rank) for matrix in own_batch], ranks.size)
    returned = _slots_by_rank([matrix.regions for matrix in own_batch], ranks.size)

    sent: list[list[Region]] = [[] for _ in range(ranks.size)]
    results: dict[int, list[list[Region]]] = {}
    for (replica, worker), batch in sorted(assigned.items()):
        if replica not in results:
            results[replica] = [[] for _ in range(ranks.size)]
        for matrix in batch:
            if ranks.rank not in matrix.regions:
                continue
            region = matrix.regions[ranks.rank]
            results[replica][worker].append(region)
            if replica == replicas.rank and ranks.rank in _sources(matrix, worker):
                sent[worker].append(region)
    return _Wave(batch_shape=batch_shape, received=received, returned=returned, sent=sent, results=results)


def _gradient_views(regions_by_rank: list[list[Region]], gradients: dict[str, Tensor]) -> _TensorsByRank:
    """Look up this rank's stored gradient of each region."""
    return [[gradients[region.name] for region in regions] for regions in regions_by_rank]


def _batch_views(slots_by_rank: list[list[_Slot]], batch: Tensor) -> _TensorsByRank:
    """Return each slot's view of a worker's batch, which is (matrices, rows, columns)."""
    return [[batch[slot.matrix_index][slot.region.slices] for slot in slots] for slots in slots_by_rank]


def _sizes(by_rank: _TensorsByRank) -> list[int]:
    """Count the elements that each rank has."""
    return [sum(tensor.numel() for tensor in tensors) for tensors in by_rank]


def _split_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """Split a flat buffer into views with the shapes of `tensors`."""
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def _pack(by_rank: _TensorsByRank, like: Tensor) -> Tensor:
    """Copy the tensors, end to end, into a new flat buffer of `like`'s type and device."""
    flat = like.new_empty(sum(_sizes(by_rank)))
    tensors = list(chain(*by_rank))
    if tensors:
        torch._foreach_copy_(_split_like(flat, tensors), tensors)
    return flat


def _unpack(flat: Tensor, by_rank: _TensorsByRank) -> None:
    """Copy a flat buffer into the tensors. This undoes `_pack`."""
    tensors = list(chain(*by_rank))
    if tensors:
        torch._foreach_copy_(tensors, _split_like(flat, tensors))


def exchange(sent: Tensor, sent_sizes: list[int], received_sizes: list[int], group: Group) -> Tensor:
    """Run an all-to-all on a flat buffer, and return what arrives. A rehearsal wraps this function."""
    if group.size == 1:
        return sent
    received = sent.new_empty(sum(received_sizes))
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group.handle)
    return received


def broadcast(flat: Tensor, source: int, group: Group) -> Tensor:
    """Overwrite `flat` with that of the group's rank `source`, and return it. A rehearsal wraps this function."""
    if group.size > 1 and len(flat):
        dist.broadcast(flat, group=group.handle, group_src=source)
    return flat


class _Team:
    """The ranks that store the same matrices, and so share the work on them."""

    def __init__(self, matrices: list[_Matrix], replicas: Group, ranks: Group, like: Tensor) -> None:
        """Plan the waves. `ranks` are those of this replica, and `replicas` those in this rank's place in each one."""
        self._replicas = replicas
        self._ranks = ranks
        self._like = like
        num_workers = replicas.size * ranks.size
        batches = list(_batches(matrices, num_workers))
        starts = range(0, len(batches), num_workers)
        self.waves = [_plan_wave(batches[start : start + num_workers], replicas, ranks) for start in starts]

    def run(self, wave: _Wave, gradients: dict[str, Tensor], steps: int) -> None:
        """Run one wave, and overwrite the `gradients` that it covers with their results."""
        own_replica = self._replicas.rank
        own_result = None
        if own_replica in wave.results:  # in a last wave, a replica may have no batch
            own_result = self._orthogonalize_in_replica(wave, gradients, steps)

        for replica, regions in wave.results.items():
            targets = _gradient_views(regions, gradients)
            if replica == own_replica:
                assert own_result is not None
                flat = own_result
            else:
                flat = self._like.new_empty(sum(_sizes(targets)))
            _unpack(broadcast(flat, replica, self._replicas), targets)

    def _orthogonalize_in_replica(self, wave: _Wave, gradients: dict[str, Tensor], steps: int) -> Tensor:
        """Gather this rank's batch, orthogonalise it and send it back. Returns this rank's regions' results, packed."""
        batch = self._like.new_empty(wave.batch_shape)
        sent = _gradient_views(wave.sent, gradients)
        results = _gradient_views(wave.results[self._replicas.rank], gradients)
        received = _batch_views(wave.received, batch)
        returned = _batch_views(wave.returned, batch)

        _unpack(self._all_to_all(sent, received), received)
        if len(batch):
            newton_schulz(batch, steps)
        return self._all_to_all(returned, results)

    def _all_to_all(self, outgoing: _TensorsByRank, incoming: _TensorsByRank) -> Tensor:
        """Send `outgoing` inside the replica. Returns what arrives, packed, which has the sizes of `incoming`."""
        return exchange(_pack(outgoing, self._like), _sizes(outgoing), _sizes(incoming), self._ranks)


def _team_matrices(model: nn.Module, mesh: Mesh, of_experts: bool, replica_size: int) -> list[_Matrix]:
    """List the matrices of the experts' own team, or else all the other matrices that Muon updates."""
    tp = mesh.layout.expert_parts if of_experts else mesh.layout.tp
    matrices = []
    for _, _, regions in declared_parameters(model):
        if not any(map(_is_covered, regions)):
            continue
        is_in_expert_unit = mesh.has_expert_units and regions[0].spec.is_expert
        if is_in_expert_unit == of_experts:
            matrices += _matrices_of_parameter(regions, num_shards=replica_size // tp, tp=tp)
    return matrices


class Orthogonalizer:
    """Orthogonalises the gradients of a sharded model's matrices.

    Every rank must build it, since it creates process groups, and every rank must call it.
    """

    def __init__(self, model: nn.Module, shards: list[Shard], mesh: Mesh, like: Tensor) -> None:
        """Plan the work. The matrices will travel, and be multiplied, on `like`'s device and in its type."""
        self._shards = [shard for shard in shards if self.covers(shard)]
        self._teams: list[_Team] = []
        planned_regions = self._add_team(model, mesh, like, of_experts=False)
        if mesh.has_expert_units:  # other ranks hold the experts than the rest, so they have a team of their own
            planned_regions |= self._add_team(model, mesh, like, of_experts=True)

        actual_regions = {piece.region.name: piece.region for shard in self._shards for piece in shard.pieces}
        assert planned_regions == actual_regions

    def _add_team(self, model: nn.Module, mesh: Mesh, like: Tensor, of_experts: bool) -> dict[str, Region]:
        """Plan one team's work. Returns the regions that this rank stores according to that plan, by name."""
        replicas, ranks = mesh.holders(of_experts)
        matrices = _team_matrices(model, mesh, of_experts, replica_size=ranks.size)
        self._teams.append(_Team(matrices, replicas, ranks, like))
        own_regions = [matrix.regions[ranks.rank] for matrix in matrices if ranks.rank in matrix.regions]
        return {region.name: region for region in own_regions}

    def covers(self, shard: Shard) -> bool:
        """Tell whether this shard's gradient is one that gets orthogonalised."""
        return _is_covered(shard.pieces[0].region)

    def orthogonalize_gradients(self, steps: int) -> None:
        """Orthogonalise the gradients in place, by `steps` Newton-Schulz iterations.

        Where ranks hold copies of a region, those must be equal, and they stay so to the bit.
        """
        views = named_views(self._shards, (shard.gradient for shard in self._shards))
        gradients = {view.region.name: view.tensor for view in views}
        for team in self._teams:
            for wave in team.waves:
                team.run(wave, gradients, steps)
