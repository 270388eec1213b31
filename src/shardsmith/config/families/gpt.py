"""GPT-2 and GPT-NeoX."""

from typing import Any

from shardsmith.config.families.common import (
    BIASES,
    Family,
    ModelType,
    sizes,
)

_QKV = "attention.query attention.key attention.value"

_GPT2: dict[str, Any] = {
    "norm": "layer",
    "activation": "gelu_tanh",
    "positions": "learned",
    "tied_embeddings": True,
    "qkv_bias": True,
    "attention_out_bias": True,
    "mlp_bias": True,
}
_GPT2_KEYS = {
    "layers": ("n_layer", 12),
    "hidden": ("n_embd", 768),
    "heads": ("n_head", 12),
    "ffn_hidden": ("n_inner", None),
    "vocab": ("vocab_size", 50257),
    "max_positions": ("n_positions", 1024),
    "tied_embeddings": ("tie_word_embeddings", True),
    "dropout": ("resid_pdrop", 0.1),
    "attention_dropout": ("attn_pdrop", 0.1),
    "init_std": ("initializer_range", 0.02),
    "activation": ("activation_function", "gelu_new"),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
}
_GPT2_TENSORS = {
    "transformer.wte": "embedding",
    "transformer.wpe": "position_embedding",
    "transformer.ln_f": "final_norm",
    "lm_head": "output",
    "transformer.h.{}.ln_1": "attention_norm",
    "transformer.h.{}.ln_2": "mlp_norm",
    "transformer.h.{}.attn.c_attn": _QKV,
    "transformer.h.{}.attn.c_proj": "attention.out",
    "transformer.h.{}.mlp.c_fc": "mlp.up",
    "transformer.h.{}.mlp.c_proj": "mlp.down",
}

_NEOX = _GPT2 | {
    "activation": "gelu",
    "positions": "rotary",
    "rotary_fraction": 0.25,
    "parallel_residual": True,
    "tied_embeddings": False,
}
_NEOX_KEYS = sizes(positions=2048) | {
    "activation": ("hidden_act", "gelu"),
    "dropout": ("hidden_dropout", 0.0),
    "norm_eps": ("layer_norm_eps", 1e-5),
    "rotary_base": ("rotary_emb_base", 1e4),
    "rotary_fraction": ("rotary_pct", 0.25),
    "parallel_residual": ("use_parallel_residual", True),
    **dict.fromkeys(BIASES, ("attention_bias", True)),
}
_NEOX_TENSORS = {
    "gpt_neox.embed_in": "embedding",
    "gpt_neox.final_layer_norm": "final_norm",
    "embed_out": "output",
    "gpt_neox.layers.{}.input_layernorm": "attention_norm",
    "gpt_neox.layers.{}.post_attention_layernorm": "mlp_norm",
    "gpt_neox.layers.{}.attention.query_key_value": _QKV,
    "gpt_neox.layers.{}.attention.dense": "attention.out",
    "gpt_neox.layers.{}.mlp.dense_h_to_4h": "mlp.up",
    "gpt_neox.layers.{}.mlp.dense_4h_to_h": "mlp.down",
}

FAMILIES = {
    "gpt2": Family(
        preset=_GPT2,
        model_types=(
            ModelType(
                name="gpt2", architecture="GPT2LMHeadModel", keys=_GPT2_KEYS, tensors=_GPT2_TENSORS, is_transposed=True
            ),
        ),
    ),
    "neox": Family(
        preset=_NEOX,
        model_types=(
            ModelType(
                name="gpt_neox",
                architecture="GPTNeoXForCausalLM",
                keys=_NEOX_KEYS,
                tensors=_NEOX_TENSORS,
                blocks={"gpt_neox.layers.{}.attention.query_key_value": "heads"},
            ),
        ),
    ),
}
