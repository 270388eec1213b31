"""Megatron's lengths, which come in steps, samples or tokens, and its schedules of rate and batch, both ways."""

import re
from collections.abc import Mapping
from typing import Any

from shardsmith.config.learning_rate import decay_end, plateau_end
from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config
from shardsmith.trainers.common.keys import Keys, count, natural, number, several, word
from shardsmith.trainers.common.reading import Reading, untold
from shardsmith.trainers.megatron.editions import Edition

STYLES = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant",
    "wsd": "wsd",
    "inverse_square_root": "inverse_sqrt",
}
BATCH_SCHEDULE = "step_batch_size_schedule"
_BATCH_STEP = re.compile(r"(\d{1,18}):(\d{1,9})")  # tokens consumed, and the batch from there


def _batch_schedule(rampup: Rampup, seq_len: int) -> str:
    """Spell a ramp-up as `--step-batch-size-schedule` takes it, with thresholds in tokens."""
    return ",".join(f"{samples * seq_len}:{batch}" for samples, batch in rampup.thresholds().items())


def rampup_in(schedule: object, seq_len: int | None) -> tuple[int, int, int] | None:
    """Return the `train.rampup_batch` that gives exactly this `--step-batch-size-schedule`, if there is one."""
    entries = str(schedule).replace(",", " ").split()
    steps = [(int(found[1]), int(found[2])) for found in map(_BATCH_STEP.fullmatch, entries) if found]
    if not seq_len or len(steps) < 2:
        return None
    start = steps[0][1]
    increment = steps[1][1] - start
    last_tokens, last_batch = steps[-1]
    samples = last_tokens // seq_len
    if min(start, increment, samples) < 1 or last_batch != start + increment * (len(steps) - 1):
        return None
    is_same = _batch_schedule(Rampup(last_batch, start, increment, samples), seq_len) == ",".join(entries)
    return (start, increment, samples) if is_same else None


def _read_rampup(keys: Keys, reading: Reading) -> list[int] | None:
    stages = keys.get(several(count, exactly=3), "rampup_batch_size")
    if stages:
        reading.put("train.rampup_batch", stages, keys, "rampup_batch_size")
        return list(stages)
    # With lengths in steps, Megatron's rate follows the steps. Ours follows the samples.
    if "train_samples" not in keys or "train.rampup_batch" in reading.later:
        return None
    if scheduled := rampup_in(keys.values.get(BATCH_SCHEDULE), reading.final("data.seq_len")):
        reading.put("train.rampup_batch", list(scheduled), keys, BATCH_SCHEDULE)
        return list(scheduled)
    return None


