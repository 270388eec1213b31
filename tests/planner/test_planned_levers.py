"""FP8, offload, 16-bit moments, expert_tp, stage_split and recomputation by operator, in the rules and the planner."""

import pytest
from support.configs import on_ranks

from shardsmith import InputError, load_config, plan
from shardsmith.api.starting import init
from shardsmith.config.layout import Layout
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.devices import look_at_device
from shardsmith.resolve.resolving import predictor_for

DENSE = {"layers": 4, "hidden": 128, "heads": 4, "vocab": 512}
ROUTED = DENSE | {"family": "mixtral", "experts": 8, "ffn_hidden": 192}
SPREAD = {"tp": 2, "sequence_parallel": True, "expert_tp": 1}
LLAMA_7B = {"model": {"layers": 32, "hidden": 4096, "heads": 32, "ffn_hidden": 11008, "vocab": 32000}}
LLAMA_7B |= {"data": {"seq_len": 4096, "synthetic": True}, "train": {"global_batch": 64}}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.sweep)


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    ("model", "keys", "more"),
    [
        (DENSE, {"recompute": "pointwise"}, []),
        (DENSE, {"recompute": "mlp", "tp": 2, "sequence_parallel": True}, []),
        (DENSE, {"recompute": "matmuls"}, []),
        (DENSE, {"offload": "optimizer", "micro_batch": 1}, []),
        (DENSE, {"micro_batch": 1}, ["optimizer.state_precision=bf16"]),
        (DENSE, {"pp": 2, "stage_split": (0, 4)}, []),
        (ROUTED, SPREAD | {"ep": 2}, []),
        slow(ROUTED, SPREAD, []),
        slow(ROUTED, {"dp": 2, "ep": 2, "recompute": "pointwise"}, []),
        slow(ROUTED, {"recompute": "mlp"}, []),
        slow(ROUTED, SPREAD | {"ep": 2, "recompute": "matmuls"}, []),
        slow(DENSE, {"cp": 2, "recompute": "mlp"}, []),
        slow(DENSE, {"dp": 2, "zero": 3}, ["train.precision=bf16", "train.fp8=rowwise"]),
    ],
    ids=lambda value: str(value) if "layers" not in value else value.get("family", "llama"),
)
def test_the_planners_memory_is_within_5_percent(model, keys, more, run_train, launcher, tmp_path):
    keys = {"micro_batch": 4} | keys
    job = {"model": model, "data": {"synthetic": True, "seq_len": 128}, "run": {"dir": str(tmp_path)}}
    job |= {"train": {"global_batch": 4 * keys["micro_batch"], "steps": 1, "precision": "fp32"}}
    config = load_config(job, on_ranks(**keys), "cluster.device=cpu", *more)
    predicted = predictor_for(resolve_model(config), look_at_device("cpu", launcher)).peak_gib(Layout(**keys))
    assert predicted == pytest.approx(run_train(config)[0]["peak_gib"], rel=0.05)


def on(hardware, devices, *more):
    cluster = {"hardware": hardware, "nodes": -(-devices // 8), "devices_per_node": min(devices, 8)}
    return plan(load_config(LLAMA_7B, {"cluster": cluster}, *more), top=1)


def test_a_7b_model_fits_one_card_only_by_offloading(tmp_path):
    (row,) = [row for row in on("h100-80gb", 1).layouts if row["is_pick"]]
    assert (row["layout"]["offload"], row["fit"]) == ("optimizer", "safe")
    assert row["predicted_host_gib"] == pytest.approx((8 + 12) * 6.738e9 / 2**30, rel=1e-3)  # with a save's copy
    assert on("h100-80gb", 1, "tune.space.offload=none").best is None
    (profile := tmp_path / "small-host.yaml").write_text("based_on: h100-80gb\nhost_memory_gib: 40")
    assert "126 GiB of the host's memory per device, for layout.offload" in " ".join(on(str(profile), 1).advice)
    profile.write_text("based_on: h100-80gb\nhost_memory_gib: 100")
    assert "126 GiB of the host's memory per device, with room for 100" in on(str(profile), 1).advice[0]


def test_plan_says_what_fp8_would_gain_and_never_picks_it():
    plain, rounded = on("h100-80gb", 8), on("h100-80gb", 8, "train.fp8=tensorwise")
    assert "train.fp8=tensorwise" in plain.hint and plain.best.train.fp8 is None and rounded.hint is None
    assert 1.1 < plain.layouts[0]["predicted_step_seconds"] / rounded.layouts[0]["predicted_step_seconds"] < 1.6
    assert on("a100-80gb", 8).hint is None


@pytest.mark.parametrize(("hardware", "recipe"), [("a100-80gb", "rowwise"), ("h100-80gb", "mxfp8")])
def test_a_recipe_that_the_card_lacks_is_refused_by_name(hardware, recipe):
    with pytest.raises(InputError, match=f"train.fp8 = '{recipe}': the {hardware} has no such matmul"):
        on(hardware, 8, f"train.fp8={recipe}")


@pytest.mark.parametrize("split", [None, [0, *[1] * 126, 0]], ids=["by itself", "given"])
def test_metas_layout_for_llama_405b_is_valid(split, tmp_path):
    layout = {"tp": 8, "pp": 16, "cp": 1, "schedule": "interleaved", "virtual_stages": 8, "stage_split": split}
    narrow = {"tune": {"space": {"tp": 8, "pp": 16, "cp": 1, "recompute": "none"}}}
    own = plan(
        load_config(
            init("llama3-405b", None, [], tmp_path / "job.yaml"), "cluster.nodes=1024", {"layout": layout}, narrow
        )
    ).own
    assert [stage["layers"] for stage in own["predicted_gib_by_stage"]] == [7, *[8] * 14, 7]


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ("pp=2 stage_split=[16,15]", "add up to 31, and model.layers is 32"),
        ("pp=2 stage_split=[16,8,8]", "a count for each of pp x virtual_stages = 2 stages"),
        ("pp=4 stage_split=[16,0,8,8]", "every stage but the first and the last needs one"),
        ("pp=1 stage_split=[32]", "stage_split needs pp above 1"),
        ("tp=2 expert_tp=1", "expert_tp needs experts"),
    ],
)
def test_a_misfit_is_refused_with_its_rule(keys, rule):
    with pytest.raises(InputError, match=rule):
        on("h100-80gb", 8, *(f"layout.{key}" for key in keys.split()))


def test_a_split_alone_decides_the_stages():
    own = on("h100-80gb", 8, "layout.pp=2", "layout.stage_split=[7,9,9,7]").own["layout"]
    assert (own["virtual_stages"], own["stage_split"]) == (2, (7, 9, 9, 7))
