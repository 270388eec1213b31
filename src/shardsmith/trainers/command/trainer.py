"""Any program, from a template of its arguments."""

import re
import shutil
import sys
from pathlib import Path
from typing import Any

from shardsmith.architecture.holds import Values
from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import nearest
from shardsmith.launch.network import free_port
from shardsmith.trainers.common.holding import Checkpoint
from shardsmith.trainers.common.launch import Launch, python_of, script_of, trial_length
from shardsmith.trainers.common.script_flags import kept_to_the_trial
from shardsmith.trainers.common.trainer import FEW_LEVERS, FULL_PRECISION, Dialect, Trainer, without
from shardsmith.trainers.deepspeed.checkpoints import find_scripts_checkpoint


def _values(config: AnyConfig, layout: Layout, folder: Path, is_trial: bool) -> dict[str, Any]:
    return {
        **layout.settings(),
        "expert_tp": layout.expert_parts,
        "stage_split": ",".join(map(str, layout.stage_split or ())),
        "fp8": config.train.fp8 or "none",
        "state_precision": config.optimizer.state_precision,
        "accumulation": layout.num_micro_batches(config.train.global_batch),
        "global_batch": config.train.global_batch,
        "devices": config.num_devices,
        "nodes": config.cluster.nodes,
        "devices_per_node": config.cluster.devices_per_node,
        "steps": trial_length(config) if is_trial else config.train.steps,
        "dir": folder,
        "port": free_port(),
        "python": python_of(config),
        **config.backend.options,
        **layout.set_options,
    }


_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w.]*)\}")


def _names(config: AnyConfig) -> list[str]:
    return _PLACEHOLDER.findall(" ".join([*config.backend.args, *config.backend.env.values()]))


class AnyCommand(Trainer):
    kind, name = "command", "your command"
    runs_our_model, is_own_launcher = False, True

    def variant(self, config: AnyConfig, dialect: Dialect | None = None) -> Trainer:
        """Of the levels of recomputation, a script is taken to know the usual three and those that the user names."""
        names, narrowed = _names(config), AnyCommand()
        narrowed.offered = without(FEW_LEVERS, *names)
        if "recompute" in names:
            named = [config.layout.recompute, *(config.tune.space.recompute or [])]
            narrowed.offered["recompute"] = [*FEW_LEVERS["recompute"], *named]
        narrowed.offered_settings = without(
            FULL_PRECISION, *(f"{at}.{n}" for at in ("train", "optimizer") for n in names)
        )
        return narrowed

    def space_values(self, config: AnyConfig) -> Values:
        """The user's own split is for their own layout."""
        return ({"stage_split": [None]} if config.layout.stage_split else {}) | super().space_values(config)

    def fixed_keys(self, config: AnyConfig) -> list[str]:
        names = {"dp", *(name.replace("accumulation", "micro_batch") for name in _names(config))}
        return [key for key in KEYS if key not in names]

    def find_checkpoint(self, config: AnyConfig) -> Checkpoint | None:
        """Only DeepSpeed's can be recognised. It holds the keys that the template could change."""
        if (checkpoint := find_scripts_checkpoint(config)) is None:
            return None
        free = set(KEYS) - {*self.fixed_keys(config), "dp"}
        return checkpoint._replace(values={key: values for key, values in checkpoint.values.items() if key in free})

    def later_change(self, config: AnyConfig, layout: Layout) -> list[str]:
        sharding = [f"{{{key}}}" for key in ("tp", "pp", "ep", "zero") if key in _names(config)]
        if not sharding or self.find_checkpoint(config):
            return []
        return [
            f"Your command's checkpoints cannot be read here, and may depend on {', '.join(sharding)}. If it has one "
            "to resume, keep those at its values with tune.space."
        ]

    def how_to_free(self, key: str) -> str:
        return f"Put {{{key}}} in backend.args."

    def has_program(self, config: AnyConfig) -> bool:
        on_path = any(
            shutil.which(str(config.backend.entrypoint), path=at) for at in (None, Path(sys.executable).parent)
        )
        return super().has_program(config) or on_path or bool(config.backend.setup)

    def check_can_start(self, config: AnyConfig) -> None:
        super().check_can_start(config)
        used, known = _names(config), [*_values(config, Layout(), Path(), True), *config.tune.options]
        for name in set(used) - set(known):
            raise config.blame(
                "backend.args", f"has {{{name}}}, which has no value. Did you mean {{{nearest(name, known)}}}?"
            )
        for name in config.tune.options.keys() - set(used):
            raise config.blame("tune.options", f"has {name}, and backend.args has no {{{name}}} for it. Add one.")

    def check_can_measure(self, config: AnyConfig) -> None:
        if not config.backend.step_pattern:
            raise config.blame("backend.step_pattern", r"is needed to read a step's time, as in 'took ([\d.]+) s'.")

    def launch(self, config: AnyConfig, layout: Layout, folder: Path, is_trial: bool) -> Launch:
        """No shell sees the words, so a value stays one word."""
        values, program = _values(config, layout, folder, is_trial), config.backend.entrypoint or ""

        def value(found: re.Match[str]) -> str:
            if found[1] not in values:
                raise config.blame("backend.options", f"has no {found[1]}, which backend.args needs. Set it.")
            return str(one).lower() if isinstance(one := values[found[1]], bool) else str(one)

        args, scratch = kept_to_the_trial(config, folder) if is_trial else (config.backend.args, [])
        start = [str(script_of(config))] if script_of(config).is_file() else [program]
        words = [
            *[python_of(config)] * program.endswith(".py"),
            *start,
            *(_PLACEHOLDER.sub(value, w) for w in args),
        ]
        filled = {
            name: _PLACEHOLDER.sub(value, text)
            for name, text in config.backend.env.items()
            if _PLACEHOLDER.search(text)
        }
        return Launch(words, filled, scratch=tuple(scratch), is_on_each_host=config.cluster.launcher != "local")
