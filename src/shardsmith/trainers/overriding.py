"""Overrides over a config that Shardsmith wrote out, in which every default and derived value stands as if typed.

What followed from a setting when the file was written follows that setting's override too. Throughout, `stored` has
the file's values, and the draft's values have the overrides applied.

For example, a stored config has both `model.hidden` and the `model.ffn_hidden` that was derived from it. If the user
overrides only the first, the second is derived anew. A stored value is taken to be derived if the model would be the
same without it. The `_follow_` functions change the draft's values in place.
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

IsStored = Callable[[str], bool]  # tells whether a dotted key's value is still the file's

# `max_positions` is here since a table of learned positions keeps its rows at another sequence length.
_NEVER_DERIVED = ("family", "from_hf", "load_weights", "max_positions")


def follow_overrides(draft: Draft, stored: dict[str, Any], origin: str) -> None:
    """Take back the values that the written-out file `origin` had only derived from settings that have changed."""

    def is_stored(key: str) -> bool:
        sources = [source for name, source in draft.origins.items() if f"{name}.".startswith(f"{key}.")]
        return all(source == origin for source in sources)

    def has_changed(section: str) -> bool:
        is_in_both = isinstance(draft.values.get(section), dict) and isinstance(stored.get(section), dict)
        return is_in_both and not is_stored(section)

    with suppress(ValidationError):  # which is reported when the whole config is validated
        if has_changed("model"):
            _follow_model(draft.values["model"], stored["model"], is_stored)
            _follow_published_model(draft.values, stored, is_stored, Path(origin))
        if "data" in stored and isinstance(draft.values.get("data"), dict):
            _follow_tokenizer(draft.values, stored, is_stored)
        if has_changed("optimizer"):
            _follow_optimizer(draft.values["optimizer"], stored["optimizer"], is_stored)


def _shape_of(model: dict[str, Any]) -> Shape:
    """Return the shape that these values of the section `model` give, at a sequence length that does not matter."""
    return Shape.of_model(ModelSettings.model_validate(model), seq_len=1)


def _stated_keys(model: dict[str, Any]) -> set[str]:
    """Return the keys of a written-out model that say something: without any one, it would be another model."""
    shape = _shape_of(model)
    stated = dict(model)
    # `shared_ffn_hidden` is tried first, since it would make `shared_experts` look idle.
    for key in sorted(model, key=lambda key: key != "shared_ffn_hidden"):
        if key in _NEVER_DERIVED:
            continue
        without_key = {name: value for name, value in stated.items() if name != key}
        with suppress(ValidationError):  # a model that is invalid without the key needs it
            if _shape_of(without_key) == shape:
                stated = without_key
    return set(stated)


def _follow_model(model: dict[str, Any], stored: dict[str, Any], is_stored: IsStored) -> None:
    """Put each derived key of a changed model back to its family's preset or its default, to be derived anew."""
    if model == stored or str(model.get("family")) not in FAMILIES:
        return
    preset = FAMILIES[model["family"]].preset
    derived_keys = stored.keys() - _stated_keys(stored)
    if model.get("shared_experts") != stored.get("shared_experts"):  # the later of two ways to give one width
        derived_keys.add("shared_ffn_hidden")
    for key in derived_keys:
        if is_stored(f"model.{key}"):
            model[key] = preset.get(key, ModelSettings.model_fields[key].default)


def _follow_published_model(values: dict[str, Any], stored: dict[str, Any], is_stored: IsStored, file: Path) -> None:
    """Drop what came from the earlier `model.from_hf`, if there is another. The new one's config.json then fills in."""
    model = values["model"]
    old_name = stored["model"].get("from_hf")
    new_name = model.get("from_hf")
    if not isinstance(new_name, str) or new_name == old_name:
        return
    users_keys = _keys_to_carry_over(stored["model"], new_name, file)
    if users_keys is None:
        return
    for key in list(model):
        if key not in users_keys and key != "load_weights" and is_stored(f"model.{key}"):
            del model[key]
    if is_stored("data.tokenizer") and stored["data"]["tokenizer"] == old_name:
        values["data"]["tokenizer"] = new_name


def _keys_to_carry_over(stored_model: dict[str, Any], new_name: str, file: Path) -> set[str] | None:
    """Return the keys of a stored model that the user chose, and that also hold for the published model `new_name`.

    None means that the whole stored model stands: its published model is the same as the new one, or cannot be found.
    """
    old_name = stored_model.get("from_hf")
    if old_name is None:
        return _stated_keys(stored_model) & (FREE_TO_CHANGE - {"family", "max_positions"})
    run = RunFolder.holding(file)
    try:
        old_model = published_model(str(run.from_hf) if run and run.from_hf.is_dir() else old_name)
    except InputError:  # it has moved
        return None
    if old_model == published_model(new_name):
        return None
    as_published = _shape_of(old_model)
    as_stored = _shape_of(stored_model)
    return {key for key, value in as_stored.settings().items() if value != getattr(as_published, key)}


def _follow_tokenizer(values: dict[str, Any], stored: dict[str, Any], is_stored: IsStored) -> None:
    """Drop the vocabulary's size and the end token of the earlier tokenizer, if there is now another."""
    if values["data"].get("tokenizer") == stored["data"].get("tokenizer"):
        return
    from shardsmith.data.tokenizers import TokenizerChoice, load_tokenizer

    try:
        data = DataSettings.model_validate(stored["data"] | {"trust_remote_code": False})  # loading a config runs none
        old_tokenizer = load_tokenizer(TokenizerChoice.of(data))
    except InputError:  # it has moved
        return
    if is_stored("data.rebuild_tokenizer"):
        values["data"]["rebuild_tokenizer"] = None
    if is_stored("data.eod_id") and stored["data"].get("eod_id") == old_tokenizer.eod_id:
        values["data"]["eod_id"] = None
    model = values.get("model")
    is_vocab_free = isinstance(model, dict) and is_stored("model.vocab") and not model.get("from_hf")
    if is_vocab_free and stored["model"].get("vocab") == old_tokenizer.vocab:
        values["model"]["vocab"] = None


def _follow_optimizer(optimizer: dict[str, Any], stored: dict[str, Any], is_stored: IsStored) -> None:
    """Drop the settings that were the earlier optimizer's defaults, if there is now another."""
    new_name = str(optimizer.get("name"))
    if new_name == stored.get("name") or new_name not in OPTIMIZERS:
        return
    defaults = OptimizerSettings(name=stored["name"]).model_dump(mode="json")
    for key, default in defaults.items():
        if is_stored(f"optimizer.{key}") and optimizer.get(key) == default:
            optimizer.pop(key, None)
