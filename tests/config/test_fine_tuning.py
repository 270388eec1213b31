"""The kinds of fine-tuning that are left to other tools get that answer, and no wrong suggestion."""

import pytest
from support.configs import AWKWARD

from shardsmith import InputError, load_config

KEYS = ["lora_rank", "lora.r", "peft", "lora_alpha", "use_peft", "dpo_beta", "reward_model", "grpo"]


@pytest.mark.parametrize("section", ["", "model.", "train.", "finetune.", "optimizer.options."])
def test_their_keys_point_to_peft_and_trl(section):
    for key in KEYS:
        with pytest.raises(InputError, match="use PEFT or TRL"):
            load_config(AWKWARD, f"{section}{key}=8")


def test_so_does_a_file_of_theirs(tmp_path):
    (tmp_path / "sft.yaml").write_text("model_name_or_path: a\ndataset_name: b\nuse_peft: true\nlora_r: 8\npacking: 1")
    with pytest.raises(InputError, match="use PEFT or TRL"):
        load_config(tmp_path / "sft.yaml")


@pytest.mark.parametrize("key", ["model.kv_lora_rnk", "model.qlora_rank", "model.kv_lora", "train.q_lora_rank"])
def test_a_typo_of_a_latent_rank_is_still_a_typo(key):
    with pytest.raises(InputError, match=r"Did you mean model\.(kv|q)_lora_rank"):
        load_config(AWKWARD, f"{key}=8")


def test_an_adapter_is_no_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"only a PEFT adapter.*merge_and_unload"):
        load_config(AWKWARD, f"model.from_hf={tmp_path}")
