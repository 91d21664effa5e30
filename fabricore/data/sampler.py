"""Which samples of a map-style dataset a rank gets, step by step."""

import contextlib
import copy
import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.utils import data

from fabricore._utils.rng import GENERATOR_TYPES, generator_state, set_generator_state
from fabricore._utils.tree import Stateful
from fabricore.data import libraries

# How a loader's samples are divided among the ranks.
# - "whole": not at all.
# - "default": by a `DistributedSampler` in place of the loader's default sampler.
# - "strided": each rank takes every n-th item of the user's sampler, which must give all ranks the same order.
# - "own": by the user's sampler.
Division = Literal["whole", "default", "strided", "own"]

# What samplers that divide by rank call the number of ranks and the rank, less any leading underscores.
_COUNT_NAMES = ("num_replicas", "world_size", "num_processes", "num_shards", "num_ranks", "data_parallel_size")
_INDEX_NAMES = ("rank", "global_rank", "process_index", "shard_id", "shard_index", "data_parallel_rank")


@dataclass(frozen=True)
class DataShard:
    """How the data is divided. Ranks that split one model have the same `index`, and must get the same batches."""

    count: int = 1
    index: int = 0
    has_model_parallel_peers: bool = False


class Step(NamedTuple):
    """Where one rank's batch lies in the loader's order."""

    shard: int
    # `None` if the size of the batch is not known.
    rows: int | None = None
    # How many rows at the start are not padding. `None` for all.
    real: int | None = None
    # Whether the shards took samples in turns, as opposed to whole batches.
    interleaved: bool = False


class DefaultSampler(data.DistributedSampler[int]):
    """Takes the place of a loader's default sampler, and like that follows the length of the dataset."""

    set_epoch_calls = 0

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.set_epoch_calls += 1

    def __len__(self) -> int:
        self.num_samples = ceil_div(len(self.dataset), self.num_replicas)  # type: ignore[arg-type]
        self.total_size = self.num_samples * self.num_replicas
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        len(self)
        return super().__iter__()


# These draw from torch's generator only when an epoch starts, and carry nothing over from one to the next.
_PREDICTABLE = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    DefaultSampler,
    list,
    tuple,
    range,
)


_LIST_ITERATORS = (type(iter([0])), type(iter((0,))), type(iter(range(0))))


class _Iterable:
    def __init__(self, make_iterator: Callable[[], Iterator[Any]]) -> None:
        self._make_iterator = make_iterator

    def __iter__(self) -> Iterator[Any]:
        return self._make_iterator()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _iterates_like(sampler: Any, kind: type) -> bool:
    return isinstance(sampler, kind) and type(sampler).__iter__ is kind.__iter__  # type: ignore[attr-defined]


def _pads_at_the_end(sampler: Any) -> bool:
    return (
        type(sampler) is DefaultSampler
        or _iterates_like(sampler, data.DistributedSampler)
        or type(sampler).__qualname__ == "StatefulDistributedSampler"
    )


def _number_called(sampler: Any, names: tuple[str, ...]) -> int | None:
    attributes = getattr(sampler, "__dict__", {}).items()
    return next((value for name, value in attributes if name.lstrip("_") in names and type(value) is int), None)


def parts_of(sampler: Any) -> list[Any]:
    """The sampler, and those that it is built on."""
    parts = [sampler]
    for part in parts:
        inner = (getattr(part, name, None) for name in ("sampler", "batch_sampler"))
        parts += [sampler for sampler in inner if sampler is not None and all(sampler is not p for p in parts)]
    return parts


