"""A Gaussian process over a finite list of candidates, updated one observation at a time.

Its prior says that errors go by key: candidates that share a key's value share part of their error, and the error may
also grow along a numeric key. An update costs candidates x (keys + observations), and inverts no matrix.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

_NORMAL = NormalDist()


def probability_below(z: np.ndarray) -> np.ndarray:
    """The normal distribution function, to within 0.01, and with the heavier tails of the logistic one."""
    return 0.5 + 0.5 * np.tanh(0.85 * z)


def expected_excess(z: np.ndarray) -> np.ndarray:
    """The integral of that: the mean of max(0, z + noise)."""
    return (np.maximum(1.7 * z, 0) + np.log1p(np.exp(-1.7 * np.abs(z)))) / 1.7


class Features:
    """The candidates' values, for the keys in which they differ."""

    def __init__(self, columns: Mapping[str, Sequence[Any]], count: int) -> None:
        self.count, codes, positions = count, [], []
        for values in columns.values():
            distinct = list(dict.fromkeys(values))
            if len(distinct) == 1:
                continue
            is_numeric = all(type(value) in (int, float) and value >= 0 for value in distinct)
            numbers = {value: code for code, value in enumerate(sorted(distinct) if is_numeric else distinct)}
            codes.append(np.fromiter(map(numbers.__getitem__, values), np.int32, count))
            doublings = [math.log2(value or 0.5) if is_numeric else 0 for value in numbers]
            position = np.array(doublings, np.float32)[codes[-1]]
            positions.append((position - position.min()) / max(1, np.ptp(position) / 4))
        self.codes = np.array(codes, np.int32).reshape(-1, count)  # (keys, candidates)
        self.positions = np.array(positions, np.float32).reshape(-1, count)  # in doublings, four at most

    def are_unexplored(self, tried: Sequence[int]) -> np.ndarray:
        """Whether each candidate has a value beyond the range that was tried, or an untried choice."""
        unexplored = np.zeros(self.count, bool)
        for codes, position in zip(self.codes, self.positions, strict=True):
            seen = codes[list(tried)]
            unexplored |= (codes < seen.min()) | (codes > seen.max()) if position.any() else ~np.isin(codes, seen)
        return unexplored


class Prior(NamedTuple):
    """Standard deviations of the error."""

    shared: float  # by all candidates
    per_value: float  # of a key
    per_doubling: float  # of a numeric key
    nearby: float  # shared by candidates that differ in few keys
    own: float


class Posterior:
    """`mean` is (hypotheses, candidates): several prior means that share one covariance.

    `loadings` is (causes, candidates): how far one standard deviation of a cause that they share moves each.
    """

    def __init__(self, features: Features, mean: np.ndarray, prior: Prior, loadings: np.ndarray | None = None) -> None:
        self._features, self._prior = features, prior
        self._loadings = np.zeros((0, features.count)) if loadings is None else loadings
        self.mean = np.array(mean, np.float32, ndmin=2)
        by_key = len(features.codes) * prior.per_value**2 + np.square(prior.per_doubling * features.positions).sum(0)
        self.variance = prior.shared**2 + by_key + prior.nearby**2 + prior.own**2 + np.square(self._loadings).sum(0)
        self._explained: list[np.ndarray] = []  # the covariance is the prior's less the outer square of each

    def _covariance(self, index: int) -> np.ndarray:
        features, prior = self._features, self._prior
        same = (features.codes == features.codes[:, index, None]).sum(0)
        covariance = prior.shared**2 + prior.per_value**2 * same + prior.nearby**2 * 0.6 ** (len(features.codes) - same)
        covariance += prior.per_doubling**2 * (features.positions[:, index] @ features.positions)
        covariance += self._loadings[:, index] @ self._loadings
        covariance[index] += prior.own**2
        for explained in self._explained:
            covariance -= explained[index] * explained
        return covariance

    def _update(self, index: int, slope: np.ndarray, curvature: float) -> None:
        covariance = self._covariance(index)
        self.mean += np.outer(slope.astype(np.float32), covariance.astype(np.float32))
        self._explained.append(covariance * math.sqrt(curvature))
        self.variance = np.maximum(self.variance - self._explained[-1] ** 2, 1e-8)

    def observe(self, index: int, value: float, noise: float) -> None:
        total = self.variance[index] + noise**2
        self._update(index, (value - self.mean[:, index]) / total, 1 / total)

    def observe_side(self, index: int, is_positive: bool, noise: float) -> None:
        """Only the sign is known. This keeps the mean and variance of the truncated distribution."""
        sign, deviation = 1 if is_positive else -1, math.sqrt(self.variance[index] + noise**2)
        z = sign * float(self.mean[0, index]) / deviation
        pull = _NORMAL.pdf(z) / _NORMAL.cdf(z) if z > -5 else -z - 1 / z
        self._update(index, np.array([sign * pull / deviation]), min(1, pull * (pull + z)) / deviation**2)

    def sigmas_below_zero(self, noise: float) -> np.ndarray:
        return -self.mean[0] / np.sqrt(self.variance + noise**2)
