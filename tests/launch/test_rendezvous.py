"""What a start takes itself for, and what it accepts from another node."""

import pytest
from pydantic import ValidationError
from support.configs import AWKWARD

from shardsmith import load_config
from shardsmith.config.layout import Layout
from shardsmith.errors import InputError
from shardsmith.launch.nodes.messages import MESSAGE, LayoutValues
from shardsmith.launch.nodes.rendezvous import check_rendezvous, rendezvous_of
from shardsmith.planner.machine import Device
from shardsmith.resolve.nodes import placed_to_run

FLAGS = "pretrain_gpt.py --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --global-batch-size 8"
SRUN = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_NODEID=1 SLURM_STEP_NUM_TASKS=2"
SRUN += " SLURM_STEP_TASKS_PER_NODE=1(x2)"
RANKS = "RANK=1 WORLD_SIZE=2"


@pytest.fixture
def export(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    def set_all(variables):
        for setting in variables.split():
            monkeypatch.setenv(*setting.split("="))

    return set_all


def ours(*settings):
    return load_config(AWKWARD, "data.synthetic=true", *settings)


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        ("NODE_RANK=0", "torchrun --nnodes 2 --node-rank 1 --master-addr a --master-port 5"),
        ("", "torchrun --nnodes=1:2 --node_rank=1 --rdzv_endpoint=a:5"),
        ("", "accelerate launch --num_machines 2 --machine_rank 1 --main_process_ip a --main_process_port 5"),
        ("", "deepspeed --no_ssh --num_nodes 2 --node_rank 1 --master_addr a --master_port 5"),
        ("", "NODE_RANK=1 MASTER_ADDR=a MASTER_PORT=5 torchrun --nnodes 2"),
        ("PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=a PET_MASTER_PORT=5 RANK=1 WORLD_SIZE=16", "torchrun"),
        (f"{RANKS} MASTER_ADDR=a MASTER_PORT=5", "torchrun --nnodes 2"),
        (SRUN, "torchrun --nnodes 2 --node_rank 0 --master_addr a --master_port 5"),
    ],
)
def test_a_launch_lines_rendezvous(export, variables, launcher):
    export(variables)
    config = placed_to_run(load_config("--", *launcher.split(), *FLAGS.split()), can_be_rank=False)
    place = rendezvous_of(config)
    assert (config.cluster.launcher, config.cluster.nodes) == ("per_node", 2)
    assert (place.rank, place.address, place.port) == (1, "a", 5)


@pytest.mark.parametrize(
    ("variables", "settings", "is_a_node"),
    [
        ("", "", False),
        ("NODE_RANK=1 NNODES=2", "", True),
        ("NODE_RANK=1", "cluster.nodes=2", True),
        ("NODE_RANK=0 NNODES=2", "cluster.nodes=1", False),
        (f"{RANKS} LOCAL_RANK=0 TORCHELASTIC_RUN_ID=x NODE_RANK=1 NNODES=2", "cluster.launcher=per_node", False),
        (f"{RANKS} LOCAL_RANK=1", "", False),
        (RANKS, "", False),
        (RANKS, "cluster.devices_per_node=2", False),
        (RANKS, "cluster.devices_per_node=2 cluster.nodes=2", True),
        (RANKS, "layout.dp=4", True),
        (RANKS, "cluster.launcher=per_node", True),
        ("RANK=1 WORLD_SIZE=16 PET_NNODES=2 PET_NODE_RANK=1", "", True),
        (f"{SRUN} MASTER_ADDR=a", "", False),
        (f"{SRUN} {RANKS} LOCAL_RANK=0", "cluster.devices_per_node=4", True),
        (SRUN, "", True),  # as ranks they could not find each other, without Slurm's commands
    ],
)
def test_whether_train_is_a_node_or_a_rank(export, variables, settings, is_a_node):
    export(variables)
    cluster = placed_to_run(ours(*settings.split()), can_be_rank=True).cluster
    assert (cluster.launcher == "per_node") == is_a_node
    assert not is_a_node or cluster.nodes == 2


@pytest.mark.parametrize(
    ("variables", "settings", "message"),
    [
        (RANKS, "", "may count nodes or devices, and this node has 8"),
        ("RANK=1 WORLD_SIZE=4 NNODES=2", "", "4 ranks on 2 node"),
        ("NODE_RANK=1 NNODES=2", "cluster.nodes=3", "not the 2 node"),
        ("NODE_RANK=2 NNODES=2", "", "rank is 2"),
        ("NODE_RANK=1 NNODES=2 MASTER_PORT=70000", "", "port 70000"),
        ("", "cluster.nodes=2 cluster.launcher=per_node", "Set NODE_RANK"),
    ],
)
def test_an_unclear_place_is_refused(export, monkeypatch, variables, settings, message):
    export(variables)
    monkeypatch.setattr("shardsmith.resolve.nodes.find_device", lambda _: Device("cuda", "H100", 80, 8))
    with pytest.raises(InputError, match=message):
        config = placed_to_run(ours(*settings.split()), can_be_rank=True)
        check_rendezvous(rendezvous_of(config), config.cluster.nodes)


@pytest.mark.parametrize(
    "record",
    [
        {"type": "run", "words": ["true"]},
        {"type": "halt", "env": {"A": "b"}},
        {"type": "start", "address": "some name", "port": 5},
        {"type": "signal", "name": "SIGKILL"},
        {"type": "order", "layout": {"settings": {"recompute": "a word"}, "options": {}}},
        {"type": "order", "layout": {"settings": {}, "options": {}}, "trial": "../other"},
    ],
)
def test_only_known_messages_with_known_values_are_read(record):
    with pytest.raises(ValidationError):
        MESSAGE.validate_python(record)


def test_a_layout_arrives_whole_but_only_with_this_nodes_own_options():
    config = ours().updated(tune={"options": {"kernel": ["a", "b"]}})
    layout = Layout(dp=2, pp=2, stage_split=(1, 4), async_tp=False, options=(("kernel", "b"),))
    assert LayoutValues.model_validate_json(LayoutValues.of(layout).model_dump_json()).for_job(config) == layout
    with pytest.raises(InputError, match="option kernel"):
        LayoutValues.of(layout._replace(options=(("kernel", "c"),))).for_job(config)
