"""A mixture of experts that drops no token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardsmith.config.shape import Shape
from shardsmith.model.kernels.matmul import compiles_each_shape, grouped_linear
from shardsmith.model.layers import Context, Routing, activate
from shardsmith.model.weights import Region, Weighted

_ROW_MULTIPLE = 32


def inverse_permutation(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class Experts(Weighted):
    """The experts' matrices, stacked by rows so that they shard evenly however few experts a rank has."""

    up: nn.Parameter
    down: nn.Parameter

    def __init__(self, name: str, shape: Shape) -> None:
        super().__init__()
        self.activation = shape.activation
        experts, parts = range(shape.experts), ("gate", "up") if shape.gated else ("up",)
        width, hidden = shape.ffn_hidden, shape.hidden
        names = [f"{name}.{expert}.{part}.weight" for expert in experts for part in parts]
        self.declare("up", [Region.whole(name, width, hidden, std=shape.init_std) for name in names])
        names = [f"{name}.{expert}.down.weight" for expert in experts]
        self.declare("down", [Region.whole(name, hidden, width, std=shape.residual_std) for name in names])

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """x: (rows, hidden), in the order of their experts; counts: (experts,), the rows of each."""
        up, down = (weight.unflatten(0, (len(counts), -1)) for weight in (self.up, self.down))
        places = None
        if compiles_each_shape(x):  # so pad each expert's rows to one of a few sizes
            padding = -counts % _ROW_MULTIPLE
            places = torch.arange(len(x)) + (padding.cumsum(0) - padding).repeat_interleave(counts)
            counts = counts + padding
            x = x.new_zeros(int(counts.sum()), x.shape[1]).index_put_((places,), x)
        done = grouped_linear(activate(grouped_linear(x, up, counts), self.activation), down, counts)
        return done if places is None else done.index_select(0, places)


class _Balance(torch.autograd.Function):
    """Passes the router's probabilities on, and adds the balancing loss's gradient to theirs.

    The loss thus never has to reach the model's output, which may be on another rank. It is recorded in the backward
    pass because that, unlike the forward pass, runs exactly once under recomputation.
    """

    @staticmethod
    def forward(ctx: Any, probabilities: Tensor, slope: Tensor, record: Tensor, layer: int, routing: Routing) -> Tensor:
        ctx.slope, ctx.record, ctx.layer, ctx.routing = slope, record, layer, routing
        return probabilities.view_as(probabilities)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.routing.totals[ctx.layer] += ctx.record
        return grad + ctx.slope * ctx.routing.loss_weight, None, None, None, None


class Moe(Weighted):
    """Its balancing loss is per sequence, so it is the same however sequences are dealt to ranks and micro batches:

    experts x sum over experts of (its share of the sequence's choices) x (its mean probability), averaged over layers.
    """

    router: nn.Parameter

    def __init__(self, layer: int, shape: Shape) -> None:
        super().__init__()
        name = f"layers.{layer}.mlp"
        self.layer, self.shape = layer, shape
        self.declare("router", [Region.whole(f"{name}.router.weight", shape.experts, shape.hidden, std=shape.init_std)])
        self.experts = Experts(f"{name}.experts", shape)
        self.over_whole_sequence: Callable[[Tensor], Tensor] = lambda counts: counts  # where it sees only a part
        self.choose: Callable[[Tensor], Tensor] = lambda probabilities: probabilities.topk(shape.top_k).indices
        self.share = 1.0  # of the loss and the record, where several copies route the same tokens

    def forward(self, x: Tensor, context: Context) -> Tensor:
        shape = self.shape
        probabilities = (x.float() @ self.router.float().T).softmax(-1).view(context.batch, -1, shape.experts)
        chosen = self.choose(probabilities)  # (batch, seq, top_k)
        choices = chosen.flatten(1)
        counts = choices.new_zeros(context.batch, shape.experts).scatter_add_(1, choices, torch.ones_like(choices))
        if context.routing is not None:
            probabilities = self._balanced(probabilities, counts, context.routing)
        weights = probabilities.gather(2, chosen).flatten(0, 1)
        if shape.normalize_top_k:
            weights = weights / weights.sum(-1, keepdim=True)

        order = chosen.flatten().argsort(stable=True)
        done = self.experts(x.index_select(0, order // shape.top_k), counts.sum(0))
        by_token = done.index_select(0, inverse_permutation(order)).view(len(x), shape.top_k, -1)
        return (by_token * weights.to(x.dtype)[..., None]).sum(1)

    def route_evenly(self) -> None:
        """For a rehearsal, whose values mean nothing: the experts take the tokens in turn."""
        by_merit, experts = self.choose, self.shape.experts

        def in_turn(probabilities: Tensor) -> Tensor:
            chosen = by_merit(probabilities)  # for the time that it takes
            return torch.arange(chosen.numel(), out=chosen.view(-1)).remainder_(experts).view_as(chosen)

        self.choose = in_turn

    def _balanced(self, probabilities: Tensor, counts: Tensor, routing: Routing) -> Tensor:
        shape = self.shape
        factor = self.share * shape.experts / (shape.layers * shape.top_k * shape.seq_len**2)
        slope = self.over_whole_sequence(counts)[:, None] * factor  # the loss is linear in the probabilities
        record = torch.cat([counts.sum(0) * self.share, (slope * probabilities.detach()).sum()[None]])
        return _Balance.apply(probabilities, slope, record, self.layer, routing)
