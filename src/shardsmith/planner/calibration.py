"""What `calibrate` measures, and how those seconds become a profile's values."""

import math
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.config.values import Precision
from shardsmith.planner.hardware import Hardware
from shardsmith.planner.layer_time import attention_work
from shardsmith.planner.setting import Setting
from shardsmith.planner.step_time import StepTime


class Sizes(NamedTuple):
    linears: list[tuple[int, int, int]]  # tokens, width in, width out
    attentions: list[tuple[int, int, int, int]]  # batch, sequence, heads, head size
    pointwise: tuple[int, int]  # tokens, width
    memory_bytes: int
    messages: tuple[int, int]  # bytes


CPU_SIZES = Sizes(
    linears=[(64, 512, 1024), (256, 128, 384), (2048, 128, 256), (512, 256, 1024), (1024, 512, 1024)],
    attentions=[(8, 64, 8, 32), (1, 512, 8, 32)],
    pointwise=(1024, 384),
    memory_bytes=2**25,
    messages=(2**12, 2**22),
)
ACCELERATOR_SIZES = Sizes(
    linears=[(1024, 8192, 8192), (4096, 2048, 6144), (32768, 1024, 2048), (8192, 4096, 14336), (16384, 8192, 8192)],
    attentions=[(32, 1024, 16, 128), (2, 8192, 16, 128)],
    pointwise=(16384, 4096),
    memory_bytes=2**29,
    messages=(2**12, 2**28),
)
_POINTWISE_PASSES = 40  # over (tokens, width) that the planner would count for the probe's norm, gate and two sums
_SPLIT_RANKS = (2, 4, 8)
_TINY = 1e-6


def _step(layout: Layout, micro_batches: int, precision: Precision, seq_len: int, **model: int) -> Config:
    batch = layout.dp * layout.micro_batch * micro_batches
    return Config.model_validate(
        {
            "model": {"heads": 8, **model},
            "data": {"synthetic": True, "seq_len": seq_len},
            "train": {"global_batch": batch, "precision": precision, "compile": False},
            "layout": layout.settings(),
            "cluster": {"devices_per_node": layout.num_devices},
        }
    )


def idle_steps(ranks: int) -> dict[str, Config]:
    """Of a model so small that only the host's work is left. Each adds one kind of it to those before."""
    step = partial(_step, precision="bf16", seq_len=8, layers=3, hidden=32, ffn_hidden=32, vocab=32)
    steps = {
        "step of one pass": step(Layout(dp=ranks, zero=1), 1),
        "step of three passes": step(Layout(dp=ranks, zero=1), 3),
    }
    return steps | {"step of split layers": step(Layout(tp=ranks), 1)} if ranks in _SPLIT_RANKS else steps


