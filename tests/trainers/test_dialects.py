"""Foreign configs, read as their own trainers would read them."""

import json
import math
import subprocess
from pathlib import Path

import pytest
from support.configs import shardsmith

from shardsmith import InputError, load_config, plan, train
from shardsmith.api.configs import review_config
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.config.learning_rate import learning_rate
from shardsmith.config.rampup import Rampup
from shardsmith.trainers.exporting import export_config

SCRIPT = Path(__file__).parents[1] / "support/megatron.sh"
EXAMPLE = Path(__file__).parents[2] / "examples/aquila/conf/config.yaml"
SHAPE = "--num-layers 8 --hidden-size 4096 --num-attention-heads 32 --seq-length 128 --micro-batch-size 1 --lr 1e-3"
FLAGS = f"{SHAPE} --global-batch-size 8"
EIGHT = ("cluster.devices_per_node=8",)
FULL = {"recompute": "full"}

# File: overrides, (layers, hidden, heads, kv_heads, ffn_hidden, vocab, seq_len), the global batch and the layout.
SAMPLES = {
    "flagscale/aquila/conf/train_auto_tuner.yaml": (
        (),
        (32, 4096, 32, 32, 11008, 100008, 2048),
        1728,
        Layout(8, micro_batch=2, zero=1),
    ),
    "flagscale/aquila_2024_06/conf/config_auto_tuner.yaml": (
        (),
        (12, 4096, 32, 32, 11008, 50257, 2048),
        32,
        Layout(2, 2, 2, zero=1, sequence_parallel=True),
    ),
    "flagscale/mixtral/conf/train.yaml": (
        ("cluster.nodes=4", *EIGHT),
        (32, 4096, 32, 8, 14336, 151851, 4096),
        2048,
        Layout(4, 2, 4, 1, 4, zero=1, sequence_parallel=True),
    ),
    "flagscale/qwen3/conf/train_auto_tuner.yaml": (
        (),
        (64, 5120, 64, 8, 25600, 151851, 4096),
        128,
        Layout(4, 8, zero=1, sequence_parallel=True),
    ),
    "neox/125M.yml": (EIGHT, (12, 768, 12, 12, 3072, 50257, 2048), 32, Layout(8, micro_batch=4, zero=1, **FULL)),
    "neox/pythia/70M.yml": (EIGHT, (6, 512, 8, 8, 2048, 50277, 2048), 256, Layout(8, micro_batch=32, zero=1, **FULL)),
    "neox/llama2/7B.yml": (
        ("cluster.nodes=4", *EIGHT, "train.global_batch=32"),
        (32, 4096, 32, 32, 11008, 50257, 4096),
        32,
        Layout(32),
    ),
    "neox/autotuning_configs/small_tune.json": (EIGHT, (12, 768, 12, 12, 3072, 50257, 2048), 8, Layout(8, **FULL)),
    "neox/autotuning_configs/tune.json": (EIGHT, (12, 768, 12, 12, 3072, 50257, 2048), 8, Layout(8, **FULL)),
    "neox/autotuning_configs/tune_1-3B.json": (EIGHT, (24, 2048, 16, 16, 8192, 50257, 2048), 8, Layout(8, zero=1)),
    "neox/autotuning_configs/tune_6-7B.json": (EIGHT, (32, 4096, 32, 32, 16384, 50257, 2048), 1, Layout(1, 8, **FULL)),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return name

    return write


@pytest.mark.long_after(3)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_has_its_shape_batch_and_layout_and_plans(test_data, name):
    overrides, sizes, batch, layout = SAMPLES[name]
    config = load_config(test_data / "configs" / name, *overrides, "cluster.hardware=h100-80gb")
    shape = Shape.of(config)
    assert (
        shape.layers,
        shape.hidden,
        shape.heads,
        shape.kv_heads,
        shape.ffn_hidden,
        shape.vocab,
        shape.seq_len,
    ) == sizes
    assert (config.train.global_batch, Layout.of(config), config.backend.lacking) == (batch, layout, {})
    assert plan(config).best.train.global_batch == batch


def test_the_samples_keep_what_they_learn_by(test_data):
    aquila = load_config(test_data / "configs/flagscale/aquila/conf/train_auto_tuner.yaml", "model.vocab=100096")
    assert Shape.of(aquila).num_parameters == 7_296_258_048  # the reference's figure
    assert (aquila.train.steps, aquila.optimizer.warmup_steps) == (1002539063 // 1728, 1780)
    assert (aquila.data.paths, aquila.tune.space.stage_layers, aquila.tune.space.recompute) == (
        [],
        [0, 1],
        ["selective", "full"],
    )
    older = load_config(test_data / "configs/flagscale/aquila_2024_06/conf/config_auto_tuner.yaml")
    assert (older.optimizer.lr, older.optimizer.weight_decay) == (1.5e-4, 0.01)  # the last of each
    pythia = load_config(test_data / "configs/neox/pythia/70M.yml", test_data / "configs/neox/local_setup.yml", *EIGHT)
    assert pythia.model.init_std == pytest.approx(math.sqrt(2 / (5 * 512)))
    assert pythia.model.residual_init_std == pytest.approx(2 / 6 / math.sqrt(512))
    assert (pythia.model.parallel_residual, pythia.model.rotary_fraction, pythia.optimizer.warmup_steps) == (
        True,
        0.25,
        1430,
    )
    assert pythia.data.paths == ["data/enwik8/enwik8_text_document"]


def test_the_deepspeed_samples(test_data):
    folder = test_data / "configs/deepspeed"
    zero2 = load_config(folder / "ds_config_func_bs8_zero2.json", "cluster.devices_per_node=4")
    assert (zero2.train.global_batch, zero2.train.precision, Layout.of(zero2)) == (
        8,
        "fp16",
        Layout(4, micro_batch=2, zero=2),
    )
    zero3 = load_config(folder / "ds_config_zero3.json", *EIGHT)
    assert (zero3.train.global_batch, zero3.layout.zero, zero3.optimizer.lr, zero3.optimizer.warmup_style) == (
        8,
        3,
        1e-5,
        "log",
    )
    with pytest.raises(InputError, match=r"train\.global_batch"):
        load_config(folder / "ds_config_fp16_tune.json", *EIGHT)
    args = "backend.args=--per_device_train_batch_size 4 --gradient_accumulation_steps=2"
    assert load_config(folder / "ds_config_fp16_tune.json", *EIGHT, args).train.global_batch == 64


def test_a_launch_script_is_read_and_not_run(write):
    config = load_config(write("job.sh", "touch ran\nNOW=$(touch ran)\n" + SCRIPT.read_text()), "model.vocab=50304")
    assert not Path("ran").exists()
    assert Shape.of(config).num_parameters == 354_871_296  # the reference's figure
    assert Layout.of(config) == Layout(4, 2, micro_batch=4, sequence_parallel=True)
    assert (config.data.paths, config.data.weights) == (["data/web text", "data/books"], [0.7, 0.3])
    assert (config.model.dropout, config.optimizer.warmup_steps, config.backend.entrypoint) == (
        0.1,
        3200,
        "pretrain_gpt.py",
    )


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--swiglu", "model.ffn_hidden", 10880),
        ("--num-query-groups 8", "model.kv_heads", None),
        ("--group-query-attention --num_query_groups=8", "model.kv_heads", 8),
        ("--num-key-value-heads 4", "model.kv_heads", 4),
        ("--model-parallel-size 4", "layout.tp", 4),
        ("--checkpoint-activations", "layout.recompute", "full"),
        ("--recompute-activations", "layout.recompute", "selective"),
        ("--sequence-parallel", "layout.sequence_parallel", False),
        ("--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1", "layout.virtual_stages", 4),
        ("--train-iters 100 --train-tokens 10240", "train.steps", 10),
        ("--lr-warmup-tokens 5120", "optimizer.warmup_steps", 5),
        ("--train-iters 100 --warmup 0.1", "optimizer.warmup_steps", 10),
        ("--train-samples 80 --rampup-batch-size 4 4 16", "train.steps", 12),
    ],
)
def test_megatrons_flags_old_and_new(write, flags, key, value):
    assert load_config(write("flags.txt", f"{FLAGS} {flags}")).value(key) == value


