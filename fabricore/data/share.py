"""A rank's share of an epoch's order, step by step.

A step takes `shards * batch_size` samples of the order, and deals them out in turns. Where the order consists of whole
batches, a step takes one for each shard. No rank talks to another for this: all read the same order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class DataShard:
    """Ranks that split one model have the same `index`, and must get the same batches."""

    count: int = 1
    index: int = 0
    has_model_parallel_peers: bool = False


class Step(NamedTuple):
    """What is known of the batch that a rank gets."""

    # `None` if the size of the batch is not known.
    rows: int | None = None
    # If the step has too few samples for all shards: how many get one. The others get a filler, which repeats one.
    real_shards: int | None = None
    # A checksum that tells this batch from the epoch's others.
    mark: int = 0
    # A checksum of the order up to here, which is the same on all ranks that divide it.
    order: int = 0
    # The checksums of some of its samples, if the ranks compare those.
    samples: tuple[int, ...] = ()
    # If a stream has padded this batch itself: how many of its first rows are no padding.
    real_rows: int | None = None


@dataclass(frozen=True)
class Share:
    """How one shard takes its batches from an order."""

    count: int
    index: int
    # `None` if each item of the order is a batch.
    batch_size: int | None
    drop_last: bool = False
    # Whether those batches are lists of indices, which may be split.
    can_split: bool = False
    # Whether a step may be left short for the sake of the last one.
    can_shorten: bool = True

    @property
    def step_size(self) -> int:
        return self.count * (self.batch_size or 1)

    def count_steps(self, items: int) -> int:
        return items // self.step_size if self.drop_last else -(-items // self.step_size)

    def next_step_size(self, peek: Callable[[int], list[Any]]) -> int:
        """How many of the order's next items the next step takes. `peek(n)` returns n of them, or all that are left."""
        size = self.step_size
        if self.count == 1 or self.drop_last or not self.can_shorten or not (self.can_split or size > self.count):
            left = len(peek(size))
            return 0 if self.drop_last and left < size else left
        items = peek(size + self.count)
        if len(items) in (size, size + self.count) or len(items) < size:
            return min(len(items), size)
        # Fewer items than shards would be left for the last step, so this one may have to leave it some of its own.
        if self.batch_size is not None:
            # Half, because some layers refuse a batch of one.
            return len(items) - self.batch_size // 2 * self.count
        cuts = range(size, len(items) - size - 1, -1)
        return next((cut for cut in cuts if min(_rows(items[:cut]), _rows(items[cut:])) >= self.count), size)

    def deal(self, items: list[Any]) -> tuple[list[Any], int | None]:
        """This shard's items of a step, and the step's `real_shards`."""
        if self.count == 1:
            return items, None
        if self.can_split:
            items = _split(items, self.count)
        if len(items) >= self.count:
            return items[self.index :: self.count], None
        return [items[self.index % len(items)]], len(items)


def _rows(batches: list[Any]) -> int:
    return sum(map(len, batches))


def _split(batches: list[Any], count: int) -> list[Any]:
    """Halve the largest batch until there are `count`, or none is left to halve."""
    batches = list(batches)
    while len(batches) < count and (size := max(map(len, batches))) > 1:
        place = next(place for place, batch in enumerate(batches) if len(batch) == size)
        indices, half = list(batches[place]), (size + 1) // 2
        batches[place : place + 1] = indices[:half], indices[half:]
    return batches
