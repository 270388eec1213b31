"""Gathers what a set of foreign files says under native keys, with warnings about what cannot be honoured.

"Upstream" is the trainer that the files were written for. There are four ways to set a value, each built on those
before it: `assume` for a default, `state` for what a file says, `put` for either of the two according to whether a
foreign key is set, and `take` for a whole table of `PlainKey`s.

There are four ways to tell the user something. `remark` and `warn` keep a sentence, to be logged as information or as a
warning. `note` and `lack` record a foreign key that Shardsmith's trainer does not follow, and `lack` is for one that
changes what is learned.
"""

import difflib
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from shardsmith.architecture.shape import Shape
from shardsmith.config.families import FAMILIES
from shardsmith.config.fine_tuning import LEFT_TO_OTHERS, is_of_fine_tuning
from shardsmith.config.imported import Imported, Unhonoured
from shardsmith.config.model import ModelSettings
from shardsmith.config.native import COMMAND_LINE
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.trainers.common.keys import Converter, Keys, Unresolved, count

# What happens when a value differs from one that another file has stated. With "equal", that is an error. With "wins"
# the new value is taken, and with "yields" the earlier one is kept, both with a warning.
Precedence = Literal["equal", "wins", "yields"]
# For writing: foreign keys with their values, in named groups, as in {"mlp": {"activation": "swiglu", ...}}. If one
# value of a group has changed, all its keys are written (`writing.changed_groups`).
Groups = dict[str, dict[str, Any]]

_MAX_SUGGESTIONS = 100  # each takes a search of all known keys
_MIN_SIMILARITY = 0.85  # by difflib's ratio, for a key that is passed over to be taken for a slip
_MODEL_PARALLEL_KEYS = ("layout.tp", "layout.pp", "layout.cp")
_OFF_VALUES: tuple[Any, ...] = (False, 0, "0", "0.0", "none", "False", "false", {}, [])
# The family that each of a model's options marks, the most telling option first.
_FAMILIES_WITH_EXPERTS = {
    "mamba_head_dim": "nemotron_h",
    "delta_heads": "qwen3_next",
    "kv_lora_rank": "deepseek_v3",
    "attention_sinks": "gpt_oss",
    "shared_gate": "qwen2_moe",
    "shared_ffn_hidden": "glm4_moe",
    "qk_norm": "qwen3_moe",
    "experts": "mixtral",
}
_DENSE_FAMILIES = {
    "mamba_head_dim": "nemotron_h",
    "delta_heads": "qwen3_5",
    "kv_lora_rank": "deepseek_v3",
    "unrotated_layers": "smollm3",
    "zero_centered_norm": "gemma3",
    "qk_norm": "qwen3",
    "qkv_bias": "qwen2",
}


class PlainKey(NamedTuple):
    """A foreign key that means just what a native one does. Tables of these are keyed by the native key."""

    kind: Converter  # converts its value
    names: str  # its spellings, separated by spaces, with today's first
    default: Any = None

    @property
    def name(self) -> str:
        """Today's spelling of the key."""
        return self.names.split()[0]


class Untold(NamedTuple):
    """Stands in a group of keys for a setting that the trainer cannot be told. Writing that group is refused."""

    key: str  # the native one
    value: Any
    problem: str  # completes the sentence that begins with the key and its value


def untold(key: str, value: Any, problem: str) -> dict[str, Any]:
    """Return a group that is refused with this problem, unless the user's own files already have this value."""
    return {key: Untold(key=key, value=value, problem=problem)}


def plain_values(config: Config, shape: Shape, table: Mapping[str, PlainKey]) -> dict[str, Any]:
    """Return the values to write for a table's native keys, with the model's defaults worked out."""
    values = {}
    for key in table:
        if key.startswith("model."):
            values[key] = getattr(shape, key.removeprefix("model."))
        else:
            values[key] = config.value(key)
    values["model.rotary_base"] = round(shape.rotary_base)  # their parsers take a whole number
    values["data.split"] = ",".join(f"{share:g}" for share in config.data.split)
    return values


def spelled_as(plain: PlainKey, given: Mapping[str, Any], otherwise: str | None = None) -> str:
    """Return the spelling of a key that the user's file has, since that is the one that their version takes."""
    return next((name for name in plain.names.split() if name in given), otherwise or plain.name)


