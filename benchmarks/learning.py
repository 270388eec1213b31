"""Learning curves of settings that change the numbers or the layers, on a small Llama and real text, with one rate.

python benchmarks/learning.py muon|precisions|hybrids [--seeds 3] [-o docs/muon.svg] [key=value ...]
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from curves import curve

from shardsmith import load_config

SMALL = Path(__file__).with_name("shapes") / "small-llama.yaml"
CHANGES = {
    "train": {"steps": 300, "precision": "fp32"},
    "cluster": {"device": "cpu", "devices_per_node": 1},
    "layout": {"dp": 1, "micro_batch": 24, "zero": 0, "recompute": "none"},
    "run": {"eval_every": 25, "save_every": 0, "tensorboard": False},
}
BF16 = ["train.precision=bf16", "model.layers=2"]
# The others are held against the first.
COMPARISONS = {
    "muon": {name: [f"optimizer.name={name}"] for name in ("adamw", "muon")},
    # Three layers of four are recurrent. Their sizes keep the number of parameters near the transformer's.
    "hybrids": {
        "transformer": [],
        "gated delta net": [
            "model.layer_types=[gated_delta_net,gated_delta_net,gated_delta_net,attention]",
            "model.delta_heads=4",
            "model.delta_key_heads=1",
        ],
        "Mamba-2": [
            "model.layer_types=[mamba2,mamba2,mamba2,attention]",
            "model.mamba_heads=4",
            "model.mamba_groups=1",
            "model.mamba_state_dim=32",
        ],
    },
    "precisions": {
        "bf16": BF16,
        "bf16 moments": [*BF16, "optimizer.state_precision=bf16"],
        **{recipe: [*BF16, f"train.fp8={recipe}"] for recipe in ("tensorwise", "rowwise", "blockwise", "mxfp8")},
    },
}


def learn(name, overrides):
    with tempfile.TemporaryDirectory() as folder:
        return curve(load_config(SMALL, CHANGES, f"run.dir={folder}", *overrides), name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-o", "--output", default="learning.svg")
    parser.add_argument("--seeds", type=int, default=1, help="a curve is the mean of this many runs")
    parser.add_argument("--at-once", type=int, default=1, help="runs; set OMP_NUM_THREADS to share the cores")
    options = parser.parse_args()

    runs = COMPARISONS[options.comparison]
    seeds = [f"train.seed={load_config(SMALL).train.seed + number}" for number in range(options.seeds)]
    with ProcessPoolExecutor(options.at_once) as pool:
        futures = [
            [pool.submit(learn, f"{name}, {seed}", [*own, seed, *options.overrides]) for name, own in runs.items()]
            for seed in seeds
        ]
        steps = list(futures[0][0].result())
        losses = np.array([[list(one.result().values()) for one in of_seed] for of_seed in futures])
    excess, first = 100 * (losses / losses[:, :1] - 1), next(iter(runs))  # (seeds, runs, steps)
    plt.rcParams["svg.fonttype"] = "none"
    figure, (whole, relative) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for number, name in enumerate(runs):
        whole.plot(steps, losses[:, number].mean(0), label=name)
        relative.plot(steps, excess[:, number].mean(0))
        ends = excess[:, number, -1]
        print(f"{name} ends {ends.mean():+.2f}% from {first} (seeds: {ends.min():+.2f}% to {ends.max():+.2f}%)")
    whole.set(xlabel="step", ylabel="validation loss")
    relative.set(xlabel="step", ylabel=f"% over {first}")
    whole.legend()
    figure.savefig(options.output, metadata={"Date": None} if options.output.endswith(".svg") else None)


if __name__ == "__main__":
    main()
