"""Simple questions about a job's flags, which the rest of the package asks.

Throughout the package, `job_flags` are the flags that the user gave, parsed and under `snake_case` names.

For example, `--num-layers 32 --swiglu` is `{"num_layers": "32", "swiglu": True}`. A value is still text, and a flag
with several values has a list.
"""

import re
from collections.abc import Mapping
from typing import Any

from shardsmith.trainers.common.keys import Keys

Flags = Mapping[str, Any]

BATCH_SCHEDULE = "step_batch_size_schedule"
FSDP_FLAGS = ("use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2")
_STAGE_OF_STRATEGY = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}


def as_keys(flags: Flags) -> Keys:
    """Wrap flags for reading by type. Errors name `backend.args` as their origin."""
    return Keys(flags, "backend.args", as_flags=True)


def whole_number(flags: Flags, name: str, default: int = 0) -> int:
    """Return a flag's value if that is a whole number, and otherwise the default."""
    value = str(flags.get(name))
    return int(value) if value.isdecimal() else default


def fsdp_stage(flags: Flags) -> int | None:
    """Return the ZeRO stage that the job's FSDP, Megatron's or PyTorch's, amounts to. It is None without FSDP."""
    if "use_torch_fsdp2" in flags:
        return 2 if "torch_fsdp2_no_reshard_after_forward" in flags else 3
    if flags.keys() & FSDP_FLAGS:
        return _STAGE_OF_STRATEGY.get(str(flags.get("data_parallel_sharding_strategy")), 3)
    return None


def scheduled_batches(flags: Flags) -> list[int]:
    """List the global batches in a flag such as `--step-batch-size-schedule "0:768 250B:1536"`."""
    return [int(size) for size in re.findall(r":(\d{1,9})", str(flags.get(BATCH_SCHEDULE)))]


def uses_muon(flags: Flags) -> bool:
    """Tell whether the job's optimizer is any of Megatron's forms of Muon."""
    return str(flags.get("optimizer")).endswith("muon")


def uses_flash_attention(flags: Flags) -> bool:
    """Tell whether the job asks for any version of FlashAttention."""
    return any(name.startswith("use_flash_attn") for name in flags)


def has_unfused_attention(flags: Flags) -> bool:
    """Tell whether the job chooses an attention that saves its probabilities for the backward pass."""
    return flags.get("transformer_impl") == "local" or flags.get("attention_backend") == "unfused"
