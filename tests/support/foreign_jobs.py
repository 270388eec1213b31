"""Seeded models and layouts to write for other trainers, and what a shell or a parser makes of the result."""

import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from shardsmith import load_config, tune
from shardsmith.architecture.rules import Workload, violations
from shardsmith.config.layout import KEYS
from shardsmith.config.settings import Config
from shardsmith.planner.choice import search_space
from shardsmith.planner.space import meshes, options
from shardsmith.resolve.resolving import resolve
from shardsmith.trainers.registry import trainer_of
from shardsmith.tuner import shapeless

REAL_MEGATRON = Path(__file__).with_name("real_megatron")
MEGATRON_WHEEL = Path(sys.prefix, "megatron")  # where the Makefile unpacks it

_YARN = {"type": "yarn", "factor": 40, "original_positions": 4096}
_ROUTED = {"experts": 16, "dense_ffn_hidden": 4096}
_DEEPSEEK = _ROUTED | {"family": "deepseek_v3", "expert_groups": 8, "top_groups": 4, "balance_loss": 0.0012}
# Those of today's models that Megatron can be told.
MODELS = {
    "deepseek_v3": _DEEPSEEK | {"prediction_layers": 1, "balance_bias_rate": 0.002},
    "deepseek_v3, long": _DEEPSEEK | {"rotary_scaling": _YARN | {"attention_factor": 1.0}, "attention_scale": 0.135},
    "glm4_moe": _ROUTED | {"family": "glm4_moe", "kv_heads": 4, "prediction_layers": 2},
    "gpt_oss": {"family": "gpt_oss", "experts": 16, "kv_heads": 4, "rotary_scaling": _YARN | {"truncate": False}},
    "qwen2_moe": {"family": "qwen2_moe", "experts": 16},
    "smollm3": {"family": "smollm3"},
    "mistral": {"window": 256},
    "uneven": {"window": 64, "full_attention_layers": [0, 5], "unrotated_layers": "4::5"}
    | {"zero_centered_norm": True},
}


def job_with(model):
    return {
        "model": {"layers": 12, "hidden": 1024, "heads": 16, "ffn_hidden": 512, "vocab": 32000} | model,
        "data": {"seq_len": 512, "paths": ["a"]},
        "train": {"global_batch": 128, "steps": 100, "precision": "bf16"},
        "cluster": {"devices_per_node": 8, "hardware": "h100-80gb"},
    }


