"""`data prepare` and `data inspect`."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardsmith.api.configs import load_config
from shardsmith.api.resolving import resolve_model
from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config, DataSettings
from shardsmith.config.validation import complete, with_shape
from shardsmith.data.documents import format_of
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.samples import StoredSamples
from shardsmith.data.sources import files_of, prepare_sources
from shardsmith.data.tokenizers import Tokenizer, TokenizerChoice, load_tokenizer
from shardsmith.data.tokenizing import Recipe, write_tokens
from shardsmith.dialects.loading import read_draft
from shardsmith.dialects.native import as_override
from shardsmith.errors import InputError
from shardsmith.files import LineFollower
from shardsmith.run_folder import RunFolder

log = logging.getLogger(__name__)

_PAIR = (".bin", ".idx")


def _is_config(argument: str) -> bool:
    found = as_override(argument)
    return found.key.partition(".")[0] in Config.model_fields if found else argument.endswith((".yaml", ".yml"))


def _prefix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in _PAIR else path


def data_settings(arguments: Sequence[str], options: dict[str, Any]) -> DataSettings:
    """Of configs and overrides that may lack all else. The other arguments are `paths`, and None is no option."""
    given = {key: value for key, value in options.items() if value is not None}
    if paths := [argument for argument in arguments if not _is_config(argument)]:
        given |= {"paths": paths, "weights": None, "file_list": None}
    draft = read_draft([argument for argument in arguments if _is_config(argument)])
    data = draft.values.get("data", {})
    draft.values = {"model": {"layers": 1, "hidden": 2, "heads": 1}, "train": {"global_batch": 1}}
    draft.values["data"] = {"seq_len": 1} | data | given if isinstance(data, dict) else data
    return with_shape(complete(draft)).data


def prepare(
    data: DataSettings,
    output: Path,
    append_eod: bool = True,
    workers: int | None = None,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> dict[str, Any]:
    """Tokenizes `data.paths` into one dataset. `on_progress` gets the bytes that are read, and their total."""
    started, prefix, files = time.perf_counter(), _prefix(output), []
    if output.is_dir():
        raise InputError(f"{output} is a folder. Give the files' prefix, such as {output / 'corpus'}.")
    if not data.paths or data.weights:
        problem = "one dataset cannot keep data.weights. Prepare each path alone" if data.paths else "name some files"
        raise InputError(f"To prepare data, {problem}.")
    for entry in data.paths:
        if not (found := [file for file in files_of(entry) if file.suffix not in _PAIR]):
            raise InputError(f"{entry} names no text, JSON lines or Parquet (looked from {Path.cwd()}).")
        files += found
    tokenizer = load_tokenizer(choice := TokenizerChoice.of(data))
    eod_id = tokenizer.eod_id if data.eod_id is None else data.eod_id
    if append_eod and eod_id is None:
        raise InputError(f"{data.tokenizer} has no token that ends a document. Pass --eod-id, or --no-append-eod.")
    if append_eod and (eod_id or 0) >= tokenizer.vocab:
        log.warning("The id %d is beyond the tokenizer's %d, so model.vocab must cover it.", eod_id, tokenizer.vocab)
    formats = Counter(map(format_of, files))
    log.info("Reading, by their names, %s.", " and ".join(f"{n} file(s) of {name}" for name, n in formats.items()))
    done, total = 0, sum(file.stat().st_size for file in files)

    def advance(more: int) -> None:
        nonlocal done
        on_progress(done := done + more, total)

    recipe = Recipe(choice, data.text_key, eod_id if append_eod else None)
    write_tokens(files, recipe, prefix, workers, advance)
    made_with = {"tokenizer": data.tokenizer, "vocab": tokenizer.vocab, "eod_id": recipe.eod_id}
    return (
        {"prefix": str(prefix)}
        | _counts(IndexedDataset(prefix))
        | made_with
        | {"seconds": time.perf_counter() - started}
    )


def _counts(dataset: IndexedDataset) -> dict[str, Any]:
    sizes = {"documents": dataset.num_documents, "sequences": len(dataset.lengths), "tokens": len(dataset.tokens)}
    return sizes | {"dtype": dataset.tokens.dtype.name}


def _shown(tokens: np.ndarray, tokenizer: Tokenizer | None, limit: int) -> dict[str, Any]:
    ids = tokens[: limit or None].tolist()
    is_decodable = tokenizer and all(0 <= one < tokenizer.vocab for one in ids)
    return {"tokens": len(tokens), "ids": ids, "text": tokenizer.decode(ids) if tokenizer and is_decodable else None}


def inspect_dataset(prefix: Path, choice: TokenizerChoice | None, count: int, max_tokens: int) -> dict[str, Any]:
    """Counts, and the start of `count` evenly spread documents. Without a tokenizer, ids that are bytes are decoded."""
    dataset, tokenizer = IndexedDataset(_prefix(prefix)), load_tokenizer(choice or TokenizerChoice())
    count = min(count, dataset.num_documents)
    numbers = [index * dataset.num_documents // count for index in range(count)]
    return _counts(dataset) | {
        "samples": [
            {"document": number} | _shown(dataset.document(number), tokenizer, max_tokens) for number in numbers
        ]
    }


def inspect_step(
    sources: Sequence[str], step: int, choice: TokenizerChoice | None, count: int | None, max_tokens: int
) -> dict[str, Any]:
    """The samples of a step, for a config or a run's folder."""
    folders = [RunFolder(Path(source)) for source in sources if Path(source).is_dir()]
    config = load_config(*(RunFolder(Path(one)).config if Path(one).is_dir() else one for one in sources))
    config = resolve_model(with_shape(config))
    if config.data.synthetic:
        raise config.blame("data.synthetic", "gives random tokens, which show nothing.")
    if step > config.train.steps:
        log.warning(
            "Step %d is past train.steps = %d. These are the samples that it would read.", step, config.train.steps
        )
    samples = StoredSamples(prepare_sources(config), config, "train")
    tokenizer = load_tokenizer(choice or TokenizerChoice.of(config.data))
    # The run's own count holds even where its batch was changed on the way.
    lines = [line for folder in folders for line in LineFollower(folder.metrics).read_new()]
    consumed = {line["step"]: line["consumed_samples"] for line in lines}
    first, end = (consumed.get(after) or Rampup.of(config.train).samples_after(after) for after in (step - 1, step))
    found = []
    for number in range(first, end)[:count]:
        source, position = samples.locate(number)
        place = {"sample": number, "source": source.label, "position": position}
        found.append(place | _shown(samples[number], tokenizer, max_tokens))
    return {"step": step, "first_sample": first, "batch": end - first, "samples": found}
