"""Seconds that one micro batch spends on one rank: in a layer, in the output layer, and in the embedding.

`planner/__init__.py` defines the terms, such as setting, traits, mesh, mix, stride and room.

`StepTime` calls `layer_time`, `output_time` and `embedding_time`, and caches their results. In each, `split` is the
layout keys that bear on one layer. `ByOperator` explains the levels of recomputation by operator.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shardsmith.architecture.attention import AttentionSpec
from shardsmith.architecture.kernels import MASK_BLOCK, MaskForm, attention_tile, loss_chunk_tokens
from shardsmith.architecture.layer import LayerSpec
from shardsmith.architecture.specs import ByOperator, Cost, Matmul
from shardsmith.planner.rates import LinearTime, Rates, exposed
from shardsmith.planner.setting import FP32_BYTES, LayerLayout, Setting

_GROUPED_TILE = 256  # a grouped matmul computes whole tiles of this width
# How the traffic over the experts' weights falls on the three matmuls. A weight's gradient is added to an fp32 sum.
_WEIGHT_TRAFFIC_SHARES = LinearTime(forward=0.25, input_gradient=0.25, weight_gradient=0.5)

_POINTWISE_BOTH_PASSES = 2.5  # times the forward pass: the backward pass moves half as many bytes again
_CPU_UNFUSED_TRAFFIC = 2  # times the traffic of fused kernels, since nothing is fused on the CPU

# The collectives that the host launches for one layer, forward and backward.
_TP_COLLECTIVES = 2  # for each branch: an all-reduce in each pass
_SEQUENCE_PARALLEL_COLLECTIVES = 5  # a gather and a scatter in place of each, and the branch's input gathered again
_CP_COLLECTIVES = 4  # for each mixer
_EP_COLLECTIVES = 5  # the counts, and the rows both ways in both passes
_RELAY_COLLECTIVES = 6  # of a second hop: the counts, the choices, and the rows both ways in both passes

FUSED_ATTENTION_BACKWARD = 2.5  # times the forward pass: four matmuls for two, and the scores once more
_PROFILED_HEAD_DIM = 128  # for which a profile states its `attention_efficiency`
_SQUARE_MASK_SPEED = 0.5  # of the memory-efficient kernel, which skips nothing, relative to flash attention; a guess
_FLOPS_PER_SCORE_CHANNEL = 4  # a multiply-add with the key, and one with the value
# How unfused attention's traffic over its scores falls on the two passes.
_SCORE_FORWARD_SHARE = 0.45
_SCORE_BACKWARD_SHARE = 0.55

_CHUNKED_LOGIT_PASSES = 4  # a chunked loss writes and reads each logit, and its gradient
_CPU_CHUNKED_LOGIT_BYTES = 12  # moved per logit by that loss on the CPU
_EMBEDDING_PASSES = 5  # over the embedding's output, forward and backward


class TimeParts(NamedTuple):
    """Seconds by kind of work. The fields' names are keys of the plan's JSON output."""

    matmul: float = 0
    attention: float = 0
    memory_bound: float = 0
    tensor_parallel: float = 0
    context_parallel: float = 0
    expert_parallel: float = 0


class LayerTime(NamedTuple):
    """The time of one micro batch in one layer."""

    parts: TimeParts  # forward and backward
    total_seconds: float
    forward_seconds: float = 0  # which full recomputation repeats
    core_seconds: float = 0  # the forward pass of attention's core, which selective recomputation repeats
    deferrable_seconds: float = 0  # the weight gradients that the zero-bubble schedule can defer
    num_collectives: float = 0  # that the host launches
    num_branches: float = 0  # whose kernels the host launches
    num_routers: float = 0  # 1 for a layer with experts and 0 for a dense one, so a mean layer may have a fraction
    repeated_seconds: ByOperator = ByOperator()  # of the forward pass, by each level of recomputation by operator
    selected_seconds: float = 0  # repeated where the results of attention and of every other plain matmul are saved


@dataclass(slots=True)
class _MatmulSeconds:
    """The time of a layer's matmuls and of the tensor parallel collectives around them, summed over its branches."""

    both_passes: float = 0.0  # the matmuls alone
    tensor_parallel: float = 0.0  # the collectives of both passes, as far as nothing hides them
    deferrable: float = 0.0  # the weight gradients that the zero-bubble schedule can defer
    forward: float = 0.0  # the forward pass, with its collectives
    # The rest are parts of the forward pass.
    mlp: float = 0.0  # the matmuls of the MLP, or of the experts
    mlp_first: float = 0.0  # the MLP's first matmul, with the gather before it
    repeatable: float = 0.0  # all but a dense MLP's last matmul and scatter, whose result no gradient needs
    inner: float = 0.0  # the matmuls between a branch's first and last: latent attention's projections up


