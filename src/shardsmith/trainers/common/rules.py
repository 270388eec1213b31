"""The layout rules of the trainers that descend from Megatron."""

from collections.abc import Iterator
from typing import Any

from shardsmith.architecture.rules import Workload
from shardsmith.architecture.shape import Shape
from shardsmith.architecture.specs import Violation
from shardsmith.architecture.stages import stage_layers
from shardsmith.config.layout import Layout
from shardsmith.trainers.common.trainer import FEW_LEVERS, ForeignTrainer

# The values of layout keys that are offered by those of them that run on DeepSpeed's engine.
OFFERED_ON_DEEPSPEED: dict[str, list[Any]] = FEW_LEVERS | {
    "shard_size": [None],
    "schedule": ["1f1b"],
    "virtual_stages": [1],
    "recompute_method": ["uniform"],
}


def width_violations(name: str, layout: Layout, shape: Shape, copies_kv_heads: bool = False) -> Iterator[Violation]:
    """Yield a violation for each width of the model that its ranks cannot share evenly. `name` is the trainer's."""
    ranks_by_width = {
        "kv_heads": 1 if copies_kv_heads else layout.tp,
        "ffn_hidden": layout.expert_parts,
        "dense_ffn_hidden": layout.tp if shape.dense_layers else 1,
        "shared_ffn_hidden": layout.tp,
    }
    for key, ranks in ranks_by_width.items():
        if ranks > 1 and getattr(shape, key) % ranks:
            blamed = "tp" if ranks == layout.tp else "expert_tp"
            yield Violation(blamed, f"in {name}, {blamed} must divide model.{key} = {getattr(shape, key)}")


def _recompute_violations(name: str, layout: Layout, shape: Shape) -> Iterator[Violation]:
    """Yield a violation if the groups of layers that are recomputed together do not fit every stage."""
    # With "uniform", a stage is recomputed in groups of this many layers. With "block", only this many of its layers
    # are recomputed.
    group_size = layout.recompute_layers
    if group_size <= 1 or (layout.stage_split and layout.recompute_method == "block"):
        return
    stage_sizes = {len(stage) for stage in stage_layers(shape, layout.stages, by_cost=False) if stage}
    is_uneven = layout.recompute_method == "uniform" and any(size % group_size for size in stage_sizes)
    if group_size > min(stage_sizes) or is_uneven:
        rule = f"it must fit the {min(stage_sizes)} layers of a stage; with uniform, evenly"
        yield Violation("recompute_layers", f"in {name}, {rule}")


class MegatronLike(ForeignTrainer):
    """A trainer with the layout rules that Megatron's descendants share."""

    def mesh_violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        """Yield the widths that tp does not divide, and any `expert_tp`. A subclass that has one overrides this."""
        yield from width_violations(self.name, layout, work.shape)
        if layout.expert_tp:
            yield Violation("expert_tp", f"{self.name} has no expert_tp")

    def stage_violations(self, layout: Layout, shape: Shape) -> Iterator[Violation]:
        """Yield what keeps the trainer from splitting the model's layers into the layout's stages."""
        if shape.layers % layout.pp:
            yield Violation("pp", f"in {self.name}, pp must divide model.layers = {shape.layers}")

    def schedule_violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        if layout.schedule == "interleaved" and work.common_micro_batches(layout) % layout.pp:
            yield Violation("micro_batch", f"interleaved needs a multiple of pp = {layout.pp} micro batches")

    def violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        """Yield the objections to values not offered, the stages, the sequence's split, recomputation and ZeRO."""
        shape = work.shape
        yield from self.key_violations(layout)
        yield from self.stage_violations(layout, shape)
        if layout.sequence_parallel and (shape.seq_len // layout.cp) % layout.tp:
            rule = f"with it, {self.name} needs tp to divide a rank's part of a sequence"
            yield Violation("sequence_parallel", rule)
        yield from _recompute_violations(self.name, layout, shape)
        if layout.pp > 1 and layout.zero >= 2 and self.traits == "deepspeed":
            yield Violation("zero", "DeepSpeed's pipeline needs zero 0 or 1")
