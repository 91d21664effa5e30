"""Epochs of a loader over an iterable dataset."""

import contextlib
import copy
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe

from fabricore._utils import torch_compat
from fabricore._utils.rng import derive_seed, generator_state, set_generator_state
from fabricore.data import libraries
from fabricore.data.fetch import BatchResult, Fetcher, StreamStart, load_and_iterate, offers_state
from fabricore.data.randomness import RecordedDraws, draws_of_version_1
from fabricore.data.resume import EpochIterator, LoaderDriver, Position, ReplacedAttributes, WatchedIterator
from fabricore.data.sampler import DataShard, Step, ceil_div
from fabricore.training.seed import Rank

_LOADER_OPTIONS = ("num_workers", "pin_memory", "timeout", "prefetch_factor", "multiprocessing_context")
_NOT_CALLED = object()


class StreamDriver(LoaderDriver):
    """Each worker resumes from its dataset's `state_dict`, or else reads its stream again up to where it was."""

    def __init__(
        self, loader: DataLoader[Any], shard: DataShard, rank: Rank, common_seed: int | None, replay: bool, divide: bool
    ) -> None:
        super().__init__(loader, shard, rank, common_seed, replay)
        self.divide = divide and shard.count > 1
        # Whether the stream has the same seeds on all ranks.
        self.is_common = divide and common_seed is not None
        # By worker: the dataset's states that the next epoch must start from, and those that were last reported.
        self.to_load: list[Any] = []
        self.reported: dict[int, Any] = {}
        # By worker: the states of its global generators after the last batch that it delivered.
        self.random: dict[int, dict[str, Any]] = {}

    @property
    def workers(self) -> int:
        return max(self.loader.num_workers, 1)

    @property
    def needs_own_iterator(self) -> bool:
        """torch's iterator shards and seeds a data pipe, and a subclass's own iterator may do anything."""
        return self.has_own_iterator or isinstance(self.loader.dataset, IterDataPipe)

    @property
    def uses_dataset_state(self) -> bool:
        if self.replay or self.uses_own_state or self.needs_own_iterator:
            return False
        return offers_state(self.loader.dataset)

    def __len__(self) -> int:
        loader = self.loader
        if not self.divide:
            return len(loader)
        if self.needs_own_iterator or type(loader).__len__ is not DataLoader.__len__:
            return ceil_div(len(loader), self.shard.count)
        length = len(loader.dataset)  # type: ignore[arg-type]
        return length // self.samples_per_step if loader.drop_last else ceil_div(length, self.samples_per_step)

    @property
    def samples_per_step(self) -> int:
        return (self.loader.batch_size or 1) * (self.shard.count if self.divide else 1)

    def iterate(self, position: Position) -> EpochIterator:
        needs_fetcher = not self.needs_own_iterator and (self.divide or self.loader.num_workers > 0)
        return FetchedEpochIterator(self, position) if needs_fetcher else DirectEpochIterator(self, position)

    def notes_to_save(self, position: Position) -> dict[str, Any]:
        loader = self.loader
        # Other workers start each epoch from a fresh copy of the dataset, and with fresh seeds.
        lives_on = position.batches is not None or loader.persistent_workers
        if self.to_load or not self.uses_dataset_state:
            states = self.to_load or [None] * self.workers
        elif not loader.num_workers:
            states = [loader.dataset.state_dict()]  # type: ignore[attr-defined]
        else:
            states = [self.reported.get(worker) if lives_on else None for worker in range(self.workers)]
        generator = loader.generator and generator_state(loader.generator)
        random = self.random if lives_on else {}
        return {**position.notes, "datasets": states, "generator": generator, "worker_random": random}

    def resume(self, position: Position, saved_samples_per_step: int, is_same_world: bool) -> None:
        notes, dataset = position.notes, self.loader.dataset
        if "datasets" not in notes:
            raise ValueError("This state is that of a loader over a map-style dataset, and this dataset is iterable.")
        states, generator = notes.pop("datasets"), notes.pop("generator")
        self.random, self.to_load = notes.pop("worker_random", {}), []
        if generator is not None and self.loader.generator is not None:
            set_generator_state(self.loader.generator, generator)
        if notes.get("resumes_itself"):
            pass
        elif len(states) == self.workers and (is_same_world or self.is_common):
            is_usable = self.uses_dataset_state and notes.get("is_one_to_one", True)
            # Hugging Face's state is for one epoch only, and at its end would make a repetition of that epoch empty.
            is_spent = position.batches is None and libraries.is_hugging_face_stream(dataset)
            self.to_load = states if is_usable and not is_spent and any(s is not None for s in states) else []
            if position.batches is not None and saved_samples_per_step != self.samples_per_step:
                position.batches = position.batches * saved_samples_per_step // self.samples_per_step
                notes["batches"] = [n * saved_samples_per_step // self.samples_per_step for n in notes["batches"]]
        elif position.batches is not None:
            self.warn(
                "The iterable dataset was saved with another number of workers or ranks, each of which had its own "
                "place in it. The epoch starts over, so the order of samples changes."
            )
            position.batches = None
        if position.batches is None:
            notes.clear()
        elif (
            position.batches and (self.to_load or notes.get("resumes_itself")) and libraries.state_omits_buffer(dataset)
        ):
            self.warn(
                "The state of a shuffled Hugging Face stream leaves out its shuffle buffer, so the resumed epoch loses "
                "the samples that were in it. For an exact resume pass replay=True to `setup_dataloaders`, and load "
                "this checkpoint again."
            )


class _StreamEpochIterator(EpochIterator):
    """What the two ways to read a stream have in common."""

    _driver: StreamDriver

    def __init__(self, driver: StreamDriver, position: Position) -> None:
        self._states = driver.to_load
        super().__init__(driver, position)
        self._is_from_state = bool(position.batches and self._states)
        self._draw_first_seed()
        own_seed = self._own_seed()
        self._stream_seed = derive_seed(driver.common_seed, position.epoch) if driver.is_common else own_seed

    def _restore_order(self) -> None:
        if "batches" not in self._notes or self._to_discard or self._resumes_itself:
            self._notes.update(self._start_of_epoch())

    def _start_of_epoch(self) -> dict[str, Any]:
        """How many batches each worker has delivered, which have ended, and whose turn it is."""
        workers = self._driver.workers
        return {"batches": [0] * workers, "is_done": [False] * workers, "turn": 0}

    def _worker_generator(self) -> Any:
        driver, position = self._driver, self.position
        if driver.is_common:
            return self._seed_generator(driver.common_seed, None, -1)
        seed, source = (position.seed, position.seed_source) if self._passes == 1 else self._later_seed()
        return self._seed_generator(seed, source, driver.shard.index)

    @abstractmethod
    def _later_seed(self) -> tuple[int, Any]:
        """The seed of a further iterator that a subclass asks for in the same loop."""

    def commit(self) -> None:
        self._driver.to_load = []

    def check_end(self) -> None:
        dataset, delivered = self._loader.dataset, self.position.batches or 0
        if not self._is_from_state or self._driver.has_own_iter or not isinstance(dataset, Sized):
            return
        # With drop_last, each worker may drop a short batch.
        expected = len(self._driver) - (self._driver.workers - 1) * self._loader.drop_last
        if delivered < expected:
            self._driver.warn(
                f"The resumed epoch ended after {delivered} of {expected} batches. If the state of "
                f"{type(dataset).__name__} leaves out samples that it has read ahead, such as those in a shuffle "
                "buffer, pass replay=True to `setup_dataloaders`."
            )

    def close(self) -> None:
        if self._batches is not None and (self._states or self._resumes_itself):
            libraries.forget_loaded_state(self._loader.dataset)
        super().close()


class DirectEpochIterator(_StreamEpochIterator):
    """Reads through the loader's own iterator. If that must be divided, each rank takes every n-th batch."""

    def __init__(self, driver: StreamDriver, position: Position) -> None:
        super().__init__(driver, position)
        self._is_subclass = driver.has_own_iter or driver.has_own_iterator
        self._is_plain = not (self._is_subclass or driver.divide)
        self._iterator: Any = None
        self._is_done = self._notes["is_done"] == [True]
        self.step = Step(driver.shard.index)
        seed = derive_seed(self._stream_seed, 0)
        always_seeded = driver.is_common or driver.shard.has_model_parallel_peers
        self._draws = RecordedDraws(lambda number: derive_seed(seed, number), always_seeded)
        if driver.has_own_iter and not driver.has_own_iterator:
            # Each call of `super().__iter__()` draws a seed.
            self._draws.always_probed = ("torch",)
        if self._notes.get("is_version_1"):
            self._notes.setdefault("draws", draws_of_version_1(position.batches or 0))
        if "draws" in self._notes:
            self._draws.load_state_dict(self._notes["draws"], from_start=bool(self._to_discard))

    def _must_replay(self) -> bool:
        return not self._states

    def _later_seed(self) -> tuple[int, Any]:
        return self._draw_seed()

    def notes_to_save(self) -> dict[str, Any]:
        notes = {**super().notes_to_save(), "draws": self._draws.state_dict()}
        notes["batches"] = [self.position.batches or 0] + [0] * (self._driver.workers - 1)
        if self._driver.uses_dataset_state:
            # A dataset may rewind at its end, which torch meets while it fills a short last batch.
            notes["is_done"] = [self._has_ended()]
        return notes

    def _has_ended(self) -> bool:
        return self._is_done or (self._iterator is not None and torch_compat.stream_has_ended(self._iterator))

    def close(self) -> None:
        self._is_done = self._driver.uses_dataset_state and self._has_ended()
        self._iterator = None
        super().close()

    def _make_iterator(self) -> Any:
        driver, loader = self._driver, self._loader
        self._passes += 1
        if self._keeps_workers and driver.kept is not None:
            torch_compat.restart_iterator(iterator := driver.kept, loader)
        else:
            attributes = {"generator": self._worker_generator(), "persistent_workers": self._keeps_workers}
            state = self._states[0] if self._states and self._passes == 1 else None
            with ReplacedAttributes(loader, attributes):
                iterator = load_and_iterate(
                    loader.dataset, state, self._is_from_state, lambda: torch_compat.new_iterator(loader)
                )
        if driver.has_own_iterator:
            return iterator
        self._iterator, driver.kept = iterator, iterator if self._keeps_workers else None

        def fetch() -> Any:
            batch = next(iterator)
            self._taken += 1
            return batch

        return WatchedIterator(iterator, fetch) if driver.has_own_iter else iterator

    def _call_iter(self) -> Any:
        """A dataset may draw in its `__iter__`, so that is part of the first recorded call."""
        return _NOT_CALLED

    def __next__(self) -> Any:
        if self._batches is None:
            if self._is_done and self._states:
                self._loader.dataset.load_state_dict(copy.deepcopy(self._states[0]))  # type: ignore[attr-defined]
                self._batches = iter(())
                raise StopIteration
            self._start()
            if self._draws.missed_draws:
                self._driver.warn(
                    f"{type(self._loader.dataset).__name__} began to draw from a global random generator in the middle "
                    "of the epoch, so reading it again gave other numbers, and samples may repeat or be missed. Give "
                    "it a generator of its own, seeded in `__iter__`."
                )
        # Most streams need none of what lies between here and torch's iterator, which would cost a tenth of the time.
        is_plain = self._is_plain and self._draws.pass_over()
        batch = next(self._batches) if is_plain else self._draws.call(self._fetch)
        self.position.batches = (self.position.batches or 0) + 1
        return batch

    def _fetch(self) -> Any:
        if self._batches is _NOT_CALLED:
            self._batches = super()._call_iter()
        if not self._driver.divide:
            return self._next_of_subclass() if self._is_subclass else next(self._batches)
        shard = self._driver.shard
        batches: list[Any] = []
        with contextlib.suppress(StopIteration):
            while len(batches) < shard.count:
                batches.append(self._next_of_subclass())
        if len(batches) < shard.count:
            # The loader's own state is now that of a finished epoch.
            self._batches, self.position.is_over = iter(()), True
        if not batches:
            raise StopIteration
        # A rank that is left without a batch still takes the step, as the others do.
        self.step = Step(shard.index, real=None if shard.index < len(batches) else 0)
        return batches[shard.index % len(batches)]


class _Requests:
    """The sampler of the loader over a `Fetcher`. Persistent workers outlast an epoch, so its requests are replaced."""

    current: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.current


def _unchanged(result: Any) -> Any:
    return result


class FetchedEpochIterator(_StreamEpochIterator):
    """Reads through a `Fetcher` in each worker, in the order in which torch's iterator takes their batches."""

    def __init__(self, driver: StreamDriver, position: Position) -> None:
        super().__init__(driver, position)
        # Where a subclass is run again from the epoch's start, its workers begin there too.
        self._progress = self._notes
        if not self._is_resumed:
            self._notes["start_of_workers"] = copy.deepcopy(driver.random) if self._keeps_workers else {}
        seed = self._stream_seed
        self._draws = RecordedDraws(lambda number: derive_seed(seed, "pass", number), candidates=["torch"])
        if "draws" in self._notes:
            self._draws.load_state_dict(self._notes["draws"], from_start=True)
        if not driver.has_own_iter:
            self._start()

    def _later_seed(self) -> tuple[int, Any]:
        return self._draws.call(self._draw_seed)

    def notes_to_save(self) -> dict[str, Any]:
        return {**super().notes_to_save(), "draws": self._draws.state_dict()}

    def _make_iterator(self) -> Any:
        self._passes += 1
        if self._passes > 1:
            self._progress, self._states = self._start_of_epoch(), []
        progress, results = self._progress, self._start_workers()

        def fetch() -> Any:
            while not all(progress["is_done"]):
                result: BatchResult | None = next(results)
                if result is not None and self._record(result, progress):
                    return result.batch
            raise StopIteration

        return WatchedIterator(self._driver, fetch)

    def _record(self, result: BatchResult, progress: dict[str, Any]) -> bool:
        driver, worker = self._driver, result.worker
        progress["is_done"][worker] = result.is_done
        driver.reported[worker] = result.state
        if result.random:
            driver.random.setdefault(worker, {}).update(result.random)
        if result.step is None:
            return False
        progress["batches"][worker] += 1
        progress["turn"] = (worker + 1) % len(progress["batches"])
        if driver.has_own_iter:
            self._take(result.batch, result.step)
        else:
            self.step = result.step
        return True

    def _start_workers(self) -> Iterator[Any]:
        driver, loader, progress = self._driver, self._loader, self._progress
        # torch hands out requests in turns from worker 0, so workers whose turn was over let one pass.
        first_round = [(start, worker >= progress["turn"]) for worker, start in enumerate(self._worker_starts())]
        inner: Any = driver.kept if self._keeps_workers else None
        if inner is None:
            fetcher: Any = Fetcher(loader, driver.shard, driver.divide)
            options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
            if not loader.num_workers:
                options.update(prefetch_factor=None, multiprocessing_context=None)
            inner = DataLoader(
                fetcher,
                batch_size=None,
                sampler=_Requests(),
                collate_fn=_unchanged,
                worker_init_fn=fetcher.init_worker,
                generator=self._worker_generator(),
                persistent_workers=self._keeps_workers,
                **options,
            )
            driver.kept = inner if self._keeps_workers else None
        inner.sampler.current = itertools.chain(first_round, itertools.repeat((None, True)))
        results: Iterator[Any] = iter(inner)
        return results

    def _worker_starts(self) -> list[StreamStart]:
        driver, progress, workers = self._driver, self._progress, self._driver.workers
        states = self._states or [None] * workers
        if self._states or not self._keeps_workers:
            driver.reported = dict(enumerate(states))
        if not self._keeps_workers and (not self._is_resumed or self._passes > 1):
            driver.random = {}
        at_start = self._notes.get("start_of_workers", {})
        # A worker that reads its stream again needs the random numbers of the epoch's start.
        random = [
            (at_start if state is None and self._passes == 1 else driver.random).get(worker, {})
            for worker, state in enumerate(states)
        ]
        is_seeded = not driver.is_alone or self._notes.get("is_version_1")
        stream_seed = self._stream_seed if self._passes == 1 else derive_seed(self._stream_seed, self._passes)
        reports_state = driver.uses_dataset_state and self._loader.num_workers > 0
        return [
            StreamStart(
                stream_seed=derive_seed(stream_seed, worker) if is_seeded else None,
                collate_seed=derive_seed(self._own_seed(), worker, "collate"),
                batches=progress["batches"][worker],
                state=states[worker],
                # Without a state the worker reads to its end again, which leaves its dataset as it was.
                is_done=progress["is_done"][worker] and states[worker] is not None,
                random=dict(random[worker]),
                epochs=self._epochs if self._keeps_workers else {},
                reports_state=reports_state,
                reports_random=reports_state or self._keeps_workers,
            )
            for worker in range(workers)
        ]

    def __next__(self) -> Any:
        if self._batches is None:
            self._start()
        if self._driver.has_own_iter:
            batch = self._next_of_subclass()
            if self._driver.divide and not self._passes:
                raise self._cannot_divide()
            self.step = self._step_of(batch)
        else:
            batch = next(self._batches)
        self.position.batches = (self.position.batches or 0) + 1
        return batch
