"""Promise 2, that a checkpoint has no layout, and promise 5, that a kill loses only the work in flight."""

import contextlib
import random
import shutil
import time

import psutil
import pytest
from support.configs import column, on_ranks, read_metrics
from support.layouts import layout_config

from shardsmith import RunError
from shardsmith.checkpoint import catalog
from shardsmith.supervisor.training import train_with

SAVING = {"model": {"layers": 3}, "train": {"steps": 6}, "run": {"save_every": 3}}
FIGURES = ("step", "consumed_samples", "loss", "grad_norm", "lr", "val_loss")


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    ("model", "saved", "resumed"),
    [
        ("biased", {"tp": 2}, {}),
        ("biased", {"pp": 2}, {"dp": 2, "zero": 3}),
        ("gpt2", {"dp": 4, "zero": 2}, {"dp": 3, "zero": 1}),
        ("mixtral", {"dp": 2, "ep": 2}, {"dp": 2, "zero": 1}),
        ("biased", {"dp": 2, "zero": 1}, {"tp": 4}),  # into copies of a KV head
        ("mixtral", {}, {"cp": 2, "ep": 2, "pp": 2, "zero": 1}),  # into two copies of the embedding
    ],
    ids=str,
)
def test_a_run_goes_on_in_another_layout(run_train, corpus, tmp_path, model, saved, resumed):
    unbroken = run_train(layout_config(corpus, tmp_path, model, SAVING, micro_batch=6, **saved))
    again = run_train(layout_config(corpus, tmp_path, model, SAVING, micro_batch=4, **resumed), step=3)
    assert column(again, "step_seconds")[3:] != column(unbroken, "step_seconds")[3:]
    for key in FIGURES[:-1]:
        assert column(again, key) == pytest.approx(column(unbroken, key), rel=1e-4)
    assert again[-1]["val_loss"] == pytest.approx(unbroken[-1]["val_loss"], rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_the_same_layout_it_is_bit_identical_with_dropout(run_train, corpus, tmp_path, precision):
    settings = (
        f"train.precision={precision}",
        "model.dropout=0.1",
        f"train.loss_scale={2**19}",
        "train.loss_scale_window=2",
    )
    layout = {"tp": 2, "pp": 2} if precision == "bf16" else {"dp": 2, "zero": 3}
    config = layout_config(
        corpus, tmp_path, "biased", SAVING, *settings, micro_batch=12, recompute="selective", **layout
    )
    unbroken = run_train(config)
    saved = catalog.read_manifest(tmp_path / "checkpoints/step-6")["state"]
    again = run_train(config, step=3)
    for key in (*FIGURES, "skip_reason"):
        assert column(again, key) == column(unbroken, key)
    assert catalog.read_manifest(tmp_path / "checkpoints/step-6")["state"] == saved


@pytest.mark.long
def test_the_experts_load_is_logged(run_train, corpus, tmp_path):
    spread = run_train(
        layout_config(
            corpus, tmp_path / "a", "mixtral", "train.steps=1", cp=2, tp=2, ep=2, recompute="full", micro_batch=12
        )
    )
    plain = run_train(layout_config(corpus, tmp_path / "b", "mixtral", "train.steps=1", micro_batch=24))
    assert sum(plain[0]["expert_load"]) == pytest.approx(1, abs=1e-4)
    assert plain[0]["expert_imbalance"] >= 4 * max(plain[0]["expert_load"])
    for key in ("expert_load", "expert_imbalance", "balance_loss"):
        assert spread[0][key] == pytest.approx(plain[0][key], rel=1e-4)


@pytest.mark.sweep
def test_20_kills_at_random_moments_leave_a_run_that_resumes_to_the_same_losses(launcher, run_train, corpus, tmp_path):
    settings = {
        "model": {"layers": 1, "dropout": 0.1},
        "train": {"steps": 70},
        "run": {"save_every": 1, "keep_last": 1},
    }
    config = layout_config(corpus, tmp_path / "killed", "biased", settings, on_ranks(dp=2, zero=1, micro_batch=12))
    checkpoints, generator, during_a_save = tmp_path / "killed/checkpoints", random.Random(0), 0

    def kill_soon(_):
        time.sleep(generator.uniform(0, 0.08))
        (server,) = launcher._connections.values()
        ranks = psutil.Process(server.channel._process.pid).children()
        for rank in generator.sample(ranks, generator.choice([1, 2]) if len(ranks) == 2 else 0):
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()

    kills = newest = 0
    while kills < 20:
        try:
            train_with(
                launcher,
                config,
                None,
                False,
                kill_soon if generator.random() < 0.5 else _after_a_save(checkpoints, newest, kill_soon),
            )
        except RunError:
            kills += 1
            during_a_save += any(checkpoints.glob(".partial-*"))
            saved = catalog.saved_steps(checkpoints)
            assert max(saved, default=0) >= newest  # the only complete checkpoint is never removed
            newest = max(saved, default=0)
        else:  # a fast machine finished between the kills
            shutil.rmtree(tmp_path / "killed")
            newest = 0
    assert during_a_save

    run_train(config)
    unbroken = run_train(config.updated(run={"dir": str(tmp_path / "unbroken"), "save_every": 0}))
    for key in FIGURES:
        assert column(read_metrics(tmp_path / "killed"), key) == column(unbroken, key)


def _after_a_save(checkpoints, newest, act):
    return lambda line: act(line) if max(catalog.saved_steps(checkpoints), default=0) > newest else None
