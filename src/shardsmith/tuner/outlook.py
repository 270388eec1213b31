"""What the trials so far say of every candidate's speed, and of its chance to finish.

`tuner/__init__.py` defines the terms, such as candidate, trial, contest, finals and rehearsal.

Both outlooks start from the forecasts, and learn from the trials how wrong those are, by a Gaussian process
(`posterior.py`). The outlook of speed also weighs rival explanations of the errors:

A *hypothesis* is a guess at which parts of the forecasts are off, and by how much. For example, (3, 3, 1, 1) says that
both kinds of traffic take three times as long as forecast, and that memory-bound work and the host's time are right. A
*scale* is a guess at how large the errors are that remain. A *case* is one hypothesis at one scale. Each trial adds
weight to the cases that predicted it well.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from shardsmith.measurement import Measurement
from shardsmith.tuner.forecast import Forecast
from shardsmith.tuner.posterior import Features, Posterior, Prior, expected_excess, probability_below

# Times and memory are in logarithms, so these are shares. The priors of time were chosen by replaying published runs.
TIME_PRIOR = Prior(shared=0.5, per_value=0.015, per_doubling=0.008, nearby=0.015, individual=0.02)
LOOSE_TIME_PRIOR = Prior(shared=0.5, per_value=0.07, per_doubling=0.1, nearby=0.05, individual=0.03)
MEMORY_PRIOR = Prior(shared=0.2, per_value=0.02, per_doubling=0.02, nearby=0.04, individual=0.03)
BLIND_MEMORY_PRIOR = Prior(*(6 * part for part in MEMORY_PRIOR))  # without forecasts
CRASH_PRIOR = Prior(shared=0.3, per_value=0.4, per_doubling=0, nearby=0.3, individual=0.3)
_BLIND_OVERFLOW = -1  # the prior mean of log(peak / room) without forecasts
_CRASH_SCORE = -2.5  # the prior mean of a score that is positive for a candidate that crashes or hangs

_LOOSE_CHANCE = 0.01  # the prior weight of the model in which the forecasts are only a loose guide
_SURPRISE_CHANCE = 0.05  # that a forecast is far off, for a candidate with a value that no trial has had
_OUTLIER_CHANCE = 0.005  # the same, for any other candidate
_SURPRISE_SIZE = 0.3  # the standard deviation of a forecast that is far off

# The standard deviations of observations.
_LEAST_NOISE = 0.01
_ROOM_NOISE = 0.02  # of the peak at which a trial runs out of memory
_CRASH_NOISE = 0.1
_TRIAL_OVER_STEP_NOISE = 1.5  # measured on a shared virtual machine
_DEGREES_OF_FREEDOM = 4  # of the Student's t by which hypotheses are judged, so that one outlier cannot settle anything

# A hypothesis is a factor on each of the forecasts' `uncertain_seconds`. These are the factors, with prior weights.
_TRAFFIC = {0.1: 0.25, 0.4: 0.13, 1: 0.5, 3: 0.15, 10: 0.04}
_MEMORY_BOUND = {1: 0.7, 2.5: 0.3}
_HOST = {0.3: 0.35, 1: 0.7, 2.5: 0.15}
_SCALES = {0.6: 0.3, 1: 0.45, 2.5: 0.25}  # factors on the prior's deviations in time, with prior weights
_CASES_USED = 24  # the likeliest pairs of a hypothesis and a scale, over which each choice averages


def _hypotheses() -> tuple[np.ndarray, np.ndarray]:
    """Return the hypotheses' factors, as (hypotheses, uncertain parts), and their unnormalised prior weights."""
    factors = []
    weights = []
    for inside_layers, other_traffic, memory_bound, host in product(_TRAFFIC, _TRAFFIC, _MEMORY_BOUND, _HOST):
        if inside_layers == other_traffic:  # all links are off alike, which is one mistake
            traffic_weight = _TRAFFIC[inside_layers]
        elif 1 in (inside_layers, other_traffic):  # only one kind of traffic is off
            traffic_weight = _TRAFFIC[inside_layers] * _TRAFFIC[other_traffic]
        else:
            continue
        factors.append((inside_layers, other_traffic, memory_bound, host))
        weights.append(traffic_weight * _MEMORY_BOUND[memory_bound] * _HOST[host])
    return np.array(factors, np.float32), np.array(weights)


