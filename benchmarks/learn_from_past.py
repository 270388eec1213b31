"""What a few past runs teach: for each source with several models, as if its trainer had never been seen.

    python benchmarks/learn_from_past.py RUNS.csv MODERN.csv [SOURCE ...] [--runs 16] [--draws 3]

The constants are fitted without the source, and its trainer gets the traits of an unknown one.
Random runs of each model in turn
are learned from, and the source's other models are predicted. Then the tuner is replayed under the same handicap.
"""

import argparse
import random
import statistics
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from fit_planner import fit, groups_of, in_use, is_usable, set_up
from replay import best_after, replay

from shardsmith.api.past_runs import past_of_row
from shardsmith.planner.learning import LearnedFactors, learn
from shardsmith.planner.runs import read_runs

MOST_MODELS = 4  # of a source, that take a turn at teaching: those with enough finished runs, if it has any


def as_stranger(row):
    return row._replace(run=row.run.model_copy(update={"framework": "stranger"}))


def scores(rows, cases, lessons):
    answers = [
        row.answered(case._replace(setting=lessons.setting(past))) for row in rows for case, past in [cases[id(row)]]
    ]
    timed = [one for one in answers if is_usable(one)]
    finished, failed = (
        [one["predicted_fits"] for one in answers if one["status"] == status] for status in ("ok", "oom")
    )
    low, seconds, high = ("predicted_step_time_low_s", "step_time_s", "predicted_step_time_high_s")
    return {
        "time error": statistics.median(abs(one["predicted_step_time_s"] / float(one[seconds]) - 1) for one in timed),
        "in range": np.mean([one[low] <= float(one[seconds]) <= one[high] for one in timed]),
        "said to fit": np.mean(finished),
    } | ({"failures foreseen": 1 - np.mean(failed)} if failed else {})


def study(source, rows, values, args):
    cases, by_model = {}, defaultdict(list)
    for row in rows:
        case = row.run.case(*set_up(row.run, values))
        cases[id(row)] = case, past_of_row(row.run, row.cells, case)
        by_model[row.cells["model"]].append(row)
    before, after = [], []
    finished = Counter(row.cells["model"] for row in rows if row.cells["status"] == "ok")
    teachers = [model for model, count in finished.most_common() if count >= args.runs] or list(finished)
    for model in teachers[:MOST_MODELS]:
        if not any(is_usable(row.cells) for row in rows if row.cells["model"] != model):
            continue
        others = [row for row in rows if row.cells["model"] != model]
        before.append(scores(others, cases, LearnedFactors({}, {})))
        for draw in range(args.draws if len(by_model[model]) > args.runs else 1):
            drawn = random.Random(draw).sample(by_model[model], min(args.runs, len(by_model[model])))
            after.append(scores(others, cases, learn([cases[id(row)][1] for row in drawn])))
    for name in before[0]:
        was, now = ([one[name] for one in side] for side in (before, after))
        print(f"{source:18} {name:18} {np.mean(was):6.1%} -> {np.mean(now):6.1%} ({min(now):.1%} to {max(now):.1%})")
    if ratio := best_after(4, replay(rows, case_of=lambda row: cases[id(row)][0])):
        print(f"{source:18} the tuner's best after four trials: {ratio:.3f} of the best", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, nargs=2)
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--runs", type=int, default=16)
    parser.add_argument("--draws", type=int, default=3)
    args = parser.parse_args()
    rows, sources = [row for table in args.tables for row in read_runs(table)], defaultdict(list)
    whole = in_use(groups := groups_of(rows))
    slopes = {group: group.slopes(whole) for group in groups}
    for row in rows:
        sources[row.cells["source"]].append(as_stranger(row))
    for source, own in sources.items():
        if source in args.sources or (not args.sources and len({row.cells["model"] for row in own}) > 1):
            rest = [group for group in groups if group.rows[0].cells["source"] != source]
            study(source, own, np.exp(fit(rest, whole, slopes)), args)


if __name__ == "__main__":
    main()
