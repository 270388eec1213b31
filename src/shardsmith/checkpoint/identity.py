"""What makes a run the same run. A checkpoint stores it, and a resume compares it."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.effects import LEARNING, PER_CHECKPOINT, keys_with
from shardsmith.config.settings import Config
from shardsmith.config.validation import default_of
from shardsmith.errors import InputError

# The section ("model", "recipe" or "kept"; see `identify`), then a key such as "model.hidden", then its value.
Identity = dict[str, dict[str, Any]]

WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_SAMPLED_BLOCKS = 16
_BLOCK_BYTES = 2**16


def _files_of(path: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Return the file itself, or a folder's files for the first pattern that matches any."""
    if path.is_file():
        return [path]
    for pattern in patterns:
        if files := sorted(path.glob(pattern)):
            return files
    return []


def content_identity(name: str | None, patterns: tuple[str, ...]) -> dict[str, Any] | None:
    """Identify a name on the hub, or a file or folder that may move, by its name and a digest.

    A name with no local files has no digest. Of a large file, only some blocks are read.
    """
    if name is None:
        return None
    digest = hashlib.sha256()
    files = _files_of(Path(name), patterns)
    for file in files:
        with file.open("rb") as content:
            size = file.stat().st_size
            for start in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
                content.seek(start)
                digest.update(content.read(_BLOCK_BYTES))
    return {"name": name, "digest": digest.hexdigest()[:16] if files else None}


def identify(config: Config) -> Identity:
    """Return a run's identity, in three sections.

    `model` says which model the tensors belong to, and must never change. `recipe` has the settings that change what is
    learned from here on, such as `optimizer.lr`, and may change with `--allow-changes`. `kept` is not compared: it
    tells the next start how the data was read, so that it can be read in the same way.
    """
    model = {f"model.{key}": value for key, value in Shape.of(config).plain().items()}
    model["model.from_hf"] = content_identity(config.model.pretrained, WEIGHT_FILES)
    # `max_positions` shapes a tensor only with learned positions, and a window as long as the sequence hides nothing.
    if config.model.positions != "learned":
        del model["model.max_positions"]
    if (model["model.window"] or 0) >= config.data.seq_len:
        model["model.window"] = None
    del model["model.seq_len"]
    recipe = {}
    # A key of the model that only affects learning, such as `model.dropout`, moves to the recipe.
    for key in keys_with(LEARNING, Config):
        recipe[key] = model.pop(key) if key in model else config.value(key)
    recipe["data.tokenizer"] = content_identity(config.data.tokenizer, TOKENIZER_FILES)
    recipe["data.bos"] = bool(config.data.bos)
    kept = {
        "data.formats": config.data.formats,
        "data.rebuild_tokenizer": bool(config.data.rebuild_tokenizer),
        "unchecked": sorted(config.data._unchecked),
    }
    # By way of JSON, so that it compares equal to a stored identity, whose tuples have become lists.
    return json.loads(json.dumps({"model": model, "recipe": recipe, "kept": kept}))


def has_same_tokenizer(saved: Identity, config: Config) -> bool:
    return _is_same(saved["recipe"]["data.tokenizer"], content_identity(config.data.tokenizer, TOKENIZER_FILES))


def _is_named(value: Any) -> bool:
    """Tell whether a value came from `content_identity`."""
    return isinstance(value, dict) and "digest" in value


def _is_same(old: Any, new: Any) -> bool:
    """Compare two values of an identity. Files go by their digests, or without those by the ends of their paths."""
    if not _is_named(old) or not _is_named(new):
        return bool(old == new)
    if old["digest"] and new["digest"]:
        return bool(old["digest"] == new["digest"])
    shorter, longer = sorted((Path(value["name"]).parts for value in (old, new)), key=len)
    return longer[len(longer) - len(shorter) :] == shorter


def _differences(
    saved: dict[str, Any], now: dict[str, Any], when_saved: str = "in the checkpoint", when_now: str = "now"
) -> dict[str, str]:
    """Describe each key whose value has changed. A key that is newer than the checkpoint had its default then."""
    defaults = {f"model.{key}": value for key, value in Shape.defaults().items()}
    differences = {}
    for key, new in now.items():
        old = saved[key] if key in saved else defaults.get(key, default_of(key))
        if _is_same(old, new):
            continue
        old_shown = old["name"] if _is_named(old) else old
        new_shown = new["name"] if _is_named(new) else new
        if old_shown != new_shown:
            differences[key] = f"{old_shown} {when_saved}, {new_shown} {when_now}"
        else:
            differences[key] = f"the files of {new_shown} have changed"
    return differences


def _listed(differences: dict[str, str]) -> list[str]:
    return [f"  {key}: {difference}" for key, difference in differences.items()]


def check_model(saved: Identity, now: Identity, checkpoint: Path, ignored: Collection[str] = ()) -> None:
    """Refuse a checkpoint whose model differs from the config's in any key that is not `ignored`."""
    model = {key: value for key, value in now["model"].items() if key not in ignored}
    if differences := _listed(_differences(saved["model"], model)):
        remedy = "Choose a new run.dir, or go on with the run's own config.yaml."
        raise InputError("\n".join([f"{checkpoint} holds a different model:", *differences, remedy]))


def check_one_model(earlier: Identity, later: Identity, earlier_step: int, later_step: int) -> None:
    """Refuse to average two checkpoints in which the same weights would compute something else."""
    model_keys = [key for key in keys_with(PER_CHECKPOINT, Config) if key.startswith("model.")]
    compared_keys = {*later["model"], *model_keys, "model.window", "data.tokenizer"}
    earlier_values = earlier["model"] | earlier["recipe"]
    later_values = later["model"] | later["recipe"]
    # An identity has no window where that is as long as the sequence, so a stage's length may be all that differs.
    for one, other in ((earlier_values, later_values), (later_values, earlier_values)):
        if one.get("model.window") is None and (other.get("model.window") or 0) >= one["data.seq_len"]:
            compared_keys.discard("model.window")
    compared = {key: value for key, value in later_values.items() if key in compared_keys}
    if differences := _differences(earlier_values, compared, f"at step {earlier_step}", f"at step {later_step}"):
        problem = f"Steps {earlier_step} and {later_step} are not of one model, so they cannot be averaged:"
        raise InputError("\n".join([problem, *_listed(differences), "Name steps from one side of that change."]))


def recipe_changes(saved: Identity, now: Identity, checkpoint: Path) -> dict[str, str]:
    """Describe each key of the recipe that has changed since the checkpoint. Refuse another model."""
    check_model(saved, now, checkpoint)
    return _differences(saved["model"] | saved["recipe"], now["recipe"])


def allow(changes: dict[str, str], checkpoint: Path, allow_changes: bool) -> list[str]:
    """Return a line for each change of the recipe. Refuse the changes unless the user has allowed them."""
    if changes and not allow_changes:
        remedy = "Pass --allow-changes to go on with the new settings, or choose a new run.dir."
        raise InputError("\n".join([f"{checkpoint} was trained with other settings:", *_listed(changes), remedy]))
    return _listed(changes)
