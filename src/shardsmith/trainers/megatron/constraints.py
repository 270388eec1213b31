"""What the user's other flags ask of a layout.

A flag that chooses how to train is kept, and narrows the search. One that only refines some layouts is left out of the
others.

`needs_of` gives the conditions of the first kind: `--use-torch-fsdp2` needs ep = 1, so no other ep is searched.
`unsuited_flags` gives the flags of the second kind: `--tp-comm-overlap` is dropped from a layout without sequence
parallelism.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from shardsmith.architecture.rules import Workload
from shardsmith.config.layout import Layout
from shardsmith.trainers.common.flags import spelled
from shardsmith.trainers.megatron.arguments import (
    BATCH_SCHEDULE,
    FSDP_FLAGS,
    Flags,
    fsdp_stage,
    scheduled_batches,
    uses_muon,
    whole_number,
)
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.experts import EXPERT_TP, keeps_odd_expert_tp
from shardsmith.trainers.megatron.precision import (
    MOMENTS,
    OFFLOAD,
    PRECISION_AWARE,
    has_delayed_scaling,
    has_narrow_moments,
)
from shardsmith.trainers.megatron.recomputation import MODULE_LEVELS, job_recompute_level

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_DEFAULT_CONNECTIONS = "8"  # CUDA's
_EXPERT_OVERLAP = "overlap_moe_expert_parallel_comm"
_MICRO_BATCH_GROUP = "microbatch_group_size_per_virtual_pipeline_stage"
# By flag, a pattern of the values with which attention has no context parallelism.
_WITHOUT_CP = {
    "transformer_impl": "local",
    "attention_backend": "unfused",
    "experimental_attention_variant": "(?!gdn|gated_delta_net).*",  # `hybrids.py` has the rules for those two
}


class Need(NamedTuple):
    """A condition that one of the job's flags puts on a layout."""

    flag: str
    key: str  # the layout key most to blame
    words: str  # complete the sentence "FLAG needs ..."
    # Tells whether a layout meets the condition.
    holds: Callable[[Layout, Workload], bool]

    def __str__(self) -> str:
        return f"{spelled(self.flag)} needs {self.words}"


def _fixed(flag: str, key: str, value: int | str) -> Need:
    """Return the need for a layout key to have just this value."""
    return Need(flag=flag, key=key, words=f"{key} = {value}", holds=lambda layout, _: getattr(layout, key) == value)


def _sharding_needs(job_flags: Flags) -> Iterator[Need]:
    """Yield the needs of FSDP, and of the optimizers that depend on how their state is sharded."""
    is_distributed = "use_distributed_optimizer" in job_flags
    if (stage := fsdp_stage(job_flags)) is not None:
        yield from _fsdp_needs(job_flags, stage)
    elif uses_muon(job_flags):  # which has a sharding of its own
        yield _fixed("optimizer", "zero", int(is_distributed))
    elif is_distributed or has_narrow_moments(job_flags):
        for flag in ("fp8_param_gather", "fp4_param_gather", PRECISION_AWARE):
            if flag in job_flags:
                yield _fixed(flag, "zero", 1)


def _fsdp_needs(job_flags: Flags, stage: int) -> Iterator[Need]:
    flag = next(name for name in FSDP_FLAGS if name in job_flags)
    pp = whole_number(job_flags, "pipeline_model_parallel_size", 1)
    yield _fixed(flag, "zero", stage)
    yield Need(flag=flag, key="pp", words=f"pp = {pp}", holds=lambda layout, _: layout.pp in (1, pp))
    if flag == "use_torch_fsdp2":
        yield _fixed(flag, "ep", 1)
    if job_flags.get("ckpt_format") == "torch_dcp":
        yield _fixed("ckpt_format", "tp", 1)


def _optimizer_instance_needs(job_flags: Flags) -> Iterator[Need]:
    """Yield the need of several copies of the distributed optimizer, among which a weight's copies are shared out."""
    flag = "num_distributed_optimizer_instances"
    instances = whole_number(job_flags, flag)

    def holds(layout: Layout, _: Workload) -> bool:
        dense_copies = layout.dp * layout.cp
        expert_copies = layout.expert_ranks // layout.ep
        return layout.zero > 0 and math.gcd(dense_copies, expert_copies) % instances == 0

    if instances > 1:
        words = f"zero above 0, and {instances} to divide dp x cp, and the copies of an expert"
        yield Need(flag=flag, key="dp", words=words, holds=holds)


