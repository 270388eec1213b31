"""From native settings to Megatron's flags. None and False stand for a flag that must not be there."""

from collections.abc import Sequence
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.huggingface.hub import tokenizer_for_others
from shardsmith.trainers.common.corpus import validation_keys
from shardsmith.trainers.common.fidelity import with_any_vocabulary
from shardsmith.trainers.common.flags import parse_flags
from shardsmith.trainers.common.offloading import changed_offload
from shardsmith.trainers.common.reading import Groups, spelled_as
from shardsmith.trainers.megatron.arguments import BATCH_SCHEDULE, Flags, fsdp_stage, scheduled_batches
from shardsmith.trainers.megatron.constraints import unsuited_flags
from shardsmith.trainers.megatron.documents import document_groups, has_null_tokenizer
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.experts import expert_tp_flags
from shardsmith.trainers.megatron.hybrids import hybrid_groups
from shardsmith.trainers.megatron.model import model_groups
from shardsmith.trainers.megatron.operations import operation_groups, skip_flags
from shardsmith.trainers.megatron.optimizers import optimizer_groups
from shardsmith.trainers.megatron.plain_flags import BATCH, LAYOUT, MODEL, TRAINING, PlainFlag
from shardsmith.trainers.megatron.precision import offload_flags, precision_groups
from shardsmith.trainers.megatron.recomputation import recompute_flags
from shardsmith.trainers.megatron.rotary import rope_scaling_flags
from shardsmith.trainers.megatron.schedule import batch_schedule_for, rampup_in, schedule_flags
from shardsmith.trainers.megatron.stages import Placer

_OTHER_DATA_SOURCES = ("train_data_path", "valid_data_path", "test_data_path", "data_file_list", "data_args_path")


def _plain_change(flag: PlainFlag, value: Any, job_flags: Flags, edition: Edition) -> dict[str, Any]:
    """Return a plain flag in the job's own spelling. Megatron's default is written only if the job has the flag."""
    name = spelled_as(flag.as_plain(), job_flags, flag.deepspeed_name if edition.is_deepspeed else None)
    is_needless = value == flag.default and name not in job_flags
    return {name: None if is_needless else value}


def layout_flags(
    config: Config, layout: Layout, args: Sequence[str], settings: dict[str, Any], edition: Edition
) -> dict[str, Any]:
    """Return the flags for a layout and the batch.

    `args` are the job's flags with the config's other settings, and `settings` are DeepSpeed's JSON.
    """
    job_flags = parse_flags(args)
    shape = Shape.of(with_any_vocabulary(config))
    flags = batch_flags(config, job_flags, edition)
    for flag in LAYOUT:
        flags |= _plain_change(flag, getattr(layout, flag.field), job_flags, edition)
    placement = Placer(job_flags, edition).flags(layout, shape)
    if placement is None:
        raise InputError(f"This Megatron cannot be told the stages of {layout}.")
    flags |= placement
    flags["sequence_parallel"] = layout.sequence_parallel
    flags |= expert_tp_flags(layout, shape, job_flags, edition)
    flags |= recompute_flags(layout, shape, job_flags)
    if not edition.is_deepspeed:
        flags |= offload_flags(layout)
    if "deepspeed" in job_flags:
        flags |= _engine_flags(config, layout, job_flags, settings)
    elif fsdp_stage(job_flags) is None:
        flags["use_distributed_optimizer"] = layout.zero > 0
    return flags | dict.fromkeys(unsuited_flags(job_flags, layout, config.train.global_batch))


