"""`expert_tp`, the experts' overlapped exchange and recomputation by operator, against one process."""

import pytest
import torch
from support.agreement import assemble, check_agreement, job_for, record
from support.configs import BIASED_AND_TIED, column, on_ranks, small_config
from support.modern import MODERN

SP, ZB = {"sequence_parallel": True}, {"schedule": "zero_bubble"}
DROPOUT = {"dropout": 0.1, "attention_dropout": 0.0}  # the latter depends on the layout
MODELS = MODERN | {
    "routed": {"family": "mixtral", "experts": 4, "top_k": 2, "balance_loss": 0.1, **DROPOUT, "mlp_bias": True},
    "mixtral": {"family": "mixtral", "experts": 4, "top_k": 2, "balance_loss": 0.1},
    "shared": {"family": "mixtral", "experts": 4, "top_k": 2, "shared_experts": 1},
    "gpt2": {"family": "gpt2", "kv_heads": 4, **DROPOUT},
    "llama": BIASED_AND_TIED["model"],
}
SMALL = {"model": {"layers": 2}, "data": {"mask_documents": True}, "train": {"global_batch": 6, "steps": 2}}
TRACED = {"traces_only": True}
# With three sequences to a micro batch, a rank's scattered tokens begin or end inside one.
CASES = [
    ("mixtral", {"tp": 2, **SP, "expert_tp": 1, "zero": 1, "recompute": "pointwise"}),
    ("routed", {"tp": 4, **SP, "expert_tp": 2, "ep": 2, "recompute": "matmuls"}),
    ("latent", {"dp": 2, "tp": 2, **SP, "expert_tp": 1, "ep": 2, "zero": 3, "recompute": "mlp"}),
    ("sinks", {"cp": 2, "tp": 2, **SP, "expert_tp": 1, "ep": 4, "zero": 2, "recompute": "matmuls"}),
    ("gpt2", {"tp": 2, **SP, "pp": 2, **ZB, "recompute": "mlp"}),
    ("llama", {"tp": 2, "recompute": "matmuls"}),
    ("sinks", {"dp": 2, "cp": 2, "ep": 4, "ep_per_node": 2, "zero": 1, "recompute": "mlp"}),
    ("mixtral", {"dp": 2, "tp": 2, **SP, "expert_tp": 1, "ep": 4, "ep_per_node": 2}),
]
MORE = [
    ("shared", {"tp": 2, **SP, "expert_tp": 1, "ep": 2, "recompute": "matmuls"}),
    ("sinks", {"tp": 4, **SP, "expert_tp": 2, "recompute": "mlp"}),
    ("sinks", {"tp": 2, **SP, "expert_tp": 1, "ep": 2, "pp": 2, **ZB, "recompute": "pointwise"}),
    ("latent", {"dp": 2, "tp": 2, **SP, "expert_tp": 1, "zero": 1, "recompute": "matmuls"}),
    ("routed", {"dp": 2, "tp": 2, "ep": 2, "zero": 3, "recompute": "pointwise"}),
    ("routed", {"tp": 2, **SP, "expert_tp": 1, "ep": 2, "micro_batch": 2, "recompute": "full"}),
    ("latent", {"dp": 2, "cp": 4, "ep": 4, "ep_per_node": 2, "zero": 3, "recompute": "full"}),
    ("latent", {"dp": 2, "cp": 2, "ep": 4, "ep_per_node": 1, "recompute": "matmuls"}),
    ("routed", {"dp": 2, "tp": 2, "ep": 2, "ep_per_node": 1, "recompute": "pointwise"}),
    ("gemma", {"cp": 2, "recompute": "pointwise"}),
    ("wide query", {"cp": 4, "tp": 2, "recompute": "matmuls"}),
]
_alone = {}


def config_for(corpus, folder, model, *more, **layout):
    layout = on_ranks(**{"micro_batch": 3} | layout)
    return small_config(corpus, folder, {"model": MODELS[model]}, SMALL, "run.eval_batches=1", layout, *more)


