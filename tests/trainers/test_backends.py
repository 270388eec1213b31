"""The back ends of trainers that need a GPU: their log lines, and whole searches over a mock that prints them."""

import csv
import json
import math
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import yaml
from support.configs import command, read_metrics, shardsmith
from test_dialects import EXAMPLE

from shardsmith import InputError, RunError, load_config, train, tune
from shardsmith.api.tuning import tune_with
from shardsmith.supervisor import queueing
from shardsmith.supervisor.external import write_script
from shardsmith.trainers.common.logs import Logs, Step, deepspeed_step, megatron_step

MOCK = Path(__file__).parents[1] / "support/mock_trainer.py"
SECRET = "0123-secret-4567"
LINES = [
    " [2026-01-05 09:14:07.120455] iteration 20/ 1000 | elapsed time per iteration (ms): 250.0 | "
    "lm loss: 1.071300E+01 | loss scale: 1.0 | number of skipped iterations:   0 | number of nan iterations:   0 |",
    " iteration 20/ 1000 | consumed tokens: 163840 | elapsed time per iteration (ms): 250.0 | lm loss: 1.071300E+01 | "
    "loss scale: 4096.0 | number of skipped iterations:   0 | samples per second: 32.000 | TFLOPs: 79.40 |",
    "[INFO][training_log.py:661] - iteration= 20/ 1000 | elapsed_time_per_iteration_ms=250.0 | lm loss=10.713000 | "
    "number_of_skipped_iterations=  0 | number_of_nan_iterations=  0 |",
    "n1:  samples/sec: 32.0 | iteration 20/ 1000 | elapsed time per iteration (ms): 250.0 | lm_loss: 1.071300E+01 | "
    "loss scale: 4096.0 | number of skipped iterations:   0 |",
    " iteration 20/ 1000 | elapsed time per iteration (ms): 250.0 | lm loss 1.071300E+01 | loss scale 4096.0 |",
]


@pytest.mark.parametrize("line", LINES, ids=["LM", "DS", "ALCF", "NeoX", "2020"])
def test_each_log_format(line):
    assert megatron_step(line) == Step(0.25, True, 10.713)
    assert math.isnan(megatron_step(line.replace("lm loss", "other").replace("lm_loss", "other")).loss)
    assert megatron_step(line.replace("  0 |", "  1 |")).is_update == ("skipped" not in line)


def test_deepspeeds_lines():
    line = "[Rank 0] time (ms) | fwd: 12.00 | bwd: 23.00 | bwd_inner: 20.00 | bwd_allreduce: 3.00 | step: 5.00"
    assert deepspeed_step(line) == Step(0.04)
    assert deepspeed_step(line.replace(":", "_microstep:")) is None
    assert deepspeed_step("[Rank 0] time (ms) | optimizer_allgather: 1.0 | optimizer_step: 2.0") is None
    assert deepspeed_step("steps: 3 loss: 2.5 iter time (s): 0.5 samples/sec: 8") == Step(0.5, True, 2.5)


@pytest.mark.parametrize(
    "line",
    [
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes",
        "  traceback : Signal 9 (SIGKILL) received by PID 1",
    ],
)
def test_running_out_of_memory_on_any_rank(tmp_path, line):
    logs = Logs(paths := [tmp_path / "0.log", tmp_path / "1.log"], megatron_step)
    paths[0].write_text("RuntimeError: Connection closed by peer\n")
    paths[1].write_text(f"{line}\n")
    assert not list(logs.new_steps()) and logs.out_of_memory == (paths[1], line.strip())


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """Gives what the mock was told at each start, and checks that none of its processes is left."""
    monkeypatch.chdir(tmp_path)
    for name in ("pretrain.py", "deepy.py", "train.py"):
        shutil.copy(MOCK, name)

    def read():
        return (
            [json.loads(line) for line in Path("starts.jsonl").read_text().splitlines()]
            if Path("starts.jsonl").exists()
            else []
        )

    yield read
    assert not psutil.wait_procs(
        [psutil.Process(pid) for one in read() for pid in one["pids"] if psutil.pid_exists(pid)], 5
    )[1]


