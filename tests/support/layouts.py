"""Awkward models, and random valid layouts for them."""

import random
from itertools import pairwise

from shardsmith.architecture.rules import violations
from shardsmith.config.layout import Layout, divisors
from shardsmith.planner.space import combinations, meshes, options
from shardsmith.resolve.data import resolve_model
from support.configs import BIASED_AND_TIED, on_ranks, small_config, workload_of

MASKS = {"data": {"mask_documents": True, "mask_eod_loss": True, "seq_len": 24}, "train": {"global_batch": 24}}
MASKS["run"] = {"eval_batches": 1}
MODELS = {
    "biased": BIASED_AND_TIED["model"] | {"ffn_hidden": 43},
    "gpt2": {"family": "gpt2", "hidden": 32, "kv_heads": 4},
    "neox": {"family": "neox", "hidden": 32, "kv_heads": 4},
    "qwen3": {"family": "qwen3", "heads": 6, "kv_heads": 2},
    "mixtral": {"family": "mixtral", "experts": 4, "ffn_hidden": 16, "tied_embeddings": True, "balance_loss": 0.1},
    "qwen3_moe": {"family": "qwen3_moe", "experts": 6, "top_k": 3, "ffn_hidden": 11, "normalize_top_k": False},
}


def layout_config(corpus, folder, model, *more, **layout):
    return small_config(corpus, folder, MASKS, {"model": MODELS[model]}, on_ranks(**layout), *more)


def batch_for(layout, num_micro_batches):
    return {"train": {"global_batch": layout.dp * layout.micro_batch * num_micro_batches}}


def valid_layouts(work, allowed):
    """A key that `allowed` leaves out takes each value that makes a difference."""
    for mesh in meshes(work, allowed):
        layouts = combinations(mesh, options(mesh, work, allowed).values())
        yield from (layout for layout in layouts if not any(violations(layout, work)))


def random_layout(generator, work):
    """A valid one for the work's devices, and overrides for its batch; or None, if the mesh that was drawn has none."""
    pick = generator.choice
    splits = {"expert_tp": [None, 1, 2]} if work.shape.experts else {}
    mesh, recompute = (
        pick(list(meshes(work, splits))),
        pick(["none", "none", "selective", "full", "full", "pointwise", "mlp", "matmuls"]),
    )
    for _ in range(50):
        keys = {"micro_batch": pick([1, 2, 3, 3, 4, 6]), "zero": generator.randrange(4), "recompute": recompute}
        keys["shard_size"] = pick([None, pick(divisors(mesh.dp * mesh.cp))]) if keys["zero"] else None
        keys["sequence_parallel"] = mesh.tp > 1 and pick([True, False])
        if mesh.pp > 1:
            keys["schedule"] = pick(["gpipe", "1f1b", "interleaved", "zero_bubble"])
            keys["virtual_stages"] = {"interleaved": pick([2, 3]), "zero_bubble": pick([1, 2])}.get(keys["schedule"], 1)
            stages = mesh.pp * keys["virtual_stages"]
            cuts = sorted(generator.choices(range(work.shape.layers + 1), k=stages - 1))
            keys["stage_split"] = pick([None, tuple(b - a for a, b in pairwise([0, *cuts, work.shape.layers]))])
        if mesh.ep > 1:
            keys["ep_per_node"] = pick([None, pick(divisors(mesh.ep))])
        keys["offload"] = pick(["none", "none", "none", "optimizer"])
        if recompute == "full":
            keys |= {"recompute_method": pick(["uniform", "block"]), "recompute_layers": pick([1, 2])}
        layout: Layout = mesh._replace(**keys)
        batch = batch_for(layout, generator.randint(1, layout.pp + 1))
        if not any(violations(layout, work._replace(global_batch=batch["train"]["global_batch"]))):
            return layout, batch
    return None


def random_case(corpus, seed):
    """A model's name, overrides for the batch and the mask, and a valid layout: a function of the seed."""
    generator = random.Random(seed)
    while True:
        model, ranks = generator.choice(list(MODELS)), generator.choice([2, 2, 3, 4, 4, 4, 4, 4, 6, 8])
        work = workload_of(resolve_model(layout_config(corpus, "unused", model, dp=ranks)))
        if found := random_layout(generator, work):
            return model, found[1] | {"data": {"mask_documents": generator.random() < 0.7}}, found[0]
