"""Step time with and without overlap, in turns, on two hosts with a throttled link. It needs sshd, tc and root.

python benchmarks/overlap.py [--rate 400mbit] [--turns 8] [case ...]
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from shardsmith import load_config
from shardsmith.config.layout import Layout
from shardsmith.launch.clusters import open_launcher
from shardsmith.resolve.data import resolve_model

HERE = Path(__file__).resolve().parent
BASE = {
    "model": {"layers": 2, "hidden": 512, "heads": 8, "vocab": 512},
    "data": {"synthetic": True, "seq_len": 256},
    "train": {"global_batch": 8, "precision": "fp32", "compile": False},
    "cluster": {"device": "cpu"},
}


def exchanges_waited_for():
    from shardsmith.parallel import expert

    start = expert.start_uneven_exchange
    return [
        patch.object(expert, "CHUNKS", 1),
        patch.object(expert, "start_uneven_exchange", lambda *arguments: expert.wait(start(*arguments))),
    ]


def gathers_waited_for():
    from shardsmith.parallel import overlapping

    return [patch.object(overlapping, "_by_hand", lambda x: False)]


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
    import torch.distributed as dist

    from shardsmith.config.settings import Config
    from shardsmith.data.samples import open_samples
    from shardsmith.training.batches import BatchLoader
    from shardsmith.training.ranks import joined
    from shardsmith.training.trainer import Trainer

    config, seconds = Config.model_validate(request["config"]), {"with": [], "without": []}
    with joined("cpu") as accelerator:
        (trainer := Trainer(config, accelerator)).model.initialize(0)
        batch = BatchLoader(open_samples([], config, "train"), config, trainer.model.mesh, accelerator).load(0)
        for turn in range(request["turns"] + 1):
            for side in sorted(seconds, reverse=turn % 2 == 1):
                with ExitStack() as stack:
                    for change in CASES[request["case"]].switch_off() if side == "without" else []:
                        stack.enter_context(change)
                    dist.barrier()
                    started = time.perf_counter()
                    trainer.read_outcome(trainer.update(trainer.compute_gradients(batch), 0))
                    seconds[side].append(time.perf_counter() - started)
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
    parser.add_argument("--rate", default="400mbit", help="of the link, each way, as tc spells it")
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--hosts", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if options.hosts:
        measure(options.hosts, options.cases or list(CASES), options.turns)
        return

    sys.path.append(str(HERE.parent / "tests"))
    from support.clusters import ssh_cluster

    paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, ssh_cluster(Path(folder)) as cluster:
        hosts = json.dumps(cluster.settings(Path(folder), "host1", "host2"))
        with cluster.throttled("host2", options.rate):
            again = sys.executable, HERE / "overlap.py", *sys.argv[1:], "--hosts", hosts
            print(cluster.run(*again, cwd=folder, env=env), end="")


if __name__ == "__main__":
    main()
