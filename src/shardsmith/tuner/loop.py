"""Feeds the search its trials within the budget, and then measures the finalists again, in turns.

`tuner/__init__.py` defines the terms, such as candidate, trial, contest, finals and rehearsal.
"""

import logging
import re
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shardsmith.config.layout import Layout
from shardsmith.config.tuning import TuneSettings
from shardsmith.errors import RunError
from shardsmith.measurement import Measurement
from shardsmith.run_folder import TuneFolder
from shardsmith.trainers.common.trials import Backend, TimeLimits
from shardsmith.tuner.forecast import Forecast, corrected_by_rehearsal
from shardsmith.tuner.journal import Entry, Journal
from shardsmith.tuner.search import MIN_TRIALS, Search
from shardsmith.tuner.standings import FINAL_ROUNDS, FINALIST_REACH, Contest, Standings

log = logging.getLogger(__name__)

_NO_LIMIT = 1e9  # seconds; JSON has no infinity
_SAME_FAILURES = 3  # if the first so many trials fail alike, the cause is not their layouts
_FAVOURITES = 2  # a rehearsal's fastest, which are measured first
_MAX_FINALS_SHARE = 0.3  # of the budget
_FIRST_START_FACTOR = 2  # on the time limit of another trainer's first trial, in which it builds things
_MAX_NAME_CHARACTERS = 200  # of a layout, in the name of its trial's folder
_MIN_FREE_BYTES = 2**16  # with less, the disk counts as full
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded")
_OUT_OF_TIME = "the budget, tune.max_seconds, ran out"


class Turn(NamedTuple):
    """One run of a layout that is about to be measured."""

    trial: int
    repeat: int  # 0 in the search, and then the round of the finals
    layout: Layout


# This is called twice for each turn: with None before it runs, and with its result afterwards.
TurnCallback = Callable[[Turn, Measurement | None], object]


def trial_folder(folder: TuneFolder, trial: int, repeat: int, layout: Layout) -> Path:
    """Return the folder of one run of a trial."""
    layout_name = re.sub(r"[^\w.-]", "", str(layout).replace(" ", "-"))
    first_run = folder.trials / f"{trial:03}-{layout_name[:_MAX_NAME_CHARACTERS]}"
    return first_run / f"repeat-{repeat}" if repeat else first_run


