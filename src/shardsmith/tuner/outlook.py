"""What the trials so far say of every candidate's speed, and of its chance to finish."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from shardsmith.measurement import Measurement
from shardsmith.tuner.belief import Belief, Doubt, Keys, expected_excess, probability_below
from shardsmith.tuner.forecast import Forecast

# Times and memory are in logarithms, so these are shares.
TIME_DOUBT = Doubt(shared=0.5, per_value=0.015, per_doubling=0.015, nearby=0.02, own=0.02)
MEMORY_DOUBT = Doubt(shared=0.2, per_value=0.02, per_doubling=0.02, nearby=0.04, own=0.03)
CRASH_DOUBT = Doubt(shared=0.3, per_value=0.4, per_doubling=0, nearby=0.3, own=0.3)
BLINDNESS = 6  # without forecasts, the doubts are this many times larger
SURPRISE_CHANCE, SURPRISE_SIZE = 0.05, 0.3  # that the forecasts are far off about a value that no trial has had
_LEAST_NOISE = 0.01
_ROOM_NOISE = 0.02

# Hypotheses: factors on the forecasts' doubtful parts, with their prior weights.
_TRAFFIC = {0.1: 0.12, 0.4: 0.13, 1: 0.5, 3: 0.15, 10: 0.1}
_ONE_KIND = 1
_MEMORY_BOUND = {1: 0.7, 2.5: 0.3}
_HOST = {0.3: 0.15, 1: 0.7, 2.5: 0.15}
_SCALES = {0.6: 0.3, 1: 0.45, 2.5: 0.25}  # of TIME_DOUBT
_HYPOTHESES_USED = 24  # the likeliest, in each choice


def _hypotheses() -> tuple[np.ndarray, np.ndarray]:
    factors, weights = [], []
    for inside, between, memory, host in product(_TRAFFIC, _TRAFFIC, _MEMORY_BOUND, _HOST):
        if inside == between or 1 in (inside, between):  # all links are off, or one kind of traffic
            traffic = _TRAFFIC[inside] if inside == between else _ONE_KIND * _TRAFFIC[inside] * _TRAFFIC[between]
            factors.append((inside, between, memory, host))
            weights.append(traffic * _MEMORY_BOUND[memory] * _HOST[host])
    return np.array(factors, np.float32), np.array(weights)


def _widened(doubt: Doubt, factor: float) -> Doubt:
    return Doubt(*(factor * part for part in doubt))


class SpeedOutlook:
    """The forecasts' parts are rescaled under each hypothesis, and a `Belief` learns what that leaves unexplained."""

    def __init__(self, keys: Keys, forecasts: Sequence[Forecast] | None) -> None:
        self._scales = np.array(list(_SCALES), np.float32)
        if forecasts is None:
            self._blindness, weights = BLINDNESS, np.ones(1)
            seconds = np.ones((1, keys.codes.shape[1]))
        else:
            self._blindness, (factors, weights) = 1, _hypotheses()
            doubtful = np.array([one.doubtful_seconds for one in forecasts], np.float32)
            seconds = np.array([one.step_seconds for one in forecasts], np.float32) + (factors - 1) @ doubtful.T
        self._belief = Belief(keys, np.log(seconds), _widened(TIME_DOUBT, self._blindness))
        self._log_weights = np.log(np.outer(weights, list(_SCALES.values())))  # (hypotheses, scales)
        self._has_level = False

    def observe(self, index: int, result: Measurement) -> None:
        assert result.step_seconds
        noise = max(_LEAST_NOISE, (result.spread_seconds or 0) / result.step_seconds)
        value = math.log(result.step_seconds)
        if not self._has_level:  # the first trial says only how fast the machine is
            self._belief.mean += value - self._belief.mean[:, index, None]
        surprise = self._belief.observe(index, value, noise)
        if self._has_level:  # Student's t, so that one freak run cannot settle anything
            self._log_weights -= 2.5 * np.log1p((surprise[:, None] / self._scales) ** 2 / 4) + np.log(self._scales)
        self._has_level = True

    def _likeliest(self) -> list[tuple[np.ndarray, float, float]]:
        flat = self._log_weights.ravel()
        top = np.argsort(-flat)[:_HYPOTHESES_USED]
        weights = np.exp(flat[top] - flat.max())
        rows, columns = np.unravel_index(top, self._log_weights.shape)
        means = (self._belief.mean[row] for row in rows)
        return list(zip(means, self._scales[columns].tolist(), (weights / weights.sum()).tolist(), strict=True))

    def log_seconds(self) -> np.ndarray:
        return np.sum([weight * mean for mean, _, weight in self._likeliest()], 0)

    def expected_gain(self, best: int, unexplored: np.ndarray) -> np.ndarray:
        """The share of the best candidate's time that each one is expected to save, counting losses as nothing."""
        deviation = np.sqrt(self._belief.variance).astype(np.float32)
        gain, lead = np.zeros_like(deviation), np.zeros_like(deviation)
        for mean, scale, weight in self._likeliest():
            gain += weight * scale * deviation * expected_excess((mean[best] - mean) / (scale * deviation))
            lead += weight * (mean[best] - mean)
        return gain + unexplored * SURPRISE_CHANCE * SURPRISE_SIZE * expected_excess(lead / SURPRISE_SIZE)


class FinishOutlook:
    def __init__(self, keys: Keys, forecasts: Sequence[Forecast] | None, room_gib: float | None) -> None:
        self._room_gib, count = room_gib, keys.codes.shape[1]
        if forecasts is None or room_gib is None:
            self._overflow = Belief(keys, np.full(count, -1), _widened(MEMORY_DOUBT, BLINDNESS))
        else:
            self._overflow = Belief(keys, np.log([one.peak_gib / room_gib for one in forecasts]), MEMORY_DOUBT)
        self._crash = Belief(keys, np.full(count, -2.5), CRASH_DOUBT)

    def observe(self, index: int, result: Measurement) -> None:
        if result.status == "oom":
            self._overflow.observe_side(index, True, _ROOM_NOISE)
        elif result.peak_gib and self._room_gib:
            self._overflow.observe(index, math.log(result.peak_gib / self._room_gib), _LEAST_NOISE)
        elif result.timings:
            self._overflow.observe_side(index, False, _ROOM_NOISE)
        if result.status != "oom":
            self._crash.observe_side(index, result.status not in ("ok", "stopped"), noise=0.1)

    def headroom(self) -> np.ndarray:
        """In standard deviations."""
        return self._overflow.negativity(_ROOM_NOISE)

    def chance_to_fit(self) -> np.ndarray:
        return probability_below(self.headroom())

    def chance(self) -> np.ndarray:
        """That it fits, and does not crash or hang."""
        return self.chance_to_fit() * probability_below(self._crash.negativity(noise=0.1))
