"""Shardsmith against its peers, each at its best setting, measured in turns.

    python benchmarks/paired.py [SHAPE ...] [key=value ...] [--peers deepspeed fsdp2 torchtitan] [--picks FILE]

A shape is a config, or the name of one in benchmarks/shapes. First each side picks its setting, a key at a time, with
that key's values taking turns; Shardsmith may take only one that needs no more memory than the fastest peer's. Then the
winners take turns, and the figure is the median of the rounds' ratios to the fastest peer. Run it with nothing else
running.

A key that the config or the file of picks gives is not tried. New picks are added to that file as they are made.
"""

import argparse
import json
import math
import os
import statistics
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from titan_peer import FAMILIES

from shardsmith import load_config
from shardsmith.architecture.shape import Shape
from shardsmith.errors import RunError
from shardsmith.launch.launcher import Launcher
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.devices import datasheet_flops, look_at_device, resolve_devices

SHAPES = Path(__file__).with_name("shapes")
CPU_SHAPES = ["benchmark-model", "gpt2-124m", "long-llama", "small-moe", "mamba-hybrid", "delta-hybrid"]
PEERS = ["deepspeed", "fsdp2", "torchtitan", "plain"]
OURS = "shardsmith"
PICKING_ROUNDS = 3
LOGS = Path("runs/paired")


class Result(NamedTuple):
    rates: list[float]  # tokens per second, in each round
    peak_mib: float | None  # None where it was not measured
    limits: list[float]  # in each round: one rank's FLOP/s in a large matmul, while the others run theirs

    @property
    def rate(self):
        return statistics.median(self.rates)

    def ratios(self, other):
        return [own / its for own, its in zip(self.rates, other.rates, strict=True)]

    def over(self, other):
        return statistics.median(self.ratios(other))

    def against(self, other):
        ratios, memory = self.ratios(other), self.peak_mib / other.peak_mib
        return f"{self.over(other):.2f} (rounds: {min(ratios):.2f} to {max(ratios):.2f}), in {memory:.2f} of its memory"

    def __str__(self):
        memory = "" if self.peak_mib is None else f"  peak {self.peak_mib:6,.0f} MiB"
        return f"{self.rate:9,.0f} tokens/s{memory}"


class Side(NamedTuple):
    trainer: str
    setting: dict

    def changed(self, key, value):
        return self._replace(setting=self.setting | {key: value})

    def request(self, config):
        """`passes` in the setting are a step's micro batches, and `split` is the key that takes all the ranks."""
        ranks, split = config.num_devices, self.setting.get("split", "dp")
        dp = 1 if split == "tp" else ranks
        layout = {
            "dp": dp,
            "tp": ranks // dp,
            "ep": ranks if split == "ep" else 1,
            "zero": self.setting["zero"],
            "micro_batch": config.train.global_batch // dp // self.setting["passes"],
        }
        train = {key: self.setting[key] for key in ("compile", "fp8") if key in self.setting}
        return self._asdict() | {"config": config.updated(layout=layout, train=train).model_dump(mode="json")}

    def __str__(self):
        return " ".join([self.trainer, *(f"{key}={value}" for key, value in self.setting.items())]).ljust(78)


def choices(config, trainer):
    """Each key's values. The search starts from the first of each. A peer compiles last, since that takes longest."""
    share, on_cpu = config.train.global_batch // config.num_devices, config.cluster.device == "cpu"
    found = {"passes": [passes for passes in (1, 2, 4) if share % passes == 0]}
    # Sharded weights only add traffic here. With one pass, FSDP's stages 1 and 2 are the same.
    found["zero"] = {"deepspeed": [1, 0, 2], "torchtitan": [2, 0]}.get(trainer, [1, 2] if share > 1 else [1])
    if trainer not in (OURS, "torchtitan"):
        found["attention"] = ["sdpa", "eager"]
    if config.model.experts and trainer != OURS:
        found["experts"] = ["grouped_mm", "eager"]
    if trainer in (OURS, "torchtitan") and config.num_devices > 1:
        found["split"] = ["dp", "ep", "tp"] if config.model.experts else ["dp", "tp"]
    found["compile"] = [False, True] if on_cpu else [True]
    if not on_cpu:  # each other value would compile again
        found |= {key: values[:1] for key, values in found.items() if key != "passes"}
    if trainer == OURS:  # under a limit on memory, the micro batch shrinks only if the other keys do not save enough
        found |= {key: found.pop(key) for key in ("passes", "zero")}
    given = {"zero": config.layout.zero, "compile": config.train.compile}
    given["passes"] = config.layout.micro_batch and share // config.layout.micro_batch
    return found | {key: [value] for key, value in given.items() if value is not None}


