"""Writes the tables of docs/configuration.md from the schema: `python docs/generate_configuration.py`."""

import json
from pathlib import Path

from pydantic import BaseModel

from shardsmith.config.cluster import ClusterSettings, SlurmSettings
from shardsmith.config.model import RotaryScaling
from shardsmith.config.settings import Config, DataSettings, DataStage
from shardsmith.planner.hardware import Hardware

PAGE = Path(__file__).with_name("configuration.md")
MARK = "<!-- Everything below is written by docs/generate_configuration.py. -->\n"


def table(title, model):
    lines = [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in model.model_fields.items():
        value = field.get_default(call_default_factory=True)
        if field.is_required():
            default = "required"
        elif value is None or isinstance(value, BaseModel):
            default = ""
        else:
            default = f"`{value if isinstance(value, str) else json.dumps(value)}`"
        lines.append(f"| `{key}` | {default} | {' '.join(field.description.split())} |")
    return "\n".join([*lines, ""])


def page():
    tables = [table(section, field.annotation) for section, field in Config.model_fields.items()]
    tables.insert(1, table("model.rotary_scaling", RotaryScaling))
    tables.insert(tables.index(table("data", DataSettings)) + 1, table("data.stages", DataStage))
    tables.insert(tables.index(table("cluster", ClusterSettings)) + 1, table("cluster.slurm", SlurmSettings))
    return "\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *tables, table("Hardware profiles", Hardware)])


if __name__ == "__main__":
    PAGE.write_text(page())
