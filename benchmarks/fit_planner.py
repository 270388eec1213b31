"""Fits the planner's constants to tables of published runs, and predicts each run from a fit that left it out.

    python benchmarks/fit_planner.py RUNS.csv MODERN.csv OUT_FOLDER [--folds 4] [--plot docs/accuracy.svg]

It prints the constants of the fit to all runs, which are the ones to write into the profiles and the traits. OUT_FOLDER
gets both tables with their predictions: the first with its groups left out in folds, the second with each
model in turn.
"""

import argparse
import math
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from shardsmith.files import write_csv
from shardsmith.planner.runs import read_runs
from shardsmith.planner.step_time import StepTime
from shardsmith.trainers.traits import TRAITS, traits_name_of_run, traits_of_run

# Cards that share constants.
KINDS = {
    "h100": ("h100-80gb", "h100-96gb", "h800-80gb", "h200-141gb"),
    "blackwell": ("b200-180gb", "gb200-186gb", "b300-288gb", "gb300-288gb"),
    "ultra": ("b300-288gb", "gb300-288gb"),
}
NOTED_FAULTS = ("allocator slowed", "known slow path", "deterministic mode", "one micro batch")
PRIOR_WEIGHT = 0.02  # a constant that the runs do not pin down stays near its guess
ROBUST_BEYOND = 0.08  # larger errors, in log time, count linearly
RANKING_WEIGHT = 3  # of a run's error relative to its group's
NUDGE = 0.01  # in logarithms, for the slopes


class Constant(NamedTuple):
    owner: str  # a profile, a kind of card, a trainer, "core" for those on Megatron Core, or "all"
    key: str  # of Hardware or of Traits
    guess: float
    most: float = math.inf
    least: float = 1e-3


# Of two that apply to a run, the later counts.
CONSTANTS = [
    Constant("all", "idle_outputs", 1e6),
    Constant("all", "operand_passes", 0.5),
    Constant("all", "link_efficiency", 0.75, 0.95),
    Constant("all", "network_efficiency", 0.6, 0.9),
    Constant("all", "link_latency_us", 5, 10),
    Constant("all", "network_latency_us", 20),
    Constant("all", "score_bytes", 30),
    Constant("all", "memory_efficiency", 0.75, 0.9),
    Constant("all", "collective_host_ms", 0.1),
    Constant("all", "fp8_efficiency", 0.9, 1.1),
    Constant("all", "grouped_speed", 0.85, 1),
    Constant("all", "expert_weight_bytes", 8),
    Constant("all", "dispatch_speed", 1, 1.5),
    Constant("all", "routing_skew", 0.4),
    Constant("all", "routing_host_ms", 3),
    *(Constant(card, "matmul_efficiency", 0.7, 0.92) for card in ("a100-40gb", "a100-80gb", "h100", "blackwell")),
    Constant("ultra", "matmul_efficiency", 0.55),
    Constant("a100-80gb", "idle_outputs", 1.5e6),
    Constant("blackwell", "link_efficiency", 0.75, 0.9),
    Constant("blackwell", "attention_efficiency", 0.45),  # the others' are those of FlashAttention-2's paper
    Constant("ultra", "attention_efficiency", 0.5, 0.6),
    *(Constant(trainer, "traffic", 1.5, least=1) for trainer in ("core", "deepspeed", "composer", "nanotron")),
    *(Constant(trainer, "layer_host_ms", 2) for trainer in ("core", "deepspeed", "composer", "nanotron")),
    *(Constant(trainer, "attention_speed", 0.8) for trainer in ("composer", "fsdp")),
    *(Constant(trainer, "rounding_bytes", 6) for trainer in ("core", "fsdp")),
    *(Constant(trainer, "logit_traffic", 4, least=2) for trainer in ("megatron", "nemo")),
    Constant("fsdp", "traffic", 3, least=1),
    Constant("fsdp", "compiled_traffic", 1.3, least=1),
    Constant("deepspeed", "collective_host_ms", 0.1),
    Constant("deepspeed", "transfer_host_ms", 0.5),
    Constant("deepspeed", "accumulation_traffic", 1.5, least=1),
    Constant("core", "expert_overlap", 1.5, 3),
    Constant("core", "expert_host_ms", 0.1),
    Constant("core", "graphed_host", 0.5, 1),
    Constant("nemo", "matmul_speed", 1.0, 1.25),
]


