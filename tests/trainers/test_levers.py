"""FP8, the moments' type, offloading, expert_tp, stage_split and recomputed modules, in other trainers' words."""

import json
import random
import shlex
import tomllib

import pytest
import yaml
from support.foreign_jobs import draw_layouts, job_with
from support.titan import write_job

from shardsmith import load_config, plan
from shardsmith.config.layout import Layout
from shardsmith.config.native import to_yaml
from shardsmith.errors import InputError
from shardsmith.resolve.resolving import with_layout
from shardsmith.trainers.exporting import export_config
from shardsmith.trainers.external import launch_of
from shardsmith.tuner import shapeless

JOB = """--num-layers 8 --hidden-size 256 --num-attention-heads 8 --seq-length 128 --micro-batch-size 1 --bf16
--global-batch-size 64 --train-iters 9 --tokenizer-type NullTokenizer --vocab-size 512 --disable-bias-linear"""
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
AWARE = "--use-distributed-optimizer --use-precision-aware-optimizer"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
OFFLOADED = {"stage": 2, "offload_optimizer": {"device": "cpu", "buffer_count": 3}}
OPTION = "zero_optimization.offload_optimizer.device"
ONE_MESH = [f"tune.space.{key}=1" for key in ("tp", "pp", "cp", "ep", "micro_batch")]
READINGS = [
    ("--fp8-format hybrid --fp8-param-gather --use-distributed-optimizer", "train.fp8", "tensorwise"),
    ("--fp8-format e4m3 --fp8-recipe blockwise", "train.fp8", "blockwise"),
    ("--fp8-recipe mxfp8", "train.fp8", None),
    (f"{AWARE} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16", "optimizer.state_precision", "bf16"),
    (f"{AWARE} --optimizer-cpu-offload --exp-avg-dtype bf16", "layout.offload", "optimizer"),
    (f"{TP} --sequence-parallel --num-experts 4 --expert-tensor-parallel-size 1", "layout.expert_tp", 1),
    (f"{TP} --sequence-parallel --num-experts 4 --expert-model-parallel-size 2", "layout.expert_tp", None),
    (f"{TP} --deepspeed --num-experts 4", "layout.expert_tp", 1),
    (f"{TP} --deepspeed --num-experts 4 --enable-expert-tensor-parallelism", "layout.expert_tp", None),
    (f"{PP} --pipeline-model-parallel-layout E|(t*4|)*2,L", "layout.stage_split", (0, 4, 4, 0)),
    (f"{PP} --pipeline-model-parallel-layout Et*5|ttt||L", "layout.stage_split", (5, 3, 0, 0)),
    (f"{PP} --pipeline-model-parallel-layout Et*4|t*4L", "layout.stage_split", None),
    (f"{PP} --decoder-last-pipeline-num-layers 3", "layout.stage_split", (5, 3)),
    (f"{SELECTIVE} core_attn", "layout.recompute", "selective"),
    (f"{SELECTIVE} core_attn layernorm", "layout.recompute", "pointwise"),
    (f"{SELECTIVE} layernorm mlp", "layout.recompute", "mlp"),
    ("--num-experts 4 --moe-layer-recompute", "layout.recompute", "mlp"),
]


def job(flags="", *settings):
    words = f"torchrun --nproc_per_node 8 pretrain_gpt.py {JOB} {flags}".split()
    return load_config("cluster.hardware=h100-80gb", *settings, "--", *words)


def line_of(config, folder, layout=None):
    return " ".join(launch_of(config, layout or Layout.of(config), folder).words)


def exported(config, dialect, path):
    return export_config(config, dialect, path)[path]


@pytest.mark.long_after(7)
@pytest.mark.parametrize(("flags", "key", "value"), READINGS)
def test_megatrons_flags_are_read_planned_and_launched_as_they_were(flags, key, value, tmp_path):
    config = job(flags)
    assert config.value(key) == value
    assert "--deepspeed" in flags or not config.backend.lacking
    assert Layout(**plan(job(flags, *ONE_MESH)).own["layout"]) == Layout.of(config)
    assert flags in line_of(config, tmp_path)


@pytest.mark.parametrize(("flags", "key", "value"), READINGS)
def test_a_stored_config_that_lacks_the_keys_means_what_its_flags_say(flags, key, value):
    stored = job(flags).model_dump(mode="json")
    del stored["train"]["fp8"], stored["optimizer"]["state_precision"]
    stored["layout"] = {k: v for k, v in stored["layout"].items() if k not in ("offload", "expert_tp", "stage_split")}
    assert load_config(stored).value(key) == value


def test_a_stated_level_of_recomputation_wins_over_the_flags():
    stored = job(f"{SELECTIVE} layernorm mlp").model_dump(mode="json")
    stored["layout"] = {"recompute": "selective"}
    assert load_config(stored).layout.recompute == "selective"


