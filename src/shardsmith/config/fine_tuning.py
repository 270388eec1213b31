"""Recognises the settings of the kinds of fine-tuning that Shardsmith leaves to other tools, and says where to go."""

import difflib
import re

LEFT_TO_OTHERS = (
    "Shardsmith trains all of a model's weights on the next token, and has no LoRA, preference tuning or "
    "reinforcement learning. For those, run `shardsmith export`, and use PEFT or TRL on its folder."
)
ADAPTER_FILE = "adapter_config.json"  # by which a folder of PEFT's is known
ONLY_AN_ADAPTER = (
    "holds only a PEFT adapter. To train on from it, merge it into its base model with PEFT's merge_and_unload(), and "
    f"name the result. {LEFT_TO_OTHERS}"
)

_ADAPTER_WORDS = {"lora", "qlora", "rslora", "adalora", "loraplus", "dora", "peft", "adapter", "adapters"}
_PREFERENCE_WORDS = {"dpo", "kto", "orpo", "simpo", "cpo", "preference"}
_REINFORCEMENT_WORDS = {"rlhf", "ppo", "grpo", "rloo", "reward", "rewards"}
_LATENT_RANKS = ("kv_lora_rank", "q_lora_rank")  # ours, which size latent attention
_TYPO_LIKENESS = 0.85  # difflib's ratio, from 0 to 1


def _means_latent_rank(name: str) -> bool:
    """Tell whether a name is one of `_LATENT_RANKS`, or a typo of one."""
    if name.startswith("lora"):
        return False
    is_alike = difflib.get_close_matches(name, _LATENT_RANKS, cutoff=_TYPO_LIKENESS)
    return bool(is_alike) or name.startswith(("kv_lora", "q_lora"))


def is_of_fine_tuning(key: str) -> bool:
    """Tell whether an unknown dotted key asks for LoRA, preference tuning or reinforcement learning."""
    for name in key.lower().replace("-", "_").split("."):
        words = set(re.findall("[a-z]+", name))
        if words & (_ADAPTER_WORDS | _PREFERENCE_WORDS | _REINFORCEMENT_WORDS) and not _means_latent_rank(name):
            return True
    return False
