"""The directions that any model of memory and time must hold, and its agreement with counts made another way."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.layouts import valid_layouts

from shardsmith import load_config
from shardsmith.architecture.stages import uneven_ends
from shardsmith.config.layout import Layout
from shardsmith.data.sources import prepare_sources
from shardsmith.planner.choice import pick
from shardsmith.planner.hardware import built_in, built_in_names
from shardsmith.planner.machine import this_cpu
from shardsmith.planner.predictor import GIB, Predictor
from shardsmith.planner.survey import survey
from shardsmith.resolve.data import resolve_model, with_document_length
from shardsmith.resolve.devices import look_at_device
from shardsmith.resolve.resolving import predictor_for
from shardsmith.trainers.registry import setting_of
from shardsmith.trainers.traits import TRAITS

LLAMA = {
    "model": {"layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn_hidden": 14336, "vocab": 128256},
    "data": {"seq_len": 4096},
    "train": {"global_batch": 256},
}


def predictor(devices, *overrides, hardware="h100-80gb"):
    cluster = {"cluster": {"nodes": max(1, devices // 8), "devices_per_node": min(8, devices)}}
    return Predictor(setting_of(load_config(LLAMA, cluster, *overrides), built_in(hardware)))


@st.composite
def cases(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    family, (schedule, virtual) = (
        one_of("llama", "gpt2", "mixtral"),
        one_of(("1f1b", 1), ("gpipe", 1), ("interleaved", 2)),
    )
    layout = Layout(
        one_of(1, 2, 16), one_of(1, 2, 8), one_of(1, 2, 4), one_of(1, 2), 1, one_of(1, 2), one_of(0, 1, 2, 3)
    )
    if layout.pp > 1:
        layout = layout._replace(schedule=schedule, virtual_stages=virtual)
    if family == "mixtral":
        layout = layout._replace(ep=min(layout.dp, one_of(1, 2)))
    settings = (
        f"model.family={family}",
        f"backend.traits={one_of(*TRAITS)}",
        f"backend.flash_attention={one_of(True, False)}",
    )
    return predictor(layout.num_devices, *settings, hardware=one_of("h100-80gb", "a100-40gb", "l40s-48gb")), layout


def is_descending(values):
    return values == sorted(values, reverse=True)


@given(cases())
def test_more_recomputation_never_needs_more_memory_or_less_time(case):
    model, layout = case
    for middle in {"recompute": "selective"}, {"recompute": "full", "recompute_method": "block", "recompute_layers": 2}:
        none, some, full = (model.predict(layout._replace(**keys)) for keys in ({}, middle, {"recompute": "full"}))
        assert is_descending([none.peak_gib, some.peak_gib, full.peak_gib])
        assert is_descending([full.step_seconds, some.step_seconds, none.step_seconds])


@given(cases())
def test_a_smaller_micro_batch_or_sequence_parallelism_never_needs_more_memory(case):
    model, layout = case
    if layout.schedule != "gpipe":  # which holds the whole batch, however it is cut
        assert is_descending([model.peak_gib(layout._replace(micro_batch=size)) for size in (2, 1)])
    assert model.peak_gib(layout._replace(sequence_parallel=True)) <= model.peak_gib(layout)


@given(cases())
def test_more_sharding_never_needs_more_memory(case):
    model, layout = case
    if layout.dp == 16:  # over a few ranks, the buffers that sharding needs can outweigh it
        assert is_descending([model.peak_gib(layout._replace(zero=zero)) for zero in range(4)])


@given(cases(), st.sampled_from(["link_gb_per_second", "network_gbps", "memory_gb_per_second", "matmul_efficiency"]))
def test_slower_hardware_is_never_faster(case, key):
    model, layout = case
    profile = model.setting.profile
    slower = Predictor(replace(model.setting, profile=profile.model_copy(update={key: getattr(profile, key) / 2})))
    assert slower.predict(layout).step_seconds >= model.predict(layout).step_seconds


@given(cases())
def test_the_parts_sum_to_the_whole_and_nothing_beats_the_peak(case):
    model, layout = case
    prediction, parts = model.predict(layout), model.time_breakdown(layout)
    assert min(parts.values()) >= 0
    assert sum(parts.values()) == pytest.approx(prediction.step_seconds)
    assert max(stage["peak"] for stage in model.memory_breakdown(layout)) == pytest.approx(prediction.peak_gib)
    assert 0 < model.mfu(prediction.step_seconds) < 1


def test_the_peak_is_that_of_the_fullest_rank_also_where_later_ranks_hold_more():
    model, layout = predictor(8), Layout(pp=8, schedule="zero_bubble", virtual_stages=2, recompute="full")
    assert model.peak_gib(layout) == pytest.approx(max(stage["peak"] for stage in model.memory_breakdown(layout)))


def test_model_states_follow_the_zero_paper():
    """2 + 2 + 12 bytes a parameter, of which stage 1 shards the last and stage 2 the last two."""
    model = predictor(8, "backend.traits=deepspeed")
    for zero, size in enumerate([16, 4 + 12 / 8, 2 + 14 / 8]):
        (stage,) = model.memory_breakdown(Layout(dp=8, zero=zero))
        states = stage["weights"] + stage["gradients"] + stage["optimizer"]
        assert states * GIB == pytest.approx(size * model.setting.shape.num_parameters, rel=1e-4)


def test_activations_follow_korthikanti_et_al():
    """A GPT layer keeps s b h (10 + 24 / t + 5 a s / (h t)) bytes."""
    gpt = "model.family=gpt2", "model.kv_heads=32", "model.ffn_hidden=16384", "model.dropout=0.1"
    model = predictor(
        4, *gpt, "model.attention_dropout=0.1", "backend.traits=megatron", "backend.flash_attention=false"
    )
    (stage,) = model.memory_breakdown(Layout(tp=4))
    assert stage["activations"] * GIB == pytest.approx(32 * 4096**2 * (10 + 24 / 4 + 5 * 32 / 4))


def test_schedules_are_idle_in_their_known_order():
    model, pipeline = predictor(8, "train.global_batch=16"), Layout(pp=8)
    schedules = [{}, {"schedule": "interleaved", "virtual_stages": 2}, {"schedule": "zero_bubble", "virtual_stages": 2}]
    idle = [model.time_breakdown(pipeline._replace(**keys))["pipeline_idle"] for keys in schedules]
    assert is_descending(idle)
    even = predictor(8, "train.global_batch=16", "model.vocab=256")  # the formula is for equal stages
    share = even.time_breakdown(pipeline)["pipeline_idle"] / even.predict(pipeline).step_seconds
    assert share == pytest.approx(7 / (16 + 7), abs=0.01)


@pytest.mark.long_after(1)
@pytest.mark.parametrize("overrides", [[], ["model.family=mixtral", "model.layers=12"], ["data.seq_len=65536"]])
def test_the_survey_finds_what_trying_everything_finds(overrides):
    model = predictor(16, "train.global_batch=32", *overrides)
    everything = {layout: model.predict(layout) for layout in valid_layouts(model.setting.work, {})}
    found = survey(model, {}, effort=1000)
    assert len(found) < len(everything) / 3
    assert found[pick(found)].step_seconds <= 1.02 * everything[pick(everything)].step_seconds


@pytest.mark.parametrize("name", built_in_names())
def test_every_profile_names_its_sources_and_gives_a_plausible_speed(name):
    model = predictor(8, "train.precision=fp16", hardware=name)
    assert model.setting.hardware.sources
    assert 0.1 < model.mfu(model.predict(Layout(dp=8, zero=1, micro_batch=2)).step_seconds) < 0.9


@pytest.mark.long_after(1)
@pytest.mark.parametrize("keys", [{"dp": 2, "zero": 1}, {"tp": 2, "recompute": "full"}, {"pp": 2}])
def test_memory_is_near_that_of_the_real_trainer(keys, run_train, launcher, tmp_path):
    layout = Layout(micro_batch=2, **keys)
    model = {
        "model": {"layers": 4, "hidden": 128, "heads": 4, "vocab": 512},
        "data": {"synthetic": True, "seq_len": 128},
    }
    rest = {"train": {"global_batch": 8, "steps": 1, "precision": "fp32"}, "run": {"dir": str(tmp_path)}}
    config = load_config(
        model, rest, {"layout": layout.settings(), "cluster": {"device": "cpu", "devices_per_node": 2}}
    )
    predicted = predictor_for(resolve_model(config), look_at_device("cpu", launcher)).peak_gib(layout)
    assert predicted == pytest.approx(run_train(config)[0]["peak_gib"], rel=0.1)


ROUTED = {"experts": 8, "top_k": 2, "ffn_hidden": 96}
TODAYS = {
    "deepseek_v3": ROUTED
    | {"head_dim": 48, "rotary_head_dim": 16, "kv_lora_rank": 32, "q_lora_rank": 64, "dense_ffn_hidden": 384}
    | {"prediction_layers": 1},
    "glm4_moe": ROUTED | {"kv_heads": 2, "dense_ffn_hidden": 384},
    "gpt_oss": ROUTED | {"kv_heads": 2, "head_dim": 32, "window": 32},
    "qwen2_moe": ROUTED,
    "gemma3": {"kv_heads": 2, "window": 32, "full_attention_layers": "1::2"},
    "olmo2": {},
    "olmo3": {"window": 32},
    "smollm3": {"kv_heads": 2},
}


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    "keys",
    [
        {"dp": 2, "zero": 1},
        pytest.param({"tp": 2}, marks=pytest.mark.sweep),
        pytest.param({"pp": 2}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
@pytest.mark.parametrize("family", TODAYS)
def test_the_memory_of_todays_models_is_within_5_percent(family, keys, run_train, launcher, tmp_path):
    model = {"family": family, "layers": 4, "hidden": 128, "heads": 4, "vocab": 512} | TODAYS[family]
    config = load_config(
        {"model": model, "data": {"synthetic": True, "seq_len": 128}, "run": {"dir": str(tmp_path)}},
        {"train": {"global_batch": 16, "steps": 1, "precision": "fp32"}},
        {"layout": (layout := Layout(micro_batch=4, **keys)).settings()},
        {"cluster": {"device": "cpu", "devices_per_node": 2}},
    )
    predicted = predictor_for(resolve_model(config), look_at_device("cpu", launcher)).peak_gib(layout)
    measured = run_train(config)[0]["peak_gib"]
    print(f"ERROR {family} {keys} {predicted / measured - 1:+.1%}")
    assert predicted == pytest.approx(measured, rel=0.05)


def attention_seconds(*overrides, hardware="h100-80gb", **layout):
    return predictor(8, "data.seq_len=32768", *overrides, hardware=hardware).time_breakdown(Layout(**layout))[
        "attention"
    ]


def test_attention_costs_what_its_kernel_does():
    masked, plain = "data.mask_documents=true", attention_seconds(dp=8)
    assert attention_seconds("backend.traits=default", dp=8) == pytest.approx(1.5 * plain)  # flash attention, not cuDNN
    assert attention_seconds(masked, dp=8) == pytest.approx(1.5 / 1.08 * plain)  # no block is known to be skipped
    assert attention_seconds(masked, "data.document_tokens=2048", dp=8) < plain / 8
    assert attention_seconds(masked, "data.document_tokens=2048", "model.attention_dropout=0.1", dp=8) > 4 * plain


def test_only_attention_dropout_makes_a_mask_take_memory():
    def peak_gib(*overrides):
        return predictor(8, "data.seq_len=32768", *overrides).peak_gib(Layout(dp=8, recompute="full"))

    plain, masked = peak_gib(), "data.mask_documents=true"
    assert peak_gib(masked) - plain == pytest.approx(0, abs=0.002)
    assert peak_gib(masked, "model.attention_dropout=0.1") - plain == pytest.approx(2, abs=0.002)  # once, in bf16


def test_a_job_measures_its_documents(tmp_path):
    (text := tmp_path / "text.jsonl").write_text('{"text": "%s"}\n' % ("x" * 49) * 3000)
    data = {"paths": [str(text)], "seq_len": 2048, "mask_documents": True}
    config = resolve_model(load_config(LLAMA, {"data": data, "cluster": {"devices_per_node": 1}}))
    assert (
        predictor_for(with_document_length(config, prepare_sources(config)), this_cpu()).setting.document_tokens == 50
    )


@pytest.mark.parametrize(
    ("layers", "pp", "counts", "is_launched"),
    [
        (26, 8, [1, 4, 4, 4, 4, 4, 4, 1], True),
        (13, 4, [3, 4, 4, 2], True),
        (32, 4, [8, 8, 8, 8], True),
        (25, 8, [1, 4, 4, 4, 4, 4, 3, 1], False),
        (3, 4, [1, 1, 1, 0], False),
    ],
)
def test_megatrons_stages_are_planned_as_they_are_launched(layers, pp, counts, is_launched):
    stages = predictor(pp, f"model.layers={layers}", "backend.traits=megatron").memory_breakdown(Layout(pp=pp))
    assert [stage["layers"] for stage in stages] == counts
    ends = uneven_ends(layers, pp)
    assert ends == (counts[0], counts[-1]) if is_launched else min(ends) < 1
