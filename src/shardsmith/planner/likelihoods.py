"""How likely a past run's outcome is, given its prediction: the statistical model that `learning` fits.

An error is the logarithm of a prediction over its measurement, so it is negative for a run that was slower or larger
than predicted. The loss is the negative log likelihood.

A run is *sound* if nothing went wrong with it, and an *outlier* if some fault slowed it. Its *fullness* is its
predicted peak over the room, so the *edge* at which it should run out of memory is a fullness of 1. A *freak* is a run
whose outcome has nothing to do with its fullness.
"""

from typing import NamedTuple

import numpy as np

TIME_NOISE = 0.05  # the scale of a sound run's error in time
_DEGREES_OF_FREEDOM = 3  # of Student's t, whose heavy tails let no single run decide a fit
_STUDENT_PEAK_DENSITY = 0.37  # of that distribution, at 0 and with a scale of 1

_OUTLIER_CHANCE = 0.2  # that a fault slowed a run
_OUTLIER_SPAN = 2.0  # such a run's error is uniform, up to this size

_EDGE_NOISE = 0.04  # the scale of the fullness, in logarithms, at which a run begins to run out of memory
_LOGISTIC_PER_NORMAL = 1.7  # a logistic curve this steep is nearly the standard normal's distribution function
_FREAK_CHANCE = 0.03  # that a run runs out of memory, or finishes, whatever its size
_MIN_LIKELIHOOD = 1e-12


class Derivatives(NamedTuple):
    """The loss's slope by each prediction's logarithm, and a positive stand-in for its curvature."""

    slope: np.ndarray
    curvature: np.ndarray


def student_derivatives(errors: np.ndarray, noise: np.ndarray | float) -> Derivatives:
    """Differentiate the loss of errors that have Student's t distribution, with `noise` as its scale."""
    curvature = (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM * noise**2 + errors**2)
    return Derivatives(slope=curvature * errors, curvature=curvature)


def time_densities(errors: np.ndarray, noise: float = TIME_NOISE) -> tuple[np.ndarray, np.ndarray]:
    """Return the joint density of each error in time with its run being sound, and with its being an outlier."""
    exponent = -(_DEGREES_OF_FREEDOM + 1) / 2
    student_density = _STUDENT_PEAK_DENSITY / noise * (1 + (errors / noise) ** 2 / _DEGREES_OF_FREEDOM) ** exponent
    sound = (1 - _OUTLIER_CHANCE) * student_density
    outlier = np.where(errors < 0, _OUTLIER_CHANCE / _OUTLIER_SPAN, 0.0)  # no fault makes a run faster
    return sound, outlier


def time_derivatives(errors: np.ndarray) -> Derivatives:
    """Differentiate the loss of errors in time, where each run counts by its chance of being sound."""
    # While most runs are far off, the noise is taken as large, or all would pass for outliers.
    noise = max(TIME_NOISE, 2 * float(np.quantile(abs(errors), 0.25)))
    sound, outlier = time_densities(errors, noise)
    if_sound = student_derivatives(errors, noise)
    return Derivatives(
        slope=if_sound.slope * sound / (sound + outlier),
        curvature=if_sound.curvature * sound / (sound + outlier),
    )


def out_of_memory_derivatives(log_fullness: np.ndarray, ran_out: np.ndarray) -> Derivatives:
    """Differentiate the loss of whether each run ran out of memory. But for freaks, that chance is logistic."""
    # This is the logistic function, by way of tanh.
    chance_to_run_out = 0.5 + 0.5 * np.tanh(_LOGISTIC_PER_NORMAL / 2 * log_fullness / _EDGE_NOISE)
    likelihood = np.where(ran_out, chance_to_run_out, 1 - chance_to_run_out) + _MIN_LIKELIHOOD
    regular_weight = likelihood / (likelihood + _FREAK_CHANCE)  # the chance that the outcome was no freak
    steepness = _LOGISTIC_PER_NORMAL / _EDGE_NOISE
    residual = chance_to_run_out - ran_out
    # The logistic loss's own curvature vanishes far from the edge, even for a wrong prediction. The floor keeps the
    # step, which is the slope over the curvature, bounded there.
    variance = np.maximum(chance_to_run_out * (1 - chance_to_run_out), abs(residual) / 2)

    # Far from the edge a freak's chance falls too, so that a wrong prior is still pulled towards the edge.
    is_mispredicted = (log_fullness > 0) != ran_out
    freak_weight = np.where(is_mispredicted, (1 - regular_weight) / 2, 0.0)
    if_freak = student_derivatives(log_fullness, _EDGE_NOISE)
    return Derivatives(
        slope=regular_weight * steepness * residual + freak_weight * if_freak.slope,
        curvature=regular_weight * steepness**2 * variance + freak_weight * if_freak.curvature,
    )
