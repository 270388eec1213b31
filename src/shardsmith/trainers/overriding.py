"""Overrides over a config that Shardsmith wrote out, in which every default and derived value stands as if typed.

What followed from a setting when the file was written follows that setting's override too.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardsmith.architecture.shape import Shape
from shardsmith.config.families import FAMILIES
from shardsmith.config.model import ModelSettings
from shardsmith.config.settings import DataSettings, OptimizerSettings
from shardsmith.config.validation import Draft
from shardsmith.errors import InputError
from shardsmith.huggingface.kinds import FREE_TO_CHANGE
from shardsmith.huggingface.reading import published_model
from shardsmith.optim import OPTIMIZERS
from shardsmith.run_folder import RunFolder

IsStored = Callable[[str], bool]  # of a dotted key: whether its value is still the file's

# A table of learned positions keeps its rows at another sequence length.
_NEVER_DERIVED = ("family", "from_hf", "load_weights", "max_positions")


def follow_overrides(draft: Draft, stored: dict[str, Any], origin: str) -> None:
    """Take back the values that the written-out file `origin` had only derived from settings that have changed."""

    def is_stored(key: str) -> bool:
        return all(source == origin for name, source in draft.origins.items() if f"{name}.".startswith(f"{key}."))

    def has_changed(section: str) -> bool:
        return all(isinstance(one.get(section), dict) for one in (draft.values, stored)) and not is_stored(section)

    with suppress(ValidationError):  # which is reported when the whole config is validated
        if has_changed("model"):
            _follow_model(draft.values["model"], stored["model"], is_stored)
            _follow_published_model(draft.values, stored, is_stored, Path(origin))
        if "data" in stored and isinstance(draft.values.get("data"), dict):
            _follow_tokenizer(draft.values, stored, is_stored)
        if has_changed("optimizer"):
            _follow_optimizer(draft.values["optimizer"], stored["optimizer"], is_stored)


def _stated_keys(model: dict[str, Any]) -> set[str]:
    """Return the keys of a written-out model that say something: without any one, it would be another model."""

    def shape_of(values: dict[str, Any]) -> Shape | None:
        try:
            return Shape.of_model(ModelSettings.model_validate(values), seq_len=1)
        except ValidationError:
            return None

    whole = Shape.of_model(ModelSettings.model_validate(model), seq_len=1)
    stated = dict(model)
    for key in sorted(model, key=lambda key: key != "shared_ffn_hidden"):  # it would make `shared_experts` look idle
        without = {name: value for name, value in stated.items() if name != key}
        if key not in _NEVER_DERIVED and shape_of(without) == whole:
            stated = without
    return set(stated)


def _follow_model(model: dict[str, Any], stored: dict[str, Any], is_stored: IsStored) -> None:
    if model == stored or str(model.get("family")) not in FAMILIES:
        return
    preset = FAMILIES[model["family"]].preset
    derived = stored.keys() - _stated_keys(stored)
    if model.get("shared_experts") != stored.get("shared_experts"):  # the later of two ways to give one width
        derived.add("shared_ffn_hidden")
    for key in derived:
        if is_stored(f"model.{key}"):
            model[key] = preset.get(key, ModelSettings.model_fields[key].default)


def _follow_published_model(values: dict[str, Any], stored: dict[str, Any], is_stored: IsStored, file: Path) -> None:
    """With another `model.from_hf`, drop what came from the earlier one. The new one's config.json then fills in."""
    model = values["model"]
    old_name = stored["model"].get("from_hf")
    new_name = model.get("from_hf")
    if not isinstance(new_name, str) or new_name == old_name:
        return
    if old_name is None:
        own = _stated_keys(stored["model"]) & FREE_TO_CHANGE - {"family", "max_positions"}
    else:
        run = RunFolder.holding(file)
        try:
            old = published_model(str(run.from_hf) if run and run.from_hf.is_dir() else old_name)
        except InputError:  # it has moved
            return
        if old == published_model(new_name):
            return
        as_published = Shape.of_model(ModelSettings.model_validate(old), seq_len=1)
        as_stored = Shape.of_model(ModelSettings.model_validate(stored["model"]), seq_len=1)
        own = {key for key, value in as_stored.settings().items() if value != getattr(as_published, key)}
    for key in list(model):
        if key not in {*own, "load_weights"} and is_stored(f"model.{key}"):
            del model[key]
    if is_stored("data.tokenizer") and stored["data"]["tokenizer"] == old_name:
        values["data"]["tokenizer"] = new_name


def _follow_tokenizer(values: dict[str, Any], stored: dict[str, Any], is_stored: IsStored) -> None:
    """With another tokenizer, drop the vocabulary's size and the end token if they were the earlier one's."""
    if values["data"].get("tokenizer") == stored["data"].get("tokenizer"):
        return
    from shardsmith.data.tokenizers import TokenizerChoice, load_tokenizer

    try:
        data = DataSettings.model_validate(stored["data"] | {"trust_remote_code": False})  # loading a config runs none
        old = load_tokenizer(TokenizerChoice.of(data))
    except InputError:  # it has moved
        return
    if is_stored("data.rebuild_tokenizer"):
        values["data"]["rebuild_tokenizer"] = None
    if is_stored("data.eod_id") and stored["data"].get("eod_id") == old.eod_id:
        values["data"]["eod_id"] = None
    model = values.get("model")
    is_free = isinstance(model, dict) and is_stored("model.vocab") and not model.get("from_hf")
    if is_free and stored["model"].get("vocab") == old.vocab:
        values["model"]["vocab"] = None


def _follow_optimizer(optimizer: dict[str, Any], stored: dict[str, Any], is_stored: IsStored) -> None:
    """With another optimizer, drop the settings that were the earlier one's defaults."""
    new_name = str(optimizer.get("name"))
    if new_name == stored.get("name") or new_name not in OPTIMIZERS:
        return
    defaults = OptimizerSettings(name=stored["name"]).model_dump(mode="json")
    for key, default in defaults.items():
        if is_stored(f"optimizer.{key}") and optimizer.get(key) == default:
            optimizer.pop(key, None)
