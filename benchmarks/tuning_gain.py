"""What tuning is worth: the winner's speed over the layouts that people start with, measured afresh and in turns.

    python benchmarks/tuning_gain.py [--rounds 3] [key=value ...]

Both guesses are data parallel with ZeRO-1, or where that does not fit with ZeRO-3 and full recomputation. The cautious
one has a micro batch of 1, and the usual one the largest that fits.
"""

import argparse
import tempfile
from pathlib import Path

from paired import SHAPES
from tuning import judge, timed_search

from shardsmith import load_config
from shardsmith.config.layout import Layout, divisors
from shardsmith.launch.launcher import Launcher
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.devices import resolve_devices
from shardsmith.trainers.common.trials import TimeLimits
from shardsmith.trainers.native.trials import NativeBackend
from shardsmith.training.job import Job

MODELS = {
    "Llama": [SHAPES / "benchmark-model.yaml"],
    "Mixtral": [SHAPES / "small-moe.yaml"],
    "GPT-2, short of memory": [
        SHAPES / "gpt2-124m.yaml",
        {"model": {"layers": 6, "hidden": 512, "heads": 8, "vocab": 8192}, "train": {"global_batch": 8}},
        {"cluster": {"memory_limit_gib": 0.265}},
    ],
}
BRIEF = {"data": {"seq_len": 128}, "tune": {"max_seconds": 90, "trial_steps": 3}}


def first_that_fits(backend, config, sizes, scratch):
    """By trial and error, as a person would find it."""
    for saving in ({"zero": 1}, {"zero": 3, "recompute": "full"}):
        for size in sizes:
            layout = Layout(dp=config.num_devices, micro_batch=size, **saving)
            if backend.measure(layout, Path(tempfile.mkdtemp(dir=scratch)), TimeLimits(600)).status == "ok":
                return layout
    raise SystemExit("No guess fits.")


def compare(launcher, config, rounds, scratch):
    backend, sizes = (
        NativeBackend(Job(config=config), launcher),
        divisors(config.train.global_batch // config.num_devices),
    )
    guesses = {"usual": sizes[::-1], "cautious": sizes[:1]}
    guesses = {name: first_that_fits(backend, config, tried, scratch) for name, tried in guesses.items()}
    winner, _ = timed_search(config, scratch / "search", "guided")
    seconds, noise = judge(backend, [winner, *guesses.values()], scratch, rounds)
    print(f"  tuned: {winner}, {seconds[winner]:.3f} s a step; a trial's noise is {noise:.0%}")
    for name, guess in guesses.items():
        print(f"  {seconds[guess] / seconds[winner]:.2f} times as fast as the {name} guess, {guess}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with Launcher() as launcher:
        for name, sources in MODELS.items():
            print(name, flush=True)
            config = resolve_devices(resolve_model(load_config(*sources, BRIEF, *args.overrides)), launcher)
            with tempfile.TemporaryDirectory() as scratch:
                compare(launcher, config, args.rounds, Path(scratch))


if __name__ == "__main__":
    main()
