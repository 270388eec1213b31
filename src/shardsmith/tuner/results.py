"""The outcome of a search, as rows of results.csv and in words."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from shardsmith.config.layout import OPTION_PREFIX, Layout
from shardsmith.measurement import Measurement
from shardsmith.tuner.loop import Tuner

Row = dict[str, Any]


class Basis(NamedTuple):
    """What turns a trial's timings into figures and words."""

    trainer: str
    own_name: str  # what to call the layout to beat
    step_samples: int
    step_tokens: int | None
    ideal_seconds: float | None  # a step at the devices' peak rate
    unit: str = "s"  # as `backend.step_unit`. With `higher`, timings are the metric's reciprocals.
    is_rehearsal: bool = False

    @property
    def is_time(self) -> bool:
        return self.unit in ("s", "ms")


class Results:
    def __init__(self, tuner: Tuner, basis: Basis, notes: Callable[[Layout], list[str]] = lambda _: []) -> None:
        """`notes` gives what more there is to say of a winner."""
        self._tuner, self._basis = tuner, basis
        self._notes = notes

    def _row(self, number: int | None, layout: Layout, result: Measurement, reason: str | None) -> Row:
        basis, forecast, figure = self._basis, self._tuner.forecasts[layout], result.step_seconds
        seconds, standings = figure if basis.is_time else None, self._tuner.standings
        winner, trial = standings.winner, standings.trials.get(layout)
        return {
            "trial": number,
            "status": result.status,
            "evidence": "predicted" if result.status == "pruned" else "measured",
            **layout.settings(),
            "step_seconds": seconds,
            "spread_seconds": seconds and result.spread_seconds,
            "tokens_per_second": seconds and basis.step_tokens and basis.step_tokens / seconds,
            "mfu": seconds and basis.ideal_seconds and basis.ideal_seconds / seconds,
            "peak_gib": result.peak_gib,
            "predicted_step_seconds": None if forecast.is_rough else forecast.step_seconds,
            "predicted_peak_gib": None if forecast.is_rough else forecast.peak_gib,
            "reason": reason,
            "log": result.log,
            "timed_steps": len(result.timings),
            "is_own": layout == self._tuner.contest.own,
            "trainer": basis.trainer,
            "samples_per_second": seconds and basis.step_samples / seconds,
            "metric": None if basis.is_time else figure and (1 / figure if basis.unit == "higher" else figure),
            "compute_seconds": result.compute_seconds,
            "is_winner": bool(winner and winner.layout == layout),
            "final_rounds": trial.rounds if trial else 0,
            "search_seconds": seconds and trial and standings.searched[layout].result.step_seconds,
            **{OPTION_PREFIX + name: value for name, value in layout.options},
        }

    def _rehearsed_row(self, number: int | None, layout: Layout, result: Measurement, reason: str | None) -> Row:
        """Its step time is in part predicted, so it stays out of the measured columns."""
        row = self._row(number, layout, replace(result, timings=[]), reason)
        seconds = result.step_seconds or row["predicted_step_seconds"]
        return row | {"evidence": "rehearsed", "predicted_step_seconds": seconds, "timed_steps": len(result.timings)}

    def _speed(self, layout: Layout, result: Measurement) -> str:
        if self._basis.is_rehearsal:
            return f"{result.compute_seconds:#.4g} s of computing, and a predicted {result.step_seconds:#.4g} s a step"
        row = self._row(None, layout, result, None)
        if not self._basis.is_time:
            return f"{row['metric']:.4g} by your metric, of which the {self._basis.unit} wins"
        spread = f" ± {result.spread_seconds:.2g}" if result.spread_seconds is not None else ""
        tokens = row["tokens_per_second"]
        rate = f"{tokens:,.0f} tokens" if tokens else f"{row['samples_per_second']:,.1f} samples"
        return f"{row['step_seconds']:#.4g}{spread} s a step, {rate}/s"

    def measured(self) -> list[Row]:
        """Best first."""
        standings, row = self._tuner.standings, self._rehearsed_row if self._basis.is_rehearsal else self._row
        return [row(one.number, one.layout, one.result, standings.remark(one)) for one in standings.ranked()]

    def skipped(self) -> list[Row]:
        rows = []
        for layout, why in self._tuner.search.skipped():
            if result := self._tuner.rehearsed.get(layout):
                why = "ran out of memory in its rehearsal" if result.status == "oom" else f"rehearsed, and {why}"
                rows.append(self._rehearsed_row(None, layout, replace(result, status="pruned"), why))
            else:
                rows.append(self._row(None, layout, Measurement("pruned"), why))
        return rows

    def best_so_far(self) -> list[tuple[float, float]]:
        """Seconds spent, and tokens per second as first measured, at each trial that took the lead."""
        tuner, points = self._tuner, [(0.0, 0.0)]
        tokens = (self._basis.step_tokens or 0) * (self._basis.is_time and not self._basis.is_rehearsal)
        for trial in sorted(tuner.standings.searched.values(), key=lambda trial: trial.ended_at):
            may_win = trial.result.can_win(tuner.contest.room_gib) and trial.layout not in tuner.contest.barred
            if may_win and (rate := tokens / trial.seconds) > points[-1][1]:
                points.append((trial.ended_at, rate))
        return points[1:]

    def verdict(self) -> list[str]:
        """Sentences, the headline first."""
        tuner, standings = self._tuner, self._tuner.standings
        trials, spent = len(standings.trials), tuner.journal.spent_seconds
        verb = "Rehearsed" if self._basis.is_rehearsal else "Measured"
        effort = f"{verb} {trials} of {len(tuner.forecasts):,} layouts with {self._basis.trainer}"
        effort += f" in {spent:,.0f} s; {tuner.ending}."
        if (winner := standings.winner) is None:
            return [f"No layout can be used: {self._cause_of_defeat()}.", effort]
        result = winner.result
        lines = [f"The winner is {winner.layout}: {self._speed(winner.layout, result)}.", self._gain()]
        if standings.tied:
            others = " and ".join(str(trial.number) for trial in standings.tied)
            why = ", and was chosen for the most memory to spare" * any(
                one.seconds < winner.seconds for one in standings.tied
            )
            lines.append(f"It is within the spread of trial {others}{why}.")
        if not result.can_win(tuner.contest.room_gib):
            lines.append("It has almost no memory to spare, and may run out when it validates or saves.")
        if standings.finalists and not winner.rounds:
            lines.append("The finalists were not measured again, so their order may be luck.")
        if wrong := [str(one.number) for one in standings.trials.values() if one.result.status == "mismatch"]:
            lines.append(f"Trial {' and '.join(wrong)} computed wrong numbers, and could not win.")
        if self._basis.is_rehearsal:
            lines.append("Each ran on one device, with its traffic predicted. A real `tune` starts from these results.")
        elif tuner.contest.tolerance is None:
            lines.append("With dropout or another trainer, trials cannot be compared: only a finite loss was required.")
            if not result.losses:
                lines[-1] = "This trainer's output shows no loss, so the trials' numbers were not checked."
        return [*lines, *self._notes(winner.layout), effort]

    def _gain(self) -> str:
        standings, name = self._tuner.standings, self._basis.own_name
        winner, own = standings.winner, standings.trials.get(self._tuner.contest.own)
        assert winner
        if own is winner:
            return f"That is {name}."
        if own is None:
            return f"There was no time to measure {name}."
        if own.result.status != "ok":
            return f"{name.capitalize()}, {own.layout}, ended with {own.result.status}."
        if bool(own.rounds) != bool(winner.rounds):  # like against like
            winner, own = standings.searched[winner.layout], standings.searched[own.layout]
        is_close = abs(own.seconds - winner.seconds) <= (winner.result.spread_seconds or 0)
        notes = ", which is within the spread" * is_close
        if own.layout in self._tuner.contest.barred:
            notes += f"; that one {self._tuner.contest.why_barred(own.layout)}"
        quality = "fast" if self._basis.is_time else "good"
        verb = "is predicted to be" if self._basis.is_rehearsal else "is"
        return f"It {verb} {own.seconds / winner.seconds:.2f} times as {quality} as {name}, {own.layout}{notes}."

    def _cause_of_defeat(self) -> str:
        trials = list(self._tuner.standings.trials.values())
        statuses = [trial.result.status for trial in trials if trial.layout not in self._tuner.contest.barred]
        if not statuses:
            return "none in tune.space was measured"
        if set(statuses) == {"oom"}:
            return "every trial ran out of memory"
        if set(statuses) == {"timeout"}:
            return "no trial finished in time. Raise tune.max_seconds or tune.trial_seconds, or read their logs"
        return "the trials ended with " + ", ".join(f"{s} ({statuses.count(s)})" for s in dict.fromkeys(statuses))
