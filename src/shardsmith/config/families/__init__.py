"""The model families. Each is an entry of `FAMILIES`, to which plug-ins may add."""

from shardsmith.config.families import deepseek, gemma, gpt, gpt_oss, llama, olmo, qwen
from shardsmith.config.families.common import Family, ModelType
from shardsmith.registry import Registry

_LINEAGES = (gpt, llama, qwen, deepseek, gpt_oss, gemma, olmo)
FAMILIES = Registry[Family](
    "family", {name: family for lineage in _LINEAGES for name, family in lineage.FAMILIES.items()}
)


def find_model_type(name: str) -> tuple[str, ModelType]:
    """Look up a config.json's `model_type`. Return the name of its family, and how its files hold that family."""
    known = {}
    for family_name, family in FAMILIES.items():
        for model_type in family.model_types:
            known[model_type.name] = family_name, model_type
    if name not in known:
        raise ValueError(f"its model_type is {name!r}, and we read {', '.join(known)}")
    return known[name]
