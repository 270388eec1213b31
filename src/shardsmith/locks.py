"""Locks that hold between the nodes that share a file system, and that a killed holder does not leave behind.

There are two kinds. A flock is the kernel's lock, and ends with its process, but some mounts lack it or keep it to one
node. A lease works on any mount: it is a file that its holder keeps renewing, and that another process may take over
once it has gone `LEASE_SECONDS` without a renewal.
"""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import psutil

from shardsmith.errors import InputError, describe_os_error

log = logging.getLogger(__name__)

LEASE_SECONDS = 60.0  # all releases of Shardsmith must agree on it, since one may wait for another's lease
_RENEWAL_SECONDS = 5.0
_NO_TIMEOUT = -1  # filelock's value for waiting for ever
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # how a file system says that it has no flock
# Lustre's and NFS's mount options under which flock succeeds, and keeps out only this node's processes.
_NODE_ONLY = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}


def _locks_only_this_node(path: Path) -> bool:
    """Tell whether `path` is on a file system whose flock does not keep out other nodes."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)]
    # Of two mounts at one point, the later hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and not _NODE_ONLY.isdisjoint(innermost.opts.split(","))


def _acquire_lease(path: Path, waits: bool) -> filelock.BaseFileLock:
    """Acquire a lease: a file that its holder keeps renewing.

    Only by watching that file can another node tell that the holder is gone, so even a caller that does not want to
    wait may have to, for as long as a lease lasts.
    """

    def leave_if_taken(loss: filelock.LeaseCompromise) -> None:
        if loss.reason == "owner-changed":  # even saving would now overwrite the other's files
            log.error("Another process took over %s while this one stood still, so this one ends.", path.parent)
            os._exit(1)

    lease = filelock.SoftFileLease(
        path, lease_duration=LEASE_SECONDS, heartbeat_interval=_RENEWAL_SECONDS, on_compromise=leave_if_taken
    )
    try:
        lease.acquire(timeout=0)
    except filelock.Timeout:
        log.info("Waiting for %s, which expires %g s after its holder has ended.", path, LEASE_SECONDS)
        timeout = _NO_TIMEOUT if waits else LEASE_SECONDS + _RENEWAL_SECONDS
        lease.acquire(timeout=timeout, poll_interval=_RENEWAL_SECONDS / 10)
    return lease


def acquire(path: Path, waits: bool = False) -> filelock.BaseFileLock:
    """Acquire a lock, which the caller must release: a flock where that holds between nodes, and otherwise a lease.

    If another process has the lock, wait for it with `waits`, and otherwise raise `filelock.Timeout`.
    """
    if not _locks_only_this_node(path):
        try:
            flock = filelock.FileLock(path, fallback_to_soft=False)
            return flock.acquire(timeout=_NO_TIMEOUT if waits else 0).lock
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
    return _acquire_lease(path.with_suffix(".lease"), waits)


@contextmanager
def _lease_beside_flock(path: Path) -> Iterator[None]:
    """Hold a lease as well as the flock at `path`, since a node that mounts without flock sees only the lease.

    The caller has the flock already. A killed holder leaves its lease behind, which would delay the next start until
    it expired. So each holder keeps a copy of its lease, by which the next can tell that it is safe to delete at once.
    """
    lease = path.with_suffix(".lease")
    copy = path.with_suffix(".flocked")  # of the lease, to show that its holder had the flock too
    with suppress(FileNotFoundError):
        if lease.read_bytes() == copy.read_bytes():  # its holder had the flock that we have now, so it is gone
            lease.unlink()
    with ExitStack() as stack:
        stack.callback(copy.unlink, missing_ok=True)
        stack.callback(_acquire_lease(lease, waits=False).release)
        copy.write_bytes(lease.read_bytes())
        yield


@contextmanager
def hold_folder(folder: Path, holder: str) -> Iterator[None]:
    """Create a folder, and lock it against any other process that calls itself `holder`, such as "trainer"."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f".{holder}.lock"
            lock = acquire(path)
            stack.callback(lock.release)
            if not isinstance(lock, filelock.SoftFileLease):
                stack.enter_context(_lease_beside_flock(path))
        except filelock.Timeout:
            raise InputError(f"Another {holder} is using {folder}. Wait for it, or choose another run.dir.") from None
        except OSError as error:
            remedy = "Mend that, or choose another run.dir."
            raise InputError(f"Cannot write to {folder}: {describe_os_error(error)}. {remedy}") from error
        yield
