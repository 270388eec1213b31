"""One start on each host, in network namespaces with neither Slurm nor ssh."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.clusters import bare_cluster, eventually, ranks_writing_to, steps_done
from support.configs import column, command, on_ranks, read_metrics, save_config, small_config
from support.foreign_jobs import MEGATRON_WHEEL, REAL_MEGATRON
from support.trainer_jobs import FLAGS, write_job

RUN = ("model.layers=1", "train.steps=60", "run.save_every=10", "run.tensorboard=false")
FIRST = "10.0.0.1"
# A trainer that imports no PyTorch, and that its command's template starts on each node.
SCRIPT = """
import os, pathlib, signal, socket, sys, time
def save(*_):
    pathlib.Path(f"saved-{socket.gethostname()}").touch()
    sys.exit()
signal.signal(signal.SIGTERM, save)
place = [os.environ[name] for name in ("NODE_RANK", "NNODES", "MASTER_ADDR", "OWN")]
pathlib.Path(f"began-{socket.gethostname()}").write_text(" ".join([*place, sys.argv[1]]))
for _ in range(int(os.environ["STEPS"])):
    print("took", 1 / int(sys.argv[1]), "s")
    time.sleep(0.01)
"""


class Nodes:
    """Starts Shardsmith on the hosts, with a PATH that has only Python's tools and a shell."""

    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.folder = folder
        (folder / "bin").mkdir()
        for tool in ("bash", "sh", "env", "uname"):
            (folder / "bin" / tool).symlink_to(shutil.which(tool))
        self.path = f"{Path(sys.executable).parent}:{folder}/bin"

    def start(self, rank, *arguments, **variables):
        settings = [f"{name}={value}" for name, value in {"PATH": self.path, **variables}.items()]
        return self.cluster.start_on(f"host{rank + 1}", "env", "-C", self.folder, *settings, *command(*arguments))

    def by_hand(self, rank, *arguments, nodes=2, **variables):
        return self.start(rank, *arguments, NODE_RANK=rank, NNODES=nodes, MASTER_ADDR=FIRST, **variables)

    def script(self, rank, verb, *arguments, steps=10**6, **variables):
        backend = {"kind": "command", "entrypoint": "t.py", "args": "{micro_batch}", "step_pattern": r"took (\S+) s"}
        job = {"backend": backend, "train": {"global_batch": 12}, "cluster": {"device": "cpu", "devices_per_node": 1}}
        if not (self.folder / "t.py").exists():
            (self.folder / "t.py").write_text(SCRIPT)
            (self.folder / "job.json").write_text(json.dumps(job | {"run": {"dir": "run", "hang_seconds": 5}}))
        own = [f"backend.env.OWN=of-{rank}", f"backend.env.STEPS='{steps}'"]
        return self.by_hand(rank, verb, "job.json", *own, *arguments, **variables)

    def await_scripts(self, count):
        eventually(lambda: len(list(self.folder.glob("began-*"))) == count, 60)

    def finish(self, processes, status):
        """Return each one's stdout and stderr, once all have ended with this status and have left nothing running."""
        outputs = [process.communicate(timeout=400) for process in processes]
        assert [process.returncode for process in processes] == [status] * len(processes), outputs
        eventually(lambda: not self.cluster.processes(), 40)
        return outputs


@pytest.fixture(scope="module")
def cluster():
    with bare_cluster(3) as hosts:
        yield hosts


@pytest.fixture
def nodes(cluster, tmp_path):
    yield Nodes(cluster, tmp_path)
    for process in cluster.processes():
        process.kill()


@pytest.fixture(scope="module")
def one_host(run_train, corpus, tmp_path_factory):
    lines = run_train(small_config(corpus, tmp_path_factory.mktemp("one-host"), *RUN, on_ranks(micro_batch=12)))
    return column(lines, "loss")


