"""How trainers differ in what they keep and what they overlap. Bytes are for 16-bit training."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Traits:
    """The defaults are for a trainer that the planner has never seen: mixed precision, in Megatron's manner."""

    checked_by: str | None = None  # whose published runs these were fitted to
    time_doubt: float = 0.25  # in logarithms: 80% of dense runs on a checked profile lie this near their prediction
    memory_doubt: float = 0.15  # a layout that is predicted this much too large may still fit

    gradient_bytes: float = 4  # per parameter, kept between micro batches
    reduced_bytes: float = 2  # per parameter, sent when gradients are summed over ranks
    update_bytes: int = 0  # per parameter of a rank's shard, needed only during the update
    state_size: float = 1.0  # of the master weights and the moments, relative to their types'
    activation_size: float = 1.0  # of what a layer keeps, relative to the planner's count
    logit_bytes: float = 6  # per logit of a micro batch; 0 where the loss is computed in chunks
    uses_fsdp: bool = False  # the fp32 shard is the weight, and 16-bit weights are gathered from it at every stage
    is_ours: bool = False  # its kernels, and what they keep, are those of `shardsmith.model`
    by_module: bool = False  # they are Transformer Engine's, which recomputes by module and keeps FP8 inputs
    fuses_gate: bool = False  # SwiGLU keeps three tensors of the MLP's width, and not four
    fuses_accumulation: bool = False  # a weight's gradient is added to its sum by the matmul that computes it
    selects_operators: bool = False  # `selective` repeats every other matmul and all pointwise work, not attention
    balances_stages: bool = False  # by cost, counting the output layer; otherwise by the number of layers

    reduces_whole: bool = False  # ZeRO-1 sums whole gradients on every rank, after the backward pass has ended
    overlaps_data: bool = False  # ZeRO 0 and 1 sum gradients during the last backward pass
    overlaps_weights: bool = False  # they gather the updated weights during the first forward pass
    overlaps_tensor: bool = True  # an input's gradient is summed while the weight's is computed
    pipelines_tensor: bool = False  # sequence parallelism's gathers and scatters travel behind their own matmuls
    overlaps_context: bool = False  # keys and values pass round a ring, behind attention
    overlaps_stages: bool = False  # an interleaved pipeline's transfers travel behind the next stage's work

    splits_experts: bool = True  # where a table of runs does not say: with ep, tp still splits each expert
    dispatches_once: bool = False  # a token goes once to each node and rank that has experts for it, as in DeepEP
    expert_overlap: float = 0.0  # the work behind which their tokens travel, in units of the experts' own matmuls
    dispatch_speed: float = 1.23  # of that all-to-all, relative to other collectives
    routing_skew: float = 0.262  # the standard deviation of the experts' loads, over their mean
    grouped_speed: float = 0.738  # of the experts' grouped matmuls, relative to a plain one
    expert_weight_bytes: float = 6.06  # moved per weight of an expert and micro batch, that small matmuls do not hide
    routing_host_ms: float = 2.4  # the host's time to launch a layer's routing and experts
    expert_host_ms: float = 0.0  # more for each of a rank's experts, where it launches their matmuls one by one

    matmul_speed: float = 1.0  # relative to the profile's
    attention_speed: float = 1.0  # of its fused kernel, likewise
    has_cudnn_attention: bool = False
    traffic: float = 1.7  # passes over the activations, relative to fully fused kernels
    compiled_traffic: float = 1.5  # the same, under torch.compile
    logit_traffic: float = 4.0  # passes over the logits' bytes, forward and backward
    accumulation_traffic: float = 1.0  # of adding a micro batch's gradients to their sum, relative to one pass
    rounding_bytes: float = 7.0  # moved per element of an FP8 layer's input, weight and gradient, in both passes
    score_bytes: float = 39.8  # moved per attention score without a fused kernel, forward and backward
    layer_host_ms: float = 2.5  # the host's time to launch one layer's forward and backward pass
    collective_host_ms: float = 0.0955  # the same, for each collective inside a layer
    transfer_host_ms: float = 0.0  # for which the device waits at each transfer between stages
    uses_graphs: bool = False  # CUDA graphs replay most launches
    graphed_host: float = 0.5  # the share of the host's time that they leave

    def scaled(self, factors: Mapping[str, float]) -> "Traits":
        """A habit is given as true or false, in place of a factor."""
        values: dict[str, Any] = {
            key: bool(factor) if isinstance(usual := getattr(self, key), bool) else usual * factor
            for key, factor in factors.items()
        }
        return replace(self, **values)


FSDP = Traits(
    uses_fsdp=True, logit_bytes=4, overlaps_data=True, overlaps_weights=True, traffic=2.54, layer_host_ms=2.23
)
OWN = replace(
    FSDP,
    time_doubt=0.2,
    memory_doubt=0.03,
    is_ours=True,
    reduced_bytes=4,
    logit_bytes=0,
    fuses_gate=True,
    balances_stages=True,
    expert_overlap=0.5,
    has_cudnn_attention=True,
    traffic=1.0,
    compiled_traffic=1.0,
    layer_host_ms=1.5,
    routing_host_ms=1.5,
)
