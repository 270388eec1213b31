"""A run's data order, which maps any sample's number to a stream and a place in it. A checkpoint stores it whole.

`data/__init__.py` defines the terms, such as entry, source, part, stream, digest and dropped.

To find a training sample, take the last `Phase` that begins at or before its number. That phase's `Blend` says which
stream gives the sample, and how many that stream has given in the phase so far. The stream advances by so many from its
`Position` at the phase's beginning, and that gives the `Window`.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, model_validator

from shardsmith.data.conversation_streams import ConversationStream, PackedPosition, SourceBounds
from shardsmith.data.shuffling import Blend, derive_key, permute
from shardsmith.data.source import Source
from shardsmith.data.streams import Position, Split, Stream
from shardsmith.errors import InputError

AnyStream = Stream | ConversationStream
AnyPosition = Any  # a `Position` or a `PackedPosition`: whichever its own stream makes and takes


def reading_from(streams: Sequence[AnyStream], source_bounds: SourceBounds) -> list[AnyStream]:
    """Let those of the streams that have conversations find them in these sources."""
    return [
        stream.reading_from(source_bounds) if isinstance(stream, ConversationStream) else stream for stream in streams
    ]


def require_tokens(stream: AnyStream, number: int) -> None:
    """Refuse to read the sample with this number if its stream's files are gone."""
    if not stream.extents:
        raise InputError(f"Sample {number:,} came from {stream.label}, whose tokens are no longer there.")


class Window(NamedTuple):
    """The place of a sample's `seq_len + 1` tokens."""

    stream: int  # an index into the order's streams
    start: int  # in tokens, within that stream
    seq_len: int
    conversations: tuple[tuple[int, int], ...] = ()  # in a stream of those: where each of the sample's starts and ends

    @classmethod
    def packed(cls, stream: int, ranges: Iterable[tuple[int, int]], seq_len: int) -> Self:
        """Make the window of a sample whose conversations lie in these ranges."""
        conversations = tuple(ranges)
        return cls(stream=stream, start=conversations[0][0], seq_len=seq_len, conversations=conversations)


class Phase(BaseModel):
    """A stretch of training samples with one mix, one sequence length and one seed.

    A run begins with one phase, and gets another whenever a stage or a resume changes one of the three.
    """

    first_sample: int  # counted over the whole run, from 0
    seq_len: int
    seed: int
    units: list[int]  # each stream's weight. Streams that joined the run later are not listed
    positions: list[Position | PackedPosition] = []  # where each stream stands at `first_sample`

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
    streams: list[AnyStream] = []  # all that the run has ever had
    phases: list[Phase] = []  # by their first samples
    held_out: dict[Split, Draw] = {}  # the validation set and the test set
    further: dict[str, list[str]] = {}  # the digests of the files of each set of `data.validation_paths`

    @model_validator(mode="after")
    def _connect_streams(self) -> Self:
        self.streams = reading_from(self.streams, SourceBounds(self.sources))
        return self

    def has_conversations(self, split: Split) -> bool:
        """Say whether a held-out set, or for training the last phase, draws on a stream of conversations."""
        if split == "train":
            drawn = [number for number, weight in enumerate(self.phases[-1].units) if weight]
        else:
            drawn = self.held_out[split].streams
        return any(isinstance(self.streams[number], ConversationStream) for number in drawn)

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
        start: AnyPosition = phase.positions[stream_number]
        position: AnyPosition = stream.advance(start, taken, phase.seed)
        if isinstance(stream, ConversationStream):
            require_tokens(stream, number)
            return Window.packed(stream_number, stream.training_ranges(position), phase.seq_len)
        return Window(stream=stream_number, start=stream.training_window(position), seq_len=phase.seq_len)

    def _locate_held_out(self, split: Split, number: int) -> Window:
        """Find a held-out sample: the draw's blend chooses the stream, whose windows are taken in a shuffled order."""
        draw = self.held_out[split]
        place_in_draw, taken = draw.blend.locate(number)
        stream_number = draw.streams[place_in_draw]
        stream = self.streams[stream_number]
        if isinstance(stream, ConversationStream):
            require_tokens(stream, number)
        num_windows = stream.num_windows(split, draw.seq_len)
        epoch, index = divmod(taken, num_windows)
        index = permute(index, num_windows, derive_key(draw.seed, split, place_in_draw, epoch))
        if isinstance(stream, ConversationStream):
            return Window.packed(stream_number, stream.held_out_ranges(split, index, draw.seq_len), draw.seq_len)
        start = stream.held_out_window(split, index, draw.seq_len)
        return Window(stream=stream_number, start=start, seq_len=draw.seq_len)

    def positions_at(self, number: int) -> list[AnyPosition]:
        """Return where each stream stands at a training sample. Streams that had not yet joined are not listed."""
        earlier_phases = [phase for phase in self.phases if phase.first_sample < number]
        if not earlier_phases:
            return []
        phase = earlier_phases[-1]
        counts = phase.blend.counts(number - phase.first_sample)
        starts: list[AnyPosition] = phase.positions
        positions = []
        for stream, position, count in zip(self.streams, starts, counts, strict=False):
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