class _CoreSeconds(NamedTuple):
    """The time of a layer's work without weights: softmax attention, or what another part declares."""

    forward: float
    backward: float
    context_parallel: float  # in one pass
    recomputed: float  # what selective recomputation repeats


def layer_time(setting: Setting, rates: Rates, split: LayerLayout, layer_index: int) -> LayerTime:
    """Time one of the setting's `distinct_layers`."""
    layer = setting.distinct_layers[layer_index]
    costs = setting.costs(split, layer_index)
    traffic_bytes = 0.0
    routed_bytes = 0.0
    matmuls = _MatmulSeconds()
    for cost in costs:
        traffic_bytes += cost.traffic_bytes
        routed_bytes += cost.routed_bytes
        if cost.matmuls:
            _add_branch(matmuls, setting, rates, split, cost)
    pointwise_seconds = _pointwise_seconds(setting, rates, traffic_bytes)
    core = _core_seconds(setting, rates, split, layer_index, pointwise_seconds)

    dispatch_seconds = 0.0  # the tokens' way to their experts and back, in the forward pass
    dispatch_backward_seconds = 0.0
    if routed_bytes:
        relayed_bytes = sum(cost.relayed_bytes for cost in costs)
        hideable_seconds, awaited_seconds = _dispatch_seconds(setting, rates, split, routed_bytes, relayed_bytes)
        # The cover is the computing behind which the tokens travel. The backward pass has twice as much of it.
        cover_seconds = 0 if setting.on_cpu else setting.traits.expert_overlap * matmuls.mlp
        dispatch_seconds = awaited_seconds + exposed(hideable_seconds, cover_seconds)
        dispatch_backward_seconds = awaited_seconds + exposed(hideable_seconds, 2 * cover_seconds)

    parts = TimeParts(
        matmul=matmuls.both_passes,
        attention=core.forward + core.backward,
        memory_bound=_POINTWISE_BOTH_PASSES * pointwise_seconds,
        tensor_parallel=matmuls.tensor_parallel,
        context_parallel=2 * core.context_parallel,
        expert_parallel=dispatch_seconds + dispatch_backward_seconds,
    )
    forward_seconds = matmuls.forward + (core.forward + pointwise_seconds + core.context_parallel + dispatch_seconds)

    # A trainer that selects operators repeats half of the work outside the core, but all of the experts' work.
    twice_selected_seconds = forward_seconds - core.forward - core.context_parallel
    if routed_bytes:
        twice_selected_seconds += matmuls.mlp + dispatch_seconds
    return LayerTime(
        parts=parts,
        total_seconds=sum(parts),
        forward_seconds=forward_seconds,
        core_seconds=core.recomputed,
        deferrable_seconds=matmuls.deferrable,
        num_collectives=_count_collectives(split, layer, routes_tokens=routed_bytes > 0),
        num_branches=len(layer.branches),
        num_routers=1 if routed_bytes else 0,
        repeated_seconds=_repeated_by_operator(setting, matmuls, pointwise_seconds, dispatch_seconds),
        selected_seconds=twice_selected_seconds / 2,
    )


def _pointwise_seconds(setting: Setting, rates: Rates, fused_traffic_bytes: float) -> float:
    """Time the forward pass of norms, activations and sums, from the bytes that fully fused kernels would move."""
    traits = setting.traits
    traffic_bytes = fused_traffic_bytes * (traits.compiled_traffic if setting.fuses_pointwise else traits.traffic)
    if setting.on_cpu:
        traffic_bytes *= _CPU_UNFUSED_TRAFFIC
    return traffic_bytes / (rates.memory_bytes_per_second * setting.hardware.pointwise_efficiency)


def _count_collectives(split: LayerLayout, layer: LayerSpec, routes_tokens: bool) -> int:
    """Count the collectives that the host launches for one layer, forward and backward."""
    count = 0
    if split.tp > 1:
        per_branch = _SEQUENCE_PARALLEL_COLLECTIVES if split.sequence_parallel else _TP_COLLECTIVES
        count += per_branch * len(layer.branches)
    if split.cp > 1 and any(branch.is_mixer for branch in layer.branches):
        count += _CP_COLLECTIVES
    if routes_tokens and split.ep > 1:
        count += _EP_COLLECTIVES
    if routes_tokens and split.ep_nodes > 1:
        count += _RELAY_COLLECTIVES
    return count


