"""Megatron's flags for Muon, both ways."""

from shardsmith.config.settings import OptimizerSettings
from shardsmith.optim.muon import ADAMW_RMS
from shardsmith.trainers.common.keys import Keys, count, number, switch, word
from shardsmith.trainers.common.reading import Groups, Plain, Reading

NAMES = ("muon", "dist_muon")
_SETTINGS = {
    "optimizer.momentum": Plain(number, "muon_momentum", 0.9),
    "optimizer.nesterov": Plain(switch, "muon_nesterov muon_use_nesterov", False),
    "optimizer.ns_steps": Plain(count, "muon_num_ns_steps", 5),
}
# Its scale modes: our adjustment, and the factor that ours has beyond it.
_MODES = {"spectral": ("match_rms_adamw", ADAMW_RMS), "shape_scaling": ("original", 1.0)}
_ONLY_SPEED = "muon_(fp32_matmul_prec|use_syrk)"


def read_muon(keys: Keys, reading: Reading) -> None:
    reading.put("optimizer.name", "muon", keys, "optimizer")
    reading.take(keys, _SETTINGS)
    if (mode := keys.get(word, name := "muon_scale_mode", default="spectral")) not in _MODES:
        reading.lack(keys, name, "our Muon has no such adjustment of the rate", "optimizer.adjust_lr")
    adjustment, factor = _MODES.get(mode, _MODES["spectral"])
    reading.put("optimizer.adjust_lr", adjustment, keys, name)
    extra = keys.get(number, name := "muon_extra_scale_factor", default=1.0)
    reading.put("optimizer.matrix_lr_scale", round(extra / factor, 12), keys, name)
    if keys.is_on(name := "muon_no_split_qkv"):
        reading.lack(keys, name, "our Muon orthogonalises Q, K and V apart")
    if keys.get(word, name := "muon_tp_mode") == "blockwise":
        reading.lack(keys, name, "our Muon orthogonalises whole matrices")
    if keys.get(word, name := "muon_scalar_optimizer", default="adam") != "adam":
        reading.lack(keys, name, "our Muon leaves the other tensors to AdamW")
    if keys.get(word, "muon_coefficient_type") != "simple":
        reading.warn("Our Muon has torch.optim.Muon's Newton-Schulz coefficients, so its updates differ a little.")
    keys.matching(_ONLY_SPEED)


def muon_groups(settings: OptimizerSettings) -> Groups:
    mode, factor = next((mode, factor) for mode, (ours, factor) in _MODES.items() if ours == settings.adjust_lr)
    groups: Groups = {
        key: {plain.name: getattr(settings, key.removeprefix("optimizer."))} for key, plain in _SETTINGS.items()
    }
    extra = round(settings.matrix_lr_scale * factor, 12)
    groups["muon's rate"] = {"muon_scale_mode": mode, "muon_extra_scale_factor": extra}
    return groups if settings.name == "muon" else {key: dict.fromkeys(flags) for key, flags in groups.items()}
