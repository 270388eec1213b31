"""What a journal's entries add up to: a result for each trial, the finalists, and the winner.

`tuner/__init__.py` defines the terms, such as candidate, trial, contest, finals and rehearsal.
"""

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
FINALISTS = 3  # at most, besides the user's own layout
FINAL_ROUNDS = 2
_STEADY_RATIO = 1.03  # a finalist whose rounds differ by more doubles everyone's rounds
_SAME_MEMORY_RATIO = 1.03  # peaks that differ by less do not break a tie
FINALIST_REACH = 1.15  # times the best; a step time drifts this much on a busy machine
_OWN_REACH = 1.3  # times the best; a gain of twice that drift is not worth slow starts to confirm


@dataclass(frozen=True)
class Contest:
    """The rules of a search: the layout to beat, the layouts that cannot win, and the limits on the others."""

    own: Layout  # the layout to beat
    barred: Collection[Layout]  # layouts that cannot win: outside tune.space, or against a hold
    room_gib: float | None  # a device's memory, less the margin
    tolerance: Tolerance | None  # None if the trials' numbers cannot be compared
    starts_slowly: bool = False  # another trainer, whose start costs more than its steps; its finals are shorter
    trusts_own: bool = False  # the numbers of `own` are right by definition, as a user's own script's are
    # The holds are kept only for `why_barred`. The layouts that break them are already in `barred`.
    holds: Sequence[Hold] = ()

    def why_barred(self, layout: Layout) -> str:
        """Say why a layout is barred, in words that end a sentence whose subject is that layout."""
        for hold in self.holds:
            if hold.broken_keys(layout):
                return hold.consequence
        return "is outside tune.space"


class Trial(NamedTuple):
    """What is known of one layout that has been measured."""

    # Trials are numbered from 1, in the order of the search. A finalist keeps its number in the finals.
    number: int
    layout: Layout
    result: Measurement
    ended_at: float  # seconds of the budget spent by then
    # How many whole rounds of the finals it ran in. If there are any, `result` has their timings, and not the search's.
    rounds: int = 0

    @property
    def seconds(self) -> float:
        """The step time, or infinity if the trial has no timings."""
        return self.result.step_seconds or float("inf")


def _peak_gib(trial: Trial) -> float:
    return trial.result.peak_gib or 0


