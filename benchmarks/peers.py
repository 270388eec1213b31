"""The ranks of the paired benchmark: Shardsmith, and transformers' Llama under DeepSpeed or in a plain loop.

All are timed alike (the slowest rank, data loading included) and have their tensors counted by the same meter. The
allocator tuning that Shardsmith gives itself on the CPU goes to the peers too, through `claim`.
"""

import os
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import shardsmith.training.worker  # noqa: F401 (imported once, before the ranks fork)
from shardsmith.config.settings import Config
from shardsmith.config.shape import Shape
from shardsmith.data.samples import open_samples
from shardsmith.devices.accelerator import DTYPES
from shardsmith.training.batches import BatchLoader
from shardsmith.training.ranks import joined
from shardsmith.training.trainer import Trainer


def transformers_model(config, attention):
    shape = Shape.of(config)
    settings = LlamaConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.hidden,
        intermediate_size=shape.ffn_hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        tie_word_embeddings=shape.tied_embeddings,
        use_cache=False,
        attn_implementation=attention,
    )
    return LlamaForCausalLM(settings)


def token_batches(config, step, device):
    """This rank's micro batches, of the very samples that Shardsmith reads."""
    samples, share = open_samples([], config, "train"), config.train.global_batch // dist.get_world_size()
    first = step * config.train.global_batch + dist.get_rank() * share
    tokens = torch.stack([torch.from_numpy(samples[first + index][:-1]) for index in range(share)])
    return tokens.to(device).split(config.layout.micro_batch)


def shardsmith_stepper(config, accelerator, _):
    trainer = Trainer(config, accelerator)
    trainer.model.initialize(config.train.seed)
    loader = BatchLoader(open_samples([], config, "train"), config, trainer.model.mesh, accelerator)

    def step(_):
        loss = trainer.compute_gradients(loader.load(trainer.consumed_samples))
        return trainer.read_outcome(trainer.update(loss, config.optimizer.lr)).loss

    return step


def deepspeed_stepper(config, accelerator, attention):
    import deepspeed

    model = transformers_model(config, attention)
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


def compiled_stepper(config, accelerator, attention):
    """One device: autocast over fp32 weights, as transformers' own Trainer does it, with the whole model compiled."""
    with accelerator.device:
        model = transformers_model(config, attention)
    optimizer = torch.optim.AdamW(model.parameters(), config.optimizer.lr, fused=True)
    forward = torch.compile(model, disable=config.train.compile is False)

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


STEPPERS = {"shardsmith": shardsmith_stepper, "deepspeed": deepspeed_stepper, "transformers": compiled_stepper}
WARMUP_STEPS = 2  # a peer's optimizer state exists only from the second


def measure(request):
    config = Config.model_validate(request["config"])
    os.environ.update(LOCAL_SIZE=os.environ["WORLD_SIZE"])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(os.getppid() % 50000 + 10000))  # names its shared memory
    with joined(config.cluster.device) as accelerator:
        with accelerator.counting_tensors():
            step = STEPPERS[request["trainer"]](config, accelerator, request["attention"])
        timings = []
        for number in range(WARMUP_STEPS + request["steps"]):
            dist.barrier()
            started = time.perf_counter()
            with accelerator.counting_tensors() if number < WARMUP_STEPS else nullcontext():
                loss = step(number)
            accelerator.synchronize()
            timings.append(time.perf_counter() - started)
        return {
            "timings": timings[WARMUP_STEPS:],
            "loss": loss,
            "device": accelerator.name,
            **accelerator.memory()._asdict(),
        }
