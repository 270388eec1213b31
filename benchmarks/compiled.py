"""`tune --train` with compiled blocks and document masks, against the same job uncompiled.

    python benchmarks/compiled.py CONFIG... [key=value ...] [--tolerance 0.02]

It fails if a step's loss differs by more than the tolerance. The runs go under runs/, which every host must see.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from shardsmith import load_config
from shardsmith.config.layout import Layout

SETTINGS = ["data.mask_documents=true", "tune.max_trials=2", "tune.trial_steps=2", "run.tensorboard=false"]


def run(folder, *arguments):
    subprocess.run([sys.executable, "-m", "shardsmith", *arguments, f"run.dir={folder}"], check=True)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rate, mfu = (statistics.median(line[key] for line in lines) for key in ("tokens_per_second", "mfu"))
    layout = Layout.of(load_config(folder / "config.yaml"))
    figures = f"{rate:,.0f} tokens/s, MFU {mfu:.1%}, {lines[-1]['peak_gib']:.3g} GiB, {layout}"
    return [line["loss"] for line in lines], figures


def relative_difference(loss, wanted):
    return 0 if loss == wanted else abs(loss / wanted - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--tolerance", type=float, default=0.02, help="relative; the default is for bf16")
    args = parser.parse_intermixed_args()
    sources = sorted([*SETTINGS, *args.sources], key=lambda source: "=" in source)
    Path("runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="runs") as scratch:
        losses, compiled = run(Path(scratch, "compiled"), "tune", "--train", *sources, "train.compile=true")
        expected, uncompiled = run(Path(scratch, "uncompiled"), "train", *sources, "train.compile=false")
    difference = max(relative_difference(*pair) for pair in zip(losses, expected, strict=True))
    print(f"\nCompiled: {compiled}\nUncompiled: {uncompiled}")
    print(f"Loss {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps, within {difference:.3%} of the uncompiled")
    sys.exit(difference > args.tolerance)


if __name__ == "__main__":
    main()
