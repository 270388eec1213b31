"""Linear layers, norms and the MLP. Activations are (tokens, width): a micro batch's sequences, end to end."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardsmith.architecture.parts import GATED, MlpSpec
from shardsmith.architecture.specs import NormSpec, TensorSpec
from shardsmith.config.families.gpt_oss import SWIGLU_LIMIT, SWIGLU_SLOPE
from shardsmith.model.context import Context
from shardsmith.model.hooks import PartModule, TensorRanks
from shardsmith.model.kernels.compiling import always_recomputed
from shardsmith.model.kernels.matmul import linear
from shardsmith.model.kernels.pointwise import rms_norm, squared_relu, swiglu
from shardsmith.model.kernels.selective_checkpoint import SAVE_ALWAYS, SAVE_MATMUL, SAVE_MLP_UP, saving_result
from shardsmith.model.weights import Regions


class SavedResult(nn.Module):
    """Marks a module's result as one that recomputation by operator may save, with this priority."""

    def __init__(self, inner: nn.Module, priority: int) -> None:
        super().__init__()
        self.inner = inner
        self.priority = priority

    def forward(self, *inputs: Any) -> Tensor:
        return saving_result(self.priority, self.inner, *inputs)


class Affine(PartModule):
    """A weight and a bias. Each stacks the tensors of those of `names` that the part has, in the order given.

    For example, the names "query", "key" and "value" make one fused weight. A name that `regions` lacks is left out, so
    an MLP with no gate can still ask for "gate" and "up". With no bias among them, `bias` is None.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, regions: Regions, *names: str) -> None:
        super().__init__()
        for attribute in ("weight", "bias"):
            keys = [f"{name}.{attribute}" for name in names]
            self.declare(attribute, [regions[key] for key in keys if key in regions])

    @property
    def weight_spec(self) -> TensorSpec:
        """The spec of the first tensor in the weight. The others are split alike."""
        return self.regions["weight"][0].spec


class Linear(Affine):
    """One matmul for several projections of the same input. Tensor parallelism splits it as its weight declares."""

    priority = SAVE_MATMUL  # of its result, to recomputation by operator

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def split_tensors(self, ranks: TensorRanks) -> nn.Module:
        return self if self.weight_spec.split is None else ranks.split_linear(self)

    def save_results(self, splits_context: bool) -> nn.Module:
        return SavedResult(self, self.priority)


class Norm(Affine):
    """An RMSNorm, or a LayerNorm if it has a bias."""

    def __init__(self, regions: Regions, name: str, spec: NormSpec) -> None:
        super().__init__(regions, name)
        self.eps = spec.eps
        self.offset = spec.offset

    @property
    def gain(self) -> Tensor:
        """The factor on each channel. With an `offset` of 1, the stored weight is that factor less 1."""
        return self.weight + self.offset if self.offset else self.weight

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return rms_norm(x, self.gain, self.eps)
        return functional.layer_norm(x, self.weight.shape, self.gain, self.bias, self.eps)

    def split_tensors(self, ranks: TensorRanks) -> nn.Module:
        return self if self.weight_spec.split is None else ranks.split_norm(self)


def optional_norm(regions: Regions, name: str, spec: NormSpec) -> nn.Module:
    """Build the norm with this name if the regions have its weight, and otherwise the identity."""
    return Norm(regions, name, spec) if f"{name}.weight" in regions else nn.Identity()


def _geglu_or_clamped_swiglu(gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    if activation == "geglu":
        return functional.gelu(gate, approximate="tanh") * up
    gate = gate.clamp(max=SWIGLU_LIMIT)
    return gate * torch.sigmoid(SWIGLU_SLOPE * gate) * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


def activate(x: Tensor, activation: str) -> Tensor:
    """Apply a `model.activation`. For a gated one, x has the gate's channels and then as many others."""
    if activation == "swiglu":
        return swiglu(x)
    if activation in GATED:  # computed again in the backward pass, so that it saves no more than swiglu does
        return always_recomputed(_geglu_or_clamped_swiglu, x, activation)
    if activation == "squared_relu":
        return squared_relu(x)
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


class Mlp(PartModule):
    """Two matmuls with an activation between them."""

    def __init__(self, spec: MlpSpec, regions: Regions) -> None:
        super().__init__()
        self.up = Linear(regions, "gate", "up")
        self.up.priority = SAVE_MLP_UP
        self.down = Linear(regions, "down")
        self.activation = spec.activation

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.down(activate(self.up(x), self.activation))

    def end_layer(self) -> None:
        self.down.priority = SAVE_ALWAYS  # so its result is neither kept nor computed again
