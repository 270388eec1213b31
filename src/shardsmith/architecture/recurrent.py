"""The recurrent mixers: the gated delta net and Mamba-2.

Both are linear attention. Each head has a state of (key_dim, value_dim), which decays at every token, takes in that
token's value under its key, and is read with its query. So one vocabulary serves both:

| Here | Gated delta net | Mamba-2 |
|---|---|---|
| query, key, value | q, k, v | C, B, x |
| key head | key head | group |
| gate | z | z |
| step, step_bias, log_rate | a, dt_bias, A_log | dt, dt_bias, A_log |
| beta, the strength of a write | sigmoid(b) | the step |
| skip | | D |

A mixer's *core* is all that lies between its two projections: a short convolution, the scan, and a gated norm. The
*scan* is the recurrence, computed a chunk of tokens at a time (`model/kernels/scan.py`).
"""

import math
import random
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from shardsmith.architecture.kernels import SCAN_CHUNK
from shardsmith.architecture.specs import (
    ByOperator,
    Cost,
    Load,
    Matmul,
    Part,
    Tensors,
    TensorSpec,
    Violation,
    linear_tensors,
)
from shardsmith.config.layout import Layout

# The ranges of the initial decay rates and steps, as in the Mamba-2 paper's code. Heads then forget over anything from
# one token to a thousand.
_RATES = (1.0, 16.0)
_STEPS = (0.001, 0.1)

_FP32_BYTES = 4
# The speed of the scan's small matmuls, relative to large ones. On the CPU it was measured; elsewhere it is a guess.
_SCAN_SPEED = 0.25


@dataclass(frozen=True)
class _LogRates:
    """Draws the logarithm of each head's decay rate. The rates are uniform."""

    heads: int

    def __call__(self, name: str, seed: int) -> list[float]:
        generator = random.Random(f"{seed} {name}")
        return [math.log(generator.uniform(*_RATES)) for _ in range(self.heads)]


@dataclass(frozen=True)
class _StepBiases:
    """Draws the bias whose softplus is each head's first step. The steps are log-uniform."""

    heads: int

    def __call__(self, name: str, seed: int) -> list[float]:
        generator = random.Random(f"{seed} {name}")
        steps = [math.exp(generator.uniform(*map(math.log, _STEPS))) for _ in range(self.heads)]
        return [math.log(math.expm1(step)) for step in steps]


class _Sizes(NamedTuple):
    """The bytes of one micro batch's activations, for some of a mixer's heads."""

    keys: float  # and as many in the queries
    values: float  # and as many in the gate, and in the scan's output
    scalars: float  # of one number for each head and token
    head_keys: float  # of the keys, copied for every head
    states: float  # of every head's state at every chunk

    @property
    def convolved(self) -> float:
        """The queries, the keys and the values, which pass through the convolution."""
        return 2 * self.keys + self.values


