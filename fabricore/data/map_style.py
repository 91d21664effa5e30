"""Epochs of a loader over a map-style dataset. torch's iterator does the fetching, with this rank's indices."""

import collections
import contextlib
import itertools
import weakref
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from fabricore._utils import torch_compat
from fabricore._utils.rng import derive_seed, fork_rng, seed_cpu
from fabricore.data import libraries
from fabricore.data.fetch import BatchRequest
from fabricore.data.randomness import GENERATORS, RecordedDraws, draws_of_version_1
from fabricore.data.resume import EpochIterator, LoaderDriver, Position, ReplacedAttributes, WatchedIterator
from fabricore.data.sampler import DataShard, ShardedSampler, Step, parts_of
from fabricore.data.set_epoch import has_set_epoch
from fabricore.training.seed import Rank

# For each index that the loader has drawn and not yet delivered: its number from 1, its step, and the checksum so far.
_Pending = collections.deque[tuple[int, Step, int]]


class _IndexSampler:
    """The sampler that torch's iterator holds. With persistent workers it outlasts the epoch."""

    def __init__(self, driver: "MapDriver") -> None:
        # In a reference cycle, workers would live until the garbage collector runs, which it may do in a new worker.
        self._driver = weakref.ref(driver)
        self._plain: Iterable[Any] = driver.sampler.index_sampler

    def __iter__(self) -> Iterator[Any]:
        driver = self._driver()
        if driver is not None and driver.is_draining:
            return iter(())
        if driver is None or driver.running is None:
            # A loader that keeps its own iterator is being used without its set-up.
            return iter(self._plain)
        return driver.running.indices(for_iterator=True)

    def __len__(self) -> int:
        driver = self._driver()
        return len(self._plain if driver is None else driver.sampler)  # type: ignore[arg-type]