@pytest.mark.long
def test_a_ramp_up_and_its_schedule_go_by_samples(write, run_train):
    flags = "--train-samples 44 --rampup-batch-size 2 2 12 --lr-warmup-samples 16 --mock-data --vocab-size 32"
    config = load_config(
        write("flags.txt", f"{FLAGS} {flags}"),
        "backend.kind=native",
        "model.hidden=32",
        "model.heads=2",
        "model.layers=1",
        "cluster.devices_per_node=2",
        "cluster.device=cpu",
    )
    lines = run_train(config)
    consumed = [2, 4, 8, 14, 22, 30, 38]  # Megatron's rule: 2 more for each 4 samples consumed
    assert [line["consumed_samples"] for line in lines] == consumed
    assert [Rampup.of(config.train).samples_after(step) for step in range(1, 8)] == consumed
    assert [line["lr"] for line in lines[:4]] == pytest.approx([1e-3 * samples / 16 for samples in consumed[:4]])


def test_the_log_warm_up_is_deepspeeds(write):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.5, "warmup_num_steps": 10}}
    config = load_config(write("ds.json", {"train_batch_size": 8, "scheduler": scheduler}))
    expected = [0.5 * min(1, math.log(step) / math.log(10)) for step in range(1, 13)]
    assert [learning_rate(config, step) for step in range(1, 13)] == pytest.approx(expected)


