"""One start of another trainer, as processes for us to run or as a line for the user's shell."""

import os
import shlex
import sys
from pathlib import Path
from typing import Literal, NamedTuple

from shardsmith.config.secrets import (
    MARK,
    Secrets,
    as_line,
    as_shell,
    as_word,
    is_secret,
    redact_shell,
    secret_settings,
    secrets_of,
    variable_for,
    with_marks,
    words_with_marks,
)
from shardsmith.config.settings import AnyConfig
from shardsmith.launch.programs import Program, rank_environments

_SPARE_STEPS = 60  # that a trial may use up on warm-up and on finding its loss scale
_WITH_LOCAL_RANK = 'exec "$0" "$1" "--local_rank=$LOCAL_RANK" "${@:2}"'  # as DeepSpeed's launcher passes it
# A trial's fp16 loss scale starts at 2 to this power. From the trainers' own 2^32, which is halved at each overflow, a
# trial would spend its first twenty steps on overflows.
TRIAL_SCALE_POWER = 12
DATA_INDICES = "data-indices"  # in a trial's folder: those that the trainer builds for its data
# What stops the usual services' own libraries from uploading, however a script has set them up.
NO_UPLOADS = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "OTEL_SDK_DISABLED": "true",
    "MEGATRON_OTEL_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Where those that cannot be switched off keep their records.
_RECORDS = ("MLFLOW_TRACKING_URI", "COMET_OFFLINE_DIRECTORY", "CLEARML_CACHE_DIR", "WANDB_DIR")


def trial_length(config: AnyConfig) -> int:
    """Return the number of steps that a trial's trainer is told to run. The trial ends once it has timed enough."""
    return config.tune.trial_steps + _SPARE_STEPS


def python_of(config: AnyConfig) -> str:
    """Return the trainer's Python: the one that is named, or the one that `backend.setup` puts on the path, or ours."""
    default = "python" if config.backend.setup else sys.executable
    return os.path.expanduser(config.backend.python or default)  # noqa: PTH111


def script_of(config: AnyConfig) -> Path:
    """Return the absolute path of the trainer's entry point."""
    return Path(config.backend.workdir, Path(config.backend.entrypoint or "").expanduser()).absolute()


def _setup_prefix(setup: str | None) -> list[str]:
    """Return words that run the words after them once the shell text `setup` has succeeded."""
    if not setup:
        return []
    # The word "setup" becomes the shell's $0, so that "$@" is just the words that follow.
    return ["bash", "-c", f'{setup}\n[ $? -eq 0 ] && exec "$@"', "setup"]


