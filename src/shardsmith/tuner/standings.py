"""What a journal's entries add up to: a result for each trial, the finalists, and the winner."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardsmith.architecture.holds import Hold
from shardsmith.config.layout import Layout
from shardsmith.measurement import Measurement
from shardsmith.tuner.agreement import Tolerance, mismatches
from shardsmith.tuner.journal import Entry

MEMORY_MARGIN = 0.05  # of the room, left free for validation, saving and a long run's fragmentation
FINALISTS, FINAL_ROUNDS = 3, 2
_STEADY = 1.03  # a finalist whose rounds differ by more doubles everyone's rounds
_SAME_MEMORY = 1.03
FINALIST_REACH = 1.15  # times the best; a step time drifts this much on a busy machine
_OWN_REACH = 1.3  # times the best; a gain of twice that drift is not worth slow starts to confirm


@dataclass(frozen=True)
class Contest:
    own: Layout  # the one to beat
    barred: Collection[Layout]  # outside tune.space, or against a hold
    room_gib: float | None  # less the margin
    tolerance: Tolerance | None
    starts_slowly: bool = False  # another trainer, whose start costs more than its steps; its finals are shorter
    holds: Sequence[Hold] = ()

    def why_barred(self, layout: Layout) -> str:
        """The end of a sentence about a barred layout."""
        broken = (hold.consequence for hold in self.holds if hold.broken_keys(layout))
        return next(broken, "is outside tune.space")


class Trial(NamedTuple):
    number: int
    layout: Layout
    result: Measurement
    ended_at: float  # seconds of the budget spent by then
    rounds: int = 0  # of the finals, which then give its timings

    @property
    def seconds(self) -> float:
        return self.result.step_seconds or float("inf")


class Standings:
    def __init__(self, entries: Sequence[Entry], contest: Contest) -> None:
        self._contest = contest
        self.searched: dict[Layout, Trial] = {}  # as first measured
        self.finals: list[Entry] = []  # only those since the search last went on, as others were not in turns with them
        failures: dict[Layout, Measurement] = {}
        spent = 0.0
        for entry in entries:
            spent += entry.seconds
            if not entry.repeat:
                failures |= {final.layout: final.result for final in self._failed_finals()}
                self.searched[entry.layout] = Trial(entry.trial, entry.layout, entry.result, spent)
                self.finals = []
            elif not entry.was_cut_short:
                self.finals.append(entry)
        wrong = mismatches({layout: trial.result for layout, trial in self.searched.items()}, contest.tolerance)
        for layout, trial in self.searched.items():
            result = replace(trial.result, status="mismatch", reason=wrong[layout]) if layout in wrong else trial.result
            self.searched[layout] = trial._replace(result=failures.get(layout, result))
        self._leaders = self._contenders(self.searched.values())
        self.best_seconds = self._leaders[0].seconds if self._leaders else None  # in the search
        self.finalists = self._choose_finalists()
        self.trials = self.searched | self._remeasured()
        self.winner, self.tied = self._choose_winner()

    def _contenders(self, trials: Collection[Trial]) -> list[Trial]:
        """Fastest first."""
        allowed = [trial for trial in trials if trial.layout not in self._contest.barred]
        return sorted((one for one in allowed if one.result.can_win(self._contest.room_gib)), key=lambda t: t.seconds)

    def _choose_finalists(self) -> list[Layout]:
        """With the user's own layout, so that the gain too is measured in turns."""
        leaders = self._leaders[:FINALISTS]
        finalists = [trial.layout for trial in leaders if trial.seconds <= FINALIST_REACH * leaders[0].seconds]
        own = self.searched.get(self._contest.own)
        is_far = own and leaders and self._contest.starts_slowly and own.seconds > _OWN_REACH * leaders[0].seconds
        if own and not is_far and own.result.status == "ok" and own.layout not in finalists:
            finalists.append(own.layout)
        return finalists if len(finalists) > 1 else []

    def turns_left(self) -> list[tuple[int, Layout]]:
        """Every other round runs backwards, which cancels a steady drift."""
        done = {(entry.repeat, entry.layout) for entry in self.finals}
        failed = {entry.layout for entry in self._failed_finals()}
        running = [layout for layout in self.finalists if layout not in failed]
        rounds = FINAL_ROUNDS if self._contest.starts_slowly or self._is_steady() else 2 * FINAL_ROUNDS
        turns = [(n, layout) for n in range(1, rounds + 1) for layout in running[:: 1 if n % 2 else -1]]
        return [turn for turn in turns if turn not in done]

    def _is_steady(self) -> bool:
        times = defaultdict(list)
        for entry in self.finals:
            if entry.repeat <= FINAL_ROUNDS and entry.result.step_seconds:
                times[entry.layout].append(entry.result.step_seconds)
        return all(max(seconds) <= _STEADY * min(seconds) for seconds in times.values())

    def _failed_finals(self) -> list[Entry]:
        return [entry for entry in self.finals if entry.result.status != "ok"]

    def _remeasured(self) -> dict[Layout, Trial]:
        """From whole rounds alone. The search's timing is left out: it is the luck that made it a finalist."""
        unfinished = {number for number, _ in self.turns_left()}
        results = defaultdict(list)
        for entry in self.finals:
            if entry.repeat not in unfinished and entry.layout in self.finalists:
                results[entry.layout].append(entry.result)
        trials = {}
        for layout, rounds in results.items():
            first, timings = self.searched[layout], [seconds for one in rounds for seconds in one.timings]
            computing = first.result.compute_seconds and statistics.median(one.compute_seconds or 0 for one in rounds)
            result = replace(first.result, timings=timings, compute_seconds=computing)
            trials[layout] = first._replace(result=result, rounds=len(rounds))
        for entry in self._failed_finals():
            result = replace(entry.result, reason=f"when measured again: {entry.result.reason}")
            trials[entry.layout] = self.searched[entry.layout]._replace(result=result)
        return trials

    def _choose_winner(self) -> tuple[Trial | None, list[Trial]]:
        contenders = self._contenders(self.trials.values())
        if not contenders:  # one that finished inside the margin is better than none
            allowed = [trial for trial in self.trials.values() if trial.layout not in self._contest.barred]
            finished = [trial for trial in allowed if trial.result.can_win(room_gib=None)]
            return min(finished, key=lambda trial: trial.result.peak_gib or 0, default=None), []
        if min(contenders, key=lambda trial: self.searched[trial.layout].seconds).rounds:
            contenders = [trial for trial in contenders if trial.rounds]
        fastest = contenders[0]
        tied = [one for one in contenders if one.seconds <= fastest.seconds + (fastest.result.spread_seconds or 0)]
        least = min(trial.result.peak_gib or 0 for trial in tied)
        winner = next(trial for trial in tied if (trial.result.peak_gib or 0) <= _SAME_MEMORY * least)
        return winner, [trial for trial in tied if trial is not winner]

    def ranked(self) -> list[Trial]:
        def place(trial: Trial) -> tuple[bool, bool, bool, bool, float]:
            status = trial.result.status
            return trial is not self.winner, status != "ok", status != "stopped", not trial.rounds, trial.seconds

        return sorted(self.trials.values(), key=place)

    def remark(self, trial: Trial) -> str | None:
        """What the trial said of itself, and why it stands where it does, unless its step time says so."""
        remarks = [trial.result.reason]
        if trial.result.status == "ok":
            remarks.append(self._why_placed(trial))
        return "; ".join(filter(None, remarks)) or None

    def _why_placed(self, trial: Trial) -> str | None:
        if trial.layout in self._contest.barred:
            return f"{self._contest.why_barred(trial.layout)}, so it cannot win".removeprefix("is ")
        if not trial.result.can_win(self._contest.room_gib):
            return f"leaves less than {MEMORY_MARGIN:.0%} of the memory free"
        if trial is self.winner:
            return None
        if trial in self.tied:
            is_faster = self.winner and trial.seconds < self.winner.seconds
            return "ties with the winner" + ", which has more memory to spare" * bool(is_faster)
        if self.winner and trial.seconds < self.winner.seconds:
            return (
                f"not in the finals: in the search, the winner took {self.searched[self.winner.layout].seconds:#.4g} s"
            )
        return None