@dataclass(frozen=True)
class RecurrentSpec(Part):
    """What the two recurrent mixers share. Several heads may share one key head, which has their queries and keys."""

    hidden: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int
    has_conv_bias: bool
    has_bias: bool  # in the two projections
    norm_eps: float
    init_std: float
    residual_std: float

    scalar_names: ClassVar[tuple[str, ...]]  # of the projections that give one number for each head
    heads_key: ClassVar[str]  # the settings that messages name
    key_heads_key: ClassVar[str]

    @property
    def tensors(self) -> Tensors:
        key = TensorSpec((self.key_heads * self.key_dim, self.hidden), self.init_std, split=0, max_parts=self.key_heads)
        value = TensorSpec((self.heads * self.value_dim, self.hidden), self.init_std, split=0)
        scalar = TensorSpec((self.heads, self.hidden), self.init_std, split=0)
        out = TensorSpec((self.hidden, self.heads * self.value_dim), self.residual_std, split=1)
        convolved = {"query": key, "key": key, "value": value}
        projections = convolved | {"gate": value} | dict.fromkeys(self.scalar_names, scalar) | {"out": out}

        tensors: Tensors = {}
        for name, weight in projections.items():
            tensors |= linear_tensors(name, weight, self.has_bias)
        conv_std = (3 * self.conv_kernel) ** -0.5  # as PyTorch draws a convolution's weights
        for name, weight in convolved.items():
            taps = weight._replace(shape=(weight.shape[0], self.conv_kernel), std=conv_std, is_table=True)
            tensors |= linear_tensors(f"{name}_conv", taps, self.has_conv_bias)
        tensors["log_rate"] = TensorSpec((self.heads,), split=0, initializer=_LogRates(self.heads))
        tensors["step_bias"] = TensorSpec((self.heads,), split=0, initializer=_StepBiases(self.heads))
        return tensors

    @property
    def takes_fp8(self) -> bool:
        return True

    @property
    def separates_documents(self) -> bool:
        return True

    @property
    def is_recurrent(self) -> bool:
        return True

    def violations(self, layout: Layout) -> Iterator[Violation]:
        tp = layout.tp
        if self.heads % tp:
            yield Violation("tp", f"tp must divide {self.heads_key} = {self.heads}")
        elif self.key_heads % tp and tp % self.key_heads:
            yield Violation("tp", f"tp must divide {self.key_heads_key} = {self.key_heads}, or be a multiple of it")
        elif self.heads % (tp * layout.cp):
            yield Violation("cp", f"tp x cp must divide {self.heads_key} = {self.heads}")

    @property
    def core_flops(self) -> int:
        """The scan's matmuls: attention inside a chunk, and reading and writing the state."""
        scores = self.key_heads * SCAN_CHUNK * self.key_dim
        mixing = self.heads * SCAN_CHUNK * self.value_dim
        state = self.heads * self.key_dim * self.value_dim
        return 2 * (scores + mixing + 2 * state)

    def _sizes(self, load: Load, cp: int) -> _Sizes:
        """Measure a rank's activations: with `cp` = 1 as it projects them, and with the load's as it scans them.

        Context parallelism trades positions for heads. That leaves the sizes as they are, except that key heads are
        copied until cp divides them.
        """
        heads = self.heads / load.tp
        key_heads = math.lcm(max(self.key_heads // load.tp, 1), cp)
        channel_bytes = load.tokens * load.element_bytes
        head_keys = heads * self.key_dim * channel_bytes
        return _Sizes(
            keys=key_heads * self.key_dim * channel_bytes,
            values=heads * self.value_dim * channel_bytes,
            scalars=heads * channel_bytes,
            head_keys=head_keys,
            states=head_keys * self.value_dim / SCAN_CHUNK,
        )

    @abstractmethod
    def _scan_saved_bytes(self, sizes: _Sizes, load: Load) -> float:
        """Count what the scan saves of its own, beyond its inputs and its output."""

    @abstractmethod
    def _scan_input_bytes(self, sizes: _Sizes) -> float:
        """Count what is saved between the convolution and the scan. Compiled code makes that again."""

    @abstractmethod
    def _fused_scan_scratch_bytes(self, sizes: _Sizes, load: Load) -> float:
        """Count the temporary tensors of the scan's backward pass in Triton's kernels, with its gradients."""

    def _scratch_bytes(self, sizes: _Sizes, load: Load) -> float:
        """Count the most that the core's backward pass adds, which is during the scan."""
        if load.fuses_scan:
            scan_bytes = self._fused_scan_scratch_bytes(sizes, load)
        else:  # the states, and what each token wrote, are in fp32
            scan_bytes = (sizes.states + sizes.values) * _FP32_BYTES / load.element_bytes + sizes.convolved
        if not load.is_compiled:  # the gradients of the gate and of the output replace the norm's input and output
            return scan_bytes
        # Compiled code holds those two gradients, the norm's output, and the convolution before and after its SiLU.
        return scan_bytes + 3 * sizes.values + 2 * sizes.convolved

    def cost(self, load: Load) -> Cost:
        local = self._sizes(load, cp=1)
        scanned = self._sizes(load, load.cp)
        scalar_bytes = len(self.scalar_names) * local.scalars
        projected_bytes = local.convolved + local.values + scalar_bytes
        channel_bytes = load.tokens * load.element_bytes
        matmuls = (
            Matmul(load.tokens, width_in=self.hidden, width_out=projected_bytes / channel_bytes),
            Matmul(load.tokens, width_in=local.values / channel_bytes, width_out=self.hidden),
        )

        received_bytes = scanned.convolved + scalar_bytes if load.cp > 1 else 0
        scan_result_bytes = scanned.values + self._scan_saved_bytes(scanned, load)
        core_saved_bytes = received_bytes + scan_result_bytes
        if not load.is_compiled:
            core_saved_bytes += self._scan_input_bytes(scanned)
        saved_bytes = projected_bytes + core_saved_bytes
        if not load.is_compiled:  # the output projection's input
            saved_bytes += local.values
        # Under cp, recomputation by operator leaves the part as it is, since it repeats no collective.
        results_bytes = saved_bytes if load.cp > 1 else projected_bytes + scan_result_bytes

        # The convolution reads and writes its channels. The scan reads them twice, writes and reads its states, and
        # writes its output. The norm reads that and the gate, and writes.
        traffic_bytes = 4 * scanned.convolved + 2 * scanned.states + 4 * local.values
        return Cost(
            matmuls=matmuls,
            traffic_bytes=traffic_bytes,
            saved_bytes=saved_bytes,
            scratch_bytes=self._scratch_bytes(scanned, load),
            deferred_bytes=2 * load.stream_bytes + projected_bytes + local.values,
            checkpointed_bytes=ByOperator(pointwise=results_bytes, mlp=results_bytes),
            core_saved_bytes=core_saved_bytes,
            core_flops=load.tokens * self.core_flops / load.tp,
            core_speed=_SCAN_SPEED,
            traded_bytes=received_bytes + local.values if load.cp > 1 else 0,
        )


@dataclass(frozen=True)
class GatedDeltaNetSpec(RecurrentSpec):
    """Qwen3-Next's mixer. By the delta rule, a token replaces what the state held under its key."""

    scalar_names = ("step", "beta")
    heads_key = "model.delta_heads"
    key_heads_key = "model.delta_key_heads"

    @property
    def title(self) -> str:
        return "the gated delta net"

    @property
    def tensors(self) -> Tensors:
        # Every head passes through the same norm.
        return super().tensors | {"norm.weight": TensorSpec((self.value_dim,), mean=1.0, is_partial=True)}

    @property
    def core_flops(self) -> int:
        """The delta rule also compares a chunk's keys, reads the state with them, and solves for the writes."""
        scores = self.key_heads * SCAN_CHUNK * self.key_dim
        solving = self.heads * SCAN_CHUNK * self.value_dim
        state = self.heads * self.key_dim * self.value_dim
        return super().core_flops + 2 * (scores + solving + state)

    def _scan_saved_bytes(self, sizes: _Sizes, load: Load) -> float:
        return SCAN_CHUNK * sizes.scalars  # an inverse matrix for each chunk and head

    def _scan_input_bytes(self, sizes: _Sizes) -> float:
        return sizes.convolved + 2 * sizes.keys  # the queries and the keys, also once they have unit length

    def _fused_scan_scratch_bytes(self, sizes: _Sizes, load: Load) -> float:
        # Each of the states and their gradients, the keys for the delta rule, and two gradients by head. Then the
        # values before and after the delta rule, and their gradients.
        return 2 * sizes.states + 3 * sizes.head_keys + 4 * sizes.values


@dataclass(frozen=True)
class Mamba2Spec(RecurrentSpec):
    """Mamba-2. A token adds to the state, in proportion to its step."""

    scalar_names = ("step",)
    heads_key = "model.mamba_heads"
    key_heads_key = "model.mamba_groups"

    @property
    def title(self) -> str:
        return "Mamba-2"

    @property
    def tensors(self) -> Tensors:
        return super().tensors | {
            "skip": TensorSpec((self.heads,), mean=1.0, split=0),
            "norm.weight": TensorSpec((self.heads * self.value_dim,), mean=1.0, split=0),
        }

    def _scan_saved_bytes(self, sizes: _Sizes, load: Load) -> float:
        return 0

    def _scan_input_bytes(self, sizes: _Sizes) -> float:
        return sizes.convolved

    def _fused_scan_scratch_bytes(self, sizes: _Sizes, load: Load) -> float:
        # The states and their gradients are in fp32. The queries, the keys and their gradients are by head.
        state_bytes = 2 * sizes.states * _FP32_BYTES / load.element_bytes
        return state_bytes + 4 * sizes.head_keys + 2 * sizes.values
