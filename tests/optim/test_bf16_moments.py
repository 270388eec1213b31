"""Moments in bf16: right on average, the same in every layout, and fp32 in a checkpoint."""

from unittest import mock

import pytest
import torch
from support.agreement import assemble, job_for, record
from support.configs import BIASED_AND_TIED, column, on_ranks, small_config
from support.optimizers import PlainOptimizer
from support.plain_shards import ONE, ZERO, moments_of, optimizer_over, shard_of, whole
from support.reference import plain_training
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from shardsmith.checkpoint.regions import RegionSavePlanner
from shardsmith.checkpoint.saving import _write_part
from shardsmith.devices.tensor_meter import TensorMeter
from shardsmith.training import moments

BF16 = "optimizer.state_precision=bf16"
SHORT = {"model": {"layers": 2}, "train": {"steps": 4}}
MOE = {"model": {"family": "mixtral", "experts": 4, "top_k": 2}}


def swept(*case):
    return pytest.param(*case, marks=pytest.mark.sweep)


def test_the_second_moment_follows_pytorchs_up_and_down_where_the_nearest_value_would_stall():
    shard = shard_of(whole("matrix", 64, 64))
    ours, plain = optimizer_over([shard], BF16, "optimizer.betas=[0.9,0.999]"), torch.ones(1, requires_grad=True)
    theirs, nearest = torch.optim.AdamW([plain], betas=(0.9, 0.999)), torch.zeros(1)
    for gradient in (1.0, 0.1):
        for _ in range(700):
            shard.gradient.fill_(gradient)
            ours.update(1e-3, ONE, ZERO, 1)
            plain.grad = torch.full((1,), gradient)
            theirs.step()
            nearest = (0.999 * nearest + 0.001 * gradient**2).bfloat16().float()
        second, wanted = moments_of(ours)["exp_avg_sq", "matrix"], theirs.state[plain]["exp_avg_sq"].item()
        assert second.mean() == pytest.approx(wanted, rel=5e-3)
        assert second.std() < 2**-10 * 500**0.5  # a walk of 1 / (1 - beta2^2) steps, each of half a spacing at most
        assert nearest == 0.25  # where it got stuck, while the true one rose to 0.5 and fell again


@pytest.mark.parametrize("name", ["adamw", "sophia"])
def test_the_rounding_follows_the_seed_and_the_coordinates_and_not_the_shards(name, monkeypatch):
    regions = [whole("first", 48, 64), whole("second", 48, 64), whole("vector", 64)]

    def after_updates(shards, *more):
        optimizer = optimizer_over(shards, BF16, f"optimizer.name={name}", *more)
        for step in range(3):
            for shard in shards:
                for region, rows, *_ in shard.pieces:
                    shard.gradient[rows] = torch.randn(region.shape, generator=torch.manual_seed(step))[region.slices]
            optimizer.update(1e-3, ONE, ZERO, 1)
        return moments_of(optimizer)

    expected = after_updates([shard_of(region) for region in regions])
    assert not torch.equal(expected["exp_avg", "first"], expected["exp_avg", "second"])  # of the same gradients
    other_seed = after_updates([shard_of(regions[0])], "train.seed=1")
    assert not torch.equal(expected["exp_avg", "first"], other_seed["exp_avg", "first"])

    monkeypatch.setattr(moments, "portion_elements", lambda *_: 200)
    parts = {one.name: one.narrow(0, 16, 32) for one in regions}
    parts |= {key: parts[key].narrow(1, 32, 32) for key in ("first", "second")}
    for offload in ("none", "optimizer"):
        shards = [shard_of(parts["vector"]), shard_of(parts["second"], parts["first"])]
        for key, part in after_updates(shards, f"layout.offload={offload}").items():
            assert torch.equal(part, expected[key][parts[key[1]].slices]), key


@pytest.mark.parametrize("name", ["adamw", "sophia"])
@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_a_skipped_step_leaves_no_trace(name, offload):
    def after(skips):
        shard = shard_of(whole("matrix", 8, 16))
        optimizer, generator = optimizer_over([shard], BF16, f"optimizer.name={name}", f"layout.offload={offload}"), 0
        for skip in skips:
            generator += not skip
            shard.gradient.normal_(generator=torch.manual_seed(generator)).mul_(torch.nan if skip else 1)
            optimizer.update(1e-2, ONE, ONE * skip, 1)
        return torch.stack([shard.weights, *moments_of(optimizer).values()])

    assert torch.equal(after([1, 0, 1, 0]), after([0, 0]))


