"""One epoch of a user's loader, from its start or from a saved position.

The user's own loader object is iterated. While its code runs, a few of its attributes are replaced, as a `with` block
would, and at all other times it is as the user made it.
"""

import collections
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterDataPipe

from fabricore._utils import torch_compat
from fabricore._utils.rng import derive_seed, fork_rng
from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.tree import Stateful
from fabricore.data import libraries
from fabricore.data.randomness import get_states, set_states
from fabricore.data.sampler import DataShard, Step
from fabricore.data.set_epoch import EpochSetter, dataset_group, datasets_with_epochs
from fabricore.errors import UsageError
from fabricore.training.seed import Rank

_ABSENT = object()


@dataclasses.dataclass
class Position:
    """How far a loader has come. This is what checkpoints hold, so the fields must keep their names and meanings."""

    epoch: int = 0
    # Delivered in this epoch, or `None` before it has begun.
    batches: int | None = None
    # The seed that torch's loader draws for its workers, and the state of the generator that it was drawn from.
    seed: int | None = None
    seed_source: torch.Tensor | None = None
    # What else the epoch's batches depend on. Its keys differ between the kinds of dataset.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Whether the loader has run out of batches, and stays in the epoch because other ranks have not.
    is_over: bool = False

    def before(self, epoch: int) -> "Position":
        """Persistent workers keep their seed from one epoch to the next."""
        return Position(epoch, None, self.seed, self.seed_source)


class ReplacedAttributes:
    """A reusable context in which `obj` has these attributes. It bypasses `DataLoader.__setattr__`, which refuses."""

    def __init__(self, obj: Any, attributes: Mapping[str, Any]) -> None:
        self._namespace, self.attributes = vars(obj), attributes

    def __enter__(self) -> None:
        self._originals = [(name, self._namespace.get(name, _ABSENT)) for name in self.attributes]
        self._namespace.update(self.attributes)

    def __exit__(self, *_: object) -> None:
        for name, value in self._originals:
            if value is _ABSENT:
                del self._namespace[name]
            else:
                self._namespace[name] = value


class LoaderDriver(ABC):
    """A user's loader on one rank: how it is divided, and what lasts from one epoch to the next.

    `common_seed` is the same on every rank, or `None` if this loader does not concern the others.
    """

    def __init__(
        self, loader: DataLoader[Any], shard: DataShard, rank: Rank, common_seed: int | None, replay: bool
    ) -> None:
        self.loader, self.shard, self.common_seed, self.replay = loader, shard, common_seed, replay
        self.rank, self.is_alone = rank.global_rank, rank.world_size == 1
        self.has_own_iter = type(loader).__iter__ is not DataLoader.__iter__
        self.has_own_iterator = torch_compat.has_own_iterator(loader)
        # Whether the loader is saved and resumed through its own `state_dict`.
        self.uses_own_state = isinstance(loader, Stateful) and not replay
        # What holds the persistent workers. They are not those of the plain loader, whose batches are not divided.
        self.kept: Any = None
        self.epoch_setter = EpochSetter(self.epoch_groups())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "kept": None}

    def epoch_groups(self) -> dict[str, Sequence[Any]]:
        """The objects whose `set_epoch` is to be called."""
        datasets = [] if libraries.is_litdata_loader(self.loader) else datasets_with_epochs(self.loader.dataset)
        return {dataset_group(number): [dataset] for number, dataset in enumerate(datasets)}

    def warn(self, message: str) -> None:
        warn_once_for_job(self.rank, message)

    def shown_attributes(self) -> dict[str, Any]:
        """Those in which the set-up loader differs from the plain one."""
        return {}

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def samples_per_step(self) -> int:
        """Over all shards. Batches of unknown size count as one sample."""

    @abstractmethod
    def iterate(self, position: Position) -> "EpochIterator":
        """The rest of the epoch, which begins here if `position.notes` is empty."""

    @abstractmethod
    def notes_to_save(self, position: Position) -> dict[str, Any]: ...

    @abstractmethod
    def resume(self, position: Position, saved_samples_per_step: int, is_same_world: bool) -> None:
        """Take over a saved position, and adjust it to what has changed since."""

    def accepts_own_state(self, is_same_division: bool) -> bool:
        """Whether the loader's own state, saved with the same world and batch sizes or not, can be loaded into it."""
        return self.uses_own_state

    def finish_loaded_epoch(self) -> None:
        """The loader's own state, which it has just loaded, is from the end of an epoch."""
        with fork_rng(), ReplacedAttributes(self.loader, {"generator": None}):
            libraries.finish_loaded_epoch(self.loader)


