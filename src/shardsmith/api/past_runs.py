"""What a user has already run, as evidence for the planner: tables, run and tuning folders, and trainers' logs."""

import logging
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from shardsmith.api.configs import load_config
from shardsmith.config.layout import Layout, LayoutSettings
from shardsmith.config.settings import Config
from shardsmith.config.stages import stage_at
from shardsmith.config.stored import run_config
from shardsmith.config.validation import with_shape
from shardsmith.errors import InputError
from shardsmith.files import last_lines
from shardsmith.planner.hardware import Hardware, recognise
from shardsmith.planner.learning import Past
from shardsmith.planner.machine import hardware_of
from shardsmith.planner.runs import MEASURED, Case, Run, parse_run, read_runs
from shardsmith.planner.tables import column_name, plain_number
from shardsmith.run_folder import LastStart, RunFolder, TuneFolder
from shardsmith.trainers.common.logs import Logs, megatron_step
from shardsmith.trainers.megatron import log as megatron_log
from shardsmith.trainers.registry import setting_of, trainer_of, traits_name
from shardsmith.trainers.torchtitan import log as titan_log
from shardsmith.trainers.traits import kin_of, kin_of_run, traits_of_run
from shardsmith.tuner.journal import read_journal

log = logging.getLogger(__name__)

_LAST_STEPS = 20  # of a run, whose speed may have drifted since the earlier ones
_FINISHED, _RAN_OUT = ("", "ok", "success", "finished", "completed", "done"), ("oom", "outofmemory")
_NAME_A_CARD = "does not say which card it ran on. Pass cluster.hardware, as in cluster.hardware=h100-80gb."


def trainer_name(run: Run) -> str:
    """Trainers that the planner does not know are told apart too."""
    return kin if (kin := kin_of(run.framework)) != "default" else run.framework.lower() or kin


def _figure(cells: Mapping[str, Any], name: str, decimal_mark: str | None) -> float | None:
    if not (cell := str(cells.get(column_name(name), "")).strip()):
        return None
    number = plain_number(name, cell, has_decimals=True, mark=decimal_mark)
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not 0 < value < 1e12:
        raise InputError(f"{name} = {cell!r} should be a positive number, written as 12500 or 12.5.")
    return value


def past_of_row(run: Run, given: Mapping[str, Any], case: Case, decimal_mark: str | None = ".") -> Past:
    cells = {column_name(heading): cell for heading, cell in given.items()}
    if (status := column_name(str(cells.get("status", "")))) not in (*_FINISHED, *_RAN_OUT):
        raise InputError(f"status = {cells['status']!r} is neither ok nor oom.")
    if ran_out := status in _RAN_OUT:  # whatever its other cells say
        cells = {}
    seconds, peak = _figure(cells, "step_time_s", decimal_mark), _figure(cells, "peak_memory_gib", decimal_mark)
    if not seconds and (rate := _figure(cells, "tokens_per_s_per_gpu", decimal_mark)):
        seconds = run.global_batch * run.seq_len / run.layout.num_devices / rate
    if not (seconds or peak or status):
        raise InputError("it has no step_time_s, tokens_per_s_per_gpu, peak_memory_gib or status.")
    counter = kind if (kind := str(cells.get("memorykind")).strip().lower()) in ("allocated", "reserved") else "device"
    return Past(trainer_name(run), *case, seconds, peak, counter, ran_out, kin_of_run(run))


def _of_table(path: Path) -> Iterator[Past]:
    failures, rows = [], list(read_runs(path))
    for heading in rows[0].cells if rows else ():
        present, name = set(map(column_name, rows[0].cells)), column_name(heading)
        for meant in [
            one for one in MEASURED if column_name(one) not in present and name.startswith(column_name(one)[:8])
        ]:
            raise InputError(f"its column {heading!r} is not one that is read. If it is {meant}, name it so.")
    for row in rows:
        try:
            if row.run is None:
                raise InputError(row.reason)
            yield past_of_row(row.run, row.cells, row.run.case(traits_of_run(row.run)), row.decimal_mark)
        except InputError as error:
            failures.append(f"{row.where}: {error}")
    if failures:
        log.warning("%d row(s) teach nothing. The first is %s", len(failures), failures[0])


def _of_config(config: Config, card: Hardware | None, layout: Layout, **measured: Any) -> Past:
    is_unnamed = config.cluster.hardware is None
    card = card if card and is_unnamed and config.cluster.device in ("auto", card.device) else None
    setting = setting_of(config, (card or hardware_of(config)).model_copy(update={"learned": {}}))
    return Past(traits_name(config), setting, layout._replace(options=()), is_here=is_unnamed and not card, **measured)


def _with_sizes(config: Config, seq_len: int, global_batch: int) -> Config:
    return config.updated(data={"seq_len": seq_len, "stages": []}, train={"global_batch": global_batch})


def _as_last_started(folder: RunFolder, last_step: int) -> tuple[Config, int]:
    """Return a run's config with the sizes and the layout that its ranks last had, and the first step with those."""
    config = run_config(folder)
    if folder.last_start.exists():
        try:
            start = LastStart.model_validate_json(folder.last_start.read_bytes())
            layout = LayoutSettings(**start.layout)
        except ValueError:
            raise InputError(f"{folder.last_start} is damaged.") from None
        config = _with_sizes(config, start.seq_len, start.global_batch)
        return config.model_copy(update={"layout": layout}), start.first_step
    stage = stage_at(config, last_step)
    if stage.config.layout_yields:
        raise InputError(f"the layout of its stage from step {stage.first:,} is not on record.")
    return stage.config, stage.first


