"""Muon against `torch.optim.Muon`, over transformers' model."""

import pytest
import torch
from support.agreement import assemble, check_agreement, job_for, record
from support.configs import BIASED_AND_TIED, column, on_ranks, small_config
from support.reference import initial_weights, plain_training
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from shardsmith import load_config
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.devices.kernels import KERNELS
from shardsmith.model.kernels.newton_schulz import newton_schulz
from shardsmith.planner.hardware import built_in
from shardsmith.planner.predictor import Predictor
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.devices import look_at_device
from shardsmith.resolve.resolving import predictor_for
from shardsmith.trainers.registry import setting_of

MUON = {"model": {"layers": 2}, "train": {"steps": 3}, "optimizer": {"name": "muon"}}
MOE = {"model": {"family": "mixtral", "experts": 4, "top_k": 2}}
OTHER_SETTINGS = "optimizer={momentum: 0.8, nesterov: false, ns_steps: 3, adjust_lr: original, matrix_lr_scale: 2}"


def swept(*case):
    return pytest.param(*case, marks=pytest.mark.sweep)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (32, 32)])
def test_in_bf16_a_batch_is_orthogonalised_as_pytorch_does_each_matrix(shape, monkeypatch):
    monkeypatch.setitem(KERNELS, "cpu", KERNELS["cpu"]._replace(emulated_types=()))
    batch = (
        torch.randn(3, *shape, generator=torch.manual_seed(0)) * torch.tensor([1e-3, 1, 0])[:, None, None]
    ).bfloat16()
    weights = [torch.zeros(shape, requires_grad=True) for _ in batch]
    for weight, gradient in zip(weights, batch, strict=True):
        weight.grad = gradient.float()
    torch.optim.Muon(weights, lr=1 / max(1, shape[0] / shape[1]) ** 0.5, momentum=0).step()
    newton_schulz(batch, 5)
    for ours, theirs in zip(batch, weights, strict=True):
        assert (ours + theirs).norm() <= 3e-2 * theirs.norm()  # a few roundings, as for the other kernels


@pytest.mark.long_after(2)
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ({}, {}),
        (OTHER_SETTINGS, {}),
        (MOE, {"dp": 2, "tp": 2, "ep": 2, "zero": 3}),
        ({"model": {"kv_heads": 1, "ffn_hidden": 45}}, {"dp": 2, "tp": 2, "zero": 0}),
        swept(BIASED_AND_TIED, {"tp": 2, "pp": 2, "sequence_parallel": True, "schedule": "zero_bubble"}),
        swept({"model": {"kv_heads": 1, "ffn_hidden": 45}}, {"dp": 3, "tp": 2, "zero": 2, "micro_batch": 2}),
        swept({"model": {"layers": 5}}, {"pp": 4}),
        swept({}, {"tp": 4}),
        swept(MOE, {"dp": 3, "zero": 1, "micro_batch": 2}),
        swept(MOE, {"dp": 2, "cp": 2, "ep": 2, "zero": 3}),
        swept(MOE, {"dp": 4, "ep": 2, "zero": 0}),
        swept(MOE, {"dp": 4, "tp": 2, "ep": 2, "zero": 3, "shard_size": 2}),
    ],
    ids=str,
)
def test_every_layout_updates_as_pytorchs_muon_does(launcher, corpus, tmp_path, model, layout):
    config = small_config(corpus, tmp_path, MUON, model, on_ranks(**{"micro_batch": 3} | layout))
    expected, weights = check_agreement(launcher, config, tmp_path)
    for name, start in initial_weights(Shape.of(resolve_model(config)), config.train.seed).items():
        if not name.endswith("key.bias"):  # its gradient is little but rounding, which AdamW magnifies
            assert (weights[name] - expected[name]).norm() <= 1e-3 * (expected[name] - start).norm(), name


