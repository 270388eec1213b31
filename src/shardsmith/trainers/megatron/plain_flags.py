"""The one table of Megatron's plain flags, each of which maps to one native setting.

Reading a script, writing one and reading a log all follow from this table, so a new plain flag is one more `PlainFlag`
in the section that fits it. A section's flags are read and written together, by the module named beside the section.

A section is one `FlagGroup`. A log is one of Megatron's, which prints each argument as a row: see `log.py`.
"""

import math
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from shardsmith.trainers.common.keys import Converter, Keys, count, natural, number, shares, switch, text
from shardsmith.trainers.common.reading import PlainKey, Reading

# The values of `logged_with` that are not the name of a row in a log.
ALWAYS = "(always)"
NEVER = "(never)"
YARN_POSITIONS = "(yarn)"  # position_embedding_type is yarn
WITH_MUON = "(muon)"  # it is the optimizer
WITH_SOPHIA = "(sophiag)"
WITH_STACK = "(stack)"  # the model is a hybrid stack
WITH_DELTA_NET = "(delta net)"  # it may have the gated delta net


class Support(Enum):
    """Which Megatrons take a flag."""

    ALL = auto()
    MEGATRON_LM = auto()  # and not Megatron-DeepSpeed
    ALCF = auto()  # only ALCF's fork of Megatron-DeepSpeed


class PlainFlag(NamedTuple):
    """A flag that means just what one native setting does."""

    # The native setting's dotted key, such as "model.layers".
    setting: str
    parse: Converter
    spellings: str  # separated by spaces, today's first
    default: Any = None  # Megatron's
    deepspeed_name: str | None = None  # the spelling to write for Megatron-DeepSpeed, if that differs
    support: Support = Support.ALL
    # The row that must be set in a log for this flag to be taken from it. None leaves that to the flag's section.
    logged_with: str | None = None
    to_flag: Callable[[Any], Any] | None = None  # turns the setting's value into the flag's; None leaves the flag out

    @property
    def names(self) -> list[str]:
        """All of the flag's spellings."""
        return self.spellings.split()

    @property
    def name(self) -> str:
        """The flag's spelling in today's Megatron-LM."""
        return self.names[0]

    @property
    def field(self) -> str:
        """The last part of the setting's dotted name."""
        return self.setting.rpartition(".")[2]

    def as_plain(self) -> PlainKey:
        """Return the flag in the form that all dialects share."""
        return PlainKey(self.parse, self.spellings, self.default)

    def get(self, keys: Keys) -> Any:
        """Return the flag's parsed value, or Megatron's default if it is not set."""
        return keys.get(self.parse, *self.names, default=self.default)

    def put(self, value: Any, keys: Keys, reading: Reading) -> None:
        """Record the setting's value as coming from this flag."""
        reading.put(self.setting, value, keys, *self.names)

    def value_in(self, source: Any) -> Any:
        """Return the value to write. The source is a `Shape` for a setting of the model, and otherwise a config."""
        is_of_model = self.setting.startswith("model.")
        value = getattr(source, self.field) if is_of_model else source.value(self.setting)
        return self.to_flag(value) if self.to_flag else value


class FlagGroup:
    """Plain flags that apply under the same condition.

    A log prints every argument, also those that have no effect. So the section's rows are taken from a log only if the
    row `logged_with` is set there.
    """

    def __init__(self, *flags: PlainFlag, logged_with: str) -> None:
        self._flags = {flag.setting: flag for flag in flags}
        self.logged_with = logged_with
        self.table = {flag.setting: flag.as_plain() for flag in flags}  # as `Reading.take` wants it

    def __iter__(self) -> Iterator[PlainFlag]:
        return iter(self._flags.values())

    def __getitem__(self, setting: str) -> PlainFlag:
        return self._flags[setting]

    def read(self, keys: Keys, reading: Reading) -> None:
        """Record each flag's setting. Unlike `Reading.take`, this refuses a bad value even if it is overridden."""
        for flag in self:
            flag.put(flag.get(keys), keys, reading)

    def write(self, source: Any, applies: bool = True) -> dict[str, Any]:
        """Return each flag's value in a `Shape` or a config, or None for all if the section does not apply."""
        return {flag.name: flag.value_in(source) if applies else None for flag in self}


def _if_set(value: Any) -> Any:
    return value or None


def _unless_one(factor: float) -> float | None:
    return None if factor == 1 else factor


def _rounded_up(minutes: float | None) -> float | None:
    return math.ceil(minutes) if minutes else minutes


def _with_commas(split: list[float]) -> str:
    return ",".join(f"{share:g}" for share in split)


