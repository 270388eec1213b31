"""The commands as a user types them, on the null H100. Every loss reads as zero there, so nothing is learned."""

import json
from pathlib import Path

import pytest
from support.configs import column, read_metrics, shardsmith

SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"
SMALL = ["model.layers=2", "model.hidden=256", "model.heads=2", "model.kv_heads=1", "model.ffn_hidden=256"]
SMALL += ["data.seq_len=512", "train.global_batch=2", "train.steps=3", "run.tensorboard=false"]
SEARCH = [
    "tune.max_trials=2",
    "tune.trial_steps=1",
    "tune.space={micro_batch: [2], recompute: [none], offload: [none]}",
]


@pytest.mark.parametrize(
    "job",
    [
        pytest.param([SHAPES / "llama-32k.yaml"], id="dense"),
        pytest.param([SHAPES / "moe-2b.yaml"], id="experts"),
        pytest.param([SHAPES / "llama-32k.yaml", "train.fp8=tensorwise"], id="FP8"),
        pytest.param([SHAPES / "moe-2b.yaml", "train.fp8=rowwise"], id="experts in FP8", marks=pytest.mark.sweep),
    ],
)
def test_the_main_job_is_tuned_and_trained(job, tmp_path):
    """It is compiled, and masks its documents. The same jobs learn real text in `test_accelerator.py`."""
    masks = "data.mask_documents=true"
    done = shardsmith("tune", "--train", *job, *SMALL, *SEARCH, masks, "run.dir=run", cwd=tmp_path, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "H100" in (tmp_path / "run/logs/rank-0.log").read_text()
    assert column(read_metrics(tmp_path / "run"), "step") == [1, 2, 3]
    assert (tmp_path / "run/checkpoints/step-3/manifest.json").exists()


def test_a_layout_with_async_tensor_parallelism_rehearses_without_peers(tmp_path, monkeypatch):
    monkeypatch.setenv("NULL_GPU_COUNT", "8")
    layout = "layout={dp: 4, tp: 2, sequence_parallel: true, micro_batch: 2, zero: 2, recompute: none}"
    job = [SHAPES / "llama-1b.yaml", "model.layers=2", "cluster.devices_per_node=8", "train.compile=false", layout]
    done = shardsmith("rehearse", *job, "tune.trial_steps=1", "tune.trial_seconds=120", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["peak_gib"] == pytest.approx(found["predicted_peak_gib"], rel=0.1)
