"""The ranks of the paired benchmark: Shardsmith, torchtitan, and transformers under DeepSpeed, under FSDP2 or in a
plain loop.

All are timed alike (the slowest rank, data loading included) and have their memory measured alike. The
allocator tuning that Shardsmith gives itself on the CPU goes to the peers too, through `claim`.
"""

import gc
import math
import os
import statistics
import time
from collections import Counter
from contextlib import contextmanager

import torch
import torch.distributed as dist
from resident import growth_bytes, return_freed_memory_at_once
from titan_peer import titan_trainer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Model, LlamaModel, MixtralModel  # noqa: F401
from widening import widen_matmuls

import shardsmith.training.worker  # noqa: F401 (like those models: imported once, before the ranks fork)
from shardsmith.config.settings import Config
from shardsmith.data.samples import open_samples
from shardsmith.devices.accelerator import DTYPES, claim
from shardsmith.devices.cpu import multiplies_natively
from shardsmith.devices.kernels import KERNELS
from shardsmith.devices.tensor_meter import TensorMeter
from shardsmith.huggingface.writing import config_json
from shardsmith.training.batches import BatchLoader
from shardsmith.training.ranks import joined
from shardsmith.training.timing import matmul_flops
from shardsmith.training.trainer import RankTrainer


def blocks_of(model):
    return [module for module in model.modules() if type(module).__name__ in model._no_split_modules]


def transformers_model(config, setting, compiles_parts=True):
    settings = config_json(config) | {"use_cache": False, "bos_token_id": None, "eos_token_id": None}
    kernels = {"attn_implementation": setting["attention"]}
    if settings["model_type"] == "gpt2":
        settings["activation_function"] = "gelu_pytorch_tanh"  # its default spells the same function in seven steps
    if config.model.experts:
        settings["output_router_logits"] = True  # for the balancing loss, which Shardsmith computes too
        kernels["experts_implementation"] = setting["experts"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), **kernels).train()
    if setting["compile"] and compiles_parts:  # as torchtitan does, so that sharding's hooks stay outside
        for block in blocks_of(model):
            block.compile()
            if setting.get("experts") == "eager":  # a loop whose sizes follow the data would compile at every step
                block.mlp.experts.forward = torch.compiler.disable(block.mlp.experts.forward)
        model.loss_function = torch.compile(model.loss_function)
    return model


def token_batches(config, step, device, with_next=False):
    """This rank's micro batches, of the very samples that Shardsmith reads. transformers makes its own labels."""
    samples, share = open_samples([], config, "train"), config.train.global_batch // config.layout.dp
    first = step * config.train.global_batch + dist.get_rank() // config.layout.tp * share
    tokens = torch.stack([torch.from_numpy(samples[first + index]) for index in range(share)])
    return (tokens if with_next else tokens[:, :-1].contiguous()).to(device).split(config.layout.micro_batch)


def shardsmith_stepper(config, accelerator, _):
    trainer = RankTrainer(config, accelerator)
    trainer.model.initialize(config.train.seed)
    loader = BatchLoader(open_samples([], config, "train"), config, trainer.model.mesh, accelerator)

    def step(_):
        loss = trainer.compute_gradients(loader.load(trainer.consumed_samples))
        return trainer.read_outcome(trainer.update(loss, config.optimizer.lr)).loss

    return step


