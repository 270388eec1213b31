"""PyTorch's fused AdamW, which divides the gradients and updates in one pass."""

from typing import TYPE_CHECKING

from shardsmith.optim.base import Optimizer

if TYPE_CHECKING:
    from torch import Tensor


class AdamW(Optimizer):
    """AdamW, with weight decay on matrices only."""

    moment_names = ("exp_avg", "exp_avg_sq")
    own_keys = ("betas", "eps")

    def update(self, lr: float, divisor: "Tensor", skip: "Tensor", batch_tokens: int) -> None:
        import torch

        settings = self.settings
        for work in self.moments.for_update(divisor, skip, "increments", decay=1 - lr * settings.weight_decay):
            averages, squared_averages = work.moments
            are_matrices = work.weights[0].ndim > 1
            # The last two arguments are meant for loss scaling: the kernel divides the gradients by `grad_scale`, and
            # changes nothing if `found_inf` is 1. So the host need not know whether the step is skipped.
            torch._fused_adamw_(
                work.weights,
                work.gradients,
                averages,
                squared_averages,
                [],  # AMSGrad's maxima
                [work.num_updates] * len(work.weights),
                lr=lr,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                weight_decay=settings.weight_decay if are_matrices else 0.0,
                eps=settings.eps,
                amsgrad=False,
                maximize=False,
                grad_scale=work.divisor,
                found_inf=work.skip,
            )
