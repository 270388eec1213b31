"""What Muon changes on a pipeline rank: one moment fewer for its matrices, and Newton-Schulz iterations on them."""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

from shardsmith.architecture.kernels import newton_schulz_batches
from shardsmith.config.layout import Layout
from shardsmith.planner.rates import Rates
from shardsmith.planner.setting import Mix, PipelineRank, Setting, sharding_of


class MuonCost(NamedTuple):
    parameters: float = 0  # of its matrices, in this rank's shards
    scratch_bytes: float = 0
    seconds: float = 0  # for orthogonalising, with the transfers


class MuonCosts:
    """All are 0 under another optimizer. Another trainer's Muon is taken to work as ours does."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._rates = setting, Rates(setting)
        self._cost, self._waves = cache(self._count_cost), cache(self._count_waves)
        self._sent_bytes = 2 if setting.precision == "bf16" else 4
        self._operand_bytes = 4 if setting.hardware.widens_16_bit else self._sent_bytes

    def on(self, rank: PipelineRank, layout: Layout) -> MuonCost:
        if not self._setting.ns_steps:
            return MuonCost()
        return self._cost(sharding_of(layout), rank.layers, rank.mix)

    def _count_cost(self, layout: Layout, layers: int, mix: Mix) -> MuonCost:
        setting, rates, ep = self._setting, self._rates, layout.ep
        parameters = scratch = seconds = 0.0
        are_apart = ep > 1 or layout.expert_parts < layout.tp
        for of_experts in (False, True) if are_apart else (False,):
            split, size, ranks = layout.tp, layout.num_shards, layout.dp * layout.cp
            if of_experts:
                split, size, ranks = layout.expert_parts, layout.expert_shards, max(1, layout.expert_ranks // ep)
            counts: Counter[tuple[int, ...]] = Counter()
            held = 0.0
            for kind, share in mix:
                for tensor, count in setting.kinds[kind].tensor_counts.items():
                    if tensor.is_linear_map and of_experts == (are_apart and tensor.is_expert):
                        counts[tensor.shape] += (number := round(layers * share * count / (ep if of_experts else 1)))
                        held += number * math.prod(tensor.shape) / tensor.num_parts(split) / size
            working, largest = self._waves(tuple((+counts).items()), ranks * split)
            stride, replicas, sent = ep if of_experts else 1, max(1, ranks // size), held * self._sent_bytes
            seconds += working + 2 * rates.exchange(size * split, stride).gather(sent / replicas)
            seconds += rates.ring(replicas, stride * size * split).gather(sent)
            parameters, scratch = parameters + held, max(scratch, largest)
        return MuonCost(parameters, scratch, seconds)

    def _count_waves(self, shapes: tuple[tuple[tuple[int, ...], int], ...], num_workers: int) -> tuple[float, float]:
        """Seconds and scratch bytes. Each wave takes as long as its first batch, which is its costliest."""
        setting, rates, counts = self._setting, self._rates, dict(shapes)
        tflops = setting.hardware.tflops  # in an fp16 run, the iterations are in fp32
        slowdown = tflops["fp16"] / tflops.get("fp32", tflops["fp16"]) if setting.precision == "fp16" else 1
        seconds, scratch, dealt = 0.0, 0, 0
        for shape, size in newton_schulz_batches(counts, num_workers):
            (short, long), before, dealt = sorted(shape), dealt, dealt - (-counts[shape] // size)
            matmuls = (short, short, long), (short, short, short), (short, long, short)
            step = slowdown * sum(rates.matmul(*matmul, groups=size) for matmul in matmuls)
            seconds += (math.ceil(dealt / num_workers) - math.ceil(before / num_workers)) * setting.ns_steps * step
            # The batch as it came, two iterates, and the Gram matrix.
            scratch = max(scratch, size * short * (long * self._sent_bytes + (2 * long + short) * self._operand_bytes))
        return seconds, scratch
