"""The optimizer on the host: the same numbers, less on the device, and copies that may come as late as they like."""

from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.agreement import assemble, check_agreement, job_for, record
from support.configs import BIASED_AND_TIED, column, on_ranks, small_config
from support.plain_shards import ONE, ZERO, optimizer_over, shard_of, whole
from torch.utils._python_dispatch import TorchDispatchMode

from shardsmith.api.rehearsing import rehearse_with
from shardsmith.architecture.shape import Shape
from shardsmith.resolve.data import resolve_model
from shardsmith.training import moments

OFFLOAD = "layout.offload=optimizer"
SHORT = {"model": {"layers": 2}, "train": {"steps": 4}}
MOE = {"model": {"family": "mixtral", "experts": 4, "top_k": 2}}
BF16 = {"optimizer": {"state_precision": "bf16"}}
MUON, SOPHIA = {"optimizer": {"name": "muon"}}, {"optimizer": {"name": "sophia", "hessian_every": 2}}


def swept(*case):
    return pytest.param(*case, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ([BIASED_AND_TIED], {"dp": 2, "zero": 3}),
        ([MUON, MOE], {"dp": 2, "ep": 2}),
        swept([BIASED_AND_TIED], {"tp": 2, "pp": 2, "sequence_parallel": True, "schedule": "zero_bubble"}),
        swept([MUON], {"dp": 2, "tp": 2, "zero": 2, "recompute": "full"}),
    ],
    ids=str,
)
def test_it_trains_as_pytorchs_optimizers_do_in_one_process(launcher, corpus, tmp_path, settings, layout):
    config = small_config(corpus, tmp_path, SHORT, *settings, on_ranks(micro_batch=3, **layout), OFFLOAD)
    expected, weights = check_agreement(launcher, config, tmp_path, portion=300)
    for name, wanted in expected.items():
        assert name.endswith("key.bias") or (weights[name] - wanted).norm() <= 1e-3 * wanted.norm(), name


@pytest.mark.parametrize("settings", [[], swept([BF16, MUON]), swept([BF16, SOPHIA])], ids=str)
def test_in_fp16_it_skips_scales_and_updates_as_the_device_does(launcher, corpus, tmp_path, settings):
    config = partial(small_config, corpus, tmp_path, SHORT, *settings, "train.precision=fp16", on_ranks(micro_batch=12))
    plain, offloaded = (record(launcher, job_for(config(*more)), tmp_path, poison=[2, 0]) for more in ([], [OFFLOAD]))
    assert offloaded[0]["skips"] == plain[0]["skips"] == [None, "fp16 overflow", None, None]
    assert offloaded[0]["scalars"] == plain[0]["scalars"]
    assert offloaded[0]["losses"] == pytest.approx(plain[0]["losses"], rel=1e-5)
    expected = assemble(plain, "weights")
    for name, weights in assemble(offloaded, "weights").items():
        assert (weights - expected[name]).norm() <= 1e-3 * expected[name].norm(), name


def test_it_may_begin_on_a_resume_and_takes_the_moments_off_the_count(run_train, corpus, tmp_path):
    wide = {"model": {"hidden": 128, "ffn_hidden": 512}, "run": {"save_every": 2}}
    config = small_config(corpus, tmp_path, SHORT, SOPHIA, wide, on_ranks(micro_batch=6))
    plain = run_train(config)
    offloaded = run_train(small_config(corpus, tmp_path, SHORT, SOPHIA, wide, on_ranks(micro_batch=6), OFFLOAD), step=2)
    assert column(offloaded, "loss") == pytest.approx(column(plain, "loss"), rel=1e-5)
    spared_bytes = (plain[-1]["peak_gib"] - offloaded[-1]["peak_gib"]) * 2**30
    assert spared_bytes == pytest.approx(8 * Shape.of(resolve_model(config)).num_parameters, rel=0.05)


@pytest.mark.sweep
def test_a_rehearsal_finds_its_peak_and_a_limit_just_above_that_holds(launcher, run_train, corpus, tmp_path):
    wide = {"model": {"hidden": 256, "ffn_hidden": 1024}}
    config = small_config(corpus, tmp_path, SHORT, BF16, wide, on_ranks(dp=2, zero=3, micro_batch=3), OFFLOAD)
    peak_gib = rehearse_with(launcher, config)["peak_gib"]
    lines = run_train(config.updated(cluster={"memory_limit_gib": 1.03 * peak_gib}))
    assert lines[-1]["peak_gib"] == pytest.approx(peak_gib, rel=0.03)


class _Stream:
    def __init__(self):
        self.queue, self.done = deque(), 0

    def run_to(self, mark):
        while self.done < mark:
            self.done += 1
            self.queue.popleft()()

    def wait_stream(self, other):
        self.queue.append(partial(other.run_to, other.done + len(other.queue)))


class _Event:
    def synchronize(self):
        """Until it is recorded."""

    def record(self, stream):
        self.synchronize = partial(stream.run_to, stream.done + len(stream.queue))

    def wait(self, stream):
        stream.queue.append(self.synchronize)


class _LateDevice(TorchDispatchMode):
    """Its copies, and its sums into the weights, run only when something waits for them."""

    def __init__(self):
        super().__init__()
        self.current, self._is_deferring = _Stream(), True
        self.module = SimpleNamespace(
            Stream=_Stream, Event=_Event, stream=self._on, current_stream=lambda: self.current
        )

    @contextmanager
    def _on(self, stream):
        earlier, self.current = self.current, stream
        yield
        self.current = earlier

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_copy = operation is torch.ops.aten.copy_.default and args[2:] == (True,)
        if not is_copy and not ("_foreach" in operation.name() and self._is_deferring):
            return operation(*args, **(kwargs or {}))
        self.current.queue.append(partial(self._run, operation, args))
        return args[0] if is_copy else None

    def _run(self, operation, args):
        self._is_deferring = False
        operation(*args[:2])
        self._is_deferring = True


def test_the_events_order_all_copies(monkeypatch):
    def after_an_update(device, *more):
        shards = [shard_of(whole("matrix", 200, 16)), shard_of(whole("vector", 48))]
        optimizer = optimizer_over(shards, *more)
        for shard in shards:
            shard.gradient.normal_(generator=torch.manual_seed(0))
        with device:
            optimizer.update(0.1, ONE, ZERO, 1)
        device.current.run_to(len(device.current.queue))
        return torch.cat([shard.weights.flatten() for shard in shards])

    monkeypatch.setattr(moments, "portion_elements", lambda *_: 256)
    expected, device = after_an_update(_LateDevice()), _LateDevice()
    monkeypatch.setattr(torch, "get_device_module", lambda _: device.module)
    torch.testing.assert_close(after_an_update(device, OFFLOAD), expected)
    assert device.current.done
