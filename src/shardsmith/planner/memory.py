"""Bytes of tensors on each pipeline rank, at the fullest of three moments of a step."""

import math
from functools import cache
from typing import NamedTuple

from shardsmith.architecture.attention import AttentionSpec
from shardsmith.architecture.kernels import MASK_BLOCK, attention_tile, loss_chunk_tokens
from shardsmith.architecture.specs import ByOperator
from shardsmith.config.layout import Layout
from shardsmith.optim.base import portion_elements
from shardsmith.planner.muon import MuonCosts
from shardsmith.planner.setting import Mix, PipelineRank, Setting, Split, mean, recomputed_layers


class MemoryUse(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    activations: float = 0
    logits: float = 0
    buffers: float = 0  # for communication, and kernels' temporary tensors


class Peak(NamedTuple):
    """Of one pipeline rank."""

    use: MemoryUse  # at its fullest moment
    idle: float  # what the allocator holds beside that, in pools that cannot serve the tensors of that moment


class _Layer(NamedTuple):
    """Of one micro batch."""

    kept: float  # for its backward pass
    attention_core: float  # the part of that which selective recomputation drops
    scratch: float  # the most that its backward pass adds
    deferring_scratch: float  # the same under zero_bubble, where it frees nothing on the way
    deferred: float  # kept between its backward pass and its weight gradients, by zero_bubble
    results: ByOperator  # kept in place of `kept`
    selected: float  # the same, where the results of attention and of every other plain matmul are
    scores: float  # the part of `kept` that recomputation by operator neither keeps nor rebuilds
    spared: float  # the part of `kept` that FP8 does without


class _Activations(NamedTuple):
    """Of one micro batch."""

    stream: float  # what passes between layers
    layer: _Layer
    shared: float  # by a stage's layers: the rotation's tables, and the mask
    embedding_kept: float  # its dropout's mask
    output_kept: float  # by the output layer, until its backward pass
    output_scratch: float


class _InFlight(NamedTuple):
    passes: int  # forward passes of a stage that await their backward pass
    total: float  # their activations
    rebuilt: float  # at once, by recomputation
    last_layer: float  # what one layer's backward pass frees
    losses: int  # that await their backward pass


class Memory:
    def __init__(self, setting: Setting) -> None:
        self._setting, self._muon = setting, MuonCosts(setting)
        self._activations, self.fullest = cache(self._count_activations), cache(self._fullest)
        self._layer = cache(self._count_layer)

    def _fullest(self, layout: Layout) -> Peak:
        ranks = self._setting.distinct_ranks(layout.stages)
        if layout.schedule == "zero_bubble":  # a later rank defers more weight gradients
            ranks = ranks + [rank._replace(position=rank.latest) for rank in ranks if rank.alike > 1]
        peaks = self.peaks(layout, ranks)
        fullest = max((peak.use for peak in peaks), key=sum)
        most_reserved = max(sum(peak.use) + peak.idle for peak in peaks)
        return Peak(fullest, idle=most_reserved - sum(fullest))

    def peaks(self, layout: Layout, ranks: list[PipelineRank]) -> list[Peak]:
        count, split = max(1, layout.num_micro_batches(self._setting.work.global_batch)), Split.of(layout)
        reduced = self._reduction_buffers(layout, count)
        return [self._peak(layout, rank, self._activations(split, rank.mix), count, reduced) for rank in ranks]

    def _peak(self, layout: Layout, rank: PipelineRank, sizes: _Activations, count: int, reduced: float) -> Peak:
        setting, traits, element = self._setting, self._setting.traits, self._setting.element_bytes
        parameters = setting.parameters(layout, rank.mix)
        layer, ends = parameters.dense_layer + parameters.experts_layer, parameters.ends(rank)
        whole, sharded = rank.layers * layer + ends, parameters.sharded(rank, layout)
        lone_parameters = setting.lone_parameters(layout, rank.mix)
        lone, is_all_lone = lone_parameters.total(rank), lone_parameters == parameters
        sent_layer = layer - lone_parameters.dense_layer - lone_parameters.experts_layer
        unit = 0 if is_all_lone else max(sent_layer, min(ends, parameters.table))  # the most that FSDP sends at once

        master = 4 * sharded * traits.state_size if traits.uses_fsdp or element < 4 else 0
        if layout.zero == 3:  # the layer at work and the next are whole, and so are the tables
            gathered = element * (min(2, rank.layers) * layer + ends + (0 if traits.uses_fsdp else sharded))
        else:  # in fp32, a lone weight needs no copy
            gathered = element * (whole - lone if element == 4 else whole)
        muon = self._muon.on(rank, layout)
        optimizer = setting.moment_bytes * traits.state_size * (setting.num_moments * sharded - muon.parameters)
        is_offloaded = layout.offload != "none"
        if is_offloaded:  # under FSDP the fp32 weights stay, since the 16-bit ones are made from them
            optimizer, master = 0, master * traits.uses_fsdp
        weights = master + gathered
        summed = setting.gradient_bytes * (sharded if layout.zero >= 2 else whole)

        held = self._kept(layout, rank, sizes, count)
        losses = rank.is_last * held.losses * sizes.output_kept
        # FSDP's gradients come into being during the first backward pass. Where every forward pass comes before it,
        # they only ever replace activations.
        gradients = summed
        finished_passes = count - held.passes / layout.virtual_stages  # backward, by the last forward pass
        if traits.uses_fsdp and finished_passes == 0:
            gradients = max(0, summed - held.total / count) if count > 1 else 0
        elif finished_passes <= 1 and layout.schedule != "zero_bubble":  # a lone gradient's first term is in 16 bits
            gradients -= (setting.gradient_bytes - element) * lone
        at_loss = MemoryUse(weights, gradients, optimizer, held.total, losses + rank.is_last * sizes.output_scratch)
        if traits.is_ours and layout.zero == 2 and count > 1 and not (is_all_lone or setting.on_cpu or layout.pp > 1):
            # FSDP holds the input of the embedding's reduction until it begins the next.
            at_loss = at_loss._replace(buffers=4 * parameters.table)

        # A layer's activations are gone by the time its gradients are summed over ranks.
        reducing = sent_layer * reduced if layout.zero >= 2 or count == 1 else 0
        added = sizes.layer.deferring_scratch if layout.schedule == "zero_bubble" else sizes.layer.scratch
        buffers = layer * element + max(added, reducing - held.last_layer)
        earlier_losses = losses * (1 - 1 / held.losses)
        in_backward = MemoryUse(weights, gradients, optimizer, held.total + held.rebuilt, earlier_losses, buffers)
        if traits.uses_fsdp:
            # Lone weights keep their 16-bit copies through the last backward pass. If that is also the first, their
            # gradients are still in 16 bits, which makes up for it.
            copies = element * lone if element < 4 and count > 1 else 0
            if is_all_lone:
                terms = self._last_terms(layout, rank, count)
                at_end = MemoryUse(master + copies, 4 * sharded, optimizer, buffers=terms)
            else:
                at_end = MemoryUse(master + copies + element * ends, 4 * sharded, optimizer, buffers=unit * reduced)
        else:
            at_end = MemoryUse(weights, summed, optimizer, buffers=traits.update_bytes * sharded)
        scratch = muon.scratch_bytes
        if traits.is_ours and setting.moment_bytes < 4 and not is_offloaded:  # the moments in fp32, and random bits
            scratch = max(
                scratch,
                4 * (setting.num_moments + 1) * min(sharded, portion_elements("bf16", False, setting.on_cpu) or 0),
            )
        if scratch:  # FSDP has let all whole weights go by then
            in_update = at_end._replace(weights=master if traits.uses_fsdp else weights, buffers=scratch)
            at_end = max(at_end, in_update, key=sum)
        fullest = max(at_loss, in_backward, at_end, key=sum)
        if not traits.is_ours or setting.on_cpu:
            return Peak(fullest, idle=0)

        # The allocator has a pool for each stream. That of FSDP's reduced gradients is idle until they exist.
        are_reduced_early = layout.zero >= 2 and count > 1
        awaiting_gradients = 0 if are_reduced_early else 4 * (sharded - lone)
        reserved = max(sum(at_loss) + awaiting_gradients, sum(in_backward) + awaiting_gradients, sum(at_end))
        reserved += self._spare_buffers(layout, unit, lone_layer=layer - sent_layer)
        return Peak(fullest, idle=reserved - sum(fullest))

    def _spare_buffers(self, layout: Layout, unit: float, lone_layer: float) -> float:
        """Return the bytes that an accelerator's allocator keeps for tensors that come and go with each layer.

        `unit` counts the parameters that FSDP sends at once, and `lone_layer` those of a layer that it never sends.
        """
        element, shards = self._setting.element_bytes, layout.num_shards
        for_reducing = 4 * unit / shards
        for_gathering = 2 * element * unit * (1 + 1 / shards) if shards > 1 else 0  # one in use, and the next
        gaps = (4 + element) * lone_layer  # which lone gradients leave as they widen to fp32
        return for_reducing + for_gathering + gaps

    def _last_terms(self, layout: Layout, rank: PipelineRank, count: int) -> float:
        """Return the bytes of the terms that are being added to lone gradients, as the last backward pass ends."""
        setting = self._setting
        parameters = setting.parameters(layout, rank.mix)
        if count == 1 and setting.element_bytes == 4:  # the terms are the gradients
            return 0
        table = min(parameters.ends(rank), parameters.table)
        terms = 2 if count == 2 and setting.element_bytes < 4 else 1
        return setting.element_bytes * max(terms * table, parameters.dense_layer + parameters.experts_layer)

    def on_host(self, layout: Layout) -> float:
        """The most bytes that one rank offloads. Our trainer copies its moments and weights to save them."""
        if layout.offload == "none":
            return 0
        setting, sizes = self._setting, []
        for rank in setting.distinct_ranks(layout.stages):
            sharded = setting.parameters(layout, rank.mix).sharded(rank, layout)
            moments = setting.moment_bytes * (setting.num_moments * sharded - self._muon.on(rank, layout).parameters)
            # Other trainers keep the fp32 weights and gradients there.
            sizes.append(2 * moments + 4 * sharded if setting.traits.is_ours else moments + 8 * sharded)
        return max(sizes)

    def kept_for_backward(self, layout: Layout, rank: PipelineRank) -> float:
        """By the forward pass of one micro batch through all of the rank's stages."""
        sizes = self._activations(Split.of(layout), rank.mix)
        held = self._kept(layout, rank, sizes, count=1)
        return held.total / held.passes * layout.virtual_stages + rank.is_last * sizes.output_kept

    def _reduction_buffers(self, layout: Layout, count: int) -> float:
        """Bytes per parameter of the weights whose gradients are being summed over ranks."""
        setting, shards = self._setting, layout.num_shards
        if not setting.traits.uses_fsdp:
            return 0
        reduced = max(setting.traits.reduced_bytes, setting.element_bytes)
        if not setting.on_cpu:
            return reduced + reduced / shards
        sent = reduced if layout.accumulates_before_reducing(count) else setting.element_bytes
        return sent * (2 - 1 / shards) + reduced / shards  # with what the others send

    def _kept(self, layout: Layout, rank: PipelineRank, sizes: _Activations, count: int) -> _InFlight:
        pp, chunks, later_ranks = layout.pp, layout.virtual_stages, layout.pp - 1 - rank.position
        if layout.schedule == "gpipe":
            in_flight = count * chunks
        elif layout.schedule == "zero_bubble":  # a later rank defers as many weight gradients as it has fewer passes
            in_flight = chunks * pp
        else:
            in_flight = (chunks - 1) * pp + (2 if chunks > 1 else 1) * later_ranks + 1
        in_flight, layer = min(in_flight, count * chunks), sizes.layer
        if layer.spared and layout.schedule != "zero_bubble":
            layer = layer._replace(kept=layer.kept - layer.spared)

        if layout.recompute == "selective" and self._setting.traits.selects_operators:
            per_pass, rebuilt = rank.layers * layer.selected, layer.kept - layer.selected
        elif layout.recompute == "selective":
            per_pass, rebuilt = rank.layers * (layer.kept - layer.attention_core), layer.attention_core
        elif layout.recompute in ByOperator._fields:
            results = getattr(layer.results, layout.recompute)
            per_pass, rebuilt = rank.layers * results, layer.kept - layer.scores - results
        else:
            inputs = repeated = recomputed_layers(layout, rank)
            group = min(layout.recompute_layers, max(rank.stage_sizes)) if layout.recompute_method == "uniform" else 1
            if repeated and group > 1:  # a group ends with its stage
                inputs = sum(math.ceil(size / group) for size in rank.stage_sizes)
            per_pass = (rank.layers - repeated) * layer.kept + inputs * sizes.stream
            # With `block`, the layers that keep everything come last, and are gone before any is rebuilt.
            rebuilt = group * (layer.kept - sizes.stream) if repeated and repeated == rank.layers else 0
        last_layer = rebuilt + per_pass / max(rank.layers, 1)
        if layout.schedule == "zero_bubble":  # what recomputation has rebuilt stays until the weight gradients
            unfinished = min(rank.position + 1, count * chunks)
            rebuilt += unfinished * max(0, rank.layers * layer.deferred - per_pass) / chunks
        per_pass += (chunks - rank.stage_sizes.count(0)) * sizes.shared + rank.is_first * sizes.embedding_kept
        per_pass += (chunks - rank.is_last) * sizes.stream  # what its stages send on
        losses = count if layout.schedule == "gpipe" else 1
        return _InFlight(in_flight, in_flight * per_pass / chunks, rebuilt, last_layer, losses)

    def _count_activations(self, split: Split, mix: Mix) -> _Activations:
        setting, shape, element = self._setting, self._setting.shape, self._setting.element_bytes
        load, hidden = setting.load(split), shape.hidden
        tokens, stream = int(load.tokens), load.stream_bytes
        gathered = tokens * hidden * element
        layers = [self._layer(split, kind) for kind, _ in mix]
        layer = mean(layers, mix)._replace(
            scratch=max(one.scratch for one in layers), deferring_scratch=max(one.deferring_scratch for one in layers)
        )

        embedding_kept = stream / element * bool(shape.dropout) * setting.traits.is_ours
        vocab = shape.vocab / split.tp
        output_kept = 2 * stream
        if setting.logit_bytes:
            output_scratch = tokens * vocab * setting.logit_bytes
        else:  # the gradients of the table and of its input are computed with the loss
            chunk, table = loss_chunk_tokens(tokens, hidden, setting.on_cpu), vocab * hidden
            operand = 4 if setting.widens else element
            summed = 4 if chunk < tokens else operand  # bytes per element of the table's gradient
            logits = chunk * vocab * operand * (1 if setting.on_cpu else 2)  # eager, their gradient replaces them
            at_once = logits + chunk * hidden * operand + table * operand * (operand < summed)
            output_kept = stream + gathered + table * element
            output_scratch = gathered + table * (summed - element + 4 * setting.widens)
            output_scratch += max(at_once, table * element * (element < summed))
        output_kept *= 1 + shape.prediction_layers
        shared = self._shared(split, tokens, [setting.kinds[kind].softmax_attention for kind, _ in mix])
        return _Activations(stream, layer, shared, embedding_kept, output_kept, output_scratch)

    def _count_layer(self, split: Split, kind: int) -> _Layer:
        spec, load = self._setting.kinds[kind], self._setting.load(split)
        costs = self._setting.costs(split, kind)
        kept = [cost.saved_bytes for cost in costs]
        scratch = [cost.scratch_bytes for cost in costs]
        deferred = [cost.deferred_bytes for cost in costs]
        routed = [cost.routed_bytes for cost in costs]
        results = tuple(cost.checkpointed_bytes for cost in costs)
        operands = [cost.operand_bytes for cost in costs]
        core = dropped = core_scratch = scores = 0.0
        if attention := spec.softmax_attention:
            mixed, keys_and_values = (load.tokens * width * load.element_bytes for width in attention.widths(load.tp))
            core, core_scratch = self._attention(attention, split, load.tokens, mixed, keys_and_values)
            scores = self._probabilities(attention, split, load.tokens)
            dropped = core + scores + mixed * load.is_compiled  # the output projection's input is then rebuilt too
            if split.cp > 1:  # the first two levels leave attention as it is
                results = (results[0], results[1]._replace(pointwise=kept[1] + core, mlp=kept[1] + core), *results[2:])
        setting, spared = self._setting, 0.0
        if setting.fp8 and load.is_compiled:  # the compiler folds their making into their rounding
            spared = sum(operands[split.sequence_parallel :])
        elif setting.fp8 and load.uses_transformer_engine:  # it keeps them in 8 bits
            spared = sum(operands) / 2
        size = setting.traits.activation_size
        return _Layer(
            size * (sum(kept) + core + scores),
            size * (dropped + sum(cost.core_saved_bytes for cost in costs)),
            size * max(*scratch, core_scratch - sum(kept[2:])),  # the MLP's activations are gone by attention's turn
            size * max(*scratch, core_scratch),
            size * sum(deferred),
            ByOperator(*(size * sum(level) for level in zip(*results, strict=True))),
            size
            * sum((one.matmuls + one.pointwise) / 2 for one, sent in zip(results, routed, strict=True) if not sent),
            size * scores,
            size * spared,
        )

    def _probabilities(self, spec: AttentionSpec, split: Split, tokens: float) -> float:
        """That the CPU's tiles keep."""
        setting, tile = self._setting, min(attention_tile(spec.seq_len), spec.seq_len)
        scores = tokens * spec.heads / split.tp * (spec.seq_len + tile) / 2
        return scores * setting.element_bytes * (setting.keeps_probabilities and setting.flash_attention)

    def _shared(self, split: Split, tokens: int, attentions: list[AttentionSpec | None]) -> float:
        setting, shape, element = self._setting, self._setting.shape, self._setting.element_bytes
        if not setting.traits.is_ours:
            return 0
        queries = tokens if setting.gathers_keys(split) else tokens * split.cp
        lists = 16 / MASK_BLOCK**2  # four of int32, per block
        per_query = {"square": shape.seq_len * element, "blocks": shape.seq_len * lists}
        specs = [spec for spec in attentions if spec]
        masks = {spec.window: queries * per_query.get(setting.mask_form(split, spec) or "", 0) for spec in specs}
        rotaries = {spec.rotary for spec in specs}
        return sum(masks.values()) + sum(2 * tokens * one.width * element for one in rotaries if one)

    def _attention(
        self, spec: AttentionSpec, split: Split, tokens: float, mixed: float, keys_and_values: float
    ) -> tuple[float, float]:
        """What the attention core keeps beyond its input and output, and the most that its backward pass adds."""
        setting, element = self._setting, self._setting.element_bytes
        rows, qkv, form = tokens * spec.heads / split.tp, mixed + keys_and_values, setting.mask_form(split, spec)
        is_tiled = setting.on_cpu or form == "tiles"
        kept = qkv * (spec.qk_norm and not (setting.is_compiled and split.cp == 1))
        if setting.gathers_keys(split):  # all the ranks' keys and values
            is_view = not (spec.rotary or spec.qk_norm) and (setting.is_compiled or not is_tiled)
            kept += (split.cp - 1 + is_view) * keys_and_values  # queries that are a view keep its own too
        elif split.cp > 1 and setting.traits.is_ours:  # KV heads are copied until they divide
            kv_heads = max(spec.kv_heads // split.tp, 1)
            kept += (split.cp // math.gcd(kv_heads, split.cp) - 1) * keys_and_values
            kept += mixed * (not is_tiled)  # a fused kernel's output, as it was before it was traded back
        if not setting.flash_attention:  # the probabilities; with dropout, also its mask and its result
            scores = rows * spec.seq_len
            return kept + scores * (2 * element + 1 if spec.attention_dropout else element), 2 * scores * element
        if not is_tiled:
            return kept + 4 * rows, 2 * qkv
        tile = min(attention_tile(spec.seq_len), spec.seq_len)
        return kept, 2 * qkv + 2 * (4 if setting.widens else element) * rows * tile
