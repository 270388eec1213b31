"""Functions that tests run on ranks."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from shardsmith.config.learning_rate import learning_rate
from shardsmith.data.samples import open_samples
from shardsmith.data.targets import Sample
from shardsmith.parallel.context import local_positions
from shardsmith.parallel.shards import named_views
from shardsmith.plugin_loading import load_plugins
from shardsmith.training import moments, worker
from shardsmith.training.batches import BatchLoader
from shardsmith.training.job import Job
from shardsmith.training.ranks import joined
from shardsmith.training.trainer import RankTrainer
from support import planted
from support.accelerators import compile_without_kernels, take_kernels_of


def _copies(trainer, tensors):
    views = named_views(trainer.model.shards, tensors)
    return [((r.name, r.shape, r.offset, r.size), tensor.cpu().clone(), owned) for r, tensor, owned in views]


def record_training(request):
    """Saves this rank's pieces of the first gradients and of the last weights."""
    load_plugins(request["job"]["config"]["run"]["plugins"])
    job = Job.model_validate(request["job"])
    config, record = job.config, {"losses": [], "grad_norms": [], "skips": []}
    if request.get("traces_only") or "card" in request:
        compile_without_kernels()
    if "card" in request:
        take_kernels_of(request["card"], "cpu", config.train.precision)
    if "portion" in request:  # so that a small model is updated in many
        moments.portion_elements = lambda *_: request["portion"]
    if "fault" in request:
        getattr(planted, request["fault"])()
    with joined(config.cluster.device) as accelerator:
        trainer = RankTrainer(config, accelerator)
        trainer.model.initialize(config.train.seed)
        shards = trainer.model.shards
        training, validation = (
            BatchLoader(open_samples(job.data, config, part), config, trainer.model.mesh, accelerator)
            for part in ("train", "validation")
        )
        for step in range(1, config.train.steps + 1):
            loss = trainer.compute_gradients(training.load(trainer.consumed_samples))
            if step == 1:
                record["gradients"] = _copies(trainer, [shard.gradient / trainer.loss_scale.value for shard in shards])
            if request.get("poison") == [step, dist.get_rank()]:
                next(shard for shard in shards if shard.pieces[0].owned).gradient.fill_(torch.inf)
            outcome = trainer.read_outcome(trainer.update(loss, learning_rate(config, step)))
            record["losses"].append(outcome.loss)
            record["grad_norms"].append(outcome.grad_norm)
            record.setdefault("experts", outcome.further)
            record["skips"].append(outcome.skip_reason)
            if step in (2, config.train.steps):  # one in the middle must not disturb the steps after it
                record["val_loss"] = trainer.validate(validation)
        record["weights"] = _copies(trainer, [shard.weights for shard in shards])
        record["states"] = [((r.name, r.shape, r.offset, r.size), x.cpu(), own) for r, x, own in trainer.model.states]
        record["moments"] = [
            ((r.name, r.shape, r.offset, r.size), tensor.cpu().float(), owned)
            for r, tensor, owned in trainer.tensors()
            if not r.name.startswith("weights/")
        ]
        record["scalars"] = trainer.scalars()
        torch.save(record, f"{request['folder']}/{dist.get_rank()}.pt")


def step_without_waiting(payload):
    """Fails if anything inside a step makes the host wait for a CUDA device."""
    job = Job.model_validate(payload)
    with joined("cuda") as accelerator:
        trainer, cuda = RankTrainer(job.config, accelerator), torch.get_device_module("cuda")
        trainer.model.initialize(0)
        loader = BatchLoader(open_samples(job.data, job.config, "train"), job.config, trainer.model.mesh, accelerator)
        for mode in ("default", "error"):  # the first step compiles
            cuda.set_sync_debug_mode(mode)
            totals = trainer.update(trainer.compute_gradients(loader.load(0)), 1e-3)
            cuda.set_sync_debug_mode("default")
        return trainer.read_outcome(totals).loss


def die(how):
    """Rank 1 fails. Rank 0 notices, in a collective; rank 2 never would."""
    with joined("cpu"):
        print("pid", os.getpid(), flush=True)
        dist.barrier()
        if dist.get_rank() == 1:
            if how == "raise":
                raise ZeroDivisionError("the real cause")
            if how == "exit":
                os._exit(3)
            os.kill(os.getpid(), signal.SIGKILL)
        if dist.get_rank() == 2:
            time.sleep(600)
        dist.all_reduce(torch.ones(1))


def moved_positions(payload):
    """Where the logits change when token 2 does, in samples whose first document ends at position 9."""
    config = Job.model_validate(payload).config
    with joined("cpu") as accelerator:
        trainer, logits = RankTrainer(config, accelerator), []
        trainer.model.initialize(0)
        mesh, row = trainer.model.mesh, np.arange(config.data.seq_len + 1)
        row[9] = config.data.eod_id
        for row[2] in (2, 77):
            samples = SimpleNamespace(read=lambda _: Sample(row))
            batch = BatchLoader(samples, config, mesh, accelerator).load(0).micro_batches[0]
            with torch.no_grad():
                logits.append(trainer.model.stages[0].model(None, replace(batch, labels=None)))
        moved = (logits[0] != logits[1]).any(2).any(0).numpy()
        return local_positions(trainer.model.shape, mesh.layout, mesh.cp_rank)[moved].tolist()


def train_with_a_fault(request):
    """Rank 1 does `fault` as it loads the batch after each of `steps`, at most `times` times in all."""
    load, count = BatchLoader.load, Path(request["job"]["config"]["run"]["dir"], "faults")

    def faulty_load(self, first_sample, *arguments, **options):
        is_due = dist.get_rank() == 1 and first_sample // self.rampup.batch_at(0) in request["steps"]
        if is_due and len(done := count.read_text() if count.exists() else "") < request["times"]:
            count.write_text(done + "x")
            time.sleep(0.5)  # for the save in flight
            time.sleep(request["seconds"]) if request["seconds"] else 1 / 0
        return load(self, first_sample, *arguments, **options)

    BatchLoader.load = faulty_load
    return worker.train(request["job"])
