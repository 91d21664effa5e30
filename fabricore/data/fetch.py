"""What a set-up loader sends to its workers, and what they send back.

A request carries its seeds and its place in the epoch, so a worker's results do not depend on what it did before.
"""

import contextlib
import copy
import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, get_worker_info

from fabricore._utils import torch_compat
from fabricore._utils.rng import derive_seed, fork_rng, seed_cpu
from fabricore._utils.tree import Stateful
from fabricore.data import libraries
from fabricore.data.randomness import GENERATORS, PROBED_CALLS, get_states, set_states
from fabricore.data.sampler import DataShard, Step
from fabricore.data.set_epoch import set_epochs_in_worker


class BatchRequest:
    """The indices of one batch of a map-style dataset, on their way to a worker.

    A worker unpickles a request just before it fetches the batch. That seeds its generators and gives the plain
    indices, so the dataset needs no wrapper.
    """

    __slots__ = ("_arguments",)

    def __init__(self, index: Any, seed: int, epochs: Mapping[str, int] | None) -> None:
        self._arguments = index, seed, epochs

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_request, self._arguments


def _open_request(index: Any, seed: int, epochs: Mapping[str, int] | None) -> Any:
    if epochs and (info := get_worker_info()) is not None:
        set_epochs_in_worker(info.dataset, epochs)
    seed_cpu(seed)
    return index


def offers_state(dataset: Any) -> bool:
    """The `state_dict` of litdata's datasets takes arguments that only their own loader knows."""
    if not isinstance(dataset, Stateful):
        return False
    try:
        inspect.signature(dataset.state_dict).bind()
    except TypeError:
        return False
    return True


def load_and_iterate(
    dataset: Any, state: Any, is_mid_epoch: bool, iterate: Callable[[], Iterator[Any]]
) -> Iterator[Any]:
    """Call `iterate`, which calls `iter(dataset)`, so that the dataset goes on from `state` if there is one."""
    if state is None:
        return iterate()
    dataset.load_state_dict(copy.deepcopy(state))
    iterator = iterate()
    # A dataset that is its own iterator may have rewound.
    if (
        is_mid_epoch
        and hasattr(type(dataset), "__next__")
        and pickle.dumps(dataset.state_dict()) != pickle.dumps(state)
    ):
        dataset.load_state_dict(copy.deepcopy(state))
    return iterator


class StreamStart(NamedTuple):
    """How a worker begins an epoch of an iterable dataset."""

    # `None` leaves the generators as torch seeded them. Ranks that divide one stream all have the same seed.
    stream_seed: int | None
    collate_seed: int
    # Batches that were delivered before. They are read again, unless there is a `state`.
    batches: int
    state: Any
    is_done: bool
    # States of global generators to begin with.
    random: Mapping[str, Any]
    epochs: Mapping[str, int]
    # Whether each result carries the dataset's state, and whether it carries that of the generators.
    reports_state: bool
    reports_random: bool


@dataclass
class BatchResult:
    """A worker's answer. Without a `step` there is no batch, because its stream has ended."""

    worker: int
    is_done: bool
    step: Step | None = None
    batch: Any = None
    state: Any = None
    # The states of those global generators that were drawn from, and are not seeded for each batch.
    random: Mapping[str, Any] | None = None

    def pin_memory(self) -> "BatchResult":
        self.batch = torch_compat.pin_memory(self.batch)
        return self


