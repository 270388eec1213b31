"""Runs in the user's Python, with torchtitan's arguments, and prints what their installation makes of them.

It imports nothing of Shardsmith's. A model is described as a flavour, in the form that `flavours.py` explains.
"""

import dataclasses
import json
import math
import sys
from contextlib import suppress
from importlib import import_module, metadata
from typing import Any

MARK = "shardsmith-probe: "  # stands before the answer, since torchtitan prints other things too
RELEASE_MARK = "shardsmith-release: "
_USUAL_VALUES = {"router": "softmax", "routed_scale": 1.0, "swiglu_limit": 7.0}
_ALWAYS_STATED = ("has_pipeline", "normalize_top_k")  # leaving these out would mean true
_FP8_RECIPE_OF_LINEAR = {"Float8Linear": "rowwise", "MXFP8Linear": "mxfp8"}
_RECOMPUTE_MODE_OF_CLASS = {"NoneType": "none", "FullAC": "full", "SelectiveAC": "selective"}
_PLAIN_LINEARS = ("Linear", "RowParallelLinear", "AsyncRowParallelLinear")
# The parts of a recipe that are given only by their class. They hold code, and a dataset's may hold credentials.
_NAMED_PARTS = (
    "activation_remat",
    "dataset",
    "ema",
    "sdc_replayer",
    "dist_moe_runtime",
    "context_parallel_load_balancer",
)
_LEFT_OUT_PARTS = (
    "model",
    "tokenizer",
    "collator",
    "read_options",
    "gradient_clipper",
    "compute_sharding_by_fqn",
    "bucket_configs",
)


