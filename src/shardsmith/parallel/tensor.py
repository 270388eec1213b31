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
    """Turn each token's log-sum-exp over this rank's part of the vocabulary into that over all of it: (tokens, 1)."""
    return wait(all_gather(log_sum[None], group)).logsumexp(0)


def _total(x: Tensor, group: Group) -> Tensor:
    """All-reduce in both passes: the terms of x, and then the gradients of the ranks that each used the sum."""
    return enter(leave(x, group, scattered=False), group, scattered=False)


class VocabularyPart(EmbeddingTable):
    """Some of a table's rows. The loss that it returns is that of the tokens whose label is among them.

    Each token's label lies on exactly one rank, so the ranks' losses add up to the whole loss.
    """

    def __init__(self, table: EmbeddingTable, group: Group, scattered: bool) -> None:
        super().__init__(table.region)
        self._first_id = table.region.offset[0]
        self._group = group
        self._scattered = scattered

    def look_up(self, ids: Tensor) -> Tensor:
        """Return the rows of `ids`. The rank that holds a row supplies it, and the others add zeros to it."""
        rows = ids - self._first_id
        clamped = rows.clamp(0, len(self.weight) - 1)
        embedded = super().look_up(clamped) * (clamped == rows)[:, None]  # zeros for other ranks' ids
        return leave(embedded, self._group, self._scattered)

    def logits(self, x: Tensor) -> Tensor:
        """Return the logits of all the group's tokens, for this rank's part of the vocabulary only."""
        return super().logits(enter(x, self._group, self._scattered))

    def loss(self, x: Tensor, labels: Tensor, weights: Tensor, label_keys: Tensor | None, z_loss: float) -> Tensor:
        x = enter(x, self._group, self._scattered)
        if label_keys is not None:
            labels = self._drawn_labels(x, label_keys)
        combine = partial(_log_sum_over_ranks, group=self._group)
        # A label of another rank now lies outside this table's rows, which is how `output_loss` recognises it.
        return output_loss(x, self.weight, labels - self._first_id, weights, combine, self.compiled, z_loss)

    def _drawn_labels(self, x: Tensor, label_keys: Tensor) -> Tensor:
        """Draw a label for each token from the model's softmax over the whole vocabulary, as (tokens,).

        Each rank finds the highest noisy logit among its own ids (see `draw_labels`), and the highest of those wins.
        """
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
        # The weight of one channel in the mean over all ranks. Copied channels enter both the sum and this count
        # equally often, so they leave the mean as it is.
        self._share = 1 / (region.size[0] * group.size)

    def forward(self, x: Tensor) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square() * self._share
        mean = _total(squares, self._group)
        return (x * (mean + self._eps).rsqrt()).to(x.dtype) * (self.weight + self._offset)


class Summed(nn.Module):
    """Shows a module all of a group's tokens, and adds up the ranks' outputs.

    Its collectives are marked with `SAVE_MATMUL`, the priority that they share with most matmuls. So the levels of
    recomputation that keep those matmuls' results keep these too, and do not communicate a second time.
    """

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

    def total(self, x: Tensor) -> Tensor:
        return _total(x, self._group)

    def summed(self, module: nn.Module, of_experts: bool = False) -> nn.Module:
        group = self._expert_group if of_experts else self._group
        assert group is not None
        return Summed(module, group, self._scattered)

    def counts_of_sequences(self, counts: Tensor, batch: int) -> Tensor:
        """Return, for each run of this rank's tokens, how often its whole sequence chose each expert.

        The balancing loss needs counts by sequence, but a rank may route only a part of one. So `Moe` cuts its tokens
        into runs: stretches of equal length that each lie inside one sequence. `counts` and the result are both (runs,
        experts), and `batch` is the number of sequences in the micro batch.

        For example, when two ranks share out three sequences, each has three runs of half a sequence. The middle
        sequence is the last run of rank 0 and the first of rank 1, and both runs get the sum of their counts.
        """
        # The neighbouring ranks that split one expert all route the same tokens, so their counts are copies.
        copies = self.expert_parts
        runs_in_sequence = len(counts) * (self.size // copies) // batch
        if runs_in_sequence == 1:  # each run is a whole sequence already
            return counts
        by_rank = wait(all_gather(counts[None], self._group))[::copies]  # (ranks / copies, runs, experts)
        by_sequence = by_rank.reshape(batch, runs_in_sequence, -1).sum(1)  # (batch, experts)
        # Give every run the sum of its sequence, and take this rank's runs out of those of all ranks.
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
                # Every rank holds all of this tensor. If each applies it to its own tokens, or between split matmuls
                # (`is_partial`), it gets only a term of the gradient, and `reconcile_copies` must sum those.
                see_different_work = layout.sequence_parallel or region.spec.is_partial
                copies[region.name] = Copies(holders, see_different_work)
            elif num_parts < holders.size:  # as with fewer KV heads than ranks
                copies[region.name] = Copies(neighbours[num_parts], see_different_work=True)

    ranks = _TensorRanks(layout, group, expert_group)
    replace_part_modules(model, lambda module: module.split_tensors(ranks))
    return copies
