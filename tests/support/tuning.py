"""A tuner over made-up trials, on a clock that only they advance."""

from types import SimpleNamespace

from shardsmith import Forecast, Measurement
from shardsmith.config.layout import Layout
from shardsmith.config.tuning import TuneSettings
from shardsmith.run_folder import TuneFolder
from shardsmith.tuner import loop
from shardsmith.tuner.agreement import Tolerance
from shardsmith.tuner.journal import Journal
from shardsmith.tuner.results import Basis, Results
from shardsmith.tuner.standings import Contest

TRIAL_SECONDS = 10


def ok(seconds, peak=1.0, spread=0.0, norm=1.0):
    return Measurement("ok", [seconds - 2 * spread, seconds, seconds + 2 * spread], peak, losses=[5], grad_norms=[norm])


class Bench:
    """`answers` has, by micro batch, a result or a list of one per run. The first is the user's own layout."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.now, self.runs = TuneFolder(folder), 0, []
        monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: self.now, time=lambda: 0))

    def measure(self, layout, folder, limits):
        answer = self.answers[layout.micro_batch]
        answer = answer[self.runs.count(layout.micro_batch)] if isinstance(answer, list) else answer
        self.runs.append(layout.micro_batch)
        self.now += min(TRIAL_SECONDS, limits.max_seconds)
        if isinstance(answer, BaseException):
            raise answer
        return answer if limits.max_seconds >= TRIAL_SECONDS else Measurement("timeout")

    def tune(self, answers, barred=(), **settings):
        self.answers = answers
        settings, journal = TuneSettings(strategy="grid", **settings), Journal(self.folder, {})
        layouts = [*(Layout(micro_batch=size) for size in answers), *(entry.layout for entry in journal.entries)]
        forecasts = dict.fromkeys(layouts, Forecast(1, 1))
        barred = {Layout(micro_batch=size) for size in barred}
        contest = Contest(next(iter(forecasts)), barred, 10, Tolerance(1e-5, 1e-3, False))
        tuner = loop.Tuner(forecasts, contest, settings, self, journal, self.folder)
        tuner.run(lambda *_: None)
        results = Results(tuner, Basis("a mock", "your layout", 10, step_tokens=1000, ideal_seconds=0.5))
        self.rows = {row["micro_batch"]: row for row in results.measured() + results.skipped()}
        self.verdict = " ".join(results.verdict())
        return tuner.standings.winner and tuner.standings.winner.layout.micro_batch