def test_other_layouts_inherit_none_of_the_users_own(tmp_path):
    flags = f"""{TP} {PP} --sequence-parallel --num-experts 4 --expert-tensor-parallel-size 1 --fp8-format hybrid
    --decoder-last-pipeline-num-layers 3 {SELECTIVE} moe {AWARE} --optimizer-cpu-offload"""
    other = Layout(2, 2, 2, zero=1, sequence_parallel=True, recompute="selective")
    (winner := tmp_path / "best.yaml").write_text(to_yaml(with_layout(config := job(flags), other)))
    for line in (line_of(config, tmp_path, other), line_of(load_config(winner), tmp_path)):
        assert "--expert-tensor-parallel-size 2 --fp8-format hybrid" in line
        assert not [word for word in ("--decoder", "--recompute-modules", "offload", "--fp8-recipe") if word in line]
    assert {layout.stage_split for layout in draw_layouts(config, random.Random(0), 30)} == {None}


def test_fp8_is_switched_by_its_native_key(tmp_path):
    flags = "--fp8-format hybrid --fp8-param-gather --use-distributed-optimizer"
    assert "fp8" not in line_of(job(flags, "train.fp8=null"), tmp_path)
    assert "--fp8-recipe mxfp8" in line_of(job(flags, "train.fp8=mxfp8"), tmp_path)
    assert job("", "backend.args=--fp8-format e4m3").train.fp8 == "tensorwise"


@pytest.mark.parametrize(
    ("flags", "lacking"),
    [("--fp8-format e4m3 --fp8-recipe custom", "fp8_recipe"), (f"{AWARE} --exp-avg-dtype fp8", "exp_avg_dtype")],
)
def test_what_we_have_no_value_for_is_lacking_and_kept(flags, lacking, tmp_path):
    assert list((config := job(flags)).backend.lacking) == [lacking]
    assert flags in line_of(config, tmp_path)


@pytest.mark.parametrize("plan", ["Et*3|t*4L", "Et*4|x*4L", "E(t*9999)*999999999|L"])
def test_a_faulty_plan_of_stages_is_named(plan):
    with pytest.raises(InputError, match="--pipeline-model-parallel-layout"):
        job(f"{PP} --pipeline-model-parallel-layout {plan}")


@pytest.mark.parametrize(
    ("dialect", "setting"),
    [
        ("megatron", "train.fp8=rowwise"),
        ("megatron", "layout.recompute=matmuls"),
        ("megatron", "layout.offload=optimizer"),  # without the distributed optimizer
        ("flagscale", "layout.stage_split=[1,5,3,3]"),
        ("neox", "train.fp8=tensorwise"),
        ("neox", "layout.stage_split=[1,5,3,3]"),
        ("neox", "layout.recompute=mlp"),
        ("deepspeed", "optimizer.state_precision=bf16"),
        ("deepspeed", "layout.recompute=pointwise"),
        ("torchtitan", "train.fp8=blockwise"),
        ("torchtitan", "optimizer.state_precision=bf16"),
        ("torchtitan", "layout.offload=optimizer"),
        ("torchtitan", "layout.recompute=mlp"),
    ],
)
def test_a_lever_that_a_trainer_lacks_is_refused_by_name(dialect, setting, tmp_path):
    layout = ["layout.pp=4"] if "split" in setting else ["layout.zero=3"] * (dialect == "torchtitan")
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        export_config(load_config(job_with({}), *layout, setting), dialect, tmp_path / "a")


@pytest.mark.parametrize("settings", [["backend.kind=neox"], ["backend.kind=megatron", "backend.args=--deepspeed"]])
def test_it_is_not_offered_either(settings):
    layouts = draw_layouts(load_config(job_with({}), *settings), random.Random(0), 20)
    assert {layout.recompute for layout in layouts} <= {"none", "selective", "full"}
    assert {layout.offload for layout in layouts} == {"none"}


def engine_job(folder, zero, *settings):
    (path := folder / "ds.json").write_text(json.dumps({"train_batch_size": 2, "zero_optimization": zero}))
    config = load_config(path, "cluster.devices_per_node=2", "backend.entrypoint=a.py", *settings)
    return config, shapeless.search_space(config)


def zero_section(config, layout, folder):
    launch_of(config, layout, folder)
    return json.loads((folder / "ds_config.json").read_text())["zero_optimization"]


def test_deepspeeds_offloading_stays_at_every_stage_that_has_it(tmp_path):
    config, layouts = engine_job(tmp_path, OFFLOADED)
    assert config.layout.offload == "optimizer"
    assert sorted((one.zero, one.offload) for one in layouts) == [(0, "none"), *((n, "optimizer") for n in (1, 2, 3))]
    for layout in layouts:
        wanted = OFFLOADED["offload_optimizer"] if layout.zero else None
        assert zero_section(config, layout, tmp_path).get("offload_optimizer") == wanted


