"""The class that takes the place of `lightning.fabric.Fabric`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import lightning.fabric
from torch import Tensor

import fabricore
from fabricore.compat.strategies import OnRanks


class Fabric(lightning.fabric.Fabric, fabricore.Fabric):  # type: ignore[misc]
    """Lightning's `Fabric`, whose strategy runs on fabricore.

    Where both have a method, it is Lightning's. The collectives that only fabricore has, such as `all_gather_object`
    and `monitored_barrier`, work too.
    """

    # Lightning launches `run` itself, so fabricore's wrapper of that method must only call it.
    _is_in_run = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Keeps `fabricore.Fabric` from wrapping a subclass's `run`."""

    def launch(self, *args: Any, **kwargs: Any) -> Any:
        """Start the ranks as Lightning does: `"ddp"` and the sharding strategies run the script again."""
        launcher: Any = self._strategy.launcher
        if not args and "function" not in kwargs and getattr(launcher, "start_method", "popen") != "popen":
            raise TypeError(
                f"start_method={launcher.start_method!r} needs a function to run on the ranks. Call `launch(fn)`, or "
                'use strategy="ddp".'
            )
        return super().launch(*args, **kwargs)

    def all_reduce(self, data: Any, group: Any = None, reduce_op: Any = "mean") -> Any:  # type: ignore[override]
        """Reduce each tensor in place, and return them all on `device`."""
        if self._is_ready(data):
            return self._strategy.all_reduce(data, group=group, reduce_op=reduce_op)
        self._check_keys("all_reduce", data, group)
        return super().all_reduce(data, group, reduce_op)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Stack each tensor to `(world_size, ...)` on `device`. On a single device no axis is added."""
        if self._is_ready(data):
            return self._strategy.all_gather(data, group=group, sync_grads=sync_grads)
        self._check_keys("all_gather", data, group)
        return super().all_gather(data, group, sync_grads)

    def rank_zero_first(self, local: bool = False) -> AbstractContextManager[None]:  # type: ignore[override]
        """A block that rank 0 finishes before the others start it. If it raises there, it raises on all."""
        strategy = self._strategy
        if isinstance(strategy, OnRanks) and strategy._has_ranks:
            return strategy._core.rank_zero_first(local)
        return super().rank_zero_first(local)

    def _is_ready(self, data: Any) -> bool:
        """Whether Lightning's passes over a collection can be skipped. They take longer than a small call."""
        return self._launched and isinstance(data, Tensor) and data.device == self.device

    def _check_keys(self, verb: str, data: Any, group: Any) -> None:
        """Lightning pairs the ranks' values by position, which mixes them up in silence if the keys differ."""
        strategy = self._strategy
        if isinstance(data, Mapping) and isinstance(strategy, OnRanks) and strategy._has_ranks:
            strategy._core.barrier(f"{verb} of the keys {list(data)}", group)