def _offload_needs(job_flags: Flags) -> Iterator[Need]:
    """Yield the needs of the flags for low precision that limit where the optimizer's state may be kept."""
    if has_narrow_moments(job_flags):  # on the host they are fp32, so a move would change the numbers
        flag = next(name for name in MOMENTS if job_flags.get(name, "fp32") != "fp32")
        yield _fixed(flag, "offload", "optimizer" if OFFLOAD in job_flags else "none")
    if "fp8_param_gather" in job_flags and not has_delayed_scaling(job_flags):
        yield _fixed("fp8_param_gather", "offload", "none")


def _graph_flags(job_flags: Flags) -> list[str]:
    """List the job's flags that capture its layers in CUDA graphs. A graph of the whole step does not count."""
    graph_values = [value for name, value in job_flags.items() if "graph" in name]
    if job_flags.get("cuda_graph_impl") == "none" or "full_iteration" in str(graph_values):
        return []
    return [name for name in ("enable_cuda_graph", "external_cuda_graph", "cuda_graph_impl") if name in job_flags]


def _recompute_needs(job_flags: Flags) -> Iterator[Need]:
    """Yield the needs of CUDA graphs, of overlapping the experts' traffic, and of offloading activations."""
    graphs = _graph_flags(job_flags)
    job_level = job_recompute_level(job_flags)

    def need(flag: str, words: str, holds: Callable[[Layout, Workload], bool]) -> Need:
        return Need(flag=flag, key="recompute", words=words, holds=holds)

    def repeats_no_dropout(layout: Layout, work: Workload) -> bool:
        return layout.recompute in ("none", job_level) or not work.shape.attention_dropout

    def adds_no_modules(layout: Layout, _: Workload) -> bool:
        return layout.recompute == job_level or layout.recompute not in MODULE_LEVELS

    for flag in [*graphs, _EXPERT_OVERLAP]:
        if flag in job_flags and job_flags.get("recompute_granularity") != "full":
            yield need(flag, "recompute other than full", lambda layout, _: layout.recompute != "full")
    for flag in graphs:  # a graph would not repeat dropout's random numbers
        yield need(flag, "no attention dropout, or no new recomputation", repeats_no_dropout)
    for flag in [*graphs, "fine_grained_activation_offloading"]:  # each clashes with some modules
        if flag in job_flags:
            yield need(flag, "no new modules to be recomputed", adds_no_modules)
    if _EXPERT_OVERLAP in job_flags and job_level != "mlp":
        yield need(_EXPERT_OVERLAP, "recompute other than mlp", lambda layout, _: layout.recompute != "mlp")
    if whole_number(job_flags, "cpu_offloading_num_layers"):
        yield _fixed("cpu_offloading_num_layers", "pp", 1)
        yield need("cpu_offloading_num_layers", "no recomputation", lambda layout, _: layout.recompute == "none")


def _expert_needs(job_flags: Flags) -> Iterator[Need]:
    """Yield the needs of the ways in which tokens reach the experts, and of an expert tp that does not divide tp."""
    if _EXPERT_OVERLAP in job_flags:
        yield Need(flag=_EXPERT_OVERLAP, key="ep", words="ep above 1", holds=lambda layout, _: layout.ep > 1)
        yield Need(
            flag=_EXPERT_OVERLAP,
            key="schedule",
            words="a pipeline to be interleaved",
            holds=lambda layout, _: layout.pp == 1 or layout.virtual_stages > 1,
        )
    if job_flags.get("moe_token_dispatcher_type") == "flex":
        yield Need(
            flag="moe_token_dispatcher_type",
            key="ep",
            words="experts on several ranks",
            holds=lambda layout, _: layout.ep * layout.expert_parts > 1,
        )
    expert_tp = whole_number(job_flags, EXPERT_TP)

    def fits_devices(layout: Layout, _: Workload) -> bool:
        expert_mesh = expert_tp * layout.ep * layout.pp
        return not keeps_odd_expert_tp(layout, job_flags) or layout.num_devices % expert_mesh == 0

    if expert_tp and whole_number(job_flags, "tensor_model_parallel_size", 1) % expert_tp:
        yield Need(flag=EXPERT_TP, key="ep", words=f"{expert_tp} x ep x pp to divide the devices", holds=fits_devices)


def _fixed_mesh_needs(job_flags: Flags) -> Iterator[Need]:
    """Yield the needs of the flags with which the job keeps its own mesh, whatever else it is told."""
    flags = sorted(job_flags.keys() & {"use_mp_args_from_checkpoint_args", "enable_hetero", "use_dualpipev"})
    if "use_checkpoint_args" in job_flags and job_flags.get("ckpt_format") == "torch":
        flags.append("use_checkpoint_args")
    for flag in flags:
        for key, axis in (("tp", "tensor"), ("pp", "pipeline"), ("ep", "expert")):
            yield _fixed(flag, key, whole_number(job_flags, f"{axis}_model_parallel_size", 1))
        if not any("virtual" in name for name in job_flags):
            yield _fixed(flag, "virtual_stages", 1)


