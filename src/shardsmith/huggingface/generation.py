"""How a published model is prompted and stopped. A run that started from it keeps these settings in its exports.

`source` is a folder with the published model's settings files, and `eod_id` is the token that ends the run's documents.
"""

import json
import shutil
from pathlib import Path

from shardsmith.config.families.common import Json
from shardsmith.huggingface.hub import read_json

TEMPLATE_FILE = "chat_template.jinja"
DEFAULT_TEMPLATE = "default"  # the name of the template in that file
NAMED_TEMPLATES_FOLDER = "additional_chat_templates"

_TOKENS = ("bos_token", "eos_token", "pad_token")


def token_ids(source: Path) -> Json:
    """Return the ids of the start, end and padding tokens that a model's config.json states."""
    hf_config = read_json(source / "config.json")
    stated = (hf_config.get("text_config") or {}) | hf_config  # a multimodal model may state them in either place
    return {key: stated[key] for key in (f"{name}_id" for name in _TOKENS) if key in stated}


def also_ending_at(settings: Json, eod_id: int | None) -> Json:
    """Add `eod_id` to the ids that end generation, since the model has now learnt to end a document with it."""
    end_ids = settings.get("eos_token_id")
    if end_ids is None:
        end_ids = []
    elif not isinstance(end_ids, list):
        end_ids = [end_ids]
    if eod_id is None or eod_id in end_ids:
        return settings
    return settings | {"eos_token_id": [*end_ids, eod_id] if end_ids else eod_id}


def carry_over(source: Path, output: Path, eod_id: int | None) -> None:
    """Copy a published model's generation settings, chat template and special tokens' names into an export.

    A tokenizer that the run named by its file alone has no chat template, and no names for its special tokens.
    """
    if (path := source / "generation_config.json").is_file():
        (output / path.name).write_text(json.dumps(also_ending_at(read_json(path), eod_id), indent=2))
    template = output / TEMPLATE_FILE
    if (source / template.name).is_file() and not template.exists():
        shutil.copyfile(source / template.name, template)
    if (path := source / "tokenizer_config.json").is_file() and (output / "tokenizer.json").is_file():
        _complete_tokenizer_config(read_json(path), output, needs_template=not template.exists())


def _complete_tokenizer_config(published: Json, output: Path, needs_template: bool) -> None:
    """Fill the gaps of an export's tokenizer_config.json, naming only special tokens that its tokenizer has."""
    path = output / "tokenizer_config.json"
    exported = read_json(path)
    added_tokens = [token["content"] for token in read_json(output / "tokenizer.json")["added_tokens"]]
    names = [name for name in _TOKENS if published.get(name) in added_tokens]
    if needs_template:
        names.append("chat_template")
    for name in names:
        if published.get(name) and not exported.get(name):
            exported[name] = published[name]
    path.write_text(json.dumps(exported, indent=2))


def write_chat_settings(output: Path, templates: dict[str, str], turn_end_id: int | None) -> None:
    """Give an export these chat templates in place of any others, and let generation stop at the end of a turn."""
    shutil.rmtree(output / NAMED_TEMPLATES_FOLDER, ignore_errors=True)
    for name, source in templates.items():
        path = output / TEMPLATE_FILE
        if name != DEFAULT_TEMPLATE:
            path = output / NAMED_TEMPLATES_FOLDER / f"{Path(name).name}.jinja"
        path.parent.mkdir(exist_ok=True)
        path.write_text(source, encoding="utf-8")
    if (path := output / "tokenizer_config.json").is_file():
        tokenizer_settings = read_json(path)
        tokenizer_settings.pop("chat_template", None)
        path.write_text(json.dumps(tokenizer_settings, indent=2))

    path = output / "generation_config.json"
    settings = token_ids(output) | (read_json(path) if path.is_file() else {})
    path.write_text(json.dumps(also_ending_at(settings, turn_end_id), indent=2))
