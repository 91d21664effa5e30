"""What all kinds of loader have in common: a `Feed` for the loader's lifetime, and an `Epoch` for each loop.

The user's own loader object is iterated. While its code runs, a few of its attributes are replaced, as a `with` block
would, and at all other times it is as the user made it.
"""

import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterDataPipe

from fabricore._utils import torch_compat
from fabricore._utils.rng import derive_seed
from fabricore._utils.tree import Stateful
from fabricore.data import libraries
from fabricore.data.position import Division, Layout, LoaderState, Position, Progress
from fabricore.data.randomness import OwnGenerators
from fabricore.data.reader import SKIP_THE_REST
from fabricore.data.set_epoch import EpochTeller, Groups, dataset_groups
from fabricore.data.share import DataShard, Share, Step
from fabricore.errors import UsageError
from fabricore.training.seed import loop_randomness

# Given the steps of a map-style loader, yields those to load. It is not called where all must be read.
Select = Callable[[Iterator[Any]], Iterator[Any]]

_ABSENT = object()
_open_epochs: "weakref.WeakSet[Epoch]" = weakref.WeakSet()


class ReplacedAttributes:
    """A reusable context in which `obj` has these attributes. It bypasses `DataLoader.__setattr__`, which refuses."""

    def __init__(self, obj: Any, attributes: Mapping[str, Any]) -> None:
        self._namespace, self._attributes = vars(obj), attributes

    def __enter__(self) -> None:
        self._originals = [(name, self._namespace.get(name, _ABSENT)) for name in self._attributes]
        self._namespace.update(self._attributes)

    def __exit__(self, *_: object) -> None:
        for name, value in self._originals:
            if value is _ABSENT:
                del self._namespace[name]
            else:
                self._namespace[name] = value


