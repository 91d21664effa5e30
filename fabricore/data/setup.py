"""Setting up the loaders of one strategy."""

import weakref
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from fabricore._utils.rng import derive_seed
from fabricore.collectives.communicator import Communicator
from fabricore.control.events import COLLECTIVES
from fabricore.control.fingerprint import Call
from fabricore.data import division
from fabricore.data.agreement import EpochAgreement
from fabricore.data.feed import Feed
from fabricore.data.indexed import IndexFeed
from fabricore.data.loader import FabricDataLoader
from fabricore.data.loops import OpenLoops
from fabricore.data.order import DefaultSampler, parts_of
from fabricore.data.share import DataShard
from fabricore.data.stream import StreamFeed
from fabricore.training.seed import Rank, chosen_seed, loop_randomness

_REALIGN = Call("recovery", "loaders")


class LoaderSetup:
    """Sets up the loaders of one strategy, and knows which of them are being iterated."""

    def __init__(self, rank: Rank) -> None:
        self.loops = OpenLoops()
        self._rank = rank
        # How many loaders have been divided, so that each gets another seed.
        self._divided = 0
        # The loaders that are divided, each with a key that is the same on all ranks.
        self._keys: weakref.WeakKeyDictionary[FabricDataLoader, str] = weakref.WeakKeyDictionary()

    def reset(self) -> None:
        """The loaders of the next launch get the same seeds as those of this one."""
        self._divided = 0
        self._keys.clear()
        self._leave_loops()

    def _leave_loops(self) -> None:
        """A traceback may keep the iterator of a loop that has failed."""
        for loop in self.loops.known():
            loop_randomness.leave(loop)
        self.loops.reset()

    def realign(self, communicator: Communicator) -> None:
        """After a failure that only some ranks have begun an epoch before: the others skip it. Every rank calls this.

        Shards of different epochs would overlap.
        """
        self._leave_loops()
        loaders = {key: loader for loader, key in self._keys.items() if not loader._is_resuming}
        mine = {key: loader.epoch + (loader._position.progress is not None) for key, loader in loaders.items()}
        next_epochs = communicator.all_gather_object(_REALIGN, mine)
        for key in sorted(set(mine).intersection(*next_epochs)):
            epochs, loader = [theirs[key] for theirs in next_epochs], loaders[key]
            loader._move_to(loader._position)
            if min(epochs) == max(epochs):
                continue
            if mine[key] < max(epochs):
                loader.epoch = max(epochs)
            if loader._feed.division == "shared":
                # The sampler's generators have moved on too.
                snapshot: dict[str, Any] = loader._feed.snapshot() | {"samplers": {}}
                loader._feed.restore(communicator.broadcast_object(_REALIGN, snapshot, epochs.index(max(epochs))))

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
        if not issubclass(type(loader), DataLoader):
            raise TypeError(
                f"{type(loader).__name__} only stands in for a DataLoader, as a loader that accelerate has prepared "
                "does. Pass the plain one to `setup_dataloaders`."
            )
        count, index = (sampler_kwargs["num_replicas"], sampler_kwargs["rank"]) if sampler_kwargs else (1, 0)
        shard = DataShard(count, index, has_model_parallel_peers=self._rank.world_size > count)
        feed: Feed
        if isinstance(loader.dataset, IterableDataset):
            feed = StreamFeed(loader, shard, self._rank.world_size == 1, replay)
            if not feed.is_alone and (use_distributed_sampler or shard_iterable):
                feed.common_seed = self._from_rank_zero(communicator, None)[0]
                if count > 1:
                    division.divide_stream(feed, communicator, feed.common_seed, shard_iterable)
                elif shard_iterable:
                    feed.division = "shared"
        else:
            feed = IndexFeed(loader, shard, self._rank.world_size == 1, replay)
            divides = use_distributed_sampler and (sampler_kwargs is not None or shard.has_model_parallel_peers)
            self._divide_indices(feed, communicator, divides)
        # A loader that is not to be divided may be set up on some ranks only, so it does not count.
        self._divided += feed.is_alone and (use_distributed_sampler or shard_iterable)
        feed.job_seed = self._seed() if feed.common_seed is None else feed.common_seed
        # A count alone would differ from now on if some rank had set up a loader of its own.
        place = f"loader/{communicator.id}/{communicator.sequence_numbers[COLLECTIVES]}/"
        key = place + str(sum(key.startswith(place) for key in self._keys.values()))
        is_common = feed.common_seed is not None or (feed.is_divided and feed.shard == shard)
        monitor = communicator.monitor if is_common and feed.is_divided else None
        agreement = None if monitor is None else EpochAgreement(communicator, monitor, key)
        device = self._rank.root_device if move_to_device else None
        prepared = FabricDataLoader(feed, self._rank, self.loops, agreement, device)
        if is_common:
            self._keys[prepared] = key
        return prepared

    def _divide_indices(self, feed: IndexFeed, communicator: Communicator, divides: bool) -> None:
        sampling, shard = feed.sampling, feed.shard
        torchs = next((part for part in parts_of(sampling.sampler) if isinstance(part, data.DistributedSampler)), None)
        if torchs is not None:
            # It says how the data is divided, even if that is not as the strategy would.
            feed.shard = DataShard(torchs.num_replicas, torchs.rank, shard.has_model_parallel_peers)
            feed.division = "shared" if sampling.is_torchs_distributed else "own"
            sampling.distributed = torchs if sampling.is_torchs_distributed else None
            divides &= feed.shard.count == shard.count > 1
        elif divides:
            feed.division = "shared"
            if sampling.is_default:
                shuffle = isinstance(sampling.sampler, data.RandomSampler)
                seed = sampling.shuffle_seed
                sampling.distributed = DefaultSampler(feed.loader.dataset, shard.count, shard.index, shuffle, seed)
                feed.epochs.watch(feed.epoch_groups())
        only_unpads = not divides and feed.shard.count == shard.count > 1 and division.says_it_pads(feed)
        if not (divides or only_unpads) or feed.is_alone:
            return
        # Ranks are often seeded differently, and shards of different orders would overlap.
        own = getattr(sampling.distributed, "seed", None)
        feed.common_seed, (snapshot, seed) = self._from_rank_zero(
            communicator, (feed.snapshot() | {"samplers": {}}, own)
        )
        if shard.count > 1:
            feed.communicator, feed.exchanging_shard = communicator, shard.index
            divide = division.remove_padding if only_unpads else division.divide_indices
            divide(feed, communicator, feed.common_seed, snapshot["generators"])
        if feed.division == "shared":
            feed.restore(snapshot)
            if sampling.distributed is not None:
                sampling.distributed.seed = seed

    def _from_rank_zero(self, communicator: Communicator, payload: Any) -> tuple[int, Any]:
        """A seed for one loader, and `payload`, both as rank 0 has them."""
        self._divided += 1
        seed, payload = communicator.broadcast_object(division.SETUP, (self._seed(), payload), root=0)
        return seed, payload

    def _seed(self) -> int:
        return derive_seed(chosen_seed(), loop_randomness.initial_seed(), self._divided)
