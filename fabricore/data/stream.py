"""Epochs of a loader over an iterable dataset."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterDataPipe

from fabricore._utils import torch_compat
from fabricore._utils.rng import derive_seed
from fabricore.data import libraries
from fabricore.data.feed import Epoch, Feed, Select, generator_from
from fabricore.data.lanes import Lane, LaneResult, LaneStart, StreamSource, WorkerLane
from fabricore.data.position import Anchor, Frozen, Layout, LoaderState, Place, Position, Progress
from fabricore.data.randomness import GENERATORS, Draws, RecordedDraws, SeededDraws
from fabricore.data.share import DataShard, Share, Step
from fabricore.data.subclass import LoaderSource, OwnBatches, PassedOn, Watched
from fabricore.errors import UsageError


class Opened(NamedTuple):
    """A stream that set-up has begun to read. The first epoch goes on from there, so that no sample is lost."""

    start: Anchor
    samples: list[Any]
    iterator: Iterator[Any]
    # The dataset's attributes before and after, and the epochs that it was told. If they change, it is opened again.
    old_attributes: dict[str, Any]
    attributes: dict[str, Any]
    epochs: dict[str, int]


class StreamFeed(Feed):
    def __init__(self, loader: DataLoader[Any], shard: DataShard, is_alone: bool, replay: bool) -> None:
        super().__init__(loader, shard, is_alone, replay)
        # What set-up has found. See `LaneStart` for the first two.
        self.opens_in_common = False
        self.keeps_users_seeds = True
        self.opened: Opened | None = None
        self.was_empty = False
        # By persistent worker: what its next epoch starts from, and whether that has yet to be sent to it.
        self.starts: dict[int, Anchor] = {}
        self.must_send_starts = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"opened": None}

    @property
    def needs_own_iterator(self) -> bool:
        """torch's iterator shards and seeds a data pipe, and a subclass's own iterator may do anything."""
        return self.has_own_iterator or isinstance(self.loader.dataset, IterDataPipe)

    def source(self) -> StreamSource:
        return StreamSource(self.loader.dataset, self.replay, self.may_be_spent)

    def share(self) -> Share:
        count, index = (self.shard.count, self.shard.index) if self.division == "shared" else (1, 0)
        if self.needs_own_iterator:
            return Share(count, index, None, self.loader.drop_last)
        return Share(count, index, self.loader.batch_size, self.loader.drop_last)

    def layout(self) -> Layout:
        return Layout(True, self.division, self.shard.count, self.loader.batch_size, self.loader.num_workers)

    def __len__(self) -> int:
        loader, share = self.loader, self.share()
        if share.count == 1:
            return len(loader)
        if self.needs_own_iterator or type(loader).__len__ is not DataLoader.__len__:
            return Share(share.count, share.index, None, share.drop_last).count_steps(len(loader))
        return share.count_steps(len(loader.dataset))  # type: ignore[arg-type]

    def save_between_epochs(self, state: LoaderState) -> None:
        super().save_between_epochs(state)
        if not self.loader.num_workers:
            state.starts = [self.source().start() if self.opened is None else self.opened.start]
        elif self.keeps_workers and len(self.starts) == self.loader.num_workers:
            state.starts = [self.starts[worker] for worker in sorted(self.starts)]

    def load(self, state: LoaderState) -> None:
        self.drop_opened()
        super().load(state)
        starts = state.starts if self.fits(state.layout) and state.layout.workers == self.loader.num_workers else []
        self._start_from(starts)

    def load_own_state(self, state: Any, progress: Progress | None) -> None:
        # torchdata would go through a finished epoch again, to begin the next.
        is_spent = progress is None and libraries.is_torchdata_loader(self.loader) and not self.keeps_workers
        super().load_own_state({} if is_spent else state, progress)

    def go_back(self, progress: Progress) -> None:
        super().go_back(progress)
        starts = [place.start for place in progress.places if place.start is not None]
        if progress.is_opaque and progress.outer is not None and (start := progress.outer.start) is not None:
            states = start.state.thaw()[1] if start.state else []
            starts = [start._replace(state=Frozen(states[0]) if states else None)]
        if progress.workers == self.loader.num_workers:
            self._start_from(starts)

    def _start_from(self, starts: list[Anchor]) -> None:
        self.starts, self.must_send_starts = dict(enumerate(starts)), self.keeps_workers
        if starts and not self.loader.num_workers:
            self.source().go_to(starts[0])

    def drop_opened(self) -> None:
        opened, self.opened = self.opened, None
        if opened is None:
            return
        # Reading may have counted a pass or moved a cursor. What the user has changed since then stays.
        attributes = getattr(self.loader.dataset, "__dict__", {})
        for name, after in opened.attributes.items():
            old = opened.old_attributes.get(name, getattr(type(self.loader.dataset), name, None))
            if type(old) is int and attributes.get(name) is after:
                attributes[name] = old
        self.source().go_to(opened.start)

    def begin(self, position: Position, select: Select | None = None) -> Epoch:
        attributes = getattr(self.loader.dataset, "__dict__", {})
        if self.opened is not None and any(
            attributes.get(name) is not was for name, was in self.opened.attributes.items()
        ):
            self.drop_opened()
        return StreamEpoch(self, position)


class StreamEpoch(Epoch):
    """Each worker has an order of its own, and gives a whole step at a time. They take turns as in torch's iterator."""

    feed: StreamFeed

    def __init__(self, feed: StreamFeed, position: Position) -> None:
        super().__init__(feed, position)
        progress = self.progress
        if feed.opened is not None and (feed.opened.epochs != self.told or self.loader.num_workers):
            feed.drop_opened()
        self.draw_first_seed()
        self._choose_seeds()
        self._outer: PassedOn | None = None
        self._draws = self._make_draws()
        if (feed.has_own_iter or feed.needs_own_iterator) and (saved := self.earlier_layout) is not None:
            is_same_loader = (saved.batch_size, saved.workers) == (self.loader.batch_size, self.loader.num_workers)
            if not (feed.needs_own_iterator and is_same_loader):
                raise self.cannot_resume(f"{type(self.loader).__name__} makes its own batches")
        # Where nothing is to be divided or seeded, the loader runs as it is.
        progress.is_opaque |= feed.needs_own_iterator or (
            feed.has_own_iter and not (self.is_resumed or progress.is_seeded or progress.workers)
        )
        if progress.is_opaque:
            self._batches = self._own_batches()
        elif feed.has_own_iter:
            self._batches = self._outer = PassedOn(self, self.factory_attributes(self._inner_iterator))
            self._inner: Any = None
        else:
            self._batches = self._new_pass(progress.places, progress.turn)

    def _choose_seeds(self) -> None:
        feed, progress, position = self.feed, self.progress, self.position
        is_common = feed.division == "shared" and feed.common_seed is not None
        if progress.workers is None:
            progress.workers = self.loader.num_workers
            progress.opens_in_common, progress.keeps_users_seeds = feed.opens_in_common, feed.keeps_users_seeds
        if progress.seed is None:
            progress.seed = derive_seed(feed.common_seed, position.epoch) if is_common else self.own_seed()
        if progress.is_seeded is None:
            has_workers = progress.workers > 0 and not feed.needs_own_iterator
            is_whole = not (feed.is_divided or feed.shard.has_model_parallel_peers)
            progress.is_seeded = not feed.is_alone and (has_workers or not is_whole)
        if progress.worker_generator is None:
            seed = (
                (feed.common_seed, None, -1) if is_common else (position.seed, position.seed_source, feed.shard.index)
            )
            progress.worker_generator = self.worker_generator(*seed)

    def _make_draws(self) -> Draws:
        """For what is read in this process. With workers, that is only the seeds of a subclass's further iterators."""
        feed, progress = self.feed, self.progress
        seed = derive_seed(progress.seed, 0)
        if progress.is_seeded:
            return SeededDraws(seed)
        draws = RecordedDraws(seed, GENERATORS, progress.draws, is_shared=feed.is_divided and feed.division == "shared")
        if feed.has_own_iter and not feed.has_own_iterator:
            # Each call of `super().__iter__()` draws a seed.
            draws.always_probed = ("torch",)
        return draws

    def progress_to_save(self) -> Progress:
        progress = super().progress_to_save()
        if self._outer is not None and self._inner is not None:
            self._inner.record(progress)
        progress.draws = self._draws.state_dict()
        return progress

    def __next__(self) -> Any:
        batch = super().__next__()
        if self.feed.was_empty:
            raise UsageError(
                f"{type(self.loader.dataset).__name__} gave no sample when it was set up, so it is not known whether "
                "all ranks read the same stream. If they do, pass shard_iterable=True to `setup_dataloaders`. If each "
                "has its own, pass use_distributed_sampler=False."
            )
        return batch

    def close(self) -> None:
        super().close()
        self._outer = self._inner = None
        if self.progress.is_opaque and self.is_resumed:
            libraries.forget_loaded_state(self.loader.dataset)

    def _origin(self) -> Any:
        """Of the generator for the workers of this pass."""
        feed = self.feed
        if self.passes == 1 or feed.keeps_workers or self.progress.is_seeded:
            origin = self.progress.worker_generator
            return origin if self.passes == 1 or not isinstance(origin, int) else derive_seed(origin, self.passes)
        seed = self.draw_seed() if self.progress.is_opaque else self._draws.call(self.draw_seed)
        return self.worker_generator(*seed, feed.shard.index)

    def _own_batches(self) -> OwnBatches:
        def make_iterator() -> Any:
            self.passes += 1
            return self.torch_iterator(
                self._origin(), {} if getattr(self.loader, "in_order", True) else {"in_order": True}
            )

        feed, share = self.feed, self.share
        feed.drop_opened()
        if not feed.needs_own_iterator:
            share, self.progress.block_size = Share(1, 0, None), 1
        source = LoaderSource(
            self, self.factory_attributes(make_iterator), None if self.loader.num_workers else feed.source()
        )
        return OwnBatches(self, source, self._draws, share)

    def _inner_iterator(self) -> Any:
        """What a subclass gets from `super().__iter__()`. It always starts from the beginning."""
        outer = self._outer
        assert outer is not None
        if self.passes == 0:
            self._draws.seek(0, {})
        starts = [Place(start=place.start) for place in self.progress.places] if self.passes == 0 else []
        batches = self._new_pass(starts, 0)
        if self.passes == 1:
            self._inner = batches

        def fetch() -> Any:
            batch = next(batches)
            outer.take(batches.step, None, batch)
            return batch

        return Watched(fetch, self.feed)

    def _new_pass(self, places: list[Place], turn: int) -> "_InRank | _InWorkers":
        feed, progress = self.feed, self.progress
        assert progress.workers is not None and progress.block_size is not None
        self.passes += 1
        seed = progress.seed if self.passes == 1 else derive_seed(progress.seed, self.passes)
        sends_starts = feed.must_send_starts and self.passes == 1 and progress.workers > 0
        starts = [
            LaneStart(
                self.share,
                progress.block_size,
                places[worker] if places else Place(start=feed.starts.get(worker) if sends_starts else None),
                derive_seed(seed, worker) if progress.is_seeded else None,
                derive_seed(feed.common_seed, self.position.epoch, worker) if progress.opens_in_common else None,
                derive_seed(self.own_seed(), worker, "collate"),
                bool(progress.keeps_users_seeds),
                self.told if feed.keeps_workers else {},
                feed.replay,
                feed.compares_samples,
            )
            for worker in range(max(progress.workers, 1))
        ]
        if progress.workers:
            return _InWorkers(feed, starts, turn, generator_from(self._origin()))
        return _InRank(feed, starts[0], self._draws if self.passes == 1 else SeededDraws(starts[0].seed))


