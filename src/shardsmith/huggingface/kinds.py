"""What the config.json of every family has in common."""

from shardsmith.config.effects import FREE_FOR_PRETRAINED, keys_with
from shardsmith.config.families.common import Json
from shardsmith.config.model import ModelSettings

_TANH = ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"]
ACTIVATIONS = {"gelu": ["gelu"], "gelu_tanh": _TANH, "swiglu": ["silu", "swish"], "geglu": _TANH[::-1]}
# Keys of a config.json for which our model supports only one value.
ONLY: Json = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "router_jitter_noise": 0,
    "moe_layer_freq": 1,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
}
# For each type of rotary scaling that has them: its names for `slow_turns` and `fast_turns`.
BAND = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
# With these, loaded weights still mean what they did, or are about to be trained until they do.
FREE_TO_CHANGE = set(keys_with(FREE_FOR_PRETRAINED, ModelSettings))


def text_model(hf_config: Json) -> Json:
    """Return the config of the language model, under a `model_type` that transformers and we know.

    Gemma 3's larger models wrap it, beside one for images. Kimi K2 gives DeepSeek-V3's class a type of its own.
    """
    if hf_config.get("model_type") == "gemma3":
        return dict(hf_config["text_config"], model_type="gemma3_text")
    if hf_config.get("model_type") == "kimi_k2":
        return hf_config | {"model_type": "deepseek_v3"}
    return hf_config