def is_usable(cells):
    """Leaves out what the table's notes call a fault of the cluster, or a model that the columns misdescribe."""
    is_faulty = cells["source"] == "hf_ultrascale" and int(cells["gpus"]) > 8 and "1" not in (cells["pp"], cells["tp"])
    is_faulty |= any(words in cells["notes"] for words in NOTED_FAULTS)
    is_faulty |= cells["gpu"] == "mi300x-192gb"  # three runs of one job cannot check a profile
    is_misdescribed = int(cells["experts"]) and "model_name" not in cells
    return cells["status"] == "ok" and not is_faulty and not is_misdescribed


def owners(run):
    card = run.hardware.name
    kinds = {kind for kind, cards in KINDS.items() if card in cards}
    kin = traits_name_of_run(run)
    return {"all", card, kin, *kinds, *["core"] * TRAITS[kin].uses_transformer_engine}


def set_up(run, values):
    """The traits and the profile of a run under these constants."""
    its = owners(run)
    own = {one.key: float(value) for one, value in zip(CONSTANTS, values, strict=True) if one.owner in its}
    usual = traits_of_run(run)
    traits = replace(usual, **{key: own.pop(key) for key in list(own) if hasattr(usual, key)})
    return traits, run.hardware.model_copy(update=own)


def as_noted(row):
    """Only the fit reads the notes."""
    if "model_name" not in row.cells:
        return row.run
    notes = row.cells["notes"]
    noted = {
        "balanced_routing": "balanced routing" in notes,
        "dispatcher": "deepep" if "deepep" in notes or "hybridep" in notes else "alltoall",
        "overlapped_all_to_all": "all-to-all overlapped" in notes,
        "cuda_graphs": "CUDA graphs" in notes,
    }
    return row.run.model_copy(update=noted)


class Group:
    """Usable runs that differ only in their layouts."""

    def __init__(self, rows, weights):
        self.rows, self.run = rows, as_noted(rows[0])
        cases = [as_noted(row).case(traits_of_run(row.run)) for row in rows]
        self.setting, self.layouts = cases[0].setting, [case.layout for case in cases]
        self.log_seconds = np.log([float(row.cells["step_time_s"]) for row in rows])
        self.weights = np.tile([weights[id(row)] for row in rows], 2) ** 0.5
        self.own = [number for number, one in enumerate(CONSTANTS) if one.owner in owners(self.run)]

    def residuals(self, logs):
        """In log time: each run's error, and each run's beyond the group's, weighted to the fast runs."""
        traits, profile = set_up(self.run, np.exp(logs))
        time = StepTime(replace(self.setting, profile=profile, traits=self.run.as_set_up(traits, profile)))
        errors = np.log([time.seconds(layout) for layout in self.layouts]) - self.log_seconds
        nearness = np.exp(self.log_seconds.min() - self.log_seconds) ** 2
        errors = np.append(errors, RANKING_WEIGHT * nearness * (errors - np.average(errors, weights=nearness)))
        return self.weights * errors / (1 + (errors / ROBUST_BEYOND) ** 2) ** 0.25

    def slopes(self, logs):
        slopes, here = np.zeros((2 * len(self.rows), len(logs))), self.residuals(logs)
        for number in self.own:
            slopes[:, number] = (self.residuals(logs + NUDGE * (np.arange(len(logs)) == number)) - here) / NUDGE
        self.own = [number for number in self.own if slopes[:, number].any()]
        return slopes


def groups_of(rows):
    """Every source of 30 layouts or more weighs the same, and so does every layout of a source, however repeated."""
    rows, members = [row for row in rows if is_usable(row.cells)], defaultdict(list)

    def layout(row):
        cells = row.cells
        if "model_name" not in cells:
            return cells["source"], id(row)
        return cells["source"], row.run.shape, cells["gpu"], cells["fp8"], row.run.layout._replace(dp=1)

    repeats = Counter(map(layout, rows))
    sizes = Counter(source for source, *_ in repeats)
    weights = {id(row): 1 / repeats[layout(row)] / max(sizes[row.cells["source"]], 30) for row in rows}
    for row in rows:  # today's runs of one group differ in their software
        members[id(row) if "model_name" in row.cells else row.cells["group"]].append(row)
    return [Group(group, weights) for group in members.values()]


