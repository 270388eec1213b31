"""No file that is written for another trainer's job holds a secret, and each still gives the trainer its value."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.configs import save_config
from support.orders import tiny_config

from shardsmith import InputError, load_config, submit, tune
from shardsmith.api.starting import init
from shardsmith.config.layout import Layout
from shardsmith.config.native import to_yaml
from shardsmith.supervisor.events import announce
from shardsmith.trainers.exporting import export_config
from shardsmith.trainers.external import launch_of

OPAQUE = "op4que v@lue"
TOKEN = "hf_" + "Z" * 30
FLAGS = """--num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 16 --micro-batch-size 1
--global-batch-size 1 --train-iters 9 --vocab-size 64 --tokenizer-type NullTokenizer --lr 1e-4 --mock-data"""
TRAINER = f"""
import os, sys
assert sys.argv[sys.argv.index("--login") + 1] == os.environ["ALIAS"] == {OPAQUE!r}
print(sys.argv, os.environ["UNUSED_TOKEN"])
for step in range(1, 12):
    print(f"iteration {{step}}/ 12 | elapsed time per iteration (ms): 5.0 | lm loss: 2.0E+00 |", flush=True)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SITE_PASSWORD", OPAQUE)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    Path("pretrain_gpt.py").write_text(TRAINER)


def line(*flags):
    return ["--", sys.executable, "pretrain_gpt.py", *FLAGS.split(), *flags]


def files_with(text, folder="runs"):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def export_of(config, dialect="megatron"):
    return next(iter(export_config(config, dialect, Path("out")).values()))


def test_a_search_stores_no_secret_and_its_files_still_run(monkeypatch):
    monkeypatch.setenv("UNUSED_TOKEN", "never-in-the-job")
    _, *words = line("--login", OPAQUE)
    settings = ["cluster.device=cpu", "cluster.devices_per_node=1", "tune.max_trials=1"]
    config = load_config(*settings, "--", f"ALIAS={OPAQUE}", *words)
    result = tune(config)
    assert result.trials[0]["status"] == "ok"
    assert files_with("op4que") == files_with("never-in-the-job") == []

    best = load_config(result.folder / "best.yaml")
    assert (best.backend.args, best.backend.env) == (config.backend.args, config.backend.env)
    winner = result.folder / "best.megatron.sh"
    assert load_config(winner).backend.args[-2:] == ["--login", OPAQUE]
    assert "iteration 11" in subprocess.check_output(["bash", winner], text=True)
    assert tune(config).trials[0]["step_seconds"] == result.trials[0]["step_seconds"]
    assert not list(result.folder.glob("earlier-*"))


def test_a_trials_line_runs_without_a_shell_and_without_holding_the_value():
    backend = {"kind": "command", "entrypoint": "echo", "args": [f"--login={OPAQUE}"]}
    config = tiny_config({"backend": backend})
    text = launch_of(config, Layout(), Path()).line(config)
    assert "op4que" not in text
    assert subprocess.check_output(shlex.split(text), text=True) == f"--login={OPAQUE}\n"


@pytest.mark.parametrize(
    ("flags", "variable", "secret"),
    [
        (["--hf-token", TOKEN], "HF_TOKEN", TOKEN),
        (["--tracker-api-key=0a1b-2c3d"], "TRACKER_API_KEY", "0a1b-2c3d"),
        (["--db-password", "4711"], "DB_PASSWORD", "4711"),
        (["--mirror", "https://me:pa55word@host/x"], "MIRROR", "me:pa55word"),
    ],
)
def test_a_typed_secret_is_named_after_its_flag(flags, variable, secret, monkeypatch):
    config = load_config(*line(*flags))
    stored = save_config(config, Path("stored.yaml"))
    assert secret not in stored.read_text() + export_of(config) + export_of(config, "flagscale")
    assert any(variable in sentence for sentence in config._imported.remarks)
    monkeypatch.setenv(variable, secret)
    assert load_config(stored).backend.args == config.backend.args


def test_what_only_resembles_a_secret_stays(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "1234")
    monkeypatch.setenv("PWD", "/ckpt/hf_llama3_8b_converted")
    flags = "--seed 1234 --load /ckpt/hf_llama3_8b_converted --text-key content --moe-token-drop-policy position"
    config = load_config(*line(*flags.split()))
    assert "oc.env" not in save_config(config, Path("stored.yaml")).read_text()


