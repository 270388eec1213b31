"""Stages of unlike layers, against every possible split."""

import random
from itertools import combinations_with_replacement, pairwise

from shardsmith.architecture.balancing import balanced_split
from shardsmith.architecture.parameter_counts import parameters_in_words
from shardsmith.architecture.shape import Shape
from shardsmith.architecture.stages import stage_layers
from shardsmith.config.layout import Layout
from shardsmith.config.model import ModelSettings


def every_split(layers, num_stages):
    for cuts in combinations_with_replacement(range(layers + 1), num_stages - 1):
        split = tuple(end - start for start, end in pairwise([0, *cuts, layers]))
        if 0 not in split[1:-1]:
            yield split


def worst_stage_and_rank(split, costs, output_cost, pp):
    remaining = iter(costs)
    stages = [sum(next(remaining) for _ in range(count)) for count in split]
    stages[-1] += output_cost
    return max(stages), max(sum(stages[rank::pp]) for rank in range(pp))


def test_no_split_has_a_cheaper_worst_stage_or_then_rank():
    generator = random.Random(0)
    for _ in range(200):
        pp, virtual_stages = generator.choice([(1, 1), (2, 1), (3, 1), (5, 1), (2, 2), (2, 3), (3, 2)])
        layers = generator.randint(max(1, pp * virtual_stages - 1), 9)
        costs = [generator.choice([1, 2, 3, 7, 20]) for _ in range(layers)]
        output_cost = generator.choice([1, 5, 30])
        worst = {
            split: worst_stage_and_rank(split, costs, output_cost, pp)
            for split in every_split(layers, pp * virtual_stages)
        }
        assert worst[balanced_split(costs, output_cost, pp, virtual_stages)] == min(worst.values())


def shape_of(**model):
    return Shape.of_model(ModelSettings(**model), seq_len=64)


def test_a_stage_of_cheap_layers_gets_more_of_them():
    layer_types = ["none+mlp"] * 2 + ["attention+none"] * 6
    shape = shape_of(layers=8, hidden=64, heads=4, ffn_hidden=1024, vocab=64, layer_types=layer_types)
    assert stage_layers(shape, Layout(pp=2).stages) == (range(1), range(1, 8))


def test_active_parameters_are_worded_as_published():
    sizes = {"hidden": 2048, "heads": 32, "kv_heads": 4, "head_dim": 128, "ffn_hidden": 768, "vocab": 151936}
    assert (
        parameters_in_words(shape_of(family="qwen3_moe", layers=48, experts=128, top_k=8, **sizes)) == "3.3B of 30.5B"
    )
    llama = shape_of(layers=32, hidden=4096, heads=32, kv_heads=8, ffn_hidden=14336, vocab=128256)
    assert parameters_in_words(llama) == "8.0B"
