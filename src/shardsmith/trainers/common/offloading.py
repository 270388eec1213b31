"""`layout.offload` for the trainers on DeepSpeed's engine, whose JSON says whether the optimizer is offloaded.

Where one of `tune.options` or `backend.options` sets that key of the JSON, the option decides, and `layout.offload`
leaves the JSON alone.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardsmith.architecture.specs import Violation
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import flatten

SECTION = "zero_optimization.offload_optimizer"
DEVICE = f"{SECTION}.device"
OLD_SWITCH = "zero_optimization.cpu_offload"
_OFFLOAD_KEYS = (DEVICE, OLD_SWITCH)


def _has_offload_option(option_names: Iterable[str]) -> bool:
    """Return whether any of these options sets a key of the JSON that decides the offloading."""
    return any(name.endswith(_OFFLOAD_KEYS) for name in option_names)


def is_offloaded(flat: Mapping[str, Any]) -> bool:
    """Return whether a flattened DeepSpeed JSON offloads the optimizer."""
    return flat.get(DEVICE) in ("cpu", "nvme") or flat.get(OLD_SWITCH) is True


def offload_of(flat: Mapping[str, Any], stated: Mapping[str, Any]) -> str:
    """Return the `layout.offload` that a flattened JSON means, under the `stated` native settings."""
    option_names = [key for key in stated if key.startswith(("tune.options.", "backend.options."))]
    is_ignored = stated.get("layout.zero") == 0  # as DeepSpeed's stage 0 does
    if is_offloaded(flat) and not is_ignored and not _has_offload_option(option_names):
        return "optimizer"
    return "none"


def implied_offload(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `layout.offload` that the `backend.settings` among these native settings imply, if they offload."""
    flat = {key: stated.get(f"backend.settings.{key}") for key in _OFFLOAD_KEYS}
    offload = offload_of(flat, stated)
    return {} if offload == "none" else {"layout.offload": offload}


def changed_offload(config: AnyConfig, layout: Layout, settings: Mapping[str, Any]) -> bool | None:
    """Return whether the layout offloads, or None if the JSON in `settings` is to be left as it is."""
    if _has_offload_option([*config.tune.options, *config.backend.options, *dict(layout.options)]):
        return None
    is_wanted = layout.offload == "optimizer"
    return None if is_wanted == is_offloaded(flatten(settings)) else is_wanted


class Offloads:
    """The values of `offload` that a job's layouts may take.

    Offloading needs another Adam, which DeepSpeed must compile, so a search varies it only when asked to.
    """

    def __init__(self, config: AnyConfig) -> None:
        self._is_searched = config.tune.space.offload is not None
        self._configured = config.layout.offload or "none"
        self._option_decides = _has_offload_option([*config.tune.options, *config.backend.options])
        if self._is_searched and self._option_decides:
            raise config.blame("tune.space.offload", f"and the option {DEVICE} would both decide. Remove one.")
        # What `Trainer.space_values` adds to the search space. "none" is there for ZeRO's stage 0, which cannot
        # offload. `violations` rules it out at the other stages.
        self.allowed: dict[str, list[Any]] = {}
        if not self._is_searched and self._configured != "none":
            self.allowed["offload"] = [self._configured, "none"]

    def violations(self, layout: Layout) -> Iterator[Violation]:
        """Yield why the layout's `offload` is impossible, or is a change that the user has not asked for."""
        if layout.offload != "none" and not layout.zero:
            yield Violation("offload", "offload needs zero above 0")
        elif layout.offload != "none" and self._option_decides:
            yield Violation("offload", f"the option {DEVICE} decides that")
        elif layout.zero and layout.offload != self._configured and not self._is_searched:
            yield Violation("offload", "DeepSpeed's offloading is varied only where tune.space.offload is set")
