"""Megatron's flags for the choice of optimizer, both ways: Adam, Muon and Sophia."""

from typing import Any, NamedTuple

from shardsmith.config.settings import Config
from shardsmith.optim.muon import ADAMW_RMS
from shardsmith.trainers.common.keys import Keys, number, word
from shardsmith.trainers.common.reading import Groups, Reading
from shardsmith.trainers.megatron.plain_flags import MUON, SOPHIA

_ADAMS = ("adam", "adamw", "fusedadam", "apex.adam")
_MUONS = ("muon", "dist_muon")
_NAME_IN_MEGATRON = {"sophia": "sophiag", "muon": "muon"}  # Adam is its default
_DEFAULT_BETAS = {"adam": (0.9, 0.999), "sophiag": (0.9, 0.95)}
_MUON_SPEED_FLAGS = "muon_(fp32_matmul_prec|use_syrk)"
_SCALE_DIGITS = 12  # rounding to these lets a scale survive being written and read back


class _ScaleMode(NamedTuple):
    """What one of the values of `--muon-scale-mode` is for our Muon."""

    adjust_lr: str
    factor: float  # that our adjustment has beyond Megatron's


_SCALE_MODES = {
    "spectral": _ScaleMode(adjust_lr="match_rms_adamw", factor=ADAMW_RMS),
    "shape_scaling": _ScaleMode(adjust_lr="original", factor=1.0),
}


def read_optimizer(keys: Keys, reading: Reading) -> None:
    """Read which optimizer the job uses, and its settings. The flags of the other optimizers are ignored."""
    name = keys.get(word, "optimizer", default="adam")
    if name == "sophiag":
        reading.put("optimizer.name", "sophia", keys, "optimizer")
        SOPHIA.read(keys, reading)
        reading.warn("Upstream's sophiag never updates its Hessian, and ours does, so the two learn differently.")
    elif name in _MUONS:
        _read_muon(keys, reading)
    elif name not in _ADAMS:
        reading.lack(keys, "optimizer", "our trainer has AdamW, Muon and Sophia", "optimizer.name")
    keys.matching("adam_beta[12]" if name == "sophiag" else "sophiag_.*")
    if name not in _MUONS:
        keys.matching("muon_.*")

    prefix = "sophiag" if name == "sophiag" else "adam"
    defaults = dict(zip([f"{prefix}_beta1", f"{prefix}_beta2"], _DEFAULT_BETAS[prefix], strict=True))
    betas = [keys.get(number, flag, default=default) for flag, default in defaults.items()]
    reading.put("optimizer.betas", betas, keys, *defaults)


def _read_muon(keys: Keys, reading: Reading) -> None:
    """Read Muon's settings, and note where Megatron's Muon differs from ours."""
    reading.put("optimizer.name", "muon", keys, "optimizer")
    reading.take(keys, MUON.table)

    mode_name = keys.get(word, "muon_scale_mode", default="spectral")
    if mode_name not in _SCALE_MODES:
        reading.lack(keys, "muon_scale_mode", "our Muon has no such adjustment of the rate", "optimizer.adjust_lr")
    mode = _SCALE_MODES.get(mode_name, _SCALE_MODES["spectral"])
    reading.put("optimizer.adjust_lr", mode.adjust_lr, keys, "muon_scale_mode")
    extra_scale = keys.get(number, "muon_extra_scale_factor", default=1.0)
    matrix_lr_scale = round(extra_scale / mode.factor, _SCALE_DIGITS)
    reading.put("optimizer.matrix_lr_scale", matrix_lr_scale, keys, "muon_extra_scale_factor")

    if keys.is_on("muon_no_split_qkv"):
        reading.lack(keys, "muon_no_split_qkv", "our Muon orthogonalises Q, K and V apart")
    if keys.get(word, "muon_tp_mode") == "blockwise":
        reading.lack(keys, "muon_tp_mode", "our Muon orthogonalises whole matrices")
    if keys.get(word, "muon_scalar_optimizer", default="adam") != "adam":
        reading.lack(keys, "muon_scalar_optimizer", "our Muon leaves the other tensors to AdamW")
    if keys.get(word, "muon_coefficient_type") != "simple":
        reading.warn("Our Muon has torch.optim.Muon's Newton-Schulz coefficients, so its updates differ a little.")
    keys.matching(_MUON_SPEED_FLAGS)


def optimizer_groups(config: Config) -> Groups:
    """Return the flags that choose the optimizer and set it up, in groups that change together."""
    optimizer = config.optimizer
    is_sophia = optimizer.name == "sophia"
    choice: dict[str, Any] = {"optimizer": _NAME_IN_MEGATRON.get(optimizer.name)}
    choice |= SOPHIA.write(config, applies=is_sophia)
    prefix = "sophiag" if is_sophia else "adam"
    for place, beta in enumerate(optimizer.betas, 1):
        choice[f"{prefix}_beta{place}"] = beta
    return {"optimizer": choice} | _muon_groups(config)


def _muon_groups(config: Config) -> Groups:
    """Return Muon's flags, or for another optimizer, the changes that remove them."""
    optimizer = config.optimizer
    groups: Groups = {flag.setting: {flag.name: flag.value_in(config)} for flag in MUON}
    mode_name = next(name for name, mode in _SCALE_MODES.items() if mode.adjust_lr == optimizer.adjust_lr)
    extra_scale = round(optimizer.matrix_lr_scale * _SCALE_MODES[mode_name].factor, _SCALE_DIGITS)
    groups["muon's rate"] = {"muon_scale_mode": mode_name, "muon_extra_scale_factor": extra_scale}
    if optimizer.name == "muon":
        return groups
    return {name: dict.fromkeys(flags) for name, flags in groups.items()}