def _data_parallel_size(cluster: Mapping[str, Any], layout: Mapping[str, Any]) -> int | None:
    """Return the dp that the devices in `cluster` leave after the tp, pp and cp in `layout`, if that is known.

    Both mappings have dotted keys. A size that is missing counts as 1, and one that is None is still to be chosen.
    """
    nodes = cluster.get("cluster.nodes") or 1
    devices_per_node = cluster.get("cluster.devices_per_node") or 0
    num_devices = nodes * devices_per_node
    ranks_per_copy = math.prod(layout.get(key, 1) or 0 for key in _MODEL_PARALLEL_KEYS)  # 0 if one is left open
    if not num_devices or not ranks_per_copy or num_devices % ranks_per_copy:
        return None
    return num_devices // ranks_per_copy


def _slip_for(name: str, absent: list[str]) -> str | None:
    """Return the absent key of the same section that `name` differs from by about one letter, if there is one."""
    section, _, leaf = name.rpartition(".")
    if not section:
        return None
    leaves = []
    for other in absent:
        other_section, _, other_leaf = other.rpartition(".")
        if other_section == section and abs(len(other_leaf) - len(leaf)) <= 1:
            leaves.append(other_leaf)
    matches = difflib.get_close_matches(leaf, leaves, n=1, cutoff=_MIN_SIMILARITY)
    return f"{section}.{matches[0]}" if matches else None


