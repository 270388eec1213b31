"""Seconds that one micro batch spends in one layer, and in the output layer, on one rank."""

import math
from typing import NamedTuple

from shardsmith.architecture.attention import AttentionSpec
from shardsmith.architecture.kernels import MASK_BLOCK, attention_tile, loss_chunk_tokens
from shardsmith.architecture.specs import ByOperator, Cost
from shardsmith.planner.rates import Rates, exposed
from shardsmith.planner.setting import Setting, Split

_TILE = 256  # a grouped matmul computes whole tiles of this width
_RELAY_COLLECTIVES = 6  # of a second hop: the counts, the choices, and the rows both ways in both passes
_SQUARE_MASK_SPEED = 0.5  # of the memory-efficient kernel, which skips nothing, relative to flash attention; a guess


class Parts(NamedTuple):
    matmul: float = 0
    attention: float = 0
    memory_bound: float = 0
    tensor_parallel: float = 0
    context_parallel: float = 0
    expert_parallel: float = 0


class LayerTime(NamedTuple):
    parts: Parts  # forward and backward
    total: float
    forward: float = 0
    attention_forward: float = 0
    weight_gradients: float = 0  # what the zero-bubble schedule can defer
    collectives: float = 0  # how many the host launches
    routers: float = 0
    repeated: ByOperator = ByOperator()  # of the forward pass
    selected: float = 0  # the same, where the results of attention and of every other plain matmul are kept


def busiest_load(skew: float, experts: int, ep: int) -> float:
    """Over the mean: the expected largest of `ep` sums, each of its experts' normally distributed loads."""
    return 1 + skew * math.sqrt(2 * math.log(ep) * ep / max(experts, ep))


