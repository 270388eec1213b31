"""A linear layer as tensor parallelism and the zero-bubble schedule need it."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shardsmith.model.kernels.matmul import affine, matmul
from shardsmith.model.layers import Linear
from shardsmith.model.weights import Weighted
from shardsmith.parallel.collectives import Group, all_gather, leave, sum_parts, wait


class DeferredGradients:
    """Weight gradients that a backward pass has left for later, so that the stage before gets its gradient sooner."""

    def __init__(self) -> None:
        self._queue: list[tuple[Tensor, Callable[[], Tensor]]] = []

    def add(self, weight: Tensor, compute: Callable[[], Tensor]) -> None:
        self._queue.append((weight, compute))

    def take(self) -> Callable[[], None]:
        """The work queued since the last call, as a function."""
        queue, self._queue = self._queue, []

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


class _SplitLinear(torch.autograd.Function):
    """With a group, the weight is some of the output's rows, and the input's gradient is summed over the group.

    That sum travels while the weight's gradient is computed. A scattered input is saved as it came, and gathered again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: Group | None,
        scattered: bool,
        deferred: DeferredGradients | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.group, ctx.scattered, ctx.deferred, ctx.has_bias = group, scattered, deferred, bias is not None
        if deferred is not None:
            ctx.parameter = weight  # under recomputation, the saved one comes back detached
        return affine(wait(all_gather(x, group)) if group and scattered else x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        group, gathers = ctx.group, ctx.group is not None and ctx.scattered
        whole_x = all_gather(x, group) if gathers and ctx.deferred is None else x
        grad_x: Any = matmul(grad, weight)
        if group is not None:
            grad_x = sum_parts(grad_x, group, ctx.scattered)
        if ctx.deferred is None:
            grad_weight = matmul(grad.T, wait(whole_x) if gathers else x)
        else:
            grad_weight = None
            ctx.deferred.add(ctx.parameter, lambda: matmul(grad.T, wait(all_gather(x, group)) if gathers else x))
        grad_bias = grad.sum(0) if ctx.has_bias else None
        return grad_x if group is None else wait(grad_x), grad_weight, grad_bias, None, None, None


class SplitLinear(Weighted):
    """Takes the place of a `Linear` whose regions have been narrowed to this rank's part of its outputs or inputs."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self, linear: Linear, split: Literal["outputs", "inputs"] | None, group: Group | None, scattered: bool
    ) -> None:
        super().__init__()
        self.split, self.group, self.scattered = split, group, scattered
        self.deferred: DeferredGradients | None = None
        for attribute in ("weight", "bias"):
            self.declare(attribute, linear.regions.get(attribute, []))

    def forward(self, x: Tensor) -> Tensor:
        if self.split != "inputs":
            return _SplitLinear.apply(x, self.weight, self.bias, self.group, self.scattered, self.deferred)
        assert self.group is not None
        part = _SplitLinear.apply(x, self.weight, None, None, False, self.deferred)
        y = leave(part, self.group, self.scattered)
        return y if self.bias is None else y + self.bias


def defer_weight_gradients(model: nn.Module) -> DeferredGradients:
    """Of the linear layers. PyTorch's own split runs parts of the backward pass twice, and breaks recomputation."""
    deferred = DeferredGradients()
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Linear):
                child = SplitLinear(child, None, None, False)
                setattr(parent, name, child)
            if isinstance(child, SplitLinear):
                child.deferred = deferred
                child.forward = torch.compiler.disable(child.forward)  # type: ignore[method-assign]
    return deferred
