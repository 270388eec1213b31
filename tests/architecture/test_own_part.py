"""A part that only `support/own_part.py` describes is split, pipelined, saved and planned like the others."""

from pathlib import Path

import pytest
import torch
from support.agreement import assemble, job_for, record
from support.configs import on_ranks, small_config

import shardsmith
from shardsmith.api.configs import config_to_run
from shardsmith.architecture.shape import Shape
from shardsmith.errors import InputError
from shardsmith.model.transformer import Transformer

HYBRID = {
    "model": {"layers": 4, "layer_types": ["recurrence+none", "attention"], "vocab": 264},
    "data": {"mask_documents": True},
    "train": {"steps": 2},
    "run": {"plugins": [str(Path(__file__).parents[1] / "support/own_part.py")]},
}


def hybrid(corpus, folder, *more):
    return config_to_run(small_config(corpus, folder, HYBRID, *more))


@pytest.fixture(scope="module")
def alone(launcher, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return record(launcher, job_for(hybrid(corpus, folder, on_ranks(micro_batch=12))), folder)


@pytest.mark.parametrize(
    "layout", [{"tp": 2, "sequence_parallel": True, "recompute": "mlp"}, {"pp": 2, "schedule": "zero_bubble"}], ids=str
)
def test_it_computes_what_one_process_does(launcher, corpus, tmp_path, alone, layout):
    ranks = record(launcher, job_for(hybrid(corpus, tmp_path, on_ranks(micro_batch=6, **layout))), tmp_path)
    torch.testing.assert_close(assemble(ranks, "gradients"), assemble(alone, "gradients"), atol=1e-6, rtol=1e-4)
    assert ranks[0]["losses"] == pytest.approx(alone[0]["losses"], rel=1e-5)
    states = {name: state.item() for name, state in assemble(ranks, "states").items()}
    assert states == {"layers.0.mixer.updates": 2, "layers.2.mixer.updates": 2}


def test_the_dimension_that_it_does_not_declare_is_refused(corpus, tmp_path):
    with pytest.raises(InputError, match="RecurrenceSpec does not declare how cp splits it"):
        shardsmith.plan(hybrid(corpus, tmp_path, on_ranks(cp=2)))


def test_the_plan_counts_each_stages_own_layers(corpus, tmp_path):
    cluster = {"cluster": {"device": "auto", "hardware": "h100-80gb"}}
    config = hybrid(corpus, tmp_path, on_ranks(pp=2, zero=0, stage_split=(3, 1)), cluster)
    plan, shape = shardsmith.plan(config), Shape.of(config)
    assert shape.num_parameters == sum(one.numel() for one in Transformer(shape).parameters())

    first, last = plan.own["predicted_gib_by_stage"]
    for row, layers in ((first, range(3)), (last, range(3, 4))):
        model = Transformer(shape, layers, first=row is first, last=row is last)
        built = sum(one.numel() for name, one in model.named_parameters() if "final_norm" not in name)
        assert row["optimizer"] * 2**30 == pytest.approx(8 * built, rel=1e-3)  # which counts the two states too
