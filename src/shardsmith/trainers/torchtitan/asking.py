"""Asks the user's installation of torchtitan what a job is, by running `probe.py` in it. That runs their code."""

import json
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardsmith.config.settings import AnyConfig
from shardsmith.errors import InputError
from shardsmith.trainers.common.launch import Launch, python_of
from shardsmith.trainers.torchtitan import probe
from shardsmith.trainers.torchtitan.tables import TRIED_RELEASES

_TIMEOUT_SECONDS = 600  # torchtitan's imports are slow on a shared file system
_MAX_CAUSE_CHARS = 500
# The end of the messages that `dialect.py` and `reading.py` give when they may not ask. `ask` checks nothing: its
# caller, `dialect._with_probed_settings`, calls it only if `Files.may_run_code` is set.
NEEDS_TRUST = (
    "Asking your installation of torchtitan runs its code, which only `tune` and `train` do by themselves. "
    "If you trust it, pass --trust-remote-code."
)


def ask(config: AnyConfig, args: list[str], warn: Callable[[str], None]) -> dict[str, Any]:
    """Return the settings that torchtitan makes of these arguments. The config's `backend` keys say how to run it.

    `args` are torchtitan's own, such as `["--job.config_file", "/jobs/llama.toml"]`. For a job of 0.2, the answer is
    only `{"model_spec": flavour}`. For a function, it also has every setting of the job, in nested sections. `warn` is
    told of a release that answers, but is later than those that were tried.
    """
    # With -c, the working folder comes first on the path, as it does for `-m torchtitan.train`.
    launch = Launch(words=[python_of(config), "-c", Path(probe.__file__).read_text(), *args], env={})
    # A `Launch.starter` is a tool, such as torchrun, that starts a process for each device. The probe needs just one
    # process, so this launch names none. `programs` then gives one plain command, with `backend.setup` in front.
    words, env = launch.programs(config)[0]
    untried = None
    try:
        result = subprocess.run(
            words,
            env=os.environ | env,
            cwd=config.backend.workdir,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}"
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_TIMEOUT_SECONDS} s"
    else:
        untried = _untried_release(result.stdout)
        if probe.MARK in result.stdout:
            if untried:
                warn(f"{untried} Check what `config show` has read.")
            _, _, after_mark = result.stdout.rpartition(probe.MARK)
            answer, _ = json.JSONDecoder().raw_decode(after_mark)  # other output may follow the JSON
            return answer
        cause = _cause(result.stderr or result.stdout)
    remedy = "See backend.workdir, the folder that holds its package, and backend.python."
    if untried:
        remedy = f"{untried} Install one of those, or tune this job with backend.kind=command."
    raise InputError(f"torchtitan could not be asked about this job: {cause}\n{remedy}")


def _untried_release(output: str) -> str | None:
    """Return a sentence that says so, if the probe's output names a later release than any that was tried."""
    release = re.search(rf"{probe.RELEASE_MARK}(\d+\.\d+\.\d+)\S*", output)
    if not release or _as_numbers(release[1]) <= _as_numbers(TRIED_RELEASES[-1]):
        return None
    tried = f"{', '.join(TRIED_RELEASES[:-1])} and {TRIED_RELEASES[-1]}"
    return (
        f"This is torchtitan {release[1]}, which is later than the releases that Shardsmith is known to read: {tried}."
    )


def _as_numbers(release: str) -> list[int]:
    return [int(part) for part in release.split(".")]


def _cause(output: str) -> str:
    """Pick the error out of a failed probe's output: the box that torchtitan's parser draws, or else the last line."""
    boxed_lines = re.findall(r"^│(.*)│$", output, re.MULTILINE)
    lines = boxed_lines or output.strip().splitlines()[-1:]
    words = " ".join(lines).replace("─", "").split()
    return " ".join(words)[:_MAX_CAUSE_CHARS]
