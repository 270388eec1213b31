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
_ENGINE_MODULE = "deepspeed.runtime.engine"


def _shapes(value: Any) -> list[list[int]]:
    """Return the shapes of the tensors in a nest of mappings, lists and tuples. Scalars are left out."""
    if hasattr(value, "shape"):
        return [list(value.shape)] if len(value.shape) > 0 else []
    if hasattr(value, "values"):
        items = value.values()
    elif isinstance(value, (list, tuple)):
        items = value
    else:
        return []
    return [shape for item in items for shape in _shapes(item)]


def _patch_engine(module: Any) -> None:
    """Make the module's DeepSpeedEngine print its batch at the first forward pass of training."""
    original_forward = module.DeepSpeedEngine.forward
    has_printed = False

    def forward(engine: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_printed
        if not has_printed and engine.training and engine.optimizer is not None:  # a frozen teacher has none
            has_printed = True
            shapes = _shapes([args, kwargs])
            batch = {
                "global_batch": engine.train_batch_size(),
                "shape": shapes[0] if shapes else [],
                "has_experts": bool(getattr(engine, "has_moe_layers", False)),
            }
            print(MARK + json.dumps(batch), flush=True)
        return original_forward(engine, *args, **kwargs)

    module.DeepSpeedEngine.forward = forward


class _PatchOnImport:
    """An import hook that patches DeepSpeed's engine once the script imports it."""

    def find_spec(self, name: str, *_: object) -> Any:
        if name != _ENGINE_MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        exec_module = spec.loader.exec_module

        def exec_and_patch(module: Any) -> None:
            exec_module(module)
            _patch_engine(module)

        spec.loader.exec_module = exec_and_patch
        return spec


if __name__ == "__main__":
    if _ENGINE_MODULE in sys.modules:
        _patch_engine(sys.modules[_ENGINE_MODULE])
    else:
        sys.meta_path.insert(0, _PatchOnImport())
    # A launcher puts --local_rank directly after this file's name, and so before the script's.
    script_index = 2 if sys.argv[1].startswith("--local_rank=") else 1
    script = sys.argv[script_index]
    sys.argv = [script, *sys.argv[1:script_index], *sys.argv[script_index + 1 :]]
    sys.path[0] = os.path.dirname(os.path.realpath(script))  # noqa: PTH120
    runpy.run_path(script, run_name="__main__")
