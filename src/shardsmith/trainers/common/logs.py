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

_NUMBER = r"[:= ]+([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"
_ERROR = re.compile(
    r"\b\w*(?:Error|Exception)\b: \S.*|\berror: \S.*|\bAssertionError\b|\S+: (?:No such file|command not).*"
)
_RANK_LABEL = re.compile(r"^\[(rank|default)\d+\]:")
# A new traceback, or a logger's line with its time or level.
_AFTER_AN_ERROR = re.compile(r"Traceback|During handling|The above exception|\d\d:\d\d:\d\d|^\W*(INFO|WARNING)|^={20}")
_KILLED = re.compile(r"Signal 9 \(SIGKILL\)|exitcode ?: ?-9|return code = -9")
_TELLS_BATCH = re.compile("elapsed time per iteration|Trainer is initialized with")
_OVERFLOW = re.compile("OVERFLOW!|Overflow detected")


class Step(NamedTuple):
    figure: float  # seconds, or a metric turned so that lower is better
    is_update: bool = True
    loss: float | None = None  # where the line has one, or should have
    number: int | None = None  # where all ranks print each step, and may share a log


def _field(name: str, line: str) -> float | None:
    found = re.search(name.replace(" ", "[ _]") + _NUMBER, line, re.IGNORECASE)
    return float(found[1]) if found else None


def _amount(name: str, line: str) -> float | None:
    """A time or a size, which is no use unless it is positive and finite."""
    value = _field(name, line)
    return value if value and 0 < value < math.inf else None


def megatron_step(line: str) -> Step | None:
    """Of Megatron-LM, old and new, Megatron-DeepSpeed, its ALCF fork, and NeoX. Each leaves out a loss that is NaN."""
    if not (milliseconds := _amount(r"elapsed time per iteration \(?ms\)?", line)):
        return None
    loss = _field("lm loss", line) if re.search("lm[ _]loss", line) else _field("loss", line)
    return Step(
        milliseconds / 1000, not _field("number of skipped iterations", line), math.nan if loss is None else loss
    )


def deepspeed_step(line: str) -> Step | None:
    if seconds := _amount(r"iter time \(s\)", line):  # the pipeline engine
        return Step(seconds, loss=_field("loss", line))
    if "time (ms)" not in line or "_microstep" in line:
        return None
    parts = [_amount(rf"\b(?:{name})", line) for name in ("fwd|forward", "bwd|backward", "step")]
    return Step(sum(filter(None, parts)) / 1000) if parts[0] and parts[1] else None


def pattern_step(backend: BackendSettings) -> Callable[[str], Step | None]:
    pattern = re.compile(backend.step_pattern or "")

    def read(line: str) -> Step | None:
        found = pattern.search(line)
        if not found or not (figure := _amount("^", f" {found[1]}".replace(",", ""))):
            return None
        scaled = {"ms": figure / 1000, "higher": 1 / figure}.get(backend.step_unit, figure)
        own = megatron_step(line)
        return own._replace(figure=scaled) if own else Step(scaled, loss=_field(r"\bloss", line))

    return read


class Logs:
    """Follows a log per process. The steps are those of the first to show any, since several ranks may print each."""

    def __init__(self, paths: list[Path], read_step: Callable[[str], Step | None], offset: int | None = None) -> None:
        self.paths, self._read_step = paths, read_step
        self._offsets = {path: path.stat().st_size if path.exists() else 0 for path in paths}
        self._offsets |= {} if offset is None else dict.fromkeys(paths, offset)
        self._has_overflowed, self._last_number = False, 0
        self._errors: dict[Path, str] = {}
        self._unfinished: set[Path] = set()  # whose last lines may still be those of an error
        self.batch: dict[str, Any] = {}  # as `check_batch` takes it
        self.main: Path | None = None
        self.peak_gib: float | None = None
        self.out_of_memory: tuple[Path, str] | None = None

    def new_lines(self, is_finished: bool = False) -> Iterator[tuple[Path, str]]:
        """Yield the lines not yet read, which end in LF, CR or both. Until the logs are finished, the last may grow."""
        for path in filter(Path.exists, self._offsets):
            # Latin-1 has a character for each byte, so that a line's length is its size in the file.
            with path.open(encoding="latin-1", newline="") as file:
                file.seek(self._offsets[path])
                for raw in file:
                    if is_finished or raw.endswith(("\n", "\r")):
                        self._offsets[path] += len(raw)
                        yield path, self._noted(path, raw.encode("latin-1").decode(errors="replace").rstrip())

    def _noted(self, path: Path, line: str) -> str:
        line = re.sub(r"\x1b\[[\d;]*m", "", line)
        if megabytes := _amount("max allocated", line):
            self.peak_gib = max(self.peak_gib or 0, megabytes / 1024)
        if reserved := re.search(r"\bmemory: +(\d+\.\d+)GiB\(", line):  # torchtitan's
            self.peak_gib = max(self.peak_gib or 0, float(reserved[1])) or None
        if not self.out_of_memory and (OUT_OF_MEMORY.search(line) or _KILLED.search(line)):
            self.out_of_memory = path, line.strip()[:300]
        if (error := _ERROR.search(line[:2000])) and (path not in self._errors or not ECHO.search(line)):
            self._errors[path] = error[0]
            self._unfinished.add(path)
        elif path in self._unfinished and len(self._errors[path]) < 2000 and not _AFTER_AN_ERROR.search(line):
            self._errors[path] += f" {_RANK_LABEL.sub('', line)}"
        else:
            self._unfinished.discard(path)
        if batch_probe.MARK in line:
            self.batch = json.JSONDecoder().raw_decode(line.partition(batch_probe.MARK)[2])[0]
        elif _TELLS_BATCH.search(line) and (batch := _amount("global batch size", line)):
            self.batch = {"global_batch": int(batch)}
        self._has_overflowed |= bool(_OVERFLOW.search(line))
        return line

    def new_steps(self) -> Iterator[Step]:
        for path, line in self.new_lines():
            if self.main in (None, path) and (step := self._read_step(line)):
                if step.number and step.number <= self._last_number:
                    continue
                self._last_number = step.number or 0
                self.main, overflowed, self._has_overflowed = path, self._has_overflowed, False
                yield step._replace(is_update=step.is_update and not overflowed)

    def cause(self) -> tuple[Path, str] | None:
        """The error most likely to be the first."""
        errors = ((path, in_one_line(text)) for path, text in self._errors.items())
        return min(errors, key=lambda item: bool(ECHO.search(item[1])), default=None)
