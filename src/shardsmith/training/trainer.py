"""One rank's model and optimizer, and what can be done with them: gradients, an update, a validation."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.config.shape import Shape
from shardsmith.data.order import derive_key
from shardsmith.devices.accelerator import DTYPES, Accelerator
from shardsmith.errors import RunError
from shardsmith.model.layers import Routing
from shardsmith.parallel.shards import NamedView, named_views
from shardsmith.parallel.spread import SpreadModel
from shardsmith.training.adamw import AdamW
from shardsmith.training.batches import Batch, BatchLoader
from shardsmith.training.loss_scale import LossScale

MAX_HOPELESS_STEPS = 10


class StepOutcome(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    skip_reason: str | None
    experts: dict[str, Any]  # further metrics, for a mixture of experts


class Trainer:
    """Nothing between `compute_gradients` and `read_outcome` makes the host wait for the device."""

    def __init__(self, config: Config, accelerator: Accelerator) -> None:
        self.config, self.accelerator = config, accelerator
        train, device = config.train, accelerator.device
        compiled = accelerator.kind != "cpu" if train.compile is None else train.compile
        self.model = SpreadModel(
            Shape.of(config), Layout.of(config), train.global_batch, device, DTYPES[train.precision], compiled
        )
        self.optimizer = AdamW(self.model.shards, config.optimizer, device)
        self.loss_scale = LossScale.start(train)
        self.step = self.consumed_samples = self.batch_size = self._hopeless_steps = 0
        model = config.model
        self._routed = torch.zeros(model.layers if model.experts else 0, model.experts + 1, device=device)

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Of the global batch's mean loss, times the loss scale. Returns this rank's term of that scaled loss."""
        if self.config.model.attention_dropout:
            torch.manual_seed(derive_key(self.config.train.seed, "attention dropout", self.step, dist.get_rank()))
        self.batch_size, count = batch.size, batch.counted_tokens.clone()
        dist.all_reduce(count)
        scale, model = self.loss_scale.value, self.config.model
        balance_weight = scale * model.balance_loss / batch.size
        routing = Routing(balance_weight, self._routed.zero_()) if model.experts else None
        return self.model.forward_backward(batch.weighted(scale / count.clamp(min=1), routing))

    def update(self, loss: Tensor, lr: float) -> Tensor:
        """Clips, updates and drops the gradients. Returns the totals over all ranks, still on the device."""
        shards, scale, limit = self.model.shards, self.loss_scale.value, self.config.train.clip_grad
        owned = [view.tensor for view in named_views(shards, (shard.gradient for shard in shards)) if view.owned]
        squares = torch.nn.utils.get_total_norm(owned).square() if owned else torch.zeros_like(loss)
        totals = torch.cat([torch.stack([loss, squares]), self._routed.flatten()])
        dist.all_reduce(totals)  # so every rank reaches the same decision
        loss, norm = totals[0] / scale, totals[1].sqrt() / scale
        clipping = ((norm + 1e-6) / limit).clamp(min=1) if limit else torch.ones_like(norm)
        self.optimizer.update(lr, gradient_divisor=clipping * scale, skip=(~norm.isfinite()).float())
        self.model.drop_gradients()
        self.step += 1
        self.consumed_samples += self.batch_size
        return torch.cat([torch.stack([loss, norm]), totals[2:]])

    def read_outcome(self, totals: Tensor) -> StepOutcome:
        """Waits for the step to finish."""
        totals = totals.cpu()
        loss, norm = totals[:2].tolist()
        overflowed = not math.isfinite(norm)
        can_recover = self.loss_scale.value > 1  # by lowering the scale
        self._hopeless_steps = self._hopeless_steps + 1 if overflowed and not can_recover else 0
        if self._hopeless_steps >= MAX_HOPELESS_STEPS:
            raise RunError(
                f"the run has diverged: no finite gradient in the {MAX_HOPELESS_STEPS} steps up to {self.step}. "
                "Resume from an earlier --step with a lower optimizer.lr."
            )
        self.loss_scale.adapt(overflowed)
        reason = "fp16 overflow" if self.config.train.precision == "fp16" else "non-finite gradient"
        experts = self._expert_metrics(totals[2:].view(self._routed.shape)) if self.config.model.experts else {}
        return StepOutcome(loss, norm, reason if overflowed else None, experts)

    @property
    def may_have_diverged(self) -> bool:
        return self._hopeless_steps > 1

    def _expert_metrics(self, routed: Tensor) -> dict[str, Any]:
        shares = routed[:, :-1] / routed[:, :-1].sum(1, keepdim=True)  # (layers, experts)
        return {
            "balance_loss": float(routed[:, -1].sum()) / self.batch_size,
            "expert_load": [round(share, 5) for share in shares.mean(0).tolist()],
            "expert_imbalance": float(shares.max()) * shares.shape[1],
        }

    def validate(self, loader: BatchLoader) -> float:
        """The mean loss over the first validation samples: the same ones each time, and none of them twice."""
        global_batch = self.config.train.global_batch
        end = min(loader.samples.epoch_size, self.config.run.eval_batches * global_batch)
        totals = torch.zeros(2, device=self.accelerator.device)
        for first in range(0, end, global_batch):
            batch = loader.load(first, end, dropout=False)
            totals += torch.stack([self.model.forward_only(batch.micro_batches), batch.counted_tokens[0]])
        dist.all_reduce(totals)
        return float(totals[0] / totals[1])

    def tensors(self) -> list[NamedView]:
        """This rank's part of what a checkpoint holds. The views share memory with the live state."""
        shards = self.model.shards
        kinds = {"weights": [shard.weights for shard in shards], **self.optimizer.moments}
        return [
            view._replace(region=view.region._replace(name=f"{kind}/{view.region.name}"))
            for kind, tensors in kinds.items()
            for view in named_views(shards, tensors)
        ]

    def scalars(self) -> dict[str, Any]:
        state = {"step": self.step, "consumed_samples": self.consumed_samples, "updates": self.optimizer.num_updates}
        if self.loss_scale.window is not None:
            return state | {"loss_scale": self.loss_scale.value, "clean_steps": self.loss_scale.clean_steps}
        return state

    def restore_scalars(self, state: dict[str, Any]) -> None:
        self.step, self.consumed_samples = state["step"], state["consumed_samples"]
        self.optimizer.num_updates = state["updates"]
        if self.loss_scale.window is not None and "loss_scale" in state:
            self.loss_scale.value, self.loss_scale.clean_steps = state["loss_scale"], state["clean_steps"]