@pytest.mark.integration
def test_our_trainer_is_tuned_and_trains_and_any_nodes_signal_saves(nodes, corpus, tmp_path, one_host):
    search = {"tune": {"max_trials": 2, "trial_steps": 2, "space": {"micro_batch": [3, 6]}}}
    config = small_config(corpus, "run", *RUN, search, "cluster.devices_per_node=1", "cluster.nodes=2")
    arguments = ["tune", save_config(config, tmp_path / "c.yaml"), "--train", "--json"]
    processes = [nodes.by_hand(rank, *arguments) for rank in (1, 0)]
    eventually(lambda: steps_done(tmp_path / "run") or any(process.poll() is not None for process in processes), 300)
    processes[0].terminate()
    follower, leader = (json.loads(output) for output, _ in nodes.finish(processes, status=0))

    assert leader["trials"][0]["status"] == "ok" and follower["best"] == leader["best"]
    assert leader["train"]["stopped_by"] == follower["train"]["stopped_by"] == "SIGTERM"
    step = leader["train"]["step"]
    assert [int(path.name.removeprefix("step-")) for path in tmp_path.glob("run/checkpoints/step-*")].count(step) == 1
    assert column(read_metrics(tmp_path / "run"), "loss") == pytest.approx(one_host[:step], rel=1e-4)


@pytest.mark.sweep
def test_kubeflows_nodes_train_through_stages_and_outlive_a_killed_rank(nodes, corpus, tmp_path, one_host):
    stages = {"data": {"stages": [{"step": 31, "global_batch": 24}]}}
    config = save_config(small_config(corpus, "run", *RUN, stages, "cluster.nodes=2"), tmp_path / "c.yaml")
    kubeflow = {"WORLD_SIZE": 4, "PET_NNODES": 2, "PET_NPROC_PER_NODE": 2, "MASTER_ADDR": FIRST, "MASTER_PORT": 23456}
    processes = [nodes.start(rank, "train", config, RANK=rank, PET_NODE_RANK=rank, **kubeflow) for rank in (0, 1)]
    eventually(lambda: steps_done(tmp_path / "run") >= 12 or processes[0].poll() is not None, 300)
    for rank in ranks_writing_to(tmp_path / "run/logs/rank-3.log"):
        rank.kill()
    (output, _), _ = nodes.finish(processes, status=0)
    assert "Rank 3 on host2 was killed by SIGKILL" in output
    losses = column(read_metrics(tmp_path / "run"), "loss")
    assert len(losses) == 60 and losses[:30] == pytest.approx(one_host[:30], rel=1e-4)


@pytest.mark.sweep
def test_megatrons_loop_is_tuned_and_its_winner_trains(nodes, tmp_path):
    if not MEGATRON_WHEEL.is_dir():
        pytest.skip("`make test` installs the megatron-core that has its training loop")
    flags = f"""{REAL_MEGATRON}/pretrain_gpt.py --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32
    --max-position-embeddings 32 --micro-batch-size 1 --global-batch-size 8 --train-iters 8 --lr 1e-2 --mock-data
    --tokenizer-type NullTokenizer --vocab-size 256 --hidden-dropout 0 --attention-dropout 0 --eval-iters 0
    --eval-interval 100 --log-interval 1 --num-workers 0 --distributed-backend gloo --no-masked-softmax-fusion
    --no-bias-gelu-fusion --no-bias-dropout-fusion --no-gradient-accumulation-fusion --transformer-impl local
    --no-persist-layer-norm --no-rope-fusion --use-cpu-initialization --no-one-logger""".split()
    path = os.pathsep.join(filter(None, [str(MEGATRON_WHEEL), os.environ.get("PYTHONPATH")]))
    where = ["run.dir=run", "cluster.device=cpu", f"backend.env.PYTHONPATH={path}"]
    search = ["tune.max_trials=1", "tune.trial_steps=2", "--json"]

    def line(rank):
        return f"torchrun --nnodes 2 --nproc_per_node 1 --node_rank {rank} --master_addr {FIRST} --master_port 6000"

    processes = [nodes.start(rank, "tune", *where, *search, "--", *line(rank).split(), *flags) for rank in (0, 1)]
    (output, _), _ = nodes.finish(processes, status=0)
    assert json.loads(output)["trials"][0]["status"] == "ok"

    winner = tmp_path / "run/tune/best.megatron.sh"
    echoing = ["bash", "-c", 'torchrun() { echo "$@"; }\n' + winner.read_text()]
    for variables in ({"NODE_RANK": "1"}, {"PET_NODE_RANK": "1"}, {"RANK": "1"}):
        words = subprocess.run(echoing, env=variables | {"MASTER_ADDR": "other"}, capture_output=True, text=True).stdout
        assert "--node_rank 1 --master_addr other " in words

    (output, _), _ = nodes.finish([nodes.by_hand(rank, "train", winner, *where) for rank in (0, 1)], status=0)
    losses = [float(line.split("lm loss:")[1].split()[0]) for line in output.splitlines() if "lm loss:" in line]
    assert len(losses) == 8 and losses[-1] < losses[0]


