"""A run's data order: from any sample's number to its stream and its place there. A checkpoint stores it whole."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

from pydantic import BaseModel

from shardsmith.data.shuffling import Blend, derive_key, permute
from shardsmith.data.source import Source
from shardsmith.data.streams import Position, Split, Stream
from shardsmith.errors import InputError


class Window(NamedTuple):
    stream: int
    start: int
    seq_len: int


class Phase(BaseModel):
    """A stretch of samples with one mix, one length and one seed."""

    first_sample: int
    seq_len: int
    seed: int
    units: list[int]  # each stream's weight; those that joined later have none
    positions: list[Position] = []  # of each stream, at `first_sample`

    @cached_property
    def blend(self) -> Blend:
        return Blend(self.units)


class Draw(BaseModel):
    """A fixed set of held-out samples."""

    size: int = 0
    seq_len: int = 1
    seed: int = 0
    streams: list[int] = []
    units: list[int] = []  # of each of those

    @cached_property
    def blend(self) -> Blend:
        return Blend(self.units)


class DataOrder(BaseModel):
    mix: str = "synthetic"  # the `mix_digest` that the last phase is for
    sources: list[Source] = []
    streams: list[Stream] = []  # all that the run has ever had
    phases: list[Phase] = []
    held_out: dict[Split, Draw] = {}
    further: dict[str, list[str]] = {}  # the digests of the files of each set of `data.validation_paths`

    @property
    def digests(self) -> list[str]:
        """Those of all its streams' files, in an order that does not depend on the files' names."""
        return sorted(digest for stream in self.streams for digest in stream.parts)

    @property
    def training_samples(self) -> int:
        """The different ones of the streams that the last phase draws on."""
        last = self.phases[-1]
        drawn = (stream for stream, weight in zip(self.streams, last.units, strict=False) if weight)
        return sum(stream.num_windows("train", last.seq_len) for stream in drawn)

    def locate(self, split: Split, number: int) -> Window:
        if split == "train":
            phase = next((phase for phase in reversed(self.phases) if phase.first_sample <= number), None)
            if phase is None or not any(phase.units):
                raise InputError(f"Sample {number:,} was synthetic, or of data that is gone.")
            which, taken = phase.blend.locate(number - phase.first_sample)
            stream = self.streams[which]
            return Window(which, stream.window(stream.after(phase.positions[which], taken, phase.seed)), phase.seq_len)
        draw = self.held_out[split]
        place, taken = draw.blend.locate(number)
        stream = self.streams[which := draw.streams[place]]
        epoch, index = divmod(taken, size := stream.num_windows(split, draw.seq_len))
        index = permute(index, size, derive_key(draw.seed, split, place, epoch))
        return Window(which, stream.held_out_window(split, index, draw.seq_len), draw.seq_len)

    def positions_at(self, number: int) -> list[Position]:
        """Of the streams that the run had before this sample."""
        if not (earlier := [phase for phase in self.phases if phase.first_sample < number]):
            return []
        last = earlier[-1]
        moves = zip(self.streams, last.positions, last.blend.counts(number - last.first_sample), strict=False)
        return [stream.after(at, count, last.seed) if count else at for stream, at, count in moves]

    def going_on(self, like: Phase, first_sample: int, earlier: Sequence[Phase] | None = None) -> Self:
        """With that phase's mix, length and seed from this sample on. Each stream goes on from where it then stands."""
        kept = [phase for phase in (self.phases if earlier is None else earlier) if phase.first_sample < first_sample]
        order = self.model_copy(update={"phases": kept})
        if kept and (kept[-1].units, kept[-1].seq_len, kept[-1].seed) == (like.units, like.seq_len, like.seed):
            return order
        reached = order.positions_at(first_sample)
        positions = [stream.recut(at, like.seq_len) for stream, at in zip(self.streams, reached, strict=False)]
        positions += [stream.beginning(like.seq_len, like.seed) for stream in self.streams[len(reached) :]]
        phase = Phase(**like.model_dump() | {"first_sample": first_sample, "positions": positions})
        return self.model_copy(update={"phases": [*kept, phase]})
