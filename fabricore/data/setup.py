"""Deciding how a user's loader is divided among the ranks."""

import copy
import itertools
import warnings
import weakref
from collections.abc import Generator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fabricore._utils.rng import derive_seed, fork_rng, seed_cpu
from fabricore._utils.stack import warn_once_for_job
from fabricore.collectives.communicator import Communicator
from fabricore.control.events import COLLECTIVES
from fabricore.control.fingerprint import Call
from fabricore.data import libraries
from fabricore.data.loader import FabricDataLoader
from fabricore.data.loops import OpenLoops
from fabricore.data.map_style import MapDriver
from fabricore.data.resume import LoaderDriver
from fabricore.data.sampler import DataShard, ShardedSampler, parts_of
from fabricore.data.set_epoch import has_set_epoch
from fabricore.data.stream import StreamDriver
from fabricore.training.seed import Rank, chosen_seed

COMPARED_ITEMS = 64  # How many of a sampler's first indices or batches the ranks compare.

_REALIGN = Call("recovery", "loaders")
_SETUP = Call(
    "setup_dataloaders",
    order_hint="Every rank sets up a loader that is to be divided. For one that only some ranks use, pass "
    "use_distributed_sampler=False.",
)


class _SamplerReport(NamedTuple):
    """What one rank finds out about its sampler."""

    shard: int
    names_this_shard: bool
    # As text. `None` if the sampler cannot be tried without using it up.
    first_indices: list[str] | None
    # Whether it gives fewer samples than the dataset has. `None` if that is not known.
    is_partial: bool | None


class LoaderSetup:
    """Sets up the loaders of one strategy, and knows which of them are being iterated."""

    def __init__(self, rank: Rank) -> None:
        self.loops = OpenLoops()
        self._rank = rank
        # How many loaders have been divided, so that each gets another seed.
        self._divided = 0
        # The loaders that are divided, each with a key that is the same on all ranks.
        self._keys: weakref.WeakKeyDictionary[FabricDataLoader, tuple[str, int, int]] = weakref.WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_keys"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _keys=weakref.WeakKeyDictionary())

    def reset(self) -> None:
        """The loaders of the next launch get the same seeds as those of this one."""
        self._divided = 0
        self._keys.clear()

    def realign(self, communicator: Communicator) -> None:
        """After a failure that only some ranks have begun an epoch before: the others skip it. Every rank calls this.

        Shards of different epochs would overlap.
        """
        loaders = {key: loader for loader, key in self._keys.items() if not loader._is_resuming}
        mine = {key: loader.epoch + (loader._position.batches is not None) for key, loader in loaders.items()}
        next_epochs = communicator.all_gather_object(_REALIGN, mine)
        for key in sorted(set(mine).intersection(*next_epochs)):
            epochs = [theirs[key] for theirs in next_epochs]
            if min(epochs) == max(epochs):
                continue
            driver = loaders[key]._feed
            if mine[key] < max(epochs):
                loaders[key].epoch = max(epochs)
            if isinstance(driver, MapDriver) and driver.sampler.division == "strided":
                # The sampler's generators have moved on too.
                snapshot: dict[str, Any] = driver.sampler.snapshot() | {"samplers": {}}
                driver.sampler.restore(communicator.broadcast_object(_REALIGN, snapshot, epochs.index(max(epochs))))

    def set_up(
        self,
        loader: DataLoader[Any],
        communicator: Communicator,
        sampler_kwargs: dict[str, Any] | None,
        use_distributed_sampler: bool,
        move_to_device: bool,
        shard_iterable: bool,
        replay: bool,
    ) -> FabricDataLoader:
        """`sampler_kwargs` is the strategy's `distributed_sampler_kwargs`. The rest are `setup_dataloaders`'s own."""
        count, index = (sampler_kwargs["num_replicas"], sampler_kwargs["rank"]) if sampler_kwargs else (1, 0)
        shard = DataShard(count, index, has_model_parallel_peers=self._rank.world_size > count)
        driver: LoaderDriver
        if isinstance(loader.dataset, IterableDataset):
            divide, seed = self._divide_stream(loader, communicator, shard, shard_iterable, use_distributed_sampler)
            driver = StreamDriver(loader, shard, self._rank, seed, replay, divide)
        else:
            sampler, seed = ShardedSampler(loader, shard), None
            if sampler.has_distributed_sampler:
                sampler.division = "own"
            elif use_distributed_sampler and (sampler_kwargs is not None or shard.has_model_parallel_peers):
                seed = self._divide_sampler(sampler, loader, communicator, shard)
            driver = MapDriver(loader, shard, self._rank, seed, replay, sampler)
        prepared = FabricDataLoader(driver, self._rank, self.loops, self._rank.root_device if move_to_device else None)
        if driver.common_seed is not None or (isinstance(driver, MapDriver) and driver.sampler.division == "own"):
            # A count alone would differ from now on if some rank had set up a loader of its own.
            place = communicator.id, communicator.sequence_numbers[COLLECTIVES]
            self._keys[prepared] = (*place, sum(key[:2] == place for key in self._keys.values()))
        return prepared

    def _divide_stream(
        self, loader: DataLoader[Any], communicator: Communicator, shard: DataShard, divide: bool, expected: bool
    ) -> tuple[bool, int | None]:
        """Whether to divide it, and the common seed."""
        if shard.count > 1 and libraries.stream_divides_itself(loader.dataset):
            if divide:
                self._warn(
                    f"This {type(loader.dataset).__name__} gives each rank its own samples, so it is not divided "
                    "again. Leave out shard_iterable=True."
                )
            divide = False
        elif shard.count > 1 and expected and not divide:
            self._warn(
                "An iterable dataset is not sharded, so every rank reads all of it. Pass shard_iterable=True to "
                "`setup_dataloaders`, or use_distributed_sampler=False if the dataset divides itself."
            )
        is_common = self._rank.world_size > 1 and (divide or (expected and shard.has_model_parallel_peers))
        return divide, self._from_rank_zero(communicator, None)[0] if is_common else None

    def _divide_sampler(
        self, sampler: ShardedSampler, loader: DataLoader[Any], communicator: Communicator, shard: DataShard
    ) -> int | None:
        """Choose the sampler's division. Returns the common seed."""
        if sampler.is_default:
            sampler.replace_default(chosen_seed() or 0)
        else:
            sampler.division = "strided"
        if self._rank.world_size == 1:
            return None
        # Ranks are often seeded differently, and shards of different orders would overlap.
        seed, snapshot = self._from_rank_zero(communicator, sampler.snapshot() | {"samplers": {}})
        if shard.count > 1:
            # A rank with a default sampler reports too, since another rank's sampler may be of another kind.
            report = _examine(sampler, loader, shard, seed, snapshot["generators"])
            reports = communicator.all_gather_object(_SETUP, report)
            if sampler.division == "strided" and self._divides_itself(type(sampler.sampler).__name__, reports):
                sampler.division = "own"
                return seed if shard.has_model_parallel_peers else None
        sampler.restore(snapshot)
        return seed

    def _divides_itself(self, name: str, reports: list[_SamplerReport]) -> bool:
        if all(report.names_this_shard for report in reports):
            return True
        orders = [order for order in {r.shard: r.first_indices for r in reports}.values() if order is not None]
        if all(order == orders[0] for order in orders):
            return False
        is_disjoint = len(set().union(*orders)) == sum(len(set(order)) for order in orders)
        if is_disjoint and not any(report.is_partial is False for report in reports):
            self._warn(
                f"This loader's {name} gives each rank other samples, so it is taken to divide them itself, and is "
                "not divided again. To say so, pass use_distributed_sampler=False to `setup_dataloaders`."
            )
            return True
        self._warn(
            f"This loader's {name} gives each rank another order, and each rank takes every n-th item of its own. So "
            "an epoch repeats some samples and misses others. If it divides by rank itself, pass "
            "use_distributed_sampler=False to `setup_dataloaders`. Otherwise give it the same seed on all ranks."
        )
        return False

    def _from_rank_zero(self, communicator: Communicator, payload: Any) -> tuple[int, Any]:
        """A seed for one loader, and `payload`, both as rank 0 has them."""
        self._divided += 1
        seed = derive_seed(chosen_seed(), torch.initial_seed(), self._divided)
        seed, payload = communicator.broadcast_object(_SETUP, (seed, payload), root=0)
        return seed, payload

    def _warn(self, message: str) -> None:
        warn_once_for_job(self._rank.global_rank, message)


