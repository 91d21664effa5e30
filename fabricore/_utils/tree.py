"""The one walker of nested data. Mappings, lists, tuples and dataclasses are containers, and the rest are leaves.

`children_of` and `with_children` define what a container is and how one is rebuilt. Every other function that walks
nested data is built on these two. None of them changes its input.

Compiled modules run `map_leaves`, and torch 2.6 can compile neither a lookup in a set nor a union of types. So the
functions on that path use tuples for both.
"""

import contextlib
import copy
import dataclasses
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

# The containers above a leaf, outermost first, each with the key, position or field name that leads further in.
Path = tuple[tuple[Any, Any], ...]
# Has the signature of `with_children`.
Rebuild = Callable[[Any, Sequence[Any], list[Any]], Any]

_SCALARS = (type(None), bool, int, float, str, bytes)
# What a user's mapping may keep its items in.
_STORAGE_TYPES = (MutableMapping, list, tuple, SimpleNamespace, Namespace)
_DEEPEST = 200  # Containers. Each takes several frames, so deeper data exhausts the stack.


class NestingError(ValueError):
    """Data contains itself, or is too deep to walk."""


def children_of(node: Any) -> tuple[Sequence[Any], list[Any]] | None:
    """A container's keys, positions or field names, and what it holds under them. `None` for a leaf."""
    if isinstance(node, (dict, Mapping)):
        return tuple(node), list(node.values())
    if isinstance(node, (list, tuple)):
        return range(len(node)), list(node)
    if hasattr(type(node), "__dataclass_fields__"):
        names = tuple([field.name for field in dataclasses.fields(node) if hasattr(node, field.name)])
        return names, [getattr(node, name) for name in names]
    return None


def with_children(node: Any, keys: Sequence[Any], children: list[Any]) -> Any:
    """A container of the same type and with the same attributes as `node`, which holds `children` under `keys`."""
    if type(node) is dict:
        return dict(zip(keys, children, strict=True))
    if type(node) is list:
        return children
    if isinstance(node, Mapping):
        return _mapping_like(node, dict(zip(keys, children, strict=True)))
    if isinstance(node, tuple):
        # A `torch.Size` can hold nothing but integers.
        kind: Any = tuple if isinstance(node, torch.Size) else type(node)
        return getattr(kind, "_make", kind)(children)
    result = copy.copy(node)
    if isinstance(node, list):
        result[:] = children
    else:
        for name, child in zip(keys, children, strict=True):
            # This works on a frozen dataclass, and does not run `__init__`, which may validate or derive fields.
            object.__setattr__(result, name, child)
    return result


