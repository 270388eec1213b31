"""The settings that follow from a job's data and its tokenizer, such as the size of the vocabulary."""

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
from shardsmith.resolve.vocabulary import grown_vocab

log = logging.getLogger(__name__)


def resolve_model(config: Config) -> Config:
    """Fill in the vocabulary, the tokens around a document where they are needed, and the shape's derived defaults."""
    data_of_stages = [stage.config.data for stage in all_stages(config)]
    matches = _all_matches(config.data, data_of_stages)
    has_text = any(not file.holds_ids(config.data.text_key) for match in matches for file in match.texts)
    data = _with_rebuilding_settled(config.data, matches, has_text)
    if has_text:
        warn_of_unused_vocabulary(config)

    vocab = config.model.vocab
    if vocab is None:
        vocab = load_tokenizer(TokenizerChoice.of(data)).vocab
    vocab = grown_vocab(config, vocab)
    eod_id = _end_of_document_id(config, data, has_text)
    if eod_id is not None and eod_id >= vocab:
        problem = f"is too small: the token id that ends a document, {eod_id}, is beyond the vocabulary."
        raise config.blame("model.vocab", f"{problem} Raise it, or set data.eod_id.")

    config = config.updated(
        model={"vocab": vocab},
        data={
            "eod_id": eod_id,
            "bos": starts_documents(data, continues_weights=bool(config.model.pretrained) and has_text),
            "rebuild_tokenizer": data.rebuild_tokenizer,
        },
        run={"started_in": str(Path.cwd())},
    )
    if config.model.positions == "learned" and data.stages and not config.model.max_positions:
        longest = max(stage_data.seq_len for stage_data in data_of_stages)
        config = config.updated(model={"max_positions": longest})
    return _with_derived_shape(config)


def warn_of_unused_vocabulary(config: Config) -> None:
    """Warn if text is read as bytes for a model with a far larger vocabulary. Call this only if the data is text.

    That is easily done, since a named model brings its vocabulary's size, but not its tokenizer.
    """
    if config.data.tokenizer == "bytes" and (config.model.vocab or 0) > 2 * ByteTokenizer.vocab:
        problem = f"Text is read as bytes, which use {ByteTokenizer.vocab} of the model's {config.model.vocab} ids."
        log.warning("%s Set data.tokenizer, or remove model.vocab. For a table's ids, set data.text_key.", problem)


def starts_documents(data: DataSettings, continues_weights: bool) -> bool:
    """Return whether each document gets a start token.

    Unless `data.bos` says, only a run that continues pretrained weights has one, and only if its tokenizer does.
    """
    if data.bos is not None:
        return data.bos
    return continues_weights and load_tokenizer(TokenizerChoice.of(data)).start_id is not None


def with_conversations_noted(config: Config, sources: list[Source]) -> Config:
    """Set `data.has_conversations` from the sources that are trained on. Without sources it stays as it is."""
    if not sources:
        return config
    has_conversations = any(source.has_conversations and source.weight for source in sources)
    return config.updated(data={"has_conversations": has_conversations})


def with_document_length(config: Config, sources: list[Source]) -> Config:
    """Fill in `data.document_tokens` from the data, if documents are masked, for the planner's cost of attention."""
    if not config.data.separates_documents or config.data.document_tokens is not None:
        return config
    order = plain_order(sources, config)
    return config.updated(data={"document_tokens": document_tokens(order, config)})


def _all_matches(data: DataSettings, data_of_stages: list[DataSettings]) -> list[Match]:
    """List the files of every stage, and those of the named validation sets."""
    data_by_paths = {tuple(stage_data.paths): stage_data for stage_data in data_of_stages}
    matches: list[Match] = []
    for stage_data in data_by_paths.values():
        matches += match_paths(stage_data)
    for name, paths in data.validation_paths.items():
        matches += match_held_out(name, paths, data)
    return matches


def _has_dataset_of_rebuilt_tokenizer(matches: list[Match]) -> bool:
    """Return whether any indexed dataset among these files was prepared with `data.rebuild_tokenizer`."""
    datasets = [file.path for match in matches for file in match.files if file.format == "indexed"]
    return any(notes and notes.is_of_rebuilt_tokenizer for notes in map(Notes.read, datasets))


def _with_rebuilding_settled(data: DataSettings, matches: list[Match], has_text: bool) -> DataSettings:
    """Settle `data.rebuild_tokenizer`. A run on datasets that were prepared with it needs the same ids throughout.

    If the key is not set, it follows the datasets' notes. `data/tokenizers.py` explains what rebuilding is. `has_text`
    says that some file holds text, and not ids.
    """
    follows_datasets = False
    if data.rebuild_tokenizer is None:
        follows_datasets = _has_dataset_of_rebuilt_tokenizer(matches)
        data = data.model_copy(update={"rebuild_tokenizer": follows_datasets})
    has_rebuilt_ids = data.rebuild_tokenizer and (follows_datasets or has_text)
    if has_rebuilt_ids and is_changed_by_rebuilding(TokenizerChoice.of(data)):
        log.warning(
            "This run keeps the ids that its data had from transformers, which are not those of the tokenizer.json of "
            "%s. For those, tokenize the text again for a new run, without data.rebuild_tokenizer.",
            data.tokenizer,
        )
    return data


def _end_of_document_id(config: Config, data: DataSettings, has_text: bool) -> int | None:
    """Return `data.eod_id`, or else the tokenizer's end token if the job has to tell documents apart."""
    is_needed = has_text or data.mask_documents or data.mask_eod_loss
    if data.eod_id is not None or not is_needed:
        return data.eod_id
    eod_id = None
    # Beside data that another tokenizer made, `bytes` is only the default, and its id would be a wrong guess.
    if has_text or data.synthetic or data.tokenizer != "bytes":
        eod_id = load_tokenizer(TokenizerChoice.of(data)).eod_id
    if eod_id is None:
        raise config.blame("data.eod_id", "is needed to tell documents apart, and no tokenizer gives it. Set it.")
    return eod_id


def _with_derived_shape(config: Config) -> Config:
    """Write the values that the shape derives, such as `head_dim`, into the model's section."""
    settings = Shape.of(config).settings()
    del settings["seq_len"]
    # These two stay as the user wrote them.
    del settings["layer_types"]
    del settings["parts"]
    for key in LAYER_LISTS:
        layers = getattr(config.model, key)
        if isinstance(layers, str):  # a slice of layers stays one, so that it follows a later override of the depth
            settings[key] = layers
    if config.model.positions != "learned":
        del settings["max_positions"]
    return config.updated(model=settings)
