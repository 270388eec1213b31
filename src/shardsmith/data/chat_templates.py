"""Finds chat templates, and renders them with transformers, which runs them in Jinja's sandbox."""

import os
import re
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from shardsmith.data.records import Message, RecordError
from shardsmith.data.tokenizer_files import SETTINGS_FILE
from shardsmith.errors import InputError, in_one_line
from shardsmith.huggingface.generation import DEFAULT_TEMPLATE, NAMED_TEMPLATES_FOLDER, TEMPLATE_FILE
from shardsmith.huggingface.hub import download, read_json

Templates = dict[str, str]  # their Jinja sources, by name. Most tokenizers have only the default one

_PROCESSORS_FILE = "chat_template.json"
_HUB_FILES = [SETTINGS_FILE, TEMPLATE_FILE, _PROCESSORS_FILE, f"{NAMED_TEMPLATES_FOLDER}/*"]
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+(@.+)?")
_DATE = datetime(2024, 7, 26)  # what Llama's templates print where they have no clock
_CALL_OF_CLOCK = re.compile(r"""strftime_now\(\s*(?:(["'])([^"'\\]*)\1\s*\))?""")


def is_jinja(text: str) -> bool:
    """Tell a template's source from a name or a path."""
    return "{{" in text or "{%" in text


def templates_named(setting: str) -> Templates:
    """Read `data.chat_template`, which is a template, a file with one, or a tokenizer's folder or name."""
    if is_jinja(setting):
        return {DEFAULT_TEMPLATE: setting}
    path = Path(setting).expanduser()
    if os.path.isfile(path):  # noqa: PTH113, since `Path.is_file` raises an error for too long a name
        templates = _templates_of_json(path) if path.suffix == ".json" else {DEFAULT_TEMPLATE: _read_template(path)}
    elif os.path.isdir(path):  # noqa: PTH112
        templates = templates_in(path)
    elif _HUB_NAME.fullmatch(setting) and path.suffix not in (".jinja", ".j2", ".json", ".txt"):
        templates = templates_in(_downloaded(setting))
    else:
        raise InputError(
            f"data.chat_template is {setting!r}, which is not Jinja, and there is no such file (looked from "
            f"{Path.cwd()}). Give a template, its file, or a tokenizer's folder or name."
        )
    if not is_jinja(templates.get(DEFAULT_TEMPLATE, "")):
        raise InputError(f"data.chat_template is {setting!r}, which has no chat template. Name a chat model's.")
    return templates


@cache
def _downloaded(name: str) -> Path:
    """Fetch a tokenizer's templates. A command reads them many times, and asks the hub only once."""
    return download(name, _HUB_FILES)


def templates_in(folder: Path) -> Templates:
    """Read the templates of a tokenizer's folder. Those in files of their own come before those in its settings."""
    templates = {path.stem: _read_template(path) for path in sorted(folder.glob(f"{NAMED_TEMPLATES_FOLDER}/*.jinja"))}
    if (folder / TEMPLATE_FILE).is_file():
        templates[DEFAULT_TEMPLATE] = _read_template(folder / TEMPLATE_FILE)
    for name in (SETTINGS_FILE, _PROCESSORS_FILE):
        if not templates and (folder / name).is_file():
            templates = _templates_of_json(folder / name)
    return templates


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read the chat template {path} as UTF-8 text: {in_one_line(error)}") from None


def _templates_of_json(path: Path) -> Templates:
    stated = read_json(path).get("chat_template") or []
    if isinstance(stated, str):
        return {DEFAULT_TEMPLATE: stated}
    try:
        return {item["name"]: item["template"] for item in stated}
    except (KeyError, TypeError):
        raise InputError(f"The chat_template of {path} should be a string, or a list of named templates.") from None


def with_fixed_date(source: str) -> str:
    """Replace a template's calls of the clock by one date, so that its tokens are the same on every day and host."""

    def fixed(call: re.Match[str]) -> str:
        quote, date_format = call.groups()
        if not quote:
            raise InputError(
                "The chat template reads the clock in a way that cannot be fixed, so its tokens would change from day "
                "to day. Give strftime_now its format as a plain string, in a copy for data.chat_template."
            )
        return f"({quote}{_DATE.strftime(date_format)}{quote})"

    return _CALL_OF_CLOCK.sub(fixed, source)


def render(source: str, messages: list[Message], variables: dict[str, Any], prompts: bool = False) -> str:
    """Render messages. With `prompts`, the text ends in the template's prompt for the assistant's next turn."""
    from transformers.utils.chat_template_utils import render_jinja_template  # takes seconds

    try:
        texts, _ = render_jinja_template([messages], chat_template=source, add_generation_prompt=prompts, **variables)
    except Exception as error:  # a template can raise anything
        raise RecordError(f"cannot be rendered by the chat template: {in_one_line(error)}") from None
    return str(texts[0])