def _pipeline_needs(job_flags: Flags) -> Iterator[Need]:
    if "no_overlap_p2p_communication" in job_flags:
        yield Need(
            flag="no_overlap_p2p_communication",
            key="pp",
            words="pp above 2 to interleave",
            holds=lambda layout, _: layout.virtual_stages == 1 or layout.pp > 2,
        )


def _context_needs(job_flags: Flags) -> Iterator[Need]:
    """Yield cp = 1 for each flag whose attention has no context parallelism. A job that already uses cp is exempt."""
    if whole_number(job_flags, "context_parallel_size", 1) != 1:
        return
    for flag, pattern in _WITHOUT_CP.items():
        if flag in job_flags and re.fullmatch(pattern, str(job_flags[flag])):
            yield _fixed(flag, "cp", 1)


def _batch_needs(job_flags: Flags) -> Iterator[Need]:
    """Yield the needs of the job's other batches, scheduled or for evaluation, which the ranks must also share out."""
    if common_factor := math.gcd(*scheduled_batches(job_flags)):
        yield Need(
            flag=BATCH_SCHEDULE,
            key="dp",
            words=f"dp x micro_batch to divide {common_factor}",
            holds=lambda layout, _: common_factor % (layout.dp * layout.micro_batch) == 0,
        )
    eval_batch = whole_number(job_flags, "eval_global_batch_size")
    eval_micro_batch = whole_number(job_flags, "eval_micro_batch_size")

    def divides_eval_batch(layout: Layout, work: Workload) -> bool:
        batch = eval_batch or work.global_batch
        micro_batch = eval_micro_batch or layout.micro_batch
        return batch % (layout.dp * micro_batch) == 0

    if eval_batch or eval_micro_batch:
        yield Need(
            flag="eval_global_batch_size" if eval_batch else "eval_micro_batch_size",
            key="dp",
            words="dp x its micro batch to divide its global batch",
            holds=divides_eval_batch,
        )


def needs_of(job_flags: Flags) -> list[Need]:
    """List all the conditions that a job's flags put on a layout."""
    return [
        *_sharding_needs(job_flags),
        *_optimizer_instance_needs(job_flags),
        *_offload_needs(job_flags),
        *_recompute_needs(job_flags),
        *_expert_needs(job_flags),
        *_fixed_mesh_needs(job_flags),
        *_pipeline_needs(job_flags),
        *_context_needs(job_flags),
        *_batch_needs(job_flags),
    ]


def unsuited_flags(job_flags: Flags, layout: Layout, global_batch: int) -> list[str]:
    """List those of the job's flags that Megatron would refuse with this layout."""
    is_interleaved = layout.virtual_stages > 1
    is_sharded = layout.zero > 0
    group = whole_number(job_flags, _MICRO_BATCH_GROUP, 1)
    micro_batches = layout.num_micro_batches(global_batch)
    # Every group of micro batches must fill the pipeline, the last one too.
    groups_fit = layout.pp <= group <= micro_batches and not 0 < micro_batches % group < layout.pp
    has_job_cp = layout.cp == whole_number(job_flags, "context_parallel_size", 1)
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
        _MICRO_BATCH_GROUP: is_interleaved and groups_fit,
        "hierarchical_context_parallel_sizes": has_job_cp,
        "cp_comm_type": has_job_cp or "a2a" not in str(job_flags.get("cp_comm_type")),
    }
    return [name for name, may_stay in suits.items() if name in job_flags and not may_stay]


def needed_environment(job_flags: Flags, layout: Layout, env: Mapping[str, str], edition: Edition) -> dict[str, str]:
    """Return the variables that Megatron needs over `env`.

    Its overlapped tensor parallel traffic relies on one queue to the device, and FSDP's traffic on several.

    `CUDA_DEVICE_MAX_CONNECTIONS` sets the number of those queues. So it is set to 1 for tp or cp, and a value of 1 is
    put back to CUDA's default for FSDP. `env` holds the variables that the job would otherwise have.
    """
    if fsdp_stage(job_flags) is not None:
        return {_CONNECTIONS: _DEFAULT_CONNECTIONS} if env.get(_CONNECTIONS) == "1" else {}
    if layout.tp * layout.cp <= 1 or _EXPERT_OVERLAP in job_flags:
        return {}
    job_tp = whole_number(job_flags, "tensor_model_parallel_size", 1)
    job_cp = whole_number(job_flags, "context_parallel_size", 1)
    is_chosen_by_user = _CONNECTIONS in env and job_tp * job_cp > 1 and not edition.is_deepspeed  # as Blackwell allows
    return {_CONNECTIONS: env[_CONNECTIONS] if is_chosen_by_user else "1"}
