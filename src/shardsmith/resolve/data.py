"""What the data and its tokenizer settle about a model."""

import logging
from pathlib import Path

from shardsmith.architecture.shape import Shape
from shardsmith.config.model import LAYER_LISTS
from shardsmith.config.settings import Config, DataSettings
from shardsmith.config.stages import all_stages
from shardsmith.data.listing import Match, match_held_out, match_paths
from shardsmith.data.mixing import plain_order
from shardsmith.data.provenance import Notes
from shardsmith.data.samples import document_tokens
from shardsmith.data.source import Source
from shardsmith.data.tokenizers import ByteTokenizer, TokenizerChoice, is_changed_by_rebuilding, load_tokenizer

log = logging.getLogger(__name__)


def warn_of_unused_vocabulary(config: Config) -> None:
    """For a config whose data is text. A named model brings its vocabulary's size, but not its tokenizer."""
    if config.data.tokenizer == "bytes" and (config.model.vocab or 0) > 2 * ByteTokenizer.vocab:
        problem = f"Text is read as bytes, which use {ByteTokenizer.vocab} of the model's {config.model.vocab} ids."
        log.warning("%s Set data.tokenizer, or remove model.vocab. For a table's ids, set data.text_key.", problem)


def starts_documents(data: DataSettings, continues_weights: bool) -> bool:
    if data.bos is not None:
        return data.bos
    return continues_weights and load_tokenizer(TokenizerChoice.of(data)).start_id is not None


def _with_rebuilding(data: DataSettings, matches: list[Match], has_text: bool) -> DataSettings:
    """Settle `data.rebuild_tokenizer`. A run on datasets that were prepared with it needs the same ids throughout."""
    is_adopted = False
    if data.rebuild_tokenizer is None:
        datasets = [file.path for match in matches for file in match.files if file.format == "indexed"]
        is_adopted = any(notes and notes.is_of_rebuilt_tokenizer for notes in map(Notes.read, datasets))
        data = data.model_copy(update={"rebuild_tokenizer": is_adopted})
    if data.rebuild_tokenizer and (is_adopted or has_text) and is_changed_by_rebuilding(TokenizerChoice.of(data)):
        log.warning(
            "This run keeps the ids that its data had from transformers, which are not those of the tokenizer.json of "
            "%s. For those, tokenize the text again for a new run, without data.rebuild_tokenizer.",
            data.tokenizer,
        )
    return data


def resolve_model(config: Config) -> Config:
    """Sets the vocabulary, the tokens around a document where they are needed, and the shape's derived defaults."""
    data, vocab, eod_id = config.data, config.model.vocab, config.data.eod_id
    stages = [stage.config.data for stage in all_stages(config)]
    matches = [match for one in {tuple(one.paths): one for one in stages}.values() for match in match_paths(one)]
    matches += [match for name, paths in data.validation_paths.items() for match in match_held_out(name, paths, data)]
    has_text = any(not file.holds_ids(data.text_key) for match in matches for file in match.texts)
    data = _with_rebuilding(data, matches, has_text)
    if has_text:
        warn_of_unused_vocabulary(config)
    needs_eod = has_text or data.mask_documents or data.mask_eod_loss
    if vocab is None:
        vocab = load_tokenizer(TokenizerChoice.of(data)).vocab
    if needs_eod and eod_id is None:
        # Beside data that another tokenizer made, `bytes` is only the default, and its id would be a wrong guess.
        is_known = has_text or data.synthetic or data.tokenizer != "bytes"
        eod_id = load_tokenizer(TokenizerChoice.of(data)).eod_id if is_known else None
        if eod_id is None:
            raise config.blame("data.eod_id", "is needed to tell documents apart, and no tokenizer gives it. Set it.")
    if eod_id is not None and eod_id >= vocab:
        problem = f"is too small: the token id that ends a document, {eod_id}, is beyond the vocabulary."
        raise config.blame("model.vocab", f"{problem} Raise it, or set data.eod_id.")
    found = {
        "eod_id": eod_id,
        "bos": starts_documents(data, bool(config.model.pretrained) and has_text),
        "rebuild_tokenizer": data.rebuild_tokenizer,
    }
    config = config.updated(model={"vocab": vocab}, data=found, run={"started_in": str(Path.cwd())})
    if config.model.positions == "learned" and data.stages and not config.model.max_positions:
        config = config.updated(model={"max_positions": max(one.seq_len for one in stages)})
    shape = Shape.of(config).settings()
    for key in ("seq_len", "layer_types", "parts"):  # the last two stay as the user wrote them
        del shape[key]
    # A slice of layers stays one, so that it follows a later override of the depth.
    shape |= {key: chosen for key in LAYER_LISTS if isinstance(chosen := getattr(config.model, key), str)}
    if config.model.positions != "learned":
        del shape["max_positions"]
    return config.updated(model=shape)


def with_document_length(config: Config, sources: list[Source]) -> Config:
    if not config.data.mask_documents or config.data.document_tokens is not None:
        return config
    return config.updated(data={"document_tokens": document_tokens(plain_order(sources, config), config)})