def test_the_json_wins_over_a_flag_and_says_so(write):
    write("ds.json", {"train_batch_size": 16, "zero_optimization": {"stage": 2}, "optimizer": {"params": {"lr": 5}}})
    config = load_config(write("flags.txt", f"{FLAGS} --deepspeed --deepspeed_config ds.json --zero-stage 1"))
    assert (config.layout.zero, config.train.global_batch, config.optimizer.lr) == (2, 16, 1e-3)
    assert sum("flags.txt" in one and "ds.json" in one for one in config._imported.warnings) == 3


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("a.yml", {"num-layers": 2}), ("b.yml", {"num_layers": 3})),
        (("a.txt", FLAGS), ("b.txt", "--num-layers 9")),
        (("a.txt", FLAGS), ("b.yml", {"num_layers": 8})),
        (("a.yml", {"precision": "bfloat16"}), ("b.json", {"fp16": {"enabled": True}})),
        (("a.json", {"train_batch_size": 8}), ("b.json", {"train_batch_size": 16})),
        (("a.txt", f"torchrun --nproc_per_node 8 x.py {FLAGS}"), ("b", "one slots=4\n")),
    ],
)
def test_other_conflicts_name_both_files(write, first, second):
    with pytest.raises(InputError) as caught:
        load_config(write(*first), write(*second))
    assert first[0] in str(caught.value) and second[0] in str(caught.value)


def test_the_batch_follows_from_the_original_layout(write):
    flags, hosts = write("flags.txt", SHAPE), write("hosts", "a slots=4 # first\nb slots=4\n")
    with pytest.raises(InputError, match="how many devices"):
        load_config(flags)
    assert load_config(flags, hosts).train.global_batch == 8
    assert load_config(flags, hosts, "layout.tp=4", "layout.micro_batch=2", "cluster.nodes=1").train.global_batch == 8


@pytest.mark.long_after(1)
@pytest.mark.parametrize("flag", ["--optimizer sgd", "--position-embedding-type alibi", "--qk-l2-norm", "--novel 3"])
def test_what_we_lack_stops_training_and_not_planning(write, flag):
    config = load_config(write("flags.txt", f"{FLAGS} {flag}"), *EIGHT, "cluster.hardware=h100-80gb")
    name = flag.split()[0][2:].replace("-", "_")
    assert list(config.backend.lacking) == [name] and plan(config).best
    with pytest.raises(InputError, match=rf"backend.waive=\[{name}\]"):
        train(config)
    with pytest.raises(InputError, match=r"data\.paths"):  # the next thing that it lacks
        train(config.updated(backend={"waive": [name]}))