def check(launcher, corpus, folder, model, layout, *more, **options):
    config = config_for(corpus, folder, model, *more, **layout)
    if model in ("llama", "mixtral"):  # transformers has the same
        check_agreement(launcher, config, folder, **options)
        return
    if model not in _alone:
        _alone[model] = record(launcher, job_for(config_for(corpus, folder, model)), folder)
    alone, ranks = _alone[model], record(launcher, job_for(config), folder, **options)
    expected, gradients = assemble(alone, "gradients"), assemble(ranks, "gradients")
    assert gradients.keys() == expected.keys()
    for name, wanted in expected.items():
        scale = expected[name.replace("key.bias", "query.bias")].norm()  # without rotation, a key's has none
        assert (gradients[name] - wanted).norm() <= 1e-4 * max(wanted.norm(), scale * 1e-2), name
    assemble(ranks, "weights")
    torch.testing.assert_close(assemble(ranks, "states"), assemble(alone, "states"), rtol=0, atol=0)
    for figure in ("losses", "grad_norms", "val_loss"):
        assert ranks[0][figure] == pytest.approx(alone[0][figure], rel=1e-4), figure
    for name, value in alone[0]["experts"].items():
        assert ranks[0]["experts"][name] == pytest.approx(value, rel=1e-4), name


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    ("model", "layout"), CASES + [pytest.param(*case, marks=pytest.mark.sweep) for case in MORE], ids=str
)
def test_a_layout_computes_what_one_process_does(launcher, corpus, tmp_path, model, layout):
    check(launcher, corpus, tmp_path, model, layout)


@pytest.mark.sweep
@pytest.mark.parametrize(("model", "layout"), CASES + MORE, ids=str)
def test_it_can_be_traced_for_compiling(launcher, corpus, tmp_path, model, layout):
    check(launcher, corpus, tmp_path, model, layout, "train.compile=true", **TRACED)


@pytest.mark.sweep
@pytest.mark.parametrize(("model", "per_node"), [("routed", None), ("shared", None), ("routed", 1)])
def test_it_can_be_compiled(launcher, corpus, tmp_path, model, per_node):
    layout = {"dp": 2, "ep": 2, "ep_per_node": per_node, "recompute": "mlp"}
    check(launcher, corpus, tmp_path, model, layout, "train.compile=true")


@pytest.mark.parametrize("level", ["matmuls", pytest.param("pointwise", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(("precision", "seq_len"), [("bf16", 1040), ("fp32", 16)])
def test_recomputing_changes_no_bit_with_attention_dropout(launcher, corpus, tmp_path, level, precision, seq_len):
    """In bf16 this cannot hold up to 1,024 tokens on a CPU that multiplies in fp32.

    There attention saves its probabilities, and so rounds them to bf16, unless it is recomputed.
    """
    more = "model.attention_dropout=0.2", f"train.precision={precision}", f"data.seq_len={seq_len}", "train.steps=1"
    gradients = []
    for recompute in ("none", level):
        config = config_for(corpus, tmp_path, "routed", *more, recompute=recompute)
        gradients.append(assemble(record(launcher, job_for(config), tmp_path), "gradients"))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize(
    "layout",
    [{"dp": 2, "tp": 2, "expert_tp": 1, "ep": 2}, pytest.param({"tp": 4, "expert_tp": 2}, marks=pytest.mark.sweep)],
    ids=str,
)
def test_muon_moves_the_weights_as_in_one_process(launcher, corpus, tmp_path, layout):
    weights = []
    for keys in ({}, {**layout, **SP, "zero": 1}):
        job = job_for(config_for(corpus, tmp_path, "routed", "optimizer.name=muon", **keys))
        weights.append(assemble(record(launcher, job, tmp_path), "weights"))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.sweep
def test_a_checkpoint_moves_between_splits_of_the_experts(run_train, corpus, tmp_path):
    def run(name, steps, **layout):
        more = f"train.steps={steps}", "optimizer.decay_steps=6"
        return run_train(config_for(corpus, tmp_path / name, "latent", *more, **layout))

    run("moved", 2, tp=2, **SP, expert_tp=1, ep=2)
    run("moved", 4, tp=4, **SP, expert_tp=2)
    moved, whole = run("moved", 6, tp=2), run("whole", 6)
    for name in ("loss", "expert_imbalance"):
        assert column(moved, name) == pytest.approx(column(whole, name), rel=1e-4)