def busy_steps(ranks: int, precision: Precision) -> dict[str, Config]:
    """Inside a step, kernels meet cold caches, and collectives wait for late ranks. These show by how much."""
    step = partial(_step, precision=precision, seq_len=256, layers=2, hidden=256, ffn_hidden=768, vocab=2048)
    steps = {"step of computing": step(Layout(dp=ranks, micro_batch=max(1, 4 // ranks)), 2)}
    return steps | {"step of talking": step(Layout(tp=ranks, micro_batch=2), 2)} if ranks in _SPLIT_RANKS else steps


def _fit(terms: Any, seconds: Any) -> np.ndarray:
    """Coefficients of least relative error, none negative, and the first one positive."""
    scaled = np.array(terms, float) / np.array(seconds)[:, None]
    others, fits = range(1, scaled.shape[1]), []
    for columns in ([0, *rest] for count in range(len(others) + 1) for rest in combinations(others, count)):
        coefficients, sizes = np.zeros(scaled.shape[1]), np.linalg.norm(scaled[:, columns], axis=0)
        coefficients[columns] = np.linalg.lstsq(scaled[:, columns] / sizes, np.ones(len(scaled)))[0] / sizes
        if coefficients[0] > 0 and (coefficients >= 0).all():
            fits.append(coefficients)
    return min(fits, key=lambda coefficients: float(np.square(scaled @ coefficients - 1).sum()))


def fit_variant(base: Hardware, ranks: int, precision: Precision, seconds: dict[str, Any]) -> dict[str, Any]:
    """Efficiencies refer to a datasheet's peaks where there is one. Otherwise the measured rates are the peaks."""
    on_cpu, element = base.device == "cpu", 4 if precision == "fp32" else 2
    sizes, has_datasheet = CPU_SIZES if on_cpu else ACCELERATOR_SIZES, base.basis != "rough"
    memory_rate = 3 * sizes.memory_bytes / seconds["memory"]

    terms = [
        (6 * t * i * o, 3 * (t * i + t * o + i * o), 2 * (t + i + o) * (not on_cpu) + _TINY)
        for t, i, o in sizes.linears
    ]
    per_flop, per_operand, per_idle = _fit(
        terms, [seconds["linear {} {} {}".format(*shape)] for shape in sizes.linears]
    )
    peak = base.peak_flops(precision) if has_datasheet else 1 / per_flop
    # Forward and backward are 3.5 times the forward pass's work, which is linear in the ramp.
    terms2 = [
        [3.5 * attention_work(b * s * h, n, d, 0, base.softmax_channels) for n in (s, 1)]
        for b, s, h, d in sizes.attentions
    ]
    per_work, per_ramp = _fit(terms2, [seconds[f"attention {shape[1]}"] for shape in sizes.attentions])
    values: dict[str, Any] = {
        "tflops": dict.fromkeys(base.tflops, peak / 1e12) if not has_datasheet else base.tflops,
        "matmul_efficiency": 1 / (per_flop * peak),
        "idle_outputs": 0 if on_cpu else per_idle / per_flop,
        "operand_passes": per_operand * memory_rate / element,
        "attention_efficiency": 1 / (per_work * peak * base.own_attention_speed(precision)),
        "attention_ramp": per_ramp / per_work,
        "memory_gb_per_second": memory_rate / 1e9,
        "memory_efficiency": 1,
        "widens_16_bit": seconds["widens"],
    }
    if ranks > 1:
        small, large = seconds["small gather"], seconds["large gather"]
        moved = (sizes.messages[1] - sizes.messages[0]) * (ranks - 1) / ranks
        values["link_latency_us"] = small / (ranks - 1) * 1e6
        values |= {"link_gb_per_second": moved / max(large - small, large / 4) / 1e9, "link_efficiency": 1}
    if on_cpu:
        moved = _POINTWISE_PASSES * math.prod(sizes.pointwise) * element
        values["pointwise_efficiency"] = moved / seconds["pointwise"] / memory_rate
        base = base.model_copy(update={"variants": []})
        values |= _host_costs(base.model_copy(update=values), idle_steps(ranks), seconds)
        values |= _sustained_rates(base.model_copy(update=values), busy_steps(ranks, precision), seconds)
    rounded = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in values.items()}
    rounded["tflops"] = {key: float(f"{rate:.4g}") for key, rate in values["tflops"].items()}
    return {"ranks": ranks, "precision": precision, **rounded}


def _predicted(hardware: Hardware, steps: dict[str, Config], changes: dict[str, Any]) -> np.ndarray:
    """On the CPU nothing overlaps, so this is linear in each cost."""
    profile = hardware.model_copy(update=changes)
    return np.array([StepTime(Setting.of(config, profile)).seconds(Layout.of(config)) for config in steps.values()])


def _unexplained(steps: dict[str, Config], seconds: dict[str, Any], explained: np.ndarray) -> np.ndarray:
    measured = np.array([seconds[name] for name in steps])
    return np.maximum(measured - explained, measured / 10)


def _host_costs(hardware: Hardware, steps: dict[str, Config], seconds: dict[str, Any]) -> dict[str, float]:
    free = dict.fromkeys(["layer_host_ms", "sharding_host_ms", "collective_host_ms"][: len(steps)], _TINY)
    rest = _predicted(hardware, steps, free)
    terms = np.stack([_predicted(hardware, steps, free | {key: 1.0}) - rest for key in free], 1)
    costs = _fit(terms, _unexplained(steps, seconds, rest))
    return {key: max(float(cost), _TINY) for key, cost in zip(free, costs, strict=True)}


def _sustained_rates(hardware: Hardware, steps: dict[str, Config], seconds: dict[str, Any]) -> dict[str, Any]:
    def slowed(computing: float = 1, waiting: float = 0) -> dict[str, Any]:
        return {
            "tflops": {key: rate / computing for key, rate in hardware.tflops.items()},
            "memory_gb_per_second": hardware.memory_gb_per_second / computing,
            "link_latency_us": hardware.link_latency_us + waiting,
        }

    usual = _predicted(hardware, steps, slowed())
    raised = [slowed(computing=2), slowed(waiting=1)][: len(steps)]
    terms = np.stack([_predicted(hardware, steps, changes) - usual for changes in raised], 1)
    computing, *waiting = map(float, _fit(terms, _unexplained(steps, seconds, usual - terms[:, 0])))
    return slowed(max(1, computing), *waiting)
