"""Keeps conversations from other trainers, which would read them as plain text and learn the tokens that are hidden."""

from shardsmith.config.settings import AnyConfig, Config
from shardsmith.data.finding_conversations import first_file_of_conversations


def refuse_conversations(config: AnyConfig, trainer_name: str) -> None:
    """Refuse a job whose data has a loss mask, as far as its files are on this machine."""
    if not isinstance(config, Config) or config.data.synthetic:
        return
    if file := first_file_of_conversations(config.data):
        raise config.blame(
            "data.file_list" if config.data.file_list else "data.paths",
            f"has {file.path}, which holds conversations with a loss mask. {trainer_name} would not apply that mask, "
            "nor keep them whole. Train on it with Shardsmith's trainer, or leave it out.",
        )
