"""Taking nested data apart into leaves, in an order that is the same on every rank, and putting it together again."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabricore.collectives.arguments import tensor_objection
from fabricore.collectives.spans import CPU

Rebuild = Callable[[Iterator[Tensor]], Any]

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def flatten(data: Any, leaves: list[Tensor], paths: list[str], path: str = "") -> Rebuild:
    """Add the leaves of `data` as tensors, with their paths. Returns what rebuilds the structure around new ones."""
    if isinstance(data, Tensor | np.ndarray | np.generic | int | float | complex):
        leaves.append(_as_tensor(data, path))
        paths.append(path)
        return next
    if data is None:
        return lambda _: None
    if isinstance(data, Mapping):
        # Ranks may have filled their dicts in different orders.
        keys = sorted(data, key=repr)
        parts = [flatten(data[key], leaves, paths, f"{path}[{key!r}]") for key in keys]
        return lambda new: _same_mapping(data, {key: part(new) for key, part in zip(keys, parts, strict=True)})
    if isinstance(data, list | tuple):
        parts = [flatten(item, leaves, paths, f"{path}[{index}]") for index, item in enumerate(data)]
        kind: Any = tuple if isinstance(data, torch.Size) else type(data)
        return lambda new: getattr(kind, "_make", kind)([part(new) for part in parts])
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        fields = {
            f.name: flatten(getattr(data, f.name), leaves, paths, f"{path}.{f.name}") for f in dataclasses.fields(data)
        }
        return lambda new: _same_dataclass(data, {name: part(new) for name, part in fields.items()})
    raise _not_numeric(type(data).__name__, path)


def _not_numeric(what: str, path: str) -> TypeError:
    return TypeError(f"data{path} is a {what}, not a tensor, array or number. Use `all_gather_object` for it.")


def _as_tensor(leaf: Any, path: str) -> Tensor:
    if isinstance(leaf, Tensor):
        if (objection := tensor_objection(leaf)) is not None:
            raise TypeError(f"data{path}: {objection}")
        return leaf
    if isinstance(leaf, np.ndarray | np.generic):
        if leaf.dtype.kind not in "biufc":
            raise _not_numeric(f"NumPy {leaf.dtype} value", path)
        return torch.from_numpy(np.array(leaf, leaf.dtype.newbyteorder("="), order="C"))
    dtype = next(dtype for kind, dtype in _NUMBER_DTYPES.items() if isinstance(leaf, kind))
    if dtype is torch.int64 and not -(2**63) <= leaf < 2**63:
        raise ValueError(f"data{path} does not fit in 64 bits. Use `all_gather_object` for it.")
    return torch.tensor(leaf, dtype=dtype, device=CPU)


def _same_mapping(original: Mapping[Any, Any], values: dict[Any, Any]) -> Any:
    ordered = {key: values[key] for key in original}
    if type(original) is dict or not isinstance(original, MutableMapping):
        return ordered
    result = copy.copy(original)
    for key, value in ordered.items():
        result[key] = value
    return result


def _same_dataclass(original: Any, values: dict[str, Any]) -> Any:
    """Without `__init__`, which may validate or derive fields, and past `frozen`."""
    result = copy.copy(original)
    for name, value in values.items():
        object.__setattr__(result, name, value)
    return result
