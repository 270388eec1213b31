"""Plain modules in every dimension of a layout, against the same modules in one plain process."""

import pytest
import torch
from support.agreement import assemble, job_for, record
from support.configs import column, on_ranks
from support.plugged import first_weights, plain_step, plugged_config

import shardsmith
from shardsmith.architecture.shape import Shape
from shardsmith.errors import InputError

MAGNITUDE = {"train": {"loss_terms": {"magnitude": {"weight": 0.5}}}}
MODELS = {
    "example": {"model": {"layers": 2, "layer_types": ["decay", "attention"]}, "data": {"mask_documents": True}},
    "awkward": {"model": {"layers": 4, "layer_types": ["conv+wave", "none+mlp", "conv+none", "attention+wave"]}},
    "three heads": {"model": {"layers": 2, "layer_types": ["conv", "attention"], "heads": 3, "kv_heads": 3}},
    "undeclared": {"model": {"layers": 2, "layer_types": ["gru", "wave"]}},
    "family": {"model": {"layers": 2, "family": "waves"}},
}


def in_sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    ("model", "layout", "compiles"),
    [
        ("example", {"tp": 2, "sequence_parallel": True, "recompute": "selective"}, False),
        ("example", {"cp": 2, "recompute": "pointwise", "zero": 3}, False),
        ("awkward", {"tp": 2, "cp": 2, "recompute": "matmuls"}, False),
        ("awkward", {"pp": 2, "schedule": "zero_bubble"}, False),
        ("three heads", {"cp": 2}, False),  # each rank has an early and a late chunk
        ("undeclared", {"dp": 2, "zero": 2, "recompute": "full"}, False),
        ("family", {}, False),
        pytest.param("example", {"tp": 2, "recompute": "matmuls"}, True, marks=pytest.mark.integration),
        in_sweep("awkward", {"cp": 2, "recompute": "mlp"}, True),
        in_sweep("awkward", {"dp": 2, "zero": 3, "recompute": "selective"}, True),
        in_sweep("undeclared", {"pp": 2, "schedule": "1f1b"}, True),
        in_sweep("undeclared", {"dp": 2, "zero": 0}, False),
        in_sweep("undeclared", {"dp": 2, "zero": 1, "recompute": "pointwise"}, False),
        in_sweep("awkward", {"dp": 2, "tp": 2, "sequence_parallel": True, "zero": 3}, False),
    ],
    ids=str,
)
def test_a_layout_gives_one_plain_processs_gradients(launcher, corpus, tmp_path, model, layout, compiles):
    more = on_ranks(micro_batch=3, **layout), {"train": {"steps": 1, "compile": compiles}}
    job = job_for(plugged_config(corpus, tmp_path, MODELS[model], MAGNITUDE, *more))
    loss, term, gradients = plain_step(job)
    ranks = record(launcher, job, tmp_path, traces_only=compiles)
    torch.testing.assert_close(assemble(ranks, "gradients"), gradients, atol=1e-6, rtol=1e-4)
    assert ranks[0]["losses"] == pytest.approx([loss], rel=1e-5)
    assert ranks[0]["experts"] == pytest.approx({"magnitude_loss": term}, rel=1e-5)


def test_each_layer_starts_as_its_constructor_says_from_a_seed_of_its_own(corpus, tmp_path):
    weights, again, other = (
        first_weights(plugged_config(corpus, tmp_path, MODELS["awkward"], "model.vocab=9", f"train.seed={seed}"))
        for seed in (1, 1, 2)
    )
    torch.testing.assert_close(weights, again, atol=0, rtol=0)
    assert weights["layers.0.mixer.gain"].tolist() == [1.5]
    assert not torch.equal(weights["layers.0.mixer.kernel"], weights["layers.2.mixer.kernel"])
    assert not torch.equal(weights["layers.0.mixer.shift"], other["layers.0.mixer.shift"])
    assert "layers.0.mixer.slope" not in weights


