import csv
import json

from support.configs import read_metrics, save_config, shardsmith, small_config

from shardsmith import load_config


def test_tune_measures_meets_out_of_memory_and_trains_the_winner(corpus, tmp_path):
    space = {"dp": [2], "zero": [1], "recompute": ["none"], "micro_batch": [1, 2, 6]}
    limits = {"cluster": {"devices_per_node": 2, "memory_limit_gib": 0.008}, "data": {"seq_len": 128}}
    config = small_config(corpus, tmp_path, limits, {"tune": {"space": space, "trial_steps": 2}})
    done = shardsmith("tune", save_config(config, tmp_path / "c.yaml"), "--train", "--json")
    assert done.returncode == 0, done.stderr
    rows = list(csv.DictReader((tmp_path / "tune/results.csv").read_text().splitlines()))
    assert {row["micro_batch"]: row["status"] for row in rows} == {"1": "ok", "2": "ok", "6": "oom"}
    assert float(rows[0]["step_seconds"]) <= float(rows[1]["step_seconds"])
    best = load_config(tmp_path / "tune/best.yaml")
    assert best.layout.micro_batch == int(rows[0]["micro_batch"])
    assert load_config(tmp_path / "config.yaml").layout == best.layout
    assert json.loads(done.stdout)["train"]["step"] == len(read_metrics(tmp_path)) == 5
