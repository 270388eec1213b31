"""Tests and measures the accelerators at hand, with no network, and ends with a short report that can be passed on.

    python benchmarks/gpu_check.py [--only PART ...] [--minutes 9] [key=value ...]

The overrides go to every job, so `cluster.nodes=4` in a Slurm allocation, or `cluster.hostfile=hosts`, spreads `masks`
and `experts` over a cluster. `tests/null_gpu/test_gpu_check.py` rehearses every part on the null GPU, where the
report leaves out all figures.
"""

import argparse
import csv
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from shardsmith import load_config
from shardsmith.launch.clusters import open_launcher
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.devices import look_at_device, placed, resolve_devices

ROOT = Path(__file__).parent.parent
SHAPES = ROOT / "benchmarks/shapes"
LLAMA = SHAPES / "llama-1b.yaml"
ONE_DEVICE = ["cluster.nodes=1", "cluster.devices_per_node=1", "cluster.hostfile=null", "cluster.launcher=local"]
PYTEST = ["-m", "pytest", "-q", "-s", "-m", "not integration"]
# The only output that reaches the report. None of it names a host, a user or a path.
FIGURES = re.compile(
    r"^(\d+ (passed|failed|skipped).*|FAILED \S+|(Compiled|Uncompiled|step time|tensor memory): .*|Loss .*)"
    r"|(Kept for backward|Speed ratio|Recipes of FP8|torchtitan is left out:) .*"
    r"|^  (shardsmith|torchtitan|plain) .* of the limit.*"
)


def end_group(process):
    """What it has started would keep the devices, and our pipe."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class Check(NamedTuple):
    overrides: list[str]
    num_devices: int
    seconds: float
    figures: list[str]

    def python(self, *arguments):
        """Whether it succeeded in time. Its output is shown as it comes."""
        command = [sys.executable, "-u", *map(str, arguments)]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
            (timer := threading.Timer(self.seconds, end_group, [process])).start()
            try:
                for line in process.stdout:
                    print(line, end="", flush=True)
                    self.figures.extend(" ".join(found[0].split()) for found in FIGURES.finditer(line))
                process.wait()
            finally:  # Ctrl-C does not reach its session
                timer.cancel()
                end_group(process)
        return process.returncode == 0

    def against_uncompiled(self, shape):
        batch = load_config(shape).train.global_batch * self.num_devices
        return self.python("benchmarks/compiled.py", shape, f"train.global_batch={batch}", *self.overrides)


def tests(check):
    """The card's kernels against their formulas, and every layout that this node allows against a plain loop."""
    files = ["tests/model", "tests/training/test_accelerator.py", "tests/trainers/test_real_megatron.py"]
    chosen = "test_a_cards or test_a_trial_on_a_gpu or (test_accelerator and not keeps_what and not main_job)"
    return check.python(*PYTEST, *files, "-k", chosen)


def memory(check):
    """What Inductor's kernels keep for the backward pass must be within 5% of the planner's figure."""
    return check.python(*PYTEST, "tests/training/test_accelerator.py", "-k", "keeps_what")


def masks(check):
    """Document masks at 32k on real text, on all devices: tuned and compiled, against uncompiled."""
    return check.against_uncompiled(SHAPES / "llama-32k.yaml")


def experts(check):
    """The same with 32 experts."""
    return check.against_uncompiled(SHAPES / "moe-2b.yaml")


def speed(check):
    """On one device. The aim on an H100 is 55% MFU, ahead of torchtitan, and 1.2 times compiled transformers."""
    settings = ["layout.micro_batch=4", *check.overrides, *ONE_DEVICE]
    return check.python("benchmarks/paired.py", LLAMA, *settings, "--rounds=2", "--peers", "torchtitan", "plain")


def fp8(check):
    """On one device, each recipe that it has. The aim on an H100 is 1.25 times the speed of bf16."""
    return check.python("benchmarks/fp8_speed.py", "llama-8b-layers", *check.overrides, *ONE_DEVICE)


def offload(check):
    """A model of 7B parameters must train on one device of 80 GB, with its optimizer on the host."""
    return check.python(
        "benchmarks/paired.py", "llama-7b-offload", *check.overrides, *ONE_DEVICE, "--rounds=1", "--peers"
    )


def tune(check):
    """The first trial needs over 250 GiB. The search must see it run out of memory, and go on to a winner."""
    too_large = ["train.global_batch=64", "layout.micro_batch=64", "layout.recompute=none", "layout.offload=none"]
    with tempfile.TemporaryDirectory() as run:
        limits = [f"run.dir={run}", "tune.max_trials=2", "tune.trial_steps=1"]
        if not check.python("-m", "shardsmith", "tune", LLAMA, *too_large, *limits, *check.overrides, *ONE_DEVICE):
            return False
        with Path(run, "tune/results.csv").open() as file:
            statuses = [row["status"] for row in csv.DictReader(file)]
    return statuses[0] == "ok" and "oom" in statuses


def planner(check):
    """On one device. The aim is 10% on step time and 5% on memory, over 10 layouts."""
    settings = ["train.global_batch=4", "tune.trial_steps=3", *check.overrides, *ONE_DEVICE]
    return check.python("benchmarks/planner_accuracy.py", "--calibrate", "--shape", LLAMA, *settings)


PARTS = [tests, memory, masks, experts, speed, fp8, offload, tune, planner]


def find_devices(overrides):
    config = placed(load_config(SHAPES / "moe-2b.yaml", *overrides))
    with open_launcher(config.cluster) as launcher:
        config = resolve_devices(resolve_model(config), launcher)
        return config, look_at_device(config.cluster.device, launcher)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", action="append", choices=[part.__name__ for part in PARTS])
    parser.add_argument("--minutes", type=float, default=9, help="for each part, at most")
    args = parser.parse_intermixed_args()
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the part in flight is ended too
        signal.signal(number, signal.default_int_handler)
    config, device = find_devices(args.overrides)
    if device.kind == "cpu" and "cluster.device=cpu" not in args.overrides:
        sys.exit("gpu-check: this PyTorch finds no accelerator.")
    packages = [name for name in ("torch", "transformers", "torchtitan") if find_spec(name)]
    cluster, versions = config.cluster, ", ".join(f"{name} {version(name)}" for name in packages)
    report = [f"gpu-check: {cluster.nodes} node(s) of {cluster.devices_per_node} x {device.name}; {versions}"]
    is_rehearsal = "NULL_GPU_LIBRARY" in os.environ
    if is_rehearsal:
        report.append("This is the null GPU. No kernel runs, so no figure means anything.")
    print(*report, sep="\n")

    all_passed = True
    for part in [part for part in PARTS if not args.only or part.__name__ in args.only]:
        print(f"\ngpu-check: {part.__name__}. {part.__doc__}", flush=True)
        check, started = Check(args.overrides, config.num_devices, args.minutes * 60, []), time.monotonic()
        passed, seconds = part(check), time.monotonic() - started
        verdict = "completed" if passed else "ran out of time" if seconds >= check.seconds else "FAILED"
        report.append(f"{part.__name__}: {verdict}, {seconds:.0f} s")
        if not is_rehearsal:
            report += [f"  {figure}" for figure in check.figures]
        all_passed &= passed
    print("", "-" * 40, *report, sep="\n")
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
