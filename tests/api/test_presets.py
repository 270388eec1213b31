"""`init`'s presets, against transformers' models of the published configs."""

import json

import pytest
import torch
import transformers

from shardsmith import load_config, plan
from shardsmith.api.starting import PRESETS, init
from shardsmith.architecture.shape import Shape

SIZES = ["num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size"]
SIZES += ["vocab_size"]


def published(model_type, *sizes, **more):
    return {"model_type": model_type, "tie_word_embeddings": False} | dict(zip(SIZES, sizes, strict=True)) | more


ROUTED = {"first_k_dense_replace": 3, "n_shared_experts": 1, "num_experts_per_tok": 8}
LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK = ROUTED | LATENT | {"n_routed_experts": 256, "moe_intermediate_size": 2048}
GLM = ROUTED | {"n_routed_experts": 160, "moe_intermediate_size": 1536, "head_dim": 128}
GLM |= {"attention_bias": True, "use_qk_norm": True}
QWEN_SMALL = {"num_experts": 60, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}
QWEN_LARGE = {"num_experts": 64, "moe_intermediate_size": 2560, "shared_expert_intermediate_size": 20480}
GRANITE = {"num_local_experts": 72, "shared_intermediate_size": 1536, "mamba_d_state": 128, "tie_word_embeddings": True}
GRANITE["layer_types"] = ["attention" if index % 10 == 5 else "mamba" for index in range(40)]
CONFIGS = {
    "granite-4.0-h-small": published("granitemoehybrid", 40, 4096, 32, 8, 768, 100352, **GRANITE),
    "deepseek-v3": published("deepseek_v3", 61, 7168, 128, 128, 18432, 129280, **DEEPSEEK),
    "glm-4.5": published("glm4_moe", 92, 5120, 96, 8, 12288, 151552, **GLM),
    "gpt-oss-120b": published("gpt_oss", 36, 2880, 64, 8, 2880, 201088, head_dim=64, num_local_experts=128),
    "gpt-oss-20b": published("gpt_oss", 24, 2880, 64, 8, 2880, 201088, head_dim=64, num_local_experts=32),
    "gemma3-27b": published("gemma3_text", 62, 5376, 32, 16, 21504, 262208, head_dim=128, tie_word_embeddings=True),
    "olmo2-7b": published("olmo2", 32, 4096, 32, 32, 11008, 100352),
    "olmo2-32b": published("olmo2", 64, 5120, 40, 8, 27648, 100352),
    "olmo3-7b": published("olmo3", 32, 4096, 32, 32, 11008, 100278),
    "olmo3-32b": published("olmo3", 64, 5120, 40, 8, 27648, 100278),
    "smollm3-3b": published("smollm3", 36, 2048, 16, 4, 11008, 128256, tie_word_embeddings=True),
    "qwen1.5-moe-a2.7b": published("qwen2_moe", 24, 2048, 16, 16, 5632, 151936, **QWEN_SMALL),
    "qwen2-57b-a14b": published("qwen2_moe", 28, 3584, 28, 4, 18944, 151936, **QWEN_LARGE),
    "mistral-7b": published("mistral", 32, 4096, 32, 8, 14336, 32000),
    "llama3-405b": published("llama", 126, 16384, 128, 8, 53248, 128256, max_position_embeddings=131072),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.long_after(2)
@pytest.mark.parametrize("name", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_a_preset_has_the_published_size_and_fits_its_cluster(name, request):
    some_layouts = {"tune": {"space": {"micro_batch": [1], "schedule": ["1f1b"], "recompute": ["none", "selective"]}}}
    config = load_config(init(name, None, [], None), some_layouts)
    if name in CONFIGS:
        their_config = transformers.AutoConfig.for_model(**CONFIGS[name])
    else:
        folder = request.getfixturevalue("test_data") / "models" / name
        their_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(their_config)
    assert Shape.of(config).num_parameters == theirs.num_parameters()
    assert plan(config).best.num_devices == config.num_devices


def test_a_given_cluster_replaces_the_presets():
    cluster = load_config(init("mistral-7b", "4xh100-80gb", [], None)).cluster
    assert (cluster.nodes, cluster.devices_per_node, cluster.launcher) == (1, 4, "local")


@pytest.mark.parametrize(
    ("theirs", "seq_len", "batch"),
    [
        (CONFIGS["llama3-405b"], 8192, 2048),
        (CONFIGS["deepseek-v3"], 4096, 16384),
        (published("qwen3", 28, 1024, 16, 8, 3072, 151936, max_position_embeddings=40960), 4096, 256),
        ({"model_type": "gpt2"}, 1024, 512),
    ],
)
def test_a_hugging_face_model_gets_the_sequences_and_batch_of_its_size(theirs, seq_len, batch, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(theirs))
    config = load_config(init(str(folder), None, [], None))
    assert (config.data.seq_len, config.train.global_batch) == (seq_len, batch)
