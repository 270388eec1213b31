"""Megatron's lengths, which come in steps, samples or tokens, and its schedules of rate and batch, both ways."""

import re
from typing import Any

from shardsmith.config.learning_rate import decay_end, plateau_end
from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config
from shardsmith.trainers.common.keys import Keys, count, natural, number, several, word
from shardsmith.trainers.common.reading import Reading, untold
from shardsmith.trainers.megatron.arguments import BATCH_SCHEDULE, Flags
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.plain_flags import WARMUP

# Our `optimizer.schedule` for each `--lr-decay-style`.
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant",
    "wsd": "wsd",
    "inverse_square_root": "inverse_sqrt",
}
_BATCH_STEP = re.compile(r"(\d{1,18}):(\d{1,9})")  # tokens consumed, and the batch from there
# A flag for a length is one of these stems with one of these units, as in `lr_warmup_iters`.
_LENGTH_STEMS = ("train", "lr_decay", "lr_warmup", "lr_wsd_decay")
_LENGTH_UNITS = ("iters", "samples", "tokens")


def _batch_schedule(rampup: Rampup, seq_len: int) -> str:
    """Spell a ramp-up as `--step-batch-size-schedule` takes it, with thresholds in tokens."""
    return ",".join(f"{samples * seq_len}:{batch}" for samples, batch in rampup.thresholds().items())


def rampup_in(schedule: object, seq_len: int | None) -> tuple[int, int, int] | None:
    """Return the `train.rampup_batch` that gives exactly this `--step-batch-size-schedule`, if there is one.

    The result is the first batch, the increment, and the ramp-up's length in samples. `schedule` is the flag's value,
    such as `0:16,32768:32`, in which each item is a number of tokens consumed and the batch from then on. Only a
    schedule that grows in equal steps at even intervals is a ramp-up.
    """
    entries = str(schedule).replace(",", " ").split()
    steps = [(int(match[1]), int(match[2])) for match in map(_BATCH_STEP.fullmatch, entries) if match]
    if not seq_len or len(steps) < 2:
        return None
    start = steps[0][1]
    increment = steps[1][1] - start
    last_tokens, last_batch = steps[-1]
    samples = last_tokens // seq_len
    if min(start, increment, samples) < 1 or last_batch != start + increment * (len(steps) - 1):
        return None
    rampup = Rampup(global_batch=last_batch, start=start, increment=increment, samples=samples)
    is_same = _batch_schedule(rampup, seq_len) == ",".join(entries)
    return (start, increment, samples) if is_same else None


def _read_rampup(keys: Keys, reading: Reading) -> list[int] | None:
    """Read the batch's ramp-up, and return its first batch, its increment and its length in samples."""
    stated = keys.get(several(count, exactly=3), "rampup_batch_size")
    if stated:
        reading.put("train.rampup_batch", stated, keys, "rampup_batch_size")
        return list(stated)
    # With lengths in steps, Megatron's rate follows the steps. Ours follows the samples.
    if "train_samples" not in keys or "train.rampup_batch" in reading.later:
        return None
    if scheduled := rampup_in(keys.values.get(BATCH_SCHEDULE), reading.final("data.seq_len")):
        reading.put("train.rampup_batch", list(scheduled), keys, BATCH_SCHEDULE)
        return list(scheduled)
    return None


