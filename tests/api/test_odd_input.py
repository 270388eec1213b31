"""Files that are there already, and input as people type it."""

import csv
import json
from pathlib import Path

import pytest
from support.configs import save_config
from support.orders import tiny_config
from typer.testing import CliRunner

from shardsmith import InputError, load_config
from shardsmith.api.predicting import predict_runs
from shardsmith.cli.main import app

COLUMNS = "gpu,layers,hidden,ffn_hidden,heads,vocab,seq_len,global_batch,micro_batch,dp,zero_stage,recompute,notes"
ROW = "h100-80gb,32,4096,14336,32,32000,2048,64,1,8,3,full,x"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shardsmith.cli.output.Output.emit", lambda *_: None)  # its handler outlives the command
    save_config(tiny_config("data.synthetic=true", "cluster={device: auto, hardware: a100-80gb}"), Path("c.yaml"))
    Path("runs.csv").write_text(f"{COLUMNS}\n{ROW}\n")


def run(*words):
    CliRunner().invoke(app, words, catch_exceptions=False)


@pytest.mark.parametrize(
    "words",
    [
        "plan c.yaml -o out.csv",
        "plan c.yaml --html out.csv",
        "config export c.yaml --to deepspeed -o out.csv",
        "predict runs.csv -o out.csv",
        "compare a b -o out",
    ],
)
def test_an_output_replaces_only_what_the_same_command_wrote(words):
    for name in "ab":
        Path(name).mkdir()
        Path(name, "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n')
    (path := Path("out.csv")).write_text("precious")
    with pytest.raises(InputError, match=r"out\.csv is there already.*--force"):
        run(*words.split())
    assert path.read_text() == "precious"
    run(*words.split(), "--force")
    run(*words.split())
    path.write_text(path.read_text() + "# an edit\n")
    with pytest.raises(InputError, match="there already"):
        run(*words.split())


def predicted(text):
    Path("given.csv").write_text(text)
    (row,) = predict_runs(Path("given.csv"), Path("out.csv"))
    return row["predicted_peak_memory_gib"], row["predicted_step_time_s"]


@pytest.mark.parametrize(
    "text",
    [
        COLUMNS.replace("zero_stage", "Zero Stage").replace("ffn_", "FFN-").replace("seq_len", "SeqLen") + f"\n{ROW}",
        f"{COLUMNS}\n" + ROW.replace("14336", '"14,336"'),
        "sep=;\n" + f"{COLUMNS}\n{ROW}".replace(",", ";").replace("14336", "14.336"),
        f"Runs of March, by layout\n,,\n{COLUMNS}\n{ROW}",
    ],
)
def test_a_table_as_people_save_it(text):
    assert predicted(text) == predicted(f"{COLUMNS}\n{ROW}") != predicted(f"{COLUMNS}\n{ROW.replace(',3,', ',0,')}")
    assert next(csv.DictReader(Path("out.csv").read_text().splitlines()))["notes"] == "x"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("recompute", "Recomputation", "'Recomputation'.*If it is recompute"),
        ("zero_stage", "ZeRO", "'ZeRO'.*If it is zero_stage"),
        ("14336", "14,336", "line 2 has more cells"),
        ("32000", "32.000", "vocab = 32.000 can be read in two ways"),
        (",32,4096", ",100000000,4096", "layers = '100000000'"),
    ],
)
def test_a_doubtful_table_is_explained(old, new, message):
    with pytest.raises(InputError, match=message):
        predicted(f"{COLUMNS}\n{ROW}".replace(old, new))


def test_leading_zeros_mean_nothing_in_a_number_and_stay_in_a_name():
    Path("more.yaml").write_text("train: {steps: 0100}\ncluster: {slurm: {account: 0123}}")
    config = load_config("c.yaml", "more.yaml", "train.seed=010")
    assert (config.train.steps, config.train.seed, config.cluster.slurm.account) == (100, 10, "0123")
    Path("ds.json").write_text('{"train_batch_size": 016}')
    assert json.dumps(load_config("ds.json").backend.settings) == '{"train_batch_size": 16}'


@pytest.mark.parametrize("content", ["", "\n# node1 slots=8\n"])
def test_an_empty_hostfile_is_an_error(content):
    Path("hosts").write_text(content)
    with pytest.raises(InputError, match="hosts is empty"):
        load_config("c.yaml", "hosts")


@pytest.mark.parametrize(
    ("setting", "limit"),
    [
        ("model.layers=1e8", "4,096"),
        ("train.global_batch=1000000000000000003", "16,777,216"),
        ("data.seq_len=1000000000000", "16,777,216"),
        ("cluster.nodes=1000000007", "1,048,576"),
        ("model.experts=1000000", "16,384"),
        ("cluster.network_gbps=1e-320", "0.000001"),
    ],
)
def test_a_size_past_its_limit_is_refused(setting, limit):
    with pytest.raises(InputError, match=f"{setting.partition('=')[0]} = .*{limit}"):
        load_config("c.yaml", setting)
