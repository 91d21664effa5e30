"""The loader that `fabric.setup_dataloaders` returns."""

import collections
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from fabricore._utils import torch_compat
from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.tree import move_to
from fabricore.data.loops import Loop, OpenLoops
from fabricore.data.resume import EpochIterator, MapEpochIterator, Position
from fabricore.data.sampler import Step
from fabricore.errors import UsageError
from fabricore.training.per_rank import own_state, states_by_rank
from fabricore.training.seed import Rank


class FabricDataLoader:
    """This rank's share of a `DataLoader`, on its device. Other attributes are those of the `DataLoader`."""

    _feed: EpochIterator
    _rank: Rank
    _loops: OpenLoops
    _position: Position
    # Whether the position comes from a checkpoint. Otherwise a new loop starts a new epoch.
    _is_resuming: bool
    device: torch.device | None

    def __init__(self, feed: EpochIterator, rank: Rank, loops: OpenLoops, device: torch.device | None) -> None:
        vars(self).update(_feed=feed, _rank=rank, _loops=loops, device=device, _position=Position(), _is_resuming=False)

    @property
    def epoch(self) -> int:
        """The epoch that is under way or else comes next, from 0. Assign to it to choose the next one."""
        return self._position.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        if not (self._is_resuming and epoch == self.epoch):
            self._position, self._is_resuming = Position(int(epoch), seed=self._position.seed), False

    def __len__(self) -> int:
        return len(self._feed)

    def __iter__(self) -> Iterator[Any]:
        position, device, loop = self._begin(), self.device, None
        batches = self._feed.batches(position)
        if type(self._feed.loader).__iter__ is not DataLoader.__iter__:
            batches = self._through_subclass(batches)
        try:
            for count, (batch, step) in enumerate(batches, (position.batches or 0) + 1):
                position.batches = count
                loop = loop or Loop(self, position, step)
                self._loops.advance(loop, step)
                yield batch if device is None else move_to(batch, device)
        finally:
            if loop is not None:
                self._loops.remove(loop)
        self._end_epoch(position)

    def _end_epoch(self, position: Position) -> None:
        if self._position is position:
            self._position = Position(position.epoch + 1, seed=position.seed)

    def _begin(self) -> Position:
        last, is_resuming, self._is_resuming = self._position, self._is_resuming, False
        if is_resuming and last.batches is not None:
            return last
        seed = last.seed
        # The draw that torch's loader makes, so that dropout and shuffling get the numbers that they would get there.
        if seed is None or not self._feed.keeps_workers:
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=self._feed.loader.generator))
        self._position = Position(last.epoch + (last.batches is not None), 0, seed)
        return self._position

    def _through_subclass(self, batches: Iterator[tuple[Any, Step]]) -> Iterator[tuple[Any, Step]]:
        """Run a subclass's own `__iter__`, with these batches as what it gets from `super().__iter__()`."""
        steps: collections.deque[Step] = collections.deque()
        step, loader = None, self._feed.loader

        def plain_batches() -> Iterator[Any]:
            for batch, its_step in batches:
                steps.append(its_step)
                yield batch

        behind = self._position.batches or 0
        for number, batch in enumerate(torch_compat.loader_over(loader, plain_batches())):
            step = steps.popleft() if steps else step
            if step is None and self._feed.common_seed is not None:
                raise UsageError(
                    f"{type(loader).__name__}.__iter__ does not call that of DataLoader, so its batches cannot be "
                    "divided among the ranks. Divide them yourself, and pass use_distributed_sampler=False."
                )
            if step is not None or number >= behind:
                yield batch, step or Step(self._feed.sharing.index, None, None, False)

    def state_dict(self) -> dict[str, Any]:
        """This rank's place in the data. `fabric.save` puts the ranks' places together."""
        feed, position = self._feed, self._position
        state = {
            **vars(position),
            "notes": feed.notes_to_save(position),
            "common_seed": feed.common_seed,
            "samples_per_step": feed.samples_per_step,
        }
        return own_state(self._rank.global_rank, self._rank.world_size, state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next loop goes on where the saved one was."""
        by_rank, feed, rank = states_by_rank(state_dict, "a loader"), self._feed, self._rank.global_rank
        state = copy.deepcopy(by_rank[rank if rank in by_rank else min(by_rank)])
        if "samples_per_step" not in state:
            raise ValueError("This is not a saved state of a loader. Load it under the key that it was saved with.")
        is_same_world = state_dict["world_size"] == self._rank.world_size
        if not is_same_world or state["samples_per_step"] != feed.samples_per_step:
            warn_once_for_job(
                rank,
                f"The loader was saved with a world size of {state_dict['world_size']} and "
                f"{state['samples_per_step']} samples a step, and now has {self._rank.world_size} and "
                f"{feed.samples_per_step}. It goes on from about the same place, but the order of samples changes.",
            )
        position = Position(state["epoch"], state["batches"], state["seed"], state["notes"])
        feed.resume(position, state["samples_per_step"], is_same_world)
        if feed.common_seed is not None and state["common_seed"] is not None:
            feed.common_seed = state["common_seed"]
        self._position, self._is_resuming = position, True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_feed" not in vars(self):
            raise AttributeError(name)
        feed = self._feed
        if isinstance(feed, MapEpochIterator) and feed.ordering.is_replaced:
            if name == "sampler":
                return feed.ordering.sampler
            if name == "batch_sampler" and (batches := feed.loader.batch_sampler) is not None:
                assert isinstance(batches, BatchSampler)
                return BatchSampler(feed.ordering.sampler, batches.batch_size, batches.drop_last)
        return getattr(feed.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "epoch" or name in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self._feed.loader, name, value)
