"""Writes `139b5f9/`, a project folder as that release left it. Run it with that commit's `src` on PYTHONPATH."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import tokenizers

from shardsmith import load_config
from shardsmith.data.samples import StoredSamples
from shardsmith.data.sources import prepare_sources

# Each file of web/ but the first is one that later releases leave out, or read in another way.
RUN = """\
model: {layers: 1, hidden: 8, heads: 2, ffn_hidden: 8}
data: {paths: [web/, code], weights: [0.7, 0.3], tokenizer: tokenizer.json, eod_id: 1, seq_len: 8, split: [8, 1, 1]}
train: {global_batch: 4, steps: 30, precision: fp32}
optimizer: {lr: 0.01, warmup_steps: 2}
guard: {enabled: true, loss_sigmas: 0.01, norm_factor: 1.05, patience: 30}
cluster: {device: cpu, devices_per_node: 1}
layout: {micro_batch: 4}
run: {dir: runs/blend, eval_every: 5, eval_batches: 6, keep_every: 10, tensorboard: false}
"""
TUNE = """\
model: {layers: 1, hidden: 8, heads: 2, ffn_hidden: 8}
data: {paths: [web/pages.jsonl, code.jsonl], seq_len: 8}
train: {global_batch: 4, precision: fp32}
cluster: {device: cpu, devices_per_node: 1}
backend: {env: {OMP_NUM_THREADS: "1", NCCL_IB_PKEY: "0x8001", HF_TOKEN: not-a-real-one}}
tune: {max_trials: 1, trial_steps: 2, space: {zero: [0], recompute: [none]}}
run: {dir: runs/tuned}
"""


def shardsmith(*words):
    subprocess.run([sys.executable, "-m", "shardsmith", *words], check=True)


def documents(count, letters):
    return "".join(json.dumps({"text": "".join(generator.choices(letters, k=30))}) + "\n" for _ in range(count))


generator, project = random.Random(0), Path(__file__).with_name("139b5f9")
shutil.rmtree(project, ignore_errors=True)
(project / "web").mkdir(parents=True)
os.chdir(project)
vocabulary = {token: number for number, token in enumerate(["<unk>", "</s>", *'abcdefgh <>/s{}":tx\n'])}
definition = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
definition.add_special_tokens(["</s>"])
definition.save("tokenizer.json")
Path("web/pages.jsonl").write_text(documents(20, [*"abcd ", "</s>"]))
Path("web/test.jsonl").write_text(documents(3, "cd "))
Path("web/part-00000").write_text(documents(2, "ab "))
Path("web/README.md").write_text("a bad cafe " * 5)
Path("code.jsonl").write_text(documents(6, "efgh "))
Path("run.yaml").write_text(RUN)
Path("tune.yaml").write_text(TUNE)
shardsmith("data", "prepare", "code.jsonl", "--tokenizer", "tokenizer.json", "--eod-id", "1", "-o", "code")
shardsmith("tune", "tune.yaml")
shardsmith("train", "run.yaml", "run.stop_every=20")

shutil.copytree("runs/blend", "runs/ahead")
shardsmith("train", "run.yaml", "run.dir=runs/ahead")
config = load_config("runs/blend/config.yaml")
sizes = {"train": 400, "validation": 24, "test": 24}
expected = {"metrics": [json.loads(line) for line in Path("runs/ahead/metrics.jsonl").read_text().splitlines()]}
for part, size in sizes.items():
    samples = StoredSamples(prepare_sources(config), config, part)
    numbers = range(size if part == "train" else min(size, samples.epoch_size))
    expected[part] = [bytes(samples[number].tolist()).hex() for number in numbers]
Path("expected.json").write_text(json.dumps(expected))

shutil.rmtree("runs/ahead")
for pattern in ("logs", "*.html", "*.csv", "*.lock", "status.json"):  # these name the machine
    for path in list(Path("runs").rglob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
for path in Path("runs").rglob("config.yaml"):
    path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
