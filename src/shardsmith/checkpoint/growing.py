"""Loads weights into a model with a larger vocabulary. Each new row starts at the mean of the old rows.

A *table* is a tensor with a row for each token id: the embedding, and the output layer unless it is tied.
"""

import torch
from torch import Tensor

from shardsmith.architecture.specs import TensorSpec
from shardsmith.checkpoint.loading import Checkpoint
from shardsmith.model.weights import Region
from shardsmith.parallel.shards import NamedView

TABLES = ("embedding.weight", "output.weight")
_ROWS_PER_SUM = 1024  # so that no fp64 copy of a whole table is made


def _mean_row(table: Tensor) -> Tensor:
    """Return the mean of a table's rows. It is summed in fp64, so that a rank's count of threads does not show."""
    total = torch.zeros(table.shape[1], dtype=torch.float64)
    for rows in table.split(_ROWS_PER_SUM):
        total += rows.double().sum(0)
    return total / len(table)


def copy_grown(old_table: Tensor, view: NamedView) -> None:
    """Fill a view of a table from a whole table that has fewer rows."""
    rows, columns = view.region.slices
    kept = old_table[rows, columns]
    view.tensor[: len(kept)].copy_(kept)
    if len(kept) < len(view.tensor):
        view.tensor[len(kept) :].copy_(_mean_row(old_table)[columns])


@torch.no_grad()
def fill_growing(checkpoint: Checkpoint, views: list[NamedView]) -> None:
    """Fill this rank's views of the weights from a checkpoint whose tables may have fewer rows. All ranks call this."""
    old_shape = checkpoint.shape_of("weights/embedding.weight")
    old_spec = TensorSpec(old_shape)
    stored_views = []
    for view in views:
        region = view.region
        if region.name.removeprefix("weights/") not in TABLES or region.shape[0] <= old_shape[0]:
            stored_views.append(view)
        elif region.offset[0] + region.size[0] <= old_shape[0]:  # this rank has only old rows
            stored_views.append(view._replace(region=region._replace(spec=old_spec)))
        else:
            old_table = torch.empty(old_shape, dtype=torch.float32)
            checkpoint.read([view._replace(region=Region.whole(region.name, old_spec), tensor=old_table)])
            copy_grown(old_table, view)
    checkpoint.fill(stored_views)
