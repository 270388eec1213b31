"""Writing configs in the foreign dialects."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support.configs import shardsmith, workload_of
from support.layouts import valid_layouts
from test_dialects import EIGHT, EXAMPLE, FLAGS, SAMPLES, SCRIPT

from shardsmith import InputError, load_config
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.config.values import flatten
from shardsmith.resolve.resolving import with_layout
from shardsmith.trainers.exporting import checkpoint_warning, export_config
from shardsmith.trainers.registry import DIALECTS

NATIVE = {
    "model": {"layers": 6, "hidden": 64, "heads": 8, "kv_heads": 4, "vocab": 300},
    "data": {"seq_len": 32, "paths": ["my data/web"]},
    "train": {"global_batch": 16, "steps": 200},
    "optimizer": {"warmup_steps": 20, "min_lr": 1e-5},
    "layout": Layout(2, 2, 2, micro_batch=2, zero=1, sequence_parallel=True, recompute="full").settings(),
    "cluster": {"devices_per_node": 8},
}


def exported(config, dialect, folder):
    files = export_config(config, dialect, folder / f"out{DIALECTS[dialect].suffix}")
    for path, text in files.items():
        path.write_text(text)
    return next(iter(files))


@pytest.mark.parametrize(
    "name", [*SAMPLES, "deepspeed/ds_config_zero3.json", "deepspeed/ds_config_func_bs8_zero2.json"]
)
def test_a_sample_comes_back_the_same(test_data, tmp_path, name):
    overrides = [one for one in SAMPLES.get(name, [EIGHT])[0] if one.startswith("cluster")]
    config = load_config(test_data / "configs" / name, *SAMPLES.get(name, [EIGHT])[0])
    again = load_config(exported(config, name.partition("/")[0], tmp_path), *overrides)
    open_key = {"layout": {"micro_batch"}} if config.layout.micro_batch is None else {}  # the written batch fixes it
    assert again.model_dump(exclude={"backend": True} | open_key) == config.model_dump(
        exclude={"backend": True} | open_key
    )


@pytest.mark.long_after(10)
@pytest.mark.parametrize("dialect", ["flagscale", "megatron", "neox"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "qwen3", "mixtral", "qwen3_moe", "neox"])
def test_a_native_config_comes_back_the_same_or_says_what_is_lost(tmp_path, caplog, dialect, family):
    config = load_config(NATIVE, f"model.family={family}")
    again = load_config(exported(config, dialect, tmp_path))
    assert (again.optimizer, again.train.steps, again.train.precision) == (config.optimizer, 200, "bf16")
    assert (Layout.of(again), again.train.global_batch, again.data.paths) == (Layout.of(config), 16, ["my data/web"])
    cannot = ["qwen2", "qwen3", "mixtral", "qwen3_moe"] if dialect == "neox" else ["neox"]
    assert ("cannot say" in caplog.text) == (family in cannot)
    if family not in cannot:
        assert Shape.of(again).num_parameters == Shape.of(config).num_parameters


@pytest.mark.long
@pytest.mark.parametrize("dialect", ["megatron", "neox"])
@settings(max_examples=25)
@given(data=st.data())
def test_every_layout_of_a_trainer_can_be_written(tmp_path_factory, dialect, data):
    config = load_config(NATIVE, f"backend.kind={dialect}", "model.layers=8")
    layout = data.draw(st.sampled_from(list(valid_layouts(workload_of(config), {"micro_batch": [1, 2]}))))
    assert (
        Layout.of(load_config(exported(with_layout(config, layout), dialect, tmp_path_factory.mktemp("out")))) == layout
    )


def test_only_the_layout_changes_in_neox(test_data, tmp_path):
    path = test_data / "configs/neox/autotuning_configs/tune_1-3B.json"
    config = with_layout(load_config(path, *EIGHT, "train.global_batch=64"), Layout(8, micro_batch=2, zero=2))
    before, after = (flatten(yaml.safe_load(one.read_text())) for one in (path, exported(config, "neox", tmp_path)))
    assert {key: value for key, value in after.items() if before.get(key) != value} == {
        "pipe-parallel-size": 0,
        "zero_optimization.stage": 2,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 4,
        "train_batch_size": 64,
    }
    assert all(key.startswith("autotuning.") for key in before.keys() - after.keys())
    assert "zero 1 to 2" in checkpoint_warning(config, Layout.of(config))
    assert checkpoint_warning(config, Layout(8, micro_batch=4, zero=1)) is None


def test_only_the_layout_changes_in_flagscale(tmp_path):
    config = with_layout(load_config(EXAMPLE), Layout(2, micro_batch=4, zero=1, recompute="selective"))
    after = yaml.safe_load(exported(config, "flagscale", tmp_path).read_text())
    before = flatten(yaml.safe_load((EXAMPLE.parent / "train/small.yaml").read_text()))
    assert flatten(after["train"]) == before | {
        "system.tensor_model_parallel_size": 1,
        "system.sequence_parallel": False,
        "system.recompute_granularity": "selective",
        "model.micro_batch_size": 4,
    }
    assert after["experiment"]["exp_dir"] == "runs/${experiment.exp_name}"


def test_a_script_comes_back_as_a_command(tmp_path):
    done = shardsmith("config", "export", SCRIPT, "--to", "megatron")
    (path := tmp_path / "again.sh").write_text(done.stdout)
    assert load_config(path, "backend.env.WANDB_API_KEY=0123-secret-4567") == load_config(SCRIPT)
    assert "0123-secret" not in done.stdout


def test_megatron_deepspeed_gets_flags_and_json_that_agree(tmp_path):
    (flags := tmp_path / "flags.txt").write_text(f"{FLAGS} --deepspeed --deepspeed_config ds.json --zero-stage 1")
    (tmp_path / "ds.json").write_text(json.dumps({"train_batch_size": 8, "zero_optimization": {"stage": 1}}))
    layout = Layout(2, micro_batch=2, zero=3, recompute="full")
    path = exported(with_layout(load_config(flags, "cluster.devices_per_node=2"), layout), "megatron", tmp_path)
    again = load_config(path)
    assert (
        Layout.of(again) == layout
        and not again._imported.warnings[1:]
        and "--no-pipeline-parallel" in again.backend.args
    )
    assert json.loads(Path(tmp_path / "out.ds_config.json").read_text())["gradient_accumulation_steps"] == 2


def test_a_layout_that_the_trainer_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match="Megatron-LM has no zero = 3"):
        exported(load_config(NATIVE, "layout.zero=3"), "megatron", tmp_path)
