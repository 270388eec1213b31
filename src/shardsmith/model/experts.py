"""A mixture of experts that drops no token."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardsmith.architecture.parts import ExpertsSpec
from shardsmith.config.values import Fp8Recipe
from shardsmith.model.kernels.compiling import not_kept
from shardsmith.model.kernels.grouped import Runs, grouped_linear, has_grouped_kernel, read_counts
from shardsmith.model.kernels.keeping import ALWAYS, MATMUL, WIDE, kept
from shardsmith.model.kernels.matmul import compiles_each_shape
from shardsmith.model.kernels.permuting import Fan, count_choices, fan_in, fan_out
from shardsmith.model.layers import Context, Linear, Mlp, Routing, activate
from shardsmith.model.weights import Region, Regions, Weighted

_ROW_MULTIPLE = 32
_TINY = 1e-20  # all of a token's sigmoids may underflow

# Other work: none, or a step for the tokens' way out and one for their way back.
Meanwhile = Sequence[Callable[[], None]]


def _biased(x: Tensor, biases: Tensor | None, runs: Runs, share: float = 1.0) -> Tensor:
    """Adds each row's expert's. They are looked up in fp32, since the backward pass adds up many rows in that type."""
    if biases is None:
        return x
    rows = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)
    experts = torch.searchsorted(runs.ends, rows, right=True)
    return x + (biases.float() * share).view(len(runs.ends), -1).index_select(0, experts).to(x.dtype)


def _padded(counts: Tensor, rows: int) -> tuple[Tensor, Tensor, Any]:
    """Pads each expert's rows to one of a few sizes: the new counts, the rows' new places, and the new total."""
    padding = -counts % _ROW_MULTIPLE
    places = torch.arange(rows) + (padding.cumsum(0) - padding).repeat_interleave(counts, output_size=rows)
    return counts + padding, places, (counts + padding).sum().item()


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

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, counts: Tensor, meanwhile: Meanwhile) -> Tensor:
        """x: (tokens, hidden); chosen, weights: (tokens, top_k); counts: (experts,), how often each was chosen."""
        fan = kept(ALWAYS, Fan.sorted_by, chosen, len(counts))
        runs = kept(ALWAYS, self._runs, x.detach(), counts)
        mixed = fan_in(self.multiply(fan_out(x, fan), runs), fan, weights)
        for step in meanwhile:
            step()
        return mixed

    def _runs(self, x: Tensor, counts: Tensor) -> Runs:
        widths = self.down.unflatten(0, (len(counts), -1)).shape[1:]
        is_at_once = has_grouped_kernel(x, widths, self.fp8)
        return Runs.of(counts, on_host=None if is_at_once else read_counts(counts))

    def multiply(self, x: Tensor, runs: Runs, send: Callable[..., Any] | None = None) -> Any:
        """Pass rows of (rows, hidden), in the order of their experts, through those experts.

        With `send`, the result is that function's, and recomputation does not keep the rows that it was given.
        """
        up, down = (weight.unflatten(0, (len(runs.counts), -1)) for weight in (self.up, self.down))
        places = None
        if compiles_each_shape(x):
            counts, places, rows = kept(ALWAYS, _padded, runs.counts, x.shape[0])
            runs = Runs.of(counts, on_host=counts)
            # The backward pass needs the same zeros, so the compiler would keep them.
            x = not_kept(lambda x, rows: x.new_zeros(rows, x.shape[1]), x, rows).index_put_((places,), x)

        def widen(x: Tensor) -> Tensor:
            return _biased(grouped_linear(x, up, runs, self.fp8), self.up_bias, runs)

        def narrow(x: Tensor) -> Any:
            done = _biased(grouped_linear(x, down, runs, self.fp8), self.down_bias, runs, self.share)
            done = done if places is None else done.index_select(0, places)
            return done if send is None else send(done)

        return kept(MATMUL if send is None else ALWAYS, narrow, activate(kept(WIDE, widen, x), self.activation))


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
        self.parts = 1  # it sees one of this many equal parts of a micro batch's tokens
        # Where it sees only some of a sequence, these turn the counts of a run of tokens into those of the sequence.
        self.over_parts: Callable[[Tensor, int], Tensor] = lambda counts, batch: counts
        self.over_whole_sequence: Callable[[Tensor], Tensor] = lambda counts: counts
        self.choose: Callable[[Tensor], Tensor] = lambda probabilities: probabilities.topk(shape.top_k).indices
        self.share = 1.0  # of the loss and the record, where several copies route the same tokens

    def forward(self, x: Tensor, context: Context, meanwhile: Meanwhile = ()) -> Tensor:
        shape, runs = self.shape, context.batch // math.gcd(context.batch, self.parts)  # each inside one sequence
        logits = kept(ALWAYS, torch.matmul, x.float(), self.router.float().T).view(runs, -1, shape.experts)
        if self.router_bias is not None:
            logits = logits + self.router_bias.float()
        scores = logits.softmax(-1) if shape.router == "softmax" else logits.sigmoid()
        chosen, counts = kept(ALWAYS, self._choices, scores.detach())  # made again, a near tie might go the other way
        if context.routing is not None:
            of_sequence = kept(ALWAYS, lambda: self.over_whole_sequence(self.over_parts(counts, context.batch)))
            scores = self._balanced(scores, counts, of_sequence, context.routing)
        weights = scores.gather(2, chosen).flatten(0, 1)
        if shape.normalize_top_k:
            weights = weights / (weights.sum(-1, keepdim=True) + _TINY)
        if shape.routed_scale != 1:
            weights = weights * shape.routed_scale
        return self.experts(x, chosen.flatten(0, 1), weights, counts.sum(0), meanwhile)

    def _choices(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        chosen = self.choose(self._eligible(scores))  # (runs, tokens, top_k)
        return chosen, count_choices(chosen, self.shape.experts)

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

    def _balanced(self, scores: Tensor, counts: Tensor, of_sequence: Tensor, routing: Routing) -> Tensor:
        shape, probabilities = self.shape, scores.detach()
        factor = self.share * shape.experts / (shape.layers * shape.top_k * shape.seq_len**2)
        slope = by_score = of_sequence[:, None] * factor  # the loss is linear in probabilities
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
        mlp, steps = self.shared, [x]

        def widen() -> None:
            steps.append(activate(mlp.up(steps.pop()), mlp.activation))

        def narrow() -> None:
            steps.append(mlp.down(steps.pop()))

        routed = self.routed(x, context, (widen, narrow))
        return routed + (steps[0] if self.gate is None else steps[0] * self.gate(x).sigmoid())


def mixture(spec: ExpertsSpec, regions: Regions) -> nn.Module:
    return MoeWithShared(spec, regions) if spec.shared else Moe(spec, regions)
