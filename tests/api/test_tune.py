"""The tuner on real trials. `test_tuner_loop.py` has its decisions."""

import csv
import json
import os
import signal
import subprocess
import time

import psutil
import pytest
from support.configs import column, command, read_metrics, save_config, shardsmith, small_config

from shardsmith import InputError, RunError, load_config, submit, tune
from shardsmith.api.tuning import tune_with
from shardsmith.launch.launcher import WORKER, Launcher
from shardsmith.trainers.common import pace

THREE_LAYOUTS = {
    "model": {"layers": 1},
    "cluster": {"devices_per_node": 2},
    "layout": {"dp": 2, "zero": 1, "recompute": "none", "micro_batch": 1},
    "tune": {"space": {"dp": [2], "zero": [1], "recompute": ["none"], "micro_batch": [1, 2, 6]}, "trial_steps": 2},
}


def results(run_dir):
    return list(csv.DictReader((run_dir / "tune/results.csv").read_text().splitlines()))


def statuses(run_dir):
    return {int(row["micro_batch"]): row["status"] for row in results(run_dir)}


def journal(run_dir):
    path = run_dir / "tune/journal.jsonl"
    return path.read_text().splitlines()[1:] if path.exists() else []


def assert_gone(processes):
    """A killed process takes a moment to go, and stays a zombie where nothing reaps orphans."""

    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert processes
    deadline = time.monotonic() + 20
    while (alive := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive


@pytest.fixture(scope="module")
def faulty_launcher():
    with Launcher([WORKER, "support.faults"]) as launcher:
        yield launcher


@pytest.fixture
def tune_with_faults(faulty_launcher, corpus, tmp_path):
    """Afterwards no process of any trial may be left, and a bystander must be."""

    def run(faults, *overrides):
        (tmp_path / "faults.json").write_text(json.dumps(faults))
        return tune_with(faulty_launcher, small_config(corpus, tmp_path, THREE_LAYOUTS, *overrides))

    with subprocess.Popen(["sleep", "600"]) as bystander:
        yield run
        has_survived = bystander.poll() is None
        bystander.kill()
    assert has_survived
    assert_gone([int(pid) for pid in (tmp_path / "pids").read_text().split()])


@pytest.mark.long
def test_tune_measures_meets_out_of_memory_and_trains_the_winner(corpus, tmp_path):
    config = small_config(corpus, tmp_path, THREE_LAYOUTS, "cluster.memory_limit_gib=0.0028", "data.seq_len=128")
    done = shardsmith("tune", save_config(config, tmp_path / "c.yaml"), "--train", "--json")
    assert done.returncode == 0, done.stderr
    first = results(tmp_path)[0]
    assert (first["status"], first["evidence"], statuses(tmp_path)[6]) == ("ok", "measured", "oom")
    assert float(first["peak_gib"]) == pytest.approx(float(first["predicted_peak_gib"]), rel=0.25)
    best = load_config(tmp_path / "tune/best.yaml")
    assert best.layout.micro_batch == int(first["micro_batch"])
    assert best.optimizer == config.optimizer
    assert load_config(tmp_path / "config.yaml").layout == best.layout
    assert json.loads(done.stdout)["train"]["step"] == len(read_metrics(tmp_path)) == 5


def test_tuning_leaves_the_run_alone(launcher, run_train, corpus, tmp_path):
    def files():
        paths = [path for path in tmp_path.rglob("*") if path.is_file() and tmp_path / "tune" not in path.parents]
        return {path: path.read_bytes() for path in paths}

    config = small_config(corpus, tmp_path, THREE_LAYOUTS, "tune.max_trials=1")
    run_train(config)
    before = files()
    tune_with(launcher, config)
    assert files() == before
    assert not list((tmp_path / "tune").rglob("checkpoints"))


def test_a_run_that_cannot_go_on_is_named_before_the_search_or_the_queue(run_train, corpus, tmp_path):
    run_train(config := small_config(corpus, tmp_path, THREE_LAYOUTS))
    done = shardsmith("tune", save_config(config, tmp_path / "c.yaml"), "model.layers=2", "--train")
    assert done.returncode == 2 and "holds a different model" in done.stderr and not (tmp_path / "tune").exists()
    with pytest.raises(InputError, match="trained with other settings"):
        submit(config.updated(train={"seed": 1}, cluster={"launcher": "slurm"}))


def test_steps_that_overflow_are_not_timed(launcher, corpus, tmp_path):
    overflowing = {"train": {"precision": "fp16", "loss_scale": 2**24}, "tune": {"max_trials": 1}}
    (row,) = tune_with(launcher, small_config(corpus, tmp_path, THREE_LAYOUTS, overflowing)).trials
    lines = read_metrics(next((tmp_path / "tune/trials").iterdir()))
    updates = [line for line in lines if not line["skip_reason"]]
    assert len(lines) > len(updates) == 3
    assert row["step_seconds"] == pytest.approx(sum(column(updates[1:], "step_seconds")) / 2)


@pytest.mark.long
def test_a_trial_that_crashes_after_good_steps_cannot_win(tune_with_faults, tmp_path):
    result = tune_with_faults({"1": "crash"})
    crashed = next(row for row in result.trials if row["micro_batch"] == 1)
    assert len(read_metrics(next((tmp_path / "tune/trials").glob("001-*")))) == 3
    assert (crashed["status"], crashed["step_seconds"]) == ("failed", None)
    assert "after good steps" in crashed["reason"] and crashed["log"].endswith("rank-1.log")
    assert result.best.layout.micro_batch != 1


@pytest.mark.long
def test_a_hung_trial_is_ended(tune_with_faults, tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "STALL_SECONDS", 3)
    result = tune_with_faults({"1": "hang"})
    assert (result.trials[-1]["status"], result.trials[-1]["micro_batch"]) == ("timeout", 1)
    assert result.trials[-1]["reason"].startswith("hung")


def test_the_budget_holds_inside_a_trial(tune_with_faults, tmp_path, caplog):
    with pytest.raises(RunError, match="no trial finished in time"):
        tune_with_faults({"1": "hang"}, "tune.max_seconds=3")
    assert "out of time after 3 s" in results(tmp_path)[0]["reason"]
    assert "tune.max_seconds allows only 1 trial" in caplog.text


@pytest.mark.long_after(1)
@pytest.mark.parametrize("wrong", [1, 6])
def test_gradients_that_are_one_percent_off_are_a_mismatch(tune_with_faults, tmp_path, wrong):
    """With 1, the wrong trial is the first and the plainest."""
    result = tune_with_faults({str(wrong): "gradients"})
    assert [size for size, status in statuses(tmp_path).items() if status == "mismatch"] == [wrong]
    assert "the gradient norm at step 1" in result.trials[-1]["reason"]
    assert result.best.layout.micro_batch != wrong


@pytest.mark.long
def test_with_dropout_only_a_finite_loss_is_required(tune_with_faults, tmp_path):
    result = tune_with_faults({"6": "gradients"}, "model.dropout=0.1")
    assert "mismatch" not in statuses(tmp_path).values()
    assert any("only a finite loss" in sentence for sentence in result.verdict)


def test_all_trials_out_of_memory(tune_with_faults, tmp_path):
    with pytest.raises(RunError, match="every trial ran out of memory"):
        tune_with_faults({}, "cluster.memory_limit_gib=0.0001")
    assert statuses(tmp_path)[1] == "oom" and set(statuses(tmp_path).values()) <= {"oom", "pruned"}
    assert not (tmp_path / "tune/best.yaml").exists()


def test_the_same_failure_three_times_ends_the_search_until_it_is_mended(tune_with_faults, tmp_path):
    wide = {"tune": {"space": {"zero": [0, 1, 2]}, "max_trials": 4}}
    with pytest.raises(RunError, match=r"(?s)failed in the same way.*after good steps.*rank-1\.log"):
        tune_with_faults({"all": "crash"}, wide)
    assert len(journal(tmp_path)) == 3
    assert tune_with_faults({}, wide, "tune.max_trials=1").trials[0]["status"] == "ok"


@pytest.mark.integration
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_tuner_leaves_no_process_and_repeats_no_trial(launcher, corpus, tmp_path, how):
    config = small_config(corpus, tmp_path, THREE_LAYOUTS, "tune.trial_steps=6")
    with subprocess.Popen(
        command("tune", save_config(config, tmp_path / "c.yaml")), stdout=subprocess.DEVNULL
    ) as tuner:
        while not list(tmp_path.glob("tune/trials/002-*/logs/rank-1.log")):
            assert tuner.poll() is None
            time.sleep(0.02)
        processes = [child.pid for child in psutil.Process(tuner.pid).children(recursive=True)]
        with pytest.raises(InputError, match="Another tuner"):
            tune(config)
        tuner.send_signal(how)
    assert_gone(processes)
    before = journal(tmp_path)
    with (tmp_path / "tune/journal.jsonl").open("a") as file:
        file.write(before[0][:70])  # as if it died while writing
    tune_with(launcher, config)
    after = journal(tmp_path)
    assert after[: len(before)] == before
    assert [entry["trial"] for entry in map(json.loads, after) if not entry["repeat"]] == [1, 2, 3]


def test_a_changed_model_or_cluster_starts_afresh_and_keeps_the_old_results(launcher, corpus, tmp_path, caplog):
    def run(*overrides):
        return tune_with(launcher, small_config(corpus, tmp_path, THREE_LAYOUTS, "tune.max_trials=1", *overrides))

    assert run().trials[0]["step_seconds"] == run("optimizer.lr=0.1", "train.steps=9").trials[0]["step_seconds"]
    first = journal(tmp_path)
    run("model.layers=3", "cluster.memory_limit_gib=1")
    assert "model.layers was 1, and is 3; cluster.memory_limit_gib was None, and is 1" in caplog.text
    assert (tmp_path / "tune/earlier-1/journal.jsonl").read_text().splitlines()[1:] == first != journal(tmp_path)


@pytest.mark.integration
def test_a_full_disk_is_named_and_blamed_on_no_layout(launcher, corpus, tmp_path):
    """On a real file system of 64 KiB, which is then copied out for the resume."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*private, f"mount -t tmpfs none {tmp_path}"], capture_output=True).returncode:
        pytest.skip("this machine allows no private mount")
    small, kept = tmp_path / "small", tmp_path / "kept"
    small.mkdir()
    config = small_config(corpus, small, THREE_LAYOUTS)
    script = f'mount -t tmpfs -o size=64k none {small}; "$@"; status=$?; cp -r {small} {kept}; exit $status'
    arguments = [*private, script, "sh", *command("tune", save_config(config, tmp_path / "c.yaml"))]
    done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | {"MARK": str(tmp_path)})
    assert done.returncode == 1 and "is full" in done.stderr and "Traceback" not in done.stderr, done.stderr
    marks = [(process.info["environ"] or {}).get("MARK") for process in psutil.process_iter(["environ"])]
    assert str(tmp_path) not in marks
    before = journal(kept)
    tune_with(launcher, config.updated(run={"dir": str(kept)}))
    assert before and journal(kept)[: len(before)] == before
    assert set(statuses(kept).values()) <= {"ok", "stopped"}
