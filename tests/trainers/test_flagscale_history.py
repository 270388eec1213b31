"""The order of FlagScale's history.csv."""

import csv

import pytest
from test_dialects import EXAMPLE

from shardsmith import Measurement, load_config
from shardsmith.config.layout import Layout
from shardsmith.trainers.flagscale.dialect import FLAGSCALE_TREE
from shardsmith.tuner.journal import Entry

# As the standings rank them: the winner, a finalist that was slow in the finals, and then the others.
RANKED = [("ok", 2.0), ("ok", 4.0), ("ok", 1.0), ("ok", 5.0), ("stopped", 3.0), ("oom", None)]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("s", ["2000.0", "1000.0", "3000.0", "4000.0", "5000.0", ""]),
        ("higher", ["2.0", "5.0", "4.0", "3.0", "1.0", ""]),
    ],
)
def test_it_is_sorted_by_performance_after_the_winner(tmp_path, unit, expected):
    config = load_config(EXAMPLE, f"run.dir={tmp_path}", f"backend.step_unit={unit}")
    trials = []
    for number, (status, figure) in enumerate(RANKED, 1):
        row = dict.fromkeys(["step_seconds", "metric", "peak_gib", "reason", "trainer"]) | Layout().settings()
        row |= {"trial": number, "status": status, "is_winner": number == 1}
        row["step_seconds" if unit == "s" else "metric"] = figure
        trials.append((row, Entry(number, 0, Layout(), Measurement(status), seconds=1, max_seconds=9)))
    FLAGSCALE_TREE.write_history(config, [], trials)
    with (tmp_path / "auto_tuner/history.csv").open() as file:
        assert [row["performance"] for row in csv.DictReader(file)] == expected
