"""GPT-NeoX's files."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from shardsmith.config.documents import with_changes
from shardsmith.config.layout import Layout
from shardsmith.config.native import Override
from shardsmith.config.secrets import Secrets
from shardsmith.config.settings import AnyConfig
from shardsmith.config.validation import with_shape
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.trainer import Dialect, Files
from shardsmith.trainers.common.uniting import unite
from shardsmith.trainers.common.writing import changed_groups, yaml_text
from shardsmith.trainers.deepspeed.dialect import foreign_names
from shardsmith.trainers.neox import reading as neox
from shardsmith.trainers.neox import writing


class NeoXFiles(Dialect):
    name = kind = "neox"
    suffix, takes_engine_json, needs_devices = ".yml", True, True

    def claims(self, values: dict[str, Any]) -> bool:
        """Tell a NeoX file by half of its keys. Many tools have a `seed` or a `save`, and a fork adds its own."""
        engines, others = foreign_names(values)
        own = [name for name in others if neox.is_neox_key(name) and name not in ("wandb", "comet")]
        return bool(own) and 2 * (len(own) + len(engines)) >= len(others) + len(engines)

    def read(self, files: Files, overrides: list[Override], reading: Reading) -> None:
        imported = reading.imported
        imported.settings, origins, imported.document = unite(files.documents, overrides)
        neox.read(imported.settings, origins, reading)

    def settings(self, config: AnyConfig, layout: Layout | None) -> dict[str, Any]:
        config, given = with_shape(config), self.given(config)[1]
        read = partial(neox.read, given, dict.fromkeys(given, "backend.settings"))
        changes = changed_groups(config, read, lambda one: writing.setting_groups(one, given), not given)
        return with_changes(given, changes | writing.layout_changes(config, layout, given))

    def write(self, config: AnyConfig, layout: Layout | None, path: Path, secrets: Secrets) -> dict[Path, str]:
        spellings = self.document(config) or {}
        return {path: yaml_text({spellings.get(name, name): v for name, v in self.settings(config, layout).items()})}

    def remarks(self, config: AnyConfig, layout: Layout | None) -> Iterator[str]:
        if not self.given(config)[1] and not writing.tokenizer_keys(with_shape(config)):
            yield "NeoX needs a tokenizer. Set data.tokenizer, or add tokenizer_type and vocab_file."


NEOX_FILES = NeoXFiles()
