"""An ordinary DeepSpeed script, which knows nothing of Shardsmith: a small language model on random tokens.

shardsmith deepspeed --autotuning tune --num_gpus 2 train.py --deepspeed_config ds_config.json
"""

import argparse

import deepspeed
import torch
from torch import nn

VOCAB = 512


class Model(nn.Module):
    def __init__(self, hidden, layers):
        super().__init__()
        self.embedding, self.output = nn.Embedding(VOCAB, hidden), nn.Linear(hidden, VOCAB)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(hidden, 4, 4 * hidden, 0.0, batch_first=True) for _ in range(layers)
        )

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1])
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.output(x).flatten(0, 1), tokens[:, 1:].flatten())


parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int, default=0)
for flag, default in (("--hidden", 256), ("--layers", 4), ("--seq_len", 64), ("--steps", 20)):
    parser.add_argument(flag, type=int, default=default)
parser.add_argument("--output_dir")
args = parser.parse_args()

torch.manual_seed(0)
model = Model(args.hidden, args.layers)
engine, *_ = deepspeed.initialize(args, model, model_parameters=model.parameters())
while engine.global_steps < args.steps:
    batch = torch.randint(64, (engine.train_micro_batch_size_per_gpu(), args.seq_len + 1), device=engine.device)
    loss = engine(batch)
    engine.backward(loss)
    engine.step()
if args.output_dir:
    engine.save_checkpoint(args.output_dir)
if engine.global_rank == 0:
    print(f"trained {engine.global_steps} steps of {engine.train_batch_size()} samples, to a loss of {loss.item():.3f}")
