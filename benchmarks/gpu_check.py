"""Tests and measures the accelerator at hand, within 8 minutes and with no network.

    python benchmarks/gpu_check.py [--only PART ...] [key=value ...]

The parts share those minutes, so run one that was cut short again by itself. The overrides go to the 1B Llama. With
`cluster.device=cpu`, a small model and a `cluster.memory_limit_gib`, this rehearses itself on the CPU.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shardsmith.launch.launcher import WORKER, Launcher

ROOT = Path(__file__).parent.parent
LLAMA = ROOT / "benchmarks/shapes/llama-1b.yaml"
TOTAL_SECONDS = 460


def python(*arguments, seconds):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, timeout=seconds).returncode == 0


def tests(_, seconds):
    """The accelerator's paths against a plain loop."""
    names = ["tests/test_accelerator.py", "tests/test_megatron_core.py::test_a_real_trial"]
    return python("-m", "pytest", "-q", *names, seconds=seconds)


def speed(overrides, seconds):
    """The aim on an H100 is 50% MFU, and 1.2 times the speed of compiled transformers."""
    return python("benchmarks/paired.py", LLAMA, *overrides, "--peers", "plain", "--rounds=2", seconds=seconds)


def planner(overrides, seconds):
    """The aim is 10% on step time and 5% on memory, over 10 layouts."""
    settings = ["train.global_batch=4", "tune.trial_steps=3", *overrides]
    return python("benchmarks/planner_accuracy.py", "--calibrate", "--shape", LLAMA, *settings, seconds=seconds)


def tune(overrides, seconds):
    """The first trial needs over 250 GiB. The search must see it run out of memory, and go on to a winner."""
    too_large = ["train.global_batch=64", "layout.micro_batch=64", "layout.recompute=none"]
    with tempfile.TemporaryDirectory() as run:
        limits = [f"run.dir={run}", "tune.max_trials=2", "tune.trial_steps=1"]
        if not python("-m", "shardsmith", "tune", LLAMA, *too_large, *limits, *overrides, seconds=seconds):
            return False
        with Path(run, "tune/results.csv").open() as file:
            statuses = [row["status"] for row in csv.DictReader(file)]
    return statuses[0] == "ok" and "oom" in statuses


SHARES = {tests: 2, speed: 4, tune: 1.5, planner: 3}  # of the time


def main():
    deadline = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", action="append", choices=[part.__name__ for part in SHARES])
    args = parser.parse_intermixed_args()
    with Launcher() as launcher:
        kind, count = launcher.run(f"{WORKER}:count_devices", "auto")[0]
    if kind == "cpu" and "cluster.device=cpu" not in args.overrides:
        sys.exit("gpu-check: this PyTorch finds no accelerator.")
    print(f"gpu-check: {count} x {kind}")

    parts, verdicts = [part for part in SHARES if not args.only or part.__name__ in args.only], {}
    for number, part in enumerate(parts):
        print(f"\ngpu-check: {part.__name__}. {part.__doc__}", flush=True)
        seconds = (deadline - time.monotonic()) * SHARES[part] / sum(SHARES[later] for later in parts[number:])
        try:
            verdicts[part.__name__] = "completed" if part(args.overrides, seconds) else "failed"
        except subprocess.TimeoutExpired:
            verdicts[part.__name__] = f"ran out of time (try --only {part.__name__})"
    print("\ngpu-check:", ", ".join(f"{name} {verdict}" for name, verdict in verdicts.items()))
    sys.exit(set(verdicts.values()) != {"completed"})


if __name__ == "__main__":
    main()
