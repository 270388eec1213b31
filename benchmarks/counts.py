"""Counts the launches and bytes of a step on the null GPU, where no kernel runs. None of this is a speed.

make counts [ARGS='PART ... --details']
"""

import argparse
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from support.null_gpu.jobs import RANK_MODULE, NullJob

from shardsmith.config.layout import Layout
from shardsmith.launch.launcher import Launcher

LLAMA_1B = Path(__file__).with_name("shapes") / "llama-1b.yaml"
QWEN3_30B = {
    "model": {
        "family": "qwen3_moe",
        "hidden": 2048,
        "ffn_hidden": 768,
        "heads": 32,
        "kv_heads": 4,
        "head_dim": 128,
        "experts": 128,
        "top_k": 8,
        "vocab": 151936,
    },
    "data": {"seq_len": 4096},
}
# Every other operator that runs outside the compiled kernels counts as work on the weights, gradients and moments.
COMPUTING = ("mm", "attention", "embedding", "rms_norm", "index")


class Counting:
    def __init__(self, launcher, shows_details):
        self._launcher, self._shows_details = launcher, shows_details

    def observe(self, job):
        with tempfile.TemporaryDirectory() as folder:
            return job.observe(self._launcher, Path(folder))

    def launches_per_layer_pass(self, layout, *sources, card="h100"):
        """Return the launches, by name, and the waits that one more layer adds to one more micro batch."""
        launches, waits = Counter(), 0
        for layers, passes, sign in [(2, 2, 1), (1, 2, -1), (2, 3, -1), (1, 3, 1)]:
            sizes = {"model": {"layers": layers}, "train": {"global_batch": passes * layout.dp * layout.micro_batch}}
            found = self.observe(NullJob(layout, [*sources, sizes], card))
            launches.update({name: -sign * count for name, count in found.launches.items()})
            waits -= sign * sum(found.waits.values())
        return launches, waits

    def show(self, figures, form):
        if self._shows_details:
            lines = "".join(f"  {figure:{form}}  {name}\n" for name, figure in figures.most_common() if figure)
            demangled = subprocess.run(["c++filt"], input=lines, text=True, capture_output=True, check=True).stdout
            print(*(line[:160] for line in demangled.splitlines()), sep="\n")


def state(counting):
    """The bytes that a step of the 1B Llama moves for its weights, gradients and moments, in two passes a rank."""
    for dp in (1, 8):
        layout = Layout(dp=dp, zero=min(dp - 1, 1), micro_batch=4)
        found = counting.observe(NullJob(layout, [LLAMA_1B, {"train": {"global_batch": 8 * dp}}]))
        gigabytes = Counter({name: moved / 1e9 for name, moved in found.moved_bytes.items()})
        of_state = sum(size for name, size in gigabytes.items() if not any(word in name for word in COMPUTING))
        of_matmuls = sum(size for name, size in gigabytes.items() if "mm" in name)
        print(f"1B Llama, dp {dp}: {of_state:.1f} GB a step for its state, and {of_matmuls:.1f} GB in matmuls")
        counting.show(gigabytes, "7.2f")


def experts(counting):
    """The launches of a layer of Qwen3-30B, forward and backward, with its experts on 8 ranks."""
    launches, waits = counting.launches_per_layer_pass(Layout(dp=8, ep=8, zero=2), QWEN3_30B)
    print(f"Qwen3-30B, ep 8: {launches.total()} launches and {waits} wait(s) per layer pass")
    counting.show(launches, "4d")


def fp8(counting):
    """The launches of a step of one such layer on one card, by the number of its experts."""
    for card, recipe in [("h100", None), ("h100", "rowwise"), ("b200", "mxfp8"), ("h100", "blockwise")]:
        figures = []
        for count in (32, 128):
            sizes = {"model": {"layers": 1, "experts": count}, "train": {"global_batch": 1, "fp8": recipe}}
            found = counting.observe(NullJob(Layout(), [QWEN3_30B, sizes], card))
            figures.append(f"{found.count_launches()} launches with {count} experts")
        print(f"{recipe or 'bf16'} on the {card}: {', '.join(figures)}")


PARTS = {part.__name__: part for part in (state, experts, fp8)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--details", action="store_true", help="list the operators and the kernels")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    with Launcher([RANK_MODULE]) as launcher:
        for name in args.parts or PARTS:
            PARTS[name](Counting(launcher, args.details))


if __name__ == "__main__":
    main()
