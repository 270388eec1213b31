"""The gated delta net and Mamba-2. `architecture/recurrent.py` explains the names of their tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardsmith.architecture.recurrent import RecurrentSpec
from shardsmith.model.context import Context
from shardsmith.model.hooks import ContextRanks, PartModule, TensorRanks, Wrapper
from shardsmith.model.kernels.compiling import always_recomputed, recomputed_in_backward
from shardsmith.model.kernels.convolution import causal_conv_silu
from shardsmith.model.kernels.pointwise import normalize, rms_norm
from shardsmith.model.kernels.scan import scan
from shardsmith.model.kernels.selective_checkpoint import SAVE_MATMUL, saving_result
from shardsmith.model.layers import Affine, Linear, SavedResult
from shardsmith.model.weights import Regions

_UNIT_LENGTH_EPS = 1e-6  # added to the squared length of a query or a key, as in transformers


class _Operands(NamedTuple):
    """The arguments of `scan`, for the heads that this rank scans."""

    query: Tensor  # (batch, seq, key heads, key_dim)
    key: Tensor
    value: Tensor  # (batch, seq, heads, value_dim)
    log_decay: Tensor  # (batch, seq, heads), in fp32
    beta: Tensor


class RecurrentCore(PartModule):
    """What lies between a recurrent mixer's projections. Its heads are those of this tensor parallel rank.

    Under context parallelism the ranks share those heads out again, for the convolution and the scan, which need whole
    sequences. The gate and the norm treat each token alone, so they stay with the rank's own positions.
    """

    uses_delta_rule: bool
    log_rate: nn.Parameter
    step_bias: nn.Parameter
    gain: nn.Parameter  # of the norm

    def __init__(self, spec: RecurrentSpec, regions: Regions) -> None:
        super().__init__()
        self.spec = spec
        self.heads = spec.heads
        self.key_heads = spec.key_heads
        self.conv = Affine(regions, "query_conv", "key_conv", "value_conv")
        self.declare("log_rate", [regions["log_rate"]])
        self.declare("step_bias", [regions["step_bias"]])
        self.declare("gain", [regions["norm.weight"]])
        self._context_ranks: ContextRanks | None = None

    def forward(self, projected: Tensor, context: Context) -> Tensor:
        """Turn the input projection's (tokens, channels) into (tokens, heads x value_dim)."""
        scalar_widths = [self.heads] * len(self.spec.scalar_names)
        widths = [*self._convolved_widths, self.heads * self.spec.value_dim, *scalar_widths]
        query, key, value, gate, *scalars = projected.unflatten(0, (context.batch, -1)).split(widths, -1)

        ranks = self._context_ranks
        if ranks is None:
            mixed = self._mix([query, key, value, *scalars], context.document_starts)
        else:
            by_rank = self._shared_out([query, key, value, *scalars], ranks.size)
            received = ranks.to_heads(torch.cat(by_rank, -1)).split([x.shape[-1] for x in by_rank], -1)
            mixed = ranks.to_positions(self._mix(list(received), context.document_starts)).flatten(2)
        return always_recomputed(self.gated_norm, mixed.flatten(0, 1), gate.flatten(0, 1), self.gain)

    @property
    def _convolved_widths(self) -> list[int]:
        """The channels of the queries, the keys and the values."""
        key_width = self.key_heads * self.spec.key_dim
        return [key_width, key_width, self.heads * self.spec.value_dim]

    def _mix(self, projections: list[Tensor], document_starts: Tensor | None) -> Tensor:
        """Convolve and scan whole sequences. Return (batch, seq, scanned heads x value_dim).

        `projections` are the queries, the keys, the values and then the spec's scalars, each (batch, seq, channels).
        """
        offsets = None  # (batch, seq): how many tokens of its own document come before each token
        if document_starts is not None:
            offsets = torch.arange(document_starts.shape[1], device=document_starts.device) - document_starts
        operands = _Operands(*recomputed_in_backward(self._operands, offsets, *projections))
        output = saving_result(SAVE_MATMUL, scan, *operands, offsets, self.uses_delta_rule)
        return self.with_skip(output, operands.value).flatten(2)

    def _operands(self, offsets: Tensor | None, *projections: Tensor) -> tuple[Tensor, ...]:
        """Return the fields of `_Operands`."""
        spec = self.spec
        all_taps = self._own_channels(self.conv.weight.T)  # each (kernel, channels)
        biases = [None] * 3 if self.conv.bias is None else self._own_channels(self.conv.bias)
        query, key, value = (
            causal_conv_silu(x, taps, bias, offsets)
            for x, taps, bias in zip(projections[:3], all_taps, biases, strict=True)
        )
        query, key = (x.unflatten(-1, (-1, spec.key_dim)) for x in (query, key))
        value = value.unflatten(-1, (-1, spec.value_dim))

        step = functional.softplus(projections[3].float() + self.own_heads(self.step_bias).float())
        log_decay = -self.own_heads(self.log_rate).float().exp() * step
        if not self.uses_delta_rule:
            return query, key, value, log_decay, step
        # The delta rule is stable only for keys of unit length. Queries are scaled as in softmax attention.
        query = _with_length(query, spec.key_dim**-0.5)
        return query, _with_length(key, 1.0), value, log_decay, projections[4].float().sigmoid()

    def with_skip(self, output: Tensor, value: Tensor) -> Tensor:
        """Add to the scan's output whatever bypasses the state."""
        return output

    def gated_norm(self, x: Tensor, gate: Tensor, gain: Tensor) -> Tensor:
        """Normalise and gate the heads' outputs. `x`, `gate` and the result are (tokens, heads x value_dim)."""
        raise NotImplementedError

    # How context parallelism shares the heads out.

    def _shared_out(self, projections: list[Tensor], num_ranks: int) -> list[Tensor]:
        """Turn each (..., channels) into (..., ranks, each rank's channels). Key heads are copied until they divide."""
        query, key, *others = projections
        copies = num_ranks // math.gcd(self.key_heads, num_ranks)
        if copies > 1:
            query, key = (
                x.unflatten(-1, (self.key_heads, -1)).repeat_interleave(copies, -2).flatten(-2) for x in (query, key)
            )
        return [x.unflatten(-1, (num_ranks, -1)) for x in (query, key, *others)]

    def _own_channels(self, weight: Tensor) -> list[Tensor]:
        """Split the convolution's (..., channels) into those of the queries, keys and values that this rank scans."""
        parts = list(weight.split(self._convolved_widths, -1))
        ranks = self._context_ranks
        if ranks is None:
            return parts
        return [part[..., ranks.rank, :] for part in self._shared_out(parts, ranks.size)]

    def own_heads(self, weight: Tensor) -> Tensor:
        """Narrow (heads,) to the heads that this rank scans."""
        ranks = self._context_ranks
        return weight if ranks is None else weight.chunk(ranks.size)[ranks.rank]

    def split_tensors(self, ranks: TensorRanks) -> nn.Module:
        self.heads //= ranks.size
        self.key_heads = max(self.key_heads // ranks.size, 1)  # with more ranks than that, neighbours hold copies
        return self

    def split_context(self, ranks: ContextRanks) -> None:
        self._context_ranks = ranks


def _with_length(x: Tensor, length: float) -> Tensor:
    """Scale each vector along the last dimension to this Euclidean length."""
    width = x.shape[-1]
    return normalize(x, _UNIT_LENGTH_EPS / width, scale=length / width**0.5)


class DeltaCore(RecurrentCore):
    """The gated delta net's core. It normalises each head, and then gates it."""

    uses_delta_rule = True

    def gated_norm(self, x: Tensor, gate: Tensor, gain: Tensor) -> Tensor:
        by_head = x.unflatten(-1, (self.heads, -1))
        return rms_norm(by_head, gain, self.spec.norm_eps).flatten(1) * functional.silu(gate)


class MambaCore(RecurrentCore):
    """Mamba-2's core. It gates its heads, and then normalises each group of them."""

    uses_delta_rule = False
    skip: nn.Parameter

    def __init__(self, spec: RecurrentSpec, regions: Regions) -> None:
        super().__init__(spec, regions)
        self.declare("skip", [regions["skip"]])
        self._ranks_of_split_groups: TensorRanks | None = None  # all of tp's ranks, if each has only a part of a group

    def with_skip(self, output: Tensor, value: Tensor) -> Tensor:
        return output.addcmul(value, self.own_heads(self.skip)[:, None])

    def gated_norm(self, x: Tensor, gate: Tensor, gain: Tensor) -> Tensor:
        gated = x * functional.silu(gate)
        if self._ranks_of_split_groups is not None:
            return self._normalize_over_ranks(gated, self._ranks_of_split_groups) * gain
        by_group = gated.unflatten(-1, (self.key_heads, -1))
        return normalize(by_group, self.spec.norm_eps).flatten(1) * gain

    def _normalize_over_ranks(self, x: Tensor, ranks: TensorRanks) -> Tensor:
        """Normalise (tokens, this rank's channels of one group) by the root mean square of the whole group."""
        groups = self.spec.key_heads
        own_group = ranks.rank * groups // ranks.size
        share = x.float().square().mean(-1, keepdim=True) * (groups / ranks.size)  # of the group's mean square
        by_group = ranks.total(functional.pad(share, (own_group, groups - 1 - own_group)))  # (tokens, groups)
        return (x * (by_group[:, own_group, None] + self.spec.norm_eps).rsqrt()).to(x.dtype)

    def split_tensors(self, ranks: TensorRanks) -> nn.Module:
        if ranks.size > self.spec.key_heads:
            self._ranks_of_split_groups = ranks
        return super().split_tensors(ranks)


class RecurrentMixer(PartModule):
    """One fused projection, a recurrent core, and a projection back to the residual stream."""

    def __init__(self, core_class: type[RecurrentCore], spec: RecurrentSpec, regions: Regions) -> None:
        super().__init__()
        self.projection = Linear(regions, "query", "key", "value", "gate", *spec.scalar_names)
        self.core: nn.Module = core_class(spec, regions)
        self.out = Linear(regions, "out")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.out(self.core(self.projection(x), context))

    def recompute_core(self, recomputed: Wrapper) -> nn.Module:
        self.core = recomputed(self.core)
        return self

    def save_results(self, splits_context: bool) -> nn.Module:
        if splits_context:  # as a whole, or its operands would be kept both before and after they travel
            return SavedResult(self, SAVE_MATMUL)
        return self