@pytest.mark.parametrize("zero", [OFFLOADED, {"stage": 2}])
def test_deepspeeds_offloading_is_searched_by_its_key_or_as_an_option(zero, tmp_path):
    config, layouts = engine_job(tmp_path, zero, "tune.space.offload=[none,optimizer]", "tune.space.zero=2")
    sections = {one.offload: zero_section(config, one, tmp_path).get("offload_optimizer", {}) for one in layouts}
    assert {name: section.get("device") for name, section in sections.items()} == {"none": None, "optimizer": "cpu"}

    config, (layout,) = engine_job(tmp_path, zero, f"tune.options.{OPTION}=[none,cpu]", "tune.space.zero=2")
    for device in ("none", "cpu"):
        section = zero_section(config, layout._replace(options=((OPTION, device),)), tmp_path)
        assert (layout.offload, section["offload_optimizer"]["device"]) == ("none", device)


def test_offloading_brings_the_adam_of_the_host(tmp_path):
    config = load_config(job_with({}), "layout.zero=1", "layout.offload=optimizer")
    (path := tmp_path / "a.yml").write_text(exported(config, "neox", path))
    assert yaml.safe_load(path.read_text())["optimizer"]["type"] == "cpu_adam"
    assert load_config(path).layout.offload == "optimizer"
    assert "cpu" not in exported(load_config(path, "layout.offload=none"), "neox", path)

    script, engine = export_config(
        job("--deepspeed --zero-stage 1", "layout.offload=optimizer"), "megatron", path
    ).values()
    assert "--cpu-optimizer" in script
    assert json.loads(engine)["zero_optimization"]["offload_optimizer"]["device"] == "cpu"


def test_a_command_takes_the_levers_that_its_template_names(tmp_path):
    settings = {"train": {"global_batch": 4, "fp8": "rowwise"}, "cluster": {"devices_per_node": 2}}
    settings |= {"layout": {"pp": 2, "stage_split": [3, 1]}, "backend": {"kind": "command", "entrypoint": "true"}}
    config = load_config(settings, "backend.args=[--fp8, '{fp8}', --split, '{stage_split}']")
    assert line_of(config, tmp_path).endswith("--fp8 rowwise --split 3,1")
    assert {layout.stage_split for layout in shapeless.search_space(config)} == {None}
    with pytest.raises(InputError, match=r"train\.fp8.*Put \{fp8\}"):
        plan(load_config(job_with({}), settings))


def titan(folder, *settings):
    return load_config(write_job(folder), "cluster.devices_per_node=4", "train.precision=bf16", *settings)


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        ("model.converters=[quantize.linear.float8]", "train.fp8", "tensorwise"),
        (
            "model.converters=[quantize.linear.float8] quantize.linear.float8.recipe_name=rowwise",
            "train.fp8",
            "rowwise",
        ),
        ("model.converters=[quantize.linear.mx]", "train.fp8", "mxfp8"),
        ("model.name=llama4 layout.tp=2 layout.ep=4", "layout.expert_tp", 1),
        ("parallelism.pipeline_parallel_first_stage_less_layers=3", "layout.stage_split", (2, 4)),
        (
            "'parallelism.module_fqns_per_model_part=tok_embeddings,layers.0 "
            "layers.1,layers.2,layers.3,layers.4,layers.5,norm,output'",
            "layout.stage_split",
            (1, 5),
        ),
    ],
)
def test_torchtitans_keys_are_read(settings, key, value, tmp_path):
    others = ["training.mixed_precision_param=bfloat16", *["parallelism.pipeline_parallel_degree=2"] * ("split" in key)]
    config = titan(tmp_path, *others, *shlex.split(settings))
    assert config.value(key) == value
    assert "model.converters" not in config.backend.lacking
    if "split" in key:
        line = line_of(config, tmp_path, Layout.of(config)._replace(stage_split=None))
        assert "less_layers 3" not in line and "layers.0" not in line


def test_torchtitans_fp8_and_overlap_are_switched_off_where_they_must_be(tmp_path):
    own = [
        "training.mixed_precision_param=bfloat16",
        "model.converters=[quantize.linear.float8]",
        "compile.enable=true",
    ]
    own += ["parallelism.enable_async_tensor_parallel=true", "parallelism.tensor_parallel_degree=2"]
    (path := tmp_path / "own.toml").write_text(exported(titan(tmp_path, *own), "torchtitan", path))
    assert tomllib.loads(path.read_text())["parallelism"]["enable_async_tensor_parallel"]
    config = load_config(path, "cluster.devices_per_node=4", "train.fp8=null", "train.compile=false")
    assert "--parallelism.no_enable_async_tensor_parallel" in line_of(config, tmp_path)
    assert tomllib.loads((tmp_path / "torchtitan.toml").read_text())["model"]["converters"] == []
