"""What a set of foreign files says, gathered under native keys."""

import contextlib
import difflib
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from shardsmith.architecture.shape import Shape
from shardsmith.config.families import FAMILIES
from shardsmith.config.imported import Imported, Unhonoured
from shardsmith.config.model import ModelSettings
from shardsmith.config.native import COMMAND_LINE
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.trainers.common.keys import Keys, Kind, Unresolved, count

Rank = Literal["equal", "wins", "yields"]  # of a value, against one that another file has stated
Groups = dict[str, dict[str, Any]]  # for writing: foreign keys with their values, in sets that change together
_MAX_SUGGESTIONS = 100  # each takes a search of all known keys
_SPLITS = ("layout.tp", "layout.pp", "layout.cp")
# An option that marks a family, the most telling first.
_WITH_EXPERTS = {"kv_lora_rank": "deepseek_v3", "attention_sinks": "gpt_oss", "shared_gate": "qwen2_moe"}
_WITH_EXPERTS |= {"shared_ffn_hidden": "glm4_moe", "qk_norm": "qwen3_moe", "experts": "mixtral"}
_WITHOUT_EXPERTS = {"kv_lora_rank": "deepseek_v3", "unrotated_layers": "smollm3", "zero_centered_norm": "gemma3"}
_WITHOUT_EXPERTS |= {"qk_norm": "qwen3", "qkv_bias": "qwen2"}


class Plain(NamedTuple):
    """A foreign key that means just what a native one does."""

    kind: Kind
    names: str  # its spellings, today's first
    default: Any = None

    @property
    def name(self) -> str:
        return self.names.split()[0]


class Untold(NamedTuple):
    """Stands in a group of keys for a setting that the trainer cannot be told. Writing that group is refused."""

    key: str  # the native one
    value: Any
    problem: str  # completes the sentence that begins with the key and its value


def untold(key: str, value: Any, problem: str) -> dict[str, Any]:
    """Return a group that is refused with this problem, unless the user's own files already have this value."""
    return {key: Untold(key, value, problem)}


def plain_values(config: Config, shape: Shape, table: Mapping[str, Plain]) -> dict[str, Any]:
    """To write under a table's keys, with the model's defaults worked out."""
    values = {key: getattr(shape, key[6:]) if key.startswith("model.") else config.value(key) for key in table}
    values["model.rotary_base"] = round(shape.rotary_base)  # their parsers take a whole number
    return values | {"data.split": ",".join(f"{share:g}" for share in config.data.split)}


def spelled_as(plain: Plain, given: Mapping[str, Any], otherwise: str | None = None) -> str:
    """The user's own spelling, since that is the one that their version takes."""
    return next((name for name in plain.names.split() if name in given), otherwise or plain.name)


