"""What Muon changes on a pipeline rank: one moment fewer for its matrices, and Newton-Schulz iterations on them.

Muon orthogonalises whole matrices, so each is gathered on one rank, its *worker*. A *batch* is matrices of one shape
that a worker takes at once, and a *wave* is one batch for each worker. `parallel/orthogonalizing.py` does what is
predicted here. `planner/__init__.py` defines the planner's other terms.
"""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

from shardsmith.architecture.kernels import newton_schulz_batches
from shardsmith.config.layout import Layout
from shardsmith.planner.rates import Rates
from shardsmith.planner.setting import FP32_BYTES, HALF_BYTES, LayerMix, PipelineRank, Setting, sharding_of

_MatrixCounts = tuple[tuple[tuple[int, ...], int], ...]  # pairs of a shape, and the number of matrices that have it


class MuonCost(NamedTuple):
    """What Muon costs one rank in a step. Every field is 0 under another optimizer."""

    parameters: float = 0  # of Muon's matrices, in this rank's shards
    scratch_bytes: float = 0
    seconds: float = 0  # for orthogonalising, with the transfers


_NO_COST = MuonCost()


class _Holders(NamedTuple):
    """The ranks of a stage that hold one set of matrices, and so share the work of orthogonalising them."""

    tensor_parts: int  # that tensor parallelism splits a matrix into
    num_shards: int  # that ZeRO splits each part into
    data_ranks: int  # that hold each part: its shards, and their replicas
    # Expert parallelism deals the experts into this many sets. Neighbouring ranks hold different sets, so the holders
    # of one set are taken to lie `ep` apart: with ep = 4, ranks 0, 4, 8 and so on.
    ep: int = 1


class MuonCosts:
    """Predicts Muon's time and memory. Another trainer's Muon is taken to work as ours does."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._rates = Rates(setting)
        self._cost = cache(self._count_cost)
        self._iterations = cache(self._count_iterations)
        self._sent_bytes = HALF_BYTES if setting.precision == "bf16" else FP32_BYTES  # per element
        self._operand_bytes = FP32_BYTES if setting.hardware.widens_16_bit else self._sent_bytes

    def on(self, rank: PipelineRank, layout: Layout) -> MuonCost:
        """Return what Muon costs one pipeline rank of a layout."""
        if not self._setting.newton_schulz_steps:
            return _NO_COST
        return self._cost(sharding_of(layout), rank.layers, rank.mix)

    def _count_cost(self, layout: Layout, num_layers: int, mix: LayerMix) -> MuonCost:
        """Add up the cost of the dense matrices, and of the experts' where other ranks hold those."""
        dense_holders = _Holders(tensor_parts=layout.tp, num_shards=layout.num_shards, data_ranks=layout.dp * layout.cp)
        holders_by_is_expert = {False: dense_holders}
        are_experts_apart = layout.ep > 1 or layout.expert_parts < layout.tp
        if are_experts_apart:
            holders_by_is_expert[True] = _Holders(
                tensor_parts=layout.expert_parts,
                num_shards=layout.expert_shards,
                data_ranks=max(1, layout.expert_ranks // layout.ep),
                ep=layout.ep,
            )

        parameters = 0.0
        scratch_bytes = 0.0
        seconds = 0.0
        for of_experts, holders in holders_by_is_expert.items():
            only_experts = of_experts if are_experts_apart else None
            counts, held_parameters = self._count_matrices(holders, num_layers, mix, only_experts)
            iteration_seconds, batch_bytes = self._iterations(counts, holders.data_ranks * holders.tensor_parts)

            # A matrix's pieces go to the rank that orthogonalises it and come back. Replicas then share their results.
            # The replicas divide the matrices, so each exchanges only its share of the bytes. They all need every
            # result, and `ring` is an all-gather that is priced by the whole tensor, so there nothing is divided.
            # Both collectives take the number of ranks, and then the stride between those ranks.
            num_pieces = holders.num_shards * holders.tensor_parts
            num_replicas = max(1, holders.data_ranks // holders.num_shards)
            held_bytes = held_parameters * self._sent_bytes
            one_way_seconds = self._rates.all_to_all(num_pieces, holders.ep).seconds(held_bytes / num_replicas)
            seconds += iteration_seconds + 2 * one_way_seconds
            seconds += self._rates.ring(num_replicas, holders.ep * num_pieces).seconds(held_bytes)
            parameters += held_parameters
            scratch_bytes = max(scratch_bytes, batch_bytes)
        return MuonCost(parameters=parameters, scratch_bytes=scratch_bytes, seconds=seconds)

    def _count_matrices(
        self, holders: _Holders, num_layers: int, mix: LayerMix, only_experts: bool | None
    ) -> tuple[_MatrixCounts, float]:
        """Count the holders' matrices by shape, and the parameters of them that one rank stores.

        `mix` pairs each kind of layer, as an index into `Setting.distinct_layers`, with its share of `num_layers`.
        `only_experts` is true for the experts' matrices, false for the others, and None for all.
        """
        counts: Counter[tuple[int, ...]] = Counter()
        held_parameters = 0.0
        for layer_index, share in mix:
            for tensor, count_per_layer in self._setting.distinct_layers[layer_index].tensor_counts.items():
                if not tensor.is_linear_map or only_experts not in (None, tensor.is_expert):
                    continue
                count = round(num_layers * share * count_per_layer / holders.ep)
                counts[tensor.shape] += count
                num_parts = tensor.num_parts(holders.tensor_parts)
                held_parameters += count * math.prod(tensor.shape) / num_parts / holders.num_shards
        return tuple((shape, count) for shape, count in counts.items() if count > 0), held_parameters

    def _count_iterations(self, matrix_counts: _MatrixCounts, num_workers: int) -> tuple[float, float]:
        """Return the seconds and the scratch bytes of the Newton-Schulz iterations on the busiest worker.

        Batches are dealt to the workers in waves. Each wave takes as long as its first batch, which is its costliest
        because `newton_schulz_batches` sorts them so.
        """
        counts = dict(matrix_counts)
        seconds = 0.0
        scratch_bytes = 0
        num_dealt = 0
        for shape, batch_size in newton_schulz_batches(counts, num_workers):
            short, long = sorted(shape)
            waves_before = math.ceil(num_dealt / num_workers)
            num_dealt += -(-counts[shape] // batch_size)
            new_waves = math.ceil(num_dealt / num_workers) - waves_before
            seconds += new_waves * self._setting.newton_schulz_steps * self._iteration_seconds(short, long, batch_size)

            # A worker holds the batch as it came, two iterates, and the Gram matrix.
            row_bytes = long * self._sent_bytes + (2 * long + short) * self._operand_bytes
            scratch_bytes = max(scratch_bytes, batch_size * short * row_bytes)
        return seconds, scratch_bytes

    def _iteration_seconds(self, short: int, long: int, batch_size: int) -> float:
        """Time one Newton-Schulz iteration on a batch of (short, long) matrices."""
        gram_seconds = self._rates.matmul_seconds(short, short, long, groups=batch_size)
        square_seconds = self._rates.matmul_seconds(short, short, short, groups=batch_size)
        product_seconds = self._rates.matmul_seconds(short, long, short, groups=batch_size)
        seconds = sum((gram_seconds, square_seconds, product_seconds))
        if self._setting.precision == "fp16":  # the iterations are then in fp32
            tflops = self._setting.hardware.tflops
            seconds *= tflops["fp16"] / tflops.get("fp32", tflops["fp16"])
        return seconds
