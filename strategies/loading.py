"""A strategy's part in feeding data: dividing loaders among the ranks, and putting results together again."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from fabricore._utils.rng import derive_seed
from fabricore._utils.stack import warn_once_for_job
from fabricore.collectives import objects, sync
from fabricore.collectives.collective import channel_of
from fabricore.control.fingerprint import describe
from fabricore.data import metrics
from fabricore.data.loader import FabricDataLoader
from fabricore.data.resume import EpochIterator, MapEpochIterator, StreamEpochIterator
from fabricore.data.sampler import DataShard, ShardedSampler
from fabricore.strategies.membership import Membership
from fabricore.training.seed import chosen_seed

T = TypeVar("T")

_SETUP = describe(
    "setup_dataloaders",
    order_hint="Every rank sets up a loader that is to be divided. For one that only some ranks use, pass "
    "use_distributed_sampler=False.",
)


class Loading(Membership):
    # How many loaders have been divided, so that each gets another seed.
    _divided_loaders = 0

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        """Into how many shares loaders are cut (`num_replicas`) and which is this rank's (`rank`). `None` for whole."""
        return None if self._one_process else {"num_replicas": self.world_size, "rank": self.global_rank}

    def gather_for_metrics(self, data: Any, loader: Any = None) -> Any:
        """This step's rows from all ranks, in the loader's order and without padding."""
        return metrics.gather_for_metrics(self._joined_collective(), data, loader)

    def lockstep(self, iterable: Iterable[T]) -> Iterator[T]:
        """Yield from `iterable` for as long as every rank has an item."""
        return sync.lockstep(self._joined_collective(), iter(iterable))

    def rank_zero_first(self, local: bool = False) -> AbstractContextManager[None]:
        """A block that rank 0, or with `local` the first rank of each node, finishes before the others start it."""
        return sync.first_then_rest(self._joined_collective(), (self.local_rank if local else self.global_rank) == 0)

    def teardown(self) -> None:
        self._divided_loaders = 0
        super().teardown()

    def _prepare_loader(
        self, loader: DataLoader[Any], use_distributed_sampler: bool, move_to_device: bool, shard_iterable: bool
    ) -> FabricDataLoader:
        self._joined_collective()
        kwargs = self.distributed_sampler_kwargs
        count, index = (kwargs["num_replicas"], kwargs["rank"]) if kwargs else (1, 0)
        sharing = DataShard(count, index, has_model_parallel_peers=self.world_size > count)
        if isinstance(loader.dataset, IterableDataset):
            feed = self._stream_feed(loader, sharing, shard_iterable, use_distributed_sampler)
        else:
            divide = use_distributed_sampler and (kwargs is not None or sharing.has_model_parallel_peers)
            feed = self._indexed_feed(loader, sharing, divide)
        return FabricDataLoader(feed, self, self.root_device if move_to_device else None)

    def _stream_feed(self, loader: DataLoader[Any], sharing: DataShard, divide: bool, expected: bool) -> EpochIterator:
        if sharing.count > 1 and expected and not divide:
            warn_once_for_job(
                self.global_rank,
                "An iterable dataset is not sharded, so every rank reads all of it. Pass shard_iterable=True to "
                "`setup_dataloaders`, or use_distributed_sampler=False if the dataset divides itself.",
            )
        is_common = self.world_size > 1 and (divide or (expected and sharing.has_model_parallel_peers))
        common_seed = self._from_rank_zero(None)[0] if is_common else None
        return StreamEpochIterator(loader, sharing, self.global_rank, common_seed, divide)

    def _indexed_feed(self, loader: DataLoader[Any], sharing: DataShard, divide: bool) -> EpochIterator:
        ordering, common_seed = ShardedSampler(loader, sharing, divide, chosen_seed() or 0), None
        # Ranks are often seeded differently, and shares of different orders would overlap.
        if self.world_size > 1 and (ordering.is_replaced or ordering.is_dealt):
            common_seed, snapshot = self._from_rank_zero(ordering.snapshot() | {"samplers": {}})
            ordering.restore(snapshot)
        return MapEpochIterator(loader, sharing, self.global_rank, common_seed, ordering)

    def _from_rank_zero(self, payload: Any) -> tuple[int, Any]:
        """A seed for one loader, and `payload`, both as rank 0 has them."""
        self._divided_loaders += 1
        seed = derive_seed(chosen_seed(), torch.initial_seed(), self._divided_loaders)
        seed, payload = objects.broadcast(channel_of(self.collective), _SETUP, (seed, payload), 0)
        return seed, payload