@pytest.mark.parametrize("kind", ["megatron", "neox", "torchtitan", "deepspeed", "command"])
@pytest.mark.parametrize("verb", [train, tune, queueing.submit, write_script])
def test_another_trainer_is_refused_plugins_before_anything_starts(starts, monkeypatch, verb, kind):
    monkeypatch.setattr(queueing.slurm, "submit", lambda script, env: pytest.fail("The job was queued."))
    Path("plugin.py").write_text("")
    job = {
        "model": {"layers": 2, "hidden": 64, "heads": 4, "vocab": 256},
        "data": {"synthetic": True, "seq_len": 16},
        "train": {"global_batch": 4, "steps": 2},
        "backend": {"kind": kind, "entrypoint": "train.py"},
        "run": {"dir": "run", "plugins": ["plugin.py"]},
    }
    with pytest.raises(InputError, match=r"run\.plugins.*Only Shardsmith's trainer runs plug-ins"):
        verb(load_config(job))
    assert not starts()
    assert not Path("run").exists()


THEIRS = (
    *("--config-path", EXAMPLE.parent, "experiment.task.backend=megatron", "+experiment.task.entrypoint=pretrain.py"),
    *("experiment.exp_dir=my run", f"+experiment.envs.WANDB_API_KEY={SECRET}", "cluster.device=cpu"),
    *("+experiment.cmds.before_start=export SET_UP=yes", "tune.space.tp=[1]", "tune.space.pp=[1]"),
    *("tune.space.recompute=[none]", "tune.space.zero=[1]", "+auto_tuner.algo.name=grid"),
)


