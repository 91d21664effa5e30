"""Deciding how a user's loader is divided among the ranks."""

from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fabricore._utils.rng import derive_seed
from fabricore._utils.stack import warn_once_for_job
from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.data.loader import FabricDataLoader
from fabricore.data.loops import OpenLoops
from fabricore.data.resume import EpochIterator, MapEpochIterator, StreamEpochIterator
from fabricore.data.sampler import DataShard, ShardedSampler
from fabricore.training.seed import Rank, chosen_seed

_SETUP = Call(
    "setup_dataloaders",
    order_hint="Every rank sets up a loader that is to be divided. For one that only some ranks use, pass "
    "use_distributed_sampler=False.",
)


class LoaderSetup:
    """Sets up the loaders of one strategy, and knows which of them are being iterated."""

    def __init__(self, rank: Rank) -> None:
        self.loops = OpenLoops()
        self._rank = rank
        # How many loaders have been divided, so that each gets another seed.
        self._divided = 0

    def reset(self) -> None:
        """The loaders of the next launch get the same seeds as those of this one."""
        self._divided = 0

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
        if isinstance(loader.dataset, IterableDataset):
            epochs = self._for_stream(loader, communicator, shard, shard_iterable, use_distributed_sampler)
        else:
            divide = use_distributed_sampler and (sampler_kwargs is not None or shard.has_model_parallel_peers)
            epochs = self._for_map(loader, communicator, shard, divide)
        return FabricDataLoader(epochs, self._rank, self.loops, self._rank.root_device if move_to_device else None)

    def _for_stream(
        self, loader: DataLoader[Any], communicator: Communicator, shard: DataShard, divide: bool, expected: bool
    ) -> EpochIterator:
        if shard.count > 1 and expected and not divide:
            warn_once_for_job(
                self._rank.global_rank,
                "An iterable dataset is not sharded, so every rank reads all of it. Pass shard_iterable=True to "
                "`setup_dataloaders`, or use_distributed_sampler=False if the dataset divides itself.",
            )
        is_common = self._rank.world_size > 1 and (divide or (expected and shard.has_model_parallel_peers))
        common_seed = self._from_rank_zero(communicator, None)[0] if is_common else None
        return StreamEpochIterator(loader, shard, self._rank.global_rank, common_seed, divide)

    def _for_map(
        self, loader: DataLoader[Any], communicator: Communicator, shard: DataShard, divide: bool
    ) -> EpochIterator:
        sampler, common_seed = ShardedSampler(loader, shard, divide, chosen_seed() or 0), None
        # Ranks are often seeded differently, and shards of different orders would overlap.
        if self._rank.world_size > 1 and (sampler.is_replaced or sampler.is_dealt):
            common_seed, snapshot = self._from_rank_zero(communicator, sampler.snapshot() | {"samplers": {}})
            sampler.restore(snapshot)
        return MapEpochIterator(loader, shard, self._rank.global_rank, common_seed, sampler)

    def _from_rank_zero(self, communicator: Communicator, payload: Any) -> tuple[int, Any]:
        """A seed for one loader, and `payload`, both as rank 0 has them."""
        self._divided += 1
        seed = derive_seed(chosen_seed(), torch.initial_seed(), self._divided)
        seed, payload = communicator.broadcast_object(_SETUP, (seed, payload), root=0)
        return seed, payload
