"""Small, awkward configs, and ways to run them."""

import json
import random
import subprocess
import sys
from pathlib import Path

from shardsmith import load_config
from shardsmith.architecture.rules import Workload
from shardsmith.trainers.registry import trainer_of

# Few of its sizes divide by 2, 3 or 4, and its gradient norm starts above `clip_grad`.
AWKWARD = {
    "model": {"family": "llama", "layers": 5, "hidden": 20, "heads": 4, "kv_heads": 2, "head_dim": 8, "ffn_hidden": 44},
    "data": {"seq_len": 16, "split": [9, 1]},
    "train": {"global_batch": 12, "steps": 5, "precision": "fp32", "clip_grad": 0.2},
    "optimizer": {"lr": 3e-3, "warmup_steps": 2},
    "cluster": {"device": "cpu"},
    "run": {"eval_batches": 2},
}
BIASED_AND_TIED = {"model": {"qkv_bias": True, "attention_out_bias": True, "mlp_bias": True, "tied_embeddings": True}}


def write_corpus(path):
    """Documents of very unequal length."""
    generator = random.Random(0)
    words = ["shard", "smith", "rank", "é", "of", "the", "gradient", "\n"]
    lengths = [generator.choice([1, 1, 1, 2, 3, 30]) for _ in range(250)]
    path.write_text("".join(json.dumps({"text": " ".join(generator.choices(words, k=n))}) + "\n" for n in lengths))
    return path


def small_config(corpus, run_dir, *more):
    return load_config(AWKWARD, {"data": {"paths": [str(corpus)]}, "run": {"dir": str(run_dir)}}, *more)


def on_ranks(**layout):
    """The overrides for exactly this layout: the keys left out take their plainest values."""
    from shardsmith.config.layout import Layout

    complete = Layout(**layout)
    return {"layout": complete.settings(), "cluster": {"devices_per_node": complete.num_devices}}


def read_metrics(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def column(lines, key):
    return [line[key] for line in lines]


def save_config(config, path):
    from shardsmith.config.native import to_yaml

    path.write_text(to_yaml(config))
    return path


def command(*arguments):
    return [sys.executable, "-m", "shardsmith", *map(str, arguments)]


def shardsmith(*arguments, timeout=300, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=timeout, **options)


def workload_of(config):
    return Workload.of(config, trainer_of(config))
