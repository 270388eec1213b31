"""Writes the tokenizer of an export, which must give the ids that the run trained on."""

import json
import logging
from pathlib import Path
from typing import Any

from shardsmith.config.settings import Config
from shardsmith.data.chat_encoding import ChatEncoder
from shardsmith.data.chat_templates import templates_named
from shardsmith.data.provenance import ChatFormat
from shardsmith.data.reading import reader_of
from shardsmith.data.source import Source, recorded_chat_format
from shardsmith.data.tokenizer_files import DEFINITION_FILE, SETTINGS_FILE
from shardsmith.data.tokenizers import Tokenizer, sample_ids
from shardsmith.errors import InputError
from shardsmith.huggingface.generation import write_chat_settings
from shardsmith.huggingface.hub import read_json

log = logging.getLogger(__name__)

_SEARCHED_TOKENS = 2**16  # at the beginning of each source, for a start token
_MODULE = "tokenization_as_trained"
_MODULE_TEXT = '''"""Naming this class keeps transformers from rebuilding tokenizer.json by the model's type."""

from transformers import PreTrainedTokenizerFast


class TokenizerAsTrained(PreTrainedTokenizerFast):
    pass
'''


def start_token_of(config: Config, tokenizer: Tokenizer, sources: list[Source]) -> int | None:
    """Return the id that the model expects before a text. It is None if the run's documents had none.

    Without `data.bos`, the tokenizer's own start token is dropped only on evidence: the run trained from scratch, and
    the beginnings of its `sources` can be read and lack that token.
    """
    start_id = tokenizer.start_id
    if config.data.bos:
        return tokenizer.bos_id if start_id is None else start_id
    if start_id is None or config.model.pretrained or not sources:
        return start_id
    try:  # data that was prepared ahead may have the token, whatever data.bos says
        is_in_data = any(start_id in reader_of(source)[:_SEARCHED_TOKENS] for source in sources)
    except InputError:
        return start_id
    return start_id if is_in_data else None


def chat_format_of(config: Config, tokenizer: Tokenizer | None, sources: list[Source]) -> ChatFormat | None:
    """Return the templates and the turn's end that a run has trained with, or None if it has nothing to do with chat.

    The record of its sources comes first, since a template's file may have changed, and prepared data has its own.
    """
    if recorded := recorded_chat_format(sources):
        return recorded
    setting = config.data.chat_template
    if tokenizer is None or not (setting or any(source.has_conversations for source in sources)):
        return None
    try:
        encoder = ChatEncoder(tokenizer, templates_named(setting) if setting else None)
    except InputError as error:
        log.warning("The run's chat template is not used. %s", error)
        return None
    return encoder.chat_format if encoder.templates else None


def write_chat_format(config: Config, tokenizer: Tokenizer | None, sources: list[Source], folder: Path) -> None:
    """Write the run's chat template and the end of its turns into an export that has its other settings."""
    if chat_format := chat_format_of(config, tokenizer, sources):
        write_chat_settings(folder, chat_format.templates, chat_format.turn_end_id)


def write_tokenizer(tokenizer: Tokenizer, start_id: int | None, folder: Path) -> None:
    """Write the tokenizer into an export's folder, so that it puts `start_id` before a text, and nothing after it."""
    tokenizer.save(folder)
    if not (folder / DEFINITION_FILE).is_file():
        return
    from tokenizers import Tokenizer as Definition
    from tokenizers.processors import TemplateProcessing

    definition = Definition.from_file(str(folder / DEFINITION_FILE))
    start_ids = [] if start_id is None else [start_id]
    # An empty text gives just the tokens that the definition adds, which may be the right ones already.
    if definition.encode("").ids == start_ids:
        return
    before_text = []
    special_tokens = []
    if start_id is not None:
        before_text.append("start")
        special_tokens.append({"id": "start", "ids": [start_id], "tokens": [definition.id_to_token(start_id)]})
    # In a template, $A is the text, and $B is the second text of a pair.
    definition.post_processor = TemplateProcessing(
        single=[*before_text, "$A"],
        pair=[*before_text, "$A", *before_text, "$B"],
        special_tokens=special_tokens,
    )
    definition.save(str(folder / DEFINITION_FILE))


def check_ids(tokenizer: Tokenizer, folder: Path, trusts_code: bool) -> str | None:
    """Make `AutoTokenizer` give the run's ids for a finished export. If that fails, say what to load instead.

    The result is None on success, and otherwise a phrase for the warning. This may change the folder's
    tokenizer_config.json, and add a Python file to it.
    """
    if _gives_the_same_ids(tokenizer, folder, trusts_code):
        return None
    if not (folder / DEFINITION_FILE).is_file():
        return "the run's own data.tokenizer"
    # For some model types, such as qwen2, transformers 5 heeds the folder only if that names a class of its own.
    settings = read_json(folder / SETTINGS_FILE)
    naming_a_class = {"auto_map": {"AutoTokenizer": [None, f"{_MODULE}.TokenizerAsTrained"]}}
    (folder / SETTINGS_FILE).write_text(json.dumps(settings | naming_a_class, indent=2))
    if _gives_the_same_ids(tokenizer, folder, trusts_code=False):
        (folder / f"{_MODULE}.py").write_text(_MODULE_TEXT)  # which is run only with trust_remote_code
        return None
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2))
    if (folder / "tokenizer.model").is_file():
        return "its tokenizer.model with sentencepiece.SentencePieceProcessor"
    return "its tokenizer.json with tokenizers.Tokenizer.from_file"


def _gives_the_same_ids(tokenizer: Tokenizer, folder: Path, trusts_code: bool) -> bool:
    """Say whether `AutoTokenizer` loads a folder with the run's vocabulary, and encodes sample texts alike."""
    from transformers import AutoTokenizer

    try:
        exported: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
    except Exception as error:  # a class that rebuilds a foreign vocabulary can fail in any way
        log.debug("AutoTokenizer cannot load %s: %s", folder, error)
        return False
    if max(exported.get_vocab().values()) + 1 != tokenizer.vocab:
        return False
    exported_ids = sample_ids(lambda text: exported.encode(text, add_special_tokens=False))
    return exported_ids == sample_ids(lambda text: tokenizer.encode(text)[0])
