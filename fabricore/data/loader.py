"""The loader that `fabric.setup_dataloaders` returns."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fabricore._utils.rng import derive_seed
from fabricore._utils.tree import Stateful, move_to
from fabricore.data import libraries, saved
from fabricore.data.agreement import EpochAgreement
from fabricore.data.feed import Epoch, Feed, Select
from fabricore.data.loops import Loop, OpenLoops
from fabricore.data.overlap import SeenSamples, same_samples_error
from fabricore.data.position import Frozen, LoaderState, Position, Progress
from fabricore.data.share import DataShard, Step
from fabricore.errors import UsageError
from fabricore.training.per_rank import RankStates, own_state
from fabricore.training.seed import Rank, loop_randomness

_FIRST_LATE_COMPARISON = 256  # The ranks compare their orders after this step, and then half as often each time.


class _LastLoop(NamedTuple):
    """What a loader needs to take back its last loop, should the other ranks not have been in it."""

    loop: Loop
    clock: int
    origin: Position
    was_resuming: bool


if TYPE_CHECKING:
    # It has the attributes of one, and `loader = fabric.setup_dataloaders(loader)` is to pass a type checker.
    _Base = DataLoader[Any]
else:
    _Base = object


class FabricDataLoader(_Base):
    """This rank's shard of a `DataLoader`, on its device. Other attributes are those of the `DataLoader`."""

    _feed: Feed
    _rank: Rank
    _loops: OpenLoops
    _agreement: EpochAgreement | None
    _position: Position
    # Whether the position comes from a checkpoint. Otherwise a new loop starts a new epoch.
    _is_resuming: bool
    # The loop that has brought the loader to its position, if one has, and its epoch while that is open.
    _last: _LastLoop | None
    _open_epoch: Epoch | None
    device: torch.device | None

    def __init__(
        self, feed: Feed, rank: Rank, loops: OpenLoops, agreement: EpochAgreement | None, device: torch.device | None
    ) -> None:
        vars(self).update(_feed=feed, _rank=rank, _loops=loops, _agreement=agreement, device=device)
        self._move_to(Position())

    def _move_to(self, position: Position, is_resuming: bool = False) -> None:
        vars(self).update(_position=position, _is_resuming=is_resuming, _last=None, _open_epoch=None)

    def __getstate__(self) -> dict[str, Any]:
        """No loop is under way in a copy."""
        return {**vars(self), "_position": self._position_now(), "_last": None, "_open_epoch": None, "_agreement": None}

    def _position_now(self) -> Position:
        epoch = self._open_epoch
        progress = self._position.progress if epoch is None else epoch.progress_to_save()
        return dataclasses.replace(self._position, progress=progress)

    @property
    def epoch(self) -> int:
        """The epoch that is under way or else comes next, from 0. Assign to it to choose the next one."""
        return self._position.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        feed = self._feed
        if "epoch" in vars(feed.loader) or type(getattr(type(feed.loader), "epoch", None)) is int:
            feed.loader.epoch = epoch
        if not (self._is_resuming and epoch == self.epoch):
            if self._is_resuming and self._position.progress is not None:
                feed.go_back(self._position.progress)
            self._move_to(self._position.before(int(epoch)))
            libraries.set_loader_epoch(feed.loader, int(epoch))
        feed.epochs.take_back(feed.epoch_groups())

    @property
    def batches_done(self) -> int:
        """How many batches of the epoch this rank has had: in a loop so far, and after a load before the checkpoint.

        It is 0 where the next loop begins a new epoch, so `enumerate(loader, loader.batches_done)` always counts right.
        """
        progress = self._position.progress
        if progress is None or not (self._is_resuming or self._open_epoch is not None):
            return 0
        return self._feed.steps_done(progress) if self._is_resuming else progress.batches

    def __len__(self) -> int:
        return len(self._feed)

    # Loops

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return Batches(self, self._feed)

    def _begin(self, feed: Feed, select: Select | None) -> Epoch | None:
        """`None` for the empty rest of a loaded epoch."""
        self._take_back_lone_loop()
        last = self._position
        if self._is_resuming and last.is_over:
            return None
        if self._is_resuming and last.progress is not None:
            position = dataclasses.replace(last, progress=copy.copy(last.progress))
        else:
            position = last.before(last.epoch + (last.progress is not None))
            position.progress = Progress(feed.layout())
        return feed.begin(position, select)

    def _take_back_lone_loop(self) -> None:
        """A loop that only some ranks have made is no epoch."""
        last, agreement, feed = self._last, self._agreement, self._feed
        if last is None or agreement is None:
            return
        position = last.loop.position
        name = position.epoch, last.clock, position.is_over
        if self._open_epoch is not None:
            agreement.leave(*name)
        if last.loop.is_quiet and not agreement.was_common(*name):
            assert position.progress is not None and position.progress.snapshot is not None
            feed.restore(position.progress.snapshot)
            feed.go_back(position.progress if self._open_epoch is None else self._open_epoch.progress_to_save())
            feed.is_repeating = True
            libraries.set_loader_epoch(feed.loader, position.epoch)
            self._move_to(last.origin, last.was_resuming)

    def _end_epoch(self, loop: Loop) -> None:
        loop_randomness.leave(loop)
        if self._position is loop.position:
            last = self._last
            if self._feed.is_divided and not loop.is_for_windows:
                loop_randomness.advance()
            self._move_to(dataclasses.replace(loop.position, is_over=True).before(loop.position.epoch + 1))
            self._last = last

    # State

    def state_dict(self) -> dict[str, Any]:
        """This rank's place in the data. `fabric.save` puts the ranks' places together."""
        feed, position = self._feed, self._position_now()
        if position.is_over:
            # Samplers and datasets are ready for the next epoch.
            position.progress = None
        progress = position.progress
        epochs = progress and progress.epochs
        layout = feed.layout() if progress is None else progress.layout
        state = LoaderState(position, layout, feed.common_seed, epochs or feed.epochs.state_dict(feed.epoch_groups()))
        state.job_seed = feed.job_seed
        if progress is None:
            feed.save_between_epochs(state)
        elif self._last is not None:
            position.progress = dataclasses.replace(progress, handles_fillers=self._last.loop.handles_fillers)
        if feed.uses_own_state:
            state.own = Frozen(libraries.loader_state(feed.loader))
        return own_state(self._rank.global_rank, self._rank.world_size, state.to_dict())

    def check_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Raise if `load_state_dict` would refuse this state. It changes nothing."""
        if not self._is_plain_state(state_dict):
            saved.check(state_dict, self._feed)

    def _is_plain_state(self, state_dict: Any) -> bool:
        return isinstance(self._feed.loader, Stateful) and not isinstance(state_dict, RankStates)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next loop goes on where the saved one was, or raises before its first batch if it cannot.

        A loader with a `load_state_dict` of its own also takes the plain loader's state, as Lightning saves it.
        """
        feed = self._feed
        if self._is_plain_state(state_dict):
            state = saved.from_plain_loader(state_dict, feed, self._position)
        else:
            state = saved.read(state_dict, feed, self._rank.global_rank, self._rank.world_size)
        if feed.common_seed is not None and state.common_seed is not None:
            feed.common_seed = state.common_seed
        if state.job_seed is not None:
            feed.job_seed = state.job_seed
        feed.load(state)
        feed.epochs.load_state_dict(feed.epoch_groups(), state.epochs)
        self._move_to(state.position, is_resuming=True)

    # Attributes

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_feed" not in vars(self):
            raise AttributeError(name)
        shown = self._feed.shown_attributes() if name in ("sampler", "batch_sampler") else {}
        return shown[name] if name in shown else getattr(self._feed.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "epoch" or name in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self._feed.loader, name, value)


