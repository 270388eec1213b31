"""Hints for torch.compile: which functions not to trace, which results not to save, and what must run after what."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Function = TypeVar("Function", bound=Callable[..., Any])


def opaque(like: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make a decorator that registers a function as a custom operator, which the compiler calls without tracing it.

    This is for a function that loops over, or branches on, values on the host, where tracing would break the graph.
    The function has no gradient, takes its arguments by position, and must not return its input. Run eagerly, it is
    called directly and costs no dispatch.

    `like` is the operator's fake implementation: it takes the same arguments, and returns empty tensors with the
    results' shapes and strides.
    """

    def decorate(function: Function) -> Function:
        name = function.__name__.lstrip("_")
        definition = torch.library.custom_op(f"shardsmith::{name}", function, mutates_args=())
        definition.register_fake(like)
        operator = getattr(torch.ops.shardsmith, name).default

        def call(*arguments: Any) -> Any:
            if torch.compiler.is_compiling():
                return operator(*arguments)
            return function(*arguments)

        return cast(Function, call)

    return decorate


def always_recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a cheap function, save only its arguments, and call it again in the backward pass, compiled or not."""
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def recomputed_in_backward(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`. Compiled code saves only the arguments, and calls the function again in the backward pass."""
    if torch.compiler.is_compiling():
        return checkpoint(function, *arguments, use_reentrant=False)
    return function(*arguments)


@opaque(like=lambda x, dependency: x.new_empty(x.shape))
def _copy_after(x: Tensor, dependency: Tensor) -> Tensor:
    """Copy x. The compiler cannot see that `dependency` is unused, so it computes that first."""
    return x.clone(memory_format=torch.contiguous_format)


@opaque(like=lambda dependency: dependency.new_empty(()))
def _one_after(dependency: Tensor) -> Tensor:
    """Return the scalar 1. The compiler cannot see its value, so it computes `dependency` first."""
    return dependency.new_ones(())


def only_after(x: Tensor, other: Tensor) -> Tensor:
    """Return the values of x. To the compiler they are a new tensor, which exists only once `other` does."""
    if torch.compiler.is_compiling():
        return _copy_after(x, other)
    return x


def read_after(x: Tensor, other: Tensor) -> Tensor:
    """Return the values of x, which the compiler may not read until `other` exists.

    Unlike `only_after` this makes no copy, provided that only pointwise kernels read the result.
    """
    if torch.compiler.is_compiling():
        return x * _one_after(other)
    return x


class _Copy(torch.autograd.Function):
    """A copy that the compiler cannot remove, and through which the gradient passes unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _copy_after(x, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def copy_of_view(x: Tensor) -> Tensor:
    """Copy a view, so that saving it does not hold on to its whole base. The compiler would drop a plain copy."""
    return _Copy.apply(x)