def _repeated_by_operator(
    setting: Setting, matmuls: _MatmulSeconds, pointwise_seconds: float, dispatch_seconds: float
) -> ByOperator:
    """Return the seconds of the forward pass that each level of recomputation by operator repeats."""
    with_matmuls_seconds = pointwise_seconds + matmuls.repeatable
    if not setting.traits.uses_transformer_engine:
        return ByOperator(
            pointwise=pointwise_seconds,
            mlp=pointwise_seconds + matmuls.mlp_first,
            matmuls=with_matmuls_seconds,
        )
    # Transformer Engine repeats whole modules. The first level is the norms and the activation, which are half of the
    # pointwise work, with latent attention's projections up. The next adds the whole MLP, with its communication.
    light_seconds = pointwise_seconds / 2 + matmuls.inner
    return ByOperator(
        pointwise=light_seconds,
        mlp=light_seconds + pointwise_seconds / 2 + matmuls.mlp + dispatch_seconds,
        matmuls=with_matmuls_seconds + dispatch_seconds,
    )


# Matmuls, and tensor parallelism.


def _add_branch(totals: _MatmulSeconds, setting: Setting, rates: Rates, split: LayerLayout, cost: Cost) -> None:
    """Add the time of one branch's matmuls, and of the tensor parallel collectives around them, to a layer's totals."""
    linears = _linear_times(setting, rates, cost, split.ep)
    first = linears[0]
    last = linears[-1]
    forward_seconds, input_gradient_seconds, weight_gradient_seconds = map(sum, zip(*linears, strict=True))
    totals.both_passes += forward_seconds + input_gradient_seconds + weight_gradient_seconds
    if cost.deferred_bytes:
        totals.deferrable += weight_gradient_seconds

    # Forward, a branch gathers its input and scatters its output. Backward, it gathers the output's gradient and
    # scatters the input's. Without sequence parallelism, an all-reduce costs as much as one such pair.
    load = setting.load(split)
    num_ranks = load.expert_tp if cost.routed_bytes else split.tp
    message_bytes = load.tokens * num_ranks / split.tp * setting.shape.hidden * load.element_bytes
    collective_seconds = rates.ring(num_ranks, 1).seconds(message_bytes)
    if setting.overlaps_sequence_parallel(split) and not cost.routed_bytes:
        gather_seconds = exposed(collective_seconds, first.forward)
        scatter_seconds = exposed(collective_seconds, last.forward)
        gradient_gather_seconds = exposed(collective_seconds, last.input_gradient)
    else:
        gather_seconds = collective_seconds
        scatter_seconds = collective_seconds
        gradient_gather_seconds = collective_seconds
    # The backward pass ends with the scatter of the input's gradient, and gathers a scattered input once more.
    num_closing = 2 if split.sequence_parallel else 1
    closing_seconds = num_closing * collective_seconds
    totals.tensor_parallel += gather_seconds + scatter_seconds + gradient_gather_seconds + closing_seconds
    if setting.traits.overlaps_tensor and not setting.on_cpu:  # two collectives can travel behind the first matmul's
        totals.tensor_parallel -= min(2 * collective_seconds, num_closing * first.weight_gradient)

    with_collectives_seconds = forward_seconds + gather_seconds + scatter_seconds
    totals.forward += with_collectives_seconds
    totals.inner += sum(linear.forward for linear in linears[1:-1])
    if cost.role == "mlp":
        totals.mlp += forward_seconds
        totals.mlp_first += first.forward + gather_seconds
    if cost.role == "mlp" and not cost.routed_bytes:
        totals.repeatable += with_collectives_seconds - (last.forward + scatter_seconds)
    else:
        totals.repeatable += with_collectives_seconds


def _linear_times(setting: Setting, rates: Rates, cost: Cost, ep: int) -> list[LinearTime]:
    """Time each of a branch's matmuls, in order. All ranks wait for the one with the busiest experts."""
    load_factor = 1.0
    if cost.routed_bytes:
        load_factor = busiest_load(setting.traits.routing_skew, setting.shape.experts, ep)
    is_grouped = cost.routed_bytes and not setting.on_cpu
    times = []
    for matmul in cost.matmuls:
        rows_per_group = load_factor * matmul.rows / matmul.groups
        if is_grouped:
            times.append(_grouped_linear_time(setting, rates, matmul, rows_per_group))
        else:
            times.append(rates.block_linear(rows_per_group, matmul.width_in, matmul.width_out, matmul.groups))
    return times


