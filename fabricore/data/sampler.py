"""Which samples of a map-style dataset a rank gets, step by step."""

import copy
import itertools
import random
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import data

from fabricore._utils.rng import GENERATOR_TYPES, generator_state, set_generator_state
from fabricore._utils.tree import Stateful

# These draw from the global generators only when an epoch starts, and carry nothing over from one to the next.
_PREDICTABLE = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    list,
    tuple,
    range,
)


@dataclass(frozen=True)
class DataShard:
    """How the data is divided. Ranks that split one model have the same `index`, and must get the same batches."""

    count: int = 1
    index: int = 0
    has_model_parallel_peers: bool = False


class Step(NamedTuple):
    """Where one rank's batch lies in the loader's order."""

    share: int
    # `None` if the loader does not do the batching.
    rows: int | None
    # How many rows at the start are not padding. `None` for all.
    real: int | None
    # Whether the shares took samples in turns, as opposed to whole batches.
    interleaved: bool


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _iterates_like(sampler: Any, kind: type) -> bool:
    return isinstance(sampler, kind) and type(sampler).__iter__ is kind.__iter__  # type: ignore[attr-defined]


class ShardedSampler:
    """A loader's sampler and batching, divided by `sharing` unless `divide` is false or the sampler does that itself.

    `shuffle_seed` is for the `DistributedSampler` that takes the place of the loader's default sampler.
    """

    def __init__(self, loader: data.DataLoader[Any], sharing: DataShard, divide: bool, shuffle_seed: int = 0) -> None:
        batches: Any = loader.batch_sampler
        self.is_batched = batches is not None
        # With a size, the sampler gives samples to batch here. Without, each thing that it gives is one step.
        self.batch_size: int | None = None
        self._drop_last = False
        self.sampler: Any = loader.sampler if batches is None else batches
        if _iterates_like(batches, data.BatchSampler):
            self.sampler, self.batch_size, self._drop_last = batches.sampler, batches.batch_size, batches.drop_last
        self._loader_generator = loader.generator
        self._sharing = sharing
        self.is_replaced = divide and self._is_default(loader.dataset)
        if self.is_replaced:
            shuffle = isinstance(self.sampler, data.RandomSampler)
            self.sampler = data.DistributedSampler(loader.dataset, sharing.count, sharing.index, shuffle, shuffle_seed)
        divides_itself = any(isinstance(part, data.DistributedSampler) for part in self._parts())
        self.is_dealt = divide and not divides_itself
        self.is_divided = divide or divides_itself
        # Such a sampler repeats samples to even out the shares, and only torch's own is known to put them last.
        self.hides_padding = any(
            isinstance(part, data.DistributedSampler)
            and not (part is self.sampler and _iterates_like(part, data.DistributedSampler))
            and getattr(part, "total_size", 0) > len(getattr(part, "dataset", ()))
            for part in self._parts()
        )
        self.is_predictable = type(self.sampler) in _PREDICTABLE

    def _is_default(self, dataset: Any) -> bool:
        sampler = self.sampler
        if type(sampler) not in (data.SequentialSampler, data.RandomSampler) or getattr(sampler, "replacement", False):
            return False
        return isinstance(dataset, Sized) and len(sampler) == len(sampler.data_source) == len(dataset)

    def _parts(self) -> list[Any]:
        """The sampler, and those that it is built on."""
        parts = [self.sampler]
        for part in parts:
            inner = (getattr(part, name, None) for name in ("sampler", "batch_sampler"))
            parts += [sampler for sampler in inner if sampler is not None and all(sampler is not p for p in parts)]
        return parts

    def __len__(self) -> int:
        count = ceil_div(len(self.sampler), self._sharing.count if self.is_dealt else 1)
        size = self.batch_size or 1
        return count // size if self._drop_last else ceil_div(count, size)

    def set_epoch(self, epoch: int) -> None:
        for part in self._parts():
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)

    def _generators(self) -> dict[str, Any]:
        found = {
            f"{depth}.{name}": value
            for depth, part in enumerate(self._parts())
            for name, value in getattr(part, "__dict__", {}).items()
        }
        return {
            name: value
            for name, value in {**found, "loader": self._loader_generator}.items()
            if isinstance(value, GENERATOR_TYPES)
            and not isinstance(value, random.SystemRandom)
            and value is not torch.default_generator
        }

    def generator_states(self) -> dict[str, Any]:
        return {name: generator_state(generator) for name, generator in self._generators().items()}

    def set_generator_states(self, states: Mapping[str, Any]) -> None:
        for name, generator in self._generators().items():
            if name in states:
                set_generator_state(generator, states[name])

    def snapshot(self) -> dict[str, Any]:
        """What the next epoch's order depends on, apart from its number and the global generators."""
        stateful = {depth: part for depth, part in enumerate(self._parts()) if isinstance(part, Stateful)}
        return {
            "generators": self.generator_states(),
            "samplers": {depth: copy.deepcopy(part.state_dict()) for depth, part in stateful.items()},
            "shuffle_seed": self.sampler.seed if self.is_replaced else None,
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self.set_generator_states(snapshot["generators"])
        for depth, part in enumerate(self._parts()):
            if depth in snapshot["samplers"] and isinstance(part, Stateful):
                part.load_state_dict(copy.deepcopy(snapshot["samplers"][depth]))
        if self.is_replaced and snapshot["shuffle_seed"] is not None:
            self.sampler.seed = snapshot["shuffle_seed"]

    def steps(self) -> Iterator[tuple[Any, Step]]:
        """One epoch of this rank's indices: a list for each step, or one index if the loader does no batching."""
        for items, real, share in self._dealt() if self.is_dealt else self._own():
            if self.batch_size is None:
                yield items[0], Step(share, len(items[0]) if self.is_batched else None, None if real else 0, False)
            elif len(items) == self.batch_size or not self._drop_last:
                yield items, Step(share, len(items), real, self.is_divided)

    def _own(self) -> Iterator[tuple[list[Any], int, int]]:
        sampler, share, left = self.sampler, self._sharing.index, None
        if _iterates_like(sampler, data.DistributedSampler):
            share, left = sampler.rank, len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        for items in self._chunks(1):
            real = len(items)
            if left is not None:
                real, left = min(real, left), max(left - real, 0)
            yield items, real, share

    def _dealt(self) -> Iterator[tuple[list[Any], int, int]]:
        """As `DistributedSampler` deals and pads, but lazily, so that a sampler may be endless or have no length."""
        count, index = self._sharing.count, self._sharing.index
        padding: list[Any] = []
        for items in self._chunks(count):
            padding = padding or items[:count]
            padded = items + list(itertools.islice(itertools.cycle(padding), -len(items) % count))
            yield padded[index::count], len(items[index::count]), index

    def _chunks(self, shares: int) -> Iterator[list[Any]]:
        """What one step of so many shares takes from the sampler."""
        # Batches are copied, since some batch samplers fill the same list again.
        items = map(list, self.sampler) if self.is_batched and self.batch_size is None else iter(self.sampler)
        while chunk := list(itertools.islice(items, (self.batch_size or 1) * shares)):
            yield chunk
