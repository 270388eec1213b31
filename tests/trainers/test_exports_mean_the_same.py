"""An export has our logits and learning rates in the other trainer's own code, or it is refused by name."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.foreign_jobs import MEGATRON_WHEEL, REAL_MEGATRON, Parser, as_bash_runs
from support.titan import SHIM, write_job
from test_real_megatron import skip_without_the_wheel

from shardsmith import InputError, load_config, train
from shardsmith.config.layout import Layout
from shardsmith.config.learning_rate import learning_rate
from shardsmith.config.rampup import Rampup
from shardsmith.trainers.exporting import export_config
from shardsmith.trainers.external import launch_of

SMALL = {
    "model": {"layers": 2, "hidden": 32, "heads": 4, "kv_heads": 2, "ffn_hidden": 48, "vocab": 128, "init_std": 0.2},
    "data": {"seq_len": 16, "synthetic": True},
    "train": {"global_batch": 8, "steps": 25, "precision": "fp32"},
    "layout": {"micro_batch": 1, "zero": 0},
    "cluster": {"devices_per_node": 1},
}
EXPERTS = {"experts": 8, "top_k": 2}
YARN = {"type": "yarn", "factor": 4.0, "original_positions": 8}
MODELS = {
    "llama": {"rotary_base": 500.0},
    "gpt2": {"family": "gpt2", "kv_heads": 4},
    "linear scaling": {"rotary_scaling": {"type": "linear", "factor": 4.0}},
    "llama3 scaling": {"rotary_scaling": {"type": "llama3", "factor": 32.0, "original_positions": 8192}},
    "mixtral": EXPERTS,
    "qwen3": {"family": "qwen3", "head_dim": 16, "tied_embeddings": True},
    "exact gelu": {"activation": "gelu", "rotary_fraction": 0.5},
    "yarn": {"rotary_scaling": YARN},
    "unrotated": {"unrotated_layers": [1], "qkv_bias": True},
    "shared experts": EXPERTS | {"shared_experts": 1, "shared_gate": True, "dense_layers": [0]},
    "sigmoid": EXPERTS | {"router": "sigmoid", "top_k": 4, "expert_groups": 4, "top_groups": 2, "routed_scale": 2.5},
    # Megatron's local experts have no backward pass with biases, so this one has no balancing loss to compare.
    "gpt_oss": EXPERTS | {"family": "gpt_oss", "window": 5, "head_dim": 8, "rotary_scaling": YARN, "balance_loss": 0},
}
SCHEDULES = {
    "cosine": {"warmup_steps": 5, "min_lr": 3e-5},
    "linear, longer than the run": {"schedule": "linear", "warmup_steps": 5, "decay_steps": 40},
    "constant, with an idle end": {"schedule": "constant", "warmup_steps": 5, "decay_steps": 10},
    "all warm-up": {"warmup_steps": 25},
    "a warm-up beyond the end": {"warmup_steps": 40},
    "wsd, at a tie in rounding": {"schedule": "wsd", "wsd_decay_fraction": 0.5, "wsd_decay_style": "cosine"},
    "wsd from a step": {"schedule": "wsd", "warmup_steps": 5, "decay_start": 12},
    "wsd with no plateau": {"schedule": "wsd", "warmup_steps": 10, "wsd_decay_fraction": 0.8},
}
ONLY_IN_MEGATRON = {
    "an early end": {"warmup_steps": 5, "decay_steps": 15, "min_lr": 3e-5, "warmup_lr": 1e-5},
    "inverse_sqrt": {"schedule": "inverse_sqrt", "warmup_steps": 5, "decay_steps": 15},
    "exponential": {"schedule": "wsd", "wsd_decay_fraction": 0.4, "wsd_decay_style": "exponential"},
}
LATENT = {"kv_heads": 4, "kv_lora_rank": 16, "head_dim": 16, "rotary_head_dim": 8}


def exported(config, dialect="megatron", name="job.sh"):
    return export_config(config, dialect, Path(name))[Path(name)]


@pytest.fixture(scope="module")
def megatron():
    """Export a config, and return it with what Megatron does with the export."""
    skip_without_the_wheel()
    path = os.pathsep.join(filter(None, [str(MEGATRON_WHEEL), os.environ.get("PYTHONPATH")]))
    process = Parser([sys.executable, REAL_MEGATRON / "compare.py"], path)

    def run(*settings):
        config = load_config(SMALL, *settings)
        flags = as_bash_runs(exported(config), devices=1)["flags"]
        theirs = process({"flags": flags, "config": config.model_dump(mode="json")})
        assert "failed" not in theirs, theirs["failed"]
        return config, theirs

    with process.process:
        yield run


@pytest.mark.long_after(1)
@pytest.mark.parametrize("name", MODELS)
def test_megatrons_model_gives_our_logits(megatron, name, caplog):
    _, theirs = megatron({"model": MODELS[name]})
    assert theirs["logits"]["largest"] > 1
    assert theirs["logits"]["error"] < 5e-5
    assert "cannot say" not in caplog.text


def test_megatrons_balancing_loss_is_per_sequence_as_ours_is(megatron):
    _, theirs = megatron({"model": EXPERTS})
    assert theirs["balancing_change"] < 1e-5


@pytest.mark.parametrize("name", SCHEDULES | ONLY_IN_MEGATRON)
def test_megatrons_scheduler_gives_our_rates(megatron, name, caplog):
    config, theirs = megatron({"optimizer": (SCHEDULES | ONLY_IN_MEGATRON)[name]})
    warmup = config.optimizer.warmup_steps
    # Megatron's warm-up is one step behind ours, so it begins at the rate of our step 0.
    ours = [learning_rate(config, step - 1 if step <= warmup else step) for step in range(1, 26)]
    assert theirs["rates"] == pytest.approx(ours, rel=1e-9, abs=1e-15)
    assert "cannot say" not in caplog.text


def test_megatron_ramps_the_batch_up_as_we_do(megatron, caplog, tmp_path):
    config, theirs = megatron({"train": {"rampup_batch": [2, 2, 20]}})
    assert theirs["batches"] == [2] * 4 + [4] * 2 + [6] + [8] * 18
    assert sum(theirs["batches"]) == Rampup.of(config.train).samples_after(25)
    assert theirs["rates"] == pytest.approx([learning_rate(config, step) for step in range(1, 26)], rel=1e-9)
    assert "cannot say" not in caplog.text

    (script := tmp_path / "job.sh").write_text(exported(config))
    again = load_config(script)
    assert (again.train.rampup_batch, again.train.steps, again.backend.lacking) == ((2, 2, 20), 25, {})
    assert exported(again) == script.read_text()
    trial = launch_of(again, Layout.of(again), tmp_path, is_trial=True).words
    assert "--step-batch-size-schedule" not in trial
    assert trial[trial.index("--global-batch-size") + 1] == "8"


def test_megatron_is_told_where_documents_end(megatron, tmp_path):
    config, theirs = megatron({"data": {"mask_documents": True, "mask_eod_loss": True, "eod_id": 7}})
    assert (theirs["packs_documents"], theirs["eod_id"]) == (True, 7)
    (script := tmp_path / "job.sh").write_text(exported(config))
    assert load_config(script).data == config.data


def test_an_end_token_that_is_not_the_tokenizers_is_refused(tmp_path):
    write_job(tmp_path)
    data = {"tokenizer": str(tmp_path / "tokenizer"), "mask_eod_loss": True}
    assert "--eod-mask-loss" in exported(load_config(SMALL, {"data": data | {"eod_id": 1}}))
    with pytest.raises(InputError, match=r"data\.eod_id = 7 cannot be told .* own id, 1"):
        exported(load_config(SMALL, {"data": data | {"eod_id": 7}}))


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"model": {"activation": "gelu_tanh"}}, "model.activation"),
        ({"model": LATENT}, "model.q_lora_rank"),
        ({"model": {"rotary_scaling": {"type": "linear", "factor": 2.5}}}, "model.rotary_scaling.factor"),
        ({"optimizer": {"warmup_steps": 5, "warmup_style": "log"}}, "optimizer.warmup_style"),
        ({"run": {"kill_switch": "halt"}}, "run.kill_switch"),
    ],
)
def test_what_megatron_would_take_in_another_sense_is_refused(settings, key):
    with pytest.raises(InputError, match=f"{key} = .* cannot be told to [Mm]egatron"):
        exported(load_config(SMALL, settings))


def test_a_search_with_a_kill_switch_gives_megatron_no_flag_that_it_lacks(tmp_path):
    config = load_config(SMALL, "backend.kind=megatron", "run.kill_switch=halt")
    (winner,) = export_config(config, "megatron", tmp_path / "best.sh", is_winner=True).values()
    assert "--kill-switch-file" not in [*winner.split(), *launch_of(config, Layout(), tmp_path).words]


@pytest.fixture
def older_megatron(tmp_path):
    """The settings for a Megatron whose source has none of the later flags."""
    (tmp_path / "megatron/training").mkdir(parents=True)
    (tmp_path / "megatron/training/arguments.py").write_text("'--rope-scaling-factor', '--rampup-batch-size'")
    return {"backend": {"workdir": str(tmp_path)}}


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"model": MODELS["llama3 scaling"]}, "model.rotary_scaling.factor"),
        ({"model": EXPERTS}, "model.balance_loss"),
        ({"data": {"mask_documents": True}}, "data.mask_documents"),
        ({"data": {"mask_eod_loss": True, "eod_id": 7}}, "data.eod_id"),
    ],
)
def test_what_an_older_megatron_would_ignore_is_refused(older_megatron, settings, key):
    with pytest.raises(InputError, match=f"{key} = .* cannot be told to this Megatron"):
        exported(load_config(SMALL, older_megatron, settings))


def test_an_older_megatron_gets_its_own_flag_for_a_ramp(older_megatron):
    text = exported(load_config(SMALL, older_megatron, {"train": {"rampup_batch": [2, 2, 20]}}))
    assert "--rampup-batch-size 2 2 20" in text
    assert "--step-batch-size-schedule" not in text


@pytest.mark.parametrize(
    "flags",
    [
        "--global-batch-size 8 --train-samples 80 --rampup-batch-size 2 2 20",
        "--step-batch-size-schedule 0:2,160:4 --train-samples 80",
        "--global-batch-size 8 --train-iters 9 --reset-attention-mask --reset-position-ids",
        "--global-batch-size 8 --train-iters 9 --num-experts 4 --moe-aux-loss-coeff 0.01",
        "--global-batch-size 8 --train-iters 9 --openai-gelu --disable-bias-linear",
        "--global-batch-size 8 --train-iters 9 --multi-latent-attention --qk-layernorm",
    ],
)
def test_a_jobs_own_flags_stay_as_they_are(flags):
    words = f"""--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --micro-batch-size 1 --lr 0.001
    --vocab-size 128 {flags}""".split()
    config = load_config("--", "torchrun", "--nproc_per_node", "1", "pretrain_gpt.py", *words)
    assert as_bash_runs(exported(config), devices=1)["flags"] == words
    if "--step-batch-size-schedule" in words:  # as an earlier release stored it, which read no ramp from that flag
        stored = load_config(config.model_dump(mode="json"), {"train": {"rampup_batch": None, "steps": 20}})
        assert as_bash_runs(exported(stored), devices=1)["flags"] == words


@pytest.fixture(scope="module")
def titan_job(tmp_path_factory):
    """The settings of a native config with the sizes of torchtitan's smallest Llama."""
    config = load_config(write_job(tmp_path_factory.mktemp("job")), "cluster.devices_per_node=1", "train.steps=25")
    return config.model_dump(mode="json", include={"model", "data", "train", "cluster", "layout"})


