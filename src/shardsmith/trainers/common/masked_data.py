"""Keeps conversations from other trainers, which would read them as plain text and learn the tokens that are hidden."""

from contextlib import suppress

from shardsmith.config.settings import AnyConfig, Config
from shardsmith.data.conversation_files import holds_conversations
from shardsmith.data.documents import READ_IN_PLACE, DataFile
from shardsmith.data.listing import entries, list_entry
from shardsmith.data.mask_files import has_conversations
from shardsmith.errors import InputError


def refuse_conversations(config: AnyConfig, trainer_name: str) -> None:
    """Refuse a job whose data has a loss mask, as far as its files are on this machine."""
    if not isinstance(config, Config) or config.data.synthetic:
        return
    if file := _first_file_of_conversations(config):
        raise config.blame(
            "data.file_list" if config.data.file_list else "data.paths",
            f"has {file.path}, which holds conversations with a loss mask. {trainer_name} would not apply that mask, "
            "nor keep them whole. Train on it with Shardsmith's trainer, or leave it out.",
        )


def _first_file_of_conversations(config: Config) -> DataFile | None:
    data = config.data
    listed = []
    with suppress(InputError):  # what cannot be read here is for that trainer to report
        listed = entries(data)
    for entry in listed:
        with suppress(InputError):
            for file in list_entry(entry.path, data).files:
                is_masked = has_conversations if file.format in READ_IN_PLACE else holds_conversations
                if is_masked(file, data):
                    return file
    return None
