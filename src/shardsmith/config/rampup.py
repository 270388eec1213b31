"""The global batch as a function of the samples consumed, by Megatron's rule."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from shardsmith.config.settings import TrainSettings


class Rampup(NamedTuple):
    global_batch: int
    start: int
    increment: int = 1
    samples: int = 0

    @classmethod
    def of(cls, train: TrainSettings) -> Self:
        return cls(train.global_batch, *train.rampup_batch or [train.global_batch])

    @property
    def _num_stages(self) -> int:
        return (self.global_batch - self.start) // self.increment

    def batch_at(self, consumed: int) -> int:
        if consumed >= self.samples:
            return self.global_batch
        return self.start + consumed * self._num_stages // self.samples * self.increment

    def thresholds(self) -> dict[int, int]:
        """Map each number of consumed samples at which the batch changes, starting with 0, to the batch from there."""
        stages = range(1, self._num_stages + 1)
        firsts = [-(-stage * self.samples // self._num_stages) for stage in stages]
        return {consumed: self.batch_at(consumed) for consumed in [0, *firsts]}

    def _stages(self, consumed: int) -> Iterator[tuple[int, int]]:
        """Yield each batch size below the full one that is still to come, with its number of steps."""
        while (batch := self.batch_at(consumed)) < self.global_batch:
            end = -(-((batch - self.start) // self.increment + 1) * self.samples // self._num_stages)
            yield batch, (steps := -(-(end - consumed) // batch))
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
