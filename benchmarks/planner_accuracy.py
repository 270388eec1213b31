"""How near the planner comes to Shardsmith's own trainer on this machine, over random layouts of three models.

shardsmith calibrate && python benchmarks/planner_accuracy.py [--layouts 10] [--seed 0] [key=value ...]
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from shardsmith import load_config
from shardsmith.api.resolving import look_at_device, predictor_for, resolve_devices, resolve_model
from shardsmith.backends.base import Limits
from shardsmith.backends.native import NativeBackend
from shardsmith.config.job import Job
from shardsmith.config.rules import Workload
from shardsmith.launch.launcher import Launcher
from shardsmith.planner.space import meshes, valid_layouts

MODELS = {
    "llama": {
        "model": {"family": "llama", "layers": 4, "hidden": 256, "heads": 8, "kv_heads": 4, "vocab": 8192},
        "data": {"seq_len": 256},
        "train": {"global_batch": 16, "precision": "bf16"},
    },
    "gpt2": {
        "model": {"family": "gpt2", "layers": 6, "hidden": 384, "heads": 6, "vocab": 2048},
        "data": {"seq_len": 128},
        "train": {"global_batch": 8, "precision": "fp32"},
    },
    "mixtral": {
        "model": {"family": "mixtral", "layers": 4, "hidden": 192, "heads": 4, "ffn_hidden": 384, "vocab": 1024},
        "data": {"seq_len": 512},
        "train": {"global_batch": 8, "precision": "bf16"},
    },
}


def draw_layout(work, generator):
    """Every mesh is equally likely, although some have many more layouts."""
    mesh = generator.choice(list(meshes(work, {})))
    return generator.choice(list(valid_layouts(work, {key: [getattr(mesh, key)] for key in mesh._fields[:5]})))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--layouts", type=int, default=10, help="per model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    generator, time_errors, memory_errors = random.Random(args.seed), [], []
    with Launcher() as launcher, tempfile.TemporaryDirectory() as scratch:
        for name, model in MODELS.items():
            for index in range(args.layouts):
                ranks = {"cluster": {"devices_per_node": [2, 4][index % 2]}, "data": {"synthetic": True}}
                config = resolve_devices(resolve_model(load_config(model, ranks, *args.overrides)), launcher)
                layout = draw_layout(Workload.of(config), generator)
                predicted = predictor_for(config, look_at_device(config.cluster.device, launcher)).predict(layout)
                backend = NativeBackend(Job(config=config, sources=[]), launcher)
                measured = backend.measure(layout, Path(scratch) / f"{name}-{index}", Limits(300))
                assert measured.status == "ok", measured
                time_errors.append(predicted.step_seconds / measured.step_seconds - 1)
                memory_errors.append(predicted.peak_gib / measured.peak_gib - 1)
                print(
                    f"{name:8} {measured.step_seconds:6.3f} s {time_errors[-1]:+5.0%}  "
                    f"{measured.peak_gib * 1024:5.0f} MiB {memory_errors[-1]:+5.0%}  {layout}",
                    flush=True,
                )
    for what, errors in ("step time", time_errors), ("tensor memory", memory_errors):
        print(f"{what}: median error {statistics.median(map(abs, errors)):.1%}, worst {max(errors, key=abs):+.0%}")


if __name__ == "__main__":
    main()
