"""How near the planner comes to Shardsmith's own trainer on this machine, over random layouts that should fit.

    python benchmarks/planner_accuracy.py [--calibrate] [--shape CONFIG] [--layouts 10] [--seed 0] [key=value ...]

Without a shape, it takes three small models on two and on four processes.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from shardsmith import load_config
from shardsmith.api.calibrating import calibrate
from shardsmith.architecture.rules import violations
from shardsmith.config.cluster import ClusterSettings
from shardsmith.launch.launcher import Launcher
from shardsmith.planner.space import combinations, meshes, options
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.devices import look_at_device, resolve_devices
from shardsmith.resolve.resolving import predictor_for
from shardsmith.trainers.common.trials import TimeLimits
from shardsmith.trainers.native.trials import NativeBackend
from shardsmith.training.job import Job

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


def draw_layouts(predictor, count, generator):
    """No two are alike. Every mesh is equally likely, although some have many more layouts."""
    work, by_mesh = predictor.setting.work, []
    for mesh in meshes(work, {}):
        layouts = (
            one for one in combinations(mesh, options(mesh, work, {}).values()) if not any(violations(one, work))
        )
        by_mesh.append([layout for layout in layouts if predictor.predict(layout).fit == "safe"])
    for _ in range(min(count, sum(map(len, by_mesh)))):
        left = generator.choice([layouts for layouts in by_mesh if layouts])
        yield left.pop(generator.randrange(len(left)))


def errors(launcher, config, count, generator):
    """Of each layout's predicted step time and peak memory."""
    config = resolve_devices(resolve_model(config), launcher)
    predictor = predictor_for(config, look_at_device(config.cluster.device, launcher))
    for layout in draw_layouts(predictor, count, generator):
        with tempfile.TemporaryDirectory() as scratch:
            measured = NativeBackend(Job(config=config), launcher).measure(layout, Path(scratch), TimeLimits(300))
        assert measured.status == "ok", (layout, measured)
        predicted = predictor.predict(layout)
        time, memory = predicted.step_seconds / measured.step_seconds - 1, predicted.peak_gib / measured.peak_gib - 1
        print(
            f"{config.model.family:8} {measured.step_seconds:6.3f} s {time:+5.0%}  "
            f"{measured.peak_gib * 1024:6.0f} MiB {memory:+5.0%}  {layout}",
            flush=True,
        )
        yield time, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--shape", type=Path)
    parser.add_argument("--calibrate", action="store_true", help="first, into a profile that is not kept")
    parser.add_argument("--layouts", type=int, default=10, help="per model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args()
    clusters = [{"cluster": {"devices_per_node": ranks}, "data": {"synthetic": True}} for ranks in (2, 4)]
    cases = [([model, cluster], args.layouts // 2) for model in MODELS.values() for cluster in clusters]

    generator, found, overrides = random.Random(args.seed), [], args.overrides
    with Launcher() as launcher, tempfile.TemporaryDirectory() as scratch:
        if args.calibrate:
            cluster = load_config(args.shape, *overrides).cluster if args.shape else ClusterSettings()
            profile = calibrate(cluster, Path(scratch, "profile.yaml")).path
            overrides = [f"cluster.hardware={profile}", *overrides]
        for sources, count in [([args.shape], args.layouts)] if args.shape else cases:
            found += errors(launcher, load_config(*sources, *overrides), count, generator)
    for what, of_kind in zip(["step time", "tensor memory"], zip(*found, strict=True), strict=True):
        print(f"{what}: median error {statistics.median(map(abs, of_kind)):.1%}, worst {max(of_kind, key=abs):+.0%}")


if __name__ == "__main__":
    main()