class _InRank(Lane):
    def __init__(self, feed: StreamFeed, start: LaneStart, draws: Draws) -> None:
        self._feed, self._source = feed, feed.source()
        if start.opening_seed is not None:
            self._source.opening = start.opening_seed, list(GENERATORS)
        super().__init__(self._source, draws, feed.loader.collate_fn, start)
        if feed.opened is not None:
            self._source.opened = feed.opened.samples, feed.opened.iterator
            self.reader.start = feed.opened.start
        self._pins = feed.loader.pin_memory and torch.accelerator.is_available()

    def __next__(self) -> Any:
        # Until now, the loop could be dropped without a trace.
        self._feed.opened = None
        batch = super().__next__()
        return torch_compat.pin_memory(batch) if self._pins else batch

    def record(self, progress: Progress) -> None:
        progress.places = [self.reader.place()]


class _Requests:
    """The sampler of the loader over a `WorkerLane`. Persistent workers outlast an epoch, so its requests change."""

    current: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.current


class _InWorkers:
    """A resumed epoch keeps the number of workers that it began with, since each has its own place."""

    def __init__(self, feed: StreamFeed, starts: list[LaneStart], turn: int, generator: torch.Generator) -> None:
        self._feed, self._turn, self.step = feed, turn, Step()
        self._places, self._running = [start.place for start in starts], set(range(len(starts)))
        loader = feed.loader
        is_kept = feed.keeps_workers and len(starts) == loader.num_workers
        inner: Any = feed.kept if is_kept else None
        if inner is None:
            options = {"sampler": _Requests(), "generator": generator, "persistent_workers": is_kept}
            inner = WorkerLane(loader).loader_like(loader, len(starts), **options)
            feed.kept = inner if is_kept else None
        # All workers find their places before any delivers, and those whose turn was over let one pass.
        inner.sampler.current = itertools.chain(starts, [False] * turn, itertools.repeat(True))
        self._results, self._has_begun = iter(inner), False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        feed = self._feed
        if not self._has_begun:
            feed.starts, feed.must_send_starts, self._has_begun = {}, False, True
        while self._running:
            result: LaneResult | None = next(self._results)
            if result is None or (worker := result.worker) not in self._running:
                continue
            last, place = self._places[worker], result.place
            self._places[worker] = place._replace(start=place.start or last.start, anchor=place.anchor or last.anchor)
            if result.end is not None:
                self._running.remove(worker)
                feed.starts[worker] = result.end
            elif result.step is not None:
                self.step, self._turn = result.step, (worker + 1) % len(self._places)
                return result.batch
        raise StopIteration

    def record(self, progress: Progress) -> None:
        progress.places, progress.turn = list(self._places), self._turn
