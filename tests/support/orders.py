"""Data in which every token says where it is, and a record of what the ranks really trained on."""

import json
from pathlib import Path

import numpy as np
import torch.distributed as dist

from shardsmith import load_config
from shardsmith.data.indexed import IndexedWriter, dtype_for
from shardsmith.data.order import DataOrder
from shardsmith.training import trainer, worker

VOCAB, SEQ_LEN = 4000, 4


def write_counting(prefix, first, count):
    with IndexedWriter(Path(prefix), dtype_for(VOCAB)) as writer:
        writer.add(np.arange(first, first + count), np.array([count]), np.array([True]))
    return str(prefix)


def write_conversations(prefix, tokens, lengths, mask):
    with IndexedWriter(Path(prefix), dtype_for(VOCAB)) as writer:
        writer.add(np.asarray(tokens), np.asarray(lengths), np.ones(len(lengths), bool))
    np.asarray(mask, bool).tofile(f"{prefix}.mask")
    return str(prefix)


def write_counting_conversations(prefix, first, lengths):
    """The loss counts every token but the multiples of 3. Returns the conversations."""
    tokens = np.arange(first, first + sum(lengths))
    write_conversations(prefix, tokens, lengths, tokens % 3 > 0)
    return [tuple(part.tolist()) for part in np.split(tokens, np.cumsum(lengths)[:-1])]


def write_random_conversations(prefix):
    """Of bytes, with the token that ends a document inside them."""
    generator = np.random.default_rng(0)
    lengths = generator.integers(2, 26, 90)
    tokens = generator.choice([*range(97, 105), 256], lengths.sum())
    return write_conversations(prefix, tokens, lengths, generator.random(len(tokens)) < 0.6)


def tiny_config(*more):
    base = {
        "model": {"layers": 1, "hidden": 4, "heads": 1, "ffn_hidden": 4, "vocab": VOCAB},
        "data": {"seq_len": SEQ_LEN, "split": [9, 1]},
        "train": {"global_batch": 4, "steps": 4, "precision": "fp32"},
        "layout": {"micro_batch": 2, "zero": 0},
        "cluster": {"device": "cpu", "devices_per_node": 1},
        "run": {"tensorboard": False, "eval_every": 2},
    }
    return load_config(base, *more)


def train_and_record(request):
    """Appends each step's rows to `seen.jsonl`. With `fault`, the last rank fails in its first validation."""
    compute, validate = trainer.RankTrainer.compute_gradients, trainer.RankTrainer.summed_loss

    def recording(self, batch, *more, **options):
        pairs = ((micro.tokens, micro.labels) for micro in batch.micro_batches)
        rows = [[*row, last] for x, y in pairs for row, last in zip(x.tolist(), y[:, -1].tolist(), strict=True)]
        with Path(self.config.run.dir, "seen.jsonl").open("a") as file:
            print(json.dumps([self.step + 1, rows]), file=file)
        return compute(self, batch, *more, **options)

    def failing(self, loader):
        return 1 / 0 if dist.get_rank() + 1 == dist.get_world_size() else validate(self, loader)

    trainer.RankTrainer.compute_gradients = recording
    trainer.RankTrainer.summed_loss = failing if request["fault"] else validate
    return worker.train(request["job"])


def recording(launcher, monkeypatch, fault=False):
    run = type(launcher).run

    def substitute(function, argument, *more, **options):
        if function.endswith(":train"):
            function, argument = f"{__name__}:train_and_record", {"job": argument, "fault": fault}
        return run(launcher, function, argument, *more, **options)

    monkeypatch.setattr(launcher, "run", substitute, raising=False)


def seen(run_dir):
    """Step: rows. Of a step that was taken again, the later."""
    return dict(map(json.loads, Path(run_dir, "seen.jsonl").read_text().splitlines()))


def held_out_tokens(run_dir, split="validation"):
    """Every token of a split, as the digest of its file and its position there."""
    order = DataOrder.model_validate_json(Path(run_dir, "data-order.json").read_bytes())
    places = {}
    for source in order.sources:
        places[source.prefix] = [(part.digest, at) for part in source.parts for at in range(part.num_tokens)]
    found = set()
    for stream in order.streams:
        tokens = [place for prefix, start, end in stream.extents for place in places[prefix][start:end]]
        train, validation, size = stream.ends
        start, end = {"train": (0, train), "validation": (train, validation)}[split]
        for section in range(stream.sections):
            found.update(tokens[section * size + start : section * size + end])
    return found
