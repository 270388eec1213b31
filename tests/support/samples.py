"""Seeded jobs for the checks of the accelerator's path, and few enough of them that still have every feature."""

import random
from typing import NamedTuple, get_args

from shardsmith import load_config
from shardsmith.architecture.rules import Workload
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.config.values import Recompute
from shardsmith.trainers.native.trainer import Native
from support.accelerators import CARDS
from support.layouts import random_layout


class Case(NamedTuple):
    family: str
    card: str
    layout: Layout
    overrides: dict
    features: frozenset

    def __str__(self):
        masked = " masked" * self.overrides["data"]["mask_documents"]
        return f"{self.family} {self.card}{masked} {self.layout}"


def features_of(card, layout, shape, masked):
    """Each thing that has a path of its own, and the pairs whose paths meet."""
    alone = {key for key in ("dp", "tp", "pp", "ep") if getattr(layout, key) > 1}
    alone |= {f"zero {layout.zero}", f"recompute {layout.recompute}", layout.schedule if layout.pp > 1 else ""}
    alone |= {"sequence_parallel"} if layout.sequence_parallel else set()
    alone |= {"ulysses" if shape.exchanges_heads(layout.tp, layout.cp) else "gathered keys"} if layout.cp > 1 else set()
    alone |= {"replicas"} if 1 < layout.num_shards < layout.dp * layout.cp else set()
    alone |= {"expert_tp"} if layout.expert_parts < layout.tp else set()
    alone |= {"relay"} if layout.ep_nodes > 1 else set()
    alone |= {"offload"} if layout.offload != "none" else set()
    alone |= {"a stage with only the embedding"} if (layout.stage_split or [1])[0] == 0 else set()
    alone |= {"attention dropout"} if shape.attention_dropout else set()
    pairs = {f"masked, {one}" for one in alone | {card} if masked} | {f"unmasked, {one}" for one in alone if not masked}
    pairs |= {f"experts, {one}" for one in alone | {card} if shape.experts}
    pairs |= {f"zero_bubble, {one}" for one in alone if "zero_bubble" in alone}
    pairs |= {f"ep, {one}" for one in alone | {card} if "ep" in alone}
    return frozenset((alone | pairs) & FEATURES)


FEATURES = {"dp", "tp", "pp", "ep", "sequence_parallel", "ulysses", "gathered keys", "replicas"}
FEATURES |= {f"zero {stage}" for stage in range(4)} | {f"recompute {kind}" for kind in get_args(Recompute)}
FEATURES |= {"gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble, sequence_parallel"}
FEATURES |= {f"masked, {one}" for one in (*CARDS, "ulysses", "gathered keys")} | {"unmasked, gathered keys"}
FEATURES |= {f"experts, {one}" for one in ("h100", "a100", "sequence_parallel", "zero_bubble")}
FEATURES |= {f"ep, {one}" for one in ("h100", "a100", "zero 3", "recompute full")}
FEATURES |= {"ep, expert_tp", "relay", "offload", "a stage with only the embedding"}
FEATURES |= {"masked, attention dropout", "unmasked, attention dropout"}


def draw(models, seq_len, rank_counts, count):
    generator, cases = random.Random(0), []
    rest = {"data": {"seq_len": seq_len}, "train": {"global_batch": 1}}
    shapes = {name: Shape.of(load_config({"model": {"vocab": 257} | model}, rest)) for name, model in models.items()}
    while len(cases) < count:
        family, card = generator.choice(list(models)), generator.choice(CARDS)
        masked, ranks = generator.random() < 0.6, generator.choice(rank_counts)
        data = {"seq_len": seq_len, "mask_documents": masked}
        work = Workload(shapes[family], 48, ranks, ranks, Native())
        if found := random_layout(generator, work):
            layout, batch = found
            overrides = {"model": models[family], "data": data} | batch
            cases.append(Case(family, card, layout, overrides, features_of(card, layout, work.shape, masked)))
    return cases


def covering(cases):
    """Each next one adds the most features."""
    chosen, left = [], set().union(*(case.features for case in cases))
    while left:
        chosen.append(max(cases, key=lambda case: len(case.features & left)))
        left -= chosen[-1].features
    return chosen
