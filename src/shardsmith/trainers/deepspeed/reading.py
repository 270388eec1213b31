"""Reads DeepSpeed's JSON into native settings. Its keys are dotted paths here.

The readers for NeoX and Megatron-DeepSpeed call the parts that they share. Their `rank` says what happens where the
JSON and the trainer's own settings disagree.

With "equal", a disagreement is an error. With "wins", the JSON's value is taken, and with "yields" the trainer's own,
each with a warning.
"""

from collections.abc import Mapping
from typing import Any

from shardsmith.config.values import flatten
from shardsmith.trainers.common.keys import Keys, anything, count, natural, number, word
from shardsmith.trainers.common.offloading import DEVICE, OLD_SWITCH, SECTION, offload_of
from shardsmith.trainers.common.reading import Precedence, Reading
from shardsmith.trainers.deepspeed import tables
from shardsmith.trainers.deepspeed.autotuning import read_mapped_flags, read_search

_ADAM_TYPES = ("adam", "adamw", "fusedadam", "cpu_adam", "cpu_torch_adam", "deepspeedcpuadam")
_SCHEDULE_OF_TYPE = {name.lower(): schedule for schedule, name in tables.SCHEDULER_TYPES.items()}
_MAX_SCALE_POWER = 127  # 2**127 is the largest power of two in fp32


def _stripped(path: str) -> str:
    """Remove the spaces around each part of a dotted path."""
    return ".".join(part.strip() for part in path.split("."))


def as_keys(settings: Mapping[str, Any], origins: str | Mapping[str, str]) -> Keys:
    """Flatten a JSON into keys to read. A value of `"auto"` is for the script to fill in, so it counts as not set."""
    values = {}
    for path, value in flatten(settings).items():
        values[_stripped(path)] = None if value == "auto" else value
    if not isinstance(origins, str):
        origins = {_stripped(path): origin for path, origin in origins.items()}
    return Keys(values, origins)


def read(keys: Keys, reading: Reading) -> None:
    """Read the whole JSON of a user's own DeepSpeed script."""
    reading.assume("backend.kind", "deepspeed")
    read_engine(keys, reading)
    read_mapped_flags(keys, reading)
    read_optimizer(keys, reading)
    _read_scheduler(keys, reading)
    reading.put("layout.tp", keys.get(count, "autotuning.mp_size", default=1), keys, "autotuning.mp_size")
    reading.settle_batch()
    finish(keys, reading)


def read_engine(keys: Keys, reading: Reading, rank: Precedence = "equal") -> None:
    """Read the batch, the clipping, the ZeRO stage and the precision. Values to search are left for `read_search`."""
    reading.take(keys, tables.SETTINGS, rank)
    if not _is_searched(keys, tables.MICRO_BATCH):
        reading.put("layout.micro_batch", keys.get(count, tables.MICRO_BATCH), keys, tables.MICRO_BATCH, rank=rank)
    if not _is_searched(keys, tables.STAGE):
        reading.put("layout.zero", keys.get(natural, tables.STAGE, default=0), keys, tables.STAGE, rank=rank)
    if isinstance(keys.values.get(tables.ACCUMULATION), list):
        reason = "accumulation follows from the micro batch, since the global batch is kept"
        reading.note(keys, tables.ACCUMULATION, reason)
    else:
        reading.accumulation = keys.get(count, tables.ACCUMULATION)
    _read_precision(keys, reading, rank)


def _is_searched(keys: Keys, name: str) -> bool:
    """Tell whether a key holds several values to search, as a list or as the word `all`."""
    value = keys.values.get(name)
    return isinstance(value, list) or value == "all"


def _read_precision(keys: Keys, reading: Reading, rank: Precedence) -> None:
    """Read the precision from whichever switch is on, and the first loss scale."""
    precision_of_switch = {tables.FP16_ENABLED: "fp16", tables.BF16_ENABLED: "bf16", "bfloat16.enabled": "bf16"}
    if keys.get(word, "fp16.type") == "bfloat16" and keys.is_on(tables.FP16_ENABLED):
        precision_of_switch[tables.FP16_ENABLED] = "bf16"
        reading.warn(f"{keys.where('fp16.type')} is the old way to ask for bf16. Today's NeoX would take it as fp16.")
    switch_rank = rank
    for switch, precision in precision_of_switch.items():
        if keys.is_on(switch):
            reading.state("train.precision", precision, keys.where(switch), switch_rank)
            switch_rank = "equal"  # a second switch must agree with the first

    is_left_to_script = any(switch in keys.left_open for switch in precision_of_switch)
    if is_left_to_script and "train.precision" not in reading.values and "train.precision" not in reading.later:
        reading.warn('The JSON leaves the precision to the script ("auto"), so fp32 is assumed. Set train.precision.')
    reading.assume("train.precision", "fp32")

    power = keys.get(natural, tables.SCALE_POWER, default=tables.DEFAULT_SCALE_POWER)
    reading.put("train.loss_scale", 2.0 ** min(power, _MAX_SCALE_POWER), keys, tables.SCALE_POWER, rank=rank)


