"""Tables of past runs, a row each, as the planner's settings and layouts."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from shardsmith.architecture.rules import Workload
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.values import (
    Count,
    Devices,
    Experts,
    Layers,
    Natural,
    Precision,
    Rate,
    Recompute,
    Width,
    ZeroStage,
)
from shardsmith.errors import InputError
from shardsmith.planner.hardware import Hardware, load_hardware
from shardsmith.planner.predictor import Prediction
from shardsmith.planner.setting import Setting
from shardsmith.planner.tables import column_name, read_table
from shardsmith.planner.traits import Traits

_Lower = BeforeValidator(str.lower)
_ZeroIsNone = BeforeValidator(lambda cell: None if re.fullmatch(r"0\.?0*", str(cell)) else cell)


class Run(BaseModel):
    """The columns that describe a run. Its measurements are never read."""

    model_config = ConfigDict(frozen=True)

    framework: str = ""
    gpu: str
    gpu_memory_gib: Rate | None = None
    gpus_per_node: Count = 8
    inter_node_gbps: Annotated[Rate | None, _ZeroIsNone] = None
    layers: Layers
    hidden: Width
    ffn_hidden: Width | None = None
    heads: Width
    kv_heads: Count | None = None
    head_dim: Count | None = None
    vocab: Width
    gated_mlp: bool = False
    tied_embeddings: bool = False
    experts: Experts = 0
    top_k: Natural = 0
    seq_len: Width
    global_batch: Width
    micro_batch: Width
    dp: Devices
    tp: Devices = 1
    pp: Layers = 1
    cp: Devices = 1
    ep: Count = 1
    virtual_stages: Layers = 1
    schedule: Annotated[Literal["none", "gpipe", "1f1b", "interleaved", "zero_bubble"], _Lower] = "none"
    zero_stage: ZeroStage = 0
    sequence_parallel: bool = False
    recompute: Annotated[Recompute, _Lower] = "none"
    flash_attention: bool = True
    precision: Annotated[Precision, _Lower] = "bf16"

    @property
    def layout(self) -> Layout:
        keys = self.model_dump(include=set(KEYS) - {"schedule"})
        return Layout(**keys, zero=self.zero_stage, schedule=self.schedule.replace("none", "1f1b"))

    def layout_under(self, traits: Traits) -> Layout:
        return self.layout._replace(expert_tp=1) if self.ep > 1 and not traits.splits_experts else self.layout

    @property
    def shape(self) -> Shape:
        """A gated model is taken as a Llama. Another is a GPT, with Megatron's dropout if attention is unfused."""
        dropout = 0.0 if self.gated_mlp or self.flash_attention else 0.1
        gpt: dict[str, Any] = {"norm": "layer", "activation": "gelu", "positions": "learned"}
        return Shape(
            **self.model_dump(include={"layers", "hidden", "heads", "vocab", "seq_len", "tied_embeddings"}),
            kv_heads=self.kv_heads or self.heads,
            head_dim=self.head_dim or max(1, self.hidden // self.heads),
            ffn_hidden=self.ffn_hidden or 4 * self.hidden,
            max_positions=self.seq_len,
            experts=self.experts,
            top_k=self.top_k,
            dropout=dropout,
            attention_dropout=dropout,
            **({} if self.gated_mlp else gpt),
        )

    def setting(self, traits: Traits) -> Setting:
        devices = self.layout.num_devices
        work = Workload(self.shape, self.global_batch, devices, min(self.gpus_per_node, devices))
        hardware = _hardware(self.gpu, self.gpu_memory_gib, self.inter_node_gbps)
        return Setting(work, hardware, traits, self.precision, self.flash_attention)


@lru_cache(maxsize=256)
def _hardware(name: str, memory_gib: float | None, network_gbps: float | None) -> Hardware:
    hardware = load_hardware(name)
    changes = {"network_gbps": network_gbps} if network_gbps else {}
    if memory_gib and not 0.9 < hardware.memory_gib / memory_gib < 1.01:  # another size of the same card
        changes["memory_gib"] = 0.99 * memory_gib
    return hardware.model_copy(update=changes)


class Row(NamedTuple):
    cells: dict[str, str]  # as in the file
    run: Run

    def answered(self, prediction: Prediction) -> dict[str, Any]:
        return self.cells | {
            "predicted_step_time_s": prediction.step_seconds,
            "predicted_peak_memory_gib": prediction.peak_gib,
            "predicted_fits": prediction.fit != "no",
        }


def read_runs(path: Path) -> Iterator[Row]:
    known = {column_name(name): name for name in [*Run.model_fields, "gpus"]}
    required = [name for name, field in Run.model_fields.items() if field.is_required()]
    for where, cells in read_table(path, known.values(), required):
        given = {known[key]: cell.strip() for heading, cell in cells.items() if (key := column_name(heading)) in known}
        yield Row(cells, _parse({name: _ungrouped(name, cell, where) for name, cell in given.items() if cell}, where))


def _ungrouped(column: str, cell: str, where: str) -> str:
    """14,336 and 14.336 can only be one whole number. 32.000 could be two, and so could 1,600 where decimals may be."""
    if not (found := re.fullmatch(r"[1-9]\d{0,2}([,.' \xa0\u202f])\d{3}(\1\d{3})*", cell)):
        return cell
    has_decimals = column in ("gpu_memory_gib", "inter_node_gbps")
    if not found[2] and (found[1] == "," if has_decimals else cell.endswith(".000")):
        raise InputError(f"{where}: {column} = {cell} can be read in two ways. Write it without the {found[1]!r}.")
    return cell if has_decimals and found[1] == "." else cell.replace(found[1], "")


def _parse(cells: dict[str, str], where: str) -> Run:
    try:
        run = Run.model_validate(cells)
        _hardware(run.gpu, run.gpu_memory_gib, run.inter_node_gbps).peak_flops(run.precision)
    except ValidationError as failure:
        error = failure.errors()[0]
        problem = (
            "is empty" if error["type"] == "missing" else f"= {error['input']!r} {error['msg'].removeprefix('Input ')}"
        )
        raise InputError(f"{where}: {error['loc'][0]} {problem}.") from None
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    if cells.get("gpus", "").isdecimal() and int(cells["gpus"]) != run.layout.num_devices:
        raise InputError(f"{where}: gpus = {cells['gpus']}, but dp x tp x pp x cp is {run.layout.num_devices}.")
    return run
