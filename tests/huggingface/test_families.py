"""Today's families against transformers: logits and gradients both ways, their files' forms, and published sizes."""

import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.configs import on_ranks
from support.reference import plain_model
from test_huggingface import check_round_trip, one_still_step
from torch.nn import functional
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shardsmith import load_config
from shardsmith.architecture.shape import Shape
from shardsmith.checkpoint.huggingface_names import stored_tensors
from shardsmith.checkpoint.pretrained import load_pretrained
from shardsmith.huggingface.writing import config_json
from shardsmith.model.transformer import MicroBatch
from shardsmith.model.weights import declared_parameters, whole_regions
from shardsmith.parallel.shards import NamedView

SEQ = 70  # more than one chunk of a recurrent layer's scan, and no multiple of it
SLOWER = 4  # taken off the logarithms of the decay rates, so that a state outlives its chunk
SIZES = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 64, "rms_norm_eps": 0.01}
SIZES |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 32}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, "num_nextn_predict_layers": 0}
LATENT = ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 10, "q_lora_rank": 14, "n_shared_experts": 2}
LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
BY_KIND = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 7.0}}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "mlp_only_layers": [2]}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 5, "linear_value_head_dim": 3}
DELTA |= {"head_dim": 16, "linear_conv_kernel_dim": 3, "full_attention_interval": 2}
DELTA_MOE = DELTA | QWEN_MOE | {"shared_expert_intermediate_size": 20}
NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 4, "n_groups": 2, "ssm_state_size": 5, "head_dim": 12}
NEMOTRON |= {"layer_norm_epsilon": 0.01, "chunk_size": 32}
MULTIPLIERS = {"embedding_multiplier": 3, "residual_multiplier": 0.7, "logits_scaling": 2, "attention_multiplier": 0.2}
GRANITE = MULTIPLIERS | {"mamba_n_heads": 8, "mamba_d_state": 5, "mamba_chunk_size": 32, "shared_intermediate_size": 20}
GRANITE |= {"layer_types": ["mamba", "attention", "mamba", "mamba"], "num_local_experts": 4}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 2.0, 5.0]}
PHI = {"partial_rotary_factor": 0.75, "max_position_embeddings": 256, "rope_parameters": LONGROPE}
GROWING = YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
THEIRS = {
    "deepseek_v3": LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek_v3 plain": LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    "glm4_moe": ROUTED | {"attention_bias": True, "use_qk_norm": True, "head_dim": 12, "norm_topk_prob": False},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5, "head_dim": 12}
    | {"rope_parameters": YARN | {"truncate": False}},
    "gemma3_text": {"sliding_window": 5, "sliding_window_pattern": 2, "head_dim": 12, "query_pre_attn_scalar": 7}
    | {"rope_parameters": BY_KIND},
    "olmo2": {},
    "olmo3": {"sliding_window": 5, "rope_parameters": BY_KIND},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    "qwen2_moe": QWEN_MOE | {"shared_expert_intermediate_size": 20},
    "qwen3_moe": QWEN_MOE,
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
    "mistral": {"sliding_window": 5},
    "qwen3_next": DELTA_MOE | {"attention_bias": True, "norm_topk_prob": False},
    "qwen3_5_text": DELTA | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": DELTA_MOE | {"mlp_only_layers": []},
    "nemotron_h": NEMOTRON
    | ROUTED
    | {"hybrid_override_pattern": "ME*-", "moe_shared_expert_intermediate_size": 20, "use_bias": True},
    "nemotron_h dense": NEMOTRON | {"hybrid_override_pattern": "M-*M", "mlp_bias": True, "use_conv_bias": False},
    "granitemoehybrid": GRANITE | {"position_embedding_type": "nope", "tie_word_embeddings": True},
    "granitemoehybrid dense": GRANITE
    | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2, "mamba_proj_bias": True},
    "granitemoehybrid attention": GRANITE | {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"},
    "granite": MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "phi3": PHI | {"original_max_position_embeddings": 32, "sliding_window": 9},
    "phi3 short": PHI | {"original_max_position_embeddings": 128},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe_lite": LATENT | {"v_head_dim": 10, "mlp_layer_types": ["dense", "sparse", "dense", "sparse"]},
    "ministral3": {"head_dim": 12, "max_position_embeddings": 64, "rope_parameters": GROWING},
}
EXPERTS = {"experts": 4, "top_k": 2}
OURS = {
    "deepseek_v3": EXPERTS | {"kv_heads": 4, "head_dim": 12, "rotary_head_dim": 4, "kv_lora_rank": 10},
    "glm4_moe": EXPERTS,
    "gpt_oss": EXPERTS | {"window": 5},
    "gemma3": {"window": 5, "layers": 6},
    "olmo2": {},
    "olmo3": {"window": 5},
    "smollm3": {},
    "qwen2_moe": EXPERTS,
    "llama": {"window": 5},
    "qwen3_next": EXPERTS,
    "qwen3_5": {},
    "qwen3_5_moe": EXPERTS,
    "nemotron_h": EXPERTS | {"layers": 7},
    "granitemoehybrid": EXPERTS | {"layers": 6},
    "granite": {},
    "phi3": {},
    "olmoe": EXPERTS,
    "glm4_moe_lite": EXPERTS | {"kv_heads": 4, "kv_lora_rank": 10, "q_lora_rank": 14},
    "ministral3": {},
}