class Fetcher:
    """Reads an iterable dataset in a worker or in the rank, one batch for each request.

    torch's own fetcher cannot start a worker in the middle of its stream, nor take every n-th sample. So this is the
    dataset of a map-style loader whose indices are requests: `(a StreamStart or None, whether to deliver)`.
    """

    def __init__(self, loader: DataLoader[Any], shard: DataShard, divide: bool) -> None:
        self._dataset: Any = loader.dataset
        self._collate, self._batch_size, self._drop_last = loader.collate_fn, loader.batch_size, loader.drop_last
        self._users_init, self._has_workers = loader.worker_init_fn, loader.num_workers > 0
        self._shard = shard.index
        self._count, self._index = (shard.count, shard.index) if divide else (1, 0)
        self._wanted = (self._batch_size or 1) * self._count
        self._worker = 0
        # Workers may have to agree on an order, so a generator that `worker_init_fn` seeds keeps that seed.
        self._seeded_by_user: list[str] = []

    def init_worker(self, worker: int) -> None:
        torch_compat.set_worker_dataset(self._dataset)
        self._worker = worker
        if self._users_init is not None:
            before = get_states()
            self._users_init(worker)
            self._seeded_by_user = [name for name, state in get_states().items() if state != before[name]]

    def __getitem__(self, request: tuple[StreamStart | None, bool]) -> BatchResult | None:
        start, delivers = request
        with contextlib.nullcontext() if self._has_workers else fork_rng():
            if start is not None:
                self._begin(start)
            return self._deliver() if delivers else None

    def _begin(self, start: StreamStart) -> None:
        self._start, self._is_done = start, start.is_done
        self._items: Iterator[Any] | None = None
        # Ranks that divide one stream must see the same one, whatever `worker_init_fn` does.
        kept = GENERATORS if start.stream_seed is None else self._seeded_by_user if self._count == 1 else ()
        self._seeded = [generator for name, generator in GENERATORS.items() if name not in kept]
        set_states(start.random)
        self._random = get_states(kept) if start.reports_random else {}
        self._drawn = set(start.random)
        if self._has_workers:
            libraries.forget_loaded_state(self._dataset)
            set_epochs_in_worker(self._dataset, start.epochs)
        self._batches = start.batches if start.state is not None else 0
        if start.state is not None and self._is_done:
            self._dataset.load_state_dict(copy.deepcopy(start.state))
        while self._batches < start.batches and not self._is_done:
            items = self._read()
            if kept and items:
                # The collate function may draw too.
                self._collate(items[0] if self._batch_size is None else items)

    def _read(self) -> list[Any]:
        if self._seeded:
            seed = derive_seed(self._start.stream_seed, self._batches)
            for generator in self._seeded:
                generator.seed(seed)
        if self._items is None:
            self._items = load_and_iterate(
                self._dataset, self._start.state, self._start.batches > 0, lambda: iter(self._dataset)
            )
        items: list[Any] = []
        # Not `islice`, which calls `__iter__` again and so rewinds a dataset that is its own iterator.
        try:
            for _ in range(self._wanted):
                items.append(next(self._items))
        except StopIteration:
            self._is_done = True
        self._batches += 1
        return items

    def _deliver(self) -> BatchResult:
        items = [] if self._is_done else self._read()
        result = BatchResult(self._worker, self._is_done)
        # A worker reads ahead, so its state must be taken now.
        if self._start.reports_state:
            result.state = copy.deepcopy(self._dataset.state_dict())
        if items and not (self._is_done and self._drop_last):
            result.step, result.batch = self._make_batch(items)
        if self._random:
            is_probing = self._batches - self._start.batches <= PROBED_CALLS or self._is_done
            now = get_states(self._random if is_probing else self._drawn & self._random.keys())
            result.random = {name: state for name, state in now.items() if state != self._random[name]}
            self._drawn.update(result.random)
            self._random.update(result.random)
        return result

    def _make_batch(self, items: list[Any]) -> tuple[Step, Any]:
        mine = items[self._index :: self._count]
        # A rank that is left without a sample still takes the step, as the others do.
        filled = mine or items[:1]
        if self._count > 1:
            seed_cpu(derive_seed(self._start.collate_seed, self._batches))
        if self._batch_size is None:
            return Step(self._shard, None, None if mine else 0), self._collate(filled[0])
        return Step(self._shard, len(filled), len(mine), self._count > 1), self._collate(filled)
