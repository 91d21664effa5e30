"""Checksums of samples and indices, which are the same in every process."""

import array
import contextlib
import pickle
import zlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_ELEMENTS = 1 << 14  # Of a larger array, about so many evenly spaced ones are read.
_MOST_PARTS = 64  # Likewise of a sample's items or fields.
_MOST_DEPTH = 5  # A sample may refer to its dataset, or to itself.
_PRIMITIVES = frozenset({int, float, bool, complex, str, type(None)})


def checksum(value: Any, start: int = 0, depth: int = 0) -> int:
    """A CRC-32 that goes on from `start`. Pickles would not do, since they hold addresses and whole storages."""
    if isinstance(value, Tensor):
        try:
            value = value.numpy()
        except (TypeError, RuntimeError):
            value = _as_array(value)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        if value.size > _MOST_ELEMENTS:
            value = value.flat[:: value.size // _MOST_ELEMENTS | 1]
        return zlib.crc32(value.tobytes(), start)
    if type(value) in _PRIMITIVES:
        return zlib.crc32(repr(value).encode(errors="replace"), start)
    if (parts := _parts_of(value)) is None:
        return _checksum_of_object(value, start, depth)
    for part in parts if depth < _MOST_DEPTH else ():
        start = checksum(part, start, depth + 1)
    return start


def checksum_of_indices(indices: list[Any], start: int = 0) -> int:
    """Unlike `checksum`, this leaves none out."""
    try:
        return zlib.crc32(array.array("q", indices), start)
    except (TypeError, OverflowError):
        for index in indices:
            start = checksum_of_indices(index, start) if type(index) is list else checksum(index, start)
        return start


def checksums_of_fields(sample: Any) -> tuple[int, ...]:
    """One for each field of a sample, such as its image and its label."""
    is_record = isinstance(sample, tuple | Mapping) or _is_dataclass(sample)
    return tuple(map(checksum, (_parts_of(sample) or ()) if is_record else [sample]))


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _as_array(tensor: Tensor) -> Any:
    """For tensors that NumPy cannot view."""
    if tensor.is_nested:
        return tensor.unbind()
    if tensor.is_meta:
        return tuple(tensor.shape)
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    values = tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce().values()
    return (values.float() if values.is_floating_point() else values).numpy(force=True)


def _parts_of(value: Any) -> Sequence[Any] | None:
    if isinstance(value, Mapping):
        # The keys of a dict that was made from a set have another order in each process.
        value = [value[key] for key in sorted(value, key=str)]
    elif _is_dataclass(value):
        value = [getattr(value, name, None) for name in value.__dataclass_fields__]
    elif not isinstance(value, list | tuple):
        return None
    return value if len(value) <= _MOST_PARTS else value[:: len(value) // _MOST_PARTS | 1]  # type: ignore[no-any-return]


def _checksum_of_object(value: Any, start: int, depth: int) -> int:
    if isinstance(value, bytes | bytearray | memoryview):
        return zlib.crc32(bytes(value), start)
    if isinstance(value, np.generic | np.ndarray):
        return checksum(value.tolist(), start, depth + 1)
    if isinstance(value, Set):
        return checksum(sorted(map(checksum, value)), start)
    if hasattr(type(value), "__array_interface__") or hasattr(type(value), "__array__"):
        # Images and data frames.
        with contextlib.suppress(Exception):
            return checksum(np.asarray(value), start, depth + 1)
    if depth < _MOST_DEPTH and not callable(value):
        # What a pickle of it would be made from. Of an open file or a decoder, only the type is left.
        with contextlib.suppress(Exception):
            recipe = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL - 1)
            return checksum([*recipe[1:3], *(list(items or ()) for items in recipe[3:5])], start, depth + 1)
    return checksum(type(value).__name__, start)
