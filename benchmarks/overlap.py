"""Step time with and without overlap, in turns, on two hosts with a throttled link. It needs sshd, tc and root.

python benchmarks/overlap.py [--rate 400mbit] [--turns 8] [case ...]
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from throttled import TimedSteps, add_link_options, run_again_on_login_node

from shardsmith import load_config
from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.launch.clusters import open_launcher
from shardsmith.resolve.data import resolve_model

BASE = {
    "model": {"layers": 2, "hidden": 512, "heads": 8, "vocab": 512},
    "data": {"synthetic": True, "seq_len": 256},
    "train": {"global_batch": 8, "precision": "fp32", "compile": False},
    "cluster": {"device": "cpu"},
}


def exchanges_waited_for():
    from shardsmith.parallel import dispatch, expert

    start = dispatch.start_uneven_exchange
    return [
        patch.object(expert, "EXPERT_CHUNKS", 1),
        patch.object(dispatch, "start_uneven_exchange", lambda *arguments: dispatch.wait(start(*arguments))),
    ]


def gathers_waited_for():
    from shardsmith.parallel import overlapping

    return [patch.object(overlapping, "_overlaps_by_hand", lambda x: False)]


class Case(NamedTuple):
    model: dict
    layout: Layout  # of two ranks
    switch_off: Callable[[], list]  # the patches that take the overlap out of a rank


ROUTED = {"family": "mixtral", "experts": 8, "top_k": 2, "ffn_hidden": 1024}
SPREAD = Layout(dp=2, ep=2, micro_batch=4)  # the gradients of the other weights cross the link too
CASES = {
    "tensor-parallel": Case({}, Layout(tp=2, sequence_parallel=True, micro_batch=8), gathers_waited_for),
    "experts-in-chunks": Case(ROUTED, SPREAD, exchanges_waited_for),
    "shared-experts": Case(ROUTED | {"shared_experts": 1}, SPREAD, exchanges_waited_for),
}


def on_ranks(request):
    """Each step's seconds, with the overlap and without."""
    from shardsmith.training.ranks import joined

    config, seconds = Config.model_validate(request["config"]), {"with": [], "without": []}
    with joined("cpu") as accelerator:
        steps = TimedSteps(config, accelerator)
        for turn in range(request["turns"] + 1):
            for side in sorted(seconds, reverse=turn % 2 == 1):
                with ExitStack() as stack:
                    for change in CASES[request["case"]].switch_off() if side == "without" else []:
                        stack.enter_context(change)
                    seconds[side].append(steps.take())
    return {side: steps[1:] for side, steps in seconds.items()}  # the first turn warms up


def measure(hosts, names, turns):
    """On the cluster's login node."""
    with open_launcher(load_config(BASE, hosts).cluster) as launcher:
        for name in names:
            case = CASES[name]
            config = resolve_model(load_config(BASE, hosts, {"model": case.model, "layout": case.layout.settings()}))
            request = {"config": config.model_dump(mode="json"), "case": name, "turns": turns}
            found = launcher.run("overlap:on_ranks", request, 2, Path("logs"))[0]
            on, off = (statistics.median(found[side]) for side in ("with", "without"))
            gains = [slow / fast for fast, slow in zip(found["with"], found["without"], strict=True)]
            spread = f"{statistics.median(gains):.2f}x (turns: {min(gains):.2f} to {max(gains):.2f})"
            print(f"{name:20}{on:7.3f} s with, {off:7.3f} s without: {spread}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: all")
    add_link_options(parser)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if options.hosts:
        measure(options.hosts, options.cases or list(CASES), options.turns)
    else:
        run_again_on_login_node(options.rate, ranks_per_host=1)


if __name__ == "__main__":
    main()
