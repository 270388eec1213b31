"""Learns a trainer's traits and a cluster's rates from past runs, as factors on what the planner assumed.

It finds the likeliest factors under a normal prior on their logarithms, by Gauss-Newton. Times and peaks have
Student's t, and a run that is far slower than the others explain is taken as sick. Of a run
that ran out of memory, or did not, only that is known.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from shardsmith.config.layout import Layout
from shardsmith.planner.doubt import time_doubt
from shardsmith.planner.hardware import CLUSTER, Hardware
from shardsmith.planner.predictor import Predictor
from shardsmith.planner.setting import Setting
from shardsmith.planner.step_time import StepTime
from shardsmith.planner.traits import Traits


class Knob(NamedTuple):
    key: str  # of Traits, or of Hardware
    deviation: float  # of the prior, in logarithms
    meaning: str
    of_cluster: bool = False


TIME_KNOBS = (
    Knob("matmul_speed", 0.15, "matmuls' speed"),
    Knob("attention_speed", 0.3, "attention's speed"),
    Knob("score_bytes", 0.3, "unfused attention's traffic"),
    Knob("traffic", 0.5, "memory traffic"),
    Knob("compiled_traffic", 0.4, "memory traffic when compiled"),
    Knob("logit_traffic", 0.5, "the loss's traffic"),
    Knob("accumulation_traffic", 0.4, "the cost of summing micro batches"),
    Knob("reduced_bytes", 0.4, "bytes sent per gradient"),
    Knob("rounding_bytes", 0.5, "the cost of rounding to FP8"),
    Knob("layer_host_ms", 0.4, "the host's time per layer"),
    Knob("collective_host_ms", 0.5, "the host's time per collective"),
    Knob("grouped_speed", 0.2, "the experts' matmuls' speed"),
    Knob("dispatch_speed", 0.5, "the all-to-all's speed"),
    Knob("routing_host_ms", 0.5, "the host's time for routing"),
    Knob("layer_host_ms", 0.4, "the host's measured time per layer", of_cluster=True),
    Knob("link_efficiency", 0.3, "the links' rate", of_cluster=True),
    Knob("network_efficiency", 0.6, "the network's rate", of_cluster=True),
    Knob("link_latency_us", 0.4, "the links' latency", of_cluster=True),
    Knob("network_latency_us", 0.5, "the network's latency", of_cluster=True),
)
MEMORY_KNOBS = (
    Knob("gradient_bytes", 0.4, "bytes per gradient"),
    Knob("state_size", 0.2, "the optimizer's bytes"),
    Knob("activation_size", 0.3, "bytes per activation"),
    Knob("logit_bytes", 0.6, "bytes per logit"),
    Knob("fragmentation", 0.6, "fragmentation", of_cluster=True),
)
HABITS = (
    Knob("balances_stages", 0, "stages are balanced by cost"),
    Knob("overlaps_data", 0, "gradients travel during the backward pass"),
)
_HABIT_EVIDENCE = 1.0  # in log likelihood, to think that a trainer has the other habit
_SICK_CHANCE, _SICK_SPAN = 0.2, 2.0  # that a fault slowed a run; by up to this much, in logarithms
_TIME_NOISE, _FREEDOM = 0.05, 3  # in logarithms; of Student's t
_PEAK_NOISE = {"allocated": 0.04, "reserved": 0.08, "device": 0.12}
_CACHE_NOISE = 0.3  # an allocator with room to spare reserves more than it needs
_EDGE_NOISE, _FREAK_CHANCE = 0.04, 0.03  # of where a run fails; that it fails or finishes whatever its size
_ROUNDS, _INNER_ROUNDS, _NUDGE, _LONGEST_STEP = 5, 12, 0.03, 0.5
_FOLDS, _PRIOR_RUNS = 8, 6
_LEAST_DOUBT, _ONE_MODELS_DOUBT = 0.1, 0.08  # more, since runs of one model say little of how another will do


class Past(NamedTuple):
    trainer: str
    setting: Setting
    layout: Layout
    seconds: float | None = None  # a step
    peak_gib: float | None = None
    counter: str = "allocated"  # that gave the peak: a key of _PEAK_NOISE
    ran_out: bool = False
    kin: str | None = None  # whose traits it starts from, if that may be another trainer
    is_here: bool = False  # it ran on this machine or cluster, and named no profile

    def owner(self, knob: Knob) -> str:
        return self.setting.profile.name if knob.of_cluster else self.trainer


Factors = dict[tuple[str, Knob], float]  # by owner: a trainer's name, or a profile's
Pull = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # predictions -> the loss's slopes and curvatures


@dataclass(frozen=True)
class Lessons:
    factors: Factors
    doubts: dict[str, float]  # by trainer: the factor on its range
    error_before: float | None = None  # the median in time, over the runs that were learned from
    error_left_out: float | None = None  # the same, of each by a fit that left it out
    timed_cards: frozenset[str] = frozenset()
    sick: int = 0  # runs that taught next to nothing

    def _of(self, owner: str, of_cluster: bool) -> dict[str, float]:
        found = self.factors.items()
        return {knob.key: factor for (its, knob), factor in found if (its, knob.of_cluster) == (owner, of_cluster)}

    def of_trainer(self, trainer: str) -> dict[str, float]:
        return self._of(trainer, False) | ({"time_doubt": self.doubts[trainer]} if trainer in self.doubts else {})

    def traits(self, trainer: str, usual: Traits) -> Traits:
        return usual.scaled(self.of_trainer(trainer))

    def profile(self, usual: Hardware) -> Hardware:
        earlier, basis = usual.learned.get(CLUSTER, {}), "learned" if usual.name in self.timed_cards else usual.basis
        factors = earlier | {key: factor * earlier.get(key, 1) for key, factor in self._of(usual.name, True).items()}
        return usual.model_copy(update={"learned": usual.learned | {CLUSTER: factors}, "basis": basis})

    def setting(self, past: Past) -> Setting:
        usual = past.setting
        return replace(usual, profile=self.profile(usual.profile), traits=self.traits(past.trainer, usual.traits))


def _students(errors: np.ndarray, noise: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    curvature = (_FREEDOM + 1) / (_FREEDOM * noise**2 + errors**2)
    return curvature * errors, curvature


def _healthy_and_sick(errors: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """The density of these errors in time, for each kind of run. No fault makes a run faster."""
    healthy = 0.37 / noise * (1 + (errors / noise) ** 2 / _FREEDOM) ** (-(_FREEDOM + 1) / 2)
    return (1 - _SICK_CHANCE) * healthy, _SICK_CHANCE / _SICK_SPAN * (errors < 0)


def _time_pull(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """While most runs are far off, the noise is taken as large, or all would pass for sick."""
    noise = max(_TIME_NOISE, 2 * float(np.quantile(abs(errors), 0.25)))
    (healthy, sick), (slope, curvature) = _healthy_and_sick(errors, noise), _students(errors, noise)
    return slope * healthy / (healthy + sick), curvature * healthy / (healthy + sick)


def _one_sided(overflow: np.ndarray, ran_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A logistic chance of running out, but for freaks."""
    chance = 0.5 + 0.5 * np.tanh(0.85 * overflow / _EDGE_NOISE)
    likelihood = np.where(ran_out, chance, 1 - chance) + 1e-12
    # Far from the edge a freak's chance falls too, so that a wrong prior is still pulled towards it.
    is_true = likelihood / (likelihood + _FREAK_CHANCE)
    far_slope, far_curvature = _students(overflow, _EDGE_NOISE)
    is_far = (1 - is_true) * ((overflow > 0) != ran_out) / 2
    steepness = 1.7 / _EDGE_NOISE
    slope = is_true * steepness * (chance - ran_out) + is_far * far_slope
    return slope, is_true * steepness**2 * np.maximum(
        chance * (1 - chance), abs(chance - ran_out) / 2
    ) + is_far * far_curvature


