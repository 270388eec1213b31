"""One step of a run, with its data, and the losses on held-out data after it."""

from functools import lru_cache
from typing import Any

import numpy as np

from shardsmith.config.learning_rate import learning_rate
from shardsmith.data.order import DataOrder
from shardsmith.data.samples import Samples, open_samples
from shardsmith.data.validation import named_sets
from shardsmith.errors import InputError
from shardsmith.training.allowance import Allowance
from shardsmith.training.batches import Batch, BatchLoader
from shardsmith.training.evaluation import validate
from shardsmith.training.guard import Guard
from shardsmith.training.job import Job
from shardsmith.training.outcome import LISTED, ROLLED_BACK, StepOutcome
from shardsmith.training.trainer import Trainer


class _SamplesOrZeros:
    """A rank that cannot read a sample must keep in step with the others, until all can save. It makes one up."""

    def __init__(self, samples: Samples, seq_len: int, faults: list[str], cached: int) -> None:
        self.epoch_size, self._seq_len, self._faults = samples.epoch_size, seq_len, faults
        self._read = lru_cache(cached)(samples.__getitem__)

    def __getitem__(self, number: int) -> np.ndarray:
        try:
            return self._read(number)
        except InputError as error:
            self._faults.append(str(error))
            return np.zeros(self._seq_len + 1, np.int64)


class Steps:
    """After a step or a validation that leaves `data_faults`, nothing more may be computed."""

    def __init__(self, job: Job, trainer: Trainer, guard: Guard, allowance: Allowance) -> None:
        self._job, self._config, self._trainer = job, job.config, trainer
        self._guard, self._allowance, self._has_estimated = guard, allowance, False

    def read_from(self, order: DataOrder) -> None:
        config, trainer = self._config, self._trainer
        self.data_faults: list[str] = []
        self._ahead: dict[int, Batch] = {}  # by its first sample

        # An estimate of the Hessian takes a step's samples again, after those of the next have been read.
        cached = 2 * config.train.global_batch // trainer.model.mesh.layout.dp
        self._training = self._loader(open_samples(order, config, "train"), cached)
        self._test = self._loader(open_samples(order, config, "test"))
        self._sets = named_sets(order, self._job.further, config) if config.run.eval_every else []

    def _loader(self, samples: Samples, cached: int = 0) -> BatchLoader:
        config, trainer = self._config, self._trainer
        safe = _SamplesOrZeros(samples, config.data.seq_len, self.data_faults, cached)
        return BatchLoader(safe, config, trainer.model.mesh, trainer.accelerator, ramps_up=bool(cached))

    def _reason_to_skip(self, step: int) -> str | None:
        if any(first <= step <= last for first, last in self._config.train.skip_steps):
            return LISTED
        return ROLLED_BACK if self._guard.is_rolled_back(step) else None

    def _read_ahead(self) -> None:
        trainer = self._trainer
        if trainer.step != self._job.end and not self._reason_to_skip(trainer.step + 1):
            self._ahead = {trainer.consumed_samples: self._training.load(trainer.consumed_samples)}

    def take(self) -> StepOutcome:
        trainer, data = self._trainer, self._training
        step, first_sample = trainer.step + 1, trainer.consumed_samples
        if reason := self._reason_to_skip(step):
            self._allowance.for_slow_work(f"skipping step {step}")  # the next may be the first to compute
            trainer.advance(data.rampup.batch_at(first_sample))
            self._read_ahead()
            return StepOutcome(None, None, reason, {})

        self._allowance.for_step(step)
        if step in self._config.run.profile_steps:
            self._allowance.for_slow_work(f"profiling step {step}")
        batch = self._ahead.get(first_sample) or data.load(first_sample)
        if self.data_faults:  # only the first after a checkpoint is not read ahead, so there is nothing to save
            raise InputError(self.data_faults[0])
        loss = trainer.compute_gradients(batch)
        totals = trainer.update(loss, learning_rate(self._config, step, self._job.rewarm), self._guard.limits(step))
        self._read_ahead()  # while the device is at work
        outcome = trainer.read_outcome(totals)
        if outcome.skip_reason is None and trainer.is_hessian_due:
            if not self._has_estimated:  # it compiles
                self._allowance.for_slow_work("the first estimate of the Hessian")
                self._has_estimated = True
            trainer.estimate_hessian(data.load(first_sample, draws_labels=True))
            trainer.accelerator.synchronize()
        return outcome

    @property
    def _is_test_due(self) -> bool:
        return self._trainer.step == self._config.train.steps and bool(self._test.samples.epoch_size)

    @property
    def is_validation_due(self) -> bool:
        """After this step."""
        step, every = self._trainer.step, self._config.run.eval_every
        return bool(every and (step % every == 0 or step == self._job.end) and (self._sets or self._is_test_due))

    def held_out_losses(self) -> dict[str, Any]:
        losses = validate(self._trainer, self._sets, self._loader)
        return losses | ({"test_loss": self._trainer.validate(self._test)} if self._is_test_due else {})
