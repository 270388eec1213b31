"""From format version 1 to 2. What version 1 did by fixed rules becomes ordinary settings and an ordinary data order.

Its manifest leaves much to the run's `config.yaml`, so that is kept beside the checkpoints before a start replaces it.

`upgraded` converts the manifest when it is read, and `data_order` then rebuilds the order of samples. Version 1 stored
only a fingerprint of its data, so that means trying listings of files until one has that fingerprint. Throughout,
`then` is the settings of the version 1 run, and `now` or `config` those of this start.
"""

import glob
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from shardsmith.checkpoint import catalog
from shardsmith.checkpoint.identity import TOKENIZER_FILES, WEIGHT_FILES, content_identity
from shardsmith.config.learning_rate import learning_rate
from shardsmith.config.names import folder_and_name
from shardsmith.config.native import read_file
from shardsmith.config.secrets import without_commands
from shardsmith.config.settings import Config, DataSettings
from shardsmith.config.stored import read_stored
from shardsmith.data.documents import DataFile
from shardsmith.data.listing import Match, entries, list_entry, match_paths, pair_at
from shardsmith.data.mixing import plain_order
from shardsmith.data.order import DataOrder
from shardsmith.data.reconciliation import reconcile_sources
from shardsmith.data.sources import fingerprint, mix_digest, sources_of
from shardsmith.errors import InputError
from shardsmith.files import LineFollower, write_atomically
from shardsmith.run_folder import RunFolder

_FINGERPRINT = "data.paths and data.weights (fingerprint)"
_FORMATS: dict[str, str] = {".parquet": "parquet", ".pq": "parquet"}
_FORMATS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl")


def _kept_config(folder: RunFolder) -> Path:
    """Return the path at which the config of a version 1 run is kept."""
    return folder.checkpoints / "version-1.yaml"


def keep_config(folder: RunFolder) -> None:
    """Copy the run's config beside its checkpoints, once, if the oldest of them is of version 1."""
    if not folder.config.exists() or _kept_config(folder).exists():
        return
    steps = catalog.saved_steps(folder.checkpoints)
    if not steps:
        return
    with suppress(InputError):  # nothing resumes from a damaged checkpoint
        oldest = catalog.read_manifest(catalog.step_folder(folder.checkpoints, steps[0]))
        if oldest["format_version"] == 1:
            write_atomically(_kept_config(folder), yaml.safe_dump(without_commands(read_file(folder.config))))


def _its_config(folder: RunFolder, config: Config) -> Config:
    """Return the best record of the version 1 run's settings: the kept config, the stored one, or today's."""
    return read_stored(folder, _kept_config(folder)) or read_stored(folder) or config


def _file(path: Path) -> DataFile:
    """Give a file the format that version 1 took from its suffix."""
    if path.suffix in (".bin", ".idx"):
        return DataFile(path.with_suffix(""), "indexed")
    name = Path(path.name.lower())
    suffix = name.with_suffix("").suffix if name.suffix in (".gz", ".zst", ".zstd", ".bz2", ".xz") else name.suffix
    return DataFile(path, _FORMATS.get(suffix, "text"))


def _matches(data: DataSettings) -> list[Match]:
    """List the data as version 1 did: every file that an entry reached, as often as it did."""
    matches = []
    for entry, weight, name in entries(data):
        path = Path(entry).expanduser()
        pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
        paths = pair_at(path)
        if not paths and path.is_file():
            paths = [path]
        if not paths:
            names = glob.glob(pattern, recursive=True) or glob.glob(f"{pattern}.idx", recursive=True)  # noqa: PTH207
            paths = [Path(name) for name in sorted(names) if Path(name).is_file()]
        if not paths:
            raise InputError(f"{entry} is gone.")
        matches.append(Match(entry, list(dict.fromkeys(map(_file, paths))), weight, name=name))
    return matches


def _listings(then: DataSettings, now: DataSettings) -> Iterator[tuple[DataSettings, list[Match]]]:
    """Yield each listing of files that the run may have had, with the settings that give it.

    The run's data may have moved, or this start may change the mix, or both.
    """
    moved = now.model_copy(update={"weights": then.weights}) if len(then.paths) == len(now.paths) else now
    # `moved` is today's paths with the old weights.
    for data in (then, moved, now):
        with suppress(InputError):
            if matches := _matches(data):
                yield data, matches


def _formats(then: DataSettings, now: DataSettings) -> dict[str, str]:
    """Return `data.formats` for the files of version 1 that would now be left out or read in another way."""
    formats: dict[str, str] = {}
    for data, matches in _listings(then, now):
        for match in matches:
            today = set()
            with suppress(InputError):
                plain = data.model_copy(update={"formats": {}})
                plain._unchecked = frozenset(folder_and_name(file.path) for file in match.files)
                today = set(list_entry(match.entry, plain).files)
            for file in match.files:
                if file not in today:
                    suffix = ".idx" if file.format == "indexed" else ""
                    formats[file.path.name + suffix] = file.format
        # The first listing is the likeliest, and only that one is used.
        break
    return formats


