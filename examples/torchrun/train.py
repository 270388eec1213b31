"""An ordinary torchrun script, which knows nothing of Shardsmith. tune.yaml, beside it, says how to tune it."""

import argparse
import contextlib
import time

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
for flag in ("--batch-size", "--accumulate", "--steps"):
    parser.add_argument(flag, type=int, default=1)
args = parser.parse_args()

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, args.steps + 1):
    started = time.perf_counter()
    for passes_left in reversed(range(args.accumulate)):
        with model.no_sync() if passes_left else contextlib.nullcontext():
            x = torch.randn(args.batch_size, 512)
            loss = (model(x) - x).square().mean()
            (loss / args.accumulate).backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}, took {time.perf_counter() - started:.4f} s")
dist.destroy_process_group()
