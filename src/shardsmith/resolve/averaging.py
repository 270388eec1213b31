"""`--average`: which of a run's checkpoints are averaged, and whether they can be."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path

from shardsmith.checkpoint import catalog
from shardsmith.checkpoint.identity import check_one_model
from shardsmith.config.families import find_model_type
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.huggingface.writing import config_json
from shardsmith.resolve.saved import Saved, stored_at
from shardsmith.run_folder import RunFolder

AverageLike = str | Sequence[int]  # "100,200,300", "last:3", or the steps themselves

_KEEPING_REMEDY = (
    f"To keep more checkpoints, raise run.keep_last, or put an empty file named {catalog.MILESTONE} in each."
)


def open_checkpoints(
    run: RunFolder, step: int | None, average: AverageLike | None, trust_remote_code: bool = False
) -> tuple[list[Saved], Config]:
    """Open the checkpoints of `average`, oldest first, or else the one of `step`. The config is that of the newest."""
    if average is None:
        saved, config = stored_at(run, step, trust_remote_code)
        return [saved], config
    if step is not None:
        raise InputError("--step cannot go with --average, which names its own steps. Remove one.")

    steps = _steps_of(average, run.checkpoints)
    newest, config = stored_at(run, steps[-1], trust_remote_code)
    checkpoints = []
    for earlier_step in steps[:-1]:
        earlier = Saved.within(run, config, earlier_step)
        assert earlier
        check_one_model(earlier.manifest["identity"], newest.manifest["identity"], earlier.step, newest.step)
        checkpoints.append(earlier)
    return [*checkpoints, newest], config


def _steps_of(average: AverageLike, root: Path) -> list[int]:
    """Return the steps that `average` names among the checkpoints in `root`, in ascending order."""
    text = ",".join(map(str, average)) if isinstance(average, Sequence) and not isinstance(average, str) else average
    text = str(text).strip()
    if match := re.fullmatch(r"last:\s*([1-9][0-9]{0,17})", text):
        count = int(match[1])
        saved = catalog.saved_steps(root)
        if len(saved) < count:
            raise InputError(
                f"--average {text} needs more checkpoints than {root} has: {saved or 'none'}. {_KEEPING_REMEDY}"
            )
        return saved[-count:]

    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
        raise InputError(f"--average {text!r} should be steps such as 800,900,1000, or last:N with N of 1 or more.")
    steps = sorted(map(int, words))
    for step in steps:
        if steps.count(step) > 1:
            raise InputError(f"--average names step {step} more than once. All steps weigh the same, so name it once.")
    return [catalog.chosen_step(root, step) for step in steps]


def steps_in_words(step: int, averaged_steps: Sequence[int]) -> str:
    """Name the weights that a command has used, as "step 300" or "the average of steps 200, 300"."""
    if len(averaged_steps) > 1:
        return f"the average of steps {', '.join(map(str, averaged_steps))}"
    return f"step {step}"


@contextmanager
def watching_for_removal(checkpoints: Sequence[Saved]) -> Iterator[None]:
    """Refuse the work of the body if a run that is still training deletes or replaces a checkpoint under it."""
    try:
        yield
    except Exception:
        for saved in checkpoints:
            if not saved.folder.exists():
                raise InputError(
                    f"{saved.folder} was deleted while it was read, as a run that is still training does with its "
                    f"older checkpoints. {_KEEPING_REMEDY}"
                ) from None
        raise
    for saved in checkpoints:
        if saved.folder.exists() and catalog.read_manifest(saved.folder)["files"] != saved.manifest["files"]:
            raise InputError(f"{saved.folder} was replaced while it was read, since the run went back. Try again.")


def record_average(checkpoints: Sequence[Saved], config: Config, export: Path) -> None:
    """Write into an export which steps it is the mean of, with what a branch needs to know of the newest."""
    newest = checkpoints[-1]
    identity = deepcopy(newest.manifest["identity"])
    _, model_type = find_model_type(config_json(config)["model_type"])
    if not model_type.has_prediction_layers:
        identity["model"]["model.prediction_layers"] = 0
    record = {"averaged_steps": [saved.step for saved in checkpoints], "state": newest.state, "identity": identity}
    with suppress(InputError):  # format version 1 stores no order, and the data to rebuild it from may be gone
        record["data"] = newest.order(config).model_dump(mode="json")
    catalog.write_manifest(export, record, catalog.AVERAGE_RECORD)
