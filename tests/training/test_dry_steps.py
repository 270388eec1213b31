"""The accelerator's path on fake tensors, which have a real job's proportions and take no memory."""

from pathlib import Path

import pytest
from support.configs import on_ranks
from support.samples import FEATURES, covering, draw

from shardsmith import RunError, load_config, plan
from shardsmith.architecture.stages import stage_layers
from shardsmith.config.layout import Layout
from shardsmith.planner.hardware import built_in, load_hardware
from shardsmith.planner.predictor import Predictor
from shardsmith.planner.setting import Split
from shardsmith.resolve.data import resolve_model
from shardsmith.trainers.registry import setting_of

SEQ_LEN = 2688  # no width of these models is a whole part of it
SIZES = {"layers": 6, "hidden": 1536, "heads": 12, "vocab": 32003}
MODELS = {
    "llama": {"kv_heads": 2, "ffn_hidden": 5120},
    "gpt2": {"dropout": 0.1},
    "neox": {},
    "qwen3": {"kv_heads": 4, "ffn_hidden": 4608, "tied_embeddings": True},
    "mixtral": {"kv_heads": 4, "ffn_hidden": 5120},
    "qwen3_moe": {"kv_heads": 2, "experts": 16, "top_k": 4, "ffn_hidden": 576},
}
MODELS = {family: SIZES | {"family": family} | model for family, model in MODELS.items()}
CASES = draw(MODELS, SEQ_LEN, [4, 8, 8, 16], 600)
PROFILES = {"h100": "h100-80gb", "a100": "a100-80gb", "v100": "v100-32gb"}
EXAMPLES = sorted(path for path in Path(__file__).parents[2].glob("examples/*.yaml") if path.stem != "demo")
IN_CI = ("gpt2-124m", "llama3-70b", "qwen3-235b-a22b")


