"""A process that runs other people's programs, logs their output, and leaves none of their processes behind.

It reads one JSON request from stdin and prints the exit statuses. When its stdin closes, as it does when its parent
is killed, it ends them. It adopts their orphans, so a launcher that puts its ranks in new sessions cannot lose them.
"""

import contextlib
import json
import os
import select
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO, Any

from shardsmith.config.secrets import redact
from shardsmith.launch.descendants import adopt_orphans, end_descendants

_POLL_SECONDS, _LAST_WORDS_SECONDS = 0.02, 0.5


def _copy(output: IO[str], log: Path, secrets: dict[str, str]) -> None:
    with log.open("a", encoding="utf-8", buffering=1) as file:
        for line in output:
            file.write(redact(line.rstrip("\n"), secrets) + "\n")


def _keep(request: dict[str, Any]) -> list[int | None]:
    """None stands for a program that was still running."""
    processes, copiers = [], []
    for words, env, log in request["programs"]:
        process = subprocess.Popen(
            words,
            env=os.environ | env,
            cwd=request["workdir"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        processes.append(process)
        copiers.append(
            threading.Thread(target=_copy, args=(process.stdout, Path(log), request["secrets"]), daemon=True)
        )
        copiers[-1].start()
    while None in (exits := [process.poll() for process in processes]):
        # After a failure the others get a moment: the rank that caused it may be just behind the one that noticed.
        if select.select([sys.stdin], [], [], _LAST_WORDS_SECONDS if any(exits) else _POLL_SECONDS)[0] or any(exits):
            break
    exits = [process.poll() for process in processes]
    end_descendants(request["grace_seconds"])
    for copier in copiers:
        copier.join(timeout=5)
    return exits


def main() -> None:
    adopt_orphans()
    try:
        answer: Any = _keep(json.loads(sys.stdin.readline()))
    except OSError as error:
        answer = f"{error.filename}: {error.strerror}"
    finally:
        end_descendants()
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(answer), flush=True)
