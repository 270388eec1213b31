"""Each recipe of FP8 that the device has against bf16, in turns.

python benchmarks/fp8_speed.py SHAPE [key=value ...] [--rounds N]
"""

import argparse

from paired import OURS, Side, choices, load_shape, report, take_turns

from shardsmith.launch.launcher import Launcher


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2, help="of timed steps per turn, at least")
    args = parser.parse_intermixed_args()
    with Launcher(["peers"]) as launcher:
        config = load_shape(launcher, args.shape, args.overrides)
        recipes = launcher.run("peers:fp8_recipes", config.cluster.device)[0]
        print(f"Recipes of FP8 here: {', '.join(recipes) or 'none'}", flush=True)
        if not recipes:
            return
        plain = Side(OURS, {key: values[0] for key, values in choices(config, OURS).items()})
        sides = [plain.changed("fp8", recipe) for recipe in [None, *recipes]]
        bf16, *others = results = take_turns(launcher, config, sides, args.rounds, args.seconds)
        report(launcher, config, sides, results)
    for recipe, result in zip(recipes, others, strict=True):
        print(f"Speed ratio of {recipe} to bf16 {result.against(bf16)}")


if __name__ == "__main__":
    main()
