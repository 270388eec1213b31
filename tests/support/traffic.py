"""What ranks send each other, and when."""

from itertools import groupby

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardsmith.data.samples import open_samples
from shardsmith.model.block import Block
from shardsmith.parallel import collectives, gloo
from shardsmith.training.batches import BatchLoader
from shardsmith.training.job import Job
from shardsmith.training.ranks import joined
from shardsmith.training.trainer import RankTrainer
from support.accelerators import compile_without_kernels, take_kernels_of


def _trainer_and_batch(job, config, accelerator):
    (trainer := RankTrainer(config, accelerator)).model.initialize(0)
    return trainer, BatchLoader(open_samples(job.data, config, "train"), config, trainer.model.mesh, accelerator).load(
        0
    )


def bytes_gathered_for_a_block(payload):
    """With the job's FP8, and without."""
    job, gather, sizes = Job.model_validate(payload), gloo.AllGather.__call__, []
    gloo.AllGather.__call__ = lambda self, output_tensor, **more: (
        sizes.append(output_tensor.nbytes) or gather(self, output_tensor, **more)
    )
    found = []
    with joined("cpu") as accelerator:
        for config in (job.config, job.config.updated(train={"fp8": None})):
            trainer, _ = _trainer_and_batch(job, config, accelerator)
            next(module for module in trainer.model.stages.modules() if isinstance(module, Block)).unshard()
            found.append(sizes.pop())
    return found


class _Matmuls(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.mm.default or operation.namespace == "symm_mem":
            self.events.append(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


def order_in_a_block(request):
    """Of one forward and backward pass: matmuls, and the starts and ends of transfers. Repeats count once."""
    job, events = Job.model_validate(request["job"]), []
    if "card" in request:
        compile_without_kernels()
        take_kernels_of(request["card"], "cpu", job.config.train.precision)
    start, wait = collectives.Trade.__init__, collectives.Trade.wait
    collectives.Trade.__init__ = lambda *arguments: events.append("start") or start(*arguments)
    collectives.Trade.wait = lambda *arguments: events.append("wait") or wait(*arguments)
    with joined("cpu") as accelerator:
        trainer, batch = _trainer_and_batch(job, job.config, accelerator)
        (block,) = (module for module in trainer.model.stages.modules() if isinstance(module, Block))
        block.register_forward_pre_hook(lambda *_: events.append("["))
        block.register_forward_hook(lambda *_: events.append("]"))
        block.register_full_backward_pre_hook(lambda *_: events.append("["))
        block.register_full_backward_hook(lambda *_: events.append("]"))
        with _Matmuls(events):
            trainer.compute_gradients(batch)
    text = " ".join(event for event, _ in groupby(events))
    return [part.partition("]")[0].strip() for part in text.split("[")[1:]]
