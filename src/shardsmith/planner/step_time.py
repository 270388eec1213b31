"""Seconds per step: the busiest pipeline rank's micro batches, the pipeline's idle time, and the update."""

import math
from functools import cache, partial
from typing import NamedTuple

from shardsmith.architecture.kernels import EXPERT_CHUNKS
from shardsmith.architecture.specs import ByOperator
from shardsmith.config.layout import Layout
from shardsmith.planner.layer_time import LayerTime, Parts, embedding_time, layer_time, output_time
from shardsmith.planner.muon import MuonCosts
from shardsmith.planner.rates import Rates, exposed, side_by_side
from shardsmith.planner.setting import PipelineRank, Setting, Split, mean, recomputed_layers, sharding_of

_UPDATE_BYTES = 34  # per parameter: AdamW reads and writes the weight and two moments; the gradient is read twice
_ROUNDING_BYTES = 100  # more, to widen two bf16 moments, and to draw random bits and round them again
_LONE_HOST_SHARE = 0.2  # of FSDP's work on the host for a layer, what lone weights still need; a guess
_LOOPED_EXPERT_HOST_MS = 0.3  # to launch one expert's six FP8 matmuls, with their slices and scales
_RECOMPUTED_HOST_SHARE = 0.5  # of a layer's launches, those of its forward pass with the bookkeeping around it


class _Traffic(NamedTuple):
    """Seconds to move some weights between data parallel ranks."""

    gather: float = 0
    scatter: float = 0  # of gradients, into the shards
    replicate: float = 0  # of gradients, between copies of a shard
    copying: float = 0  # on the device, into and out of the buffers that travel
    casting: float = 0  # of lone weights and their gradients, once a step
    sharded: float = 0  # parameters that this rank updates


class _MicroBatch(NamedTuple):
    """Seconds on one pipeline rank, forward and backward."""

    total: float
    recompute: float
    accumulate: float
    data_parallel: float
    launch: float
    transfers: float
    rank: PipelineRank


class _Step(NamedTuple):
    total: float
    busiest: _MicroBatch
    idle: float
    data_parallel: float  # what is done to weights and gradients once a step, which `breakdown` tells apart
    optimizer: float


