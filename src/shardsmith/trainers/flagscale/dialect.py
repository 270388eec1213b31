"""FlagScale's tree of files, which drives Megatron or Shardsmith's trainer."""

from pathlib import Path
from typing import Any

from shardsmith.config.layout import Layout
from shardsmith.config.native import Override
from shardsmith.config.secrets import Secrets
from shardsmith.config.settings import AnyConfig
from shardsmith.config.validation import with_shape
from shardsmith.errors import InputError
from shardsmith.trainers.common.command import Command
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.trainer import Files
from shardsmith.trainers.common.writing import yaml_text
from shardsmith.trainers.flagscale import history, writing
from shardsmith.trainers.flagscale.reading import read_tree
from shardsmith.trainers.flagscale.tree import compose, is_flagscale
from shardsmith.trainers.megatron.dialect import MegatronScript

_ROOTS = ("experiment", "auto_tuner", "action", "hydra", "train")  # the top-level keys that any tree may have


class FlagScaleTree(MegatronScript):
    """The dialect of FlagScale's Hydra files, whose leaves under `train` are Megatron's flags."""

    name = "flagscale"
    suffix = ".yaml"
    takes_engine_json = False

    def claims_command(self, command: Command) -> bool:
        """Leave every command to the dialect of Megatron's scripts."""
        return False

    def claims(self, values: dict[str, Any]) -> bool:
        """Tell whether a YAML file with these values is FlagScale's."""
        return is_flagscale(values)

    def takes_override(self, override: Override, files: Files) -> bool:
        """Tell whether an override is for the tree: it has one of Hydra's signs, or starts with a top-level key."""
        root = override.key.partition(".")[0]
        return bool(override.sign) or root in _ROOTS or any(root in document.values for document in files.documents)

    def read(self, files: Files, overrides: list[Override], reading: Reading) -> None:
        """Compose the files and the overrides into one tree, and read that."""
        tree = compose(files.documents, overrides)
        reading.imported.document = tree.values
        read_tree(tree, reading)

    def write(self, config: AnyConfig, layout: Layout | None, path: Path, secrets: Secrets) -> dict[Path, str]:
        """Return the text of one file: the tree that was read with the config's changes, or else a new tree."""
        config = with_shape(config)
        flags, engine = self.changes(config, layout)
        if engine is not None:
            raise InputError(
                "FlagScale cannot drive Megatron-DeepSpeed. Add backend.kind=native to export the settings alone."
            )
        tree = self.document(config)
        is_new = tree is None
        if is_new:
            tree = writing.new_tree(config)
            flags = self.job_flags(config) | flags
        tree = writing.with_cluster_sizes(tree, config, is_new)
        tree = writing.with_leaves(tree, flags)
        tree = writing.with_variables(tree, config, self.environment(config, layout, config.backend.env))
        if config.tune.chosen:  # a winner, which is there to be run
            tree = tree | {"action": "run"}
        if secrets:
            tree = writing.without_secrets(tree, config, secrets)
        return {path: yaml_text(tree)}

    def write_history(self, config: AnyConfig, verdict: list[str], trials: list[history.Trial]) -> None:
        """Write a search so far as FlagScale's own tuner would leave it."""
        history.write_history(config, verdict, trials)


FLAGSCALE_TREE = FlagScaleTree()
