"""The model families. Each is an entry of `FAMILIES`, to which plug-ins may add."""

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
        nearest_family, _ = max(known.values(), key=lambda found: _likeness(found[1], name, hf_keys))
        raise ValueError(
            f"its model_type is {name!r}, which no family reads. The nearest is model.family={nearest_family}. "
            f"A plug-in can add a family and its parts: see docs/plugins.md. We read {', '.join(known)}"
        )
    return known[name]