def plain_loader(loader: FabricDataLoader) -> DataLoader[Any]:
    """The user's own. This is no method, since that could hide an attribute of theirs."""
    return loader._feed.loader


class Batches:
    """One loop over a set-up loader. Like torch's iterator, it can go on after a batch that raised an error.

    The loader takes no notice of the loop until the first batch is asked for.
    """

    _epoch: Epoch | None = None
    _loop: Loop | None = None
    # This rank's calls to others up to its last request for a batch.
    _calls = 0

    def __init__(self, loader: FabricDataLoader, feed: Feed, select: Select | None = None) -> None:
        self._loader, self._loops, self._feed, self._select = loader, loader._loops, feed, select
        # Of a window's batches only some are this rank's.
        self._device = None if feed.is_for_windows else loader.device
        self._agreement, self._is_for_cpu = loader._agreement, self._device == torch.device("cpu")
        self._seed: int | None = None
        self._seen = SeenSamples(feed.loader.num_workers) if feed.compares_samples else None
        self._accelerator = None if loader._rank.root_device.type == "cpu" else loader._rank.root_device
        self._begin()

    def _begin(self) -> None:
        self._epoch = self._loader._begin(self._feed, self._select)
        self._origin = self._loader._position

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loop = self._loop or self._enter()
        if (epoch := self._epoch) is None:
            raise StopIteration
        if loop.delivered:
            self._after_step(loop, epoch)
        try:
            batch = next(epoch)
            while epoch.step.real_shards is not None and not self._takes_short_step(loop, epoch):
                batch = next(epoch)
        except StopIteration:
            if loop.delivered:
                self._compare_orders(epoch, "end")
            self._end(loop)
            raise
        finally:
            if not loop.delivered:
                epoch.feed.may_be_spent = epoch.feed.is_repeating = False
        if self._device is not None and not (self._is_for_cpu and _is_cpu_tensors(batch)):
            batch = move_to(batch, self._device)
        self._loops.advance(loop, epoch.step, batch)
        if self._seed is not None:
            loop_randomness.seed(loop, self._accelerator, self._seed + epoch.progress.batches)
        if loop.delivered == 1 and self._agreement is not None:
            self._calls = self._agreement.calls()
        return batch

    @property
    def is_for_windows(self) -> bool:
        return self._feed.is_for_windows

    @property
    def shard(self) -> DataShard:
        return self._feed.shard

    @property
    def step(self) -> Step:
        """That of the last batch."""
        return Step() if self._loop is None else self._loop.step

    def enter(self) -> Epoch | None:
        """Begin the loop before its first batch. Returns `None` for the empty rest of a loaded epoch."""
        self._enter()
        return self._epoch

    def _enter(self) -> Loop:
        loader, feed = self._loader, self._feed
        if loader._position is not self._origin:
            # Since `iter`, a state was loaded, an epoch was assigned or another loop has begun.
            if self._epoch is not None:
                self._epoch.close()
            self._begin()
        epoch = self._epoch
        self._loop = loop = Loop(loader, self._origin if epoch is None else epoch.position, feed)
        if epoch is None:
            self._loops.end(loop)
            return loop
        self._last = _LastLoop(
            loop, self._agreement.clock() if self._agreement else 0, self._origin, loader._is_resuming
        )
        self._take_over(epoch)
        if feed.is_divided:
            self._seed = derive_seed(epoch.progress.loop_seed, feed.shard.count, feed.shard.index)
        return loop

    def _take_over(self, epoch: Epoch) -> None:
        self._loader._move_to(epoch.position)
        vars(self._loader).update(_open_epoch=epoch, _last=self._last)

    def _after_step(self, loop: Loop, epoch: Epoch) -> None:
        if loop.has_had_filler:
            loop.check_last_step()
        elif loop.batches.maxlen == 1:
            # The next batch may need its memory.
            loop.batches.clear()
        if (last := self._loader._last) is not self._last and last is not None:
            # Another loop over this loader has come in between, as to look at one batch.
            self._take_over(epoch)
        if (agreement := self._agreement) is not None:
            before, self._calls = self._calls, agreement.calls()
            loop.steps_with_calls += self._calls != before
            if self._seen is not None:
                self._seen.add(epoch.step.samples)
            if loop.delivered == 1 or (loop.delivered >= _FIRST_LATE_COMPARISON and loop.delivered.bit_count() == 1):
                self._compare_orders(epoch, epoch.progress.batches)

    def _compare_orders(self, epoch: Epoch, where: int | str) -> None:
        """Set-up has seen only how the orders begin. Not before the first step, which a rank may look at alone."""
        self._compare_samples(epoch, where)
        if self._agreement is None or not epoch.feed.compares_orders or not epoch.is_in_order:
            return
        name = f"order/{epoch.position.epoch}/{epoch.progress.loop_seed}/{self._last.clock}/{epoch.told}/{where}"
        if self._agreement.claim(name, epoch.step.order) != epoch.step.order:
            raise UsageError(
                f"The ranks divide this loader, but in epoch {epoch.position.epoch} it gives them different orders, so "
                "samples are repeated and missed. Let the order of its sampler or stream depend only on a common seed "
                "and `set_epoch`, or divide it there and pass use_distributed_sampler=False."
            )

    def _compare_samples(self, epoch: Epoch, where: int | str) -> None:
        """Where each rank seems to have its own: with those of the first rank to get here, so that none waits."""
        if self._agreement is None or self._seen is None or where == 1:
            return
        mine = self.shard.index, self._seen.smallest()
        shard, theirs = self._agreement.claim(f"samples/{epoch.position.epoch}/{where}", mine)
        if shard != self.shard.index and self._seen.overlaps(theirs):
            raise same_samples_error(epoch.loader.dataset)
        epoch.feed.compares_samples &= where != "end"

    def _takes_short_step(self, loop: Loop, epoch: Epoch) -> bool:
        if loop.takes_filler_step(self._loops.may_end_early):
            loop.has_had_filler = True
            return True
        is_real, epoch.step = not loop.is_filler(epoch.step), epoch.step._replace(real_shards=None)
        return is_real

    def _end(self, loop: Loop) -> None:
        loop.position.is_over = True
        self._close(loop)
        self._loops.end(loop)

    def _close(self, loop: Loop | None) -> None:
        epoch, self._epoch = self._epoch, None
        if epoch is None:
            return
        epoch.close()
        if loop is not None:
            self._loops.remove(loop)
            if self._loader._open_epoch is epoch:
                self._loader._open_epoch = None
            if self._agreement is not None:
                self._agreement.leave(loop.position.epoch, self._last.clock, loop.position.is_over)

    def close(self) -> None:
        """End the loop early, as deleting it does."""
        if (loop := self._loop) is not None and self._epoch is not None:
            loop_randomness.leave(loop)
        self._close(loop)
        if loop is None:
            self._loop = Loop(self._loader, Position(), self._loader._feed)

    __del__ = close


def _is_cpu_tensors(batch: Any) -> bool:
    """Whether this is a common kind of batch, on the CPU. `move_to` would take a tenth of a small batch's time."""
    kind = type(batch)
    for part in batch if kind is list or kind is tuple else batch.values() if kind is dict else (batch,):
        if type(part) is not Tensor or not part.is_cpu:
            return False
    return True
