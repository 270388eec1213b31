"""What must hold of every step on the null GPU."""

import pytest

from shardsmith.architecture.attention import LatentAttentionSpec
from shardsmith.architecture.stages import stage_layers
from shardsmith.planner.setting import LayerLayout
from support.null_gpu.events import FLEX_REFERENCE

# By what a launch's name holds. cuDNN is used for nothing but attention.
_ATTENTION_KERNELS = {"cudnn": "cudnnBackend", "flash": "flash_fwd", "efficient": "fmha_cutlassF", "flex": "triton_tem"}
_GROUPED_RECIPES = {"h100": (None, "rowwise"), "b200": (None, "mxfp8")}


def _own_layers(job):
    """Return the layers' numbers, with multi-token prediction as further copies of the last."""
    shape, layout = job.setting.shape, job.layout
    layers = [index for stage in stage_layers(shape, layout.stages)[job.position :: layout.pp] for index in stage]
    if job.position == layout.pp - 1:
        layers += [shape.layers - 1] * shape.prediction_layers
    return layers


def _passes(job):
    return job.layout.num_micro_batches(job.config.train.global_batch) * job.layout.virtual_stages


def check_waits(job, found):
    """The host waits for the step's outcome, for an offloaded update, and for the experts' counts where it must."""
    expected = {"read_outcome"}
    if job.layout.offload != "none":
        expected |= {"read_scalars", "fetch"}
    if job.config.optimizer.name == "sophia":
        expected.add("synchronize")

    train, layers = job.config.train, _own_layers(job)
    is_grouped = train.precision == "bf16" and train.fp8 in _GROUPED_RECIPES.get(job.card, ())
    routed = [index for index in layers if job.setting.shape.all_specs[index].routes_tokens]
    if routed and (job.layout.ep > 1 or not is_grouped):
        expected.add("read_counts")
        assert found.waits["read_counts"] == found.blocks * len(routed) / len(layers)
    excused = set() if job.builds_kernels else {FLEX_REFERENCE}
    assert set(found.waits) - excused == expected
    assert found.waits["read_outcome"] == 1


def check_graphs(job, found):
    """All layers of a kind share one graph, unless only some of them are recomputed. The loss has its own."""
    assert found.graph_breaks == []
    if job.config.train.compile is not False:
        of_blocks = len(job.setting.distinct_layers) * (2 if job.layout.recompute_method == "block" else 1)
        assert min(1, found.blocks) <= found.graphs <= of_blocks + 2  # the loss's last chunk may be shorter


def _mask_forms(job):
    specs = [job.setting.shape.all_specs[index].softmax_attention for index in _own_layers(job)]
    return {spec: job.setting.mask_form(LayerLayout.of(job.layout), spec) for spec in specs if spec}


def check_attention_kernels(job, found):
    """Each layer has the fastest kernel that its card has for its mask, and never the one that holds every score."""
    expected = set()
    for spec, form in _mask_forms(job).items():
        is_hopper_or_later = job.card in ("h100", "b200") and job.config.train.precision != "fp32"
        is_wide = spec.head_dim > 128 and not isinstance(spec, LatentAttentionSpec)
        if form == "blocks" and job.builds_kernels:
            expected.add("flex")
        elif form is None and is_hopper_or_later and not is_wide:
            expected.add("cudnn")
        elif form == "square" or (form is None and job.card == "v100"):
            expected.add("efficient")
        elif form is None:
            expected.add("flash")
    assert {kernel for kernel, word in _ATTENTION_KERNELS.items() if found.count_launches(word)} == expected


def check_scan_kernels(job, found):
    """A recurrent layer runs on fla-core's kernels, on every card that they serve."""
    branches = [branch for index in _own_layers(job) for branch in job.setting.shape.all_specs[index].branches]
    is_fused = job.card != "v100" and any(branch.part.is_recurrent for branch in branches)
    assert bool(found.count_launches("chunk_fwd_kernel_o")) == is_fused


def check_masks(job, found):
    """A micro batch builds each kind of mask once, and only attention dropout needs one of (queries, keys)."""
    forms = {spec.window: form for spec, form in _mask_forms(job).items() if form}
    assert found.masks <= _passes(job) * len(forms)
    seq_len = job.config.data.seq_len
    squares = {(seq_len, seq_len), (seq_len // job.layout.cp, seq_len)}
    has_square = any(tuple(shape[-2:]) in squares for shape in found.shapes)
    assert has_square == ("square" in forms.values())
    assert not has_square or job.config.model.attention_dropout


def check_prefetch(job, found):
    """Only a stage's first layer, in either pass, has nothing before it to hide its experts' gather behind."""
    assert found.late_gathers_of_experts <= 2 * _passes(job) * job.layout.recompute_layers


def check_kept(job, found):
    assert job.predicted_kept_bytes == pytest.approx(found.kept_bytes, rel=0.05)


def check_peak(job, found):
    """The planner may be further above the allocator's peak than below it, which is what would end a run."""
    error = job.predicted_peak_bytes / found.peak_bytes - 1
    print(
        f"Peak {found.peak_bytes / 2**30:.2f} GiB, predicted {error:+.1%}, {found.reserved_bytes / 2**30:.2f} reserved"
    )
    assert -0.05 < error < 0.1


def check_step(job, found):
    check_waits(job, found)
    check_graphs(job, found)
    check_attention_kernels(job, found)
    check_scan_kernels(job, found)
    check_masks(job, found)
    check_prefetch(job, found)
    check_kept(job, found)
    if job.builds_kernels:  # a traced graph's peak is that of unfused kernels
        check_peak(job, found)
