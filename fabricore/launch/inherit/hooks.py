"""torch's global hooks, which run for every module or optimizer.

A rank has the caller's, and those that the launched function registers. What its imports register is removed again,
since the caller has made the same imports, and so has those hooks too unless it has removed them.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from fabricore._utils import torch_compat
from fabricore.launch.inherit.values import TOOLS, origin_of
from fabricore.serialization.handles import received

# By the id of each hook, the call that registers it.
Hooks = Mapping[int, Any]


def users_hooks() -> Hooks:
    """Those of fabricore, and of torch's own profiler and trackers, serve the process that has registered them."""
    return {
        key: call
        for key, call in torch_compat.global_hooks().items()
        if (origin_of(call.args[0]) or "").partition(".")[0] not in ("torch", *TOOLS)
    }


def undoing_new_hooks() -> Callable[[], None]:
    """Returns a function that removes the hooks which have been registered since."""
    before = users_hooks()
    return lambda: _keep_only(before)


def _keep_only(keys: Collection[int]) -> None:
    for key in users_hooks().keys() - keys:
        torch_compat.remove_global_hook(key)


class RanksHooks:
    """The caller's hooks on a rank."""

    def __init__(self) -> None:
        # The caller's ids of its hooks.
        self._expected: list[int] | None = None
        # This process's ids of the hooks that earlier runs have left.
        self._kept: Collection[int] = ()

    def expect(self, keys: list[int]) -> None:
        """Call this before a job is unpickled."""
        for key in received.keys() - keys:
            received.pop(key).remove()
        self._kept, self._expected = () if self._expected is None else list(users_hooks()), keys

    def missing(self) -> list[int]:
        return [key for key in self._expected or () if key not in received]

    def register(self, hooks: Hooks) -> None:
        if hooks:
            _keep_only(self._kept)
            received.update({key: call() for key, call in hooks.items()})
