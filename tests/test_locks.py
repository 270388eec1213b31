"""A run's lock where flock is missing, or holds on one node alone. Another node is a process with another host name."""

import errno
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from shardsmith import InputError, locks

LEASE = {"LEASE_SECONDS": 2.0, "_RENEWAL_SECONDS": 0.2}
OTHER_NODE = f"""
import socket, sys, pathlib
socket.gethostname = lambda: "another-node"
from shardsmith import locks
vars(locks).update({LEASE}, _locks_only_this_node=lambda _: sys.argv[2] == "localflock")
with locks.hold_folder(pathlib.Path(sys.argv[1]), "trainer"):
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def held_by_another_node(folder, mount="localflock"):
    with subprocess.Popen([sys.executable, "-c", OTHER_NODE, folder, mount], stdin=-1, stdout=-1, stderr=-1) as holder:
        try:
            assert holder.stdout.readline() == b"\n"
            yield holder
        finally:
            holder.kill()


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, "rw,localflock"], ids=str)
def no_shared_flock(request, monkeypatch, tmp_path):
    def flock(*_):
        raise OSError(request.param, "no flock here")

    for name, value in LEASE.items():
        monkeypatch.setattr(locks, name, value)
    if isinstance(request.param, int):
        monkeypatch.setattr("fcntl.flock", flock)
    else:
        mounts = psutil.disk_partitions(all=True)
        lustre = mounts[0]._replace(mountpoint=str(tmp_path), opts=request.param)
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: [*mounts, lustre])


@pytest.mark.long_after(1)
def test_a_living_holder_keeps_others_out_and_a_killed_one_does_not(no_shared_flock, tmp_path):
    with held_by_another_node(tmp_path) as holder:
        with pytest.raises(InputError, match="Another trainer is using"), locks.hold_folder(tmp_path, "trainer"):
            pass
        holder.kill()
        assert (tmp_path / ".trainer.lease").exists()
        with locks.hold_folder(tmp_path, "trainer"):
            assert b"another-node" not in (tmp_path / ".trainer.lease").read_bytes()


@pytest.mark.parametrize("no_shared_flock", [errno.ENOSYS], indirect=True)
def test_a_holder_that_stood_still_and_was_replaced_ends_at_once(no_shared_flock, tmp_path):
    with held_by_another_node(tmp_path) as holder:
        holder.send_signal(signal.SIGSTOP)
        with locks.hold_folder(tmp_path, "trainer"):
            holder.send_signal(signal.SIGCONT)
            assert holder.wait(20) == 1 and b"took over" in holder.stderr.read()


@pytest.mark.long_after(1)
@pytest.mark.parametrize(("theirs", "ours"), [("flock", "localflock"), ("localflock", "flock")])
def test_nodes_that_mount_the_folder_differently_keep_each_other_out(monkeypatch, tmp_path, theirs, ours):
    for name, value in (LEASE | {"_locks_only_this_node": lambda _: ours == "localflock"}).items():
        monkeypatch.setattr(locks, name, value)
    refused = pytest.raises(InputError, match="Another trainer is using")
    with held_by_another_node(tmp_path, theirs), refused, locks.hold_folder(tmp_path, "trainer"):
        pass
    with locks.hold_folder(tmp_path, "trainer"):
        assert b"another-node" not in (tmp_path / ".trainer.lease").read_bytes()


def test_with_flock_a_start_after_a_kill_waits_for_no_lease(tmp_path, caplog):
    with held_by_another_node(tmp_path, "flock"):
        pass
    assert (tmp_path / ".trainer.lease").exists()
    with caplog.at_level("INFO", "shardsmith.locks"), locks.hold_folder(tmp_path, "trainer"):
        assert "Waiting" not in caplog.text
    assert {path.name for path in tmp_path.iterdir()} <= {".trainer.lock"}