def test_updating_and_saving_need_little_beside_the_moments(tmp_path):
    regions = [whole(f"matrix{number}", 512, 512) for number in range(16)]
    shard = shard_of(*regions)
    with TensorMeter() as meter:
        shard.weights.add_(shard.gradient)
        (optimizer := optimizer_over([shard], BF16)).update(1e-3, ONE, ZERO, 1)
    assert meter.peak_bytes == pytest.approx(12 * shard.weights.numel() + 12 * 2**18, rel=0.01)

    planner, moment = RegionSavePlanner(regions), optimizer.state()[0].tensors[0]
    with TensorMeter() as meter:
        planner.set_up_planner({region.name: moment[rows].clone() for region, rows, *_ in shard.pieces})
        before = meter.live_bytes
        _write_part(tmp_path, planner, 0)
    assert meter.peak_bytes - before == 4 * 512 * 512


@pytest.mark.parametrize(
    ("name", "model", "layout"),
    [
        ("adamw", BIASED_AND_TIED, {"tp": 2, "pp": 2}),
        swept("muon", MOE, {"dp": 2, "tp": 2, "ep": 2, "zero": 3}),
        swept("adamw", MOE, {"dp": 3, "zero": 1, "offload": "optimizer"}),
        swept("muon", {"model": {"kv_heads": 1}}, {"dp": 2, "tp": 2}),
    ],
    ids=str,
)
def test_a_layout_rounds_as_one_process_and_both_stay_near_pytorch(launcher, corpus, tmp_path, name, model, layout):
    def run(**keys):
        config = small_config(corpus, tmp_path, SHORT, model, BF16, f"optimizer.name={name}", on_ranks(**keys))
        ranks = record(launcher, job := job_for(config), tmp_path, portion=500)
        return job, assemble(ranks, "weights"), assemble(ranks, "moments")  # which compares copies to the bit

    (job, _, alone), (_, weights, spread) = run(micro_batch=12), run(micro_batch=2, **layout)
    # Other random bits would change a third of them. A gradient's last bits decide only a rare one.
    assert torch.cat([(spread[key] == alone[key]).flatten() for key in alone]).float().mean() > 0.95
    expected, step = plain_training(job)["weights"], PlainOptimizer.step

    def step_and_round(optimizer, lr):
        step(optimizer, lr)
        for moment in optimizer.state().values():
            moment.copy_(moment.bfloat16())

    def error(found):  # a key's bias has a gradient that is little but rounding
        return torch.cat([(found[key] - x).flatten() for key, x in expected.items() if "key.bias" not in key]).norm()

    with mock.patch.object(PlainOptimizer, "step", step_and_round):
        nearest = plain_training(job)["weights"]
    assert error(weights) < 2 * error(nearest)  # stochastic rounding's error is sqrt(2) times as large


def saved(folder, step):
    dcp_to_torch_save(folder / f"checkpoints/step-{step}", folder / "state.pt")
    return torch.load(folder / "state.pt")


@pytest.mark.parametrize("name", [swept("adamw"), "sophia", swept("muon")])
def test_a_resume_repeats_the_run_and_may_switch_the_precision(run_train, corpus, tmp_path, name):
    settings = SHORT, {"optimizer": {"name": name} | ({"hessian_every": 1} if name == "sophia" else {})}
    config, in_fp32 = (
        small_config(corpus, tmp_path, *settings, "run.save_every=2", on_ranks(micro_batch=12), *more)
        for more in ([BF16], [])
    )
    unbroken, state = run_train(config), saved(tmp_path, 4)
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    assert all(torch.equal(x, x.bfloat16().float()) for key, x in state.items() if not key.startswith("weights/"))
    assert column(run_train(config, step=2), "loss") == column(unbroken, "loss")
    assert all(torch.equal(tensor, state[key]) for key, tensor in saved(tmp_path, 4).items())

    assert column(run_train(in_fp32, step=2), "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-3)
    wide = saved(tmp_path, 4)["exp_avg/embedding.weight"]
    assert not torch.equal(wide, wide.bfloat16().float())
    longer = small_config(corpus, tmp_path, *settings, on_ranks(micro_batch=12), BF16, "train.steps=5")
    assert len(run_train(longer)) == 5
