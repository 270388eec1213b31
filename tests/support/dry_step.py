"""One rank's training loop on a fake device, with no peers: what it waits for, compiles, gathers and keeps."""

import pkgutil
from collections import Counter
from contextlib import contextmanager

import torch
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.model import transformer
from shardsmith.training import loop
from shardsmith.training.allowance import Allowance
from shardsmith.training.job import Job
from shardsmith.training.rehearsal import play_rank
from shardsmith.training.steps import Steps
from shardsmith.training.stopping import Stopping
from shardsmith.training.trainer import Trainer
from support.accelerators import compile_without_kernels, take_kernels_of
from support.fake_device import KIND, FakeAccelerator, Watch
from support.kept import kept_bytes


def _made_up(config, rank):
    """The values that the host reads: the experts' counts under even routing, and otherwise zeros."""
    layout, model = Layout.of(config), config.model
    tokens = layout.micro_batch * config.data.seq_len // layout.cp // (layout.tp // layout.expert_parts)
    chosen = (torch.arange(tokens * model.top_k) % max(1, model.experts)).view(tokens, -1)
    counts = chosen.flatten().bincount(minlength=model.experts)

    def sizes(chunk):
        by_rank = chunk.flatten().bincount(minlength=model.experts).view(layout.ep, -1)
        own = by_rank[rank // layout.expert_parts % layout.ep]
        return torch.cat([by_rank.sum(1), own.sum().expand(layout.ep), own * layout.ep, own.sum()[None] * layout.ep])

    def read(tensor):
        return torch.stack([sizes(chunk) for chunk in chosen.chunk(len(tensor))]) if layout.ep > 1 else counts.clone()

    return lambda tensor, caller: (
        read(tensor) if caller == "read_counts" else torch.zeros(tensor.shape, dtype=tensor.dtype)
    )


class _ExchangeWatch(Watch):
    """Notes how many matmuls run while each of the experts' exchanges of rows is under way."""

    def __init__(self, read):
        super().__init__(read)
        self.matmuls, self.hidden_by, self._under_way = 0, [], {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.name()
        if name.endswith("::wait_tensor") and args[0].untyped_storage() in self._under_way:
            self.hidden_by.append(self.matmuls - self._under_way.pop(args[0].untyped_storage()))
            return args[0]  # as the real one does; the fake one gives new memory
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        if name in ("aten::mm", "aten::addmm", "aten::_grouped_mm") or name.startswith("symm_mem::fused"):
            self.matmuls += 1
        elif name.endswith("::all_to_all_single") and result.is_floating_point() and result.dim() == 2:
            self._under_way[result.untyped_storage()] = self.matmuls
        return result


@contextmanager
def _on_fake_device(request, on_graph=lambda run: run):
    config, rank = Config.model_validate(request["config"]), request["rank"]
    accelerator, watch = FakeAccelerator(), _ExchangeWatch(_made_up(config, rank))
    take_kernels_of(request["card"], KIND, config.train.precision)
    compile_without_kernels(on_graph)
    if request.get("fault"):
        pkgutil.resolve_name(f"support.planted:{request['fault']}")()
    play_rank(rank, config.num_devices)
    with watch:
        yield config, accelerator, watch


def _before(owner, name, note):
    method = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: note(*args) or method(*args, **options))


class _Notes:
    """Of the newest step."""

    def __init__(self):
        self.counts, self.in_block, self.compiled, self.trainer = Counter(), False, set(), None
        self.gathers = {}  # by FSDP's unit, while under way: how many matmuls had run when it started
        self.shapes = set()

    def graph(self, run):
        def counted(*inputs):
            if self.in_block:
                self.counts["graphs"] += 1
                self.compiled.add(run)
            return run(*inputs)

        return counted

    def install(self, watch):
        forward = transformer.Block.forward

        def noted_forward(*arguments):
            self.counts["blocks"] += 1
            self.in_block = True
            try:
                return forward(*arguments)
            finally:
                self.in_block = False

        def begin(steps):
            self.trainer = steps._trainer
            self.counts.clear()
            watch.waits.clear()
            watch.hidden_by.clear()

        def note_operation(operation, results):
            self.counts["matmuls"] += operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
            self.shapes.update(tuple(result.shape) for result in results)

        def start_gather(unit, *_):
            if not unit.is_unsharded:
                self.gathers.setdefault(unit, self.counts["matmuls"])

        def use_gather(unit):
            if self.gathers.pop(unit, None) == self.counts["matmuls"]:  # nothing was computed while it travelled
                self.counts["late gathers of experts" if "local" in str(unit._module_fqn) else "late gathers"] += 1

        transformer.Block.forward, watch.on_operation = noted_forward, note_operation
        _before(Steps, "take", begin)
        _before(transformer, "Mask", lambda *_: self.counts.update(["masks"]))
        _before(FSDPParamGroup, "unshard", start_gather)
        _before(FSDPParamGroup, "wait_for_unshard", use_gather)


def dry_run(request):
    """Two steps. The figures are the second's, since the first compiles and fills caches."""
    notes = _Notes()
    with _on_fake_device(request, notes.graph) as (config, accelerator, watch):
        notes.install(watch)
        job = Job(config=config, trial_updates=2)
        loop.train(job, accelerator, Stopping(job), Allowance(config.run))
        found = {"waits": +watch.waits, "counts": +notes.counts, "compilations": len(notes.compiled)}
        found["exchanges hidden by"] = list(watch.hidden_by)
        return found | {"shapes": list(notes.shapes), "kept": kept_bytes(notes.trainer, lambda: watch.live_bytes)}


def kept_on_fake_device(request):
    """One forward pass alone, which is quick at any size."""
    with _on_fake_device(request) as (config, accelerator, watch):
        return kept_bytes(Trainer(config, accelerator), lambda: watch.live_bytes)
