"""Composes a Hydra tree from its `defaults:` and overrides, and resolves its references, without Hydra.

A file's `defaults:` list brings in other files. The item `- train: 7b` reads `train/7b.yaml` and puts its values under
`train`. There `train` is a group: a folder of alternatives, of which the override `train=70b` chooses another. A
reference is a value such as `${experiment.exp_dir}`, which stands for that of another key.
"""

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
from shardsmith.trainers.common.keys import Unresolved, normal, tidy

_MAX_FILES = 100
# What FlagScale's examples have where the user is to fill in a value, such as `${data_path:??}`, `<xxx>` or `???`.
_PLACEHOLDER = re.compile(r"\$\{(?!python_stdlib:)[\w.]*(:\s*\?*|\?+)\}|^(<[^<>]*>|[xX]{3,}|\?\?+)$")
_UNSET = "<not set>"  # stands for a placeholder while references are resolved


class Tree(NamedTuple):
    """The merged values of a Hydra config's files and overrides, and where each came from."""

    values: dict[str, Any]  # as written, with references and placeholders
    origins: dict[str, str]  # by dotted path
    origin: str  # the entry file

    def origin_of(self, path: str) -> str:
        """Return the file that sets a dotted path, or else the entry file."""
        return self.origins.get(path, self.origin)


class _Part(NamedTuple):
    """One file's values, nested under the place in the tree where they belong."""

    origin: str
    values: dict[str, Any]


def is_flagscale(values: dict[str, Any]) -> bool:
    """Tell whether a YAML file's values are those of one of FlagScale's files."""
    train = values.get("train")
    has_groups = isinstance(train, dict) and any(isinstance(train.get(name), dict) for name in ("system", "model"))
    has_sections = any(isinstance(values.get(name), dict) for name in ("experiment", "system", "auto_tuner"))
    has_flagscale_defaults = "defaults" in values and _are_flagscale_defaults(values["defaults"])
    return has_groups or has_sections or has_flagscale_defaults


def _are_flagscale_defaults(defaults: Any) -> bool:
    """Tell FlagScale's `defaults` from another Hydra config's: they bring in a `train` group, or only entry files."""
    if not isinstance(defaults, list):
        return True
    groups = [group for item in defaults if isinstance(item, dict) for group in item]
    return not groups or any("train" in group.split() for group in groups)


