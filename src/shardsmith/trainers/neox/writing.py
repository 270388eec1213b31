"""From native settings to changes in NeoX's keys, by dotted path. None removes a key."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.config.values import flatten
from shardsmith.huggingface.hub import tokenizer_for_others
from shardsmith.trainers.common.corpus import validation_keys
from shardsmith.trainers.common.offloading import changed_offload, is_offloaded
from shardsmith.trainers.common.reading import Groups, plain_values, spelled_as
from shardsmith.trainers.deepspeed import writing as deepspeed
from shardsmith.trainers.neox.reading import SETTINGS, deviations


def layout_changes(config: Config, layout: Layout | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    if layout is None:
        return deepspeed.layout_changes(config, None, settings)
    # One stage is 1 with DeepSpeed's pipeline engine, and 0 without. The engine refuses ZeRO-2 and 3.
    one_stage = int(layout.zero < 2 and bool(settings.get("pipe_parallel_size")))
    is_full = layout.recompute == "full"
    changes = deepspeed.layout_changes(config, layout, settings) | {
        "model_parallel_size": layout.tp,
        "pipe_parallel_size": layout.pp if layout.pp > 1 else one_stage,
        "checkpoint_activations": is_full,
    }
    is_moved, kind = changed_offload(config, layout, settings), str(flatten(settings).get("optimizer.type", "adam"))
    if is_moved is not None and kind.lower() in (("adam",) if is_moved else ("cpu_adam", "cpu_torch_adam")):
        changes["optimizer.type"] = "cpu_adam" if is_moved else "Adam"
    if layout.sequence_parallel or "sequence_parallel" in settings:
        changes["sequence_parallel"] = layout.sequence_parallel
    return changes | ({"checkpoint_num_layers": layout.recompute_layers} if is_full else {})


def _initialisation(shape: Shape) -> dict[str, Any]:
    """One `init_method_std` serves both methods."""
    residual = shape.residual_std
    tried = [
        (std, first, second)
        for std in (shape.init_std, residual * math.sqrt(2 * shape.layers), residual)
        for first, one in deviations(shape.hidden, shape.layers, std).items()
        for second, other in deviations(shape.hidden, shape.layers, std).items()
        if math.isclose(one, shape.init_std) and math.isclose(other, residual)
    ]
    choice = tried[0] if tried else (shape.init_std, "normal", "scaled_normal")
    return dict(zip(["init_method_std", "init_method", "output_layer_init_method"], choice, strict=True))


def tokenizer_keys(config: Config) -> dict[str, Any]:
    """Empty for bytes, which is only our default."""
    name = tokenizer_for_others(config.data.tokenizer)
    merges = config.data.merge_file
    if name == "bytes":
        return {}
    kind = "GPT2BPETokenizer" if merges else "HFTokenizer" if name.endswith(".json") else "HFGPT2Tokenizer"
    if not merges and (inside := Path(name, "tokenizer.json")).is_file():
        kind, name = "HFTokenizer", str(inside)
    return {"tokenizer_type": kind, "vocab_file": name, "merge_file": merges}


def setting_groups(config: Config, settings: Mapping[str, Any]) -> Groups:
    """All but the layout."""
    shape, data, optimizer = Shape.of(config), config.data, config.optimizer
    values = plain_values(config, shape, SETTINGS)
    values["model.kv_heads"] = None if shape.kv_heads == shape.heads else shape.kv_heads
    groups = {key: {spelled_as(SETTINGS[key], settings): value} for key, value in values.items()}
    is_rms, is_blend = shape.norm == "rms", len(data.paths) > 1
    # NeoX splits no blend, and wants paths for all three parts. Without held-out ones, it must not validate.
    has_held_out = is_blend and set(settings.get("valid_data_paths") or data.paths).isdisjoint(data.paths)
    parts = ["train"] if has_held_out else ["train", "valid", "test"]
    length = optimizer.decay_steps or config.train.steps
    groups |= deepspeed.engine_groups(config)
    groups["precision"] |= {"precision": config.train.precision.replace("bf", "bfloat")}
    return groups | {
        "mlp": {
            "activation": "swiglu" if shape.gated else "gelu",
            "bias_gelu_fusion": shape.activation == "gelu_tanh",
            "intermediate_size": shape.ffn_hidden * (3 if shape.gated else 1),
            "use_bias_in_mlp": shape.mlp_bias,
            **dict.fromkeys(["mlp_type", "mlp_multiple_of", "expansion_factor"]),
        },
        "experts": {
            "moe_num_experts": shape.experts or None,
            "moe_top_k": shape.top_k or None,
            "moe_expert_interval": shape.layers // shape.expert_layers if shape.dense_layers else None,
        },
        "tokenizer": tokenizer_keys(config),
        "norm": {"norm": f"{shape.norm}norm", "rms_norm_epsilon" if is_rms else "layernorm_epsilon": shape.norm_eps},
        "positions": {"pos_emb": shape.positions, "max_position_embeddings": max(shape.max_positions, shape.seq_len)},
        "attention": {"attention_config": [[["flash" if config.backend.flash_attention else "global"], shape.layers]]},
        "window": {
            "sliding_window_width": shape.window - 1 if shape.window and not shape.full_attention_layers else None
        },
        "tying": {"no_weight_tying": not shape.tied_embeddings},
        "initialisation": _initialisation(shape),
        "vocabulary": {"padded_vocab_size": shape.vocab},
        "paths": {
            "data_path": data.paths[0] if len(data.paths) == 1 else None,
            **{f"{part}_data_paths": data.paths if is_blend else None for part in parts},
            **{f"{part}_data_weights": data.weights if is_blend else None for part in parts},
            "weight_by_num_documents": (is_blend and not data.weights) or None,
        },
        "optimizer": deepspeed.adam(config, "cpu_adam" if is_offloaded(flatten(settings)) else "Adam"),
        "schedule": {
            "lr_decay_style": optimizer.schedule if optimizer.schedule in ("constant", "linear") else "cosine",
            "lr_decay_iters": optimizer.decay_steps,
            "warmup": min(1.0, optimizer.warmup_steps / length),
        },
        "validation": validation_keys(config) | ({"eval_iters": 0} if is_blend and not has_held_out else {}),
        "wandb": {"use_wandb": bool(config.run.wandb_project), "wandb_project": config.run.wandb_project},
        "milestones": {"extra_save_iters": config.run.keep_steps or None},
        "cluster": {
            "num_nodes": config.cluster.nodes if config.cluster.nodes > 1 else None,
            "num_gpus": config.cluster.devices_per_node,
            "global_num_gpus": config.num_devices if "global_num_gpus" in settings else None,
        },
    }
