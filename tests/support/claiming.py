"""What a rank sets up around its device and its process groups. These change the process, so they are for forks."""

import os
import time
from types import SimpleNamespace

import psutil
import torch
import torch.distributed as dist

from shardsmith.devices import accelerator, cpu, vendors
from shardsmith.devices.kernels import KERNELS
from shardsmith.training import allowance, worker
from shardsmith.training.job import Job
from shardsmith.training.metrics import MetricsWriter
from shardsmith.training.ranks import joined
from shardsmith.training.stopping import Stopping
from support.accelerators import take_kernels_of


def claim_a_made_up_gpu(request):
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update(request.get("env", {}))
    driver = SimpleNamespace(device_count=lambda: request.get("visible", 8))
    driver.get_device_capability = lambda _: tuple(request.get("capability", (9, 0)))
    vendors._are_nvlinked = lambda _: request.get("linked", True)
    driver.get_device_properties = lambda _: SimpleNamespace(gcnArchName=request.get("architecture", "gfx942:xnack-"))
    driver.get_device_name, torch.version.cuda = lambda _: "made-up GPU", request.get("cuda", "13.0")
    torch.get_device_module, torch.accelerator.set_device_index = lambda _: driver, lambda _: None
    torch.version.hip, cpu.num_cores, accelerator.find_spec = request.get("hip"), lambda: 48, lambda _: "Triton"
    device = (claimed := accelerator.claim("cuda", local_rank=5, local_ranks=8)).device
    claimed.check_fp8(request.get("fp8"))
    found = {"device": str(device), "threads": torch.get_num_threads(), "flex": KERNELS["cuda"].flex_attention}
    found |= {"fp8": sorted(KERNELS["cuda"].fp8_recipes), "linked": KERNELS["cuda"].linked_devices}
    return found | {"grouped": bool(KERNELS["cuda"].grouped_matmul), "allocator": os.getenv("PYTORCH_ALLOC_CONF")}


def groups_after_training(payload):
    """As an accelerator. Each group's size and timeout, and the rank's sockets once it has saved."""
    job, found, write = Job.model_validate(payload), {}, MetricsWriter.write
    take_kernels_of("h100", "cpu", "fp32")

    def look(*arguments):
        backends = [group._get_backend(torch.device("cpu")) for group in dist.distributed_c10d._world.pg_map]
        found["groups"] = [(backend.size(), backend.options._timeout.total_seconds()) for backend in backends]
        found["sockets"] = len(psutil.Process().net_connections())
        write(*arguments)

    MetricsWriter.write = look
    worker.train(job.model_dump(mode="json"))
    return found


def wait_for_a_slow_rank(payload):
    """The timeout starts below the wait, and a slow step has to raise it."""
    allowance._MARGIN_SECONDS = 0
    limits = allowance.Allowance(Job.model_validate(payload).config.run)
    with joined("cpu", limits.timeout):
        group = dist.new_group()
        for step in (1, 2, 3):
            limits.for_step(step)
            time.sleep(0.6 * (step == 2))
        time.sleep(3 * dist.get_rank())
        dist.all_reduce(total := torch.ones(1), group=group)
        return total.item()


def train_with_slow_bookkeeping(payload):
    """Rank 1 alone is slow to vote, and rank 0 to write."""
    vote, write = Stopping.vote, MetricsWriter.write
    Stopping.vote = lambda *arguments: time.sleep(0.4 * dist.get_rank()) or vote(*arguments)
    MetricsWriter.write = lambda *arguments: time.sleep(0.2 * (dist.get_rank() == 0)) or write(*arguments)
    worker.train(payload)
