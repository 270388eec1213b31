"""Faults to plant in a rank, each of which one check of the accelerator's path has to notice."""

import torch

from shardsmith.model import layers
from shardsmith.model.kernels import masks, permuting
from shardsmith.parallel import data, linear


def tensor_on_the_host():
    permuting.inverse_permutation = lambda order: torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))


def wait_in_a_layer():
    activate = layers.activate
    layers.activate = lambda x, kind: activate(x, kind) * (1 + 0 * x[0, 0].item())


def break_in_a_block():
    layers.activate = torch.compiler.disable(layers.activate)


def merged_gathers():
    linear.only_after = lambda x, _: x


def square_mask():
    blocks = masks._blocks
    masks._blocks = lambda *run: (masks._bias(*run, torch.float32), blocks(*run))[1]


def lost_cudnn_attention():
    torch.backends.cuda.enable_cudnn_sdp(False)


def no_prefetch_of_experts():
    gather_ahead = data._gather_ahead
    data._gather_ahead = lambda units: gather_ahead([layer[:1] for layer in units])


def mask_one_key_too_wide():
    blocks = masks._blocks
    masks._blocks = lambda first_keys, *rest: blocks(first_keys - 1, *rest)
