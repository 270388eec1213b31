"""Calls a function once a module is imported, so that a script still decides when, and in what environment, that is."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any


class _Finder:
    """Finds one module as the other finders would, and has its loader call a function afterwards."""

    def __init__(self, name: str, then: Callable[[Any], object]) -> None:
        self._name = name
        self._then = then
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve other modules too
                self._then(module)

        spec.loader.exec_module = execute_and_call
        return spec


def after_import(name: str, then: Callable[[Any], object]) -> None:
    """Call `then` with a module as soon as it has been imported, which may be now."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, then))
