"""Seeing the steps of optimizers that were never set up, or that are called past their wrapper.

It uses torch's hook for all optimizers, and only while a strategy has something to protect.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fabricore._utils import torch_compat

T = TypeVar("T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Watcher(Protocol):
    # Lower ones come first. Gradients are averaged before they are unscaled, so that all ranks see an overflow.
    priority: int

    def before_plain_step(self, optimizer: Optimizer, arguments: Arguments) -> Arguments:
        """Returns the arguments that `step` is to get."""

    def after_step(self, optimizer: Optimizer) -> None: ...


class _Current(threading.local):
    # An optimizer may step others inside it, as ZeRO does with each rank's share. Those are its own business.
    outermost: weakref.ref[Optimizer] | None = None
    is_set_up = False


_current = _Current()
_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
_handles: list[Any] = []


def watch(watcher: Watcher) -> None:
    _watchers.add(watcher)
    if not _handles:
        _handles.extend([register_optimizer_step_pre_hook(_before), register_optimizer_step_post_hook(_after)])


def unwatch(watcher: Watcher) -> None:
    _watchers.discard(watcher)
    while _handles and not _watchers:
        _handles.pop().remove()


def unwatched(step: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the step of a set-up optimizer, whose strategy does all that the watchers would."""
    if not _handles:
        return step(*args, **kwargs)
    before, _current.is_set_up = _current.is_set_up, True
    try:
        return step(*args, **kwargs)
    finally:
        _current.is_set_up = before


def forget_step() -> None:
    """A step that raised has had no second hook. This is called for each backward pass."""
    _current.outermost = None


@torch_compat.no_compile
def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    if _current.is_set_up or (_current.outermost is not None and _current.outermost() is not None):
        return None
    # torch passes the optimizer as the first argument too.
    arguments = args[1:], kwargs
    for watcher in sorted(_watchers, key=lambda watcher: watcher.priority):
        arguments = watcher.before_plain_step(optimizer, arguments)
    _current.outermost = weakref.ref(optimizer)
    return (*args[:1], *arguments[0]), arguments[1]


@torch_compat.no_compile
def _after(optimizer: Optimizer, *_: Any) -> None:
    if not _current.is_set_up and (_current.outermost is None or _current.outermost() is optimizer):
        _current.outermost = None
        for watcher in list(_watchers):
            watcher.after_step(optimizer)
