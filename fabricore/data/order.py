"""The order of an epoch of a map-style dataset, which comes from the loader's sampler."""

import copy
import inspect
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Literal

import torch
from torch.utils import data

from fabricore._utils.tree import Stateful
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.data import libraries
from fabricore.data.checksums import checksum_of_indices
from fabricore.data.randomness import OwnGenerators
from fabricore.data.reader import Source
from fabricore.training.seed import chosen_seed

# How ranks whose samplers give different orders come to one, at the start of each epoch.
# - "follow": all take that of rank 0.
# - "merge": each sampler gives its rank a padded shard. The shards are joined, and what is repeated is left out.
Exchange = Literal["follow", "merge"]

_INNER_SAMPLERS = ("sampler", "batch_sampler")
_PIECE = 1 << 16  # So many items of a long or endless order are sent or converted at a time.
_EXCHANGE_HINT = (
    "This loader's sampler gives each rank another order, so the ranks exchange it when a loop begins, and all must "
    "begin each loop. To do without that, give the sampler the same seed on all ranks, and let it not divide by rank."
)


class DefaultSampler(data.DistributedSampler[int]):
    """What a divided loader shows in place of its default sampler. Like that, it follows the dataset's length."""

    def __len__(self) -> int:
        self.num_samples = -(-len(self.dataset) // self.num_replicas)  # type: ignore[arg-type]
        self.total_size = self.num_samples * self.num_replicas
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        len(self)
        return super().__iter__()


# These draw from torch's generator only when an epoch starts, and carry nothing over from one to the next.
_PREDICTABLE = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_PREDICTABLE_TYPES = (*_PREDICTABLE, list, tuple, range)
_LIST_ITERATORS = (type(iter([0])), type(iter((0,))), type(iter(range(0))))


def _iterates_like(sampler: Any, kind: type) -> bool:
    return isinstance(sampler, kind) and type(sampler).__iter__ is kind.__iter__  # type: ignore[attr-defined]


def parts_of(sampler: Any) -> list[Any]:
    """The sampler, and those that it is built on."""
    return libraries.reachable([sampler], lambda part: [getattr(part, name, None) for name in _INNER_SAMPLERS])


def generators_of(sampler: Any, **others: Any) -> OwnGenerators:
    attributes = [getattr(part, "__dict__", {}) for part in parts_of(sampler)]
    named = {f"{depth}.{name}": value for depth, each in enumerate(attributes) for name, value in each.items()}
    return OwnGenerators(named | others)


def own_copy(batch: Any) -> Any:
    """Some batch samplers fill the same list again, and some yield iterators."""
    return copy.copy(batch) if isinstance(batch, Sized) else list(batch)


def remaining(iterator: Iterator[Any]) -> Iterator[Any]:
    """A `for` loop would call `iter` again, which an iterator may lack, or which may rewind it."""
    end = object()
    while (item := next(iterator, end)) is not end:
        yield item


class Sampling:
    """A loader's sampler and batching. They are read at each `refresh`, since programs change them between epochs."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._loader = loader
        # What is iterated in place of a sampler that is an iterator, of which set-up has taken some items.
        self.substitute: Any = None
        # The sampler whose `seed`, `epoch` and `shuffle` decide the order, if that is torch's `DistributedSampler`.
        self.distributed: Any = None
        # The seed that such a sampler gets in place of the default one.
        self.shuffle_seed = chosen_seed() or 0
        self.exchange: Exchange | None = None
        # The length of the order, if set-up has found it to be other than that of the sampler.
        self.merged_length: int | None = None
        self.refresh()

    def refresh(self) -> None:
        batches: Any = self._loader.batch_sampler
        self.is_batched = batches is not None
        self.index_sampler: Any = batches if self.is_batched else self._loader.sampler
        # With a size, `sampler` gives samples to batch here. Without, each thing that it gives is one batch.
        self.sampler: Any = self.index_sampler
        self.batch_size: int | None = None
        if libraries.is_torchdatas_batch_sampler(batches) or _iterates_like(batches, data.BatchSampler):
            self.sampler, self.batch_size = batches.sampler, batches.batch_size
        self.drop_last = isinstance(batches, data.BatchSampler) and getattr(batches, "drop_last", False) is True
        self.gives_batches = self.is_batched and self.batch_size is None
        self.is_predictable = type(self.sampler) in _PREDICTABLE_TYPES

    @property
    def is_default(self) -> bool:
        sampler, dataset = self.sampler, self._loader.dataset
        if type(sampler) not in (data.SequentialSampler, data.RandomSampler) or getattr(sampler, "replacement", False):
            return False
        return isinstance(dataset, Sized) and len(sampler) == len(sampler.data_source) == len(dataset)

    @property
    def is_torchs_distributed(self) -> bool:
        sampler = self.sampler
        return _iterates_like(sampler, data.DistributedSampler) or libraries.is_torchdatas_distributed_sampler(sampler)

    @property
    def draws_in_iter(self) -> bool:
        """Whether `iter` of the plain loader's sampler may draw numbers, before the first index is asked for."""
        is_lazy = inspect.isgeneratorfunction(getattr(type(self.index_sampler), "__iter__", None))
        return not is_lazy and type(self.index_sampler) not in _PREDICTABLE_TYPES

    def __len__(self) -> int:
        """The number of items in the order."""
        if (sampler := self.distributed) is not None:
            size = len(sampler.dataset)
            return size - size % sampler.num_replicas * sampler.drop_last  # type: ignore[no-any-return]
        return len(self.sampler) if self.merged_length is None else self.merged_length

    def snapshot(self) -> dict[str, Any]:
        stateful = {depth: part for depth, part in enumerate(parts_of(self.sampler)) if isinstance(part, Stateful)}
        return {
            "generators": generators_of(self.sampler, loader=self._loader.generator).get(),
            "samplers": {depth: copy.deepcopy(part.state_dict()) for depth, part in stateful.items()},
            "shuffle_seed": self.distributed.seed
            if isinstance(self.distributed, DefaultSampler)
            else self.shuffle_seed,
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        generators_of(self.sampler, loader=self._loader.generator).set(snapshot["generators"])
        for depth, part in enumerate(parts_of(self.sampler)):
            if depth in snapshot["samplers"] and isinstance(part, Stateful):
                part.load_state_dict(copy.deepcopy(snapshot["samplers"][depth]))
        if snapshot["shuffle_seed"] is not None:
            self.shuffle_seed = snapshot["shuffle_seed"]
            if isinstance(self.distributed, DefaultSampler):
                self.distributed.seed = self.shuffle_seed

    def iterate(self) -> Iterator[Any]:
        return iter(self.sampler if self.substitute is None else self.substitute)  # type: ignore[no-any-return]

    def permuted(self, seed: int) -> Iterator[int]:
        """The order that a `DistributedSampler` deals out, without its padding. `seed` includes the epoch."""
        sampler = self.distributed
        size = len(self.sampler if sampler is None else sampler.dataset)
        length = size if sampler is None else len(self)
        if not (isinstance(self.sampler, data.RandomSampler) if sampler is None else sampler.shuffle):
            return iter(range(length))
        order = torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu")[:length]
        # In pieces, since a list of Python's numbers takes five times the memory.
        return itertools.chain.from_iterable(piece.tolist() for piece in order.split(_PIECE))


class SamplerSource(Source):
    """One pass through a sampler. `iterate` makes its iterator, unless `begin` has."""

    cure = (
        "Derive its order from a fixed seed and `set_epoch`, or give it `state_dict` and `load_state_dict`, and leave "
        "the dataset as it was."
    )

    def __init__(self, sampling: Sampling, iterate: Callable[[], Iterator[Any]], draws_once: bool) -> None:
        self._sampling, self._iterate, self._draws_once = sampling, iterate, draws_once
        self.name = type(sampling.sampler).__name__
        self._iterator: Iterator[Any] | None = None
        # As in `Progress.old_checksum`, for the blocks so far. It is kept up only while it is not `None`.
        self.old_checksum: tuple[int, int] | None = None

    def begin(self) -> None:
        self._iterator = self._iterate()
        self.has_drawn_all = type(self._iterator) in _LIST_ITERATORS

    def open(self) -> tuple[list[Any], Iterator[Any]]:
        if self._iterator is None:
            self.begin()
        assert self._iterator is not None
        self.has_drawn_all |= self._draws_once
        return [], map(own_copy, remaining(self._iterator)) if self._sampling.gives_batches else self._iterator

    def checksum(self, block: list[Any], behind: int, start: int) -> int:
        if self.old_checksum is not None:
            shards, total = self.old_checksum
            index = block[0] if self._sampling.batch_size is None else block[::shards]
            self.old_checksum = shards, zlib.crc32(repr(index).encode(), total)
        return checksum_of_indices(block, start)


def exchanged(sampling: Sampling, communicator: Communicator, shard: int, epoch: int) -> Iterable[Any]:
    """The order of a loader that has an `exchange`. Every rank calls this."""
    call = Call("a loop over a loader", f"epoch={epoch}", _EXCHANGE_HINT, _EXCHANGE_HINT)
    items = remaining(sampling.iterate())
    if sampling.gives_batches:
        items = map(own_copy, items)
    if sampling.exchange == "merge":
        shards = dict(communicator.all_gather_object(call, (shard, list(items))))
        return merge([shards[index] for index in sorted(shards)], sampling.gives_batches)

    def next_piece() -> list[Any]:
        piece: list[Any] = communicator.broadcast_object(call, list(itertools.islice(items, _PIECE)), root=0)
        return piece

    first = next_piece()
    return first if len(first) < _PIECE else itertools.chain(first, itertools.chain.from_iterable(iter(next_piece, [])))


def merge(shards: list[list[Any]], has_batches: bool) -> list[Any]:
    """The shards' items in turns, with each index only where it comes first."""
    absent = object()
    items = (item for turn in itertools.zip_longest(*shards, fillvalue=absent) for item in turn if item is not absent)
    if not has_batches:
        return list(dict.fromkeys(map(int, items)))
    seen: set[int] = set()
    batches = []
    for batch in items:
        if new := [index for index in dict.fromkeys(map(int, batch)) if index not in seen]:
            seen.update(new)
            batches.append(new)
    return batches
