"""Tools whose files and commands Shardsmith does not read, so that it can say whose they are."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardsmith.errors import InputError

_FILES_READ = "It reads its own YAML, and the configs of Megatron, FlagScale, GPT-NeoX, DeepSpeed and torchtitan."
_COMMANDS_READ = (
    "It reads the launch lines of Megatron and torchtitan, and after `--` those of transformers' Trainer. To tune a "
    "script that takes a DeepSpeed JSON, see `shardsmith deepspeed`, and for any other program, backend.kind=command."
)
# A file is a tool's if it has all the top-level keys of one of these sets.
_TOP_LEVEL_KEYS = {
    "nanotron": [{"general", "tokens"}, {"parallelism", "tokens"}, {"general", "parallelism"}],
    "Axolotl": [{"base_model", "datasets"}, {"base_model", "sequence_len"}, {"base_model", "pretraining_dataset"}],
    "LLaMA-Factory": [{"model_name_or_path", "finetuning_type"}, {"model_name_or_path", "stage"}],
    "transformers' Trainer": [{"per_device_train_batch_size"}, {"model_name_or_path", "output_dir"}],
    "NeMo": [{"trainer", "exp_manager"}],
    "torchtune": [{"checkpointer", "model"}],
    "LLM Foundry": [{"train_loader", "max_duration"}],
    "OLMo": [{"global_train_batch_size", "save_folder"}],
    "LitGPT": [{"model_name", "out_dir"}],
    "verl": [{"actor_rollout_ref"}],
    "accelerate": [{"compute_environment", "distributed_type"}],
    "Kubernetes": [{"apiVersion", "kind"}],
}
# A command is a tool's if it has these words. ms-swift's `megatron` takes flags that resemble Megatron's.
_COMMAND_WORDS = {
    "ms-swift": r"(swift|megatron) (sft|pt|rlhf)|swift[./]cli[./]\S+",
    "Axolotl": r"axolotl (train|preprocess)|axolotl[./]cli[./]\S+",
    "LLaMA-Factory": r"(llamafactory-cli|lmf) train",
    "torchtune": r"tune run",
    "LitGPT": r"litgpt (pretrain|finetune\w*)",
    "TRL": r"trl (dpo|grpo|kto)",
    "transformers' Trainer": r"--per[-_]device[-_]train[-_]batch[-_]size(=\S+)?",
}


def unknown_file(origin: str, tool: str = "another tool") -> InputError:
    """Return the error for a config of another tool's."""
    return InputError(f"{origin} looks like a config for {tool}, which Shardsmith does not read. {_FILES_READ}")


def refuse_tools_file(values: Mapping[str, Any], origin: str) -> None:
    """Refuse a file that has the keys of a tool that Shardsmith does not read."""
    if values.keys() >= {"model_type", "architectures"}:
        raise InputError(f"{origin} is a Hugging Face model's config. Name its folder in model.from_hf.")
    for tool, key_sets in _TOP_LEVEL_KEYS.items():
        if any(values.keys() >= keys for keys in key_sets):
            raise unknown_file(origin, tool)


def unknown_command(origin: str, program: str) -> InputError:
    """Return the error for a command that starts another trainer than those that Shardsmith reads."""
    return InputError(f"{origin} starts {program}, whose flags Shardsmith does not know. {_COMMANDS_READ}")


def refuse_tool_in(lines: Iterable[str], origin: str, is_trainers_line: bool = False) -> None:
    """Refuse a command or a script that starts a tool that Shardsmith does not read.

    With `is_trainers_line`, the line can be read as transformers' Trainer's, so only other tools are refused.
    """
    text = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
    for tool, words in _COMMAND_WORDS.items():
        if is_trainers_line and tool == "transformers' Trainer":
            continue
        if re.search(rf"(?<![^\s/])({words})(?!\S)", text):
            raise unknown_command(origin, tool)
