"""Recomputation: drop activations in the forward pass, and compute them again in the backward pass."""

from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardsmith.config.layout import Layout
from shardsmith.model.block import Block
from shardsmith.model.context import Context
from shardsmith.model.hooks import replace_part_modules
from shardsmith.model.kernels.selective_checkpoint import SAVE_ALWAYS, SAVE_MATMUL, SAVE_MLP_UP, checkpoint_selectively
from shardsmith.model.transformer import Transformer

# For each level of recomputation by operator, the lowest priority of a result that is saved. "pointwise" keeps the
# results of all matmuls, and repeats only what lies between them. "mlp" also repeats an MLP's first matmul, and
# "matmuls" keeps only the calls that are never repeated, such as attention's kernel.
_LOWEST_SAVED = {"pointwise": SAVE_MLP_UP, "mlp": SAVE_MATMUL, "matmuls": SAVE_ALWAYS}


class Recomputed(nn.Module):
    """Runs modules one after another, and saves only the first one's input."""

    def __init__(self, modules: list[nn.Module], has_dropout: bool) -> None:
        super().__init__()
        self.inner = nn.ModuleList(modules)
        self._has_dropout = has_dropout

    def forward(self, x: Tensor, *shared: Any) -> Tensor:
        return checkpoint(self._run, x, *shared, use_reentrant=False, preserve_rng_state=self._has_dropout)

    def _run(self, x: Tensor, *shared: Any) -> Tensor:
        for module in self.inner:
            x = module(x, *shared)
        return x


def _recompute_by_operator(block: Block, lowest_saved: int, splits_context: bool) -> None:
    """Repeat all of a block's forward pass, except for the calls that its modules mark as worth keeping."""
    replace_part_modules(block, lambda module: module.save_results(splits_context))

    def compute(block: Block, x: Tensor, context: Context) -> Tensor:
        return checkpoint_selectively(lowest_saved, partial(Block.compute, block), x, context)

    block.compute = MethodType(compute, block)  # type: ignore[method-assign]


def _recompute_layers(model: Transformer, layout: Layout, has_dropout: bool) -> None:
    """Repeat whole layers in the backward pass.

    With the `uniform` method all layers are repeated, and one input is saved for each group of `recompute_layers`. With
    the other method, only the stage's first `recompute_layers` layers are repeated, each by itself.
    """
    blocks = list(model.blocks)
    count = layout.recompute_layers
    if layout.recompute_method == "uniform":
        groups = (blocks[start : start + count] for start in range(0, len(blocks), count))
        model.blocks = nn.ModuleList(Recomputed(group, has_dropout) for group in groups)
        model.prediction_blocks = nn.ModuleList(Recomputed([block], has_dropout) for block in model.prediction_blocks)
    else:
        model.blocks = nn.ModuleList([Recomputed([block], has_dropout) for block in blocks[:count]] + blocks[count:])


def apply_recompute(model: Transformer, layout: Layout) -> None:
    """Apply `layout.recompute` to a model."""
    # Only attention's dropout draws from PyTorch's generator, whose state must then be restored.
    has_dropout = any(attention.attention_dropout for attention in model.shape.attentions)
    if layout.recompute == "full":
        _recompute_layers(model, layout, has_dropout)
    elif layout.recompute == "selective":
        replace_part_modules(model, lambda module: module.recompute_core(lambda core: Recomputed([core], has_dropout)))
    elif layout.recompute in _LOWEST_SAVED:
        for block in [module for module in model.modules() if isinstance(module, Block)]:
            _recompute_by_operator(block, _LOWEST_SAVED[layout.recompute], splits_context=layout.cp > 1)
