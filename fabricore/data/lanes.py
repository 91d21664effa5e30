"""Reading an iterable dataset in one process, which is a worker or the rank itself.

torch's own fetcher can neither start a worker in the middle of its stream nor take a share of it. So each worker has a
`Lane`, and is asked for its batches through a map-style loader whose dataset is a `WorkerLane`.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from fabricore._utils import torch_compat
from fabricore._utils.rng import derive_seed, fork_rng
from fabricore._utils.tree import Stateful
from fabricore.data import libraries
from fabricore.data.overlap import checksums_of_some
from fabricore.data.position import Anchor, Place
from fabricore.data.randomness import (
    GENERATORS,
    Draws,
    Isolation,
    OwnGenerators,
    WorkerDraws,
    changed_since,
    get_states,
    seed_generators,
    set_states,
)
from fabricore.data.reader import Reader, Source, freeze, open_with_first
from fabricore.data.set_epoch import set_epochs_in_worker
from fabricore.data.share import Share, Step

_LOADER_OPTIONS = ("pin_memory", "timeout", "prefetch_factor", "multiprocessing_context")


def offers_state(dataset: Any) -> bool:
    """The `state_dict` of litdata's datasets takes arguments that only their own loader knows."""
    if not isinstance(dataset, Stateful):
        return False
    try:
        inspect.signature(dataset.state_dict).bind()
    except TypeError:
        return False
    return True


class StreamSource(Source):
    """An iterable dataset.

    Args:
        dataset: The dataset.
        replay: Whether to ignore its state.
        may_be_spent: As in `open_with_first`.
    """

    cure = (
        "Give each of its random generators a fixed seed, for example from `set_epoch`, or leave the loader out of the "
        "checkpoint."
    )

    def __init__(self, dataset: Any, replay: bool, may_be_spent: bool = False) -> None:
        self._dataset, self.name, self._may_be_spent = dataset, type(dataset).__name__, may_be_spent
        self.has_state = self.accepts_state = offers_state(dataset) and not replay
        self._generators = OwnGenerators(getattr(dataset, "__dict__", {}))
        self._loaded: Anchor | None = None
        # What set-up has read of it, and the iterator that it has left.
        self.opened: tuple[list[Any], Iterator[Any]] | None = None
        # The seed for all that it draws up to its first sample, and the generators that get it.
        self.opening: tuple[int, list[str]] | None = None
        # What is iterated for a stream that is known to pad itself.
        self.padded = libraries.PaddedStream(dataset) if libraries.pads_itself(dataset) else None

    def state(self) -> Any:
        return self._dataset.state_dict()

    def generators(self) -> dict[str, Any]:
        return self._generators.get()

    def start(self) -> Anchor:
        # Hugging Face's state is for one epoch only, and at its end would make a repetition of that epoch empty.
        has_state = self.has_state and not libraries.is_hugging_face_stream(self._dataset)
        return Anchor(state=freeze(self.state) if has_state else None, generators=self.generators())

    def go_to(self, anchor: Anchor) -> None:
        self._generators.set(anchor.generators)
        if anchor.state is not None and self.has_state:
            self._dataset.load_state_dict(anchor.state.thaw())
            self._loaded, self._may_be_spent = anchor, not anchor.items

    def open(self) -> tuple[list[Any], Iterator[Any]]:
        if (opened := self.opened) is not None:
            self.opened = None
            return opened
        later = get_states(self.opening[1] if self.opening else ())
        if self.opening is not None:
            seed_generators(*self.opening)
        opened = open_with_first(self._iterate, self._may_be_spent)
        set_states(later)
        if self._loaded is not None:
            libraries.forget_loaded_state(self._dataset)
        self._loaded = None
        return opened

    def pass_spent_epoch(self) -> None:
        """`open_with_first` for a stream that a loader's own code opens, perhaps more than once."""
        if (start := self.start()).state is not None:
            with fork_rng():
                if open_with_first(self._iterate, False)[0]:
                    self.go_to(start)

    def _iterate(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self._dataset if self.padded is None else self.padded)
        loaded = self._loaded
        # A dataset that is its own iterator may have rewound.
        if (
            hasattr(type(self._dataset), "__next__")
            and loaded is not None
            and loaded.items
            and loaded.state is not None
        ):
            self._dataset.load_state_dict(loaded.state.thaw())
        return iterator


class LaneStart(NamedTuple):
    """How a lane begins an epoch."""

    share: Share
    block_size: int
    place: Place
    # The base of the seeds for the blocks. `None` leaves the generators as they are.
    seed: int | None
    # The same on all ranks, for a stream that draws an order and takes its rank's part of it.
    opening_seed: int | None
    collate_seed: int
    # Whether generators that `worker_init_fn` has seeded keep those seeds. Workers may have to agree on an order.
    keeps_users_seeds: bool
    epochs: Mapping[str, int]
    replay: bool
    compares_samples: bool


