"""Turns native settings into changes to NeoX's keys. A change is a dotted path and a value; None removes a key."""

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
from shardsmith.trainers.deepspeed.tables import OPTIMIZER_TYPE
from shardsmith.trainers.neox import tables
from shardsmith.trainers.neox.reading import GATED_WIDTH_FACTOR, std_by_init_method


def layout_changes(config: Config, layout: Layout | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changes that make NeoX's `settings` train in this layout. Without one, only the batch is set."""
    changes = deepspeed.layout_changes(config, layout, settings)
    if layout is None:
        return changes
    changes[tables.TP.name] = layout.tp
    changes[tables.PP] = _pipe_parallel_size(layout, settings)
    changes[tables.RECOMPUTE] = layout.recompute == "full"

    # Offloading needs the Adam that runs on the CPU.
    should_offload = changed_offload(config, layout, settings)  # None where the settings need no change
    optimizer_type = str(flatten(settings).get(OPTIMIZER_TYPE, "adam")).lower()
    if should_offload and optimizer_type == "adam":
        changes[OPTIMIZER_TYPE] = "cpu_adam"
    elif should_offload is False and optimizer_type in ("cpu_adam", "cpu_torch_adam"):
        changes[OPTIMIZER_TYPE] = "Adam"

    if layout.sequence_parallel or tables.SEQUENCE_PARALLEL in settings:
        changes[tables.SEQUENCE_PARALLEL] = layout.sequence_parallel
    if layout.recompute == "full":
        changes[tables.RECOMPUTE_LAYERS] = layout.recompute_layers
    return changes


def _pipe_parallel_size(layout: Layout, settings: Mapping[str, Any]) -> int:
    """Return pp as NeoX states it: a single stage is 1 with DeepSpeed's pipeline engine, and 0 without."""
    if layout.pp > 1:
        return layout.pp
    keeps_pipeline_engine = settings.get(tables.PP) and layout.zero < 2  # the engine refuses ZeRO-2 and 3
    return 1 if keeps_pipeline_engine else 0


def setting_groups(config: Config, settings: Mapping[str, Any]) -> Groups:
    """Return NeoX's keys for everything but the layout, in groups that are rewritten together.

    `settings` are the user's own. The order of the groups is that of the keys in a new file.
    """
    shape = Shape.of(config)
    groups = _plain_groups(config, shape, settings)
    groups |= deepspeed.engine_groups(config)
    groups["precision"]["precision"] = config.train.precision.replace("bf16", "bfloat16")
    groups |= _model_groups(config, shape)
    groups |= _run_groups(config, settings)
    return groups


def _plain_groups(config: Config, shape: Shape, settings: Mapping[str, Any]) -> Groups:
    """Return a group for each plain key, in the spelling that the user's files have."""
    values = plain_values(config, shape, tables.SETTINGS)
    values["model.kv_heads"] = None if shape.kv_heads == shape.heads else shape.kv_heads
    return {key: {spelled_as(tables.SETTINGS[key], settings): value} for key, value in values.items()}


def _model_groups(config: Config, shape: Shape) -> Groups:
    """Return the groups of keys for the model and its tokenizer."""
    attention_type = "flash" if config.backend.flash_attention else "global"
    earlier_keys = None  # NeoX has one window for all layers, and does not count a query's own key
    if shape.window and not shape.full_attention_layers:
        earlier_keys = shape.window - 1
    return {
        "mlp": {
            "activation": "swiglu" if shape.gated else "gelu",
            "bias_gelu_fusion": shape.activation == "gelu_tanh",
            "intermediate_size": shape.ffn_hidden * GATED_WIDTH_FACTOR if shape.gated else shape.ffn_hidden,
            tables.MLP_BIAS: shape.mlp_bias,
            # The other keys that decide the width are removed.
            "mlp_type": None,
            "mlp_multiple_of": None,
            "expansion_factor": None,
        },
        "experts": {
            tables.EXPERTS: shape.experts or None,
            tables.TOP_K: shape.top_k or None,
            "moe_expert_interval": shape.layers // shape.expert_layers if shape.dense_layers else None,
        },
        "tokenizer": tokenizer_keys(config),
        "norm": {tables.NORM: f"{shape.norm}norm", tables.NORM_EPS[shape.norm].name: shape.norm_eps},
        "positions": {tables.POSITIONS: shape.positions, tables.MAX_POSITIONS: max(shape.max_positions, shape.seq_len)},
        "attention": {"attention_config": [[[attention_type], shape.layers]]},
        "window": {tables.WINDOW: earlier_keys},
        "tying": {tables.UNTIED_EMBEDDINGS: not shape.tied_embeddings},
        "initialisation": _initialisation_keys(shape),
        "vocabulary": {"padded_vocab_size": shape.vocab},
    }


def tokenizer_keys(config: Config) -> dict[str, Any]:
    """Return the keys that name the tokenizer. There are none for the byte tokenizer, which is only our default."""
    vocab_file = tokenizer_for_others(config.data.tokenizer)
    merge_file = config.data.merge_file
    if vocab_file == "bytes":
        return {}
    if merge_file:
        tokenizer_type = "GPT2BPETokenizer"
    elif (file_in_folder := Path(vocab_file, "tokenizer.json")).is_file():
        tokenizer_type = "HFTokenizer"
        vocab_file = str(file_in_folder)
    elif vocab_file.endswith(".json"):
        tokenizer_type = "HFTokenizer"
    else:
        tokenizer_type = "HFGPT2Tokenizer"
    return {"tokenizer_type": tokenizer_type, "vocab_file": vocab_file, "merge_file": merge_file}


def _initialisation_keys(shape: Shape) -> dict[str, Any]:
    """Choose the two methods of initialisation that give the model's standard deviations, or else NeoX's defaults.

    One `init_method_std` serves both methods, so each value that either method could need is tried.
    """
    unscaled_residual_std = shape.residual_std * math.sqrt(2 * shape.layers)  # what `scaled_normal` would need
    for std in (shape.init_std, unscaled_residual_std, shape.residual_std):
        std_of = std_by_init_method(shape.hidden, shape.layers, std)
        methods = [method for method in std_of if math.isclose(std_of[method], shape.init_std)]
        residual_methods = [method for method in std_of if math.isclose(std_of[method], shape.residual_std)]
        if methods and residual_methods:
            return {"init_method_std": std, "init_method": methods[0], "output_layer_init_method": residual_methods[0]}
    return {"init_method_std": shape.init_std, "init_method": "normal", "output_layer_init_method": "scaled_normal"}


def _run_groups(config: Config, settings: Mapping[str, Any]) -> Groups:
    """Return the groups of keys for the data, the optimizer, the logging and the cluster."""
    # A blend is several datasets with weights. NeoX applies `split` only to a single dataset. For a blend, it wants
    # separate paths for training, validation and testing. If the user's files have validation data of their own, those
    # paths stay. Otherwise the training paths fill all three, and validation is switched off.
    paths = config.data.paths
    is_blend = len(paths) > 1
    has_held_out = is_blend and set(settings.get("valid_data_paths") or paths).isdisjoint(paths)
    parts = ["train"] if has_held_out else ["train", "valid", "test"]
    validation = validation_keys(config)
    if is_blend and not has_held_out:
        validation = validation | {"eval_iters": 0}

    optimizer_type = "cpu_adam" if is_offloaded(flatten(settings)) else "Adam"
    wandb_project = config.run.wandb_project
    return {
        "paths": _path_keys(config, parts),
        "optimizer": deepspeed.optimizer_keys(config, optimizer_type, with_weight_decay=False),  # a plain key here
        "schedule": _schedule_keys(config),
        "validation": validation,
        "wandb": {"use_wandb": bool(wandb_project), tables.WANDB["run.wandb_project"].name: wandb_project},
        "milestones": {tables.KEEP_STEPS: config.run.keep_steps or None},
        "cluster": {
            tables.NODES: config.cluster.nodes if config.cluster.nodes > 1 else None,
            tables.DEVICES_PER_NODE: config.cluster.devices_per_node,
            "global_num_gpus": config.num_devices if "global_num_gpus" in settings else None,
        },
    }


def _path_keys(config: Config, parts: list[str]) -> dict[str, Any]:
    """Return the keys for the data: `data_path` for one dataset, or for a blend the paths and weights of each part."""
    data = config.data
    is_blend = len(data.paths) > 1
    keys: dict[str, Any] = {"data_path": data.paths[0] if len(data.paths) == 1 else None}
    for part in parts:
        keys[f"{part}_data_paths"] = data.paths if is_blend else None
    for part in parts:
        keys[f"{part}_data_weights"] = data.weights if is_blend else None
    keys["weight_by_num_documents"] = True if is_blend and not data.weights else None
    return keys


def _schedule_keys(config: Config) -> dict[str, Any]:
    """Return the keys for the learning rate's schedule. A schedule that NeoX lacks is written as cosine."""
    optimizer = config.optimizer
    schedule_steps = optimizer.decay_steps or config.train.steps
    return {
        tables.SCHEDULE: optimizer.schedule if optimizer.schedule in ("constant", "linear") else "cosine",
        tables.DECAY_STEPS.name: optimizer.decay_steps,
        tables.WARMUP_FRACTION: min(1.0, optimizer.warmup_steps / schedule_steps),
    }
