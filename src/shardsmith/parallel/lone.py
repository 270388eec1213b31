"""Lone weights: those that no other data parallel rank holds, so that there is nothing to gather or to reduce.

FSDP would still copy them, and their gradients, into and out of its buffers. Here a weight is cast once a step, and its
gradients are added up in fp32 where they arrive. That is all the weights of a model without data or context
parallelism, and the experts of one whose `ep` takes all of those ranks.
"""

import torch
from torch import Tensor, nn

from shardsmith.devices.kernels import on_cpu
from shardsmith.model.kernels.pointwise import add_into_fp32
from shardsmith.model.weights import declared_parameters


def _sum_in_fp32(first: Tensor, second: Tensor) -> Tensor:
    """Add two 16-bit tensors without rounding their sum to 16 bits."""
    if on_cpu(first):
        total = first.float()
        add_into_fp32(total, second)
        return total
    # An fp32 operand makes the kernel compute in fp32, so this is one pass and `first.float() + second` two.
    return torch.addcmul(first, second, first.new_ones(1, dtype=torch.float32))


class LoneWeight:
    """One parameter's fp32 weights, the copy of them that the model computes with, and the sum of its gradients."""

    def __init__(self, allocated: nn.Parameter, dtype: torch.dtype) -> None:
        """Take over the fp32 parameter `allocated`, for a model that computes in `dtype`."""
        self.weights = allocated.detach()
        self.parameter = allocated
        self.gradient: Tensor | None = None  # a step's first term stays in 16 bits until there is a second
        self.is_cast = dtype != torch.float32
        if self.is_cast:
            self.parameter = nn.Parameter(torch.empty_like(allocated, dtype=dtype))
            self.release()
        self.parameter.register_post_accumulate_grad_hook(lambda _: self._take_16_bit_term())

    def _take_16_bit_term(self) -> None:
        """Add the gradient that autograd has just left to the sum.

        A gradient in fp32 stays in the parameter until the step ends, since autograd or the zero-bubble schedule adds
        to it there.
        """
        term = self.parameter.grad
        if term is None or term.dtype == torch.float32:
            return
        self.parameter.grad = None
        if self.gradient is None:
            self.gradient = term
        elif self.gradient.dtype == torch.float32:
            add_into_fp32(self.gradient, term)
        else:
            self.gradient = _sum_in_fp32(self.gradient, term)

    def finish_gradient(self) -> None:
        """Leave the step's whole gradient in `gradient`, in fp32."""
        if self.parameter.grad is not None:
            self.gradient = self.parameter.grad
            self.parameter.grad = None
        elif self.gradient is not None:
            self.gradient = self.gradient.float()

    @property
    def is_released(self) -> bool:
        """Whether the 16-bit copy has no memory at present."""
        return self.parameter.untyped_storage().nbytes() < self.parameter.nbytes

    def release(self) -> None:
        """Free the 16-bit copy. The parameter stays the same object, so compiled blocks need not compile again."""
        if self.is_cast:
            self.parameter.untyped_storage().resize_(0)


class LoneWeights:
    """All the lone weights of a rank."""

    def __init__(self) -> None:
        self.by_parameter: dict[Tensor, LoneWeight] = {}

    def adopt(self, model: nn.Module, owners: list[nn.Module], dtype: torch.dtype) -> None:
        """Take over the allocated parameters of `owners`, which are `model` or parts of it."""
        adopted = []
        for owner in owners:
            for module, attribute, _ in declared_parameters(owner):
                weight = LoneWeight(getattr(module, attribute), dtype)
                module.register_parameter(attribute, weight.parameter)
                adopted.append(weight)
        self.by_parameter |= {weight.parameter: weight for weight in adopted}
        if adopted:
            model.register_forward_pre_hook(lambda *_: _cast_if_released(adopted))

    def release(self) -> None:
        """Free the 16-bit copies, which the update would leave out of date. The next forward pass casts them anew."""
        for weight in self.by_parameter.values():
            weight.release()

    def finish_gradients(self) -> None:
        """Leave every sum in fp32, after a step's last backward pass. The 16-bit weights first make room for that."""
        self.release()
        for weight in self.by_parameter.values():
            weight.finish_gradient()

    def drop_gradients(self) -> None:
        for weight in self.by_parameter.values():
            weight.gradient = None


@torch.no_grad()
def _cast_if_released(weights: list[LoneWeight]) -> None:
    """Give the 16-bit copies memory again, and fill them from the fp32 weights."""
    if not weights[0].is_released:  # an earlier pass of this step has cast them
        return
    for weight in weights:
        weight.parameter.untyped_storage().resize_(weight.parameter.nbytes)
    copies: list[Tensor] = [weight.parameter for weight in weights]
    originals = [weight.weights for weight in weights]
    torch._foreach_copy_(copies, originals)
