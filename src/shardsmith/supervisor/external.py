"""Runs another trainer, or writes the script that would."""

import logging
import shlex
import sys
from pathlib import Path

from shardsmith.config.layout import Layout, SpaceSettings
from shardsmith.config.native import to_yaml
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.validation import refuse_to_learn_something_else
from shardsmith.files import write_atomically
from shardsmith.launch.clusters import open_launcher, refuse_joining
from shardsmith.launch.programs import PROGRAM_RANK
from shardsmith.locks import hold_folder
from shardsmith.planner.choice import choose_layout, without_outdated_choices
from shardsmith.resolve.devices import find_device
from shardsmith.resolve.resolving import Resolved, ResolvedModel, resolve, with_layout
from shardsmith.trainers.common.launch import script_of
from shardsmith.trainers.common.trainer import Trainer
from shardsmith.trainers.exporting import layout_for, refuse_to_train_otherwise
from shardsmith.trainers.external import ExternalBackend, launch_of
from shardsmith.trainers.loading import tell_of_import
from shardsmith.trainers.megatron.dialect import MEGATRON_SCRIPT
from shardsmith.trainers.registry import trainer_of
from shardsmith.tuner import shapeless

log = logging.getLogger(__name__)


def _layout_of(resolved: Resolved) -> tuple[AnyConfig, Layout]:
    config = without_outdated_choices(resolved.config)
    if isinstance(resolved, ResolvedModel):
        return config, choose_layout(resolved.config, resolved.predictor)
    given = {key: [value] for key, value in config.layout.model_dump(exclude_none=True).items()}
    only_own = config.updated(tune={"space": SpaceSettings(**given)})
    return config, shapeless.own_layout(config, shapeless.search_space(only_own))


def _set_in_vain(config: AnyConfig, trainer: Trainer) -> list[str]:
    keys = ["guard.enabled", "run.on_event", "run.profile_steps", "run.max_restarts"]
    keys += ["model.from_hf"] * bool(isinstance(config, Config) and config.model.pretrained)
    keys += ["data.validation_paths"] * isinstance(config, Config)
    keys += ["train.skip_steps", "run.kill_switch", "run.stop_after_minutes", "run.wandb_project", "run.stop_every"]
    theirs = [*trainer.honours, *(config._imported.values if config._imported else [])]
    return [key for key in keys if config.value(key) and key not in theirs]


def train_external(config: AnyConfig) -> AnyConfig:
    """Returns the config as it ran. The trainer saves and resumes by its own settings."""
    (trainer := trainer_of(config)).check_can_start(config)
    refuse_joining(f"{trainer.name}'s back end")
    tell_of_import(config, None)
    with open_launcher(config.cluster, [PROGRAM_RANK], config.run) as launcher:
        config, layout = _layout_of(resolve(config, launcher))
        config = with_layout(config, layout)
        refuse_to_train_otherwise(config, layout)
        log.info("Training with %s: %s", trainer.name, layout)
        if ours_alone := _set_in_vain(config, trainer):
            log.warning("Only Shardsmith's own trainer honours %s.", ", ".join(ours_alone))
        with hold_folder(folder := Path(config.run.dir), "trainer"):
            ExternalBackend(config, launcher).train(layout, folder, lambda line: log.info("%s", line))
    return config


def write_script(config: AnyConfig) -> Path:
    """Writes what would start the run, and runs nothing."""
    folder = Path(config.run.dir, "dryrun").absolute()
    if trainer_of(config).is_ours:
        refuse_to_learn_something_else(config)
        tell_of_import(config, "Waived")
        write_atomically(folder / "config.yaml", to_yaml(config))
        line = shlex.join([sys.executable, "-m", "shardsmith", "train", str(folder / "config.yaml")])
    else:
        tell_of_import(config, None)
        if not script_of(config).is_file():
            log.warning("The entry point %s is not there.", script_of(config))
        if config.cluster.devices_per_node is None:
            config = config.updated(cluster={"devices_per_node": find_device(config.cluster.device).number})
        if config.cluster.nodes > 1:
            log.info("Run it on every node, with PET_NODE_RANK and PET_MASTER_ADDR set for torchrun.")
        layout = layout_for(config, MEGATRON_SCRIPT)
        line = launch_of(config, layout, folder).line(config)
    write_atomically(script := folder / "run.sh", f"#!/usr/bin/env bash\n{line}\n")
    return script