class _Fit:
    """Of the knobs that move `observe`, which gives some logarithms for each past run."""

    def __init__(
        self,
        pasts: Sequence[Past],
        knobs: Sequence[Knob],
        observer: Callable[[Setting], Callable[[Past], tuple[float, ...]]],
        pull: Pull,
        start: np.ndarray | None = None,
    ) -> None:
        self._pasts, self._observer, self._pull = pasts, observer, pull
        self._alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for number, past in enumerate(pasts):
            values = (getattr(past.setting, one.name) for one in fields(Setting) if one.name != "profile")
            self._alike[past.trainer, id(past.setting.profile), *values].append(number)
        self._keys = list(dict.fromkeys((past.owner(knob), knob) for past in pasts for knob in knobs))
        self._precision = np.array([knob.deviation**-2 for _, knob in self._keys])
        self.logs = np.zeros(len(self._keys)) if start is None else start
        for _ in range(_ROUNDS):
            self._at, self._here = self.logs, self.observed(self.logs)
            nudged = [self.observed(self.logs + _NUDGE * unit) for unit in np.eye(len(self.logs))]
            self._slopes = (np.stack(nudged, -1) - self._here[..., None]) / _NUDGE  # (runs, figures, knobs)
            self.logs = self.solved(np.ones(len(pasts)))
            if abs(self.logs - self._at).max() < _NUDGE:
                break

    @property
    def surprise(self) -> float:
        """Of these factors, under the prior."""
        return float(self._precision @ self.logs**2 / 2)

    @property
    def factors(self) -> Factors:
        """Of the knobs that these runs depend on."""
        matters = abs(self._slopes).max((0, 1)) > 1e-6
        return {key: math.exp(log) for key, log, does in zip(self._keys, self.logs, matters, strict=True) if does}

    def observed(self, logs: np.ndarray) -> np.ndarray:
        lessons = Lessons(dict(zip(self._keys, np.exp(logs).tolist(), strict=True)), {})
        found: dict[int, tuple[float, ...]] = {}
        for numbers in self._alike.values():
            observe = self._observer(lessons.setting(self._pasts[numbers[0]]))
            found |= {number: observe(self._pasts[number]) for number in numbers}
        return np.log([found[number] for number in range(len(self._pasts))])

    def solved(self, weights: np.ndarray) -> np.ndarray:
        """On the model as last linearised, with a weight for each run."""
        logs, slopes = self._at, self._slopes.reshape(-1, len(self._at))
        for _ in range(_INNER_ROUNDS):
            pulls = self._pull(self._here + self._slopes @ (logs - self._at))
            slope, curvature = ((weights[:, None] * one).ravel() for one in pulls)
            hessian = slopes.T @ (curvature[:, None] * slopes) + np.diag(self._precision)
            logs = logs - np.linalg.solve(hessian, slopes.T @ slope + self._precision * logs)
            logs = logs.clip(self._at - _LONGEST_STEP, self._at + _LONGEST_STEP)
        return logs