# reading.py and writing.py
MODEL = FlagGroup(
    PlainFlag("model.layers", count, "num_layers encoder_num_layers"),
    PlainFlag("model.hidden", count, "hidden_size"),
    PlainFlag("model.heads", count, "num_attention_heads"),
    PlainFlag("model.head_dim", count, "kv_channels"),
    PlainFlag("model.norm_eps", number, "norm_epsilon layernorm_epsilon", 1e-5, deepspeed_name="layernorm_epsilon"),
    PlainFlag(
        "model.rotary_base",
        number,
        "rotary_base rotary_position_embeddings_theta rope_theta",
        10000.0,
        deepspeed_name="rotary_position_embeddings_theta",
        to_flag=round,  # Megatron's parser takes a whole number
    ),
    PlainFlag("model.rotary_fraction", number, "rotary_percent", 1.0),
    PlainFlag("model.init_std", number, "init_method_std", 0.02),
    PlainFlag("model.dropout", number, "hidden_dropout", 0.1),
    PlainFlag("model.attention_dropout", number, "attention_dropout", 0.1),
    PlainFlag("model.qk_norm", switch, "qk_layernorm", False, support=Support.MEGATRON_LM),
    PlainFlag("model.attention_gate", switch, "attention_output_gate", False, support=Support.MEGATRON_LM),
    logged_with=ALWAYS,
)
TRAINING = FlagGroup(
    PlainFlag("data.seq_len", count, "seq_length encoder_seq_length"),
    PlainFlag("data.split", shares, "split", [969.0, 30.0, 1.0], to_flag=_with_commas),
    PlainFlag("data.mask_eod_loss", switch, "eod_mask_loss", False),
    PlainFlag("data.synthetic", switch, "mock_data", support=Support.MEGATRON_LM),
    PlainFlag("train.seed", natural, "seed", 1234),
    PlainFlag("train.clip_grad", number, "clip_grad", 1.0),
    PlainFlag("train.loss_scale", number, "initial_loss_scale", 2.0**32),
    PlainFlag("train.loss_scale_window", count, "loss_scale_window", 1000),
    PlainFlag("optimizer.lr", number, "lr"),
    PlainFlag("optimizer.min_lr", number, "min_lr", 0.0),
    PlainFlag("optimizer.eps", number, "adam_eps", 1e-8),
    PlainFlag("optimizer.weight_decay", number, "weight_decay", 0.01),
    PlainFlag("run.save_every", natural, "save_interval", to_flag=_if_set),
    PlainFlag("data.trust_remote_code", switch, "trust_remote_code", to_flag=_if_set),
    logged_with=ALWAYS,
)
BATCH = FlagGroup(  # this flag alone, since a schedule of batches may replace it
    PlainFlag("train.global_batch", count, "global_batch_size"),
    logged_with=ALWAYS,
)
LAYOUT = FlagGroup(
    PlainFlag("layout.micro_batch", count, "micro_batch_size batch_size"),
    PlainFlag("layout.tp", count, "tensor_model_parallel_size model_parallel_size", 1),
    PlainFlag("layout.pp", count, "pipeline_model_parallel_size", 1),
    PlainFlag(
        "layout.cp",
        count,
        "context_parallel_size ds_sequence_parallel_size",
        1,
        deepspeed_name="ds_sequence_parallel_size",
    ),
    PlainFlag(
        "layout.ep",
        count,
        "expert_model_parallel_size moe_expert_parallel_size",
        1,
        deepspeed_name="moe_expert_parallel_size",
    ),
    logged_with=ALWAYS,
)

# operations.py
OPERATIONS = FlagGroup(
    PlainFlag("run.kill_switch", text, "kill_switch_file", support=Support.ALCF),
    PlainFlag("run.stop_every", count, "exit_interval"),
    PlainFlag("run.stop_after_minutes", count, "exit_duration_in_mins", to_flag=_rounded_up),
    PlainFlag("run.wandb_project", text, "wandb_project"),
    PlainFlag("run.wandb_name", text, "wandb_exp_name"),
    PlainFlag("run.wandb_entity", text, "wandb_entity", support=Support.MEGATRON_LM),
    PlainFlag("run.wandb_dir", text, "wandb_save_dir"),
    logged_with=NEVER,
)

# optimizers.py
MUON = FlagGroup(
    PlainFlag("optimizer.momentum", number, "muon_momentum", 0.9),
    PlainFlag("optimizer.nesterov", switch, "muon_nesterov muon_use_nesterov", False),
    PlainFlag("optimizer.ns_steps", count, "muon_num_ns_steps", 5),
    logged_with=WITH_MUON,
)
SOPHIA = FlagGroup(
    PlainFlag("optimizer.rho", number, "sophiag_rho", 0.01, support=Support.ALCF),
    logged_with=WITH_SOPHIA,
)

