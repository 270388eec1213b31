"""The optimizers, one to a file, under the names that `optimizer.name` takes. Plug-ins may add more."""

from shardsmith.optim.adamw import AdamW
from shardsmith.optim.base import Optimizer
from shardsmith.optim.muon import Muon
from shardsmith.optim.sophia import Sophia
from shardsmith.registry import Registry

OPTIMIZERS = Registry[type[Optimizer]]("optimizer", {"adamw": AdamW, "muon": Muon, "sophia": Sophia})
