"""Megatron-LM and Megatron-DeepSpeed, also as FlagScale carries them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardsmith.architecture.holds import Hold
from shardsmith.architecture.rules import Violation, Workload
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.validation import with_shape
from shardsmith.errors import InputError
from shardsmith.files import write_atomically
from shardsmith.planner.traits import Traits
from shardsmith.trainers.common.fidelity import check_model, with_any_vocabulary
from shardsmith.trainers.common.flags import as_words, parse_flags, value_of, with_flags
from shardsmith.trainers.common.holding import Checkpoint
from shardsmith.trainers.common.keys import Keys
from shardsmith.trainers.common.launch import DATA_INDICES, TRIAL_SCALE_POWER, Launch, script_of, trial_length
from shardsmith.trainers.common.offloading import Offloads, implied_offload
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.rules import ON_DEEPSPEED, MegatronLike, width_violations
from shardsmith.trainers.common.trainer import Dialect, Trainer, without
from shardsmith.trainers.common.writing import json_text
from shardsmith.trainers.deepspeed.ties import engine_ties
from shardsmith.trainers.deepspeed.trainer import for_trials, swap_folders
from shardsmith.trainers.megatron import checkpoints, tables
from shardsmith.trainers.megatron.constraints import fsdp_stage, needs_of
from shardsmith.trainers.megatron.dialect import MEGATRON_SCRIPT, MegatronScript, with_precision
from shardsmith.trainers.megatron.editions import BUNDLED, MEGATRON_LM, Edition, edition_of
from shardsmith.trainers.megatron.model import read_model
from shardsmith.trainers.megatron.operations import read_operations, takes_kill_switch
from shardsmith.trainers.megatron.precision import OFFLOAD, offered_settings
from shardsmith.trainers.megatron.reading import read_levers
from shardsmith.trainers.megatron.recomputation import BY_MODULE, level_of, modules_for, own_level
from shardsmith.trainers.megatron.schedule import no_lengths
from shardsmith.trainers.megatron.stages import Placer
from shardsmith.trainers.megatron.ties import ties_of
from shardsmith.trainers.megatron.traits import with_flags_choices

# Flags with which it would resume, stop early, upload, or write outside the trial's folder.
_NOT_IN_TRIALS = re.compile(
    r"""save.* | load | finetune | pretrained_checkpoint | ckpt_(convert|pg_tensors_cache)_.*
    | non_persistent_.* | async_save | moe_use_upcycling
    | step_batch_size_schedule | lr_wsd_.* | .*_to_skip | exit_.* | kill_switch_file
    | .*(tensorboard|wandb|mlflow|comet).* | (enable_)?one_logger.* | otel_.* | run_workload_inspector_server
    | enable_ft_package | calc_ft_timeouts | ft_.* | inprocess_.* | adlr_autoresume.*
    | (rl_)?profile.* | (use_)?pytorch_profiler.* | record_memory_history | memory_snapshot_path | trace_dir
    | log_progress | .*_log_dir | config_logger_dir | logits_save_.* | moe_routing_trace_.* | rl_rollout_bank_.*
    | dump_param_to_param_group_map | result_rejected_tracker_filename
    | dataloader_(fast_cache_load|defer_npy_index_mmap) | no_shared_fs""",
    re.VERBOSE,
)
_MOVED_INTO_TRIALS = ("flight_recorder_dump_path", "triton_autotune_record_path")
# With these, the checkpoint says what the model is, so a trial has to load its weights.
_FOR_CHECKPOINT_ARGS = ("load", "pretrained_checkpoint")


def _trial_flags(config: Config, given: dict[str, Any], edition: Edition, folder: Path) -> dict[str, Any]:
    steps = trial_length(config)
    flags = no_lengths() | {name: None for name in given if _NOT_IN_TRIALS.fullmatch(name)}
    flags |= {
        "train_iters": steps,
        "global_batch_size": config.train.global_batch,
        "lr_decay_style": "constant",
        "log_interval": 1,
        "eval_iters": 0,
        "eval_interval": steps,
    }
    flags |= {name: folder / name for name in _MOVED_INTO_TRIALS if name in given}
    flags["data_cache_path"] = folder / DATA_INDICES  # a trial's length is in their names, so it needs its own
    if "object_storage_cache_path" in given:
        flags["object_storage_cache_path"] = folder / DATA_INDICES / "objects"
    if edition.has_one_logger:
        flags["no_one_logger"] = True
    if "use_checkpoint_args" in given:
        flags |= {name: given.get(name) for name in _FOR_CHECKPOINT_ARGS} | {"finetune": True}
    if config.train.precision == "fp16":
        flags["initial_loss_scale"] = min(config.train.loss_scale, 2**TRIAL_SCALE_POWER)
    if config.data.synthetic and config.model.vocab:
        flags |= {name: None for name in given if re.search("tokenizer|(vocab|merge|special_tokens)_file", name)}
        flags |= {"tokenizer_type": "NullTokenizer", "vocab_size": config.model.vocab - edition.null_tokens}
    return flags


class Megatron(MegatronLike):
    """With the user's own flags, which narrow its layouts."""

    kind, name, traits = "megatron", "Megatron-LM", "megatron"
    takes_options, takes_empty_stages = False, True
    honours: tuple[str, ...] = (
        "train.skip_steps",
        "run.kill_switch",
        "run.stop_after_minutes",
        "run.wandb_project",
        "run.stop_every",
    )

    def __init__(
        self, args: Sequence[str] = (), edition: Edition = MEGATRON_LM, config: AnyConfig | None = None
    ) -> None:
        self.given, self.edition = (given := parse_flags(args)), edition
        self._needs, self._placer, self._own_level = needs_of(given), Placer(given, edition), own_level(given)
        levels = ["none", "selective", "full", *(BY_MODULE if edition.has_recompute_modules else [self._own_level])]
        self.offered = {"shard_size": [None], "schedule": ["1f1b", "interleaved"], "recompute": levels}
        self.offered |= {"zero": [0, 1]} if fsdp_stage(given) is None else {}
        self.offered |= {} if edition.has_context_parallel else {"cp": [1]}
        if config:
            if not takes_kill_switch(config, given, edition):
                self.honours = tuple(key for key in self.honours if key != "run.kill_switch")
            self.offered_settings = offered_settings(given, edition, config.optimizer.name)
            is_plain = config.optimizer.name == "adamw" and config.train.precision == "bf16"
            may_offload = OFFLOAD in given or (edition.has_offload and is_plain and fsdp_stage(given) is None)
            is_narrow = config.optimizer.state_precision == "bf16"  # its moments on the host are fp32
            self.offered |= {} if may_offload and not is_narrow else {"offload": ["none"]}
            self.why_not = {"offload": " with bf16 moments"} if may_offload and is_narrow else {}

    def variant(self, config: AnyConfig, dialect: Dialect | None = None) -> Trainer:
        script = dialect if isinstance(dialect, MegatronScript) else MEGATRON_SCRIPT
        args, edition = script.given(config)[0], script.edition(config)
        args = with_precision(config, args, edition)
        return (MegatronDeepSpeed if edition.is_deepspeeds else Megatron)(args, edition, config)

    def implied(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        keys = Keys(parse_flags(as_words(stated.get("backend.args"))), "backend.args", as_flags=True)
        places = (stated.get(f"backend.{key}") for key in ("workdir", "entrypoint"))
        reading = Reading(stated)
        reading.assume("train.precision", stated.get("train.precision", "bf16"))
        read_levers(keys, reading, edition_of("deepspeed" in keys, False, *places))
        if stated.get("layout.recompute") == "selective" and level_of(keys) in BY_MODULE:
            reading.assume("layout.recompute", level_of(keys))
        del reading.values["train.precision"]
        return reading.values | implied_offload(stated)

    def as_set_up(self, usual: Traits) -> Traits:
        return with_flags_choices(usual, self.given) if self.given and usual.by_module else usual

    def limits(self) -> list[str]:
        return [str(need) for need in self._needs]

    def check_can_start(self, config: AnyConfig) -> None:
        super().check_can_start(config)
        flags, _ = MEGATRON_SCRIPT.changes(config := with_any_vocabulary(with_shape(config)), None)
        keys = Keys(parse_flags(with_flags(config.backend.args, flags)), "backend.args", as_flags=True)

        def read_back(reading: Reading) -> None:
            reading.take(keys, {key: plain for key, plain in tables.SETTINGS.items() if key.startswith("model.")})
            read_model(keys, reading, self.edition)
            read_operations(keys, reading)

        check_model(config, self.name, read_back)

    def launch(self, config: AnyConfig, layout: Layout, folder: Path, is_trial: bool) -> Launch:
        config = with_shape(config)
        flags, engine = MEGATRON_SCRIPT.changes(config, layout)
        if engine is not None:
            write_atomically(folder / "ds_config.json", json_text(for_trials(engine, folder) if is_trial else engine))
            flags["deepspeed_config"] = str(folder / "ds_config.json")
        args = with_flags(config.backend.args, flags)
        if is_trial:
            args = with_flags(args, _trial_flags(config, parse_flags(args), self.edition, folder))
        env = MEGATRON_SCRIPT.environment(config, layout, {**os.environ, **config.backend.env})
        root = Path(config.backend.workdir).absolute()
        if (root / "flagscale").is_dir():
            inherited = config.backend.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
            folders = [str(root / name) for name in BUNDLED if (root / name / "megatron").is_dir()]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, str(root), inherited]))
        scratch = swap_folders(config, engine, folder) if engine and is_trial else ()
        return Launch([str(script_of(config)), *args], env, "torchrun", scratch=scratch)

    def mesh_violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        shape = work.shape
        yield from width_violations(self.name, layout, shape, self.edition.copies_kv_heads)
        if layout.expert_parts < layout.tp and not self.edition.has_expert_tp:
            yield Violation("expert_tp", f"this {self.name} has no expert_tp below tp")
        if layout.cp > 1 and shape.seq_len % (2 * layout.cp):
            yield Violation("cp", f"in {self.name}, 2 x cp must divide data.seq_len = {shape.seq_len}")
        # Transformer Engine's default way of passing keys around has neither.
        has_own_way = "cp_comm_type" in self.given and str(self.given.get("context_parallel_size")) == str(layout.cp)
        if layout.cp > 1 and (shape.window or shape.attention_sinks) and not has_own_way:
            yield Violation("cp", f"in {self.name}, windows and sinks go only with your own cp and --cp-comm-type")
        if shape.experts and "disable_bias_linear" not in self.given and shape.attention_out_bias:
            rule = f"{self.name} cannot split experts that have biases; expert_tp = 1 leaves them whole"
            yield from [Violation("tp", rule)] * (layout.expert_parts > 1)

    def stage_violations(self, layout: Layout, shape: Shape) -> Iterator[Violation]:
        if self._placer.flags(layout, shape) is not None:
            return
        if layout.stage_split:
            yield Violation("stage_split", f"this {self.name} has no flags for that split")
        elif layout.virtual_stages > 1:
            counted = ", counting the loss or also the embedding as one" * self.edition.counts_ends
            yield Violation("virtual_stages", f"in {self.name}, the stages must divide the layers{counted}")
        else:
            yield Violation("pp", f"{self.name} cannot spread {shape.layers} layers over these stages")

    def violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        yield from super().violations(layout, work)
        yield from (Violation(need.key, str(need)) for need in self._needs if not need.holds(layout, work))
        if work.shape.experts and layout.tp > 1 and not layout.sequence_parallel and not self.edition.is_deepspeeds:
            yield Violation("sequence_parallel", f"with experts and tp, {self.name} needs it")
        is_new = layout.recompute in BY_MODULE and layout.recompute != self._own_level
        if is_new and not modules_for(layout.recompute, work.shape, self.given):
            yield Violation("recompute", f"{self.name} has no modules to recompute for {layout.recompute} in this job")
        if layout.offload != "none" and not layout.zero and not self.offloads:
            yield Violation("offload", f"in {self.name}, offload needs zero above 0")

    def ties(self, config: AnyConfig) -> Iterator[Hold]:
        config = with_any_vocabulary(with_shape(config))
        args = config.backend.args
        with suppress(InputError):  # a model that it cannot be told can still be planned
            args = with_flags(args, MEGATRON_SCRIPT.changes(config, None)[0])
        own = self.own_layout(config)._replace(**config.layout.model_dump(exclude_none=True))
        yield from ties_of(parse_flags(args), own, Shape.of(config), self.edition)
        yield from engine_ties(config, own, splits_tensors=True)

    def own_layout(self, config: AnyConfig) -> Layout:
        return checkpoints.own_layout(config, self.given, self.edition)

    def find_checkpoint(self, config: AnyConfig) -> Checkpoint | None:
        experts = with_shape(config).model.experts or 0
        return checkpoints.find_checkpoint(config, self.given, self.own_layout(config), experts, self.edition)

    def checkpoint_of(self, config: AnyConfig, layout: Layout) -> Checkpoint:
        return checkpoints.checkpoint_of(self.given, layout, with_shape(config).model.experts or 0, self.edition)


