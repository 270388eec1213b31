"""The parts of today's models in every dimension, against one process. transformers vouches for that one."""

import pytest
import torch
from support.agreement import assemble, job_for, record
from support.configs import column, on_ranks, small_config
from support.layouts import MASKS
from support.modern import MODERN

SP, ZB = {"sequence_parallel": True}, {"schedule": "zero_bubble"}
LAYOUTS = {
    "tp": {"tp": 4, "recompute": "selective"},  # with copies of KV heads
    "pp": {"tp": 2, **SP, "pp": 2, **ZB},
    "ulysses": {"cp": 2, "dp": 2, "zero": 3, "ep": 4, "recompute": "full"},
    "gathered": {"cp": 3, "zero": 1},
    "by operator": {"tp": 2, "dp": 2, "recompute": "pointwise"},
    "tp and cp": {"tp": 2, **SP, "cp": 2, "recompute": "mlp"},
    "interleaved": {"dp": 2, "pp": 2, "ep": 2, "zero": 2, "schedule": "interleaved", "virtual_stages": 2},
}
IN_CI = [(model, layout) for model in ("latent", "sinks", "hybrid") for layout in ("tp", "pp", "ulysses", "gathered")]
IN_CI += [("gemma", "interleaved"), ("wide query", "pp"), ("hybrid", "by operator")]
CASES = [
    pytest.param(model, layout, marks=() if (model, layout) in IN_CI else pytest.mark.sweep)
    for model in MODERN
    for layout in LAYOUTS
]
WIDE = {"model": {"hidden": 32, "head_dim": 16, "ffn_hidden": 16}}  # as FlexAttention and the grouped kernel need
_alone = {}


def config_for(corpus, folder, model, *more, **layout):
    layout = {key: value for key, value in layout.items() if key != "ep" or "experts" in MODERN[model]}
    settings = {"model": MODERN[model], "train": {"global_batch": 8, "steps": 3}}
    return small_config(corpus, folder, MASKS, settings, on_ranks(**{"micro_batch": 2} | layout), *more)


def check(launcher, corpus, folder, model, layout, *more, **options):
    # Accelerators draw other weights. The oldest has none of the kernels that the others are to be checked for.
    plain, sizes = ({"card": "v100"}, [WIDE]) if "card" in options else ({}, [])
    if (key := (model, bool(plain))) not in _alone:
        job = job_for(config_for(corpus, folder, model, *sizes, "train.compile=false", micro_batch=8))
        _alone[key] = record(launcher, job, folder, **plain)
    alone, config = _alone[key], config_for(corpus, folder, model, *sizes, *more, **LAYOUTS[layout])
    ranks = record(launcher, job_for(config), folder, **options)
    expected, gradients = assemble(alone, "gradients"), assemble(ranks, "gradients")
    assert gradients.keys() == expected.keys()
    for name, wanted in expected.items():
        scale = expected[name.replace("key.bias", "query.bias")].norm()  # without rotation, a key's has none
        assert (gradients[name] - wanted).norm() <= 1e-4 * max(wanted.norm(), scale * 1e-2), name
    assemble(ranks, "weights")
    torch.testing.assert_close(assemble(ranks, "states"), assemble(alone, "states"), rtol=0, atol=0)
    for figure in ("losses", "grad_norms", "val_loss"):
        assert ranks[-1][figure] == pytest.approx(alone[0][figure], rel=1e-4), figure
    for name, value in alone[0]["experts"].items():
        assert ranks[0]["experts"][name] == pytest.approx(value, rel=1e-4), name


@pytest.mark.long_after(1)
@pytest.mark.parametrize(("model", "layout"), CASES)
def test_a_layout_computes_what_one_process_does(launcher, corpus, tmp_path, model, layout):
    check(launcher, corpus, tmp_path, model, layout)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["pp", "ulysses"])
@pytest.mark.parametrize("model", MODERN)
def test_it_can_be_traced_for_compiling(launcher, corpus, tmp_path, model, layout):
    check(launcher, corpus, tmp_path, model, layout, "train.compile=true", traces_only=True)


@pytest.mark.sweep
@pytest.mark.parametrize("model", ["latent", "sinks", "hybrid"])
def test_muon_moves_their_weights_as_in_one_process(launcher, corpus, tmp_path, model):
    weights = []
    for layout in ({}, {"dp": 2, "tp": 2, "ep": 2, "zero": 3, **SP}):
        job = job_for(config_for(corpus, tmp_path, model, "optimizer.name=muon", "train.steps=2", **layout))
        weights.append(assemble(record(launcher, job, tmp_path), "weights"))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("model", ["sinks", pytest.param("latent", marks=pytest.mark.sweep)])
def test_an_accelerators_kernels_compute_the_same(launcher, corpus, tmp_path, model, compiled):
    check(launcher, corpus, tmp_path, model, "gathered", f"train.compile={compiled}", card="h100")


@pytest.mark.long
@pytest.mark.parametrize("model", ["latent", "hybrid", pytest.param("sinks", marks=pytest.mark.sweep)])
def test_a_checkpoint_moves_between_layouts(run_train, corpus, tmp_path, model):
    """A bias that was lost would change the experts that are chosen."""
    four = "train.steps=4", "optimizer.decay_steps=4"
    whole = run_train(config_for(corpus, tmp_path / "whole", model, *four))
    run_train(config_for(corpus, tmp_path / "moved", model, *four, "train.steps=2", tp=2, pp=2))
    lines = run_train(config_for(corpus, tmp_path / "moved", model, *four, dp=2, ep=2, zero=3))
    for name in ["loss", "expert_imbalance"] + ["mtp_loss"] * (model == "latent"):
        assert column(lines, name) == pytest.approx(column(whole, name), rel=1e-4)
