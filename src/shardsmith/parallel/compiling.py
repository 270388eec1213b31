"""Compiles each block as one graph, and the loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from shardsmith.model.kernels.attention import compiler_options
from shardsmith.model.layers import Context
from shardsmith.model.transformer import Block, Table

Compute = Callable[[Tensor, Context], Tensor]


def _compiled(compute: Compute) -> Compute:
    """The compiler's options depend on the block's mask and on its device, so they are chosen at each call."""
    # How many rows reach a rank's experts becomes a symbol in the graph. Past its limit of compilations, a block would
    # silently run eagerly: validating, Sophia's extra pass and recomputing only some layers can each double them.
    configured = torch._dynamo.config.patch(capture_scalar_outputs=True, recompile_limit=32)
    by_form: dict[bool, Compute] = {}

    def call(x: Tensor, context: Context) -> Tensor:
        has_block_mask = context.mask is not None and context.mask.blocks is not None
        if has_block_mask not in by_form:
            options = compiler_options(x.device) if has_block_mask else None
            by_form[has_block_mask] = configured(torch.compile(compute, dynamic=False, options=options))
        return by_form[has_block_mask](x, context)

    return call


def compile_blocks(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Block):
            module.compute = _compiled(module.compute)  # type: ignore[method-assign, assignment]
        elif isinstance(module, Table):
            module.compiled = True