def draw_config(generator):
    pick = generator.choice
    family = pick(["gpt2", "llama", "llama", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
    model = {"family": family, "layers": pick([6, 7, 14, 15, 24]), "hidden": 1024, "heads": 16, "vocab": 32000}
    model |= {"kv_heads": pick([2, 4, 16]), "rotary_base": pick([1e4, 5e5]), "dropout": pick([0, 0.1])}
    if family in ("mixtral", "qwen3_moe"):
        model |= {"experts": 8, "top_k": 2} | pick([{}, {"dense_layers": [0, 2], "dense_ffn_hidden": 4096}])
    return {
        "model": model,
        "data": {"seq_len": 512, "paths": pick([["a"], ["a", "b"]]), "tokenizer": pick(["bytes", "org/name"])},
        "train": {"global_batch": 128, "steps": 100, "precision": pick(["bf16", "bf16", "fp16", "fp32"])},
        "optimizer": {"schedule": pick(["cosine", "linear", "wsd", "constant"]), "warmup_steps": 10},
        "cluster": {"nodes": pick([1, 2]), "devices_per_node": 8, "hardware": "h100-80gb"},
    }


def draw_split(layers, stages, generator):
    cuts = sorted(generator.sample(range(layers + 1), min(layers + 1, stages - 1)))
    return tuple(end - start for start, end in pairwise([0, *cuts, layers]))


def draw_layouts(config, generator, count, trainer=None, split_share=0):
    """Of those that the config's trainer is offered."""
    work = Workload.of(config, trainer or trainer_of(config))
    every, found = list(meshes(work, {})), {}
    for _ in range(300 * count * bool(every)):
        layout = generator.choice(every)
        for choices in options(layout, work, {}).values():
            layout = layout._replace(**generator.choice(choices or [{}]))
        if layout.pp > 1 and generator.random() < split_share:
            layout = layout._replace(stage_split=draw_split(work.shape.layers, layout.num_stages, generator))
        found |= {} if any(violations(layout, work)) else {layout: None}
        if len(found) == count:
            break
    return list(found)


def as_bash_runs(script, devices):
    """The flags and the environment that a written launch line gives its trainer."""
    launchers = 'record() { printf "%s\\0" "${CUDA_DEVICE_MAX_CONNECTIONS-}" "$@"; }\n'
    launchers += "".join(f'{name}() {{ record "$@"; }}\n' for name in ("torchrun", "deepspeed", "python", "srun", "uv"))
    done = subprocess.run(
        ["/bin/bash", "-c", launchers + script], capture_output=True, text=True, check=True, env={"PATH": "/nowhere"}
    )
    connections, *words, _ = done.stdout.split("\0")
    first = next(place for place, word in enumerate(words) if word.endswith(".py")) + 1
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": connections} if connections else {}
    return {"flags": words[first:], "env": env, "devices": devices}


class Parser:
    """A process that answers a JSON line with another."""

    def __init__(self, words, path):
        env = os.environ | {"PYTHONPATH": str(path)}
        self.process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)

    def __call__(self, job):
        print(json.dumps(job), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


SMALL_MEGATRON = """pretrain.py --num-layers 8 --hidden-size 1024 --num-attention-heads 8 --seq-length 512
--max-position-embeddings 512 --micro-batch-size 1 --global-batch-size 32 --train-iters 100 --lr 1e-4 --bf16
--disable-bias-linear --tokenizer-type NullTokenizer --vocab-size 32000"""


def megatron_job(flags, *settings, devices=4):
    """A launch line with those further flags, on one node of H100s."""
    line = f"torchrun --nproc_per_node {devices} {SMALL_MEGATRON} {flags}"
    return load_config("cluster.hardware=h100-80gb", *settings, "--", *line.split())


def neox_job(folder, keys, *settings):
    sizes = {"num_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "seq_length": 32, "num_gpus": 4}
    batch = {"train_micro_batch_size_per_gpu": 2, "train_batch_size": 32, "zero_optimization": {"stage": 1}}
    (folder / "job.yml").write_text(json.dumps(sizes | batch | {"train_iters": 9} | keys))
    where = {"cluster": {"hardware": "h100-80gb"}, "backend": {"entrypoint": "train.py", "workdir": str(folder)}}
    return load_config(folder / "job.yml", where, *settings)


def deepspeed_job(folder, args, keys=None, *settings):
    batch = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 1}}
    (folder / "ds.json").write_text(json.dumps(batch | (keys or {})))
    backend = {"entrypoint": "train.py", "args": f"--deepspeed ds.json {args}", "workdir": str(folder)}
    return load_config(folder / "ds.json", {"backend": backend}, "cluster.devices_per_node=2", *settings)


def searched_values(config):
    """For each layout key, the values that it has among the candidates of a search."""
    if isinstance(config, Config):
        layouts = list(search_space(config, resolve(config).predictor, effort=300))
    else:
        layouts = shapeless.search_space(config)
    return {key: {getattr(layout, key) for layout in layouts} for key in KEYS}


def tune_mock(folder, flags, *settings):
    """Tunes `mock_trainer.py`, whose fastest micro batch is 4, as a Megatron job on two CPU ranks."""
    shutil.copy(Path(__file__).with_name("mock_trainer.py"), folder / "pretrain.py")
    space = {"tp": [1], "pp": [1], "cp": [1], "ep": [1], "recompute": ["none"]}
    where = {"run": {"dir": str(folder / "run")}, "backend": {"workdir": str(folder)}}
    here = {"cluster": {"device": "cpu", "hardware": None}, "tune": {"space": space, "trial_steps": 2}}
    return tune(megatron_job(flags, where, here, *settings, devices=2))


def log_of(table, folder):
    rows = [f"  {key} ... {value}" for key, value in table.items()]
    lines = [f"{'-' * 24} arguments -", *rows, f"{'-' * 20} end of arguments -"]
    (log := folder / "job.log").write_text("\n".join(lines))
    return log
