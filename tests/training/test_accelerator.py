"""The paths that an accelerator takes. With none here they run on the CPU, compiled, so that they cannot rot."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.agreement import check_agreement, job_for
from support.configs import column, on_ranks, small_config

from shardsmith.config.layout import Layout
from shardsmith.errors import OutOfMemoryError
from shardsmith.planner.hardware import built_in, recognise
from shardsmith.planner.predictor import Predictor
from shardsmith.trainers.registry import setting_of

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
EXPERTS = {"model": {"family": "mixtral", "experts": 4}}
# Each takes two devices, and data parallelism the rest.
PAIRS = {
    "sequence_parallel": {"tp": 2, "sequence_parallel": True, "zero": 1},
    "zero_bubble": {"pp": 2, "schedule": "zero_bubble", "zero": 1},
    "context": {"cp": 2, "zero": 2},
}


@pytest.fixture
def config_here(corpus, tmp_path, devices):
    """On all of this node's accelerators, or on two processes."""
    kind, count = devices

    def build(*more, **layout):
        per_replica = Layout(**layout).num_devices
        if not (dp := (2 if kind == "cpu" else count) // per_replica):
            pytest.skip(f"needs {per_replica} devices")
        shape = {"model": {"layers": 2, "hidden": 64, "head_dim": 16, "ffn_hidden": 128}, "cluster": {"device": kind}}
        shape["train"] = {"global_batch": 6 * dp}
        return small_config(corpus, tmp_path, shape, on_ranks(dp=dp, micro_batch=3, **layout), *more)

    return build


@pytest.mark.long
@pytest.mark.parametrize("builds_cpu_kernels", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_compiled_blocks_match_a_plain_loop(launcher, config_here, tmp_path, devices, builds_cpu_kernels):
    if devices[0] != "cpu" and builds_cpu_kernels:
        pytest.skip("is the same on an accelerator")
    config = config_here("train.compile=true", "data.mask_documents=true", zero=3, recompute="full")
    check_agreement(launcher, config, tmp_path, traces_only=devices[0] == "cpu" and not builds_cpu_kernels)


@pytest.mark.sweep
@pytest.mark.parametrize("pair", PAIRS)
def test_a_compiled_split_with_experts_matches_a_plain_loop(launcher, config_here, tmp_path, pair):
    config = config_here(EXPERTS, "train.compile=true", "data.mask_documents=true", **PAIRS[pair])
    spreads_experts = config.layout.dp * config.layout.cp % 2 == 0
    check_agreement(launcher, config.updated(layout={"ep": 1 + spreads_experts}), tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_compiled_step_keeps_what_the_planner_says(launcher, corpus, tmp_path, devices, family):
    """With Inductor's real kernels, as one rank of eight."""
    layout = Layout(dp=2, tp=4, sequence_parallel=True, zero=1, micro_batch=2)
    model = {"family": family, "layers": 3, "hidden": 512, "heads": 8, "head_dim": 64, "ffn_hidden": 1536}
    job = {"model": model | {"kv_heads": 4}, "cluster": {"device": devices[0]}}
    job |= {"data": {"seq_len": 1024, "mask_documents": True}, "train": {"precision": "bf16", "compile": True}}
    config = job_for(small_config(corpus, tmp_path, job, on_ranks(**layout.settings()))).config
    (device,) = launcher.run("shardsmith.training.worker:describe_device", devices[0])
    hardware = built_in("cpu") if devices[0] == "cpu" else recognise(device[1]) or built_in("a100-80gb")
    request = {"config": config.updated(data={"paths": [], "synthetic": True}).model_dump(mode="json"), "rank": 0}
    (kept,) = launcher.run("support.kept:kept_on_this_device", request, 1, tmp_path)
    predicted = Predictor(setting_of(config, hardware)).saved_activation_bytes(layout, 0)
    print(f"Kept for backward by a {family}: {kept / 2**20:.1f} MiB, predicted {predicted / kept - 1:+.1%}")
    if devices[0] == "cpu" and predicted < 0.95 * kept:
        pytest.xfail("A known miss: with sequence parallelism, the CPU's compiled blocks save more than is planned.")
    assert predicted == pytest.approx(kept, rel=0.05)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "numbers"),
    [
        ("llama-32k", ["train.precision=fp32", "--tolerance=0.001"]),
        ("moe-2b", ["train.precision=fp32", "--tolerance=0.001"]),
        ("llama-32k", ["train.fp8=tensorwise"]),
    ],
    ids=["dense", "experts", "FP8"],
)
def test_the_main_job_learns_what_it_does_uncompiled(tmp_path, shape, numbers):
    """`tune --train` on real text."""
    small = ["model.layers=2", "model.hidden=64", "model.heads=4", "model.ffn_hidden=64", "data.seq_len=256"]
    small += ["train.global_batch=8", "tune.max_trials=1", *numbers]
    command = [sys.executable, BENCHMARKS / "compiled.py", BENCHMARKS / f"shapes/{shape}.yaml", *small]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    print(done.stdout)
    first, last = map(float, re.search(r"Loss (\S+) to (\S+) in", done.stdout).groups())
    assert last < first - 0.1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_steps_stay_near_a_plain_loop(launcher, config_here, tmp_path, precision):
    # bf16 keeps 8 bits, so one rounding is 0.4%, and a gradient passes through dozens.
    config = config_here(f"train.precision={precision}", "train.loss_scale=1024", zero=1)
    check_agreement(launcher, config, tmp_path, tolerance=0.04 if precision == "bf16" else 0.005)


@pytest.mark.long
def test_training_saves_and_resumes(run_train, config_here):
    settings = ("train.precision=bf16", "train.compile=false", "optimizer.decay_steps=30", "model.dropout=0.1")
    run_train(config_here(*settings, "train.steps=10", zero=2))
    lines = run_train(config_here(*settings, "train.steps=30", zero=0))
    assert column(lines, "step") == list(range(1, 31))
    assert lines[-1]["val_loss"] < lines[9]["val_loss"] < lines[0]["loss"]
    assert 0 < lines[-1]["peak_gib"] <= lines[-1]["reserved_gib"]


def test_the_memory_limit_is_enforced(run_train, config_here):
    with pytest.raises(OutOfMemoryError, match="ran out of memory"):
        run_train(config_here("model.ffn_hidden=65536", "cluster.memory_limit_gib=0.1", "train.compile=false"))


def test_a_step_never_makes_the_host_wait(launcher, config_here, devices):
    if devices[0] != "cuda":
        pytest.skip("only CUDA can report a synchronisation")
    job = job_for(config_here("train.precision=bf16", zero=1))
    losses = launcher.run("support.on_ranks:step_without_waiting", job.model_dump(mode="json"), job.config.num_devices)
    assert 0 < losses[0] < 6
