"""A plug-in with the awkward things that the example lacks. Tests list this file in `run.plugins`."""

import csv

import torch
from torch import nn
from torch.nn import functional

from shardsmith import plugins


@plugins.mixer("conv")
class Conv(nn.Module):
    """It has a weight of three dims, a scalar, an output bias, a random buffer, and one that is not saved."""

    def __init__(self, sizes):
        super().__init__()
        self.up = nn.Linear(sizes.hidden, 24)
        self.kernel = nn.Parameter(torch.randn(24, 1, 3) / 2)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.down = nn.Linear(24, sizes.hidden)
        self.register_buffer("shift", torch.randn(24))
        self.register_buffer("slope", torch.linspace(0.5, 1, 24), persistent=False)
        self.splits = plugins.Splits({"up.weight": 0, "kernel": 0, "shift": 0, "slope": 0, "down.weight": 1})

    def forward(self, x):
        channels = functional.pad(self.up(x).transpose(1, 2), (2, 0))
        mixed = functional.conv1d(channels, self.kernel, groups=len(self.kernel)).transpose(1, 2)
        return self.down((self.gain * mixed * self.slope + self.shift).tanh().to(x.dtype))


@plugins.mixer("gru")
class Gru(nn.Module):
    """One of PyTorch's own modules, which keeps a list of its weights. It declares nothing."""

    def __init__(self, sizes):
        super().__init__()
        self.gru = nn.GRU(sizes.hidden, sizes.hidden, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]


class WaveSettings(plugins.Settings):
    width: int = 12


@plugins.mlp("wave", settings=WaveSettings, skips_fp8=True)
class Wave(nn.Module):
    def __init__(self, sizes, settings):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(sizes.hidden, settings.width), nn.Linear(settings.width, sizes.hidden))
        self.splits = plugins.Splits({"layers.0.weight": 0, "layers.1.weight": 1})

    def forward(self, x):
        up, down = self.layers
        return down(up(x).sin())


plugins.family("waves", {"layer_types": ["conv+wave"], "tied_embeddings": True})

for name in ("NAdam", "SGD", "Rprop", "Adagrad", "Adafactor"):
    plugins.optimizer(name.lower(), elementwise=True)(getattr(torch.optim, name))


@plugins.optimizer("sign")
class Sign(plugins.Optimizer):
    """An optimizer on our own base class."""

    moment_names = ("mean",)

    def update(self, lr, divisor, skip, batch_tokens):
        self.unscale_gradients(divisor, skip)
        for work in self.moments.for_update(divisor, skip):
            for weights, gradient, mean in zip(work.weights, work.gradients, *work.moments, strict=True):
                mean.lerp_(gradient, 0.5 * (1 - work.skip))
                weights.sub_(lr * (1 - work.skip) * mean.sign())


class CsvSettings(plugins.Settings):
    column: str = "text"


@plugins.data_format("csv", suffixes=[".csv"], settings=CsvSettings)
def read_csv(path, settings):
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            yield row[settings.column]


@plugins.data_format("numbers", suffixes=[".ids"], gives_ids=True)
def read_numbers(path):
    for line in path.read_text().splitlines():
        yield [int(word) for word in line.split()]
