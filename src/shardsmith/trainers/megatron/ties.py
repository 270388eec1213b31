"""The layout keys on which Megatron's loss, routing or optimizer depends, by the job's flags.

Such a dependence is called a tie. It becomes a `Hold`, which keeps those keys at the job's own values during a search,
so that a faster layout still learns the same. The user lifts it by listing the keys in `tune.space`.
"""

from collections.abc import Iterator

from shardsmith.architecture.holds import Hold, held_at_current_values
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout, divisors
from shardsmith.trainers.common.flags import spelled
from shardsmith.trainers.common.holding import MASKED_MEAN
from shardsmith.trainers.common.keys import Keys, number, several, word
from shardsmith.trainers.deepspeed.ties import EXPERTS
from shardsmith.trainers.megatron.arguments import Flags, as_keys, uses_muon
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.experts import BALANCING, DEEPSPEED_BALANCE_LOSS

# These decide which tokens a router sees at once. With experts, tp always comes with sequence parallelism.
_ROUTER_INPUT_KEYS = ("micro_batch", "tp", "cp")


def ties_of(flags: Flags, job_layout: Layout, shape: Shape, edition: Edition) -> Iterator[Hold]:
    """Yield a hold for each way in which another layout than the job's own would change what it learns."""
    keys = as_keys(flags)
    if shape.experts and edition.is_deepspeed:
        yield from _deepspeed_router_ties(keys, job_layout)
    elif shape.experts:
        yield from _balancing_ties(keys, job_layout)
        yield from _capacity_ties(keys, job_layout)
    yield from _mask_ties(flags, job_layout, edition)
    if uses_muon(flags):
        yield from _muon_ties(flags, job_layout, shape, edition)


def _balancing_ties(keys: Keys, job_layout: Layout) -> Iterator[Hold]:
    """Yield the holds of the ways of balancing experts that look at more than one sequence at a time."""
    methods = keys.get(several(word), BALANCING, default=["aux_loss"])
    weights = dict(zip(methods, keys.get(several(number), "moe_aux_loss_coeff", default=[0]), strict=False))
    if weights.get("aux_loss"):
        yield Hold(
            values=held_at_current_values(job_layout, "micro_batch"),
            cause="Megatron takes its balancing loss, aux_loss, over one micro batch",
            remedy="With --moe-router-load-balancing-type seq_aux_loss, no layout changes it.",
        )
    if weights.get("global_aux_loss"):
        cause = "global_aux_loss weighs each micro batch by the tokens that all ranks have routed so far in the step"
        yield Hold(values=held_at_current_values(job_layout, "micro_batch", "dp"), cause=cause)
    if "sinkhorn" in methods:
        cause = "sinkhorn routes the tokens of one micro batch on one rank together"
        yield Hold(values=held_at_current_values(job_layout, *_ROUTER_INPUT_KEYS), cause=cause)
    scope = keys.get(word, "moe_router_quantile_balancing_estimation_scope", default="micro_batch")
    if "quantile_balancing" in methods and scope == "micro_batch":
        cause = "quantile_balancing takes its quantiles over one micro batch"
        yield Hold(values=held_at_current_values(job_layout, "micro_batch"), cause=cause)


def _capacity_ties(keys: Keys, job_layout: Layout) -> Iterator[Hold]:
    """Yield the holds of a router that drops the tokens beyond a capacity."""
    if keys.get(number, "moe_expert_capacity_factor", default=-1) >= 0:
        cause = "--moe-expert-capacity-factor drops tokens by the load of one micro batch on one rank"
        yield Hold(values=held_at_current_values(job_layout, *_ROUTER_INPUT_KEYS), cause=cause)
    if "moe_expert_rank_capacity_factor" in keys:
        cause = "--moe-expert-rank-capacity-factor limits the tokens that one rank's experts take from a micro batch"
        yield Hold(values=held_at_current_values(job_layout, *_ROUTER_INPUT_KEYS, "ep", "expert_tp"), cause=cause)


def _deepspeed_router_ties(keys: Keys, job_layout: Layout) -> Iterator[Hold]:
    """Yield the hold of DeepSpeed's router, unless that neither drops tokens nor has a balancing loss."""
    drops_tokens = not keys.is_on("disable_moe_token_dropping")
    if not drops_tokens and not keys.get(number, "moe_loss_coeff", default=DEEPSPEED_BALANCE_LOSS):
        return
    held = ["micro_batch", "cp", "sequence_parallel"]
    if job_layout.sequence_parallel:
        held.append("tp")
    yield Hold(values=held_at_current_values(job_layout, *held), cause=EXPERTS)


def _mask_ties(flags: Flags, job_layout: Layout, edition: Edition) -> Iterator[Hold]:
    """Yield the hold of a loss that leaves out some tokens, and is a mean over each micro batch."""
    masking = [name for name in ("eod_mask_loss", "sft") if name in flags]
    if not masking or "calculate_per_token_loss" in flags:
        return
    cause = f"with {spelled(masking[0])}, {MASKED_MEAN}"
    if edition.is_deepspeed:
        yield Hold(values=held_at_current_values(job_layout, "micro_batch"), cause=cause)
    else:
        remedy = "With --calculate-per-token-loss, no layout changes it."
        yield Hold(values=held_at_current_values(job_layout, "micro_batch", "cp"), cause=cause, remedy=remedy)


def _muon_ties(flags: Flags, job_layout: Layout, shape: Shape, edition: Edition) -> Iterator[Hold]:
    """Yield the hold of a Muon for which tp decides what is orthogonalised as one matrix."""
    default_mode = "blockwise" if edition.has_blockwise_muon else "duplicated"
    if flags.get("muon_tp_mode", default_mode) == "blockwise":
        held = ["tp", "expert_tp"] if shape.experts else ["tp"]
        yield Hold(
            values=held_at_current_values(job_layout, *held),
            cause="with --muon-tp-mode blockwise, Muon orthogonalises each rank's part of a matrix by itself",
            remedy="With --muon-tp-mode duplicated, no layout changes it.",
        )
    elif "muon_no_split_qkv" not in flags and shape.kv_heads < shape.heads:
        sizes = divisors(shape.kv_heads) if job_layout.tp <= shape.kv_heads else [job_layout.tp]
        yield Hold(
            values={"tp": sizes}, cause="Muon orthogonalises Q, K and V apart only where tp divides the KV heads"
        )