@pytest.mark.long
@pytest.mark.parametrize("optimizer", ["nadam", in_sweep("muon"), in_sweep("sign")])
def test_a_checkpoint_resumes_in_another_layout(run_train, corpus, tmp_path, optimizer):
    """NAdam has a scalar of state that no count of steps gives back."""
    common = MODELS["awkward"], {"optimizer": {"name": optimizer, "decay_steps": 5}}
    unbroken = run_train(plugged_config(corpus, tmp_path / "a", *common, on_ranks(micro_batch=12)))
    run_train(plugged_config(corpus, tmp_path / "b", *common, on_ranks(tp=2, micro_batch=12), "train.steps=2"))
    offloaded = on_ranks(dp=2, zero=1, micro_batch=6, offload="optimizer")
    resumed = run_train(plugged_config(corpus, tmp_path / "b", *common, offloaded))
    assert column(resumed, "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-4)


def test_it_trains_in_16_bits_with_16_bit_moments(run_train, corpus, tmp_path):
    common = MODELS["awkward"], on_ranks(micro_batch=12), "optimizer.name=lion"
    exact = run_train(plugged_config(corpus, tmp_path / "a", *common))
    rounded = run_train(
        plugged_config(corpus, tmp_path / "b", *common, "train.precision=bf16", "optimizer.state_precision=bf16")
    )
    assert column(rounded, "loss") == pytest.approx(column(exact, "loss"), rel=5e-3)


@pytest.mark.parametrize(
    ("model", "more", "message"),
    [
        ("undeclared", on_ranks(cp=2), "the mixer gru declares no splits, so cp must be 1"),
        ("undeclared", on_ranks(tp=2), "the mixer gru declares no splits, so tp must be 1"),
        ("example", on_ranks(tp=4, cp=2), "tp x cp must divide the 4 slices"),
        ("awkward", {"data": {"mask_documents": True}}, "the mixer conv, which does not take the documents' starts"),
        ("awkward", {"data": {"has_conversations": True}}, "must be kept apart, and the mixer conv does not take"),
        ("example", {"train": {"fp8": "rowwise", "precision": "bf16"}}, "cannot be honoured by the mixer decay"),
    ],
)
def test_what_a_part_does_not_declare_is_refused(corpus, tmp_path, model, more, message):
    with pytest.raises(InputError, match=message):
        shardsmith.plan(plugged_config(corpus, tmp_path, MODELS[model], more))


def test_the_plan_offers_tp_and_cp_only_to_parts_with_splits(corpus, tmp_path):
    def largest(model):
        cluster = {"cluster": {"device": "auto", "hardware": "h100-80gb", "devices_per_node": 2}}
        rows = shardsmith.plan(plugged_config(corpus, tmp_path, MODELS[model], cluster), top=10_000).layouts
        return {key: max(row["layout"][key] for row in rows) for key in ("dp", "tp", "cp", "pp")}

    assert largest("example") == {"dp": 2, "tp": 2, "cp": 2, "pp": 2}
    assert largest("undeclared") == {"dp": 2, "tp": 1, "cp": 1, "pp": 2}


def test_a_trace_counts_the_modules_matmuls(corpus, tmp_path):
    shape = Shape.of(plugged_config(corpus, tmp_path, MODELS["example"], "model.vocab=9"))
    hidden, width, ffn_hidden, seq_len = 20, 32, 44, 16
    assert shape.layer_specs[0].flops == 2 * (3 * hidden * width + seq_len * width + 3 * hidden * ffn_hidden)


@pytest.mark.parametrize("layout", [{}, {"recompute": "selective"}, in_sweep({"tp": 2}), in_sweep({"cp": 2})], ids=str)
def test_the_traced_memory_is_what_a_run_measures(run_train, corpus, tmp_path, layout):
    sizes = {"model": {"layer_types": ["decay"], "layers": 4, "hidden": 64}, "data": {"seq_len": 128}}
    config = plugged_config(corpus, tmp_path, sizes, on_ranks(micro_batch=12, **layout), "train.steps=1")
    assert shardsmith.plan(config).own["predicted_peak_gib"] == pytest.approx(run_train(config)[0]["peak_gib"], rel=0.1)
