"""The terms that `train.loss_terms` adds to the loss. Each adds to the gradient, and has a metric of its own."""

import torch
from torch import Tensor

from shardsmith.errors import InputError
from shardsmith.model.transformer import MicroBatch
from shardsmith.parallel.mesh import Mesh
from shardsmith.registry import LOSS_TERMS


class LossTerms:
    """Computes the terms for a micro batch, with the same weight for each token as the loss has."""

    def __init__(self, settings: dict[str, dict[str, object]], mesh: Mesh, device: torch.device) -> None:
        self.names = sorted(settings)
        self.totals = torch.zeros(len(self.names), device=device)  # this rank's share of each, since the last reset
        self._settings = [LOSS_TERMS[name].settings.model_validate(settings[name]) for name in self.names]
        self._mesh = mesh

    def __call__(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        """Return the sum of the terms, given the final hidden states of this rank's tokens."""
        assert batch.labels is not None
        assert batch.loss_weights is not None
        labels = self._own_tokens(batch.labels)
        weights = self._own_tokens(batch.loss_weights)
        terms = []
        for name, settings in zip(self.names, self._settings, strict=True):
            per_token = LOSS_TERMS[name].per_token(hidden.float(), labels, settings)
            if not isinstance(per_token, Tensor) or per_token.shape != labels.shape:
                raise InputError(f"The loss term {name} must return a tensor with one value for each token.")
            terms.append((per_token.float() * weights).sum())
        stacked = torch.stack(terms)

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