_cpu_peaks = {}  # by a side's request, as text


def cpu_peak_mib(launcher, config, side):
    """Of the worst rank, in processes of its own."""
    request = side.request(config)
    if (key := json.dumps(request, sort_keys=True)) not in _cpu_peaks:
        _cpu_peaks[key] = max(launcher.run("peers:cpu_peak_bytes", request, config.num_devices, LOGS))
    return _cpu_peaks[key] / 2**20


def take_turns(launcher, config, sides, rounds, seconds, with_memory=True):
    """On the CPU the sides share their processes, so that their turns are moments apart. An accelerator has room for
    only one, so there each turn has fresh processes."""
    on_cpu = config.cluster.device == "cpu"

    def measure(sides, rounds):
        request = {"sides": [side.request(config) for side in sides], "rounds": rounds, "seconds": seconds}
        ranks = launcher.run("peers:measure", request, config.num_devices, LOGS)
        tokens, results = config.train.global_batch * config.data.seq_len, []
        for side, steps in zip(sides, ranks[0]["seconds"], strict=True):
            peak_mib = max(rank["peak_bytes"] for rank in ranks) / 2**20
            if on_cpu:
                peak_mib = cpu_peak_mib(launcher, config, side) if with_memory else None
            results.append(Result([tokens / step for step in steps], peak_mib, ranks[0]["limits"]))
        return results

    if on_cpu:
        return measure(sides, rounds)
    results = [Result([], 0, []) for _ in sides]
    for number in range(rounds):
        for index in range(len(sides))[:: -1 if number % 2 else 1]:
            earlier, (latest,) = results[index], measure([sides[index]], 1)
            results[index] = Result(earlier.rates + latest.rates, latest.peak_mib, earlier.limits + latest.limits)
    return results


def try_values(launcher, config, sides, seconds):
    """Those that run, with their results. After a failure, each is tried alone to find whose it was."""
    with_memory = sides[0].trainer == OURS  # only our side picks under a limit
    try:
        return list(zip(sides, take_turns(launcher, config, sides, PICKING_ROUNDS, seconds, with_memory), strict=True))
    except RunError:
        running = []
        for side in sides:
            try:
                take_turns(launcher, config, [side], 1, 0, with_memory=False)
                running.append(side)
            except RunError as error:
                print(f"  {side} fails: {str(error).splitlines()[0]}", flush=True)
        if len(running) in (0, len(sides)):
            raise
        return try_values(launcher, config, running, seconds)


class Picks:
    """By shape and trainer, the value of each key that has been picked."""

    def __init__(self, path):
        self._path, self._picks = path, json.loads(path.read_text()) if path and path.exists() else {}

    def of(self, shape, trainer):
        return self._picks.setdefault(shape, {}).setdefault(trainer, {})

    def add(self, shape, trainer, values):
        self.of(shape, trainer).update(values)
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._picks, indent=1))


