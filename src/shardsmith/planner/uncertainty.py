"""The uncertainty of a prediction, and what it rests on.

A prediction rests on two descriptions, each of which may be more or less well known. The hardware's profile says in
`Hardware.basis` where its rates come from:

- `checked`: a built-in profile whose rates were fitted to published runs on that device.
- `calibrated`: `shardsmith calibrate` timed small probes on the user's own devices.
- `learned`: `shardsmith calibrate --from` fitted it to the step times of the user's past runs.
- `datasheet`: the maker's peak rates, which no runs have been compared with.
- `rough`: a stand-in for a CPU or an unknown accelerator that has not been calibrated.

The trainer's `Traits` are fitted to runs (`checked_by` says whose), or follow from reading its code
(`is_known_from_code`, which is true only of Shardsmith's own trainer), or else are assumed.
"""

import math

from shardsmith.planner.setting import Setting

# What a profile's basis adds to the trainer's uncertainty, in logarithms of the step time: 0.18 alone would be a factor
# of 1.2 either way. These figures are assumed. A checked profile adds nothing, since `Traits.time_doubt` is stated for
# such a profile. For a learned one, `learning` scales `time_doubt` by the errors that it saw.
_HARDWARE_UNCERTAINTY = {"checked": 0.0, "calibrated": 0.05, "learned": 0.0, "datasheet": 0.18, "rough": 0.5}
# A model with experts adds this many times the trainer's uncertainty, since software moves such runs more than layouts
# do. With the limit below, that is 0.3 at most, which was chosen to hold on published runs.
_EXPERTS_FACTOR = 2.0
_MAX_SCALED_UNCERTAINTY = 0.15  # the most of the trainer's uncertainty that this factor applies to
_HYBRID_UNCERTAINTY = 0.25  # a guess, since no published run has checked the time of recurrent layers
_EXPERTS_MEMORY_UNCERTAINTY = 0.05  # a share of the room, added to `Traits.memory_doubt` for a model with experts


def time_uncertainty(setting: Setting) -> float:
    """Return the `d` for which 80% of runs take between exp(-d) and exp(d) times the predicted step time.

    Its causes are independent, so they add in squares.
    """
    of_trainer = setting.traits.time_doubt
    of_hardware = _HARDWARE_UNCERTAINTY[setting.hardware.basis]
    of_experts = 0.0
    if setting.shape.experts:
        of_experts = _EXPERTS_FACTOR * min(of_trainer, _MAX_SCALED_UNCERTAINTY)
    of_hybrid = _HYBRID_UNCERTAINTY if _is_hybrid(setting) else 0.0
    return math.hypot(of_trainer, of_hardware, of_experts, of_hybrid)


def _is_hybrid(setting: Setting) -> bool:
    return any(part.is_recurrent for part in setting.shape.distinct_parts)


def memory_uncertainty(setting: Setting) -> float:
    """Return the share by which a layout may be predicted too large, and still fit.

    With 0.08, a layout that is predicted to take up to 108% of the room is a "doubtful" fit, which a search still
    tries.
    """
    if setting.on_cpu and setting.traits.is_known_from_code:  # there the prediction has been held to measurements
        return 0
    if setting.shape.experts:
        return setting.traits.memory_doubt + _EXPERTS_MEMORY_UNCERTAINTY
    return setting.traits.memory_doubt


def grounds(setting: Setting) -> str:
    """Word for the user what a prediction rests on."""
    if _is_hybrid(setting):
        return f"{_sources(setting)}; no published run of a hybrid has checked the time, so its range is wider"
    return _sources(setting)


def _sources(setting: Setting) -> str:
    """Word where the profile's rates and the trainer's traits come from."""
    traits = setting.traits
    provenance = setting.profile.provenance
    if traits.checked_by:
        return f"{provenance}; the trainer's traits are fitted to {traits.checked_by} runs"
    if not traits.is_known_from_code:
        return f"{provenance}; the trainer's traits are assumed"
    if setting.on_cpu:
        return provenance
    return f"{provenance}; no run of our own trainer has checked it"
