"""Every ZeRO stage, micro batch and recompute setting against transformers in one plain process."""

from itertools import product

import pytest
import torch
from support.agreement import assemble, check_agreement, job_for, record
from support.configs import BIASED_AND_TIED, on_ranks, small_config

RECOMPUTES = {
    "none": {},
    "selective": {"recompute": "selective"},
    "uniform": {"recompute": "full", "recompute_layers": 2},
    "block": {"recompute": "full", "recompute_method": "block", "recompute_layers": 3},
}


@pytest.mark.long_after(1)
@pytest.mark.parametrize(("zero", "recompute"), list(product(range(4), RECOMPUTES)))
def test_three_ranks_with_sizes_that_do_not_divide(launcher, corpus, tmp_path, zero, recompute):
    # Each stage and each recompute setting meets every micro batch, tied and untied.
    turn = zero + list(RECOMPUTES).index(recompute)
    layout = on_ranks(dp=3, zero=zero, micro_batch=[1, 2, 4][turn % 3], **RECOMPUTES[recompute])
    check_agreement(launcher, small_config(corpus, tmp_path, BIASED_AND_TIED if turn % 2 else {}, layout), tmp_path)


@pytest.mark.long_after(1)
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_hybrid_sharding(launcher, corpus, tmp_path, zero):
    check_agreement(launcher, small_config(corpus, tmp_path, on_ranks(dp=4, zero=zero, shard_size=2)), tmp_path)


@pytest.mark.long_after(1)
@pytest.mark.parametrize("family", ["gpt2", "neox", "qwen2", "qwen3"])
def test_each_family_with_masks(launcher, corpus, tmp_path, family):
    model = {"family": family} | ({"hidden": 32, "kv_heads": 4} if family in ("gpt2", "neox") else {})
    masks = {"mask_documents": True, "mask_eod_loss": True}
    config = small_config(corpus, tmp_path, {"model": model, "data": masks}, on_ranks(dp=2, zero=3, micro_batch=3))
    check_agreement(launcher, config, tmp_path)


@pytest.mark.parametrize("recompute", ["selective", "uniform"])
def test_recomputation_repeats_the_dropout_masks(launcher, corpus, tmp_path, recompute):
    gradients = []
    for share, setting in ((0.2, {}), (0.2, RECOMPUTES[recompute]), (0.0, {})):
        layout = on_ranks(micro_batch=6, **setting)
        job = job_for(small_config(corpus, tmp_path, layout, f"model.dropout={share}", "train.steps=1"))
        gradients.append(assemble(record(launcher, job, tmp_path), "gradients"))
    torch.testing.assert_close(gradients[0], gradients[1], atol=1e-7, rtol=1e-5)
    assert not torch.allclose(gradients[0]["output.weight"], gradients[2]["output.weight"], atol=1e-4)


def test_a_gradient_that_is_not_finite_on_one_rank_reaches_no_weights(launcher, corpus, tmp_path):
    def run(steps, **options):
        config = small_config(corpus, tmp_path, on_ranks(dp=2, zero=2, micro_batch=6), f"train.steps={steps}")
        return record(launcher, job_for(config), tmp_path, **options)

    clean, poisoned = run(1), run(2, poison=[2, 1])
    assert [rank["skips"] for rank in poisoned] == [[None, "non-finite gradient"]] * 2
    assert poisoned[0]["scalars"] == {"step": 2, "consumed_samples": 24, "consumed_tokens": 384, "updates": 1}
    torch.testing.assert_close(assemble(poisoned, "weights"), assemble(clean, "weights"), atol=0, rtol=0)


def test_bf16_gradients_that_travel_in_16_bits_are_summed_in_fp32(launcher, corpus, tmp_path):
    """One rank adds the same three micro batches' gradients in fp32, with no traffic."""
    gradients = []
    for layout in (on_ranks(micro_batch=4), on_ranks(dp=3, zero=1, micro_batch=4)):
        job = job_for(small_config(corpus, tmp_path, layout, "train.precision=bf16", "train.steps=1"))
        gradients.append(assemble(record(launcher, job, tmp_path), "gradients"))
    torch.testing.assert_close(*gradients, atol=1e-8, rtol=1e-5)
