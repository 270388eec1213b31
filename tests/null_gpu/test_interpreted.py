"""The kernels that Inductor writes for an H100 give the gradients of the uncompiled model on the CPU."""

import pytest

from shardsmith.launch.launcher import Launcher

MODULE = "support.null_gpu.interpreted"
SIZES = {"layers": 1, "hidden": 32, "heads": 2, "ffn_hidden": 32, "vocab": 64, "experts": 4, "top_k": 2}
SINKS = {"family": "gpt_oss", "kv_heads": 1, "head_dim": 16, "window": 100, "full_attention_layers": []}
LATENT = {"family": "deepseek_v3", "head_dim": 32, "rotary_head_dim": 8, "value_head_dim": 16, "kv_lora_rank": 8}
LATENT |= {"q_lora_rank": 8, "dense_layers": [], "expert_groups": 1, "top_groups": 1, "prediction_layers": 0}


@pytest.mark.parametrize("model", [SINKS, pytest.param(LATENT, marks=pytest.mark.sweep)], ids=["sinks", "latent"])
def test_the_generated_kernels_give_the_cpus_gradients(model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("NULL_GPU_COPIES", "1")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # built kernels would not be interpreted
    job = {"model": SIZES | model, "data": {"synthetic": True, "seq_len": 160}, "train": {"global_batch": 1}}
    with Launcher([MODULE]) as launcher:
        ((errors, never_run),) = launcher.run(f"{MODULE}:compare_with_the_cpu", job, 1, tmp_path / "logs")
    assert never_run == []
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
