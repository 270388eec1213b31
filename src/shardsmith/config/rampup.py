"""The global batch as a function of the samples consumed, by Megatron's rule."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from shardsmith.config.settings import TrainSettings


class Rampup(NamedTuple):
    """A batch that grows from `start` to `global_batch` by `increment`, in equal stages over so many `samples`.

    A stage here is the time spent at one batch size, and not an entry of `data.stages`. From 16 to 64 by 16 over 3000
    samples, the batch is 16 until 1000 samples are consumed, 32 until 2000, and 48 until 3000.
    """

    global_batch: int
    start: int
    increment: int = 1
    samples: int = 0

    @classmethod
    def of(cls, train: TrainSettings) -> Self:
        if not train.rampup_batch:
            return cls(global_batch=train.global_batch, start=train.global_batch)
        start, increment, samples = train.rampup_batch
        return cls(global_batch=train.global_batch, start=start, increment=increment, samples=samples)

    @property
    def _num_stages(self) -> int:
        return (self.global_batch - self.start) // self.increment

    def _first_sample(self, stage: int) -> int:
        """Return the number of consumed samples at which a stage, counted from 0, begins."""
        return -(-stage * self.samples // self._num_stages)

    def batch_at(self, consumed: int) -> int:
        """Return the global batch of the step that follows so many consumed samples."""
        if consumed >= self.samples:
            return self.global_batch
        return self.start + consumed * self._num_stages // self.samples * self.increment

    def thresholds(self) -> dict[int, int]:
        """Map each number of consumed samples at which the batch changes, starting with 0, to the batch from there."""
        stages = range(1, self._num_stages + 1)
        firsts = [self._first_sample(stage) for stage in stages]
        return {consumed: self.batch_at(consumed) for consumed in [0, *firsts]}

    def _stages(self, consumed: int) -> Iterator[tuple[int, int]]:
        """Yield each batch size below the full one that is still to come, with its number of steps."""
        while (batch := self.batch_at(consumed)) < self.global_batch:
            next_stage = (batch - self.start) // self.increment + 1
            steps = -(-(self._first_sample(next_stage) - consumed) // batch)
            yield batch, steps
            consumed += batch * steps

    def samples_after(self, steps: int, consumed: int = 0) -> int:
        """Count the samples of a run that has `consumed` some, and then takes so many more steps."""
        samples = consumed
        for batch, length in self._stages(consumed):
            samples += batch * min(steps, length)
            steps = max(0, steps - length)
        return samples + steps * self.global_batch

    def steps_within(self, samples: int, consumed: int = 0) -> int:
        """Count the whole steps that so many more samples are enough for."""
        steps = 0
        for batch, length in self._stages(consumed):
            steps += min(length, samples // batch)
            samples = max(0, samples - batch * length)
        return steps + samples // self.global_batch