# schedule.py
WARMUP = FlagGroup(
    PlainFlag("optimizer.warmup_lr", number, "lr_warmup_init", support=Support.MEGATRON_LM, to_flag=_if_set),
    logged_with="lr_warmup_init",
)

# attention.py
LATENT_ATTENTION = FlagGroup(
    PlainFlag("model.kv_lora_rank", count, "kv_lora_rank", 32),
    PlainFlag("model.q_lora_rank", count, "q_lora_rank"),
    PlainFlag("model.rotary_head_dim", count, "qk_pos_emb_head_dim", 64),
    PlainFlag("model.value_head_dim", count, "v_head_dim", 128),
    logged_with="multi_latent_attention",
)

# rotary.py. Latent attention has another flag for YaRN's original positions, and none for its band.
YARN = FlagGroup(
    PlainFlag("model.rotary_scaling.original_positions", count, "yarn_original_max_position_embeddings", 4096),
    PlainFlag("model.rotary_scaling.slow_turns", number, "yarn_beta_slow", 1.0),
    PlainFlag("model.rotary_scaling.fast_turns", number, "yarn_beta_fast", 32.0),
    logged_with=YARN_POSITIONS,
)
LATENT_YARN = FlagGroup(
    PlainFlag("model.rotary_scaling.original_positions", count, "original_max_position_embeddings", 4096),
    logged_with="multi_latent_attention",
)

# experts.py
SHARED_EXPERTS = FlagGroup(
    PlainFlag("model.shared_ffn_hidden", natural, "moe_shared_expert_intermediate_size"),
    PlainFlag("model.shared_gate", switch, "moe_shared_expert_gate"),
    logged_with="num_experts",
)
BALANCE_BIAS = FlagGroup(
    PlainFlag("model.balance_bias", switch, "moe_router_enable_expert_bias", logged_with="num_experts"),
    PlainFlag("model.balance_bias_rate", number, "moe_router_bias_update_rate"),
    logged_with="moe_router_enable_expert_bias",
)
ROUTED_SCALE = FlagGroup(
    PlainFlag("model.routed_scale", number, "moe_router_topk_scaling_factor", to_flag=_unless_one),
    logged_with="num_experts",
)

# model.py
MULTI_TOKEN_PREDICTION = FlagGroup(
    PlainFlag("model.prediction_layers", natural, "mtp_num_layers", support=Support.MEGATRON_LM, logged_with=ALWAYS),
    PlainFlag("model.prediction_loss", number, "mtp_loss_scaling_factor", 0.1),
    logged_with="mtp_num_layers",
)

# hybrids.py
MAMBA = FlagGroup(
    PlainFlag("model.mamba_heads", count, "mamba_num_heads"),
    PlainFlag("model.mamba_head_dim", count, "mamba_head_dim", 64),
    PlainFlag("model.mamba_state_dim", count, "mamba_state_dim", 128),
    PlainFlag("model.mamba_groups", count, "mamba_num_groups", 8),
    logged_with=WITH_STACK,
)
DELTA_NET = FlagGroup(
    PlainFlag("model.delta_heads", count, "linear_num_value_heads", 32),
    PlainFlag("model.delta_key_heads", count, "linear_num_key_heads", 16),
    PlainFlag("model.delta_key_dim", count, "linear_key_head_dim", 128),
    PlainFlag("model.delta_value_dim", count, "linear_value_head_dim", 128),
    PlainFlag("model.delta_conv_kernel", count, "linear_conv_kernel_dim", 4),
    logged_with=WITH_DELTA_NET,
)

SECTIONS = (
    MODEL,
    TRAINING,
    BATCH,
    LAYOUT,
    OPERATIONS,
    MUON,
    SOPHIA,
    WARMUP,
    LATENT_ATTENTION,
    YARN,
    LATENT_YARN,
    SHARED_EXPERTS,
    BALANCE_BIAS,
    ROUTED_SCALE,
    MULTI_TOKEN_PREDICTION,
    MAMBA,
    DELTA_NET,
)


def only_in(support: Support, *sections: FlagGroup) -> list[str]:
    """List the flags of these sections that only such a Megatron takes."""
    return [flag.name for section in sections for flag in section if flag.support is support]


def logged_names(set_rows: set[str]) -> set[str]:
    """Return the spellings of the plain flags to take from a log in which these rows are set."""
    names = set()
    for section in SECTIONS:
        for flag in section:
            condition = flag.logged_with or section.logged_with
            if condition == ALWAYS or condition in set_rows:
                names.update(flag.names)
    return names
