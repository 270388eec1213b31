"""Starts ranks on this machine, watches them, and ends them. They talk over loopback only."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from shardsmith.errors import RunError
from shardsmith.launch.failures import first_failure

WORKER = "shardsmith.training.worker"
LOOPBACK_ENV = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo" if sys.platform == "linux" else "lo0")
_WATCH_SECONDS = 0.05


class LocalLauncher:
    """One fork server. Each `run` gets fresh processes from it, which already have `modules` imported."""

    def __init__(self, modules: Sequence[str] = (WORKER,), env: Mapping[str, str] | None = None) -> None:
        environment = {**LOOPBACK_ENV, **os.environ, **(env or {})}
        environment["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start threads on import, and threads do not fork
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-m", "shardsmith.launch.forkserver", *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which then ends the ranks
        )
        assert self._server.stdin and self._server.stdout
        self._requests, self._answers = self._server.stdin, self._server.stdout
        self._is_ready = False
        self.env: dict[str, str] = {}  # added to the environment of the ranks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        if not self._is_ready:
            self._server.kill()  # still importing
        self._server.wait()
        self._answers.close()
        self._errors.close()

    def run(
        self,
        function: str,
        argument: Any,
        num_ranks: int = 1,
        logs: Path | None = None,
        watch: Callable[[], object] = lambda: None,
    ) -> list[Any]:
        """Calls `module:function` on every rank and returns their results; both ways go through JSON.

        `watch` is called many times a second, and once at the end. Whatever it raises ends the ranks first.
        """
        if not self._is_ready:
            self._read_answer()
            self._is_ready = True
        with tempfile.TemporaryDirectory(prefix="shardsmith-") as scratch:
            logs = logs or Path(scratch)
            logs.mkdir(parents=True, exist_ok=True)
            size = str(num_ranks)
            place = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "SHARDSMITH_RENDEZVOUS_FILE": f"{scratch}/store"}
            request = {"function": function, "argument": argument, "num_ranks": num_ranks, "env": self.env | place}
            self._send(json.dumps(request | {"cwd": str(Path.cwd()), "logs": str(logs), "scratch": scratch}))
            try:
                while not select.select([self._answers], [], [], _WATCH_SECONDS)[0]:
                    watch()
            except BaseException:
                self._send("")
                self._read_answer()
                raise
            exits = {int(rank): status for rank, status in self._read_answer().items()}
            reports = {int(path.stem): json.loads(path.read_text()) for path in Path(scratch).glob("*.json")}
        if failure := first_failure(exits, reports, logs):
            raise failure
        watch()
        return [reports[rank]["result"] for rank in range(num_ranks)]

    def _send(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # reading the answer will say why
            self._requests.write(line.encode() + b"\n")
            self._requests.flush()

    def _read_answer(self) -> dict[str, int]:
        if answer := self._answers.readline():
            return json.loads(answer)
        self._errors.seek(0)
        last_words = self._errors.read().strip().splitlines()[-1:]
        raise RunError(
            " ".join([f"The process that starts the ranks ended (status {self._server.wait()}).", *last_words])
        )
