"""Gives torchtitan 0.4's own loader each command line on stdin, and prints what it makes of that as a line of JSON."""

import dataclasses
import json
import sys

import torch
from torchtitan.config import ConfigLoader, apply_overrides

from shardsmith.trainers.torchtitan import probe


def loaded(args, python_path):
    sys.path[:0] = python_path.split(":")
    config = dataclasses.replace(ConfigLoader().load(args))  # as `build` does, which checks the sections together
    dataclasses.replace(config.parallelism)
    apply_overrides(config.override, config)
    sections = {name: getattr(config, name) for name in ("training", "parallelism", "metrics", "optim")}
    return {name: dataclasses.asdict(section) for name, section in sections.items()} | {
        "remat": type(config.activation_remat).__name__,
        "saves": config.checkpointer is not None,
        "dump_folder": config.dump_folder,
        "documents": config.dataloader.max_num_documents,
    }


def size(args):
    with torch.device("meta"):
        model = ConfigLoader().load(args).model.build()
    return sum(weight.numel() for weight in model.parameters())


for line in sys.stdin:
    question, *arguments = json.loads(line)
    answer = {"loaded": loaded, "size": size, "described": probe.describe}[question](*arguments)
    print(json.dumps(answer), flush=True)
