"""Checks that a run's files of tokens are all tokens, and all of the model's tokenizer, as far as the files show.

`check_notes` raises an error itself. The other public functions yield `Objection`s, which `sources.py` hands to
`raise_first`. A *claim* is a clause for a message, which says that some data or setting has a certain tokenizer.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardsmith.config.settings import Config, DataSettings
from shardsmith.data.arrays import profile_array
from shardsmith.data.documents import READ_IN_PLACE, DataFile
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.listing import Match
from shardsmith.data.objections import Objection
from shardsmith.data.provenance import Notes, sample_of
from shardsmith.data.raw_tokens import datatrove_metadata
from shardsmith.data.source import Source
from shardsmith.data.tokenizer_files import DEFINITION_FILE
from shardsmith.data.tokenizers import TokenizerChoice, is_changed_by_rebuilding, load_tokenizer
from shardsmith.data.tokenizing import log_special_tokens
from shardsmith.errors import InputError, some_of

log = logging.getLogger(__name__)

_PADDING_IDS = 1024  # how many ids a model's vocabulary may have beyond its tokenizer's
_PROBED_TOKENS = 2**16
_PROBED_DOCUMENTS = 64
_MIN_TOKENS_FOR_WIDTH = 16  # fewer may seem to be of any width
# Ids that have wrapped round reach beyond this share of their type's range, and a smaller vocabulary's do not.
_WRAPPED_SHARE = 0.99
# Text has a few very common tokens. Lengths of documents, or numbers of segments, have none. These two are limits on
# `ArrayProfile.skew`, which is how many times as frequent as the average value the commonest is.
_MIN_SKEW_OF_TEXT = 20
_MAX_SKEW_BY_CHANCE = 5


class _NotedDataset(NamedTuple):
    """A dataset that Shardsmith made from text."""

    label: str  # of the source that reads it
    notes: Notes


def _noted_datasets(sources: list[Source]) -> list[_NotedDataset]:
    """Find the datasets among the sources that Shardsmith made from text, and read their notes."""
    datasets = []
    for source in sources:
        for store in source.datasets:
            if not store.is_indexed:
                continue
            notes = Notes.read(Path(store.prefix), store.token_digest)
            if notes and notes.vocabulary:
                datasets.append(_NotedDataset(label=source.label, notes=notes))
    return datasets


def check_notes(sources: list[Source], data: DataSettings) -> None:
    """Refuse datasets whose notes name different tokenizers, or another than the run's. Log what else they say."""
    datasets = _noted_datasets(sources)
    _check_vocabularies(datasets, data)
    _check_rebuilding(datasets, data)
    for label, notes in datasets:
        if data.bos and notes.bos_id is None and not notes.has_conversations:
            log.warning("data.bos is not honoured in %s, which was prepared without --bos.", label)
    log_special_tokens(sum(dataset.notes.special_tokens for dataset in datasets))


def _check_vocabularies(datasets: list[_NotedDataset], data: DataSettings) -> None:
    """Refuse datasets whose vocabularies differ from one another, or from that of `data.tokenizer`."""
    claims = {notes.vocabulary: f"{label} was tokenized with {notes.tokenizer}" for label, notes in datasets}
    if data.tokenizer != "bytes" and any(dataset.notes.tokenizer != data.tokenizer for dataset in datasets):
        vocabulary = load_tokenizer(TokenizerChoice.of(data)).vocabulary_digest
        claims.setdefault(vocabulary, f"data.tokenizer is {data.tokenizer}")
    if len(claims) > 1:
        first, second, *_ = claims.values()
        raise InputError(
            f"{first}, and {second}, whose ids mean other things. Prepare all data with the model's tokenizer."
        )


def _check_rebuilding(datasets: list[_NotedDataset], data: DataSettings) -> None:
    """Refuse datasets that were prepared with the other value of `data.rebuild_tokenizer`, where that matters.

    One vocabulary gives other ids if transformers has put another way of splitting text in place of the file's.
    """
    if data.rebuild_tokenizer:
        setting = "data.rebuild_tokenizer=true"
        mismatched = [label for label, notes in datasets if not notes.rebuild_tokenizer]
    else:
        setting = "data.rebuild_tokenizer=false"
        mismatched = [label for label, notes in datasets if notes.is_of_rebuilt_tokenizer]
    if mismatched and is_changed_by_rebuilding(TokenizerChoice.of(data)):
        raise InputError(
            f"This run has {setting}, and {mismatched[0]} was prepared the other way, which gives other ids "
            f"for {data.tokenizer}. Prepare it again, with {setting} among the arguments."
        )


