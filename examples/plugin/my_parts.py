"""A sequence mixer, an optimizer and a term of the loss, in plain PyTorch. plugin.yaml uses all three."""

import math

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from shardsmith import plugins


class DecaySettings(plugins.Settings):
    """The keys of `model.parts.decay`."""

    longest_memory: PositiveFloat = 32.0  # in tokens, of the last head at the start of training


@plugins.mixer("decay", settings=DecaySettings)
class Decay(nn.Module):
    """Each head averages the values of its document so far, with weights that fade at a rate that it learns."""

    def __init__(self, sizes: plugins.Sizes, settings: DecaySettings) -> None:
        super().__init__()
        width = sizes.heads * sizes.head_dim
        self.value = nn.Linear(sizes.hidden, width, bias=False)
        self.gate = nn.Linear(sizes.hidden, width)
        self.out = nn.Linear(width, sizes.hidden, bias=False)
        self.log_rate = nn.Parameter(torch.linspace(0, -math.log(settings.longest_memory), sizes.heads))
        nn.init.normal_(self.out.weight, std=sizes.residual_std)

        # Heads need nothing of each other, so ranks may share them out. Without this line, tp and cp are refused.
        dims = {"value.weight": 0, "gate.weight": 0, "log_rate": 0, "out.weight": 1}
        self.splits = plugins.Splits(dims, heads=sizes.heads)

    def forward(self, x: Tensor, document_starts: Tensor) -> Tensor:
        """Mix (batch, seq, hidden). `document_starts` has the position at which each token's document begins."""
        heads = len(self.log_rate)  # of this rank
        positions = torch.arange(x.shape[1], device=x.device)
        distance = positions[:, None] - positions  # (seq, seq): from each earlier token to each later one
        is_visible = (distance >= 0) & (positions >= document_starts[:, :, None])  # (batch, seq, seq)
        scores = -self.log_rate.float().exp()[:, None, None] * distance  # (heads, seq, seq)
        weights = scores.masked_fill(~is_visible[:, None], -torch.inf).softmax(-1).to(x.dtype)

        values = self.value(x).unflatten(-1, (heads, -1)).transpose(1, 2)  # (batch, heads, seq, head_dim)
        mixed = (weights @ values).transpose(1, 2).flatten(2)
        return self.out(mixed * self.gate(x).sigmoid())


@plugins.optimizer("lion", elementwise=True)
class Lion(torch.optim.Optimizer):
    """Lion (Chen et al., 2023), which steps by the sign of a running mean. Shardsmith applies the weight decay."""

    def __init__(self, parameters, lr: float, betas: tuple[float, float] = (0.9, 0.99)) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            beta_of_step, beta_of_momentum = group["betas"]
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                direction = state["momentum"].lerp(parameter.grad, 1 - beta_of_step).sign()
                parameter.sub_(direction, alpha=group["lr"])
                state["momentum"].lerp_(parameter.grad, 1 - beta_of_momentum)


class MagnitudeSettings(plugins.Settings):
    """The keys of `train.loss_terms.magnitude`."""

    weight: float = 0.01


@plugins.loss_term("magnitude", settings=MagnitudeSettings)
def magnitude(hidden: Tensor, labels: Tensor, settings: MagnitudeSettings) -> Tensor:
    """Penalise large final hidden states. The mean over tokens is the metric `magnitude_loss`."""
    return settings.weight * hidden.square().mean(-1)
