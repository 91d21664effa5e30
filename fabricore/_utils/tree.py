"""Replacing the leaves of nested data."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

# Compiled modules run `map_leaves`, and torch 2.6 can compile neither a look into a set nor a union of types.
_SCALARS = (type(None), bool, int, float, str, bytes)


def map_leaves(data: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each instance of `kind` in mappings, lists, tuples and dataclasses.

    Unlike with `apply_to_collection`, a container in which nothing changes stays the very same object, and one in
    which something does keeps its attributes, such as the versions that a `state_dict` carries.
    """
    if type(data) in _SCALARS:
        return data
    if isinstance(data, kind):
        return function(data)
    if isinstance(data, (list, tuple)):
        items = [map_leaves(item, kind, function) for item in data]
        if all(_is_same(new, old) for new, old in zip(items, data, strict=True)):
            return data
        if isinstance(data, tuple):
            return getattr(type(data), "_make", type(data))(items)
        if type(data) is list:
            return items
        sequence = copy.copy(data)
        sequence[:] = items
        return sequence
    if isinstance(data, Mapping):
        mapped = [(key, old, map_leaves(old, kind, function)) for key, old in data.items()]
        values = {key: new for key, old, new in mapped if not _is_same(new, old)}
        if not values:
            return data
        if type(data) is dict or not isinstance(data, MutableMapping):
            return {**data, **values}
        mapping = copy.copy(data)
        for key, value in values.items():
            mapping[key] = value
        return mapping
    if hasattr(type(data), "__dataclass_fields__"):
        fields = {field.name: getattr(data, field.name, None) for field in dataclasses.fields(data)}
        changed = map_leaves(fields, kind, function)
        if _is_same(changed, fields):
            return data
        record = copy.copy(data)
        for name, value in changed.items():
            # Past `frozen`, and without running `__init__` again.
            object.__setattr__(record, name, value)
        return record
    return data


def _is_same(new: Any, old: Any) -> bool:
    # torch.compile cannot trace a test of identity between containers.
    return not torch.compiler.is_compiling() and new is old


def find_leaves(data: Any, kind: Any) -> list[Any]:
    found = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(data, kind, note)
    return found


def cast_floats(data: Any, dtype: torch.dtype) -> Any:
    return map_leaves(data, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def duck_type(name: str, test: Callable[[Any], bool]) -> Any:
    """A class whose instances are whatever passes `test`, to use as a `kind`."""
    metaclass = type(name, (type,), {"__instancecheck__": lambda _, value: test(value)})
    return metaclass(name, (), {})


def _has_methods(value: Any, *names: str) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in names)


Stateful = duck_type("Stateful", lambda value: _has_methods(value, "state_dict", "load_state_dict"))
# Modules, packed sequences, and the batch types of other libraries.
_Movable = duck_type("Movable", lambda value: _has_methods(value, "to"))


def move_to(data: Any, device: torch.device) -> Any:
    # An asynchronous copy is safe only towards CUDA, where later kernels queue behind it.
    non_blocking = device.type == "cuda"

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        moved = leaf.to(device)
        return leaf if moved is None or isinstance(leaf, nn.Module) else moved

    return map_leaves(data, (Tensor, _Movable), move)