class DryRun:
    def __init__(self, launcher, folder, card, layout, *overrides, position=-1, fault=None):
        job = {"data": {"synthetic": True, "seq_len": SEQ_LEN, "eod_id": 0}, "run": {"dir": str(folder)}}
        job["train"] = {"precision": "fp16" if card == "v100" else "bf16", "compile": True, "global_batch": 4}
        config = resolve_model(load_config(job, on_ranks(**layout.settings()), *overrides))
        self.config, self.layout, self.card, self.position = config, layout, card, position % layout.pp
        self.predictor = Predictor(setting_of(config, built_in("b200-180gb" if config.train.fp8 else PROFILES[card])))
        rank = (self.position + 1) * layout.num_devices // layout.pp - 1
        request = {"config": config.model_dump(mode="json"), "rank": rank, "card": card, "fault": fault}
        (self.found,) = launcher.run("support.dry_step:dry_run", request, 1, folder)
        self.counts = {"blocks": 0, "graphs": 0, "masks": 0} | self.found["counts"]

    def check_waits(self):
        """For the step's outcome and the ranks' agreement at its end, and for the experts' counts where it must."""
        must_count = self.config.model.experts and (self.layout.ep > 1 or self.card != "h100" or self.config.train.fp8)
        shape = self.predictor.setting.shape
        stages = stage_layers(shape, self.layout.stages)[self.position :: self.layout.pp]
        held = [index for stage in stages for index in stage]
        held += [shape.layers - 1] * shape.prediction_layers * (self.position == self.layout.pp - 1)
        routed = self.counts["blocks"] * sum(index not in shape.dense_layers for index in held) / max(1, len(held))
        listed = {"read_outcome": 1, "largest": 1, "read_counts": routed * bool(must_count)}
        listed["read_scalars"] = self.layout.offload != "none"
        assert self.found["waits"] == {place: count for place, count in listed.items() if count}

    def check_graphs(self):
        assert self.counts["graphs"] == self.counts["blocks"]
        # All layers of a kind share a compilation, unless only some of them are recomputed.
        kinds = len(self.predictor.setting.kinds)
        assert self.found["compilations"] <= kinds * (1 + (self.layout.recompute_method == "block"))

    def check_mask(self):
        setting, specs = self.predictor.setting, self.predictor.setting.shape.attentions
        forms = {spec.window: setting.mask_form(Split.of(self.layout), spec) for spec in specs}
        form = next(filter(None, forms.values()), None)
        passes = self.layout.num_micro_batches(self.config.train.global_batch) * self.layout.virtual_stages
        assert self.counts["masks"] <= passes * sum(map(bool, forms.values()))
        squares = {(SEQ_LEN, SEQ_LEN), (SEQ_LEN // self.layout.cp, SEQ_LEN)}
        has_square = any(tuple(shape[-2:]) in squares for shape in self.found["shapes"])
        assert has_square == (form == "square" and self.counts["blocks"] > 0)
        assert form != "square" or self.config.model.attention_dropout

    def check_prefetch(self):
        """Only a stage's first layer in either pass has nothing before it to hide behind."""
        passes = self.layout.num_micro_batches(self.config.train.global_batch) * self.layout.virtual_stages
        assert self.counts.get("late gathers of experts", 0) <= 2 * passes * self.layout.recompute_layers

    def check_kept(self):
        assert self.predictor.kept_for_backward(self.layout, self.position) == pytest.approx(self.found["kept"], 0.05)


def check(launcher, folder, case):
    run = DryRun(launcher, folder, case.card, case.layout, case.overrides, position=CASES.index(case))
    run.check_waits()
    run.check_graphs()
    run.check_mask()
    run.check_prefetch()
    run.check_kept()


def test_the_sample_has_every_feature():
    assert set().union(*(case.features for case in covering(CASES))) == FEATURES


@pytest.mark.parametrize("case", covering(CASES), ids=str)
def test_a_compiled_step(launcher, tmp_path, case):
    check(launcher, tmp_path, case)


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES[:80], ids=str)
def test_any_compiled_step(launcher, tmp_path, case):
    check(launcher, tmp_path, case)


ROUTED = {"experts": 16, "top_k": 4, "ffn_hidden": 576}
TODAYS = {
    "deepseek_v3": ROUTED | {"dense_ffn_hidden": 5120, "expert_groups": 4, "top_groups": 2, "prediction_layers": 1},
    "gpt_oss": ROUTED | {"kv_heads": 4},
    "gemma3": {"kv_heads": 4, "ffn_hidden": 5120, "full_attention_layers": "1::2"},
    "olmo3": {"ffn_hidden": 5120, "window": 512},
    "qwen2_moe": ROUTED,
}
TODAYS_LAYOUTS = [
    ("h100", Layout(dp=2, tp=2, ep=2, sequence_parallel=True, zero=3)),
    ("h100", Layout(cp=2, pp=2, schedule="zero_bubble", zero=1)),
    ("a100", Layout(dp=2, recompute="selective", zero=1, micro_batch=2)),
]


@pytest.mark.parametrize(
    ("family", "card", "layout"),
    [
        pytest.param(
            family, *case, marks=pytest.mark.sweep if number or family not in ("deepseek_v3", "gpt_oss") else ()
        )
        for family in TODAYS
        for number, case in enumerate(TODAYS_LAYOUTS)
    ],
    ids=str,
)
def test_a_compiled_step_of_todays_models(launcher, tmp_path, family, card, layout):
    model = SIZES | {"family": family, "layers": 4} | TODAYS[family]
    layout = layout if "experts" in model else layout._replace(ep=1)
    run = DryRun(launcher, tmp_path, card, layout, {"model": model}, f"data.mask_documents={card == 'a100'}")
    for check in (run.check_waits, run.check_graphs, run.check_mask, run.check_prefetch, run.check_kept):
        check()


@pytest.mark.parametrize(
    ("recipe", "family", "layout"),
    [
        ("tensorwise", "llama", Layout(dp=2, tp=2, sequence_parallel=True, zero=3)),
        pytest.param("blockwise", "qwen3_moe", Layout(dp=2, ep=2, zero=1), marks=pytest.mark.sweep),
        pytest.param("rowwise", "gpt2", Layout(pp=2, schedule="zero_bubble"), marks=pytest.mark.sweep),
        pytest.param("mxfp8", "mixtral", Layout(dp=2, zero=2, recompute="mlp"), marks=pytest.mark.sweep),
        pytest.param("tensorwise", "mixtral", Layout(dp=2, ep=2), marks=pytest.mark.sweep),
        pytest.param("mxfp8", "llama", Layout(), marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_a_compiled_step_in_fp8(launcher, tmp_path, recipe, family, layout):
    run = DryRun(launcher, tmp_path, "h100", layout, {"model": MODELS[family] | {"layers": 2}}, f"train.fp8={recipe}")
    for check in (run.check_waits, run.check_graphs, run.check_prefetch, run.check_kept):
        check()


@pytest.mark.parametrize("card", ["h100", "a100"])
def test_an_uncompiled_step(launcher, tmp_path, card):
    overrides = {"model": MODELS["qwen3_moe"] | {"layers": 2}}, "data.mask_documents=true", "train.compile=false"
    run = DryRun(launcher, tmp_path, card, Layout(dp=2, tp=2, sequence_parallel=True, zero=1), *overrides)
    run.check_waits()
    run.check_mask()
    run.check_kept()


@pytest.mark.parametrize(
    ("fault", "family", "check", "more"),
    [
        ("wait_in_a_layer", "llama", DryRun.check_waits, ["train.compile=false"]),
        ("break_in_a_block", "llama", DryRun.check_graphs, []),
        ("merged_gathers", "llama", DryRun.check_kept, []),
        ("square_mask", "llama", DryRun.check_mask, ["data.mask_documents=true"]),
        ("no_prefetch_of_experts", "mixtral", DryRun.check_prefetch, ["train.compile=false"]),
    ],
)
def test_a_planted_fault_is_noticed(launcher, tmp_path, fault, family, check, more):
    layout = Layout(dp=2, tp=4, ep=2 if family == "mixtral" else 1, sequence_parallel=True, zero=3, micro_batch=2)
    run = DryRun(launcher, tmp_path, "h100", layout, {"model": MODELS[family]}, *more, fault=fault)
    with pytest.raises(AssertionError):
        check(run)


def test_a_planted_tensor_on_the_host_is_noticed(launcher, tmp_path):
    overrides = {"model": MODELS["mixtral"]}, "train.compile=false"
    with pytest.raises(RunError, match="to be on the same device"):
        DryRun(launcher, tmp_path, "h100", Layout(), *overrides, fault="tensor_on_the_host")


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(path, marks=pytest.mark.integration if path.stem in IN_CI else pytest.mark.sweep, id=path.stem)
        for path in EXAMPLES
    ],
)
def test_an_examples_pick_keeps_what_the_planner_says(launcher, tmp_path, example):
    """At full size, on the pipeline rank that holds the most."""
    config = load_config(example, f"run.dir={tmp_path}")
    config = resolve_model(config.updated(layout=plan(config).best.layout.model_dump()))
    hardware, layout = load_hardware(config.cluster.hardware), Layout.of(config)
    predictor = Predictor(setting_of(config, hardware))
    position = max(predictor.memory_breakdown(layout), key=lambda stage: stage["peak"])["stage"]
    request = {"config": config.model_dump(mode="json"), "rank": position * layout.num_devices // layout.pp}
    request["card"] = "h100" if hardware.name.startswith("h100") else "a100"
    (kept,) = launcher.run("support.dry_step:kept_on_fake_device", request, 1, tmp_path)
    predicted = predictor.kept_for_backward(layout, position)
    print(f"{example.stem}: {layout}: {kept / 2**30:.3f} GiB, predicted {predicted / kept - 1:+.1%}")
    assert predicted == pytest.approx(kept, rel=0.05)
