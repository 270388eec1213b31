"""On fake tensors: what each level of recomputation keeps, and in which order the experts' exchanges run."""

import pytest
from support.configs import on_ranks

from shardsmith import load_config
from shardsmith.resolve.data import resolve_model

TOKENS, HIDDEN, WIDTH, LAYERS = 2048, 1024, 3072, 2
DENSE = {"family": "llama", "layers": LAYERS, "hidden": HIDDEN, "heads": 8, "kv_heads": 2, "ffn_hidden": WIDTH}
ROUTED = DENSE | {"family": "mixtral", "experts": 8, "top_k": 2}
SHARED = ROUTED | {"shared_experts": 1}
SPREAD = {"tp": 2, "sequence_parallel": True, "expert_tp": 1, "ep": 2}
EITHER_WAY = pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])


def run(launcher, folder, function, model, compiled, **layout):
    job = {"model": model, "data": {"synthetic": True, "seq_len": TOKENS}, "run": {"dir": str(folder)}}
    job["train"] = {"precision": "bf16", "compile": compiled, "global_batch": layout.get("dp", 1)}
    config = resolve_model(load_config(job, on_ranks(**layout)))
    request = {"config": config.model_dump(mode="json"), "rank": 1 % config.num_devices, "card": "h100"}
    return launcher.run(f"support.dry_step:{function}", request, 1, folder)[0]


def kept_widths(launcher, folder, model, compiled, levels, **layout):
    """Per token and layer, in elements of 16 bits, beyond the layer's input."""
    full, *others = (
        run(launcher, folder, "kept_on_fake_device", model, compiled, recompute=level, **layout)
        for level in ["full", *levels]
    )
    return [(one - full) / (2 * TOKENS * LAYERS) for one in others]


@EITHER_WAY
def test_each_level_keeps_what_it_says(launcher, tmp_path, compiled):
    found = kept_widths(launcher, tmp_path, DENSE, compiled, ["matmuls", "mlp", "pointwise"])
    attended, qkv = HIDDEN + 2 * 8, HIDDEN * 3 // 2  # with each head's log-sum in fp32
    assert found == pytest.approx([attended, attended + qkv + HIDDEN, attended + qkv + HIDDEN + 2 * WIDTH], rel=0.01)


@pytest.mark.sweep
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("model", "layout"),
    [(ROUTED, {}), (ROUTED, SPREAD), (SHARED, SPREAD | {"expert_tp": 2, "dp": 2}), (DENSE, {"cp": 2})],
    ids=["experts", "remote", "shared", "context"],
)
def test_each_level_keeps_less_than_the_one_before(launcher, tmp_path, model, layout, compiled):
    found = kept_widths(launcher, tmp_path, model, compiled, ["none", "pointwise", "mlp", "matmuls"], **layout)
    print(found)
    assert all(later < earlier for earlier, later in zip(found, [*found[1:], 0], strict=True))


@pytest.mark.parametrize(
    ("model", "recompute", "compiled"),
    [
        (ROUTED, "matmuls", False),
        (SHARED, "none", False),
        pytest.param(SHARED, "mlp", True, marks=pytest.mark.sweep),
        pytest.param(ROUTED, "none", True, marks=pytest.mark.sweep),
        (ROUTED, "matmuls", True),
    ],
    ids=lambda value: ("shared" if value is SHARED else "chunks") if isinstance(value, dict) else None,
)
def test_the_experts_rows_travel_behind_matmuls(launcher, tmp_path, model, recompute, compiled):
    found = run(launcher, tmp_path, "dry_run", model, compiled, recompute=recompute, **SPREAD)
    assert found["waits"] == {"read_outcome": 1, "largest": 1, "read_counts": LAYERS}
    assert found["counts"].get("graphs", 0) == LAYERS * compiled and found["compilations"] == compiled
    # In each pass of a layer. Nothing is left to hide the first chunk on its way out, or the last on its way back.
    expected = [True, True] if model is SHARED else [False, True, True, False]
    assert [count > 0 for count in found["exchanges hidden by"]] == expected * 2 * LAYERS
