"""DeepSpeed's JSON."""

import re
from pathlib import Path
from typing import Any

from shardsmith.config.documents import Document, with_changes
from shardsmith.config.layout import Layout
from shardsmith.config.native import Override
from shardsmith.config.secrets import Secrets
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.trainers.common.keys import Keys, normal
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.trainer import Dialect, Files
from shardsmith.trainers.common.uniting import unite
from shardsmith.trainers.common.writing import changed_groups, json_text
from shardsmith.trainers.deepspeed import reading as deepspeed
from shardsmith.trainers.deepspeed import writing


def foreign_names(values: dict[str, Any]) -> tuple[list[str], list[str]]:
    """A file's top-level keys that are DeepSpeed's, and the others. Neither, if it has a native section."""
    optimizer = values.get("optimizer")
    is_theirs = isinstance(optimizer, dict) and bool(optimizer.keys() & {"type", "params"})
    names = [normal(name) for name in values if name != "optimizer" or is_theirs]
    if set(names) & (Config.model_fields.keys() - {"optimizer"}):
        return [], []
    own = [name for name in names if re.fullmatch(deepspeed.TOP_LEVEL, name, re.VERBOSE)]
    return own, [name for name in names if name not in own]


def engine_keys(documents: list[Document], overrides: list[Override], reading: Reading) -> Keys:
    for document in documents:
        document.refuse_repeats()
    reading.imported.settings, origins, _ = unite(documents, overrides)
    reading.imported.engine_origin = documents[0].origin
    return deepspeed.as_keys(reading.imported.settings, origins)


class DeepSpeedJson(Dialect):
    name = kind = "deepspeed"
    suffix, needs_devices, leaves_to_script = ".json", True, ("model.", "data.", "train.s", "run.")

    def claims(self, values: dict[str, Any]) -> bool:
        """Tell its JSON by its own keys. Other tools have a `bf16` switch or a `scheduler` too, among many others."""
        own, others = foreign_names(values)
        is_unmistakable = any(name.startswith(("zero_optimization", "train_micro_batch_size_per")) for name in own)
        return is_unmistakable or (bool(own) and 2 * len(own) >= len(others))

    def read(self, files: Files, overrides: list[Override], reading: Reading) -> None:
        deepspeed.read(engine_keys(files.documents, overrides, reading), reading)

    def settings(self, config: AnyConfig, layout: Layout | None) -> dict[str, Any]:
        keys = deepspeed.as_keys(given := self.given(config)[1], "backend.settings")
        changes = changed_groups(config, lambda to: deepspeed.read(keys, to), writing.setting_groups, not given)
        return with_changes(given, changes | writing.layout_changes(config, layout, given))

    def write(self, config: AnyConfig, layout: Layout | None, path: Path, secrets: Secrets) -> dict[Path, str]:
        return {path: json_text(self.settings(config, layout))}


DEEPSPEED_JSON = DeepSpeedJson()
