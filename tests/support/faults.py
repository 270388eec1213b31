"""Imported by a fork server, this breaks the trials that a run folder's `faults.json` names by micro batch."""

import json
import os
import subprocess
import time
from pathlib import Path

import torch.distributed as dist

from shardsmith.training import worker
from shardsmith.training.trainer import RankTrainer

_train, _update = worker.train, RankTrainer.update


def _fault_and_folder(trial_dir, micro_batch):
    folder = next(path.parent for path in Path(trial_dir).parents if path.name == "tune")
    faults = json.loads((folder / "faults.json").read_text())
    return faults.get(str(micro_batch), faults.get("all")), folder


def train(payload):
    fault, folder = _fault_and_folder(payload["config"]["run"]["dir"], payload["config"]["layout"]["micro_batch"])
    helper = subprocess.Popen(["sleep", "600"])  # as a compile worker or a data loader would be
    with (folder / "pids").open("a") as pids:
        pids.write(f"{os.getpid()} {helper.pid} ")
    _train(payload)
    if fault == "crash" and os.environ["RANK"] == "1":
        raise RuntimeError("<script>document.title='owned'</script> after good steps")


def update(self, *arguments):
    fault, _ = _fault_and_folder(self.config.run.dir, self.config.layout.micro_batch)
    if fault == "hang" and self.step == 2 and dist.get_rank() == 1:
        time.sleep(600)
    if fault == "gradients":
        for shard in self.model.shards:
            shard.gradient.mul_(1.01)
    return _update(self, *arguments)


worker.train, RankTrainer.update = train, update
