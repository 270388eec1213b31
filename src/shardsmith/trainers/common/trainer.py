"""What Shardsmith needs of a trainer, and of a dialect of config."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardsmith.architecture.holds import Hold, Values, listed
from shardsmith.architecture.rules import TrainerRules, Workload
from shardsmith.architecture.specs import Violation
from shardsmith.config.documents import Document, with_changes
from shardsmith.config.hostfile import Hosts
from shardsmith.config.layout import Layout, spelled
from shardsmith.config.native import Override
from shardsmith.config.secrets import Secrets, refuse_secrets_in, secret_settings, secrets_of
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.planner.traits import Traits
from shardsmith.trainers.common.command import Command
from shardsmith.trainers.common.holding import (
    Checkpoint,
    UnknownPathError,
    freed_sentence,
    layout_in_files,
    unless_listed,
)
from shardsmith.trainers.common.launch import Launch, python_of, script_of
from shardsmith.trainers.common.logs import Step, megatron_step
from shardsmith.trainers.common.offloading import Offloads, implied_offload
from shardsmith.trainers.common.reading import Reading

# What a trainer is offered of the levers that few have, until it says more.
FEW_LEVERS: dict[str, list[Any]] = {
    "recompute": ["none", "selective", "full"],
    "expert_tp": [None],
    "stage_split": [None],
    "offload": ["none"],
}
FULL_PRECISION: dict[str, list[Any]] = {"train.fp8": [None], "optimizer.state_precision": ["fp32"]}


def without(offered: Mapping[str, list[Any]], *keys: str) -> dict[str, list[Any]]:
    """Those keys may then take any value."""
    return {key: values for key, values in offered.items() if key not in keys}


def _without_secret_keys(settings: dict[str, Any]) -> dict[str, Any]:
    return with_changes(settings, dict.fromkeys(secret_settings(settings)))


class Trainer(TrainerRules):
    kind: str  # as in `backend.kind`
    traits = "default"  # the planner's, unless `backend.traits` names others
    is_ours = False
    runs_our_model = True  # and not one of a script's own, of which a config need say nothing
    is_own_launcher = False  # it may start its own processes, on any devices
    takes_options = True  # of `tune.options`
    has_mock_data = True
    reports_reserved = False  # its log's peak is the allocator's, and not the tensors'
    honours: tuple[str, ...] = ()  # of the keys for running that not every trainer has
    batch_remedy = ""  # for a trial that ran another batch
    offered = FEW_LEVERS  # of the layout keys that lack some values
    offered_settings = FULL_PRECISION  # likewise
    why_not: Mapping[str, str] = {}  # by layout key, where only another setting takes its values away
    offloads: Offloads | None = None  # on DeepSpeed's engine

    def variant(self, config: AnyConfig, dialect: "Dialect | None" = None) -> "Trainer":
        """The one that the config's own arguments mean, or that would read it in `dialect`."""
        return self

    def implied(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        """What the `backend.args` and `backend.settings` among these native settings say of FP8, the moments,
        offloading, expert_tp and stage_split, whose defaults would otherwise undo it.
        """
        return implied_offload(stated) if self.takes_options else {}

    def space_values(self, config: AnyConfig) -> Values:
        return super().space_values(config) | (self.offloads.allowed if self.offloads else {})

    def ties(self, config: AnyConfig) -> Iterable[Hold]:
        """The layout keys on which the job's loss, routing or optimizer depends, each at the job's own value."""
        return []

    def find_checkpoint(self, config: AnyConfig) -> Checkpoint | None:
        """The checkpoint that the job would load if it started now."""
        return None

    def checkpoint_of(self, config: AnyConfig, layout: Layout) -> Checkpoint | None:
        """What the job would save in that layout. It is None where there is nothing to say of that."""
        return None

    def own_layout(self, config: AnyConfig) -> Layout:
        """The layout in which the job's own files run it."""
        return Layout(**layout_in_files(config))

    def holds(self, config: AnyConfig) -> list[Hold]:
        holds = [hold for tie in self.ties(config) if (hold := unless_listed(tie, config))]
        with suppress(UnknownPathError):  # which `later_change` reports
            checkpoint = self.find_checkpoint(config)
            if checkpoint and checkpoint.values:
                holds.append(checkpoint.as_hold())
        return holds

    def freed_holds(self, config: AnyConfig) -> list[str]:
        return [sentence for tie in self.ties(config) if (sentence := freed_sentence(tie, config))]

    def later_change(self, config: AnyConfig, layout: Layout) -> list[str]:
        """For a job with no checkpoint yet, says what it would take to leave that layout once it has saved in it."""
        checkpoint = self.checkpoint_of(config, layout)
        if not checkpoint or not checkpoint.values:
            return []
        try:
            if self.find_checkpoint(config):
                return []
        except UnknownPathError as path:
            return [
                f"Only a shell could tell where {path} leads, so no checkpoint was looked for. If the job has one, "
                f"that loads only with its own {listed(checkpoint.values)}. To have it read, put `shardsmith plan --` "
                "in front of the launch line."
            ]
        return [
            f"No checkpoint of the job was found. One that it saves in this layout will load only with the same "
            f"{listed(checkpoint.values)}. {checkpoint.conversion}"
        ]

    def as_set_up(self, usual: Traits) -> Traits:
        """With the choices that the user's own flags make."""
        return usual

    def limits(self) -> list[str]:
        """What the user's own flags ask of a layout."""
        return []

    def key_violations(self, layout: Layout) -> Iterator[Violation]:
        """The rules that need no model."""
        for key, offered in self.offered.items():
            if getattr(layout, key) not in offered:
                yield Violation(
                    key, f"{self.name} has no {key} = {spelled(getattr(layout, key))}{self.why_not.get(key, '')}"
                )
        yield from self.offloads.violations(layout) if self.offloads else ()

    def violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        return self.key_violations(layout)

    def check_settings(self, config: AnyConfig) -> None:
        for key, offered in self.offered_settings.items():
            if config.value(key) not in offered:
                choices = " or ".join(map(spelled, offered))
                remedy = f"Set it to {choices}." if self.runs_our_model else self.how_to_free(key.partition(".")[2])
                raise config.blame(key, f"cannot be told to {self.name} for this job. {remedy}")
        if not self.runs_our_model:  # so the other rules may never be asked
            stated = Layout.of(config)._replace(zero=1 if config.layout.zero is None else config.layout.zero)
            for key, rule in self.key_violations(stated):
                raise config.blame(f"layout.{key}", f"breaks a rule: {rule}. {self.how_to_free(key)}")

    def has_program(self, config: AnyConfig) -> bool:
        return script_of(config).is_file()

    def check_can_start(self, config: AnyConfig) -> None:
        self.check_settings(config)
        for key in ("run.init_from", "optimizer.anneal_steps", "optimizer.decay_start", "data.stages"):
            if hasattr(config, key.partition(".")[0]) and config.value(key):
                raise config.blame(key, f"is for Shardsmith's trainer, and cannot be told to {self.name}.")
        backend = config.backend
        refuse_secrets_in(str(_without_secret_keys(backend.settings)), secrets_of(config), f"The file for {self.name}")
        offer = " Or pass backend.kind=native, for Shardsmith's trainer." * isinstance(config, Config)
        if not backend.entrypoint:
            raise config.blame("backend.entrypoint", f"is needed to run {self.name}. Name its script.{offer}")
        if not self.has_program(config):
            remedy = "Run this in that trainer's folder, or set backend.workdir."
            raise config.blame("backend.entrypoint", f"is not in {Path(backend.workdir).absolute()}. {remedy}{offer}")
        if backend.python and not backend.setup and not shutil.which(python_of(config)):
            raise config.blame("backend.python", "is not a program that can be run.")
        if not self.is_own_launcher:
            config.check_nodes_can_be_reached()

    def check_can_measure(self, config: AnyConfig) -> None:
        if isinstance(config, Config) and config.data.synthetic and not self.has_mock_data:
            raise config.blame("data.synthetic", f"cannot be honoured: {self.name} has no mock data.")

    def launch(self, config: AnyConfig, layout: Layout, folder: Path, is_trial: bool) -> Launch:
        """Writes the files that it needs into `folder`, which is absolute. Ours runs on the launcher's own ranks."""
        raise NotImplementedError

    def read_step(self, line: str) -> Step | None:
        return megatron_step(line)

    def modules_to_preload(self, config: AnyConfig) -> list[str]:
        """If its trials may be forks of a process that has imported them."""
        return []

    def write_optimal(self, best: AnyConfig, layout: Layout, folder: Path) -> Launch | None:
        """What DeepSpeed's tuner would leave, if this trainer's users expect it. Returns the winner's start."""
        return None


@dataclass
class Files:
    """A command's config files, by their kind."""

    layers: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # native, with their origins
    documents: list[Document] = field(default_factory=list)  # foreign
    commands: list[Command] = field(default_factory=list)  # of launch scripts, or after `--`
    logs: dict[str, float | None] = field(default_factory=dict)  # that gave commands, with their seconds per step
    hosts: list[Hosts] = field(default_factory=list)
    dialects: dict["Dialect", str] = field(default_factory=dict)  # each with a file that is in it
    doubts: dict[str, str | None] = field(default_factory=dict)  # about the run.dir that a file sets
    may_run_code: bool = False  # of the trainer that they are for, to find out what they mean


class Dialect:
    name: str
    suffix: str
    kind: str  # of the trainer that reads it
    takes_engine_json = False  # DeepSpeed's may be among its files
    needs_devices = False  # it states the accumulation
    leaves_to_script: tuple[str, ...] = ()  # the starts of native keys that it has no words for
    own_keys: tuple[str, ...] = ()  # that stand in sections with native names

    def claims(self, values: dict[str, Any]) -> bool:
        return False

    def claims_toml(self, values: dict[str, Any]) -> bool:
        return False

    def claims_command(self, command: Command) -> bool:
        return False

    def takes_override(self, override: Override, files: Files) -> bool:
        """One that is not under a native section."""
        return True

    def read(self, files: Files, overrides: list[Override], reading: Reading) -> None:
        raise NotImplementedError

    def write(self, config: AnyConfig, layout: Layout | None, path: Path, secrets: Secrets) -> dict[Path, str]:
        """Return the text of each file, in which `secrets` are left to come from the environment.

        Without a layout the files keep their own, and whatever they ask to search.
        """
        raise NotImplementedError

    def remarks(self, config: AnyConfig, layout: Layout | None) -> Iterable[str]:
        """What to know about the files that `write` gives."""
        return []

    def suffix_for(self, config: AnyConfig) -> str:
        return self.suffix

    def needed_to_read(self, config: AnyConfig) -> dict[str, Any]:
        """The native settings without which what it has written cannot be read back."""
        return {}

    def write_history(self, config: AnyConfig, verdict: list[str], trials: list[tuple[dict[str, Any], Any]]) -> None:
        """A search so far, as this dialect's own tuner would leave it. Each row comes with its journal entry."""

    def given(self, config: AnyConfig) -> tuple[list[str], dict[str, Any]]:
        """Return the flags and the JSON that the user gave for its trainer, if any. The JSON is without secrets."""
        imported = config._imported
        if config.backend.kind == self.kind:
            return config.backend.args, _without_secret_keys(config.backend.settings)
        if imported and imported.kind == self.kind:
            return imported.args, _without_secret_keys(imported.settings)
        return [], {}

    def document(self, config: AnyConfig) -> Any:
        return config._imported.document if config._imported and config._imported.dialect == self.name else None
