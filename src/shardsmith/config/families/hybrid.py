"""What the files of hybrids share. A hybrid has recurrent layers besides those with attention."""

import math
from collections.abc import Mapping, Sequence

from shardsmith.config.families.common import CannotSayError, Json
from shardsmith.config.layer_types import LayerType

# A recurrent mixer's norm and attention's are one module in the files.
MIXER_NORM = "attention_norm | mixer_norm"


def mamba_tensors(module: str) -> dict[str, str]:
    """Return the names of Mamba-2's tensors, for files that call the mixer `module`."""
    return {
        f"{module}.in_proj": "mixer.gate mixer.value mixer.key mixer.query mixer.step",
        f"{module}.conv1d": "mixer.value_conv mixer.key_conv mixer.query_conv",
        f"{module}.dt_bias": "mixer.step_bias",
        f"{module}.A_log": "mixer.log_rate",
        f"{module}.D": "mixer.skip",
        f"{module}.norm": "mixer.norm",
        f"{module}.out_proj": "mixer.out",
    }


def read_layer_types(hf_types: Sequence[str], ours: Mapping[str, str], layers: int) -> list[str]:
    """Translate a file's type of each layer by the table `ours`. Where a pattern repeats, return it only once."""
    if unknown := set(hf_types) - ours.keys():
        raise ValueError(f"our model lacks its {min(unknown)} layers")
    if len(hf_types) != layers:
        raise ValueError(f"it gives the types of {len(hf_types)} layers, and num_hidden_layers is {layers}")
    layer_types = [ours[hf_type] for hf_type in hf_types]
    for period in range(1, layers // 2 + 1):
        if layer_types[period:] == layer_types[:-period]:
            return layer_types[:period]
    return layer_types


def write_layer_types(shape: Json, ours: Mapping[str, str]) -> list[str]:
    """Return a file's type of each layer, by the table that `read_layer_types` takes. Of two names, the first wins."""
    hf_names: dict[str, str] = {}
    for hf_name, entry in ours.items():
        hf_names.setdefault(str(LayerType.parse(entry)), hf_name)
    layer_types = shape["layer_types"] or [str(LayerType())] * shape["layers"]
    if unknown := set(layer_types) - hf_names.keys():
        raise CannotSayError(f"{min(unknown)} in model.layer_types")
    return [hf_names[entry] for entry in layer_types]


def require_silu(hf_config: Json, name: str) -> None:
    """Refuse another activation than SiLU under a key that decides a recurrent mixer's."""
    if hf_config.get(name) not in (None, "silu", "swish"):
        raise ValueError(f"it sets {name} to {hf_config[name]}, and our recurrent layers have only silu")


def require_unlimited_steps(hf_config: Json) -> None:
    """Refuse a file that clamps Mamba-2's steps."""
    lowest, highest = hf_config.get("time_step_limit") or (0, math.inf)
    if isinstance(highest, dict):  # JSON has no infinity, so transformers writes {"__float__": "Infinity"}
        highest = highest["__float__"]
    if lowest > 0 or float(highest) < math.inf:
        raise ValueError("it sets time_step_limit, which our model lacks")


def require_shared_expert(shape: Json) -> None:
    """Refuse to write experts without a shared one, for a model type that always has it."""
    if shape["experts"] and not shape["shared_ffn_hidden"]:
        raise CannotSayError("model.shared_experts = 0")