class Reading:
    """The native values that a dialect has read so far, and what it has to tell the user about them.

    A value is either stated by a file, or assumed, as a trainer's default is. `later` holds the user's native settings,
    which will override these values. A value that follows from another goes by those overrides.
    """

    def __init__(self, later: Mapping[str, Any]) -> None:
        # By dotted key, as in {"layout.tp": 2}. They are not validated yet.
        self.later = later
        self.imported = Imported(overridden=list(later))
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}  # of the values that a file states; the others are defaults
        self.accumulation: int | None = None  # micro batches per step, where the files state that
        self.plain_words: set[str] = set()  # of a command, in which a `$` is only text

    # Values

    def assume(self, key: str, value: Any, even_none: bool = False) -> None:
        """Set a default for a key that has no value yet. None sets nothing, unless `even_none` asks for it."""
        if value is not None or even_none:
            self.values.setdefault(key, value)

    def state(self, key: str, value: Any, where: str, rank: Precedence = "equal") -> None:
        """Set a value that a file states. If another file has stated a different one, `rank` settles the conflict."""
        if key in self.origins and self.values[key] != value:
            if key not in self.later:
                self._report_conflict(key, value, where, rank)
            if rank != "wins":
                return
        self.values[key] = value
        self.origins[key] = where

    def _report_conflict(self, key: str, value: Any, where: str, rank: Precedence) -> None:
        conflict = f"{self.origins[key]} gives {self.values[key]}, and {where} gives {value}"
        if rank == "equal":
            raise InputError(f"{key} is in conflict: {conflict}. Remove one, or pass {key}=VALUE.")
        winner = value if rank == "wins" else self.values[key]
        self.warn(f"For {key}, {conflict}. As upstream, this goes by {winner}.")

    def put(self, key: str, value: Any, keys: Keys, *names: str, rank: Precedence = "equal") -> None:
        """Set a value that follows from the foreign keys `names`. It is stated if any is set, and otherwise assumed."""
        if value is not None and (name := keys.find(*names)):
            self.state(key, value, keys.where(name), rank)
        else:
            self.assume(key, value)

    def take(self, keys: Keys, table: Mapping[str, PlainKey], rank: Precedence = "equal") -> None:
        """Read each key of a table. A bad value is refused, unless an override stands in for it."""
        for key, plain in table.items():
            names = plain.names.split()
            try:
                value = keys.get(plain.kind, *names, default=plain.default)
                self.put(key, value, keys, *names, rank=rank)
            except InputError:
                if key not in self.later:
                    raise

    def take_if_usable(self, keys: Keys, table: Mapping[str, PlainKey]) -> None:
        """Read a table of keys that nothing else depends on. A key with no usable value is only noted."""
        for key, plain in table.items():
            names = plain.names.split()
            name = keys.find(*names)
            try:
                value = keys.get(plain.kind, *names, default=plain.default)
            except InputError:
                value = None
            is_left_to_a_shell = re.search("[$`]", str(value)) and str(value) not in self.plain_words
            if value and not is_left_to_a_shell:
                self.put(key, value, keys, *names)
            elif name and keys.values[name] != "":
                self.note(keys, name, f"its value cannot be worked out; see {key}")

    def final(self, key: str) -> Any:
        """Return a size as it will stand after the overrides. A faulty override gives None; validation will name it.

        This is only for whole numbers above 0, such as `layout.pp`. A key that nothing sets gives None too.
        """
        if key not in self.later:
            return self.values.get(key)
        try:
            return count(self.later[key])
        except ValueError:
            return None

    def is_for(self, kind: str) -> bool:
        """Return whether the files' own trainer, of this `backend.kind`, is still the one to run."""
        return bool(self.later.get("backend.kind", kind) == kind)

    # What the user is told

    def remark(self, sentence: str) -> None:
        self.imported.remarks.append(sentence)

    def warn(self, sentence: str) -> None:
        self.imported.warnings.append(sentence)

    def note(self, keys: Keys, name: str, reason: str, changes_learning: bool = False) -> None:
        """Record a foreign key that our trainer does not honour."""
        keys.find(name)  # so that it is accounted for
        value = keys.values.get(name)
        shown = None if isinstance(value, Unresolved) else value
        unhonoured = Unhonoured(key=name, value=shown, reason=reason, changes_learning=changes_learning)
        self.imported.unhonoured.append(unhonoured)

    def lack(self, keys: Keys, name: str, reason: str, instead: str = "") -> None:
        """Record an unhonoured key that changes what is learned, unless the user has set the native key `instead`."""
        self.note(keys, name, reason, changes_learning=instead not in self.later)

    def note_all(self, keys: Keys, reasons: Mapping[str, str], changes_learning: bool = False) -> None:
        """Record as unhonoured each key that is switched on and matches one of the patterns in `reasons`."""
        for pattern, reason in reasons.items():
            for name in keys.matching(pattern):
                if keys.values[name] not in _OFF_VALUES:
                    self.note(keys, name, reason, changes_learning)

    def account_for_the_rest(self, keys: Keys, irrelevant: str) -> None:
        """Pass over the keys that match the pattern `irrelevant`, and report every other key that was not asked for.

        Call this last, once every key that the dialect knows has been asked for.
        """
        absent = keys.absent()
        for name in keys.matching(irrelevant)[:_MAX_SUGGESTIONS]:
            if meant := _slip_for(name, absent):  # whole sections are irrelevant, which would hide a slip
                self.warn(f"{keys.origin(name)}: {name} is not read. Did you mean {meant}?")
        unknown = keys.matching(".*")
        for index, name in enumerate(unknown):
            meant = keys.likely_meant(name, unknown) if index < _MAX_SUGGESTIONS else None
            if keys.origin(name) == COMMAND_LINE:
                remedy = f"Did you mean {meant}?" if meant else "Check its name."
                if is_of_fine_tuning(name):
                    remedy = LEFT_TO_OTHERS
                raise keys.blame(name, f"is a setting of neither Shardsmith nor this config's trainer. {remedy}")
            if keys.values[name] is not False:
                guess = f" (did you mean {meant}?)" if meant else ""
                self.lack(keys, name, f"an unknown key in {keys.origin(name)}{guess}, which may change what is learned")

    # The batch

    def _final_sizes(self) -> dict[str, Any]:
        """Return the cluster's sizes and tp, pp and cp as they will stand, for those of them that are set."""
        keys = ("cluster.nodes", "cluster.devices_per_node", *_MODEL_PARALLEL_KEYS)
        return {key: self.final(key) for key in keys if key in self.values or key in self.later}

    def settle_batch(self) -> None:
        """Check `global batch = micro batch x accumulation x dp`, or work out the term that the files leave out.

        Every term is as the files have it, whatever is tried later.
        """
        global_batch = self.values.get("train.global_batch")
        micro_batch = self.values.get("layout.micro_batch")
        dp = _data_parallel_size(cluster=self._final_sizes() | self.values, layout=self.values)
        if not global_batch:
            self._derive_global_batch(micro_batch, dp or self.final("layout.dp"))
        elif micro_batch and self.accumulation:
            self._check_batch(global_batch, micro_batch, self.accumulation)
        elif not micro_batch and dp:
            accumulation = self.accumulation or 1
            num_micro_batches = dp * accumulation
            if global_batch % num_micro_batches == 0:
                self.assume("layout.micro_batch", global_batch // num_micro_batches)
        if self.imported.dialect:
            sizes = self._final_sizes()
            self.assume("layout.dp", _data_parallel_size(cluster=sizes, layout=sizes))

    def _check_batch(self, global_batch: int, micro_batch: int, accumulation: int) -> None:
        """Refuse three terms that fit no dp, or not the files' devices. Where no devices are known, take their dp."""
        implied_dp, remainder = divmod(global_batch, micro_batch * accumulation)
        devices_origin = self.origins.get("cluster.devices_per_node")
        stated_dp = None
        if devices_origin is not None:
            stated_dp = _data_parallel_size(cluster=self.values, layout=self.values)
        if remainder or stated_dp not in (None, implied_dp):
            dp_text = f"dp {stated_dp}, from {devices_origin}" if stated_dp else "any dp"
            product = f"micro batch {micro_batch} x accumulation {accumulation} x {dp_text}"
            raise InputError(f"{self.origins['train.global_batch']}: the batch of {global_batch} is not {product}.")
        is_layout_overridden = any(key in self.later for key in _MODEL_PARALLEL_KEYS)
        if not is_layout_overridden and not self.final("cluster.devices_per_node"):
            self.assume("layout.dp", implied_dp)

    def _derive_global_batch(self, micro_batch: int | None, dp: int | None) -> None:
        """Work out a global batch that the files do not state, or leave a hint for the error that will ask for one."""
        if micro_batch and dp and "train.global_batch" not in self.later:
            accumulation = self.accumulation or 1
            global_batch = micro_batch * accumulation * dp
            self.assume("train.global_batch", global_batch)
            self.remark(
                f"The global batch is {global_batch}: micro batch {micro_batch} x accumulation {accumulation} "
                f"x dp {dp}."
            )
        elif self.imported.dialect and micro_batch:
            self.imported.hints["train.global_batch"] = (
                "The files give only the batch of one device. Say how many devices they were written for, with "
                "cluster.devices_per_node and cluster.nodes, and it follows."
            )
        elif self.imported.dialect:
            self.imported.hints["train.global_batch"] = "The files do not fix one, and tuning never changes it."

    # The layout and the model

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
            wanted_stages = self.final("layout.virtual_stages")
            if wanted_stages is None:  # which leaves both to the planner
                return
            if schedule in ("1f1b", "interleaved"):
                schedule = "interleaved" if wanted_stages > 1 else "1f1b"
        self.assume("layout.schedule", schedule)
        self.assume("layout.virtual_stages", virtual_stages)

    def split_as(self, split: tuple[int, ...], where: str) -> None:
        """Take the files' layers per stage, unless the overrides ask for other stages. Call it after `schedule_as`."""
        virtual_stages = self.final("layout.virtual_stages") or 1
        pp = self.final("layout.pp") or 1
        needs_more_stages = virtual_stages == 1 and self.later.get("layout.schedule") == "interleaved"
        if len(split) == pp * virtual_stages and not needs_more_stages:
            self.state("layout.stage_split", split, where)

    def recompute_in(self, method: str, layers: int) -> None:
        """Take the files' method and number of layers for recomputation, if that will still be `full`."""
        if self.later.get("layout.recompute", self.values["layout.recompute"]) == "full":
            self.assume("layout.recompute_method", method)
            self.assume("layout.recompute_layers", layers)

    def _nearest_family(self) -> str:
        """Return the name of the model family that the options read so far resemble most."""
        has_experts = self.values.get("model.experts")
        if self.values["model.norm"] == "layer" and not has_experts:
            return "gpt2" if self.values["model.positions"] == "learned" else "neox"
        families = _FAMILIES_WITH_EXPERTS if has_experts else _DENSE_FAMILIES
        for option, family in families.items():
            if self.values.get(f"model.{option}"):
                return family
        return "llama"

    def name_family(self) -> None:
        """Name the nearest family, and set each option of its preset, so that the preset adds nothing to the files."""
        family = self._nearest_family()
        self.assume("model.family", family)
        for key in FAMILIES[family].preset:
            default = ModelSettings.model_fields[key].default
            self.assume(f"model.{key}", [] if default == () else default, even_none=True)
