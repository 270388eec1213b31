"""Hosts made of network namespaces, each with a real sshd."""

import json
import signal

import pytest
from support.clusters import eventually, need, ranks_writing_to, ssh_cluster, steps_done
from support.configs import column, command, on_ranks, read_metrics, save_config, small_config

from shardsmith import load_config, plan

pytestmark = pytest.mark.integration

RUN = ("model.layers=1", "train.steps=90", "run.save_every=10", "run.tensorboard=false")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ssh_cluster(tmp_path_factory.mktemp("ssh")) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def one_host(run_train, corpus, tmp_path_factory):
    lines = run_train(small_config(corpus, tmp_path_factory.mktemp("one-host"), *RUN, on_ranks(micro_batch=12)))
    return pytest.approx(column(lines, "loss"), rel=1e-4)


def test_two_hosts_tune_and_train_and_then_one_goes_on(cluster, corpus, tmp_path, one_host):
    (folder := tmp_path / "it's $(touch ran) here").mkdir()
    search = {"tune": {"max_trials": 2, "trial_steps": 2, "space": {"micro_batch": [3, 6]}}, "run": {"stop_every": 50}}
    setup = {"cluster": {"setup": ["echo noise", "hostname >> set-up"]}}
    config = small_config(corpus, "a run", *RUN, cluster.settings(folder, "host1", "host2", slots=2), search, setup)
    done = cluster.shardsmith("tune", save_config(config, folder / "c.yaml"), "--train", cwd=folder)
    assert [trial["status"] for trial in done["trials"]][:1] == ["ok"] and done["train"]["step"] == 50
    assert {*(folder / "set-up").read_text().split()} == {"host1", "host2"}
    assert len(list(folder.glob("a run/logs/rank-*.log"))) == 4

    fewer = cluster.shardsmith("train", "a run/tune/best.yaml", "cluster.nodes=1", cwd=folder)["layout"]
    assert fewer["dp"] * fewer["tp"] * fewer["pp"] * fewer["cp"] == 2
    assert column(read_metrics(folder / "a run"), "loss") == one_host
    assert not cluster.processes() and not list(tmp_path.rglob("ran"))


def test_killed_and_frozen_ranks_and_a_frozen_host_end_in_restarts(cluster, corpus, tmp_path, one_host):
    faults = {"run": {"max_restarts": 1, "hang_seconds": 5, "on_event": "echo $SHARDSMITH_EVENT"}}
    config = small_config(corpus, tmp_path, *RUN, cluster.settings(tmp_path, "host1", "host2"), faults, "layout.dp=2")
    process = cluster.start(*command("train", save_config(config, tmp_path / "c.yaml")))
    for step, number, whole_host in (
        (14, signal.SIGKILL, False),
        (34, signal.SIGSTOP, False),
        (54, signal.SIGSTOP, True),
    ):
        eventually(lambda: steps_done(tmp_path) >= step or process.poll() is not None)  # noqa: B023
        for victim in cluster.processes("host2") if whole_host else ranks_writing_to(tmp_path / "logs/rank-1.log"):
            victim.send_signal(number)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, output + errors
    for named in ("Rank 1 on host2 was killed by SIGKILL", "Rank 1 on host2 is frozen", "on host2 does not answer"):
        assert named in output
    assert (tmp_path / "logs/on_event.log").read_text().split() == ["failure", "restart"] * 3 + ["end"]
    assert column(read_metrics(tmp_path), "loss") == one_host
    assert not cluster.processes()


def test_a_spare_takes_over_and_the_launchers_death_leaves_no_process(cluster, corpus, tmp_path):
    hosts = cluster.settings(tmp_path, "host1", "host2", "host3")
    config = small_config(corpus, tmp_path, *RUN, "train.steps=100000", hosts, "cluster.nodes=2")
    process = cluster.start(*command("train", save_config(config, tmp_path / "c.yaml")))
    eventually(lambda: steps_done(tmp_path))
    assert not cluster.processes("host3")
    for victim in cluster.processes("host1"):
        victim.kill()
    eventually(lambda: len(cluster.processes("host3")) == 2 and steps_done(tmp_path) > 20)
    process.kill()
    assert "with host3" in process.communicate()[0]
    eventually(lambda: not cluster.processes(), 30)


def test_a_host_that_cannot_be_reached_is_named(cluster, corpus, tmp_path):
    config = small_config(corpus, tmp_path / "run", cluster.settings(tmp_path, "10.0.0.254", "host1"))
    process = cluster.start(*command("train", save_config(config, tmp_path / "c.yaml")))
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and "on 10.0.0.254 did not start" in errors and "Connection refused" in errors
    eventually(lambda: not cluster.processes(), 30)