class _DividedSampler:
    """What a subclass of `DataLoader` finds in place of its sampler or batch sampler."""

    def __init__(self, original: Any, iterate: Callable[[], Iterator[Any]], length: Callable[[], int]) -> None:
        vars(self).update(_original=original, _iterate=iterate, _length=length)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Subclasses choose what to do by `isinstance`."""
        return type(self._original)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return self._length()  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_original"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)


class _CurrentEpoch(ReplacedAttributes):
    """Also tells the `_IndexSampler` whose indices it is asked for."""

    def __init__(self, epoch: "MapEpochIterator", driver: "MapDriver", attributes: Mapping[str, Any]) -> None:
        super().__init__(driver.loader, attributes)
        self._epoch, self._driver = epoch, driver

    def __enter__(self) -> None:
        super().__enter__()
        self._driver.running = self._epoch

    def __exit__(self, *_: object) -> None:
        self._driver.running = None
        super().__exit__()


class MapDriver(LoaderDriver):
    def __init__(
        self,
        loader: DataLoader[Any],
        shard: DataShard,
        rank: Rank,
        common_seed: int | None,
        replay: bool,
        sampler: ShardedSampler,
    ) -> None:
        self.sampler = sampler
        self.running: MapEpochIterator | None = None
        # Whether the loader is going through the rest of a loaded epoch that is over.
        self.is_draining = False
        super().__init__(loader, shard, rank, common_seed, replay)

    @property
    def watches_indices(self) -> bool:
        """False for a loader whose own iterator saves the state of its samplers, and which need not be divided."""
        return self.sampler.is_changed or not (self.has_own_iterator and self.uses_own_state)

    def epoch_groups(self) -> dict[str, Sequence[Any]]:
        parts = parts_of(self.sampler.sampler)
        if self.sampler.batch_size is not None:
            parts.insert(0, self.loader.batch_sampler)
        samplers = [part for part in parts if has_set_epoch(part)]
        return ({"sampler": samplers} if samplers else {}) | super().epoch_groups()

    def shown_attributes(self) -> dict[str, Any]:
        if self.sampler.division != "default":
            return {}
        sampler, batches = self.sampler.sampler, self.loader.batch_sampler
        if batches is None:
            return {"sampler": sampler}
        return {"sampler": sampler, "batch_sampler": _BatchesOf(batches, sampler)}

    def divided_samplers(
        self, steps: Callable[[], Iterator[Any]], items: Callable[[], Iterator[Any]]
    ) -> dict[str, Any]:
        """The loader's `sampler` and `batch_sampler` as its own code must see them, given how to iterate them."""
        sampler, shown = self.sampler, {**vars(self.loader), **self.shown_attributes()}
        name = "batch_sampler" if sampler.is_batched else "sampler"
        attributes = {name: _DividedSampler(shown[name], steps, sampler.__len__)}
        if sampler.batch_size is not None:
            attributes["sampler"] = _DividedSampler(sampler.sampler, items, sampler.count_items)
        return attributes

    def __len__(self) -> int:
        sampler = self.sampler
        sampler.refresh()
        if not sampler.is_changed:
            return len(self.loader)
        samplers = self.divided_samplers(lambda: (index for index, _ in sampler.steps()), sampler.items)
        with ReplacedAttributes(self.loader, samplers):
            return len(self.loader)

    @property
    def samples_per_step(self) -> int:
        return (self.sampler.batch_size or 1) * (1 if self.sampler.division == "whole" else self.shard.count)

    def iterate(self, position: Position) -> EpochIterator:
        self.sampler.refresh()
        return MapEpochIterator(self, position)

    def notes_to_save(self, position: Position) -> dict[str, Any]:
        return position.notes or {"sampler": self.sampler.snapshot()}

    def accepts_own_state(self, is_same_division: bool) -> bool:
        # An iterator's state counts this rank's steps, of which there are now more or fewer.
        return self.uses_own_state and (is_same_division or not (self.has_own_iterator and self.sampler.is_changed))

    def finish_loaded_epoch(self) -> None:
        name = "batch_sampler" if self.sampler.is_batched else "sampler"
        self.is_draining = True
        try:
            with ReplacedAttributes(self.loader, {name: _IndexSampler(self)} if self.watches_indices else {}):
                super().finish_loaded_epoch()
        finally:
            self.is_draining = False

    def resume(self, position: Position, saved_samples_per_step: int, is_same_world: bool) -> None:
        notes = position.notes
        if "sampler" not in notes:
            raise ValueError("This state is that of a loader over an iterable dataset, and this dataset is map-style.")
        if self.watches_indices or not notes.get("resumes_itself"):
            self.sampler.restore(notes["sampler"])
        if position.batches is None:
            notes.clear()
            return
        if saved_samples_per_step != self.samples_per_step or not is_same_world:
            position.batches = position.batches * saved_samples_per_step // self.samples_per_step
            notes["checksum"] = None
        if "random" in notes:
            is_common = self.sampler.division == "strided" and self.common_seed is not None
            start = notes.pop("random")
            notes["draws"] = draws_of_version_1(max(position.batches, 1), None if is_common else start)
        if notes.get("is_unordered") and not notes.get("resumes_itself"):
            self.warn(
                "The loader has in_order=False, so the batches that it had delivered are not known. The resumed epoch "
                "may repeat a few and miss as many. For an exact resume leave in_order=True."
            )