def _deep_merge(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {name: _deep_merge(under.get(name), value) for name, value in over.items()}


def _parts(document: Document, package: str, choices: dict[str, Any], seen: list[str]) -> list[_Part]:
    """List a file and those that its `defaults` bring in, in the order in which they merge.

    `package` is the dotted path under which the file's values go. `choices` are the files that the command line chooses
    for groups, and those that are used are removed. `seen` gathers the files that have been read.
    """
    seen.append(document.origin)
    if len(seen) > _MAX_FILES or seen.count(document.origin) > MAX_DEPTH:
        raise InputError(
            f"{document.origin}: `defaults` goes round in a cycle, or past the limit of {_MAX_FILES} files."
        )
    document.refuse_repeats()
    body = {name: value for name, value in document.values.items() if name != "defaults"}
    parts = []
    for item in _defaults_of(document):
        if item == "_self_":
            parts.append(_Part(origin=document.origin, values=nest({package: body}) if package else body))
            continue
        group, names = _chosen_files(item, choices)
        inner_package = ".".join(filter(None, [package, group.replace("/", ".")]))
        for name in names:
            parts += _parts(_read_group_file(document, group, name), inner_package, {}, seen)
    return parts


def _defaults_of(document: Document) -> list[Any]:
    """Return a file's `defaults`, in which `_self_` stands for its own values and comes last unless it is listed."""
    items = document.values.get("defaults") or []
    if not isinstance(items, list):
        raise InputError(f"{document.origin}: defaults should be a list, with items such as `- train: 7b`.")
    return items if "_self_" in items else [*items, "_self_"]


def _chosen_files(item: Any, choices: dict[str, Any]) -> tuple[str, list[str]]:
    """Return the group of an item of `defaults`, and the names of the files to read for it. A bare name has none."""
    group = ""
    default = item
    if isinstance(item, dict) and item:
        group, default = next(iter(item.items()))
    group = group.removeprefix("override ").removeprefix("optional ")
    chosen = choices.pop(group, default)
    if group.startswith("hydra"):  # Hydra's own settings
        return group, []
    names = chosen if isinstance(chosen, list) else [chosen]
    return group, [str(name) for name in names if name is not None]


def _read_group_file(document: Document, group: str, name: str) -> Document:
    """Read a file that a document's `defaults` name, from the group's folder beside that document."""
    path = Path(document.origin).parent / group / (re.sub(r"\.ya?ml$", "", name) + ".yaml")
    if not path.is_file():
        others = ", ".join(sorted(other.stem for other in path.parent.glob("*.yaml"))) or "none"
        raise InputError(f"{document.origin}: its defaults need {path}, which is not there. Beside it: {others}.")
    return read_document(path)


def compose(documents: Sequence[Document], overrides: Sequence[Override]) -> Tree:
    """Merge the documents, the files that they bring in, and the overrides. The documents must not disagree."""
    # An override without a dot chooses a group's file, if there is such a group, and otherwise sets a value.
    choices = {key: value for sign, key, value in overrides if "." not in key and sign != "~"}
    possible_groups = set(choices)
    values, origins = _merge(documents, choices)
    chosen_groups = possible_groups - choices.keys()
    for sign, key, value in overrides:
        if key in chosen_groups:
            continue
        removes = sign == "~"
        values = with_changes(values, {key: None if removes else value}, keeps_none=not removes)
        origins |= dict.fromkeys(flatten({key: value}), COMMAND_LINE)
    return Tree(values=values, origins=origins, origin=documents[0].origin)


def _merge(documents: Sequence[Document], choices: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the merged values of all files, and the origin of each dotted path. Used `choices` are removed."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for document in documents:
        earlier = flatten(values)
        package = "train" if "system" in document.values else ""  # a file of the group `train` may be given alone
        for part in _parts(document, package, choices, []):
            for path, value in flatten(part.values).items():
                if earlier.get(path, value) != value:
                    raise InputError(f"{path} is set differently in {origins[path]} and in {part.origin}. Remove one.")
                origins[path] = part.origin
            values = _deep_merge(values, part.values)
    return values, origins


def _with_placeholders_unset(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_placeholders_unset(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_placeholders_unset(item) for item in value]
    return _UNSET if isinstance(value, str) and _PLACEHOLDER.search(value) else value


def _resolved(node: Any, key: Any) -> Any:
    """Return an OmegaConf node's child as plain values. A list is unresolved or unset if any of its items is."""
    try:
        value = node[key]
    except OmegaConfBaseException as error:
        return Unresolved(first_line(error))
    if OmegaConf.is_dict(value):
        return {name: _resolved(value, name) for name in value}
    if OmegaConf.is_list(value):
        items = [_resolved(value, index) for index in range(len(value))]
        for item in items:
            if isinstance(item, Unresolved):
                return item
        return None if None in items else items
    return None if isinstance(value, str) and _UNSET in value else value


def resolve(tree: Tree) -> dict[str, Any]:
    """Return the tree's values with its references worked out.

    A placeholder, and whatever refers to one, is None. A reference that leads nowhere is `Unresolved`.
    """
    values = _with_placeholders_unset({name: value for name, value in tree.values.items() if name != "hydra"})
    check_references(values, tree.origin_of)
    try:
        root = OmegaConf.create(values)
    except OmegaConfBaseException as error:
        key = str(error.full_key)
        raise InputError(f"{tree.origin_of(key)}: {key} cannot be read: {first_line(error)}") from None
    return tidy({name: _resolved(root, name) for name in values})


def leaf_paths(values: dict[str, Any]) -> list[str]:
    """List the dotted paths of the leaves that become Megatron's flags. Of two with one name, the last wins."""
    train = values.get("train")
    if not isinstance(train, dict):
        return []
    groups = {name: train[name] for name in ("system", "model", "data") if isinstance(train.get(name), dict)}
    return [path for path, value in flatten(groups, "train.").items() if value != {}]


def flag_of(path: str) -> str:
    """Return the name of the flag that a leaf stands for, which is the last part of its path."""
    return normal(path.rpartition(".")[2])
