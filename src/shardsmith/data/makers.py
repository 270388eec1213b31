"""Whether a run's tokens were all made by the model's tokenizer, as far as the files say or show."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardsmith.config.settings import Config, DataSettings
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.listing import UNLIKE_REMEDY
from shardsmith.data.objections import Objection
from shardsmith.data.provenance import Notes, sample_of
from shardsmith.data.raw_tokens import datatrove_metadata
from shardsmith.data.source import Source
from shardsmith.data.tokenizer_files import DEFINITION_FILE
from shardsmith.data.tokenizers import TokenizerChoice, is_changed_by_rebuilding, load_tokenizer
from shardsmith.data.tokenizing import tell_of_special_tokens
from shardsmith.errors import InputError, some_of

log = logging.getLogger(__name__)

_PADDING_IDS = 1024  # that a model's vocabulary may have beyond its tokenizer's
_PROBED_TOKENS = 2**16
_PROBED_DOCUMENTS = 64
_TELLING_TOKENS = 16  # fewer may seem to be of any width
_TOP_SHARE = 0.99  # of a type's range. Ids that have wrapped round reach beyond it, and a smaller vocabulary's do not


def _notes_of(sources: list[Source]) -> list[tuple[str, Notes]]:
    """Return the notes of the datasets that Shardsmith made from text, each with its source's label."""
    found = []
    for source in sources:
        for store in source.datasets:
            notes = Notes.read(Path(store.prefix), store.digest) if store.offset is None else None
            if notes and notes.vocabulary:
                found.append((source.label, notes))
    return found


def check_notes(sources: list[Source], data: DataSettings) -> None:
    """Refuse datasets whose notes name different tokenizers, or another than the run's."""
    known = _notes_of(sources)
    makers = {notes.vocabulary: f"{label} was tokenized with {notes.tokenizer}" for label, notes in known}
    if data.tokenizer != "bytes" and any(notes.tokenizer != data.tokenizer for _, notes in known):
        vocabulary = load_tokenizer(TokenizerChoice.of(data)).vocabulary_digest
        makers.setdefault(vocabulary, f"data.tokenizer is {data.tokenizer}")
    if len(makers) > 1:
        conflict = ", and ".join(list(makers.values())[:2])
        raise InputError(f"{conflict}, whose ids mean other things. Prepare all data with the model's tokenizer.")
    _check_splitting(known, data)
    for label in [label for label, notes in known if data.bos and notes.bos_id is None]:
        log.warning("data.bos is not honoured in %s, which was prepared without --bos.", label)
    tell_of_special_tokens(sum(notes.special_tokens for _, notes in known))


def _check_splitting(known: list[tuple[str, Notes]], data: DataSettings) -> None:
    """One vocabulary gives other ids if transformers has put another way of splitting text in place of the file's."""
    is_rebuilt = bool(data.rebuild_tokenizer)
    others = [(label, notes) for label, notes in known if notes.rebuild_tokenizer != is_rebuilt]
    if not is_rebuilt:
        others = [(label, notes) for label, notes in others if notes.is_of_rebuilt_tokenizer]
    if others and is_changed_by_rebuilding(TokenizerChoice.of(data)):
        setting = f"data.rebuild_tokenizer={str(is_rebuilt).lower()}"
        problem = f"This run has {setting}, and {others[0][0]} was prepared the other way, which gives other ids"
        raise InputError(f"{problem} for {data.tokenizer}. Prepare it again, with {setting} among the arguments.")


def shards_of_other_tokenizers(sources: list[Source], data: DataSettings) -> Iterator[Objection]:
    """Compare the tokenizers that datatrove's shards name with one another, and with that of the run's other data."""
    shards: dict[str, list[Path]] = {}
    for source in sources:
        if (metadata := datatrove_metadata(source.path)) and metadata.tokenizer:
            shards.setdefault(metadata.tokenizer, []).append(source.path)
    if not shards:
        return
    claims = {name: f"{files[0]} was tokenized with {name}" for name, files in shards.items()}
    for label, notes in _notes_of(sources):
        claims.setdefault(notes.tokenizer, f"{label} was tokenized with {notes.tokenizer}")
    if data.tokenizer != "bytes":
        claims.setdefault(data.tokenizer, f"data.tokenizer is {data.tokenizer}")
    first, *others = claims
    for name in others:
        is_same = _are_the_same(first, name, data)
        files = shards[first] + shards.get(name, [])
        if is_same is None and name not in shards:  # a model's folder or name is seldom that of its tokenizer
            log.warning("%s, and %s. They are not compared, since the first is not here.", claims[first], claims[name])
        elif not is_same:
            remedy = "Train on one tokenizer's data. If these are two names for one, correct the shards' .metadata."
            yield Objection(files, f"{claims[first]}, and {claims[name]}.", remedy)