def _collated(share: Share, collate: Callable[[Any], Any], items: list[Any]) -> Any:
    is_dropped = share.drop_last and len(items) < (share.batch_size or 1)
    return None if is_dropped else collate(items[0] if share.batch_size is None else items)


class Lane:
    """This rank's batches of one order."""

    def __init__(self, source: StreamSource, draws: Draws, collate: Callable[[Any], Any], start: LaneStart) -> None:
        self._share, self._collate_seed = start.share, start.collate_seed
        self._collate = functools.partial(_collated, start.share, collate)
        self._isolation, self._is_whole_block = Isolation(), start.block_size == start.share.step_size
        self.reader = Reader(source, draws, start.block_size, start.place, self._collate)
        self._padded, self._compares_samples = source.padded, start.compares_samples
        self._has_collated: bool | None = None
        self.step = Step()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        share, reader = self._share, self.reader
        if self._has_collated is None:
            self._has_collated = share.count == 1 and self._is_whole_block and reader.collate_blocks()
        if not (size := share.next_step_size(reader.peek)):
            raise StopIteration
        items, real_shards = share.deal(reader.take(size))
        self.step = Step(share.batch_size and len(items), real_shards, reader.checksum, reader.checksum)
        if self._compares_samples:
            self.step = self.step._replace(samples=checksums_of_some(items, reader.taken - size))
        if self._padded is not None and (real := self._padded.count_real()) < reader.taken:
            places = share.deal(list(range(reader.taken - size, reader.taken)))[0]
            rows = sum(place < real for place in places)
            self.step = self.step._replace(real_rows=rows if rows < len(places) else None)
        if self._has_collated:
            batch, reader.collated = reader.collated, None
            return batch
        if share.count == 1:
            return self._collate(items)
        return self._isolation.call(derive_seed(self._collate_seed, reader.blocks), self._collate, items)


@dataclass
class LaneResult:
    """A worker's answer. Without a `step` there is no batch."""

    worker: int
    # Its `start` and `anchor` are left out unless they are new.
    place: Place
    step: Step | None = None
    batch: Any = None
    # Once the stream has ended: what the worker's next epoch starts from.
    end: Anchor | None = None

    def pin_memory(self) -> "LaneResult":
        self.batch = torch_compat.pin_memory(self.batch)
        return self


class InWorker:
    """A map-style dataset whose `__getitem__` runs in workers like those of a user's loader, beside its dataset."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.worker, self._users_init = 0, loader.worker_init_fn
        # The generators that `worker_init_fn` has seeded, with their states.
        self.seeded_by_user: dict[str, Any] = {}

    def init_worker(self, worker: int) -> None:
        torch_compat.set_worker_dataset(self.dataset)
        self.worker = worker
        if self._users_init is not None:
            before = get_states()
            self._users_init(worker)
            self.seeded_by_user = changed_since(before)

    def loader_like(self, loader: DataLoader[Any], workers: int, **options: Any) -> DataLoader[Any]:
        """Its `sampler` gives requests, which go to the workers in turns, from worker 0."""
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS} | options
        dataset: Any = self
        return DataLoader(
            dataset, None, num_workers=workers, collate_fn=_unchanged, worker_init_fn=self.init_worker, **options
        )


def _unchanged(result: Any) -> Any:
    return result


class WorkerLane(InWorker):
    """A request is a `LaneStart`, or else says whether to deliver a batch."""

    _lane: Lane
    _reports_end: bool

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._collate = loader.collate_fn

    def __getitem__(self, request: LaneStart | bool) -> LaneResult | None:
        if isinstance(request, LaneStart):
            self._begin(request)
            return LaneResult(self.worker, self._new_place())
        if not request:
            return None
        try:
            batch = next(self._lane)
        except StopIteration:
            end = self._source.start()._replace(random=get_states(self._running_on) if self._reports_end else {})
            self._reports_end = False
            return LaneResult(self.worker, self._new_place(), end=end)
        return LaneResult(self.worker, self._new_place(), self._lane.step, batch)

    def _begin(self, start: LaneStart) -> None:
        set_epochs_in_worker(self.dataset, start.epochs)
        kept = GENERATORS if start.seed is None else self.seeded_by_user if start.keeps_users_seeds else ()
        seeded = [name for name in GENERATORS if name not in kept]
        self._source, self._running_on, self._reports_end = StreamSource(self.dataset, start.replay), list(kept), True
        if start.opening_seed is not None:
            self._source.opening = start.opening_seed, seeded
        self._lane = Lane(self._source, WorkerDraws(start.seed, seeded), self._collate, start)
        self._lane.reader.resume()
        self._sent = Place()

    def _new_place(self) -> Place:
        sent, place = self._sent, self._lane.reader.place()
        self._sent = place
        return place._replace(
            start=None if place.start is sent.start else place.start,
            anchor=None if place.anchor is sent.anchor else place.anchor,
        )
