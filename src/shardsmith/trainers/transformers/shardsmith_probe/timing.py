"""The callback that makes a trial of a job: it reports each step, and ends the job once there are enough."""

from __future__ import annotations

import json
import os
import resource
import sys
import time
from itertools import cycle, islice
from typing import Any

from . import STEP_MARK
from .findings import layout_of

_BYTES_PER_MIB = 2**20
_KIB_PER_MIB = 2**10


def end_all_ranks(trainer: Any) -> None:
    """End this process once all ranks are here. None of the script runs on, not even a `finally` that would save."""
    trainer.accelerator.wait_for_everyone()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


class _Timing:
    """The methods of the callback. A step's time runs from the end of the last, so it includes loading the data."""

    def __init__(self, trainer: Any, orders: dict[str, Any]) -> None:
        import torch

        self._trainer = trainer
        self._orders = orders
        device_kind = trainer.args.device.type
        self._device: Any = None if device_kind == "cpu" else getattr(torch, device_kind)
        self._num_updates = 0
        self._started_at = 0.0
        self._seconds: float | None = None  # of the step that is still to be reported
        self._losses: list[Any] = []  # of this step's micro batches
        self._item_count: Any = None  # the last step's `num_items_in_batch`, as positional arguments
        self._training_step = trainer.training_step
        trainer.training_step = self._step_and_note

    def _step_and_note(self, model: Any, inputs: Any, *item_count: Any) -> Any:
        loss = self._training_step(model, inputs, *item_count)
        self._losses.append(loss.detach())
        self._item_count = item_count
        return loss

    def _now(self) -> float:
        """Return the time once the device has finished its work."""
        if self._device:
            self._device.synchronize()
        return time.perf_counter()

    def _peak_mib(self) -> float:
        if self._device:
            return float(self._device.max_memory_allocated() / _BYTES_PER_MIB)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _KIB_PER_MIB

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Refuse to time another layout or batch than the one that was ordered."""
        actual = layout_of(self._trainer)
        actual["global_batch"] = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        for key, wanted in self._orders["layout"].items():
            if actual[key] != wanted:
                raise RuntimeError(f"The trial was to have {key} = {wanted}, and the Trainer has {actual[key]}.")
        self._started_at = self._now()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Stop the clock, and ask for a log, which brings the gradient's norm. This callback has the last word."""
        self._seconds = self._now() - self._started_at
        control.should_log = True
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = False
        control.should_evaluate = False

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **objects: Any) -> None:
        """Report the step. The last is reported only after the longest batch, so that its peak includes that."""
        if self._seconds is None or "loss" not in logs:
            return
        is_update = not self._trainer.accelerator.optimizer_step_was_skipped
        self._num_updates += is_update
        is_last = self._num_updates >= self._orders["steps"] or control.should_training_stop
        if is_last:
            self._meet_longest_batch(objects["train_dataloader"])
        self._report(self._seconds, logs.get("grad_norm"), is_update)
        if is_last:
            end_all_ranks(self._trainer)
        self._seconds = None
        self._losses.clear()
        self._started_at = self._now()

    def _meet_longest_batch(self, loader: Any) -> None:
        """Run micro batches that are full of the longest samples, while the optimizer's state is in memory."""
        trainer = self._trainer
        samples = [loader.dataset[index] for index in self._orders["longest"]]
        if not samples:
            return
        # Under accumulation, a second pass has the gradients in memory too, which FSDP has then not yet sharded.
        num_passes = max(len(samples), min(2, trainer.args.gradient_accumulation_steps))
        for number in range(num_passes):
            batch = loader.collate_fn(list(islice(cycle(samples), number, number + trainer.args.train_batch_size)))
            if number + 1 < num_passes and trainer.args.gradient_accumulation_steps > 1:
                with trainer.accelerator.no_sync(trainer.model_wrapped):
                    self._training_step(trainer.model_wrapped, batch, *self._item_count)
            else:
                self._training_step(trainer.model_wrapped, batch, *self._item_count)

    def _report(self, seconds: float, grad_norm: Any, is_update: bool) -> None:
        """Print the slowest rank's time, the highest peak and the mean loss, from the first rank."""
        import torch

        trainer = self._trainer
        loss = sum(float(part) for part in self._losses)
        own = torch.tensor([seconds, self._peak_mib(), loss], device=trainer.args.device)
        all_seconds, peaks, losses = trainer.accelerator.gather(own).cpu().view(-1, len(own)).T.tolist()  # by rank
        step = {
            "seconds": max(all_seconds),
            "loss": sum(losses) / len(losses),
            "grad_norm": None if grad_norm is None else float(grad_norm),
            "is_update": is_update,
        }
        if trainer.args.process_index == 0:
            line = f"\n{STEP_MARK}{json.dumps(step)} max allocated: {max(peaks):.1f} MiB"
            print(line, file=sys.__stdout__, flush=True)  # the script may have redirected `sys.stdout`


def timing_callback(trainer: Any, orders: dict[str, Any]) -> Any:
    """Return the callback for a trial. Its class is made here, since transformers is not imported any earlier."""
    from transformers import TrainerCallback

    return type("TimingCallback", (_Timing, TrainerCallback), {})(trainer, orders)
