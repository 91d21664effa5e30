"""Arithmetic on ranges along the split axis. Positions count from the start of the whole image."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

Bounds = tuple[range, ...]


def bounds_of(lengths: Iterable[int]) -> Bounds:
    return tuple(range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0)))


def divide(length: int, parts: int) -> Bounds:
    """Strips that differ in length by at most one, the longer first."""
    return bounds_of(length // parts + (part < length % parts) for part in range(parts))


def overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


class Window(NamedTuple):
    """How a layer slides along one axis. `padding` is that before the image."""

    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def reads(self, outputs: range) -> range:
        """From the first to the last input under these outputs' windows. It may reach into the padding."""
        start = outputs.start * self.stride - self.padding
        return range(start, start + (len(outputs) - 1) * self.stride + self.extent if outputs else start)

    def readers(self, inputs: range) -> range:
        """The outputs whose windows overlap these inputs, as if outputs went on for ever both ways."""
        first = (inputs.start + self.padding - self.extent) // self.stride + 1
        return range(first, (inputs.stop - 1 + self.padding) // self.stride + 1 if inputs else first)


class Run(NamedTuple):
    """`length` positions from `source` in the strip of `owner` go to `target`. Padding has no owner."""

    owner: int | None
    source: int
    target: int
    length: int


def locate(wanted: Sequence[range], bounds: Bounds) -> list[Run]:
    """Who holds the wanted ranges, which are laid end to end."""
    runs, target = [], 0
    for span in wanted:
        before, after = range(min(span.start, 0), 0), range(bounds[-1].stop, max(span.stop, bounds[-1].stop))
        for owner, held in [(None, before), *enumerate(bounds), (None, after)]:
            if part := overlap(span, held):
                runs.append(Run(owner, part.start - held.start, target, len(part)))
                target += len(part)
    return runs


def with_padding(span: range, length: int, mode: str) -> tuple[range, ...]:
    """The ranges that stand for `span` in an image that is extended by `mode`."""
    inside = overlap(span, range(length))
    if mode == "constant" or inside == span:
        return (span,)

    def source(position: int) -> int:
        if mode == "circular":
            return position % length
        if mode == "replicate" or length == 1:
            return min(max(position, 0), length - 1)
        return length - 1 - abs(position % (2 * length - 2) - (length - 1))

    ranges: list[range] = []
    before, after = range(span.start, min(span.stop, 0)), range(max(span.start, length), span.stop)
    for side in (
        [range(p, p + 1) for p in map(source, before)],
        [inside],
        [range(p, p + 1) for p in map(source, after)],
    ):
        for part in filter(None, side):
            if ranges and ranges[-1].stop == part.start:
                part = range(ranges.pop().start, part.stop)
            ranges.append(part)
    return tuple(ranges)
