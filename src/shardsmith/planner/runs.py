"""Tables of past runs, a row each, as the planner's settings and layouts."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shardsmith.architecture.rules import Workload
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.values import (
    MAX_LAYERS,
    Count,
    Devices,
    Experts,
    Fp8Recipe,
    Layers,
    Natural,
    Precision,
    Rate,
    Recompute,
    Width,
    ZeroStage,
)
from shardsmith.errors import InputError
from shardsmith.planner.hardware import Hardware, built_in, built_in_names, load_hardware, recognise
from shardsmith.planner.predictor import Predictor
from shardsmith.planner.setting import Setting
from shardsmith.planner.tables import column_name, decimal_mark, plain_number, read_table, usual_decimal_mark
from shardsmith.planner.traits import Traits

_Lower = BeforeValidator(str.lower)
_ZeroIsNone = BeforeValidator(lambda cell: None if re.fullmatch(r"0\.?0*", str(cell)) else cell)
_Optional = Annotated[Width | None, _ZeroIsNone]
_AS_IN_SHAPE = {*"layers hidden heads vocab seq_len tied_embeddings experts top_k q_lora_rank kv_lora_rank".split()}  # noqa: SIM905
_NARROWINGS = [("fp32", None), ("bf16", None), ("bf16", "bf16")]  # the types of the moments and of the gradients
MEASURED = ("step_time_s", "peak_memory_gib", "tokens_per_s_per_gpu")
_WITH_DECIMALS = ("gpu_memory_gib", "inter_node_gbps", *MEASURED)
_ANSWERS = ("step_time_s", "peak_memory_gib", "fits", "step_time_low_s", "step_time_high_s", "fit", "failure")


def _recipe(cell: str | None) -> str | None:
    word = str(cell).lower()
    return None if word in ("none", "false", "no") else "tensorwise" if word in ("delayed", "current", "true") else word


class Case(NamedTuple):
    setting: Setting
    layout: Layout


class Run(BaseModel):
    """The columns that describe a run, without its measurements."""

    model_config = ConfigDict(frozen=True)

    framework: str = ""
    gpu: str
    gpu_memory_gib: Rate | None = None
    gpus_per_node: Count | None = None
    inter_node_gbps: Annotated[Rate | None, _ZeroIsNone] = None
    layers: Layers
    hidden: Width
    ffn_hidden: Width | None = None
    heads: Width
    kv_heads: Count | None = None
    head_dim: Count | None = None  # with latent attention, the part that is not rotated
    vocab: Width
    gated_mlp: bool = False
    tied_embeddings: bool = False
    experts: Experts = 0
    top_k: Natural = 0
    shared_expert_ffn: _Optional = None
    dense_layers: Annotated[Layers | None, _ZeroIsNone] = None
    dense_ffn_hidden: _Optional = None
    q_lora_rank: _Optional = None
    kv_lora_rank: _Optional = None
    qk_rope_dim: _Optional = None
    v_head_dim: _Optional = None
    sliding_window: _Optional = None
    full_attention_every: Annotated[Natural | None, Field(le=MAX_LAYERS)] = None
    mtp_layers: Annotated[Layers | None, _ZeroIsNone] = None
    seq_len: Width
    global_batch: Width
    micro_batch: Width
    dp: Devices
    tp: Devices = 1
    pp: Layers = 1
    cp: Devices = 1
    ep: Count = 1
    expert_tp: _Optional = None
    virtual_stages: Layers = 1
    schedule: Annotated[Literal["none", "gpipe", "1f1b", "interleaved", "zero_bubble"], _Lower] = "none"
    zero_stage: ZeroStage = 0
    sequence_parallel: bool = False
    recompute: Annotated[Recompute, _Lower] = "none"
    flash_attention: bool = True
    precision: Annotated[Precision, _Lower] = "bf16"
    fp8: Annotated[Fp8Recipe | None, BeforeValidator(_recipe)] = None
    compiled: bool = False
    state_precision: Annotated[Literal["fp32", "bf16"], _Lower] | None = None
    gradient_precision: Annotated[Precision, _Lower] | None = None
    balanced_routing: bool = False
    dispatcher: Annotated[Literal["alltoall", "deepep", "hybridep"], _Lower] | None = None
    overlapped_all_to_all: bool | None = None
    cuda_graphs: bool | None = None

    @property
    def layout(self) -> Layout:
        keys = self.model_dump(include=set(KEYS) - {"schedule"})
        keys["expert_tp"] = math.gcd(self.expert_tp, self.tp) if self.expert_tp and self.experts else None
        return Layout(**keys, zero=self.zero_stage, schedule=self.schedule.replace("none", "1f1b"))

    @property
    def hardware(self) -> Hardware:
        return _card(self.gpu, self.gpu_memory_gib, self.inter_node_gbps)

    @property
    def shape(self) -> Shape:
        """A gated model is taken as a Llama. Another is a GPT, with Megatron's dropout if attention is unfused."""
        dropout = 0.0 if self.gated_mlp or self.flash_attention else 0.1
        gpt: dict[str, Any] = {"norm": "layer", "activation": "gelu", "positions": "learned"}
        head_dim, ffn_hidden = self.head_dim or max(1, self.hidden // self.heads), self.ffn_hidden or 4 * self.hidden
        # Of the models with windows, those with experts have them in every second layer.
        period = 2 * bool(self.experts) if self.full_attention_every is None else self.full_attention_every
        rotated = (self.qk_rope_dim or 64) * bool(self.kv_lora_rank)
        return _interned(
            Shape.unchecked(
                **self.model_dump(include=_AS_IN_SHAPE),
                kv_heads=self.heads if self.kv_lora_rank else self.kv_heads or self.heads,
                head_dim=head_dim + rotated,
                rotary_head_dim=rotated,
                value_head_dim=self.v_head_dim or head_dim,
                ffn_hidden=ffn_hidden,
                max_positions=self.seq_len,
                shared_ffn_hidden=self.shared_expert_ffn or 0,
                dense_layers=tuple(range(min(self.dense_layers or 0, self.layers) * bool(self.experts))),
                dense_ffn_hidden=self.dense_ffn_hidden if self.experts else None,
                window=self.sliding_window,
                full_attention_layers=tuple(range(period - 1, self.layers, period)) if period else (),
                prediction_layers=self.mtp_layers or 0,
                dropout=dropout,
                attention_dropout=dropout,
                **({} if self.gated_mlp else gpt),
            )
        )

    def case(self, traits: Traits, hardware: Hardware | None = None) -> Case:
        """Of the choices that the table leaves open, the first with which the run fits."""
        for case in self._cases(traits, hardware or self.hardware):
            if not traits.by_module or Predictor(case.setting).predict(case.layout).fits:
                break
        return case

    def as_set_up(self, usual: Traits, hardware: Hardware) -> Traits:
        """Where the table does not say: an all-to-all among more than eight is overlapped, experts or FP8 on
        Blackwell call for CUDA graphs, and stages that cannot be equal are balanced.
        """
        is_wide = self.ep * (self.expert_tp or 1) > 8 or usual.is_ours
        overlaps = is_wide if self.overlapped_all_to_all is None else self.overlapped_all_to_all
        is_uneven = usual.by_module and self.layers % (self.pp * self.virtual_stages) > 0
        is_fast = usual.by_module and "mxfp8" in hardware.fp8_recipes and bool(self.experts or self.fp8)
        return replace(
            usual,
            routing_skew=0 if self.balanced_routing else usual.routing_skew,
            dispatches_once=usual.dispatches_once if self.dispatcher is None else self.dispatcher != "alltoall",
            expert_overlap=(usual.expert_overlap or bool(self.overlapped_all_to_all)) * overlaps,
            balances_stages=usual.balances_stages or is_uneven,
            uses_graphs=is_fast if self.cuda_graphs is None else self.cuda_graphs,
        )

    def _cases(self, traits: Traits, hardware: Hardware) -> Iterator[Case]:
        """From the fastest to the thriftiest."""
        layout, devices = self.layout, self.layout.num_devices
        if self.ep > 1 and not self.expert_tp and (not traits.splits_experts or self.dp * self.cp % self.ep):
            layout = layout._replace(expert_tp=1)
        per_node = min(self.gpus_per_node or hardware.devices_per_node, devices)
        work = Workload(self.shape, self.global_batch, devices, per_node)
        traits = self.as_set_up(traits, hardware)
        is_todays = traits.by_module and bool(self.experts or self.fp8)
        by_module = is_todays and self.experts and self.recompute == "selective"
        for level in ("pointwise", "mlp") if by_module else [self.recompute]:
            for moments, gradients in _NARROWINGS if is_todays else _NARROWINGS[:1]:
                stated = self.gradient_precision or gradients
                narrowed = replace(traits, gradient_bytes=4 if stated == "fp32" else 2) if stated else traits
                setting = Setting(work, hardware, narrowed, self.precision, self.flash_attention, fp8=self.fp8)
                moment_bytes = 4 if (self.state_precision or moments) == "fp32" else 2
                setting = replace(setting, compile=self.compiled or None, moment_bytes=moment_bytes)
                yield Case(setting, layout._replace(recompute=level))


@lru_cache(maxsize=256)
def _interned(shape: Shape) -> Shape:
    """Rows of one model share what it has worked out."""
    return shape


@lru_cache(maxsize=256)
def _card(name: str, memory_gib: float | None, network_gbps: float | None) -> Hardware:
    """By a profile's name, a driver's, or the card's with any size."""
    family, _, size = re.sub(r"[\s_]+", "-", name.lower()).removeprefix("nvidia-").removeprefix("amd-").partition("-")
    alike = [built_in(known) for known in built_in_names() if known.startswith(f"{family}-")]
    stated = re.fullmatch(r"(?:sxm\d?-)?(\d+)gb", size)
    if reported := None if f"{family}-{size}" in built_in_names() else recognise(name):  # a GH200's has its host's size
        hardware = reported
    elif (
        alike
        and (stated or not size)
        and ((memory_gib := memory_gib or (stated and float(stated[1]))) or len(alike) == 1)
    ):
        hardware = min(alike, key=lambda one: abs(one.memory_gib - (memory_gib or 0)))
    else:
        hardware = load_hardware(name)
    changes = {"network_gbps": network_gbps} if network_gbps else {}
    if memory_gib and not 0.9 < hardware.memory_gib / memory_gib < 1.01:  # another size of the same card
        changes["memory_gib"] = 0.99 * memory_gib
    return hardware.model_copy(update=changes)


class Row(NamedTuple):
    cells: dict[str, str]  # as in the file
    where: str
    run: Run | None
    reason: str = ""  # why it has no run
    decimal_mark: str | None = "."  # of its table. None if that does not show which it has

    def answered(self, case: Case | None) -> dict[str, Any]:
        answer: list[Any] = [None] * 6 + [self.reason]
        if case:
            found = (predictor := Predictor(case.setting)).predict(case.layout)
            answer = [found.step_seconds, found.peak_gib, found.fits, *predictor.time_range(found.step_seconds)]
            answer += [found.fit, None]
        return self.cells | {f"predicted_{name}": value for name, value in zip(_ANSWERS, answer, strict=True)}


def read_runs(path: Path) -> Iterator[Row]:
    known = {column_name(name): name for name in [*Run.model_fields, "gpus"]}
    required = [name for name, field in Run.model_fields.items() if field.is_required()]
    table = list(read_table(path, known.values(), required))
    numbers = {key: name for key, name in known.items() if name not in ("framework", "gpu")}
    numbers |= {column_name(name): name for name in MEASURED}
    mark = decimal_mark(
        (cell.strip(), numbers[key] in _WITH_DECIMALS)
        for _, cells in table
        for heading, cell in cells.items()
        if (key := column_name(heading)) in numbers
    )
    mark = mark or usual_decimal_mark(path, required)
    for where, cells in table:
        given = {known[key]: cell.strip() for heading, cell in cells.items() if (key := column_name(heading)) in known}
        try:
            plain = {name: plain_number(name, cell, name in _WITH_DECIMALS, mark) for name, cell in given.items()}
            yield Row(cells, where, parse_run({name: cell for name, cell in plain.items() if cell}), decimal_mark=mark)
        except InputError as error:
            yield Row(cells, where, None, " ".join(str(error).splitlines()))


def parse_run(cells: dict[str, Any], card: Hardware | None = None) -> Run:
    try:
        run = Run.model_validate(cells)
    except ValidationError as failure:
        error = failure.errors()[0]
        problem = (
            "is empty" if error["type"] == "missing" else f"= {error['input']!r} {error['msg'].removeprefix('Input ')}"
        )
        raise InputError(f"{error['loc'][0]} {problem}.") from None
    (card := card or run.hardware).peak_flops(run.precision)
    if run.fp8 and card.fp8_recipes and run.fp8 not in card.fp8_recipes:  # another trainer may have kernels for it
        run = run.model_copy(update={"fp8": card.fp8_recipes[-1]})
    if run.fp8:
        card.fp8_flops(run.fp8)
    if str(cells.get("gpus", "")).isdecimal() and int(cells["gpus"]) != run.layout.num_devices:
        raise InputError(f"gpus = {cells['gpus']}, but dp x tp x pp x cp is {run.layout.num_devices}.")
    if run.experts and (ranks := run.dp * run.cp * run.tp // (run.layout.expert_tp or 1)) % run.ep:
        raise InputError(f"ep = {run.ep} does not divide the {ranks} ranks of a stage that could hold experts.")
    if run.pp * run.virtual_stages > MAX_LAYERS:
        raise InputError(f"pp x virtual_stages is past the limit of {MAX_LAYERS:,}.")
    return run
