"""The layouts that can load a checkpoint of Megatron's."""

from pathlib import Path
from typing import Any

from shardsmith.architecture.holds import Values, held_at_current_values
from shardsmith.architecture.stages import split_by_count
from shardsmith.config.layout import Layout, divisors
from shardsmith.config.settings import AnyConfig
from shardsmith.trainers.common.holding import ForeignCheckpoint, checkpoint_path, layout_in_files
from shardsmith.trainers.common.keys import natural
from shardsmith.trainers.common.pickles import distributed_entries, fields_of, read_pickle
from shardsmith.trainers.deepspeed import checkpoints as deepspeed
from shardsmith.trainers.megatron.arguments import Flags, as_keys, fsdp_stage
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.experts import DEEPSPEED_EXPERT_TP, EXPERT_TP
from shardsmith.trainers.megatron.plain_flags import LAYOUT
from shardsmith.trainers.megatron.precision import OFFLOAD
from shardsmith.trainers.megatron.stages import job_split

_TRACKER = "latest_checkpointed_iteration.txt"  # names the step that a job resumes from
_RESHARDABLE = "dist_ckpt_optim_fully_reshardable"
_NO_OPTIMIZER = "--no-load-optim loads the weights alone in any layout, and starts the optimizer afresh."
_TO_RESHARDABLE = (
    "To convert a checkpoint for another tp or pp, resume the job in its own layout with "
    f"--dist-ckpt-optim-fully-reshardable, and let it save once. {_NO_OPTIMIZER}"
)
_TO_DISTRIBUTED = (
    "To convert a checkpoint, run the job once with --ckpt-convert-format torch_dist and --ckpt-convert-save FOLDER. "
    f"From that, {_NO_OPTIMIZER}"
)
_WITH_CONVERTER = "To convert a checkpoint's weights, use the converter in Megatron's tools folder."
_UNIVERSAL_SWITCH = "--universal-checkpoint"


def layout_in(flags: Flags, edition: Edition) -> Layout:
    """Return the layout that Megatron's flags give, as far as its learning and its checkpoints depend on that."""
    keys = as_keys(flags)

    def size(key: str) -> int:
        return keys.get(natural, *LAYOUT[f"layout.{key}"].names, default=1) or 1

    tp = size("tp")
    pp = size("pp")
    has_whole_experts = edition.is_deepspeed and DEEPSPEED_EXPERT_TP not in flags
    expert_tp = keys.get(natural, EXPERT_TP, default=1 if has_whole_experts else tp) or tp
    split = job_split(flags)
    virtual_stages = len(split) // pp if split else 1
    if split and split == split_by_count(sum(split), len(split)):
        split = None
    zero = fsdp_stage(flags)
    if zero is None:
        zero = int("use_distributed_optimizer" in flags)
    return Layout(
        tp=tp,
        pp=pp,
        cp=size("cp"),
        ep=size("ep"),
        micro_batch=size("micro_batch"),
        zero=zero,
        sequence_parallel="sequence_parallel" in flags and tp > 1,
        schedule="interleaved" if virtual_stages > 1 else "1f1b",
        virtual_stages=virtual_stages,
        expert_tp=expert_tp if expert_tp < tp and tp % expert_tp == 0 else None,
        stage_split=split,
        offload="optimizer" if OFFLOAD in flags else "none",
    )


def own_layout(config: AnyConfig, flags: Flags, edition: Edition) -> Layout:
    """Return the layout in which the job's own files run it."""
    stated = layout_in_files(config)
    # The settings that were read from foreign files have their stages worked out for the user's overrides, which may
    # not be the job's own. So only dp and zero are taken from them, and the rest comes from the flags.
    if config._imported and config._imported.dialect:
        stated = {key: value for key, value in stated.items() if key in ("dp", "zero")}
    return layout_in(flags, edition)._replace(**stated)


def _model_keys(layout: Layout, experts: int) -> list[str]:
    """List the layout keys that decide which rank has which weights."""
    keys = ["tp", "pp"]
    if experts:
        keys += ["ep", "expert_tp"]
    if layout.pp > 1:
        keys += ["virtual_stages", "stage_split"]
    if layout.virtual_stages > 1:
        keys.append("schedule")
    return keys


def _saves_optimizer_in_buckets(flags: Flags, layout: Layout) -> bool:
    """Tell whether the optimizer's state is saved as it lies in each rank's buckets, which no other mesh can load."""
    is_sharded = layout.zero > 0 or flags.get("optimizer") == "dist_muon"
    return is_sharded and fsdp_stage(flags) is None and _RESHARDABLE not in flags


