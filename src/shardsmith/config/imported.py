"""What a config remembers of the foreign files that it was read from: another trainer's configs, scripts or logs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

NOT_A_GPT = "another kind of model than a decoder-only transformer"  # a reason in `backend.lacking`


class Unhonoured(NamedTuple):
    """A foreign key that Shardsmith's trainer does not follow, with the reason."""

    key: str
    value: Any
    reason: str
    changes_learning: bool  # whether the model would learn something else without it


class Rendezvous(NamedTuple):
    """What a launch line or the environment says of one node's place among several. None is what it leaves open."""

    rank: int | None = None
    nodes: int | None = None
    devices_per_node: int | None = None
    address: str | None = None  # of node 0
    port: int | None = None
    has_endpoint: bool = False  # it has `--rdzv_endpoint`, with which torchrun's nodes need no ranks
    avoids_ssh: bool = False  # it has DeepSpeed's `--no_ssh`, and so is started on each node in spite of its hostfile

    def filled_from(self, other: "Rendezvous") -> "Rendezvous":
        """Return this rendezvous with the other's values for all that it leaves open."""
        stated = {name: value for name, value in self._asdict().items() if value is not self._field_defaults[name]}
        return other._replace(**stated)


@dataclass
class Imported:
    """All that was learnt from another trainer's files, besides the native settings themselves."""

    dialect: str | None = None  # the name of the files' kind of config, such as "flagscale"; None for a hostfile alone
    kind: str | None = None  # the `backend.kind` of the trainer that reads that dialect
    document: Any = None  # what the dialect's module needs to write it back, besides the next two
    args: list[str] = field(default_factory=list)  # Megatron's flags
    settings: dict[str, Any] = field(default_factory=dict)  # the DeepSpeed JSON, or NeoX's files
    engine_origin: str = ""  # the DeepSpeed JSON's file
    start_folder: str | None = "."  # where a script's `cd`s lead. None where only a shell could tell
    rendezvous: Rendezvous = field(default_factory=Rendezvous)  # of the launch line after `--`
    values: dict[str, Any] = field(default_factory=dict)  # what the files say, under dotted native keys
    unhonoured: list[Unhonoured] = field(default_factory=list)
    # Sentences for the user about how the files were read.
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    hints: dict[str, str] = field(default_factory=dict)  # native key: why the files do not give it
    references: dict[tuple[str, str], str] = field(default_factory=dict)  # as in `config.secrets`
    secrets: dict[str, str] = field(default_factory=dict)  # of a script's variables and its launcher, likewise
    measured_seconds: float | None = None  # per step, if the files are a log
    overridden: list[str] = field(default_factory=list)  # the native keys that were set over the files' values
    is_told: bool = False  # the user has been shown the remarks and warnings
    action: str = "run"  # FlagScale's `action`
    runs_best: bool = False  # FlagScale's tuner is asked to train with the best layout
    results_dir: str | None = None  # of DeepSpeed's `autotuning` block
