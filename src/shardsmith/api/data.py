"""`data prepare` and `data inspect`."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from shardsmith.api.configs import load_config
from shardsmith.config.native import as_override
from shardsmith.config.plugins import with_plugins
from shardsmith.config.settings import Config, DataSettings
from shardsmith.config.stages import stage_at
from shardsmith.config.stored import run_config
from shardsmith.config.validation import complete, with_shape
from shardsmith.data.documents import format_of
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.listing import log_matches, match_paths, pair_at
from shardsmith.data.loss_masks import masked_tables
from shardsmith.data.objections import raise_first
from shardsmith.data.provenance import Notes, digest_of
from shardsmith.data.samples import StoredSamples
from shardsmith.data.tokenizers import Tokenizer, TokenizerChoice, load_tokenizer
from shardsmith.data.tokenizing import Recipe, log_special_tokens, write_tokens
from shardsmith.errors import InputError
from shardsmith.files import LineFollower
from shardsmith.outputs import not_replaceable_error
from shardsmith.resolve.data import starts_documents
from shardsmith.resolve.parents import parent_of
from shardsmith.resolve.resuming import order_to_inspect
from shardsmith.run_folder import RunFolder
from shardsmith.trainers.loading import read_draft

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
        given |= {"paths": paths, "names": None, "weights": None, "stages": [], "file_list": None}
    draft = read_draft([argument for argument in arguments if _is_config(argument)])
    data, model = draft.values.get("data", {}), draft.values.get("model")
    draft.values = {
        "model": {"layers": 1, "hidden": 2, "heads": 1},
        "train": {"global_batch": 1},
        "run": {"plugins": draft.plugins},
    }
    draft.values["data"] = {"seq_len": 1} | data | given if isinstance(data, dict) else data
    settings = with_shape(with_plugins(complete(draft), is_trusted=bool(given.get("trust_remote_code")))).data
    continues_weights = isinstance(model, dict) and model.get("from_hf") and model.get("load_weights", True)
    return settings.model_copy(update={"bos": starts_documents(settings, bool(continues_weights))})


def _refuse_to_replace(prefix: Path) -> None:
    if there := pair_at(prefix):
        with suppress(InputError):
            if Notes.read(prefix, digest_of(IndexedDataset(prefix).tokens)):
                return
        raise not_replaceable_error(there[-1], "data prepare")


def prepare(
    data: DataSettings,
    output: Path,
    append_eod: bool = True,
    workers: int | None = None,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
    force: bool = False,
) -> dict[str, Any]:
    """Tokenizes `data.paths` into one dataset. `on_progress` gets the bytes that are read, and their total."""
    started, prefix = time.perf_counter(), _prefix(output)
    if output.is_dir():
        raise InputError(f"{output} is a folder. Give the files' prefix, such as {output / 'corpus'}.")
    if not data.paths or data.weights:
        problem = "one dataset cannot keep data.weights. Prepare each path alone" if data.paths else "name some files"
        raise InputError(f"To prepare data, {problem}.")
    if not force:
        _refuse_to_replace(prefix)
    matches = match_paths(data.model_copy(update={"synthetic": False}), ignores_datasets=True)
    files, recipe = [file for match in matches for file in match.files], Recipe.of(data)
    raise_first(masked_tables(files), data)
    tokenizer, eod_id = load_tokenizer(recipe.tokenizer), recipe.eod_id
    if append_eod and eod_id is None and not all(file.holds_ids(data.text_key) for file in files):
        raise InputError(f"{data.tokenizer} has no token that ends a document. Pass --eod-id, or --no-append-eod.")
    if append_eod and (eod_id or 0) >= tokenizer.vocab:
        log.warning("The id %d is beyond the tokenizer's %d, so model.vocab must cover it.", eod_id, tokenizer.vocab)
    log_matches(matches)
    done, total = 0, sum(file.path.stat().st_size for file in files)

    def advance(more: int) -> None:
        nonlocal done
        on_progress(done := done + more, total)

    recipe = recipe if append_eod else recipe._replace(eod_id=None)
    log_special_tokens(write_tokens(files, recipe, prefix, workers, advance).special_tokens)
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
    if prefix.is_file() and format_of(prefix) == "tokens":
        raise InputError(f"{prefix} has tokens, and no index of documents. See its samples with --step N and a config.")
    dataset, tokenizer = IndexedDataset(_prefix(prefix)), load_tokenizer(choice or TokenizerChoice())
    count = min(count, dataset.num_documents)
    numbers = [index * dataset.num_documents // count for index in range(count)]
    return _counts(dataset) | {
        "samples": [
            {"document": number} | _shown(dataset.document(number), tokenizer, max_tokens) for number in numbers
        ]
    }


def _sample_range(config: Config, step: int, lines: Iterable[dict[str, Any]]) -> tuple[int, int]:
    """The run's own count holds even where its batch was changed on the way."""
    ends = deque([(0, 0)], 2)
    ends.extend((line["step"], line["consumed_samples"]) for line in takewhile(lambda one: one["step"] <= step, lines))
    last, consumed = ends[-1]
    if last == step and len(ends) > 1 and ends[0][0] == step - 1:
        return ends[0][1], consumed
    before, after, then = (stage_at(config, one).samples_after(one) for one in (step - 1, step, last))
    return consumed + before - then, consumed + after - then


def inspect_step(
    sources: Sequence[str],
    step: int,
    choice: TokenizerChoice | None,
    count: int | None,
    max_tokens: int,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """The samples of a step, for a config or a run's folder."""
    if is_of_the_run := len(sources) == 1 and Path(sources[0]).is_dir():
        config = run_config(RunFolder(Path(sources[0])))
    else:
        config = with_shape(load_config(*(RunFolder(Path(s)).config if Path(s).is_dir() else s for s in sources)))
    config = with_plugins(config, trust_remote_code)
    if config.data.synthetic:
        raise config.blame("data.synthetic", "gives random tokens, which show nothing.")
    if step > config.train.steps:
        log.warning(
            "Step %d is past train.steps = %d. These are the samples that it would read.", step, config.train.steps
        )
    config, order, goes_on = order_to_inspect(config, is_of_the_run)
    samples, tokenizer = (
        StoredSamples(order, config, "train"),
        load_tokenizer(choice or TokenizerChoice.of(config.data)),
    )
    lines: Iterable[dict[str, Any]] = LineFollower(RunFolder(Path(config.run.dir)).metrics) if goes_on else []
    if (parent := parent_of(config)) and not parent.weights_only:
        if step <= parent.step:
            raise InputError(f"This run begins after step {parent.step:,}. Inspect its parent, {parent.run}.")
        lines = chain([{"step": parent.step, "consumed_samples": parent.samples}], lines)
    first, end = _sample_range(config, step, lines)
    found = []
    for number in range(first, end)[:count]:
        source, position = samples.locate(number)
        if source.origins:
            file, position = source.file_at(position)
        else:  # its files are not on record
            window = order.locate("train", number)
            file, position = order.streams[window.stream].label, window.start
        place = {"sample": number, "source": file, "position": position}
        found.append(place | _shown(samples[number], tokenizer, max_tokens))
    return {"step": step, "first_sample": first, "batch": end - first, "samples": found}