def _reading_in_1(then: DataSettings, now: DataSettings) -> dict[str, Any]:
    """Describe how version 1 read data: it checked no file, and let transformers rebuild the tokenizer."""
    _, matches = next(_listings(then, now), (then, []))
    files = [file for match in matches for file in match.files]
    return {
        "data.rebuild_tokenizer": any(file.format != "indexed" for file in files) or not files,
        "unchecked": [folder_and_name(file.path) for file in files],
    }


def upgraded(manifest: dict[str, Any], folder: RunFolder, config: Config) -> dict[str, Any]:
    """Bring a version 1 manifest up to version 2, except for the data order, for which the data must be opened."""
    then = _its_config(folder, config)
    state = manifest["state"]
    model = manifest["identity"]["model"]
    recipe = manifest["identity"]["recipe"]
    start = {"model.init_std": then.model.init_std, "model.residual_init_std": then.model.residual_init_std}
    start["model.from_hf"] = content_identity(then.model.pretrained, WEIGHT_FILES)  # type: ignore[assignment]
    name = recipe["data.tokenizer"]
    tokenizer = content_identity(then.data.tokenizer if then.data.tokenizer.endswith(name) else name, TOKENIZER_FILES)
    reading = {"data.tokenizer": tokenizer, "data.special_tokens": "parse", "data.bos": False}
    identity = {
        "model": model | start,
        "recipe": recipe | reading | {"run.eval_batches": then.run.eval_batches},
        "kept": {"data.formats": _formats(then.data, config.data)} | _reading_in_1(then.data, config.data),
    }
    first_loss = next((line["loss"] for line in LineFollower(folder.metrics) if line["loss"] is not None), None)
    line = folder.metrics_of(state["step"])  # since people extend a run by editing its config
    schedule = {"lr": line["lr"] if line else learning_rate(then, state["step"]), "steps": None, "rewarm": None}
    return manifest | {"identity": identity, "state": state | schedule | {"health": {"first_loss": first_loss}}}


def data_order(manifest: dict[str, Any], folder: RunFolder, checkpoint: Path, config: Config) -> DataOrder:
    """Rebuild the data order of an upgraded manifest, from the listing that matches its fingerprint.

    An order's `mix` is a digest of the sources and their weights, by which a resume notices that those have changed.
    If the data is gone, the order has no streams, and its `mix` is "unknown", which equals no digest.
    """
    recipe = manifest["identity"]["recipe"]
    formats = manifest["identity"]["kept"]["data.formats"]
    if recipe[_FINGERPRINT] == "synthetic":
        return DataOrder()
    fixed = {key: recipe[f"data.{key}"] for key in ("seq_len", "split", "eod_id", "special_tokens", "bos")}
    fixed |= {"formats": formats, "cache_dir": config.data.cache_dir, "synthetic": False}
    fixed["rebuild_tokenizer"] = manifest["identity"]["kept"]["data.rebuild_tokenizer"]
    train = {key: recipe[f"train.{key}"] for key in ("seed", "global_batch")}
    stored = _its_config(folder, config)
    made_at = (checkpoint / catalog.MANIFEST).stat().st_mtime
    listings = list(_listings(stored.data, config.data))
    older_listings = [(data, _as_of(made_at, matches)) for data, matches in listings]
    for data, matches in listings + older_listings:
        then = config.updated(data=dict(data) | fixed, train=train, run={"eval_batches": recipe["run.eval_batches"]})
        with suppress(InputError):
            sources = sources_of(matches, then)
            if fingerprint(sources) == recipe[_FINGERPRINT]:
                order = plain_order(sources, then)
                if any(matches is whole for _, whole in listings):
                    sources_today = sources_of(match_paths(then.data), then)
                    order.mix = mix_digest(reconcile_sources(sources_today, order))
                else:
                    order.mix = "less"  # files have been added since, so no digest may match
                return order
    if listings and listings[0][0] is stored.data:
        raise InputError(
            f"The data or the weights that {folder.config} names are no longer those of {checkpoint}, whose format has "
            "no positions of its own, so going on would repeat samples. Put them back, and take one step: after that "
            "they may change. To start all data anew instead, move it to another path."
        )
    return DataOrder(mix="unknown")


def _as_of(time: float, matches: list[Match]) -> list[Match]:
    """Leave out of a listing the files that have been added to a folder since `time`."""

    def is_older(file: DataFile) -> bool:
        suffix = ".bin" if file.format == "indexed" else ""
        return Path(f"{file.path}{suffix}").stat().st_mtime <= time

    return [match._replace(files=list(filter(is_older, match.files)) or match.files) for match in matches]