def config_of(model):
    return load_config({"model": model, "data": {"seq_len": SEQ}, "train": {"global_batch": 1}})


def saved(name, folder, **options):
    torch.manual_seed(0)
    settings = json.loads(json.dumps(SIZES | THEIRS[name]))
    config = transformers.AutoConfig.for_model(name.split()[0], **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, tensor in model.state_dict().items():  # large enough for gpt-oss's clamp to bite
        tensor += (3 if key.endswith("proj_bias") else 0.3) * torch.randn_like(tensor)
        if key.endswith("A_log"):
            tensor -= SLOWER
    model.save_pretrained(folder, **options)
    return opened(folder)


def opened(folder):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **eager)
    assert not any(info.values()), info
    return model


def read_weights(folder, shape):
    regions = whole_regions(shape.tensors)
    weights = {name: torch.full(region.shape, torch.nan) for name, region in regions.items()}
    load_pretrained(folder, shape, [NamedView(regions[name], weights[name], True) for name in regions])
    return weights


def write_folder(folder, config, weights):
    theirs = config_json(config) | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    stored = stored_tensors(theirs["model_type"], Shape.of(config))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(theirs))
    tensors = {one.name: one.join([weights[part.name] for part in one.parts]) for one in stored}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def check_same(theirs, shape, weights, scratch):
    """Their gradients come to our names by way of a file, as their weights would."""
    rows = torch.randint(shape.vocab, (2, SEQ + 1), generator=torch.Generator().manual_seed(0))
    ours = plain_model(shape, weights)
    logits = ours(None, MicroBatch(rows[:, :-1], torch.arange(SEQ).expand(2, -1))), theirs(rows[:, :-1]).logits
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    for one in logits:
        functional.cross_entropy(one.flatten(0, 1), rows[:, 1:].flatten()).backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(scratch)
    expected = read_weights(scratch, shape)
    for module, attribute, regions in declared_parameters(ours):
        wanted = torch.cat([expected[region.name] for region in regions])
        assert (getattr(module, attribute).grad - wanted).norm() <= 2e-4 * wanted.norm() > 0, regions[0].name
    assert shape.num_parameters == theirs.num_parameters()


@pytest.mark.long_after(3)
@pytest.mark.parametrize("name", THEIRS)
def test_their_model_is_ours_and_theirs_again(name, tmp_path):
    theirs, config = saved(name, tmp_path / "in"), config_of({"from_hf": str(tmp_path / "in")})
    weights = read_weights(tmp_path / "in", shape := Shape.of(config))
    check_same(theirs, shape, weights, tmp_path / "a")
    again = opened(write_folder(tmp_path / "out", config, weights))
    check_same(again, shape, weights, tmp_path / "b")
    assert again.config.model_type == theirs.config.model_type


