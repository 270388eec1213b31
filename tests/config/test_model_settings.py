"""The model's keys in combinations that cannot work, or that do nothing."""

import pytest

from shardsmith import InputError, load_config, plan
from shardsmith.huggingface.writing import config_json

SMALL = {
    "model": {"layers": 4, "hidden": 32, "heads": 4, "vocab": 50},
    "data": {"seq_len": 16},
    "train": {"global_batch": 2},
    "cluster": {"hardware": "h100-80gb", "devices_per_node": 1},
}


def config_with(keys):
    return load_config(SMALL, *(f"model.{key}" for key in keys.split()))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("family=glm4_moe layers=1", "dense_layers = ':1' leaves no layer"),
        ("experts=4 top_k=4 expert_groups=2", "top_groups = 1 should hold"),
        ("window=4 full_attention_layers=3:", "a slice in quotes"),
        ("layer_types=[linear_attention,attention]", "Did you mean gated_delta_net"),
        ("family=qwen3_5_text", r"Did you mean qwen3_5\?"),
    ],
)
def test_a_refusal_shows_what_to_change(keys, message):
    with pytest.raises(InputError, match=message):
        config_with(keys)


def test_null_clears_a_familys_layers():
    assert config_with("family=smollm3 unrotated_layers=null").model.unrotated_layers == ()


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ("q_lora_rank=8", "model.q_lora_rank = 8 has no effect without model.kv_lora_rank."),
        ("shared_experts=2", "model.shared_experts = 2 has no effect without model.experts."),
        ("full_attention_layers=1::2", "model.full_attention_layers = '1::2' has no effect without model.window."),
        ("layer_types=[mamba2] window=8", "model.window = 8 has no effect without attention in model.layer_types."),
        ("positions=none rotary_base=5.5", "model.rotary_base = 5.5 has no effect without model.positions=rotary."),
        ("layer_types=[mamba2,attention] window=8 rotary_base=5.5", None),
        ("family=qwen3_5 layers=3", None),
        ("family=deepseek_v3 experts=0 top_k=0 kv_lora_rank=null", None),
        ("family=gemma3 full_attention_layers=[0,1,2,3]", None),
    ],
)
def test_a_key_that_does_nothing_draws_a_warning(keys, warning, caplog):
    plan(config_with(keys))
    assert [one for one in caplog.messages if "no effect" in one] == [f"command line: {warning}"] * bool(warning)


def test_a_refused_export_names_the_architecture_that_has_such_layers():
    with pytest.raises(InputError, match=r"Its qwen3_\w+ has such layers, but cannot say: .*model\.attention_gate"):
        config_json(config_with("layer_types=[gated_delta_net,attention]"))


def test_an_export_without_positions_has_no_key_for_their_scaling():
    assert "rope_scaling" not in config_json(config_with("family=nemotron_h"))
