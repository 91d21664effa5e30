"""Guarding views that had to be copies.

A view such as `x.view(-1)` is made from a gathered copy of `x`, so writing to one of the two does not change the other.
That is an error as soon as it could matter.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore.errors import UsageError


class _FakeView(NamedTuple):
    """A gathered copy that `op` returned where the user expects a view."""

    op: str
    # Shares the copy's version counter, and none of its memory, so it does not keep the copy alive.
    counter: Tensor
    version: int
    memory: weakref.ref[torch.UntypedStorage]

    @property
    def was_written(self) -> bool:
        return torch_compat.version_of(self.counter) != self.version


# By the strip's memory, which its own views share.
_fake_views: weakref.WeakKeyDictionary[torch.UntypedStorage, list[_FakeView]] = weakref.WeakKeyDictionary()


def record(op: str, strip: Tensor, copy: Tensor) -> None:
    with torch.inference_mode(False):
        counter = copy.detach()
        counter.data = counter.new_empty(0)
    view = _FakeView(op, counter, torch_compat.version_of(counter), weakref.ref(copy.untyped_storage()))
    earlier = _fake_views.get(strip.untyped_storage(), [])
    _fake_views[strip.untyped_storage()] = [*(old for old in earlier if old.memory() is not None), view]


def check_unwritten(strip: Tensor) -> None:
    """Before the strip is read."""
    for view in _fake_views.get(strip.untyped_storage(), ()) if _fake_views else ():
        if view.was_written:
            raise _error(view, "was changed in place, which has not changed the SpatialTensor")


def check_no_live_copy(strip: Tensor) -> None:
    """Before the strip is written."""
    for view in _fake_views.get(strip.untyped_storage(), ()) if _fake_views else ():
        if view.memory() is not None:
            raise _error(view, "is still in use, and would miss this in-place change of the SpatialTensor")


def _error(view: _FakeView, problem: str) -> UsageError:
    return UsageError(
        f"`{view.op}` of a SpatialTensor gave a gathered copy instead of a view. That copy {problem}. Use an "
        f"out-of-place operation, or call `.clone()` on the result of `{view.op}`."
    )