def shards_of_other_tokenizers(sources: list[Source], data: DataSettings) -> Iterator[Objection]:
    """Compare the tokenizers that datatrove's shards name with one another, and with that of the run's other data."""
    shards: dict[str, list[Path]] = {}  # by the tokenizer's name, as are the claims
    for source in sources:
        metadata = datatrove_metadata(source.path)
        if metadata and metadata.tokenizer:
            shards.setdefault(metadata.tokenizer, []).append(source.path)
    if not shards:
        return
    claims = {name: f"{files[0]} was tokenized with {name}" for name, files in shards.items()}
    for label, notes in _noted_datasets(sources):
        claims.setdefault(notes.tokenizer, f"{label} was tokenized with {notes.tokenizer}")
    if data.tokenizer != "bytes":
        claims.setdefault(data.tokenizer, f"data.tokenizer is {data.tokenizer}")

    first, *others = claims
    for name in others:
        is_same = _are_same_tokenizer(first, name, data)
        if is_same is None and name not in shards:  # a model's folder or name is seldom that of its tokenizer
            log.warning("%s, and %s. They are not compared, since the first is not here.", claims[first], claims[name])
        elif not is_same:
            yield Objection(
                files=shards[first] + shards.get(name, []),
                problem=f"{claims[first]}, and {claims[name]}.",
                remedy="Train on one tokenizer's data. If these are two names for one, correct the shards' .metadata.",
            )


def _are_same_tokenizer(name: str, other_name: str, data: DataSettings) -> bool | None:
    """Compare two tokenizers by their vocabularies, or else by their names. Return None if neither way tells."""
    digest = _local_vocabulary_digest(name, data)
    other_digest = _local_vocabulary_digest(other_name, data)
    if digest and other_digest:
        return digest == other_digest
    if "bytes" in (name, other_name):
        return False
    if _base_name(name) == _base_name(other_name):
        return True
    return None


def _base_name(tokenizer: str) -> str:
    """Shorten a tokenizer's name or path: `org/GPT2` and `/models/gpt2/tokenizer.json` are both `gpt2`."""
    return Path(tokenizer.removesuffix(f"/{DEFINITION_FILE}")).name.lower()


def _local_vocabulary_digest(name: str, data: DataSettings) -> str | None:
    """Return a tokenizer's vocabulary digest, or None if the tokenizer is not at hand.

    A name in a data file is no reason to go to the network, so only the disk and the hub's cache are asked.
    """
    from huggingface_hub import try_to_load_from_cache

    try:
        if name == data.tokenizer:
            return load_tokenizer(TokenizerChoice.of(data)).vocabulary_digest
        path = name if Path(name).exists() else try_to_load_from_cache(name, DEFINITION_FILE)
        if not isinstance(path, str):
            return None
        return load_tokenizer(TokenizerChoice(name=path)).vocabulary_digest
    except (InputError, ValueError, OSError):
        return None


def too_narrow_files(sources: list[Source], config: Config) -> Iterator[Objection]:
    """Object to files whose type cannot hold the model's ids, unless they are plainly of a smaller vocabulary.

    For example, uint16 holds 65,536 ids. If a larger vocabulary's ids were stored in it, 70,000 has wrapped round to
    4,464, which looks like any other id.
    """
    vocab = config.model.vocab or 0
    for source in sources:
        dtype = np.dtype(source.dtype)
        capacity = int(np.iinfo(dtype).max) + 1
        if vocab <= capacity + _PADDING_IDS or not source.num_tokens or _noted_datasets([source]):
            continue
        if sign := _sign_of_wrapping(source, capacity, config.data):
            problem = f"{source.label} holds {dtype.name}, which is too narrow for a vocabulary of {vocab:,}: {sign}."
            remedy = (
                "Tokenize the text again into 32 bits, or set model.vocab to the size of the tokenizer that made it."
            )
            yield Objection(files=[Path(source.prefix)], problem=problem, remedy=remedy)


