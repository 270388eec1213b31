"""Sophia against the paper's formulas, written out over transformers' model."""

import numpy as np
import pytest
import torch
from support.agreement import assemble, job_for, record
from support.configs import BIASED_AND_TIED, column, on_ranks, small_config
from support.reference import initial_weights, transformers_forward, transformers_model
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.nn import functional

from shardsmith.architecture.shape import Shape
from shardsmith.config.learning_rate import learning_rate
from shardsmith.config.settings import OptimizerSettings
from shardsmith.data.samples import open_samples
from shardsmith.data.shuffling import derive_key
from shardsmith.model.kernels.loss import draw_labels
from shardsmith.model.kernels.pointwise import scramble

SOPHIA = {
    "model": {"layers": 2},
    "train": {"steps": 7},
    "optimizer": {"name": "sophia", "lr": 1e-3, "hessian_every": 2, "rho": 2.0, "betas": [0.9, 0.8]},
}
MOE = {"model": {"family": "mixtral", "experts": 4, "top_k": 2, "balance_loss": 0}}


def drawn_labels(logits, numbers, seed):
    """The random numbers must be the trainer's. The next test shows that this draws from the softmax."""
    of_sample = np.array([derive_key(seed, "labels", number) for number in numbers], np.uint64).astype(np.int32)
    keys = scramble(torch.from_numpy(of_sample)[:, None] ^ scramble(torch.arange(logits.shape[1], dtype=torch.int32)))
    return draw_labels(logits.flatten(0, 1), torch.eye(logits.shape[2]), keys.flatten())[1]


def by_the_formulas(job):
    config, settings = job.config, job.config.optimizer
    shape, batch, (beta1, beta2) = Shape.of(config), config.train.global_batch, settings.betas
    model, samples = transformers_model(config.model.family, shape), open_samples(job.data, config, "train")
    theta = {name: tensor.requires_grad_() for name, tensor in initial_weights(shape, config.train.seed).items()}
    m, h = ({name: torch.zeros_like(tensor) for name, tensor in theta.items()} for _ in range(2))
    losses = []

    def gradient(logits, labels):
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return loss.item(), dict(zip(theta, torch.autograd.grad(loss, list(theta.values())), strict=True))

    for step in range(1, config.train.steps + 1):
        numbers, eta = range((step - 1) * batch, step * batch), learning_rate(config, step)
        rows = torch.stack([torch.from_numpy(samples[number]) for number in numbers])
        forward = (model, config.model.family, shape, theta)
        loss, g = gradient(transformers_forward(*forward, input_ids=rows[:, :-1]).logits, rows[:, 1:])
        clipping = min(1, config.train.clip_grad / sum(one.square().sum() for one in g.values()).sqrt())
        ratios = []
        for name, weight in theta.items():
            m[name] = beta1 * m[name] + (1 - beta1) * clipping * g[name]
            ratio = (m[name].abs() / (settings.rho * batch * shape.seq_len * h[name] + 1e-15)).clamp(max=1)
            decay = settings.weight_decay if weight.ndim == 2 else 0
            weight.data = (1 - eta * decay) * weight.data - eta * m[name].sign() * ratio
            ratios.append(ratio.flatten())
        if step % settings.hessian_every == 0:
            logits = transformers_forward(*forward, input_ids=rows[:, :-1]).logits
            _, g = gradient(logits, drawn_labels(logits.detach(), numbers, config.train.seed))
            h = {name: beta2 * h[name] + (1 - beta2) * g[name] ** 2 for name in theta}
        losses.append(loss)
    return losses, {"weights": theta, "exp_avg": m, "hessian": h}, torch.cat(ratios)


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ({}, {"micro_batch": 12}),
        (BIASED_AND_TIED, {"tp": 2, "pp": 2, "sequence_parallel": True, "schedule": "zero_bubble", "micro_batch": 3}),
        (MOE, {"dp": 2, "cp": 2, "ep": 2, "zero": 3, "micro_batch": 3, "recompute": "full"}),
    ],
)
def test_sophia_follows_the_formulas_in_every_layout_and_through_a_resume(run_train, corpus, tmp_path, model, layout):
    config = small_config(corpus, tmp_path, SOPHIA, model, on_ranks(**layout), "run.stop_every=4")
    losses, state, ratios = by_the_formulas(job_for(config))
    assert len(run_train(config)) == 4
    assert column(run_train(config), "loss") == pytest.approx(losses, rel=1e-5)

    dcp_to_torch_save(tmp_path / "checkpoints/step-7", tmp_path / "state.pt")
    saved = torch.load(tmp_path / "state.pt")
    for kind, tensors in state.items():
        for name, expected in tensors.items():
            if not name.endswith("key.bias"):  # its gradient is little but rounding, of which Sophia takes the sign
                assert (saved[f"{kind}/{name}"] - expected).norm() <= 1e-3 * expected.norm(), (kind, name)
    assert all((saved[f"hessian/{name}"] > 0).all() for name in state["hessian"] if "attention.out" in name)
    assert 0.1 < ((ratios > 0) & (ratios < 1)).float().mean() < 0.9


def test_labels_are_drawn_from_the_softmax_whole_or_in_parts():
    logits, draws = torch.tensor([2.0, 0, -1, -4, 1, 0.5]), 200_000
    keys, rows = scramble(torch.arange(draws, dtype=torch.int32)), logits.expand(draws, -1)
    _, labels = draw_labels(rows, torch.eye(6), keys)
    expected = draws * logits.softmax(0)
    assert ((labels.bincount() - expected) ** 2 / expected).sum() < 20.5  # chi-squared of 5 degrees, at 99.9%
    (low, low_ids), (high, high_ids) = (draw_labels(rows, torch.eye(6)[at : at + 3], keys, at) for at in (0, 3))
    assert torch.equal(torch.where(low >= high, low_ids, high_ids), labels)


def test_the_settings_know_what_each_optimizer_declares():
    adamw, sophia = OptimizerSettings(), OptimizerSettings(name="sophia", hessian_every=4)
    muons = {"momentum", "nesterov", "ns_steps", "adjust_lr", "matrix_lr_scale"}
    assert (adamw.betas, adamw.extra_passes, adamw.unused_keys) == ((0.9, 0.95), 0, {"rho", "hessian_every"} | muons)
    assert (sophia.betas, sophia.extra_passes, sophia.unused_keys) == ((0.965, 0.99), 0.25, {"eps"} | muons)


def test_a_run_may_change_its_optimizer(run_train, corpus, tmp_path):
    before = run_train(small_config(corpus, tmp_path, "train.steps=6", on_ranks(micro_batch=12), "run.save_every=5"))
    after = run_train(small_config(corpus, tmp_path, "train.steps=6", "optimizer.name=sophia"), 5, allow_changes=True)
    assert after[5]["loss"] == pytest.approx(before[5]["loss"], rel=1e-5)
    assert after[5]["val_loss"] != pytest.approx(before[5]["val_loss"], rel=1e-5)


def test_an_infinite_gradient_on_one_rank_reaches_no_weight(launcher, corpus, tmp_path):
    job = job_for(small_config(corpus, tmp_path, SOPHIA, "train.steps=1", on_ranks(dp=2, zero=1, micro_batch=6)))
    ranks = record(launcher, job, tmp_path, poison=[1, 1])
    start = initial_weights(Shape.of(job.config), job.config.train.seed)
    assert [rank["skips"] for rank in ranks] == [["non-finite gradient"]] * 2
    assert all(torch.equal(weight, start[name]) for name, weight in assemble(ranks, "weights").items())
