"""Tensor parallelism: heads, the MLP's width and the vocabulary are split over ranks. Nothing is ever padded.

With sequence parallelism, the tokens are scattered over the same ranks everywhere else.
"""

from functools import partial

from torch import Tensor, nn

from shardsmith.model.experts import Moe
from shardsmith.model.kernels.loss import draw_labels, output_loss
from shardsmith.model.layers import Attention, AttentionCore, Context, Mlp
from shardsmith.model.transformer import Block, Table, Transformer
from shardsmith.model.weights import Region, Weighted, declared_parameters
from shardsmith.parallel.collectives import Group, all_gather, enter, leave, wait
from shardsmith.parallel.linear import SplitLinear
from shardsmith.parallel.shards import Copies


def _part(region: Region, dim: int, index: int, count: int) -> Region:
    """One of `count` nearly equal parts."""
    start, end = (region.shape[dim] * edge // count for edge in (index, index + 1))
    return region.narrow(dim, start, end - start)


def _narrow(module: Weighted, attribute: str, dim: int, group: Group) -> None:
    module.declare(attribute, [_part(r, dim, group.rank, group.size) for r in module.regions.get(attribute, [])])


def _log_sum_over_ranks(log_sum: Tensor, group: Group) -> Tensor:
    return wait(all_gather(log_sum[None], group)).logsumexp(0)


class VocabularyPart(Table):
    """Some of a table's rows. The loss that it returns is that of the tokens whose label is among them."""

    def __init__(self, table: Table, group: Group, scattered: bool) -> None:
        (whole,) = table.regions["weight"]
        super().__init__(_part(whole, 0, group.rank, group.size))
        self._first, self._group, self._scattered = self.regions["weight"][0].offset[0], group, scattered

    def look_up(self, ids: Tensor) -> Tensor:
        rows = ids - self._first
        clamped = rows.clamp(0, len(self.weight) - 1)
        return leave(super().look_up(clamped) * (clamped == rows)[:, None], self._group, self._scattered)

    def logits(self, x: Tensor) -> Tensor:
        return super().logits(enter(x, self._group, self._scattered))

    def loss(self, x: Tensor, labels: Tensor, weights: Tensor, label_keys: Tensor | None) -> Tensor:
        x, combine = enter(x, self._group, self._scattered), partial(_log_sum_over_ranks, group=self._group)
        if label_keys is not None:
            drawn = draw_labels(x, self.weight, label_keys.flatten(), self._first)
            scores, ids = (wait(all_gather(own[None], self._group)) for own in drawn)  # (ranks, tokens)
            labels = ids.gather(0, scores.argmax(0, keepdim=True))[0]
        return output_loss(x, self.weight, labels - self._first, weights, combine, self.compiled)


class ScatteredTable(Table):
    """A whole table that looks up only this rank's tokens."""

    def __init__(self, table: Table, group: Group) -> None:
        super().__init__(table.regions["weight"][0])
        self._group = group

    def look_up(self, ids: Tensor) -> Tensor:
        return super().look_up(ids.chunk(self._group.size)[self._group.rank])


class SplitMoe(nn.Module):
    """Every rank routes all the tokens, and computes its part of each expert's width."""

    def __init__(self, moe: Moe, group: Group, scattered: bool) -> None:
        super().__init__()
        self.moe, self._group, self._scattered = moe, group, scattered
        moe.share = 1 / group.size
        _narrow(moe.experts, "up", 0, group)
        _narrow(moe.experts, "down", 1, group)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return leave(self.moe(enter(x, self._group, self._scattered), context), self._group, self._scattered)


def _split_attention(attention: Attention, group: Group, scattered: bool) -> None:
    core, qkv = attention.core, attention.qkv
    assert isinstance(core, AttentionCore)
    kv_parts = min(group.size, core.kv_heads)  # with fewer heads than ranks, neighbours hold copies of one
    for attribute, (query, *key_value) in list(qkv.regions.items()):
        parts = [_part(region, 0, group.rank * kv_parts // group.size, kv_parts) for region in key_value]
        qkv.declare(attribute, [_part(query, 0, group.rank, group.size), *parts])
    core.heads, core.kv_heads = core.heads // group.size, core.kv_heads // kv_parts
    _narrow(attention.out, "weight", 1, group)
    attention.register_module("qkv", SplitLinear(qkv, "outputs", group, scattered))
    attention.register_module("out", SplitLinear(attention.out, "inputs", group, scattered))


def _split_mlp(mlp: Mlp, group: Group, scattered: bool) -> None:
    _narrow(mlp.up, "weight", 0, group)
    _narrow(mlp.up, "bias", 0, group)
    _narrow(mlp.down, "weight", 1, group)
    mlp.register_module("up", SplitLinear(mlp.up, "outputs", group, scattered))
    mlp.register_module("down", SplitLinear(mlp.down, "inputs", group, scattered))


def apply_tensor_parallel(
    model: Transformer, group: Group, kv_copies: Group | None, scattered: bool
) -> dict[str, Copies]:
    """Returns the named tensors that several of the group's ranks now hold copies of."""
    for name in ("embedding", "output"):
        if table := getattr(model, name):
            setattr(model, name, VocabularyPart(table, group, scattered))
    if model.position_embedding and scattered:
        model.position_embedding = ScatteredTable(model.position_embedding, group)
    for block in model.blocks:
        assert isinstance(block, Block)
        _split_attention(block.attention, group, scattered)
        if isinstance(block.mlp, Mlp):
            _split_mlp(block.mlp, group, scattered)
        elif isinstance(block.mlp, Moe):
            block.mlp = SplitMoe(block.mlp, group, scattered)

    copies = {}
    for region in (region for _, _, regions in declared_parameters(model) for region in regions):
        part = region.name.split(".")[-2]
        if part in ("key", "value") and kv_copies:
            copies[region.name] = Copies(kv_copies, see_different_work=True)
        elif region.size == region.shape:
            is_inside_split = part in ("query_norm", "key_norm", "router")
            copies[region.name] = Copies(group, see_different_work=scattered or is_inside_split)
    return copies