@pytest.mark.long
def test_torchtitans_scheduler_gives_our_rates(titan_job, tmp_path, caplog):
    if not find_spec("torchtitan"):
        pytest.skip("`make test` installs torchtitan")
    configs = {name: load_config(titan_job, {"optimizer": optimizer}) for name, optimizer in SCHEDULES.items()}
    jobs = []
    for number, config in enumerate(configs.values()):
        (path := tmp_path / f"{number}.toml").write_text(exported(config, "torchtitan", "export.toml"))
        jobs.append([["--job.config_file", str(path)], 1])
    assert "optimizer." not in caplog.text

    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(SHIM), *sys.path])}
    words = [sys.executable, "-m", "support.titan_parser", "torchtitan"]  # the last word wakes the shim
    output = subprocess.check_output(words, input=json.dumps({"jobs": jobs, "models": []}), env=env, text=True)
    answers = json.loads(output.splitlines()[-1])["jobs"]
    for (name, config), theirs in zip(configs.items(), answers, strict=True):
        assert theirs["rates"] == pytest.approx([learning_rate(config, step) for step in range(1, 26)], rel=1e-9), name


@pytest.mark.parametrize(
    ("optimizer", "key"),
    [
        ({"decay_steps": 15}, "decay_steps"),
        ({"schedule": "linear", "decay_steps": 15}, "decay_steps"),
        ({"schedule": "inverse_sqrt"}, "schedule"),
        (ONLY_IN_MEGATRON["exponential"], "wsd_decay_style"),
        ({"warmup_steps": 5, "warmup_lr": 1e-5}, "warmup_lr"),
    ],
)
def test_rates_that_torchtitan_cannot_give_are_refused(titan_job, optimizer, key):
    with pytest.raises(InputError, match=f"optimizer.{key} = .* cannot be told to torchtitan"):
        exported(load_config(titan_job, {"optimizer": optimizer}), "torchtitan", "export.toml")


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("megatron", "train.z_loss=0.001"), ("neox", "optimizer.schedule=wsd"), ("deepspeed", "optimizer.schedule=wsd")],
)
def test_another_trainer_does_not_train_without_a_setting_that_it_lacks(kind, setting, tmp_path):
    for name in ("train.py", "deepy.py"):
        (tmp_path / name).write_text("open('started', 'w')")
    backend = {"kind": kind, "entrypoint": "train.py", "workdir": str(tmp_path)}
    where = {"backend": backend, "run": {"dir": str(tmp_path)}}
    with pytest.raises(InputError, match=f"{setting.partition('=')[0]} = .* cannot be told to"):
        train(load_config(SMALL, where, "cluster.device=cpu", setting))
    assert not (tmp_path / "started").exists()
