"""FSDP under transformers' Trainer, as the first of four ranks whose peers are PyTorch's fake process group."""

import json
import os
import subprocess

import pytest
from support.trainer_jobs import FROM_FLAGS, write_job

from shardsmith import load_config
from shardsmith.config.layout import Layout
from shardsmith.resolve.resolving import with_layout
from shardsmith.trainers.exporting import export_config
from shardsmith.trainers.registry import foreign_trainer_of

ALONE = """
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
"""
# What PyTorch itself has made of a layer, seen from its forward pass.
WATCH = """
def note_sharding(layer, inputs, output):
    group = layer._get_fsdp_state()._fsdp_param_group
    shard = group.fsdp_params[0].sharded_param
    seen = dict(mesh=shard.device_mesh.shape, place=shard.to_local().device.type, reshards=group._reshard_after_forward)
    json.dump(seen, open("seen.json", "w"))

model.model.layers[0].register_forward_hook(note_sharding)
"""
FLAGS = ["--output_dir", "out", "--per_device_train_batch_size", "4", "--max_steps", "4", "--bf16"]


@pytest.fixture
def config(tmp_path, monkeypatch):
    write_job(tmp_path, ALONE + FROM_FLAGS, WATCH)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NULL_GPU_COUNT", "4")
    monkeypatch.setenv("NULL_GPU_COPIES", "1")
    line = ["torchrun", "--nproc_per_node", "4", "train.py", *FLAGS]
    return load_config("cluster.device=cuda", "backend.python=null", "tune.trial_steps=1", "--", *line)


def first_rank(launch, config, words=None):
    program = launch.programs(config)[0]
    done = subprocess.run(words or program.words, env=os.environ | program.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("keys", "seen"),
    [
        ({"zero": 3, "shard_size": 2, "offload": "optimizer"}, {"mesh": [2, 2], "place": "cpu", "reshards": True}),
        pytest.param(
            {"zero": 2, "recompute": "full"}, {"mesh": [4], "place": "cuda", "reshards": False}, marks=pytest.mark.sweep
        ),
    ],
)
def test_a_trial_is_sharded_as_its_layout_says(config, tmp_path, keys, seen):
    config = config.updated(backend={"settings": config.backend.settings | {"longest": [127]}})
    trainer = foreign_trainer_of(config)
    launch = trainer.launch(config, Layout(dp=4, micro_batch=2, **keys), tmp_path / "trial", is_trial=True)
    steps = [step for step in map(trainer.read_step, first_rank(launch, config)) if step]
    assert len(steps) == 3
    assert json.loads((tmp_path / "seen.json").read_text()) == seen


@pytest.mark.sweep
def test_the_survey_offers_fsdp_and_compiling_and_the_winners_flags_shard(config, tmp_path):
    trainer = foreign_trainer_of(config)
    launch = trainer.survey_launch(config, tmp_path / "survey")
    first_rank(launch, config)
    config = trainer.as_surveyed(config, tmp_path / "survey")
    assert config.tune.options == {"torch_compile": [False, True]} and not trainer.holds(config)

    best = with_layout(config, Layout(dp=4, micro_batch=2, zero=3, shard_size=2))
    (script,) = export_config(best, "transformers", tmp_path / "best.sh", is_winner=True).values()
    as_one_rank = f'torchrun() {{ {launch.programs(config)[0].words[0]} "${{@:3}}"; }}\n'
    (tmp_path / "train.py").write_text((tmp_path / "train.py").read_text().partition("try:")[0] + "trainer.train()")
    first_rank(launch, config, ["bash", "-c", f"{as_one_rank}{script.strip()} --save_strategy no"])
    assert json.loads((tmp_path / "seen.json").read_text()) == {"mesh": [2, 2], "place": "cuda", "reshards": True}
