"""Where a step's time goes on the CPU: ours beside the peers', each at the setting that `paired.py` has picked.

    python benchmarks/step_profile.py SHAPE --picks FILE [--peers deepspeed] [--operators]

The rows add up to the step, on rank 0, with the profiler running.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

from paired import LOGS, OURS, PEERS, Picks, Side, choices, load_shape, prepare_for_deepspeed

from shardsmith.launch.launcher import Launcher

# By the profiler's name for an operator. The first that matches takes its own time, without that of its children.
ROWS = {
    "matmuls": r"aten::(mm|addmm_?|mv|_grouped_mm)$",
    "attention's kernels": r"bmm|flash_attention|softmax",
    "compiled kernels": r"Compiled|Torch-Compiled|graph_",
    "the update": r"adam|norm$|Optimizer",
    "copies and casts": r"copy|cat|contiguous|clone|fill_|zero_",
    "other operators": r"^aten::",
}
REST = "Python, autograd and waiting"


def by_row(operators, step_ms):
    rows = Counter()
    for name, milliseconds in operators.items():
        if row := next((row for row, pattern in ROWS.items() if re.search(pattern, name)), None):
            rows[row] += milliseconds
    rows[REST] = step_ms - rows.total()
    rows["the step"] = step_ms
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--picks", type=lambda path: Picks(Path(path)), required=True, metavar="FILE")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["deepspeed"])
    parser.add_argument("--operators", action="store_true", help="also list each side's largest")
    args = parser.parse_intermixed_args()
    prepare_for_deepspeed()
    with Launcher(["peers"]) as launcher:
        config, sides = load_shape(launcher, args.shape, args.overrides), []
        for trainer in [OURS, *args.peers]:
            first_values = {key: values[0] for key, values in choices(config, trainer).items()}
            sides.append(Side(trainer, first_values | args.picks.of(args.shape, trainer)))
        request = {"sides": [side.request(config) for side in sides]}
        profiles = launcher.run("peers:profile", request, config.num_devices, LOGS)[0]

    print(*sides, sep="\n")
    columns = [by_row(*profile) for profile in profiles]
    print(f"{'ms':30}", *(f"{side.trainer:>11}" for side in sides))
    for row in [*ROWS, REST, "the step"]:
        print(f"{row:30}", *(f"{column[row]:11.0f}" for column in columns))
    for side, (operators, _) in zip(sides, profiles, strict=True) if args.operators else ():
        print(side.trainer, *(f"{ms:8.1f}  {name[:90]}" for name, ms in Counter(operators).most_common(22)), sep="\n")


if __name__ == "__main__":
    main()
