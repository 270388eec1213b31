"""Configs with plug-ins, and their model written out in plain PyTorch with the plug-ins' own modules."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from shardsmith.api.configs import config_to_run
from shardsmith.architecture.shape import Shape
from shardsmith.data.samples import open_samples
from shardsmith.model.weights import initialize, whole_regions
from shardsmith.plugins import Sizes
from support.configs import small_config

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"
PLUGINS = {"run": {"plugins": [str(EXAMPLE / "my_parts.py"), str(Path(__file__).with_name("more_parts.py"))]}}


def plugged_config(corpus, run_dir, *more):
    return config_to_run(small_config(corpus, run_dir, PLUGINS, *more))


def first_weights(config):
    weights = {}
    for name, region in whole_regions(Shape.of(config).tensors).items():
        weights[name] = torch.empty(region.shape)
        initialize(weights[name], region, config.train.seed)
    return weights


def _own_module(name, config, weights, prefix):
    """Build a plug-in's module as its author would, and load these weights into it."""
    shape = Shape.of(config)
    source = sys.modules["my_parts" if name == "decay" else "more_parts"]
    arguments = [Sizes(*(getattr(shape, size) for size in Sizes._fields))]
    if settings := getattr(source, f"{name.title()}Settings", None):
        arguments.append(settings(**config.model.parts[name]))
    module = getattr(source, name.title())(*arguments)
    module.load_state_dict({key: weights[prefix + key].view_as(old) for key, old in module.state_dict().items()})
    weights.update({prefix + key: parameter for key, parameter in module.named_parameters()})
    return module


def _attention(x, starts, weights, shape):
    def heads(name):
        return (x @ weights(f"{name}.weight").T).unflatten(-1, (-1, shape.head_dim)).transpose(1, 2)

    index = torch.arange(x.shape[1])
    rates = shape.rotary_base ** -(torch.arange(0, shape.head_dim, 2) / shape.head_dim)
    turn = torch.polar(torch.ones(()), (index - starts)[:, None, :, None] * rates)
    turned = (torch.complex(*heads(name).chunk(2, -1)) * turn for name in ("query", "key"))
    query, key = (torch.cat([pairs.real, pairs.imag], -1) for pairs in turned)
    is_visible = (index <= index[:, None]) & (index >= starts[:, None, :, None])
    mixed = functional.scaled_dot_product_attention(query, key, heads("value"), is_visible, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2) @ weights("out.weight").T


def plain_step(job):
    """Return the first step's loss, its further term, and the gradients of their sum."""
    config = job.config
    shape = Shape.of(config)
    weights = {name: tensor.requires_grad_() for name, tensor in first_weights(config).items()}
    samples = open_samples(job.data, config, "train")
    rows = torch.from_numpy(np.stack([samples[number] for number in range(config.train.global_batch)]))
    tokens = rows[:, :-1]
    starts = torch.zeros_like(tokens)
    if config.data.mask_documents:
        for position in range(1, shape.seq_len):
            is_first = tokens[:, position - 1] == config.data.eod_id
            starts[:, position] = torch.where(is_first, position, starts[:, position - 1])

    def norm(x, name):
        return functional.rms_norm(x, [shape.hidden], weights[f"{name}.weight"], shape.norm_eps)

    x = weights["embedding.weight"][tokens]
    for index, layer_type in enumerate(shape.layer_types):
        mixer, mlp = layer_type.split("+")
        layer = f"layers.{index}."
        if mixer == "attention":
            own = lambda name: weights[f"{layer}attention.{name}"]  # noqa: B023, E731
            x = x + _attention(norm(x, layer + "attention_norm"), starts, own, shape)
        elif mixer != "none":
            module = _own_module(mixer, config, weights, layer + "mixer.")
            x = x + module(norm(x, layer + "mixer_norm"), *([starts] if mixer == "decay" else []))
        if mlp == "mlp":
            gate, up, down = (weights[f"{layer}mlp.{name}.weight"] for name in ("gate", "up", "down"))
            normed = norm(x, layer + "mlp_norm")
            x = x + (functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T
        elif mlp != "none":
            x = x + _own_module(mlp, config, weights, layer + "mlp.")(norm(x, layer + "mlp_norm"))

    hidden = norm(x, "final_norm")
    logits = hidden @ weights.get("output.weight", weights["embedding.weight"]).T
    loss = functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
    term = config.train.loss_terms.get("magnitude", {"weight": 0})["weight"] * hidden.square().mean()
    (loss + term).backward()
    gradients = {name: torch.atleast_1d(tensor.grad) for name, tensor in weights.items() if tensor.grad is not None}
    return loss.item(), term.item(), gradients