@dataclass
class Tuner:
    """Runs a search on a back end, going on from whatever its journal already holds.

    The back end is what runs a trial on one trainer (`trainers/common/trials.py`). The journal is the only lasting
    state: the standings are worked out from it after every turn, so a search that is interrupted loses only the trial
    in flight.
    """

    forecasts: Mapping[Layout, Forecast]  # of every candidate, and of every layout in the journal
    contest: Contest
    settings: TuneSettings
    backend: Backend
    journal: Journal
    folder: TuneFolder
    rehearsed: Mapping[Layout, Measurement] = field(default_factory=dict)  # of candidates, on one device
    around_run: Callable[[Turn], AbstractContextManager[object]] = nullcontext  # is entered for each run of a trial

    def __post_init__(self) -> None:
        self.search = Search(
            list(self.forecasts),
            corrected_by_rehearsal(self.forecasts, self.rehearsed, self.contest.room_gib),
            room_gib=self.contest.room_gib,
            barred=self.contest.barred,
            strategy=self.settings.strategy,
        )
        self.ending = "the search was interrupted"  # why no more layouts were tried, for the verdict
        self._has_warned = False
        self.standings = Standings(self.journal.entries, self.contest)
        if self._common_failure():  # the user has had the chance to mend its cause
            log.info("Every trial failed last time, so this starts afresh. Their logs: %s", self.journal.set_aside())
        self._update_standings()

    def run(self, on_turn: TurnCallback) -> None:
        """Run the search and then the finals. `on_turn` gets each run: before it with None, and after with a result."""
        self._run_search(on_turn)
        self._run_finals(on_turn)

    def _run_search(self, on_turn: TurnCallback) -> None:
        """Measure layouts until none is worth a trial, or the budget ends."""
        self._warn_of_few_trials()
        while turn := self._next_trial():
            self._run_turn(turn, on_turn)
            self._warn_of_few_trials()
            if failure := self._common_failure():
                self.ending = "every trial failed with the same error"
                raise RunError(f"Every trial so far failed in the same way. {failure.reason}\nSee {failure.log}")

    def _run_finals(self, on_turn: TurnCallback) -> None:
        """Measure the finalists again in rounds, as far as the budget allows."""
        while turns := self.standings.turns_left():
            repeat, layout = turns[0]
            rest_of_round = [finalist for number, finalist in turns if number == repeat]
            if self._seconds_to_rerun(rest_of_round) > self._seconds_left:
                break  # part of a round is of no use
            self._run_turn(Turn(trial=self.standings.searched[layout].number, repeat=repeat, layout=layout), on_turn)
            if self.journal.entries[-1].was_cut_short:
                break

    @property
    def _budget_seconds(self) -> float:
        return self.settings.max_seconds or _NO_LIMIT

    @property
    def _seconds_left(self) -> float:
        return self._budget_seconds - self.journal.spent_seconds

    @property
    def _trial_limit_seconds(self) -> float:
        """How long the next run may take."""
        limit = self.settings.trial_seconds or _NO_LIMIT
        if self.contest.starts_slowly and not self.journal.entries:
            limit *= _FIRST_START_FACTOR
        return min(self._seconds_left, limit)

    @property
    def _tried(self) -> dict[Layout, Entry]:
        """The latest entry of each layout that the search has tried. The finals are left out."""
        return {entry.layout: entry for entry in self.journal.entries if not entry.repeat}

    def _seconds_to_rerun(self, layouts: list[Layout]) -> float:
        """Return how long one more run of each of these layouts should take, going by their trials."""
        tried = self._tried
        return sum(tried[layout].seconds for layout in layouts)

    def _usual_seconds(self) -> float:
        """Return the median duration of the runs so far."""
        return statistics.median(entry.seconds for entry in self.journal.entries)

    def _update_standings(self) -> None:
        """Work out the standings from the journal, and tell the search every result, since earlier ones may change."""
        self.standings = Standings(self.journal.entries, self.contest)
        for layout, trial in self.standings.searched.items():
            self.search.tell(layout, trial.result)

    def _next_trial(self) -> Turn | None:
        """Choose the search's next run. If there is none, set `ending` and return None.

        The layout to beat runs first. Then come the trials that deserve another run, which keep their numbers, and only
        then new layouts.
        """
        if self._seconds_left <= 0:
            self.ending = _OUT_OF_TIME
            return None
        tried = self._tried
        next_number = len(tried) + 1
        if self.contest.own not in tried:
            return Turn(trial=next_number, repeat=0, layout=self.contest.own)
        for entry in tried.values():
            if self._deserves_another_run(entry):
                return Turn(trial=entry.trial, repeat=0, layout=entry.layout)
        layout = self._next_layout(tried)
        if layout is None:
            is_guided = self.settings.strategy == "guided"
            self.ending = "nothing left was likely to win" if is_guided else "the grid was complete"
        elif self.settings.max_trials and len(tried) >= self.settings.max_trials:
            self.ending = "tune.max_trials was reached"
        elif len(tried) >= MIN_TRIALS and self._must_save_time_for_finals():
            self.ending = _OUT_OF_TIME
        else:
            return Turn(trial=next_number, repeat=0, layout=layout)
        return None

    def _next_layout(self, tried: Mapping[Layout, Entry]) -> Layout | None:
        """Return an untried one of the rehearsal's fastest layouts, or else the search's choice."""
        fitting = [layout for layout, result in self.rehearsed.items() if result.can_win(self.contest.room_gib)]
        fitting.sort(key=lambda layout: self.rehearsed[layout].step_seconds or _NO_LIMIT)
        for favourite in fitting[:_FAVOURITES]:
            if favourite not in tried:
                return favourite
        return self.search.ask()

    def _must_save_time_for_finals(self) -> bool:
        """Tell whether one more trial would eat into the time that is reserved for the finals."""
        finals_seconds = FINAL_ROUNDS * self._seconds_to_rerun(self.standings.finalists)
        reserved_seconds = min(finals_seconds, _MAX_FINALS_SHARE * self._budget_seconds)
        return reserved_seconds > 0 and self._seconds_left < reserved_seconds + self._usual_seconds()

    def _deserves_another_run(self, entry: Entry) -> bool:
        """Tell whether a trial that was ended early should run again, since the reason for ending it no longer holds.

        A trial that was stopped as slow runs again if it is now within reach of the best, as when the layout that it
        trailed has turned out to be a mismatch. One that met its time limit runs again if it would now get more time.
        """
        if entry.layout in self.contest.barred and entry.layout != self.contest.own:
            return False
        trial = self.standings.searched[entry.layout]
        if trial.result.status == "stopped":
            best_seconds = self.standings.best_seconds
            return best_seconds is None or trial.seconds < FINALIST_REACH * best_seconds
        return entry.was_cut_short and self._trial_limit_seconds > entry.max_seconds

    def _warn_of_few_trials(self) -> None:
        """Warn, once, if a setting allows too few trials to check the forecasts."""
        num_allowed = self.settings.max_trials or MIN_TRIALS
        key = "max_trials"
        if self.journal.entries:
            num_affordable = len(self._tried) + int(max(0, self._seconds_left) / self._usual_seconds())
            if num_affordable <= num_allowed:
                num_allowed = num_affordable
                key = "max_seconds"
        if num_allowed < min(MIN_TRIALS, len(self.forecasts)) and not self._has_warned:
            log.warning(
                "tune.%s allows only %d trial(s). It takes four or more to check the planner.", key, num_allowed
            )
            self._has_warned = True

    def _run_turn(self, turn: Turn, on_turn: TurnCallback) -> None:
        """Measure a layout once, and record the result in the journal."""
        folder = self._cleared_folder(turn)
        limits = self._limits(turn)
        on_turn(turn, None)
        started = time.monotonic()
        started_at = time.time()
        with self.around_run(turn):
            result = self.backend.measure(turn.layout, folder, limits)
        if result.status == "failed" and self._is_disk_full(result):  # no fault of the layout, so not its result
            raise RunError(f"The disk of {self.folder.root} is full. Free some space, and the same command goes on.")
        entry = Entry(
            trial=turn.trial,
            repeat=turn.repeat,
            layout=turn.layout,
            result=result,
            seconds=time.monotonic() - started,
            max_seconds=limits.max_seconds,
            started_at=started_at,
        )
        self.journal.append(entry)
        self._update_standings()
        if not turn.repeat:
            result = self.standings.searched[turn.layout].result  # which the standings may have found a mismatch
        on_turn(turn, result)

    def _cleared_folder(self, turn: Turn) -> Path:
        """Return the folder for a run, after removing whatever a killed run has left in its place."""
        folder = trial_folder(self.folder, turn.trial, turn.repeat, turn.layout)
        if turn.repeat:
            leftovers = [folder]
        else:
            leftovers = list(self.folder.trials.glob(f"{turn.trial:03}-*"))  # that run may have had another layout
        for leftover in leftovers:
            shutil.rmtree(leftover, ignore_errors=True)
        return folder

    def _limits(self, turn: Turn) -> TimeLimits:
        """Return the limits of a run. Neither a finalist nor the user's own layout is ended for being slow."""
        runs_to_the_end = turn.repeat > 0 or turn.layout == self.contest.own
        forecast = self.forecasts[turn.layout]
        return TimeLimits(
            max_seconds=self._trial_limit_seconds,
            expected_step_seconds=0 if forecast.is_rough else forecast.step_seconds,
            best_step_seconds=None if runs_to_the_end else self.standings.best_seconds,
        )

    def _is_disk_full(self, result: Measurement) -> bool:
        """Tell whether a failed run may have failed for lack of disk space."""
        free_bytes = shutil.disk_usage(self.folder.root).free
        return bool(_FULL_DISK.search(result.reason or "")) or free_bytes < _MIN_FREE_BYTES

    def _common_failure(self) -> Measurement | None:
        """Return the first trial's result, if enough have run and all have failed with its error, numbers aside."""
        results = [trial.result for trial in self.standings.searched.values()]
        num_needed = min(_SAME_FAILURES, len(self.forecasts), self.settings.max_trials or _SAME_FAILURES)
        if len(results) < num_needed:
            return None
        errors = {re.sub(r"\d+", "", result.reason or "") for result in results}
        if len(errors) == 1 and all(result.status == "failed" for result in results):
            return results[0]
        return None