def _are_the_same(name: str, other: str, data: DataSettings) -> bool | None:
    """Compare two tokenizers by their vocabularies, or else by their names. Return None if neither way tells."""
    digests = [_vocabulary_at_hand(one, data) for one in (name, other)]
    if all(digests):
        return digests[0] == digests[1]
    if "bytes" in (name, other):
        return False
    last_parts = {Path(one.removesuffix(f"/{DEFINITION_FILE}")).name.lower() for one in (name, other)}
    return True if len(last_parts) == 1 else None


def _vocabulary_at_hand(name: str, data: DataSettings) -> str | None:
    """A name in a data file is no reason to go to the network, so only the disk and the hub's cache are asked."""
    from huggingface_hub import try_to_load_from_cache

    try:
        if name == data.tokenizer:
            return load_tokenizer(TokenizerChoice.of(data)).vocabulary_digest
        path = name if Path(name).exists() else try_to_load_from_cache(name, DEFINITION_FILE)
        return load_tokenizer(TokenizerChoice(path)).vocabulary_digest if isinstance(path, str) else None
    except (InputError, ValueError, OSError):
        return None


def too_narrow(sources: list[Source], config: Config) -> Iterator[Objection]:
    """Find files whose type cannot hold the model's ids, unless they are plainly of a smaller vocabulary."""
    vocab = config.model.vocab or 0
    for source in sources:
        dtype = np.dtype(source.dtype)
        capacity = int(np.iinfo(dtype).max) + 1
        if vocab <= capacity + _PADDING_IDS or not source.num_tokens or _notes_of([source]):
            continue
        if sign := _sign_of_wrapping(source, capacity, config.data):
            problem = f"{source.label} holds {dtype.name}, which is too narrow for a vocabulary of {vocab:,}: {sign}."
            remedy = (
                "Tokenize the text again into 32 bits, or set model.vocab to the size of the tokenizer that made it."
            )
            yield Objection([Path(source.prefix)], problem, remedy)


def _sign_of_wrapping(source: Source, capacity: int, data: DataSettings) -> str | None:
    if data.eod_id is not None and data.eod_id >= capacity:
        return f"it cannot even hold the id that ends a document, {data.eod_id:,}"
    if sample_of(source.mapped(), _PROBED_TOKENS).max() >= _TOP_SHARE * capacity:
        return "its ids fill that type's range, so the larger ones have probably wrapped round"
    if data.tokenizer != "bytes" and load_tokenizer(TokenizerChoice.of(data)).vocab > capacity:
        return f"it cannot hold the ids of data.tokenizer, {data.tokenizer}"
    return None


def without_document_ends(sources: list[Source], data: DataSettings) -> Iterator[Objection]:
    """Find the indexed datasets in which a mask would find no document's end, since none has `data.eod_id`."""
    if not (data.mask_documents or data.mask_eod_loss):
        return
    for source in sources:
        is_users_dataset = source.offset is None and source.origins[0].path == str(Path(source.prefix).resolve())
        if not is_users_dataset or (dataset := IndexedDataset(source.prefix)).num_documents < 2:
            continue
        numbers = np.linspace(0, dataset.num_documents - 1, _PROBED_DOCUMENTS, dtype=np.int64).tolist()
        documents = (dataset.document(number) for number in numbers)
        if not any(data.eod_id in document[-1:] or data.eod_id in document[:1] for document in documents):
            problem = f"The documents of {source.label} do not end with the id {data.eod_id}, by which masks find them."
            remedy = "Set data.eod_id to the id that ends them, or prepare them again with one."
            yield Objection([Path(source.prefix)], problem, remedy)


def of_several_widths(sources: list[Source]) -> Iterator[Objection]:
    """Find the entries whose files without a header turned out to differ in width, and so are not one dataset's."""
    by_entry: dict[str, dict[str, list[Source]]] = {}
    for source in sources:
        if source.offset == 0 and source.num_tokens >= _TELLING_TOKENS:
            by_entry.setdefault(source.origins[0].entry, {}).setdefault(source.dtype, []).append(source)
    for entry, by_dtype in by_entry.items():
        if len(by_dtype) > 1:
            kinds = (f"{np.dtype(dtype)} ({some_of([one.path.name for one in of])})" for dtype, of in by_dtype.items())
            files = [one.path for of in by_dtype.values() for one in of]
            yield Objection(files, f"{entry} holds unlike arrays: {'; '.join(kinds)}.", UNLIKE_REMEDY)
