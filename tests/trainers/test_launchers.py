"""The sizes that a launch line asks for, and a winner that starts on any node of any allocation."""

import subprocess
from pathlib import Path

import pytest
from support.foreign_jobs import SMALL_MEGATRON

from shardsmith import load_config
from shardsmith.trainers.exporting import export_config

FLAGS = " ".join(SMALL_MEGATRON.split())


@pytest.mark.parametrize(
    ("start", "sizes"),
    [
        ("srun -N 2 --ntasks-per-node 1 ft_launcher --nproc-per-node 4", (2, 4)),
        ("srun -N 2 --ntasks-per-node 1 --gres=gpu:8 ft_launcher --max-restarts 3", (2, 8)),
        ("srun --ntasks-per-node 1 our_launcher --nnodes=2 --nproc_per_node=4", (2, 4)),
        ("srun -N 2 --gres=gpu:a100:2,gpu:h100:2 torchrun", (2, 4)),
        ("#SBATCH -N 2 --gres=nic:2,gpu:tesla-v100:3,gpu:h100\nsrun torchrun", (2, 4)),
        ("#SBATCH -N 2 --gpus=a100:8,h100:8\nsrun torchrun", (2, 8)),
    ],
)
def test_sizes(tmp_path, start, sizes):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{start} {FLAGS}\n")
    cluster = load_config(tmp_path / "job.sh").cluster
    assert (cluster.nodes, cluster.devices_per_node) == sizes


def started_with(script, **env):
    stubs = "torchrun() { echo \"$@\"; }; scontrol() { printf 'new1\\nnew2\\n'; }\n"
    return subprocess.run(["bash", "-c", stubs + script], env=env, capture_output=True, text=True).stdout


def test_a_winner_takes_its_rank_and_address_from_where_it_is_started(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    place = "--node_rank 0 --rdzv_endpoint old1:29500 --rdzv_id 7"
    line = f"NODE_RANK=0 MASTER_ADDR=old1 torchrun --nnodes 2 --nproc_per_node 2 {place} {FLAGS}"
    (script,) = export_config(load_config("--", *line.split()), "megatron", Path("best.sh")).values()

    assert "old1" not in script
    assert "--node_rank 1 --rdzv_endpoint new1:29500 --rdzv_id 8 " in started_with(
        script, SLURM_JOB_ID="8", SLURM_NODEID="1"
    )
    assert "--node_rank 1 --rdzv_endpoint first:29500 " in started_with(script, NODE_RANK="1", MASTER_ADDR="first")


def test_a_script_that_takes_its_place_from_the_environment_still_does(tmp_path):
    start = "torchrun --nnodes 2 --nproc_per_node 2 --node_rank ${NODE_RANK:-0} --master_addr ${MASTER_ADDR:-localhost}"
    (tmp_path / "job.sh").write_text(f"{start} {FLAGS}")
    (script,) = export_config(load_config(tmp_path / "job.sh"), "megatron", Path("best.sh")).values()
    assert "--node_rank 1 --master_addr first " in started_with(script, NODE_RANK="1", MASTER_ADDR="first")
    assert "--node_rank 0 --master_addr localhost " in started_with(script)
