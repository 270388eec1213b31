"""transformers' Trainer and TRL's, really tuned and trained on two CPU ranks."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.configs import shardsmith
from support.trainer_jobs import FLAGS, IN_CODE, LLAMA, LONGEST, write_job, write_pretrained

pytestmark = pytest.mark.integration

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
# With the user's own layout outside the space, the one that is in it must win, and there are no finals.
SEARCH = ["run.dir=run", "tune.trial_steps=2", "tune.space.micro_batch=[8]", "tune.space.recompute=[none]"]
TRL_FLAGS = [*FLAGS, "--model_name_or_path", "model", "--dataset_name", "data", "--bf16", "false"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def tuned(folder, line, search=SEARCH):
    """Tune a line, check that the trials left the job's own places alone, and return the result and the messages."""
    done = shardsmith("tune", "--json", *search, "--", *line, cwd=folder, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not (folder / "out").exists() and not (folder / "final").exists()
    assert not list(folder.glob("run/**/checkpoint-*")) and not list(folder.glob("run/**/*.safetensors"))
    return json.loads(done.stdout), done.stderr


def trained(folder, line):
    """Run a line in bash, and return the state in its last checkpoint."""
    done = subprocess.run(["bash", "-c", line], cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    state = json.loads((folder / "out/checkpoint-6/trainer_state.json").read_text())
    shutil.rmtree(folder / "out")
    return state


def losses(state):
    return [entry["loss"] for entry in state["log_history"] if "loss" in entry]


def trials_losses(folder):
    """Return the losses of the first trial, which is of the user's own layout."""
    lines = (folder / "run/tune/journal.jsonl").read_text().splitlines()
    return next(entry["result"]["losses"] for entry in map(json.loads, lines) if "result" in entry)


def tuned_and_trained(folder, line):
    """Tune a line and train with its winner. Return the result, the messages and the winner's last state."""
    return *tuned(folder, line), trained(folder, "bash run/tune/best.transformers.sh")


def check_winner(folder, winner, own):
    assert (own["train_batch_size"], winner["train_batch_size"]) == (1, 8)
    assert len(losses(own)) == 6 and losses(winner) == pytest.approx(losses(own), rel=1e-5)
    assert trials_losses(folder) == pytest.approx(losses(own)[:4], rel=1e-5)  # so a trial keeps the rate's schedule


def test_a_script_with_flags_and_one_without_are_tuned_and_their_winners_learn_the_same(tmp_path):
    """The two are the same job, so one run of the user's own line serves both. No step's time decides anything."""
    write_job(tmp_path / "own")
    write_job(tmp_path / "with flags")
    write_job(tmp_path / "in code", IN_CODE)
    line = [*TORCHRUN, "train.py", *FLAGS]
    with ThreadPoolExecutor() as pool:
        own = pool.submit(trained, tmp_path / "own", shlex.join(line))
        with_flags = pool.submit(tuned_and_trained, tmp_path / "with flags", line)
        in_code = pool.submit(tuned_and_trained, tmp_path / "in code", [*TORCHRUN, "train.py"])

    result, messages, winner = with_flags.result()
    check_winner(tmp_path / "with flags", winner, own.result())
    assert {(row["micro_batch"], row["status"]) for row in result["trials"]} == {(8, "ok"), (1, "ok")}
    assert "The global batch is 16" in messages and "llama" in messages
    assert f"8 {LONGEST}" in (tmp_path / "with flags/shapes.txt").read_text()
    assert "shardsmith_probe" not in (tmp_path / "with flags/run/tune/best.transformers.sh").read_text()

    _, messages, winner = in_code.result()
    check_winner(tmp_path / "in code", winner, own.result())
    assert "per_device_train_batch_size=8, gradient_accumulation_steps=1" in messages


def test_trl_sft_is_tuned_and_its_winner_learns_the_same(tmp_path):
    write_job(tmp_path / "own")
    write_pretrained(tmp_path / "own")
    shutil.copytree(tmp_path / "own", tmp_path / "tuned")
    line = ["trl", "sft", *TRL_FLAGS, "--nproc_per_node", "2", "--standalone"]
    with ThreadPoolExecutor() as pool:
        own = pool.submit(trained, tmp_path / "own", shlex.join(line))
        result, _, winner = tuned_and_trained(tmp_path / "tuned", line)
    check_winner(tmp_path / "tuned", winner, own.result())
    assert {(row["recompute"], row["status"]) for row in result["trials"]} == {("none", "ok"), ("full", "ok")}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        (LLAMA, "model.accepts_loss_kwargs = False", "the loss is a mean over each micro batch's labels"),
        (LLAMA | {"model_type": "mixtral", "num_key_value_heads": 2, "output_router_logits": True}, "", "the experts'"),
    ],
)
def test_a_loss_that_depends_on_the_micro_batch_holds_it(tmp_path, model, changes, cause):
    write_job(tmp_path, changes=changes, model=model)
    result, messages = tuned(tmp_path, [sys.executable, "train.py", *FLAGS], ["run.dir=run", "tune.trial_steps=1"])
    assert f"micro_batch stays 1: {cause}" in messages
    assert {(row["micro_batch"], row["status"]) for row in result["trials"]} == {(1, "ok")}


@pytest.mark.sweep
def test_a_layout_that_learns_something_else_cannot_win(tmp_path):
    """Two other layouts that agree with each other do not outvote the user's own."""
    scaled = "model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * len(logits))"
    write_job(tmp_path, changes=scaled)
    search = ["run.dir=run", "tune.trial_steps=1", "tune.space.micro_batch=[1,8]", "tune.strategy=grid"]
    result, _ = tuned(tmp_path, [sys.executable, "train.py", *FLAGS], search)
    assert {(row["micro_batch"], row["status"]) for row in result["trials"]} == {(1, "ok"), (8, "mismatch")}


@pytest.mark.sweep
def test_accelerates_config_and_a_json_of_arguments_hold_in_trials_and_the_users_sitecustomize_runs(tmp_path):
    write_job(tmp_path, '(args,) = HfArgumentParser(TrainingArguments).parse_json_file("args.json")')
    arguments = {"output_dir": "out", "use_cpu": True, "max_steps": 6, "save_steps": 3, "logging_steps": 1}
    (tmp_path / "args.json").write_text(json.dumps(arguments | {"eval_strategy": "steps", "eval_on_start": True}))
    settings = "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nmixed_precision: bf16\nnum_processes: 1\n"
    (tmp_path / "accelerate.yaml").write_text(settings + "use_cpu: true\n")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys\nsys.modules['shardsmith'] = None\nopen('ran', 'w')")
    line = ["PYTHONPATH=site", "accelerate", "launch", "--config_file", "accelerate.yaml", "train.py", "args.json"]
    _, messages = tuned(tmp_path, line, [*SEARCH, "tune.space.micro_batch=[4]"])
    assert "The global batch is 8, in bf16" in messages and (tmp_path / "ran").exists()
    assert trained(tmp_path, "bash run/tune/best.transformers.sh")["train_batch_size"] == 4


@pytest.mark.sweep
def test_a_script_with_its_own_loop_is_stopped_before_it_learns(tmp_path):
    loop = "torch.optim.SGD(model.parameters()).step()\nopen('final', 'w')"
    write_job(tmp_path, IN_CODE, changes=loop)
    done = shardsmith("tune", "run.dir=run", "--", sys.executable, "train.py", cwd=tmp_path)
    assert done.returncode and "trains without transformers' Trainer" in done.stderr
    assert not (tmp_path / "final").exists()