class Standings:
    """The state of a contest after some entries of its journal.

    The search measures each layout once, which gives `searched`. Its fastest few are the `finalists`, which are then
    measured again in rounds. `trials` has the best knowledge of each layout: from the finals, where it ran in them.

    `winner` is None while no layout that may win has finished a trial. `tied` are the trials whose step times are too
    close to the winner's to tell them apart.
    """

    def __init__(self, entries: Sequence[Entry], contest: Contest) -> None:
        self._contest = contest
        self.searched: dict[Layout, Trial] = {}
        # Only the finals since the search last went on count, since earlier ones were not in turns with them.
        self._finals: list[Entry] = []
        earlier_failures = self._replay(entries)
        self._overrule_results(earlier_failures)
        self._leaders = self._contenders(self.searched.values())
        self.best_seconds = self._leaders[0].seconds if self._leaders else None  # in the search
        self.finalists = self._choose_finalists()
        self.trials = self.searched | self._remeasured()
        self.winner, self.tied = self._choose_winner()

    def _replay(self, entries: Sequence[Entry]) -> dict[Layout, Measurement]:
        """Sort the entries into the search and the current finals, and return the failures of earlier finals.

        A search may go on after its finals, as when the user raises its budget and runs it again. The timings of those
        earlier finals are then dropped, but a layout that failed in them still counts as failed.
        """
        earlier_failures = {}
        spent_seconds = 0.0
        for entry in entries:
            spent_seconds += entry.seconds
            if not entry.repeat:
                for final in self._failed_finals():
                    earlier_failures[final.layout] = final.result
                self._finals = []
                self.searched[entry.layout] = Trial(
                    number=entry.trial, layout=entry.layout, result=entry.result, ended_at=spent_seconds
                )
            elif not entry.was_cut_short:
                self._finals.append(entry)
        return earlier_failures

    def _overrule_results(self, earlier_failures: dict[Layout, Measurement]) -> None:
        """Replace the search's result for each layout that failed in earlier finals, or computed wrong numbers."""
        results = {layout: trial.result for layout, trial in self.searched.items()}
        contest = self._contest
        wrong = mismatches(results, contest.tolerance, trusted=contest.own if contest.trusts_own else None)
        for layout, trial in self.searched.items():
            if layout in earlier_failures:
                self.searched[layout] = trial._replace(result=earlier_failures[layout])
            elif layout in wrong:
                mismatch = replace(trial.result, status="mismatch", reason=wrong[layout])
                self.searched[layout] = trial._replace(result=mismatch)

    def _eligible(self, trials: Collection[Trial], room_gib: float | None) -> list[Trial]:
        """Return the trials that are not barred, and that finished within `room_gib` if that is given."""
        return [
            trial for trial in trials if trial.layout not in self._contest.barred and trial.result.can_win(room_gib)
        ]

    def _contenders(self, trials: Collection[Trial]) -> list[Trial]:
        """Return the trials that may win, fastest first."""
        return sorted(self._eligible(trials, self._contest.room_gib), key=lambda trial: trial.seconds)

    def _choose_finalists(self) -> list[Layout]:
        """Return the layouts to measure again: the leaders, and the user's own, so that the gain is confirmed too."""
        leaders = self._leaders[:FINALISTS]
        finalists = [trial.layout for trial in leaders if trial.seconds <= FINALIST_REACH * leaders[0].seconds]
        if self._contest.own not in finalists and self._is_gain_worth_confirming():
            finalists.append(self._contest.own)
        return finalists if len(finalists) > 1 else []

    def _is_gain_worth_confirming(self) -> bool:
        """Tell whether the user's own layout should run in the finals, although it is not among the leaders."""
        baseline = self.searched.get(self._contest.own)
        if baseline is None or baseline.result.status != "ok":
            return False
        if self._contest.starts_slowly and self._leaders:
            return baseline.seconds <= _OWN_REACH * self._leaders[0].seconds
        return True

    def turns_left(self) -> list[tuple[int, Layout]]:
        """Return the round and the layout of each run that the finals still need, in order.

        Every other round runs backwards, which cancels a steady drift.
        """
        done = {(entry.repeat, entry.layout) for entry in self._finals}
        failed = {entry.layout for entry in self._failed_finals()}
        running = [layout for layout in self.finalists if layout not in failed]
        num_rounds = FINAL_ROUNDS if self._contest.starts_slowly or self._is_steady() else 2 * FINAL_ROUNDS
        turns = []
        for repeat in range(1, num_rounds + 1):
            order = running if repeat % 2 else running[::-1]
            turns += [(repeat, layout) for layout in order if (repeat, layout) not in done]
        return turns

    def _is_steady(self) -> bool:
        """Tell whether each finalist's step time has been nearly the same in the first rounds."""
        times = defaultdict(list)
        for entry in self._finals:
            if entry.repeat <= FINAL_ROUNDS and entry.result.step_seconds:
                times[entry.layout].append(entry.result.step_seconds)
        return all(max(seconds) <= _STEADY_RATIO * min(seconds) for seconds in times.values())

    def _failed_finals(self) -> list[Entry]:
        return [entry for entry in self._finals if entry.result.status != "ok"]

    def _remeasured(self) -> dict[Layout, Trial]:
        """Return the finalists' trials as the whole rounds of the finals measured them, or as they failed there."""
        unfinished_rounds = {repeat for repeat, _ in self.turns_left()}
        results = defaultdict(list)
        for entry in self._finals:
            if entry.repeat not in unfinished_rounds and entry.layout in self.finalists:
                results[entry.layout].append(entry.result)
        trials = {layout: _with_rounds(self.searched[layout], rounds) for layout, rounds in results.items()}
        for entry in self._failed_finals():
            result = replace(entry.result, reason=f"when measured again: {entry.result.reason}")
            trials[entry.layout] = self.searched[entry.layout]._replace(result=result)
        return trials

    def _choose_winner(self) -> tuple[Trial | None, list[Trial]]:
        """Return the winner, and the other trials that tie with it.

        Trials within the fastest one's spread tie, and the fastest of those that need the least memory wins.
        """
        contenders = self._contenders(self.trials.values())
        if not contenders:  # one that finished inside the margin is better than none
            finished = self._eligible(self.trials.values(), room_gib=None)
            return min(finished, key=_peak_gib, default=None), []
        search_leader = min(contenders, key=lambda trial: self.searched[trial.layout].seconds)
        if search_leader.rounds:  # then only times from the finals are compared
            contenders = [trial for trial in contenders if trial.rounds]
        fastest = contenders[0]
        max_seconds = fastest.seconds + (fastest.result.spread_seconds or 0)
        tied = [trial for trial in contenders if trial.seconds <= max_seconds]
        max_gib = _SAME_MEMORY_RATIO * min(map(_peak_gib, tied))
        winner = next(trial for trial in tied if _peak_gib(trial) <= max_gib)
        return winner, [trial for trial in tied if trial is not winner]

    def ranked(self) -> list[Trial]:
        """Return all trials: the winner, those that finished, those stopped as slow, and then the failures.

        Within each group the finalists come first, and otherwise the faster.
        """

        def place(trial: Trial) -> tuple[bool, bool, bool, bool, float]:
            status = trial.result.status
            return trial is not self.winner, status != "ok", status != "stopped", not trial.rounds, trial.seconds

        return sorted(self.trials.values(), key=place)

    def remark(self, trial: Trial) -> str | None:
        """Return what a trial said of itself, and why it stands where it does, unless its step time explains that."""
        remarks = [trial.result.reason]
        if trial.result.status == "ok":
            remarks.append(self._why_placed(trial))
        return "; ".join(filter(None, remarks)) or None

    def _why_placed(self, trial: Trial) -> str | None:
        """Explain the place of a finished trial, or return None if its step time does."""
        if trial.layout in self._contest.barred:
            return f"{self._contest.why_barred(trial.layout)}, so it cannot win".removeprefix("is ")
        if not trial.result.can_win(self._contest.room_gib):
            return f"leaves less than {MEMORY_MARGIN:.0%} of the memory free"
        winner = self.winner
        if winner is None or trial is winner:
            return None
        is_faster = trial.seconds < winner.seconds
        if trial in self.tied:
            return "ties with the winner, which has more memory to spare" if is_faster else "ties with the winner"
        if is_faster:
            return f"not in the finals: in the search, the winner took {self.searched[winner.layout].seconds:#.4g} s"
        return None


def _with_rounds(trial: Trial, rounds: list[Measurement]) -> Trial:
    """Return a finalist's trial with the timings of its rounds in the finals.

    The search's own timings are left out: they are the luck that made it a finalist.
    """
    timings = []
    for result in rounds:
        timings += result.timings
    compute_seconds = trial.result.compute_seconds
    if compute_seconds:
        compute_seconds = statistics.median(result.compute_seconds or 0 for result in rounds)
    remeasured = replace(trial.result, timings=timings, compute_seconds=compute_seconds)
    return trial._replace(result=remeasured, rounds=len(rounds))