class StepTime:
    def __init__(self, setting: Setting) -> None:
        self._setting, self._rates = setting, Rates(setting)
        self._kind, self._output, self._embedding = (
            cache(partial(function, setting, self._rates)) for function in (layer_time, output_time, embedding_time)
        )
        self._layer = cache(lambda split, mix: mean([self._kind(split, kind) for kind, _ in mix], mix))
        self._traffic, self._muon = cache(self._rank_traffic), MuonCosts(setting)
        traits, hardware = setting.traits, setting.hardware
        self._layer_host = (hardware.layer_host_ms or traits.layer_host_ms) / 1e3
        # A measured layer is a dense one, and routing takes as many launches again.
        self._routing_host = (hardware.layer_host_ms or traits.routing_host_ms) / 1e3
        self._experts_host = traits.expert_host_ms / 1e3 * setting.shape.experts * (2 if setting.fp8 else 1)
        if setting.loops_over_experts:
            self._experts_host = _LOOPED_EXPERT_HOST_MS / 1e3 * setting.shape.experts
        self._ungraphed = traits.graphed_host if traits.uses_graphs else 1
        self._collective_host = (hardware.collective_host_ms or traits.collective_host_ms) / 1e3
        self._sharding_host = (hardware.sharding_host_ms or traits.uses_fsdp * traits.layer_host_ms / 2) / 1e3
        # On the CPU the host is the device, and moves the bytes too, so nothing overlaps.
        self._overlapped = (lambda first, second: first + second) if setting.on_cpu else side_by_side
        self._sharing = max(1, setting.work.devices_per_node / (hardware.cores or math.inf))  # ranks per core

    def seconds(self, layout: Layout) -> float:
        return self._step(layout).total

    def breakdown(self, layout: Layout) -> dict[str, float]:
        """Where the busiest rank's step goes. Communication and launches count only where nothing hides them."""
        step, split = self._step(layout), Split.of(layout)
        micro, count = step.busiest, layout.num_micro_batches(self._setting.work.global_batch)
        pieces: list[tuple[int, LayerTime]] = [
            (micro.rank.layers, self._layer(split, micro.rank.mix)),
            (micro.rank.is_first, self._embedding(split)),
            (micro.rank.is_last, self._output(split)),
        ]
        parts: dict[str, float] = {
            name: count * sum(n * getattr(time.parts, name) for n, time in pieces) for name in Parts._fields
        }
        parts["memory_bound"] += count * micro.accumulate

        first_rank = self._setting.distinct_ranks(layout.stages)[0]
        traffic = self._traffic(sharding_of(layout), first_rank)
        tied = self._tied_seconds(layout, first_rank)
        data_parallel = count * micro.data_parallel + step.data_parallel - tied - traffic.casting
        launch = count * micro.launch
        parts["memory_bound"] += traffic.casting
        has_peers = layout.dp * layout.cp > 1 or traffic.gather + traffic.scatter + traffic.replicate > 0
        if not has_peers:  # nothing travels, so what is left is copying on the device, or else the host's work
            if traffic.copying:
                parts["memory_bound"] += data_parallel
            else:
                launch += data_parallel
            data_parallel = 0.0
        return parts | {
            "recompute": count * micro.recompute,
            "launch": launch,
            "data_parallel": max(0.0, data_parallel),
            "pipeline_transfers": count * micro.transfers + tied,
            "pipeline_idle": step.idle,
            "optimizer": step.optimizer,
        }

    def _step(self, layout: Layout) -> _Step:
        setting, split = self._setting, Split.of(layout)
        count = max(1, layout.num_micro_batches(setting.work.global_batch))
        ranks, sharding = setting.distinct_ranks(layout.stages), sharding_of(layout)
        traffic = [self._traffic(sharding, rank) for rank in ranks]
        micros = [self._micro_batch(layout, split, count, *pair) for pair in zip(ranks, traffic, strict=True)]
        busiest = max(micros)
        idle = self._idle(layout, split, count, micros, busiest) if layout.pp > 1 else 0.0
        # The first rank finishes last. The others sum their gradients while they would be idle.
        data_parallel = self._once_per_step(layout, micros[0], traffic[0])
        optimizer = max(part.sharded for part in traffic) * self._update_seconds(layout)
        if setting.ns_steps:
            optimizer += self._sharing * max(self._muon.on(rank, layout).seconds for rank in ranks)
        return _Step(count * busiest.total + idle + data_parallel + optimizer, busiest, idle, data_parallel, optimizer)

    def _update_seconds(self, layout: Layout) -> float:
        """Per parameter. The host's share of the work overlaps the copies, and those to and from it each other."""
        setting, hardware = self._setting, self._setting.hardware
        moved = _UPDATE_BYTES + _ROUNDING_BYTES * (setting.traits.is_ours and setting.moment_bytes < 4)
        if layout.offload == "none":
            return moved / self._rates.memory_rate
        host_rate = self._rates.memory_rate if setting.on_cpu else hardware.host_memory_gb_per_second * 1e9
        copying = 0 if setting.on_cpu else 4 / (hardware.host_link_gb_per_second * 1e9)
        return self._overlapped((moved + 8) / host_rate, copying) + 20 / self._rates.memory_rate

    def _micro_batch(
        self, layout: Layout, split: Split, count: int, rank: PipelineRank, traffic: _Traffic
    ) -> _MicroBatch:
        setting, rates, layer = self._setting, self._rates, self._layer(split, rank.mix)
        device = rank.layers * layer.total
        if rank.is_first:
            device += self._embedding(split).total
        if rank.is_last:
            device += self._output(split).total
        routing = self._routing_host + self._experts_host / layout.ep * self._expert_chunks(layout)
        launching = (self._layer_host + layer.routers * routing) * self._ungraphed
        layer_host = launching + layer.collectives * self._collective_host
        ends = layer_host if setting.on_cpu else self._layer_host * self._ungraphed  # of a stage: about a dense layer's
        host = rank.layers * layer_host + layout.virtual_stages * ends

        if layout.recompute == "selective":
            recompute = rank.layers * (layer.selected if setting.traits.selects_operators else layer.attention_forward)
            host += rank.layers * launching * _RECOMPUTED_HOST_SHARE / 2
        elif layout.recompute in ByOperator._fields:
            recompute = rank.layers * getattr(layer.repeated, layout.recompute)
            host += rank.layers * launching * _RECOMPUTED_HOST_SHARE * (0.25 if setting.traits.by_module else 0.75)
        else:
            repeated = recomputed_layers(layout, rank)
            recompute = repeated * layer.forward
            host += repeated * layer_host * _RECOMPUTED_HOST_SHARE

        accumulate = wire = copying = 0.0
        if layout.zero >= 2:  # gradients are summed over ranks after every micro batch, and ZeRO-3 gathers twice
            passes = 3 if layout.zero == 3 else 1
            wire = traffic.scatter + (passes - 1) * traffic.gather
            copying = passes * traffic.copying / 2
            host += passes * (rank.layers + 1) * self._unit_host(layout) / 2
        if not setting.traits.fuses_accumulation:
            parameters = setting.lone_parameters if layout.zero >= 2 else setting.parameters
            moved = (setting.element_bytes + 2 * setting.gradient_bytes) * (count - 1) / count
            moved *= setting.traits.accumulation_traffic
            accumulate = parameters(layout, rank.mix).total(rank) * moved / rates.memory_rate

        computing = device + recompute + accumulate
        communicating = self._overlapped(computing + copying, wire) if wire else computing + copying
        total = self._overlapped(communicating, host)
        transfers = 0.0
        if layout.pp > 1:
            activation = layout.micro_batch * setting.shape.seq_len / layout.cp * setting.shape.hidden
            activation /= layout.tp if layout.sequence_parallel else 1
            transfers = 2 * layout.virtual_stages * rates.send(activation * setting.element_bytes, layout.num_devices)
            if setting.traits.overlaps_stages and layout.virtual_stages > 1 and not setting.on_cpu:
                transfers = exposed(transfers, total / 4)
            transfers += 2 * layout.virtual_stages * setting.traits.transfer_host_ms / 1e3
        return _MicroBatch(
            total + transfers, recompute, accumulate, communicating - computing, total - communicating, transfers, rank
        )

    def _expert_chunks(self, layout: Layout) -> int:
        """Return how often a layer's pass goes through each of a rank's experts."""
        is_chunked = self._setting.traits.is_ours and layout.ep > 1 and not self._setting.shape.shared_ffn_hidden
        return EXPERT_CHUNKS if is_chunked else 1

    def _unit_host(self, layout: Layout) -> float:
        """Return the host's seconds to gather one layer's weights and to reduce its gradients."""
        is_lone = self._setting.traits.is_ours and layout.has_lone_weights
        return self._sharding_host * (_LONE_HOST_SHARE if is_lone else 1)

    def _idle(self, layout: Layout, split: Split, count: int, micros: list[_MicroBatch], busiest: _MicroBatch) -> float:
        """The busiest rank waits while one micro batch passes through the other ranks' stages."""
        everyone = sum(micro.total * micro.rank.alike for micro in micros)
        idle = (everyone - busiest.total) / layout.virtual_stages
        if layout.schedule == "zero_bubble":  # weight gradients leave the critical path, and fill gaps too
            deferred = busiest.rank.layers * self._layer(split, busiest.rank.mix).weight_gradients
            idle *= max(0, 1 - 2 * deferred / busiest.total)
        if self._sharing > 1:  # a waiting rank leaves its core to another
            alone, shared = (count * busiest.total + idle) / self._sharing, count * everyone / layout.pp
            return side_by_side(alone, shared) - count * busiest.total
        return idle

    def _once_per_step(self, layout: Layout, micro: _MicroBatch, traffic: _Traffic) -> float:
        setting = self._setting
        is_whole = setting.traits.reduces_whole and layout.zero == 1
        reduce = traffic.replicate + (2 if is_whole else layout.zero < 2) * traffic.scatter
        gather = traffic.gather if layout.zero < 3 else 0
        layers = micro.rank.layers + 1
        if setting.traits.overlaps_data and not is_whole and not setting.on_cpu:
            backward = 2 / 3 * micro.total  # the last one hides all but its last layer's share
            reduce = max(side_by_side(reduce, backward) - backward, reduce / layers)
            if setting.traits.overlaps_weights:
                gather = max(gather - micro.total / 3, gather / layers)
        passes = (layout.zero < 2) + (layout.zero < 3)
        copying = self._overlapped(traffic.copying, layers * self._unit_host(layout)) * passes / 2 + traffic.casting
        return reduce + gather + copying + self._tied_seconds(layout, micro.rank)

    def _tied_seconds(self, layout: Layout, rank: PipelineRank) -> float:
        """Return the time to sum the gradients of an embedding that the first and the last stage both hold."""
        setting = self._setting
        if layout.pp == 1 or not (setting.shape.tied_embeddings or setting.shape.prediction_layers):
            return 0.0
        table = setting.parameters(layout, rank.mix).table * setting.gradient_bytes
        shards = layout.num_shards if setting.traits.uses_fsdp else 1
        return self._rates.send(table / shards, layout.num_devices)

    def _rank_traffic(self, layout: Layout, rank: PipelineRank) -> _Traffic:
        setting, parameters = self._setting, self._setting.parameters(layout, rank.mix)
        lone = setting.lone_parameters(layout, rank.mix)
        dense = rank.layers * parameters.dense_layer + parameters.ends(rank)
        groups = [] if lone == parameters else [(dense, layout.num_shards, layout.dp * layout.cp, layout.tp)]
        if parameters.experts_layer > lone.experts_layer:
            holders = layout.expert_shards, max(1, layout.expert_ranks // layout.ep)
            groups.append((rank.layers * parameters.experts_layer, *holders, layout.expert_parts * layout.ep))
        element, reduced = setting.element_bytes, max(setting.traits.reduced_bytes, setting.element_bytes)
        travelling = 1 if setting.fp8 and setting.traits.is_ours else element
        messages = rank.layers + 1
        # FSDP packs each message into a buffer and out again; the others keep their gradients in one.
        copied = 8 + 4 * element + 2 * reduced if setting.traits.uses_fsdp else 2 * setting.gradient_bytes
        cast = 0 if element == 4 else 2 * (4 + element)  # a weight from fp32, and its gradient's first term to fp32
        parts = [_Traffic(casting=lone.total(rank) * cast / self._rates.memory_rate, sharded=lone.total(rank))]
        for count, size, ranks, stride in groups:
            ring, copies = self._rates.ring(size, stride), self._rates.ring(ranks // size, stride * size)
            parts.append(
                _Traffic(
                    gather=messages * ring.gather(count * travelling / messages),
                    scatter=messages * ring.gather(count * reduced / messages),
                    replicate=2 * messages * copies.gather(count * reduced / size / messages),
                    copying=count * copied / self._rates.memory_rate,
                    sharded=count / size,
                )
            )
        return _Traffic(*map(sum, zip(*parts, strict=True)))