class ShardedSampler:
    """This rank's steps through a loader's sampler and batching, which are read from the loader at each `refresh`."""

    def __init__(self, loader: data.DataLoader[Any], shard: DataShard) -> None:
        self._loader, self._shard = loader, shard
        self.division: Division = "whole"
        self._substitute: Any = None
        self.refresh()

    def refresh(self) -> None:
        """Programs change a batch sampler's size between epochs."""
        batches: Any = self._loader.batch_sampler
        self.is_batched = batches is not None
        self.index_sampler: Any = batches if self.is_batched else self._loader.sampler
        # With a size, `sampler` gives samples to batch here. Without, each thing that it gives is one step.
        self.sampler: Any = self.index_sampler
        self.batch_size: int | None = None
        self._drop_last = False
        is_torchdatas = type(batches).__name__ == "BatchSampler" and libraries.is_a(
            batches, "torchdata", "BatchSampler"
        )
        if is_torchdatas or _iterates_like(batches, data.BatchSampler):
            self.sampler, self.batch_size, self._drop_last = batches.sampler, batches.batch_size, batches.drop_last
        if self._substitute is not None:
            self.sampler = self._substitute
        self.is_predictable = type(self.sampler) in _PREDICTABLE
        # Whether the sampler, once it has given an index, is known to draw no more random numbers in that pass.
        self.has_drawn_all = self.is_predictable

    # Choosing the division

    @property
    def is_default(self) -> bool:
        sampler, dataset = self.sampler, self._loader.dataset
        if type(sampler) not in (data.SequentialSampler, data.RandomSampler) or getattr(sampler, "replacement", False):
            return False
        return isinstance(dataset, Sized) and len(sampler) == len(sampler.data_source) == len(dataset)

    @property
    def has_distributed_sampler(self) -> bool:
        return any(isinstance(part, data.DistributedSampler) for part in parts_of(self.sampler))

    @property
    def names_this_shard(self) -> bool:
        """Whether the sampler holds this rank's place among the shards, as those of timm and detectron2 do."""
        places = [(_number_called(p, _COUNT_NAMES), _number_called(p, _INDEX_NAMES)) for p in parts_of(self.sampler)]
        return self._shard.count > 1 and (self._shard.count, self._shard.index) in places

    def replace_default(self, seed: int) -> None:
        shuffle = isinstance(self.sampler, data.RandomSampler)
        self.division = "default"
        self.substitute(DefaultSampler(self._loader.dataset, self._shard.count, self._shard.index, shuffle, seed))

    def substitute(self, sampler: Any) -> None:
        self._substitute = sampler
        self.refresh()

    @property
    def is_changed(self) -> bool:
        """Whether this rank's steps are other than those of the plain loader."""
        return self.division in ("default", "strided")

    @property
    def hides_padding(self) -> bool:
        """Samplers repeat samples to even out the shards, and only torch's are known to put them last."""
        return self.division == "own" and any(
            not (part is self.sampler and _pads_at_the_end(part))
            and getattr(part, "total_size", 0) > len(getattr(part, "dataset", self._loader.dataset))  # type: ignore[arg-type]
            for part in parts_of(self.sampler)
            if hasattr(part, "total_size")
        )

    # State

    def _generators(self, sampler: Any) -> dict[str, Any]:
        found = {
            f"{depth}.{name}": value
            for depth, part in enumerate(parts_of(sampler))
            for name, value in getattr(part, "__dict__", {}).items()
        }
        if sampler is self.sampler:
            found["loader"] = self._loader.generator
        return {
            name: value
            for name, value in found.items()
            if isinstance(value, GENERATOR_TYPES)
            and not isinstance(value, random.SystemRandom)
            and value is not torch.default_generator
        }

    def generator_states(self) -> dict[str, Any]:
        return {name: generator_state(generator) for name, generator in self._generators(self.sampler).items()}

    def set_generator_states(self, states: Mapping[str, Any], sampler: Any) -> None:
        for name, generator in self._generators(sampler).items():
            if name in states:
                set_generator_state(generator, states[name])

    def snapshot(self) -> dict[str, Any]:
        """What the next epoch's order depends on, apart from its number and the global generators."""
        stateful = {depth: part for depth, part in enumerate(parts_of(self.sampler)) if isinstance(part, Stateful)}
        return {
            "generators": self.generator_states(),
            "samplers": {depth: copy.deepcopy(part.state_dict()) for depth, part in stateful.items()},
            "shuffle_seed": self.sampler.seed if self.division == "default" else None,
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self.set_generator_states(snapshot["generators"], self.sampler)
        for depth, part in enumerate(parts_of(self.sampler)):
            if depth in snapshot["samplers"] and isinstance(part, Stateful):
                part.load_state_dict(copy.deepcopy(snapshot["samplers"][depth]))
        if self.division == "default" and snapshot["shuffle_seed"] is not None:
            self.sampler.seed = snapshot["shuffle_seed"]

    # Steps

    def __len__(self) -> int:
        if not self.is_changed:
            return len(self.index_sampler)
        count, size = self.count_items(), self.batch_size or 1
        return count // size if self._drop_last else ceil_div(count, size)

    def count_items(self) -> int:
        """How many of the sampler's items this rank gets."""
        return ceil_div(len(self.sampler), self._shard.count if self.division == "strided" else 1)

    def items(self) -> Iterator[Any]:
        """This rank's items of the sampler, for a loader that does its own batching."""
        if self.division == "strided":
            return (item for items, _ in self._strided(1) for item in items)
        return itertools.chain(_Iterable(self._iter_sampler))

    @property
    def draws_in_iter(self) -> bool:
        """Whether `iter` of the plain loader's sampler may draw numbers, before the first index is asked for."""
        is_lazy = inspect.isgeneratorfunction(getattr(type(self.index_sampler), "__iter__", None))
        return self.division == "whole" and not is_lazy and type(self.index_sampler) not in _PREDICTABLE

    def steps(self, begun: Iterator[Any] | None = None) -> Iterator[tuple[Any, Step]]:
        """One epoch of this rank's indices: a list for each step, or one index if the loader does no batching.

        `begun` is an iterator of `index_sampler` to go through, if the caller has made one.
        """
        if begun is not None:
            self.has_drawn_all = type(begun) in _LIST_ITERATORS
            return self._unchanged_steps(_remaining(begun))
        if self.division == "strided":
            return self._strided_steps()
        batches = self.index_sampler
        if type(batches) is data.BatchSampler and not self.is_predictable:
            batches = data.BatchSampler(_Iterable(self._iter_sampler), batches.batch_size, batches.drop_last)
        elif self._substitute is not None:
            batches = (
                self.sampler
                if self.batch_size is None
                else data.BatchSampler(self.sampler, self.batch_size, self._drop_last)
            )
        return self._unchanged_steps(batches)

    def _iter_sampler(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.sampler)
        self.has_drawn_all = type(iterator) in _LIST_ITERATORS
        return iterator

    def step_at(self, number: int) -> Step:
        """The step with this number from 0, for a loader whose indices cannot be watched."""
        shard, left = self._real_items()
        size = self.batch_size or 1
        real = None if left is None or left >= (number + 1) * size else max(left - number * size, 0)
        return Step(shard, None, real, self.batch_size is not None and self.division != "whole")

    def _real_items(self) -> tuple[int, int | None]:
        """The shard, and how many of its items come before the padding, if there is any that is known."""
        sampler, shard = self.sampler, self._shard
        if _pads_at_the_end(sampler):
            return sampler.rank, len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        if self.division == "strided" and isinstance(sampler, Sized):
            return shard.index, len(range(shard.index, len(sampler), shard.count))
        return shard.index, None

    def _unchanged_steps(self, batches: Any) -> Iterator[tuple[Any, Step]]:
        shard, left = self._real_items()
        counts_samples = self.batch_size is not None
        step = Step(shard, self.batch_size, None, counts_samples and self.division != "whole")
        for index in batches:
            if self.is_batched and not counts_samples:
                index = _own_copy(index)
            if self.is_batched and len(index) != step.rows:
                step = step._replace(rows=len(index))
            if left is not None:
                taken = len(index) if counts_samples else 1
                if left < taken:
                    step = step._replace(real=max(left, 0))
                left -= taken
            yield index, step

    def _strided_steps(self) -> Iterator[tuple[Any, Step]]:
        shard = self._shard.index
        for items, real in self._strided(self.batch_size or 1):
            if self.batch_size is None:
                yield items[0], Step(shard, len(items[0]) if self.is_batched else None, None if real else 0)
            elif len(items) == self.batch_size or not self._drop_last:
                yield items, Step(shard, len(items), real, True)

    def _strided(self, size: int) -> Iterator[tuple[list[Any], int]]:
        """Up to `size` items at a time, and how many of them are not padding.

        This divides and pads as `DistributedSampler` does, but lazily, so that a sampler may be endless.
        """
        count, index = self._shard.count, self._shard.index
        source = _Iterable(self._iter_sampler)
        items = map(_own_copy, source) if self.is_batched and self.batch_size is None else itertools.chain(source)
        padding: list[Any] = []
        while chunk := list(itertools.islice(items, size * count)):
            padding = padding or chunk[:count]
            padded = chunk + list(itertools.islice(itertools.cycle(padding), -len(chunk) % count))
            yield padded[index::count], len(chunk[index::count])


def _remaining(iterator: Iterator[Any]) -> Iterator[Any]:
    """A `for` loop would call `iter` again, which an iterator may lack, or which may rewind it."""
    with contextlib.suppress(StopIteration):
        while True:
            yield next(iterator)


def _own_copy(batch: Any) -> Any:
    """Some batch samplers fill the same list again, and some yield iterators."""
    return copy.copy(batch) if isinstance(batch, Sized) else list(batch)
