"""What torch.compile must be told: which functions to call as they are, and which results not to keep."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Function = TypeVar("Function", bound=Callable[..., Any])


def opaque(like: Callable[..., Any]) -> Callable[[Function], Function]:
    """For a function that loops over, or branches on, values on the host. Tracing it would break the graph.

    `like` takes the same arguments, and returns empty tensors with the results' shapes and strides. The function has
    no gradient, and must not return its input. Run eagerly, it costs no dispatch.
    """

    def decorate(function: Function) -> Function:
        name = function.__name__.lstrip("_")
        torch.library.custom_op(f"shardsmith::{name}", function, mutates_args=()).register_fake(like)
        operator = getattr(torch.ops.shardsmith, name).default

        def call(*arguments: Any) -> Any:
            return operator(*arguments) if torch.compiler.is_compiling() else function(*arguments)

        return cast(Function, call)

    return decorate


def not_kept(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it. Compiled, the backward pass calls it again, and keeps only its arguments."""
    if torch.compiler.is_compiling():
        return checkpoint(function, *arguments, use_reentrant=False)
    return function(*arguments)


@opaque(like=lambda x, _: x.new_empty(x.shape))
def _copy_after(x: Tensor, other: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def only_after(x: Tensor, other: Tensor) -> Tensor:
    """The values of x. To the compiler they are new, and exist only once `other` does."""
    return _copy_after(x, other) if torch.compiler.is_compiling() else x


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _copy_after(x, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def copied(x: Tensor) -> Tensor:
    """Copy a view, so that saving it does not keep all that it is a view of. The compiler would drop a plain copy."""
    return _Copy.apply(x)


@opaque(like=lambda other: other.new_empty(()))
def _one_after(other: Tensor) -> Tensor:
    return other.new_ones(())


def read_after(x: Tensor, other: Tensor) -> Tensor:
    """As `only_after` but with no copy, for an x that only pointwise kernels read."""
    return x * _one_after(other) if torch.compiler.is_compiling() else x
