"""Sequence parallelism's gathers and scatters travel behind their matmuls. test_layouts.py checks the numbers."""

from support.agreement import job_for
from support.configs import on_ranks, small_config


def order(launcher, corpus, folder, **options):
    layout = on_ranks(tp=2, sequence_parallel=True, micro_batch=2)
    config = small_config(corpus, folder, "model.layers=1", "train.global_batch=2", "train.compile=false", layout)
    return launcher.run(
        "support.traffic:order_in_a_block", {"job": job_for(config).model_dump(mode="json"), **options}, 2
    )[0]


def test_on_the_cpu_a_matmul_runs_between_each_start_and_its_wait(launcher, corpus, tmp_path):
    forward, backward = order(launcher, corpus, tmp_path)
    assert forward == " ".join(["start mm wait mm start mm wait"] * 2)
    # The output's gradient is gathered. Then the input is gathered again, and its gradient scattered.
    assert backward == " ".join(["start mm wait mm start mm start wait mm wait"] * 2)


def test_linked_accelerators_take_pytorchs_fused_operators(launcher, corpus, tmp_path):
    forward, backward = order(launcher, corpus, tmp_path, card="h100")
    assert forward == " ".join(["fused_all_gather_matmul fused_matmul_reduce_scatter"] * 2)
    assert backward == " ".join(["fused_all_gather_matmul mm"] * 2)
    assert "fused" not in " ".join(order(launcher, corpus, tmp_path, card="a100"))
