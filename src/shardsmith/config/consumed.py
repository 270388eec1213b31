"""What a run has really consumed. After a change of its batch or its length, its settings no longer tell."""

from typing import NamedTuple


class Consumed(NamedTuple):
    """The counts of a run after one of its steps."""

    step: int = 0
    samples: int = 0
    tokens: int = 0


class History(NamedTuple):
    """What a resumed run knows of its past, from which its tokens and stages are counted on."""

    consumed: Consumed = Consumed()  # by the checkpoint that the run goes on from
    # The first step of each stage that has begun by a count of tokens, as (tokens, step).
    stage_steps: tuple[tuple[int, int], ...] = ()
