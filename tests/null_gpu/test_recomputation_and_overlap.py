"""What each level of recomputation keeps, and what the experts' exchanges and launches come to."""

import pytest
from support.null_gpu.jobs import NullJob

from shardsmith.config.layout import Layout

TOKENS, HIDDEN, WIDTH, LAYERS = 2048, 1024, 3072, 2
DENSE = {"family": "llama", "layers": LAYERS, "hidden": HIDDEN, "heads": 8, "kv_heads": 2, "ffn_hidden": WIDTH}
ROUTED = DENSE | {"family": "mixtral", "experts": 8, "top_k": 2}
MANY = DENSE | {"family": "qwen3_moe", "experts": 128, "top_k": 8, "ffn_hidden": 384}
SHARED = ROUTED | {"shared_experts": 1}
SPREAD = {"tp": 2, "sequence_parallel": True, "expert_tp": 1, "ep": 2}
RELAYED = {"dp": 4, "ep": 4, "ep_per_node": 2}


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def job_for(model, mode, *more, card="h100", **keys):
    """`mode` is eager, traced or built."""
    layout = Layout(**keys)
    train = {"compile": mode != "eager", "global_batch": layout.dp}
    sources = [{"model": model, "data": {"seq_len": TOKENS}, "train": train}, *more]
    return NullJob(layout, sources, card, builds_kernels=mode != "traced")


def kept_widths(launcher, folder, model, mode, levels, **keys):
    """Return what each level keeps per token and layer, in elements of 16 bits, beyond the layer's input."""
    jobs = [job_for(model, mode, recompute=level, **keys) for level in ["full", *levels]]
    full, *others = (job.measure_kept_bytes(launcher, folder) for job in jobs)
    return [(one - full) / (2 * TOKENS * LAYERS) for one in others]


@pytest.mark.parametrize("mode", ["eager", swept("traced")])
def test_each_level_keeps_what_it_says(launcher, tmp_path, mode):
    found = kept_widths(launcher, tmp_path, DENSE, mode, ["matmuls", "mlp", "pointwise"])
    attended, qkv = HIDDEN + 2 * 8, HIDDEN * 3 // 2  # with each head's log-sum in fp32
    assert found == pytest.approx([attended, attended + qkv + HIDDEN, attended + qkv + HIDDEN + 2 * WIDTH], rel=0.01)


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["eager", "traced"])
@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (ROUTED, {}),
        (ROUTED, SPREAD),
        (ROUTED, RELAYED),
        (SHARED, SPREAD | {"expert_tp": 2, "dp": 2}),
        (DENSE, {"cp": 2}),
    ],
    ids=["experts", "remote", "relayed", "shared", "context"],
)
def test_each_level_keeps_less_than_the_one_before(launcher, tmp_path, model, keys, mode):
    found = kept_widths(launcher, tmp_path, model, mode, ["none", "pointwise", "mlp", "matmuls"], **keys)
    assert all(later < earlier for earlier, later in zip(found, [*found[1:], 0], strict=True))


# Whether matmuls must hide each exchange of one pass through a layer. Nothing is left to hide the first chunk on its
# way out, or the last on its way back. A relay's two hops inside its node are waited for.
IN_CHUNKS, BEHIND_SHARED = [False, True, True, False], [True, True]
RELAYED_IN_CHUNKS = [False, False, False, True, False, False, True, False]


@pytest.mark.parametrize(
    ("model", "keys", "mode", "hidden"),
    [
        (ROUTED, SPREAD | {"recompute": "matmuls"}, "eager", IN_CHUNKS),
        (SHARED, SPREAD, "eager", BEHIND_SHARED),
        (ROUTED, RELAYED, "eager", RELAYED_IN_CHUNKS),
        (MANY, {"dp": 8, "ep": 8, "zero": 2}, "built", IN_CHUNKS),
        swept(ROUTED, SPREAD | {"recompute": "matmuls"}, "built", IN_CHUNKS),
        swept(SHARED, SPREAD | {"recompute": "mlp"}, "built", BEHIND_SHARED),
        swept(ROUTED, RELAYED, "built", RELAYED_IN_CHUNKS),
    ],
    ids=["chunks", "shared", "relayed", "built chunks", "built and recomputed", "built shared", "built relayed"],
)
def test_the_experts_rows_travel_behind_matmuls(observe, model, keys, mode, hidden):
    found = observe(job_for(model, mode, **keys))
    assert found.waits == {"read_outcome": 1, "read_counts": LAYERS}
    for matmuls, must_be_hidden in zip(found.exchanges_hidden_by, hidden * 2 * LAYERS, strict=True):
        assert matmuls > 0 or not must_be_hidden, found.exchanges_hidden_by


@pytest.mark.parametrize(("card", "recipe"), [("h100", "rowwise"), ("b200", "mxfp8")])
def test_fp8_takes_no_more_launches_for_more_experts(observe, card, recipe):
    """It is held against bf16, since the update and the gradient's norm take more launches for more weights."""

    def added_launches(*settings):
        jobs = [job_for(ROUTED | {"experts": count}, "eager", *settings, card=card) for count in (8, 16)]
        few, many = (observe(job) for job in jobs)
        assert few.waits == many.waits == {"read_outcome": 1}
        return many.count_launches() - few.count_launches()

    assert added_launches(f"train.fp8={recipe}") == added_launches()
