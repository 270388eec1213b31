"""The model families. Each is an entry of `FAMILIES`, to which plug-ins may add."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher

from shardsmith.config.families import (
    deepseek,
    gemma,
    gpt,
    gpt_oss,
    granite,
    llama,
    ministral,
    nemotron,
    olmo,
    phi,
    qwen,
    qwen_hybrid,
)
from shardsmith.config.families.common import Family, ModelType
from shardsmith.registry import Registry

# An export that its own family cannot hold tries the others in this order.
_LINEAGES = (gpt, llama, qwen, deepseek, gpt_oss, gemma, olmo, phi, ministral, granite, qwen_hybrid, nemotron)
FAMILIES = Registry[Family](
    "family", {name: family for lineage in _LINEAGES for name, family in lineage.FAMILIES.items()}
)
_KEYS_PER_NAME = 4  # for the nearest family, an equal name counts as much as so many shared keys
# A pattern for the keys of a config.json that show a hybrid, and how our settings for the nearest mixer begin. The
# first that matches decides. A convolution alone is part of either mixer.
_MIXER_SIGNS = {
    r"mamba|^ssm_|^state_size$": ("mamba_",),
    r"^linear_(attn|attention|conv|key|value|num)|delta_?net": ("delta_",),
    r"^conv_": ("mamba_", "delta_"),
}


def _mixer_prefixes(hf_keys: Collection[str]) -> tuple[str, ...]:
    """Return how our settings begin for the recurrent mixers that a config.json's keys point to, if any."""
    for pattern, prefixes in _MIXER_SIGNS.items():
        if any(re.search(pattern, key) for key in hf_keys):
            return prefixes
    return ()


def _nearest_family(known: Collection[tuple[str, ModelType]], name: str, hf_keys: Collection[str]) -> str:
    """Name the family that is most like an unknown model type. For a hybrid, that is a hybrid."""
    prefixes = _mixer_prefixes(hf_keys)
    hybrids = []
    for family, model_type in known:
        if any(key.startswith(prefixes) for key in model_type.recurrent_keys):
            hybrids.append((family, model_type))
    family, _ = max(hybrids or known, key=lambda found: _likeness(found[1], name, hf_keys))
    return family


def _likeness(model_type: ModelType, name: str, hf_keys: Collection[str]) -> float:
    """Score how near a model type is to an unknown one, by the keys that their files share, and by their names."""
    known_keys = {hf_name for hf_name, _ in (model_type.keys | model_type.recurrent_keys).values()}
    shared_keys = len(known_keys.intersection(hf_keys))
    other_keys = len(known_keys) - shared_keys
    same_name = SequenceMatcher(a=name, b=model_type.name).ratio()  # from 0 to 1
    return shared_keys - other_keys / 3 + _KEYS_PER_NAME * same_name**2


def find_model_type(name: str, hf_keys: Collection[str] = ()) -> tuple[str, ModelType]:
    """Look up a config.json's `model_type`. Return the name of its family, and how its files hold that family.

    `hf_keys` are the keys of that file. They help to name the nearest family, if none has this type.
    """
    known = {}
    for family_name, family in FAMILIES.items():
        for model_type in family.model_types:
            known[model_type.name] = family_name, model_type
    if name not in known:
        nearest_family = _nearest_family(known.values(), name, hf_keys)
        raise ValueError(
            f"its model_type is {name!r}, which no family reads. The nearest is model.family={nearest_family}. "
            f"A plug-in can add a family and its parts: see docs/plugins.md. We read {', '.join(known)}"
        )
    return known[name]
