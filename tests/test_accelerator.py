"""The paths that an accelerator takes. With none here they run on the CPU, compiled, so that they cannot rot."""

import pytest
from support.agreement import check_agreement, job_for
from support.configs import column, on_ranks, small_config

from shardsmith.errors import OutOfMemoryError


@pytest.fixture
def config_here(corpus, tmp_path, devices):
    kind, count = devices

    def build(*more, **layout):
        shape = {"model": {"layers": 2, "hidden": 64, "head_dim": 16, "ffn_hidden": 128}, "cluster": {"device": kind}}
        return small_config(corpus, tmp_path, shape, on_ranks(dp=min(count, 2), micro_batch=3, **layout), *more)

    return build


@pytest.mark.parametrize("builds_cpu_kernels", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_compiled_blocks_match_a_plain_loop(launcher, config_here, tmp_path, devices, builds_cpu_kernels):
    config = config_here("train.compile=true", "data.mask_documents=true", zero=3, recompute="full")
    check_agreement(launcher, config, tmp_path, traces_only=devices[0] == "cpu" and not builds_cpu_kernels)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_steps_stay_near_a_plain_loop(launcher, config_here, tmp_path, precision):
    # bf16 keeps 8 bits, so one rounding is 0.4%, and a gradient passes through dozens.
    config = config_here(f"train.precision={precision}", "train.loss_scale=1024", zero=1)
    check_agreement(launcher, config, tmp_path, tolerance=0.04 if precision == "bf16" else 0.005)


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
