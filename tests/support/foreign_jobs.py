"""Seeded models and layouts to write for other trainers, and what a shell or a parser makes of the result."""

import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from shardsmith.architecture.rules import Workload, violations
from shardsmith.planner.space import meshes, options
from shardsmith.trainers.registry import trainer_of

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
