"""Muon (Jordan et al., 2024) for the layers' matrices, as `torch.optim.Muon` has it, and AdamW for all else."""

import math
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self

from shardsmith.optim.adamw import AdamW
from shardsmith.optim.base import Moment, Optimizer

if TYPE_CHECKING:
    from torch import Tensor

    from shardsmith.config.settings import OptimizerSettings
    from shardsmith.optim.base import AllocateMoments
    from shardsmith.parallel.model import ParallelModel
    from shardsmith.parallel.orthogonalizing import Orthogonalizer
    from shardsmith.parallel.shards import Shard

ADAMW_RMS = 0.2  # the root mean square of AdamW's update, as Liu et al. (2025) take it


class Muon(Optimizer):
    """Muon, whose `shards` are only those of the matrices. It overwrites their gradients as scratch space."""

    moment_names = ("momentum",)
    own_keys = (*AdamW.own_keys, "momentum", "nesterov", "ns_steps", "adjust_lr", "matrix_lr_scale")

    @classmethod
    def newton_schulz_steps(cls, settings: "OptimizerSettings") -> int:
        return settings.ns_steps

    @classmethod
    def of(cls, model: "ParallelModel", settings: "OptimizerSettings", allocate: "AllocateMoments") -> Self:
        return cls(model.shards, settings, allocate, model.orthogonalizer())

    def __init__(
        self,
        shards: "list[Shard]",
        settings: "OptimizerSettings",
        allocate: "AllocateMoments",
        orthogonalizer: "Orthogonalizer",
    ) -> None:
        matrices = [shard for shard in shards if orthogonalizer.covers(shard)]
        others = [shard for shard in shards if not orthogonalizer.covers(shard)]
        self._orthogonalizer = orthogonalizer
        self._adamw = AdamW(others, settings, allocate)
        super().__init__(matrices, settings, allocate)

    def state(self) -> list[Moment]:
        return super().state() + self._adamw.state()

    def restore(self, num_updates: int, scalars: dict[str, Any]) -> None:
        super().restore(num_updates, scalars)
        self._adamw.restore(num_updates, scalars)

    def update(self, lr: float, divisor: "Tensor", skip: "Tensor", batch_tokens: int) -> None:
        """Update the matrices by their orthogonalised momentum, and all other weights by AdamW.

        A matrix's gradient buffer holds in turn its gradient, its momentum, and that momentum orthogonalised.
        """
        self._adamw.update(lr, divisor, skip, batch_tokens)
        self.unscale_gradients(divisor, skip)
        self._replace_gradients_by_momentum(divisor, skip)
        self._orthogonalizer.orthogonalize_gradients(self.settings.ns_steps)

        # The host does not wait to hear whether the step is skipped, so that enters as a factor of 0 or 1.
        step_factor = 1 - skip
        step_size = step_factor * -lr
        decay = 1 - step_factor * (lr * self.settings.weight_decay)
        for shard in self.shards:
            shard.weights.mul_(decay)
            for shape, alike in groupby(shard.pieces, lambda piece: piece.region.shape):  # all experts at once
                pieces = list(alike)
                rows = slice(pieces[0].rows.start, pieces[-1].rows.stop)
                shard.weights[rows].addcmul_(shard.gradient[rows], step_size, value=self._lr_ratio(*shape))

    def _replace_gradients_by_momentum(self, divisor: "Tensor", skip: "Tensor") -> None:
        """Move each momentum towards its gradient, and overwrite the gradient with the direction to orthogonalise.

        That direction is the new momentum, or with `nesterov` a blend of it with the gradient.
        """
        settings = self.settings
        for work in self.moments.for_update(divisor, skip, "gradients"):
            gradient_share = (1 - work.skip) * (1 - settings.momentum)
            for gradient, momentum in zip(work.gradients, *work.moments, strict=True):
                momentum.lerp_(gradient, gradient_share)
                gradient.lerp_(momentum, settings.momentum if settings.nesterov else 1)

    def _lr_ratio(self, rows: int, columns: int) -> float:
        """Return a matrix's learning rate over `lr`. An orthogonal matrix's RMS is 1 / sqrt(its longer side)."""
        if self.settings.adjust_lr == "original":
            return self.settings.matrix_lr_scale * math.sqrt(max(1, rows / columns))
        return self.settings.matrix_lr_scale * ADAMW_RMS * math.sqrt(max(rows, columns))