def _matmul_seconds(setting: Setting, rates: Rates, cost: Cost, ep: int) -> list[tuple[float, ...]]:
    """For each matmul: forward, the input's gradient and the weight's. All ranks wait for the busiest experts."""
    traits, seconds = setting.traits, []
    rows = busiest_load(traits.routing_skew, setting.shape.experts, ep) if cost.routed_bytes else 1
    for one in cost.matmuls:
        is_grouped = cost.routed_bytes and not setting.on_cpu
        widths = (-(-width // _TILE) * _TILE if is_grouped else width for width in one[1:3])
        passes = rates.block_linear(rows * one.rows / one.groups, *widths, one.groups)  # type: ignore[call-arg]
        if is_grouped:
            weights = one.groups * one.width_in * one.width_out * traits.expert_weight_bytes / rates.memory_rate
            shares = zip(passes, (0.25, 0.25, 0.5), strict=True)  # a weight's gradient is added to an fp32 sum
            passes = tuple(each / traits.grouped_speed + share * weights for each, share in shares)
        seconds.append(passes)
    return seconds


def _dispatch_seconds(
    setting: Setting, rates: Rates, split: Split, routed: float, relayed: float
) -> tuple[float, float]:
    """Return the seconds to the experts and back: those that other work may hide, and those that are waited for."""
    traits = setting.traits
    speed = 1 if setting.on_cpu else traits.dispatch_speed
    if relayed:
        per_node = split.ep // split.ep_nodes
        across = rates.exchange(split.ep_nodes, split.expert_tp * per_node)
        within = rates.exchange(per_node, split.expert_tp)
        # The counts and the tokens' choices cross the network before the tokens do.
        return 2 * across.gather(relayed / speed), 2 * within.gather(routed / speed) + across.latency
    copies = max(1, setting.shape.top_k) if traits.dispatches_once else 1
    return 2 * rates.exchange(split.ep, split.expert_tp, copies).gather(routed / speed), 0


def _context_seconds(setting: Setting, rates: Rates, split: Split, spec: AttentionSpec, core: float) -> float:
    """One way."""
    load, (_, tp, cp, *_) = setting.load(split), split
    (query, key_value), column = spec.widths(tp), load.tokens * load.element_bytes  # bytes of one channel
    if setting.traits.overlaps_context and not setting.on_cpu:
        return exposed(rates.ring(cp, tp).gather(column * cp * key_value), core)
    if setting.gathers_keys(split):
        return rates.ring(cp, tp).gather(column * cp * key_value)
    heads = rates.exchange(cp, tp)
    return heads.latency + heads.gather(column * (2 * query + max(key_value, 2 * cp * spec.head_dim)))


def layer_time(setting: Setting, rates: Rates, split: Split, kind: int) -> LayerTime:
    layer, costs, traits = setting.kinds[kind], setting.costs(split, kind), setting.traits
    load, (_, tp, cp, ep, scattered, *_) = setting.load(split), split
    forward = matmul = deferred = traffic = tensor = expert = routed = wide = projections = experts_work = 0.0
    widening = 0.0  # of latent attention
    for cost in costs:
        traffic, routed = traffic + cost.traffic_bytes, routed + cost.routed_bytes
        if not (seconds := _matmul_seconds(setting, rates, cost, ep)):
            continue
        outputs, input_gradients, weight_gradients = map(sum, zip(*seconds, strict=True))
        matmul += outputs + input_gradients + weight_gradients
        deferred += weight_gradients if cost.deferred_bytes else 0
        # A part gathers its input and sums its output, both ways; a scattered input once more.
        ranks = load.expert_tp if cost.routed_bytes else tp
        gather = rates.ring(ranks, 1).gather(load.tokens * ranks / tp * layer.hidden * load.element_bytes)
        (first, _, first_weight), (last, last_input, _) = seconds[0], seconds[-1]
        before = after = returned = gather
        if setting.hides_scattered_traffic(split) and not cost.routed_bytes:
            before, after, returned = exposed(gather, first), exposed(gather, last), exposed(gather, last_input)
        tensor += before + after + returned + (2 if scattered else 1) * gather
        if traits.overlaps_tensor and not setting.on_cpu:
            tensor -= min(2 * gather, (2 if scattered else 1) * first_weight)
        forward += outputs + before + after
        is_mlp = cost.role == "mlp"
        wide += (first + before) * is_mlp
        projections += outputs + before + after - (last + after) * (is_mlp and not cost.routed_bytes)
        experts_work += outputs * is_mlp
        widening += sum(one[0] for one in seconds[1:-1])
    expert_backward = 0.0
    if routed:
        hideable, awaited = _dispatch_seconds(setting, rates, split, routed, sum(cost.relayed_bytes for cost in costs))
        behind = 0 if setting.on_cpu else traits.expert_overlap * experts_work
        expert = awaited + exposed(hideable, behind)
        expert_backward = awaited + exposed(hideable, 2 * behind)
    traffic *= traits.compiled_traffic if setting.is_fused else traits.traffic
    traffic *= 2 if setting.on_cpu else 1  # nothing is fused there
    pointwise = traffic / (rates.memory_rate * setting.hardware.pointwise_efficiency)

    core = core_backward = context = 0.0
    if attention := layer.softmax_attention:
        core, core_backward = _attention(setting, rates, split, attention, load.tokens * attention.heads / tp)
        context = _context_seconds(setting, rates, split, attention, core)
    repeated_core = core + context  # by selective recomputation
    for cost in costs:
        own_core = cost.core_flops / (rates.peak_flops * setting.hardware.matmul_efficiency)
        own_context = 2 * rates.ring(cp, tp).gather(cost.context_bytes) if cost.context_bytes else 0
        core += own_core
        core_backward += 2 * own_core
        context += own_context
        if cost.core_saved_bytes:  # the whole part is its core
            own_matmuls = sum(seconds[0] for seconds in _matmul_seconds(setting, rates, cost, ep))
            share_of_traffic = cost.traffic_bytes / sum(other.traffic_bytes for other in costs)
            repeated_core += own_core + own_context + own_matmuls + share_of_traffic * pointwise

    # The pointwise backward pass moves half as many bytes again as the forward pass.
    parts = Parts(matmul, core + core_backward, 2.5 * pointwise, tensor, 2 * context, expert + expert_backward)
    collectives = (tp > 1) * (10 if scattered else 4) + (cp > 1) * 4 + (ep > 1 and routed > 0) * 5
    if routed and split.ep_nodes > 1:
        collectives += _RELAY_COLLECTIVES
    forward += core + pointwise + context + expert
    repeated = ByOperator(pointwise, pointwise + wide, pointwise + projections)
    if traits.by_module:  # the norms and the activation; then also the whole MLP, with its traffic
        light = pointwise / 2 + widening
        repeated = ByOperator(light, light + pointwise / 2 + experts_work + expert, repeated.matmuls + expert)
    selected = (forward - core - context + (experts_work + expert) * bool(routed)) / 2
    passes = forward, repeated_core, deferred
    return LayerTime(parts, sum(parts), *passes, collectives, bool(routed), repeated, selected)


def attention_work(rows: float, seq_len: int, head_dim: int, ramp: float, softmax_channels: float) -> float:
    """A fused kernel's forward FLOPs over `rows` queries of one head, with its overheads counted as FLOPs."""
    return 2 * rows * (seq_len + ramp) * (head_dim + softmax_channels) * 128 / (128 + softmax_channels)


def _attention(setting: Setting, rates: Rates, split: Split, spec: AttentionSpec, rows: float) -> tuple[float, float]:
    hardware, form = setting.hardware, setting.mask_form(split, spec)
    length, speed = spec.span, setting.traits.attention_speed  # a query meets half as many keys, on average
    if form == "square":
        length, speed = 2 * spec.seq_len, _SQUARE_MASK_SPEED
    elif form == "blocks" or (form == "tiles" and setting.on_cpu and not setting.keeps_probabilities):
        edge = MASK_BLOCK if form == "blocks" else attention_tile(spec.seq_len)  # a run begins inside a block
        length = min(spec.seq_len, min(setting.document_tokens or length, length) + 2 * edge)
        speed = speed * hardware.flex_attention_speed if form == "blocks" else speed
    elif form == "tiles":
        length = spec.seq_len
    elif form is None and setting.traits.has_cudnn_attention:
        speed *= hardware.own_attention_speed(setting.precision)
    is_unfused = form == "tiles" and not setting.on_cpu  # the CPU's profile is measured on its tiles
    if setting.flash_attention and not is_unfused:  # skips the masked half, and computes the scores again backward
        is_padded = setting.traits.is_ours and setting.pads_values(split)
        channels = spec.head_dim if is_padded else spec.core_flops // (4 * spec.span * spec.heads)
        work = attention_work(rows, length, channels, hardware.attention_ramp, hardware.softmax_channels)
        forward = work / (rates.peak_flops * hardware.attention_efficiency * speed)
        return forward, 2.5 * forward
    scores = rows * spec.seq_len / (2 if is_unfused else 1)
    matmuls = 4 * scores * spec.head_dim / (rates.peak_flops * hardware.matmul_efficiency)
    traffic = scores * setting.traits.score_bytes * setting.element_bytes / 2 / rates.memory_rate
    return matmuls + 0.45 * traffic, 2 * matmuls + 0.55 * traffic


def output_time(setting: Setting, rates: Rates, split: Split) -> LayerTime:
    shape, element = setting.shape, setting.element_bytes
    tokens, vocab = split.micro_batch * shape.seq_len // split.cp, shape.vocab / split.tp
    if setting.logit_bytes:  # each tensor of logits is written and read on the way forward and back
        chunks, traffic = 1, setting.traits.logit_traffic * setting.logit_bytes * tokens * vocab
    else:  # and each chunk adds to the table's gradient
        chunks = -(-tokens // loss_chunk_tokens(tokens, shape.hidden, setting.on_cpu))
        traffic = (12 if setting.on_cpu else 4 * element) * tokens * vocab
        traffic += (8 * (chunks + 1) if chunks > 1 else 2 * element) * vocab * shape.hidden
    ring = rates.ring(split.tp, 1)
    parts = Parts(
        matmul=chunks * sum(rates.linear(tokens / chunks, shape.hidden, vocab)),
        memory_bound=traffic / rates.memory_rate,
        tensor_parallel=2 * ring.gather(tokens * shape.hidden * element) + chunks * ring.latency,
    )
    parts = Parts(*(seconds * (1 + shape.prediction_layers) for seconds in parts))
    return LayerTime(parts, sum(parts))


def embedding_time(setting: Setting, rates: Rates, split: Split) -> LayerTime:
    shape = setting.shape
    activation = split.micro_batch * shape.seq_len / split.cp * shape.hidden * setting.element_bytes
    gradient = shape.vocab * shape.hidden / split.tp * setting.element_bytes  # dense, and so zeroed whole
    parts = Parts(
        memory_bound=(5 * activation + gradient) / rates.memory_rate,
        tensor_parallel=2 * rates.ring(split.tp, 1).gather(activation),
    )
    return LayerTime(parts, sum(parts))
