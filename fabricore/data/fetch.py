"""The datasets that a set-up loader hands to torch. Each index that torch asks for is an order for one whole batch.

An order carries its seed and its place in the epoch, so a worker's results do not depend on what it did before.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, get_worker_info

from fabricore._utils import torch_compat
from fabricore._utils.rng import derive_seed, fork_rng, seed_cpu
from fabricore._utils.tree import Stateful
from fabricore.data.sampler import DataShard, Step


class _Fetcher:
    """Workers see this as `get_worker_info().dataset`, so it stands for the user's dataset in every other way."""

    def __init__(self, loader: DataLoader[Any], **attributes: Any) -> None:
        vars(self).update(attributes, _dataset=loader.dataset, _collate=loader.collate_fn)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __len__(self) -> int:
        return len(self._dataset)


def _keeping_random_state() -> contextlib.AbstractContextManager[None]:
    """Only in the rank itself does anything else draw from the global generators."""
    return fork_rng() if get_worker_info() is None else contextlib.nullcontext()


class MapFetcher(_Fetcher):
    """For a map-style dataset. An order is `(index or indices, seed or None)`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader, _is_batched=loader.batch_sampler is not None)

    def __getitem__(self, order: tuple[Any, int | None]) -> Any:
        index, seed = order
        if seed is None:
            return self._fetch(index)
        with _keeping_random_state():
            seed_cpu(seed)
            return self._fetch(index)

    def _fetch(self, index: Any) -> Any:
        dataset = self._dataset
        if not self._is_batched:
            return self._collate(dataset[index])
        fetch_many = getattr(dataset, "__getitems__", None)
        return self._collate(fetch_many(index) if fetch_many else [dataset[one] for one in index])


class Start(NamedTuple):
    """How a worker begins an epoch of an iterable dataset."""

    # The same on all ranks that divide one stream, or they would not see the same stream.
    stream_seed: int
    collate_seed: int
    batches: int
    state: Any
    is_done: bool


@dataclass
class BatchResult:
    """A worker's answer. Without a `step` there is no batch, because its stream has ended."""

    worker: int
    is_done: bool
    step: Step | None = None
    batch: Any = None
    state: Any = None

    def pin_memory(self) -> "BatchResult":
        self.batch = torch_compat.pin_memory(self.batch)
        return self


class StreamFetcher(_Fetcher):
    """For an iterable dataset. An order is `(a Start or None, whether to deliver)`."""

    def __init__(self, loader: DataLoader[Any], sharing: DataShard, divide: bool) -> None:
        super().__init__(loader, _reader=_Reader(loader, sharing, divide))

    def __getitem__(self, order: tuple[Start | None, bool]) -> BatchResult | None:
        start, delivers = order
        reader: _Reader = self._reader
        with _keeping_random_state():
            if start is not None:
                reader.begin(start)
            return reader.deliver() if delivers else None


class _Reader:
    def __init__(self, loader: DataLoader[Any], sharing: DataShard, divide: bool) -> None:
        self._dataset: Any = loader.dataset
        self._collate, self._batch_size, self._drop_last = loader.collate_fn, loader.batch_size, loader.drop_last
        self._share = sharing.index
        self._count, self._index = (sharing.count, sharing.index) if divide else (1, 0)
        self._wanted = (self._batch_size or 1) * self._count

    def begin(self, start: Start) -> None:
        self._start, self._is_done = start, start.is_done
        self._items: Iterator[Any] | None = None
        self._batches = start.batches
        if start.state is not None:
            self._dataset.load_state_dict(copy.deepcopy(start.state))
        else:
            self._batches = 0
            while self._batches < start.batches and not self._is_done:
                self._read()

    def _read(self) -> list[Any]:
        seed_cpu(derive_seed(self._start.stream_seed, self._batches))
        if self._items is None:
            self._items = iter(self._dataset)
        items = list(itertools.islice(self._items, self._wanted))
        self._batches += 1
        self._is_done = len(items) < self._wanted
        return items

    def deliver(self) -> BatchResult:
        info = get_worker_info()
        items = [] if self._is_done else self._read()
        delivery = BatchResult(0 if info is None else info.id, self._is_done)
        # A worker reads ahead, so its state must be taken now. The rank's own dataset can be asked at any time.
        if info is not None and isinstance(self._dataset, Stateful):
            delivery.state = copy.deepcopy(self._dataset.state_dict())
        if not items or (self._is_done and self._drop_last):
            return delivery
        mine = items[self._index :: self._count]
        # A rank that is left without a sample still takes the step, as the others do.
        filled = mine or items[:1]
        if self._count > 1:
            seed_cpu(derive_seed(self._start.collate_seed, self._batches))
        if self._batch_size is None:
            delivery.step, delivery.batch = (
                Step(self._share, None, None if mine else 0, False),
                self._collate(filled[0]),
            )
        else:
            delivery.step = Step(self._share, len(filled), len(mine), self._count > 1)
            delivery.batch = self._collate(filled)
        return delivery
