"""A layout in torchtitan's keys, both ways."""

import math
import re
from itertools import accumulate, pairwise
from typing import Any

from shardsmith.config.layout import Layout
from shardsmith.trainers.common.keys import Keys, count, natural, number, one_of, text
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.torchtitan import tables
from shardsmith.trainers.torchtitan.job import TitanJob

_NEAREST = "it is planned as {}, and only the job's own layout keeps it"


def _count_or_rest(value: Any) -> int | None:
    """-1 stands for what follows from the other keys."""
    try:
        return None if number(value) == -1 else count(value)
    except ValueError:
        raise ValueError("a whole number above 0, or -1") from None


def read_layout(keys: Keys, reading: Reading) -> None:
    """After the degrees of tp, pp, cp and ep."""
    tp, ep = (reading.final(f"layout.{key}") or 1 for key in ("tp", "ep"))
    reading.assume("layout.offload", "none")
    reading.assume("layout.sequence_parallel", tp > 1 and keys.is_on(tables.SEQUENCE_PARALLEL, default=True))
    keys.find(tables.SEQUENCE_PARALLEL)
    if keys.get(count, tables.EXPERT_TP, default=1) == 1 and tp > 1 and ep > 1:
        reading.put("layout.expert_tp", 1, keys, tables.EXPERT_TP)
    _read_batch(keys, reading)
    _read_sharding(keys, reading)
    _read_pipeline(keys, reading)
    _read_recomputation(keys, reading)


def _read_batch(keys: Keys, reading: Reading) -> None:
    """A rank takes a local batch at a time, which a pipeline cuts into micro batches."""
    values, local = reading.values, keys.get(count, tables.LOCAL_BATCH, default=tables.DEFAULTS[tables.LOCAL_BATCH])
    reading.put("train.global_batch", keys.get(_count_or_rest, tables.GLOBAL_BATCH), keys, tables.GLOBAL_BATCH)
    micro, name = keys.get(count, tables.PIPELINE_BATCH, default=1), tables.PIPELINE_BATCH
    if values.get("layout.pp", 1) == 1:
        micro, name = local, tables.LOCAL_BATCH
    elif local % micro:
        raise keys.blame(name, f"should divide {tables.LOCAL_BATCH} = {local}.")
    reading.put("layout.micro_batch", micro, keys, name)
    if shard := keys.get(_count_or_rest, tables.SHARD):
        dp = shard * keys.get(count, tables.REPLICATE, default=1)
        reading.assume("train.global_batch", local * dp)
        inner = [f"layout.{key}" for key in ("tp", "pp", "cp")]
        if not reading.later.keys() & {*inner, "cluster.nodes", "cluster.devices_per_node"}:
            reading.put("layout.dp", dp, keys, tables.SHARD)
    reading.accumulation = None if "train.global_batch" in values else local // micro
    reading.settle_batch()
    batch, dp = values.get("train.global_batch"), values.get("layout.dp")
    if name == tables.PIPELINE_BATCH and batch and dp and batch > local * dp:
        reading.note(keys, tables.LOCAL_BATCH, _NEAREST.format("one pass of the pipeline in a step"))


def _read_sharding(keys: Keys, reading: Reading) -> None:
    """FSDP spans the shard degree and cp. In a pipeline, it sums the gradients once, after the last micro batch."""
    replicas, policy = keys.get(count, tables.REPLICATE, default=1), one_of("default", "always", "never")
    dp, cp, pp = (reading.final(f"layout.{key}") for key in ("dp", "cp", "pp"))
    shard = dp // replicas if dp else keys.get(_count_or_rest, tables.SHARD)
    if dp and dp % replicas:
        raise keys.blame(tables.REPLICATE, f"should divide the {dp} data parallel ranks.")
    reshards = keys.get(policy, tables.RESHARD, default="default")
    stage = 3 if reshards == "always" or (reshards == "default" and pp == 1) else 2 if pp == 1 else 1
    reading.put("layout.zero", 0 if shard == cp == 1 else stage, keys, tables.RESHARD, tables.SHARD, tables.REPLICATE)
    if replicas > 1 and shard and reading.values["layout.zero"] and reading.later.get("layout.zero") != 0:
        reading.put("layout.shard_size", shard * (cp or 1), keys, tables.REPLICATE)


