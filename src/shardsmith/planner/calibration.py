"""What `calibrate` measures, and how those seconds become a profile's values.

`training/probes.py` runs the probes that are described here, and reports their seconds under the names read here.

A *probe* is one small piece of work that is timed, such as a linear layer or a gather. On the CPU a few whole training
steps are timed too. `fit_variant` is the entry point, and makes one *variant*: the values of a profile that hold for
one precision and one number of ranks on a node.
"""

import math
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.config.values import Precision
from shardsmith.planner.hardware import Hardware
from shardsmith.planner.layer_time import FUSED_ATTENTION_BACKWARD, attention_work
from shardsmith.planner.setting import Setting, bytes_per_element
from shardsmith.planner.step_time import StepTime

# The seconds of each probe by its name, such as "attention 512". "emulates_16_bit" alone has a truth value.
Measured = dict[str, Any]
Steps = dict[str, Config]  # by a probe's name, the job of which it times one training step


class ProbeSizes(NamedTuple):
    """The sizes of the probes on one kind of device."""

    linears: list[tuple[int, int, int]]  # tokens, width in, width out
    attentions: list[tuple[int, int, int, int]]  # batch, sequence, heads, head size
    pointwise: tuple[int, int]  # tokens, width
    memory_bytes: int  # of each of two tensors, one of which is added to the other
    messages: tuple[int, int]  # the bytes of a small gather, and of a large one


CPU_SIZES = ProbeSizes(
    linears=[(64, 512, 1024), (256, 128, 384), (2048, 128, 256), (512, 256, 1024), (1024, 512, 1024)],
    attentions=[(8, 64, 8, 32), (1, 512, 8, 32)],
    pointwise=(1024, 384),
    memory_bytes=2**25,
    messages=(2**12, 2**22),
)
ACCELERATOR_SIZES = ProbeSizes(
    linears=[(1024, 8192, 8192), (4096, 2048, 6144), (32768, 1024, 2048), (8192, 4096, 14336), (16384, 8192, 8192)],
    attentions=[(32, 1024, 16, 128), (2, 8192, 16, 128)],
    pointwise=(16384, 4096),
    memory_bytes=2**29,
    messages=(2**12, 2**28),
)
_MEMORY_PASSES = 3  # of the memory's probe, which reads two tensors and writes one
_POINTWISE_PASSES = 40  # over (tokens, width) that the planner would count for the probe's norm, gate and two sums
_PROBE_HEADS = 8
_TP_SIZES = (2, 4, 8)  # the numbers of ranks that can split those heads
_HOST_COST_KEYS = ("layer_host_ms", "sharding_host_ms", "collective_host_ms")  # `idle_steps` adds them in this order
_NEARLY_ZERO = 1e-6  # where 0 would mean "not measured", or make a fit singular


# The training steps that are timed.


def _step_config(layout: Layout, micro_batches: int, precision: Precision, seq_len: int, **model: int) -> Config:
    """Make the config of an uncompiled job on synthetic data. `model` holds its model's sizes."""
    global_batch = layout.dp * layout.micro_batch * micro_batches
    return Config.model_validate(
        {
            "model": {"heads": _PROBE_HEADS, **model},
            "data": {"synthetic": True, "seq_len": seq_len},
            "train": {"global_batch": global_batch, "precision": precision, "compile": False},
            "layout": layout.settings(),
            "cluster": {"devices_per_node": layout.num_devices},
        }
    )


def idle_steps(ranks: int) -> Steps:
    """Return steps of a model so small that only the host's work is left. Each adds one kind of it to those before."""
    step = partial(_step_config, precision="bf16", seq_len=8, layers=3, hidden=32, ffn_hidden=32, vocab=32)
    steps = {
        "step of one pass": step(Layout(dp=ranks, zero=1), micro_batches=1),
        "step of three passes": step(Layout(dp=ranks, zero=1), micro_batches=3),
    }
    if ranks in _TP_SIZES:
        steps["step of split layers"] = step(Layout(tp=ranks), micro_batches=1)
    return steps


