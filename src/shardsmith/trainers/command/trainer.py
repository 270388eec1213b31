"""Runs any program as a trainer. Its arguments are a template, in which a `{tp}` takes the layout's value."""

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
from shardsmith.trainers.common.holding import ForeignCheckpoint
from shardsmith.trainers.common.launch import Launch, python_of, script_of, trial_length
from shardsmith.trainers.common.script_flags import confined_to_trial
from shardsmith.trainers.common.trainer import FEW_LEVERS, FULL_PRECISION, Dialect, ForeignTrainer, Trainer, without
from shardsmith.trainers.deepspeed.checkpoints import find_scripts_checkpoint

# Matches `{tp}`, and not a shell's `${HOME}`.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w.]*)\}")


def _placeholder_values(config: AnyConfig, layout: Layout, folder: Path, is_trial: bool) -> dict[str, Any]:
    """Return the value of every placeholder that a template may have, for one start in `folder`."""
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


def _placeholders_in(config: AnyConfig) -> list[str]:
    """Return the names of the placeholders in `backend.args` and `backend.env`."""
    return _PLACEHOLDER.findall(" ".join([*config.backend.args, *config.backend.env.values()]))


class AnyCommand(ForeignTrainer):
    """The trainer of `backend.kind=command`. A search varies only what the template has a placeholder for."""

    kind = "command"
    name = "your command"
    runs_our_model = False
    is_own_launcher = True

    def variant(self, config: AnyConfig, dialect: Dialect | None = None) -> Trainer:
        """Return a trainer that offers any value for the keys and settings that the template has placeholders for.

        Of the levels of recomputation, a script is taken to know the usual three and those that the user names.
        """
        placeholders = _placeholders_in(config)
        trainer = AnyCommand()
        trainer.offered = without(FEW_LEVERS, *placeholders)
        if "recompute" in placeholders:
            named_levels = [config.layout.recompute, *(config.tune.space.recompute or [])]
            trainer.offered["recompute"] = [*FEW_LEVERS["recompute"], *named_levels]
        settings = [f"{section}.{name}" for section in ("train", "optimizer") for name in placeholders]
        trainer.offered_settings = without(FULL_PRECISION, *settings)
        return trainer

    def space_values(self, config: AnyConfig) -> Values:
        """Return the values to search, which leave out the user's `stage_split`, since it fits only their layout."""
        values: Values = {"stage_split": [None]} if config.layout.stage_split else {}
        return values | super().space_values(config)

    def fixed_keys(self, config: AnyConfig) -> list[str]:
        """Return the layout keys that the template cannot pass on. `{accumulation}` passes on the micro batch."""
        passed_on = {name.replace("accumulation", "micro_batch") for name in _placeholders_in(config)}
        return [key for key in KEYS if key != "dp" and key not in passed_on]

    def find_checkpoint(self, config: AnyConfig) -> ForeignCheckpoint | None:
        """Find the script's checkpoint, if it is DeepSpeed's. It holds only the keys that the template could change."""
        checkpoint = find_scripts_checkpoint(config)
        if checkpoint is None:
            return None
        changeable = set(KEYS) - {*self.fixed_keys(config), "dp"}
        held = {key: values for key, values in checkpoint.values.items() if key in changeable}
        return checkpoint._replace(values=held)

    def later_change(self, config: AnyConfig, layout: Layout) -> list[str]:
        """Warn that a checkpoint which cannot be read here may depend on the sharding that the template varies."""
        sharding = [f"{{{key}}}" for key in ("tp", "pp", "ep", "zero") if key in _placeholders_in(config)]
        if not sharding or self.find_checkpoint(config):
            return []
        return [
            f"Your command's checkpoints cannot be read here, and may depend on {', '.join(sharding)}. If it has one "
            "to resume, keep those at its values with tune.space."
        ]

    def how_to_free(self, key: str) -> str:
        return f"Put {{{key}}} in backend.args."

    def has_program(self, config: AnyConfig) -> bool:
        """Return whether the program is a file, is on the path or beside our Python, or may come with the setup."""
        program = str(config.backend.entrypoint)
        is_installed = shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent)
        return super().has_program(config) or bool(is_installed or config.backend.setup)

    def check_can_start(self, config: AnyConfig) -> None:
        """Refuse, besides the usual, a placeholder that has no value and a searched option that has no placeholder."""
        super().check_can_start(config)
        used = set(_placeholders_in(config))
        known = [*_placeholder_values(config, Layout(), Path(), is_trial=True), *config.tune.options]
        if undefined := used - set(known):
            name = undefined.pop()
            problem = f"has {{{name}}}, which has no value. Did you mean {{{nearest(name, known)}}}?"
            raise config.blame("backend.args", problem)
        if unused := config.tune.options.keys() - used:
            name = unused.pop()
            raise config.blame("tune.options", f"has {name}, and backend.args has no {{{name}}} for it. Add one.")

    def check_can_measure(self, config: AnyConfig) -> None:
        """Refuse a job without a `backend.step_pattern`, since the format of an unknown program's log is not known."""
        if not config.backend.step_pattern:
            raise config.blame("backend.step_pattern", r"is needed to read a step's time, as in 'took ([\d.]+) s'.")

    def launch(self, config: AnyConfig, layout: Layout, folder: Path, is_trial: bool) -> Launch:
        """Fill in the template. No shell sees the words, so a value stays one word."""
        values = _placeholder_values(config, layout, folder, is_trial)

        def fill_in(placeholder: re.Match[str]) -> str:
            name = placeholder[1]
            if name not in values:
                raise config.blame("backend.options", f"has no {name}, which backend.args needs. Set it.")
            value = values[name]
            return str(value).lower() if isinstance(value, bool) else str(value)

        args = config.backend.args
        scratch: list[Path] = []
        if is_trial:
            args, scratch = confined_to_trial(config, folder)
        program = config.backend.entrypoint or ""
        script = script_of(config)
        words = [python_of(config)] if program.endswith(".py") else []
        words.append(str(script) if script.is_file() else program)
        words += [_PLACEHOLDER.sub(fill_in, word) for word in args]
        env = {
            name: _PLACEHOLDER.sub(fill_in, template)
            for name, template in config.backend.env.items()
            if _PLACEHOLDER.search(template)
        }
        return Launch(words=words, env=env, scratch=tuple(scratch), is_on_each_host=config.cluster.launcher != "local")
