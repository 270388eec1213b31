"""What Megatron's flags say of the traits that the planner would otherwise assume."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardsmith.planner.traits import Traits

# A log's table has rows of these names too.
TRAIT_FLAGS = """overlap_grad_reduce overlap_param_gather tp_comm_overlap grad_reduce_in_bf16 moe_token_dispatcher_type
    overlap_moe_expert_parallel_comm moe_shared_expert_overlap moe_router_force_load_balancing cuda_graph_impl
    enable_cuda_graph"""


def with_flags_choices(usual: Traits, given: Mapping[str, Any]) -> Traits:
    is_narrow = "grad_reduce_in_bf16" in given or given.get("main_grads_dtype") == "bf16"
    is_sharded = bool(given.keys() & {"use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2"})
    behind_shared = 0.1 * ("moe_shared_expert_overlap" in given)
    return replace(
        usual,
        gradient_bytes=2 if is_narrow else 4,
        reduced_bytes=2 if is_narrow else 4,
        overlaps_data=is_sharded or "overlap_grad_reduce" in given,
        overlaps_weights=is_sharded or "overlap_param_gather" in given,
        pipelines_tensor="tp_comm_overlap" in given,
        overlaps_context=given.get("cp_comm_type", "p2p") == "p2p",
        dispatches_once=given.get("moe_token_dispatcher_type") == "flex",
        expert_overlap=usual.expert_overlap if "overlap_moe_expert_parallel_comm" in given else behind_shared,
        uses_graphs=given.get("cuda_graph_impl", "none") != "none" or "enable_cuda_graph" in given,
        routing_skew=0 if "moe_router_force_load_balancing" in given else usual.routing_skew,
    )