def read_optimizer(keys: Keys, reading: Reading, rank: Precedence = "equal") -> None:
    """Read the JSON's optimizer. If the JSON has none, the script builds its own, and nothing is read."""
    optimizer_type = keys.get(word, tables.OPTIMIZER_TYPE)
    if optimizer_type is None and tables.OPTIMIZER["optimizer.lr"].name not in keys:
        return
    reading.take(keys, tables.OPTIMIZER, rank)
    # The trainer builds its optimizer from its own flags, so the JSON's type of optimizer need not be one that we have.
    if rank == "yields":
        return
    if optimizer_type is not None and optimizer_type not in _ADAM_TYPES:
        reason = "of DeepSpeed's optimizers, only Adam and AdamW are read"
        reading.lack(keys, tables.OPTIMIZER_TYPE, reason, "optimizer.name")
        return
    decoupling_key = "optimizer.params.adam_w_mode"
    if not keys.is_on(decoupling_key, default=True) and reading.values["optimizer.weight_decay"]:
        reading.lack(keys, decoupling_key, "our trainer's weight decay is decoupled", "optimizer.name")


def _read_scheduler(keys: Keys, reading: Reading) -> None:
    """Read the learning rate's schedule. An optimizer without a scheduler keeps a constant rate."""
    scheduler_type = keys.get(word, tables.SCHEDULER_TYPE)
    if scheduler_type not in _SCHEDULE_OF_TYPE:
        if scheduler_type:
            reading.lack(keys, tables.SCHEDULER_TYPE, "a schedule that our trainer lacks", "optimizer.schedule")
        elif "optimizer.lr" in reading.values:
            reading.assume("optimizer.schedule", "constant")
        return

    schedule = _SCHEDULE_OF_TYPE[scheduler_type]
    reading.take(keys, tables.SCHEDULER)
    reading.assume("optimizer.schedule", schedule)
    reading.assume("train.steps", reading.values.get("optimizer.decay_steps"))
    if schedule == "cosine":
        _read_cosine_ratios(keys, reading)
    else:
        _read_scheduler_rates(keys, reading, schedule)


def _read_cosine_ratios(keys: Keys, reading: Reading) -> None:
    """Read the first and the last learning rate, which the cosine scheduler states as fractions of the peak."""
    peak_lr = reading.later.get("optimizer.lr", reading.values.get("optimizer.lr"))
    for native_key, plain in tables.COSINE_RATIOS.items():
        ratio = keys.get(number, plain.name, default=plain.default)
        if isinstance(peak_lr, float | int):
            reading.assume(native_key, peak_lr * ratio)


def _read_scheduler_rates(keys: Keys, reading: Reading, schedule: str) -> None:
    """Read the rates of the constant or the linear scheduler. The scheduler's peak overrides the optimizer's rate."""
    peak_lr = keys.get(number, tables.WARMUP_MAX_LR)
    if peak_lr is not None:
        reading.state("optimizer.lr", peak_lr, keys.where(tables.WARMUP_MAX_LR), "wins")
    lowest_lr = keys.get(number, tables.WARMUP_MIN_LR, default=0.0)
    reading.assume("optimizer.warmup_lr", lowest_lr)
    if schedule == "linear":  # the decay ends where the warm-up began
        reading.assume("optimizer.min_lr", lowest_lr)


def _read_offload(keys: Keys, reading: Reading) -> None:
    """Read whether the optimizer's state is offloaded, and note the ways of offloading that our trainer lacks."""
    native_settings = {"layout.zero": reading.values.get("layout.zero"), **reading.later}
    offload = offload_of(keys.values, native_settings)
    reading.put("layout.offload", offload, keys, DEVICE, OLD_SWITCH)
    if keys.values.get(DEVICE) == "nvme":
        reading.note(keys, DEVICE, "our trainer offloads to the host's memory, and it is planned so")
    ratio_key = f"{SECTION}.ratio"
    if offload != "none" and keys.get(anything, ratio_key) not in (None, 1):
        reading.note(keys, ratio_key, "our trainer offloads all of the state, and it is planned so")


def finish(keys: Keys, reading: Reading, also_irrelevant: str = "") -> None:
    """Read the search and the offloading, then account for every key that is left. The global batch must be known.

    `also_irrelevant` is a pattern of further keys to pass over, for a trainer whose files hold more than the JSON.
    """
    read_search(keys, reading)
    _read_offload(keys, reading)
    reading.note_all(keys, tables.LACKING, changes_learning=True)
    reading.note_all(keys, tables.NOT_HONOURED)
    keys.matching(also_irrelevant)
    reading.account_for_the_rest(keys, tables.IRRELEVANT)
