"""What the user's other flags ask of a layout.

A flag that chooses how to train is kept, and narrows the search. One that only refines some layouts is left out of the
others.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from shardsmith.architecture.rules import Workload
from shardsmith.config.layout import Layout
from shardsmith.trainers.common.flags import spelled
from shardsmith.trainers.megatron.experts import EXPERT_TP, keeps_odd_expert_tp
from shardsmith.trainers.megatron.precision import AWARE, MOMENTS, OFFLOAD, has_delayed_scaling, has_narrow_moments
from shardsmith.trainers.megatron.recomputation import BY_MODULE, own_level

Flags = Mapping[str, Any]

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_FSDP = ("use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2")
_WITHOUT_CP = {"transformer_impl": "local", "attention_backend": "unfused", "experimental_attention_variant": ".*"}
_STRATEGIES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}


class Need(NamedTuple):
    flag: str
    key: str  # the layout key most to blame
    words: str
    holds: Callable[[Layout, Workload], bool]

    def __str__(self) -> str:
        return f"{spelled(self.flag)} needs {self.words}"


def _number(given: Flags, name: str, default: int = 0) -> int:
    return int(value) if (value := str(given.get(name))).isdecimal() else default


def fsdp_stage(given: Flags) -> int | None:
    """The ZeRO stage that either FSDP amounts to."""
    if "use_torch_fsdp2" in given:
        return 2 if "torch_fsdp2_no_reshard_after_forward" in given else 3
    if given.keys() & _FSDP:
        return _STRATEGIES.get(str(given.get("data_parallel_sharding_strategy")), 3)
    return None


def scheduled_batches(given: Flags) -> list[int]:
    """Of `--step-batch-size-schedule "0:768 250B:1536"`."""
    return [int(size) for size in re.findall(r":(\d{1,9})", str(given.get("step_batch_size_schedule")))]


def _as_it_is(flag: str, key: str, value: int | str) -> Need:
    return Need(flag, key, f"{key} = {value}", lambda layout, _: getattr(layout, key) == value)


def _sharding_needs(given: Flags) -> Iterator[Need]:
    pp = _number(given, "pipeline_model_parallel_size", 1)
    if (stage := fsdp_stage(given)) is not None:
        yield _as_it_is(flag := next(name for name in _FSDP if name in given), "zero", stage)
        yield Need(flag, "pp", f"pp = {pp}", lambda layout, _: layout.pp in (1, pp))
        if flag == "use_torch_fsdp2":
            yield _as_it_is(flag, "ep", 1)
        if given.get("ckpt_format") == "torch_dcp":
            yield _as_it_is("ckpt_format", "tp", 1)
    elif str(given.get("optimizer")).endswith("muon"):  # which has a sharding of its own
        yield _as_it_is("optimizer", "zero", int("use_distributed_optimizer" in given))
    else:
        for flag in ("fp8_param_gather", "fp4_param_gather", AWARE):
            if flag in given and ("use_distributed_optimizer" in given or has_narrow_moments(given)):
                yield _as_it_is(flag, "zero", 1)
    if (groups := _number(given, flag := "num_distributed_optimizer_instances")) > 1:
        words = f"zero above 0, and {groups} to divide dp x cp, and the copies of an expert"
        yield Need(
            flag,
            "dp",
            words,
            lambda one, _: one.zero > 0 and math.gcd(one.dp * one.cp, one.expert_ranks // one.ep) % groups == 0,
        )


def _offload_needs(given: Flags) -> Iterator[Need]:
    if has_narrow_moments(given):  # on the host they are fp32, so a move would change the numbers
        flag = next(name for name in MOMENTS if given.get(name, "fp32") != "fp32")
        yield _as_it_is(flag, "offload", "optimizer" if OFFLOAD in given else "none")
    if (flag := "fp8_param_gather") in given and not has_delayed_scaling(given):
        yield _as_it_is(flag, "offload", "none")


def _recompute_needs(given: Flags) -> Iterator[Need]:
    graphs = [name for name in ("enable_cuda_graph", "external_cuda_graph", "cuda_graph_impl") if name in given]
    if given.get("cuda_graph_impl") == "none" or "full_iteration" in str([v for k, v in given.items() if "graph" in k]):
        graphs = []
    for flag in [*graphs, *given.keys() & {"overlap_moe_expert_parallel_comm"}]:
        if given.get("recompute_granularity") != "full":
            yield Need(flag, "recompute", "recompute other than full", lambda one, _: one.recompute != "full")
    own = own_level(given)
    for flag in graphs:  # a graph would not repeat dropout's random numbers
        words = "no attention dropout, or no new recomputation"
        yield Need(
            flag, "recompute", words, lambda one, w: one.recompute in ("none", own) or not w.shape.attention_dropout
        )
    for flag in [*graphs, *given.keys() & {"fine_grained_activation_offloading"}]:  # each clashes with some modules
        words = "no new modules to be recomputed"
        yield Need(flag, "recompute", words, lambda one, _: one.recompute == own or one.recompute not in BY_MODULE)
    if (flag := "overlap_moe_expert_parallel_comm") in given and own != "mlp":
        yield Need(flag, "recompute", "recompute other than mlp", lambda one, _: one.recompute != "mlp")
    if _number(given, flag := "cpu_offloading_num_layers"):
        yield _as_it_is(flag, "pp", 1)
        yield Need(flag, "recompute", "no recomputation", lambda layout, _: layout.recompute == "none")


def _expert_needs(given: Flags) -> Iterator[Need]:
    if (flag := "overlap_moe_expert_parallel_comm") in given:
        yield Need(flag, "ep", "ep above 1", lambda layout, _: layout.ep > 1)
        yield Need(
            flag, "schedule", "a pipeline to be interleaved", lambda one, _: one.pp == 1 or one.virtual_stages > 1
        )
    if given.get(flag := "moe_token_dispatcher_type") == "flex":
        yield Need(flag, "ep", "experts on several ranks", lambda one, _: one.ep * one.expert_parts > 1)
    if (ranks := _number(given, EXPERT_TP)) and _number(given, "tensor_model_parallel_size", 1) % ranks:
        yield Need(
            EXPERT_TP,
            "ep",
            f"{ranks} x ep x pp to divide the devices",
            lambda one, _: not keeps_odd_expert_tp(one, given) or one.num_devices % (ranks * one.ep * one.pp) == 0,
        )


def _placement_needs(given: Flags) -> Iterator[Need]:
    is_tied = "use_checkpoint_args" in given and given.get("ckpt_format") == "torch"
    fixing = [*given.keys() & {"use_mp_args_from_checkpoint_args", "enable_hetero", "use_dualpipev"}]
    for flag in fixing + ["use_checkpoint_args"] * is_tied:
        for key, name in (("tp", "tensor"), ("pp", "pipeline"), ("ep", "expert")):
            yield _as_it_is(flag, key, _number(given, f"{name}_model_parallel_size", 1))
        if not any("virtual" in name for name in given):
            yield _as_it_is(flag, "virtual_stages", 1)
    if (flag := "no_overlap_p2p_communication") in given:
        yield Need(flag, "pp", "pp above 2 to interleave", lambda one, _: one.virtual_stages == 1 or one.pp > 2)
    for flag, kind in _WITHOUT_CP.items():
        if flag in given and re.fullmatch(kind, str(given[flag])) and _number(given, "context_parallel_size", 1) == 1:
            yield _as_it_is(flag, "cp", 1)


def _batch_needs(given: Flags) -> Iterator[Need]:
    if common := math.gcd(*scheduled_batches(given)):
        words = f"dp x micro_batch to divide {common}"
        yield Need("step_batch_size_schedule", "dp", words, lambda one, _: common % (one.dp * one.micro_batch) == 0)
    batch, micro = (_number(given, f"eval_{size}_batch_size") for size in ("global", "micro"))
    if batch or micro:
        yield Need(
            f"eval_{'global' if batch else 'micro'}_batch_size",
            "dp",
            "dp x its micro batch to divide its global batch",
            lambda one, work: (batch or work.global_batch) % (one.dp * (micro or one.micro_batch)) == 0,
        )


def needs_of(given: Flags) -> list[Need]:
    kinds = (_sharding_needs, _offload_needs, _recompute_needs, _expert_needs, _placement_needs, _batch_needs)
    return [need for kind in kinds for need in kind(given)]


def unsuited_flags(given: Flags, layout: Layout, global_batch: int) -> list[str]:
    """Those of the user's that Megatron would refuse with this layout."""
    is_interleaved, is_sharded = layout.virtual_stages > 1, layout.zero > 0
    group, passes = (
        _number(given, "microbatch_group_size_per_virtual_pipeline_stage", 1),
        layout.num_micro_batches(global_batch),
    )
    has_own_cp = layout.cp == _number(given, "context_parallel_size", 1)
    suits = {
        "tp_comm_overlap": layout.sequence_parallel,
        "overlap_param_gather": is_sharded,
        "overlap_param_gather_with_optimizer_step": is_sharded and is_interleaved,
        "distribute_saved_activations": layout.recompute == "full" and layout.tp > 1 and not layout.sequence_parallel,
        "distribute_checkpointed_activations": layout.recompute == "full",
        "defer_embedding_wgrad_compute": layout.pp > 1,
        "enable_zbh1_exact_semantics": layout.schedule == "zero_bubble",
        "no_pipeline_parallel": layout.pp == 1,
        "overlap_p2p_communication_warmup_flush": is_interleaved,
        "microbatch_group_size_per_virtual_pipeline_stage": (
            is_interleaved and layout.pp <= group <= passes and not 0 < passes % group < layout.pp
        ),
        "hierarchical_context_parallel_sizes": has_own_cp,
        "cp_comm_type": has_own_cp or "a2a" not in str(given.get("cp_comm_type")),
    }
    return [name for name, may_stay in suits.items() if name in given and not may_stay]


def needed_environment(given: Flags, layout: Layout, env: Mapping[str, str], is_deepspeeds: bool) -> dict[str, str]:
    """Its overlapped tensor parallel traffic relies on one queue to the device, and FSDP's on several."""
    if fsdp_stage(given) is not None:
        return {CONNECTIONS: "8"} if env.get(CONNECTIONS) == "1" else {}  # which is CUDA's default
    splits = math.prod(_number(given, f"{kind}_parallel_size", 1) for kind in ("tensor_model", "context"))
    is_chosen = CONNECTIONS in env and splits > 1 and not is_deepspeeds  # as a Blackwell allows
    is_needed = layout.tp * layout.cp > 1 and "overlap_moe_expert_parallel_comm" not in given
    return {CONNECTIONS: env[CONNECTIONS] if is_chosen else "1"} if is_needed else {}
