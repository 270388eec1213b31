"""A Gaussian process over a finite list of candidates, updated one observation at a time.

Its prior says that errors go by key: candidates that share a key's value share part of their error, and the error may
also grow along a numeric key. An update costs candidates x (keys + observations), and inverts no matrix.

A *key* is one setting in which candidates differ, such as tp or micro_batch. The *error* is how far the true quantity
is from its prior mean. For example, if a trial with tp=4 is slower than forecast, every candidate with tp=4 is then
expected to be somewhat slower, and those that are otherwise like that trial the most.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

_NORMAL = NormalDist()
_LOGISTIC_SLOPE = 1.7  # with which the logistic function is closest to the normal distribution function
_MAX_DOUBLINGS = 4  # a numeric key with a wider range is squeezed into this many
_ZERO_STAND_IN = 0.5  # puts a value of 0 one doubling below 1
_NEARBY_DECAY = 0.6  # what is left of the `nearby` covariance for each key in which two candidates differ
_MIN_VARIANCE = 1e-8  # keeps rounding from making a variance negative
_FAR_TAIL = -5  # standard deviations, below which the normal distribution function is too small to divide by


def probability_below(z: np.ndarray) -> np.ndarray:
    """Return the normal distribution function to within 0.01, but with the heavier tails of the logistic one."""
    return 0.5 + 0.5 * np.tanh(_LOGISTIC_SLOPE / 2 * z)


def expected_excess(z: np.ndarray) -> np.ndarray:
    """Return the mean of max(0, z + noise) for standard noise, which is the integral of `probability_below`."""
    # This is log(1 + exp(slope * z)) / slope, in a form that cannot overflow.
    linear_part = np.maximum(_LOGISTIC_SLOPE * z, 0)
    rounded_corner = np.log1p(np.exp(-_LOGISTIC_SLOPE * np.abs(z)))
    return (linear_part + rounded_corner) / _LOGISTIC_SLOPE


def _encode(values: Sequence[Any], distinct: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate's code and position for one key, as `Features` describes them."""
    is_numeric = all(type(value) in (int, float) and value >= 0 for value in distinct)
    if is_numeric:
        distinct = sorted(distinct)
        doublings = [math.log2(value or _ZERO_STAND_IN) for value in distinct]
    else:
        doublings = [0] * len(distinct)
    code_of = {value: code for code, value in enumerate(distinct)}
    codes = np.fromiter(map(code_of.__getitem__, values), np.int32, len(values))
    positions = np.array(doublings, np.float32)[codes]
    squeeze = max(1, np.ptp(positions) / _MAX_DOUBLINGS)
    return codes, (positions - positions.min()) / squeeze


class Features:
    """The candidates' values as numbers, for the keys in which they differ.

    `codes` numbers a key's distinct values, in ascending order if they are numeric. `positions` says how many
    doublings a value is above its key's smallest, and is 0 for a key that is not numeric.

    For example, the micro batches 1, 2 and 8 have the codes 0, 1 and 2, and the positions 0, 1 and 3.
    """

    def __init__(self, columns: Mapping[str, Sequence[Any]], count: int) -> None:
        """`columns` has, for each key, the values of all `count` candidates."""
        self.count = count
        codes = []
        positions = []
        for values in columns.values():
            distinct = list(dict.fromkeys(values))
            if len(distinct) == 1:
                continue
            key_codes, key_positions = _encode(values, distinct)
            codes.append(key_codes)
            positions.append(key_positions)
        self.codes = np.array(codes, np.int32).reshape(-1, count)  # (keys, candidates)
        self.positions = np.array(positions, np.float32).reshape(-1, count)  # (keys, candidates)

    def are_unexplored(self, tried: Sequence[int]) -> np.ndarray:
        """Tell for each candidate whether it has a number beyond the range that was tried, or an untried choice."""
        unexplored = np.zeros(self.count, bool)
        for codes, positions in zip(self.codes, self.positions, strict=True):
            tried_codes = codes[list(tried)]
            is_numeric = positions.any()
            if is_numeric:
                unexplored |= (codes < tried_codes.min()) | (codes > tried_codes.max())
            else:
                unexplored |= ~np.isin(codes, tried_codes)
        return unexplored


