"""The layout keys on which what DeepSpeed's engine learns depends, by its JSON."""

import re
from collections.abc import Iterator

from shardsmith.architecture.holds import Hold, as_they_are
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import flatten

EXPERTS = "DeepSpeed's MoE layers balance and drop the tokens of one micro batch on one rank"
_BY_WHOLE_TENSORS = re.compile(r".*lamb|sm3", re.IGNORECASE)
_ONE_BIT = re.compile(r"onebit.*|zerooneadam", re.IGNORECASE)


def engine_ties(config: AnyConfig, own: Layout, splits_tensors: bool) -> Iterator[Hold]:
    """`splits_tensors` says whether the trainer has tensor parallelism."""
    settings = flatten(config.backend.settings)
    optimizer = str(settings.get("optimizer.type"))
    if _BY_WHOLE_TENSORS.fullmatch(optimizer):
        keys = ["zero", "tp"] if splits_tensors else ["zero"]
        yield Hold(as_they_are(own, *keys), f"{optimizer} scales an update by the part of a tensor that one rank holds")
    if _ONE_BIT.fullmatch(optimizer):
        keys = ["zero", "tp", "pp"] if splits_tensors else ["zero"]
        yield Hold(as_they_are(own, *keys), f"{optimizer} compresses each data parallel rank's update by itself")
    for name in ("zero_quantized_weights", "zero_quantized_gradients"):
        if settings.get(f"zero_optimization.{name}"):
            yield Hold(as_they_are(own, "zero"), f"{name} rounds what the ranks exchange, and only at stage 3")
