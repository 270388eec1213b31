"""`run.on_event`: the user's command learns of an event through its environment, so no text of ours is ever run."""

import contextlib
import logging
import os
import signal
import subprocess
from pathlib import Path
from typing import Literal

from shardsmith.config.run import RunSettings
from shardsmith.config.secrets import all_secrets, redact_output

log = logging.getLogger(__name__)

Event = Literal["failure", "rollback", "restart", "end"]
_MAX_SECONDS = 60


def _hide_secrets_in(output: Path, run: RunSettings) -> None:
    """The command writes straight to its log, since what it leaves running may outlast us."""
    text = output.read_text(errors="replace")
    hidden = redact_output(text, all_secrets({"run": {"on_event": run.on_event}}, {}))
    if hidden != text:
        output.write_text(hidden)


def announce(run: RunSettings, event: Event, step: int, message: str) -> None:
    """Whatever the command does, the run goes on."""
    if not run.on_event:
        return
    told = {"EVENT": event, "STEP": str(step), "MESSAGE": message, "RUN_DIR": str(Path(run.dir).absolute())}
    env = os.environ | {f"SHARDSMITH_{name}": value for name, value in told.items()}
    output = Path(run.dir, "logs", "on_event.log")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("ab") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file.fileno(), "stderr": subprocess.STDOUT}
            process = subprocess.Popen(run.on_event, shell=True, env=env, start_new_session=True, **streams)  # type: ignore[call-overload]
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_MAX_SECONDS)
        _hide_secrets_in(output, run)
    except OSError as error:
        log.warning("run.on_event could not be run: %s.", error.strerror)
        return
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        log.warning("run.on_event was ended after %d s. See %s", _MAX_SECONDS, output)
    elif process.returncode:
        log.warning("run.on_event exited with status %d. See %s", process.returncode, output)
