"""What sharding saves and costs: peak memory by layout, pipelines' idle share beside theory, and the host's time."""

import argparse
import statistics
import time
from pathlib import Path

from shardsmith import load_config
from shardsmith.config.layout import Layout
from shardsmith.launch.launcher import WORKER, Launcher
from shardsmith.resolve.data import resolve_model

BASE = {
    "model": {"layers": 8, "hidden": 256, "heads": 8, "kv_heads": 4, "vocab": 512},
    "data": {"synthetic": True},
    "cluster": {"device": "cpu"},
}
MOSTLY_WEIGHTS = {"data": {"seq_len": 16}, "train": {"global_batch": 8}}
MOSTLY_ACTIVATIONS = {"model": {"hidden": 64}, "data": {"seq_len": 256}, "train": {"global_batch": 16}}
MEMORY_SERIES = [
    (
        "Mostly weights",
        [MOSTLY_WEIGHTS],
        [
            {},
            *({"dp": 4, "zero": zero} for zero in range(4)),
            {"dp": 4, "zero": 3, "shard_size": 2},
            *({key: size} for key in ("tp", "pp") for size in (2, 4)),
        ],
    ),
    (
        "Mostly experts",
        [MOSTLY_WEIGHTS, {"model": {"family": "mixtral", "layers": 4, "ffn_hidden": 256}}],
        [{"dp": 4, "ep": ep} for ep in (1, 2, 4)],
    ),
    (
        "Mostly activations",
        [MOSTLY_ACTIVATIONS],
        [
            {"micro_batch": 4} | keys
            for keys in (
                {},
                {"recompute": "selective"},
                {"recompute": "full", "recompute_method": "block", "recompute_layers": 4},
                {"recompute": "full"},
                {"cp": 2},
                {"cp": 4},
                {"tp": 4},
                {"tp": 4, "sequence_parallel": True},
                {"pp": 2, "schedule": "gpipe"},
                {"pp": 2},
            )
        ],
    ),
]


def configured(parts, keys):
    layout = Layout(**keys)
    place = {"layout": layout.settings(), "cluster": {"devices_per_node": layout.num_devices}}
    return resolve_model(load_config(BASE, *parts, place)), layout


def on_ranks(request):
    """Returns the peak of tensors, and each timed step's seconds in the schedule and in computing."""
    from shardsmith.config.settings import Config
    from shardsmith.data.samples import open_samples
    from shardsmith.parallel import pipeline
    from shardsmith.training.batches import BatchLoader
    from shardsmith.training.ranks import joined
    from shardsmith.training.trainer import RankTrainer

    seconds = {}

    def timed(owner, method, name):
        original = getattr(owner, method)

        def wrapper(*args, **options):
            started = time.perf_counter()
            result = original(*args, **options)
            seconds[name] = seconds.get(name, 0) + time.perf_counter() - started
            return result

        setattr(owner, method, wrapper)

    for method in ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk"):
        timed(pipeline.FrugalStage, method, "busy")
    timed(pipeline.Pipeline, "forward_backward", "schedule")

    config, steps = Config.model_validate(request["config"]), []
    with joined("cpu") as accelerator:
        with accelerator.counting_tensors():
            trainer = RankTrainer(config, accelerator)
            trainer.model.initialize(0)
            batch = BatchLoader(open_samples([], config, "train"), config, trainer.model.mesh, accelerator).load(0)
            trainer.update(trainer.compute_gradients(batch), 0)
        for _ in range(request["steps"]):
            seconds.clear()
            started = time.perf_counter()
            trainer.update(trainer.compute_gradients(batch), 0)
            steps.append(seconds | {"step": time.perf_counter() - started})
        return {"peak_bytes": accelerator.memory().peak_bytes, "steps": steps}


def run(launcher, config, steps):
    request = {"config": config.model_dump(mode="json"), "steps": steps}
    return launcher.run("sharding:on_ranks", request, config.num_devices, Path("runs/sharding"))


def memory(launcher):
    for title, parts, layouts in MEMORY_SERIES:
        print(f"{title}: peak of the worst rank")
        first = None
        for keys in layouts:
            config, layout = configured(parts, keys)
            peak = max(rank["peak_bytes"] for rank in run(launcher, config, 0))
            first = first or peak
            print(f"  {layout!s:90}{peak / 2**20:7.1f} MiB  {peak / first:4.0%}", flush=True)


def idle(launcher):
    """Two ranks, a core each. Theory takes the forward pass and the two halves of the backward pass as equal."""
    pp, count = 2, 4
    parts = [{"model": {"vocab": 64}, "data": {"seq_len": 256}, "train": {"global_batch": count, "precision": "fp32"}}]
    print(f"Idle share with pp={pp} and {count} micro batches")
    for schedule, virtual_stages in (
        ("gpipe", 1),
        ("1f1b", 1),
        ("interleaved", 2),
        ("zero_bubble", 1),
        ("zero_bubble", 2),
    ):
        config, layout = configured(parts, {"pp": pp, "schedule": schedule, "virtual_stages": virtual_stages})
        shares = [
            1 - statistics.mean(rank["busy"] for rank in step) / max(rank["schedule"] for rank in step)
            for step in zip(*(rank["steps"] for rank in run(launcher, config, 9)), strict=True)
        ]
        bubble = (pp - 1) / virtual_stages / (3 if schedule == "zero_bubble" else 1)
        print(
            f"  {layout!s:90}measured {statistics.median(shares):5.1%}  theory {bubble / (count + bubble):5.1%}",
            flush=True,
        )


def host(launcher):
    """A model so small that only the host's work and the collectives' latency are left. The layouts take turns."""
    model, count = {"hidden": 32, "ffn_hidden": 64}, 16
    layouts = [{"dp": 2, "zero": 1}, {"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"pp": 2}]
    rounds = {}
    for keys in layouts * 3:
        batch = {"global_batch": count * keys.get("dp", 1), "precision": "fp32"}
        config, layout = configured([{"model": model, "data": {"seq_len": 16}, "train": batch}], keys)
        passes = count * config.model.layers / layout.pp
        rounds.setdefault(layout, []).extend(step["step"] / passes for step in run(launcher, config, 3)[0]["steps"])
    print("Time per layer and micro batch on a rank")
    for layout, seconds in rounds.items():
        print(f"  {layout!s:90}{statistics.median(seconds) * 1e3:5.2f} ms")


if __name__ == "__main__":
    parts = {"memory": memory, "idle": idle, "host": host}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    with Launcher([WORKER]) as shared:
        for part in [parts[only]] if only else parts.values():
            part(shared)
