"""Two hosts on this machine, each in a network namespace, joined by a throttled link. It needs sshd, tc and root."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent


def add_link_options(parser):
    parser.add_argument("--rate", default="400mbit", help="of the link, each way, as tc spells it")
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--hosts", type=json.loads, help=argparse.SUPPRESS)


def run_again_on_login_node(rate, ranks_per_host):
    """Start the hosts, and run this script again where it can reach them, with their settings as `--hosts`."""
    sys.path.append(str(HERE.parent / "tests"))
    from support.clusters import ssh_cluster

    paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, ssh_cluster(Path(folder)) as cluster:
        hosts = json.dumps(cluster.settings(Path(folder), "host1", "host2", slots=ranks_per_host))
        with cluster.throttled("host2", rate):
            again = sys.executable, Path(sys.argv[0]).resolve(), *sys.argv[1:], "--hosts", hosts
            print(cluster.run(*again, cwd=folder, env=env), end="")


class TimedSteps:
    """On a rank: a trainer that takes the same step again and again, and learns nothing from it."""

    def __init__(self, config, accelerator):
        from shardsmith.data.samples import open_samples
        from shardsmith.training.batches import BatchLoader
        from shardsmith.training.trainer import RankTrainer

        self._trainer = RankTrainer(config, accelerator)
        self._trainer.model.initialize(0)
        samples = open_samples([], config, "train")
        self._batch = BatchLoader(samples, config, self._trainer.model.mesh, accelerator).load(0)

    def take(self):
        """Return the step's seconds."""
        import torch.distributed as dist

        dist.barrier()
        started = time.perf_counter()
        loss = self._trainer.compute_gradients(self._batch)
        self._trainer.read_outcome(self._trainer.update(loss, 0))
        return time.perf_counter() - started
