"""The ask/tell search, on made-up costs and on published runs."""

import json
import random
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardsmith import Forecast, Measurement, Search

GRID = [
    {"tp": tp, "micro": micro, "zero": zero, "schedule": schedule}
    for tp, micro, zero, schedule in product([1, 2, 4, 8], [1, 2, 4, 8, 16], range(4), ["a", "b", "c"])
]


def believed(one):
    return (
        (1 + 0.06 * one["tp"])
        * (1 + 0.3 / one["micro"])
        * (1 + 0.03 * one["zero"])
        * 1.08 ** "abc".index(one["schedule"])
    )


def run(search, answer):
    tried = []
    while (candidate := search.ask()) is not None:
        tried.append(candidate)
        search.tell(candidate, answer(candidate))
    return tried


def timed(cost):
    return lambda one: Measurement("ok", [cost(one)])


def test_with_true_forecasts_it_takes_the_best_first_and_stops_soon():
    search = Search(GRID, [Forecast(believed(one), 1) for one in GRID])
    tried = run(search, timed(believed))
    assert tried[0] == search.best == min(GRID, key=believed)
    assert len(tried) <= len(GRID) / 20
    assert [reason for _, reason in search.skipped()] == ["unlikely to beat the best"] * (len(GRID) - len(tried))


@pytest.mark.parametrize(
    "error",
    [
        lambda one: one["tp"] ** -0.35,
        lambda one: one["micro"] ** 0.3,
        lambda one: 0.9 ** one["zero"],
        lambda one: 0.7 if one["schedule"] == "c" else 1,
        lambda one: 0.7 if one["zero"] == 3 else 1,
    ],
    ids=["tp", "micro", "zero", "schedule", "one stage"],
)
def test_it_finds_the_winner_when_the_forecasts_have_a_whole_dimension_backwards(error):
    def true(one):
        return 3 * believed(one) * error(one)

    search = Search(GRID, [Forecast(believed(one), 1) for one in GRID])
    tried = run(search, timed(true))
    assert true(tried[0]) > 1.05 * true(search.best)
    assert search.best == min(GRID, key=true)
    assert len(tried) <= len(GRID) / 10


@pytest.mark.parametrize("seed", range(5))
def test_it_does_not_chase_noise(seed):
    generator = random.Random(seed)

    def answer(one):
        trial = believed(one) * generator.lognormvariate(0, 0.1)
        return Measurement("ok", [trial * generator.lognormvariate(0, 0.06) for _ in range(5)])

    tried = run(Search(GRID, [Forecast(believed(one), 1) for one in GRID]), answer)
    assert min(GRID, key=believed) in tried and len(tried) <= len(GRID) / 10


def test_it_needs_no_forecasts():
    search = Search(GRID)
    assert len(run(search, timed(believed))) <= len(GRID) / 5
    assert search.best == min(GRID, key=believed)


@pytest.mark.parametrize("factor", [0.6, 1.6])
def test_it_corrects_memory_forecasts(factor):
    def peak(one):
        return 4 + one["micro"] / one["tp"] + 2 / (1 + one["zero"])

    def answer(one):
        return Measurement("oom") if peak(one) > 10.5 else Measurement("ok", [believed(one)], peak(one))

    search = Search(GRID, [Forecast(believed(one), factor * peak(one)) for one in GRID], room_gib=10.5)
    assert len(run(search, answer)) <= len(GRID) / 10
    assert search.best == min((one for one in GRID if peak(one) <= 10.5), key=believed)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, unique=True), st.integers(0, 15))
def test_pruning_never_drops_a_candidate_that_fits_whatever_each_kind_really_costs(needs, room):
    def fits(one):
        return 0.2 * one[0] + 3 * one[1] <= room

    search = Search(needs, [Forecast(1, sum(one), needs=one) for one in needs], strategy="grid")
    tried = run(search, lambda one: Measurement("ok", [1]) if fits(one) else Measurement("oom"))
    assert set(filter(fits, needs)) <= set(tried)
    for place, later in enumerate(tried):
        assert not any(not fits(one) and one[0] <= later[0] and one[1] <= later[1] for one in tried[:place])
    assert all("ran out" in reason for _, reason in search.skipped())


def test_only_a_finished_allowed_trial_with_room_can_be_the_best():
    search = Search("abcde", room_gib=10, barred="a")
    results = [("ok", 1), ("mismatch", 1), ("stopped", 1), ("ok", 11), ("ok", 10)]
    for seconds, (name, (status, peak)) in enumerate(zip("abcde", results, strict=True), 1):
        search.tell(name, Measurement(status, [seconds], peak))
    assert (search.best, search.ask()) == ("e", None)


def test_replay_of_the_runs_that_the_planner_and_the_priors_were_fitted_to(test_data, tmp_path):
    runs, scorer = test_data / "runs/runs.csv", test_data.parent / "tools/score_runs.py"
    subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "benchmarks/replay.py", runs, tmp_path / "o"], check=True
    )
    scores = json.loads(subprocess.check_output([sys.executable, scorer, runs, tmp_path / "o", "--json"]))
    ranked = [figures for figures in scores.values() if figures]
    assert len(ranked) == 4
    assert all(figures["after4"] <= 1.015 and figures["after8"] <= 1.005 for figures in ranked), scores


def test_one_failure_corrects_the_memory_of_every_layout_by_kind():
    """Two are heavy in activations and one in weights. All are predicted to fit alike."""
    loadings = {"failed": (0, 0.3), "like it": (0, 0.3), "unlike it": (0.3, 0)}
    forecasts = [
        Forecast(seconds, 9, memory_loadings=one) for seconds, one in zip((1, 1, 1.02), loadings.values(), strict=True)
    ]
    search = Search(list(loadings), forecasts, room_gib=10)
    search.tell("failed", Measurement("oom"))
    assert search.ask() == "unlike it"


def test_a_doubtful_fit_is_tried_if_it_would_be_faster():
    search = Search(["safe", "doubtful", "huge"], [Forecast(1, 6), Forecast(0.8, 10.5), Forecast(0.7, 40)], room_gib=10)
    assert set(run(search, lambda one: Measurement("ok", [1]))[:2]) == {"safe", "doubtful"}
