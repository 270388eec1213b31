"""All that a rehearsal does differently. One process plays one rank of a cluster, and its collectives return at once.

What it receives is then garbage, which would overflow, or decide what work is done. So plausible values are put in.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import pipelining

from shardsmith.config.settings import Config
from shardsmith.devices.accelerator import Accelerator, claim
from shardsmith.devices.cpu import keep_freed_memory
from shardsmith.devices.kernels import KERNELS
from shardsmith.model.experts import Moe
from shardsmith.model.kernels.compiling import opaque
from shardsmith.parallel import dispatch, orthogonalizing, relay
from shardsmith.parallel.collectives import Group, Trade
from shardsmith.parallel.stage import FrugalStage
from shardsmith.training.trainer import RankTrainer


@contextmanager
def rehearsing(config: Config, rank: int) -> Iterator[Accelerator]:
    """Take a device, and play one rank of the config's cluster on it."""
    accelerator = claim(config.cluster.device, 0, config.cluster.devices_per_node or 1)
    if accelerator.kind == "cpu":  # a large model's freed tensors would add over half to its memory
        keep_freed_memory(largest_bytes=2**24)
    # Async tensor parallelism would wait for its peers' memory. The plain collectives do the same work.
    KERNELS[accelerator.kind] = KERNELS[accelerator.kind]._replace(linked_devices=1)
    _play_rank(rank, config.num_devices, accelerator.device)
    yield accelerator


def _play_rank(rank: int, world_size: int, device: torch.device) -> None:
    """Replace all communication, for the rest of this process's life."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401  (it registers the backend)

    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=world_size)
    dist.ProcessGroup.set_timeout = lambda self, timeout: None  # type: ignore[method-assign]  # a fake one has none
    # The stages' vote on whether all know their shapes, which they do, would be lost.
    FrugalStage._warmup_backward_result = lambda *_, **__: torch.ones(1)  # type: ignore[method-assign]
    _amend(FrugalStage, "get_fwd_recv_ops", partial(_fill, std=1))
    _amend(FrugalStage, "get_bwd_recv_ops", partial(_fill, std=1e-3))
    _amend(pipelining.schedules, "_batch_p2p", _InTransit)
    _amend(Trade, "__init__", _echo)
    _amend(Moe, "__init__", partial(_route_evenly, device=device))
    _amend(dispatch, "exchange_counts", lambda _, outgoing, group: mirrored_counts(outgoing, group))
    _amend(relay, "exchange_choices", _mirrored_choices)
    orthogonalizing.exchange = _made_up_exchange
    _amend(orthogonalizing, "broadcast", lambda received, *_: received.normal_(std=1e-3))
    _amend(RankTrainer, "sum_over_ranks", _never_skip)


def _amend(owner: Any, name: str, amend: Callable[..., Any]) -> None:
    """Wrap a function. `amend` takes the result of each call and then its positional arguments, and returns another."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: amend(original(*args, **options), *args))


def _fill(receives: list[dist.P2POp], *_: Any, std: float) -> list[dist.P2POp]:
    """Fill a pipeline stage's receive buffers as if something had arrived: one random row, repeated."""
    for rows in (receive.tensor.detach() for receive in receives):
        rows[1:] = rows[0].normal_(std=std)
    return receives


class _InTransit(list[dist.Work]):
    """Holds the tensors of fake transfers until the schedule drops them, as real transfers would."""

    def __init__(self, started: list[dist.Work], transfers: list[dist.P2POp], *_: Any) -> None:
        super().__init__(started)
        self._held = transfers


def _echo(_: None, trade: Trade, sent: Sequence[Tensor], received: Sequence[Tensor], group: object) -> None:
    """Complete a `Trade` as if each peer had sent back just what it was sent."""
    torch._foreach_copy_([x.view(-1) for x in received], [x.view(-1) for x in sent])


def _made_up_exchange(sent: Tensor, sent_sizes: list[int], received_sizes: list[int], group: Group) -> Tensor:
    """Stand in for Muon's all-to-all. The fake backend's own fails on a rank that sends nothing."""
    received = sent if group.size == 1 else sent.new_empty(sum(received_sizes))
    return received.normal_(std=1e-3)


class EvenRouting:
    """Choices that load all experts alike, and are otherwise random: one shuffle of the experts after another."""

    _SHUFFLES = 256  # after which they repeat

    def __init__(self, experts: int, device: torch.device) -> None:
        draws = torch.rand(self._SHUFFLES, experts, generator=torch.Generator().manual_seed(0))
        self._choices = draws.argsort(1).flatten().to(device)

    def like(self, chosen: Tensor) -> Tensor:
        numbers = torch.arange(chosen.numel(), device=chosen.device)
        return self._choices[numbers % len(self._choices)].view_as(chosen)


def _route_evenly(_: None, moe: Moe, *__: Any, device: torch.device) -> None:
    """Replace a router's choices. The real ones are still made, for the time that they take."""
    routing = EvenRouting(moe.spec.experts, device)
    _amend(moe, "choose", lambda chosen, _: routing.like(chosen))


def mirrored_counts(outgoing: Tensor, group: Group) -> Tensor:
    """Return the counts that would arrive if the other ranks all routed as this one does."""
    return outgoing[group.rank].expand_as(outgoing)


@opaque(like=lambda arrived, *_: torch.empty_like(arrived))
def _own_part_repeated(arrived: Tensor, outgoing: Tensor, sent: Tensor, rank: int) -> Tensor:
    """Make up an all-to-all's result, as if every rank had sent this one the rows that it sends to itself."""
    return outgoing.split(sent.tolist())[rank].repeat(len(sent), 1).to(arrived.dtype)


def _mirrored_choices(arrived: Tensor, chosen: Tensor, way: dispatch.Route, across: Group) -> Tensor:
    """Return the choices that go with `mirrored_counts`."""
    assert way.picking is not None
    return _own_part_repeated(arrived, chosen[way.picking.token_of_row], way.sizes.sent, across.rank)


def _never_skip(totals: Tensor, trainer: RankTrainer, *_: Any) -> Tensor:
    """Make a step's loss and gradient norm finite, so that its update is done and timed, whatever was received."""
    totals[:2] = trainer.loss_scale.value  # the loss and the squared norm
    return totals