def _grouped_linear_time(setting: Setting, rates: Rates, matmul: Matmul, rows_per_group: float) -> LinearTime:
    """Time the experts' grouped matmul, which computes whole tiles and is too small to hide reading its weights."""
    tiled = rates.block_linear(
        rows_per_group, _whole_tiles(matmul.width_in), _whole_tiles(matmul.width_out), matmul.groups
    )
    num_weights = matmul.groups * matmul.width_in * matmul.width_out
    weight_seconds = num_weights * setting.traits.expert_weight_bytes / rates.memory_bytes_per_second
    speed = setting.traits.grouped_speed
    shares = _WEIGHT_TRAFFIC_SHARES
    return LinearTime(
        forward=tiled.forward / speed + shares.forward * weight_seconds,
        input_gradient=tiled.input_gradient / speed + shares.input_gradient * weight_seconds,
        weight_gradient=tiled.weight_gradient / speed + shares.weight_gradient * weight_seconds,
    )


def _whole_tiles(width: float) -> float:
    """Round a width up to whole tiles of a grouped matmul."""
    return -(-width // _GROUPED_TILE) * _GROUPED_TILE


# Expert parallelism.


def busiest_load(skew: float, experts: int, ep: int) -> float:
    """Return the load of the busiest of `ep` ranks, over their mean load.

    Each expert's load is normally distributed, with `skew` as its relative deviation. A rank's deviation falls with
    the root of its number of experts, and the largest of n normal values lies about sqrt(2 ln n) deviations out.
    """
    return 1 + skew * math.sqrt(2 * math.log(ep) * ep / max(experts, ep))


def _dispatch_seconds(
    setting: Setting, rates: Rates, split: LayerLayout, routed_bytes: float, relayed_bytes: float
) -> tuple[float, float]:
    """Return the seconds to the experts and back: those that other work may hide, and those that are waited for.

    Without `relayed_bytes`, one all-to-all takes each row straight to its expert. With them (`layout.ep_per_node`), a
    token crosses the network once for each node that has experts for it, and a second all-to-all hands it on inside
    that node. Only the first of those two hops can be hidden.
    """
    speed = 1 if setting.on_cpu else setting.traits.dispatch_speed
    if not relayed_bytes:
        copies = max(1, setting.shape.top_k) if setting.traits.dispatches_once else 1
        one_way_seconds = rates.all_to_all(split.ep, split.expert_tp, copies).seconds(routed_bytes / speed)
        return 2 * one_way_seconds, 0
    ranks_per_node = split.ep // split.ep_nodes
    across_nodes = rates.all_to_all(split.ep_nodes, split.expert_tp * ranks_per_node)
    within_node = rates.all_to_all(ranks_per_node, split.expert_tp)
    hideable_seconds = 2 * across_nodes.seconds(relayed_bytes / speed)
    # The counts and the tokens' choices cross the network before the tokens do.
    awaited_seconds = 2 * within_node.seconds(routed_bytes / speed) + across_nodes.latency_seconds
    return hideable_seconds, awaited_seconds


# Attention's core, and context parallelism.


def _core_seconds(
    setting: Setting, rates: Rates, split: LayerLayout, layer_index: int, pointwise_seconds: float
) -> _CoreSeconds:
    """Time a layer's softmax attention, if it has one, and the work without weights that its parts declare."""
    forward_seconds = 0.0
    backward_seconds = 0.0
    context_seconds = 0.0
    if attention := setting.distinct_layers[layer_index].softmax_attention:
        forward_seconds, backward_seconds = _attention_seconds(setting, rates, split, attention)
        context_seconds = _context_seconds(setting, rates, split, attention, forward_seconds)
    recomputed_seconds = forward_seconds + context_seconds

    costs = setting.costs(split, layer_index)
    for cost in costs:
        part_seconds = cost.core_flops / (rates.peak_flops * setting.hardware.matmul_efficiency * cost.core_speed)
        part_context_seconds = 0.0
        if cost.context_bytes:  # a gather before the part, and a scatter after it
            part_context_seconds = 2 * rates.ring(split.cp, split.tp).seconds(cost.context_bytes)
        if cost.traded_bytes:  # in two all-to-alls
            trade = rates.all_to_all(split.cp, split.tp)
            part_context_seconds += trade.latency_seconds + trade.seconds(cost.traded_bytes)
        forward_seconds += part_seconds
        backward_seconds += 2 * part_seconds
        context_seconds += part_context_seconds
        if cost.core_saved_bytes and setting.traits.uses_torch_kernels:  # our selective recomputation repeats it
            traffic_share = cost.traffic_bytes / sum(other.traffic_bytes for other in costs)
            recomputed_seconds += part_seconds + part_context_seconds + traffic_share * pointwise_seconds
            if cost.is_all_core:
                recomputed_seconds += sum(linear.forward for linear in _linear_times(setting, rates, cost, split.ep))
    return _CoreSeconds(
        forward=forward_seconds,
        backward=backward_seconds,
        context_parallel=context_seconds,
        recomputed=recomputed_seconds,
    )


def _context_seconds(
    setting: Setting, rates: Rates, split: LayerLayout, attention: AttentionSpec, attention_seconds: float
) -> float:
    """Time context parallelism's communication in one pass through attention, as far as nothing hides it."""
    load = setting.load(split)
    query_width, key_value_width = attention.widths(split.tp)
    channel_bytes = load.tokens * load.element_bytes
    is_overlapped = setting.traits.overlaps_context and not setting.on_cpu
    if is_overlapped or setting.gathers_keys(split):
        gather_seconds = rates.ring(split.cp, split.tp).seconds(channel_bytes * split.cp * key_value_width)
        return exposed(gather_seconds, attention_seconds) if is_overlapped else gather_seconds
    # One all-to-all trades positions for heads, and a second trades the output back. Each rank needs a KV head.
    traded_key_value_width = max(key_value_width, 2 * split.cp * attention.head_dim)
    traded_bytes = channel_bytes * (2 * query_width + traded_key_value_width)
    trade = rates.all_to_all(split.cp, split.tp)
    return trade.latency_seconds + trade.seconds(traded_bytes)


def attention_work(rows: float, seq_len: int, head_dim: int, ramp: float, softmax_channels: float) -> float:
    """Return a fused causal kernel's forward FLOPs over `rows` queries of one head, with its overheads as FLOPs.

    Starting on a row costs as much as `ramp` more keys, and the softmax as much as `softmax_channels` more channels.
    The result is scaled so that heads of the profiled size pay nothing for the softmax.
    """
    flops = 2 * rows * (seq_len + ramp) * (head_dim + softmax_channels)
    return flops * _PROFILED_HEAD_DIM / (_PROFILED_HEAD_DIM + softmax_channels)


def _attention_seconds(
    setting: Setting, rates: Rates, split: LayerLayout, attention: AttentionSpec
) -> tuple[float, float]:
    """Return the seconds of softmax attention's forward pass, and of its backward pass."""
    hardware = setting.hardware
    rows = setting.load(split).tokens * attention.heads / split.tp
    form = setting.mask_form(split, attention)
    has_unfused_tiles = form == "tiles" and not setting.on_cpu  # the CPU's profile is measured on its tiles

    if setting.flash_attention and not has_unfused_tiles:
        if setting.traits.uses_torch_kernels and setting.pads_values(split):
            channels = attention.head_dim
        else:  # the mean of the keys' width and the values'
            channels = attention.core_flops // (_FLOPS_PER_SCORE_CHANNEL * attention.span * attention.heads)
        span = _visited_span(setting, attention, form)
        flops = attention_work(rows, span, channels, hardware.attention_ramp, hardware.softmax_channels)
        forward_seconds = flops / (rates.peak_flops * hardware.attention_efficiency * _kernel_speed(setting, form))
        return forward_seconds, FUSED_ATTENTION_BACKWARD * forward_seconds

    num_scores = rows * attention.seq_len
    if has_unfused_tiles:  # which skip the masked half
        num_scores /= 2
    flops = _FLOPS_PER_SCORE_CHANNEL * num_scores * attention.head_dim
    matmul_seconds = flops / (rates.peak_flops * hardware.matmul_efficiency)
    traffic_bytes = num_scores * setting.traits.score_bytes * setting.element_bytes / 2  # the trait is for 16 bits
    traffic_seconds = traffic_bytes / rates.memory_bytes_per_second
    forward_seconds = matmul_seconds + _SCORE_FORWARD_SHARE * traffic_seconds
    backward_seconds = 2 * matmul_seconds + _SCORE_BACKWARD_SHARE * traffic_seconds
    return forward_seconds, backward_seconds


def _visited_span(setting: Setting, attention: AttentionSpec, form: MaskForm | None) -> int:
    """Return twice the number of keys that a fused kernel visits for the average query.

    It is doubled so that plain causal attention, whose average query sees half of the sequence, has a span of
    `seq_len`. `form` is None for attention that needs no mask beyond the causal one.
    """
    if form is None:
        return attention.span
    if form == "square":  # nothing is skipped
        return 2 * attention.seq_len
    if form == "blocks":
        block = MASK_BLOCK
    elif setting.on_cpu and not setting.saves_probabilities:
        block = attention_tile(attention.seq_len)
    else:  # these tiles skip only the causal half
        return attention.seq_len
    unmasked_span = min(setting.document_tokens or attention.span, attention.span)
    return min(attention.seq_len, unmasked_span + 2 * block)  # a run of keys begins and ends inside a block


def _kernel_speed(setting: Setting, form: MaskForm | None) -> float:
    """Return the speed of the fused attention kernel for this form of mask, relative to the profile's."""
    speed = setting.traits.attention_speed
    if form == "square":
        return _SQUARE_MASK_SPEED
    if form == "blocks":
        return speed * setting.hardware.flex_attention_speed
    if form is None and setting.traits.has_cudnn_attention:
        return speed * setting.hardware.causal_attention_speed(setting.precision)
    return speed


# The two ends of the model.


def output_time(setting: Setting, rates: Rates, split: LayerLayout) -> LayerTime:
    """Time the output layer and the loss. Each layer of multi-token prediction runs them once more."""
    shape = setting.shape
    element_bytes = setting.element_bytes
    tokens = split.micro_batch * shape.seq_len // split.cp
    vocab = shape.vocab / split.tp
    # A trainer with `logit_bytes` makes all logits at once, and writes and reads each tensor of them on the way forward
    # and back. Any other computes the loss in chunks of tokens.
    if setting.logit_bytes:
        num_chunks = 1
        traffic_bytes = setting.traits.logit_traffic * setting.logit_bytes * tokens * vocab
    else:
        num_chunks = -(-tokens // loss_chunk_tokens(tokens, shape.hidden, setting.on_cpu))
        bytes_per_logit = _CPU_CHUNKED_LOGIT_BYTES if setting.on_cpu else _CHUNKED_LOGIT_PASSES * element_bytes
        if num_chunks > 1:  # the table's fp32 gradient is read and written for each chunk, and once more
            bytes_per_weight = 2 * FP32_BYTES * (num_chunks + 1)
        else:
            bytes_per_weight = 2 * element_bytes
        traffic_bytes = bytes_per_logit * tokens * vocab + bytes_per_weight * vocab * shape.hidden

    matmul_seconds = num_chunks * sum(rates.linear(tokens / num_chunks, shape.hidden, vocab))
    # The input's gradient is summed over the ranks, and so are a few numbers for each chunk's softmax.
    ring = rates.ring(split.tp, 1)
    input_bytes = tokens * shape.hidden * element_bytes
    tensor_parallel_seconds = 2 * ring.seconds(input_bytes) + num_chunks * ring.latency_seconds
    num_losses = 1 + shape.prediction_layers
    parts = TimeParts(
        matmul=matmul_seconds * num_losses,
        memory_bound=traffic_bytes / rates.memory_bytes_per_second * num_losses,
        tensor_parallel=tensor_parallel_seconds * num_losses,
    )
    return LayerTime(parts=parts, total_seconds=sum(parts))


def embedding_time(setting: Setting, rates: Rates, split: LayerLayout) -> LayerTime:
    """Time the embedding, forward and backward."""
    shape = setting.shape
    output_bytes = split.micro_batch * shape.seq_len / split.cp * shape.hidden * setting.element_bytes
    gradient_bytes = shape.vocab * shape.hidden / split.tp * setting.element_bytes  # dense, and so zeroed whole
    parts = TimeParts(
        memory_bound=(_EMBEDDING_PASSES * output_bytes + gradient_bytes) / rates.memory_bytes_per_second,
        tensor_parallel=2 * rates.ring(split.tp, 1).seconds(output_bytes),
    )
    return LayerTime(parts=parts, total_seconds=sum(parts))
