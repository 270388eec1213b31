"""Tensor parallelism: each tensor is split over ranks as its spec declares. Nothing is ever padded.

With sequence parallelism, the tokens are scattered over the same ranks everywhere else.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardsmith.config.layout import Layout
from shardsmith.model.hooks import replace_part_modules
from shardsmith.model.kernels.loss import draw_labels, output_loss
from shardsmith.model.kernels.selective_checkpoint import SAVE_MATMUL, saving_result
from shardsmith.model.layers import Linear, Norm
from shardsmith.model.transformer import EmbeddingTable, Transformer
from shardsmith.model.weights import RegionModule, declared_parameters
from shardsmith.parallel.collectives import Group, all_gather, enter, leave, wait
from shardsmith.parallel.linear import SplitLinear
from shardsmith.parallel.shards import Copies


def _log_sum_over_ranks(log_sum: Tensor, group: Group) -> Tensor:
    return wait(all_gather(log_sum[None], group)).logsumexp(0)


class VocabularyPart(EmbeddingTable):
    """Some of a table's rows. The loss that it returns is that of the tokens whose label is among them."""

    def __init__(self, table: EmbeddingTable, group: Group, scattered: bool) -> None:
        super().__init__(table.region)
        self._first_id = table.region.offset[0]
        self._group = group
        self._scattered = scattered

    def look_up(self, ids: Tensor) -> Tensor:
        rows = ids - self._first_id
        clamped = rows.clamp(0, len(self.weight) - 1)
        embedded = super().look_up(clamped) * (clamped == rows)[:, None]  # zeros for other ranks' ids
        return leave(embedded, self._group, self._scattered)

    def logits(self, x: Tensor) -> Tensor:
        return super().logits(enter(x, self._group, self._scattered))

    def loss(self, x: Tensor, labels: Tensor, weights: Tensor, label_keys: Tensor | None, z_loss: float) -> Tensor:
        x = enter(x, self._group, self._scattered)
        if label_keys is not None:
            labels = self._drawn_labels(x, label_keys)
        combine = partial(_log_sum_over_ranks, group=self._group)
        return output_loss(x, self.weight, labels - self._first_id, weights, combine, self.compiled, z_loss)

    def _drawn_labels(self, x: Tensor, label_keys: Tensor) -> Tensor:
        """Each rank draws among its own ids, and the draw with the highest score wins."""
        own_scores, own_ids = draw_labels(x, self.weight, label_keys.flatten(), self._first_id)
        scores = wait(all_gather(own_scores[None], self._group))  # (ranks, tokens)
        ids = wait(all_gather(own_ids[None], self._group))
        return ids.gather(0, scores.argmax(0, keepdim=True))[0]


class ScatteredTable(EmbeddingTable):
    """A whole table that looks up only this rank's tokens."""

    def __init__(self, table: EmbeddingTable, group: Group) -> None:
        super().__init__(table.region)
        self._group = group

    def look_up(self, ids: Tensor) -> Tensor:
        return super().look_up(ids.chunk(self._group.size)[self._group.rank])


class SplitNorm(RegionModule):
    """An RMSNorm over channels that the ranks share out. Some ranks may hold copies of the same channels."""

    weight: nn.Parameter

    def __init__(self, norm: Norm, group: Group) -> None:
        super().__init__()
        region = norm.regions["weight"][0]
        self.declare("weight", [region])
        self._group = group
        self._eps = norm.eps
        self._offset = norm.offset
        self._share = 1 / (region.size[0] * group.size)  # of one channel in the mean

    def forward(self, x: Tensor) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square() * self._share
        mean = enter(leave(squares, self._group, scattered=False), self._group, scattered=False)
        return (x * (mean + self._eps).rsqrt()).to(x.dtype) * (self.weight + self._offset)


class Summed(nn.Module):
    """Shows a module all of a group's tokens, and adds up the ranks' outputs."""

    def __init__(self, inner: nn.Module, group: Group, scattered: bool) -> None:
        super().__init__()
        self.inner = inner
        self._group = group
        self._scattered = scattered

    def forward(self, x: Tensor, *arguments: Any) -> Tensor:
        if self._scattered:
            x = saving_result(SAVE_MATMUL, enter, x, self._group, True)
        else:  # nothing travels, so there is no result to keep
            x = enter(x, self._group, False)
        return saving_result(SAVE_MATMUL, leave, self.inner(x, *arguments), self._group, self._scattered)


class _TensorRanks:
    """The services that `model.hooks.TensorRanks` describes."""

    def __init__(self, layout: Layout, group: Group, expert_group: Group | None) -> None:
        self.size = group.size
        self.rank = group.rank
        self.expert_parts = layout.expert_parts
        self._group = group
        self._expert_group = expert_group
        self._scattered = layout.sequence_parallel
        self._may_fuse = layout.async_tp

    def split_linear(self, linear: Linear) -> nn.Module:
        return SplitLinear(linear, self._group, self._scattered, self._may_fuse)

    def split_norm(self, norm: Norm) -> nn.Module:
        return SplitNorm(norm, self._group)

    def split_table(self, table: EmbeddingTable) -> nn.Module:
        if table.region.spec.split is not None:
            return VocabularyPart(table, self._group, self._scattered)
        return ScatteredTable(table, self._group) if self._scattered else table

    def enter(self, x: Tensor) -> Tensor:
        return enter(x, self._group, self._scattered)

    def summed(self, module: nn.Module, of_experts: bool = False) -> nn.Module:
        group = self._expert_group if of_experts else self._group
        assert group is not None
        return Summed(module, group, self._scattered)

    def counts_of_sequences(self, counts: Tensor, batch: int) -> Tensor:
        copies = self.expert_parts  # neighbours that route the same tokens
        runs_in_sequence = len(counts) * (self.size // copies) // batch
        if runs_in_sequence == 1:
            return counts
        by_rank = wait(all_gather(counts[None], self._group))[::copies]
        by_sequence = by_rank.reshape(batch, runs_in_sequence, -1).sum(1)
        return by_sequence.repeat_interleave(runs_in_sequence, 0).view(by_rank.shape)[self.rank // copies]


def apply_tensor_parallel(
    model: Transformer, layout: Layout, group: Group, neighbours: dict[int, Group], expert_group: Group | None
) -> dict[str, Copies]:
    """Split a model over a group. Return the named tensors that several of its ranks now hold copies of.

    `neighbours` are the ranks that hold the same part as this one, by the number of parts, where that is below tp.
    `expert_group` has the ranks that split an expert with this one, if any do.
    """
    copies = {}
    for owner, attribute, regions in list(declared_parameters(model)):
        holders = expert_group if regions[0].spec.is_expert else group
        if holders is None:
            continue
        owner.declare(attribute, [region.tp_part(holders.rank, holders.size) for region in regions])
        for region in regions:
            num_parts = region.spec.num_parts(holders.size)
            if region.spec.split is None:
                see_different_work = layout.sequence_parallel or region.spec.is_partial
                copies[region.name] = Copies(holders, see_different_work)
            elif num_parts < holders.size:
                copies[region.name] = Copies(neighbours[num_parts], see_different_work=True)

    ranks = _TensorRanks(layout, group, expert_group)
    replace_part_modules(model, lambda module: module.split_tensors(ranks))
    return copies