class MegatronDeepSpeed(Megatron):
    name, traits = "Megatron-DeepSpeed", "deepspeed"
    has_mock_data, takes_options, shares_out_tokens = False, True, True

    def __init__(self, args: Sequence[str], edition: Edition, config: AnyConfig) -> None:
        super().__init__(args, edition, config)
        self.offered = without(ON_DEEPSPEED, "expert_tp", "stage_split") | {"zero": [0, 1], "cp": [1]}
        if "deepspeed" in self.given:
            self.offered = without(self.offered, "zero", "cp", "offload") | {"schedule": ["1f1b", "zero_bubble"]}
            self.offloads = Offloads(config)

    def check_can_start(self, config: AnyConfig) -> None:
        super().check_can_start(config)
        if (named := value_of(config.backend.args, "deepspeed_config")) and not config.backend.settings:
            raise InputError(f"--deepspeed_config names {named}, which is not there. Give that file as a config too.")

    def mesh_violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        shape, name = work.shape, self.name
        yield from width_violations(name, layout, shape)
        if layout.expert_parts not in (1, layout.tp):
            yield Violation("expert_tp", f"in {name}, expert_tp is 1 or tp")
        if layout.cp > 1 and (layout.tp * layout.pp > 1 or shape.heads % layout.cp or shape.kv_heads != shape.heads):
            yield Violation("cp", f"in {name}, cp must divide the heads, and goes with no tp, pp or shared KV heads")
        # A job that already does so is for a fork that can.
        is_shown = "deepspeed" not in self.given or str(self.given.get("pipeline_model_parallel_size", 1)) != "1"
        if layout.pp > 1 and shape.positions == "rotary" and not is_shown:
            yield Violation("pp", f"{name}'s pipeline engine fails with rotary positions")

    def violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        yield from super().violations(layout, work)
        if not any(name.startswith("use_flash_attn") for name in self.given):
            for key in ["cp"] * (layout.cp > 1) + ["sequence_parallel"] * layout.sequence_parallel:
                yield Violation(key, f"in {self.name}, {key} needs --use-flash-attn-v2")
        if layout.schedule == "zero_bubble" and (layout.sequence_parallel or layout.recompute == "full"):
            yield Violation("schedule", f"{self.name}'s zero_bubble goes with no sequence_parallel or full recompute")
        if work.shape.experts and layout.zero == 3:
            yield Violation("zero", "DeepSpeed's experts need zero below 3")