TRAINERS_STARTERS = {
    "torchrun": "torchrun --nnodes 2 --nproc_per_node 1 --node_rank {rank} --master_addr {first} --master_port 6000",
    "accelerate": "accelerate launch --multi_gpu --num_machines 2 --num_processes 2 --machine_rank {rank} "
    "--main_process_ip {first} --main_process_port 6000",
}


def start_trainer(nodes, rank, starter, verb, *settings):
    line = [*TRAINERS_STARTERS[starter].format(rank=rank, first=FIRST).split(), "train.py", *FLAGS]
    return nodes.start(rank, verb, "run.dir=run", *settings, "--", *line, HF_HOME="cache", HF_HUB_OFFLINE=1)


@pytest.mark.sweep
@pytest.mark.parametrize("starter", TRAINERS_STARTERS)
def test_a_script_on_transformers_trainer_is_surveyed_and_tuned_and_its_winner_trains(nodes, tmp_path, starter):
    write_job(tmp_path)
    # The line's own micro batch of 1 is outside the space, so 8 must win. The option has to pass between the nodes.
    space = ["tune.space.micro_batch=[8]", "tune.space.recompute=[none]", "tune.options.torch_compile=[false]"]
    processes = [start_trainer(nodes, rank, starter, "tune", *space, "tune.trial_steps=2", "--json") for rank in (1, 0)]
    follower, leader = (json.loads(output) for output, _ in nodes.finish(processes, status=0))
    assert {(row["micro_batch"], row["status"]) for row in leader["trials"]} == {(1, "ok"), (8, "ok")}
    assert follower["best"] == leader["best"] and not (tmp_path / "out").exists()

    nodes.finish([nodes.by_hand(rank, "train", "run/tune/best.yaml") for rank in (0, 1)], status=0)
    state = json.loads((tmp_path / "out/checkpoint-6/trainer_state.json").read_text())
    losses = [entry["loss"] for entry in state["log_history"] if "loss" in entry]
    journal = map(json.loads, (tmp_path / "run/tune/journal.jsonl").read_text().splitlines())
    own = next(entry["result"] for entry in journal if "result" in entry)  # the first trial has the line's own layout
    assert state["train_batch_size"] == 8 and losses[:4] == pytest.approx(own["losses"], rel=1e-5)


@pytest.mark.sweep
def test_a_script_on_transformers_trainer_that_was_not_tuned_is_surveyed_and_trains(nodes, tmp_path):
    write_job(tmp_path)
    processes = [start_trainer(nodes, rank, "torchrun", "train", "layout.micro_batch=4") for rank in (0, 1)]
    for output, errors in nodes.finish(processes, status=0):
        assert "The global batch is 16" in output + errors
    assert json.loads((tmp_path / "out/checkpoint-6/trainer_state.json").read_text())["train_batch_size"] == 4


@pytest.mark.sweep
def test_a_survey_that_fails_on_one_node_is_explained_by_all(nodes, tmp_path):
    fails = "import os, time\nif os.environ['RANK'] == '1':\n    raise ValueError('no data here')\ntime.sleep(600)\n"
    (tmp_path / "train.py").write_text(fails)
    for _, errors in nodes.finish([start_trainer(nodes, rank, "torchrun", "tune") for rank in (0, 1)], status=1):
        assert "before it began to train: on host2, ValueError: no data here" in errors


