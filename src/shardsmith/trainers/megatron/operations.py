"""Megatron's flags for a long run, both ways: skipped steps, Sophia, rotary scaling, stopping and logging."""

import math
from typing import Any

from shardsmith.config.settings import Config
from shardsmith.trainers.common.keys import Keys, count, natural, number, several, shares, word
from shardsmith.trainers.common.reading import Groups, Reading
from shardsmith.trainers.megatron import muon
from shardsmith.trainers.megatron.tables import OPERATIONS

_ADAMS = ("adam", "adamw", "fusedadam", "apex.adam")
_LLAMA3 = {"type": "llama3", "original_positions": 8192}  # what --use-rope-scaling fixes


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

    scaling, factor = {}, keys.get(number, "rope_scaling_factor", default=8.0)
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


def operation_groups(config: Config) -> Groups:
    optimizer, scaling = config.optimizer, config.model.rotary_scaling
    is_sophia = optimizer.name == "sophia"
    choice: dict[str, Any] = {
        "optimizer": {"sophia": "sophiag", "muon": "muon"}.get(optimizer.name),
        "sophiag_rho": optimizer.rho if is_sophia else None,
    }
    for number_of_beta, beta in enumerate(optimizer.betas, 1):
        choice[f"{'sophiag' if is_sophia else 'adam'}_beta{number_of_beta}"] = beta
    kind, factor = (scaling.type, scaling.factor) if scaling else (None, None)
    values = {key: config.value(key) for key in OPERATIONS}
    values["run.stop_after_minutes"] = config.run.stop_after_minutes and math.ceil(config.run.stop_after_minutes)
    return {key: {OPERATIONS[key].name: value} for key, value in values.items()} | {
        "optimizer": choice,
        **muon.muon_groups(optimizer),
        "skips": {"train_range_to_skip": [end for ends in config.train.skip_steps for end in ends] or None},
        "rotary scaling": {
            "use_rope_scaling": kind == "llama3",
            "rope_scaling_factor": factor if kind == "llama3" else None,
            "rotary_seq_len_interpolation_factor": factor if kind == "linear" else None,
        },
    }
