"""Telling streams that give each rank other samples from one that gives all ranks the same, in different orders.

Set-up sees only how they begin, and two orders of a large stream begin with different samples. So the comparison goes
on during the first epoch. Of the checksums of its samples each rank keeps the smallest, so ranks that read the same
samples keep the same ones, however many there are.
"""

import collections
from collections.abc import Collection, Hashable
from typing import Any

from fabricore.data.checksums import checksum
from fabricore.errors import UsageError

_KEPT = 2048
_STRIDE = 8  # After the first `_KEPT` samples, so many go by for each that is looked at.
_MOST_SHARED = 64  # Of those that are kept. The files of two ranks may well have a few samples in common.


def overlap(first: Collection[Hashable], other: Collection[Hashable], allowed: int) -> bool:
    """Whether two shards have more samples in common than `allowed`, and than equal samples in the data explain."""
    twins = len(first) - len(set(first)) + len(other) - len(set(other))
    return len(set(first) & set(other)) > allowed + 4 * twins


def same_samples_error(dataset: Any) -> UsageError:
    return UsageError(
        f"This loader's {type(dataset).__name__} gives the ranks the same samples in different orders, so it can be "
        "neither divided nor left as it is. Give its shuffling the same seed on all ranks. If each rank is meant to "
        "have its own, pass use_distributed_sampler=False to `setup_dataloaders`."
    )


def checksums_of_some(samples: list[Any], behind: int) -> tuple[int, ...]:
    """`behind` samples have come before these."""
    return tuple(map(checksum, samples if behind < _KEPT else samples[-behind % _STRIDE :: _STRIDE]))


class SeenSamples:
    """What one loop has delivered. The last step of each worker is left out, since a stream may pad that."""

    def __init__(self, workers: int) -> None:
        self._last_steps = collections.deque[tuple[int, ...]]([()] * max(workers, 1))
        self._checksums: list[int] = []

    def add(self, checksums: tuple[int, ...]) -> None:
        self._last_steps.append(checksums)
        self._checksums += self._last_steps.popleft()
        if len(self._checksums) > 2 * _KEPT:
            self._checksums = self.smallest()

    def smallest(self) -> list[int]:
        return sorted(self._checksums)[:_KEPT]

    def overlaps(self, theirs: list[int]) -> bool:
        return overlap(self.smallest(), theirs, min(_MOST_SHARED, len(theirs) // 2 + 2))