def _read_pipeline(keys: Keys, reading: Reading) -> None:
    names = {name.lower(): name for name in tables.SCHEDULES}
    name = names[keys.get(one_of(*names), tables.SCHEDULE, default="1f1b")]
    schedule, pp, layers = tables.SCHEDULES[name], reading.values.get("layout.pp", 1), reading.final("model.layers")
    first, last = (keys.get(natural, key, default=1) for key in tables.END_WEIGHTS)
    split, weights = None, first + last
    size, stages = keys.get(count, tables.STAGE_LAYERS), 1 if schedule in ("1f1b", "gpipe") else 2
    parts = keys.values.get(keys.find(tables.OWN_STAGES) or "")
    if pp > 1 and isinstance(parts, list):
        stages = max(1, len(parts) // pp)
        split = tuple(len(re.findall(r"\blayers\.\d+", str(part))) for part in parts)
    elif pp > 1 and size and layers:
        stages, left_over = divmod(total := math.ceil((layers + weights) / size), pp)
        if left_over:
            raise keys.blame(tables.STAGE_LAYERS, f"makes {total} stages, which {pp} ranks cannot share.")
    if keys.get(text, tables.OWN_SCHEDULE) and pp > 1:
        reading.note(keys, tables.OWN_SCHEDULE, _NEAREST.format(schedule))
    if pp > 1 and name != _schedule_name(schedule):
        reading.note(keys, tables.SCHEDULE, _NEAREST.format(schedule))
    reading.schedule_as(schedule, stages)
    if pp > 1 and layers and not split and (first, last) != (1, 1) and pp * stages <= layers + weights:
        each, extra = divmod(layers + weights, pp * stages)
        slots = [each + (stage < extra) for stage in range(pp * stages)]
        split = (slots[0] - first, *slots[1:-1], slots[-1] - last)
    if split and (key := keys.find(tables.OWN_STAGES, *tables.END_WEIGHTS)):
        if sum(split) == layers and min(split) >= 0 and 0 not in split[1:-1]:
            reading.split_as(split, keys.where(key))
        else:
            reading.note(keys, key, _NEAREST.format("stages of equal size"))


def _read_recomputation(keys: Keys, reading: Reading) -> None:
    """Every Nth layer costs what a block of as many layers does."""
    mode = keys.get(one_of("selective", "full", "memory_budget", "none"), tables.RECOMPUTE, default="selective")
    option, block = keys.get(text, tables.RECOMPUTE_OPTION, default="2"), 0
    if mode == "memory_budget":
        reading.note(keys, tables.RECOMPUTE, _NEAREST.format(mode := "selective"))
    elif mode == "selective" and option != "op":
        if not option.isdecimal():
            raise keys.blame(tables.RECOMPUTE_OPTION, "should be op, or every how many layers to recompute one.")
        virtual = reading.final("layout.virtual_stages") or 1
        layers = (reading.final("model.layers") or 0) // ((reading.final("layout.pp") or 1) * virtual)
        mode, block = "full", max(1, layers // int(option)) if int(option) > 1 else 0
    if mode == "selective" and reading.later.get("backend.kind") == "native":  # whose `selective` repeats attention
        reading.note(keys, tables.RECOMPUTE, _NEAREST.format(mode := "mlp"))
    reading.put("layout.recompute", mode, keys, tables.RECOMPUTE)
    is_block = block and not reading.later.keys() & {"layout.recompute", "layout.recompute_method"}
    reading.recompute_in(*(("block", block) if is_block else ("uniform", 1)))


def _schedule_name(schedule: str) -> str:
    return next(name for name, ours in tables.SCHEDULES.items() if ours == schedule)


def recompute_period(layout: Layout, layers: int) -> int | None:
    """Every how many layers to recompute one, for a block's worth in each stage."""
    stage = layers // layout.num_stages
    period = max(2, stage // layout.recompute_layers)
    return period if max(1, stage // period) == layout.recompute_layers else None


def layers_per_stage(layers: int, stages: int) -> int | None:
    """The figure from which it works out that many stages, if there is one. Each end counts as a layer."""
    size = math.ceil((layers + 2) / stages)
    return size if math.ceil((layers + 2) / size) == stages else None


def _modules_of(split: tuple[int, ...], job: TitanJob) -> list[list[str]]:
    parts = [[f"layers.{index}" for index in range(*ends)] for ends in pairwise([0, *accumulate(split)])]
    return [
        ["tok_embeddings", *parts[0]],
        *parts[1:-1],
        [*parts[-1], "norm", "lm_head" if job.is_function else "output"],
    ]


def layout_keys(job: TitanJob, layout: Layout, layers: int, global_batch: int) -> dict[str, Any]:
    replicas, is_pipelined = layout.dp * layout.cp // layout.num_shards, layout.pp > 1
    keys: dict[str, Any] = {plain.name: getattr(layout, key[7:]) for key, plain in tables.DEGREES.items()}
    keys |= {tables.REPLICATE: replicas, tables.SHARD: -1 if job[tables.SHARD] == -1 else layout.dp // replicas}
    keys[tables.LOCAL_BATCH] = global_batch // layout.dp if is_pipelined else layout.micro_batch
    if layout.zero:
        policy = "always" if layout.zero == 3 else "never"
        is_default = job[tables.RESHARD] == "default" and is_pipelined == (policy == "never")
        keys[tables.RESHARD] = "default" if is_default else policy
    if is_pipelined:
        split = layout.stage_split
        size = layers_per_stage(layers, layout.num_stages) if layout.virtual_stages > 2 and not split else None
        keys |= {tables.SCHEDULE: _schedule_name(layout.schedule), tables.PIPELINE_BATCH: layout.micro_batch}
        keys |= {
            tables.STAGE_LAYERS: size,
            tables.OWN_STAGES: split and _modules_of(split, job),
            **dict.fromkeys(tables.END_WEIGHTS, 1),
            tables.OWN_SCHEDULE: job[tables.OWN_SCHEDULE] and None,
        }
    if layout.recompute == "selective":
        keys |= {tables.RECOMPUTE: "selective", tables.RECOMPUTE_OPTION: "op"}
    elif layout.recompute_method == "block":
        keys |= {tables.RECOMPUTE: "selective", tables.RECOMPUTE_OPTION: str(recompute_period(layout, layers))}
    else:
        keys[tables.RECOMPUTE] = layout.recompute
    if not job.is_function:
        return keys | {tables.EXPERT_TP: layout.expert_parts if layout.ep > 1 else 1}  # without ep, tp splits them
    if layout.tp > 1:
        keys[tables.SEQUENCE_PARALLEL] = layout.sequence_parallel
    if is_pipelined or layout.ep > job[tables.DEGREES["layout.ep"].name] == 1:  # it refuses CUDA graphs with these
        keys["training.disable_cuda_graphs"] = True
    return keys
