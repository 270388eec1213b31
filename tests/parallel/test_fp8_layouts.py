"""FP8 in every dimension, against one process."""

import pytest
from support.agreement import assemble, job_for, record
from support.configs import column, on_ranks, small_config
from support.layouts import MASKS

from shardsmith import InputError

MODEL = {"family": "qwen2_moe", "layers": 2, "dense_layers": [0], "hidden": 32, "ffn_hidden": 16, "experts": 4}
MODEL |= {"top_k": 4, "shared_ffn_hidden": 24}  # every token meets every expert, so no rounding changes a choice
SP = {"sequence_parallel": True}
LAYOUTS = {
    "tensorwise": {"dp": 2, "tp": 2, "zero": 3, **SP},
    "rowwise": {"pp": 2, "tp": 2, "schedule": "zero_bubble"},
    "blockwise": {"dp": 2, "ep": 2, "zero": 1, "recompute": "full"},
    "mxfp8": {"cp": 2, "zero": 2},
}


def config_for(corpus, folder, recipe, *more, **layout):
    settings = {"model": MODEL, "train": {"global_batch": 8, "steps": 2, "precision": "bf16", "fp8": recipe}}
    return small_config(corpus, folder, MASKS, settings, on_ranks(**{"micro_batch": 2} | layout), *more)


def distance(found, wanted):
    return (
        sum((found[name] - wanted[name]).square().sum() for name in wanted)
        / sum(x.square().sum() for x in wanted.values())
    ) ** 0.5


@pytest.mark.long_after(1)
@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("recipe", LAYOUTS)
def test_a_layout_is_nearer_to_one_process_than_fp8_is_to_bf16(launcher, corpus, tmp_path, recipe, traced):
    configs = [
        config_for(corpus, tmp_path, None, micro_batch=8),
        config_for(corpus, tmp_path, recipe, micro_batch=8),
        config_for(corpus, tmp_path, recipe, f"train.compile={traced}", **LAYOUTS[recipe]),
    ]
    runs = [record(launcher, job_for(config), tmp_path, traces_only=traced) for config in configs]
    plain, alone, spread = (assemble(ranks, "gradients") for ranks in runs)
    assert 0.01 < distance(alone, plain) < 0.15
    assert distance(spread, alone) < distance(alone, plain)
    assemble(runs[2], "weights")
    assert runs[2][-1]["losses"] == pytest.approx(runs[1][0]["losses"], rel=1e-3)


@pytest.mark.long
def test_it_rounds_the_projections_of_recurrent_layers(launcher, corpus, tmp_path):
    mixers = {"model": {"layer_types": ["gated_delta_net+none", "mamba2+none"], "mamba_state_dim": 8}}
    dense = {"model": {"experts": 0, "top_k": 0, "dense_layers": []}}
    configs = [
        config_for(corpus, tmp_path, None, mixers, dense, micro_batch=8),
        config_for(corpus, tmp_path, "rowwise", mixers, dense, micro_batch=8),
        config_for(corpus, tmp_path, "rowwise", mixers, dense, tp=2, **SP),
    ]
    plain, alone, spread = (assemble(record(launcher, job_for(one), tmp_path), "gradients") for one in configs)
    plain, alone, spread = ({name: x for name, x in run.items() if ".mixer." in name} for run in (plain, alone, spread))
    assert 0.01 < distance(alone, plain) < 0.15
    assert distance(spread, alone) < distance(alone, plain)


def test_weights_travel_in_8_bits_and_give_the_same_numbers(launcher, corpus, tmp_path):
    configs = [config_for(corpus, tmp_path, "rowwise", dp=2, zero=zero) for zero in (0, 3)]
    whole, gathered = (assemble(record(launcher, job_for(one), tmp_path), "gradients") for one in configs)
    assert distance(gathered, whole) < 1e-3
    job = job_for(configs[1]).model_dump(mode="json")
    (in_fp8, in_bf16), _ = launcher.run("support.traffic:bytes_gathered_for_a_block", job, 2)
    assert 0.5 < in_fp8 / in_bf16 < 0.65  # a scale for each row, and these are short


def test_fp8_can_be_switched_on_a_resume(run_train, corpus, tmp_path):
    four = "train.steps=4", "optimizer.decay_steps=4"
    whole = column(run_train(config_for(corpus, tmp_path / "whole", None, *four)), "loss")
    run_train(config_for(corpus, tmp_path / "switched", None, *four, "train.steps=2"))
    losses = column(run_train(config_for(corpus, tmp_path / "switched", "mxfp8", *four)), "loss")
    assert losses[:2] == whole[:2] and losses[2] != whole[2]
    assert losses == pytest.approx(whole, rel=0.01)


def test_fp8_needs_bf16(corpus, tmp_path):
    with pytest.raises(InputError, match=r"train.fp8 = 'rowwise' works on top of bf16"):
        config_for(corpus, tmp_path, "rowwise", "train.precision=fp32")
