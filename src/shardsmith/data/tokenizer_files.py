"""Writes a tokenizer in a form that transformers 4 and 5 both load, and that neither rebuilds by its class.

`tokenizers.py` defines the terms definition, wrapper and rebuild.
"""

import json
from pathlib import Path
from typing import Any

DEFINITION_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
_NAMED_TOKENS = ("unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


def write_definition(folder: Path, definition: Any, eod_id: int | None, bos_id: int | None, wrapper: Any) -> None:
    """Write a definition of the tokenizers library, with the settings of its `wrapper` from transformers, if any."""
    definition.save(str(folder / DEFINITION_FILE))
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        # transformers 4 overwrites the definition's value with this one.
        "add_prefix_space": getattr(definition.pre_tokenizer, "add_prefix_space", False),
    }
    if eod_id is not None:
        settings["eos_token"] = definition.id_to_token(eod_id)
    if bos_id is not None:
        settings["bos_token"] = definition.id_to_token(bos_id)
    if wrapper is not None:
        settings |= _settings_of(wrapper)
        wrapper.save_chat_templates(str(folder), settings, filename_prefix=None, save_jinja_files=True)
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2))


def _settings_of(wrapper: Any) -> dict[str, Any]:
    """Return the settings of a transformers tokenizer that change no id, under keys that both versions read."""
    special_tokens = wrapper.special_tokens_map
    settings = {name: str(special_tokens[name]) for name in _NAMED_TOKENS if special_tokens.get(name)}
    return settings | {
        "additional_special_tokens": [str(token) for token in wrapper.extra_special_tokens],
        "model_max_length": wrapper.model_max_length,
        "padding_side": wrapper.padding_side,
    }
