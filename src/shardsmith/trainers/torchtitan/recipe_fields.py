"""Translates between the fields of a recipe of torchtitan 0.4 and the keys of 0.2, by which this package goes.

A recipe counts its batches in tokens, and the keys count sequences of `training.max_context_length`.
"""

import math
from collections.abc import Mapping
from typing import Any

from shardsmith.errors import InputError
from shardsmith.trainers.torchtitan import tables

REMAT = "activation_remat"  # its value is the name of a policy's class, or None
_CONTEXT = "training.max_context_length"
_MICRO_TOKENS = "training.num_tokens_per_microbatch_per_dp_rank"
_STEP_TOKENS = "training.num_tokens_per_train_step"
_MICRO_BATCHES = "parallelism.num_pp_microbatches"
_DOCUMENTS = "dataloader.max_num_documents"  # in one micro batch
_OPTIMIZERS = "optim.optimizer.optimizers."
_MOMENTS = _OPTIMIZERS + "0.moment_dtype"
_PP = tables.DEGREES["layout.pp"].name
_SEQ_LEN = tables.SETTINGS["data.seq_len"].name

# The start of a key, and the start that replaces it in a recipe. The first that fits counts.
_RENAMED = {
    tables.HF_ASSETS: "hf_assets_path",
    tables.DATASET: "dataloader.dataset",
    tables.MAX_NORM: "optim.max_norm",
    tables.STAGE_MODULES: "parallelism.pipeline_parallel_module_fqns_per_model_part",
    _SEQ_LEN: _CONTEXT,
    "job.dump_folder": "dump_folder",
    "job.save_config_file": "debug.save_config_file",
    "comm.mode": "comm.backend",
    "checkpoint.create_seed_checkpoint": "create_seed_checkpoint",
    "checkpoint.": "checkpointer.",
    "profiling.": "profiler.",
    "validation.": "validator.",
    "lr_scheduler.": "optim.lr_scheduler.",
    **{f"optimizer.{name}": f"{_OPTIMIZERS}0.{name}" for name in ("name", "lr", "eps", "weight_decay", "betas")},
    "optimizer.param_groups.": _OPTIMIZERS,
}
_OLD_PREFIXES = {new: old for old, new in _RENAMED.items()}
# The switches that a recipe states by having a section or not.
_SECTION_OF_SWITCH = {tables.SAVES: "checkpointer", "validation.enable": "validator"}
_POLICY_OF_MODE = {"none": None, "selective": "DefaultActivationRematConfig", "full": "FullActivationRematConfig"}
_BATCH_KEYS = (tables.GLOBAL_BATCH, tables.LOCAL_BATCH, tables.PIPELINE_BATCH)
# What a recipe builds other parts from, so that changing the one field would not do. Each has its native name.
_BUILT_IN = {
    _SEQ_LEN: "data.seq_len",
    tables.DATASET: "data.paths",
    tables.DATASET_PATH: "data.paths",
    tables.COMPILE: "train.compile",
    tables.SAVES: "run.save_every",
}


def as_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that say the same as a recipe's dotted fields."""
    converted = (REMAT, _MICRO_TOKENS, _STEP_TOKENS, _MICRO_BATCHES)
    keys = {tables.renamed(name, _OLD_PREFIXES): value for name, value in fields.items() if name not in converted}
    for switch, section in _SECTION_OF_SWITCH.items():
        keys[switch] = any(name.startswith(f"{section}.") for name in fields)
    mode_of_policy = {policy: mode for mode, policy in _POLICY_OF_MODE.items()}
    keys[tables.RECOMPUTE] = mode_of_policy.get(fields.get(REMAT), "memory_budget")  # as for regions of its own
    keys[tables.RECOMPUTE_OPTION] = "op"
    keys[tables.ADAM_KERNEL] = tables.BF16_MOMENTS if fields.get(_MOMENTS) == "bfloat16" else "fused"

    micro_batch = _sequences(fields, _MICRO_TOKENS)
    keys[tables.PIPELINE_BATCH] = micro_batch
    keys[tables.LOCAL_BATCH] = micro_batch * fields[_MICRO_BATCHES] if fields[_PP] > 1 else micro_batch
    if fields[_STEP_TOKENS] != tables.DERIVED:
        keys[tables.GLOBAL_BATCH] = _sequences(fields, _STEP_TOKENS)
    return keys


def _sequences(fields: Mapping[str, Any], name: str) -> int:
    """Return how many sequences a field's tokens make. Refuse a part of one, which no layout can say."""
    sequences, left_over = divmod(fields[name], fields[_CONTEXT])
    if left_over:
        raise InputError(
            f"The recipe's {name} = {fields[name]} should be a multiple of {_CONTEXT} = {fields[_CONTEXT]}, "
            "since Shardsmith counts batches in whole sequences. Change one of them in the recipe."
        )
    return int(sequences)


def changed_fields(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the new values for those of a recipe's dotted fields that these changes of keys reach."""
    keys = as_keys(fields) | dict(changes)
    wanted = _batch_fields(fields, keys)
    for key, value in changes.items():
        if key in _SECTION_OF_SWITCH and not value:
            wanted[_SECTION_OF_SWITCH[key]] = None
        elif key in _BUILT_IN:
            raise InputError(f"{_BUILT_IN[key]} cannot be told to torchtitan 0.4 for this job. Set it in the recipe.")
        elif key == tables.RECOMPUTE:
            wanted[REMAT] = _POLICY_OF_MODE[value]
        elif key == tables.ADAM_KERNEL:
            wanted[_MOMENTS] = "bfloat16" if value == tables.BF16_MOMENTS else "parameter"
        elif key not in _BATCH_KEYS:
            wanted[tables.renamed(key, _RENAMED)] = value
    absent = tuple(f"{section}." for switch, section in _SECTION_OF_SWITCH.items() if not keys[switch])
    return {name: value for name, value in wanted.items() if not name.startswith(absent)}


def _batch_fields(fields: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that must change for a recipe to run the batches that these keys give.

    A micro batch that has reached its number of documents is filled with padding. So that number follows the micro
    batch's size, or a larger one would learn from fewer tokens, and only look faster.
    """
    is_pipelined = keys[_PP] > 1
    micro_batch = keys[tables.PIPELINE_BATCH if is_pipelined else tables.LOCAL_BATCH]
    batch = {_MICRO_TOKENS: micro_batch * fields[_CONTEXT]}
    if tables.GLOBAL_BATCH in keys:
        batch[_STEP_TOKENS] = keys[tables.GLOBAL_BATCH] * fields[_CONTEXT]
    if is_pipelined:
        batch[_MICRO_BATCHES] = keys[tables.LOCAL_BATCH] // micro_batch
    if _DOCUMENTS in fields:
        batch[_DOCUMENTS] = math.ceil(fields[_DOCUMENTS] * batch[_MICRO_TOKENS] / fields[_MICRO_TOKENS])
    return {name: value for name, value in batch.items() if value != fields[name]}