def _without_usual_values(flavour: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys of a flavour that are off, or that have their usual value."""
    stated = {}
    for key, value in flavour.items():
        is_unusual = value and value != _USUAL_VALUES.get(key)
        if is_unusual or key in _ALWAYS_STATED:
            stated[key] = value
    return stated


def _outer_class_name(config: Any) -> str:
    """Return the name of the class that a later config builds, which is the class that its own is nested in."""
    return type(config).__qualname__.partition(".")[0]


def _llama_scaling(rope: Any) -> dict[str, Any]:
    """Describe Llama's scaling of rotary positions. Ours needs a band between the two frequencies."""
    scaling = {"factor": rope.scaling_factor, "original_positions": rope.original_max_position_embeddings}
    if rope.low_freq_factor == rope.high_freq_factor:
        return {"own_rotary_scaling": scaling}
    band = {"slow_turns": rope.low_freq_factor, "fast_turns": rope.high_freq_factor}
    return {"rotary_scaling": {"type": "llama3"} | scaling | band}


def _routing(router: Any, balance_rate: float | None) -> dict[str, Any]:
    """Describe a router, whose bias for balancing moves at this rate."""
    scoring = router.score_func
    num_groups = getattr(router, "num_expert_groups", None)
    return {
        "experts": router.num_experts,
        "top_k": router.top_k,
        "normalize_top_k": router.route_norm,
        "router": scoring if isinstance(scoring, str) else _outer_class_name(scoring).lower(),
        "routed_scale": router.route_scale,
        "expert_groups": num_groups,
        "top_groups": router.num_limited_groups if num_groups else None,
        "balance_bias": bool(balance_rate),
        "balance_bias_rate": balance_rate,
    }


def _heads(attention: Any, hidden: int) -> dict[str, Any]:
    """Describe the attention's heads, and its latent ranks if it has them."""
    heads = {
        "heads": attention.n_heads,
        "kv_heads": getattr(attention, "n_kv_heads", None) or attention.n_heads,
        "head_dim": getattr(attention, "head_dim", None) or hidden // attention.n_heads,
        "qk_norm": bool(getattr(attention, "qk_norm", None)),
    }
    if not getattr(attention, "kv_lora_rank", None):
        return heads
    return heads | {
        "head_dim": attention.qk_nope_head_dim + attention.qk_rope_head_dim,
        "kv_lora_rank": attention.kv_lora_rank,
        "q_lora_rank": attention.q_lora_rank,
        "rotary_head_dim": attention.qk_rope_head_dim,
        "value_head_dim": attention.v_head_dim,
    }


def _windows(sizes: list[int | None]) -> dict[str, Any]:
    """Describe the sliding window, given its size in each layer. A layer with full attention has None."""
    if not any(sizes):
        return {}
    return {
        "window": max(size for size in sizes if size),
        "full_attention_layers": [index for index, size in enumerate(sizes) if not size],
    }


def _clamped_swiglu(limit: float | None) -> dict[str, Any]:
    """Describe gpt-oss's experts, if there is a limit: they clamp their SwiGLU to it, and also have biases."""
    if not limit:
        return {}
    return {"activation": "clamped_swiglu", "swiglu_limit": limit, "mlp_bias": True}


def _yarn(args: Any) -> dict[str, Any]:
    """Describe the YaRN scaling of a model of 0.2, which may be DeepSeek's, gpt-oss's, or one that we lack."""
    yarn = {"type": "yarn", "factor": args.rope_factor, "original_positions": args.original_seq_len}
    if hasattr(args, "mscale"):  # DeepSeek's, which sharpens all scores and holds only for long sequences
        yarn |= {"slow_turns": args.beta_slow, "fast_turns": args.beta_fast, "attention_factor": 1.0}
        head_dim = args.qk_nope_head_dim + args.qk_rope_head_dim
        sharpening = 1 + args.mscale * math.log(args.rope_factor) / 10  # of both the queries and the keys
        return {"long_context": {"rotary_scaling": yarn, "attention_scale": sharpening**2 / head_dim**0.5}}
    if hasattr(args, "ntk_alpha"):  # gpt-oss's
        return {"rotary_scaling": yarn | {"slow_turns": args.ntk_alpha, "fast_turns": args.ntk_beta, "truncate": False}}
    return {"own_rotary_scaling": yarn}


def flavour_of_args(spec: Any, args: Any) -> dict[str, Any]:
    """Describe a model of 0.2, given its train spec and its model arguments.

    Its widths follow from torchtitan's own formulas, so they are read off a model that is built without storage.
    """
    with import_module("torch").device("meta"):
        model = spec.model_cls(args)
    options = vars(args)  # each model has other ones
    blocks = list(model.layers.values())
    attention = blocks[0].attention
    dense_widths = [block.feed_forward.w1.out_features for block in blocks if hasattr(block, "feed_forward")]
    dense_width = dense_widths[0] if dense_widths else None
    query_projection = getattr(attention, "wq", None)
    unrotated = [index for index, block in enumerate(blocks) if not getattr(block.attention, "use_rope", True)]
    flavour = _heads(args, args.dim) | {
        "layers": args.n_layers,
        "hidden": args.dim,
        "ffn_hidden": dense_width,
        "vocab": args.vocab_size,
        "norm_eps": args.norm_eps,
        "rotary_base": args.rope_theta,
        "tied_embeddings": options.get("enable_weight_tying"),
        "qkv_bias": getattr(query_projection, "bias", None) is not None,
        "attention_out_bias": attention.wo.bias is not None,
        "attention_sinks": hasattr(attention, "sinks"),
        "unrotated_layers": unrotated,
        "chunk": args.fixed_attn_block_size if options.get("every_n_layers_nope") else None,
        "attention": args.attn_type,
        "masks_documents": args.attn_mask_type == "block_causal",
        "has_pipeline": bool(spec.pipelining_fn),
    }
    window = options.get("sliding_window_size")
    flavour |= _windows([window if getattr(block, "use_sliding_attention", False) else None for block in blocks])
    flavour |= _clamped_swiglu(options.get("swiglu_limit"))
    if options.get("rope_factor"):
        flavour |= _yarn(args)
    if options.get("rope_scaling_args"):
        flavour |= _llama_scaling(args.rope_scaling_args)
    flavour |= _experts_of_args(args, blocks, dense_width)
    return _without_usual_values(flavour)


def _experts_of_args(args: Any, blocks: list[Any], dense_width: int | None) -> dict[str, Any]:
    """Describe the experts of a model of 0.2, if it has any."""
    moe_modules = [block.moe for block in blocks if hasattr(block, "moe")]
    if not moe_modules:
        return {}
    moe_args = args.moe_args
    return _routing(moe_args, moe_args.load_balance_coeff) | {
        "ffn_hidden": vars(args).get("moe_inter_dim") or moe_modules[0].experts.w1.shape[1],
        "dense_ffn_hidden": dense_width,
        "dense_layers": [index for index, block in enumerate(blocks) if not hasattr(block, "moe")],
        "shared_experts": moe_args.num_shared_experts,
        "router_bias": moe_args.gate_bias,
        "scores_inputs": moe_args.score_before_experts,
    }


def flavour_of_spec(spec: Any) -> dict[str, Any]:
    """Describe a model of 0.3, given its model spec, which has a config for each layer."""
    model = spec.model
    dense_layers = [layer for layer in model.layers if getattr(layer, "feed_forward", None)]
    dense_width = dense_layers[0].feed_forward.w1.out_features if dense_layers else None
    flavour = _decoder(model, dense_width) | _experts_of_layers(model.layers, dense_width)
    return _without_usual_values(flavour | {"has_pipeline": bool(spec.pipelining_fn)})


def _decoder(model: Any, dense_width: int | None) -> dict[str, Any]:
    """Describe what the models of 0.3 and 0.4 state alike, which is all but their MLPs and their experts."""
    attention = model.layers[0].attention
    rope = attention.rope
    flavour = _heads(attention, model.dim) | {
        "layers": len(model.layers),
        "hidden": model.dim,
        "ffn_hidden": dense_width,
        "vocab": model.vocab_size,
        "norm_eps": model.norm.eps,
        "rotary_base": rope.theta,
        "tied_embeddings": model.enable_weight_tying,
        "attention_out_bias": attention.wo.bias,
        "qkv_bias": attention.wo.bias,  # torchtitan's one model with biases has them all
        "attention_sinks": "sinks" in (getattr(attention, "param_init", None) or {}),
        "attention": "varlen" if "Varlen" in type(attention.inner_attention).__qualname__ else "flex",
        "masks_documents": True,
        "fp8": _FP8_RECIPE_OF_LINEAR.get(_outer_class_name(attention.wo)),
    }
    flavour |= _windows([getattr(layer.attention, "sliding_window_size", None) for layer in model.layers])
    if rope.scaling == "llama":
        flavour |= _llama_scaling(rope)
    elif rope.scaling != "none":
        flavour["own_rotary_scaling"] = {"factor": rope.rope_factor, "original_positions": rope.original_seq_len}
    return flavour


def _experts_of_layers(layers: list[Any], dense_width: int | None) -> dict[str, Any]:
    """Describe the experts of a model of 0.3, if it has any."""
    moe_configs = [layer.moe for layer in layers if getattr(layer, "moe", None)]
    if not moe_configs:
        return {}
    moe = moe_configs[0]
    experts = moe.routed_experts.inner_experts
    shared = moe.shared_experts  # one MLP, as wide as all the shared experts together
    description = _clamped_swiglu(getattr(experts, "swiglu_limit", None))
    description |= _routing(moe.router, moe.load_balance_coeff)
    return description | {
        "ffn_hidden": experts.hidden_dim,
        "dense_ffn_hidden": dense_width,
        "dense_layers": [index for index, layer in enumerate(layers) if not getattr(layer, "moe", None)],
        "shared_experts": shared.w1.out_features // experts.hidden_dim if shared else None,
        "router_bias": moe.router.gate.bias,
    }


def flavour_of_model(model: Any) -> dict[str, Any]:
    """Describe a model of 0.4, in which a layer's `feed_forward` is either an MLP or its experts."""
    mlps = [layer.feed_forward for layer in model.layers]
    dense_layers = [index for index, mlp in enumerate(mlps) if not hasattr(mlp, "routed_experts")]
    dense_width = mlps[dense_layers[0]].w2.in_features if dense_layers else None
    linear = _outer_class_name(model.layers[0].attention.wo)
    flavour = _decoder(model, dense_width) | {
        "has_pipeline": model._owner.supports_pipeline_parallel and not getattr(model, "mtp_layers", None),
        "fp8": "mxfp8" if "MXFP8" in linear else None,
        "own_linears": linear not in _PLAIN_LINEARS and "MXFP8" not in linear,
    }
    if moe := next((mlp for mlp in mlps if hasattr(mlp, "routed_experts")), None):
        flavour |= _experts_of_moe(moe) | {"dense_ffn_hidden": dense_width, "dense_layers": dense_layers}
    return _without_usual_values(flavour)


def _experts_of_moe(moe: Any) -> dict[str, Any]:
    """Describe the experts of one layer of a model of 0.4."""
    experts = moe.routed_experts
    width = experts.w2.in_features
    shared = moe.shared_experts  # one MLP, as wide as all the shared experts together
    description = _clamped_swiglu(getattr(experts.activation_fn, "swiglu_limit", None))
    description |= _routing(moe.router, moe.load_balance_coeff)
    balance_loss = moe.router.aux_loss
    if balance_loss and _outer_class_name(balance_loss) != "BatchWiseLoadBalanceLoss":
        description["ties_micro_batch"] = "the recipe's balancing loss is taken over each micro batch"
    elif getattr(experts.token_dispatcher, "num_max_tokens_per_rank", None):
        description["ties_micro_batch"] = "the recipe sizes its experts' buffers for its own micro batch"
    return description | {
        "ffn_hidden": width,
        "shared_experts": shared.w2.in_features // width if shared else None,
        "router_bias": moe.router.gate.bias,
        "own_balance_loss": bool(balance_loss),
    }


def _as_json(value: Any) -> Any:
    """Convert a config of 0.3 or 0.4 to what JSON can hold. A list of sections is numbered, as on the command line."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name != "model_spec"]
        value = {name: getattr(value, name) for name in names}
    if isinstance(value, list | tuple) and any(map(dataclasses.is_dataclass, value)):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, str | int | float):
        return value
    return type(value).__qualname__


def _describe_function(config: Any) -> dict[str, Any]:
    """Return all the settings of a job of 0.3, with its recomputation and its model's name under 0.2's keys."""
    settings = _as_json(config)
    mode = _RECOMPUTE_MODE_OF_CLASS.get(_outer_class_name(config.activation_checkpoint), "memory_budget")
    settings.setdefault("activation_checkpoint", {}).update(mode=mode, selective_ac_option="op")
    settings["model"] = {"name": config.model_spec.name, "flavor": config.model_spec.flavor}
    settings["model_spec"] = flavour_of_spec(config.model_spec)
    return settings


def _recipe_section(section: Any) -> dict[str, Any]:
    """Return the fields of a recipe or of one of its sections, as JSON can hold them."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if value is None or field.name in _LEFT_OUT_PARTS:
            continue
        if field.name in _NAMED_PARTS:
            values[field.name] = _outer_class_name(value)
        elif field.name == "optimizers":
            groups = [_recipe_section(group) | {"name": _outer_class_name(group)} for group in value]
            values[field.name] = {str(index): group for index, group in enumerate(groups)}
        elif dataclasses.is_dataclass(value):
            values[field.name] = _recipe_section(value)
        else:
            values[field.name] = _as_json(value)
    return values


def _describe_recipe(package: Any, args: list[str]) -> dict[str, Any]:
    """Return all the settings of a job of 0.4, as they stand after its overrides. `package` is `torchtitan.config`."""
    loader = package.ConfigLoader()
    known, unknown = loader._parser().parse_known_args(args)
    if unknown:
        sys.exit(f"it has no flag {unknown[0]}. Set that in the recipe, or give a native setting such as train.steps.")
    if known.print_config:
        sys.exit("with --print-config it does not train. Remove that.")
    config = loader.load(args)
    if config.override.imports:
        package.apply_overrides(config.override, config)
    model_name = _outer_class_name(config.model)
    layers = getattr(config.model, "layers", [])
    if not layers or not all(getattr(getattr(layer, "attention", None), "rope", None) for layer in layers):
        sys.exit(f"{model_name} is not a decoder with rotary attention in every layer, and only those can be read.")
    settings = _recipe_section(config)
    settings["override"] = {
        "imports": [entry if isinstance(entry, str) else entry[0] for entry in config.override.imports]
    }
    settings["model"] = {"name": model_name, "flavor": known.config}
    settings["model_spec"] = flavour_of_model(config.model)
    return settings


def _describe_file(config: Any) -> dict[str, Any]:
    """Return only the flavour of a job of 0.2, since its file and its flags say the rest."""
    if config.experimental.custom_import:
        import_module(config.experimental.custom_import)
    spec = import_module("torchtitan.protocols.train_spec").get_train_spec(config.model.name)
    if config.model.flavor not in spec.model_args:
        sys.exit(f"{config.model.name} has no flavor {config.model.flavor}, only {', '.join(spec.model_args)}")
    model_args = spec.model_args[config.model.flavor]
    model_args.update_from_config(config)
    return {"model_spec": flavour_of_args(spec, model_args)}


def describe(args: list[str]) -> dict[str, Any]:
    """Parse a job's arguments with the installed torchtitan, and return what only that installation can tell."""
    package = import_module("torchtitan.config")
    if hasattr(package, "ConfigLoader"):
        return _describe_recipe(package, args)
    config = package.ConfigManager().parse_args(args)
    if hasattr(config, "model_spec"):
        return _describe_function(config)
    return _describe_file(config)


if __name__ == "__main__":
    with suppress(metadata.PackageNotFoundError):  # a checkout need not be installed
        print(RELEASE_MARK + metadata.version("torchtitan"), flush=True)
    print(MARK + json.dumps(describe(sys.argv[1:])))
