"""A torchtitan log as a row of a table of runs, with what it measured."""

import re
import statistics
from pathlib import Path
from typing import Any

from shardsmith.errors import InputError
from shardsmith.trainers.torchtitan.flavours import FLAVOURS

_HEAD_BYTES = 2**24
_SIGN = "Trainer is initialized with"
_START = "Starting job:"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Its memory is negative where the device keeps no count.
_STEP = re.compile(r"(?<!validate )step: +(\d+) +loss: .*memory: +(-?[\d.]+)GiB.*\btps: ([\d,]+)")
_FACTS = {
    "model": r"Building (\w+) ([\w.-]+?) ?with ",
    "card": r"capacity: (.+) with ([\d.]+)GiB memory",
    "degrees": r"Building device mesh with parallelism: (.*)",
    "mesh": r"Building \d-D device mesh with \[(.*)\], \[(.*)\]",  # before 0.2.1
    "batch": _SIGN + r" local batch size (\d+), global batch size (\d+),.* sequence length (\d+)",
    "recompute": r"Applied (selective|full) activation checkpointing",
    "pipeline": r"Using pipeline schedule (\w+) with (\d+) microbatches and (\d+) stages",
    "fp8": r"(?:Float8|MX) (?:training active with recipe )?(tensorwise|rowwise|mxfp8)",
    "compiled": r"Compiling each TransformerBlock",
    "ddp": r"Applied DDP",
    "oom": r"OutOfMemoryError|out of memory",
}
_PATTERNS = {name: re.compile(pattern) for name, pattern in _FACTS.items()}
_COLUMNS = {
    **{name: name for name in ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn_hidden", "vocab", "experts")},
    **{name: name for name in ("top_k", "dense_ffn_hidden", "q_lora_rank", "kv_lora_rank", "tied_embeddings")},
    **{"rotary_head_dim": "qk_rope_dim", "value_head_dim": "v_head_dim", "window": "sliding_window"},
}


def is_log(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGN.encode() in file.read(_HEAD_BYTES)


def _model(name: str, flavor: str, path: Path) -> dict[str, Any]:
    if (flavour := FLAVOURS.get(name, {}).get(flavor)) is None:
        raise InputError(f"{path} trains {name} {flavor}, which is no stock model. Give its runs as a table.")
    cells = {column: flavour[key] for key, column in _COLUMNS.items() if key in flavour}
    cells["head_dim"] -= flavour.get("rotary_head_dim", 0)
    cells["shared_expert_ffn"] = flavour.get("shared_experts", 0) * flavour["ffn_hidden"]
    return cells | {"dense_layers": len(flavour.get("dense_layers", [])), "gated_mlp": True}


def _layout(facts: dict[str, re.Match[str]], local_batch: int) -> dict[str, Any]:
    pairs = re.findall(r"(\w+)=(\d+)", facts["degrees"][1]) if "degrees" in facts else []
    if "mesh" in facts:
        pairs = list(zip(re.findall(r"\w+", facts["mesh"][1]), re.findall(r"\d+", facts["mesh"][2]), strict=False))
    degrees = {name: int(size) for name, size in pairs}
    cells: dict[str, Any] = {key: degrees.get(key, 1) for key in ("tp", "pp", "cp", "ep")}
    cells["dp"] = degrees.get("dp_replicate", 1)
    for name in ("dp_shard", "dp_shard_mod_ep", "dp_shard_in_ep"):
        cells["dp"] *= degrees.get(name, 1)
    cells |= {"expert_tp": degrees.get("etp") if cells["ep"] > 1 else None, "sequence_parallel": cells["tp"] > 1}
    cells |= {"zero_stage": 0 if "ddp" in facts else 2 if cells["pp"] > 1 else 3, "micro_batch": local_batch}
    if pipeline := facts.get("pipeline"):
        name, virtual = pipeline[1].lower(), max(1, int(pipeline[3]) // cells["pp"])
        usual = "gpipe" if name in ("gpipe", "loopedbfs") else "interleaved" if virtual > 1 else "1f1b"
        cells |= {"schedule": "zero_bubble" if "zerobubble" in name else usual, "virtual_stages": virtual}
        cells["micro_batch"] = max(1, local_batch // max(1, int(pipeline[2])))
    return cells


def read_log(path: Path) -> dict[str, Any]:
    """Of its last start. Several ranks may have written to it. `gpu` is what the driver calls the card."""
    facts: dict[str, re.Match[str]] = {}
    rates: dict[int, int] = {}  # by step: tokens per second and device
    peak = 0.0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in (_COLOUR.sub("", raw[:2000]) for raw in file):
            if _START in line and ("batch" in facts or "oom" in facts):
                facts, rates, peak = {}, {}, 0
            elif step := _STEP.search(line):
                rates[int(step[1])], peak = int(step[3].replace(",", "")), max(peak, float(step[2]))
            else:
                facts |= {name: found for name, pattern in _PATTERNS.items() if (found := pattern.search(line))}
    if not {"model", "batch"} <= facts.keys():
        raise InputError(f"{path} is a torchtitan log that lacks its first lines, which name the model and the batch.")
    if not rates and "oom" not in facts:
        raise InputError(f"{path} has no step, and did not run out of memory.")
    local_batch, global_batch, seq_len = map(int, facts["batch"].groups())
    cells = _model(facts["model"][1], facts["model"][2], path) | _layout(facts, local_batch)
    cells |= {name: facts[name][1] for name in ("recompute", "fp8") if name in facts}
    cells |= {"gpu": facts["card"][1], "gpu_memory_gib": float(facts["card"][2]) or None} if "card" in facts else {}
    devices, settled = cells["dp"] * cells["tp"] * cells["pp"] * cells["cp"], list(rates.values())[1:]
    rate = statistics.median(settled) if settled else 0
    return cells | {
        "framework": "torchtitan",
        "global_batch": global_batch,
        "seq_len": seq_len,
        "compiled": "compiled" in facts,
        "status": "oom" if "oom" in facts else "ok",
        "step_time_s": global_batch * seq_len / devices / rate if rate else "",
        "peak_memory_gib": peak or "",
        "memory_kind": "reserved",
    }
