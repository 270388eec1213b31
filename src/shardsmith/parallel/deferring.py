"""Leaves the linear layers' weight gradients for later, so that the stage before gets its gradient sooner.

PyTorch's own split runs parts of the backward pass twice, and breaks recomputation. Here each layer gets two taps:
tensors without memory, shaped like its input and its output, whose gradients are the operands of its weight gradient.
That takes them out of a compiled backward pass as ordinary results.

This serves the `zero_bubble` schedule, in four steps. Before a block's forward pass, `_set_taps` makes the taps. In the
backward pass, `SplitLinear` returns its input and its output's gradient as if they were the taps' gradients.
`_Taps.backward` receives those two, and queues their matmul. The schedule later runs the queue, through `take`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardsmith.model.block import Block
from shardsmith.model.layers import Linear
from shardsmith.parallel.linear import SplitLinear


class DeferredGradients:
    """The weight gradients of one stage that are still to be computed."""

    def __init__(self) -> None:
        self._queue: list[tuple[Tensor, Callable[[], Tensor]]] = []

    def add(self, weight: Tensor, compute: Callable[[], Tensor]) -> None:
        self._queue.append((weight, compute))

    def take(self) -> Callable[[], None]:
        """Return a function that does the work which was queued since the last call."""
        queue = self._queue
        self._queue = []

        @torch.no_grad()
        def run() -> None:
            while queue:
                weight, compute = queue.pop()
                if weight.grad is None:
                    weight.grad_dtype = torch.float32  # FSDP reduces such a gradient as it is
                    weight.grad = compute().float()
                else:
                    weight.grad += compute()

        return run


class _Taps(torch.autograd.Function):
    """Makes a layer's two taps, and queues its weight gradient once both have their gradients."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, linear: SplitLinear, rows: int, deferred: DeferredGradients) -> Any:
        ctx.weight = weight
        ctx.linear = linear
        ctx.deferred = deferred
        return tuple(weight.new_empty_strided(shape, (0, 0)) for shape in linear.operand_shapes(rows))

    @staticmethod
    def backward(ctx: Any, x: Tensor, grad: Tensor) -> tuple[None, ...]:
        ctx.deferred.add(ctx.weight, partial(ctx.linear.weight_gradient, x, grad))
        return None, None, None, None


def _set_taps(linears: list[SplitLinear], deferred: DeferredGradients, _: nn.Module, inputs: tuple[Any, ...]) -> None:
    for linear in linears:
        linear.taps = _Taps.apply(linear.weight, linear, len(inputs[0]), deferred)


def defer_weight_gradients(model: nn.Module) -> DeferredGradients:
    """Give every linear layer of a model's blocks its taps. Return the queue that their gradients go to."""
    deferred = DeferredGradients()
    for block in [module for module in model.modules() if isinstance(module, Block)]:
        for name, module in list(block.named_modules()):
            if isinstance(module, Linear):
                block.set_submodule(name, SplitLinear(module))
        linears = [module for module in block.modules() if isinstance(module, SplitLinear)]
        block.register_forward_pre_hook(partial(_set_taps, linears, deferred))
    return deferred
