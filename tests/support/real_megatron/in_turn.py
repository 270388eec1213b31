"""Trains on two CPU ranks with each list of flags in the JSON on stdin, and prints whether each run ended well.

The ranks are forks, since importing Megatron takes far longer than these runs. The output of run N is in `run-N.log`.
"""

import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import torch.multiprocessing
from without_gpu import import_megatron

from shardsmith.launch.programs import rank_environments

import_megatron()

from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer  # noqa: E402

FORKING = multiprocessing.get_context("fork")
# Megatron's writer of checkpoints would spawn processes that import it all again.
multiprocessing.get_context = torch.multiprocessing.get_context = lambda *_: FORKING
SCRIPT = str(Path(__file__).with_name("pretrain_gpt.py"))
_state_dict = DistributedOptimizer.state_dict


def state_dict_with_a_step(self):
    """Without Transformer Engine's Adam, Megatron cannot describe an optimizer that has not stepped, to load into."""
    if not self.optimizer.state:
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[weight] = {"step": torch.tensor(0.0), **moments}
    return _state_dict(self)


DistributedOptimizer.state_dict = state_dict_with_a_step


def run_rank(flags, env, log):
    os.environ.update(env, CUDA_DEVICE_MAX_CONNECTIONS="1")
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = [SCRIPT, *flags]
    runpy.run_path(SCRIPT, run_name="__main__")


def ends_well(flags, log):
    ranks = [FORKING.Process(target=run_rank, args=(flags, env, log)) for env in rank_environments(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    return all(rank.exitcode == 0 for rank in ranks)


print(json.dumps([ends_well(flags, f"run-{number}.log") for number, flags in enumerate(json.load(sys.stdin))]))