def _mapping_like(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """`items` in a copy of `original`, or as they are if no copy can be written to without changing `original`."""
    if not isinstance(original, MutableMapping):
        return items
    if type(original) is OrderedDict or (isinstance(original, dict) and torch.compiler.is_compiling()):
        result = copy.copy(original)
    else:
        result = _copy_storage(original, {id(value) for value in original.values()}, set())
    if result is None:
        return items
    for key, value in items.items():
        if not _is_same(value, original[key]):
            result[key] = value
    return result


def _copy_storage(holder: Any, values: set[int], visited: set[int]) -> Any:
    """Copy `holder`, and each container between it and the objects whose ids are in `values`.

    A shallow copy of a mapping that wraps a dict shares that dict, so writing to the copy would change the original.
    Returns `None` if `holder` does not hold any of the objects, as with a mapping that keeps its items on disk.
    """
    visited.add(id(holder))
    attributes = _attributes_of(holder)
    items = dict(dict.items(holder) if isinstance(holder, dict) else ())
    if isinstance(holder, list | tuple):
        items = dict(enumerate(holder))

    def storage_among(parts: dict[Any, Any]) -> dict[Any, Any]:
        return {
            key: part
            for key, part in parts.items()
            if isinstance(part, _STORAGE_TYPES) and id(part) not in values and id(part) not in visited
        }

    storage = [storage_among(attributes), storage_among(items)]
    new_attributes, new_items = ({k: _copy_storage(v, values, visited) for k, v in s.items()} for s in storage)
    leads_to_values = any(part is not None for part in [*new_attributes.values(), *new_items.values()])
    if not leads_to_values and values.isdisjoint(map(id, [*attributes.values(), *items.values()])):
        return None
    for copies, parts in zip((new_attributes, new_items), storage, strict=True):
        for key, part in parts.items():
            if copies[key] is None:
                # A write may also go to a dict that holds nothing yet, as with the first map of a `ChainMap`.
                copies[key] = copy.copy(part) if type(part) in (dict, list) else part
    if isinstance(holder, tuple):
        return with_children(holder, range(len(holder)), list({**items, **new_items}.values()))
    result = copy.copy(holder)
    if getattr(holder, "__dict__", None) is holder:
        # The common recipe for attribute access to a dict. The attributes must follow the items of the copy.
        new_attributes = {"__dict__": result}
    for name, part in new_attributes.items():
        object.__setattr__(result, name, part)
    for key, part in new_items.items():
        result[key] = part
    return result


def _attributes_of(obj: Any) -> dict[str, Any]:
    """Instance attributes, those in slots included."""
    attributes = dict(getattr(obj, "__dict__", {}))
    for cls in type(obj).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(member, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    attributes[name] = member.__get__(obj)
    return attributes


def _is_same(new: Any, old: Any) -> bool:
    # torch.compile cannot trace a test of identity between containers.
    return not torch.compiler.is_compiling() and new is old


def map_leaves(data: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Replace each instance of `kind` in `data` by what `function` makes of it. Python's own scalars never match.

    A container in which nothing changes stays the very same object. One in which something does keeps its type and
    its attributes, such as the versions that a `state_dict` carries.

    Raises:
        NestingError: If `data` contains itself.
    """
    try:
        return _map_leaves(data, kind, function)
    except RecursionError as error:
        raise _explained(error, data, kind) from None


def _map_leaves(data: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    if type(data) in _SCALARS:
        return data
    if isinstance(data, kind):
        return function(data)
    return _map_children(data, lambda _, child: _map_leaves(child, kind, function))


def map_with_paths(
    data: Any,
    function: Callable[[Path, Any], Any],
    is_leaf: Callable[[Any], bool] = lambda _: False,
    rebuild: Rebuild = with_children,
) -> Any:
    """Replace every leaf by `function(path, leaf)`. A container for which `is_leaf` is true counts as a leaf."""
    return _map_at((), data, function, is_leaf, rebuild)


# As a closure that calls itself, this would be a reference cycle, and keep the data until the garbage collector runs.
def _map_at(
    path: Path, node: Any, function: Callable[[Path, Any], Any], is_leaf: Callable[[Any], bool], rebuild: Rebuild
) -> Any:
    if is_leaf(node) or children_of(node) is None:
        return function(path, node)
    return _map_children(
        node, lambda key, child: _map_at((*path, (node, key)), child, function, is_leaf, rebuild), rebuild
    )


def _map_children(node: Any, function: Callable[[Any, Any], Any], rebuild: Rebuild = with_children) -> Any:
    found = children_of(node)
    if found is None:
        return node
    keys, old = found
    new = [function(key, child) for key, child in zip(keys, old, strict=True)]
    if all(_is_same(after, before) for after, before in zip(new, old, strict=True)):
        return node
    return rebuild(node, keys, new)


def name_path(path: Path) -> str:
    """As it would be written in code, such as `['scores'][0].mean`."""
    return "".join(f"[{key!r}]" if isinstance(node, Mapping | list | tuple) else f".{key}" for node, key in path)


def find_leaves(data: Any, kind: Any) -> list[Any]:
    """Each instance of `kind` in `data`, in the order of `map_leaves`."""
    if torch.compiler.is_compiling():
        return _find_leaves(data, kind)
    try:
        return _find_leaves(data, kind)
    except RecursionError as error:
        raise _explained(error, data, kind) from None


def _find_leaves(data: Any, kind: Any) -> list[Any]:
    if type(data) in _SCALARS:
        return []
    if isinstance(data, kind):
        return [data]
    found = children_of(data)
    return [] if found is None else [leaf for child in found[1] for leaf in _find_leaves(child, kind)]


def _explained(error: RecursionError, data: Any, kind: Any) -> Exception:
    """An error that says where `data` contains itself. Without such a place, the recursion was not ours."""
    pending: list[tuple[Path, Any]] = [((), data)]
    visited: dict[int, Any] = {}
    while pending:
        path, node = pending.pop()
        for depth, (ancestor, _) in enumerate(path):
            if ancestor is node:
                return NestingError(
                    f"The data contains itself: data{name_path(path)} is data{name_path(path[:depth])}. Leave that "
                    "reference out, or pass the entries that are needed."
                )
        if len(path) > _DEEPEST:
            return NestingError(f"The data is nested more than {_DEEPEST} deep. Flatten it.")
        if id(node) not in visited and not isinstance(node, kind) and (found := children_of(node)) is not None:
            visited[id(node)] = node
            pending += [((*path, (node, key)), child) for key, child in zip(*found, strict=True)]
    return error


def duck_type(name: str, test: Callable[[Any], bool]) -> Any:
    """A class whose instances are whatever passes `test`, to use as a `kind`."""
    metaclass = type(name, (type,), {"__instancecheck__": lambda _, value: test(value)})
    return metaclass(name, (), {})


def _has_methods(value: Any, *names: str) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in names)


Stateful = duck_type("Stateful", lambda value: _has_methods(value, "state_dict", "load_state_dict"))
# Modules, packed sequences, and the batch types of other libraries.
_Movable = duck_type("Movable", lambda value: _has_methods(value, "to"))


def cast_floats(data: Any, dtype: torch.dtype) -> Any:
    """Convert each floating-point tensor in `data`."""
    # Compiled modules run this, and the compiler cannot break its graph inside a `try` block.
    return _map_leaves(data, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def move_to(data: Any, device: torch.device) -> Any:
    """Move each tensor in `data`, and each other object that has a `to` method."""
    # An asynchronous copy is safe only towards a device whose later kernels queue behind it. On MPS they do not.
    non_blocking = device.type not in ("cpu", "mps")

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        moved = leaf.to(device)
        return leaf if moved is None or isinstance(leaf, nn.Module) else moved

    return map_leaves(data, (Tensor, _Movable), move)
