"""The uncertainty of a prediction, and what it rests on."""

import math

from shardsmith.planner.setting import Setting

# What a profile's basis adds to the trainer's uncertainty, in logarithms of the step time.
_HARDWARE_UNCERTAINTY = {"checked": 0.0, "calibrated": 0.05, "learned": 0.0, "datasheet": 0.18, "rough": 0.5}
_EXPERTS_FACTOR = 2.0  # times the trainer's uncertainty: software moves runs with experts more than layouts do
_MAX_SCALED_UNCERTAINTY = 0.15  # the most of the trainer's uncertainty that this factor applies to
_EXPERTS_MEMORY_UNCERTAINTY = 0.05


def time_uncertainty(setting: Setting) -> float:
    """Return the `d` for which 80% of runs take between exp(-d) and exp(d) times the predicted step time.

    Its three causes are independent, so they add in squares.
    """
    of_trainer = setting.traits.time_doubt
    of_hardware = _HARDWARE_UNCERTAINTY[setting.hardware.basis]
    of_experts = 0.0
    if setting.shape.experts:
        of_experts = _EXPERTS_FACTOR * min(of_trainer, _MAX_SCALED_UNCERTAINTY)
    return math.hypot(of_trainer, of_hardware, of_experts)


def memory_uncertainty(setting: Setting) -> float:
    """Return the share by which a layout may be predicted too large, and still fit."""
    if setting.on_cpu and setting.traits.is_known_from_code:  # there the prediction has been held to measurements
        return 0
    if setting.shape.experts:
        return setting.traits.memory_doubt + _EXPERTS_MEMORY_UNCERTAINTY
    return setting.traits.memory_doubt


def grounds(setting: Setting) -> str:
    """Say for the user what has been checked, of the hardware and of the trainer."""
    traits = setting.traits
    provenance = setting.profile.provenance
    if traits.checked_by:
        return f"{provenance}; the trainer's traits are fitted to {traits.checked_by} runs"
    if not traits.is_known_from_code:
        return f"{provenance}; the trainer's traits are assumed"
    if setting.on_cpu:
        return provenance
    return f"{provenance}; no run of our own trainer has checked it"