def _examine(
    sampler: ShardedSampler, loader: DataLoader[Any], shard: DataShard, seed: int, generators: Mapping[str, Any]
) -> _SamplerReport:
    if sampler.division == "default" or sampler.names_this_shard:
        return _SamplerReport(shard.index, sampler.division != "default", None, None)
    gives_batches = sampler.is_batched and sampler.batch_size is None
    try:
        with fork_rng(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            seed_cpu(seed)
            items = _first_items(sampler, loader, generators, gives_batches)
        indices = [repr(index) for item in items for index in (item if gives_batches else [item])]
        is_sized = isinstance(sampler.sampler, Sized) and isinstance(loader.dataset, Sized) and not gives_batches
        is_partial = len(sampler.sampler) < len(loader.dataset) if is_sized else None  # type: ignore[arg-type]
    except Exception:
        # It cannot be copied, or fails in a way that the first loop will show.
        return _SamplerReport(shard.index, False, None, None)
    # The default text of an object holds its address, which differs between processes.
    return _SamplerReport(
        shard.index, False, None if any(" at 0x" in text for text in indices) else indices, is_partial
    )


def _first_items(
    sampler: ShardedSampler, loader: DataLoader[Any], generators: Mapping[str, Any], gives_batches: bool
) -> list[Any]:
    """What the sampler gives first when it has rank 0's seeds. The user's sampler is not advanced by this."""
    original = sampler.sampler
    if isinstance(original, Generator):
        # It cannot be copied, so what is taken from it is put back in front.
        source = map(list, original) if gives_batches else original
        items = list(itertools.islice(source, COMPARED_ITEMS))
        sampler.substitute(itertools.chain(items, original))
        return items
    trial = original
    if not isinstance(original, list | tuple | range):
        attributes = [value for part in parts_of(original) for value in getattr(part, "__dict__", {}).values()]
        shared = [loader.dataset, *(value for value in attributes if isinstance(value, Dataset | nn.Module))]
        trial = copy.deepcopy(original, {id(value): value for value in shared})
        sampler.set_generator_states(generators, trial)
        for part in filter(has_set_epoch, parts_of(trial)):
            part.set_epoch(0)
    return [list(item) if gives_batches else item for item in itertools.islice(trial, COMPARED_ITEMS)]
