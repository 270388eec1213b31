"""What the trials so far say of every candidate's speed, and of its chance to finish."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from shardsmith.measurement import Measurement
from shardsmith.tuner.forecast import Forecast
from shardsmith.tuner.posterior import Features, Posterior, Prior, expected_excess, probability_below

# Times and memory are in logarithms, so these are shares. The priors of time were chosen by replaying published runs.
TIME_PRIOR = Prior(shared=0.5, per_value=0.015, per_doubling=0.008, nearby=0.015, own=0.02)
LOOSE_TIME_PRIOR = Prior(shared=0.5, per_value=0.07, per_doubling=0.1, nearby=0.05, own=0.03)
MEMORY_PRIOR = Prior(shared=0.2, per_value=0.02, per_doubling=0.02, nearby=0.04, own=0.03)
BLIND_MEMORY_PRIOR = Prior(*(6 * part for part in MEMORY_PRIOR))  # without forecasts
CRASH_PRIOR = Prior(shared=0.3, per_value=0.4, per_doubling=0, nearby=0.3, own=0.3)
_LOOSE_CHANCE = 0.01
# The chance that a forecast is far off: with a value that no trial has had, and without.
_SURPRISE_CHANCE, _OUTLIER_CHANCE, _SURPRISE_SIZE = 0.05, 0.005, 0.3
_LEAST_NOISE = 0.01
_TRIAL_OVER_STEP_NOISE = 1.5  # measured on a shared virtual machine
_ROOM_NOISE = 0.02

# Hypotheses: factors on the forecasts' doubtful parts, with their prior weights.
_TRAFFIC = {0.1: 0.25, 0.4: 0.13, 1: 0.5, 3: 0.15, 10: 0.04}
_MEMORY_BOUND = {1: 0.7, 2.5: 0.3}
_HOST = {0.3: 0.35, 1: 0.7, 2.5: 0.15}
_SCALES = {0.6: 0.3, 1: 0.45, 2.5: 0.25}  # of the prior's deviations in time
_HYPOTHESES_USED = 24  # the likeliest, in each choice


def _hypotheses() -> tuple[np.ndarray, np.ndarray]:
    factors, weights = [], []
    for inside, between, memory, host in product(_TRAFFIC, _TRAFFIC, _MEMORY_BOUND, _HOST):
        if inside == between or 1 in (inside, between):  # all links are off, or one kind of traffic
            traffic = _TRAFFIC[inside] if inside == between else _TRAFFIC[inside] * _TRAFFIC[between]
            factors.append((inside, between, memory, host))
            weights.append(traffic * _MEMORY_BOUND[memory] * _HOST[host])
    return np.array(factors, np.float32), np.array(weights)


class _ErrorModel:
    """One way in which the forecasts may be wrong: a `Posterior`, and the odds on each of its hypotheses and scales."""

    def __init__(self, posterior: Posterior, weights: np.ndarray) -> None:
        self.posterior = posterior
        self.log_weights = np.log(np.outer(weights, list(_SCALES.values())))  # (hypotheses, scales)
        self._has_level = False

    def observe(self, index: int, value: float, noise: float) -> None:
        if self._has_level:  # Student's t, so that one outlier cannot settle anything
            error = value - self.posterior.mean[:, index, None]
            deviation = math.sqrt(self.posterior.variance[index] + noise**2) * np.array(list(_SCALES))
            self.log_weights -= 2.5 * np.log1p((error / deviation) ** 2 / 4) + np.log(deviation)
        else:  # the first trial says only how fast the machine is
            self.posterior.mean += value - self.posterior.mean[:, index, None]
            self._has_level = True
        self.posterior.observe(index, value, noise)


class SpeedOutlook:
    """Two models compete. In one, parts of the forecasts need rescaling, and what is left is small. In the other,
    the forecasts are a loose guide, and any key may matter more or less than they say.
    """

    def __init__(self, features: Features, forecasts: Sequence[Forecast] | None) -> None:
        seconds = np.array([[one.step_seconds for one in forecasts]] if forecasts else np.ones((1, features.count)))
        self._step_variances: list[float] = []
        self._models = [_ErrorModel(Posterior(features, np.log(seconds), LOOSE_TIME_PRIOR), np.array([_LOOSE_CHANCE]))]
        if forecasts and not forecasts[0].is_rough:
            factors, weights = _hypotheses()
            doubtful = np.array([one.doubtful_seconds for one in forecasts], np.float32)
            rescaled = seconds.astype(np.float32) + (factors - 1) @ doubtful.T
            loadings = np.array([one.time_loadings for one in forecasts]).T
            posterior = Posterior(features, np.log(rescaled), TIME_PRIOR, loadings)
            self._models.append(_ErrorModel(posterior, weights / weights.sum()))

    def observe(self, index: int, result: Measurement) -> None:
        assert result.step_seconds
        if len(result.timings) > 1:
            self._step_variances.append(float(np.var(np.log(result.timings), ddof=1)))
        for model in self._models:
            model.observe(index, math.log(result.step_seconds), self.noise)

    @property
    def noise(self) -> float:
        """By what share two trials of one layout would differ. Whatever disturbs steps disturbs whole trials too."""
        return max(_LEAST_NOISE, _TRIAL_OVER_STEP_NOISE * math.sqrt(np.mean(self._step_variances or [0])))

    def _likeliest(self) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
        """A weight, with every candidate's mean and deviation."""
        cases = [(odds, one, at[0], at[1]) for one in self._models for at, odds in np.ndenumerate(one.log_weights)]
        cases = sorted(cases, key=lambda case: -case[0])[:_HYPOTHESES_USED]
        total, scales = np.logaddexp.reduce([case[0] for case in cases]), list(_SCALES)
        deviations = {model: np.sqrt(model.posterior.variance).astype(np.float32) for model in self._models}
        for odds, model, hypothesis, scale in cases:
            yield math.exp(odds - total), model.posterior.mean[hypothesis], scales[scale] * deviations[model]

    def log_seconds(self) -> np.ndarray:
        return np.sum([weight * mean for weight, mean, _ in self._likeliest()], 0)

    def expected_gain(self, best: int, unexplored: np.ndarray) -> np.ndarray:
        """The share of the best candidate's time that each one is expected to save, counting losses as nothing."""
        gain, lead = np.zeros((2, len(unexplored)), np.float32)
        for weight, mean, deviation in self._likeliest():
            gain += weight * deviation * expected_excess((mean[best] - mean) / deviation)
            lead += weight * (mean[best] - mean)
        chance = np.where(unexplored, _SURPRISE_CHANCE, _OUTLIER_CHANCE)
        return gain + chance * _SURPRISE_SIZE * expected_excess(lead / _SURPRISE_SIZE)


class FinishOutlook:
    def __init__(self, features: Features, forecasts: Sequence[Forecast] | None, room_gib: float | None) -> None:
        self._room_gib, count = room_gib, features.count
        if forecasts is None or forecasts[0].is_rough or room_gib is None:
            self._overflow = Posterior(features, np.full(count, -1), BLIND_MEMORY_PRIOR)
        else:
            overflow = np.log([one.peak_gib / room_gib for one in forecasts])
            loadings = np.array([one.memory_loadings for one in forecasts]).T
            self._overflow = Posterior(features, overflow, MEMORY_PRIOR, loadings)
        self._crash = Posterior(features, np.full(count, -2.5), CRASH_PRIOR)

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
        return self._overflow.sigmas_below_zero(_ROOM_NOISE)

    def chance_to_fit(self) -> np.ndarray:
        return probability_below(self.headroom())

    def chance(self) -> np.ndarray:
        """That it fits, and does not crash or hang."""
        return self.chance_to_fit() * probability_below(self._crash.sigmas_below_zero(noise=0.1))
