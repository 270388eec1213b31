"""What `calibrate` measures, and how those seconds become a profile's values."""

import math
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config, Precision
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
    memory_bytes=2**24,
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
_TINY = 1e-6


def idle_steps(ranks: int) -> dict[str, tuple[Layout, int]]:
    """Layouts, with their micro batches. Each adds one kind of host work to those before it."""
    data_parallel = Layout(dp=ranks, zero=1)
    steps = {"one pass": (data_parallel, 1), "three passes": (data_parallel, 3)}
    return steps | {"split layers": (Layout(tp=ranks), 1)} if ranks in (2, 4, 8) else steps


def idle_config(layout: Layout, num_micro_batches: int) -> dict[str, Any]:
    return {
        "model": {"layers": 3, "hidden": 32, "heads": 8, "ffn_hidden": 32, "vocab": 32},
        "data": {"synthetic": True, "seq_len": 8},
        "train": {"global_batch": layout.dp * num_micro_batches, "precision": "bf16", "compile": False},
        "layout": layout._asdict(),
        "cluster": {"devices_per_node": layout.num_devices},
    }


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
    terms2 = [[3.5 * attention_work(b * s * h, n, d, 0) for n in (s, 1)] for b, s, h, d in sizes.attentions]
    per_work, per_ramp = _fit(terms2, [seconds[f"attention {shape[1]}"] for shape in sizes.attentions])
    values: dict[str, Any] = {
        "tflops": dict.fromkeys(base.tflops, peak / 1e12) if not has_datasheet else base.tflops,
        "matmul_efficiency": 1 / (per_flop * peak),
        "idle_outputs": 0 if on_cpu else per_idle / per_flop,
        "operand_passes": per_operand * memory_rate / element,
        "attention_efficiency": 1 / (per_work * peak),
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
        values |= _host_costs(base.model_copy(update=values | {"variants": []}), ranks, seconds)
    rounded = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in values.items()}
    rounded["tflops"] = {key: float(f"{rate:.4g}") for key, rate in values["tflops"].items()}
    return {"ranks": ranks, "precision": precision, **rounded}


def _host_costs(hardware: Hardware, ranks: int, seconds: dict[str, Any]) -> dict[str, float]:
    """Those with which the planner explains the idle steps. On the CPU its prediction is linear in each."""
    steps = idle_steps(ranks)
    keys = ["layer_host_ms", "sharding_host_ms", "collective_host_ms"][: len(steps)]

    def predicted(**costs: float) -> np.ndarray:
        profile = hardware.model_copy(update=dict.fromkeys(keys, _TINY) | costs)
        configs = [(layout, Config.model_validate(idle_config(layout, count))) for layout, count in steps.values()]
        return np.array([StepTime(Setting.of(config, profile)).seconds(layout) for layout, config in configs])

    rest = predicted()
    terms = np.stack([predicted(**{key: 1.0}) - rest for key in keys], 1)
    unexplained = np.array(
        [max(seconds[name] - other, seconds[name] / 10) for name, other in zip(steps, rest, strict=True)]
    )
    return {key: max(float(cost), _TINY) for key, cost in zip(keys, _fit(terms, unexplained), strict=True)}
