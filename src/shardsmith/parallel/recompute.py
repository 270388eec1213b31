"""Recomputation: drop activations in the forward pass, and compute them again in the backward pass."""

from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardsmith.config.layout import Layout
from shardsmith.model.attention import Attention, AttentionCore, LatentAttention
from shardsmith.model.kernels.keeping import ALWAYS, MATMUL, WIDE, kept, recomputed
from shardsmith.model.layers import Context, Linear, Mlp
from shardsmith.model.transformer import Block, Transformer
from shardsmith.parallel.linear import SplitLinear

_LEAST_KEPT = {"pointwise": WIDE, "mlp": MATMUL, "matmuls": ALWAYS}


class Recomputed(nn.Module):
    """Runs modules one after another, and keeps only the first one's input."""

    def __init__(self, modules: list[nn.Module], has_dropout: bool) -> None:
        super().__init__()
        self.inner, self._has_dropout = nn.ModuleList(modules), has_dropout

    def forward(self, x: Tensor, *shared: Any) -> Tensor:
        return checkpoint(self._run, x, *shared, use_reentrant=False, preserve_rng_state=self._has_dropout)

    def _run(self, x: Tensor, *shared: Any) -> Tensor:
        for module in self.inner:
            x = module(x, *shared)
        return x


class Kept(nn.Module):
    def __init__(self, inner: nn.Module, worth: int) -> None:
        super().__init__()
        self.inner, self._worth = inner, worth

    def forward(self, *inputs: Any) -> Tensor:
        return kept(self._worth, self.inner, *inputs)


def _recompute_by_operator(block: Block, least: int, splits_context: bool) -> None:
    """Marks the linear layers and attention. The experts and context parallelism mark their own calls."""
    worths: dict[nn.Module, int] = {module.up: WIDE for module in block.modules() if isinstance(module, Mlp)}
    is_plain = not block.dropout and block.merge is None and isinstance(block.mlp_out_norm, nn.Identity)
    if is_plain and isinstance(block.mlp, Mlp):  # nothing needs its result, so it is neither kept nor repeated
        worths[block.mlp.down] = ALWAYS
    for name, module in list(block.named_modules()):
        if isinstance(module, Linear | SplitLinear):
            block.set_submodule(name, Kept(module, worths.get(module, MATMUL)))
        elif isinstance(module, AttentionCore) and not splits_context:
            module.kernel = partial(kept, ALWAYS, module.kernel)
    if splits_context:  # as a whole, or its operands would be kept both before and after they travel
        block.attention = Kept(block.attention, MATMUL)

    def compute(block: Block, x: Tensor, context: Context) -> Tensor:
        return recomputed(least, partial(Block.compute, block), x, context)

    block.compute = MethodType(compute, block)  # type: ignore[method-assign]


def apply_recompute(model: Transformer, layout: Layout) -> None:
    blocks, count = list(model.blocks), layout.recompute_layers
    has_dropout = any(one.attention_dropout for one in model.shape.attentions)  # no other draws from the generator
    if layout.recompute == "full" and layout.recompute_method == "uniform":
        model.prediction_blocks = nn.ModuleList(Recomputed([block], has_dropout) for block in model.prediction_blocks)
    if layout.recompute in _LEAST_KEPT:
        for block in [module for module in model.modules() if isinstance(module, Block)]:
            _recompute_by_operator(block, _LEAST_KEPT[layout.recompute], layout.cp > 1)
    elif layout.recompute == "selective":
        for attention in [module for module in model.modules() if isinstance(module, Attention | LatentAttention)]:
            attention.core = Recomputed([attention.core], has_dropout)
    elif layout.recompute == "full" and layout.recompute_method == "uniform":
        groups = (blocks[start : start + count] for start in range(0, len(blocks), count))
        model.blocks = nn.ModuleList(Recomputed(group, has_dropout) for group in groups)
    elif layout.recompute == "full":
        model.blocks = nn.ModuleList([Recomputed([block], has_dropout) for block in blocks[:count]] + blocks[count:])