class _ErrorModel:
    """One way in which the forecasts may be wrong: a `Posterior`, and the odds on each of its hypotheses and scales."""

    def __init__(self, posterior: Posterior, weights: np.ndarray) -> None:
        self.posterior = posterior
        self.log_weights = np.log(np.outer(weights, list(_SCALES.values())))  # (hypotheses, scales)
        self._has_observed = False

    def observe(self, index: int, log_seconds: float, noise: float) -> None:
        """Take in a candidate's step time, and reweigh the hypotheses and scales by how well they predicted it."""
        error = log_seconds - self.posterior.mean[:, index, None]  # (hypotheses, 1)
        if self._has_observed:
            deviation = math.sqrt(self.posterior.variance[index] + noise**2) * np.array(list(_SCALES))  # (scales,)
            # The negative logarithm of Student's t density, less a constant.
            misfit = (_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p((error / deviation) ** 2 / _DEGREES_OF_FREEDOM)
            self.log_weights -= misfit + np.log(deviation)
        else:  # the first trial says only how fast the machine is
            self.posterior.mean += error
            self._has_observed = True
        self.posterior.observe(index, log_seconds, noise)


def _loose_model(features: Features, seconds: np.ndarray) -> _ErrorModel:
    """Build the model in which the forecast `seconds` are a loose guide, and any key may matter more or less."""
    return _ErrorModel(Posterior(features, np.log(seconds), LOOSE_TIME_PRIOR), weights=np.array([_LOOSE_CHANCE]))


def _rescaling_model(features: Features, seconds: np.ndarray, forecasts: Sequence[Forecast]) -> _ErrorModel:
    """Build the model in which the forecasts' uncertain parts need rescaling, and the error that is left is small."""
    factors, weights = _hypotheses()
    uncertain = np.array([forecast.uncertain_seconds for forecast in forecasts], np.float32)  # (candidates, parts)
    rescaled = seconds.astype(np.float32) + (factors - 1) @ uncertain.T  # (hypotheses, candidates)
    loadings = np.array([forecast.time_loadings for forecast in forecasts]).T  # (traits, candidates)
    return _ErrorModel(Posterior(features, np.log(rescaled), TIME_PRIOR, loadings), weights=weights / weights.sum())


class _Case(NamedTuple):
    """One hypothesis of one error model, at one scale."""

    log_weight: float
    model: _ErrorModel
    hypothesis: int
    scale: float


class SpeedOutlook:
    """What is believed of the logarithm of every candidate's step time.

    Two models compete. In one, parts of the forecasts need rescaling, and what is left is small. In the other, the
    forecasts are a loose guide, and any key may matter more or less than they say.
    """

    def __init__(self, features: Features, forecasts: Sequence[Forecast] | None) -> None:
        seconds = np.ones((1, features.count))
        if forecasts:
            seconds = np.array([[forecast.step_seconds for forecast in forecasts]])
        self._step_variances: list[float] = []  # of the logarithms of each trial's timings
        self._models = [_loose_model(features, seconds)]
        if forecasts and not forecasts[0].is_rough:
            self._models.append(_rescaling_model(features, seconds, forecasts))

    def observe(self, index: int, result: Measurement) -> None:
        """Take in a trial that has timings."""
        assert result.step_seconds
        if len(result.timings) > 1:
            self._step_variances.append(float(np.var(np.log(result.timings), ddof=1)))
        for model in self._models:
            model.observe(index, math.log(result.step_seconds), self.noise)

    @property
    def noise(self) -> float:
        """The share by which two trials of one layout would differ. Whatever disturbs steps disturbs trials too."""
        step_noise = math.sqrt(np.mean(self._step_variances or [0]))
        return max(_LEAST_NOISE, _TRIAL_OVER_STEP_NOISE * step_noise)

    def _likeliest_cases(self) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
        """Yield the probability of each of the likeliest cases, with every candidate's mean and deviation in it."""
        scales = list(_SCALES)
        cases = []
        for model in self._models:
            for (hypothesis, scale_index), log_weight in np.ndenumerate(model.log_weights):
                scale = scales[scale_index]
                cases.append(_Case(log_weight=log_weight, model=model, hypothesis=hypothesis, scale=scale))
        likeliest = sorted(cases, key=lambda case: -case.log_weight)[:_CASES_USED]
        log_total = np.logaddexp.reduce([case.log_weight for case in likeliest])
        deviations = {model: np.sqrt(model.posterior.variance).astype(np.float32) for model in self._models}
        for case in likeliest:
            probability = math.exp(case.log_weight - log_total)
            yield probability, case.model.posterior.mean[case.hypothesis], case.scale * deviations[case.model]

    def log_seconds(self) -> np.ndarray:
        """Return the expected logarithm of every candidate's step time."""
        return np.sum([probability * mean for probability, mean, _ in self._likeliest_cases()], 0)

    def expected_gain(self, best: int, unexplored: np.ndarray) -> np.ndarray:
        """Return the share of the `best` candidate's time that each is expected to save, counting losses as nothing.

        `best` is that candidate's index. `unexplored` is true for each candidate that has a value beyond those of the
        timed trials, and whose forecast is therefore likelier to be far off.
        """
        gain = np.zeros(len(unexplored), np.float32)
        mean_lead = np.zeros(len(unexplored), np.float32)
        for probability, mean, deviation in self._likeliest_cases():
            lead = mean[best] - mean  # positive for a candidate that is expected to be faster
            gain += probability * deviation * expected_excess(lead / deviation)
            mean_lead += probability * lead
        # A forecast may also be far off, in a way that neither model allows for.
        surprise_chance = np.where(unexplored, _SURPRISE_CHANCE, _OUTLIER_CHANCE)
        surprise_gain = surprise_chance * _SURPRISE_SIZE * expected_excess(mean_lead / _SURPRISE_SIZE)
        return gain + surprise_gain


class FinishOutlook:
    """What is believed of every candidate's chance to finish a trial.

    It follows two quantities. The overflow, log(peak / room), is positive for a candidate that runs out of memory.
    The crash score is positive for one that fails in any other way.
    """

    def __init__(self, features: Features, forecasts: Sequence[Forecast] | None, room_gib: float | None) -> None:
        self._room_gib = room_gib
        if forecasts is None or forecasts[0].is_rough or room_gib is None:
            self._overflow = Posterior(features, np.full(features.count, _BLIND_OVERFLOW), BLIND_MEMORY_PRIOR)
        else:
            overflow = np.log([forecast.peak_gib / room_gib for forecast in forecasts])
            loadings = np.array([forecast.memory_loadings for forecast in forecasts]).T  # (traits, candidates)
            self._overflow = Posterior(features, overflow, MEMORY_PRIOR, loadings)
        self._crash = Posterior(features, np.full(features.count, _CRASH_SCORE), CRASH_PRIOR)

    def observe(self, index: int, result: Measurement) -> None:
        """Take in a trial, however it ended."""
        if result.status == "oom":
            self._overflow.observe_sign(index, is_positive=True, noise=_ROOM_NOISE)
            return
        if result.peak_gib and self._room_gib:
            self._overflow.observe(index, math.log(result.peak_gib / self._room_gib), noise=_LEAST_NOISE)
        elif result.timings:
            self._overflow.observe_sign(index, is_positive=False, noise=_ROOM_NOISE)
        has_crashed = result.status not in ("ok", "stopped")
        self._crash.observe_sign(index, is_positive=has_crashed, noise=_CRASH_NOISE)

    def headroom(self) -> np.ndarray:
        """Return by how many standard deviations each candidate is expected to fit in memory."""
        return self._overflow.sigmas_below_zero(_ROOM_NOISE)

    def chance_to_fit(self) -> np.ndarray:
        """Return each candidate's probability of fitting in memory."""
        return probability_below(self.headroom())

    def chance_to_finish(self) -> np.ndarray:
        """Return each candidate's probability of fitting in memory, and neither crashing nor hanging."""
        return self.chance_to_fit() * probability_below(self._crash.sigmas_below_zero(_CRASH_NOISE))