class Reading:
    """`later` holds the native settings, which will override these. A value that follows from another goes by them."""

    def __init__(self, later: Mapping[str, Any]) -> None:
        self.later, self.imported = later, Imported(overridden=list(later))
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}  # of the values that a file states; the others are defaults
        self.accumulation: int | None = None
        self.plain_words: set[str] = set()  # of a command, in which a `$` is only text

    def assume(self, key: str, value: Any, even_none: bool = False) -> None:
        if value is not None or even_none:
            self.values.setdefault(key, value)

    def state(self, key: str, value: Any, where: str, rank: Rank = "equal") -> None:
        if key in self.origins and self.values[key] != value:
            first, second = f"{self.origins[key]} gives {self.values[key]}", f"{where} gives {value}"
            if rank == "equal" and key not in self.later:
                raise InputError(f"{key} is in conflict: {first}, and {second}. Remove one, or pass {key}=VALUE.")
            winner = value if rank == "wins" else self.values[key]
            if key not in self.later:
                self.warn(f"For {key}, {first}, and {second}. As upstream, this goes by {winner}.")
            if rank != "wins":
                return
        self.values[key], self.origins[key] = value, where

    def put(self, key: str, value: Any, keys: Keys, *names: str, rank: Rank = "equal") -> None:
        """Stated if any of the keys that it follows from is set, and otherwise a default."""
        if value is not None and (name := keys.find(*names)):
            self.state(key, value, keys.where(name), rank)
        else:
            self.assume(key, value)

    def take(self, keys: Keys, table: Mapping[str, Plain], rank: Rank = "equal") -> None:
        for key, (kind, names, default) in table.items():
            with contextlib.suppress(*[InputError] * (key in self.later)):  # an override stands in for a bad value
                self.put(key, keys.get(kind, *names.split(), default=default), keys, *names.split(), rank=rank)

    def take_if_usable(self, keys: Keys, table: Mapping[str, Plain]) -> None:
        """For keys that nothing else depends on: one with no usable value is only noted."""
        for key, (kind, names, default) in table.items():
            name = keys.find(*names.split())
            try:
                value = keys.get(kind, *names.split(), default=default)
            except InputError:
                value = None
            if value and (str(value) in self.plain_words or not re.search("[$`]", str(value))):
                self.put(key, value, keys, *names.split())
            elif name and keys.values[name] != "":
                self.note(keys, name, f"its value cannot be worked out; see {key}")

    def final(self, key: str) -> Any:
        """A size, as it will stand. A faulty override is left for validation to name."""
        if key in self.later:
            with contextlib.suppress(ValueError):
                return count(self.later[key])
            return None
        return self.values.get(key)

    def remark(self, sentence: str) -> None:
        self.imported.remarks.append(sentence)

    def warn(self, sentence: str) -> None:
        self.imported.warnings.append(sentence)

    def note(self, keys: Keys, name: str, reason: str, changes_learning: bool = False) -> None:
        """A key that our trainer does not honour."""
        keys.find(name)
        value = keys.values.get(name)
        shown = None if isinstance(value, Unresolved) else value
        self.imported.unhonoured.append(Unhonoured(name, shown, reason, changes_learning))

    def lack(self, keys: Keys, name: str, reason: str, instead: str = "") -> None:
        """One that would change what it learns, unless the user has set the native key `instead`."""
        self.note(keys, name, reason, changes_learning=instead not in self.later)

    def note_all(self, keys: Keys, reasons: Mapping[str, str], changes_learning: bool = False) -> None:
        """By pattern, of the keys that are switched on."""
        for pattern, reason in reasons.items():
            for name in keys.matching(pattern):
                if keys.values[name] not in (False, 0, "0", "0.0", "none", "False", "false", {}, []):
                    self.note(keys, name, reason, changes_learning)

    def account_for_the_rest(self, keys: Keys, irrelevant: str) -> None:
        wanted = keys.absent()
        for name in keys.matching(irrelevant)[:_MAX_SUGGESTIONS]:  # whole sections are, and so would hide a slip
            section, _, leaf = name.rpartition(".")
            alike = [one for one in wanted if one.rpartition(".")[0] == section and abs(len(one) - len(name)) < 2]
            if section and (
                near := difflib.get_close_matches(leaf, [one[len(section) + 1 :] for one in alike], 1, 0.85)
            ):
                self.warn(f"{keys.origin(name)}: {name} is not read. Did you mean {section}.{near[0]}?")
        for number, name in enumerate(unknown := keys.matching(".*")):
            meant = keys.likely_meant(name, unknown) if number < _MAX_SUGGESTIONS else None
            if keys.origin(name) == COMMAND_LINE:
                remedy = f"Did you mean {meant}?" if meant else "Check its name."
                raise keys.blame(name, f"is a setting of neither Shardsmith nor this config's trainer. {remedy}")
            if keys.values[name] is not False:
                guess = f" (did you mean {meant}?)" if meant else ""
                self.lack(keys, name, f"an unknown key in {keys.origin(name)}{guess}, which may change what is learned")

    def _data_ranks(self, sizes: Mapping[str, Any], splits: Mapping[str, Any]) -> int | None:
        devices = (sizes.get("cluster.nodes") or 1) * (sizes.get("cluster.devices_per_node") or 0)
        inner = math.prod(splits.get(key, 1) or 0 for key in _SPLITS)
        return devices // inner if devices and inner and devices % inner == 0 else None

    @property
    def _finals(self) -> dict[str, Any]:
        keys = ("cluster.nodes", "cluster.devices_per_node", *_SPLITS)
        return {key: self.final(key) for key in keys if key in self.values or key in self.later}

    def settle_batch(self) -> None:
        """Global batch = micro batch x accumulation x dp, all as the files have them, whatever is tried later."""
        batch, micro, passes = (
            self.values.get("train.global_batch"),
            self.values.get("layout.micro_batch"),
            self.accumulation,
        )
        dp = self._data_ranks(self._finals | self.values, self.values)
        if batch and micro and passes:
            own = self._data_ranks(self.values, self.values) if "cluster.devices_per_node" in self.origins else None
            if batch % (micro * passes) or own not in (None, batch // (micro * passes)):
                ranks = f" x dp {own}, from {self.origins['cluster.devices_per_node']}" if own else " x any dp"
                product = f"micro batch {micro} x accumulation {passes}{ranks}"
                raise InputError(f"{self.origins['train.global_batch']}: the batch of {batch} is not {product}.")
            if not any(key in self.later for key in _SPLITS) and not self.final("cluster.devices_per_node"):
                self.assume("layout.dp", batch // (micro * passes))
        elif batch and not micro and dp and batch % (dp * (passes or 1)) == 0:
            self.assume("layout.micro_batch", batch // (dp * (passes or 1)))
        elif not batch and micro and (dp := dp or self.final("layout.dp")) and "train.global_batch" not in self.later:
            self.assume("train.global_batch", batch := micro * (passes or 1) * dp)
            self.remark(f"The global batch is {batch}: micro batch {micro} x accumulation {passes or 1} x dp {dp}.")
        elif not batch and self.imported.dialect:
            self.imported.hints["train.global_batch"] = (
                "The files give only the batch of one device. Say how many devices they were written for, with "
                "cluster.devices_per_node and cluster.nodes, and it follows."
                if micro
                else "The files do not fix one, and tuning never changes it."
            )
        if self.imported.dialect:
            self.assume("layout.dp", self._data_ranks(self._finals, self._finals))

    def schedule_as(self, schedule: str, virtual_stages: int) -> None:
        """Take the files' pipeline schedule and stages. Where the user overrides one, the other follows it."""
        if self.final("layout.pp") == 1:
            schedule = "1f1b"
            virtual_stages = 1
        if "layout.schedule" in self.later:
            if self.later["layout.schedule"] in ("interleaved", schedule) and schedule != "1f1b":
                self.assume("layout.virtual_stages", virtual_stages)
            return
        if "layout.virtual_stages" in self.later:
            if (wanted := self.final("layout.virtual_stages")) is None:  # which leaves both to the planner
                return
            if schedule in ("1f1b", "interleaved"):
                schedule = "interleaved" if wanted > 1 else "1f1b"
        self.assume("layout.schedule", schedule)
        self.assume("layout.virtual_stages", virtual_stages)

    def split_as(self, split: tuple[int, ...], where: str) -> None:
        """After the schedule. It is dropped if the native settings ask for other stages."""
        virtual = self.final("layout.virtual_stages") or 1
        needs_more = virtual == 1 and self.later.get("layout.schedule") == "interleaved"
        if len(split) == (self.final("layout.pp") or 1) * virtual and not needs_more:
            self.state("layout.stage_split", split, where)

    def is_for(self, kind: str) -> bool:
        """Whether the files' own trainer is still the one to run."""
        return bool(self.later.get("backend.kind", kind) == kind)

    def recompute_in(self, method: str, layers: int) -> None:
        if self.later.get("layout.recompute", self.values["layout.recompute"]) == "full":
            self.assume("layout.recompute_method", method)
            self.assume("layout.recompute_layers", layers)

    def name_family(self) -> None:
        """The nearest preset, each of whose options is then set, so that it adds nothing to the files."""
        values = self.values
        marks = _WITH_EXPERTS if values.get("model.experts") else _WITHOUT_EXPERTS
        family = next((name for key, name in marks.items() if values.get(f"model.{key}")), "llama")
        if values["model.norm"] == "layer" and not values.get("model.experts"):
            family = "gpt2" if values["model.positions"] == "learned" else "neox"
        self.assume("model.family", family)
        for key in FAMILIES[family].preset:
            default = ModelSettings.model_fields[key].default
            self.assume(f"model.{key}", [] if default == () else default, even_none=True)
