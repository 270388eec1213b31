"""One start of another trainer, as processes for us to run or as a line for the user's shell."""

import os
import shlex
import sys
from pathlib import Path
from typing import Literal, NamedTuple

from shardsmith.config.secrets import (
    MARK,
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
TRIAL_SCALE_POWER = 12  # from upstream's 2^32, a trial would spend its first twenty steps on overflows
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
    return config.tune.trial_steps + _SPARE_STEPS


def python_of(config: AnyConfig) -> str:
    return os.path.expanduser(config.backend.python or ("python" if config.backend.setup else sys.executable))  # noqa: PTH111


def script_of(config: AnyConfig) -> Path:
    return Path(config.backend.workdir, Path(config.backend.entrypoint or "").expanduser()).absolute()


def _after(setup: str | None) -> list[str]:
    """Words that run the ones after them once `setup` has succeeded."""
    return ["bash", "-c", f'{setup}\n[ $? -eq 0 ] && exec "$@"', "setup"] if setup else []


class Launch(NamedTuple):
    words: list[str]  # with a starter, the script and its arguments
    env: dict[str, str]
    starter: Literal["torchrun", "deepspeed"] | None = None  # what would usually start a process per device
    tells_local_rank: bool = False
    wrapper: Path | None = None  # a script of ours that runs the user's
    scratch: tuple[Path, ...] = ()  # folders to delete after it
    is_on_each_host: bool = False  # without a starter; or else it runs once, and reaches the others itself

    def without_uploads(self, folder: Path) -> "Launch":
        """With the environment of a trial in `folder`."""
        records = dict.fromkeys(_RECORDS, str(folder))
        records["MLFLOW_TRACKING_URI"] = (folder / "mlruns").as_uri()
        return self._replace(env=self.env | NO_UPLOADS | records)

    def environment(self, config: AnyConfig) -> dict[str, str]:
        """Our Python's folder holds the tools that came with it, such as torchrun and ninja."""
        tools = str(Path(python_of(config)).parent) if os.sep in python_of(config) else str(Path(sys.executable).parent)
        folders = dict.fromkeys([tools, *os.get_exec_path()])
        # The files that we write for a trainer leave these out.
        moved = {variable_for(key): value for key, value in secret_settings(config.backend.settings).items()}
        return {"PATH": os.pathsep.join(folders)} | moved | config.backend.env | self.env

    def programs(self, config: AnyConfig) -> list[Program]:
        """On one host, one for each rank. On several, torchrun on each."""
        env, shell = {"PYTHONUNBUFFERED": "1"} | self.environment(config), _after(config.backend.setup)
        if shell:  # the user's setup may have switched a service on again
            shell += ["env", *(f"{name}={self.env[name]}" for name in (*NO_UPLOADS, *_RECORDS) if name in self.env)]
        python, cluster, own = python_of(config), config.cluster, [*map(str, filter(None, [self.wrapper])), *self.words]
        if self.starter is None:
            return [Program([*shell, *self.words], env)] * (cluster.nodes if self.is_on_each_host else 1)
        if cluster.nodes > 1:
            script = ["--no-python", "bash", "-c", _WITH_LOCAL_RANK, python] * self.tells_local_rank
            torchrun = [python, "-m", "torch.distributed.run", f"--nproc_per_node={cluster.devices_per_node}"]
            return [Program([*shell, *torchrun, *script, *own], env)] * cluster.nodes
        if self.starter == "torchrun" and config.num_devices > 1:
            env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")} | env
        programs = []
        for rank, place in enumerate(rank_environments(config.num_devices)):
            words = [python, own[0], *[f"--local_rank={rank}"] * self.tells_local_rank, *own[1:]]
            programs.append(Program([*shell, *words], env | place))
        return programs

    def line(self, config: AnyConfig) -> str:
        """It runs from any folder, with or without a shell. Secrets are left to come from the environment."""
        backend, nodes, count = config.backend, config.cluster.nodes, config.cluster.devices_per_node
        starters = {
            None: [],
            "torchrun": ["torch.distributed.run", f"--nnodes={nodes}", f"--nproc_per_node={count}"],
            "deepspeed": [
                "deepspeed.launcher.runner",
                *[f"--hostfile={config.cluster.hostfile}"] * bool(config.cluster.hostfile),
                *[f"--num_nodes={nodes}"] * (nodes > 1),
                f"--num_gpus={count}",
                *["--no_local_rank"] * (not self.tells_local_rank),
            ],
        }
        start = [python_of(config), "-m", *starters[self.starter]] if self.starter else []
        references, setup = config._references, backend.setup or ""
        env = self.environment(config) if self.env.get("DS_ACCELERATOR") else backend.env | self.env
        secrets = secrets_of(config)
        settings, lines = [], []
        for name, value in env.items():
            marked = references.get((f"backend.env.{name}", value))
            if marked is None and is_secret(name, value):
                continue
            marked = with_marks(marked or value, secrets)
            if MARK in marked:
                lines.append(f"export {name}={as_word(marked)}")
            else:
                settings.append(f"{name}={value}")
        if setup:
            shell = redact_shell(references.get(("backend.setup", setup), setup), backend.env)
            lines.append(as_shell(with_marks(shell, secrets)))
        words = [*start, *words_with_marks(self.words, secrets)]
        if any(MARK in word for word in words):
            words = ["bash", "-c", f"exec {as_line(words)}"]
        folder = str(Path(backend.workdir).absolute())
        return shlex.join(["env", "-C", folder, *settings, *_after("\n".join(lines)), *words])
