"""A run's data order, which maps any sample's number to a stream and a place in it. A checkpoint stores it whole.

`data/__init__.py` defines the terms, such as entry, source, part, stream, digest and dropped.

To find a training sample, take the last `Phase` that begins at or before its number. That phase's `Blend` says which
stream gives the sample, and how many that stream has given in the phase so far. The stream advances by so many from its
`Position` at the phase's beginning, and that gives the `Window`.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

from pydantic import BaseModel

from shardsmith.data.shuffling import Blend, derive_key, permute
from shardsmith.data.source import Source
from shardsmith.data.streams import Position, Split, Stream
from shardsmith.errors import InputError


class Window(NamedTuple):
    """The place of a sample's `seq_len + 1` tokens."""

    stream: int  # an index into the order's streams
    start: int  # in tokens, within that stream
    seq_len: int


class Phase(BaseModel):
    """A stretch of training samples with one mix, one sequence length and one seed.

    A run begins with one phase, and gets another whenever a stage or a resume changes one of the three.
    """

    first_sample: int  # counted over the whole run, from 0
    seq_len: int
    seed: int
    units: list[int]  # each stream's weight. Streams that joined the run later are not listed
    positions: list[Position] = []  # where each stream stands at `first_sample`

    @cached_property
    def blend(self) -> Blend:
        return Blend(self.units)

    def reads_like(self, other: "Phase") -> bool:
        """Say whether two phases have the same mix, sequence length and seed."""
        return self.units == other.units and self.seq_len == other.seq_len and self.seed == other.seed


class Draw(BaseModel):
    """A fixed set of held-out samples."""

    size: int = 0  # in samples
    seq_len: int = 1
    seed: int = 0
    streams: list[int] = []  # the numbers of the streams that it draws on
    units: list[int] = []  # the weight of each of those streams

    @cached_property
    def blend(self) -> Blend:
        return Blend(self.units)


class DataOrder(BaseModel):
    """Everything that decides which tokens each of a run's samples has, from the first sample on."""

    mix: str = "synthetic"  # the last phase's `mix_digest`; "unknown" if an old checkpoint's data is gone
    sources: list[Source] = []  # where the streams' tokens lie: the current sources, then any dropped ones
    streams: list[Stream] = []  # all that the run has ever had
    phases: list[Phase] = []  # by their first samples
    held_out: dict[Split, Draw] = {}  # the validation set and the test set
    further: dict[str, list[str]] = {}  # the digests of the files of each set of `data.validation_paths`

    @property
    def digests(self) -> list[str]:
        """The digests of all the streams' files, in an order that does not depend on the files' names."""
        return sorted(digest for stream in self.streams for digest in stream.parts)

    @property
    def training_samples(self) -> int:
        """The number of different training samples in the streams that the last phase draws on."""
        phase = self.phases[-1]
        drawn = (stream for stream, weight in zip(self.streams, phase.units, strict=False) if weight)
        return sum(stream.num_windows("train", phase.seq_len) for stream in drawn)

    def locate(self, split: Split, number: int) -> Window:
        """Find the tokens of a split's sample with this number."""
        if split == "train":
            return self._locate_training(number)
        return self._locate_held_out(split, number)

    def _locate_training(self, number: int) -> Window:
        """Find a training sample: its phase's blend chooses the stream, whose position then gives the window."""
        phase = next((phase for phase in reversed(self.phases) if phase.first_sample <= number), None)
        if phase is None or not any(phase.units):
            raise InputError(f"Sample {number:,} was synthetic, or of data that is gone.")
        stream_number, taken = phase.blend.locate(number - phase.first_sample)
        stream = self.streams[stream_number]
        position = stream.advance(phase.positions[stream_number], taken, phase.seed)
        return Window(stream=stream_number, start=stream.training_window(position), seq_len=phase.seq_len)

    def _locate_held_out(self, split: Split, number: int) -> Window:
        """Find a held-out sample: the draw's blend chooses the stream, whose windows are taken in a shuffled order."""
        draw = self.held_out[split]
        place_in_draw, taken = draw.blend.locate(number)
        stream_number = draw.streams[place_in_draw]
        stream = self.streams[stream_number]
        num_windows = stream.num_windows(split, draw.seq_len)
        epoch, index = divmod(taken, num_windows)
        index = permute(index, num_windows, derive_key(draw.seed, split, place_in_draw, epoch))
        start = stream.held_out_window(split, index, draw.seq_len)
        return Window(stream=stream_number, start=start, seq_len=draw.seq_len)

    def positions_at(self, number: int) -> list[Position]:
        """Return where each stream stands at a training sample. Streams that had not yet joined are not listed."""
        earlier_phases = [phase for phase in self.phases if phase.first_sample < number]
        if not earlier_phases:
            return []
        phase = earlier_phases[-1]
        counts = phase.blend.counts(number - phase.first_sample)
        positions = []
        for stream, position, count in zip(self.streams, phase.positions, counts, strict=False):
            if count:
                position = stream.advance(position, count, phase.seed)
            positions.append(position)
        return positions

    def continued_from(self, like: Phase, first_sample: int, earlier: Sequence[Phase] | None = None) -> Self:
        """Return an order that has the mix, sequence length and seed of `like` from `first_sample` on.

        Each stream goes on from where it then stands. `earlier` replaces this order's phases as the history so far.
        """
        history = self.phases if earlier is None else earlier
        past_phases = [phase for phase in history if phase.first_sample < first_sample]
        past = self.model_copy(update={"phases": past_phases})
        if past_phases and past_phases[-1].reads_like(like):
            return past

        reached = past.positions_at(first_sample)
        positions = []
        for number, stream in enumerate(self.streams):
            if number < len(reached):
                positions.append(stream.with_seq_len(reached[number], like.seq_len))
            else:
                positions.append(stream.first_position(like.seq_len, like.seed))
        phase = Phase(
            first_sample=first_sample, seq_len=like.seq_len, seed=like.seed, units=like.units, positions=positions
        )
        return self.model_copy(update={"phases": [*past_phases, phase]})
