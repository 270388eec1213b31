"""The keys that a search holds, against what Megatron's own training loop learns and loads on CPU ranks."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.foreign_jobs import MEGATRON_WHEEL, REAL_MEGATRON
from test_real_megatron import tiny_job

from shardsmith.config.layout import Layout
from shardsmith.trainers.external import launch_of
from shardsmith.trainers.registry import trainer_of

SHARDED = "--use-distributed-optimizer"
EXPERTS = "--num-experts 2 --moe-router-topk 1 --moe-router-pre-softmax --disable-bias-linear"
KIND = "--moe-router-load-balancing-type"
SHORT = "--num-layers 2 --train-iters 2 --untie-embeddings-and-output-weights"


def train_in_turn(folder, runs):
    """Each run is a config and a layout. Returns whether each ended well."""
    flags = [launch_of(config, layout, folder).words[1:] for config, layout in runs]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(MEGATRON_WHEEL), *sys.path])}
    words = [sys.executable, REAL_MEGATRON / "in_turn.py"]
    done = subprocess.run(words, input=json.dumps(flags), cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def is_offered(config, layout):
    return not any(hold.broken_keys(layout) for hold in trainer_of(config).holds(config))


@pytest.mark.parametrize(
    ("flags", "changes", "loads"),
    [
        pytest.param(SHARDED, [{"micro_batch": 2}, {"dp": 1, "tp": 2}], [True, False], marks=pytest.mark.integration),
        pytest.param(
            f"{SHARDED} --dist-ckpt-optim-fully-reshardable",
            [{"dp": 1, "tp": 2}, {"dp": 1, "pp": 2}, {"zero": 0}],
            [True, True, False],
            marks=pytest.mark.sweep,
        ),
        pytest.param(EXPERTS, [{"dp": 1, "pp": 2}, {"ep": 2}], [True, False], marks=pytest.mark.sweep),
    ],
)
def test_a_layout_is_offered_just_where_it_loads_the_checkpoint(tmp_path, flags, changes, loads):
    saving = f"{SHORT} {flags} --save saved --save-interval 1 --exit-interval 1"
    first = tiny_job(tmp_path, flags=saving)
    later = tiny_job(tmp_path, f"backend.workdir={tmp_path}", flags=f"{SHORT} {flags} --load saved")
    own = Layout.of(first)
    layouts = [own._replace(**change) for change in changes]
    assert train_in_turn(tmp_path, [(first, own), *((later, layout) for layout in layouts)]) == [True, *loads]
    assert "successfully loaded checkpoint" in (tmp_path / "run-1.log").read_text()
    assert [is_offered(later, layout) for layout in layouts] == loads

    # The checkpoint is believed, and not flags that have changed since.
    changed = tiny_job(
        tmp_path, f"backend.workdir={tmp_path}", flags=f"{SHORT} {flags} --load saved --ckpt-format torch"
    )
    assert [is_offered(changed, layout) for layout in layouts] == loads


@pytest.mark.sweep
def test_the_micro_batch_is_held_just_where_it_changes_the_loss(tmp_path):
    routers = [
        "--moe-aux-loss-coeff 1",
        "--moe-expert-capacity-factor 0.5",
        f"{KIND} sinkhorn",
        f"--moe-aux-loss-coeff 1 {KIND} seq_aux_loss",
    ]
    configs = [tiny_job(tmp_path, flags=f"{SHORT} {EXPERTS} {router}") for router in routers]
    runs = [(config, Layout.of(config)._replace(micro_batch=size)) for config in configs for size in (1, 4)]
    assert all(train_in_turn(tmp_path, runs))

    logs = [Path(tmp_path, f"run-{number}.log").read_text() for number in range(len(runs))]
    losses = [float(re.findall(r"lm loss: (\S+)", log)[-1]) for log in logs]
    learns_the_same = [losses[place] == pytest.approx(losses[place + 1], rel=1e-6) for place in range(0, len(runs), 2)]
    assert learns_the_same == [False, False, False, True]
    assert [is_offered(*run) for run in runs[1::2]] == learns_the_same
