"""One epoch of batches from its start or from a saved position, for each of the two kinds of dataset."""

import collections
import copy
import dataclasses
import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from fabricore._utils.rng import RngState, derive_seed, fork_rng, generator_state, seed_cpu, set_generator_state
from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.tree import Stateful
from fabricore.data.fetch import BatchResult, MapFetcher, Start, StreamFetcher
from fabricore.data.sampler import DataShard, ShardedSampler, Step, ceil_div


@dataclasses.dataclass
class Position:
    """How far a loader has come. This is what checkpoints hold, so the fields must keep their names and meanings."""

    epoch: int = 0
    # Delivered in this epoch, or `None` before it has begun.
    batches: int | None = None
    # Drawn by this rank when the epoch began.
    seed: int | None = None
    # The feed's own notes on this epoch.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)


class _Orders:
    """The sampler of torch's loader. Persistent workers outlive an epoch, so its orders are replaced."""

    current: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.current


def _unchanged(batch: Any) -> Any:
    return batch


class EpochIterator(ABC):
    """`common_seed` is the same on every rank, or `None` if this loader does not concern the others."""

    def __init__(self, loader: DataLoader[Any], sharing: DataShard, rank: int, common_seed: int | None) -> None:
        self.loader = loader
        self.sharing = sharing
        self.common_seed = common_seed
        self._rank = rank
        self._kept: DataLoader[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}

    @property
    def keeps_workers(self) -> bool:
        return self.loader.persistent_workers and self.loader.num_workers > 0

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def samples_per_step(self) -> int:
        """Over all shares. Batches of unknown size count as one sample."""

    @abstractmethod
    def batches(self, position: Position) -> Iterator[tuple[Any, Step]]:
        """The rest of the epoch, which begins here if `position.notes` is empty."""

    @abstractmethod
    def notes_to_save(self, position: Position) -> dict[str, Any]: ...

    @abstractmethod
    def resume(self, position: Position, saved_samples_per_step: int, is_same_world: bool) -> None:
        """Take over a saved position, and adjust it to what has changed since."""

    def _own_seed(self, position: Position) -> int:
        """Distinct by share and epoch, and equal for ranks that have the same share."""
        is_common = self.sharing.has_model_parallel_peers and self.common_seed is not None
        return derive_seed(self.common_seed if is_common else position.seed, position.epoch, self.sharing.index)

    def _fetch(self, source: Any, orders: Iterator[Any], worker_seed: int) -> Iterator[Any]:
        loader, inner = self.loader, self._kept
        if inner is None:
            names = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "persistent_workers")
            options = {name: getattr(loader, name) for name in names}
            if loader.num_workers:
                options["prefetch_factor"] = loader.prefetch_factor
                options["multiprocessing_context"] = loader.multiprocessing_context
            generator = torch.Generator(torch.get_default_device()).manual_seed(worker_seed)
            inner = DataLoader(source, None, sampler=_Orders(), collate_fn=_unchanged, generator=generator, **options)
            self._kept = inner if self.keeps_workers else None
        inner.sampler.current = orders  # type: ignore[attr-defined]
        return iter(inner)

    def _worker_seed(self, seed: int | None, position: Position, share: int) -> int:
        """`get_worker_info().seed`, which persistent workers get only once."""
        return derive_seed(seed, None if self.keeps_workers else position.epoch, share)


class MapEpochIterator(EpochIterator):
    """Resumes by drawing the epoch's indices again, and loads nothing for those that are behind it."""

    def __init__(
        self, loader: DataLoader[Any], sharing: DataShard, rank: int, common_seed: int | None, ordering: ShardedSampler
    ) -> None:
        super().__init__(loader, sharing, rank, common_seed)
        self.ordering = ordering

    def __len__(self) -> int:
        return len(self.ordering)

    @property
    def samples_per_step(self) -> int:
        return (self.ordering.batch_size or 1) * (self.sharing.count if self.ordering.is_divided else 1)

    def batches(self, position: Position) -> Iterator[tuple[Any, Step]]:
        notes, is_resumed = position.notes, bool(position.notes)
        if is_resumed:
            self.ordering.restore(notes["sampler"])
        else:
            notes.update(sampler=self.ordering.snapshot(), random=RngState.capture().to_dict(), checksum=0)
        self.ordering.set_epoch(position.epoch)
        pending: collections.deque[tuple[Step, int]] = collections.deque()
        seed, is_seeded = self._own_seed(position), self.loader.num_workers > 0 or self.sharing.has_model_parallel_peers
        behind, expected = position.batches or 0, notes["checksum"]

        def orders() -> Iterator[tuple[Any, int | None]]:
            checksum = 0
            for number, (index, step) in enumerate(self._steps(position, is_resumed), 1):
                if not self.ordering.is_predictable:
                    checksum = zlib.crc32(repr(index).encode(), checksum)
                if number > behind:
                    pending.append((step, checksum))
                    yield index, derive_seed(seed, number) if is_seeded else None
                elif number == behind and expected not in (checksum, None):
                    warn_once_for_job(
                        self._rank,
                        f"{type(self.ordering.sampler).__name__} gives another order than before the checkpoint, so "
                        "this epoch repeats some samples and misses others. Derive its order from `set_epoch`, or "
                        "give it `state_dict` and `load_state_dict`.",
                    )

        worker_seed = self._worker_seed(position.seed, position, self.sharing.index)
        for batch in self._fetch(MapFetcher(self.loader), orders(), worker_seed):
            step, notes["checksum"] = pending.popleft()
            yield batch, step

    def _steps(self, position: Position, is_resumed: bool) -> Iterator[tuple[Any, Step]]:
        """The sampler's steps, with what it draws from the global generators made repeatable."""
        steps, is_common = self.ordering.steps(), self.ordering.is_dealt and self.common_seed is not None
        seed = derive_seed("order", self.common_seed if is_common else position.seed, position.epoch)
        for number in itertools.count():
            if number == 0 and not is_common and not is_resumed:
                # As in plain torch, so that the order and the random numbers that follow are the same as there.
                step = next(steps, None)
            elif number > 0 and self.ordering.is_predictable:
                yield from steps
                return
            else:
                with fork_rng():
                    if number == 0 and not is_common:
                        RngState.from_dict(position.notes["random"]).restore()
                    else:
                        seed_cpu(derive_seed(seed, number))
                    step = next(steps, None)
            if step is None:
                return
            yield step

    def notes_to_save(self, position: Position) -> dict[str, Any]:
        return dict(position.notes) or {"sampler": self.ordering.snapshot()}

    def resume(self, position: Position, saved_samples_per_step: int, is_same_world: bool) -> None:
        if "sampler" not in position.notes:
            raise ValueError("This state is that of a loader over an iterable dataset, and this dataset is map-style.")
        self.ordering.restore(position.notes["sampler"])
        if position.batches is None:
            position.notes.clear()
        elif saved_samples_per_step != self.samples_per_step or not is_same_world:
            position.batches = position.batches * saved_samples_per_step // self.samples_per_step
            position.notes["checksum"] = None


