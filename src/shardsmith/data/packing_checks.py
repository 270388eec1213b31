"""Checks that a job can take its conversations: that they fit into samples, and that its model keeps them apart."""

import logging
from collections import defaultdict
from typing import NoReturn

import numpy as np

from shardsmith.architecture.shape import Shape
from shardsmith.config.settings import Config
from shardsmith.data.conversation_sources import conversation_bounds
from shardsmith.data.source import Source
from shardsmith.errors import some_of

log = logging.getLogger(__name__)

_LEFT_OUT_DIVISOR = 20  # at most one in so many conversations may be left out
_SUGGESTED_MULTIPLE = 64  # a length that is suggested is rounded up to this, so that most layouts can divide it


def check_model_separates(config: Config) -> None:
    """Refuse a model with a mixer that would let one conversation see another."""
    Shape.of(config.updated(data={"has_conversations": True}))


def check_conversations(sources: list[Source], config: Config, is_held_out: bool = False) -> None:
    """Say how many conversations of each weight group are too long for a sample, and refuse if that is too many.

    A set that `is_held_out` is refused only if none of it fits.
    """
    groups = defaultdict(list)
    for source in sources:
        if source.has_conversations and source.weight:
            groups[source.group].append(source)
    if groups:
        check_model_separates(config)
    for members in groups.values():
        lengths = np.concatenate([np.diff(conversation_bounds(source)) for source in members])
        _check_lengths(lengths, some_of([source.label for source in members]), config, is_held_out)


def refuse_unusable(sources: list[Source], config: Config) -> NoReturn:
    """Refuse conversations that give no training sample, because they are too long or else all held out."""
    check_conversations(sources, config)
    raise config.blame("data.split", "leaves no conversation to train on. Add conversations, or set data.split=[1].")


def _check_lengths(lengths: np.ndarray, label: str, config: Config, is_held_out: bool) -> None:
    seq_len = config.data.seq_len
    needed = lengths - 1  # a conversation's last token is only predicted
    num_too_long = int(np.count_nonzero(needed > seq_len))
    if not num_too_long:
        return
    which = f"{num_too_long:,} of the {len(lengths):,} conversations of {label}"
    most_left_out = len(lengths) // _LEFT_OUT_DIVISOR
    is_refused = num_too_long == len(lengths) if is_held_out else num_too_long > most_left_out
    if is_refused:
        least = int(np.sort(needed)[-1 - most_left_out])
        suggested = -(-least // _SUGGESTED_MULTIPLE) * _SUGGESTED_MULTIPLE
        problem = f"is too short for {which}, and a conversation is never cut."
        remedy = (
            f"Set data.seq_len={suggested}, which leaves out at most a twentieth. The longest needs {needed.max()}."
        )
        raise config.blame("data.seq_len", f"{problem} {remedy}")
    log.warning(
        "%s are too long for data.seq_len = %d, and are left out. The longest needs %d.", which, seq_len, needed.max()
    )