def _engine_flags(config: Config, layout: Layout, job_flags: Flags, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the layout's flags for a job that runs on DeepSpeed's engine.

    `--no-pipeline-parallel` chooses DeepSpeed's plain engine over its pipeline engine, which Megatron-DeepSpeed
    otherwise uses even for a single stage. `settings` are DeepSpeed's JSON.
    """
    is_full = layout.recompute == "full"
    has_experts = bool(config.model.experts)
    needs_plain_engine = layout.zero >= 2 or layout.cp > 1 or config.model.positions == "rotary" or has_experts
    flags = {
        "zero_stage": layout.zero,
        "no_pipeline_parallel": layout.pp == 1 and (needs_plain_engine or "no_pipeline_parallel" in job_flags),
        "enable_zbh1_pipeline": layout.schedule == "zero_bubble",
        "checkpoint_activations": is_full,
        "checkpoint_num_layers": layout.recompute_layers if is_full else None,
        "deepspeed_activation_checkpointing": is_full and "deepspeed_activation_checkpointing" in job_flags,
        "recompute_granularity": "selective" if layout.recompute == "selective" else None,
        "create_moe_param_group": (has_experts and layout.zero > 0) or "create_moe_param_group" in job_flags,
    }
    if (is_offloaded := changed_offload(config, layout, settings)) is not None:
        flags["cpu_optimizer"] = is_offloaded
    return flags


def batch_flags(config: Config, job_flags: Flags, edition: Edition) -> dict[str, Any]:
    """Return the flags for the global batch: `--global-batch-size`, or else `--step-batch-size-schedule`.

    Megatron refuses the two together, since the schedule's last batch is the global one. There are no changes if the
    job's own schedule already ends in the config's batch, and the config asks for no other ramp-up.
    """
    train = config.train
    job_rampup = rampup_in(job_flags.get(BATCH_SCHEDULE), config.data.seq_len)
    if scheduled_batches(job_flags)[-1:] == [train.global_batch] and train.rampup_batch in (None, job_rampup):
        return {}
    flag = BATCH["train.global_batch"]
    if schedule := batch_schedule_for(config, job_flags, edition):
        return {flag.name: None, BATCH_SCHEDULE: schedule}
    return _plain_change(flag, train.global_batch, job_flags, edition) | {BATCH_SCHEDULE: None}


def setting_groups(config: Config, args: Sequence[str], edition: Edition, script: str | None) -> Groups:
    """Return the flags for all settings but the layout and the batch, in groups that change together.

    `script` is the one that the flags are for, if the job names one.
    """
    job_flags = parse_flags(args)
    shape = Shape.of(config)
    groups = _plain_groups(config, shape, job_flags, edition)
    if config.data.paths or config.data.synthetic:
        groups["paths"] = _path_flags(config)
    groups |= document_groups(config, job_flags, edition)
    groups["precision"] = {name: config.train.precision == name for name in ("fp16", "bf16")}
    groups |= operation_groups(config, job_flags, edition)
    groups |= optimizer_groups(config)
    groups["skips"] = skip_flags(config)
    groups["rotary scaling"] = rope_scaling_flags(config.model.rotary_scaling, edition)
    groups |= precision_groups(config, job_flags, edition)
    groups["validation"] = validation_keys(config)
    groups |= model_groups(shape, job_flags, edition)
    groups |= hybrid_groups(shape, job_flags, edition, script)
    added_tokens = edition.null_tokens if has_null_tokenizer(config, job_flags) else 0
    groups["vocabulary"] = {"vocab_size": shape.vocab - added_tokens}
    keeps_job_tokenizer = "tokenizer_type" in job_flags and config.data.tokenizer == "bytes"  # only our default
    if not keeps_job_tokenizer:
        groups["tokenizer"] = _tokenizer_flags(config, edition)
    groups["schedule"] = schedule_flags(config, job_flags, edition)
    return groups


def _plain_groups(config: Config, shape: Shape, job_flags: Flags, edition: Edition) -> Groups:
    """Return the plain flags that any job may have, each in a group of its own."""
    # By setting, a value to write in place of the config's. None leaves the flag out.
    exceptions: dict[str, Any] = {}
    if shape.head_dim * shape.heads == shape.hidden:
        exceptions["model.head_dim"] = None
    if shape.kv_lora_rank:  # with which --qk-layernorm means the latent norms
        exceptions |= {"model.head_dim": None, "model.qk_norm": True}
    if config.train.precision != "fp16":
        exceptions |= {"train.loss_scale": None, "train.loss_scale_window": None}

    groups = {}
    for section, source in ((MODEL, shape), (TRAINING, config)):
        for flag in section:
            value = exceptions.get(flag.setting, flag.value_in(source))
            groups[flag.setting] = _plain_change(flag, value, job_flags, edition)
    return groups


def _path_flags(config: Config) -> dict[str, Any]:
    """Return `--data-path`, with a weight before each path if there are weights, in place of any other source."""
    data = config.data
    flags: dict[str, Any] = dict.fromkeys([*_OTHER_DATA_SOURCES, "data_path"])
    if not data.synthetic:
        weighted = [word for pair in zip(data.weights or [], data.paths, strict=False) for word in pair]
        flags["data_path"] = weighted or data.paths
    return flags


def _tokenizer_flags(config: Config, edition: Edition) -> dict[str, Any]:
    data = config.data
    if data.merge_file:
        return {
            "tokenizer_type": "GPT2BPETokenizer",
            "tokenizer_model": None,
            "vocab_file": data.tokenizer,
            "merge_file": data.merge_file,
        }
    if data.tokenizer == "bytes":
        return {"tokenizer_type": "NullTokenizer", "tokenizer_model": None}
    return {
        "tokenizer_type": "HFTokenizer" if edition.is_deepspeed else "HuggingFaceTokenizer",
        "tokenizer_model": tokenizer_for_others(data.tokenizer),
    }