def test_a_scripts_own_secrets_stay_out_of_its_export():
    Path("job.sh").write_text(f"""#SBATCH --export=ALL,QUEUE_TOKEN=first-s3cret
export WANDB_API_KEY=second-s3cret
MY_PASSWORD=third-s3cret
docker run -e HF_TOKEN={TOKEN} image python pretrain_gpt.py {" ".join(FLAGS.split())} --login $MY_PASSWORD
""")
    config = load_config("job.sh")
    text = export_of(config)
    for written in (text, save_config(config, Path("stored.yaml")).read_text()):
        assert "s3cret" not in written
        assert TOKEN not in written
    assert "#SBATCH --export=ALL,QUEUE_TOKEN\n" in text
    assert '--login "${MY_PASSWORD?}"' in text


def test_a_secret_of_deepspeeds_json_goes_by_the_environment():
    settings = {"train_batch_size": 1, "comet": {"enabled": True, "api_key": "c0met-key"}, "zero_optimization": {}}
    Path("ds.json").write_text(json.dumps(settings))
    config = load_config("ds.json", "backend.entrypoint=pretrain_gpt.py", "cluster.devices_per_node=1")
    launch = launch_of(config, Layout(), Path("runs"))
    assert json.loads(Path("runs/ds_config.json").read_text())["comet"] == {"enabled": True}
    assert launch.environment(config)["COMET_API_KEY"] == "c0met-key"
    stored = save_config(config, Path("stored.yaml")).read_text()
    assert "c0met" not in export_of(config, "deepspeed") + launch.line(config) + stored


def test_a_secret_that_a_json_cannot_do_without_is_refused():
    settings = {"train_batch_size": 1, "zero_optimization": {}, "mirror": "https://me:pa55word@host"}
    Path("ds.json").write_text(json.dumps(settings))
    config = load_config("ds.json", "backend.entrypoint=pretrain_gpt.py", "cluster.devices_per_node=1")
    for verb in (tune, lambda config: export_of(config, "deepspeed")):
        with pytest.raises(InputError, match="would hold the secret MIRROR"):
            verb(config)
    assert files_with("pa55word") == []


def test_a_slurm_script_refers_to_the_secrets_of_its_command():
    sources = ["cluster.launcher=slurm", f"cluster.slurm.options=[--export=MY_TOKEN={TOKEN}]", *line("--login", OPAQUE)]
    script = submit(load_config(*sources), "tune", dry_run=True, sources=sources).script
    assert "op4que" not in script
    assert TOKEN not in script
    assert script.endswith('--login "${SITE_PASSWORD?}"\n')


def test_init_and_an_events_log_hold_no_secret():
    path = init("demo", None, [f"backend.env.HF_TOKEN={TOKEN}", f"run.on_event=echo '{OPAQUE}'"], Path("runs/a.yaml"))
    config = load_config(path, "run.dir=runs/a")
    announce(config.run, "end", 1, "")
    assert Path("runs/a/logs/on_event.log").read_text() == "$SITE_PASSWORD\n"
    assert files_with("op4que") == files_with(TOKEN) == []


def test_a_scripts_variable_that_only_mentions_tokens_is_no_secret():
    flags = "--num-experts 4 --disable-bias-linear --moe-token-dispatcher-type $TOKEN_DISPATCHER $PER_TOKEN_ARGS"
    variables = "TOKEN_DISPATCHER=alltoall\nTOKEN_POLICY=position\nPER_TOKEN_ARGS=--calculate-per-token-loss\n"
    Path("job.sh").write_text(f"{variables}{' '.join(line()[1:])} {flags}\n")
    text = export_of(load_config("job.sh"))
    assert "$" not in text and "alltoall" in text and "--calculate-per-token-loss" in text


def test_a_secret_among_a_commands_options_is_stored_as_a_reference():
    backend = {"kind": "command", "entrypoint": "train.py", "options": {"tok": OPAQUE}}
    assert "tok: ${oc.env:SITE_PASSWORD}" in to_yaml(load_config({"backend": backend, "train": {"global_batch": 2}}))


def test_a_warning_that_quotes_a_script_holds_no_secret():
    flags = " ".join(FLAGS.split())
    Path("job.sh").write_text(f"HF_TOKEN={TOKEN}\nsource /keys/$HF_TOKEN/more.sh\npython pretrain_gpt.py {flags}\n")
    warnings = " ".join(load_config("job.sh")._imported.warnings)
    assert "/keys/$HF_TOKEN/more.sh is not read" in warnings and TOKEN not in warnings
