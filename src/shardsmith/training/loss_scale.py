"""Dynamic loss scaling, which keeps fp16's small gradients from vanishing."""

from typing import Any

from shardsmith.config.settings import TrainSettings


class LossScale:
    """The factor on the loss. In fp16 it halves at an overflow and doubles after a window without one. Else it is 1."""

    def __init__(self, train: TrainSettings, state: dict[str, Any]) -> None:
        """Start from a checkpoint's state, which has a scale only if it was trained in fp16."""
        self._is_dynamic = train.precision == "fp16"
        self._window = train.loss_scale_window
        self.value: float = state.get("loss_scale", train.loss_scale) if self._is_dynamic else 1.0
        self.clean_steps: int = state.get("clean_steps", 0)

    def state(self) -> dict[str, Any]:
        return {"loss_scale": self.value, "clean_steps": self.clean_steps} if self._is_dynamic else {}

    def adapt(self, overflowed: bool) -> None:
        """Take in whether the last step's gradients overflowed."""
        if not self._is_dynamic:
            return
        if overflowed:
            self.value = max(self.value / 2, 1.0)
            self.clean_steps = 0
            return
        self.clean_steps += 1
        if self.clean_steps >= self._window:
            self.value *= 2
            self.clean_steps = 0
