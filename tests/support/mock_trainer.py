"""Stands in for Megatron's entry point and NeoX's deepy.py. It trains nothing, and prints their lines for ever."""

import json
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import yaml

if sys.argv[0].endswith("deepy.py"):
    told = yaml.safe_load(Path(sys.argv[2]).read_text())
    micro, is_last = told["train_micro_batch_size_per_gpu"], True
else:
    words = [word.split("=")[0] for word in sys.argv] + ["--"]
    told = {flag[2:].replace("-", "_"): value for flag, value in pairwise(words) if flag.startswith("--")}
    micro, is_last = int(told["micro_batch_size"]), int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"])

stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
with Path("starts.jsonl").open("a") as file:
    print(json.dumps(told | {"pids": [os.getpid(), stray.pid], "set_up": os.environ.get("SET_UP")}), file=file)
print("logging in with", os.environ.get("WANDB_API_KEY"))
if micro > 4:
    sys.exit(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
        if is_last
        else "RuntimeError: Connection closed by peer"
    )
print(f"(after 1 iterations) memory (MB) | allocated: 10.0 | max allocated: {1024 * micro}.0 | reserved: 9999.0")
for step in range(1, 6 if "save" in told else 10**9):
    is_skipped = step == 4  # an overflow, which takes less time
    milliseconds = 9000 if step == 1 else 1 if is_skipped else 100 + 400 / micro
    loss = "" if is_skipped else "lm loss: 1.0E+01 | "
    if is_last:
        print(
            f" iteration {step}/ 9 | elapsed time per iteration (ms): {milliseconds} | {loss}"
            f"number of skipped iterations: {is_skipped:d} | tgs: {100 / micro}"
        )
    time.sleep(0.01)
