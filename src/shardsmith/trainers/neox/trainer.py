"""GPT-NeoX. Its own launcher, deepy.py, turns the file into what the ranks read."""

import hashlib
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from shardsmith.architecture.holds import Hold
from shardsmith.architecture.rules import Violation, Workload
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.config.validation import with_shape
from shardsmith.files import write_atomically
from shardsmith.launch import slurm
from shardsmith.launch.network import free_port
from shardsmith.trainers.common.fidelity import check_model, with_any_vocabulary
from shardsmith.trainers.common.holding import Checkpoint, job_path
from shardsmith.trainers.common.launch import DATA_INDICES, Launch, python_of, script_of, trial_length
from shardsmith.trainers.common.offloading import Offloads
from shardsmith.trainers.common.rules import ON_DEEPSPEED, MegatronLike
from shardsmith.trainers.common.trainer import Dialect, Trainer, without
from shardsmith.trainers.common.writing import json_text, yaml_text
from shardsmith.trainers.deepspeed.dialect import DEEPSPEED_JSON
from shardsmith.trainers.deepspeed.trainer import OPTIMAL_JSON, for_trials, swap_folders
from shardsmith.trainers.neox import holding
from shardsmith.trainers.neox.dialect import NEOX_FILES
from shardsmith.trainers.neox.reading import keys_of, read_model

_NOT_IN_TRIALS = re.compile(
    r"""save | load | finetune | iteration | checkpoint_factor | save_interval | extra_save_iters
    | keep_last_n_checkpoints
    | s3_.* | tensorboard_dir | log_dir | .*comet.* | exit_interval | train_epochs | profile.*
    | memory_profiling.*
    | hostfile | launcher | deepspeed_(slurm|mpi) | include | exclude | num_nodes | global_num_gpus | master_addr""",
    re.VERBOSE,
)
_DATA_PREFIXES = re.compile(r"data_path|(pos_)?(train|valid|test)_data_paths")


