"""What the config.json of every family has in common."""

from shardsmith.config.effects import FREE_FOR_PRETRAINED, keys_with
from shardsmith.config.families.common import Json
from shardsmith.config.model import ModelSettings

# Hugging Face's names for the tanh approximation of GELU.
_TANH = ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"]
# Our activation: Hugging Face's names for it. Reading accepts any of them, and an export writes the first. So `_TANH`
# is reversed for `geglu`, which is then written as Gemma's "gelu_pytorch_tanh", and `gelu_tanh` as GPT-2's "gelu_new".
ACTIVATIONS = {
    "gelu": ["gelu"],
    "gelu_tanh": _TANH,
    "swiglu": ["silu", "swish"],
    "geglu": _TANH[::-1],
    "squared_relu": ["relu2"],
}
# Keys of a config.json for which our model supports only one value. A file may also leave them out, or give null.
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
# Two types of rotary scaling slow the low frequencies in full, leave the high ones alone, and blend the two over a band
# in between. These are their config.json's names for the band's edges, which we call `slow_turns` and `fast_turns`.
BAND = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
# The keys of our `model` section that may differ from the published model's when its weights are loaded. With some,
# such as `dropout` and `init_std`, the weights mean what they did. With others, such as `rotary_base` and `window`,
# further training adapts them. A change of any other key, such as `hidden`, is refused.
FREE_TO_CHANGE = set(keys_with(FREE_FOR_PRETRAINED, ModelSettings))
# The model types that also see images, each with the type of its language model. Mistral's may name another.
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "mistral3": "mistral",
}


def text_model(hf_config: Json) -> Json:
    """Return the config of the language model, under a `model_type` that transformers and we know.

    A multimodal model wraps it, beside one for images. Kimi K2 gives DeepSeek-V3's class a type of its own.
    """
    model_type = hf_config.get("model_type")
    if model_type == "kimi_k2":
        return hf_config | {"model_type": "deepseek_v3"}
    if model_type not in _TEXT_TYPES:
        return hf_config
    if not isinstance(hf_config.get("text_config"), dict):
        raise ValueError("it has no text_config")

    text_config = dict(hf_config["text_config"])
    if model_type != "mistral3" or "model_type" not in text_config:
        text_config["model_type"] = _TEXT_TYPES[model_type]
    if hf_config.get("tie_word_embeddings") is not None:  # the output layer belongs to the wrapper
        text_config["tie_word_embeddings"] = hf_config["tie_word_embeddings"]
    return text_config
