"""Finding the entries of a state that differ by rank, of which a checkpoint would keep only that of rank 0."""

import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from fabricore._utils import torch_compat
from fabricore._utils.stack import warn_once_for_job
from fabricore._utils.text import name_ranks
from fabricore._utils.tree import children_of
from fabricore.serialization.buffers import buffer_of, readable, tensor_error
from fabricore.training.module import FabricModule
from fabricore.training.optimizer import FabricOptimizer
from fabricore.training.per_rank import RankStates

_MOST_BYTES = 2**20  # Of each entry's tensors and arrays. Past this only shapes count, so that a save stays as fast.
_MOST_DEPTH = 20  # An object that is pickled whole may refer to itself.


def checksums(state: Mapping[str, Any], content: Mapping[str, Any]) -> dict[str, int]:
    """By the text of each key. Set-up modules and optimizers have none: their strategy keeps them alike or sharded."""
    return {
        repr(key): _Checksum().of(content[key], 0)
        for key, value in state.items()
        if value is not None
        and not isinstance(torch_compat.uncompiled(value), FabricModule | FabricOptimizer)
        and not hasattr(value, "consolidate_state_dict")
    }


def warn_of_differences(by_rank: Sequence[Mapping[str, int]]) -> None:
    """On rank 0. An entry that only rank 0 has loses nothing, so it does not count."""
    differing = {
        (key, rank)
        for rank, theirs in enumerate(by_rank)
        for key, value in theirs.items()
        if by_rank[0].get(key) != value
    }
    if differing:
        names = ", ".join(f"state[{key}]" for key in sorted({key for key, _ in differing}))
        warn_once_for_job(
            0,
            f"The checkpoint keeps only rank 0's {names}, and that differs on "
            f"{name_ranks(sorted({rank for _, rank in differing}))}. To give each rank its own back, wrap the entry in "
            "`fabricore.PerRank`. If one value is meant, reduce or broadcast it before saving.",
        )


class _Checksum:
    """Covers only what is surely the same for equal values. A pickle or a `repr` may hold addresses."""

    def __init__(self) -> None:
        self._bytes_left = _MOST_BYTES

    def of(self, value: Any, depth: int) -> int:
        if isinstance(value, RankStates) or depth > _MOST_DEPTH:
            return 0
        if isinstance(value, Number | str | bytes):
            return zlib.crc32(repr(value).encode())
        if isinstance(value, Tensor | np.ndarray):
            return self._of_array(value)
        if isinstance(value, set | frozenset):
            return sum(self.of(item, depth + 1) for item in value)
        if isinstance(value, deque):
            value = list(value)
        elif not isinstance(value, type) and children_of(value) is None:
            value = getattr(value, "__dict__", None) if depth == 0 else None
        keys, children = children_of(value) or ((), [])
        # In the order of the keys' text, since ranks may have filled a dict in different orders.
        items = sorted(zip((self.of(key, depth + 1) for key in keys), children, strict=True), key=lambda item: item[0])
        return zlib.crc32(repr([(key, self.of(child, depth + 1)) for key, child in items]).encode())

    def _of_array(self, array: Any) -> int:
        is_plain = tensor_error(array) is None if isinstance(array, Tensor) else not array.dtype.hasobject
        if not is_plain:
            return 0
        shape = zlib.crc32(repr(tuple(array.shape)).encode())
        if not 0 < array.nbytes <= self._bytes_left:
            return shape
        self._bytes_left -= array.nbytes
        data = buffer_of(readable(array)).as_tensor().numpy() if isinstance(array, Tensor) else array
        return zlib.crc32(data.tobytes(), shape)
