"""Gives torchtitan's own parser each command line on stdin, and prints what it and its helpers make of them."""

import dataclasses
import json
import sys

import torch
from torchtitan.components.lr_scheduler import build_lr_schedulers
from torchtitan.config import ConfigManager, JobConfig
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.model_converter import _registry_model_converter_cls
from torchtitan.protocols.train_spec import get_train_spec

from shardsmith.trainers.torchtitan.probe import flavour_of_args


def recipe(config):
    assert set(config.model.converters) <= _registry_model_converter_cls.keys()
    if "quantize.linear.float8" in config.model.converters:
        return config.quantize.linear.float8.recipe_name or "tensorwise"
    return config.quantize.linear.mx.recipe_name[:5] if "quantize.linear.mx" in config.model.converters else None


def parsed(args, devices):
    config = ConfigManager().parse_args(args)
    split = config.parallelism
    dims = ParallelDims(
        dp_replicate=split.data_parallel_replicate_degree,
        dp_shard=split.data_parallel_shard_degree,
        cp=split.context_parallel_degree,
        tp=split.tensor_parallel_degree,
        pp=split.pipeline_parallel_degree,
        ep=split.expert_parallel_degree,
        etp=split.expert_tensor_parallel_degree,
        world_size=devices,
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=config.optimizer.lr)
    schedulers = build_lr_schedulers([optimizer], config.lr_scheduler, config.training.steps).schedulers
    rates = [config.optimizer.lr * schedulers[0].lr_lambdas[0](step) for step in range(config.training.steps)]
    return config.to_dict() | {"shard": dims.dp_shard, "rates": rates, "fp8": recipe(config)}


def flavours(name):
    spec, found = get_train_spec(name), {}
    for flavor, args in spec.model_args.items():
        args.update_from_config(JobConfig())
        with torch.device("meta"):
            weights = spec.model_cls(args).parameters()
        size = sum(weight.numel() for weight in weights)
        found[flavor] = flavour_of_args(spec, args), size
    return found


asked = json.load(sys.stdin)
answer = {
    "jobs": [parsed(*job) for job in asked["jobs"]],
    "flavours": {name: flavours(name) for name in asked["models"]},
    "defaults": dataclasses.asdict(JobConfig()),
}
print("\n" + json.dumps(answer))