def _sign_of_wrapping(source: Source, capacity: int, data: DataSettings) -> str | None:
    """Word the evidence, if there is any, that a source's ids overflowed a type with room for `capacity` ids."""
    if data.eod_id is not None and data.eod_id >= capacity:
        return f"it cannot even hold the id that ends a document, {data.eod_id:,}"
    if sample_of(source.mapped(), _PROBED_TOKENS).max() >= _WRAPPED_SHARE * capacity:
        return "its ids fill that type's range, so the larger ones have probably wrapped round"
    if data.tokenizer != "bytes" and load_tokenizer(TokenizerChoice.of(data)).vocab > capacity:
        return f"it cannot hold the ids of data.tokenizer, {data.tokenizer}"
    return None


def datasets_without_document_ends(sources: list[Source], data: DataSettings) -> Iterator[Objection]:
    """Object to the indexed datasets in which a mask would find no document's end, since none has `data.eod_id`."""
    if not (data.mask_documents or data.mask_eod_loss):
        return
    for source in sources:
        # Text that went through the cache is not checked: its origin is the text's file, and not the dataset.
        is_users_dataset = source.is_indexed and source.origins[0].path == str(Path(source.prefix).resolve())
        if source.has_conversations:  # which have bounds of their own
            continue
        if is_users_dataset and _lacks_document_ends(IndexedDataset(source.prefix), data.eod_id):
            problem = f"The documents of {source.label} do not end with the id {data.eod_id}, by which masks find them."
            remedy = "Set data.eod_id to the id that ends them, or prepare them again with one."
            yield Objection(files=[Path(source.prefix)], problem=problem, remedy=remedy)


def _lacks_document_ends(dataset: IndexedDataset, eod_id: int | None) -> bool:
    """Say whether a dataset has several documents, and none of a sample of them ends or begins with `eod_id`."""
    if dataset.num_documents < 2:
        return False
    numbers = np.linspace(0, dataset.num_documents - 1, _PROBED_DOCUMENTS, dtype=np.int64).tolist()
    documents = (dataset.document(number) for number in numbers)
    return not any(eod_id in document[-1:] or eod_id in document[:1] for document in documents)


def entries_of_unlike_arrays(matches: list[Match], data: DataSettings) -> Iterator[Objection]:
    """Object to the entries that hold arrays of several kinds, of which some cannot be the dataset's tokens."""
    for match in matches:
        files = [file for file in match.files if file.format in READ_IN_PLACE and not data.stated_format(file.path)]
        if len(files) < 2:
            continue
        names_by_description = _names_by_description(files)
        if len(names_by_description) > 1:
            yield _unlike_arrays(match.entry, [file.path for file in files], names_by_description)


def _names_by_description(files: list[DataFile]) -> dict[str, list[str]]:
    """Group the names of files by what their arrays seem to be. A file that cannot be read is in no group."""
    profiles = {file: profile_array(file) for file in files}
    has_text = any((profile.skew or 0) >= _MIN_SKEW_OF_TEXT for profile in profiles.values())
    names = defaultdict(list)
    for file, profile in profiles.items():
        description = profile.description
        if not description:
            continue
        if has_text and profile.skew is not None and profile.skew < _MAX_SKEW_BY_CHANCE:
            description = f"evenly spread values as {description}"
        names[description].append(file.content.name)
    return names


def entries_of_several_widths(sources: list[Source]) -> Iterator[Objection]:
    """Object to the entries whose files without a header turned out to differ in width, so are not one dataset's."""
    paths_by_entry: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))  # and then by type
    for source in sources:
        # An offset of 0 means raw tokens with no header before them. That of an indexed dataset is None.
        if source.offset == 0 and source.num_tokens >= _MIN_TOKENS_FOR_WIDTH:
            paths_by_entry[source.origins[0].entry][source.dtype].append(source.path)
    for entry, paths_by_dtype in paths_by_entry.items():
        if len(paths_by_dtype) < 2:
            continue
        files = []
        names_by_dtype = {}
        for dtype, paths in paths_by_dtype.items():
            files += paths
            names_by_dtype[str(np.dtype(dtype))] = [path.name for path in paths]
        yield _unlike_arrays(entry, files, names_by_dtype)


def _unlike_arrays(entry: str, files: list[Path], names_by_description: dict[str, list[str]]) -> Objection:
    """Word the objection to an entry whose files fall into several groups."""
    groups = "; ".join(f"{description} ({some_of(names)})" for description, names in names_by_description.items())
    return Objection(
        files=files,
        problem=f"{entry} holds unlike arrays: {groups}.",
        remedy="Name the files of tokens with a pattern, or with one for each kind if all are tokens.",
    )
