"""A mixture of experts that drops no token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardsmith.architecture.parts import ExpertsSpec
from shardsmith.config.values import Fp8Recipe
from shardsmith.model.kernels.compiling import not_kept
from shardsmith.model.kernels.grouped import grouped_linear, has_grouped_kernel, read_counts
from shardsmith.model.kernels.matmul import compiles_each_shape
from shardsmith.model.layers import Context, Linear, Mlp, Routing, activate
from shardsmith.model.weights import Region, Regions, Weighted

_ROW_MULTIPLE = 32
_TINY = 1e-20  # all of a token's sigmoids may underflow


def inverse_permutation(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))


class _Reorder(torch.autograd.Function):
    """Its backward pass gathers too. Autograd's would add into zeros, which on an accelerator takes atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return x.index_select(0, order // copies if copies > 1 else order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None, None


def reorder(x: Tensor, order: Tensor, inverse: Tensor, copies: int = 1) -> Tensor:
    """`x.repeat_interleave(copies, 0)[order]`, for a permutation and its inverse."""
    return _Reorder.apply(x, order, inverse, copies)


def _biased(x: Tensor, biases: Tensor | None, counts: Tensor, share: float = 1.0) -> Tensor:
    """Adds each row's expert's. They are looked up in fp32, since the backward pass adds up many rows in that type."""
    if biases is None:
        return x
    experts = torch.searchsorted(counts.cumsum(0), torch.arange(x.shape[0], device=x.device), right=True)
    return x + (biases.float() * share).view(len(counts), -1).index_select(0, experts).to(x.dtype)


class Experts(Weighted):
    """The experts' matrices, stacked by rows so that they shard evenly however few experts a rank has."""

    up: nn.Parameter
    down: nn.Parameter
    up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

    def __init__(self, regions: Regions, activation: str) -> None:
        super().__init__()
        self.activation = activation
        self.fp8: Fp8Recipe | None = None
        self.share = 1.0  # of the last bias, where several ranks each add it to their part of a sum
        stacks: dict[str, list[Region]] = {"up": [], "down": [], "up_bias": [], "down_bias": []}
        for name, region in regions.items():
            if region.spec.is_expert:
                stacks[("down" if ".down." in name else "up") + "_bias" * name.endswith("bias")].append(region)
        for attribute, stack in stacks.items():
            self.declare(attribute, stack)

    def forward(self, x: Tensor, counts: Tensor, counts_on_host: Tensor | None = None) -> Tensor:
        """x: (rows, hidden), in the order of their experts; counts: (experts,), the rows of each.

        A caller that has had to read the counts passes them on, so that the host does not wait twice.
        """
        up, down = (weight.unflatten(0, (len(counts), -1)) for weight in (self.up, self.down))
        on_device = counts
        if self.fp8 or not has_grouped_kernel(x, *down.shape[1:]):
            counts = read_counts(counts) if counts_on_host is None else counts_on_host
        places = None
        if compiles_each_shape(x):  # so pad each expert's rows to one of a few sizes
            padding, rows = -counts % _ROW_MULTIPLE, x.shape[0]
            places = torch.arange(rows) + (padding.cumsum(0) - padding).repeat_interleave(counts, output_size=rows)
            counts = on_device = counts + padding
            # The backward pass needs the same zeros, so the compiler would keep them.
            zeros = not_kept(lambda x, rows: x.new_zeros(rows, x.shape[1]), x, counts.sum().item())
            x = zeros.index_put_((places,), x)
        wide = _biased(grouped_linear(x, up, counts, self.fp8), self.up_bias, on_device)
        done = grouped_linear(activate(wide, self.activation), down, counts, self.fp8)
        done = _biased(done, self.down_bias, on_device, self.share)
        return done if places is None else done.index_select(0, places)


class _Balance(torch.autograd.Function):
    """Passes the router's scores on, and adds the balancing loss's gradient to theirs.

    The loss thus never has to reach the model's output, which may be on another rank. Its record leaves as the
    gradient of `totals`: a compiled graph has no other way out, and the backward pass, unlike the forward pass, runs
    exactly once under recomputation.
    """

    @staticmethod
    def forward(ctx: Any, probabilities: Tensor, slope: Tensor, record: Tensor, totals: Tensor) -> Tensor:
        ctx.save_for_backward(slope, record)
        return probabilities.view_as(probabilities)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, Tensor]:
        slope, record = ctx.saved_tensors
        return grad + slope, None, None, record