class StreamEpochIterator(EpochIterator):
    """Each worker resumes from its dataset's `state_dict`, or else reads its stream again up to where it was."""

    def __init__(
        self, loader: DataLoader[Any], sharing: DataShard, rank: int, common_seed: int | None, divide: bool
    ) -> None:
        super().__init__(loader, sharing, rank, common_seed)
        self._divide = divide
        # By worker: the states that the next epoch must start from, and those that the workers last reported.
        self._to_load: list[Any] = []
        self._reported: dict[int, Any] = {}

    @property
    def _workers(self) -> int:
        return max(self.loader.num_workers, 1)

    def __len__(self) -> int:
        length = len(self.loader.dataset)  # type: ignore[arg-type]
        return length // self.samples_per_step if self.loader.drop_last else ceil_div(length, self.samples_per_step)

    @property
    def samples_per_step(self) -> int:
        return (self.loader.batch_size or 1) * (self.sharing.count if self._divide else 1)

    def batches(self, position: Position) -> Iterator[tuple[Any, Step]]:
        notes, workers = position.notes, self._workers
        if not notes:
            notes.update(batches=[0] * workers, is_done=[False] * workers, turn=0)
        states, self._to_load = self._to_load or [None] * workers, []
        self._reported = dict(enumerate(states)) if any(states) or not self.keeps_workers else self._reported
        own_seed, is_common = self._own_seed(position), self._divide and self.common_seed is not None
        seed = derive_seed(self.common_seed, position.epoch) if is_common else own_seed
        # torch hands out orders in turns from worker 0, so workers whose turn was over let one pass.
        first_round = [
            (
                Start(derive_seed(seed, worker), derive_seed(own_seed, worker, "collate"), *where),
                worker >= notes["turn"],
            )
            for worker, where in enumerate(zip(notes["batches"], states, notes["is_done"], strict=True))
        ]
        orders = itertools.chain(first_round, itertools.repeat((None, True)))
        base, share = (self.common_seed, -1) if is_common else (position.seed, self.sharing.index)
        source = StreamFetcher(self.loader, self.sharing, self._divide)
        delivery: BatchResult | None
        for delivery in self._fetch(source, orders, self._worker_seed(base, position, share)):
            if delivery is None:
                continue
            notes["is_done"][delivery.worker] = delivery.is_done
            self._reported[delivery.worker] = delivery.state
            if delivery.step is not None:
                notes["batches"][delivery.worker] += 1
                notes["turn"] = (delivery.worker + 1) % workers
                yield delivery.batch, delivery.step
            if all(notes["is_done"]):
                return

    def notes_to_save(self, position: Position) -> dict[str, Any]:
        dataset: Any = self.loader.dataset
        if self._to_load:
            states = self._to_load
        elif not self.loader.num_workers:
            states = [dataset.state_dict() if isinstance(dataset, Stateful) else None]
        else:
            # Other workers start each epoch from a fresh copy of the dataset.
            lives_on = position.batches is not None or self.keeps_workers
            states = [self._reported.get(worker) if lives_on else None for worker in range(self._workers)]
        generator = self.loader.generator and generator_state(self.loader.generator)
        return copy.deepcopy({**position.notes, "datasets": states, "generator": generator})

    def resume(self, position: Position, saved_samples_per_step: int, is_same_world: bool) -> None:
        notes = position.notes
        if "datasets" not in notes:
            raise ValueError("This state is that of a loader over a map-style dataset, and this dataset is iterable.")
        states, generator = notes.pop("datasets"), notes.pop("generator")
        if generator is not None and self.loader.generator is not None:
            set_generator_state(self.loader.generator, generator)
        if len(states) == self._workers and (is_same_world or self._divide):
            self._to_load = states if isinstance(self.loader.dataset, Stateful) else []
            if notes:
                notes["batches"] = [n * saved_samples_per_step // self.samples_per_step for n in notes["batches"]]
        elif position.batches is not None:
            warn_once_for_job(
                self._rank,
                "The iterable dataset was saved with another number of workers or ranks, each of which had its own "
                "place in it. The epoch starts over, so the order of samples changes.",
            )
            position.batches = None
            notes.clear()
