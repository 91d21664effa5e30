"""The loader that `fabric.setup_dataloaders` returns."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fabricore._utils.tree import Stateful, move_to
from fabricore.data import libraries
from fabricore.data.loops import Loop, OpenLoops
from fabricore.data.resume import EpochIterator, LoaderDriver, Position
from fabricore.data.sampler import Step
from fabricore.training.per_rank import RankStates, own_state, states_by_rank
from fabricore.training.seed import Rank

STATE_VERSION = 2


class FabricDataLoader:
    """This rank's shard of a `DataLoader`, on its device. Other attributes are those of the `DataLoader`."""

    _feed: LoaderDriver
    _rank: Rank
    _loops: OpenLoops
    _position: Position
    # The loop that has brought the loader to its position, if one has.
    _iterator: EpochIterator | None
    # Whether the position comes from a checkpoint. Otherwise a new loop starts a new epoch.
    _is_resuming: bool
    device: torch.device | None

    def __init__(self, driver: LoaderDriver, rank: Rank, loops: OpenLoops, device: torch.device | None) -> None:
        vars(self).update(_feed=driver, _rank=rank, _loops=loops, device=device)
        self._move_to(Position())

    def _move_to(self, position: Position, is_resuming: bool = False) -> None:
        vars(self).update(_position=position, _is_resuming=is_resuming, _iterator=None)

    def __getstate__(self) -> dict[str, Any]:
        """No loop is under way in a copy."""
        return {**vars(self), "_iterator": None}

    @property
    def epoch(self) -> int:
        """The epoch that is under way or else comes next, from 0. Assign to it to choose the next one."""
        return self._position.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        driver = self._feed
        if "epoch" in vars(driver.loader) or type(getattr(type(driver.loader), "epoch", None)) is int:
            driver.loader.epoch = epoch
        if not (self._is_resuming and epoch == self.epoch):
            self._move_to(self._position.before(int(epoch)))
            libraries.set_loader_epoch(driver.loader, int(epoch))
        driver.epoch_setter.take_back(driver.epoch_groups())

    def __len__(self) -> int:
        return len(self._feed)

    # Loops

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self)

    def _begin(self) -> EpochIterator:
        last = self._position
        if self._is_resuming and last.batches is not None:
            position = dataclasses.replace(last, notes=copy.deepcopy(last.notes))
        else:
            position = last.before(last.epoch + (last.batches is not None))
            position.batches = 0
        return self._feed.iterate(position)

    def _end_epoch(self, position: Position) -> None:
        if self._position is position:
            self._move_to(position.before(position.epoch + 1), self._is_resuming)

    # State

    def state_dict(self) -> dict[str, Any]:
        """This rank's place in the data. `fabric.save` puts the ranks' places together."""
        driver, position = self._feed, self._position
        if position.is_over:
            # Samplers and datasets are ready for the next epoch.
            position = dataclasses.replace(position, batches=None, notes={})
        elif self._iterator is not None:
            position = dataclasses.replace(position, notes=self._iterator.notes_to_save())
        state = {
            **vars(position),
            "version": STATE_VERSION,
            "notes": driver.notes_to_save(position),
            "epochs": position.notes.get("epochs") or driver.epoch_setter.state_dict(driver.epoch_groups()),
            "common_seed": driver.common_seed,
            "samples_per_step": driver.samples_per_step,
        }
        if driver.uses_own_state:
            state["loader"] = libraries.loader_state(driver.loader)
        return own_state(self._rank.global_rank, self._rank.world_size, copy.deepcopy(state))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next loop goes on where the saved one was.

        A loader with a `load_state_dict` of its own also takes the plain loader's state, as Lightning saves it.
        """
        driver, rank = self._feed, self._rank.global_rank
        if isinstance(driver.loader, Stateful) and not isinstance(state_dict, RankStates):
            self._load_plain_state(state_dict)
            return
        by_rank = states_by_rank(state_dict, "a loader")
        state = copy.deepcopy(by_rank[rank if rank in by_rank else min(by_rank)])
        if "samples_per_step" not in state:
            raise ValueError("This is not a saved state of a loader. Load it under the key that it was saved with.")
        is_same_world = state_dict["world_size"] == self._rank.world_size
        is_same_division = is_same_world and state["samples_per_step"] == driver.samples_per_step
        if not is_same_division:
            driver.warn(
                f"The loader was saved with a world size of {state_dict['world_size']} and "
                f"{state['samples_per_step']} samples a step, and now has {self._rank.world_size} and "
                f"{driver.samples_per_step}. It goes on from about the same place, but the order of samples changes.",
            )
        position = Position(state["epoch"], state["batches"], state["seed"], state.get("seed_source"), state["notes"])
        position.is_over = state.get("is_over", False)
        resumes_itself = "loader" in state and driver.accepts_own_state(is_same_division)
        position.notes["resumes_itself"] = resumes_itself
        position.notes.setdefault("is_version_1", "version" not in state)
        driver.resume(position, state["samples_per_step"], is_same_world)
        if driver.common_seed is not None and state["common_seed"] is not None:
            driver.common_seed = state["common_seed"]
        if resumes_itself:
            self._load_own_state(state["loader"], position)
        else:
            libraries.set_loader_epoch(driver.loader, position.epoch + position.is_over)
        driver.epoch_setter.load_state_dict(driver.epoch_groups(), state.get("epochs"))
        self._move_to(position, is_resuming=True)

    def _load_plain_state(self, state: Any) -> None:
        driver = self._feed
        epoch, batches = libraries.place_in(driver.loader, state)
        position = self._position.before(self.epoch if epoch is None else epoch)
        position.batches, position.notes = batches or 0, {"resumes_itself": True}
        groups = driver.epoch_groups()
        chosen = driver.epoch_setter.state_dict(groups)
        self._load_own_state(copy.deepcopy(state), position)
        if not chosen["users"] and not driver.epoch_setter.state_dict(groups)["users"]:
            driver.epoch_setter.load_state_dict(groups, chosen)
        self._move_to(position, is_resuming=True)

    def _load_own_state(self, state: Any, position: Position) -> None:
        loader: Any = self._feed.loader
        loader.load_state_dict(state)
        if position.batches and libraries.skips_to_next_epoch(loader):
            position.batches, position.notes, position.is_over = None, {}, True
        if position.batches is None:
            self._feed.finish_loaded_epoch()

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


class _Batches:
    """One loop over a set-up loader. Like torch's iterator, it can go on after a batch that raised an error.

    The loader takes no notice of the loop until the first batch is asked for.
    """

    def __init__(self, loader: FabricDataLoader) -> None:
        self._loader, self._loops, self._device = loader, loader._loops, loader.device
        self._is_for_cpu = self._device is not None and self._device.type == "cpu"
        self._loop: Loop | None = None
        self._epoch: EpochIterator | None = None
        self._begin()

    def _begin(self) -> None:
        loader = self._loader
        self._origin, self._is_resumed = loader._position, loader._is_resuming
        self._epoch = None if self._is_resumed and self._origin.is_over else loader._begin()

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        epoch, loop = self._epoch, self._loop
        if loop is None:
            return self._first()
        if epoch is None:
            raise StopIteration
        try:
            batch = next(epoch)
        except StopIteration:
            epoch.check_end()
            self._end(loop)
            raise
        self._loops.advance(loop, epoch.step)
        if self._device is None or (self._is_for_cpu and _is_cpu_tensors(batch)):
            return batch
        return move_to(batch, self._device)

    def _first(self) -> Any:
        loader = self._loader
        if loader._position is not self._origin:
            # Since `iter`, a state was loaded, an epoch was assigned or another loop has begun.
            if self._epoch is not None:
                self._epoch.close()
            self._begin()
        if self._epoch is None:
            self._loop = Loop(loader, self._origin, Step(loader._feed.shard.index))
            self._end(self._loop)
            raise StopIteration
        position = self._enter(self._epoch)
        if self._is_resumed and self._origin.batches is None:
            with contextlib.suppress(StopIteration):
                return next(self)
            # The user's state from the end of an epoch stood for its empty rest, and not for the start of the next.
            again = dataclasses.replace(position, is_over=False, notes={"resumes_itself": False})
            self._enter(loader._feed.iterate(again))
        return next(self)

    def _enter(self, epoch: EpochIterator) -> Position:
        epoch.commit()
        self._loader._move_to(epoch.position)
        self._epoch = self._loader._iterator = epoch
        self._loop = Loop(self._loader, epoch.position, epoch.step)
        return epoch.position

    def _end(self, loop: Loop) -> None:
        self.close()
        loop.position.is_over = True
        self._loops.end(loop)

    def close(self) -> None:
        """End the loop early, as deleting it does."""
        epoch, self._epoch = self._epoch, None
        if epoch is not None:
            epoch.close()
        if self._loop is None:
            self._loop = Loop(self._loader, Position(), Step(0))
        elif epoch is not None:
            self._loops.remove(self._loop)
            driver = self._loader._feed
            driver.epoch_setter.end_loop(driver.epoch_groups())

    __del__ = close


def _is_cpu_tensors(batch: Any) -> bool:
    """Whether this is a common kind of batch, on the CPU. `move_to` would take a tenth of a small batch's time."""
    kind = type(batch)
    for part in batch if kind is list or kind is tuple else batch.values() if kind is dict else (batch,):
        if type(part) is not Tensor or not part.is_cpu:
            return False
    return True
