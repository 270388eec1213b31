"""Reads another trainer's output: its steps, its memory, and why it failed. Fields are found by name."""

import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.config.tuning import BackendSettings
from shardsmith.errors import in_one_line
from shardsmith.launch.failures import ECHO, OUT_OF_MEMORY
from shardsmith.trainers.common import batch_probe

# Matches the ": 1.5e-3" of "lm loss: 1.5e-3", and captures the number.
_NUMBER = r"[:= ]+([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"  # after a field's name
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ERROR = re.compile(
    r"\b\w*(?:Error|Exception)\b: \S.*|\berror: \S.*|\bAssertionError\b|\S+: (?:No such file|command not).*"
)
_RANK_LABEL = re.compile(r"^\[(rank|default)\d+\]:")
# A new traceback, or a logger's line with its time or level.
_AFTER_AN_ERROR = re.compile(r"Traceback|During handling|The above exception|\d\d:\d\d:\d\d|^\W*(INFO|WARNING)|^={20}")
_KILLED = re.compile(r"Signal 9 \(SIGKILL\)|exitcode ?: ?-9|return code = -9")
_TELLS_BATCH = re.compile("elapsed time per iteration|Trainer is initialized with")
_BATCH_IN_TOKENS = re.compile(r", (\d+) tokens per train step,.* maximum context length ([1-9]\d*)")  # torchtitan 0.4
_OVERFLOW = re.compile("OVERFLOW!|Overflow detected")
_TORCHTITAN_MEMORY = re.compile(r"\bmemory: +(\d+\.\d+)GiB\(")
_MAX_ERROR_LENGTH = 2000  # characters
_MAX_OUT_OF_MEMORY_LENGTH = 300
_MILLISECONDS_PER_SECOND = 1000
_MIB_PER_GIB = 1024


class Step(NamedTuple):
    """One step of training, as a log's line reports it."""

    figure: float  # seconds, or a metric turned so that lower is better
    is_update: bool = True  # False for a step that overflowed, and left the weights alone
    # NaN if the trainer's lines usually show a loss and this one does not. None if they are not expected to.
    loss: float | None = None
    # The step's number, for a trainer whose ranks all print each step and may share a log. Repeats are skipped by it.
    number: int | None = None
    grad_norm: float | None = None  # None if the trainer's lines do not show it


def _field(name: str, line: str) -> float | None:
    """Return the number that follows a name in the line. `name` is a pattern, whose spaces match underscores too."""
    match = re.search(name.replace(" ", "[ _]") + _NUMBER, line, re.IGNORECASE)
    return float(match[1]) if match else None


def _positive_field(name: str, line: str) -> float | None:
    """Return a time or a size in the line, which is no use unless it is positive and finite."""
    value = _field(name, line)
    return value if value and 0 < value < math.inf else None


def megatron_step(line: str) -> Step | None:
    """Read a step's line of Megatron-LM, old or new, of Megatron-DeepSpeed and its ALCF fork, or of NeoX."""
    milliseconds = _positive_field(r"elapsed time per iteration \(?ms\)?", line)
    if not milliseconds:
        return None
    loss = _field("lm loss" if re.search("lm[ _]loss", line) else "loss", line)
    return Step(
        figure=milliseconds / _MILLISECONDS_PER_SECOND,
        is_update=not _field("number of skipped iterations", line),
        loss=math.nan if loss is None else loss,  # each of them leaves out a loss that is NaN
    )


def deepspeed_step(line: str) -> Step | None:
    """Read a step's line of DeepSpeed's pipeline engine, or the plain engine's breakdown of a step's time."""
    if seconds := _positive_field(r"iter time \(s\)", line):
        return Step(figure=seconds, loss=_field("loss", line))
    if "time (ms)" not in line or "_microstep" in line:
        return None
    forward_ms = _positive_field(r"\b(?:fwd|forward)", line)
    backward_ms = _positive_field(r"\b(?:bwd|backward)", line)
    update_ms = _positive_field(r"\bstep", line) or 0.0
    if not forward_ms or not backward_ms:
        return None
    return Step(figure=sum([forward_ms, backward_ms, update_ms]) / _MILLISECONDS_PER_SECOND)


def pattern_step(backend: BackendSettings) -> Callable[[str], Step | None]:
    """Return a reader of steps that goes by the user's `backend.step_pattern` and `backend.step_unit`.

    The pattern's first group is the figure. The unit "higher" means that more is better, as with a throughput, so such
    a figure is turned into its reciprocal.
    """
    pattern = re.compile(backend.step_pattern or "")

    def read(line: str) -> Step | None:
        match = pattern.search(line)
        if not match:
            return None
        figure = _positive_field("^", f" {match[1]}".replace(",", ""))  # a field with no name
        if not figure:
            return None
        if backend.step_unit == "ms":
            figure /= _MILLISECONDS_PER_SECOND
        elif backend.step_unit == "higher":
            figure = 1 / figure
        if step := megatron_step(line):
            return step._replace(figure=figure)
        return Step(figure=figure, loss=_field(r"\bloss", line))

    return read