def test_hydra_overrides_groups_and_order(write):
    Path("train").mkdir()
    small = (EXAMPLE.parent / "train/small.yaml").read_text()
    write("train/small.yaml", small)
    write("train/deep.yaml", small.replace("num_layers: 4", "num_layers: ${experiment.depth}"))
    body = "experiment: {depth: 6, exp_dir: xxx}\ntrain: {model: {hidden_size: 64}}\n"
    first = write("first.yaml", f"defaults: [_self_, {{train: small}}]\n{body}")
    last = write("last.yaml", f"defaults: [{{train: small}}, _self_]\n{body}")
    assert (load_config(first).model.hidden, load_config(last).model.hidden) == (128, 64)
    config = load_config(
        last, "train=deep", "experiment.depth=10", "+train.system.context_parallel_size=2", "~train.model.swiglu"
    )
    assert (config.model.layers, config.layout.cp, config.model.ffn_hidden, config.run.dir) == (
        10,
        2,
        256,
        "runs/default",
    )
    with pytest.raises(InputError, match="deep, small"):
        load_config(last, "train=absent")
    with pytest.raises(InputError, match="Did you mean model"):
        load_config(last, "modle.layers=2")


def test_the_tuner_block_in_either_position():
    block = [
        "space.use_distributed_optimizer=[true]",
        "space.data_parallel_size=[2]",
        "algo.name=grid",
        "algo.priority=memory",
    ]
    for position in ("auto_tuner", "experiment.auto_tuner"):
        tune = load_config(EXAMPLE, *(f"+{position}.{key}" for key in [*block, "control.train_iters=3"])).tune
        assert (tune.space.zero, tune.space.dp, tune.strategy, tune.grid_order, tune.trial_steps) == (
            [1],
            [2],
            "grid",
            "memory",
            2,
        )
    with pytest.raises(InputError, match=r"Did you mean auto_tuner\.space\.micro_batch_size"):
        load_config(EXAMPLE, "+auto_tuner.space.micro_batch=[1]")


def test_the_autotuning_block(write):
    block = {
        "enabled": True,
        "fast": False,
        "min_train_micro_batch_size_per_gpu": 2,
        "max_train_micro_batch_size_per_gpu": 6,
    }
    settings = {"train_batch_size": 24, "zero_optimization": {"stage": "all", "reduce_bucket_size": [1e6, 2e6]}}
    tune = load_config(write("ds.json", settings | {"autotuning": block}), "cluster.devices_per_node=2").tune
    assert (tune.space.micro_batch, tune.space.zero) == ([2, 3, 4, 6], None)
    assert (
        tune.options["zero_optimization.reduce_bucket_size"] == [1e6, 2e6]
        and "zero_optimization.overlap_comm" in tune.options
    )


def test_show_describes_a_fragment_and_hides_secrets(test_data):
    review = review_config(test_data / "configs/neox/local_setup.yml")
    assert "model.layers" in review.missing and "save" in [item["key"] for item in review.not_honoured]
    shown = shardsmith("config", "show", SCRIPT, "--json")
    assert (
        json.loads(shown.stdout)["config"]["model"]["layers"] == 24 and "0123-secret" not in shown.stdout + shown.stderr
    )


BRANCHES = f"""
MODE=${{1:-deep}}; RANKS=2; MICRO=1
ARGS=({SHAPE})
if [ "$MODE" == "wide" ]; then ARGS+=(--swiglu)
elif [[ $RANKS -gt 1 ]]; then
    ARGS+=(--num-layers 6)
    if [ -n "${{UNSET_NAME}}" ]; then ARGS+=(--fp16); else ARGS+=(--bf16); fi
else ARGS+=(--num-layers 2); fi
cat <<EOT > $MODE.json
{{"train_batch_size": $((RANKS * ($MICRO + 3))), "zero_optimization": {{"stage": $RANKS}}}}
EOT
"""


def test_a_scripts_logic_comes_out_as_in_bash(write):
    words = "${ARGS[@]} --deepspeed --deepspeed_config $MODE.json"
    read = load_config(write("job.sh", f"{BRANCHES}python pretrain.py {words}"))
    assert not Path("deep.json").exists()
    by_bash = subprocess.run(["bash", "-c", f"{BRANCHES}echo {words}"], capture_output=True, text=True, check=True)
    assert read == load_config(write("flags.txt", f"python pretrain.py {by_bash.stdout}"))
    assert (read.model.layers, read.train.precision, read.train.global_batch, read.layout.zero) == (6, "bf16", 8, 2)