@pytest.mark.integration
@pytest.mark.parametrize("victim", [2, pytest.param(0, marks=pytest.mark.sweep)])
def test_a_node_that_dies_is_named_by_all_and_the_next_start_is_not_confused(nodes, tmp_path, victim):
    processes = [nodes.script(rank, "train", nodes=3) for rank in range(3)]
    nodes.await_scripts(3)
    killed = processes.pop(victim)
    killed.kill()
    killed.communicate()
    for _, errors in nodes.finish(processes, status=1):
        assert f"Node {victim} (host{victim + 1}) has given no sign of life" in errors

    search = ["--train", "--json", "tune.trial_steps=2", "tune.space.micro_batch=[1,2]"]
    (output, _), _ = nodes.finish([nodes.script(rank, "tune", *search, steps=8) for rank in (0, 1)], status=0)
    assert json.loads(output)["best"]["micro_batch"] == 2
    assert (tmp_path / "began-host2").read_text() == f"1 2 {FIRST} of-1 2"


@pytest.mark.integration
def test_a_node_that_never_comes_is_named_by_all(nodes):
    processes = [nodes.script(rank, "tune", "run.hang_long_seconds=6", nodes=3) for rank in (0, 2)]
    for _, errors in nodes.finish(processes, status=1):
        assert "Node 1 of 3 did not come within 6 s" in errors

    ((_, errors),) = nodes.finish([nodes.script(1, "tune", "run.hang_long_seconds=1", nodes=3)], status=1)
    assert "Node 0 of 3 did not come" in errors  # though the file of the last one is there


@pytest.mark.sweep
def test_a_node_with_another_job_is_named_by_all(nodes):
    processes = [nodes.script(0, "train"), nodes.script(1, "train", "train.global_batch=24")]
    for _, errors in nodes.finish(processes, status=2):
        assert "Node 1 (host2) differs from node 0 (host1) in train.global_batch." in errors


@pytest.mark.sweep
@pytest.mark.parametrize("signalled", [[0], [1], [0, 1]])
def test_a_stop_signal_reaches_another_trainer_on_all_nodes(nodes, tmp_path, signalled):
    processes = [nodes.script(rank, "train") for rank in (0, 1)]
    nodes.await_scripts(2)
    for rank in signalled:
        processes[rank].terminate()
    nodes.finish(processes, status=128 + signal.SIGTERM)
    assert len(list(tmp_path.glob("saved-*"))) == 2


@pytest.mark.sweep
def test_a_rank_that_is_taken_is_refused_and_the_job_goes_on(nodes):
    processes = [nodes.script(rank, "train") for rank in (0, 1)]
    nodes.await_scripts(2)
    second = nodes.script(1, "train")
    assert "as node 1" in second.communicate(timeout=60)[1] and second.returncode == 2
    assert [process.poll() for process in processes] == [None, None]
    processes[0].send_signal(signal.SIGINT)
    nodes.finish(processes, status=128 + signal.SIGINT)


def srun_task(node, local_rank):
    """One of two tasks on each of two nodes, with what a container's hook adds."""
    rank = 2 * node + local_rank
    step = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": "2(x2)", "JOB_NUM_NODES": 2}
    task = {"PROCID": rank, "NODEID": node, "LOCALID": local_rank}
    hook = {"RANK": rank, "WORLD_SIZE": 4, "LOCAL_RANK": local_rank}
    return {f"SLURM_{name}": value for name, value in (step | task).items()} | hook


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["srun in a container", "an endpoint with no ranks"])
def test_a_launch_line_joins_up(nodes, tmp_path, way):
    mock = (Path(__file__).parents[1] / "support/mock_trainer.py").read_text()
    (tmp_path / "pretrain_gpt.py").write_text(mock.replace('"sleep"', repr(shutil.which("sleep"))))
    flags = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --global-batch-size 8 --mock-data"
    tune = ["tune", "cluster.device=cpu", "tune.max_trials=1", "tune.trial_steps=2", "--json", "--", "torchrun"]
    tune += ["--nnodes=2", "--nproc_per_node=1", f"--rdzv_endpoint={FIRST}:29400", "pretrain_gpt.py", *flags.split()]
    if way == "srun in a container":
        processes = [nodes.start(node, *tune, **srun_task(node, task)) for node in (0, 1) for task in (0, 1)]
    else:
        processes = [nodes.start(node, *tune) for node in (1, 0)]
    results = [json.loads(output) for output, _ in nodes.finish(processes, status=0) if output]
    assert [trial["status"] for result in results for trial in result["trials"]] == ["ok"]
