"""One step of a run, with its data, and the losses on held-out data after it."""

from shardsmith.config.job import Job
from shardsmith.config.learning_rate import learning_rate
from shardsmith.data.samples import Part, open_samples
from shardsmith.training.allowance import Allowance
from shardsmith.training.batches import Batch, BatchLoader
from shardsmith.training.guard import Guard
from shardsmith.training.outcome import LISTED, ROLLED_BACK, StepOutcome
from shardsmith.training.trainer import Trainer


class Steps:
    def __init__(self, job: Job, trainer: Trainer, guard: Guard, allowance: Allowance) -> None:
        self._config, self._trainer, self._guard, self._allowance = job.config, trainer, guard, allowance
        self._has_estimated = False

        def loader(part: Part) -> BatchLoader:
            samples = open_samples(job.sources, job.config, part)
            return BatchLoader(samples, job.config, trainer.model.mesh, trainer.accelerator, ramps_up=part == "train")

        self._training, self._validation, self._test = loader("train"), loader("validation"), loader("test")
        self._ahead: dict[int, Batch] = {}  # by its first sample

    def _reason_to_skip(self, step: int) -> str | None:
        if any(first <= step <= last for first, last in self._config.train.skip_steps):
            return LISTED
        return ROLLED_BACK if self._guard.is_rolled_back(step) else None

    def take(self) -> StepOutcome:
        trainer, data = self._trainer, self._training
        step, first_sample = trainer.step + 1, trainer.consumed_samples
        if reason := self._reason_to_skip(step):
            self._allowance.for_slow_work(f"skipping step {step}")  # the next may be the first to compute
            trainer.advance(data.rampup.batch_at(first_sample))
            return StepOutcome(None, None, reason, {})

        self._allowance.for_step(step)
        if step in self._config.run.profile_steps:
            self._allowance.for_slow_work(f"profiling step {step}")
        batch = self._ahead.get(first_sample) or data.load(first_sample)
        loss = trainer.compute_gradients(batch)
        totals = trainer.update(loss, learning_rate(self._config, step), self._guard.limits(step))
        if step != self._config.train.steps and not self._reason_to_skip(step + 1):  # while the device is at work
            self._ahead = {trainer.consumed_samples: data.load(trainer.consumed_samples)}
        outcome = trainer.read_outcome(totals)
        if outcome.skip_reason is None and trainer.is_hessian_due:
            if not self._has_estimated:  # it compiles
                self._allowance.for_slow_work("the first estimate of the Hessian")
                self._has_estimated = True
            trainer.estimate_hessian(data.load(first_sample, draws_labels=True))
            trainer.accelerator.synchronize()
        return outcome

    def held_out_losses(self) -> dict[str, float]:
        """Those that are due after this step."""
        step, every = self._trainer.step, self._config.run.eval_every
        if not every or (step % every and step != self._config.train.steps):
            return {}
        self._allowance.for_slow_work(f"validating after step {step}")
        due = {"val_loss": self._validation} | ({"test_loss": self._test} if step == self._config.train.steps else {})
        return {name: self._trainer.validate(loader) for name, loader in due.items() if loader.samples.epoch_size}
