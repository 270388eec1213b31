"""Another trainer's process, as a rank of a fork server: started and logged by it, or becoming it."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO, Any

from shardsmith.config.secrets import redact_output
from shardsmith.launch.descendants import adopt_orphans, end_descendants
from shardsmith.signals import STOP_SIGNALS

_INHERITED = dict(os.environ)  # the server's, without what tells our own ranks their place


def _copy(output: IO[str], secrets: dict[str, str]) -> None:
    for line in output:
        os.write(1, redact_output(line.rstrip("\n"), secrets).encode() + b"\n")


def _place_among_hosts() -> dict[str, str]:
    """As torchrun reads it, and under the names that launch scripts use."""
    if (held := os.environ.get("SHARDSMITH_RENDEZVOUS_SOCKET")) is None:
        return {}
    if held:
        os.close(int(held))  # its port is now the program's
    place = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    place |= {"NODE_RANK": os.environ["GROUP_RANK"], "NNODES": os.environ["WORLD_SIZE"]}
    interface = {name: value for name, value in os.environ.items() if name == "GLOO_SOCKET_IFNAME"}
    return place | {f"PET_{name}": value for name, value in place.items()} | interface


def start_program(request: dict[str, Any]) -> str | None:
    """Ends as the program does. Returns why it could not be started, if so."""
    words, env = request["programs"][int(os.environ["RANK"])]
    adopt_orphans()
    try:
        process = subprocess.Popen(
            words,
            env=_INHERITED | _place_among_hosts() | env,
            cwd=request["workdir"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        return f"{error.filename}: {error.strerror}"
    (copier := threading.Thread(target=_copy, args=(process.stdout, request["secrets"]))).start()
    status = process.wait()
    end_descendants(request["grace_seconds"])
    copier.join()
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    if status:
        os._exit(status)
    return None


def become_script(request: dict[str, Any]) -> None:
    """What `python script.py ...` would do, in a server that has already imported the script's libraries."""
    words, env = request["programs"][int(os.environ["RANK"])]
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.chdir(request["workdir"])
    os.environ.update(env)
    sys.argv = words[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
