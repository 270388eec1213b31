"""Where another trainer's job has a checkpoint, a search offers only the layouts that can load it."""

import argparse
import os
import pickle
import re

import pytest
import torch
from support.foreign_jobs import deepspeed_job, megatron_job, neox_job, searched_values, tune_mock
from support.titan import write_job

from shardsmith import InputError, load_config, plan
from shardsmith.trainers.common.pickles import read_pickle
from shardsmith.trainers.registry import trainer_of

SHARDED = "--use-distributed-optimizer"
SLOW = f"{SHARDED} --tensor-model-parallel-size 4 --load saved"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_megatron(folder, **args):
    """Without `args`, the checkpoint does not say how it was saved."""
    (folder / "saved/iter_0000005").mkdir(parents=True)
    (folder / "saved/latest_checkpointed_iteration.txt").write_text("5")
    if args:
        torch.save({"args": argparse.Namespace(num_layers=8, **args)}, folder / "saved/iter_0000005/common.pt")


def save_deepspeed(folder, stage, dp, model_ranks=1, args=None):
    (folder / "global_step5").mkdir(parents=True)
    (folder / "latest").write_text("global_step5")
    state = {"ds_config": {"zero_optimization": {"stage": stage}}, "dp_world_size": dp, "args": args}
    for rank in range(model_ranks):
        torch.save(state | {"module": torch.ones(2)}, folder / f"global_step5/mp_rank_{rank:02}_model_states.pt")


@pytest.mark.parametrize(
    ("flags", "held"),
    [
        (SHARDED, "tp pp zero"),
        (f"{SHARDED} --dist-ckpt-optim-fully-reshardable", "zero"),
        ("", "zero"),
        ("--ckpt-format torch", "tp pp zero"),
        (f"{SHARDED} --finetune", ""),
        (f"{SHARDED} --no-load-optim --ckpt-format torch", "tp pp"),
        ("--dataloader-type cyclic", "dp tp pp zero"),
    ],
)
def test_each_of_megatrons_formats_holds_its_own_keys(tmp_path, flags, held):
    save_megatron(tmp_path)
    values = searched_values(megatron_job(f"--load saved {flags}"))
    assert {key for key in ("tp", "pp", "zero", "micro_batch") if len(values[key]) == 1} == set(held.split()) - {"dp"}
    assert values["dp"] == {4} or "dp" not in held


def test_experts_neither_gain_nor_lose_an_optimizer_of_their_own(tmp_path):
    save_megatron(tmp_path)
    assert searched_values(megatron_job("--load saved --num-experts 4"))["ep"] == {1}
    assert searched_values(megatron_job("--load saved --num-experts 4 --expert-model-parallel-size 2"))["ep"] == {2, 4}


def test_the_checkpoint_itself_says_which_layout_saved_it(tmp_path):
    """As after `tune --train`, whose winner is not the layout in the job's files."""
    stages = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    save_megatron(tmp_path, **stages, use_distributed_optimizer=True, dist_ckpt_optim_fully_reshardable=False)
    values = searched_values(megatron_job("--load saved --dist-ckpt-optim-fully-reshardable"))
    assert [values[key] for key in ("tp", "pp", "virtual_stages", "zero")] == [{1}, {2}, {2}, {1}]


def test_the_plan_says_what_converting_would_gain_and_before_that_what_it_would_take(tmp_path):
    free = plan(megatron_job(SLOW))
    assert free.best.layout.tp < 4
    assert "No checkpoint of the job was found" in free.notes[0] and "--no-load-optim" in free.notes[0]

    save_megatron(tmp_path)
    held = plan(megatron_job(SLOW))
    assert {row["layout"]["tp"] for row in held.layouts} == {4}
    assert "tp stays 4" in held.notes[0] and "--dist-ckpt-optim-fully-reshardable" in held.notes[0]
    gain = held.layouts[0]["predicted_step_seconds"] / free.layouts[0]["predicted_step_seconds"]
    assert re.search(r"([\d.]+) times as fast", held.notes[1])[1] == f"{gain:.2f}"


def test_a_space_or_a_cluster_that_cannot_load_it_is_refused_by_name(tmp_path):
    save_megatron(tmp_path)
    for setting in ("tune.space.tp=[1,2]", "cluster.devices_per_node=2"):
        with pytest.raises(InputError, match=r"tp stays 4.*the job's checkpoint in saved"):
            plan(megatron_job(SLOW, setting))