class Logs:
    """Follows a log per process. The steps are those of the first to show any, since several ranks may print each.

    Each log is read from the byte at `offset`, or by default from where it ends now.
    """

    def __init__(self, paths: list[Path], read_step: Callable[[str], Step | None], offset: int | None = None) -> None:
        self.paths = paths
        self.main: Path | None = None  # the log whose steps count
        self.batch: dict[str, Any] = {}  # as `check_batch` takes it
        self.peak_gib: float | None = None
        self.out_of_memory: tuple[Path, str] | None = None  # the first log to tell of that, and its line
        self._read_step = read_step
        if offset is None:
            self._offsets = {path: path.stat().st_size if path.exists() else 0 for path in paths}
        else:
            self._offsets = dict.fromkeys(paths, offset)
        self._has_overflowed = False  # since the last step
        self._last_step_number = 0
        self._errors: dict[Path, str] = {}
        self._amid_error: set[Path] = set()  # the logs whose next lines may still be part of an error

    def new_lines(self, is_finished: bool = False) -> Iterator[tuple[Path, str]]:
        """Yield the lines not yet read, which end in LF, CR or both. Until the logs are finished, the last may grow."""
        for path in filter(Path.exists, self._offsets):
            # Latin-1 has a character for each byte, so that a line's length is its size in the file.
            with path.open(encoding="latin-1", newline="") as file:
                file.seek(self._offsets[path])
                for raw in file:
                    if not is_finished and not raw.endswith(("\n", "\r")):
                        continue
                    self._offsets[path] += len(raw)
                    decoded = raw.encode("latin-1").decode(errors="replace")
                    line = _COLOUR.sub("", decoded.rstrip())
                    self._note_memory(path, line)
                    self._note_error(path, line)
                    self._note_batch(line)
                    if _OVERFLOW.search(line):
                        self._has_overflowed = True
                    yield path, line

    def _note_memory(self, path: Path, line: str) -> None:
        """Keep the highest peak that Megatron's or torchtitan's lines report, and the first sign of running out."""
        if allocated_mib := _positive_field("max allocated", line):
            self.peak_gib = max(self.peak_gib or 0, allocated_mib / _MIB_PER_GIB)
        if reserved := _TORCHTITAN_MEMORY.search(line):
            self.peak_gib = max(self.peak_gib or 0, float(reserved[1])) or None
        if not self.out_of_memory and (OUT_OF_MEMORY.search(line) or _KILLED.search(line)):
            self.out_of_memory = (path, line.strip()[:_MAX_OUT_OF_MEMORY_LENGTH])

    def _note_error(self, path: Path, line: str) -> None:
        """Keep each log's last error, with the lines that continue it. An echo of another rank's replaces none."""
        error = _ERROR.search(line[:_MAX_ERROR_LENGTH])
        if error and (path not in self._errors or not ECHO.search(line)):
            self._errors[path] = error[0]
            self._amid_error.add(path)
        elif path in self._amid_error:
            if len(self._errors[path]) < _MAX_ERROR_LENGTH and not _AFTER_AN_ERROR.search(line):
                self._errors[path] += f" {_RANK_LABEL.sub('', line)}"
            else:
                self._amid_error.remove(path)

    def _note_batch(self, line: str) -> None:
        """Keep the batch that `batch_probe.py` has printed, or the global batch in the trainer's own line."""
        if batch_probe.MARK in line:
            self.batch, _ = json.JSONDecoder().raw_decode(line.partition(batch_probe.MARK)[2])
        elif _TELLS_BATCH.search(line) and (batch := _positive_field("global batch size", line)):
            self.batch = {"global_batch": int(batch)}
        elif in_tokens := _BATCH_IN_TOKENS.search(line):
            self.batch = {"global_batch": int(in_tokens[1]) // int(in_tokens[2])}

    def new_steps(self) -> Iterator[Step]:
        """Yield the steps in the lines not yet read, each once."""
        for path, line in self.new_lines():
            if self.main not in (None, path):
                continue
            step = self._read_step(line)
            if not step or (step.number and step.number <= self._last_step_number):
                continue
            self.main = path
            self._last_step_number = step.number or 0
            if self._has_overflowed:
                step = step._replace(is_update=False)
                self._has_overflowed = False
            yield step

    def cause(self) -> tuple[Path, str] | None:
        """Return the error that is most likely to be the first, and not an echo of another, with its log.

        An echo is what a rank says when it has only lost its peer, or what a launcher says of any failure.
        """
        errors = [(path, in_one_line(text)) for path, text in self._errors.items()]
        for path, text in errors:
            if not ECHO.search(text):
                return path, text
        return errors[0] if errors else None
