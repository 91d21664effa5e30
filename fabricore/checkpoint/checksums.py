"""Checksums of anything that a state may hold, which are equal for equal values in different processes."""

from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from zlib_ng.zlib_ng import crc32

from fabricore.serialization.buffers import tensor_error
from fabricore.training.dtensor import is_sharded
from fabricore.training.per_rank import RankStates
from fabricore.training.replicas import crc_of

_SCALARS = frozenset({type(None), bool, int, float, complex, str})


def _of_text(*parts: Any) -> int:
    return crc32(repr(parts).encode(errors="surrogatepass"))


class Checksums:
    """A pickle or a `repr` would not do, since it may hold addresses, or the order of a set.

    Sharded tensors, and states that say themselves that they are a rank's own, are stored for each rank anyway. They
    count as equal, and so do the objects in `alike`. Each object is read once.
    """

    def __init__(self, alike: Iterable[Any] = ()) -> None:
        # Each is kept with its object, so that the id or address is not used again.
        self._known: dict[object, tuple[Any, int]] = {id(value): (value, 0) for value in alike}

    def of(self, value: Any) -> int:
        if type(value) in _SCALARS:
            return _of_text(value)
        key: object = id(value)
        if isinstance(value, Tensor) and not is_lazy(value) and tensor_error(value) is None:
            # A parameter and its entry in the `state_dict` are two objects.
            key = value.data_ptr() or key, value.device, value.dtype, value.shape, value.stride(), value.is_conj()
        if key not in self._known:
            # An object that contains itself meets this.
            self._known[key] = value, 0
            self._known[key] = value, self._of_new(value)
        return self._known[key][1]

    def _of_new(self, value: Any) -> int:
        if is_sharded(value) or isinstance(value, RankStates):
            return 0
        if isinstance(value, Tensor) and (value.is_meta or is_lazy(value)):
            return 0
        if isinstance(value, Tensor) and tensor_error(value) is None:
            return _of_text(value.dtype, value.shape, crc_of(value))
        if isinstance(value, np.ndarray) and type(value) is np.ndarray and not value.dtype.hasobject:
            return _of_text(
                value.dtype, value.shape, crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            )
        if isinstance(value, bytes | bytearray):
            return crc32(value)
        if isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType):
            return _of_text(getattr(value, "__qualname__", value.__name__))
        # Ranks may have filled a set or a dict in different orders.
        if isinstance(value, set | frozenset):
            return _of_text(sorted(map(self.of, value)))
        if isinstance(value, dict):
            return _of_text(sorted((self.of(key), self.of(item)) for key, item in value.items()))
        if isinstance(value, list | tuple):
            return _of_text(value if _SCALARS.issuperset(map(type, value)) else list(map(self.of, value)))
        return self._of_object(value)

    def _of_object(self, value: Any) -> int:
        """By what pickle would store of it."""
        if isinstance(value, torch.storage.TypedStorage | torch.UntypedStorage):
            storage: Any = value
            return crc_of(torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage.untyped()))
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:
            # Writing it raises a better error.
            return 0
        if isinstance(recipe, str):
            return _of_text(recipe)
        # The fourth and fifth parts are iterators over its items.
        parts = [list(part) if number in (3, 4) and part is not None else part for number, part in enumerate(recipe)]
        return self.of(parts)

    def of_children(self, node: Any) -> dict[Any, int]:
        return {key: self.of(item) for key, item in (node.items() if isinstance(node, Mapping) else enumerate(node))}
