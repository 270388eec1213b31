"""How trainers differ in what they keep and what they overlap. Bytes are for 16-bit training."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Traits:
    """The defaults are for a trainer that the planner has never seen: mixed precision, in Megatron's manner."""

    gradient_bytes: int = 4  # per parameter, kept between micro batches
    reduced_bytes: int = 2  # per parameter, sent when gradients are summed over ranks
    update_bytes: int = 0  # per parameter of a rank's shard, needed only during the update
    uses_fsdp: bool = False  # the fp32 shard is the weight, and 16-bit weights are gathered from it at every stage
    logit_bytes: float = 6  # per logit of a micro batch; 0 where the loss is computed in chunks
    fuses_gate: bool = False  # SwiGLU keeps three tensors of the MLP's width, and not four
    fuses_accumulation: bool = False  # a weight's gradient is added to its sum by the product that computes it
    balances_stages: bool = False  # by cost, counting the output layer; otherwise by the number of layers
    overlaps_data: bool = False  # ZeRO 0 and 1 sum gradients during the last backward pass
    overlaps_tensor: bool = True  # an input's gradient is summed while the weight's is computed
    traffic: float = 1.6  # passes over the activations, relative to fully fused kernels
    layer_host_ms: float = 2.5  # the host's time to launch one layer's forward and backward pass
    collective_host_ms: float = 0.1  # the same, for each collective inside a layer


_FSDP = Traits(
    gradient_bytes=4,
    reduced_bytes=2,
    uses_fsdp=True,
    logit_bytes=4,
    overlaps_data=True,
    traffic=1.6,
    layer_host_ms=2.5,
)
TRAITS = {
    "default": Traits(),
    "native": replace(
        _FSDP, reduced_bytes=4, logit_bytes=0, fuses_gate=True, balances_stages=True, traffic=1.0, layer_host_ms=1.5
    ),
    "fsdp": _FSDP,
    "megatron": Traits(reduced_bytes=4, fuses_gate=True, fuses_accumulation=True, traffic=1.2, layer_host_ms=2.0),
    "deepspeed": Traits(gradient_bytes=2, update_bytes=4, traffic=1.6, layer_host_ms=2.2),
    "nanotron": Traits(
        gradient_bytes=4, logit_bytes=12, balances_stages=True, overlaps_data=True, traffic=1.6, layer_host_ms=3.0
    ),
}

# Words in a trainer's name, the most telling first.
_KINSHIP = {
    "shardsmith": "native",
    "deepspeed": "deepspeed",
    "neox": "deepspeed",
    "megatron": "megatron",
    "flagscale": "megatron",
    "nemo": "megatron",
    "torchtitan": "fsdp",
    "composer": "fsdp",
}


def kin_of(trainer: str) -> str:
    """The entry of `TRAITS` for a trainer's name."""
    name = trainer.lower()
    words = _KINSHIP | {known: known for known in TRAITS}
    return next((kin for word, kin in words.items() if word in name), "default")
