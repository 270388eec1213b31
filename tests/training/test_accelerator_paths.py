"""The branches that only an accelerator takes, run with real numbers on the CPU, against one plain process."""

import pytest
from support.agreement import check_agreement
from support.configs import on_ranks, small_config
from support.layouts import MASKS, MODELS
from support.samples import FEATURES, covering, draw

from shardsmith.config.layout import Layout

# Heads as wide as FlexAttention needs, and experts' widths that the grouped kernel takes. Attention dropout has no
# plain counterpart, so its square mask is held to the textbook in test_kernels.py.
SIZES = {"family": "llama", "layers": 5, "hidden": 64, "heads": 4, "kv_heads": 2, "head_dim": 16, "ffn_hidden": 48}
WIDE = {name: SIZES | MODELS[name] for name in ("biased", "qwen3")}
WIDE |= {name: SIZES | {"family": name, "kv_heads": 4} for name in ("gpt2", "neox")}
WIDE |= {name: SIZES | MODELS[name] | {"ffn_hidden": 32} for name in ("mixtral", "qwen3_moe")}
CASES = draw(WIDE, 24, [2, 3, 4, 4, 4], 1500)


def check(launcher, corpus, folder, card, layout, *overrides, **options):
    config = small_config(corpus, folder, MASKS, on_ranks(**layout.settings()), "train.steps=2", *overrides)
    check_agreement(launcher, config, folder, card=card, **options)


def test_the_sample_has_every_feature():
    missing = FEATURES - set().union(*(case.features for case in covering(CASES)))
    assert missing == {"masked, attention dropout", "unmasked, attention dropout"}


@pytest.mark.integration
@pytest.mark.parametrize("case", covering(CASES), ids=str)
def test_a_compiled_layout(launcher, corpus, tmp_path, case):
    check(launcher, corpus, tmp_path, case.card, case.layout, case.overrides, "train.compile=true")


@pytest.mark.sweep
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", CASES[:20], ids=str)
def test_any_layout(launcher, corpus, tmp_path, case, compiled):
    check(launcher, corpus, tmp_path, case.card, case.layout, case.overrides, f"train.compile={compiled}")


@pytest.mark.long_after(1)
@pytest.mark.parametrize("card", ["h100", "a100"])
def test_uncompiled_experts_with_a_mask(launcher, corpus, tmp_path, card):
    model = {"model": WIDE["mixtral"] | {"layers": 2}}
    check(launcher, corpus, tmp_path, card, Layout(dp=2, ep=2, zero=3, micro_batch=6), model, "train.compile=false")


def test_a_planted_fault_is_noticed(launcher, corpus, tmp_path):
    settings = {"model": WIDE["biased"] | {"layers": 1}}, "train.compile=false"
    with pytest.raises(AssertionError, match="weight"):
        check(launcher, corpus, tmp_path, "h100", Layout(micro_batch=24), *settings, fault="mask_one_key_too_wide")
