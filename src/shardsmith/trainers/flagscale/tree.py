"""Composes a Hydra tree from its `defaults:` and overrides, and resolves its references, without Hydra."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardsmith.config.documents import MAX_DEPTH, Document, nest, read_document, with_changes
from shardsmith.config.native import COMMAND_LINE, Override
from shardsmith.config.references import check_references
from shardsmith.config.values import flatten
from shardsmith.errors import InputError, first_line
from shardsmith.trainers.common.keys import Unresolved, tidy

_MAX_FILES = 100
_MARKER = re.compile(r"\$\{(?!python_stdlib:)[\w.]*(:\s*\?*|\?+)\}|^(<[^<>]*>|[xX]{3,}|\?\?+)$")
_UNSET = "<not set>"


class Tree(NamedTuple):
    values: dict[str, Any]  # as written, with references and markers
    origins: dict[str, str]  # by dotted path
    origin: str  # the entry file

    def origin_of(self, path: str) -> str:
        return self.origins.get(path, self.origin)


def is_flagscale(values: dict[str, Any]) -> bool:
    train = values.get("train")
    has_groups = isinstance(train, dict) and any(isinstance(train.get(name), dict) for name in ("system", "model"))
    has_sections = any(isinstance(values.get(name), dict) for name in ("experiment", "system", "auto_tuner"))
    # Every config for Hydra has `defaults`. FlagScale's bring in a `train` group, or another of its entry files.
    defaults = values.get("defaults")
    groups = [name for one in defaults if isinstance(one, dict) for name in one] if isinstance(defaults, list) else []
    has_its_defaults = "defaults" in values and (not groups or any("train" in name.split() for name in groups))
    return has_groups or has_sections or has_its_defaults


def deep_merge(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {name: deep_merge(under.get(name), value) for name, value in over.items()}


def _parts(
    document: Document, package: str, choices: dict[str, Any], seen: list[str]
) -> list[tuple[str, dict[str, Any]]]:
    """Each file's values under its package, in the order in which they merge. Takes from `choices` what it uses."""
    seen.append(document.origin)
    if len(seen) > _MAX_FILES or seen.count(document.origin) > MAX_DEPTH:
        raise InputError(
            f"{document.origin}: `defaults` goes round in a cycle, or past the limit of {_MAX_FILES} files."
        )
    document.refuse_repeats()
    body = {name: value for name, value in document.values.items() if name != "defaults"}
    if not isinstance(items := document.values.get("defaults") or [], list):
        raise InputError(f"{document.origin}: defaults should be a list, with items such as `- train: 7b`.")
    parts = []
    for item in items if "_self_" in items else [*items, "_self_"]:
        if item == "_self_":
            parts.append((document.origin, nest({package: body}) if package else body))
            continue
        group, name = next(iter(item.items())) if isinstance(item, dict) and item else ("", item)
        group = group.removeprefix("override ").removeprefix("optional ")
        for choice in chosen if isinstance(chosen := choices.pop(group, name), list) else [chosen]:
            if choice is None or group.startswith("hydra"):
                continue
            path = Path(document.origin).parent / group / (re.sub(r"\.ya?ml$", "", str(choice)) + ".yaml")
            if not path.is_file():
                others = ", ".join(sorted(other.stem for other in path.parent.glob("*.yaml"))) or "none"
                raise InputError(
                    f"{document.origin}: its defaults need {path}, which is not there. Beside it: {others}."
                )
            inner = ".".join(filter(None, [package, group.replace("/", ".")]))
            parts += _parts(read_document(path), inner, {}, seen)
    return parts


def compose(documents: Sequence[Document], overrides: Sequence[Override]) -> Tree:
    choices = {one.key: one.value for one in overrides if "." not in one.key and one.sign != "~"}
    offered, values, origins = set(choices), {}, {}  # type: ignore[var-annotated]
    for document in documents:
        earlier = flatten(values)
        for origin, part in _parts(document, "train" * ("system" in document.values), choices, []):
            for path, value in flatten(part).items():
                if earlier.get(path, value) != value:
                    raise InputError(f"{path} is set differently in {origins[path]} and in {origin}. Remove one.")
                origins[path] = origin
            values = deep_merge(values, part)
    for sign, key, value in overrides:
        if key not in offered - choices.keys():
            values = with_changes(values, {key: None if sign == "~" else value}, keeps_none=sign != "~")
            origins |= dict.fromkeys(flatten({key: value}), COMMAND_LINE)
    return Tree(values, origins, documents[0].origin)


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _marked(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_marked(item) for item in value]
    return _UNSET if isinstance(value, str) and _MARKER.search(value) else value


def _resolved(node: Any, key: Any) -> Any:
    try:
        value = node[key]
    except OmegaConfBaseException as error:
        return Unresolved(first_line(error))
    if OmegaConf.is_dict(value):
        return {name: _resolved(value, name) for name in value}
    if OmegaConf.is_list(value):
        items = [_resolved(value, index) for index in range(len(value))]
        unresolved = [item for item in items if isinstance(item, Unresolved)]
        return unresolved[0] if unresolved else None if None in items else items
    return None if isinstance(value, str) and _UNSET in value else value


def resolve(tree: Tree) -> dict[str, Any]:
    """A fill-me-in marker, and whatever refers to one, is None. A reference that leads nowhere is `Unresolved`."""
    values = _marked({name: value for name, value in tree.values.items() if name != "hydra"})
    check_references(values, tree.origin_of)
    try:
        root = OmegaConf.create(values)
    except OmegaConfBaseException as error:
        key = str(error.full_key)
        raise InputError(f"{tree.origin_of(key)}: {key} cannot be read: {first_line(error)}") from None
    return tidy({name: _resolved(root, name) for name in values})


def leaf_paths(values: dict[str, Any]) -> list[str]:
    """Of the flags, in the order in which they count."""
    train = values.get("train") if isinstance(values.get("train"), dict) else {}
    assert train is not None
    groups = {name: train[name] for name in ("system", "model", "data") if isinstance(train.get(name), dict)}
    return [path for path, value in flatten(groups, "train.").items() if value != {}]
