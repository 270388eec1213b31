"""Every trainer and dialect, by name."""

from shardsmith.config.settings import AnyConfig, Config
from shardsmith.planner.hardware import Hardware
from shardsmith.planner.setting import Setting
from shardsmith.trainers.command.trainer import AnyCommand
from shardsmith.trainers.common.trainer import Dialect, Trainer
from shardsmith.trainers.deepspeed.dialect import DEEPSPEED_JSON
from shardsmith.trainers.deepspeed.trainer import DeepSpeed
from shardsmith.trainers.flagscale.dialect import FLAGSCALE_TREE
from shardsmith.trainers.megatron.dialect import MEGATRON_SCRIPT
from shardsmith.trainers.megatron.trainer import Megatron
from shardsmith.trainers.native.trainer import Native
from shardsmith.trainers.neox.dialect import NEOX_FILES
from shardsmith.trainers.neox.trainer import NeoX
from shardsmith.trainers.torchtitan.dialect import TORCHTITAN_JOB
from shardsmith.trainers.torchtitan.trainer import Torchtitan
from shardsmith.trainers.traits import TRAITS

TRAINERS = {one.kind: one for one in (Native(), DeepSpeed(), Megatron(), NeoX(), Torchtitan(), AnyCommand())}
# A file or a command is in the first that claims it.
DIALECTS = {one.name: one for one in (FLAGSCALE_TREE, NEOX_FILES, DEEPSPEED_JSON, TORCHTITAN_JOB, MEGATRON_SCRIPT)}


def trainer_of(config: AnyConfig) -> Trainer:
    return TRAINERS[config.backend.kind].variant(config)


def dialect_of(config: AnyConfig) -> Dialect | None:
    """That it came in."""
    return DIALECTS.get(config._imported.dialect or "") if config._imported else None


def traits_name(config: AnyConfig) -> str:
    return config.backend.traits or trainer_of(config).traits


def setting_of(config: Config, hardware: Hardware) -> Setting:
    trainer, name = trainer_of(config), traits_name(config)
    return Setting.of(config, hardware, trainer, hardware.traits_of(name, trainer.as_set_up(TRAITS[name])))
