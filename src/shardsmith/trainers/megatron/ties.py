"""The layout keys on which Megatron's loss, routing or optimizer depends, by the job's flags."""

from collections.abc import Iterator

from shardsmith.architecture.holds import Hold, as_they_are
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout, divisors
from shardsmith.trainers.common.flags import spelled
from shardsmith.trainers.common.holding import MASKED_MEAN
from shardsmith.trainers.common.keys import Keys, number, several, word
from shardsmith.trainers.deepspeed.ties import EXPERTS
from shardsmith.trainers.megatron.constraints import Flags
from shardsmith.trainers.megatron.editions import Edition

# These decide which tokens a router sees at once. With experts, tp always comes with sequence parallelism.
_RANKS_TOKENS = ("micro_batch", "tp", "cp")


def ties_of(flags: Flags, own: Layout, shape: Shape, edition: Edition) -> Iterator[Hold]:
    keys = Keys(flags, "backend.args", as_flags=True)
    if shape.experts and edition.is_deepspeeds:
        yield from _deepspeeds_router_ties(keys, own)
    elif shape.experts:
        yield from _balancing_ties(keys, own)
        yield from _capacity_ties(keys, own)
    yield from _mask_ties(flags, own, edition)
    if str(flags.get("optimizer")).endswith("muon"):
        yield from _muon_ties(flags, own, shape, edition)


def _balancing_ties(keys: Keys, own: Layout) -> Iterator[Hold]:
    kinds = keys.get(several(word), "moe_router_load_balancing_type", default=["aux_loss"])
    weights = dict(zip(kinds, keys.get(several(number), "moe_aux_loss_coeff", default=[0]), strict=False))
    if weights.get("aux_loss"):
        yield Hold(
            values=as_they_are(own, "micro_batch"),
            cause="Megatron takes its balancing loss, aux_loss, over one micro batch",
            remedy="With --moe-router-load-balancing-type seq_aux_loss, no layout changes it.",
        )
    if weights.get("global_aux_loss"):
        cause = "global_aux_loss weighs each micro batch by the tokens that all ranks have routed so far in the step"
        yield Hold(as_they_are(own, "micro_batch", "dp"), cause)
    if "sinkhorn" in kinds:
        yield Hold(
            as_they_are(own, *_RANKS_TOKENS), "sinkhorn routes the tokens of one micro batch on one rank together"
        )
    scope = keys.get(word, "moe_router_quantile_balancing_estimation_scope", default="micro_batch")
    if "quantile_balancing" in kinds and scope == "micro_batch":
        yield Hold(as_they_are(own, "micro_batch"), "quantile_balancing takes its quantiles over one micro batch")


def _capacity_ties(keys: Keys, own: Layout) -> Iterator[Hold]:
    if keys.get(number, "moe_expert_capacity_factor", default=-1) >= 0:
        cause = "--moe-expert-capacity-factor drops tokens by the load of one micro batch on one rank"
        yield Hold(as_they_are(own, *_RANKS_TOKENS), cause)
    if "moe_expert_rank_capacity_factor" in keys:
        cause = "--moe-expert-rank-capacity-factor limits the tokens that one rank's experts take from a micro batch"
        yield Hold(as_they_are(own, *_RANKS_TOKENS, "ep", "expert_tp"), cause)


def _deepspeeds_router_ties(keys: Keys, own: Layout) -> Iterator[Hold]:
    if keys.is_on("disable_moe_token_dropping") and not keys.get(number, "moe_loss_coeff", default=0.1):
        return
    held = ["micro_batch", "cp", "sequence_parallel"]
    if own.sequence_parallel:
        held.append("tp")
    yield Hold(as_they_are(own, *held), EXPERTS)


def _mask_ties(flags: Flags, own: Layout, edition: Edition) -> Iterator[Hold]:
    masking = [name for name in ("eod_mask_loss", "sft") if name in flags]
    if not masking or "calculate_per_token_loss" in flags:
        return
    cause = f"with {spelled(masking[0])}, {MASKED_MEAN}"
    if edition.is_deepspeeds:
        yield Hold(as_they_are(own, "micro_batch"), cause)
    else:
        yield Hold(
            as_they_are(own, "micro_batch", "cp"), cause, "With --calculate-per-token-loss, no layout changes it."
        )


def _muon_ties(flags: Flags, own: Layout, shape: Shape, edition: Edition) -> Iterator[Hold]:
    usual_mode = "blockwise" if edition.has_blockwise_muon else "duplicated"
    if flags.get("muon_tp_mode", usual_mode) == "blockwise":
        keys = ["tp", "expert_tp"] if shape.experts else ["tp"]
        yield Hold(
            values=as_they_are(own, *keys),
            cause="with --muon-tp-mode blockwise, Muon orthogonalises each rank's part of a matrix by itself",
            remedy="With --muon-tp-mode duplicated, no layout changes it.",
        )
    elif "muon_no_split_qkv" not in flags and shape.kv_heads < shape.heads:
        sizes = divisors(shape.kv_heads) if own.tp <= shape.kv_heads else [own.tp]
        yield Hold({"tp": sizes}, "Muon orthogonalises Q, K and V apart only where tp divides the KV heads")
