"""A rank's device, threads, timeouts and sockets."""

import runpy
from pathlib import Path

import pytest
from support.agreement import job_for
from support.configs import column, on_ranks, read_metrics, small_config

from shardsmith import InputError

USUAL = {"device": "cuda:5", "threads": 6, "flex": True, "grouped": True, "allocator": "expandable_segments:True"}


SIMPLE_FP8, OLDER = ["rowwise", "tensorwise"], {"grouped": False, "fp8": [], "linked": 1}
USUAL |= {"fp8": ["blockwise", *SIMPLE_FP8], "linked": 8}


@pytest.mark.parametrize(
    ("machine", "differences"),
    [
        ({}, {}),
        ({"visible": 1}, {"device": "cuda:0", "linked": 1}),  # srun --gpus-per-task=1
        ({"linked": False, "cuda": "12.8"}, {"linked": 1, "fp8": SIMPLE_FP8}),
        ({"capability": [10, 0]}, {"fp8": ["mxfp8", *SIMPLE_FP8]}),
        ({"capability": [8, 0]}, OLDER),
        ({"capability": [8, 9]}, OLDER | {"fp8": SIMPLE_FP8}),
        ({"capability": [12, 0]}, OLDER | {"fp8": ["mxfp8", *SIMPLE_FP8]}),
        ({"capability": [7, 0]}, OLDER | {"flex": False}),
        ({"capability": [9, 4], "hip": "7.0"}, OLDER | {"fp8": SIMPLE_FP8}),  # an MI300X calls itself 9.4
        ({"hip": "7.0", "architecture": "gfx90a"}, OLDER),
        ({"env": {"OMP_NUM_THREADS": "3"}}, {"threads": 3}),
        ({"env": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}}, {"allocator": None}),
        ({"env": {"PYTORCH_ALLOC_CONF": "expandable_segments:False"}}, {"allocator": "expandable_segments:False"}),
    ],
    ids=str,
)
def test_what_a_rank_takes_of_a_gpu_node(launcher, machine, differences):
    assert launcher.run("support.claiming:claim_a_made_up_gpu", machine) == [USUAL | differences]


@pytest.mark.parametrize("machine", [{"visible": 4}, {"visible": 1, "env": {"TORCHELASTIC_RUN_ID": "x"}}], ids=str)
def test_more_ranks_than_devices_are_refused(launcher, machine):
    with pytest.raises(InputError, match="Local rank 5 has no device"):
        launcher.run("support.claiming:claim_a_made_up_gpu", machine)


def test_a_recipe_that_the_gpu_lacks_is_refused_by_name(launcher):
    with pytest.raises(InputError, match=r"train.fp8 = 'mxfp8'.* made-up GPU. Choose tensorwise or rowwise or"):
        launcher.run("support.claiming:claim_a_made_up_gpu", {"fp8": "mxfp8"})


@pytest.fixture
def on_each_rank(launcher, corpus, tmp_path):
    def run(function, layout, *settings):
        config = small_config(corpus, tmp_path, "model.layers=2", "train.steps=3", on_ranks(**layout), *settings)
        job = job_for(config).model_dump(mode="json")
        return launcher.run(f"support.claiming:{function}", job, config.num_devices, tmp_path / "logs")

    return run


@pytest.mark.parametrize(
    ("setting", "seconds"), [("run.hang_long_seconds=5000", 10060), ("run.hang_seconds=null", 20 * 86400)]
)
def test_every_group_outwaits_the_hang_limits_and_only_the_world_spans_all_ranks(on_each_rank, setting, seconds):
    layout = {"tp": 2, "pp": 2, "micro_batch": 6}
    for rank in on_each_rank("groups_after_training", layout, setting, "run.save_every=1"):
        sizes, timeouts = zip(*rank["groups"], strict=True)
        assert set(timeouts) == {seconds} and sizes.count(4) == 1
        # gloo has a listener, and a socket for each peer. An accelerator's library has neither.
        assert rank["sockets"] <= sum(sizes)


def test_timeouts_grow_with_a_slow_runs_limit(on_each_rank):
    limits = "run.hang_seconds=1", "run.hang_long_seconds=1"
    assert on_each_rank("wait_for_a_slow_rank", {"dp": 2, "micro_batch": 6}, *limits) == [2, 2]


def test_step_seconds_has_what_comes_between_the_steps(on_each_rank, tmp_path):
    on_each_rank("train_with_slow_bookkeeping", {"dp": 2, "micro_batch": 6})
    assert min(column(read_metrics(tmp_path), "step_seconds")[1:]) >= 0.6


def test_the_gpu_checks_time_limit_ends_what_a_part_has_started(capsys):
    check = runpy.run_path(Path(__file__).parents[2] / "benchmarks/gpu_check.py")["Check"]([], 1, 3, [])
    assert not check.python("-c", "import os; os.system('echo started; sleep 20; echo survived')")
    assert capsys.readouterr().out == "started\n"
