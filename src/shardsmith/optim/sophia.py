"""SophiaG (Liu et al., 2023). Every operation is element-wise, so the layout cannot matter."""

from typing import TYPE_CHECKING

from shardsmith.optim import Optimizer

if TYPE_CHECKING:
    from torch import Tensor

_EPS = 1e-15


class Sophia(Optimizer):
    """It uses up the gradients as scratch space, so it needs no more memory than AdamW."""

    moment_names, own_keys = ("exp_avg", "hessian"), ("rho", "hessian_every")
    defaults, estimates_hessian = {"betas": (0.965, 0.99)}, True

    def update(self, lr: float, divisor: "Tensor", skip: "Tensor", batch_tokens: int) -> None:
        import torch

        settings, shrinkage = self.settings, lr * self.settings.weight_decay
        self._make_gradients_true(divisor, skip)
        for work in self.moments.for_update(divisor, skip, "weights", 1 - shrinkage, unchanged=("hessian",)):
            taken = 1 - work.skip
            pull, stride, decay = taken * (1 - settings.betas[0]), taken * -lr, 1 - taken * shrinkage
            for weights, gradient, momentum, hessian in zip(work.weights, work.gradients, *work.moments, strict=True):
                momentum.lerp_(gradient, pull)
                curvature = torch.mul(hessian, settings.rho * batch_tokens, out=gradient).add_(_EPS)
                ratio = torch.div(momentum, curvature, out=gradient).clamp_(-1, 1)
                if weights.ndim > 1:
                    weights.mul_(decay)
                weights.addcmul_(ratio, stride)

    def update_hessian(self, divisor: "Tensor", skip: "Tensor") -> None:
        self._make_gradients_true(divisor, skip)
        for work in self.moments.for_estimate("hessian", divisor, skip):
            pull = (1 - work.skip) * (1 - self.settings.betas[1])
            for gradient, hessian in zip(work.gradients, *work.moments, strict=True):
                hessian.lerp_(gradient.square_(), pull)