def _of_run(folder: RunFolder, card: Hardware | None) -> Iterator[Past]:
    lines = last_lines(folder.metrics)[-_LAST_STEPS:]
    config, first_step = _as_last_started(folder, lines[-1]["step"] if lines else 0)
    lines = [line for line in lines if line["step"] >= first_step]
    whole = [
        line
        for before, line in pairwise(lines)
        if line["consumed_samples"] - before["consumed_samples"] == config.train.global_batch
        and not line["skip_reason"]
    ]
    if whole:
        seconds = statistics.median(line["step_seconds"] for line in whole)
        peak = max(line["peak_gib"] or 0 for line in lines)
        yield _of_config(config, card, Layout.of(config), seconds=seconds, peak_gib=peak or None)
    elif any(_followed(path).out_of_memory for path in folder.logs.glob("rank-*.log")):
        yield _of_config(config, card, Layout.of(config), ran_out=True)


def _of_search(folder: TuneFolder, card: Hardware | None) -> Iterator[Past]:
    identity, entries = read_journal(folder)
    if not (written := [*folder.root.glob("best.yaml"), *sorted(folder.trials.glob("*/config.yaml"))]):
        raise InputError("it has no config of its trials, and no winner.")
    config = run_config(RunFolder(folder.root.parent), written[0])
    if config.data.stages:  # the winner's config has them all, and the search was of one
        config = _with_sizes(config, identity["data.seq_len"], identity["train.global_batch"])
    if config.backend.step_pattern and config.backend.step_unit not in ("s", "ms"):
        raise InputError("its trials measured a metric, and no time.")
    card = recognise(str(identity.get("the device"))) or card
    counter = "reserved" if trainer_of(config).reports_reserved else "allocated"
    for entry in entries:  # a stopped trial's one step says little
        if not entry.repeat and entry.result.status in ("ok", "oom"):
            ran_out = entry.result.status == "oom"
            measured = {"seconds": None if ran_out else entry.result.step_seconds, "peak_gib": entry.result.peak_gib}
            yield _of_config(config, card, entry.layout, counter=counter, ran_out=ran_out, **measured)


def _followed(path: Path, offset: int = 0) -> Logs:
    for _ in (logs := Logs([path], megatron_step, offset)).new_lines(is_finished=True):
        pass
    return logs


def _of_megatron_log(path: Path, card: Hardware | None) -> Past:
    if card is None:
        raise InputError(f"it {_NAME_A_CARD}")
    config, logs = with_shape(load_config(path)), _followed(path, megatron_log.last_start(path))
    if config.model.vocab is None:
        raise InputError("it does not give the vocabulary's size.")
    per_node = math.gcd(config.num_devices, card.devices_per_node)
    config = config.updated(cluster={"nodes": config.num_devices // per_node, "devices_per_node": per_node})
    seconds = config._imported.measured_seconds if config._imported else None
    if not (seconds or logs.out_of_memory):
        raise InputError(f"it has no timed step. {megatron_log.JOIN_LOGS}")
    ran_out = bool(logs.out_of_memory) and not seconds
    return _of_config(config, card, Layout.of(config), seconds=seconds, peak_gib=logs.peak_gib, ran_out=ran_out)


def _of_titan_log(path: Path, card: Hardware | None) -> Past:
    cells = titan_log.read_log(path)
    if not (own := recognise(cells.get("gpu", "")) or card):
        raise InputError(f"it {_NAME_A_CARD}")
    run = parse_run(cells | {"gpu": own.name}, own)
    return past_of_row(run, cells, run.case(traits_of_run(run), own))


def _of_path(path: Path, card: Hardware | None) -> Iterator[Past]:
    if path.is_dir():
        searches = [one for one in (TuneFolder(path), RunFolder(path).tune) if one.journal.exists()]
        if not (searches or RunFolder(path).config.exists()):
            raise InputError("it is neither a run's folder nor a search's.")
        yield from _of_run(RunFolder(path), card) if RunFolder(path).config.exists() else ()
        yield from (past for folder in searches for past in _of_search(folder, card))
    elif not path.is_file():
        raise InputError("there is no such file or folder.")
    elif megatron_log.is_log(path):
        yield _of_megatron_log(path, card)
    elif titan_log.is_log(path):
        yield _of_titan_log(path, card)
    else:
        yield from _of_table(path)


def read_past(paths: Sequence[Path], card: Hardware | None) -> list[Past]:
    """`card` is for the runs that name none. One of several paths that teaches nothing is named, and left out."""
    pasts, failures = [], []
    for path in dict.fromkeys(paths):
        try:
            found = list(_of_path(path, card))
            failures += [f"{path}: it has no measured run."] * (not found)
            pasts += found
        except InputError as error:
            if not path.exists():
                raise InputError(f"{path}: {error}") from None
            failures.append(str(error) if str(error).startswith(str(path)) else f"{path}: {error}")
    if not pasts:
        raise InputError("\n".join(["There is nothing to learn from.", *failures[:5]]))
    for failure in failures:
        log.warning("Left out %s", failure)
    return pasts
