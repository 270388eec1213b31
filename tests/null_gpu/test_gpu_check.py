"""Rehearses each part of `make gpu-check`, so that its first half hour on a card is not spent on its own faults."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.sweep

ROOT = Path(__file__).parents[2]
SMALL = ["model.layers=1", "data.seq_len=1024", "run.tensorboard=false"]
# The host really holds an offloaded optimizer, and really writes checkpoints.
NARROW = ["model.hidden=256", "model.heads=2", "model.kv_heads=2", "model.ffn_hidden=256"]
PARTS = {
    "memory": [],
    "masks": [*NARROW, "train.steps=3"],
    "experts": [*NARROW, "train.steps=3"],
    "speed": [],
    "fp8": ["model.ffn_hidden=4096"],
    "offload": NARROW,
    "tune": ["cluster.memory_limit_gib=10"],
    "planner": ["cluster.hardware=h100-80gb"],  # it still calibrates, but no profile can hold such rates
}


def rehearse(part, *overrides):
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--only", part, "--minutes", "20", *SMALL, *overrides]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


@pytest.mark.parametrize("part", PARTS)
def test_a_part_completes_and_reports_no_figure(part):
    output = rehearse(part, *PARTS[part])
    assert re.search(rf"null GPU.*\n{part}: completed, \d+ s\n$", output), output[-6000:]


def test_the_tests_fail_only_where_they_compare_numbers():
    output = rehearse("tests")
    errors = re.findall(r"(?m)^E +([\w.]+(?:Error|Exception)\b.*)", output)
    # A resume gathers a pickled list from the ranks, which reads as zeros here.
    assert [error for error in errors if not re.search("^AssertionError|EOFError", error)] == []
    assert re.search(r"\d+ failed, \d+ passed", output)