@pytest.mark.parametrize(
    "lines",
    [
        'MORE_ARGS="--seed 1"\nif [ -f x ]; then MORE_ARGS="$MORE_ARGS --swiglu"; fi',
        'MORE_ARGS=""\n[ -f x ] && MORE_ARGS=--swiglu',
        'MORE_ARGS=""\ncase $1 in\n a) MORE_ARGS=--swiglu;;\nesac',
        "",
    ],
)
def test_flags_that_need_a_shell_are_named(write, lines):
    config = load_config(write("job.sh", f"{lines}\npython x.py {FLAGS} --save here $MORE_ARGS"))
    assert list(config.backend.lacking) == ["flags_of_MORE_ARGS"] and "$MORE_ARGS" not in config.backend.args
    assert "only a shell" in config._imported.warnings[0]


def test_an_override_stands_in_for_a_value_that_needs_a_shell(write):
    flags = write("job.sh", f"python x.py {SHAPE} --global-batch-size $(nproc) --split \"'9,1'\"")
    assert load_config(flags, "train.global_batch=4").data.split == [9, 1]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (0.9, False, 5, "match_rms_adamw", 5)),
        ("--muon-extra-scale-factor 0.2 --muon-nesterov --muon-use-syrk", (0.9, True, 5, "match_rms_adamw", 1)),
        ("--muon-scale-mode shape_scaling --muon-momentum 0.8 --muon-num-ns-steps 7", (0.8, False, 7, "original", 1)),
    ],
)
def test_megatrons_muon_is_honoured_and_written_back(tmp_path, flags, expected):
    script = f"torchrun --nproc_per_node 1 x.py {SHAPE} --global-batch-size 4 --optimizer muon {flags}"
    (tmp_path / "run.sh").write_text(script)
    config = load_config(tmp_path / "run.sh")
    assert not config.backend.lacking
    native = load_config(config.model_dump(exclude={"backend"}))
    (tmp_path / "again.sh").write_text(*export_config(native, "megatron", tmp_path / "again.sh").values())
    for one in (config.optimizer, load_config(tmp_path / "again.sh").optimizer):
        assert one.name == "muon"
        assert (one.momentum, one.nesterov, one.ns_steps, one.adjust_lr, one.matrix_lr_scale) == expected
    (tmp_path / "run.sh").write_text(f"{script} --muon-tp-mode blockwise --muon-no-split-qkv")
    assert len(load_config(tmp_path / "run.sh").backend.lacking) == 2


def test_megatrons_flags_for_a_long_run_are_honoured_and_written_back(tmp_path):
    (tmp_path / "run.sh").write_text(
        "torchrun --nproc_per_node 1 pretrain_gpt.py --num-layers 2 --hidden-size 64 --num-attention-heads 4 "
        "--seq-length 32 --micro-batch-size 1 --global-batch-size 4 --train-iters 90 --lr 1e-3 --vocab-size 300 "
        "--train-range-to-skip 3 5 --train-range-to-skip 20 20 --optimizer sophiag --sophiag-rho 0.04 "
        "--position-embedding-type rope --use-rope-scaling --exit-interval 30 --exit-duration-in-mins 55 "
        "--exit-signal-handler --kill-switch-file /tmp/halt --wandb-project '' --wandb-exp-name $(hostname) "
        "--profile pt --profile_steps 2,4"
    )
    config = load_config(tmp_path / "run.sh")
    assert not config.backend.lacking
    assert (config.run.wandb_project, config.run.wandb_name, config.run.profile_steps) == (None, None, [2, 3, 4])
    native = load_config(config.model_dump(exclude={"backend"}))
    (tmp_path / "again.sh").write_text(*export_config(native, "megatron", tmp_path / "again.sh").values())
    for one in (config, load_config(tmp_path / "again.sh")):
        assert one.train.skip_steps == [(3, 5), (20, 20)]
        assert (one.optimizer.name, one.optimizer.rho, one.optimizer.betas) == ("sophia", 0.04, (0.9, 0.95))
        assert (one.run.stop_every, one.run.stop_after_minutes, one.run.kill_switch) == (30, 55, "/tmp/halt")
        assert (one.model.rotary_scaling.type, one.model.rotary_scaling.factor) == ("llama3", 8)
