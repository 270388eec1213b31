"""What makes a run the same run. A checkpoint stores it, and a resume compares it."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.effects import LEARNING, keys_with
from shardsmith.config.settings import Config
from shardsmith.config.validation import default_of
from shardsmith.errors import InputError

Identity = dict[str, dict[str, Any]]

WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_SAMPLED_BLOCKS, _BLOCK_BYTES = 16, 2**16


def known_by_content(name: str | None, patterns: tuple[str, ...]) -> dict[str, Any] | None:
    """A name on the hub, or a file or folder that may move. Of a large file, only some blocks are read."""
    if name is None:
        return None
    path, digest = Path(name), hashlib.sha256()
    files = [path] if path.is_file() else next(filter(None, (sorted(path.glob(one)) for one in patterns)), [])
    for file in files:
        with file.open("rb") as content:
            for start in range(0, size := file.stat().st_size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
                content.seek(start)
                digest.update(content.read(_BLOCK_BYTES))
    return {"name": name, "digest": digest.hexdigest()[:16] if files else None}


def identify(config: Config) -> Identity:
    """`model` must never change; `recipe` may, when the user says so; `kept` is only for the next start."""
    model = {f"model.{key}": value for key, value in Shape.of(config).plain().items()}
    model["model.from_hf"] = known_by_content(config.model.pretrained, WEIGHT_FILES)
    if config.model.positions != "learned":
        del model["model.max_positions"]
    if (model["model.window"] or 0) >= config.data.seq_len:
        model["model.window"] = None
    del model["model.seq_len"]
    recipe = {}
    for key in keys_with(LEARNING, Config):
        recipe[key] = model.pop(key) if key in model else config.value(key)
    recipe["data.tokenizer"] = known_by_content(config.data.tokenizer, TOKENIZER_FILES)
    recipe["data.bos"] = bool(config.data.bos)
    kept = {
        "data.formats": config.data.formats,
        "data.rebuild_tokenizer": bool(config.data.rebuild_tokenizer),
        "unchecked": sorted(config.data._unchecked),
    }
    return json.loads(json.dumps({"model": model, "recipe": recipe, "kept": kept}))


def has_same_tokenizer(saved: Identity, config: Config) -> bool:
    return _is_same(saved["recipe"]["data.tokenizer"], known_by_content(config.data.tokenizer, TOKENIZER_FILES))


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and "digest" in value


def _is_same(old: Any, new: Any) -> bool:
    if not _is_named(old) or not _is_named(new):
        return bool(old == new)
    if old["digest"] and new["digest"]:
        return bool(old["digest"] == new["digest"])
    shorter, longer = sorted((Path(one["name"]).parts for one in (old, new)), key=len)
    return longer[len(longer) - len(shorter) :] == shorter


def _differences(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A key that came after the checkpoint had its default then."""
    defaults, found = {f"model.{key}": value for key, value in Shape.defaults().items()}, {}
    for key, new in now.items():
        if not _is_same(old := saved[key] if key in saved else defaults.get(key, default_of(key)), new):
            old, new = (one["name"] if _is_named(one) else one for one in (old, new))
            found[key] = f"{old} in the checkpoint, {new} now" if old != new else f"the files of {new} have changed"
    return found


def _listed(differences: dict[str, str]) -> list[str]:
    return [f"  {key}: {difference}" for key, difference in differences.items()]


def check_model(saved: Identity, now: Identity, checkpoint: Path, ignored: Collection[str] = ()) -> None:
    model = {key: value for key, value in now["model"].items() if key not in ignored}
    if differences := _listed(_differences(saved["model"], model)):
        remedy = "Choose a new run.dir, or go on with the run's own config.yaml."
        raise InputError("\n".join([f"{checkpoint} holds a different model:", *differences, remedy]))


def recipe_changes(saved: Identity, now: Identity, checkpoint: Path) -> dict[str, str]:
    check_model(saved, now, checkpoint)
    return _differences(saved["model"] | saved["recipe"], now["recipe"])


def allow(changes: dict[str, str], checkpoint: Path, allow_changes: bool) -> list[str]:
    """Returns a line for each."""
    if changes and not allow_changes:
        remedy = "Pass --allow-changes to go on with the new settings, or choose a new run.dir."
        raise InputError("\n".join([f"{checkpoint} was trained with other settings:", *_listed(changes), remedy]))
    return _listed(changes)
