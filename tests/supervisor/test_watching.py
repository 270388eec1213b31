"""TensorBoard, wandb, the profiler, and `compare`."""

import csv
import gzip
import json
import math
import os
from collections import Counter

import pytest
from support.configs import column, on_ranks, read_metrics, save_config, shardsmith, small_config
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from shardsmith import InputError
from shardsmith.report.comparing import compare
from shardsmith.supervisor import loggers

ALONE = on_ranks(micro_batch=12)


def test_tensorboard_shows_each_step_once_after_going_back(run_train, corpus, tmp_path):
    run_train(small_config(corpus, tmp_path, ALONE, "run.save_every=2"))
    lines = run_train(small_config(corpus, tmp_path, ALONE, "train.steps=4", "train.seed=1"), 2, allow_changes=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(column(lines, "loss"))
    assert [event.step for event in events.Scalars("val_loss")] == [4]


@pytest.mark.integration
def test_the_real_wandb_client_logs_offline_to_the_chosen_folder(corpus, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    settings = {"run": {"wandb_project": "trials", "wandb_dir": str(tmp_path / "a/b")}}
    config = small_config(corpus, tmp_path / "run", ALONE, settings, "backend.env={MY_TOKEN: hidden-words}")
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    done = shardsmith("train", save_config(config, tmp_path / "c.yaml"), "backend.env.MY_TOKEN=hidden-words", env=env)
    assert (done.returncode, "warning" in done.stdout) == (0, False), done.stdout + done.stderr

    (file,) = (tmp_path / "a/b/wandb").glob("offline-run-*/*.wandb")
    content, at, losses = file.read_bytes(), 7, []
    assert len(content) < 2**15  # one block of its log, so that every record is whole
    while at < len(content):
        end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
        items = Record.FromString(content[at + 7 : end]).history.item
        losses += [json.loads(item.value_json) for item in items if [item.key, *item.nested_key][-1] == "loss"]
        at = end
    assert losses == column(read_metrics(tmp_path / "run"), "loss")
    assert b"trials" in content and b"hidden-words" not in content


def test_a_logger_that_fails_warns_once_and_training_goes_on(run_train, corpus, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loggers.TensorBoard, "write", lambda *_: 1 / 0)
    (tmp_path / "file").touch()
    (tmp_path / "profiles").touch()
    more = ("run.wandb_project=p", f"run.wandb_dir={tmp_path}/file/below", "run.profile_steps=[2,3]")
    assert len(run_train(small_config(corpus, tmp_path, ALONE, *more))) == 5
    assert sorted(message.split()[0] for message in caplog.messages if "failed" in message) == ["TensorBoard", "Wandb"]
    assert (tmp_path / "logs/rank-0.log").read_text().count("The profiler failed") == 1


@pytest.mark.long
def test_the_profiler_traces_the_chosen_steps_and_ranks(run_train, corpus, tmp_path):
    more = ("run.profile_steps=[1,4]", on_ranks(pp=2, micro_batch=6))
    run_train(small_config(corpus, tmp_path, *more, "run.profile_ranks=[1]"))
    traces = sorted((tmp_path / "profiles").iterdir())
    assert [trace.name for trace in traces] == [f"step-{step}.rank-1.pt.trace.json.gz" for step in (1, 4)]
    names = Counter(event.get("name") for event in json.loads(gzip.decompress(traces[1].read_bytes()))["traceEvents"])
    assert names["aten::mm"] and names["aten::_fused_adamw_"] == 2
    with pytest.raises(InputError, match=r"run\.profile_ranks"):
        run_train(small_config(corpus, tmp_path, *more, "run.profile_ranks=[2]"))


def write_events(folder, tag, values, first=1):
    with SummaryWriter(folder, filename_suffix=f".{first}") as writer:
        for step, value in enumerate(values, first):
            writer.add_scalar(tag, value, step)
            writer.add_scalar(f"{tag} vs samples", value, 8 * step)
    return folder


@pytest.mark.long
def test_compare_finds_where_megatrons_curves_part_from_ours(run_train, corpus, tmp_path):
    ours = column(run_train(small_config(corpus, tmp_path / "ours", ALONE, "train.steps=8")), "loss")
    write_events(tmp_path / "lm/tensorboard", "lm loss", [*ours[:3], 9, 9, 9, 9, 9, 9])
    write_events(tmp_path / "lm/tensorboard", "lm loss", [1.001 * loss for loss in ours[3:6]], first=4)
    write_events(tmp_path / "=<b>ds", "lm-loss-training/lm loss", [*ours[:4], *(1.05 * loss for loss in ours[4:])])

    done = shardsmith("compare", "ours", "lm", "=<b>ds", "--json", "--check", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert (done.returncode, found["agree"], found["parts_at"]) == (1, False, 5)
    assert [(run["agrees"], run["shared_steps"]) for run in found["runs"]] == [(True, 6), (False, 8)]
    header, *rows = csv.reader((tmp_path / "compare.csv").read_text().splitlines())
    assert header == ["step", "ours", "lm", "'=<b>ds"]
    assert [float(row[1]) for row in rows] == ours
    page = (tmp_path / "compare.html").read_text()
    assert (page.count("<title>=&lt;b&gt;ds"), "<b>" in page) == (2, False)
    assert compare([tmp_path / "ours", tmp_path / "=<b>ds"], "loss", 0.06, tmp_path)["agree"]
    assert compare([tmp_path / "ours", tmp_path / "ours/tensorboard"], "lr", 1e-6, tmp_path)["agree"]


def test_a_loss_that_is_not_finite_agrees_with_nothing(tmp_path):
    runs = [write_events(tmp_path / name, "lm loss", [3, 2, math.nan, 1]) for name in "ab"]
    assert compare(runs, "loss", 0.5, tmp_path)["parts_at"] == 3


@pytest.mark.parametrize(
    ("names", "metric", "message"),
    [
        (["a", "late"], "loss", "no step in common"),
        (["a", "late"], "val_loss", "no values of 'val_loss'. It has: lm loss"),
        (["a", "absent"], "loss", "neither a metrics.jsonl nor"),
        (["a", "."], "loss", "holds several runs"),
        (["a"], "loss", "two or more"),
    ],
)
def test_what_cannot_be_compared_is_named(tmp_path, names, metric, message):
    write_events(tmp_path / "a", "lm loss", [3, 2])
    write_events(tmp_path / "late", "lm loss", [1], first=9)
    with pytest.raises(InputError, match=message):
        compare([tmp_path / name for name in names], metric, 0.01, tmp_path)
