"""`predict`, and `calibrate --from`: the planner beside runs that have happened."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shardsmith.config.cluster import ClusterSettings
from shardsmith.config.native import to_yaml
from shardsmith.errors import InputError
from shardsmith.files import cache_folder, write_atomically, write_csv
from shardsmith.planner.hardware import Hardware, load_hardware
from shardsmith.planner.machine import kept_profile
from shardsmith.planner.runs import Case, Row, Run, read_runs
from shardsmith.trainers.traits import kin_of_run, traits_of_run

if TYPE_CHECKING:
    from shardsmith.planner.learning import Lessons, Past

log = logging.getLogger(__name__)

_WORTH_SAYING = 0.03


def predict_runs(table: Path, output: Path, learn_from: Sequence[Path] = ()) -> list[dict[str, Any]]:
    """Writes the table again, with the planner's answer to each row, or the reason why it has none."""
    rows = list(read_runs(table))
    if not (runs := [row.run for row in rows if row.run]):
        raise InputError(f"{rows[0].where}: {rows[0].reason}" if rows else f"{table} has no runs.")
    if failed := [row for row in rows if not row.run]:
        log.warning("%d row(s) have no prediction. The first is %s: %s", len(failed), failed[0].where, failed[0].reason)
    write_csv(output, answered := answer(rows, _lessons_for(runs, learn_from) if learn_from else None))
    return answered


def answer(rows: Sequence[Row], lessons: "Lessons | None") -> list[dict[str, Any]]:
    def case(run: Run) -> Case:
        traits = traits_of_run(run)
        if lessons is None:
            return run.case(run.hardware.traits_of(kin_of_run(run), traits))
        from shardsmith.api.past_runs import trainer_name

        return run.case(lessons.traits(trainer_name(run), traits), lessons.profile(run.hardware))

    return [row.answered(case(row.run) if row.run else None) for row in rows]


def _only(kept: "list[Past]", pasts: "list[Past]", what: str) -> "list[Past]":
    if not kept:
        raise InputError(f"There is nothing to learn from: none of the past runs is on {what}.")
    if len(kept) < len(pasts):
        log.warning("Left out %d run(s) that are not on %s.", len(pasts) - len(kept), what)
    return kept


def _lessons_for(runs: list[Run], paths: Sequence[Path]) -> "Lessons":
    from shardsmith.api.past_runs import read_past, trainer_name
    from shardsmith.planner.learning import learn

    cards = {run.hardware.name: run.hardware for run in runs}
    pasts = read_past(paths, runs[0].hardware if len(cards) == 1 else None)
    kinds = {card.device for card in cards.values()}
    pasts = _only([past for past in pasts if past.setting.profile.device in kinds], pasts, "that kind of device")
    for sentence in sentences(lessons := learn(pasts), pasts):
        log.info("%s", sentence)
    if others := sorted({*map(trainer_name, runs)} - {past.trainer for past in pasts}):
        log.warning("No past run is of %s, whose traits stay as they were.", " or ".join(others))
    return lessons


def sentences(lessons: "Lessons", pasts: "Sequence[Past]") -> list[str]:
    """What was learned, and how well."""
    failed = sum(past.ran_out for past in pasts)
    lines = [f"Learned from {len(pasts):,} run(s), of which {failed:,} ran out of memory."]
    lines += [f"{lessons.sick:,} were far slower than the others explain, and count as sick."] * bool(lessons.sick)
    for owner in dict.fromkeys(owner for owner, _ in lessons.factors):
        factors = {knob.meaning: factor for (its, knob), factor in lessons.factors.items() if its == owner}
        changes = [
            f"{name}: {('no', 'yes')[factor]}" if isinstance(factor, bool) else f"{name} x {factor:.2f}"
            for name, factor in factors.items()
            if isinstance(factor, bool) or abs(factor - 1) > _WORTH_SAYING
        ]
        lines.append(f"  {owner}: {', '.join(changes) or 'as assumed'}")
    if lessons.error_left_out is not None and sum(bool(past.seconds) for past in pasts) > 1:
        lines.append(
            f"The median error in step time was {lessons.error_before:.1%}. "
            f"On runs left out of the learning, it is {lessons.error_left_out:.1%}."
        )
    return lines


class Learned(NamedTuple):
    hardware: Hardware
    path: Path
    lessons: "Lessons"
    sentences: list[str]


def _card_of(hardware: Hardware) -> object:
    return hardware.device, hardware.tflops.get("bf16"), hardware.memory_gb_per_second, hardware.link_gb_per_second


def _on_one_card(
    pasts: "list[Past]", given: Hardware | None, network_gbps: float | None
) -> "tuple[list[Past], Hardware]":
    """Each run keeps its own network and memory, and the profile gets those of the largest."""
    if given:
        pasts = _only([past for past in pasts if _card_of(past.setting.profile) == _card_of(given)], pasts, given.name)
    elif len(cards := dict.fromkeys(past.setting.profile.name for past in pasts)) > 1:
        raise InputError(
            f"A profile is of one card, and these ran on {', '.join(cards)}. Choose with cluster.hardware."
        )
    largest = max(pasts, key=lambda past: past.setting.work.num_devices).setting.profile

    @cache
    def sized(network: float, memory_gib: float) -> Hardware:
        return (given or largest).model_copy(update={"network_gbps": network_gbps or network, "memory_gib": memory_gib})

    profiles = (sized(past.setting.profile.network_gbps, past.setting.profile.memory_gib) for past in pasts)
    return [
        past._replace(trainer=past.kin or past.trainer, setting=replace(past.setting, profile=profile))
        for past, profile in zip(pasts, profiles, strict=True)
    ], sized(largest.network_gbps, largest.memory_gib)


def learn_profile(cluster: ClusterSettings, paths: Sequence[Path], output: Path | None = None) -> Learned:
    """Keeps the profile of this machine or cluster where `plan` finds it, and that of a named card under its name."""
    from shardsmith.api.past_runs import read_past
    from shardsmith.planner.learning import learn

    given = load_hardware(cluster.hardware).model_copy(update={"learned": {}}) if cluster.hardware else None
    found = read_past(paths, given)
    strangers = {past.trainer: past.kin for past in found if past.kin not in (None, past.trainer)}
    pasts, base = _on_one_card(found, given, cluster.network_gbps)
    hardware = (lessons := learn(pasts)).profile(base)
    learned = hardware.learned | {past.trainer: lessons.of_trainer(past.trainer) for past in pasts}
    rounded = {
        owner: {key: factor if isinstance(factor, bool) else round(factor, 4) for key, factor in one.items()}
        for owner, one in learned.items()
    }
    sources = [*base.sources, f"shardsmith calibrate --from, on {len(pasts):,} run(s), {date.today()}"]
    hardware = hardware.model_copy(update={"learned": rounded, "sources": sources})
    is_named = given or not all(past.is_here for past in pasts)
    usual = cache_folder() / f"profiles/{Path(base.name).name}-learned.yaml" if is_named else None
    path = output or usual or kept_profile(cluster, base.device)
    write_atomically(path, to_yaml(hardware.model_dump(mode="json", exclude_none=True)))
    usage = [f"Plan with it by cluster.hardware={path}"] * bool(output or usual)
    usage += [f"What it learned of {name} holds with backend.traits={kin}." for name, kin in strangers.items()]
    return Learned(hardware, path, lessons, [*sentences(lessons, pasts), *usage])