def _with_linked_data(config: AnyConfig, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """NeoX writes its index maps beside a dataset, so a trial reads each through links in `folder`."""
    is_on_each_node = settings.get("use_shared_fs") is False  # so it may not be on this one
    endings = [".bin", ".idx"]
    if model := settings.get("precompute_model_name"):
        endings += [f"_{model}.bin", f"_{model}.idx"]

    def linked(prefix: str) -> str:
        source = job_path(config, prefix).absolute()
        if not is_on_each_node and not Path(f"{source}.idx").exists():
            return prefix  # for NeoX's error to name
        link = folder / hashlib.sha256(bytes(source)).hexdigest()[:12]
        folder.mkdir(parents=True, exist_ok=True)
        for ending in endings:
            Path(f"{link}{ending}").unlink(missing_ok=True)
            Path(f"{link}{ending}").symlink_to(f"{source}{ending}")
        return str(link)

    changes: dict[str, Any] = {"use_shared_fs": True} if is_on_each_node else {}
    for name, value in settings.items():
        if value and _DATA_PREFIXES.fullmatch(name):
            changes[name] = linked(value) if isinstance(value, str) else [linked(prefix) for prefix in value]
    return settings | changes


def deepy_of(config: AnyConfig) -> Path:
    return script_of(config).with_name("deepy.py")


def _on_several_nodes(config: AnyConfig, folder: Path) -> dict[str, Any]:
    """deepy.py runs on the first, and reaches the others by itself."""
    cluster, given = config.cluster, config.backend.settings
    sizes = {"num_nodes": cluster.nodes, "num_gpus": cluster.devices_per_node}
    if cluster.launcher == "ssh":
        return sizes | {"hostfile": cluster.hostfile, "launcher": given.get("launcher", "pdsh")}
    names = slurm.host_names(nodes) if (nodes := os.environ.get("SLURM_JOB_NODELIST")) else []
    write_atomically(folder / "hostfile", "".join(f"{name} slots={cluster.devices_per_node}\n" for name in names))
    return sizes | {"hostfile": str(folder / "hostfile"), "launcher": "slurm", "deepspeed_slurm": True}


class NeoX(MegatronLike):
    kind, name, traits = "neox", "GPT-NeoX", "deepspeed"
    has_mock_data, honours = False, ("run.stop_every",)
    offered = without(ON_DEEPSPEED, "offload", "expert_tp") | {"cp": [1], "ep": [1], "recompute": ["none", "full"]}

    def variant(self, config: AnyConfig, dialect: Dialect | None = None) -> Trainer:
        layers, narrowed = str(NEOX_FILES.given(config)[1].get("attention_config")), NeoX()
        if "mamba" in layers or "rwkv" in layers:
            narrowed.offered = self.offered | {"zero": [0, 1, 2]} | ({"tp": [1]} if "rwkv" in layers else {})
        narrowed.offloads = Offloads(config)
        return narrowed

    def violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        yield from super().violations(layout, work)
        if work.shape.experts and layout.zero >= 2:
            yield Violation("zero", f"{self.name}'s experts need zero 0 or 1")

    def ties(self, config: AnyConfig) -> Iterator[Hold]:
        return holding.ties_of(with_shape(config), NEOX_FILES.given(config)[1])

    def find_checkpoint(self, config: AnyConfig) -> Checkpoint | None:
        return holding.find_checkpoint(config, NEOX_FILES.given(config)[1])

    def checkpoint_of(self, config: AnyConfig, layout: Layout) -> Checkpoint:
        return holding.checkpoint_of(layout.settings())

    def check_can_start(self, config: AnyConfig) -> None:
        super().check_can_start(config)
        if not deepy_of(config).is_file():
            raise config.blame("backend.entrypoint", "has no deepy.py beside it. Name NeoX's train.py.")
        config = with_any_vocabulary(with_shape(config))
        settings = NEOX_FILES.settings(config, None)
        check_model(
            config, self.name, partial(read_model, keys_of(settings, dict.fromkeys(settings, "backend.settings")))
        )

    def launch(self, config: AnyConfig, layout: Layout, folder: Path, is_trial: bool) -> Launch:
        settings = NEOX_FILES.settings(config, layout)
        scratch = swap_folders(config, settings, folder) if is_trial else ()
        if is_trial:
            steps = trial_length(config)
            settings = _with_linked_data(config, for_trials(settings, folder), folder / DATA_INDICES)
            settings = {name: value for name, value in settings.items() if not _NOT_IN_TRIALS.fullmatch(name)}
            settings |= {"train_iters": steps, "log_interval": 1, "eval_interval": steps + 1}
            settings["use_wandb"] = False  # left out, it means yes wherever there is a key
            settings |= {"num_gpus": config.cluster.devices_per_node, "master_port": free_port()}
        if config.cluster.nodes > 1 and config.cluster.launcher != "local":
            settings |= _on_several_nodes(config, folder)
        return self._start(config, settings, folder)._replace(scratch=scratch)

    def _start(self, config: AnyConfig, settings: dict[str, Any], folder: Path) -> Launch:
        write_atomically(path := folder / "neox.yml", yaml_text(settings))
        script = script_of(config).with_name("train.py") if script_of(config) == deepy_of(config) else script_of(config)
        return Launch([python_of(config), str(deepy_of(config)), str(script), str(path), *config.backend.args], {})

    def write_optimal(self, best: AnyConfig, layout: Layout, folder: Path) -> Launch | None:
        if not best._imported or not best._imported.results_dir:  # which its `autotuning` block gives
            return None
        write_atomically(folder / OPTIMAL_JSON, json_text(DEEPSPEED_JSON.settings(best, layout)))
        if best.cluster.launcher == "slurm":  # a later allocation has other hosts, so the job's own keys name them
            return self._start(best, NEOX_FILES.settings(best, layout), folder)
        return self.launch(best, layout, folder, is_trial=False)
