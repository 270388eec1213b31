"""What release abb657f wrote, by `stored/write_abb657f.py`, and what that release then went on to do."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import tokenizers
import transformers
from support.configs import column
from support.orders import held_out_tokens

from shardsmith import InputError, load_config
from shardsmith.api.data import data_settings, prepare
from shardsmith.api.model_export import export_with
from shardsmith.api.tuning import tune_with
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.sources import prepare_sources
from shardsmith.planner.machine import this_cpu
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.saved import filled_in

STORED = Path(__file__).parents[1] / "stored/abb657f"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))


def job(name, *more):
    return load_config("common.yaml", f"{name}.yaml", *more)


def check_metrics(lines, name):
    for key in ("loss", "val_loss", "consumed_tokens"):
        ours, theirs = ([value or 0 for value in column(one, key)] for one in (lines, EXPECTED[name]))
        assert ours == pytest.approx(theirs, rel=1e-5)


def check_export_gives_the_releases_ids(launcher, run_dir):
    export_with(launcher, Path(run_dir), Path("out"))
    text = json.loads(Path("docs.jsonl").read_text().splitlines()[0])["text"]
    then = IndexedDataset("prepared").document(0)[:-1].tolist()
    assert transformers.AutoTokenizer.from_pretrained("out").encode(text) == then
    assert then != tokenizers.Tokenizer.from_file("model/tokenizer.json").encode(text).ids


def test_a_run_keeps_the_ids_that_transformers_gave_it(run_train, launcher, caplog):
    check_export_gives_the_releases_ids(launcher, "runs/rebuilt")
    run_train(job("rebuilt", "run.stop_every=3"))
    check_metrics(run_train(job("rebuilt")), "rebuilt")
    assert "not those of the tokenizer.json of model" in caplog.text


def test_data_that_was_prepared_with_such_ids_keeps_them_and_is_not_blended_with_others(run_train, launcher):
    more = "data.paths=[prepared]", "run.dir=runs/new"
    check_metrics(run_train(job("rebuilt", *more)), "rebuilt")
    check_export_gives_the_releases_ids(launcher, "runs/new")
    prepare(data_settings(["docs.jsonl"], {"tokenizer": "model"}), Path("today"))
    with pytest.raises(InputError, match="today was prepared the other way"):
        run_train(job("rebuilt", "data.paths=[prepared,today]", "run.dir=runs/both"))


def test_a_run_goes_on_with_files_that_a_new_one_would_leave_out_or_mask(run_train, caplog):
    run_train(job("unchecked", "run.stop_every=3"))
    check_metrics(run_train(job("unchecked")), "unchecked")
    assert "masked.parquet is a loss mask" in caplog.text and "index maps" in caplog.text
    for start in [], ["run.init_from=runs/unchecked", "run.init_weights_only=true"]:
        sources = prepare_sources(resolve_model(filled_in(job("unchecked", "run.dir=runs/new", *start))))
        assert [source.label for source in sources if source.has_conversations] == ["masked.parquet"]


def test_a_stage_that_began_too_early_stays_begun(run_train):
    check_metrics(run_train(job("staged", "train.global_batch=8")), "staged")


def test_its_weights_alone_come_with_its_held_out_tokens(run_train):
    start = "run.init_from=runs/rebuilt", "run.init_weights_only=true", "run.dir=runs/new"
    run_train(job("rebuilt", *start, "data.seq_len=20", "train.steps=1"))
    assert held_out_tokens("runs/new") == held_out_tokens("runs/rebuilt")


@pytest.mark.parametrize(("z_loss", "holds"), [(0.1, True), (0, False)])
def test_a_journal_holds_for_the_z_loss_that_its_trials_had(launcher, z_loss, holds):
    journal = Path("runs/tuned/tune/journal.jsonl")
    header, trial = map(json.loads, journal.read_text().splitlines())
    header["identity"] |= {"PyTorch": version("torch"), "the device": f"a CPU of {this_cpu().number} cores"}
    del header["identity"]["the environment"]
    journal.write_text(f"{json.dumps(header)}\n{json.dumps(trial)}\n")
    result = tune_with(launcher, job("tuned", f"train.z_loss={z_loss}", "tune.max_trials=2"))
    assert (json.loads(journal.read_text().splitlines()[1]) == trial) == holds
    assert set(column(result.trials, "status")) <= {"ok", "stopped"}
