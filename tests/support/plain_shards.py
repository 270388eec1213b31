"""An optimizer over plain tensors, in the test's own process."""

from functools import partial
from types import SimpleNamespace

import torch

from shardsmith import load_config
from shardsmith.architecture.specs import TensorSpec
from shardsmith.model.weights import Region
from shardsmith.parallel.shards import Piece
from shardsmith.training.moments import Moments
from support.configs import AWKWARD

ONE, ZERO = torch.ones(()), torch.zeros(())


def whole(name, *shape):
    return Region(name, TensorSpec(shape), (0,) * len(shape), shape)


def shard_of(*regions):
    pieces, top = [], 0
    for region in regions:
        pieces.append(Piece(region, slice(top, top := top + region.size[0]), True, None))
    weights = torch.ones(top, *regions[0].size[1:])
    return SimpleNamespace(weights=weights, gradient=torch.zeros_like(weights), pieces=pieces)


def optimizer_over(shards, *overrides):
    config = load_config(AWKWARD, "data.synthetic=true", "model.vocab=16", *overrides, trust_remote_code=True)
    return config.optimizer.optimizer_class(shards, config.optimizer, partial(Moments, config, torch.device("cpu")))


def moments_of(optimizer):
    """By the moment's name and the region's."""
    return {
        (name, piece.region.name): tensor[piece.rows].float().clone()
        for name, shards, tensors in optimizer.state()
        for shard, tensor in zip(shards, tensors, strict=True)
        for piece in shard.pieces
    }
