"""An override does to a run's config.yaml what it does to the config that the run was started from."""

import json

import pytest
from support.configs import save_config
from support.titan import write_job

from shardsmith import load_config
from shardsmith.architecture.shape import Shape
from shardsmith.resolve.data import resolve_model

JOB = {"data": {"seq_len": 16, "synthetic": True, "mask_eod_loss": True}, "train": {"global_batch": 2}}
SIZES = {"layers": 6, "hidden": 64, "heads": 4}
EXPERTS = {"experts": 4, "top_k": 2}


def stored(tmp_path, *settings):
    return save_config(resolve_model(load_config(JOB, *settings)), tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("model", "override"),
    [
        (EXPERTS, "shared_experts=2"),
        (EXPERTS | {"shared_experts": 1}, "shared_experts=0"),
        (EXPERTS | {"shared_experts": 2, "dense_layers": [0]}, "ffn_hidden=40"),
        ({}, "hidden=128"),
        ({}, "heads=8"),
        ({"kv_heads": 2, "ffn_hidden": 40}, "hidden=128"),
        ({}, "dropout=0.1"),
        ({}, "activation=gelu"),
        ({"norm_eps": 0.01}, "family=gpt2"),
        ({"family": "gemma3"}, "layers=12"),
        ({"unrotated_layers": "1::2"}, "layers=8"),
    ],
)
def test_what_followed_from_a_setting_follows_its_override(tmp_path, model, override):
    typed = {"model": SIZES | model}
    over_the_run = Shape.of(load_config(stored(tmp_path, typed), f"model.{override}"))
    assert over_the_run == Shape.of(resolve_model(load_config(JOB, typed, f"model.{override}")))
    assert over_the_run != Shape.of(load_config(tmp_path / "config.yaml"))


def test_a_table_of_positions_keeps_its_rows(tmp_path):
    path = stored(tmp_path, {"model": SIZES | {"family": "gpt2"}})
    assert Shape.of(load_config(path, "data.seq_len=8", "model.dropout=0.2")).max_positions == 16


def test_another_optimizer_brings_its_own_defaults(tmp_path):
    path = stored(tmp_path, {"model": SIZES}, "optimizer.lr=0.5")
    optimizer = load_config(path, "optimizer.name=sophia").optimizer
    assert (optimizer.betas, optimizer.lr) == ((0.965, 0.99), 0.5)


def test_another_tokenizer_brings_its_own_ids(tmp_path):
    write_job(tmp_path)
    config = resolve_model(load_config(stored(tmp_path, {"model": SIZES}), f"data.tokenizer={tmp_path}/tokenizer"))
    assert (config.model.vocab, config.data.eod_id) == (32, 1)


def test_another_published_model_brings_its_own_shape(tmp_path):
    llama = {"model_type": "llama", "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64}
    for name, layers, base in (("small", 2, 1e4), ("large", 4, 5e5)):
        (tmp_path / name).mkdir()
        theirs = llama | {"num_hidden_layers": layers, "rope_theta": base, "vocab_size": 300}
        (tmp_path / name / "config.json").write_text(json.dumps(theirs))
    path = stored(tmp_path, f"model.from_hf={tmp_path}/small", "model.dropout=0.2", "data.tokenizer=bytes")
    model = load_config(path, f"model.from_hf={tmp_path}/large").model
    assert (model.layers, model.rotary_base, model.dropout) == (4, 5e5, 0.2)

    (tmp_path / "small").rename(tmp_path / "moved")
    assert Shape.of(load_config(path, f"model.from_hf={tmp_path}/moved")) == Shape.of(load_config(path))