def busy_steps(ranks: int, precision: Precision) -> Steps:
    """Return steps that show how much slower kernels are with cold caches, and collectives with late ranks."""
    step = partial(_step_config, precision=precision, seq_len=256, layers=2, hidden=256, ffn_hidden=768, vocab=2048)
    steps = {"step of computing": step(Layout(dp=ranks, micro_batch=max(1, 4 // ranks)), micro_batches=2)}
    if ranks in _TP_SIZES:
        steps["step of talking"] = step(Layout(tp=ranks, micro_batch=2), micro_batches=2)
    return steps


# From seconds to a profile.


def fit_variant(base: Hardware, ranks: int, precision: Precision, seconds: Measured) -> dict[str, Any]:
    """Turn the seconds that the probes took on so many ranks into one of a profile's `variants`.

    Efficiencies refer to a datasheet's peaks where there is one. Otherwise the measured rates are the peaks.
    """
    on_cpu = base.device == "cpu"
    sizes = CPU_SIZES if on_cpu else ACCELERATOR_SIZES
    element_bytes = bytes_per_element(precision)
    memory_bytes_per_second = _MEMORY_PASSES * sizes.memory_bytes / seconds["memory"]
    seconds_per_flop, seconds_per_operand, idle_seconds_per_flop = _fit_matmuls(sizes, seconds, on_cpu)
    attention_seconds_per_flop, ramp_seconds_per_flop = _fit_attention(sizes, seconds, base.softmax_channels)
    if base.basis == "rough":
        peak_flops = 1 / seconds_per_flop
        tflops = dict.fromkeys(base.tflops, peak_flops / 1e12)
    else:
        peak_flops = base.peak_flops(precision)
        tflops = base.tflops

    values: dict[str, Any] = {
        "tflops": tflops,
        "matmul_efficiency": 1 / (seconds_per_flop * peak_flops),
        "idle_outputs": 0 if on_cpu else idle_seconds_per_flop / seconds_per_flop,
        "operand_passes": seconds_per_operand * memory_bytes_per_second / element_bytes,
        "attention_efficiency": 1 / (attention_seconds_per_flop * peak_flops * base.causal_attention_speed(precision)),
        "attention_ramp": ramp_seconds_per_flop / attention_seconds_per_flop,
        "memory_gb_per_second": memory_bytes_per_second / 1e9,
        "memory_efficiency": 1,
        "widens_16_bit": seconds["emulates_16_bit"],
    }
    if ranks > 1:
        values |= _link_values(sizes, ranks, seconds)
    if on_cpu:
        pointwise_bytes = _POINTWISE_PASSES * math.prod(sizes.pointwise) * element_bytes
        values["pointwise_efficiency"] = pointwise_bytes / seconds["pointwise"] / memory_bytes_per_second
        # The next two fits predict steps with the values so far, which a variant of the base would override.
        base = base.model_copy(update={"variants": []})
        values |= _host_costs(base.model_copy(update=values), idle_steps(ranks), seconds)
        values |= _sustained_rates(base.model_copy(update=values), busy_steps(ranks, precision), seconds)

    rounded = {key: _four_digits(value) if isinstance(value, float) else value for key, value in values.items()}
    rounded["tflops"] = {key: _four_digits(rate) for key, rate in values["tflops"].items()}
    return {"ranks": ranks, "precision": precision, **rounded}


def _four_digits(value: float) -> float:
    return float(f"{value:.4g}")


def _fit_costs(amounts: Any, seconds: Any) -> np.ndarray:
    """Fit the seconds per unit of each kind of work, given the `amounts` (probes, kinds) and the probes' `seconds`.

    The costs have the least relative error among those of which none is negative, and the first is positive. There are
    so few kinds that every subset of the later ones is tried.
    """
    relative = np.array(amounts, float) / np.array(seconds)[:, None]  # a perfect fit makes each row sum to 1
    num_probes, num_kinds = relative.shape
    fits = []
    for count in range(num_kinds):
        for later_columns in combinations(range(1, num_kinds), count):
            columns = [0, *later_columns]
            # The kinds' amounts differ by orders of magnitude, so each column is scaled to length 1 for the solver.
            norms = np.linalg.norm(relative[:, columns], axis=0)
            costs = np.zeros(num_kinds)
            costs[columns] = np.linalg.lstsq(relative[:, columns] / norms, np.ones(num_probes))[0] / norms
            if costs[0] > 0 and (costs >= 0).all():
                fits.append(costs)
    return min(fits, key=lambda costs: float(np.square(relative @ costs - 1).sum()))


def _fit_matmuls(sizes: ProbeSizes, seconds: Measured, on_cpu: bool) -> np.ndarray:
    """Fit the seconds per FLOP, per element of an operand, and per FLOP of each output that a last wave leaves idle.

    A device computes a matmul's outputs in *waves*, one tile on each of its units. The last wave seldom fills them all,
    and takes as long as a full one. `Rates.matmul_seconds` has the formula that is fitted here.
    """
    amounts = []
    measured_seconds = []
    for tokens, width_in, width_out in sizes.linears:
        # A linear layer has three matmuls, each of which has all three matrices, and one of the sizes as its depth.
        flops = 6 * tokens * width_in * width_out
        operands = 3 * (tokens * width_in + tokens * width_out + width_in * width_out)
        flops_per_idle_output = 0 if on_cpu else 2 * (tokens + width_in + width_out)
        amounts.append((flops, operands, flops_per_idle_output + _NEARLY_ZERO))
        measured_seconds.append(seconds[f"linear {tokens} {width_in} {width_out}"])
    return _fit_costs(amounts, measured_seconds)


def _fit_attention(sizes: ProbeSizes, seconds: Measured, softmax_channels: float) -> np.ndarray:
    """Fit attention's seconds per FLOP, and the seconds that its ramp takes per FLOP of one key.

    The *ramp* is the fixed cost of starting on a query, which makes short sequences slow. See `attention_work`.
    """
    both_passes = 1 + FUSED_ATTENTION_BACKWARD
    amounts = []
    measured_seconds = []
    for batch, seq_len, heads, head_dim in sizes.attentions:
        rows = batch * seq_len * heads
        flops = attention_work(rows, seq_len, head_dim, ramp=0, softmax_channels=softmax_channels)
        flops_per_key = attention_work(rows, 1, head_dim, ramp=0, softmax_channels=softmax_channels)
        amounts.append((both_passes * flops, both_passes * flops_per_key))
        measured_seconds.append(seconds[f"attention {seq_len}"])
    return _fit_costs(amounts, measured_seconds)


def _link_values(sizes: ProbeSizes, ranks: int, seconds: Measured) -> dict[str, float]:
    """Take the links' latency from the small gather, and their rate from what the large one adds."""
    small_bytes, large_bytes = sizes.messages
    small_seconds = seconds["small gather"]
    large_seconds = seconds["large gather"]
    added_bytes = (large_bytes - small_bytes) * (ranks - 1) / ranks
    added_seconds = max(large_seconds - small_seconds, large_seconds / 4)  # noise must not make the rate boundless
    return {
        "link_latency_us": small_seconds / (ranks - 1) * 1e6,
        "link_gb_per_second": added_bytes / added_seconds / 1e9,
        "link_efficiency": 1,
    }


def _predicted_seconds(hardware: Hardware, steps: Steps, changes: dict[str, Any]) -> np.ndarray:
    """Predict each step under a changed profile. On the CPU nothing overlaps, so this is linear in each cost."""
    profile = hardware.model_copy(update=changes)
    return np.array([StepTime(Setting.of(config, profile)).seconds(Layout.of(config)) for config in steps.values()])


def _unexplained_seconds(steps: Steps, seconds: Measured, explained_seconds: np.ndarray) -> np.ndarray:
    """Return what each step took beyond the explained time, but at least a tenth of the step."""
    measured_seconds = np.array([seconds[name] for name in steps])
    return np.maximum(measured_seconds - explained_seconds, measured_seconds / 10)


def _host_costs(hardware: Hardware, steps: Steps, seconds: Measured) -> dict[str, float]:
    """Fit the host's costs to the idle steps: as many of the costs as there are steps.

    Each cost is set to 1 ms in turn, with the others at nearly 0, to find how much it adds to each step. The costs are
    then fitted to what the steps took beyond the device's own work.
    """
    keys = _HOST_COST_KEYS[: len(steps)]
    free_host = dict.fromkeys(keys, _NEARLY_ZERO)
    device_seconds = _predicted_seconds(hardware, steps, free_host)
    seconds_per_ms = [_predicted_seconds(hardware, steps, free_host | {key: 1.0}) - device_seconds for key in keys]
    costs_ms = _fit_costs(np.stack(seconds_per_ms, 1), _unexplained_seconds(steps, seconds, device_seconds))
    return {key: max(float(cost_ms), _NEARLY_ZERO) for key, cost_ms in zip(keys, costs_ms, strict=True)}


def _sustained_rates(hardware: Hardware, steps: Steps, seconds: Measured) -> dict[str, Any]:
    """Fit to the busy steps how much slower kernels are inside a step, and with two steps also the added latency."""

    def slowed(slowdown: float = 1, added_latency_us: float = 0) -> dict[str, Any]:
        return {
            "tflops": {key: rate / slowdown for key, rate in hardware.tflops.items()},
            "memory_gb_per_second": hardware.memory_gb_per_second / slowdown,
            "link_latency_us": hardware.link_latency_us + added_latency_us,
        }

    usual_seconds = _predicted_seconds(hardware, steps, slowed())
    # Halving the rates doubles the time of the kernels, so the difference is that time.
    compute_seconds = _predicted_seconds(hardware, steps, slowed(slowdown=2)) - usual_seconds
    amounts = [compute_seconds]
    if len(steps) > 1:
        amounts.append(_predicted_seconds(hardware, steps, slowed(added_latency_us=1)) - usual_seconds)
    costs = _fit_costs(np.stack(amounts, 1), _unexplained_seconds(steps, seconds, usual_seconds - compute_seconds))
    added_latency_us = float(costs[1]) if len(steps) > 1 else 0
    return slowed(slowdown=max(1, float(costs[0])), added_latency_us=added_latency_us)