def deepspeed_stepper(config, accelerator, setting):
    import deepspeed

    model = transformers_model(config, setting)
    settings = {
        "train_batch_size": config.train.global_batch,
        "train_micro_batch_size_per_gpu": config.layout.micro_batch,
        "gradient_clipping": config.train.clip_grad,
        "bf16": {"enabled": config.train.precision == "bf16"},
        # The default buckets of 5e8 elements would charge this model for 2 GiB that it never touches.
        "zero_optimization": {"stage": config.layout.zero, "reduce_bucket_size": 2**22, "allgather_bucket_size": 2**23},
        "steps_per_print": 10**9,
    }
    optimizer = torch.optim.AdamW(model.parameters(), config.optimizer.lr, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)

    def step(number):
        for tokens in token_batches(config, number, accelerator.device):
            loss = engine(input_ids=tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()
        return loss.item()

    return step


def fsdp2_stepper(config, accelerator, setting):
    """As PyTorch's documentation has it: each block and the root, with 16-bit compute over fp32 shards."""
    model, zero = transformers_model(config, setting).to(accelerator.device), config.layout.zero
    mesh = init_device_mesh(accelerator.kind, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=DTYPES[config.train.precision])  # it sums gradients in that type too
    for block in blocks_of(model):
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=zero == 3)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), config.optimizer.lr, fused=True)

    def step(number):
        batches = token_batches(config, number, accelerator.device)
        for count, tokens in enumerate(batches, 1):
            model.set_requires_gradient_sync(count == len(batches) or zero >= 2)
            model.set_reshard_after_backward(count == len(batches) or zero == 3)
            loss = model(input_ids=tokens, labels=tokens).loss
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.clip_grad, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def plain_stepper(config, accelerator, setting):
    """One device: autocast over fp32 weights, as transformers' own Trainer does it, with the whole model compiled."""
    with accelerator.device:
        model = transformers_model(config, setting, compiles_parts=False)
    optimizer = torch.optim.AdamW(model.parameters(), config.optimizer.lr, fused=True)
    forward = torch.compile(model, disable=not setting["compile"])

    def step(number):
        batches = token_batches(config, number, accelerator.device)
        for tokens in batches:
            with torch.autocast(accelerator.kind, DTYPES[config.train.precision]):
                loss = forward(input_ids=tokens, labels=tokens).loss
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def torchtitan_stepper(config, _, setting):
    trainer = titan_trainer(config, setting)

    def step(number):
        batches = token_batches(config, number, "cpu", with_next=True)  # it uploads them itself
        trainer.train_step(({"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()) for tokens in batches)
        return trainer.loss.item()

    return step


STEPPERS = {
    "shardsmith": shardsmith_stepper,
    "deepspeed": deepspeed_stepper,
    "fsdp2": fsdp2_stepper,
    "torchtitan": torchtitan_stepper,
    "plain": plain_stepper,
}
WARMUP_STEPS = 2  # a peer's optimizer state exists only from the second
PROFILED_STEPS = 5


class Runner:
    """A side that is built and warm."""

    def __init__(self, side, accelerator):
        self._accelerator, self._number = accelerator, 0
        self._step = STEPPERS[side["trainer"]](Config.model_validate(side["config"]), accelerator, side["setting"])
        for _ in range(WARMUP_STEPS):
            self.timed_step()
        gc.collect()
        gc.freeze()  # or each side's collections would pay for the objects of the others

    def timed_step(self):
        """The slowest rank's seconds."""
        dist.barrier()
        started = time.perf_counter()
        loss = self._step(self._number)
        self._accelerator.synchronize()
        seconds = torch.tensor(time.perf_counter() - started, device=self._accelerator.device)
        assert math.isfinite(loss)
        self._number += 1
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    def turn(self, seconds):
        timings = [self.timed_step()]
        while sum(timings) < seconds:
            timings.append(self.timed_step())
        return statistics.median(timings)


def fp8_recipes(kind):
    claim(kind)
    return KERNELS[kind].fp8_recipes


@contextmanager
def _joined_for(side):
    config = Config.model_validate(side["config"])
    dtype = DTYPES[config.train.precision]
    os.environ.update(LOCAL_SIZE=os.environ["WORLD_SIZE"])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(os.getppid() % 50000 + 10000))  # names its shared memory
    torch._dynamo.config.automatic_dynamic_shapes = False  # sides with other micro batches share their code
    torch._dynamo.config.recompile_limit = 64
    with joined(config.cluster.device) as accelerator:
        if accelerator.kind == "cpu" and not multiplies_natively(dtype):
            widen_matmuls(dtype)
        yield accelerator, dtype


def measure(request):
    """Return each side's seconds per step in each round, the matmul limit in each, and an accelerator's peak memory.

    Every other round goes backwards.
    """
    with _joined_for(request["sides"][0]) as (accelerator, dtype):
        runners, limits = {Runner(side, accelerator): [] for side in request["sides"]}, []
        peak_bytes = accelerator.memory().peak_bytes
        for number in range(request["rounds"]):
            for runner in list(runners)[:: -1 if number % 2 else 1]:
                runners[runner].append(runner.turn(request["seconds"]))
            limits.append(matmul_flops(accelerator, dtype))
        return {"seconds": list(runners.values()), "limits": limits, "peak_bytes": peak_bytes}


def cpu_peak_bytes(side):
    """Return the tensors that a side holds between steps, plus all the memory that a step takes on top of them."""
    with _joined_for(side) as (accelerator, _):
        return_freed_memory_at_once()
        with TensorMeter() as meter:
            runner = Runner(side, accelerator)
        return meter.live_bytes + growth_bytes(runner.timed_step)


def profile(request):
    """Return, for each side, its operators' own milliseconds in a step, and the step's. The sides take turns."""
    with _joined_for(request["sides"][0]) as (accelerator, _):
        runners = [Runner(side, accelerator) for side in request["sides"]]
        operators, step_ms = [Counter() for _ in runners], [0.0 for _ in runners]
        for _ in range(PROFILED_STEPS):
            for number, runner in enumerate(runners):
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
                    step_ms[number] += runner.timed_step() * 1e3 / PROFILED_STEPS
                for event in profiler.key_averages():
                    operators[number][event.key] += event.self_cpu_time_total / 1e3 / PROFILED_STEPS
        return list(zip(operators, step_ms, strict=True))
