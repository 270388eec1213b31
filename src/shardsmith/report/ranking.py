"""Which run ended best on each source. Losses are ranked only where they are of the same data, at the same length."""

from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardsmith.config.settings import Config
from shardsmith.config.stored import read_stored
from shardsmith.data.order import DataOrder
from shardsmith.data.validation import set_of_files
from shardsmith.errors import InputError
from shardsmith.report.curves import last_losses
from shardsmith.run_folder import RunFolder

_WHOLE_SET = "val_loss"


class Ending(NamedTuple):
    """A run's last validation."""

    step: int
    losses: dict[str, float]  # by source
    seq_len: int | None
    data: dict[str, Hashable]  # by source, what is equal only for the same data. A source may be lacking


def _ending(path: Path) -> Ending | None:
    if not (found := last_losses(path)):
        return None
    step, losses = found
    folder = RunFolder(path.parent if path.suffix == ".jsonl" else path)
    config = read_stored(folder)
    if not config or not folder.data_order.exists():
        return Ending(step, losses, seq_len=None, data={})
    try:
        order = DataOrder.model_validate_json(folder.data_order.read_bytes())
    except ValueError:
        raise InputError(f"{folder.data_order} is damaged. Delete it, and the run's next start writes it.") from None
    data = _further_data(order, config) | _drawn_data(order, config)
    return Ending(step, losses, seq_len=order.phases[-1].seq_len, data=data)


def _drawn_data(order: DataOrder, config: Config) -> dict[str, Hashable]:
    """Describe each source by its files' tokens, and the whole validation set by the mix that it was drawn by."""
    if config.data.synthetic:
        return dict.fromkeys(["synthetic", _WHOLE_SET], ("synthetic", config.train.seed, config.model.vocab))
    drawn = order.held_out["validation"].streams
    mixes = (dict(enumerate(phase.units)) for phase in order.phases)
    mix = next((one for one in mixes if any(one.get(number) for number in drawn)), {})
    in_the_mix: dict[str, set[str]] = {}
    latecomers: dict[str, set[str]] = {}
    units: Counter[str] = Counter()
    for number, stream in enumerate(order.streams):
        name = stream.name or stream.label
        if stream.extents:
            (in_the_mix if mix.get(number) else latecomers).setdefault(name, set()).update(stream.parts)
            units[name] += mix.get(number, 0)
    data: dict[str, Hashable] = {name: frozenset(parts) for name, parts in (latecomers | in_the_mix).items()}
    shares = frozenset((data[name], round(units[name] / units.total(), 2)) for name in in_the_mix)
    return data | {_WHOLE_SET: shares}


def _further_data(order: DataOrder, config: Config) -> dict[str, Hashable]:
    """Describe the sets of `data.validation_paths`. Those that the run has no record of are read from their files."""
    data: dict[str, Hashable] = {name: frozenset(digests) for name, digests in order.further.items()}
    for name in config.data.validation_paths.keys() - data.keys():
        with suppress(InputError):
            data[name] = frozenset(set_of_files(name, config.data.validation_paths[name], config, most=1).digests)
    return data


def rank_endings(runs: dict[str, Path]) -> tuple[dict[str, str], list[str]]:
    """Find the run with the lowest last loss on each source that several have. Also return that in sentences."""
    endings = {name: ending for name, path in runs.items() if (ending := _ending(path))}
    sentences = []
    lengths = Counter(ending.seq_len for ending in endings.values() if ending.seq_len)
    for usual, _ in lengths.most_common(1):  # a longer context lowers the loss
        for name, ending in list(endings.items()):
            if ending.seq_len not in (usual, None):
                sentences.append(
                    f"{name} is not ranked: it ended on samples of {ending.seq_len:,} tokens, not {usual:,}."
                )
                del endings[name]
    best = {}
    for source in dict.fromkeys(source for ending in endings.values() for source in ending.losses):
        rivals = {name: ending for name, ending in endings.items() if source in ending.losses}
        if len(rivals) < 2:
            continue
        alike = _on_the_same_data(rivals, source)
        if len(alike) < 2:
            sentences.append(f"No run is ranked on {source}: no two are known to have validated on the same data.")
            continue
        ranked = sorted((rivals[name].losses[source], name, rivals[name].step) for name in alike)
        best[source] = ranked[0][1]
        listed = "; ".join(f"{name} {loss:.4f} at step {step}" for loss, name, step in ranked)
        sentences.append(f"Best on {source}: {listed}.")
        for name in [name for name in rivals if name not in alike]:
            sentences.append(f"{name} is not ranked on {source}: it is not known to have validated on the same data.")
    return best, sentences


def _on_the_same_data(rivals: dict[str, Ending], source: str) -> list[str]:
    """Return the largest group of runs for which this name stands for the same data."""
    groups: dict[Hashable, list[str]] = {}
    for name, ending in rivals.items():
        if source in ending.data:
            groups.setdefault(ending.data[source], []).append(name)
    return max(groups.values(), key=len, default=[])
