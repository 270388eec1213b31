"""Learning curves on real text: Sophia beside AdamW, and a poisoned run with and without the guard.

python benchmarks/curves.py TEXT [-o docs/curves.svg] [key=value ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

from shardsmith import load_config, train
from shardsmith.files import LineFollower

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.poison import poisoned

BASE = {
    "model": {"layers": 2, "hidden": 96, "heads": 4},
    "data": {"seq_len": 96},
    "train": {"global_batch": 16, "steps": 1000, "precision": "fp32"},
    "optimizer": {"warmup_steps": 50},
    "layout": {"dp": 2, "micro_batch": 8, "zero": 0},
    "run": {"eval_every": 50, "save_every": 100, "tensorboard": False},
}
RATES = {"adamw": [2e-3, 6e-3, 2e-2], "sophia": [1e-4, 3e-4, 1e-3]}
# By the schedule. A decaying run has time to heal, and a constant one is like the middle of a long run.
JUNK = {"cosine": [*range(200, 1000, 20), *range(601, 631)], "constant": [*range(200, 960, 20), *range(966, 996)]}


def curve(config, name):
    train(config)
    lines = LineFollower(Path(config.run.dir, "metrics.jsonl")).read_new()
    skipped, seconds = sum(bool(line["skip_reason"]) for line in lines), sum(line["step_seconds"] for line in lines)
    print(f"{name}: validation loss {lines[-1]['val_loss']:.4f}, {skipped} steps skipped, {seconds:.0f} s", flush=True)
    return {line["step"]: line["val_loss"] for line in lines if line["val_loss"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-o", "--output", default="curves.svg")
    options, scratch = parser.parse_args(), tempfile.TemporaryDirectory()

    def config(*more):
        place = {"data": {"paths": [options.text]}, "run": {"dir": tempfile.mkdtemp(dir=scratch.name)}}
        return load_config(BASE, place, *more, *options.overrides)

    best = {}
    for name, rates in RATES.items():  # with the guard on, to show what it does to a clean run
        settings = {lr: config(f"optimizer={{name: {name}, lr: {lr}}}", "guard.enabled=true") for lr in rates}
        tried = {lr: curve(one, f"{name} at {lr}") for lr, one in settings.items()}
        best[name] = min(tried.items(), key=lambda item: item[1][max(item[1])])
    lr = best["adamw"][0]
    charts = {"Optimizers": {f"{name}, lr {lr:g}": losses for name, (lr, losses) in best.items()}}
    for schedule, junk in JUNK.items():
        recipe = f"optimizer={{lr: {lr}, schedule: {schedule}}}"
        clean = best["adamw"][1] if schedule == "cosine" else curve(config(recipe, "guard.enabled=true"), "clean")
        charts[title := f"Poisoned, {schedule} rate"] = {"clean": clean}
        for name in ("guarded", "unguarded"):
            spoilt = poisoned(config(recipe, f"guard.enabled={name == 'guarded'}"), junk, Path(scratch.name, "junk"))
            charts[title][name] = curve(spoilt, f"{schedule}, {name}")

    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.2), sharey=True, layout="constrained")
    for panel, (title, curves) in zip(panels, charts.items(), strict=True):
        for name, losses in curves.items():
            panel.plot(list(losses), list(losses.values()), label=name)
        panel.set(title=title, xlabel="step", ylabel="validation loss")
        panel.legend()
    figure.savefig(options.output, metadata={"Date": None} if options.output.endswith(".svg") else None)


if __name__ == "__main__":
    main()
