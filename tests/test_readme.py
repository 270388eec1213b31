"""The README's commands, as they are written, from an installed wheel in an empty folder."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from support.clusters import ssh_cluster
from support.configs import column, read_metrics

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()
(INSTALL, *FIRST), MORE, OTHERS = (block.splitlines() for block in re.findall(r"(?s)```sh\n(.*?)```", README))
SMALLER = {  # as a user might edit each file, to wait less
    "demo.yaml": ["model.layers=1", "data.seq_len=16", "train.steps=20", "tune.max_trials=1"],
    "examples/aquila/conf/config.yaml": [
        "experiment.auto_tuner.space={tensor_model_parallel_size: [1], pipeline_model_parallel_size: [1]}",
        "experiment.auto_tuner.space={micro_batch_size: [8], use_recompute: [false]}",
        "experiment.auto_tuner.control={max_time: 300, max_time_per_task: 300, train_iters: 2, run_best: false}",
    ],
    "examples/deepspeed/ds_config.json": ["autotuning.tuner_num_trials=1", "train_batch_size=4"],
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of an installation. The dependencies are those that are here already."""
    assert INSTALL == "pip install ."
    site = tmp_path_factory.mktemp("site")
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    subprocess.run([sys.executable, "-m", *INSTALL.split(), *offline], cwd=ROOT, check=True)
    env = os.environ | {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    where = [sys.executable, "-c", "import shardsmith; print(shardsmith.__file__)"]
    assert subprocess.check_output(where, env=env, text=True).startswith(str(site))
    return env


def follow(lines, folder, env):
    outputs = []
    for line in lines:
        done = subprocess.run(line, shell=True, cwd=folder, env=env, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, f"{line}\n{done.stdout}\n{done.stderr}"
        outputs.append(done.stdout)
        for path, changes in ((folder / name, changes) for name, changes in SMALLER.items()):
            if path.exists():
                edited = OmegaConf.merge(OmegaConf.load(path), OmegaConf.from_dotlist(changes))
                path.write_text(json.dumps(OmegaConf.to_container(edited)))
    return outputs


@pytest.mark.integration
def test_our_own_trainer(installed, tmp_path):
    *_, plan, job = follow(FIRST + MORE, tmp_path, installed)
    lines = read_metrics(tmp_path / "runs/demo")
    assert len(lines) == 150 and lines[-1]["loss"] < lines[0]["loss"] - 1
    assert "The winner is" in (tmp_path / "runs/demo/tune/report.html").read_text()
    assert (tmp_path / "models/demo/model.safetensors").is_file()
    assert "32 x h100-80gb" in plan and "#SBATCH --nodes=4" in job


@pytest.mark.integration
def test_the_example_plugin_is_tuned_on_two_hosts_and_resumes_in_another_layout(installed, tmp_path):
    follow(["shardsmith examples"], tmp_path, installed)
    folder = tmp_path / "examples/plugin"
    short = ["train.steps=8", "train.precision=fp32", "tune.max_trials=2", "run.tensorboard=false"]
    alone = ["run.dir=alone", "cluster.devices_per_node=1", "layout.micro_batch=8"]
    follow([shlex.join(["shardsmith", "train", "plugin.yaml", *short, *alone])], folder, installed)

    (cluster_folder := tmp_path / "ssh").mkdir()
    with ssh_cluster(cluster_folder) as cluster:
        hosts = cluster.settings(tmp_path, "host1", "host2")
        hosts["cluster"]["setup"] = [f"export PYTHONPATH={installed['PYTHONPATH']}"]
        OmegaConf.save(hosts, folder / "hosts.yaml")
        words = ["tune", "plugin.yaml", "hosts.yaml", *short, "run.stop_every=4", "--train"]
        tuned = cluster.shardsmith(*words, cwd=folder, env=installed)
        assert {trial["status"] for trial in tuned["trials"]} >= {"ok"} and tuned["train"]["step"] == 4
        other = ["layout.tp=2" if tuned["best"]["cp"] == 2 else "layout.cp=2"]
        cluster.shardsmith("train", "plugin.yaml", "hosts.yaml", *short, *other, cwd=folder, env=installed)

    ours, plain = read_metrics(folder / "runs/plugin"), read_metrics(folder / "alone")
    for key in ("loss", "grad_norm", "magnitude_loss"):
        assert column(ours, key) == pytest.approx(column(plain, key), rel=1e-3)


@pytest.mark.sweep
def test_other_trainers(installed, tmp_path):
    follow(OTHERS, tmp_path, installed)
    assert (tmp_path / "runs/aquila-small/auto_tuner/history.csv").is_file()
    optimal = json.loads((tmp_path / "examples/deepspeed/autotuning_results/ds_config_optimal.json").read_text())
    assert optimal["train_batch_size"] == 4
