"""Relaying tokens by node, and experts in FP8, in the rules and the planner."""

import random

import pytest

from shardsmith import InputError, load_config, plan
from shardsmith.architecture.shape import Shape

JOB = {
    "model": {"family": "qwen3_moe", "layers": 12, "hidden": 4096, "heads": 32, "kv_heads": 4, "vocab": 32000},
    "data": {"seq_len": 4096, "synthetic": True},
    "train": {"global_batch": 256},
    "tune": {"space": {"tp": 1, "pp": 1, "cp": 1, "recompute": "none", "offload": "none"}},
}
EXPERTS = {"model": {"experts": 128, "top_k": 8, "ffn_hidden": 2048}}


def planned(nodes, *more):
    cluster = {"hardware": "h100-80gb", "nodes": nodes, "devices_per_node": 8}
    return plan(load_config(JOB, EXPERTS, {"cluster": cluster}, *more), top=1000)


def relays_of(found):
    return {row["layout"]["ep_per_node"] for row in found.layouts}


@pytest.mark.parametrize("nodes", [2, 4, 16])
def test_the_nodes_that_a_token_reaches_are_those_of_random_choices(nodes):
    generator = random.Random(0)
    reached = [len({expert * nodes // 128 for expert in generator.sample(range(128), 8)}) for _ in range(4000)]
    spec = Shape.of(load_config(JOB, EXPERTS)).layer_specs[0].branches[1].part
    assert spec.nodes_per_token(nodes) == pytest.approx(sum(reached) / len(reached), rel=0.01)


def test_experts_that_span_nodes_are_relayed_unless_the_user_states_ep_alone():
    found = planned(2, "tune.space.ep=16", "layout.ep=16")
    assert relays_of(found) == {None, 8} and found.layouts[0]["layout"]["ep_per_node"] == 8
    assert found.own["layout"]["ep_per_node"] is None
    assert found.layouts[0]["predicted_step_seconds"] < found.own["predicted_step_seconds"]


@pytest.mark.parametrize("more", [["tune.space.ep=8"], ["model.top_k=1"], ["backend.kind=megatron"]], ids=str)
def test_relaying_is_not_offered_where_it_cannot_pay_or_run(more):
    assert relays_of(planned(2, *more)) == {None}


@pytest.mark.long_after(3)
@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ("layout.ep=16 layout.ep_per_node=3", "ep_per_node must divide ep = 16"),
        ("layout.ep=1 layout.ep_per_node=1", "ep_per_node needs ep above 1"),
        ("layout.ep=16 layout.ep_per_node=8 backend.kind=megatron", "has no ep_per_node"),
        ("layout.async_tp=false backend.kind=megatron", "async_tp cannot be told to"),
    ],
)
def test_a_misfit_is_refused_with_its_rule(keys, rule):
    with pytest.raises(InputError, match=rule):
        planned(2, *keys.split())


def test_async_tensor_parallelism_that_is_switched_off_stays_off_in_a_search():
    found = planned(1, "tune.space.tp=[1,2]", "layout.async_tp=false")
    assert {row["layout"]["async_tp"] for row in found.layouts} == {False}


def test_fp8_is_promised_to_experts_only_in_a_recipe_with_a_grouped_matmul(tmp_path):
    assert "train.fp8=rowwise" in planned(2).hint
    (profile := tmp_path / "no-grouped.yaml").write_text("based_on: h100-80gb\ngrouped_fp8_recipes: []")
    assert planned(2, f"cluster.hardware={profile}").hint is None


def test_experts_that_are_launched_one_by_one_are_charged_for_it():
    def seconds(recipe):
        small = "model.hidden=2048", "model.ffn_hidden=768", "model.layers=2", "layout.ep=1", "layout.micro_batch=1"
        return planned(1, *small, f"train.fp8={recipe}").own["predicted_step_seconds"]

    assert seconds("blockwise") > 2 * seconds("null")
    assert seconds("rowwise") < 1.3 * seconds("null")
