"""Our tuner against DeepSpeed's own, on the script and the JSON of examples/deepspeed, on two CPU ranks.

    python benchmarks/deepspeed_tuner.py [--rounds N]

The two tune in turns. Then both picks are timed in turns, from outside, each with the JSON that its tuner wrote.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples/deepspeed"
TOOLS = Path(sys.executable).parent
ENV = os.environ | {
    "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}",
    "DS_ACCELERATOR": "cpu",
    "LOCAL_SIZE": "2",
    "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2)),
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
}
SCRIPT = ["--num_nodes", "1", "--num_gpus", "2", "train.py", "--deepspeed_config", "ds_config.json"]
TUNERS = {"Shardsmith": ["shardsmith", "deepspeed"], "DeepSpeed": ["deepspeed"]}


def tune(words, folder):
    """The seconds that it took, and the JSON that it chose."""
    shutil.copytree(EXAMPLE, folder)
    started = time.monotonic()
    with (folder / "tuner.log").open("w") as log:
        subprocess.run(
            [*words, "--autotuning", "tune", *SCRIPT], cwd=folder, env=ENV, stdout=log, stderr=log, check=True
        )
    return time.monotonic() - started, json.loads((folder / "autotuning_results/ds_config_optimal.json").read_text())


def samples_per_second(settings, folder):
    """By the clock, between the lines that mark its steps."""
    (folder / "ds_config.json").write_text(json.dumps(settings | {"wall_clock_breakdown": True}))
    words = ["deepspeed", *SCRIPT, "--steps", "14"]
    with subprocess.Popen(
        words, cwd=folder, env=ENV, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        marks = [time.monotonic() for line in run.stdout if re.search(r"\| fwd: ", line)][2:]
    return settings["train_batch_size"] * (len(marks) - 1) / (marks[-1] - marks[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new folder for the tuners' files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        shutil.copytree(EXAMPLE, timing := root / "timing")
        warm_up = ["deepspeed", *SCRIPT, "--steps", "1"]  # builds DeepSpeed's extensions, for both
        plain = json.loads((EXAMPLE / "ds_config.json").read_text()) | {"autotuning": {}, "zero_optimization": {}}
        (timing / "ds_config.json").write_text(json.dumps(plain))
        subprocess.run(warm_up, cwd=timing, env=ENV, capture_output=True, check=True)
        for number in range(args.rounds):
            names = list(TUNERS)[:: -1 if number % 2 else 1]
            found = {name: tune(TUNERS[name], root / f"{name}-{number}") for name in names}
            rates = {name: [] for name in names}
            for name in [*names, *reversed(names)]:
                rates[name].append(samples_per_second(found[name][1], timing))
            for name, (seconds, pick) in found.items():
                batch = f"micro batch {pick['train_micro_batch_size_per_gpu']}, global batch {pick['train_batch_size']}"
                rate = (
                    f"{statistics.mean(rates[name]):.1f} samples/s ({min(rates[name]):.1f} to {max(rates[name]):.1f})"
                )
                print(f"{name}: {seconds:.0f} s; stage {pick['zero_optimization']['stage']}, {batch}; {rate}")
            print(f"share of DeepSpeed's time: {found['Shardsmith'][0] / found['DeepSpeed'][0]:.2f}", flush=True)


if __name__ == "__main__":
    main()
