"""Times the trainer's own kernels and collectives, on all ranks at once, for `calibrate`."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardsmith.config.settings import Config
from shardsmith.config.values import Precision
from shardsmith.data.samples import open_samples
from shardsmith.devices.accelerator import DTYPES, Accelerator
from shardsmith.devices.cpu import multiplies_natively
from shardsmith.model.kernels.attention import attention
from shardsmith.model.kernels.matmul import linear
from shardsmith.model.kernels.pointwise import rms_norm, swiglu
from shardsmith.parallel.collectives import Group, all_gather, wait
from shardsmith.planner import calibration
from shardsmith.training.batches import BatchLoader
from shardsmith.training.timing import Work, own_seconds
from shardsmith.training.trainer import RankTrainer

_ROUNDS = 5  # every probe runs in each, so that a slow moment of the machine spoils none of them whole
_SECONDS_EACH = 0.015  # at least, per probe and round
_EVERY_PRECISION = ""  # stands for the precision of a probe that is timed once and reported under all


def measure(accelerator: Accelerator, precisions: list[Precision]) -> dict[str, Any]:
    """Return seconds by precision and probe, under the names that `planner.calibration` reads."""
    on_cpu = accelerator.kind == "cpu"
    probes = _probes(accelerator, precisions)
    results: dict[str, Any] = {precision: {} for precision in precisions}
    for (owner, name), times in zip(probes, _time(list(probes.values()), accelerator), strict=True):
        # On a CPU, kernels give the shapes of the curves and whole steps their level, with the machine's usual noise.
        seconds = min(times) if on_cpu and not name.startswith("step") else statistics.median(times)
        for precision in precisions:
            if owner in (_EVERY_PRECISION, precision):
                results[precision][name] = seconds
    for precision in precisions:
        results[precision]["emulates_16_bit"] = on_cpu and not multiplies_natively(DTYPES[precision])
    return results


def _probes(accelerator: Accelerator, precisions: list[Precision]) -> dict[tuple[str, str], Work]:
    """Set up the work to time, by its precision and its name. Only a CPU times whole steps."""
    on_cpu = accelerator.kind == "cpu"
    sizes = calibration.CPU_SIZES if on_cpu else calibration.ACCELERATOR_SIZES
    ranks = dist.get_world_size()
    shared = _transfers(accelerator, sizes)
    if on_cpu:
        shared |= _steps(accelerator, calibration.idle_steps(ranks))
    probes = {(_EVERY_PRECISION, name): work for name, work in shared.items()}
    for precision in precisions:
        of_precision = _kernels(accelerator, DTYPES[precision], sizes)
        if on_cpu:
            of_precision |= _steps(accelerator, calibration.busy_steps(ranks, precision))
        probes |= {(precision, name): work for name, work in of_precision.items()}
    return probes


def _time(probes: list[Work], accelerator: Accelerator) -> list[tuple[float, ...]]:
    """Return each probe's seconds in each round."""

    def once(work: Work, repeats: int) -> float:
        def repeated() -> None:
            for _ in range(repeats):
                work()
            dist.barrier()  # a step waits for its slowest rank

        return own_seconds(repeated, accelerator) / repeats

    for work in probes:
        work()
    estimates = torch.tensor([once(work, 1) for work in probes], device=accelerator.device)
    dist.all_reduce(estimates, dist.ReduceOp.MAX)  # collectives must be repeated equally often on all ranks
    repeats = [1 + int(_SECONDS_EACH / estimate) for estimate in estimates.tolist()]
    rounds = [[once(work, count) for work, count in zip(probes, repeats, strict=True)] for _ in range(_ROUNDS)]
    return list(zip(*rounds, strict=True))


def _kernels(accelerator: Accelerator, dtype: torch.dtype, sizes: calibration.ProbeSizes) -> dict[str, Work]:
    """Set up the forward and backward pass of each kernel, on random inputs, by the probe's name."""

    def both_ways(function: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Work:
        inputs = [torch.randn(shape, device=accelerator.device).to(dtype).requires_grad_() for shape in shapes]
        gradient = torch.randn_like(function(*inputs))
        return lambda: torch.autograd.grad(function(*inputs), inputs, gradient)

    def pointwise(x: Tensor, weight: Tensor, gate_up: Tensor) -> Tensor:
        return x + rms_norm(x, weight, 1e-5) + swiglu(gate_up)

    probes = {}
    for tokens, width_in, width_out in sizes.linears:
        probes[f"linear {tokens} {width_in} {width_out}"] = both_ways(linear, (tokens, width_in), (width_out, width_in))
    for batch, seq_len, heads, dim in sizes.attentions:
        shapes = [(batch, seq_len, heads, dim)] * 3
        probes[f"attention {seq_len}"] = both_ways(lambda q, k, v: attention(q, k, v, None, 0), *shapes)
    tokens, width = sizes.pointwise
    return probes | {"pointwise": both_ways(pointwise, (tokens, width), (width,), (tokens, 2 * width))}


def _transfers(accelerator: Accelerator, sizes: calibration.ProbeSizes) -> dict[str, Work]:
    """Set up a sum that measures the memory's speed, and with several ranks a small and a large all-gather."""
    total, term = (torch.zeros(sizes.memory_bytes // 4, device=accelerator.device) for _ in range(2))
    probes: dict[str, Work] = {"memory": lambda: total.add_(term)}
    if dist.get_world_size() > 1:
        assert dist.group.WORLD is not None
        everyone = Group.of(dist.group.WORLD)
        small, large = (term[: size // 4 // everyone.size] for size in sizes.messages)
        probes["small gather"] = lambda: wait(all_gather(small, everyone))
        probes["large gather"] = lambda: wait(all_gather(large, everyone))
    return probes


def _steps(accelerator: Accelerator, configs: dict[str, Config]) -> dict[str, Work]:
    return {name: _step(accelerator, config) for name, config in configs.items()}


def _step(accelerator: Accelerator, config: Config) -> Work:
    trainer = RankTrainer(config, accelerator)
    trainer.model.initialize(0)
    batch = BatchLoader(open_samples([], config, "train"), config, trainer.model.mesh, accelerator).load(0)
    return lambda: trainer.read_outcome(trainer.update(trainer.compute_gradients(batch), 0))
