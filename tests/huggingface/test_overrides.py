"""Keys that are set over a published config.json."""

import json

import pytest

from shardsmith import InputError, load_config
from shardsmith.architecture.shape import Shape
from shardsmith.huggingface.writing import config_json

SIZES = {"num_hidden_layers": 14, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4}
SIZES |= {"intermediate_size": 64, "vocab_size": 300}
YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}


def config_of(folder, model_type, model, **theirs):
    (folder / "config.json").write_text(json.dumps(SIZES | {"model_type": model_type} | theirs))
    model = model | {"from_hf": str(folder)}
    return load_config({"model": model, "data": {"seq_len": 16}, "train": {"global_batch": 1}})


@pytest.mark.parametrize(
    ("model_type", "layers", "key", "expected"),
    [
        ("gemma3_text", 6, "full_attention_layers", (5,)),
        ("gemma3_text", 24, "full_attention_layers", (5, 11, 17, 23)),
        ("smollm3", 8, "unrotated_layers", (3, 7)),
        ("deepseek_v3", 30, "dense_layers", (0, 1, 2)),
    ],
)
def test_a_pattern_of_layers_follows_another_depth(tmp_path, model_type, layers, key, expected):
    config = config_of(tmp_path, model_type, {"layers": layers, "load_weights": False})
    assert getattr(Shape.of(config), key) == expected


def test_null_turns_a_part_off_unless_the_weights_have_it(tmp_path):
    assert config_of(tmp_path, "deepseek_v3", {"q_lora_rank": None, "load_weights": False}).model.q_lora_rank is None
    with pytest.raises(InputError, match=r"q_lora_rank = null does not fit the weights"):
        config_of(tmp_path, "deepseek_v3", {"q_lora_rank": None})


def test_deepseek_without_its_scaling_has_plain_scores_and_exports(tmp_path):
    config = config_of(tmp_path, "deepseek_v3", {"rotary_scaling": None}, rope_scaling=YARN)
    assert config.model.attention_scale is None
    assert config_json(config)["rope_scaling"] is None
