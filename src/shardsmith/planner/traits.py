"""How trainers differ in what they keep and what they overlap. Bytes are for 16-bit training."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Traits:
    """The defaults are for a trainer that the planner has never seen: mixed precision, in Megatron's manner."""

    gradient_bytes: int = 4  # per parameter, kept between micro batches
    reduced_bytes: int = 2  # per parameter, sent when gradients are summed over ranks
    update_bytes: int = 0  # per parameter of a rank's shard, needed only during the update
    uses_fsdp: bool = False  # the fp32 shard is the weight, and 16-bit weights are gathered from it at every stage
    is_ours: bool = False  # its kernels, and what they keep, are those of `shardsmith.model`
    logit_bytes: float = 6  # per logit of a micro batch; 0 where the loss is computed in chunks
    fuses_gate: bool = False  # SwiGLU keeps three tensors of the MLP's width, and not four
    fuses_accumulation: bool = False  # a weight's gradient is added to its sum by the matmul that computes it
    selects_operators: bool = False  # `selective` repeats every other matmul and all pointwise work, not attention
    splits_experts: bool = True  # where a table of runs does not say: with ep, tp still splits each expert
    balances_stages: bool = False  # by cost, counting the output layer; otherwise by the number of layers
    reduces_whole: bool = False  # ZeRO-1 sums whole gradients on every rank, after the backward pass has ended
    overlaps_data: bool = False  # ZeRO 0 and 1 sum gradients during the last backward pass
    overlaps_tensor: bool = True  # an input's gradient is summed while the weight's is computed
    expert_overlap: float = 0.0  # the share of the experts' matmuls, shared ones too, behind which their tokens travel
    traffic: float = 1.7  # passes over the activations, relative to fully fused kernels
    attention_speed: float = 1.0  # of its fused kernel, relative to the profile's
    rounding_bytes: float = 7.0  # moved per element of an FP8 layer's input, weight and gradient, in both passes
    score_bytes: float = 37.1  # moved per attention score without a fused kernel, forward and backward
    layer_host_ms: float = 2.5  # the host's time to launch one layer's forward and backward pass
    collective_host_ms: float = 0.064  # the same, for each collective inside a layer


FSDP = Traits(uses_fsdp=True, logit_bytes=4, overlaps_data=True, traffic=2.54, layer_host_ms=2.23)
OWN = replace(
    FSDP,
    is_ours=True,
    reduced_bytes=4,
    logit_bytes=0,
    fuses_gate=True,
    balances_stages=True,
    expert_overlap=0.5,
    traffic=1.0,
    layer_host_ms=1.5,
)
