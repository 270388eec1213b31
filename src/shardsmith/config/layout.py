"""The layout keys, each declared once, in `Layout`. The config's sections and the planner's search derive from that."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import Field, create_model

from shardsmith.config import values as kinds

if TYPE_CHECKING:
    from shardsmith.architecture.rules import Workload
    from shardsmith.config.settings import AnyConfig

Allowed = Mapping[str, Sequence[Any]]  # layout key: the only values that it may take


class Key(NamedTuple):
    kind: Any  # of its value in a config
    meaning: str  # for the docs
    # To search: a list, which `tune.space` replaces, or a function that heeds it itself. The mesh's keys have none.
    values: Sequence[Any] | Callable[["Layout", "Workload", Allowed], Sequence[Any]] = ()
    applies: Callable[["Layout"], bool] = lambda layout: True  # where not, it stays at its default
    refines: str | None = None  # an earlier key, together with which it is chosen


@cache
def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def spelled(value: Any) -> str:
    """As one word of a command line."""
    if isinstance(value, tuple | list):
        return f"[{','.join(map(str, value))}]"
    return "null" if value is None else str(value).lower()


def _micro_batches(layout: "Layout", work: "Workload", allowed: Allowed) -> Sequence[int]:
    return allowed.get("micro_batch", divisors(work.global_batch // layout.dp))


def _zero_stages(layout: "Layout", work: "Workload", allowed: Allowed) -> Sequence[int]:
    """One rank shards nothing. There, only stage 3 differs, by letting go of the 16-bit weights."""
    stages = sorted(allowed.get("zero", range(4)))
    return stages if layout.dp * layout.cp > 1 else stages[:1] + [3] * (3 in stages[1:] and not work.on_cpu)


def _shard_sizes(layout: "Layout", work: "Workload", allowed: Allowed) -> Sequence[int | None]:
    """Stages 2 and 3 talk at every micro batch, so keeping that inside a node can pay."""
    in_node = work.devices_per_node // layout.tp
    usual = [None, in_node] if layout.zero >= 2 and 1 < in_node < layout.dp * layout.cp else [None]
    return allowed.get("shard_size", usual) if layout.zero else usual


def virtual_stage_counts(layout: "Layout", work: "Workload", allowed: Allowed) -> Sequence[int]:
    if (sizes := allowed.get("stage_layers")) is not None:
        fitting = [size for size in sizes if not size or work.shape.layers % (size * layout.pp) == 0]
        return sorted({work.shape.layers // (size * layout.pp) if size else 1 for size in fitting})
    usual = {"interleaved": [2, 4], "zero_bubble": [1, 2]}.get(layout.schedule)
    if usual and any(splits := allowed.get("stage_split", [])):
        usual = sorted({max(1, len(split) // layout.pp) for split in splits if split} | {*usual * (None in splits)})
    return allowed.get("virtual_stages", usual) if usual else [1]


def _recomputed_layers(layout: "Layout", work: "Workload", allowed: Allowed) -> Sequence[int]:
    """`block` takes half a stage. Where that is no layer, it is tried only if it was asked for."""
    usual = 1 if layout.recompute_method == "uniform" else work.shape.layers // layout.pp // 2
    return allowed.get("recompute_layers", [usual] if usual else [1] * ("recompute_method" in allowed))


def _offloads(layout: "Layout", work: "Workload", allowed: Allowed) -> Sequence[str]:
    """On the CPU, the device is the host."""
    return allowed.get("offload", ["none"] if work.on_cpu else ["none", "optimizer"])


def _ep_per_node(layout: "Layout", work: "Workload", allowed: Allowed) -> Sequence[int | None]:
    """Relaying can pay where the experts span several nodes, and a token chooses several of them."""
    in_node = work.devices_per_node // layout.expert_parts
    spans_nodes = 1 <= in_node < layout.ep and layout.ep % in_node == 0
    may_pay = work.trainer.has_own_transfers and spans_nodes and work.shape.top_k > 1
    sizes = allowed.get("ep_per_node", [None, in_node] if may_pay else [None])
    return [size for size in sizes if size is None or layout.ep % size == 0]


class Stages(NamedTuple):
    """The layout keys that decide which rank has which layers."""

    pp: int = 1
    virtual_stages: int = 1
    split: tuple[int, ...] | None = None


class Layout(NamedTuple):
    """A complete layout: every key has a value. The defaults are the plainest."""

    dp: Annotated[int, Key(kinds.Devices, "Data parallel ranks. `dp x tp x pp x cp` is the number of devices.")] = 1
    tp: Annotated[int, Key(kinds.Devices, "Tensor parallel ranks.")] = 1
    pp: Annotated[int, Key(kinds.Devices, "Pipeline ranks.")] = 1
    cp: Annotated[int, Key(kinds.Devices, "Context parallel ranks.")] = 1
    ep: Annotated[int, Key(kinds.Devices, "Expert parallel ranks, out of `dp x cp x tp / expert_tp`.")] = 1
    micro_batch: Annotated[int, Key(
        kinds.Width, "Sequences per forward pass. Gradients accumulate up to the global batch.", _micro_batches,
    )] = 1  # fmt: skip
    zero: Annotated[int, Key(
        kinds.ZeroStage, "Shard nothing (0), optimizer state (1), also gradients (2), also weights (3).", _zero_stages,
    )] = 0  # fmt: skip
    shard_size: Annotated[int | None, Key(
        kinds.Count, "ZeRO shards over this many ranks and replicates beyond. Default: all of `dp x cp`.",
        _shard_sizes, refines="zero",
    )] = None  # fmt: skip
    sequence_parallel: Annotated[bool, Key(
        bool, "Between the tensor parallel regions, split the tokens over those ranks.",
        [True, False], applies=lambda layout: layout.tp > 1,
    )] = False  # fmt: skip
    schedule: Annotated[str, Key(
        kinds.Schedule, "The pipeline's order of work.",
        ["1f1b", "interleaved", "zero_bubble", "gpipe"], applies=lambda layout: layout.pp > 1,
    )] = "1f1b"  # fmt: skip
    virtual_stages: Annotated[int, Key(
        kinds.Layers, "Stages per pipeline rank.",
        virtual_stage_counts, applies=lambda layout: layout.pp > 1, refines="schedule",
    )] = 1  # fmt: skip
    recompute: Annotated[str, Key(
        kinds.Recompute, "What the backward pass computes again, from nothing to whole layers.",
        ["none", "selective", "pointwise", "mlp", "matmuls", "full"],
    )] = "none"  # fmt: skip
    recompute_method: Annotated[str, Key(
        kinds.RecomputeMethod,
        "With `full`. `uniform`: all layers, in groups of `recompute_layers`. `block`: that many layers per stage.",
        ["uniform", "block"], applies=lambda layout: layout.recompute == "full", refines="recompute",
    )] = "uniform"  # fmt: skip
    recompute_layers: Annotated[int, Key(
        kinds.Count, "See `recompute_method`.",
        _recomputed_layers, applies=lambda layout: layout.recompute == "full", refines="recompute",
    )] = 1  # fmt: skip
    expert_tp: Annotated[int | None, Key(
        kinds.Devices, "Of the `tp` ranks, those that split one expert; the others split the tokens. Default: `tp`.",
    )] = None  # fmt: skip
    stage_split: Annotated[tuple[int, ...] | None, Key(
        kinds.StageSplit, "The layers of each stage, as a list. The first and the last may have 0. Default: by cost.",
        [None], applies=lambda layout: layout.pp > 1, refines="schedule",
    )] = None  # fmt: skip
    offload: Annotated[str, Key(
        kinds.Offload, "With `optimizer`, its state and the update are on the host.", _offloads,
    )] = "none"  # fmt: skip
    ep_per_node: Annotated[int | None, Key(
        kinds.Devices,
        "Of the `ep` ranks, those in one node. A token is sent once to each such node, and fanned out inside it. "
        "Default: with a stated `ep`, it is sent once for each of its experts.",
        _ep_per_node, applies=lambda layout: layout.ep > 1,
    )] = None  # fmt: skip
    async_tp: Annotated[bool, Key(
        bool, "With `sequence_parallel`, use PyTorch's async tensor parallelism where the devices have it.",
        [True],
    )] = True  # fmt: skip
    options: tuple[tuple[str, Any], ...] = ()  # of another trainer: `backend.options`, sorted

    @classmethod
    def of(cls, config: "AnyConfig") -> "Layout":
        """The keys that the config sets, and the plainest value for each of the others."""
        options = tuple(sorted(config.backend.options.items()))
        return cls(**config.layout.model_dump(exclude_none=True), options=options)

    def settings(self) -> dict[str, Any]:
        """The config's `layout` section."""
        return dict(zip(KEYS, self, strict=False))

    @property
    def set_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options if value is not None}

    @property
    def num_devices(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def num_stages(self) -> int:
        return self.pp * self.virtual_stages

    @property
    def stages(self) -> Stages:
        return Stages(self.pp, self.virtual_stages, self.stage_split)

    @property
    def expert_parts(self) -> int:
        """Ranks that split one expert."""
        return self.expert_tp or self.tp

    @property
    def expert_ranks(self) -> int:
        """Those of a stage that bring tokens of their own to the experts. `ep` is carved out of them."""
        return self.dp * self.cp * (self.tp // self.expert_parts)

    @property
    def num_shards(self) -> int:
        """Ranks that ZeRO spreads one parameter over."""
        return (self.shard_size or self.dp * self.cp) if self.zero else 1

    @property
    def expert_shards(self) -> int:
        """The same for a part of an expert. Its holders include the tensor ranks that do not split it."""
        shards = self.num_shards * (self.tp // self.expert_parts if self.num_shards > 1 else 1)
        return shards // math.gcd(shards, self.ep)

    @property
    def ep_nodes(self) -> int:
        """The nodes that a token may be relayed to. With 1, it goes straight to its experts."""
        return self.ep // (self.ep_per_node or self.ep)

    @property
    def has_lone_experts(self) -> bool:
        """Whether each expert's weights are on one rank alone, so that FSDP is not needed. ZeRO-3 always takes it."""
        return self.zero < 3 and self.expert_ranks == self.ep

    @property
    def has_lone_weights(self) -> bool:
        """Whether that holds for all the weights."""
        return self.has_lone_experts and self.dp * self.cp == 1

    def num_micro_batches(self, global_batch: int) -> int:
        return global_batch // (self.dp * self.micro_batch)

    def accumulates_before_reducing(self, num_micro_batches: int) -> bool:
        """Whether a rank adds up its own gradients, in fp32, before they are summed over ranks."""
        return self.zero < 2 and (num_micro_batches > 1 or self.pp > 1)

    def stream_tokens(self, seq_len: int) -> int:
        """Rows of the residual stream that a rank holds for one micro batch."""
        return self.micro_batch * seq_len // self.cp // (self.tp if self.sequence_parallel else 1)

    def notable(self) -> dict[str, Any]:
        """The keys that tell this layout from the plainest one."""
        always = ("dp", "micro_batch", "zero")
        return {key: v for key, v in self.settings().items() if key in always or v != self._field_defaults[key]}

    def __str__(self) -> str:
        options = {name.removeprefix("zero_optimization."): value for name, value in self.set_options.items()}
        return " ".join(f"{key}={spelled(value)}" for key, value in (self.notable() | options).items())


KEYS = Layout._fields[:-1]
OPTION_PREFIX = "option."  # of an option's column in a table
DECLARED: dict[str, Key] = {name: Layout.__annotations__[name].__metadata__[0] for name in KEYS}


def _as_list(name: str, key: Key) -> Any:
    """A value past a key's limit is no error here: the rules drop it."""
    kind: Any = kinds.Count if key.kind in (kinds.Devices, kinds.Width, kinds.Layers) else key.kind
    kind = kind | None if Layout._field_defaults[name] is None else kind
    return Annotated[list[kind] | None, kinds.Listed]


_ones: Any = {name: (key.kind | None, Field(None, description=key.meaning)) for name, key in DECLARED.items()}
_lists: Any = {name: (_as_list(name, key), None) for name, key in DECLARED.items()}


class LayoutSettings(create_model("Ones", __base__=kinds.Section, **_ones)):  # type: ignore[misc]
    """The keys that the user sets."""


class SpaceSettings(create_model("Lists", __base__=kinds.Section, **_lists)):  # type: ignore[misc]
    """For each layout key, the values that the tuner may try."""

    stage_layers: Annotated[list[kinds.Natural] | None, kinds.Listed] = None
