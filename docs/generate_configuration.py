"""Writes the tables of docs/configuration.md from the schema: `python docs/generate_configuration.py`."""

import json
from pathlib import Path

from pydantic import BaseModel

from shardsmith.config.settings import Config

PAGE = Path(__file__).with_name("configuration.md")
MARK = "<!-- Everything below is written by docs/generate_configuration.py. -->\n"


def page():
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for section, section_field in Config.model_fields.items():
        lines += [f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in section_field.annotation.model_fields.items():
            if field.is_required():
                default = "required"
            elif field.default is None or isinstance(field.default, BaseModel):
                default = ""
            else:
                default = f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"
            lines.append(f"| `{key}` | {default} | {' '.join(field.description.split())} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
