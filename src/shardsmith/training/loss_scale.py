"""Dynamic loss scaling, which keeps fp16's small gradients from vanishing."""

from dataclasses import dataclass

from shardsmith.config.settings import TrainSettings


@dataclass
class LossScale:
    value: float
    window: int | None  # None: the scale never moves
    clean_steps: int = 0

    @classmethod
    def start(cls, train: TrainSettings) -> "LossScale":
        return cls(train.loss_scale, train.loss_scale_window) if train.precision == "fp16" else cls(1.0, None)

    @property
    def can_fall(self) -> bool:
        return self.value > 1

    def adapt(self, overflowed: bool) -> None:
        if self.window is None:
            return
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if overflowed:
            self.value = max(self.value / 2, 1.0)
        elif self.clean_steps >= self.window:
            self.value, self.clean_steps = self.value * 2, 0
