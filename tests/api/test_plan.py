"""`plan`, `predict` and `calibrate`, as a user meets them."""

import csv
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from support.configs import shardsmith

from shardsmith import InputError, load_config, plan
from shardsmith.api.planning import plan_device_counts
from shardsmith.api.predicting import predict_runs
from shardsmith.planner.hardware import load_hardware, recognise

EXAMPLES = Path(__file__).parents[2] / "examples"
LARGE_EXAMPLES = sorted(path for path in EXAMPLES.glob("*.yaml") if path.stem != "demo")
LLAMA = EXAMPLES / "llama3-8b.yaml"
RUNS = """\
gpu,framework,layers,hidden,heads,vocab,seq_len,global_batch,micro_batch,dp,tp,pp,step_time_s
a100-80gb,megatron-lm,24,2048,16,50304,2048,64,4,8,1,1,
a100-80gb,never-heard-of,25,2048,16,50304,2048,4,2,1,16,4,
a100-40gb,megatron-lm,96,12288,96,50304,2048,64,4,8,1,1,
"""


@pytest.mark.parametrize("example", LARGE_EXAMPLES, ids=lambda path: path.stem)
def test_an_example_plans_as_it_is_and_trains_when_scaled_down(example, run_train, tmp_path):
    config = load_config(example)
    result = plan(config)
    assert result.best is not None
    assert result.own is None or result.own["fit"] != "no"
    model = {"layers": 2, "hidden": 32, "heads": 8, "kv_heads": 8, "head_dim": 4, "ffn_hidden": 32, "vocab": 64}
    layout = {key: None for key in ("dp", "tp", "pp", "micro_batch") if getattr(config.layout, key)}
    small = {
        "model": model,
        "data": {"seq_len": 16},
        "train": {"global_batch": 4, "steps": 2},
        "layout": layout,
        "cluster": {"device": "cpu", "nodes": 1, "devices_per_node": 2},
        "run": {"dir": str(tmp_path)},
    }
    assert 3 < run_train(load_config(example, small))[-1]["loss"] < 5


def test_plan_ranks_marks_the_users_layout_and_writes_its_pick(tmp_path):
    own = ["layout.tp=8", "layout.recompute=full"]
    done = shardsmith("plan", LLAMA, *own, "--top", 3, "--json", "-o", tmp_path / "pick.yaml")
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)
    seconds = [row["predicted_step_seconds"] for row in rows]
    assert seconds == sorted(seconds)
    assert (rows[-1]["is_own"], rows[-1]["layout"]["tp"]) == (True, 8)
    assert f"Your layout ranks {rows[-1]['rank']}" in done.stderr
    (chosen,) = [row for row in rows if row["is_pick"]]
    assert chosen["fit"] == "safe"
    assert load_config(tmp_path / "pick.yaml").layout.model_dump() == chosen["layout"]


def test_plan_never_imports_torch():
    code = "import sys, shardsmith as s; s.plan(s.load_config(sys.argv[1])); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, LLAMA], check=True)


def test_when_nothing_fits_the_advice_works():
    too_few = EXAMPLES / "llama3-70b.yaml", "cluster.nodes=1", "tune.space.offload=none"
    result = plan(load_config(*too_few))
    assert result.best is None
    assert "16 devices" in result.advice[-1]
    assert plan(load_config(*too_few, "cluster.nodes=2")).best is not None
    assert shardsmith("plan", *too_few).returncode == 1


def test_a_sweep_of_device_counts_gives_a_pick_or_a_reason():
    # On 8 it is short of memory, which costs more device hours than the traffic of 64 does.
    one, odd, some, many = plan_device_counts(load_config(LLAMA, "tune.space.offload=none"), [1, 12, 16, 256])
    assert "needs" in one["reason"]
    assert "whole nodes" in odd["reason"]
    assert many["predicted_days"] < some["predicted_days"]
    assert many["predicted_device_hours"] > some["predicted_device_hours"]


def test_a_cluster_is_never_taken_for_this_machine():
    with pytest.raises(InputError, match="a cluster is not this machine"):
        plan(load_config(LLAMA, "cluster.hardware=null", "cluster.nodes=4"))


