"""A rank's saves and loads, in the order in which the user makes them."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.tree import Stateful
from fabricore.checkpoint import raw
from fabricore.checkpoint.background import BackgroundSaves
from fabricore.checkpoint.load import call_with_path, load
from fabricore.checkpoint.save import Save
from fabricore.checkpoint.snapshot import Snapshots
from fabricore.checkpoint.state import Filter
from fabricore.checkpoint.storage import StrPath, storage_path
from fabricore.checkpoint.weight_files import holds_safetensors
from fabricore.collectives.communicator import Communicator
from fabricore.collectives.sync import run_or_raise_on_all


class Hooks(Protocol):
    """What this package needs of a strategy."""

    saves_shards: bool

    @property
    def global_rank(self) -> int: ...

    def save_checkpoint(self, path: StrPath, state: Mapping[str, Any], filter: Filter | None, /) -> None: ...

    def load_checkpoint(self, path: StrPath, state: Any, strict: bool, weights_only: bool, /) -> Any: ...


@dataclass
class Steps:
    """What this run knows of the checkpoints in the folder of a series."""

    # Those that it has written, and those that led up to the one that it has restored. Only these are ever removed.
    own: set[int] = field(default_factory=set)
    # Those that `restore` has skipped. They do not count towards `keep`.
    damaged: set[int] = field(default_factory=set)


class Saver:
    """Calls a strategy's hooks for `Fabric`, and does the work of their defaults. It lasts as long as one run.

    Args:
        hooks: The strategy.
        has_own_save: Whether that overrides `save_checkpoint`.
        world: Gives the communicator of all ranks, or `None` where none are running. The caller of `launch` may read
            and write checkpoints all the same.

    Attributes:
        background: The save that is in flight.
        series: By the path of each folder.
    """

    def __init__(self, hooks: Hooks, has_own_save: bool, world: Callable[[], Communicator | None]) -> None:
        self._hooks, self._has_own_save, self._world = hooks, has_own_save, world
        self.background = BackgroundSaves()
        self.series: dict[str, Steps] = {}

    @property
    def communicator(self) -> Communicator:
        return self._world() or Communicator.solo()

    # What `Fabric` calls

    # A save may follow an evaluation in inference mode, where DTensors cannot be detached.
    @torch.inference_mode(False)
    def save(
        self,
        path: StrPath,
        state: Mapping[str, Any],
        filter: Filter | None,
        blocking: bool,
        before: Callable[[], None],
        then: Callable[[], None] | None = None,
    ) -> Future[None]:
        """`before` runs on every rank, once the last save has ended. `then` runs on rank 0 once this one is whole."""
        self.background.finish()
        communicator, call = self.communicator, call_with_path("save", path)
        run_or_raise_on_all(communicator, call, before)
        if not blocking and not self._has_own_save:
            return self.background.start(
                communicator, self._prepare(path, state, filter, self.background.snapshots), then
            )
        self._hooks.save_checkpoint(path, state, filter)
        if then is not None:
            # An override may write on any rank.
            communicator.barrier(call)
            run_or_raise_on_all(communicator, call, then if self._hooks.global_rank == 0 else lambda: None)
        if not blocking:
            name = type(self._hooks).__name__
            message = f"{name} has its own `save_checkpoint`, so its saves do not run in the background."
            warn_once_for_job(self._hooks.global_rank, message)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def load(self, path: StrPath, state: Any, strict: bool, weights_only: bool | None) -> Any:
        # One object is loaded without the other ranks, so the outcome of a save is left for a call that all make.
        self.background.wait() if isinstance(state, Stateful) else self.background.finish()
        return self._hooks.load_checkpoint(path, state, strict, weights_only is not False)

    def save_raw(self, path: StrPath, module: nn.Module) -> None:
        raw.save(self.communicator, path, module)

    def close(self) -> None:
        """End the run."""
        self.series.clear()
        self.background.close()

    # The defaults of the hooks

    def write(self, path: StrPath, state: Mapping[str, Any], filter: Filter | None) -> None:
        save = self._prepare(path, state, filter)
        save.write(self.communicator)
        save.warn()

    def read(self, path: StrPath, state: Any, strict: bool, weights_only: bool) -> Any:
        if isinstance(state, Stateful) and holds_safetensors(location := storage_path(path)):
            return raw.load_safetensors(location, state, strict, self._hooks.global_rank)
        communicator = Communicator.solo() if isinstance(state, Stateful) else self.communicator
        return load(communicator, path, state, strict, weights_only)

    def _prepare(
        self, path: StrPath, state: Mapping[str, Any], filter: Filter | None, snapshots: Snapshots | None = None
    ) -> Save:
        is_sharded = self._hooks.saves_shards and self._world() is not None
        return Save(self.communicator, path, state, filter, is_sharded, self._hooks.global_rank == 0, snapshots)