@pytest.mark.sweep
def test_calibrate_sees_a_throttled_link_and_the_planner_spares_it(cluster, tmp_path):
    (tmp_path / "hosts.json").write_text(json.dumps(cluster.settings(tmp_path, "host1", "host2", slots=2)))
    with cluster.throttled("host2", "40mbit"):
        found = cluster.shardsmith("calibrate", tmp_path / "hosts.json", "cluster.device=cpu")
    assert 0.02 < found["profile"]["network_gbps"] < 0.045  # the throttle's rate, and no timing of this machine
    assert any("between host1 and host2" in sentence for sentence in found["slow"])

    model = {"model": {"layers": 8, "hidden": 512, "heads": 8}, "data": {"synthetic": True, "seq_len": 64}}
    job = tmp_path / "hosts.json", model, "train.global_batch=8"
    slow, fast = plan(load_config(*job)), plan(load_config(*job, "cluster.network_gbps=100"))
    assert slow.best.layout.pp % 2 == 0  # so that only a pipeline's activations cross the link, and no gradients
    assert slow.layouts[0]["predicted_step_seconds"] > fast.layouts[0]["predicted_step_seconds"]


@pytest.mark.sweep
def test_another_trainer_runs_under_torchrun_on_each_host(cluster, tmp_path):
    (tmp_path / "hosts.json").write_text(json.dumps(cluster.settings(tmp_path, "host1", "host2")))
    (tmp_path / "train.py").write_text(
        "import socket, sys, torch.distributed as dist  # it takes --local_rank\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_gather_object(hosts := [None, None], socket.gethostname())\n"
        "print(hosts, sys.argv[1:3])\n"
        "assert dist.get_rank() == 0, 'on purpose'\n"
    )
    job = {"backend": {"kind": "deepspeed", "entrypoint": "train.py", "args": ["a b;"]}, "train": {"global_batch": 2}}
    (tmp_path / "job.json").write_text(json.dumps(job))
    process = cluster.start(*command("train", "job.json", "hosts.json", "cluster.device=cpu"), cwd=tmp_path)
    output, errors = process.communicate(timeout=200)
    assert "['host1', 'host2'] ['--local_rank=0', 'a b;']" in output, output + errors
    assert process.returncode == 1 and "on host2, AssertionError: on purpose" in errors
    assert not cluster.processes()


def test_it_joins_the_ranks_of_mpiexec_as_under_pbs(cluster, corpus, tmp_path, one_host):
    need("mpiexec")
    (nodes := tmp_path / "nodes").write_text("10.0.0.1\n10.0.0.2\n")
    config = save_config(small_config(corpus, tmp_path, *RUN, "run.stop_every=3"), tmp_path / "c.yaml")
    mpiexec = ["mpiexec", "--allow-run-as-root", "--host", "10.0.0.1,10.0.0.2", "-x", f"PBS_NODEFILE={nodes}"]
    mpiexec += ["--mca", "plm_rsh_args", f"-F {cluster.ssh_config}", "-x", "XDG_CACHE_HOME", "-x", "OMP_NUM_THREADS"]
    assert json.loads(cluster.run(*mpiexec, *command("train", config, "--json")))["step"] == 3
    assert column(read_metrics(tmp_path), "loss") == pytest.approx(one_host.expected[:3], rel=1e-4)
    assert load_config(tmp_path / "config.yaml").cluster.nodes == 2


def test_tuning_outlives_a_host_that_is_down_and_a_rank_that_is_killed(cluster, corpus, tmp_path):
    hosts = cluster.settings(tmp_path, "host1", "10.0.0.254", "host2")
    search = ("tune.max_trials=1", "tune.trial_steps=40", "cluster.nodes=2")
    config = save_config(small_config(corpus, tmp_path, *RUN, hosts, *search), tmp_path / "c.yaml")
    process = cluster.start(*command("tune", config, "--json"))
    trial = eventually(lambda: list(tmp_path.glob("tune/trials/001-*/metrics.jsonl")))[0].parent
    ranks_writing_to(trial / "logs/rank-1.log")[0].kill()
    output, errors = process.communicate(timeout=200)
    assert "host2 takes its place" in errors and "The trial runs again" in errors
    assert [trial["status"] for trial in json.loads(output)["trials"]] == ["ok"]


@pytest.mark.sweep
def test_a_host_that_freezes_as_it_starts_is_named_and_cleared(cluster, corpus, tmp_path):
    config = small_config(corpus, tmp_path / "run", cluster.settings(tmp_path, "host2"), "run.hang_long_seconds=15")
    (tmp_path / "torch.py").write_text(
        "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)"
    )  # imported in its place
    process = cluster.start(*command("train", save_config(config, tmp_path / "c.yaml")), cwd=tmp_path)
    assert "on host2 did not start within 15 s" in process.communicate(timeout=120)[1]
    assert not cluster.processes()
