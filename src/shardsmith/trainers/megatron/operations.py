"""Megatron's flags for a long run, both ways: skipped steps, Sophia, rotary scaling, stopping and logging."""

import math
from typing import Any

from shardsmith.config.model import RotaryScaling
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.trainers.common.keys import Keys, count, natural, number, several, shares, word
from shardsmith.trainers.common.reading import Groups, Reading, untold
from shardsmith.trainers.megatron import muon
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.tables import OPERATIONS

_ADAMS = ("adam", "adamw", "fusedadam", "apex.adam")
_LLAMA3 = {"type": "llama3", "original_positions": 8192}  # what --use-rope-scaling fixes
_USUAL_FACTOR = 8.0  # of that scaling


def read_optimizer(keys: Keys, reading: Reading) -> None:
    name = keys.get(word, "optimizer", default="adam")
    if name == "sophiag":
        reading.put("optimizer.name", "sophia", keys, "optimizer")
        reading.put("optimizer.rho", keys.get(number, "sophiag_rho", default=0.01), keys, "sophiag_rho")
        reading.warn("Upstream's sophiag never updates its Hessian, and ours does, so the two learn differently.")
    elif name in muon.NAMES:
        muon.read_muon(keys, reading)
    elif name not in _ADAMS:
        reading.lack(keys, "optimizer", "our trainer has AdamW, Muon and Sophia", "optimizer.name")
    keys.matching("adam_beta[12]" if name == "sophiag" else "sophiag_.*")
    if name not in muon.NAMES:
        keys.matching("muon_.*")
    stem, defaults = ("sophiag", [0.9, 0.95]) if name == "sophiag" else ("adam", [0.9, 0.999])
    names = [f"{stem}_beta1", f"{stem}_beta2"]
    betas = [keys.get(number, one, default=default) for one, default in zip(names, defaults, strict=True)]
    reading.put("optimizer.betas", betas, keys, *names)


def read_operations(keys: Keys, reading: Reading) -> None:
    reading.take_if_usable(keys, OPERATIONS)
    if len(ends := keys.get(several(count), name := "train_range_to_skip", default=[])) % 2:
        raise keys.blame(name, "should be pairs of a first and a last step.")
    reading.put("train.skip_steps", [ends[at : at + 2] for at in range(0, len(ends), 2)] or None, keys, name)

    scaling, factor = {}, keys.get(number, "rope_scaling_factor", default=_USUAL_FACTOR)
    if keys.is_on("use_rope_scaling"):
        scaling = _LLAMA3 | {"factor": factor}
    elif factor := keys.get(number, "rotary_seq_len_interpolation_factor"):
        scaling = {"type": "linear", "factor": factor}
    is_heeded = not keys.is_on("multi_latent_attention") and keys.values.get("position_embedding_type") != "yarn"
    for key, value in scaling.items() if is_heeded else ():
        reading.assume(f"model.rotary_scaling.{key}", value)

    if keys.values.get("profile") in ("pt", "pt-full"):
        first, last = map(int, (keys.get(shares, "profile_steps", default=[2, 3]) * 2)[:2])
    else:
        first, last = (
            keys.get(natural, "profile_step_start", default=10) + 1,
            keys.get(natural, "profile_step_end", default=12),
        )
    if keys.find("profile") and keys.values["profile"]:
        reading.assume("run.profile_steps", list(range(max(first, 1), min(last, first + 100) + 1)))
        reading.assume("run.profile_ranks", keys.get(several(natural), "profile_ranks"))


def takes_kill_switch(config: AnyConfig, given: dict[str, Any], edition: Edition) -> bool:
    """Tell whether the job's Megatron has `--kill-switch-file`. ALCF's fork has, which Sophia and skips also need."""
    needs_alcfs_fork = config.optimizer.name == "sophia" or bool(config.train.skip_steps)
    return edition.has_kill_switch or needs_alcfs_fork or "kill_switch_file" in given


def _scaling_flags(scaling: RotaryScaling | None, edition: Edition) -> dict[str, Any]:
    """Return the flags for linear and Llama 3's rotary scaling. Those of yarn are with attention's."""
    flags: dict[str, Any] = dict.fromkeys(
        ["use_rope_scaling", "rope_scaling_factor", "rotary_seq_len_interpolation_factor"]
    )
    if scaling and scaling.type == "linear":
        if not float(scaling.factor).is_integer():
            problem = "cannot be told to Megatron, whose linear scaling takes a whole number."
            return untold("model.rotary_scaling.factor", scaling.factor, problem)
        flags["rotary_seq_len_interpolation_factor"] = int(scaling.factor)
    if scaling and scaling.type == "llama3":
        if scaling.factor != _USUAL_FACTOR and not edition.heeds_rope_factor and not edition.is_deepspeeds:
            problem = "cannot be told to this Megatron, which scales by 8 whatever --rope-scaling-factor says."
            return untold("model.rotary_scaling.factor", scaling.factor, f"{problem} megatron-core 0.21 heeds it.")
        flags["use_rope_scaling"] = True
        flags["rope_scaling_factor"] = scaling.factor
    return flags


def operation_groups(config: Config, given: dict[str, Any], edition: Edition) -> Groups:
    optimizer = config.optimizer
    is_sophia = optimizer.name == "sophia"
    choice: dict[str, Any] = {
        "optimizer": {"sophia": "sophiag", "muon": "muon"}.get(optimizer.name),
        "sophiag_rho": optimizer.rho if is_sophia else None,
    }
    for number_of_beta, beta in enumerate(optimizer.betas, 1):
        choice[f"{'sophiag' if is_sophia else 'adam'}_beta{number_of_beta}"] = beta
    values = {key: config.value(key) for key in OPERATIONS}
    values["run.stop_after_minutes"] = config.run.stop_after_minutes and math.ceil(config.run.stop_after_minutes)
    if not takes_kill_switch(config, given, edition):
        values["run.kill_switch"] = None
    return {key: {OPERATIONS[key].name: value} for key, value in values.items()} | {
        "optimizer": choice,
        **muon.muon_groups(optimizer),
        "skips": {"train_range_to_skip": [end for ends in config.train.skip_steps for end in ends] or None},
        "rotary scaling": _scaling_flags(config.model.rotary_scaling, edition),
    }
