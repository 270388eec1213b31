"""Reads the search that a DeepSpeed JSON asks for: its `autotuning` block, and lists that stand for values to try."""

from collections.abc import Mapping
from typing import Any

from shardsmith.trainers.common.flags import as_words, value_of
from shardsmith.trainers.common.keys import Keys, anything, count, natural, normal, several, text, word
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.deepspeed.tables import ACCUMULATION, MICRO_BATCH, STAGE

_DEFAULT_MAX_MICRO_BATCH = 1024
_LARGEST_DIVISOR_TRIED = 2**20  # keeps the listing of micro batches quick, whatever limit a file states
_BUCKET_SIZES = [50_000_000, 500_000_000, 1_000_000_000]
# The ZeRO options that are searched as well when `autotuning.fast` is off.
_THOROUGH_OPTIONS: dict[str, list[Any]] = {
    "zero_optimization.reduce_bucket_size": _BUCKET_SIZES,
    "zero_optimization.allgather_bucket_size": _BUCKET_SIZES,
    "zero_optimization.overlap_comm": [True, False],
    "zero_optimization.reduce_scatter": [True, False],
    "zero_optimization.contiguous_gradients": [True, False],
}
_NOT_HONOURED = {
    r"autotuning\.(max|min)_train_batch_size": "the global batch is kept as it is",
    r"autotuning\.overwrite": "nothing is deleted: a search goes on from its journal, or sets it aside",
    r"autotuning\.(tuner_type|tuner_early_stopping|num_tuning_micro_batch_sizes)": "see tune.strategy",
}


def arg_mappings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return, for each path in the JSON that `autotuning.arg_mappings` lists, the script's flag that must match it.

    An example is `{"train_micro_batch_size_per_gpu": "--per_device_train_batch_size"}`.
    """
    block = settings.get("autotuning") or {}
    mappings = block.get("arg_mappings") or {}
    return {path.strip(): str(flag).strip() for path, flag in mappings.items()}


def read_mapped_flags(keys: Keys, reading: Reading) -> None:
    """Read the micro batch and the accumulation from the script's flags, where the JSON leaves them to the script."""
    args = as_words(reading.later.get("backend.args"))
    micro_batch_flag = normal(keys.get(text, f"autotuning.arg_mappings.{MICRO_BATCH}", default=""))
    accumulation_flag = normal(keys.get(text, f"autotuning.arg_mappings.{ACCUMULATION}", default=""))
    flag_values = {flag: value_of(args, flag) for flag in (micro_batch_flag, accumulation_flag)}
    flags = Keys(flag_values, "backend.args", as_flags=True)
    reading.put("layout.micro_batch", flags.get(count, micro_batch_flag), flags, micro_batch_flag, rank="yields")
    if not reading.accumulation:
        reading.accumulation = flags.get(count, accumulation_flag)


def read_search(keys: Keys, reading: Reading) -> None:
    """Read what the JSON asks to search into the `tune` section. The global batch must have been read."""
    has_block = any(name.startswith("autotuning.") for name in keys.values)
    is_tuning = keys.is_on("autotuning.enabled", default=has_block)
    _read_layout_space(keys, reading, is_tuning)

    options = _listed_zero_options(keys)
    if is_tuning:
        _read_block(keys, reading)
        if not keys.is_on("autotuning.fast", default=True):
            options = _THOROUGH_OPTIONS | options
    if options:
        reading.assume("tune.options", options)

    # Matching a key marks it as known, so that it is not reported.
    if is_tuning:
        keys.matching(r"autotuning\.(arg_mappings|model_info|exps_dir|metric_path|mp_size).*")
    else:
        keys.matching("autotuning.*")


def _read_layout_space(keys: Keys, reading: Reading, is_tuning: bool) -> None:
    """Read the ZeRO stages and the micro batches to search."""
    stage = keys.values.get(STAGE)
    if stage == "all":
        keys.find(STAGE)  # every stage is searched by default, so the key is only marked as known
    elif is_tuning or isinstance(stage, list):
        reading.put("tune.space.zero", keys.get(several(natural), STAGE, default=[0]), keys, STAGE)
    if isinstance(keys.values.get(MICRO_BATCH), list):
        reading.put("tune.space.micro_batch", keys.get(several(count), MICRO_BATCH), keys, MICRO_BATCH)


def _listed_zero_options(keys: Keys) -> dict[str, list[Any]]:
    """Return the ZeRO options, other than the stage, for which the JSON lists values to search."""
    options = {}
    for name, value in keys.values.items():
        if name.startswith("zero_optimization.") and name != STAGE and isinstance(value, list):
            options[name] = keys.get(anything, name)
    return options


def _read_block(keys: Keys, reading: Reading) -> None:
    """Read an enabled `autotuning` block: where its results go, and the limits on its trials."""
    reading.imported.results_dir = keys.get(text, "autotuning.results_dir", default="autotuning_results")
    reading.assume("tune.max_seconds", None, even_none=True)
    max_trials = keys.get(count, "autotuning.tuner_num_trials")
    reading.put("tune.max_trials", max_trials, keys, "autotuning.tuner_num_trials")
    start_step = keys.get(natural, "autotuning.start_profile_step", default=3)
    if end_step := keys.get(count, "autotuning.end_profile_step"):
        reading.put("tune.trial_steps", max(1, end_step - start_step), keys, "autotuning.end_profile_step")
    if keys.get(word, "autotuning.metric", default="throughput") not in ("throughput", "latency", "flops"):
        reading.note(keys, "autotuning.metric", "the shortest step wins")
    reading.note_all(keys, _NOT_HONOURED)
    _limit_micro_batches(keys, reading)


def _limit_micro_batches(keys: Keys, reading: Reading) -> None:
    """Narrow the micro batches to search to those between the block's minimum and maximum, if it states either."""
    min_key = f"autotuning.min_{MICRO_BATCH}"
    max_key = f"autotuning.max_{MICRO_BATCH}"
    smallest = keys.get(count, min_key, default=1)
    largest = keys.get(count, max_key, default=_DEFAULT_MAX_MICRO_BATCH)
    stated_limit = keys.find(min_key, max_key)
    global_batch = reading.final("train.global_batch")
    if not stated_limit or not global_batch:
        return

    rank_samples = global_batch // (reading.final("layout.dp") or 1)
    last_tried = min(rank_samples, largest, _LARGEST_DIVISOR_TRIED)
    divisors = [size for size in range(1, last_tried + 1) if rank_samples % size == 0]
    # A list of micro batches in the JSON is narrowed. Without one, every divisor of a rank's samples is a candidate.
    candidates = reading.values.pop("tune.space.micro_batch", divisors)
    sizes = [size for size in candidates if smallest <= size <= largest]
    if not sizes:
        problem = f"leaves no micro batch from {smallest} to {largest} that divides a rank's {rank_samples} samples."
        raise keys.blame(stated_limit, problem)
    reading.values["tune.space.micro_batch"] = sizes
