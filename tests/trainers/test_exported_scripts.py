"""An exported launch script asks Slurm for the same, and starts its trainer in the same folder."""

import subprocess
from pathlib import Path

import pytest

from shardsmith import InputError, load_config
from shardsmith.trainers.exporting import export_config

FLAGS = (
    "--num-layers 8 --hidden-size 32 --num-attention-heads 2 --seq-length 16 --micro-batch-size 1 "
    "--global-batch-size 64 --train-iters 9 --vocab-size 64 --lr 1e-4"
)
LINE = f"torchrun --nnodes 2 --nproc_per_node 4 pretrain_gpt.py {FLAGS}"
STUBS = 'torchrun() { echo "$PWD" "$@"; }; srun() { "$@"; }; export -f torchrun\n'


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my project/src").mkdir(parents=True)


def export_of(script, *overrides):
    Path("job.sh").write_text(script)
    return export_config(load_config("job.sh", *overrides), "megatron", Path("out.sh"))[Path("out.sh")]


def started(script):
    """Return the folder in which bash starts the trainer, and its words."""
    return subprocess.check_output(["bash", "-c", STUBS + script], text=True).splitlines()[-1]


@pytest.mark.parametrize(
    "script",
    [
        f"cd 'my project' || exit 1\ncd src\n{LINE}\ncd /",
        f"mkdir -p 'my project' && cd 'my project' && {LINE}",
        f"(cd 'my project'; ls)\n{LINE}",
        f"pushd 'my project'\npushd src\npopd\n{LINE}",
        f"TOP=$(pwd)\ncd 'my project'\n{LINE} --save \"$TOP/saved\"",
        f"cd 'my project'\nsrun bash -c 'cd src; {LINE}'",
    ],
)
def test_bash_starts_the_export_where_it_starts_the_script(script):
    text = export_of(script)
    assert started(text) == started(script)
    assert started(export_of(text)) == started(script)


def test_a_folder_that_only_a_shell_could_tell_is_refused():
    with pytest.raises(InputError, match=r"which `cd`.*shardsmith plan --"):
        export_of(f"if [ -d /scratch ]; then cd /scratch; else cd /tmp; fi\n{LINE}")


def test_sbatch_lines_are_kept_and_follow_the_sizes():
    lines = ["#SBATCH -N 2  # for now", "#SBATCH --gres=gpu:h100:4 --ntasks-per-node=1", "#SBATCH --time=4:00:00"]
    script = "\n".join(["#!/bin/bash", *lines, LINE, "#SBATCH --ignored"])
    assert export_of(script).splitlines()[:4] == ["#!/bin/bash", *lines]
    assert "--ignored" not in export_of(script)
    larger = export_of(script, "cluster.nodes=4", "cluster.devices_per_node=8").splitlines()
    assert larger[1:4] == ["#SBATCH -N 4  # for now", "#SBATCH --gres=gpu:h100:8 --ntasks-per-node=1", lines[2]]


def test_a_list_that_printf_makes_is_blamed_on_printf():
    Path("job.sh").write_text(f"printf -v LIST '[%s]' 0,1\n{LINE} --num-experts 4 --moe-layer-freq $LIST")
    with pytest.raises(InputError, match=r"--moe-layer-freq .*`printf` sets it on line 1.*`shardsmith plan --`"):
        load_config("job.sh")


@pytest.mark.parametrize(
    ("override", "chunk"), [("layout.virtual_stages=2", "2"), ("layout.schedule=interleaved", "1")]
)
def test_an_interleaved_job_stays_so_under_an_override(override, chunk):
    job = f"{LINE} --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
    words = export_of(job, override).split()
    assert words[words.index("--num-layers-per-virtual-pipeline-stage") + 1] == chunk
    assert "virtual" not in export_of(job, "layout.virtual_stages=1")
