"""Joining many small tensors and numbers into few buffers, and taking the results apart again."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fabricore._utils import torch_compat

# Above this, copying a tensor into a bucket costs more than handling it alone.
_SMALL = 2**16
_FULL = 2**23
_NUMPY_DTYPES = {
    torch.bool: np.bool_,
    torch.int64: np.int64,
    torch.float64: np.float64,
    torch.complex128: np.complex128,
}


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    # Only leaves in the same place share a bucket.
    place: Any


class Bucket:
    """Leaves of one dtype that travel as one tensor. `members` are their positions among all leaves."""

    def __init__(self, members: Sequence[int], specs: Sequence[Spec]) -> None:
        self.members = members
        self.dtype = specs[0].dtype
        self._shapes = [spec.shape for spec in specs]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self.length = sum(self._sizes)
        self._all_scalars = not any(self._shapes)

    def join(self, leaves: Sequence[Any]) -> Tensor:
        """The members' values, outside autograd. One member keeps its shape, and may keep its memory."""
        items = [leaves[member] for member in self.members]
        kinds = set(map(type, items))
        if kinds <= {bool, int, float, complex}:
            values = items if len(items) > 1 else items[0]
            return torch.from_numpy(np.array(values, _NUMPY_DTYPES[self.dtype]))
        if kinds != {Tensor}:
            items = [self._as_tensor(item) for item in items]
        if len(items) == 1:
            alone: Tensor = items[0].detach()
            return alone
        if not items[0].is_cpu:
            items = [item.to(items[0].device) for item in items]
        joined = torch.stack(items) if self._all_scalars else torch.cat([item.reshape(-1) for item in items])
        return joined.detach() if joined.requires_grad else joined

    def _as_tensor(self, leaf: Any) -> Tensor:
        if isinstance(leaf, Tensor):
            return leaf.detach()
        is_numpy = isinstance(leaf, np.ndarray | np.generic)
        dtype = leaf.dtype.newbyteorder("=").str if is_numpy else _NUMPY_DTYPES[self.dtype]
        return torch.from_numpy(np.array(leaf, dtype, order="C"))

    def split(self, joined: Tensor) -> Sequence[Tensor]:
        """Undo `join`. The tensor is new, and each piece takes over its own part of the memory."""
        if len(self.members) == 1:
            return (joined,)
        with torch_compat.without_view_tracking():
            if self._all_scalars:
                return joined.unbind()
            pieces = joined.split_with_sizes(self._sizes)
            return [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def split_rows(self, stack: Tensor) -> Sequence[Tensor]:
        """Undo `join` on a stack of joined tensors, which gives a stack for each member."""
        if len(self.members) == 1:
            return (stack,)
        with torch_compat.without_view_tracking():
            if self._all_scalars:
                return stack.T.contiguous().unbind()
            pieces = zip(stack.split_with_sizes(self._sizes, 1), self._shapes, strict=True)
            return [piece.contiguous().view(len(stack), *shape) for piece, shape in pieces]


def make_buckets(leaves: Iterable[tuple[int, Spec]]) -> list[Bucket]:
    """Group `(position, spec)` pairs. The same specs in the same order give the same buckets."""
    groups: list[list[tuple[int, Spec]]] = []
    filling: dict[tuple[torch.dtype, Any], tuple[list[tuple[int, Spec]], int]] = {}
    for position, spec in leaves:
        size = math.prod(spec.shape) * spec.dtype.itemsize
        if size > _SMALL:
            groups.append([(position, spec)])
            continue
        group, used = filling.get((spec.dtype, spec.place), ([], _FULL))
        if used >= _FULL:
            group, used = [], 0
            groups.append(group)
        group.append((position, spec))
        filling[spec.dtype, spec.place] = group, used + size
    return [Bucket([position for position, _ in group], [spec for _, spec in group]) for group in groups]
