"""`layout.offload` for the trainers on DeepSpeed's engine."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardsmith.architecture.rules import Violation
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import flatten

SECTION, OLD_SWITCH = "zero_optimization.offload_optimizer", "zero_optimization.cpu_offload"
DEVICE = f"{SECTION}.device"
_PATHS = (DEVICE, OLD_SWITCH)


def _is_among(options: Iterable[str]) -> bool:
    """An option then decides, and `layout.offload` leaves the JSON alone."""
    return any(name.endswith(_PATHS) for name in options)


def is_offloaded(flat: Mapping[str, Any]) -> bool:
    return flat.get(DEVICE) in ("cpu", "nvme") or flat.get(OLD_SWITCH) is True


def offload_of(flat: Mapping[str, Any], stated: Mapping[str, Any]) -> str:
    """That of a JSON, under these native settings. Stage 0 ignores it."""
    is_option = _is_among(key for key in stated if key.startswith(("tune.options.", "backend.options.")))
    return "optimizer" if is_offloaded(flat) and stated.get("layout.zero") != 0 and not is_option else "none"


def implied_offload(stated: Mapping[str, Any]) -> dict[str, Any]:
    offload = offload_of({path: stated.get(f"backend.settings.{path}") for path in _PATHS}, stated)
    return {} if offload == "none" else {"layout.offload": offload}


def changed_offload(config: AnyConfig, layout: Layout, settings: Mapping[str, Any]) -> bool | None:
    """Whether the layout offloads, if that is not what the JSON has."""
    is_wanted = layout.offload == "optimizer"
    is_option = _is_among([*config.tune.options, *config.backend.options, *dict(layout.options)])
    return None if is_option or is_wanted == is_offloaded(flatten(settings)) else is_wanted


class Offloads:
    """Offloading needs another Adam, which DeepSpeed must compile, so a search varies it only when asked to."""

    def __init__(self, config: AnyConfig) -> None:
        self._is_listed, self._own = config.tune.space.offload is not None, config.layout.offload or "none"
        self._is_option = _is_among([*config.tune.options, *config.backend.options])
        self.allowed = {} if self._is_listed or self._own == "none" else {"offload": [self._own, "none"]}
        if self._is_listed and self._is_option:
            raise config.blame("tune.space.offload", f"and the option {DEVICE} would both decide. Remove one.")

    def violations(self, layout: Layout) -> Iterator[Violation]:
        if layout.offload != "none" and not layout.zero:
            yield Violation("offload", "offload needs zero above 0")
        elif layout.offload != "none" and self._is_option:
            yield Violation("offload", f"the option {DEVICE} decides that")
        elif layout.zero and layout.offload != self._own and not self._is_listed:
            yield Violation("offload", "DeepSpeed's offloading is varied only where tune.space.offload is set")
