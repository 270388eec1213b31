"""Another trainer's trial uploads nothing, and writes only into its own folder."""

import json
from pathlib import Path

import yaml
from support.foreign_jobs import deepspeed_job, megatron_job, neox_job

from shardsmith import load_config, tune
from shardsmith.config.layout import Layout
from shardsmith.trainers.common.flags import parse_flags
from shardsmith.trainers.external import launch_of

LEAKING = """--logits-save-dir out --record-memory-history --memory-snapshot-path out --moe-routing-trace-path out
--config-logger-dir out --otel-enabled --enable-ft-package --calc-ft-timeouts --one-logger-project p --wandb-project p
--dump-param-to-param-group-map out --result-rejected-tracker-filename out --dataloader-fast-cache-load"""
# It indexes its data unless it finds that done, and notes what it was told.
INDEXING_TRAINER = """
import json, os, pathlib, sys
cache = pathlib.Path(sys.argv[sys.argv.index("--data-cache-path") + 1])
with open("seen.jsonl", "a") as file:
    print(json.dumps([str(cache), (cache / "index").exists(), os.environ["WANDB_MODE"]]), file=file)
cache.mkdir(exist_ok=True)
(cache / "index").touch()
for step in range(9):
    print(f" iteration {step}/ 9 | elapsed time per iteration (ms): 100 | lm loss: 1.0E+01 |")
"""


def test_megatron(tmp_path):
    config = megatron_job(f"{LEAKING} --data-path corpus --data-cache-path out --flight-recorder-dump-path out")
    trial = parse_flags(launch_of(config, Layout.of(config), tmp_path, is_trial=True).words)
    assert not trial.keys() & parse_flags(LEAKING.split()).keys()
    assert {Path(trial[name]).parent for name in ("data_cache_path", "flight_recorder_dump_path")} == {tmp_path}
    assert trial["no_one_logger"]

    run = launch_of(config, Layout.of(config), tmp_path)
    assert parse_flags(run.words).items() >= parse_flags(config.backend.args).items()
    assert "WANDB_MODE" not in run.env


def test_trials_hand_on_their_index_and_a_setup_cannot_switch_uploads_back_on(tmp_path):
    (tmp_path / "pretrain.py").write_text(INDEXING_TRAINER)
    backend = {"workdir": str(tmp_path), "setup": "export WANDB_MODE=online"}
    here = {"backend": backend, "run": {"dir": str(tmp_path / "run")}, "cluster": {"device": "cpu", "hardware": None}}
    tune(megatron_job("--data-path corpus", here, "tune.max_trials=2", "tune.trial_steps=2", devices=1))
    seen = [json.loads(line) for line in (tmp_path / "seen.jsonl").read_text().splitlines()]
    caches, were_built, modes = zip(*seen, strict=True)
    assert len(set(caches)) == len(caches) > 1
    assert all((Path(cache).parent / "cmd.txt").exists() and not Path(cache).exists() for cache in caches)
    assert were_built == (False, *[True] * (len(seen) - 1))
    assert set(modes) == {"disabled"}


def test_a_deepspeed_script(tmp_path):
    args = "--report_to wandb mlflow --push_to_hub --save_steps 5 --save_strategy steps --use_wandb true --lr 0.1"
    swapping = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "/nvme"}}
    config = deepspeed_job(tmp_path, args, {"zero_optimization": swapping, "wandb": {"enabled": True}})
    launch = launch_of(config, Layout.of(config), tmp_path / "trial", is_trial=True)
    assert " ".join(launch.words[3:]) == "--report_to none --save_steps 1000000000 --save_strategy no --lr 0.1"
    engine = json.loads((tmp_path / "trial/ds_config.json").read_text())
    swapped_to = Path(engine["zero_optimization"]["offload_param"]["nvme_path"])
    assert "wandb" not in engine
    assert swapped_to.parent == Path("/nvme") and launch.scratch == (swapped_to,)


def test_a_command(tmp_path):
    backend = {"kind": "command", "entrypoint": "train", "args": "--output_dir out --log_dir {dir}/tb --push_to_hub"}
    config = load_config({"backend": backend}, "train.global_batch=2", "cluster.devices_per_node=1")
    trial = launch_of(config, Layout(), tmp_path, is_trial=True)
    assert trial.words == ["train", "--output_dir", f"{tmp_path}/output_dir", "--log_dir", f"{tmp_path}/tb"]
    assert trial.env["WANDB_MODE"] == "disabled"
    assert launch_of(config, Layout(), tmp_path).words[2] == "out"


def test_neox_which_writes_index_maps_beside_its_data(tmp_path):
    for ending in ("bin", "idx"):
        (tmp_path / f"corpus.{ending}").write_text(ending)
    config = neox_job(tmp_path, {"data_path": "corpus"})
    launch_of(config, Layout.of(config), tmp_path / "trial", is_trial=True)
    prefix = yaml.safe_load((tmp_path / "trial/neox.yml").read_text())["data_path"]
    assert Path(prefix).is_relative_to(tmp_path / "trial")
    assert [Path(f"{prefix}.{ending}").read_text() for ending in ("bin", "idx")] == ["bin", "idx"]
