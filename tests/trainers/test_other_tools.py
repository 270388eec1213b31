"""Another tool's file or command is named as such, and is never read as one of a trainer that we know."""

import pytest

from shardsmith import InputError, load_config


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "general: {seed: 1}\nmodel: {dtype: bfloat16}\ntokens: {train_steps: 5}", "for nanotron"),
        ("a.yml", "base_model: org/m\nsequence_len: 512\nbf16: auto\nseed: 1\nweight_decay: 0", "for Axolotl"),
        ("a.yaml", "model_name_or_path: org/m\nstage: pt\nbf16: true", "for LLaMA-Factory"),
        ("a.yaml", "defaults: [{dataset: c4}]\nepochs: 3\nnetwork: big\nsweep: no", "for another tool"),
        ("a.yaml", "epochs: 3\nnetwork: big\nfolds: 5\nbf16: true\nsave: out", "for another tool"),
        ("a.toml", "[training]\npatience = 3", "no trainer's that Shardsmith knows"),
        ("config.json", '{"model_type": "llama", "architectures": [], "hidden_size": 8}', "model.from_hf"),
        ("a.sh", "#!/bin/bash\naxolotl train job.yml", "starts Axolotl"),
    ],
)
def test_a_file_is_named_in_one_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message) as refusal:
        load_config(tmp_path / name)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("megatron pt --tensor_model_parallel_size 2 --micro_batch_size 1 --global_batch_size 8 --lr 1", "ms-swift"),
        ("swift sft --model org/m", "ms-swift"),
        ("deepspeed run_clm.py --per_device_train_batch_size 2 --deepspeed ds.json", "transformers' Trainer"),
        ("trl dpo --per_device_train_batch_size 2", "TRL"),
        ("python pretrain.py --lr 1e-3 --batch-size 8 --num-layers 2 --hidden-size 64", "pretrain.py"),
        ("python fit.py --training.patience 3", "fit.py"),
    ],
)
def test_a_command_is_named_with_the_way_to_tune_it(line, message):
    with pytest.raises(InputError, match=f"starts {message}.*backend.kind=command"):
        load_config("--", *line.split())


def test_a_fork_of_megatron_is_known_by_its_flags():
    flags = "--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --global-batch-size 4"
    assert load_config("--", "python", "my_fork.py", *flags.split()).backend.kind == "megatron"


def test_a_native_file_with_slips_still_gets_suggestions(tmp_path):
    (tmp_path / "a.yaml").write_text("modle: {layers: 2}\ntrainig: {steps: 2}\nlr: 0.1\nseed: 3")
    with pytest.raises(InputError, match="Did you mean model"):
        load_config(tmp_path / "a.yaml")