class EpochIterator(ABC):
    """One loop over the user's loader. `step` describes the batch that it returned last.

    A subclass of `DataLoader` may drop, merge or read ahead the batches that it gets from `super().__iter__()`. While
    it has passed on exactly one for each, a resumed epoch skips the batches before they are loaded. Otherwise it runs
    the subclass from the epoch's start and discards what was delivered before.
    """

    def __init__(self, driver: LoaderDriver, position: Position) -> None:
        self._driver, self._loader, self.position = driver, driver.loader, position
        notes = self._notes = position.notes
        self._is_resumed = bool(notes)
        self._keeps_workers = self._loader.persistent_workers and self._loader.num_workers > 0
        behind = position.batches or 0
        self._resumes_itself = bool(notes.get("resumes_itself"))
        self._to_discard = behind if not self._resumes_itself and self._must_replay() else 0
        self._to_skip = 0 if self._resumes_itself or self._to_discard else behind
        # The batches that a subclass has taken from `super().__iter__()`: their count, the steps of those that it has
        # not passed on, and the last one.
        self._taken = behind - self._to_discard
        self._taken_steps: collections.deque[Step] = collections.deque()
        self._last_taken: Any = _ABSENT
        # How often the loader has asked for an iterator.
        self._passes = 0
        self._batches: Any = None
        self.step = Step(driver.shard.index)
        self._set_epochs()
        attributes = {torch_compat.ITERATOR_FACTORY: self._make_iterator, **self._replacements()}
        if not driver.has_own_iterator:
            # So that `DataLoader.__iter__` neither keeps our iterator nor returns one of the plain loader's.
            attributes["persistent_workers"] = False
        self._replaced = ReplacedAttributes(self._loader, attributes)

    def _must_replay(self) -> bool:
        driver = self._driver
        is_subclass = driver.has_own_iter or driver.has_own_iterator
        return (is_subclass and driver.replay) or not self._notes.get("is_one_to_one", True)

    def _set_epochs(self) -> None:
        driver, groups = self._driver, self._driver.epoch_groups()
        chosen = driver.epoch_setter.state_dict(groups)
        self._restore_order()
        if self._notes.get("is_version_1"):
            # Its datasets were not told the epoch, and their saved states belong to the one that they had.
            groups = {name: group for name, group in groups.items() if not name.startswith("dataset")}
        self._epochs = driver.epoch_setter.set_epoch(groups, self.position.epoch, chosen["users"])
        self._notes["epochs"] = chosen

    @abstractmethod
    def _restore_order(self) -> None:
        """Record what the order of a new epoch depends on, or bring that back for a resumed one."""

    def _replacements(self) -> dict[str, Any]:
        """Attributes that the loader has while its code runs."""
        return {}

    @abstractmethod
    def _make_iterator(self) -> Any:
        """What `DataLoader.__iter__` returns."""

    @abstractmethod
    def __next__(self) -> Any: ...

    def __iter__(self) -> Iterator[Any]:
        return self

    def notes_to_save(self) -> dict[str, Any]:
        notes = dict(self._notes)
        if self._driver.has_own_iter and self._batches is not None:
            notes["is_one_to_one"] = self._passes == 1 and self._taken == self.position.batches
        return notes

    def commit(self) -> None:  # noqa: B027
        """The first batch is asked for. Until now the loop could be dropped without a trace."""

    @abstractmethod
    def check_end(self) -> None:
        """Warn if an epoch that was resumed through the user's own state has come out too long or too short."""

    def close(self) -> None:
        """End the workers, unless they persist. The loop's notes can still be saved."""
        self._batches, self._last_taken, self._replaced = iter(()), _ABSENT, ReplacedAttributes(self._loader, {})

    # Driving a subclass

    def _start(self) -> None:
        """Call the loader's `__iter__`, and discard what it had delivered before a checkpoint."""
        if not self._to_discard:
            if self._driver.has_own_iter and not self._is_resumed:
                self._notes["start_random"] = get_states()
            self._batches = self._call_iter()
            return
        delivered, self.position.batches = self.position.batches, 0
        libraries.set_loader_epoch(self._loader, self.position.epoch)
        # The restored generators already include what these batches draw.
        with fork_rng():
            set_states(self._notes.get("start_random", {}))
            self._batches = self._call_iter()
            try:
                for _ in range(self._to_discard):
                    next(self)
            except StopIteration:
                self._batches = iter(())
        self.position.batches = delivered

    def _call_iter(self) -> Any:
        with self._replaced:
            return iter(self._loader)

    def _next_of_subclass(self) -> Any:
        with self._replaced:
            return next(self._batches)

    def _take(self, batch: Any, step: Step) -> None:
        """Record a batch that the subclass gets from `super().__iter__()`."""
        self._taken += 1
        self._taken_steps.append(step)
        self._last_taken = batch

    def _step_of(self, batch: Any) -> Step:
        """The step of a batch that the subclass yields. Unless it is the last one taken, they are assumed in order."""
        steps, step = self._taken_steps, self.step
        for _ in range(len(steps) if batch is self._last_taken else min(len(steps), 1)):
            step = steps.popleft()
        self._last_taken = _ABSENT
        # The subclass may have changed the number of rows, which matters only where some are padding.
        is_padded = step.real is not None and step.real != step.rows
        return step if is_padded else Step(step.shard, None, None, step.interleaved)

    def _cannot_divide(self) -> UsageError:
        return UsageError(
            f"{type(self._loader).__name__}.__iter__ uses neither that of DataLoader nor the loader's sampler, so its "
            "batches cannot be divided among the ranks. Divide them yourself, and pass use_distributed_sampler=False."
        )

    # Seeds

    def _draw_seed(self) -> tuple[int, torch.Tensor | None]:
        """The draw that torch's loader makes, so that dropout and shuffling get the numbers that they would there."""
        generator = self._loader.generator
        is_reusable = self._driver.is_alone and torch_compat.default_device().type == "cpu"
        source = (generator or torch.default_generator).get_state() if is_reusable else None
        for _ in range(2 if isinstance(self._loader.dataset, IterDataPipe) else 1):
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        return seed, source

    def _draw_first_seed(self) -> None:
        position = self.position
        if position.seed is None or not (self._is_resumed or self._keeps_workers):
            position.seed, position.seed_source = self._draw_seed()
            self._notes["drew_seed"] = True

    def _seed_generator(self, seed: int | None, source: torch.Tensor | None, shard: int) -> torch.Generator:
        """The generator for `get_worker_info().seed`. One rank gets plain torch's, and several get distinct ones."""
        if source is not None and self._driver.is_alone:
            generator = torch.Generator()
            generator.set_state(source)
            return generator
        seed = derive_seed(seed, None if self._keeps_workers else self.position.epoch, shard)
        return torch.Generator(torch_compat.default_device()).manual_seed(seed)

    def _own_seed(self) -> int:
        """Distinct by shard and epoch, and equal for ranks that have the same shard."""
        driver = self._driver
        is_common = driver.shard.has_model_parallel_peers and driver.common_seed is not None
        seed = driver.common_seed if is_common else self.position.seed
        return derive_seed(seed, self.position.epoch, driver.shard.index)


class WatchedIterator:
    """What a subclass gets from `super().__iter__()`. `fetch` returns the next batch, and records its step."""

    def __init__(self, iterator: Any, fetch: Any) -> None:
        self._iterator, self._fetch = iterator, fetch

    def __iter__(self) -> "WatchedIterator":
        return self

    def __next__(self) -> Any:
        return self._fetch()

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)
