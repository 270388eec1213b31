"""How far apart rounding takes the numbers that the tuner compares, over random layouts.

python benchmarks/rounding.py [--layouts 8] [key=value ...]
"""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
from planner_accuracy import MODELS, draw_layouts

from shardsmith import load_config
from shardsmith.data.mixing import new_order
from shardsmith.data.sources import prepare_sources
from shardsmith.launch.launcher import Launcher
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.devices import look_at_device, resolve_devices
from shardsmith.resolve.resolving import predictor_for
from shardsmith.trainers.common.trials import TimeLimits
from shardsmith.trainers.native.trials import NativeBackend
from shardsmith.training.job import Job

SMALL = {
    "data": {"paths": ["${python_stdlib:}/a*.py"], "seq_len": 32},
    "cluster": {"devices_per_node": 4},
    "tune": {"trial_steps": 2},
}
PRECISIONS = {name: f"train.precision={name}" for name in ("fp32", "bf16", "fp16")}
PRECISIONS |= {
    name: f"train={{precision: bf16, fp8: {name}}}" for name in ("tensorwise", "rowwise", "blockwise", "mxfp8")
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--layouts", type=int, default=8, help="per model and precision")
    parser.add_argument("--only", action="append", choices=PRECISIONS)
    args = parser.parse_args()
    with Launcher() as launcher, tempfile.TemporaryDirectory() as scratch:
        for precision in args.only or PRECISIONS:
            for name, model in MODELS.items():
                config = load_config(model, SMALL, PRECISIONS[precision], *args.overrides)
                config = resolve_devices(resolve_model(config), launcher)
                backend = NativeBackend(Job(config=config, data=new_order(prepare_sources(config), config)), launcher)
                predictor, numbers = predictor_for(config, look_at_device(config.cluster.device, launcher)), []
                for index, layout in enumerate(draw_layouts(predictor, args.layouts, random.Random(0))):
                    result = backend.measure(layout, Path(scratch) / f"{precision}-{name}-{index}", TimeLimits(300))
                    assert result.status == "ok", result
                    numbers.append([result.losses[:3], result.grad_norms[:3]])
                table = np.array(numbers, float)  # (layouts, 2, steps); an overflow is NaN
                loss, norm = np.nanmax(np.nanmax(table, 0) / np.nanmin(table, 0) - 1, 1)
                print(f"{precision} {name:8} loss {loss:.1e}  gradient norm {norm:.1e}", flush=True)


if __name__ == "__main__":
    main()