def history():
    with Path("my run/auto_tuner/history.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.long
def test_flagscales_command_drives_megatron_and_then_runs_the_winner(starts):
    done = shardsmith("run", *THEIRS, "action=auto_tune")
    assert done.returncode == 0, done.stderr
    best, *others = history()
    assert [best[key] for key in ("micro_batch_size", "acc_step", "performance", "max_mem", "trainer")] == [
        "4",
        "2",
        "200.0",
        "4096.0",
        "Megatron-LM",
    ]
    assert [row["micro_batch_size"] for row in others if row["max_mem"] == "OOM"] == ["8"]
    assert "iteration" in Path(f"my run/auto_tuner/task_{best['idx']}/logs/rank-1.log").read_text()
    *trials, _, real = starts()
    assert not any(one.keys() & {"save", "load", "train_samples", "lr_warmup_samples"} for one in trials)
    assert {(one["global_batch_size"], one["set_up"]) for one in starts()} == {("16", "yes")}
    assert (real["save"], real["micro_batch_size"], real["train_samples"]) == ("my run/checkpoints", "4", "960")
    assert "cannot resume" in done.stdout and SECRET not in done.stdout + done.stderr
    assert not [path for path in Path("my run").rglob("*") if path.is_file() and SECRET in path.read_text()]


def test_a_metric_of_the_users_own(starts):
    metric = ("+auto_tuner.performance.name=tgs", "+auto_tuner.performance.order=descend")
    done = shardsmith("run", *THEIRS, *metric, "action=auto_tune", "data.synthetic=true", "--json")
    best = json.loads(done.stdout)["trials"][0]
    assert (best["micro_batch"], best["metric"], best["step_seconds"], history()[0]["performance"]) == (
        1,
        100,
        None,
        "100.0",
    )
    assert all(
        "mock_data" in one and "data_path" not in one and "save" not in one for one in starts()
    )  # run_best is off


def test_a_dry_run_and_a_missing_entry_point_run_nothing(starts):
    assert "--tensor-model-parallel-size 2" in shardsmith("run", *THEIRS, "action=dryrun").stdout
    done = shardsmith("run", *THEIRS, "experiment.task.entrypoint=absent.py", "action=auto_tune")
    assert done.returncode == 2 and "backend.kind=native" in done.stderr and not starts()


def test_killing_the_tuner_ends_the_trainer(starts):
    with subprocess.Popen(command("run", *THEIRS, "action=auto_tune", "+auto_tuner.control.train_iters=9999")) as tuner:
        while tuner.poll() is None and len(starts()) < 2:
            time.sleep(0.05)
        tuner.kill()
    assert tuner.returncode == -9


def test_neox_with_an_autotuning_block(starts, test_data):
    files = [test_data / "configs/neox" / name for name in ("autotuning_configs/small_tune.json", "local_setup.yml")]
    space = ("tune.space={tp: [1], pp: [1], recompute: [full], zero: [2]}", "train.global_batch=16")
    result = tune(
        load_config(*files, *space, "backend.entrypoint=train.py", "cluster={device: cpu, devices_per_node: 2}")
    )
    assert result.best.layout.micro_batch == 4
    assert not any(one.keys() & {"save", "load", "autotuning", "launcher"} for one in starts())
    winner = yaml.safe_load(Path("autotuning_results/neox.yml").read_text())
    assert (winner["pipe_parallel_size"], winner["gradient_accumulation_steps"], winner["save"]) == (
        0,
        2,
        "checkpoints",
    )
    subprocess.run(["bash", "autotuning_results/cmd_optimal.txt"], check=True, stdout=subprocess.DEVNULL, timeout=60)
    psutil.Process(starts()[-1]["pids"][1]).kill()
    assert starts()[-1]["train_micro_batch_size_per_gpu"] == 4


def test_a_common_failure_is_shown(starts):
    Path("broken.py").write_text("import absent_module")
    backend = {"kind": "command", "entrypoint": "broken.py", "args": "{micro_batch}", "step_pattern": "(x)"}
    with pytest.raises(RunError, match="No module named 'absent_module'"):
        tune(load_config({"backend": backend}, "train.global_batch=8", "cluster={device: cpu, devices_per_node: 1}"))


def test_options_reach_a_command_as_single_words(starts):
    Path("echo.py").write_text("import sys\nfor _ in range(9): print('took', len(sys.argv[1]), 'ms')")
    backend = {
        "kind": "command",
        "entrypoint": "echo.py",
        "args": "{word}",
        "step_pattern": r"took (\d+)",
        "step_unit": "ms",
    }
    search = {"options": {"word": ["a b; touch ran", "a b c"]}}
    result = tune(load_config({"backend": backend, "tune": search}, "train.global_batch=2", "cluster.device=cpu"))
    assert (result.best.backend.options, result.trials[0]["step_seconds"]) == ({"word": "a b c"}, 0.005)
    assert not Path("ran").exists()


@pytest.mark.long_after(1)
@pytest.mark.parametrize("name", ["flagscale/qwen3/conf/train_auto_tuner.yaml", "neox/pythia/70M.yml"])
def test_a_sample_scaled_down_tunes_and_trains_with_ours(starts, test_data, corpus, launcher, run_train, name):
    small = {
        "model": {"layers": 2, "hidden": 32, "heads": 2, "kv_heads": 2, "head_dim": 16, "ffn_hidden": 64, "vocab": 257},
        "data": {"paths": [str(corpus)], "seq_len": 32, "split": [1]},
        "train": {"global_batch": 8, "steps": 12},
        "optimizer": {"lr": 0.01, "warmup_steps": 1},
        "cluster": {"device": "cpu", "nodes": 1, "devices_per_node": 2},
        "tune": {"max_trials": 2, "trial_steps": 2, "space": {"pp": [1], "cp": [1]}},  # which both dialects have
    }
    best = tune_with(
        launcher, load_config(test_data / "configs" / name, small, "backend.kind=native", "run.dir=run")
    ).best
    run_train(best)
    assert read_metrics("run")[-1]["loss"] < read_metrics("run")[0]["loss"] - 0.5
    assert list(Path("run/tune").glob("best.*.y*ml"))


@pytest.mark.parametrize("starter", ["python", "torchrun"])
def test_an_error_of_several_lines_is_shown_whole(starts, starter):
    Path("broken.py").write_text('raise ValueError("(\\n  the loader has no column\\n\\n  called tokens\\n)")')
    words = (
        "{micro_batch}"
        if starter == "python"
        else "--master-port {port} --master-addr 127.0.0.1 broken.py {micro_batch}"
    )
    backend = {"kind": "command", "entrypoint": "broken.py" if starter == "python" else starter, "args": words}
    cluster = "cluster={device: cpu, devices_per_node: 1}"
    with pytest.raises(RunError, match=r"ValueError: \( the loader has no column called tokens \)"):
        tune(load_config({"backend": backend | {"step_pattern": "(x)"}}, "train.global_batch=1", cluster))


def test_a_trial_moves_only_what_a_script_writes_to(starts):
    from shardsmith.config.layout import Layout
    from shardsmith.trainers.external import launch_of

    Path("model").mkdir()
    Path("model/weights").write_text("mine")
    kept = "--init_checkpoint start --drop_out 0.1 --steps_per_log 5 --data_dir d --load_checkpoint_dir c --log 10"
    moved = "--output_dir out --model_dir model --checkpoint_path=ckpt --logdir logs --work_dir w"
    backend = {
        "kind": "deepspeed",
        "entrypoint": "a.py",
        "args": f"{kept} {moved}",
        "settings": {"train_batch_size": 2},
    }
    config = load_config({"backend": backend}, "train.global_batch=2", "cluster.devices_per_node=1")
    words, trial = launch_of(config, Layout(), Path("trial"), is_trial=True).words[1:], Path("trial").absolute()
    assert words[:12] == kept.split() and all(Path(word).parent == trial for word in words[13::2])
    assert (trial / "model_dir/weights").read_text() == "mine" and not (trial / "model_dir").is_symlink()


def test_a_trial_that_ran_another_batch_is_noticed(tmp_path):
    from shardsmith import InputError
    from shardsmith.config.layout import Layout
    from shardsmith.trainers.common.batch_check import check_batch

    def check(micro_batch, **seen):
        check_batch(seen, Layout(micro_batch=micro_batch), 8, tmp_path / str(micro_batch))

    (log := tmp_path / "log").touch()
    logs = Logs([log], megatron_step)
    log.write_text(" iteration 2/ 9 | elapsed time per iteration (ms): 250.0 | global batch size:     4 |\n")
    assert len(list(logs.new_steps())) == 1
    with pytest.raises(InputError, match="a global batch of 4, not 8"):
        check(1, **logs.batch)
    for micro_batch, shape in ((1, [8, 64]), (2, [64, 2]), (8, [1, 512])):  # pairs, samples second, packed
        check(micro_batch, global_batch=8, shape=shape)
    for shape in ([8, 64], [1, 16, 256]):
        with pytest.raises(InputError, match="trials cannot be compared"):
            check(4, shape=shape)


def test_neox_uploads_nothing_unasked_and_never_validates_on_what_it_trains_on(starts):
    from shardsmith.config.layout import Layout
    from shardsmith.trainers.exporting import export_config
    from shardsmith.trainers.external import launch_of

    ours = {"model": {"layers": 2, "hidden": 8, "heads": 2, "vocab": 99}, "data": {"paths": ["a", "b"], "seq_len": 8}}
    config = load_config(ours, "train.global_batch=2", "cluster.devices_per_node=1")
    (text,) = export_config(config, "neox", Path("n.yml")).values()
    assert yaml.safe_load(text).items() >= {"eval_iters": 0, "use_wandb": False}.items()

    theirs = {"valid_data_paths": ["v"], "valid_data_weights": None, "eval_iters": 5, "use_wandb": True}
    Path("n.yml").write_text(yaml.safe_dump(yaml.safe_load(text) | theirs))
    config = load_config("n.yml", "data.paths=[c,d]", "backend.entrypoint=train.py")
    for is_trial in (False, True):
        launch_of(config, Layout(), Path("out"), is_trial)
        written = yaml.safe_load(Path("out/neox.yml").read_text())
        assert (written["train_data_paths"], written["valid_data_paths"]) == (["c", "d"], ["v"])
        assert (written["eval_iters"], written["use_wandb"]) == (5, not is_trial)


def test_megatron_is_not_started_without_the_json_that_it_names(starts):
    from shardsmith import InputError

    flags = "--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --global-batch-size 2"
    Path("job.sh").write_text(f"python train.py {flags} --deepspeed --deepspeed_config absent.json")
    with pytest.raises(InputError, match=r"absent\.json, which is not there"):
        tune(load_config("job.sh"))
