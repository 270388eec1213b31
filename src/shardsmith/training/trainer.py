"""One rank's model and optimizer, and what can be done with them: gradients, an update, a validation."""

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardsmith.architecture.kernels import is_compiled
from shardsmith.architecture.parts import ExpertsSpec
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.data.shuffling import derive_key
from shardsmith.devices.accelerator import DTYPES, Accelerator
from shardsmith.devices.host import to_host
from shardsmith.model.layers import Routing
from shardsmith.optim import OPTIMIZERS
from shardsmith.parallel.model import ParallelModel
from shardsmith.parallel.shards import NamedView, named_views
from shardsmith.training.batches import Batch, BatchLoader
from shardsmith.training.loss_scale import LossScale
from shardsmith.training.moments import Moments
from shardsmith.training.outcome import NO_LIMITS, NOT_FINITE, OVERFLOW, SPIKE, Limits, StepOutcome


class Trainer:
    """Only an offloaded update makes the host wait for the device between `compute_gradients` and `read_outcome`."""

    def __init__(self, config: Config, accelerator: Accelerator) -> None:
        self.config, self.accelerator = config, accelerator
        train, device = config.train, accelerator.device
        compiled = is_compiled(train.compile, accelerator.kind == "cpu")
        accelerator.check_fp8(train.fp8)
        numbers = DTYPES[train.precision], train.fp8
        self.model = ParallelModel(Shape.of(config), Layout.of(config), train.global_batch, device, *numbers, compiled)
        self.optimizer = OPTIMIZERS[config.optimizer.name].of(
            self.model, config.optimizer, partial(Moments, config, device)
        )
        if config.layout.offload == "optimizer":
            accelerator.use_all_cores()
        self.loss_scale = LossScale(train, {})
        self.step = self.consumed_samples = self.consumed_tokens = self.batch_size = self.num_updates = 0
        model = config.model
        layers = model.layers + model.prediction_layers
        self._routed = torch.zeros(layers if model.experts else 0, model.experts + 1, device=device)
        self._later_loss = torch.zeros((), device=device)  # of multi-token prediction

    def compute_gradients(self, batch: Batch, balances_experts: bool = True) -> Tensor:
        """Of the global batch's mean loss, times the loss scale. Returns this rank's term of that scaled loss."""
        if self.config.model.attention_dropout:
            torch.manual_seed(derive_key(self.config.train.seed, "attention dropout", self.step, dist.get_rank()))
        self.batch_size, count = batch.size, batch.counted_tokens.clone()
        dist.all_reduce(count)
        scale, model = self.loss_scale.value, self.config.model
        routing = None
        if model.experts and balances_experts:
            totals = torch.zeros_like(self._routed, requires_grad=True)
            totals.grad = self._routed.zero_()
            routing = Routing(self._routed.new_full((), scale * model.balance_loss / batch.size), totals)
        return self.model.forward_backward(
            batch.weighted(scale / count.clamp(min=1), routing, self._later_loss.zero_())
        )

    def _squared_norm(self) -> Tensor:
        """This rank's term of it."""
        shards = self.model.shards
        owned = [view.tensor for view in named_views(shards, (shard.gradient for shard in shards)) if view.owned]
        return torch.nn.utils.get_total_norm(owned).square() if owned else self._routed.new_zeros(())

    def sum_over_ranks(self, loss: Tensor) -> Tensor:
        """The scaled loss, the squared norm, the later tokens' scaled loss, and the routing's record. From these, every
        rank decides the same."""
        scalars = torch.stack([loss, self._squared_norm(), self._later_loss])
        dist.all_reduce(totals := torch.cat([scalars, self._routed.flatten()]))
        return totals

    def update(self, loss: Tensor, lr: float, limits: Limits = NO_LIMITS) -> Tensor:
        """Clips, updates and drops the gradients. Returns the totals over all ranks, still on the device.

        Nothing is updated unless the loss and the norm are finite and below their `limits`.
        """
        scale, limit, totals = self.loss_scale.value, self.config.train.clip_grad, self.sum_over_ranks(loss)
        loss, norm = totals[0] / scale, totals[1].sqrt() / scale
        clipping = ((norm + 1e-6) / limit).clamp(min=1) if limit else torch.ones_like(norm)
        skip = (~((loss.abs() < limits.loss) & (norm < limits.grad_norm))).float()  # NaN is below nothing
        self.optimizer.update(lr, clipping * scale, skip, batch_tokens=self.batch_size * self.config.data.seq_len)
        self.model.drop_gradients()
        self._move_balance_biases(totals[3:].view(self._routed.shape), skip)
        self.advance(self.batch_size)
        return torch.cat([torch.stack([loss, norm, skip, totals[2] / scale]), totals[3:]])

    def _move_balance_biases(self, routed: Tensor, skip: Tensor) -> None:
        """Up for an expert that the whole batch chose less than the mean, and down for one that it chose more."""
        if self.model.states:
            counts = routed[:, :-1].round().long()  # whole numbers, so that every layout sees the same ties
            moves = (counts.sum(1, keepdim=True) - counts * counts.shape[1]).sign()
            moves = moves * (self.config.model.balance_bias_rate * (1 - skip))
            for region, bias, _ in self.model.states:
                bias += moves[int(region.name.split(".")[1])]

    def advance(self, batch_size: int) -> None:
        self.step, self.consumed_samples = self.step + 1, self.consumed_samples + batch_size
        self.batch_size = batch_size
        self.consumed_tokens += batch_size * self.config.data.seq_len

    def read_outcome(self, totals: Tensor) -> StepOutcome:
        """Waits for the step to finish."""
        totals = to_host(totals)
        loss, norm, skipped, later_loss = totals[:4].tolist()
        overflowed = not math.isfinite(loss + norm)
        reason = (OVERFLOW if self.loss_scale.value > 1 else NOT_FINITE) if overflowed else SPIKE if skipped else None
        self.loss_scale.adapt(overflowed)
        self.num_updates += not skipped
        further = self._expert_metrics(totals[4:].view(self._routed.shape)) if self.config.model.experts else {}
        if self.config.model.prediction_layers:
            further["mtp_loss"] = later_loss
        return StepOutcome(loss, norm, reason, further)

    @property
    def is_hessian_due(self) -> bool:
        """After an update."""
        return self.optimizer.estimates_hessian and self.num_updates % self.config.optimizer.hessian_every == 0

    def estimate_hessian(self, batch: Batch) -> None:
        """Gauss-Newton-Bartlett, for a batch that draws its labels. The gradient is summed over ranks, then squared."""
        self.compute_gradients(batch, balances_experts=False)
        dist.all_reduce(squares := self._squared_norm())
        self.optimizer.update_hessian(torch.full_like(squares, self.loss_scale.value), (~squares.isfinite()).float())
        self.model.drop_gradients()

    def _expert_metrics(self, routed: Tensor) -> dict[str, Any]:
        routed = routed[[isinstance(layer.mlp, ExpertsSpec) for layer in self.model.shape.all_specs]]
        shares = routed[:, :-1] / routed[:, :-1].sum(1, keepdim=True)  # (layers, experts)
        return {
            "balance_loss": float(routed[:, -1].sum()) / self.batch_size,
            "expert_load": [round(share, 5) for share in shares.mean(0).tolist()],
            "expert_imbalance": float(shares.max()) * shares.shape[1],
        }

    def summed_loss(self, loader: BatchLoader) -> tuple[float, float]:
        """Over a held-out set, and the tokens that count."""
        global_batch, end = self.config.train.global_batch, loader.samples.epoch_size
        totals = torch.zeros(2, device=self.accelerator.device)
        for first in range(0, end, global_batch):
            batch = loader.load(first, end, dropout=False)
            totals += torch.stack([self.model.forward_only(batch.micro_batches), batch.counted_tokens[0]])
        dist.all_reduce(totals)
        loss, tokens = to_host(totals).tolist()
        return loss, tokens

    def validate(self, loader: BatchLoader) -> float:
        """The mean."""
        loss, tokens = self.summed_loss(loader)
        return loss / tokens if tokens else math.nan

    def tensors(self) -> list[NamedView]:
        """This rank's part of what a checkpoint holds. The views share memory with the live state."""
        moments = [(kind, named_views(shards, tensors)) for kind, shards, tensors in self.optimizer.state()]
        return [
            view._replace(region=view.region._replace(name=f"{kind}/{view.region.name}"))
            for kind, views in [("weights", self.model.weights()), *moments]
            for view in views
        ]

    def weights(self) -> list[NamedView]:
        return [view for view in self.tensors() if view.region.name.startswith("weights/")]

    def scalars(self) -> dict[str, Any]:
        state = {"step": self.step, "consumed_samples": self.consumed_samples, "updates": self.num_updates}
        return state | {"consumed_tokens": self.consumed_tokens} | self.loss_scale.state()

    def restore_scalars(self, state: dict[str, Any]) -> None:
        self.step, self.consumed_samples, self.num_updates = state["step"], state["consumed_samples"], state["updates"]
        self.consumed_tokens = state["consumed_tokens"]
        self.optimizer.set_count(self.num_updates)
        self.loss_scale = LossScale(self.config.train, state)