def best_side(launcher, config, name, trainer, args, memory_mib=lambda: math.inf):
    """The fastest within `memory_mib`, which is asked only if there is something to pick."""
    options, picked = choices(config, trainer), args.picks.of(name, trainer)
    options |= {key: [picked[key]] for key, values in options.items() if key in picked and len(values) > 1}
    best = Side(trainer, {key: values[0] for key, values in options.items()})
    for key in [key for key, values in options.items() if len(values) > 1]:
        limit = memory_mib()
        sides = [best.changed(key, value) for value in options[key]]
        if trainer == "torchtitan":  # it splits experts only under FSDP
            sides = [side.changed("zero", 2) if side.setting.get("split") == "ep" else side for side in sides]
        tried = try_values(launcher, config, sides, args.seconds / 2)
        ranks = [(-max(result.peak_mib or 0, limit), result.over(tried[0][1])) for _, result in tried]
        for (side, result), (_, ratio) in zip(tried, ranks, strict=True):
            print(f"  {side}{result}  {ratio:.2f}", flush=True)
        best, _ = tried[ranks.index(max(ranks))]
        args.picks.add(name, trainer, {one: best.setting[one] for one in [*picked, key] if one in best.setting})
    return best


def fastest(results):
    """The index of that result."""
    return max(range(len(results)), key=lambda index: results[index].over(results[0]))


def report(launcher, config, sides, results):
    print(f"Medians of {len(results[0].rates)} rounds, in {config.train.precision}")
    shape, limit = Shape.of(config), statistics.median(limit for result in results for limit in result.limits)
    model_flops = shape.step_flops(1) / shape.seq_len / config.num_devices  # per token and device
    core_flops = sum(layer.core_flops for layer in shape.layer_specs)
    needed_flops = model_flops - 1.5 * core_flops / config.num_devices  # the causal half
    datasheet = datasheet_flops(config, look_at_device(config.cluster.device, launcher))
    for side, result in zip(sides, results, strict=True):
        mfu = f"  MFU {result.rate * model_flops / datasheet:.1%}" if datasheet else ""
        print(f"  {side}{result}  {result.rate * needed_flops / limit:.0%} of the limit{mfu}")
    print(f"The matmul limit is {limit / 1e9:,.0f} GFLOP/s per device")


def compare(launcher, config, name, args):
    trainers = list(args.peers)
    if "torchtitan" in trainers and not find_spec("torchtitan"):
        print("torchtitan is left out: it is not installed")
        trainers.remove("torchtitan")
    if "torchtitan" in trainers and (config.model.family not in FAMILIES or config.train.precision == "fp16"):
        print(f"torchtitan is left out: it has no {config.model.family} in {config.train.precision}")
        trainers.remove("torchtitan")
    print("Picking each side's setting", flush=True)
    peers = [best_side(launcher, config, name, trainer, args) for trainer in trainers]

    @cache
    def peer_mib():
        if not peers:
            return math.inf
        results = take_turns(launcher, config, peers, PICKING_ROUNDS, args.seconds / 2)
        return results[fastest(results)].peak_mib

    sides = [best_side(launcher, config, name, OURS, args, peer_mib), *peers]
    if not args.rounds:
        return
    print("Taking turns", flush=True)
    ours, *theirs = results = take_turns(launcher, config, sides, args.rounds, args.seconds)
    report(launcher, config, sides, results)
    for peer, result in sorted(zip(peers, theirs, strict=True), key=lambda pair: ours.over(pair[1])):
        print(f"Speed ratio to {peer.trainer} {ours.against(result)}", flush=True)


def load_shape(launcher, name, overrides):
    config = load_config(name if Path(name).is_file() else SHAPES / f"{name}.yaml", *overrides)
    return resolve_devices(resolve_model(config), launcher)


def prepare_for_deepspeed():
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja
    os.environ["DS_ACCELERATOR"] = "cpu"  # so that importing it looks for no device


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS[:3])
    parser.add_argument("--picks", type=lambda path: Picks(Path(path)), default=Picks(None), metavar="FILE")
    parser.add_argument("--rounds", type=int, default=7, help="with 0, it only picks")
    parser.add_argument("--seconds", type=float, default=2, help="of timed steps per turn, at least")
    args = parser.parse_args()
    prepare_for_deepspeed()
    overrides = [source for source in args.sources if "=" in source]
    with Launcher(["peers", *(["deepspeed"] if "deepspeed" in args.peers else [])]) as launcher:
        for name in [source for source in args.sources if source not in overrides] or CPU_SHAPES:
            print(f"\n{name}")
            compare(launcher, load_shape(launcher, name, overrides), name, args)


if __name__ == "__main__":
    main()