def in_use(groups):
    """The logarithms of the constants as the planner has them now, from which a fit is quick."""
    values = []
    for number, one in enumerate(CONSTANTS):
        overridden = {other.owner for other in CONSTANTS[number + 1 :] if other.key == one.key}
        run = next(g.run for g in groups if number in g.own and not overridden & owners(g.run))
        traits = traits_of_run(run)
        value = getattr(traits if hasattr(traits, one.key) else run.hardware, one.key) or one.guess
        values.append(min(max(value, one.least * 1.001), one.most * 0.999))
    return np.log(values)


def fit(groups, start, slopes=None):
    """The constants' logarithms. A fit that leaves some groups out starts from the whole one, and keeps its slopes."""
    guesses = np.log([one.guess for one in CONSTANTS])

    def residuals(logs):
        return np.concatenate([PRIOR_WEIGHT * (logs - guesses), *(group.residuals(logs) for group in groups)])

    def jacobian(logs):
        each = [slopes[group] if slopes else group.slopes(logs) for group in groups]
        return np.concatenate([PRIOR_WEIGHT * np.eye(len(logs)), *each])

    bounds = np.log([[one.least for one in CONSTANTS], [one.most for one in CONSTANTS]])
    return least_squares(residuals, start, jacobian, bounds, ftol=3e-4).x


def held_out(folds, groups, whole, slopes):
    answers = {}
    for fold in folds:
        left_out = set(map(id, fold))
        values = np.exp(fit([group for group in groups if id(group.rows[0]) not in left_out], whole, slopes))
        answers |= {id(row): row.answered(row.run.case(*set_up(row.run, values))) for row in fold}
    return answers


def plot(rows, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(6, 5), layout="constrained")
    sources = defaultdict(list)
    for row in filter(is_usable, rows):
        today = "today's, with experts" if int(row["experts"]) else "today's, dense"
        point = float(row["step_time_s"]), row["predicted_step_time_s"]
        sources[today if "model_name" in row else row["source"]].append(point)
    for source, points in sorted(sources.items(), key=lambda item: -len(item[1])):
        look = {"marker": "+", "s": 22, "linewidths": 0.8} if "today" in source else {"s": 7, "linewidths": 0}
        axes.scatter(*zip(*points, strict=True), label=f"{source} ({len(points)})", rasterized=True, **look)
    axes.set(xscale="log", yscale="log", xlabel="measured step, seconds", ylabel="predicted step, seconds")
    axes.axline((1, 1), (10, 10), color="grey", linewidth=0.6, zorder=0)
    axes.legend(frameon=False, markerscale=2)
    figure.savefig(path, dpi=130, metadata={"Date": None})


def report(rows):
    for name, has_experts in ("dense", False), ("with experts", True):
        members = [row for row in rows if bool(int(row["experts"])) == has_experts]
        seconds, low, predicted, high = (
            np.array([float(row[key]) for row in members])
            for key in (
                "step_time_s",
                "predicted_step_time_low_s",
                "predicted_step_time_s",
                "predicted_step_time_high_s",
            )
        )
        error, inside = np.median(abs(predicted / seconds - 1)), np.mean((low <= seconds) & (seconds <= high))
        fits = np.mean([row["predicted_fits"] for row in members])
        print(f"{name}: {len(members)} runs, time error {error:.1%}, in range {inside:.1%}, said to fit {fits:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("modern", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--folds", type=int, default=4, help="0 only prints the constants")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()

    older, modern = list(read_runs(args.runs)), list(read_runs(args.modern))
    whole = fit(groups := groups_of(older + modern), in_use(groups))
    for constant, value in zip(CONSTANTS, np.exp(whole), strict=True):
        print(f"{constant.owner:12} {constant.key:22} {value:.3g}", flush=True)
    if not args.folds:
        return
    # Groups are dealt in turn, so that each source has some in every fit.
    names = [name for _, name in sorted({(row.cells["source"], row.cells["group"]) for row in older})]
    folds = [[row for row in older if row.cells["group"] in names[fold :: args.folds]] for fold in range(args.folds)]
    models = sorted({row.cells["model_name"] for row in modern})
    folds += [[row for row in modern if row.cells["model_name"] == model] for model in models]
    answers = held_out(folds, groups, whole, {group: group.slopes(whole) for group in groups})
    for path, rows in (args.runs, older), (args.modern, modern):
        write_csv(args.output / path.name, [answers[id(row)] for row in rows])
    report([answers[id(row)] for row in modern])
    if args.plot:
        plot(list(answers.values()), args.plot)


if __name__ == "__main__":
    main()