def test_a_users_profile_inherits_and_its_faults_are_named(tmp_path):
    path = tmp_path / "ours.yaml"
    path.write_text("based_on: h100-80gb\ntflops: {bf16: 800}\n")
    assert load_hardware(str(path)).tflops == {"bf16": 800, "fp16": 989, "fp32": 67, "fp8": 1979}
    for text, message in [
        ("based_on: h100-80gb\nmemory_gb: 3", "Did you mean memory_gib"),
        ("based_on: h100-80gb\nmatmul_efficiency: 70", "matmul_efficiency = 70"),
        ("memory_gib: 8", "tflops is missing"),
        ("format_version: 99", "Upgrade"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            load_hardware(str(path))


def test_drivers_names_are_recognised():
    names = {"NVIDIA H100 80GB HBM3": "h100-80gb", "NVIDIA H200": "h200-141gb", "NVIDIA A100-SXM4-40GB": "a100-40gb"}
    assert {name: recognise(name).name for name in names} == names
    assert [recognise(name).name for name in ("NVIDIA GH200 120GB", "NVIDIA H200")] == ["gh200-96gb", "h200-141gb"]
    assert recognise("Intel(R) Data Center GPU Max 1550").tflops["bf16"] == 298
    large = recognise("NVIDIA GH200 144G HBM3e")
    assert (large.name, large.memory_gib, large.memory_gb_per_second) == ("gh200-144gb", 142.5, 4900)
    assert large.tflops == recognise("NVIDIA H200").tflops
    assert recognise("NVIDIA H100 PCIe") is None


@pytest.mark.integration
def test_calibrate_keeps_a_profile_that_plan_then_uses(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    here = "cluster.device=cpu", "cluster.devices_per_node=2"
    assert "a rough profile" in shardsmith("plan", EXAMPLES / "demo.yaml", *here).stdout
    done = shardsmith("calibrate", *here, "--json")
    assert done.returncode == 0, done.stderr
    assert load_hardware(json.loads(done.stdout)["path"]).suited_to("fp32", 2).basis == "calibrated"
    assert "as calibrated" in shardsmith("plan", EXAMPLES / "demo.yaml", *here).stdout


def predicted(text, folder):
    (folder / "runs.csv").write_bytes(text.encode())
    predict_runs(folder / "runs.csv", folder / "out.csv")
    rows = list(csv.DictReader((folder / "out.csv").read_text().splitlines()))
    return [[value for key, value in row.items() if key.startswith("predicted_")] for row in rows]


def test_predict_answers_any_layout_from_the_description_alone(tmp_path):
    answers = predicted(RUNS, tmp_path)
    assert [fits for _, _, fits in answers] == ["true", "true", "false"]
    assert predicted(RUNS.replace(",\n", ",123\n"), tmp_path) == answers
    assert predicted(RUNS.replace(",", ";"), tmp_path) == answers
    assert predicted("\ufeff" + RUNS.upper().replace(",", ", ").replace("\n", "\r\n\r\n"), tmp_path) == answers


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a100-40gb", "a100", "line 4: 'a100' is neither"),
        (",25,", ",many,", "line 3: layers = 'many'"),
        ("gpu,", "card,", "lacks the columns gpu"),
        ("dp,tp", "dp,dp", "column dp twice"),
    ],
)
def test_a_bad_table_is_refused_by_line_and_column(old, new, message, tmp_path):
    with pytest.raises(InputError, match=message):
        predicted(RUNS.replace(old, new), tmp_path)
    assert not (tmp_path / "out.csv").exists()


def test_the_runs_that_the_planner_was_fitted_to_are_predicted_within_the_documented_error(test_data, tmp_path):
    sources = defaultdict(list)
    for row in predict_runs(test_data / "runs/runs.csv", tmp_path / "out.csv"):
        sources[row["source"]].append(row)
    for rows in [rows for rows in sources.values() if len(rows) >= 30]:
        finished = [row for row in rows if row["status"] == "ok"]
        assert statistics.mean(row["predicted_fits"] for row in finished) >= 0.95
        assert statistics.mean([row["predicted_fits"] for row in rows if row["status"] == "oom"] or [0]) <= 0.1
        sound = [row for row in finished if row["framework"] != "nanotron" or "1" in (row["tp"], row["pp"])]
        assert statistics.median(abs(r["predicted_step_time_s"] / float(r["step_time_s"]) - 1) for r in sound) <= 0.12
