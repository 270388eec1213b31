"""PyTorch's real allocator against the planner's room, and what is said when it runs short."""

import math
from pathlib import Path

import pytest
from support.configs import column, read_metrics, shardsmith
from support.null_gpu.jobs import NullJob

from shardsmith.config.layout import Layout
from shardsmith.measurement import ALLOCATOR_RETRY_REASON

LLAMA_1B = Path(__file__).parents[2] / "benchmarks/shapes/llama-1b.yaml"
EXPERTS = {"family": "qwen3_moe", "layers": 2, "ffn_hidden": 768, "kv_heads": 4, "experts": 128, "top_k": 8}
EAGER = "train.compile=false"


@pytest.mark.parametrize(
    ("layout", "passes", "model"),
    [
        (Layout(micro_batch=4), 2, {}),
        (Layout(dp=8, zero=0, micro_batch=4), 3, {}),
        (Layout(dp=8, zero=1, micro_batch=4), 1, {}),
        (Layout(dp=4, tp=2, sequence_parallel=True, zero=2, micro_batch=4), 2, {}),
        (Layout(dp=8, zero=3, micro_batch=2), 2, {}),
        (Layout(zero=3, micro_batch=2, recompute="full"), 2, {}),
        (Layout(dp=2, pp=2, zero=1, micro_batch=2), 4, {}),
        (Layout(micro_batch=2), 2, EXPERTS),
        (Layout(dp=2, zero=1, micro_batch=2), 3, EXPERTS),
        (Layout(dp=16, ep=8, zero=2), 2, EXPERTS | {"layers": 12}),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_a_layout_that_just_fills_the_planners_room_never_makes_the_allocator_retry(observe, layout, passes, model):
    batch = {"train": {"global_batch": passes * layout.dp * layout.micro_batch}}
    job = NullJob(layout, [LLAMA_1B, {"model": model}, batch, EAGER])
    stage = job.predictor.memory_breakdown(layout)[0]
    needed_gib = stage["peak"] + stage["reserve"] - job.setting.hardware.runtime_gib  # the null GPU has no runtime
    job.env = {"NULL_GPU_MIB": str(math.ceil(needed_gib * 1024))}
    found = observe(job)
    assert found.allocator_retries == 0
    assert found.reserved_bytes > 0.85 * needed_gib * 2**30  # nor is the room much smaller than it could be


def test_a_run_and_a_trial_say_that_the_allocator_retries(observe, tmp_path):
    """ZeRO-3's gradients have a pool of their own, so room for the peak of tensors alone is too little."""
    layout, small = Layout(zero=3, micro_batch=8), ["model.layers=4", "model.vocab=8192", EAGER]
    peak_gib = observe(NullJob(layout, [LLAMA_1B, *small])).peak_bytes / 2**30
    job = [LLAMA_1B, *small, "layout.zero=3", "layout.micro_batch=8", "layout.recompute=none", "layout.offload=none"]
    job += [f"cluster.memory_limit_gib={1.02 * peak_gib}", "run.tensorboard=false", "tune.max_trials=1"]

    tuned = shardsmith("tune", *job, f"run.dir={tmp_path / 'tuned'}")
    assert ALLOCATOR_RETRY_REASON in (tmp_path / "tuned/tune/results.csv").read_text(), tuned.stderr

    trained = shardsmith("train", *job, "train.steps=5", f"run.dir={tmp_path / 'trained'}")
    assert trained.stdout.count("the allocator ran short") == 1, trained.stdout + trained.stderr
    assert all(column(read_metrics(tmp_path / "trained")[1:], "allocator_retries"))
