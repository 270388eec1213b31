"""The things that a config names, and that plug-ins may add to. `shardsmith.plugins` is the public way to add one."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict

from shardsmith.errors import InputError

Entry = TypeVar("Entry")


class Registry(dict[str, Entry]):
    """Entries by their names. `what` says in words what one is."""

    def __init__(self, what: str, built_in: dict[str, Entry] | None = None, reserved: Iterable[str] = ()) -> None:
        super().__init__(built_in or {})
        self.what = what
        self._reserved = {*self, *reserved}
        self._added_by_this_load: set[str] = set()
        _REGISTRIES.append(self)

    def __missing__(self, name: str) -> Entry:
        raise InputError(
            f"The {self.what} {name!r} is not built in, and no plug-in that has run adds it. List its plug-in in "
            "run.plugins. Commands other than train, tune and rehearse run those only with --trust-remote-code."
        )

    def names(self, has_plugins: bool) -> list[str]:
        """List the built-in entries, and perhaps those that the plug-ins which ran last have added."""
        return [name for name in self if name in self._reserved or (has_plugins and name in self._added_by_this_load)]

    def add(self, name: str, entry: Entry) -> None:
        """Add a plug-in's entry. It replaces one that an earlier config's plug-ins added under that name."""
        if not name.isidentifier():
            raise InputError(f"The {self.what} {name!r} needs a name of letters, digits and underscores.")
        if name in self._reserved or name in self._added_by_this_load:
            raise InputError(f"There is already a {self.what} named {name!r}. Give the plug-in's another name.")
        self._added_by_this_load.add(name)
        self[name] = entry


_REGISTRIES: list[Registry[Any]] = []


def begin_loading() -> None:
    """Note that another config's plug-ins are about to run, which may use the names that earlier ones did."""
    for registry in _REGISTRIES:
        registry._added_by_this_load.clear()


class PluginSettings(BaseModel):
    """The base of a plug-in's own settings. Its fields are typed keys of the config, and unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="strings")  # or infinity would become null


class PartKind(NamedTuple):
    """A mixer or an MLP that `model.layer_types` can name."""

    is_mixer: bool
    settings: type[PluginSettings]
    describe: Callable[[Any, Any], Any]  # from the model's `Shape` and those settings to its `Part`


class LossTerm(NamedTuple):
    """A term that `train.loss_terms` can add to the loss."""

    settings: type[PluginSettings]
    per_token: Callable[[Any, Any, Any], Any]  # from the final hidden states, the labels and those settings


class DataFormat(NamedTuple):
    """A kind of file that holds documents."""

    suffixes: tuple[str, ...]
    gives_ids: bool  # and not text
    source_digest: str  # of its plug-in, so that an edited reader's files are tokenized again
    settings: type[PluginSettings]
    read: Callable[[Path, Any], Iterable[Any]]  # from a file and those settings to its documents


PARTS = Registry[PartKind]("mixer or MLP", reserved=("attention", "gated_delta_net", "mamba2", "mlp", "none"))
# A term's metric is its name with `_loss` added, so it cannot have the name of another loss.
LOSS_TERMS = Registry[LossTerm]("loss term", reserved=("val", "test", "mtp", "balance"))
BUILT_IN_FORMATS = ("text", "jsonl", "parquet", "arrow", "indexed", "tokens")
DATA_FORMATS = Registry[DataFormat]("format of data", reserved=BUILT_IN_FORMATS)
