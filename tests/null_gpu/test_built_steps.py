"""Whole steps with the kernels that Inductor, Triton and ptxas really build for the card."""

from pathlib import Path

import pytest
from support.null_gpu.checks import check_peak, check_step, check_waits
from support.null_gpu.jobs import NullJob
from support.null_gpu.models import job_of

from shardsmith.config.layout import Layout

LLAMA_1B = Path(__file__).parents[2] / "benchmarks/shapes/llama-1b.yaml"
MASKS, EAGER = "data.mask_documents=true", "train.compile=false"
ONE_KIND = {"model": {"dense_layers": [], "prediction_layers": 0}}  # of layer, so that it compiles once
SP = {"sequence_parallel": True}


def case(name, layout, *sources, card="h100", in_ci=False, **options):
    marks = () if in_ci else pytest.mark.sweep
    return pytest.param(lambda: NullJob(layout, list(sources), card, **options), id=name, marks=marks)


CASES = [
    case("1B Llama", Layout(micro_batch=4), LLAMA_1B, in_ci=True),
    case("1B Llama, dp 8", Layout(dp=8, zero=1, micro_batch=4), LLAMA_1B, "train.global_batch=96"),
    case("latent attention, relayed", Layout(dp=16, ep=16, ep_per_node=8, zero=2),
         *job_of("deepseek_v3", ONE_KIND, "train.global_batch=48"), in_ci=True),
    case("latent attention, masked", Layout(), *job_of("deepseek_v3", MASKS)),
    case("latent attention, a100", Layout(dp=2, zero=1), *job_of("deepseek_v3", ONE_KIND), card="a100"),
    case("windows and sinks", Layout(dp=2, ep=2, zero=3), *job_of("gpt_oss")),
    case("async tp", Layout(dp=2, tp=2, **SP, zero=2, recompute="mlp"), *job_of("llama")),
    case("context", Layout(cp=2, micro_batch=2, recompute="selective"), *job_of("qwen3", MASKS)),
    case("zero bubble", Layout(pp=2, schedule="zero_bubble"), *job_of("llama"), position=1),
    case("dropout", Layout(micro_batch=2), *job_of("gpt2", MASKS)),
    case("a100", Layout(), *job_of("mixtral", MASKS), card="a100"),
    case("b200", Layout(dp=8, ep=8, zero=1), *job_of("qwen3_moe", MASKS, "train.global_batch=24"), card="b200"),
    case("tensorwise", Layout(dp=2, zero=3), *job_of("llama", "train.fp8=tensorwise")),
    case("blockwise", Layout(), *job_of("qwen3_moe", "train.fp8=blockwise")),
    case("rowwise", Layout(dp=2, ep=2), *job_of("qwen3_moe", "train.fp8=rowwise")),
    case("mxfp8", Layout(), *job_of("qwen3_moe", "train.fp8=mxfp8"), card="b200"),
]  # fmt: skip


@pytest.mark.parametrize("make_job", CASES)
def test_a_compiled_step(observe, make_job):
    job = make_job()
    check_step(job, observe(job))


@pytest.mark.sweep
def test_flex_attentions_tiles_are_tuned_once(observe, tmp_path):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")}
    job = NullJob(Layout(), job_of("llama", MASKS), tunes_tiles=True, env=cache)
    first, second = observe(job), observe(job)
    check_step(job, first)
    cold, warm, usual = (
        sum(count for name, count in launches.items() if "flex_attention" in name or "triton_tem" in name)
        for launches in (first.first_launches, second.first_launches, second.launches)
    )
    assert cold > warm + 20  # the candidates, as they are timed
    assert warm == usual


def test_deferred_weight_gradients_are_held_once(observe):
    """The weights are most of this model's memory, and the last stage defers the most."""
    layout = Layout(pp=2, schedule="zero_bubble")
    job = NullJob(layout, [LLAMA_1B, "data.seq_len=256", "model.vocab=4096", EAGER], position=1)
    check_peak(job, observe(job))


@pytest.mark.parametrize("card", ["h100", "a100"])
def test_an_uncompiled_step(observe, card):
    job = NullJob(Layout(dp=2, tp=2, **SP, zero=1), job_of("qwen3_moe", EAGER), card)
    check_step(job, observe(job))


@pytest.mark.parametrize(
    "settings",
    [
        ["optimizer.name=muon", "optimizer.state_precision=bf16", "train.z_loss=1e-4"],
        ["optimizer.name=sophia", "optimizer.hessian_every=1"],
        ["train.precision=fp16"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_only_offload_makes_an_update_wait(observe, settings, offload):
    small = {"model": {"layers": 2, "hidden": 256, "heads": 4, "kv_heads": 1, "ffn_hidden": 512, "vocab": 512}}
    layout = Layout(dp=8, tp=2, zero=3, shard_size=4, offload=offload)
    job = NullJob(layout, job_of("llama", small, EAGER, "train.global_batch=8", *settings))
    check_waits(job, observe(job))


@pytest.mark.parametrize(
    ("layout", "env", "is_async"),
    [
        (Layout(tp=2, **SP), {}, True),
        (Layout(tp=2, **SP, async_tp=False), {}, False),
        (Layout(tp=2, **SP), {"NULL_GPU_NVLINK": "0"}, False),
    ],
    ids=["NVLink", "switched off", "PCIe"],
)
def test_async_tensor_parallelism_needs_nvlink_and_can_be_switched_off(observe, layout, env, is_async):
    found = observe(NullJob(layout, job_of("llama", EAGER, "model.layers=1"), env=env))
    assert ("fused_all_gather_matmul" in found.moved_bytes) == is_async
