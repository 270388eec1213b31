"""The accelerator tests, and then the accelerator benchmark, within 8 minutes and with no network.

    python benchmarks/gpu_check.py [key=value ...]

The overrides go to the benchmark. With `cluster.device=cpu` and a small model it rehearses itself on the CPU.
"""

import subprocess
import sys
import time
from pathlib import Path

from shardsmith.launch.launcher import WORKER, Launcher

ROOT = Path(__file__).parent.parent
TOTAL_SECONDS = 460


def main():
    deadline, overrides = time.monotonic() + TOTAL_SECONDS, sys.argv[1:]
    with Launcher() as launcher:
        kind, count = launcher.run(f"{WORKER}:count_devices", "auto")[0]
    if kind == "cpu" and "cluster.device=cpu" not in overrides:
        sys.exit("gpu-check: this PyTorch finds no accelerator.")
    print(f"gpu-check: {count} x {kind}", flush=True)

    benchmark = ["benchmarks/paired.py", "benchmarks/llama-1b.yaml", *overrides, "--peer=transformers", "--rounds=2"]
    tests = ["tests/test_accelerator.py", "tests/test_megatron_core.py::test_a_real_trial"]
    parts = {"tests": (["-m", "pytest", *tests, "-q"], 0.45), "benchmark": (benchmark, 1)}
    verdicts = {}
    for name, (arguments, share_of_time_left) in parts.items():
        try:
            seconds = (deadline - time.monotonic()) * share_of_time_left
            done = subprocess.run([sys.executable, *arguments], cwd=ROOT, timeout=seconds)
            verdicts[name] = "failed" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            verdicts[name] = "ran out of time"
    print("gpu-check:", ", ".join(f"{name} {verdict}" for name, verdict in verdicts.items()))
    sys.exit(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    main()
