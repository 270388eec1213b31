"""What release 139b5f9 wrote, by `stored/write_139b5f9.py`, and what that release then went on to do."""

import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from support.configs import column
from support.orders import held_out_tokens, recording, seen

from shardsmith import InputError, load_config
from shardsmith.api.data import inspect_step
from shardsmith.api.model_export import export_with
from shardsmith.api.tuning import tune_with
from shardsmith.checkpoint import catalog
from shardsmith.data.order import DataOrder
from shardsmith.data.samples import StoredSamples
from shardsmith.planner.machine import this_cpu

STORED = Path(__file__).parents[1] / "stored/139b5f9"
EXPECTED = json.loads((STORED / "expected.json").read_text())
CHECKPOINTS = Path("runs/blend/checkpoints")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))


def check_metrics(lines):
    assert column(lines, "skip_reason") == column(EXPECTED["metrics"], "skip_reason")
    for key in ("loss", "val_loss", "lr"):
        ours, theirs = ([value or 0 for value in column(one, key)] for one in (lines, EXPECTED["metrics"]))
        assert ours == pytest.approx(theirs, rel=1e-5)


def test_a_weighted_blend_goes_on_with_the_samples_and_held_out_sets_that_it_would_have_had(run_train):
    assert [bytes(one["ids"]).hex() for one in inspect_step(["runs/blend"], 7, None, None, 0)["samples"]] == EXPECTED[
        "train"
    ][24:28]
    run_train(load_config("run.yaml", "run.stop_every=24"))
    check_metrics(run_train(load_config("run.yaml")))
    manifest = catalog.read_manifest(CHECKPOINTS / "step-30")
    assert manifest["format_version"] == 2
    for split in ("train", "validation", "test"):
        samples = StoredSamples(DataOrder(**manifest["data"]), load_config("runs/blend/config.yaml"), split)
        count = 400 if split == "train" else samples.epoch_size
        assert [bytes(samples[number].tolist()).hex() for number in range(count)] == EXPECTED[split]


def test_going_back_repeats_the_guards_decisions_from_another_directory(run_train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = "project/runs/blend/config.yaml"
    check_metrics(run_train(load_config(stored, "run.stop_every=null", "guard.norm_factor=1.05"), step=10))
    steps = [json.loads(line)["step"] for line in Path(stored).with_name("guard.jsonl").read_text().splitlines()]
    assert steps == [11, 14, 23, 26, 30]


def test_its_mix_can_change_at_once_and_again_after_going_back(launcher, run_train, monkeypatch):
    recording(launcher, monkeypatch)
    for step, weights in ((None, "[0.9, 0.1]"), (20, "[1, 0]")):
        changed = ("run.yaml", f"data.weights={weights}", "run.keep_every=null", "train.steps=23", "run.keep_last=1")
        with pytest.raises(InputError, match=r"data\.paths and data\.weights"):
            run_train(load_config(*changed), step=step)
        run_train(load_config(*changed), step=step, allow_changes=True)
        new = [bytes(row).hex() for step in (21, 22, 23) for row in seen("runs/blend")[step]]
        is_web = lambda row: not set(bytes.fromhex(row)) & {6, 7, 8, 9} or bytes.fromhex(row).count(2) > 0  # noqa: E731
        web = list(filter(is_web, new))
        assert len(web) >= 10 and web == list(filter(is_web, EXPECTED["train"][80:]))[: len(web)]
        assert catalog.saved_steps(CHECKPOINTS) == [10, 20, 23]


def test_its_config_may_be_edited_to_extend_it_but_must_keep_the_old_weights(run_train):
    path = Path("runs/blend/config.yaml")
    path.write_text((text := path.read_text().replace("steps: 30", "steps: 300")).replace("- 0.7", "- 0.1"))
    with pytest.raises(InputError, match="Put them back"):
        run_train(load_config(path), allow_changes=True)
    path.write_text(text)
    before, after = column(run_train(load_config(path, "run.stop_every=21")), "lr")[-2:]
    assert before < after < 1.3 * before  # the new curve is at 0.0099, which is three times as high


def test_a_file_may_be_added_to_its_folder_but_not_edited(run_train):
    pages = Path("web/pages.jsonl")
    for path in Path("web").iterdir():  # git keeps no times
        os.utime(path, (0, 0))
    pages.write_text((text := pages.read_text()) + text)
    with pytest.raises(InputError, match="would repeat samples"):
        run_train(load_config("run.yaml"), allow_changes=True)
    pages.write_text(text)
    os.utime(pages, (0, 0))
    Path("web/more.jsonl").write_text(json.dumps({"text": "dab " * 100}))
    run_train(load_config("run.yaml"), allow_changes=True)
    order = DataOrder(**catalog.read_manifest(CHECKPOINTS / "step-30")["data"])
    assert [at.taken + at.round > 0 for at in order.phases[-1].positions] == [True, True, False]
    held_out = StoredSamples(order, load_config("runs/blend/config.yaml"), "validation")
    assert [bytes(held_out[number].tolist()).hex() for number in range(held_out.epoch_size)] == EXPECTED["validation"]
    assert "on_event" not in (CHECKPOINTS / "version-1.yaml").read_text()


def test_other_settings_are_still_noticed_and_a_checkpoint_exports(launcher, run_train):
    for change in ("model.init_std=0.5", "data.special_tokens=text", "train.seed=1"):
        with pytest.raises(InputError, match=change.partition("=")[0]):
            run_train(load_config("run.yaml", change))
    assert export_with(launcher, Path("runs/blend"), Path("out"))["step"] == 20


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    ("change", "holds"),
    [("backend.env.HF_TOKEN=another-one", True), ("backend.env.OMP_NUM_THREADS=2", False), ("train.seed=1", False)],
)
def test_a_journal_holds_for_its_own_job_alone(launcher, change, holds):
    journal = Path("runs/tuned/tune/journal.jsonl")
    header, trial = map(json.loads, journal.read_text().splitlines())
    header["identity"] |= {"PyTorch": version("torch"), "the device": f"a CPU of {this_cpu().number} cores"}
    journal.write_text(f"{json.dumps(header)}\n{json.dumps(trial)}\n")
    result = tune_with(launcher, load_config("tune.yaml", change, "tune.max_trials=2"))
    launcher.env = {}
    assert (json.loads(journal.read_text().splitlines()[1]) == trial) == holds
    assert set(column(result.trials, "status")) <= {"ok", "stopped"}  # its losses agree with those of a new trial
    assert "another-one" not in journal.read_text()


def test_its_weights_alone_come_with_its_held_out_tokens_even_for_some_of_its_files(run_train):
    start = "run.init_from=runs/blend", "run.init_weights_only=true", "run.dir=runs/new", "train.steps=1"
    run_train(load_config("run.yaml", *start, "data.paths=[web/test.jsonl,web/pages.jsonl,code]", "data.weights=null"))
    run_train(load_config("run.yaml", "run.stop_every=21"))
    validation = held_out_tokens("runs/new")
    assert set() < validation <= held_out_tokens("runs/blend")
    assert held_out_tokens("runs/new", "train") < held_out_tokens("runs/blend", "train")
