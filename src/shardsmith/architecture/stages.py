"""How the layers are shared out between pipeline stages."""

from functools import lru_cache
from itertools import accumulate, pairwise

from shardsmith.architecture.balancing import balanced_split
from shardsmith.architecture.layer import LayerSpec
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Stages


@lru_cache(maxsize=1024)
def stage_layers(shape: Shape, stages: Stages, by_cost: bool = True) -> tuple[range, ...]:
    """Return the layers of each stage.

    Stage s runs on pipeline rank s % pp. Shardsmith's trainer splits by cost, and others by count.

    The counts are those of `layout.stage_split` if it is set. Otherwise `by_cost` chooses between even FLOPs, which
    allows for the output layer, and even numbers of layers.
    """
    pp, virtual_stages, counts = stages
    if counts is None:
        has_choice = by_cost and pp * virtual_stages < shape.layers + 2
        if has_choice:
            counts = _by_cost(shape, pp, virtual_stages)
        else:
            counts = split_by_count(shape.layers, pp * virtual_stages)
    return tuple(range(start, end) for start, end in pairwise([0, *accumulate(counts)]))


def uneven_ends(layers: int, pp: int) -> tuple[int, int]:
    """Return the numbers of layers in Megatron's first and last stage.

    Megatron needs the stages between to be equal. Where they cannot be, the second number is below 1.
    """
    first = split_by_count(layers, pp)[0]
    per_middle_stage = -(-layers // pp)
    return first, layers - first - (pp - 2) * per_middle_stage


@lru_cache(maxsize=1024)
def _by_cost(shape: Shape, pp: int, virtual_stages: int) -> tuple[int, ...]:
    """Count the layers of each stage so that the stages' FLOPs are as even as possible."""
    costs = [_cost(layer) for layer in shape.layer_specs]
    output_cost = shape.logit_flops + sum(map(_cost, shape.all_specs[shape.layers :]))
    if len(set(costs)) > 1:
        return balanced_split(costs, output_cost, pp, virtual_stages)
    return _deal_out(shape.layers, costs[0], output_cost, pp, virtual_stages)


def _cost(layer: LayerSpec) -> int:
    """Return the FLOPs that a token takes in a layer. Kernels skip the masked half of softmax attention."""
    attention = layer.softmax_attention
    return layer.flops - attention.core_flops // 2 if attention else layer.flops


def _deal_out(layers: int, layer_cost: int, output_cost: int, pp: int, virtual_stages: int) -> tuple[int, ...]:
    """Count the layers of each stage, where all layers cost the same.

    The last stage starts with the output layer's cost, and may end with no layers. Each layer goes to the cheapest
    stage. Between equals, it goes to the least busy rank and then to the later stage, which has fewer activations in
    flight.
    """
    num_stages = pp * virtual_stages
    counts = [0] * num_stages
    stage_costs = [0] * num_stages
    rank_costs = [0] * pp
    stage_costs[-1] = rank_costs[-1] = output_cost
    for _ in range(layers):
        stage = min(range(num_stages), key=lambda s: (stage_costs[s], rank_costs[s % pp], -s))
        counts[stage] += 1
        stage_costs[stage] += layer_cost
        rank_costs[stage % pp] += layer_cost
    return tuple(counts)


@lru_cache(maxsize=1024)
def split_by_count(layers: int, num_stages: int) -> tuple[int, ...]:
    """Count the layers of each stage so that the counts are as even as possible.

    The two end stages take turns to give up what does not divide, down to a layer each. Then the stages next to them
    do.

    For example, 30 layers in 4 stages are (7, 8, 8, 7), and 31 are (8, 8, 8, 7).
    """
    most = -(-layers // num_stages)
    counts = [most] * num_stages
    spare = max(most - 1, 1)  # the layers that one stage can give up
    for turn in range(most * num_stages - layers):
        # Even turns take a layer from the back and odd turns from the front, `depth` stages in from that end.
        depth = turn // (2 * spare)
        counts[depth if turn % 2 else -1 - depth] -= 1
    return tuple(counts)
