"""Optimizers: a file each, named as in `optimizer.name`, with one subclass of `Optimizer`.

The settings and the planner read these classes, so a file imports torch only inside the methods that use it.
"""

from collections.abc import Callable
from importlib import import_module
from itertools import chain
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

if TYPE_CHECKING:
    from torch import Tensor

    from shardsmith.config.settings import OptimizerSettings
    from shardsmith.parallel.model import ParallelModel
    from shardsmith.parallel.shards import Shard
    from shardsmith.training.moments import Moments

    Keep = Callable[[list[Shard], tuple[str, ...]], Moments]  # the moments of those shards, with those names

OPTIMIZERS: dict[str, type["Optimizer"]] = {}
ADAMW_RMS = 0.2  # of AdamW's update, as Liu et al. (2025) take it
OFFLOAD_SLOTS = 4  # on the host, each with two pinned portions of fp32

Result = Literal["weights", "gradients"]  # what an update leaves its result in


def portion_elements(state_precision: str, is_offloaded: bool, on_cpu: bool) -> int | None:
    """The most that is updated at once; None is everything. Guesses: what fills a link, a cache, an accelerator."""
    if is_offloaded:
        return 2**22
    return None if state_precision == "fp32" else 2**18 if on_cpu else 2**24


class Moment(NamedTuple):
    name: str
    shards: "list[Shard]"  # those that have it
    tensors: "list[Tensor]"


class Work(NamedTuple):
    """Some rows of matrices, or some of vectors. All is fp32, and where the moments are."""

    weights: "list[Tensor]"
    gradients: "list[Tensor]"
    moments: "list[list[Tensor]]"  # in the order of their names
    divisor: "Tensor"
    skip: "Tensor"
    num_updates: "Tensor"  # with this one


class Optimizer:
    """Over this rank's shards, as plain tensors."""

    moment_names: ClassVar[tuple[str, ...]]  # as a checkpoint has them
    own_keys: ClassVar[tuple[str, ...]] = ()  # the settings that it reads and some other optimizer does not
    defaults: ClassVar[dict[str, Any]] = {}  # where its own differ from those of the settings
    estimates_hessian: ClassVar[bool] = False  # in a further pass, every `hessian_every` updates
    orthogonalizes: ClassVar[bool] = False  # the layers' matrices, in `ns_steps` iterations; they have one moment

    def __init_subclass__(cls) -> None:
        OPTIMIZERS[cls.__module__.rpartition(".")[2]] = cls

    @classmethod
    def of(cls, model: "ParallelModel", settings: "OptimizerSettings", keep: "Keep") -> Self:
        return cls(model.shards, settings, keep)

    def __init__(self, shards: "list[Shard]", settings: "OptimizerSettings", keep: "Keep") -> None:
        self.shards, self.settings, self.moments = shards, settings, keep(shards, self.moment_names)

    def state(self) -> list[Moment]:
        return self.moments.state()

    def reset(self) -> None:
        for tensor in chain(*(moment.tensors for moment in self.state())):
            tensor.zero_()

    def _make_gradients_true(self, divisor: "Tensor", skip: "Tensor") -> None:
        """All zeros where `skip` is 1, since a weight of 0 alone would let a NaN through."""
        is_skipped = skip.bool()
        for shard in self.shards:
            shard.gradient.div_(divisor).masked_fill_(is_skipped, 0)

    def set_count(self, num_updates: int) -> None:
        """On every start and rollback."""
        self.moments.set_count(num_updates)

    def update(self, lr: float, divisor: "Tensor", skip: "Tensor", batch_tokens: int) -> None:
        """Gradients over `divisor` are the mean of `batch_tokens`. A `skip` of 1 changes nothing. Both are scalars."""
        raise NotImplementedError

    def update_hessian(self, divisor: "Tensor", skip: "Tensor") -> None:
        """The gradients are those of the whole batch against labels that the model drew itself."""
        raise NotImplementedError


for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