def _time_observer(setting: Setting) -> Callable[[Past], tuple[float, ...]]:
    time = StepTime(setting)
    return lambda past: (time.seconds(past.layout),)


def _memory_observer(setting: Setting) -> Callable[[Past], tuple[float, ...]]:
    predictor, hardware = Predictor(setting), setting.hardware

    def observe(past: Past) -> tuple[float, float]:
        peak = predictor.peak_gib(past.layout)
        counted = peak * (1 + hardware.fragmentation * (past.counter != "allocated"))
        return peak / predictor.room_gib, counted + hardware.runtime_gib * (past.counter == "device")

    return observe


def _learn_memory(pasts: Sequence[Past]) -> Factors:
    ran_out, has_peak = np.array([(one.ran_out, bool(one.peak_gib) and not one.ran_out) for one in pasts]).T
    peaks, noise = np.log([one.peak_gib or 1 for one in pasts]), np.array([_PEAK_NOISE[one.counter] for one in pasts])
    is_cached = np.array([one.counter != "allocated" for one in pasts])

    def pull(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors = logs[:, 1] - peaks
        wider = np.where(is_cached & (errors < 0), _CACHE_NOISE, noise)
        pairs = zip(_one_sided(logs[:, 0], ran_out), _students(errors, wider), strict=True)
        slope, curvature = (np.stack([edge, has_peak * peak], 1) for edge, peak in pairs)
        return slope, curvature

    return _Fit(pasts, MEMORY_KNOBS, _memory_observer, pull).factors


def _with(pasts: Sequence[Past], factors: Factors) -> list[Past]:
    lessons = Lessons(factors, {})
    return [
        one._replace(setting=replace(one.setting, traits=lessons.traits(one.trainer, one.setting.traits)))
        for one in pasts
    ]


def _loss(fit: _Fit, measured: np.ndarray) -> float:
    return fit.surprise - float(
        np.log(np.add(*_healthy_and_sick(fit.observed(fit.logs) - measured, _TIME_NOISE))).sum()
    )


def _fit_time(timed: Sequence[Past], measured: np.ndarray) -> _Fit:
    """Where most runs pass for sick, the trainer may only be slow. So that is tried too."""
    fit = partial(_Fit, timed, TIME_KNOBS, _time_observer)
    wary = fit(lambda logs: _time_pull(logs - measured))
    if np.median(abs(wary.observed(wary.logs) - measured)) < 3 * _TIME_NOISE:
        return wary
    trusting = fit(lambda logs: _students(logs - measured, _TIME_NOISE))
    return min(wary, fit(lambda logs: _time_pull(logs - measured), trusting.logs), key=lambda one: _loss(one, measured))


def _learn_habits(timed: Sequence[Past], measured: np.ndarray) -> Factors:
    """Those of a trainer that is not known are tried both ways, one after the other."""

    def loss(habits: Factors) -> float:
        return _loss(_fit_time(_with(timed, habits), measured), measured) + _HABIT_EVIDENCE * len(habits)

    usual = {past.trainer: past.setting.traits for past in timed}
    strangers = {trainer: traits for trainer, traits in usual.items() if not (traits.checked_by or traits.is_ours)}
    habits: Factors = {}
    least = loss(habits) if strangers else 0
    for trainer, knob in product(strangers, HABITS):
        other = habits | {(trainer, knob): not getattr(strangers[trainer], knob.key)}
        if (found := loss(other)) < least:
            least, habits = found, other
    return habits


def learn(pasts: Sequence[Past]) -> Lessons:
    """Sizes go before speeds, since they change the bytes that move."""
    if not (timed := [past for past in pasts if past.seconds]):
        return Lessons(_learn_memory(pasts), {})
    measured = np.log([[past.seconds or 0] for past in timed])
    factors = _learn_habits(timed, measured)
    factors |= _learn_memory(_with(pasts, factors))
    fit = _fit_time(_with(timed, factors), measured)
    before = np.log([StepTime(past.setting).seconds(past.layout) for past in timed]) - measured[:, 0]
    left_out = np.zeros(len(timed))
    folds = np.arange(len(timed)) % _FOLDS
    for fold in set(folds):
        left_out[folds == fold] = (fit.observed(fit.solved(folds != fold)) - measured)[folds == fold, 0]
    factors |= fit.factors
    lessons, doubts = Lessons(factors, {}, timed_cards=frozenset(past.setting.profile.name for past in timed)), {}
    for trainer in {past.trainer for past in timed}:
        own = [number for number, past in enumerate(timed) if past.trainer == trainer]
        assumed = np.mean([time_doubt(lessons.setting(timed[number])) for number in own])
        models = len({timed[number].setting.shape.hidden for number in own})
        seen = max(_LEAST_DOUBT + _ONE_MODELS_DOUBT / models, float(np.quantile(abs(left_out[own]), 0.8)))
        doubts[trainer] = float((len(own) * seen / assumed + _PRIOR_RUNS) / (len(own) + _PRIOR_RUNS))
    was, now = (float(np.median(abs(np.expm1(one)))) for one in (before, left_out))
    healthy, sick = _healthy_and_sick(fit.observed(fit.logs) - measured, _TIME_NOISE)
    return replace(lessons, doubts=doubts, error_before=was, error_left_out=now, sick=int((sick > 4 * healthy).sum()))
