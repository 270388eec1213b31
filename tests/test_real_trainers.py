"""Real DeepSpeed and real torchrun, on the CPU."""

import json
import subprocess
from pathlib import Path

import pytest
from support.configs import shardsmith

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parent.parent


def test_an_unmodified_deepspeed_script_is_tuned_and_its_winning_command_trains(tmp_path):
    pytest.importorskip("ninja", reason="DeepSpeed builds its CPU collectives with ninja")
    settings = json.loads((ROOT / "examples/deepspeed/ds_config.json").read_text())
    settings |= {"train_micro_batch_size_per_gpu": [1, 16], "zero_optimization": {"stage": [2]}}
    (folder := tmp_path / "my job").mkdir()
    (folder / "ds.json").write_text(json.dumps(settings))
    script = [ROOT / "examples/deepspeed/train.py", "--deepspeed_config", "ds.json", "--output_dir", "saved"]
    ours = ["--autotuning", "tune", "--num_gpus", 2, "--set", "cluster.device=cpu", "--set", "tune.trial_steps=2"]
    done = shardsmith("deepspeed", *ours, *script, "--hidden", 32, "--layers", 2, "--steps", 10, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not (folder / "saved").exists()

    results = folder / "autotuning_results"
    optimal = json.loads((results / "ds_config_optimal.json").read_text())
    assert (optimal["train_micro_batch_size_per_gpu"], optimal["gradient_accumulation_steps"]) == (16, 1)
    assert "autotuning" not in optimal and "kept at 32" in (results / "summary.txt").read_text()
    trained = subprocess.run(["bash", results / "cmd_optimal.txt"], capture_output=True, text=True, timeout=300)
    assert "trained 10 steps of 32 samples" in trained.stdout, trained.stderr
    assert (folder / "saved/latest").exists()


@pytest.mark.sweep
def test_a_plain_torchrun_script_is_tuned(tmp_path):
    overrides = [f"run.dir={tmp_path}", "tune.space.micro_batch=[1,64]", "tune.trial_steps=2"]
    done = shardsmith("tune", "examples/torchrun/tune.yaml", *overrides, "--train", "--json", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    best = json.loads(done.stdout)["trials"][0]
    assert (best["micro_batch"], best["trainer"], best["predicted_step_seconds"]) == (64, "your command", None)
    assert "step 20: loss" in (tmp_path / "logs/rank-0.log").read_text()