def test_a_search_that_goes_on_once_the_job_has_saved_hands_back_a_winner_that_loads(tmp_path):
    space = ("tune.space.micro_batch=[4]", "tune.strategy=grid")
    earlier = tune_mock(tmp_path, "--load saved", *space, "tune.space.zero=[1]")
    assert earlier.best.layout.zero == 1

    save_megatron(tmp_path)
    resumed = tune_mock(tmp_path, "--load saved", *space)
    assert (resumed.best.layout.zero, resumed.best.layout.micro_batch) == (0, 4)
    reasons = {row["reason"] for row in resumed.trials if row["zero"] == 1 and row["status"] == "ok"}
    assert reasons == {"cannot load the job's checkpoint, so it cannot win"}


def test_neox_and_megatron_deepspeed(tmp_path):
    keys = ("dp", "tp", "pp", "zero")
    save_deepspeed(tmp_path / "neox", stage=1, dp=1, model_ranks=4, args={"model_parallel_size": 2})
    values = searched_values(neox_job(tmp_path, {"load": "neox"}))
    assert [values[key] for key in keys] == [{1}, {2}, {2}, {1}]

    save_deepspeed(tmp_path / "saved", stage=2, dp=4)
    values = searched_values(megatron_job("--deepspeed --load saved"))
    assert [values[key] for key in keys] == [{4}, {1}, {1}, {2}]
    (tmp_path / "saved/latest_universal").touch()
    assert searched_values(megatron_job("--deepspeed --load saved --universal-checkpoint"))["tp"] == {1, 2, 4}


def test_a_deepspeed_script_and_a_command(tmp_path):
    assert searched_values(deepspeed_job(tmp_path, "--output_dir out"))["zero"] == {0, 1, 2, 3}
    save_deepspeed(tmp_path / "out/checkpoint-9", stage=1, dp=2)
    save_deepspeed(tmp_path / "out/checkpoint-10", stage=3, dp=2)
    (tmp_path / "out/checkpoint-10/trainer_state.json").write_text('{"train_batch_size": 4}')
    values = searched_values(deepspeed_job(tmp_path, "--output_dir out"))
    assert (values["zero"], values["micro_batch"]) == ({3}, {4})

    backend = {"kind": "command", "entrypoint": "train.py", "args": "--stage {zero} --resume out/checkpoint-9"}
    command = load_config({"backend": backend}, "train.global_batch=8", "cluster.devices_per_node=2")
    assert searched_values(command)["zero"] == {1}


def test_torchtitan_keeps_its_data_parallel_ranks_unless_it_leaves_out_the_data(tmp_path):
    def allowed_dp(*settings):
        config = load_config(job, "cluster.devices_per_node=4", *settings)
        return trainer_of(config).allowed_values(config).get("dp")

    job = write_job(tmp_path)
    assert allowed_dp() is None
    (tmp_path / "saved/checkpoint/step-4").mkdir(parents=True)
    (tmp_path / "saved/checkpoint/step-4/.metadata").touch()
    assert allowed_dp() == [4]
    assert allowed_dp("checkpoint.exclude_from_loading=dataloader") is None


def test_reading_a_checkpoint_runs_none_of_its_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "state.pt").write_bytes(pickle.dumps({"step": 5, "other": MakesAFolder()}))
    assert read_pickle(tmp_path / "state.pt")["step"] == 5
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("moves", "load"),
    [
        ("cd work", "saved"),
        ("pushd /; popd; cd work/saved; cd ..", "saved"),
        ("", "$PWD/work/saved"),
        ("cd $(ls)", "saved"),
    ],
)
def test_a_checkpoint_is_looked_for_where_the_script_leads(tmp_path, moves, load):
    save_megatron(tmp_path / "work")
    sizes = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --seq-length 512 --vocab-size 512 --bf16"
    flags = f"{sizes} --micro-batch-size 1 --global-batch-size 16 {SLOW.replace('saved', load)}"
    (tmp_path / "job.sh").write_text(f"{moves}\ntorchrun --nproc_per_node 4 pretrain_gpt.py {flags}\n")
    found = plan(load_config("job.sh", "cluster.hardware=h100-80gb"))
    if "$(ls)" in moves:
        assert "Only a shell could tell where saved leads" in " ".join(found.notes)
    else:
        assert {row["layout"]["tp"] for row in found.layouts} == {4}
