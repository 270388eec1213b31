"""The `train` command, as users run it."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.configs import column, command, on_ranks, read_metrics, save_config, shardsmith, small_config
from support.indexed import write_indexed

from shardsmith import InputError, RunError, load_config
from shardsmith.locks import hold_folder


@pytest.mark.long
def test_a_run_leaves_its_outputs(corpus, tmp_path):
    run = tmp_path / "a [bold] run"
    config = small_config(corpus, run, "train.steps=20", "run.eval_every=8", "run.save_every=15", "layout.dp=2")
    done = shardsmith("train", save_config(config, tmp_path / "c.yaml"), "--json")
    assert done.returncode == 0, done.stderr
    assert "the planner chose" in done.stderr
    assert str(run) in done.stderr
    lines = read_metrics(run)
    assert json.loads(done.stdout)["loss"] == lines[-1]["loss"] < lines[0]["loss"] - 0.3
    assert list(lines[0])[:12] == [
        *("step", "consumed_samples", "loss", "grad_norm", "lr", "step_seconds", "tokens_per_second", "mfu"),
        *("peak_gib", "reserved_gib", "val_loss", "skip_reason"),
    ]
    assert column(lines, "consumed_samples") == list(range(12, 241, 12))
    assert [line["step"] for line in lines if line["val_loss"]] == [8, 16, 20]
    assert all(0 < line["mfu"] < 1 for line in lines)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-15", "step-20"]
    assert all("step 20" in (run / "logs" / f"rank-{rank}.log").read_text() for rank in (0, 1))
    resolved = load_config(run / "config.yaml")
    assert (resolved.model.vocab, resolved.cluster.devices_per_node) == (257, 2)
    assert save_config(resolved, tmp_path / "again.yaml").read_text() == (run / "config.yaml").read_text()


@pytest.mark.integration
def test_under_torchrun_it_joins_the_ranks_and_gives_the_same_losses(run_train, corpus, tmp_path):
    layout = on_ranks(dp=2, zero=1, micro_batch=3)
    path = save_config(small_config(corpus, tmp_path / "joined", layout), tmp_path / "c.yaml")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run([*torchrun, *command("train", path, "--json")[1:]], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["step"] == 5
    own = run_train(small_config(corpus, tmp_path / "own", layout))
    assert column(read_metrics(tmp_path / "joined"), "loss") == pytest.approx(column(own, "loss"), rel=1e-6)
    assert "step 5" in (tmp_path / "joined/logs/rank-1.log").read_text()


@pytest.mark.long_after(2)
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.paths=[absent.txt]"], "'absent.txt', and there is no such file"),
        (["data.paths=[cut]"], "cut.idx is truncated"),
        (["data.paths=[wide]", "model.vocab=300"], "token id 300 at position 300, beyond the vocabulary"),
        (["layout.dp=2", "layout.micro_batch=4"], "must divide train.global_batch = 12"),
        (["data.paths=[short.txt]"], "too little text"),
        (["train.skip_steps=[3,5]"], "should be a list of ranges"),
        (["missing.yaml"], "Cannot read the config missing.yaml"),
    ],
)
def test_bad_input_exits_2_before_any_step(corpus, tmp_path, overrides, message):
    write_indexed(tmp_path / "wide", range(400))
    index = Path(f"{write_indexed(tmp_path / 'cut', range(200))}.idx")
    index.write_bytes(index.read_bytes()[:-5])
    (tmp_path / "short.txt").write_text("brief")
    done = shardsmith("train", save_config(small_config(corpus, "run"), tmp_path / "c.yaml"), *overrides, cwd=tmp_path)
    assert (done.returncode, done.stdout.count("step")) == (2, 0)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) <= 3
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "failed: ZeroDivisionError: the real cause"),
        ("exit", "exited with status 3"),
        ("kill", "was killed by SIGKILL"),
    ],
)
def test_when_one_rank_dies_all_end_with_its_error(launcher, tmp_path, how, message):
    with pytest.raises(RunError, match=f"^Rank 1 {message}"):
        launcher.run("support.on_ranks:die", how, 3, tmp_path)
    pids = [int(log.read_text().partition("pid ")[2].split()[0]) for log in tmp_path.glob("rank-*.log")]
    assert len(pids) == 3
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.long
def test_killing_the_command_leaves_no_process(corpus, tmp_path):
    config = small_config(corpus, tmp_path, "train.steps=100000", "layout.dp=2")
    process = psutil.Popen(command("train", save_config(config, tmp_path / "c.yaml")), stdout=subprocess.DEVNULL)
    while not (tmp_path / "metrics.jsonl").exists():
        assert process.poll() is None
        time.sleep(0.1)
    family = process.children(recursive=True)
    process.kill()
    _, alive = psutil.wait_procs([process, *family], timeout=20)
    assert len(family) == 3
    assert all(left.status() == psutil.STATUS_ZOMBIE for left in alive)


def test_one_trainer_holds_a_run_folder(run_train, corpus, tmp_path):
    with hold_folder(tmp_path, "trainer"), pytest.raises(InputError, match="Another trainer is using"):
        run_train(small_config(corpus, tmp_path))


def test_a_diverged_run_fails_and_keeps_its_good_checkpoint(run_train, corpus, tmp_path):
    settings = ("optimizer.lr=1e30", "train.steps=30", "run.save_every=1", "run.keep_last=2", "model.layers=1")
    with pytest.raises(RunError, match="diverged"):
        run_train(small_config(corpus, tmp_path, *settings, on_ranks(micro_batch=12)))
    assert (tmp_path / "checkpoints/step-1").exists()
