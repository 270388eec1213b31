"""The rules for a valid layout. The planner, the tuner and the trainer all ask here, so what is offered also runs."""

from collections.abc import Iterator
from typing import NamedTuple

from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.config.shape import Shape


class Workload(NamedTuple):
    """What a layout has to fit."""

    shape: Shape
    global_batch: int
    num_devices: int
    devices_per_node: int

    @classmethod
    def of(cls, config: Config) -> "Workload":
        return cls(
            Shape.of(config), config.train.global_batch, config.num_devices, config.cluster.devices_per_node or 1
        )


class Violation(NamedTuple):
    key: str  # the layout key most to blame
    rule: str


def violations(layout: Layout, work: Workload) -> Iterator[Violation]:
    yield from _data_rules(layout, work)
    yield from _recompute_rules(layout, work.shape)
    for key in ("tp", "pp", "cp", "ep", "sequence_parallel", "schedule", "virtual_stages"):
        if getattr(layout, key) != Layout._field_defaults[key]:
            yield Violation(key, "this release has data parallelism only")


def _data_rules(layout: Layout, work: Workload) -> Iterator[Violation]:
    if layout.num_devices != work.num_devices:
        yield Violation(
            "dp", f"dp x tp x pp x cp is {layout.num_devices}, and must equal the {work.num_devices} devices"
        )
    if work.global_batch % layout.dp:
        yield Violation("dp", f"dp = {layout.dp} must divide train.global_batch = {work.global_batch}")
    elif work.global_batch % (layout.dp * layout.micro_batch):
        product = f"{layout.dp} x {layout.micro_batch}"
        yield Violation(
            "micro_batch", f"dp x micro_batch = {product} must divide train.global_batch = {work.global_batch}"
        )
    if layout.shard_size is not None:
        if layout.zero == 0:
            yield Violation("shard_size", "shard_size needs zero 1, 2 or 3, since stage 0 shards nothing")
        if layout.dp * layout.cp % layout.shard_size:
            yield Violation("shard_size", f"shard_size must divide dp x cp = {layout.dp * layout.cp}")


def _recompute_rules(layout: Layout, shape: Shape) -> Iterator[Violation]:
    if layout.recompute != "full":
        for key in ("recompute_method", "recompute_layers"):
            if getattr(layout, key) != Layout._field_defaults[key]:
                yield Violation(key, f"{key} applies only to recompute: full")
    elif layout.recompute_layers > shape.layers:
        yield Violation("recompute_layers", f"recompute_layers cannot exceed the {shape.layers} layers of a stage")