class Prior(NamedTuple):
    """The standard deviations of the independent parts of a candidate's error."""

    shared: float  # by all candidates
    per_value: float  # shared by the candidates that have the same value of a key
    per_doubling: float  # grows with each doubling of a numeric key
    nearby: float  # shared by candidates that differ in few keys
    individual: float  # shared with no other candidate


class Posterior:
    """The mean and variance of some quantity for every candidate, given the observations so far.

    `mean` is (hypotheses, candidates): several prior means that share one covariance. `variance` is (candidates,).
    """

    def __init__(self, features: Features, mean: np.ndarray, prior: Prior, loadings: np.ndarray | None = None) -> None:
        """`loadings` is (causes, candidates): how far one standard deviation of a common cause moves each candidate."""
        self._features = features
        self._prior = prior
        self._loadings = np.zeros((0, features.count)) if loadings is None else loadings
        self.mean = np.array(mean, np.float32, ndmin=2)
        from_values = len(features.codes) * prior.per_value**2
        from_doublings = np.square(prior.per_doubling * features.positions).sum(0)
        from_keys = from_values + from_doublings
        from_causes = np.square(self._loadings).sum(0)
        self.variance = prior.shared**2 + from_keys + prior.nearby**2 + prior.individual**2 + from_causes
        # A vector for each observation. The covariance is the prior's, less the outer square of each of them.
        self._explained: list[np.ndarray] = []

    def _covariance(self, index: int) -> np.ndarray:
        """Return the covariance of the candidate at `index` with every candidate."""
        features = self._features
        prior = self._prior
        num_same_keys = (features.codes == features.codes[:, index, None]).sum(0)
        num_differing_keys = len(features.codes) - num_same_keys
        from_values = prior.per_value**2 * num_same_keys
        from_nearness = prior.nearby**2 * _NEARBY_DECAY**num_differing_keys
        covariance = prior.shared**2 + from_values + from_nearness
        covariance += prior.per_doubling**2 * (features.positions[:, index] @ features.positions)
        covariance += self._loadings[:, index] @ self._loadings
        covariance[index] += prior.individual**2
        for explained in self._explained:
            covariance -= explained[index] * explained
        return covariance

    def _update(self, index: int, slope: np.ndarray, curvature: float) -> None:
        """Take in an observation of one candidate.

        `slope`, for each hypothesis, and `curvature` are the first and the negated second derivative of the
        observation's log-likelihood with respect to that candidate's mean.
        """
        covariance = self._covariance(index)
        self.mean += np.outer(slope.astype(np.float32), covariance.astype(np.float32))
        explained = covariance * math.sqrt(curvature)
        self._explained.append(explained)
        self.variance = np.maximum(self.variance - explained**2, _MIN_VARIANCE)

    def observe(self, index: int, value: float, noise: float) -> None:
        """Take in a candidate's value, measured with the standard deviation `noise`."""
        total_variance = self.variance[index] + noise**2
        self._update(index, slope=(value - self.mean[:, index]) / total_variance, curvature=1 / total_variance)

    def observe_sign(self, index: int, is_positive: bool, noise: float) -> None:
        """Take in only the sign of a candidate's value, keeping the mean and variance of the truncated distribution."""
        sign = 1 if is_positive else -1
        deviation = math.sqrt(self.variance[index] + noise**2)
        z = sign * float(self.mean[0, index]) / deviation  # how far the mean already is on the observed side
        # How many deviations the truncation moves the mean: the inverse Mills ratio, or its asymptote.
        shift = _NORMAL.pdf(z) / _NORMAL.cdf(z) if z > _FAR_TAIL else -z - 1 / z
        variance_removed = min(1, shift * (shift + z))  # as a share
        self._update(index, slope=np.array([sign * shift / deviation]), curvature=variance_removed / deviation**2)

    def sigmas_below_zero(self, noise: float) -> np.ndarray:
        """Return by how many standard deviations each candidate's next observation is expected to be below zero."""
        return -self.mean[0] / np.sqrt(self.variance + noise**2)