class Launch(NamedTuple):
    """The words and the environment that start another trainer once, and how its processes are to be started.

    A *starter* is the tool with which the trainer's users start one process for each device. `line` writes a command
    that uses it, for the user to run. `programs` is for Shardsmith's own launcher, and does the starter's work itself
    on one host. Without a starter, `words` is a whole command, with its program first.
    """

    words: list[str]  # with a starter, the script and its arguments
    env: dict[str, str]
    starter: Literal["torchrun", "deepspeed"] | None = None  # what would usually start a process per device
    tells_local_rank: bool = False  # each process is given --local_rank
    wrapper: Path | None = None  # a script of ours that runs the user's
    scratch: tuple[Path, ...] = ()  # folders to delete after it
    # Only for a launch without a starter. True runs the command on every host. False runs it once, and it must reach
    # any other hosts itself.
    is_on_each_host: bool = False

    def without_uploads(self, folder: Path) -> "Launch":
        """Return this launch with a trial's environment, in which logging services are off or write into `folder`."""
        records = dict.fromkeys(_RECORDS, str(folder))
        records["MLFLOW_TRACKING_URI"] = (folder / "mlruns").as_uri()
        return self._replace(env=self.env | NO_UPLOADS | records)

    def environment(self, config: AnyConfig) -> dict[str, str]:
        """Return the variables to add to ours for the trainer."""
        python = python_of(config)
        if os.sep not in python:
            python = sys.executable
        # A Python's folder holds the tools that came with it, such as torchrun and ninja.
        path_folders = dict.fromkeys([str(Path(python).parent), *os.get_exec_path()])
        # The files that we write for a trainer leave these out.
        secrets = {variable_for(key): value for key, value in secret_settings(config.backend.settings).items()}
        return {"PATH": os.pathsep.join(path_folders)} | secrets | config.backend.env | self.env

    def programs(self, config: AnyConfig) -> list[Program]:
        """Return the processes to start: on one host, one for each rank, and on several hosts, torchrun on each."""
        cluster = config.cluster
        env = {"PYTHONUNBUFFERED": "1"} | self.environment(config)
        prefix = _setup_prefix(config.backend.setup)
        if prefix:  # the user's setup may have switched a service on again
            prefix.append("env")
            prefix += [f"{name}={self.env[name]}" for name in (*NO_UPLOADS, *_RECORDS) if name in self.env]
        if self.starter is None:
            num_copies = cluster.nodes if self.is_on_each_host else 1
            return [Program(words=[*prefix, *self.words], env=env)] * num_copies

        python = python_of(config)
        script_words = [str(self.wrapper), *self.words] if self.wrapper else self.words
        if cluster.nodes > 1:
            torchrun = [python, "-m", "torch.distributed.run", f"--nproc_per_node={cluster.devices_per_node}"]
            if self.tells_local_rank:
                torchrun += ["--no-python", "bash", "-c", _WITH_LOCAL_RANK, python]
            return [Program(words=[*prefix, *torchrun, *script_words], env=env)] * cluster.nodes

        if self.starter == "torchrun" and config.num_devices > 1:  # as torchrun would
            env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")} | env
        script, *arguments = script_words
        programs = []
        for rank, rank_env in enumerate(rank_environments(config.num_devices)):
            words = [*prefix, python, script]
            if self.tells_local_rank:
                words.append(f"--local_rank={rank}")
            programs.append(Program(words=[*words, *arguments], env=env | rank_env))
        return programs

    def line(self, config: AnyConfig) -> str:
        """Return a line that starts the trainer from any folder, with or without a shell.

        Secrets are left to come from the environment.
        """
        backend = config.backend
        secrets = secrets_of(config)
        settings, setup_lines = self._settings_and_exports(config, secrets)
        if backend.setup:
            typed_setup = config._references.get(("backend.setup", backend.setup), backend.setup)
            setup_lines.append(as_shell(with_marks(redact_shell(typed_setup, backend.env), secrets)))
        words = [*self._starter_words(config), *words_with_marks(self.words, secrets)]
        # A pair of `MARK`s encloses the name of a variable, where a secret's value stood (`config/secrets.py`).
        if any(MARK in word for word in words):  # only a shell can fill those in
            words = ["bash", "-c", f"exec {as_line(words)}"]
        folder = str(Path(backend.workdir).absolute())
        return shlex.join(["env", "-C", folder, *settings, *_setup_prefix("\n".join(setup_lines)), *words])

    def _starter_words(self, config: AnyConfig) -> list[str]:
        """Return the words with which the user would start a process for each device."""
        if self.starter is None:
            return []
        cluster = config.cluster
        words = [python_of(config), "-m"]
        if self.starter == "torchrun":
            sizes = [f"--nnodes={cluster.nodes}", f"--nproc_per_node={cluster.devices_per_node}"]
            return [*words, "torch.distributed.run", *sizes]
        words.append("deepspeed.launcher.runner")
        if cluster.hostfile:
            words.append(f"--hostfile={cluster.hostfile}")
        if cluster.nodes > 1:
            words.append(f"--num_nodes={cluster.nodes}")
        words.append(f"--num_gpus={cluster.devices_per_node}")
        if not self.tells_local_rank:
            words.append("--no_local_rank")
        return words

    def _settings_and_exports(self, config: AnyConfig, secrets: Secrets) -> tuple[list[str], list[str]]:
        """Return the line's variables: `NAME=value` words for `env`, and `export` lines for those that refer to others.

        A variable that is itself a secret is left out, for the trainer to inherit.
        """
        env = self.environment(config) if self.env.get("DS_ACCELERATOR") else config.backend.env | self.env
        settings = []
        exports = []
        for name, value in env.items():
            with_references = config._references.get((f"backend.env.{name}", value))
            if with_references is None and is_secret(name, value):
                continue
            marked = with_marks(with_references or value, secrets)
            if MARK in marked:
                exports.append(f"export {name}={as_word(marked)}")
            else:
                settings.append(f"{name}={value}")
        return settings, exports