def checkpoint_of(
    flags: Flags, layout: Layout, experts: int, edition: Edition, has_optimizer: bool = True
) -> ForeignCheckpoint:
    """Describe what a job with these flags saves in this layout. Without `has_optimizer`, only weights are loaded.

    The result's `values` are those that a layout must have in order to load it, such as `{"tp": [2], "pp": [4]}`.
    `experts` is the model's number of experts, or 0.

    Without DeepSpeed there are three cases. The `torch` format has a file for each rank's weights, so the model must be
    split as before. The same holds for `torch_dist` if the optimizer's state is saved in each rank's buckets. Any other
    checkpoint loads however the model is split, as long as the job has as many optimizers.
    """
    model_keys = _model_keys(layout, experts)
    if "deepspeed" in flags:
        return deepspeed.engine_checkpoint(layout.settings(), [*model_keys, "cp"], _UNIVERSAL_SWITCH, has_optimizer)
    has_optimizer = has_optimizer and "no_save_optim" not in flags
    file_format = flags.get("ckpt_format", "torch_dist" if edition.has_distributed_checkpoints else "torch")
    if file_format == "torch":
        values = held_at_current_values(layout, *model_keys)
        conversion = _TO_DISTRIBUTED if edition.has_distributed_checkpoints else _WITH_CONVERTER
    elif file_format == "torch_dist" and has_optimizer and _saves_optimizer_in_buckets(flags, layout):
        values = held_at_current_values(layout, *model_keys)
        conversion = _TO_RESHARDABLE
    else:
        values = _same_optimizers(layout, experts) if has_optimizer else {}
        conversion = _NO_OPTIMIZER
    if has_optimizer:
        values |= held_at_current_values(layout, "zero", "offload")
        if flags.get("dataloader_type") == "cyclic" and "no_data_sharding" not in flags:
            values |= held_at_current_values(layout, "dp")
            conversion += " With another dp, --dataloader-type cyclic would repeat some samples and skip others."
    return ForeignCheckpoint(values=values, conversion=conversion)


def _same_optimizers(layout: Layout, experts: int) -> Values:
    """Return the values of layout keys with which the job has as many optimizers as in this layout.

    Experts that are spread otherwise than the other weights have an optimizer of their own, which cannot come or go.
    """
    if not experts:
        return {}
    if layout.ep > 1:
        # Any ep above 1 keeps the experts' own optimizer.
        return {"ep": divisors(experts)[1:]}
    if layout.expert_parts < layout.tp:
        return held_at_current_values(layout, "tp", "ep", "expert_tp")
    return {"ep": [1], "expert_tp": [None]}


def find_checkpoint(
    config: AnyConfig, flags: Flags, job_layout: Layout, experts: int, edition: Edition
) -> ForeignCheckpoint | None:
    """Describe the checkpoint that the job would load, if there is one.

    Where its files do not say how it was saved, it is taken to have been with the job's own flags and layout.
    """
    resumes = not flags.keys() & {"finetune", "no_load_optim"}
    # The folder of `--load` comes first. `--pretrained-checkpoint` counts only if that has none, and gives only
    # weights.
    for name, has_optimizer in (("load", resumes), ("pretrained_checkpoint", False)):
        if not isinstance(flags.get(name), str):
            continue
        folder = checkpoint_path(config, flags[name])
        if "universal_checkpoint" in flags and deepspeed.is_universal(folder):
            return ForeignCheckpoint(values={}, conversion="", folder=folder)
        if "deepspeed" in flags and deepspeed.is_saved(folder):
            layout = _layout_saved_by_deepspeed(folder, job_layout, edition) if has_optimizer else job_layout
            return checkpoint_of(flags, layout, experts, edition, has_optimizer)._replace(folder=folder)
        if (folder / _TRACKER).is_file():
            step_folder = _step_folder(folder, flags)
            has_optimizer = has_optimizer and step_folder.name != "release"
            saved_flags, layout = _saved_flags_and_layout(step_folder, flags, job_layout, edition)
            return checkpoint_of(saved_flags, layout, experts, edition, has_optimizer)._replace(folder=folder)
    return None


def _step_folder(folder: Path, flags: Flags) -> Path:
    """Return the folder of the step that the job would load."""
    step = str(flags.get("ckpt_step") or (folder / _TRACKER).read_text(errors="replace").strip())
    return folder / (f"iter_{int(step):07}" if step.isdecimal() else "release")


def _saved_flags_and_layout(
    step_folder: Path, flags: Flags, job_layout: Layout, edition: Edition
) -> tuple[Flags, Layout]:
    """Return the flags and the layout with which a step was saved, or the job's own if its files do not say."""
    args = _saved_args(step_folder)
    saved_flags = _as_flags(args) if args else dict(flags)
    if any(step_folder.glob("mp_rank_*")):
        saved_flags["ckpt_format"] = "torch"
    layout = _saved_layout(args, edition) if args else job_layout
    return saved_flags, layout


def _saved_args(step_folder: Path) -> dict[str, Any]:
    """Return the arguments of the job that saved a checkpoint, from wherever its format keeps them."""
    files = [*step_folder.glob("common.pt"), *sorted(step_folder.glob("mp_rank_*/model_optim_rng.pt"))]
    state = None
    if files:
        state = read_pickle(files[0])
    elif place := distributed_entries(step_folder).get("common_state/shard_0_1"):
        shards = read_pickle(step_folder / place["relative_path"], place["offset"], place["length"])
        state = shards[0] if isinstance(shards, list) and shards else None
    return fields_of(fields_of(state).get("args"))


def _as_flags(args: dict[str, Any]) -> dict[str, Any]:
    """Turn a checkpoint's parsed arguments back into the flags that would give them."""
    flags = {name: value for name, value in args.items() if value is not False and isinstance(value, str | int)}
    if args.get("data_sharding") is False:
        flags["no_data_sharding"] = True
    if _RESHARDABLE not in args and args.get("ckpt_fully_parallel_save"):  # which implies it, in releases that lack it
        flags[_RESHARDABLE] = True
    return flags


def _saved_layout(args: dict[str, Any], edition: Edition) -> Layout:
    return layout_in(_as_flags(args), edition)._replace(dp=args.get("data_parallel_size", 1))


def _layout_saved_by_deepspeed(folder: Path, job_layout: Layout, edition: Edition) -> Layout:
    saved = deepspeed.read_saved(folder)
    if not saved.args:
        return job_layout._replace(**saved.layout)
    return _saved_layout(saved.args, edition)._replace(zero=saved.layout.get("zero", job_layout.zero))