class _BatchesOf(BatchSampler):
    """The user's batch sampler over another sampler. Changes to its size reach the user's."""

    def __init__(self, original: Any, sampler: Any) -> None:
        vars(self).update(_original=original, sampler=sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_original"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)


class MapEpochIterator(EpochIterator):
    """Resumes by drawing the epoch's indices again, and loads nothing for those that are behind it."""

    _driver: MapDriver

    def __init__(self, driver: MapDriver, position: Position) -> None:
        self._sampler = driver.sampler
        super().__init__(driver, position)
        self._replaced = _CurrentEpoch(self, driver, self._replaced.attributes)
        self._pending: _Pending = collections.deque()
        self._is_subclass = driver.has_own_iter or driver.has_own_iterator
        self._seeds_in_rank = driver.shard.has_model_parallel_peers and not self._loader.num_workers
        # Whether the subclass has used its divided samplers, by itself or through an iterator.
        self._is_sampled = False
        self._saved_checksum, self._saved_batches = self._notes.get("checksum"), position.batches or 0
        self._draws = self._record_draws()
        self._is_eager = self._sampler.draws_in_iter and not self._notes.get("is_version_1")
        self._begun: Iterator[Any] | None = None
        self._generators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        if not self._is_subclass:
            # As torch's loader does, this starts the workers before the first batch is asked for.
            self._start()

    def _restore_order(self) -> None:
        if "sampler" not in self._notes:
            self._notes.update(sampler=self._sampler.snapshot(), checksum=None if self._is_resumed else 0)
        elif not self._resumes_itself:
            self._sampler.restore(self._notes["sampler"])

    def _record_draws(self) -> RecordedDraws:
        driver, position = self._driver, self.position
        is_common = self._sampler.division == "strided" and driver.common_seed is not None

        def seed_of(number: int) -> int:
            order = derive_seed("order", driver.common_seed if is_common else position.seed, position.epoch)
            return derive_seed(order, number)

        draws = RecordedDraws(seed_of, is_common, ["torch"] if self._sampler.is_predictable else GENERATORS)
        if "draws" in self._notes:
            draws.load_state_dict(self._notes["draws"], from_start=True)
        return draws

    def _replacements(self) -> dict[str, Any]:
        driver = self._driver
        # A subclass may go through its samplers by itself. It finds the plain ones where that needs no watching.
        is_watched = self._sampler.is_changed or not (self._sampler.is_predictable or driver.has_own_iterator)
        return driver.divided_samplers(self.indices, self._items) if driver.has_own_iter and is_watched else {}

    def notes_to_save(self) -> dict[str, Any]:
        return {**super().notes_to_save(), "draws": self._draws.state_dict()}

    def check_end(self) -> None:
        if not (self._resumes_itself and self._saved_batches):
            return
        with contextlib.suppress(TypeError):
            if self.position.batches == self._saved_batches + len(self._driver):
                self._driver.warn(
                    f"{type(self._loader).__name__}.load_state_dict did not bring back its place, so the resumed epoch "
                    "began again. Make it do so, or pass replay=True to `setup_dataloaders`."
                )

    def close(self) -> None:
        super().close()
        # An iterator that outlasts the loop would keep it alive through these.
        for generator in list(self._generators):
            # A subclass's thread may be running it.
            with contextlib.suppress(ValueError):
                generator.close()

    # The loader's side

    def _make_iterator(self) -> Any:
        driver, loader = self._driver, self._loader
        self._passes += 1
        self._is_sampled = True
        attributes: dict[str, Any] = {"persistent_workers": self._keeps_workers}
        if driver.watches_indices:
            attributes["batch_sampler" if self._sampler.is_batched else "sampler"] = _IndexSampler(driver)
        if loader.num_workers and not getattr(loader, "in_order", True):
            # Which rows are padding is known only for batches that come in order.
            attributes["in_order"] = self._sampler.division != "whole" and not driver.is_alone
            if not attributes["in_order"]:
                self._notes["is_unordered"] = True
        iterator = driver.kept if self._keeps_workers else None
        if iterator is not None:
            torch_compat.restart_iterator(iterator, loader)
        else:
            attributes["generator"] = self._prepare_pass()
            with ReplacedAttributes(loader, attributes):
                iterator = torch_compat.new_iterator(loader)
        if driver.has_own_iterator:
            return iterator
        driver.kept = iterator if self._keeps_workers else None
        pending = self._pending

        def fetch() -> Any:
            batch = self._fetch(iterator, pending)
            self._take(batch, self._pop(pending))
            return batch

        return WatchedIterator(iterator, fetch) if driver.has_own_iter else iterator

    def _prepare_pass(self) -> Any:
        """Make the draws of a new iterator, in torch's order. Returns the generator to make it with."""
        driver, position = self._driver, self.position
        if not driver.watches_indices:
            if driver.is_alone and not self._is_resumed and (position.seed is None or not self._keeps_workers):
                position.seed = 0
                return self._loader.generator
        elif self._is_eager:
            return self._draws.call(self._begin_sampler)
        return self._draws.call(self._worker_generator) if self._passes > 1 else self._worker_generator()

    def _begin_sampler(self) -> Any:
        self._begun = iter(self._sampler.index_sampler)
        return self._worker_generator()

    def _worker_generator(self) -> Any:
        if self._passes > 1:
            return self._seed_generator(*self._draw_seed(), self._driver.shard.index)
        has_generator = self._loader.generator not in (None, torch.default_generator)
        if self._is_resumed and "drew_seed" in self._notes and (has_generator or self._is_eager):
            # The generator is back at the epoch's start, and the sampler may draw from it next.
            self._draw_seed()
        self._draw_first_seed()
        return self._seed_generator(self.position.seed, self.position.seed_source, self._driver.shard.index)

    def indices(self, for_iterator: bool = False) -> Iterator[Any]:
        """One pass through the sampler, for torch's iterator or for a subclass that fetches by itself."""
        self._is_sampled = True
        self._pending = collections.deque()
        begun, self._begun = self._begun, None
        if self._is_eager and begun is None:
            begun = self._draws.call(lambda: iter(self._sampler.index_sampler))
        # An unknown iterator may fetch in threads, where nothing would unpickle a request.
        is_known = not self._driver.has_own_iterator or libraries.is_torchdata_loader(self._loader)
        as_requests = for_iterator and is_known and self._loader.num_workers > 0
        self._generators.add(indices := self._indices(self._sampler.steps(begun), self._pending, as_requests))
        return indices

    def _indices(
        self, steps: Iterator[tuple[Any, Step]], pending: _Pending, as_requests: bool
    ) -> Generator[Any, None, None]:
        behind, self._to_skip = self._to_skip, 0
        is_checked, checksum = not self._sampler.is_predictable, 0
        seed = self._own_seed() if self._passes < 2 else derive_seed(self._own_seed(), self._passes)
        # Each persistent worker needs the epoch once, and the first requests go to each in turn.
        told = behind + self._loader.num_workers if self._keeps_workers else 0
        offset = 0
        for number, (index, step) in enumerate(self._recorded(steps), 1):
            if is_checked:
                checksum = zlib.crc32(repr(index).encode(), checksum)
            if number == 1 and self._passes < 2:
                offset = self._steps_before(checksum)
            if number > behind:
                pending.append((number + offset, step, checksum))
                if as_requests:
                    index = BatchRequest(
                        index, derive_seed(seed, number + offset), self._epochs if number <= told else None
                    )
                yield index
            elif number == behind:
                self._check_order(checksum)

    def _steps_before(self, first_checksum: int) -> int:
        """A loader that resumes itself either drops the steps that are behind it, or has its sampler start later."""
        starts_later = self._notes.setdefault("first_checksum", first_checksum) != first_checksum
        return self._saved_batches if self._resumes_itself and starts_later else 0

    def _items(self) -> Iterator[Any]:
        self._is_sampled = True
        return self._recorded(self._sampler.items())

    def _recorded(self, items: Iterator[Any]) -> Iterator[Any]:
        def recorded() -> Iterator[Any]:
            end = object()
            while (item := self._draws.call(lambda: next(items, end))) is not end:
                is_last = self._sampler.has_drawn_all
                yield item
                if is_last:
                    return

        return itertools.chain(recorded(), items)

    def _check_order(self, checksum: int) -> None:
        if self._saved_checksum not in (checksum, None):
            self._driver.warn(
                f"{type(self._sampler.sampler).__name__} gives another order than before the checkpoint, so this "
                "epoch repeats some samples and misses others. Derive its order from `set_epoch`, or give it "
                "`state_dict` and `load_state_dict`."
            )

    # The loop's side

    def _start(self) -> None:
        super()._start()
        if self._to_discard:
            self._check_order(self._notes["checksum"])

    def __next__(self) -> Any:
        if self._batches is None:
            self._start()
        if not self._seeds_in_rank:
            return self._next()
        with fork_rng():
            seed_cpu(derive_seed(self._own_seed(), (self.position.batches or 0) + 1))
            return self._next()

    def _next(self) -> Any:
        position = self.position
        if not self._is_subclass:
            batch = self._fetch(self._batches, self._pending)
            position.batches, step, self._notes["checksum"] = self._pending.popleft()
            if "is_unordered" not in self._notes:
                self.step = step
            return batch
        batch, delivered = self._next_of_subclass(), position.batches or 0
        if self._sampler.is_changed and not self._is_sampled:
            raise self._cannot_divide()
        if self._passes and not self._driver.has_own_iterator:
            self.step = self._step_of(batch)
        else:
            while self._pending and self._resumes_itself and self._pending[0][0] <= delivered:
                self._pending.popleft()
            self.step = self._pop(self._pending) if self._pending else self._sampler.step_at(delivered)
            self.step = Step(self.step.shard, None, self.step.real, self.step.interleaved)
            self._taken = -1
        position.batches = delivered + 1
        return batch

    def _fetch(self, iterator: Any, pending: _Pending) -> Any:
        try:
            return next(iterator)
        except Exception:
            # torch's iterator goes on with the next batch after one that could not be loaded.
            if pending:
                pending.popleft()
            raise

    def _pop(self, pending: _Pending) -> Step:
        _, step, self._notes["checksum"] = pending.popleft()
        return step