class Feed(ABC):
    """A user's loader on one rank: how it is divided, and what lasts from one epoch to the next."""

    # Whether this is the view of a feed through which `windows` reads.
    is_for_windows = False

    def __init__(self, loader: DataLoader[Any], shard: DataShard, is_alone: bool, replay: bool) -> None:
        self.loader, self.shard, self.is_alone = loader, shard, is_alone
        self.division: Division = "whole"
        # The same on every rank, or `None` if this loader does not concern the others.
        self.common_seed: int | None = None
        # Like that, but a loader on one device has it too, and the same one.
        self.job_seed = 0
        # Whether the ranks' orders are expected to be equal, though nothing makes them so.
        self.compares_orders = False
        # Whether each rank is expected to have other samples, and no epoch has yet shown that.
        self.compares_samples = False
        self.has_own_iter = type(loader).__iter__ is not DataLoader.__iter__
        self.has_own_iterator = torch_compat.has_own_iterator(loader)
        self.replay = replay or libraries.state_omits_buffer(loader.dataset)
        self.uses_own_state = isinstance(loader, Stateful) and not self.replay
        # Whether a state from between two epochs was loaded, and no loop has begun since.
        self.may_be_spent = False
        # Whether this rank had begun the next epoch before, alone.
        self.is_repeating = False
        # What holds the persistent workers. They are not those of the plain loader, whose batches are not divided.
        self.kept: Any = None
        # Read once, since it is replaced while the loader's code runs.
        self._is_persistent = loader.persistent_workers
        self.epochs = EpochTeller(self.epoch_groups())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "kept": None}

    @property
    def is_divided(self) -> bool:
        return self.shard.count > 1 and self.division != "whole"

    @property
    def keeps_workers(self) -> bool:
        return self._is_persistent and self.loader.num_workers > 0

    @property
    def interleaves(self) -> bool:
        """Whether the shards take samples in turns, as opposed to whole batches."""
        return self.division == "shared" and self.share().batch_size is not None

    def epoch_groups(self) -> Groups:
        """The objects whose `set_epoch` is to be called."""
        return {} if libraries.is_litdata_loader(self.loader) else dataset_groups(self.loader.dataset)

    def shown_attributes(self) -> dict[str, Any]:
        """Those in which the set-up loader differs from the plain one."""
        return {}

    def snapshot(self) -> dict[str, Any]:
        """What the next epoch's order depends on, apart from its number and the global generators."""
        return {"generators": OwnGenerators({"loader": self.loader.generator}).get()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        OwnGenerators({"loader": self.loader.generator}).set(snapshot["generators"])

    def save_between_epochs(self, state: LoaderState) -> None:
        state.snapshot = self.snapshot()

    def load(self, state: LoaderState) -> None:
        """Bring back what the user's objects hold."""
        position, progress = state.position, state.position.progress
        if (snapshot := state.snapshot if progress is None else progress.snapshot) is not None:
            self.restore(snapshot)
        self.may_be_spent = progress is None
        if state.own is not None and self.uses_own_state and self.fits(state.layout, is_own_state=True):
            self.load_own_state(state.own.thaw(), progress)
            if progress is not None and progress.batches and libraries.skips_to_next_epoch(self.loader):
                position.progress, position.is_over = None, True
        else:
            libraries.set_loader_epoch(self.loader, position.epoch + position.is_over)

    def load_own_state(self, state: Any, progress: Progress | None) -> None:
        libraries.load_loader_state(self.loader, state)

    def go_back(self, progress: Progress) -> None:
        """Undo an epoch that is given up. A loader or stream would go on from its state in the next loop."""
        start = progress.outer and progress.outer.start
        own = start.state.thaw()[0] if start and start.state else []
        if libraries.is_torchdata_loader(self.loader):
            own = [{}]
        if own and self.uses_own_state:
            libraries.load_loader_state(self.loader, own[0])
        self.may_be_spent = True

    def fits(self, saved: Layout, is_own_state: bool = False) -> bool:
        """Whether this rank reads the order that a rank with the `saved` layout read."""
        now = self.layout()
        if is_own_state and self.has_own_iterator and saved.workers != now.workers:
            return False
        if saved.shards == now.shards and saved.division in (now.division, "whole"):
            return True
        return all(layout.division == "shared" or layout.shards == 1 for layout in (saved, now))

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def share(self) -> Share: ...

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def begin(self, position: Position, select: Select | None = None) -> "Epoch":
        """The rest of the epoch, which starts here unless `position.progress` is a saved one."""

    def steps_done(self, progress: Progress) -> int:
        """How many steps of the present size the epoch has behind it."""
        saved, now = progress.layout, self.layout()
        if (saved.shards, saved.batch_size) == (now.shards, now.batch_size):
            return progress.batches
        items = sum(place.items for place in progress.places or filter(None, [progress.outer]))
        return self._steps_in(items)

    def _steps_in(self, items: int) -> int:
        return items // self.share().step_size


class Epoch:
    """One loop over the user's loader. `step` describes the batch that it returned last."""

    def __init__(self, feed: Feed, position: Position) -> None:
        assert position.progress is not None
        self.feed, self.loader, self.position, self.progress = feed, feed.loader, position, position.progress
        self.share, self.step = feed.share(), Step()
        self.is_resumed = self.progress.epochs is not None
        # The layout that the epoch was saved with, if it had another.
        self.earlier_layout = None if self.progress.layout == feed.layout() else self.progress.layout
        # How often the loader has asked for an iterator.
        self.passes = 0
        self._batches: Iterator[Any] = iter(())
        self._adopt_progress()

    def _adopt_progress(self) -> None:
        feed, progress = self.feed, self.progress
        if not feed.fits(progress.layout):
            raise self.cannot_resume("Each rank had samples of its own, or has them now")
        progress.batches, progress.layout = feed.steps_done(progress), feed.layout()
        if progress.block_size is None:
            progress.block_size = self.share.step_size
        if feed.is_divided:
            if progress.loop_seed is None:
                # Loaders that are zipped or nested must not get the same numbers.
                progress.loop_seed = loop_randomness.next_seed(len(_open_epochs), self.position.cut_epochs)
            _open_epochs.add(self)
        if progress.snapshot is None:
            progress.snapshot = feed.snapshot()
        self._chosen_epochs = feed.epochs.state_dict(feed.epoch_groups())
        self.rewind(restores=self.is_resumed)
        progress.epochs = self._chosen_epochs | {"offsets": feed.epochs.state_dict({})["offsets"]}

    def rewind(self, restores: bool = True) -> None:
        """Put the samplers back to the start of the epoch, and tell them and the datasets its number."""
        if restores and self.progress.snapshot is not None:
            self.feed.restore(self.progress.snapshot)
        self.passes = 0
        groups = self.feed.epoch_groups()
        if not self.progress.tells_datasets:
            groups = {name: group for name, group in groups.items() if name == "sampler"}
        self.told = self.feed.epochs.tell(groups, self.position.epoch, self._chosen_epochs["users"])

    def cannot_resume(self, cause: str) -> UsageError:
        def describe(layout: Layout) -> str:
            return f"{layout.shards} data shard(s), batch size {layout.batch_size} and {layout.workers} worker(s)"

        return UsageError(
            f"The loader was saved in mid-epoch with {describe(self.earlier_layout or self.progress.layout)}, and now "
            f"has {describe(self.feed.layout())}. {cause}, so the samples that are left are not known. Resume with "
            f"the saved world size and settings. {SKIP_THE_REST}"
        )

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        batches: Any = self._batches
        batch = next(batches)
        self.step = batches.step
        self.progress.batches += 1
        return batch

    def progress_to_save(self) -> Progress:
        progress = copy.copy(self.progress)
        if (record := getattr(self._batches, "record", None)) is not None:
            record(progress)
        return progress

    @property
    def is_in_order(self) -> bool:
        """Whether `step` is as far into the order on all ranks. A subclass may have dropped batches on some."""
        return bool(getattr(self._batches, "is_one_to_one", True))

    def close(self) -> None:
        """End the workers, unless they persist. `progress` can still be saved."""
        _open_epochs.discard(self)
        vars(self.progress).update(vars(self.progress_to_save()))
        batches, self._batches = self._batches, iter(())
        if (close := getattr(batches, "close", None)) is not None:
            close()

    # Seeds

    def draw_seed(self) -> tuple[int, torch.Tensor | None]:
        """The draw that torch's loader makes, so that dropout and shuffling get the numbers that they would there."""
        generator = self.loader.generator
        if self.feed.is_divided and generator in (None, torch.default_generator):
            # One rank may begin a loop alone, which must leave the ranks' generators alike.
            return derive_seed(self.progress.loop_seed, self.passes), None
        is_reusable = self.feed.is_alone and torch_compat.default_device().type == "cpu"
        source = (generator or torch.default_generator).get_state() if is_reusable else None
        for _ in range(2 if isinstance(self.loader.dataset, IterDataPipe) else 1):
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        return seed, source

    def draw_first_seed(self, is_recorded: bool = False) -> None:
        """`is_recorded` says that a draw from the global generator would repeat the saved one, and leave no trace."""
        position, progress = self.position, self.progress
        if progress.draws_seed is None:
            progress.draws_seed = position.seed is None or not self.feed.keeps_workers
            if progress.draws_seed:
                position.seed, position.seed_source = self.draw_seed()
        elif progress.draws_seed and (is_recorded or self.loader.generator not in (None, torch.default_generator)):
            # The generator is back at the epoch's start, and the sampler may draw from it next.
            self.draw_seed()

    def worker_generator(self, seed: int | None, source: torch.Tensor | None, shard: int) -> int | torch.Tensor:
        """The origin of `get_worker_info().seed`. One rank gets plain torch's, and several get distinct ones."""
        if source is not None and self.feed.is_alone:
            return source
        return derive_seed(seed, None if self.feed.keeps_workers else self.position.epoch, shard)

    def own_seed(self) -> int:
        """Distinct by shard and epoch, and equal for ranks that have the same shard."""
        feed = self.feed
        is_common = feed.shard.has_model_parallel_peers and feed.common_seed is not None
        return derive_seed(feed.common_seed if is_common else self.position.seed, self.position.epoch, feed.shard.index)

    def torch_iterator(self, origin: int | torch.Tensor, attributes: Mapping[str, Any]) -> Any:
        """The loader's own iterator, made while it has these attributes and a generator from `origin`."""
        feed = self.feed
        if feed.keeps_workers and feed.kept is not None and not feed.has_own_iterator:
            torch_compat.restart_iterator(feed.kept, self.loader)
            return feed.kept
        attributes = {**attributes, "generator": generator_from(origin), "persistent_workers": feed.keeps_workers}
        with ReplacedAttributes(self.loader, attributes):
            iterator = torch_compat.new_iterator(self.loader)
        feed.kept = iterator if feed.keeps_workers else None
        return iterator

    def factory_attributes(self, make_iterator: Any) -> dict[str, Any]:
        """With these, the loader's `super().__iter__()` returns `make_iterator()`."""
        libraries.forget_other_iterator(self.loader, self.feed.kept)
        attributes = {torch_compat.ITERATOR_FACTORY: make_iterator}
        # So that `DataLoader.__iter__` neither keeps our iterator nor returns one of the plain loader's.
        return attributes if libraries.is_torchdata_loader(self.loader) else {**attributes, "persistent_workers": False}


def generator_from(origin: int | torch.Tensor) -> torch.Generator:
    """A generator with this seed or state."""
    if isinstance(origin, int):
        return torch.Generator(torch_compat.default_device()).manual_seed(origin)
    return torch.Generator().set_state(origin)
