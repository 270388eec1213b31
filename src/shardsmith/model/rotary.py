"""Rotary position embedding (RoPE), and the ways of stretching it over a longer context."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.architecture.specs import RotarySpec
from shardsmith.config.model import RotaryScaling

_MIN_RAMP_LENGTH = 1e-3  # stands in for a ramp of no length, to avoid dividing by zero


def _unscaled_frequencies(base: float, dim: int) -> Tensor:
    return 1 / base ** (torch.arange(0, dim, 2) / dim)


def _dynamic_base(spec: RotarySpec, factor: float, original_positions: int) -> float:
    """Return the base of dynamic NTK scaling, which grows once the sequence is longer than the original context."""
    length_ratio = max(spec.seq_len / original_positions, 1)
    stretch = 1 + factor * (length_ratio - 1)
    return spec.base * stretch ** (spec.dim / max(spec.dim - 2, 1))


def _llama3_ramp(frequencies: Tensor, scaling: RotaryScaling, original_positions: int) -> Tensor:
    """Return how far Llama 3 scales each frequency, before clamping to [0, 1]. It is linear in the number of turns."""
    slow_turns, fast_turns = scaling.band
    turns = frequencies * original_positions / math.tau  # over the original context
    return (fast_turns - turns) / (fast_turns - slow_turns)


def _yarn_ramp(spec: RotarySpec, scaling: RotaryScaling, original_positions: int) -> Tensor:
    """Return how far YaRN scales each frequency, before clamping to [0, 1]. It is linear in the pair's index."""

    def pair_that_makes(turns: float) -> float:
        return spec.dim / 2 * math.log(original_positions / (turns * math.tau), spec.base)

    slow_turns, fast_turns = scaling.band
    first_pair = pair_that_makes(fast_turns)
    last_pair = pair_that_makes(slow_turns)
    if scaling.truncate:
        first_pair = math.floor(first_pair)
        last_pair = math.ceil(last_pair)
    first_pair = max(first_pair, 0)
    last_pair = min(last_pair, spec.dim - 1)
    ramp_length = (last_pair - first_pair) or _MIN_RAMP_LENGTH
    return (torch.arange(spec.dim // 2) - first_pair) / ramp_length


def _longrope(spec: RotarySpec, scaling: RotaryScaling, original_positions: int) -> tuple[Tensor, float]:
    """Return LongRoPE's frequencies, each of which has its own divisor, and its factor on the rotated channels."""
    divisors = scaling.long_factors if spec.seq_len > original_positions else scaling.short_factors
    default_magnitude = math.sqrt(1 + math.log(max(scaling.factor, 1), original_positions))
    frequencies = _unscaled_frequencies(spec.base, spec.dim) / torch.tensor(divisors)
    return frequencies, scaling.attention_factor or default_magnitude


def _frequencies(spec: RotarySpec) -> tuple[Tensor, float]:
    """Return the radians per position of each pair of channels, as (dim / 2,), and a factor on the rotated channels."""
    scaling = spec.scaling
    if scaling is None:
        return _unscaled_frequencies(spec.base, spec.dim), 1.0

    original_positions = scaling.original_positions or spec.seq_len
    if scaling.type == "longrope":
        return _longrope(spec, scaling, original_positions)
    if scaling.type == "dynamic":
        base = _dynamic_base(spec, scaling.factor, original_positions)
        return _unscaled_frequencies(base, spec.dim), 1.0

    frequencies = _unscaled_frequencies(spec.base, spec.dim)
    if scaling.type == "linear":
        return frequencies / scaling.factor, 1.0

    # Llama 3 and YaRN scale the slow frequencies in full, leave the fast ones alone, and ramp between the two.
    if scaling.type == "llama3":
        ramp = _llama3_ramp(frequencies, scaling, original_positions)
        magnitude = 1.0
    else:
        ramp = _yarn_ramp(spec, scaling, original_positions)
        default_magnitude = 1 + math.log(max(scaling.factor, 1)) / 10  # from the YaRN paper
        magnitude = scaling.attention_factor or default_magnitude
    return frequencies.lerp(frequencies / scaling.factor, ramp.clamp(0, 1)), magnitude


class Rotary:
    """The cosines and sines of every position, computed once per device and type."""

    def __init__(self, spec: RotarySpec) -> None:
        self._spec = spec
        self._tables: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor]] = {}

    def at(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines that `rotate` takes: (batch, seq) -> two of (batch, seq, 1, width)."""
        cache_key = (positions.device, dtype)
        if cache_key not in self._tables:
            self._tables[cache_key] = self._compute_tables(positions.device, dtype)
        cos, sin = self._tables[cache_key]
        return cos[positions].unsqueeze(2), sin[positions].unsqueeze(2)

    def query_scale(self, positions: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Return the factor on each position's query, as (batch, seq, 1, 1), or None if queries do not grow."""
        scaling = self._spec.scaling
        if scaling is None or not scaling.query_growth:
            return None
        assert scaling.original_positions is not None
        contexts_before = (positions // scaling.original_positions).float()
        scale = 1 + scaling.query_growth * contexts_before.log1p()
        return scale.to(dtype)[:, :, None, None]

    def _compute_tables(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines, each (seq_len, width). Channels that do not rotate get 1 and 0."""
        spec = self._spec
        frequencies, magnitude = _frequencies(spec)
        angles = torch.outer(torch.arange(spec.seq_len), frequencies)  # (seq_len, dim / 2)
        signed_angles = torch.cat([-angles, angles], -1)  # the first channel of each pair takes the negated sine
        padding = (0, spec.width - spec.dim)
        cos = functional.pad(signed_angles.cos() * magnitude, padding, value=1)
        sin = functional.pad(signed_angles.sin() * magnitude, padding)
        return cos.to(device, dtype), sin.to(device, dtype)
