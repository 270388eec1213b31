"""Gives the blocks' matmuls a recipe of FP8, and has their weights travel in 8 bits."""

from torch import nn

from shardsmith.config.values import Fp8Recipe


def apply_fp8(model: nn.Module, recipe: Fp8Recipe) -> None:
    raise NotImplementedError


def gather_in_fp8(model: nn.Module, recipe: Fp8Recipe) -> None:
    raise NotImplementedError
