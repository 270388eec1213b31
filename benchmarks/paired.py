"""Shardsmith against a peer, each at its best setting, measured in turns.

    python benchmarks/paired.py [CONFIG] [key=value ...] [--peer deepspeed|transformers] [--rounds N]

First each side tries its settings; Shardsmith may take only one that needs no more memory than the peer's best. Then
the two winners take turns, in fresh processes, and the figure is the median of the rounds' ratios.
Run it with nothing else running.
"""

import argparse
import math
import os
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from shardsmith import load_config
from shardsmith.api.resolving import resolve_devices, resolve_model
from shardsmith.launch.launcher import Launcher


class Setting(NamedTuple):
    trainer: str
    zero: int
    micro_batch: int
    attention: str = "sdpa"  # transformers' choice of kernel

    def __str__(self):
        kernel = "" if self.trainer == "shardsmith" else f" attention={self.attention}"
        return f"{self.trainer} zero={self.zero} micro_batch={self.micro_batch}{kernel}"


class Result(NamedTuple):
    tokens_per_second: float
    tensors_mib: float
    process_mib: float

    def __str__(self):
        return "{:9,.0f} tokens/s  tensors {:6,.0f} MiB  reserved {:6,.0f} MiB".format(*self)


def run(launcher, config, setting, steps):
    layout = {"dp": config.num_devices, "zero": setting.zero, "micro_batch": setting.micro_batch}
    request = {"config": config.updated(layout=layout).model_dump(mode="json"), "steps": steps, **setting._asdict()}
    ranks = launcher.run("peers:measure", request, config.num_devices, Path("runs/paired"))
    seconds = statistics.median(map(max, zip(*(rank["timings"] for rank in ranks), strict=True)))
    result = Result(
        config.train.global_batch * config.data.seq_len / seconds,
        *(max(rank[key] for rank in ranks) / 2**20 for key in ("peak_bytes", "reserved_bytes")),
    )
    print(f"  {setting!s:54}{result}", flush=True)
    return result


def best_setting(launcher, config, trainer, steps, memory_mib=math.inf):
    """Varies one choice at a time and keeps the fastest that stays within `memory_mib`. Returns it and its result."""
    share = config.train.global_batch // config.num_devices
    if config.cluster.device != "cpu" or config.layout.micro_batch:  # each other setting would compile again
        return Setting(trainer, 0, config.layout.micro_batch or share), None
    choices = {
        "micro_batch": [share // part for part in (1, 2, 4) if share % part == 0],
        "zero": [0, 1, 2],  # stage 3 only adds traffic where memory is plentiful
        "attention": ["sdpa"] if trainer == "shardsmith" else ["sdpa", "eager"],
    }
    best, results = Setting(trainer, 1, share), {}
    for key, values in choices.items():
        for setting in [best._replace(**{key: value}) for value in values]:
            if setting not in results:
                results[setting] = run(launcher, config, setting, steps)
        best = max(results, key=lambda s: (results[s].tensors_mib <= memory_mib, results[s].tokens_per_second))
    return best, results[best]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--peer", choices=["deepspeed", "transformers"], default="deepspeed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="timed steps per turn")
    args = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja
    config = load_config(Path(__file__).with_name("benchmark-model.yaml"), *args.sources)
    os.environ["DS_ACCELERATOR"] = "cpu"  # so that importing it looks for no device

    with Launcher(["peers", *(["deepspeed"] if args.peer == "deepspeed" else [])]) as launcher:
        config = resolve_devices(resolve_model(config), launcher)
        print("Choosing each side's best setting")
        peer, result = best_setting(launcher, config, args.peer, args.steps)
        ours, _ = best_setting(launcher, config, "shardsmith", args.steps, result.tensors_mib if result else math.inf)
        sides = [ours, peer]
        print("Taking turns")
        rounds = []
        for number in range(args.rounds):
            order = sides if number % 2 == 0 else sides[::-1]
            rounds.append({setting: run(launcher, config, setting, args.steps) for setting in order})

    print(f"Medians of {args.rounds} rounds, in {config.train.precision}")
    for setting in sides:
        print(f"  {setting!s:54}{Result(*map(statistics.median, zip(*(r[setting] for r in rounds), strict=True)))}")
    ratios = [r[sides[0]].tokens_per_second / r[sides[1]].tokens_per_second for r in rounds]
    print(f"Speed ratio {statistics.median(ratios):.2f} (rounds: {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
