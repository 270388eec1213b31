"""Recurrent layers on the card: fla-core's kernels as they are called, and whole steps with them."""

import pytest
from support.null_gpu.checks import check_step
from support.null_gpu.jobs import NullJob
from support.null_gpu.models import job_of

from shardsmith.config.layout import Layout
from shardsmith.launch.launcher import Launcher

MASKS, EAGER = "data.mask_documents=true", "train.compile=false"
SP = {"sequence_parallel": True}
INTERPRETED = "support.null_gpu.interpreted_scan"


def case(name, layout, *sources, card="h100", in_ci=False):
    marks = () if in_ci else pytest.mark.sweep
    return pytest.param(lambda: NullJob(layout, list(sources), card), id=name, marks=marks)


CASES = [
    case("delta", Layout(micro_batch=2), *job_of("gated delta net", MASKS), in_ci=True),
    case("mamba", Layout(micro_batch=2), *job_of("mamba2", MASKS), in_ci=True),
    case("delta, eager", Layout(micro_batch=2), *job_of("delta hybrid", EAGER)),
    case("mamba, eager", Layout(micro_batch=2), *job_of("mamba hybrid", EAGER)),
    case("delta, selective", Layout(dp=2, zero=3, micro_batch=2, recompute="selective"), *job_of("delta hybrid")),
    case("delta, context", Layout(cp=2, micro_batch=2, zero=1), *job_of("delta hybrid")),
    case("mamba, tp", Layout(tp=2, **SP, micro_batch=2, recompute="pointwise"), *job_of("mamba hybrid")),
    case("mamba, fp8", Layout(micro_batch=2), *job_of("mamba hybrid", "train.fp8=rowwise")),
]  # fmt: skip


@pytest.mark.parametrize("make_job", CASES)
def test_a_step_builds_and_takes_the_memory_that_was_planned(observe, make_job):
    job = make_job()
    found = observe(job)
    check_step(job, found)
    assert job.predicted_peak_bytes == pytest.approx(found.peak_bytes, rel=0.05)


@pytest.mark.parametrize("uses_delta_rule", [True, False], ids=["delta", "mamba"])
def test_the_kernels_compute_the_recurrence(uses_delta_rule, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with Launcher([INTERPRETED]) as launcher:
        (errors,) = launcher.run(f"{INTERPRETED}:compare_with_the_recurrence", uses_delta_rule, 1, tmp_path)
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
