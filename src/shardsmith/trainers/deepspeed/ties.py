"""The layout keys that a DeepSpeed JSON ties down, because a change to them would alter what the job learns."""

import re
from collections.abc import Iterator

from shardsmith.architecture.holds import Hold, held_at_current_values
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import flatten
from shardsmith.trainers.deepspeed.tables import OPTIMIZER_TYPE

EXPERTS = "DeepSpeed's MoE layers balance and drop the tokens of one micro batch on one rank"
_WHOLE_TENSOR_OPTIMIZERS = re.compile(r".*lamb|sm3", re.IGNORECASE)
_ONE_BIT_OPTIMIZERS = re.compile(r"onebit.*|zerooneadam", re.IGNORECASE)


def engine_ties(config: AnyConfig, own: Layout, splits_tensors: bool) -> Iterator[Hold]:
    """Yield a hold for each optimizer or ZeRO option in the job's JSON whose results depend on the layout.

    `own` is the job's own layout, and `splits_tensors` says whether the trainer has tensor parallelism.
    """
    settings = flatten(config.backend.settings)
    optimizer = str(settings.get(OPTIMIZER_TYPE))
    if _WHOLE_TENSOR_OPTIMIZERS.fullmatch(optimizer):
        keys = ["zero", "tp"] if splits_tensors else ["zero"]
        cause = f"{optimizer} scales an update by the part of a tensor that one rank holds"
        yield Hold(values=held_at_current_values(own, *keys), cause=cause)
    if _ONE_BIT_OPTIMIZERS.fullmatch(optimizer):
        keys = ["zero", "tp", "pp"] if splits_tensors else ["zero"]
        cause = f"{optimizer} compresses each data parallel rank's update by itself"
        yield Hold(values=held_at_current_values(own, *keys), cause=cause)
    for option in ("zero_quantized_weights", "zero_quantized_gradients"):
        if settings.get(f"zero_optimization.{option}"):
            cause = f"{option} rounds what the ranks exchange, and only at stage 3"
            yield Hold(values=held_at_current_values(own, "zero"), cause=cause)
