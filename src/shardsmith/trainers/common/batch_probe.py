"""`python batch_probe.py SCRIPT ARGS...` runs a DeepSpeed script, and prints the batch that its engine is first given.

It runs in the user's Python, which may not have Shardsmith, and imports nothing before the script does.
"""

import importlib.util
import json
import os
import runpy
import sys
from typing import Any

MARK = "shardsmith saw the batch "
_ENGINE = "deepspeed.runtime.engine"


def _shapes(value: Any) -> list[list[int]]:
    if hasattr(value, "shape"):
        return [list(value.shape)] * bool(len(value.shape))
    items = value.values() if hasattr(value, "values") else value if isinstance(value, (list, tuple)) else []
    return [shape for item in items for shape in _shapes(item)]


def _watch(module: Any) -> None:
    forward = module.DeepSpeedEngine.forward
    seen: list[Any] = []

    def watched(engine: Any, *inputs: Any, **named: Any) -> Any:
        if not seen and engine.training and engine.optimizer is not None:  # a frozen teacher has none
            seen.append({"global_batch": engine.train_batch_size(), "shape": [*_shapes([inputs, named]), []][0]})
            seen[0]["has_experts"] = bool(getattr(engine, "has_moe_layers", False))
            print(MARK + json.dumps(seen[0]), flush=True)
        return forward(engine, *inputs, **named)

    module.DeepSpeedEngine.forward = watched


class _OnImport:
    def find_spec(self, name: str, *_: object) -> Any:
        if name != _ENGINE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), _watch(module))  # type: ignore[func-returns-value]
        return spec


if __name__ == "__main__":
    _watch(sys.modules[_ENGINE]) if _ENGINE in sys.modules else sys.meta_path.insert(0, _OnImport())
    at = 1 + sys.argv[1].startswith("--local_rank=")  # which a launcher puts directly after this file's name
    sys.argv = [sys.argv[at], *sys.argv[1:at], *sys.argv[at + 1 :]]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))  # noqa: PTH120
    runpy.run_path(sys.argv[0], run_name="__main__")
