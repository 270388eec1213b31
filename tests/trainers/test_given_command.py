"""The user's own launch line, after `--`."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support.configs import shardsmith

from shardsmith import InputError, load_config

FLAGS = shlex.split(
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32 "
    "--micro-batch-size 1 --global-batch-size 8 --train-iters 9 --lr 1e-3 --vocab-size 512 --mock-data"
)
JOB = ["pretrain_gpt.py", *FLAGS]
TWO_TRIALS = ("cluster.device=cpu", "tune.max_trials=2", "tune.trial_steps=2", "run.dir=run")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).parents[1] / "support/mock_trainer.py", "pretrain_gpt.py")


def program(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(0o755)
    return str(Path(path).absolute())


def test_options_and_overrides_come_before_it_and_all_after_it_is_the_commands():
    line = ["A=1", "env", "B=x y", "torchrun", "--nnodes", "2:4", "--nproc-per-node=2", *JOB, "--json", "seed=1"]
    config = json.loads(shardsmith("config", "show", "model.layers=3", "--json", "--", *line).stdout)["config"]
    assert (config["model"]["layers"], config["cluster"]["nodes"], config["cluster"]["devices_per_node"]) == (3, 4, 2)
    assert config["backend"]["env"] == {"A": "1", "B": "x y"} and config["backend"]["args"][-2:] == ["--json", "seed=1"]


def test_the_words_stay_text():
    words = ["--wandb-exp-name", "${x} $(touch ran) `a` 'b'", "--save", "out/${y}"]
    config = load_config("--", "X=${x}", "torchrun", *JOB, *words)
    assert config.backend.args[-4:] == words and config.backend.env == {"X": "${x}"}
    assert (config.run.wandb_name, config._imported.warnings) == (words[1], [])
    written = shardsmith("config", "export", "--to", "megatron", "--", "torchrun", *JOB, *words).stdout
    assert shlex.join(words[:2]) in written and not Path("ran").exists()


def test_a_shell_in_it_sees_our_environment(monkeypatch):
    monkeypatch.setenv("MORE", "--swiglu")
    config = load_config("--", "srun", "-N2", "bash", "-c", f"torchrun --nproc_per_node 4 {shlex.join(JOB)} $MORE")
    assert (config.backend.args[-1], config.backend.env, config.num_devices) == ("--swiglu", {}, 8)


def test_a_count_that_is_left_to_the_machine():
    config = load_config("--", "torchrun", "--nproc-per-node", "gpu", *JOB)
    assert config.cluster.devices_per_node is None and "gives gpu for cluster.devices" in config._imported.warnings[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ([], "No command follows"),
        (["A=1", "env"], "No command follows"),
        (["ls", "-l"], "`ls -l`, starts no trainer"),
        (["bash", "job.sh"], "the launch line inside that"),
        (["bash", "-c", "true"], "starts no trainer"),
    ],
)
def test_no_trainer(line, message):
    with pytest.raises(InputError, match=message):
        load_config("--", *line)


def test_the_python_of_its_launcher_runs_the_trials():
    python = program("their env/bin/python", f'#!/bin/sh\nSET_UP=theirs exec {sys.executable} "$@"\n')
    torchrun = program("their env/bin/torchrun", f"#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''\n")
    env = os.environ | {"PATH": f"{Path(torchrun).parent}:{os.environ['PATH']}"}
    done = shardsmith("tune", *TWO_TRIALS, "--", "torchrun", "--nproc_per_node", "1", *JOB, env=env)
    assert done.returncode == 0, done.stderr
    assert {json.loads(line)["set_up"] for line in Path("starts.jsonl").read_text().splitlines()} == {"theirs"}
    assert load_config("backend.python=mine", "--", torchrun, *JOB).backend.python == "mine"
    inside = load_config("--", "apptainer", "exec", "x.sif", torchrun, *JOB)
    assert inside.backend.python is None and "do not go through apptainer" in inside._imported.warnings[0]


def test_a_submitted_job_keeps_the_command():
    line = ["torchrun", "--nnodes", "2", "--nproc_per_node", "1", *JOB, "--wandb-exp-name", "it's $(mine)"]
    script = shardsmith("tune", "--dry-run", "--train", "cluster.launcher=slurm", "--", *line).stdout
    assert "#SBATCH --nodes=2\n" in script
    assert shlex.split(script.splitlines()[-1])[4:] == ["tune", "--train", "cluster.launcher=slurm", "--", *line]


@pytest.mark.long_after(1)
@pytest.mark.parametrize("verb", [["plan", "cluster.hardware=h100-80gb"], ["config", "show"]], ids=["plan", "show"])
def test_of_sruns_tasks_only_the_first_prints(verb):
    step = {"STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": "1(x2)", "LOCALID": 0}
    first, second = (
        shardsmith(
            *verb,
            *("--", "torchrun", "--nnodes=2", "--nproc_per_node=2", *JOB),
            env=os.environ | {f"SLURM_{name}": str(v) for name, v in (step | {"PROCID": n, "NODEID": n}).items()},
        )
        for n in (0, 1)
    )
    assert first.stdout and (first.returncode, second.returncode, second.stdout, second.stderr) == (0, 0, "", "")
