"""Compiles each block as one graph, and the loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardsmith.model.block import Block
from shardsmith.model.context import Context
from shardsmith.model.kernels.attention import flex_compiler_options
from shardsmith.model.transformer import EmbeddingTable
from shardsmith.parallel.expert import RemoteExperts

Compute = Callable[[Tensor, Context], Tensor]


def _compiled(compute: Compute, options: dict[str, Any]) -> Compute:
    """Compile a block. Further options depend on its mask and on its device, so they are chosen at each call."""
    # How many rows reach a rank's experts becomes a symbol in the graph. Past its limit of compilations, a block would
    # silently run eagerly: validating, Sophia's extra pass and recomputing only some layers can each double them.
    configured = torch._dynamo.config.patch(capture_scalar_outputs=True, recompile_limit=32)
    by_form: dict[bool, Compute] = {}  # by whether the mask is one of FlexAttention's

    def call(x: Tensor, context: Context) -> Tensor:
        has_block_mask = context.mask is not None and context.mask.blocks is not None
        if has_block_mask not in by_form:
            further = flex_compiler_options(x.device) if has_block_mask else {}
            by_form[has_block_mask] = configured(torch.compile(compute, dynamic=False, options=options | further))
        return by_form[has_block_mask](x, context)

    return call


def _options_for(block: Block) -> dict[str, Any]:
    if any(isinstance(module, RemoteExperts) for module in block.modules()):
        # To save memory, the compiler would start an exchange of rows only just before it is waited for.
        return {"reorder_for_peak_memory": False}
    return {}


def compile_blocks(model: nn.Module) -> None:
    """Have each block of a model, and its loss, compiled when it is first called."""
    for module in model.modules():
        if isinstance(module, Block):
            module.compute = _compiled(module.compute, _options_for(module))  # type: ignore[method-assign, assignment]
        elif isinstance(module, EmbeddingTable):
            module.compiled = True
