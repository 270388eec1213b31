"""Tensor parallelism: each tensor is split over ranks as its spec declares. Nothing is ever padded.

With sequence parallelism, the tokens are scattered over the same ranks everywhere else.
"""

from functools import partial

import torch
from torch import Tensor, nn

from shardsmith.config.layout import Layout
from shardsmith.model.attention import AttentionCore, LatentAttention
from shardsmith.model.experts import Experts, Meanwhile, Moe
from shardsmith.model.kernels.keeping import MATMUL, kept
from shardsmith.model.kernels.loss import draw_labels, output_loss
from shardsmith.model.layers import Context, Linear, Norm
from shardsmith.model.transformer import Table, Transformer
from shardsmith.model.weights import Weighted, declared_parameters
from shardsmith.parallel.collectives import Group, all_gather, enter, leave, wait
from shardsmith.parallel.linear import SplitLinear
from shardsmith.parallel.shards import Copies


def _log_sum_over_ranks(log_sum: Tensor, group: Group) -> Tensor:
    return wait(all_gather(log_sum[None], group)).logsumexp(0)


class VocabularyPart(Table):
    """Some of a table's rows. The loss that it returns is that of the tokens whose label is among them."""

    def __init__(self, table: Table, group: Group, scattered: bool) -> None:
        super().__init__(region := table.regions["weight"][0])
        self._first, self._group, self._scattered = region.offset[0], group, scattered

    def look_up(self, ids: Tensor) -> Tensor:
        rows = ids - self._first
        clamped = rows.clamp(0, len(self.weight) - 1)
        return leave(super().look_up(clamped) * (clamped == rows)[:, None], self._group, self._scattered)

    def logits(self, x: Tensor) -> Tensor:
        return super().logits(enter(x, self._group, self._scattered))

    def loss(self, x: Tensor, labels: Tensor, weights: Tensor, label_keys: Tensor | None, z_loss: float) -> Tensor:
        x, combine = enter(x, self._group, self._scattered), partial(_log_sum_over_ranks, group=self._group)
        if label_keys is not None:
            drawn = draw_labels(x, self.weight, label_keys.flatten(), self._first)
            scores, ids = (wait(all_gather(own[None], self._group)) for own in drawn)  # (ranks, tokens)
            labels = ids.gather(0, scores.argmax(0, keepdim=True))[0]
        return output_loss(x, self.weight, labels - self._first, weights, combine, self.compiled, z_loss)


class ScatteredTable(Table):
    """A whole table that looks up only this rank's tokens."""

    def __init__(self, table: Table, group: Group) -> None:
        super().__init__(table.regions["weight"][0])
        self._group = group

    def look_up(self, ids: Tensor) -> Tensor:
        return super().look_up(ids.chunk(self._group.size)[self._group.rank])


class SplitNorm(Weighted):
    """An RMSNorm over channels that the ranks share out. Some may hold copies of the same."""

    weight: nn.Parameter

    def __init__(self, norm: Norm, group: Group) -> None:
        super().__init__()
        self.declare("weight", [region := norm.regions["weight"][0]])
        self._group, self._eps, self._offset = group, norm.eps, norm.offset
        self._share = 1 / (region.size[0] * group.size)

    def forward(self, x: Tensor) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square() * self._share
        mean = enter(leave(squares, self._group, scattered=False), self._group, scattered=False)
        return (x * (mean + self._eps).rsqrt()).to(x.dtype) * (self.weight + self._offset)


class SplitMoe(nn.Module):
    """Every rank of the group routes all the group's tokens, and computes its part of each expert's width."""

    def __init__(self, moe: Moe, group: Group, scattered: bool) -> None:
        super().__init__()
        self.moe, self._group, self._scattered = moe, group, scattered
        moe.share = 1 / group.size

    def forward(self, x: Tensor, context: Context, meanwhile: Meanwhile = ()) -> Tensor:
        group, scattered = self._group, self._scattered
        x = kept(MATMUL, enter, x, group, scattered) if scattered else enter(x, group, scattered)
        return kept(MATMUL, leave, self.moe(x, context, meanwhile), group, scattered)


def _over_parts(counts: Tensor, batch: int, group: Group, copies: int) -> Tensor:
    """counts: (runs, experts), of this rank's runs of tokens, which `copies` neighbours route alike."""
    runs_in_sequence = len(counts) * (group.size // copies) // batch
    if runs_in_sequence == 1:
        return counts
    every = wait(all_gather(counts[None], group))[::copies]
    totals = every.reshape(batch, runs_in_sequence, -1).sum(1).repeat_interleave(runs_in_sequence, 0)
    return totals.view(every.shape)[group.rank // copies]


def apply_tensor_parallel(
    model: Transformer, layout: Layout, group: Group, neighbours: dict[int, Group], of_expert: Group | None
) -> dict[str, Copies]:
    """Returns the named tensors that several of the group's ranks now hold copies of.

    `neighbours` are the ranks that hold the same part as this one, by the number of parts, where that is below tp.
    `of_expert` are those that split an expert with it, if any do.
    """
    copies = {}
    expert_parts = layout.expert_parts
    scattered = layout.sequence_parallel
    for owner, attribute, regions in list(declared_parameters(model)):
        if not (ranks := of_expert if isinstance(owner, Experts) else group):
            continue
        owner.declare(attribute, [region.tp_part(ranks.rank, ranks.size) for region in regions])
        for name, spec, *_ in regions:
            if spec.split is None:
                copies[name] = Copies(ranks, see_different_work=scattered or spec.is_partial)
            elif (count := spec.num_parts(ranks.size)) < ranks.size:
                copies[name] = Copies(neighbours[count], see_different_work=True)

    for name, module in list(model.named_modules()):
        if isinstance(module, Linear) and module.regions["weight"][0].spec.split is not None:
            model.set_submodule(name, SplitLinear(module, group, scattered, layout.async_tp))
        elif isinstance(module, Table) and module.regions["weight"][0].spec.split is not None:
            model.set_submodule(name, VocabularyPart(module, group, scattered))
        elif isinstance(module, Table) and scattered:
            model.set_submodule(name, ScatteredTable(module, group))
        elif isinstance(module, Moe):
            module.parts = group.size // expert_parts
            module.over_parts = partial(_over_parts, group=group, copies=expert_parts)
            if of_expert:
                model.set_submodule(name, SplitMoe(module, of_expert, scattered))
        elif isinstance(module, Experts):
            module.share = 1 / expert_parts
        elif isinstance(module, Norm) and module.regions["weight"][0].spec.split is not None:
            model.set_submodule(name, SplitNorm(module, group))
        elif isinstance(module, LatentAttention):
            module.to_all_heads = partial(enter, group=group, scattered=scattered)
        elif isinstance(module, AttentionCore):
            module.heads, module.kv_heads = module.heads // group.size, max(module.kv_heads // group.size, 1)
    return copies
