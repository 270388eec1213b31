"""How sure a prediction is, and on what grounds."""

import math

from shardsmith.planner.setting import Setting

# What each adds to the trainer's own doubt, in logarithms of the step time. They add in squares.
_BY_BASIS = {"checked": 0.0, "calibrated": 0.05, "learned": 0.0, "datasheet": 0.18, "rough": 0.5}
_OF_EXPERTS = 2.0  # times the trainer's doubt: software moves such runs more than layouts do
_EXPERTS_MEMORY = 0.05


def time_doubt(setting: Setting) -> float:
    """80% of runs take between exp(-this) and exp(this) times the prediction."""
    own = setting.traits.time_doubt
    return math.hypot(
        own, _BY_BASIS[setting.hardware.basis], _OF_EXPERTS * min(own, 0.15) * bool(setting.shape.experts)
    )


def memory_doubt(setting: Setting) -> float:
    """The share by which a layout may be predicted too large, and still fit. The CPU's has been measured."""
    if setting.on_cpu and setting.traits.is_ours:
        return 0
    return setting.traits.memory_doubt + _EXPERTS_MEMORY * bool(setting.shape.experts)


def grounds(setting: Setting) -> str:
    """What has been checked, of the hardware and of the trainer."""
    traits, hardware = setting.traits, setting.profile
    if traits.checked_by:
        return f"{hardware.provenance}; the trainer's traits are fitted to {traits.checked_by} runs"
    if traits.is_ours:
        return hardware.provenance + "; no run of our own trainer has checked it" * (not setting.on_cpu)
    return f"{hardware.provenance}; the trainer's traits are assumed"
