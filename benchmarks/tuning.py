"""The guided search against the grid, live, under a memory cap that rules out a third of the layouts.

python benchmarks/tuning.py [--runs 10] [key=value ...]

It first times the search's own work, and the start and end of a trial.
"""

import argparse
import csv
import random
import statistics
import tempfile
import time
from collections import Counter
from itertools import product
from pathlib import Path

from shardsmith import Forecast, Measurement, Search, load_config, tune
from shardsmith.config.layout import Layout
from shardsmith.files import LineFollower
from shardsmith.launch.launcher import Launcher
from shardsmith.planner.choice import search_space
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.devices import look_at_device, resolve_devices
from shardsmith.resolve.resolving import predictor_for
from shardsmith.trainers.common.trials import TimeLimits
from shardsmith.trainers.native.trials import NativeBackend
from shardsmith.training.job import Job

SMALL = Path(__file__).with_name("shapes") / "small-llama.yaml"
UNLIMITED = {"tune": {"max_trials": None, "max_seconds": 36000}, "data": {"paths": [], "synthetic": True}}
ROUNDS = 7


def time_the_choice():
    """100,000 candidates that differ in nine keys, over 50 trials of which a fifth run out of memory."""
    generator, sizes = random.Random(0), [1, 2, 4, 8, 16]
    candidates = list(product(sizes, sizes, sizes, sizes, sizes, range(4), "ab", "ab", "ab"))
    forecasts = []
    for _ in candidates:
        needs, parts = [generator.random() for _ in range(6)], [generator.random() / 5 for _ in range(4)]
        forecasts.append(Forecast(1 + generator.random(), sum(needs), parts, needs))
    started = time.perf_counter()
    search, took = Search(candidates, forecasts, room_gib=4), []
    setup, candidate = time.perf_counter() - started, search.ask()
    while candidate and len(took) < 50:
        result = Measurement("oom") if generator.random() < 0.2 else Measurement("ok", [1 + generator.random()], 3)
        started = time.perf_counter()
        search.tell(candidate, result)
        candidate = search.ask()
        took.append(time.perf_counter() - started)
    print(f"{len(candidates):,} candidates: set-up {setup:.2f} s; slowest of {len(took)} choices {max(took):.2f} s")


def time_the_overhead(backend, layout, scratch):
    """All of a trial's time that is not inside a step."""
    overheads = []
    for index in range(10):
        started = time.perf_counter()
        backend.measure(layout, folder := scratch / f"overhead-{index}", TimeLimits(600))
        steps = sum(line["step_seconds"] for line in LineFollower(folder / "metrics.jsonl").read_new())
        overheads.append(time.perf_counter() - started - steps)
    print(f"starting and ending a trial: median {statistics.median(overheads):.2f} s, worst {max(overheads):.2f} s")


def timed_search(config, folder, strategy):
    started = time.perf_counter()
    result = tune(config.updated(run={"dir": str(folder)}, tune={"strategy": strategy}))
    seconds, layout = time.perf_counter() - started, Layout.of(result.best)
    with (folder / "tune/results.csv").open() as file:
        statuses = Counter(row["status"] for row in csv.DictReader(file))
    print(f"{strategy:6} {seconds:5.0f} s  {layout}  {dict(statuses)}", flush=True)
    return layout, seconds


def judge(backend, layouts, scratch, count=ROUNDS):
    """Each layout's median over rounds taken in turns, and the usual deviation of one trial from it."""
    rounds = {layout: [] for layout in layouts}
    for number in range(count):
        for index, layout in list(enumerate(rounds))[:: -1 if number % 2 else 1]:
            rounds[layout].append(backend.measure(layout, scratch / f"{number}-{index}", TimeLimits(600)).step_seconds)
    noise = statistics.median(statistics.stdev(times) / statistics.median(times) for times in rounds.values())
    return {layout: statistics.median(times) for layout, times in rounds.items()}, noise


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args()
    time_the_choice()
    with Launcher() as launcher, tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch)
        config = resolve_devices(resolve_model(load_config(SMALL, UNLIMITED, *args.overrides)), launcher)
        space = search_space(config, predictor_for(config, look_at_device(config.cluster.device, launcher)))
        time_the_overhead(NativeBackend(Job(config=config), launcher), next(iter(space)), scratch)
        if not args.runs:
            return
        cap = statistics.quantiles([prediction.peak_gib for prediction in space.values()], n=3)[1]
        config = config.updated(cluster={"memory_limit_gib": cap})
        print(f"{len(space)} layouts, capped at {cap * 1024:.1f} MiB", flush=True)
        best, grid_seconds = timed_search(config, scratch / "grid", "grid")
        picks = [timed_search(config, scratch / f"guided-{run}", "guided") for run in range(args.runs)]
        seconds, noise = judge(NativeBackend(Job(config=config), launcher), [best, *dict(picks)], scratch)
    ratios = [seconds[layout] / seconds[best] for layout, _ in picks]
    print(f"each pick's step time over the grid's: {', '.join(f'{ratio:.3f}' for ratio in ratios)}")
    print(f"within the noise of {noise:.1%}: {sum(ratio <= 1 + noise for ratio in ratios)} of {args.runs}")
    print(f"longest guided search over the grid: {max(took for _, took in picks) / grid_seconds:.2f}")


if __name__ == "__main__":
    main()
