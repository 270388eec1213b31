"""A recurrent mixer that is added as a built-in part is, by the row "A part of a layer" of docs/architecture.md."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from shardsmith.architecture.specs import Cost, Matmul, Part, TensorSpec, Violation, linear_tensors
from shardsmith.model.block import MODULES
from shardsmith.model.hooks import PartModule
from shardsmith.model.layers import Linear
from shardsmith.registry import PARTS, PartKind, PluginSettings

WIDTH = 32


def _log_rates(name, seed):
    return torch.linspace(-3, 0, WIDTH)


@dataclass(frozen=True)
class RecurrenceSpec(Part):
    """Each channel's state decays at its own rate, and is cleared where a document begins."""

    hidden: int
    takes_fp8 = True
    separates_documents = True

    @property
    def tensors(self):
        return {
            **linear_tensors("up", TensorSpec((WIDTH, self.hidden), std=0.2, split=0)),
            **linear_tensors("down", TensorSpec((self.hidden, WIDTH), std=0.2, split=1), has_bias=True),
            "log_rate": TensorSpec((WIDTH,), split=0, initializer=_log_rates),
            "updates": TensorSpec((1,), is_state=True),
        }

    def violations(self, layout):
        if WIDTH % layout.tp:
            yield Violation("tp", f"tp must divide {WIDTH}")
        yield from (violation for violation in super().violations(layout) if violation.key == "cp")

    def cost(self, load):
        width = WIDTH / load.tp
        wide_bytes = load.tokens * width * load.element_bytes
        return Cost(
            matmuls=(Matmul(load.tokens, self.hidden, width), Matmul(load.tokens, width, self.hidden)),
            traffic_bytes=4 * wide_bytes,
            saved_bytes=3 * wide_bytes,
            deferred_bytes=2 * (load.stream_bytes + wide_bytes),
        )


class Recurrence(PartModule):
    def __init__(self, spec, regions):
        super().__init__()
        self.up = Linear(regions, "up")
        self.down = Linear(regions, "down")
        self.declare("log_rate", [regions["log_rate"]])
        self.declare_state("updates", regions["updates"])

    def forward(self, x, context):
        inputs = self.up(x).unflatten(0, (context.batch, -1))
        decay = (-functional.softplus(self.log_rate)).exp()
        state = torch.zeros_like(inputs[:, 0])
        states = []
        for position in range(inputs.shape[1]):
            if context.document_starts is not None:
                state = state * (context.document_starts[:, position, None] < position)
            state = decay * state + inputs[:, position]
            states.append(state)
        return self.down(torch.stack(states, 1).flatten(0, 1))

    def update_state(self, step, layer):
        self.updates += 1 - step.skip


MODULES[RecurrenceSpec] = Recurrence
PARTS.add("recurrence", PartKind(True, PluginSettings, describe=lambda shape, _: shape.spec(RecurrenceSpec)))