class Moe(Weighted):
    """Its balancing loss is per sequence, so it is the same however sequences are dealt to ranks and micro batches:

    experts x sum over experts of (its share of the sequence's choices) x (its mean probability), averaged over layers.
    """

    router: nn.Parameter
    router_bias: nn.Parameter | None
    balance_bias: Tensor | None

    def __init__(self, shape: ExpertsSpec, regions: Regions) -> None:
        super().__init__()
        self.shape = shape
        self.declare("router", [regions["router.weight"]])
        self.declare("router_bias", [regions["router.bias"]] if shape.router_bias else [])
        self.declare_state("balance_bias", regions.get("balance_bias"))
        self.experts = Experts(regions, shape.activation)
        self.over_whole_sequence: Callable[[Tensor], Tensor] = lambda counts: counts  # where it sees only a part
        self.choose: Callable[[Tensor], Tensor] = lambda probabilities: probabilities.topk(shape.top_k).indices
        self.share = 1.0  # of the loss and the record, where several copies route the same tokens

    def forward(self, x: Tensor, context: Context) -> Tensor:
        shape = self.shape
        logits = (x.float() @ self.router.float().T).view(context.batch, -1, shape.experts)
        if self.router_bias is not None:
            logits = logits + self.router_bias.float()
        scores = logits.softmax(-1) if shape.router == "softmax" else logits.sigmoid()
        chosen = self.choose(self._eligible(scores.detach()))  # (batch, seq, top_k)
        choices = chosen.flatten(1)
        counts = choices.new_zeros(context.batch, shape.experts).scatter_add_(1, choices, torch.ones_like(choices))
        if context.routing is not None:
            scores = self._balanced(scores, counts, context.routing)
        weights = scores.gather(2, chosen).flatten(0, 1)
        if shape.normalize_top_k:
            weights = weights / (weights.sum(-1, keepdim=True) + _TINY)
        if shape.routed_scale != 1:
            weights = weights * shape.routed_scale

        order = chosen.flatten().argsort(stable=True)
        inverse = inverse_permutation(order)
        done = self.experts(reorder(x, order, inverse, shape.top_k), counts.sum(0))
        by_token = reorder(done, inverse, order).view(len(x), shape.top_k, -1)
        return (by_token * weights.to(x.dtype)[..., None]).sum(1)

    def _eligible(self, scores: Tensor) -> Tensor:
        """What the choice goes by."""
        shape = self.shape
        if self.balance_bias is not None:
            scores = scores + self.balance_bias
        if shape.top_groups == shape.expert_groups:
            return scores
        grouped = scores.unflatten(-1, (shape.expert_groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(shape.top_groups).indices
        is_out = grouped.new_ones(grouped.shape[:-1], dtype=torch.bool).scatter(-1, best, False)
        return grouped.masked_fill(is_out[..., None], -torch.inf).flatten(-2)

    def _balanced(self, scores: Tensor, counts: Tensor, routing: Routing) -> Tensor:
        shape, probabilities = self.shape, scores.detach()
        factor = self.share * shape.experts / (shape.layers * shape.top_k * shape.seq_len**2)
        slope = by_score = self.over_whole_sequence(counts)[:, None] * factor  # the loss is linear in probabilities
        if shape.router == "sigmoid":  # which are then the scores over their sum
            total = probabilities.sum(-1, keepdim=True) + _TINY
            probabilities = probabilities / total
            by_score = (slope - (slope * probabilities).sum(-1, keepdim=True)) / total
        record = torch.cat([counts.sum(0) * self.share, (slope * probabilities).sum()[None]])
        return _Balance.apply(scores, by_score * routing.loss_weight, record, routing.totals)


class MoeWithShared(nn.Module):
    def __init__(self, spec: ExpertsSpec, regions: Regions) -> None:
        super().__init__()
        assert spec.shared
        self.routed = Moe(spec, regions)
        self.shared = Mlp(spec.shared, {name.removeprefix("shared."): one for name, one in regions.items()})
        self.gate = Linear(regions, "shared_gate") if spec.shared_gate else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        shared = self.shared(x, context)
        return self.routed(x, context) + (shared if self.gate is None else shared * self.gate(x).sigmoid())


def mixture(spec: ExpertsSpec, regions: Regions) -> nn.Module:
    return MoeWithShared(spec, regions) if spec.shared else Moe(spec, regions)
