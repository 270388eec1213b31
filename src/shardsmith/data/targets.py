"""What a sample asks of the model: which predictions the loss counts, and how far back each token may look.

Training, validation, `eval` and `data inspect` all take that from `targets_of`.
"""

from typing import NamedTuple

import numpy as np

from shardsmith.config.settings import DataSettings

PADDING_ID = 0  # nothing attends to padding or predicts it, so any id would do


class Sample(NamedTuple):
    """The `seq_len + 1` tokens of a sample. They are plain text, or else whole conversations and then padding."""

    tokens: np.ndarray
    mask: np.ndarray | None = None  # for each token of the conversations: whether its source counts predicting it
    lengths: tuple[int, ...] = ()  # of the conversations

    @property
    def num_padding(self) -> int:
        return len(self.tokens) - sum(self.lengths) if self.lengths else 0


class Targets(NamedTuple):
    """Two arrays with a value for each of a sample's tokens but the last."""

    is_counted: np.ndarray  # whether the loss counts predicting the token that follows
    starts: np.ndarray  # int32: the first position that the token sees, from which its own position is counted


def targets_of(sample: Sample, data: DataSettings) -> Targets:
    """Apply the settings for documents to plain text. Conversations go by their own bounds and masks alone."""
    if sample.mask is not None:
        return _conversation_targets(sample)
    inputs = sample.tokens[:-1]
    return Targets(
        is_counted=inputs != data.eod_id if data.mask_eod_loss else np.ones(len(inputs), bool),
        starts=document_starts(inputs[None], data.eod_id if data.mask_documents else None)[0],
    )


def _conversation_targets(sample: Sample) -> Targets:
    """Keep each conversation to itself. The padding is like one more, in which nothing counts."""
    bounds = np.cumsum([0, *sample.lengths], dtype=np.int32)
    is_predicted = np.zeros(len(sample.tokens), bool)
    is_predicted[: bounds[-1]] = sample.mask
    is_predicted[bounds[:-1]] = False  # only the conversation before could predict a first token
    starts = bounds.repeat([*sample.lengths, sample.num_padding])
    return Targets(is_counted=is_predicted[1:], starts=starts[:-1])


def counted_spans(is_counted: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and the end of each run of a sample's tokens that count, given its `Targets.is_counted`."""
    edges = np.flatnonzero(np.diff(is_counted, prepend=False, append=False)) + 1
    return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))


def document_starts(tokens: np.ndarray, eod_id: int | None) -> np.ndarray:
    """Return where in its sample each token's document begins, or 0. The input and the result are (samples, seq).

    With E for `eod_id`, the tokens [a, b, E, c, d] give [0, 0, 0, 3, 3]: an end token belongs to the document that it
    ends. With an `eod_id` of None, each sample is one document.
    """
    starts = np.zeros(tokens.shape, np.int32)
    if eod_id is None:
        return starts
    follows_end = tokens[:, :-1] == eod_id  # (samples, seq - 1), for the tokens from position 1 on
    new_starts = np.where(follows_end, np.arange(1, tokens.shape[1]), 0)
    starts[:, 1:] = np.maximum.accumulate(new_starts, axis=1)
    return starts