def _samples(keys: Keys, reading: Reading, stem: str) -> list[int]:
    """Each way in which the length is given, other than in steps."""
    tokens, seq_len = keys.get(natural, f"{stem}_tokens"), reading.final("data.seq_len")
    return list(filter(None, [tokens and seq_len and tokens // seq_len, keys.get(natural, f"{stem}_samples")]))


def _length(keys: Keys, reading: Reading, stem: str) -> int | None:
    """In full batches."""
    steps, batch = keys.get(natural, f"{stem}_iters"), reading.final("train.global_batch")
    samples = _samples(keys, reading, stem)
    return max(1, round(samples[0] / batch)) if samples and batch else steps


def _read_run_length(keys: Keys, reading: Reading) -> int | None:
    """Returns it in full batches."""
    if "train_iters" in keys and "train_samples" in keys:
        raise keys.blame("train_iters", f"cannot go with {keys.spelling('train_samples')}. Remove one.")
    stages = _read_rampup(keys, reading)
    ends, samples = [keys.get(count, "train_iters")], _samples(keys, reading, "train")
    if not (batch := reading.final("train.global_batch")):
        reading.put("train.steps", ends[0], keys, "train_iters")
        return reading.final("train.steps")
    rampup = Rampup(batch, batch)
    if stages and "train.rampup_batch" not in reading.later:
        start, increment, _ = stages
        if start < batch and (batch - start) % increment == 0:
            rampup = Rampup(batch, *stages)
    ends += [max(1, rampup.steps_within(length)) for length in samples]
    reading.put(
        "train.steps", min(filter(None, ends), default=None), keys, "train_iters", "train_samples", "train_tokens"
    )
    steps = reading.final("train.steps")
    return steps and rampup.samples_after(steps) // batch


def read_schedule(keys: Keys, reading: Reading) -> None:
    """Needs the global batch."""
    whole, style = _read_run_length(keys, reading), keys.get(word, "lr_decay_style", default="linear")
    if style not in STYLES:
        reading.lack(keys, "lr_decay_style", "a schedule that our trainer lacks", "optimizer.schedule")
    reading.put("optimizer.schedule", STYLES.get(style, "cosine"), keys, "lr_decay_style")
    reading.assume("optimizer.decay_steps", (decay := _length(keys, reading, "lr_decay")) or None)
    decay = reading.final("optimizer.decay_steps") or decay or whole or 0
    if style == "inverse_square_root" and decay < (whole or 0):
        reading.note(keys, "lr_decay_style", "our inverse_sqrt does not drop to min_lr at the decay's end")
    fraction, warmup = keys.get(number, "lr_warmup_fraction", "warmup"), _length(keys, reading, "lr_warmup")
    warmup = (warmup or 0) if fraction is None else round(fraction * decay)
    names = ("lr_warmup_fraction", "warmup", "lr_warmup_iters", "lr_warmup_samples", "lr_warmup_tokens")
    reading.put("optimizer.warmup_steps", warmup, keys, *names)
    reading.put("optimizer.warmup_lr", keys.get(number, "lr_warmup_init"), keys, "lr_warmup_init")
    fall, shape = _length(keys, reading, "lr_wsd_decay"), keys.get(word, "lr_wsd_decay_style", default="exponential")
    if style == "wsd":
        reading.assume("optimizer.wsd_decay_fraction", min(1.0, fall / decay) if fall and decay else None)
        if shape in ("linear", "cosine", "exponential"):
            reading.assume("optimizer.wsd_decay_style", shape)
        else:
            reading.lack(keys, "lr_wsd_decay_style", "a schedule that our trainer lacks", "optimizer.wsd_decay_style")


def no_lengths() -> dict[str, Any]:
    """Return the changes that remove every flag for a length, in any unit."""
    stems, units = ("train", "lr_decay", "lr_warmup", "lr_wsd_decay"), ("iters", "samples", "tokens")
    names = [f"{stem}_{unit}" for stem in stems for unit in units]
    return dict.fromkeys([*names, "lr_warmup_fraction", "warmup", "rampup_batch_size"])


def batch_schedule_for(config: Config, given: Mapping[str, Any], edition: Edition) -> str | None:
    """Spell the config's ramp-up for `--step-batch-size-schedule`. None if it has none, or takes the older flag."""
    rampup = Rampup.of(config.train)
    if rampup.start == rampup.global_batch:
        return None
    if BATCH_SCHEDULE in given or (edition.has_batch_schedule and "rampup_batch_size" not in given):
        return _batch_schedule(rampup, config.data.seq_len)
    return None


def schedule_flags(config: Config, given: Mapping[str, Any], edition: Edition) -> dict[str, Any]:
    """Return the lengths and the rate's schedule. Megatron wants them in one unit, which with a ramp-up is samples."""
    train = config.train
    optimizer = config.optimizer
    if optimizer.warmup_style == "log" and optimizer.warmup_steps > 1:
        return untold("optimizer.warmup_style", "log", "cannot be told to Megatron, whose warm-up is linear.")

    flags = no_lengths()
    if train.rampup_batch:
        unit = "samples"
        per_step = train.global_batch
        whole = Rampup.of(train).samples_after(train.steps)
        if not batch_schedule_for(config, given, edition):
            flags["rampup_batch_size"] = list(train.rampup_batch)
    else:
        unit = "iters"
        per_step = 1
        whole = train.steps

    warmup = optimizer.warmup_steps * per_step
    end = round(decay_end(config) * per_step)
    if optimizer.schedule == "inverse_sqrt":  # ours never ends, and Megatron's would drop to the floor
        end = max(end, whole)
    end = max(end, warmup + per_step)  # Megatron refuses a decay that does not outlast the warm-up
    style = next(theirs for theirs, ours in STYLES.items() if ours == optimizer.schedule)
    flags |= {
        f"train_{unit}": whole,
        "lr_decay_style": style.replace("_", "-"),
        f"lr_decay_{unit}": end if optimizer.decay_steps or end != whole else None,
        f"lr_warmup_{unit}": warmup,
        "lr_warmup_init": optimizer.warmup_lr or None,
        "lr_wsd_decay_style": None,
    }
    if optimizer.schedule == "wsd":
        fall_start = round(plateau_end(config) * per_step)
        if fall_start >= end:  # ours then falls in one step
            end = fall_start + per_step
            flags[f"lr_decay_{unit}"] = end
        flags["lr_decay_style"] = "WSD"
        flags[f"lr_wsd_decay_{unit}"] = end - fall_start
        flags["lr_wsd_decay_style"] = optimizer.wsd_decay_style
    return flags
