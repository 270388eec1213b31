"""Which keys each query sees, in the form that the device's attention kernel takes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask

from shardsmith.architecture.kernels import MASK_BLOCK, MaskForm

_BIAS_ALIGNMENT = 16  # a row of the bias has a multiple of this many elements, or the kernel copies it in every layer


class Mask:
    """An attention mask in which each query sees one run of keys, ending at the query's own position.

    A document, or a sliding window, says where the run begins. Building a mask never waits for the device, and all
    layers of a micro batch share it.
    """

    def __init__(self, first_keys: Tensor, chunks: Sequence[range], form: MaskForm, dtype: torch.dtype) -> None:
        """Build the mask for the queries at the positions in `chunks`, which are of equal length.

        `first_keys` is (batch, keys): the first key that each position of the sequence sees. It never falls.

        For example, documents of 3 and 2 tokens give [0, 0, 0, 3, 3]. `form` names the kernel that will read the mask:
        "blocks" sets `blocks`, "square" sets `bias`, and "tiles" sets neither, since `tiled_attention` reads
        `first_keys` itself.
        """
        self.chunk_starts = [chunk.start for chunk in chunks]
        # (batch, queries)
        self.first_keys = torch.cat([first_keys[:, chunk.start : chunk.stop] for chunk in chunks], 1).int()
        self.blocks: BlockMask | None = None  # for FlexAttention
        self.bias: Tensor | None = None  # for PyTorch's fused kernels: (batch, 1, queries, keys)
        if form == "tiles":
            return

        num_keys = first_keys.shape[1]
        positions = torch.arange(num_keys, dtype=torch.int32, device=first_keys.device)
        last_keys = torch.cat([positions[chunk.start : chunk.stop] for chunk in chunks])  # (queries,)
        if form == "blocks":
            self.blocks = _blocks(self.first_keys, last_keys, num_keys)
        else:
            self.bias = _bias(self.first_keys, last_keys, num_keys, dtype)


def _bias(first_keys: Tensor, last_keys: Tensor, num_keys: int, dtype: torch.dtype) -> Tensor:
    """Return what is added to the scores: 0 for a visible key and -inf for a hidden one, (batch, 1, queries, keys)."""
    padding = -num_keys % _BIAS_ALIGNMENT
    keys = torch.arange(num_keys + padding, dtype=torch.int32, device=first_keys.device)
    is_hidden = keys < first_keys[..., None]
    is_hidden.logical_or_(keys > last_keys[:, None])
    bias = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
    return bias[:, None, :, :num_keys]


def _block_lists(is_listed: Tensor) -> tuple[Tensor, Tensor]:
    """Turn a table of blocks, (batch, rows, columns), into the two tensors in which `BlockMask` takes it.

    Those are the number of listed blocks in each row, and each row's columns with the listed ones first. Both have a
    dimension of size 1 after the batch, since all heads share them.
    """
    listed = is_listed[:, None].to(torch.int32, memory_format=torch.contiguous_format)
    counts = listed.sum(-1, dtype=torch.int32)
    columns = listed.argsort(dim=-1, descending=True, stable=True).int()
    return counts, columns


def _extremes_by_block(keys: Tensor, padding_value: int) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest of `keys` in each block of queries: (batch, queries) -> (batch, blocks, 1)."""
    padded = functional.pad(keys, (0, -keys.shape[1] % MASK_BLOCK), value=padding_value)
    by_block = padded.unflatten(1, (-1, MASK_BLOCK))
    return by_block.amin(2, keepdim=True), by_block.amax(2, keepdim=True)


def _blocks(first_keys: Tensor, last_keys: Tensor, num_keys: int) -> BlockMask:
    """Build FlexAttention's mask from each query's first key, (batch, queries), and its last key, (queries,).

    PyTorch's own builder would ask about every pair of a query and a key.
    """

    def is_visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first_keys[sample, query] <= key) & (key <= last_keys[query])

    # The padding makes the queries that fill up the last block see nothing.
    earliest_first, latest_first = _extremes_by_block(first_keys, padding_value=num_keys)
    earliest_last, latest_last = _extremes_by_block(last_keys[None], padding_value=-1)
    block_first_keys = torch.arange(0, num_keys, MASK_BLOCK, device=first_keys.device)
    block_last_keys = block_first_keys + (MASK_BLOCK - 1)

    # In a full block every query sees every key, and in a partial block the kernel has to ask `is_visible`.
    # Both are (batch, query blocks, key blocks).
    is_full = (latest_first <= block_first_keys) & (block_last_keys <= earliest_last)
    is_partial = (earliest_first <= block_last_keys) & (block_first_keys <= latest_last) & ~is_full
    return BlockMask(
        (len(last_keys), num_keys),
        *_block_lists(is_partial),
        *_block_lists(is_full),
        *_block_lists(is_partial.mT),  # the backward pass goes by blocks of keys
        *_block_lists(is_full.mT),
        (MASK_BLOCK, MASK_BLOCK),
        is_visible,
    )
