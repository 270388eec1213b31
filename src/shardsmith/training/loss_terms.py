"""The terms that `train.loss_terms` adds to the loss. Each adds to the gradient, and has a metric of its own."""

import torch
from torch import Tensor

from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.model.transformer import MicroBatch
from shardsmith.parallel.mesh import Mesh
from shardsmith.registry import LOSS_TERMS

_CHECKED_TOKENS = 16
_TOLERANCE = 1e-4  # for rounding, as a share of the values' norm


class LossTerms:
    """Computes the terms for a micro batch, with the same weight for each token as the loss has."""

    def __init__(self, config: Config, mesh: Mesh, device: torch.device) -> None:
        settings = config.train.loss_terms
        self.names = sorted(settings)
        self.totals = torch.zeros(len(self.names), device=device)  # this rank's share of each, since the last reset
        self._settings = {name: LOSS_TERMS[name].settings.model_validate(settings[name]) for name in self.names}
        self._mesh = mesh
        for name in self.names:
            self._check(name, config.model.hidden, config.model.vocab or 1)

    def _check(self, name: str, width: int, vocab: int) -> None:
        """Refuse a term that gives some tokens other values when it gets them in two groups."""
        generator = torch.Generator().manual_seed(0)
        hidden = torch.randn(_CHECKED_TOKENS, width, generator=generator).to(self.totals.device)
        labels = torch.randint(vocab, (_CHECKED_TOKENS,), generator=generator).to(self.totals.device)
        together = self._per_token(name, hidden, labels)
        groups = zip(hidden.chunk(2), labels.chunk(2), strict=True)
        apart = torch.cat([self._per_token(name, *group) for group in groups])
        if (together - apart).norm() > _TOLERANCE * together.norm():
            raise InputError(
                f"The loss term {name} gives a token a value that depends on other tokens, or on random numbers, so "
                "what is learned would depend on the layout."
            )

    def _per_token(self, name: str, hidden: Tensor, labels: Tensor) -> Tensor:
        values = LOSS_TERMS[name].per_token(hidden, labels, self._settings[name])
        if not isinstance(values, Tensor) or values.shape != labels.shape:
            raise InputError(f"The loss term {name} must return a tensor with one value for each token.")
        return values.float()

    def __call__(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        """Return the sum of the terms, given the final hidden states of this rank's tokens."""
        assert batch.labels is not None
        assert batch.loss_weights is not None
        labels = self._own_tokens(batch.labels)
        weights = self._own_tokens(batch.loss_weights)
        hidden = hidden.float()
        stacked = torch.stack([(self._per_token(name, hidden, labels) * weights).sum() for name in self.names])

        # Without sequence parallelism, all tensor parallel ranks compute the same, and only one of them reports it.
        if self._mesh.layout.sequence_parallel or self._mesh.tp_rank == 0:
            self.totals += stacked.detach()
        return stacked.sum()

    def _own_tokens(self, values: Tensor) -> Tensor:
        """Flatten (batch, seq), and keep the tokens whose hidden states this rank has."""
        layout = self._mesh.layout
        if layout.sequence_parallel:
            return values.flatten().chunk(layout.tp)[self._mesh.tp_rank]
        return values.flatten()
