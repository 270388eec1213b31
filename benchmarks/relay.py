"""Relaying tokens by node against sending them to each expert, in turns, on two hosts with a throttled link.

    python benchmarks/relay.py [--rate 400mbit] [--turns 8]

The bytes are the kernel's own count for the link. The other weights' gradients cross it once a step, so the experts'
bytes are what a second micro batch adds.
"""

import argparse
import statistics
from pathlib import Path

import psutil
from throttled import TimedSteps, add_link_options, run_again_on_login_node

from shardsmith import load_config
from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.launch.clusters import open_launcher
from shardsmith.resolve.data import resolve_model

JOB = {
    "model": {"family": "qwen3_moe", "layers": 2, "hidden": 512, "heads": 8, "vocab": 512},
    "data": {"synthetic": True, "seq_len": 256},
    "train": {"global_batch": 16, "precision": "fp32", "compile": False},
    "cluster": {"device": "cpu"},
}
EXPERTS = {"model": {"experts": 32, "top_k": 8, "ffn_hidden": 256}}
DIRECT = Layout(dp=4, ep=4, zero=1, micro_batch=4)
LAYOUTS = {"direct": DIRECT, "relayed": DIRECT._replace(ep_per_node=2)}


def link_bytes_of(steps):
    """Return the bytes that this host sends over the link during one step."""
    import torch.distributed as dist

    dist.barrier()
    before = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
    steps.take()
    dist.barrier()
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent - before


def on_ranks(request):
    """Return each layout's seconds in each turn, and its experts' bytes in a step."""
    from shardsmith.training.ranks import joined

    with joined("cpu") as accelerator:
        sides, expert_bytes = {}, {}
        for name, values in request["configs"].items():
            config = Config.model_validate(values)
            sides[name] = TimedSteps(config, accelerator)
            two_passes = TimedSteps(config.updated(train={"global_batch": 2 * config.train.global_batch}), accelerator)
            expert_bytes[name] = link_bytes_of(two_passes) - link_bytes_of(sides[name])
        seconds = {name: [] for name in sides}
        for turn in range(request["turns"]):
            for name in sorted(sides, reverse=turn % 2 == 1):
                seconds[name].append(sides[name].take())
    return seconds, expert_bytes


def measure(hosts, turns):
    configs = {
        name: resolve_model(load_config(JOB, EXPERTS, hosts, {"layout": layout.settings()})).model_dump(mode="json")
        for name, layout in LAYOUTS.items()
    }
    with open_launcher(load_config(JOB, hosts).cluster) as launcher:
        seconds, sent = launcher.run("relay:on_ranks", {"configs": configs, "turns": turns}, 4, Path("logs"))[0]
    for name in LAYOUTS:
        print(f"{name:8} {statistics.median(seconds[name]):6.2f} s a step, {sent[name] / 1e6:6.1f} MB for the experts")
    gains = [slow / fast for slow, fast in zip(seconds["direct"], seconds["relayed"], strict=True)]
    speed = f"{statistics.median(gains):.2f} times as fast (turns: {min(gains):.2f} to {max(gains):.2f})"
    print(f"Relaying sends {sent['relayed'] / sent['direct']:.2f} of the bytes, and is {speed}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_link_options(parser)
    options = parser.parse_args()
    if options.hosts:
        measure(options.hosts, options.turns)
    else:
        run_again_on_login_node(options.rate, ranks_per_host=2)


if __name__ == "__main__":
    main()
