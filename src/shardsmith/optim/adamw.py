"""PyTorch's fused AdamW, which divides the gradients and updates in one pass."""

from typing import TYPE_CHECKING

from shardsmith.optim import Optimizer

if TYPE_CHECKING:
    from torch import Tensor


class AdamW(Optimizer):
    moment_names, own_keys = ("exp_avg", "exp_avg_sq"), ("eps",)

    def update(self, lr: float, divisor: "Tensor", skip: "Tensor", batch_tokens: int) -> None:
        import torch

        settings = self.settings
        for work in self.moments.for_update(divisor, skip, "weights", decay=1 - lr * settings.weight_decay):
            torch._fused_adamw_(
                work.weights,
                work.gradients,
                work.moments[0],
                work.moments[1],
                [],
                [work.num_updates] * len(work.weights),
                lr=lr,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                weight_decay=settings.weight_decay if work.weights[0].ndim > 1 else 0.0,
                eps=settings.eps,
                amsgrad=False,
                maximize=False,
                grad_scale=work.divisor,
                found_inf=work.skip,
            )
