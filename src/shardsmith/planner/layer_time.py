"""Seconds that one micro batch spends in one layer, and in the output layer, on one rank."""

from typing import NamedTuple

from shardsmith.architecture.attention import AttentionSpec
from shardsmith.architecture.kernels import MASK_BLOCK, attention_tile, loss_chunk_tokens
from shardsmith.architecture.specs import ByOperator
from shardsmith.planner.rates import Rates, exposed
from shardsmith.planner.setting import Setting, Split

# What a fused kernel does per score besides its matmuls, in channels of a head.
_SOFTMAX_CHANNELS = 32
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
    launches: float = 1  # of kernels, relative to a dense layer
    repeated: ByOperator = ByOperator()  # of the forward pass


def layer_time(setting: Setting, rates: Rates, split: Split, kind: int) -> LayerTime:
    layer, costs = setting.kinds[kind], setting.costs(split, kind)
    load, (_, tp, cp, ep, scattered, _) = setting.load(split), split
    forward = matmul = deferred = traffic = tensor = expert = routed = wide = projections = experts_work = 0.0
    for number, cost in enumerate(costs):
        traffic, routed = traffic + cost.traffic, routed + cost.routed
        seconds = [rates.block_linear(one.rows / one.groups, *one[1:]) for one in cost.matmuls]
        if not seconds:
            continue
        outputs, input_gradients, weight_gradients = map(sum, zip(*seconds, strict=True))
        matmul += outputs + input_gradients + weight_gradients
        deferred += weight_gradients if cost.deferred else 0
        # A part gathers its input and sums its output, both ways; a scattered input once more.
        ranks = load.expert_tp if cost.routed else tp
        gather = rates.ring(ranks, 1).gather(load.tokens * ranks / tp * layer.hidden * load.element)
        (first, _, first_weight), (last, last_input, _) = seconds[0], seconds[-1]
        before = after = returned = gather
        if setting.hides_scattered_traffic(split) and not cost.routed:
            before, after, returned = exposed(gather, first), exposed(gather, last), exposed(gather, last_input)
        tensor += before + after + returned + (2 if scattered else 1) * gather
        if setting.traits.overlaps_tensor and not setting.on_cpu:
            tensor -= min(2 * gather, (2 if scattered else 1) * first_weight)
        forward += outputs + before + after
        is_mlp = number > 1  # after the layer's own, and attention's
        wide += (first + before) * is_mlp
        projections += outputs + before + after - (last + after) * (is_mlp and not cost.routed)
        experts_work += outputs * is_mlp
    expert_backward = 0.0
    if routed:
        expert = 2 * rates.exchange(ep, load.expert_tp).gather(routed)
        behind = 0 if setting.on_cpu else setting.traits.expert_overlap * experts_work
        expert, expert_backward = exposed(expert, behind), exposed(expert, 2 * behind)
    traffic *= setting.traits.traffic * (2 if setting.on_cpu else 1)  # nothing is fused there
    pointwise = traffic / (rates.memory_rate * setting.hardware.pointwise_efficiency)

    core = core_backward = context = 0.0
    if isinstance(attention := layer.attention, AttentionSpec):
        core, core_backward = _attention(setting, rates, split, attention, load.tokens * attention.heads / tp)
        (query, key_value), column = attention.widths(tp), load.tokens * load.element  # bytes of one channel
        if setting.gathers_keys(split):
            context = rates.ring(cp, tp).gather(column * cp * key_value)
        else:
            heads = rates.exchange(cp, tp)
            context = heads.latency + heads.gather(column * (2 * query + max(key_value, 2 * cp * attention.head_dim)))

    # The pointwise backward pass moves half as many bytes again as the forward pass.
    parts = Parts(matmul, core + core_backward, 2.5 * pointwise, tensor, 2 * context, expert + expert_backward)
    collectives = (tp > 1) * (10 if scattered else 4) + (cp > 1) * 4 + (ep > 1 and routed > 0) * 5
    forward += core + pointwise + context + expert
    launches = 2 if routed else 1  # routing takes as many as all the rest
    repeated = ByOperator(pointwise, pointwise + wide, pointwise + projections)
    return LayerTime(parts, sum(parts), forward, core + context, deferred, collectives, launches, repeated)


def attention_work(rows: float, seq_len: int, head_dim: int, ramp: float) -> float:
    """A fused kernel's forward FLOPs over `rows` queries of one head, with its overheads counted as FLOPs."""
    return 2 * rows * (seq_len + ramp) * (head_dim + _SOFTMAX_CHANNELS) * 128 / (128 + _SOFTMAX_CHANNELS)


def _attention(setting: Setting, rates: Rates, split: Split, spec: AttentionSpec, rows: float) -> tuple[float, float]:
    hardware, form = setting.hardware, setting.mask_form(split, spec)
    length, speed = spec.span, setting.traits.attention_speed  # a query meets half as many keys, on average
    if form == "square":
        length, speed = 2 * spec.seq_len, _SQUARE_MASK_SPEED
    elif form == "blocks" or (form == "tiles" and setting.on_cpu and not setting.keeps_probabilities):
        edge = MASK_BLOCK if form == "blocks" else attention_tile(spec.seq_len)  # a run begins inside a block
        length = min(spec.seq_len, min(setting.document_tokens or length, length) + 2 * edge)
        speed = hardware.flex_attention_speed if form == "blocks" else speed
    elif form == "tiles":
        length = spec.seq_len
    elif form is None and setting.traits.is_ours:
        speed = hardware.own_attention_speed(setting.precision)
    is_unfused = form == "tiles" and not setting.on_cpu  # the CPU's profile is measured on its tiles
    if setting.flash_attention and not is_unfused:  # skips the masked half, and computes the scores again backward
        work = attention_work(rows, length, spec.head_dim, hardware.attention_ramp)
        forward = work / (rates.peak_flops * hardware.attention_efficiency * speed)
        return forward, 2.5 * forward
    scores = rows * spec.seq_len / (2 if is_unfused else 1)
    matmuls = 4 * scores * spec.head_dim / (rates.peak_flops * hardware.matmul_efficiency)
    traffic = scores * setting.traits.score_bytes * setting.element_bytes / 2 / rates.memory_rate
    return matmuls + 0.45 * traffic, 2 * matmuls + 0.55 * traffic


def output_time(setting: Setting, rates: Rates, split: Split) -> LayerTime:
    shape, element = setting.shape, setting.element_bytes
    tokens, vocab = split.micro_batch * shape.seq_len // split.cp, shape.vocab / split.tp
    if setting.traits.logit_bytes:  # each tensor of logits is written and read on the way forward and back
        chunks, traffic = 1, 4 * setting.traits.logit_bytes * tokens * vocab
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