def _lengths_in_samples(keys: Keys, reading: Reading, stem: str) -> list[int]:
    """List in samples what a length's flags in tokens and in samples give, in that order and without zeros."""
    lengths = []
    tokens = keys.get(natural, f"{stem}_tokens")
    seq_len = reading.final("data.seq_len")
    if tokens and seq_len:
        lengths.append(tokens // seq_len)
    lengths.append(keys.get(natural, f"{stem}_samples"))
    return [length for length in lengths if length]


def _length_in_batches(keys: Keys, reading: Reading, stem: str) -> int | None:
    """Return a length in full batches, whichever unit its flag has.

    `stem` is the flag's name without its unit, such as "lr_warmup". Tokens win over samples, and samples over steps. A
    full batch is the global batch after any ramp-up. The result is None if no flag gives the length.
    """
    steps = keys.get(natural, f"{stem}_iters")
    batch = reading.final("train.global_batch")
    samples = _lengths_in_samples(keys, reading, stem)
    if samples and batch:
        return max(1, round(samples[0] / batch))
    return steps


def _read_run_length(keys: Keys, reading: Reading) -> int | None:
    """Read `train.steps`, which the earliest of the stated ends decides. Return the run's length in full batches.

    The two differ with a ramp-up, whose early steps take less than a full batch.
    """
    if "train_iters" in keys and "train_samples" in keys:
        raise keys.blame("train_iters", f"cannot go with {keys.spelling('train_samples')}. Remove one.")
    stated_rampup = _read_rampup(keys, reading)
    stated_steps = keys.get(count, "train_iters")
    stated_samples = _lengths_in_samples(keys, reading, "train")
    batch = reading.final("train.global_batch")
    if not batch:
        reading.put("train.steps", stated_steps, keys, "train_iters")
        return reading.final("train.steps")

    rampup = Rampup(global_batch=batch, start=batch)
    if stated_rampup and "train.rampup_batch" not in reading.later:
        start, increment, samples = stated_rampup
        if start < batch and (batch - start) % increment == 0:
            rampup = Rampup(global_batch=batch, start=start, increment=increment, samples=samples)
    last_steps = [max(1, rampup.steps_within(length)) for length in stated_samples]
    if stated_steps:
        last_steps.append(stated_steps)
    reading.put("train.steps", min(last_steps, default=None), keys, "train_iters", "train_samples", "train_tokens")
    steps = reading.final("train.steps")
    return rampup.samples_after(steps) // batch if steps else None


def read_schedule(keys: Keys, reading: Reading) -> None:
    """Read the run's length and the learning rate's schedule. The global batch must have been settled."""
    run_length = _read_run_length(keys, reading) or 0
    style = keys.get(word, "lr_decay_style", default="linear")
    if style not in _SCHEDULES:
        reading.lack(keys, "lr_decay_style", "a schedule that our trainer lacks", "optimizer.schedule")
    reading.put("optimizer.schedule", _SCHEDULES.get(style, "cosine"), keys, "lr_decay_style")

    stated_decay = _length_in_batches(keys, reading, "lr_decay")
    reading.assume("optimizer.decay_steps", stated_decay or None)
    decay_steps = reading.final("optimizer.decay_steps") or stated_decay or run_length
    if style == "inverse_square_root" and decay_steps < run_length:
        reading.note(keys, "lr_decay_style", "our inverse_sqrt does not drop to min_lr at the decay's end")
    _read_warmup(keys, reading, decay_steps)
    _read_wsd(keys, reading, decay_steps, is_used=style == "wsd")


def _read_warmup(keys: Keys, reading: Reading, decay_steps: int) -> None:
    """Read the warm-up, whose length may be given as a fraction of the decay's."""
    fraction = keys.get(number, "lr_warmup_fraction", "warmup")
    warmup_steps = _length_in_batches(keys, reading, "lr_warmup") or 0
    if fraction is not None:
        warmup_steps = round(fraction * decay_steps)
    names = ("lr_warmup_fraction", "warmup", "lr_warmup_iters", "lr_warmup_samples", "lr_warmup_tokens")
    reading.put("optimizer.warmup_steps", warmup_steps, keys, *names)
    WARMUP.read(keys, reading)


def _read_wsd(keys: Keys, reading: Reading, decay_steps: int, is_used: bool) -> None:
    """Read the last phase of a warmup-stable-decay schedule. With another schedule, its flags are only checked."""
    fall_steps = _length_in_batches(keys, reading, "lr_wsd_decay")
    fall_style = keys.get(word, "lr_wsd_decay_style", default="exponential")
    if not is_used:
        return
    if fall_steps and decay_steps:
        reading.assume("optimizer.wsd_decay_fraction", min(1.0, fall_steps / decay_steps))
    if fall_style in ("linear", "cosine", "exponential"):
        reading.assume("optimizer.wsd_decay_style", fall_style)
    else:
        reading.lack(keys, "lr_wsd_decay_style", "a schedule that our trainer lacks", "optimizer.wsd_decay_style")


def no_lengths() -> dict[str, Any]:
    """Return the changes that remove every flag for a length, in any unit."""
    names = [f"{stem}_{unit}" for stem in _LENGTH_STEMS for unit in _LENGTH_UNITS]
    return dict.fromkeys([*names, "lr_warmup_fraction", "warmup", "rampup_batch_size"])


def batch_schedule_for(config: Config, job_flags: Flags, edition: Edition) -> str | None:
    """Spell the config's ramp-up for `--step-batch-size-schedule`. None if it has none, or takes the older flag."""
    rampup = Rampup.of(config.train)
    if rampup.start == rampup.global_batch:
        return None
    if BATCH_SCHEDULE in job_flags or (edition.has_batch_schedule and "rampup_batch_size" not in job_flags):
        return _batch_schedule(rampup, config.data.seq_len)
    return None


def schedule_flags(config: Config, job_flags: Flags, edition: Edition) -> dict[str, Any]:
    """Return the lengths and the rate's schedule. Megatron wants them in one unit, which with a ramp-up is samples."""
    train = config.train
    optimizer = config.optimizer
    if optimizer.warmup_style == "log" and optimizer.warmup_steps > 1:
        return untold("optimizer.warmup_style", "log", "cannot be told to Megatron, whose warm-up is linear.")

    flags = no_lengths()
    if train.rampup_batch:
        unit = "samples"
        per_step = train.global_batch
        run_length = Rampup.of(train).samples_after(train.steps)
        if not batch_schedule_for(config, job_flags, edition):
            flags["rampup_batch_size"] = list(train.rampup_batch)
    else:
        unit = "iters"
        per_step = 1
        run_length = train.steps

    warmup = optimizer.warmup_steps * per_step
    end = round(decay_end(config) * per_step)
    if optimizer.schedule == "inverse_sqrt":  # ours never ends, and Megatron's would drop to the floor
        end = max(end, run_length)
    end = max(end, warmup + per_step)  # Megatron refuses a decay that does not outlast the warm-up
    style = next(style for style, schedule in _SCHEDULES.items() if schedule == optimizer.schedule)
    flags |= {
        f"train_{unit}": run_length,
        "lr_decay_style": style.replace("_", "-"),
        f"lr_decay_{unit}": end if optimizer.decay_steps or end != run_length else None,
        f"lr_warmup_{unit}": warmup,
        **WARMUP.write(config),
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
