"""Shardsmith pretrains language models and finds the fastest way to spread one over the devices at hand."""

from importlib import import_module
from typing import Any

# Imported on first use, so that `shardsmith --help` is instant.
_PUBLIC = {
    "load_config": "api.configs",
    "plan": "api.planning",
    "train": "api.training",
    "tune": "api.tuning",
    "rehearse": "api.rehearsing",
    "evaluate": "api.evaluating",
    "generate": "api.generating",
    "submit": "supervisor.queueing",
    "Search": "tuner.search",
    "Forecast": "tuner.forecast",
    "Measurement": "measurement",
    "InputError": "errors",
    "RunError": "errors",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PUBLIC[name]}"), name)
