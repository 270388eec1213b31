"""SophiaG (Liu et al., 2023). Every operation is element-wise, so the layout cannot matter."""

from typing import TYPE_CHECKING

from shardsmith.optim.base import Optimizer

if TYPE_CHECKING:
    from torch import Tensor

    from shardsmith.config.settings import OptimizerSettings

_EPS = 1e-15  # keeps the divisor above zero, as before the first estimate of the Hessian


class Sophia(Optimizer):
    """SophiaG. It overwrites the gradients as scratch space, so it needs no more memory than AdamW."""

    moment_names = ("exp_avg", "hessian")
    own_keys = ("betas", "rho", "hessian_every")
    defaults = {"betas": (0.965, 0.99)}  # noqa: RUF012

    @classmethod
    def hessian_every(cls, settings: "OptimizerSettings") -> int:
        return settings.hessian_every

    def update(self, lr: float, divisor: "Tensor", skip: "Tensor", batch_tokens: int) -> None:
        """Move each weight by `lr` times its momentum over its curvature, with that ratio clipped to [-1, 1].

        `hessian` averages squares of the mean gradient of a batch. The Gauss-Newton-Bartlett estimate is such a square
        times the number of labels in the batch, which is why `batch_tokens` enters the curvature.
        """
        import torch

        settings = self.settings
        shrinkage = lr * settings.weight_decay
        self.unscale_gradients(divisor, skip)
        for work in self.moments.for_update(divisor, skip, "increments", decay=1 - shrinkage, unchanged=("hessian",)):
            # The host does not wait to hear whether the step is skipped, so that enters as a factor of 0 or 1.
            step_factor = 1 - work.skip
            gradient_share = step_factor * (1 - settings.betas[0])
            step_size = step_factor * -lr
            decay = 1 - step_factor * shrinkage
            for weights, gradient, momentum, hessian in zip(work.weights, work.gradients, *work.moments, strict=True):
                momentum.lerp_(gradient, gradient_share)
                curvature = torch.mul(hessian, settings.rho * batch_tokens, out=gradient).add_(_EPS)
                clipped_ratio = torch.div(momentum, curvature, out=gradient).clamp_(-1, 1)
                if weights.ndim > 1:
                    weights.mul_(decay)
                weights.addcmul_(clipped_ratio, step_size)

    def update_hessian(self, divisor: "Tensor", skip: "Tensor") -> None:
        self.unscale_gradients(divisor, skip)
        for work in self.moments.for_estimate("hessian", divisor, skip):
            estimate_share = (1 - work.skip) * (1 - self.settings.betas[1])
            for gradient, hessian in zip(work.gradients, *work.moments, strict=True):
                hessian.lerp_(gradient.square_(), estimate_share)