def test_a_checkpoint_has_only_the_state_needed_and_moves_between_layouts(run_train, corpus, tmp_path):
    first, second = (
        small_config(corpus, tmp_path, MUON, MOE, "train.steps=4", "run.stop_every=2", on_ranks(micro_batch=6, **keys))
        for keys in ({"dp": 2, "ep": 2, "zero": 3}, {"tp": 2})
    )
    expected = plain_training(job_for(first))
    assert len(run_train(first)) == 2
    assert column(run_train(second), "loss") == pytest.approx(expected["losses"], rel=1e-5)
    dcp_to_torch_save(tmp_path / "checkpoints/step-4", tmp_path / "state.pt")
    saved = torch.load(tmp_path / "state.pt")
    assert {name for name in saved if not name.startswith("weights/")} == expected["state"].keys()
    for name, wanted in expected["state"].items():
        assert (saved[name] - wanted).norm() <= 1e-3 * wanted.norm(), name


def test_a_run_may_change_to_muon_and_back(run_train, corpus, tmp_path):
    def config(name):
        return small_config(
            corpus, tmp_path, MUON, f"optimizer.name={name}", on_ranks(micro_batch=12), "run.save_every=1"
        )

    before = run_train(config("adamw"))
    after = run_train(config("muon"), 1, allow_changes=True)
    back = run_train(config("adamw"), 2, allow_changes=True)
    assert after[1]["loss"] == before[1]["loss"]
    assert back[2]["loss"] == after[2]["loss"] != before[2]["loss"]


def test_a_skipped_step_changes_nothing(launcher, corpus, tmp_path):
    job = job_for(small_config(corpus, tmp_path, MUON, "train.steps=1", on_ranks(dp=2, zero=1, micro_batch=6)))
    ranks = record(launcher, job, tmp_path, poison=[1, 1])
    start = initial_weights(Shape.of(job.config), job.config.train.seed)
    assert [rank["skips"] for rank in ranks] == [["non-finite gradient"]] * 2
    assert all(torch.equal(weight, start[name]) for name, weight in assemble(ranks, "weights").items())


@pytest.mark.parametrize(
    ("keys", "layers", "seq_len", "precision"),
    [
        ({"dp": 2, "zero": 3}, 12, 8, "fp32"),  # so deep and short that the update is the fullest moment
        swept({"dp": 2, "zero": 3}, 12, 8, "bf16"),
        swept({"dp": 2, "zero": 3}, 4, 128, "fp32"),
        swept({"tp": 2}, 4, 128, "fp32"),
        swept({"pp": 2}, 4, 128, "bf16"),
        swept({}, 4, 8, "fp32"),
    ],
    ids=str,
)
def test_the_planners_memory_is_the_meters(run_train, launcher, tmp_path, keys, layers, seq_len, precision):
    model = {"layers": layers, "hidden": 128, "heads": 4, "vocab": 512}
    job = {"model": model, "data": {"synthetic": True, "seq_len": seq_len}, "run": {"dir": str(tmp_path)}}
    job |= {"train": {"global_batch": 8, "steps": 1, "precision": precision}, "cluster": {"device": "cpu"}}
    config = load_config(job, "optimizer.name=muon", on_ranks(micro_batch=2, **keys))
    predictor = predictor_for(resolve_model(config), look_at_device("cpu", launcher))
    predicted, measured = predictor.peak_gib(Layout.of(config)), run_train(config)[0]["peak_gib"]
    print(f"predicted {predicted / measured - 1:+.1%}: {predictor.peak_use(Layout.of(config))}")
    assert predicted == pytest.approx(measured, rel=0.05)


def test_the_planner_drops_a_moment_and_shares_out_the_iterations():
    def planned(name, dp):
        job = {"model": {"layers": 32, "hidden": 4096, "heads": 32, "ffn_hidden": 4096, "vocab": 32000}}
        job |= {"data": {"synthetic": True, "seq_len": 4096}, "train": {"global_batch": 8}}
        config = load_config(job, f"optimizer.name={name}", on_ranks(dp=dp, zero=1))
        predictor, layout = Predictor(setting_of(config, built_in("h100-80gb"))), Layout.of(config)
        return predictor.peak_use(layout).optimizer, predictor.time_breakdown(layout)["optimizer"]

    matrices = 32 * 7
    for dp in (1, 8):
        (adamw_bytes, adamw_seconds), (muon_bytes, muon_seconds) = planned("adamw", dp), planned("muon", dp)
        assert adamw_bytes - muon_bytes == pytest.approx(4 * matrices * 4096**2 / dp)
        at_peak = matrices * 5 * 3 * 2 * 4096**3 / 989e12 / dp
        assert at_peak < muon_seconds - adamw_seconds < 2 * at_peak