@pytest.mark.long_after(9)
@pytest.mark.parametrize("family", OURS)
def test_our_preset_is_their_model(family, tmp_path):
    sizes = {"family": family, "layers": 4, "hidden": 32, "heads": 4, "kv_heads": 2, "ffn_hidden": 24, "vocab": 300}
    shape = Shape.of(config := config_of(sizes | OURS[family]))
    torch.manual_seed(0)
    weights = {name: spec.mean + 0.2 * torch.randn(spec.shape) for name, spec in shape.tensors.items()}
    weights |= {name: tensor - SLOWER for name, tensor in weights.items() if name.endswith("log_rate")}
    check_same(opened(write_folder(tmp_path / "out", config, weights)), shape, weights, tmp_path / "a")


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen2_moe", "qwen3_5_moe_text", "nemotron_h", "granitemoehybrid"])
def test_fused_experts_are_the_same_weights(name, tmp_path):
    saved(name, tmp_path / "apart")
    saved(name, tmp_path / "fused", save_original_format=False)
    assert any(key.endswith("experts.down_proj") for key in load_file(tmp_path / "fused/model.safetensors"))
    shape = Shape.of(config_of({"from_hf": str(tmp_path / "fused")}))
    torch.testing.assert_close(*(read_weights(tmp_path / one, shape) for one in ("apart", "fused")), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_quantized_weights_are_converted(method, tmp_path):
    saved("deepseek_v3" if method == "fp8" else "gpt_oss", tmp_path)
    plain, packed = load_file(path := tmp_path / "model.safetensors"), {}
    for key, tensor in plain.items():
        if method == "fp8" and key.endswith("_proj.weight"):
            scales, values = torch.rand([-(-size // 5) for size in tensor.shape]), tensor.to(torch.float8_e4m3fn)
            packed |= {key: values, f"{key}_scale_inv": scales}
            plain[key] = values.float() * torch.kron(scales, torch.ones(5, 5))[: len(tensor), : tensor.shape[1]]
        elif method == "mxfp4" and key.endswith("_proj"):
            groups = len(tensor), tensor.shape[2], tensor.shape[1] // 32
            blocks, scales = torch.randint(256, (*groups, 16)).byte(), torch.randint(120, 130, groups).byte()
            packed |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            plain[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
        else:
            packed[key] = tensor
    stated = json.loads((tmp_path / "config.json").read_text())
    stated["quantization_config"] = {"quant_method": method, "weight_block_size": [5, 5]}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    shape, found = Shape.of(config_of({"from_hf": str(tmp_path)})), []
    for tensors in (plain, packed):
        save_file({key: one.clone() for key, one in tensors.items()}, tmp_path / "next")
        (tmp_path / "next").replace(path)
        found.append(read_weights(tmp_path, shape))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("deepseek_v3", {"tp": 2}),
        ("gpt_oss", {"dp": 2, "ep": 2, "zero": 3}),
        ("qwen3_next", {"tp": 2}),
        pytest.param("nemotron_h", {"tp": 2}, marks=pytest.mark.sweep),
        pytest.param("granitemoehybrid", {"tp": 2}, marks=pytest.mark.sweep),
        pytest.param("phi3", {"cp": 2}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_it_loads_into_a_layout_and_exports_back(launcher, run_train, corpus, tmp_path, name, layout):
    saved(name, tmp_path / "in")
    still = "data.tokenizer=bytes", "model.balance_bias_rate=0", on_ranks(**layout)
    config = one_still_step(tmp_path / "in", corpus, tmp_path / "run", *still)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in")
    check_round_trip(theirs, config, launcher, run_train, tmp_path / "out")


def test_declared_prediction_layers_without_weights_are_left_out(run_train, corpus, tmp_path, caplog):
    saved("glm4_moe", tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())
    stated = {key: value for key, value in stated.items() if key != "num_mtp_layers"}
    (tmp_path / "config.json").write_text(json.dumps(stated | {"num_nextn_predict_layers": 1}))
    config = one_still_step(tmp_path, corpus, tmp_path / "run", "data.tokenizer=bytes", on_ranks())
    assert config.model.prediction_layers == 1
    with caplog.at_level(logging.WARNING):
        assert "mtp_loss" not in run_train(config)[0]
    assert "lacks the weights of its multi-token prediction" in caplog.text
    assert len(run_train(config.updated(train={"steps": 2}))) == 2


def test_prediction_layers_are_exported_and_read_back(tmp_path):
    sizes = {"layers": 2, "hidden": 32, "heads": 4, "vocab": 300, "prediction_layers": 1}
    shape = Shape.of(config := config_of(sizes | EXPERTS | {"family": "glm4_moe"}))
    weights = {name: torch.randn(spec.shape) for name, spec in shape.tensors.items()}
    folder = write_folder(tmp_path / "out", config, weights)
    assert "model.layers.2.eh_proj.weight" in load_file(folder / "model.safetensors")
    torch.testing.assert_close(read_weights(folder, Shape.of(config_of({"from_hf": str(folder)}))), weights)
    assert len(read_weights(folder, Shape.of(config_of({"from_hf": str(folder), "prediction_layers": 0})))) < len(
        weights
    )
