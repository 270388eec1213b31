"""This rank's part of a global batch, as micro batches on its device."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from shardsmith.architecture.shape import Shape
from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config
from shardsmith.data.samples import Samples, document_starts
from shardsmith.data.shuffling import derive_key
from shardsmith.devices.accelerator import Accelerator
from shardsmith.model.kernels.pointwise import scramble
from shardsmith.model.layers import Routing
from shardsmith.model.transformer import MicroBatch
from shardsmith.parallel.context import local_positions
from shardsmith.parallel.mesh import Mesh


@dataclass(frozen=True)
class Batch:
    size: int  # of the global batch
    micro_batches: list[MicroBatch]  # their loss weights are 1 for a token that counts, and otherwise 0
    counted_tokens: Tensor  # summed over all ranks, those of the global batch

    def weighted(self, factor: Tensor, routing: Routing | None, later_loss: Tensor | None) -> list[MicroBatch]:
        return [
            replace(
                micro,
                loss_weights=factor * cast(Tensor, micro.loss_weights),
                later_weights=None if micro.later_weights is None else factor * micro.later_weights,
                later_loss=later_loss,
                routing=routing,
            )
            for micro in self.micro_batches
        ]


def _looking_ahead(labels: np.ndarray, counted: np.ndarray, starts: np.ndarray, depths: int) -> dict[str, np.ndarray]:
    """(samples, depths, seq). A token counts while the one that its layer is shown is in its sample and document."""
    length = labels.shape[1]
    later = np.arange(length) + np.arange(1, depths + 1)[:, None]
    within = later.clip(max=length - 1)
    weights = counted[:, within] * ((later < length) & (starts[:, within] == starts[:, None]))
    return {"later_labels": labels[:, within], "later_weights": weights}


class BatchLoader:
    def __init__(
        self, samples: Samples, config: Config, mesh: Mesh, accelerator: Accelerator, ramps_up: bool = True
    ) -> None:
        self.samples = samples
        self.rampup = Rampup.of(config.train) if ramps_up else Rampup(*[config.train.global_batch] * 2)
        self._config, self._mesh, self._accelerator = config, mesh, accelerator
        self._positions = local_positions(Shape.of(config), mesh.layout, mesh.cp_rank)

    def load(
        self, first_sample: int, end: int | None = None, dropout: bool = True, draws_labels: bool = False
    ) -> Batch:
        """The global batch that starts at `first_sample`. Samples from `end` on only fill it up, and do not count."""
        data, mesh, layout = self._config.data, self._mesh, self._mesh.layout
        size, at_once = self.rampup.batch_at(first_sample), layout.dp * layout.micro_batch
        if end is not None and layout.pp == 1:  # a pipeline's schedule is for whole batches
            size = min(size, -(-(end - first_sample) // at_once) * at_once)
        share = size // layout.dp
        numbers = first_sample + mesh.dp_rank * share + np.arange(share)
        rows = np.stack([self.samples[int(number)] for number in numbers])  # (share, seq + 1)
        tokens, index = rows[:, :-1], np.arange(data.seq_len)

        counted = np.ones(tokens.shape, np.float32)
        if data.mask_eod_loss:
            counted[tokens == data.eod_id] = 0
        if end is not None:
            counted[numbers >= end] = 0
        starts = document_starts(tokens, data.eod_id) if data.mask_documents else np.zeros_like(tokens)

        columns = {"tokens": tokens, "labels": rows[:, 1:], "positions": index - starts, "loss_weights": counted}
        if depths := self._config.model.prediction_layers:
            columns |= _looking_ahead(rows[:, 1:], counted, starts, depths)
        columns = {name: column[..., self._positions] for name, column in columns.items()}
        if data.mask_documents:
            columns["document_starts"] = starts
        if dropout and self._config.model.dropout:
            columns["dropout_keys"] = self._keys("dropout", numbers)[:, self._positions]
        if draws_labels:
            columns["label_keys"] = self._keys("labels", numbers)[:, self._positions]
        on_device = {name: self._upload(column) for name, column in columns.items()}
        micro_batches = []
        for start in range(0, share, layout.micro_batch):
            fields: dict[str, Any] = {name: t[start : start + layout.micro_batch] for name, t in on_device.items()}
            if "dropout_keys" in fields:
                keys = fields["dropout_keys"].flatten()
                fields["dropout_keys"] = keys.chunk(layout.tp)[mesh.tp_rank] if layout.sequence_parallel else keys
            z_loss = 0.0 if draws_labels else self._config.train.z_loss
            micro_batches.append(MicroBatch(**fields, z_loss=z_loss, later_share=self._config.model.prediction_loss))
        counts_for_its_group = mesh.tp_rank == mesh.cp_rank == mesh.pp_rank == 0
        return Batch(size, micro_batches, self._upload(np.array([np.count_nonzero(counted) * counts_for_its_group])))

    def _keys(self, purpose: str, numbers: np.ndarray) -> np.ndarray:
        """(samples, seq) int32: a seed for each token, which no layout changes."""
        per_sample = np.array([derive_key(self._config.train.seed, purpose, int(n)) for n in numbers], np.uint64)
        per_position = scramble(torch.arange(self._config.data.seq_len, dtype=torch.int32)).numpy()
        return scramble(torch.from_numpy(per_sample.astype(np.int32)[:, None] ^ per_position)).numpy()

    def _upload(self, array: np.ndarray) -> Tensor:
        return self._accelerator.upload(torch.from_numpy(np.ascontiguousarray(array)))
