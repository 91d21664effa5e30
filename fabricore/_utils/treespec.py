"""The structure of nested data as a value that ranks can compare, apart from its leaves. `None` counts as structure."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fabricore._utils.tree import children_of, with_children

_ONLY_STRINGS = frozenset({str})
# The usual leaves. Looking for them first saves asking each one whether it is a container.
_PLAIN_LEAVES = frozenset({Tensor, float, int, bool})


class TreeSpec(NamedTuple):
    """The structure of one container. It is hashable, so whatever follows from it can be cached."""

    # "dict" for any mapping, "list", "tuple", or the name of a named tuple or dataclass.
    kind: str
    # Keys or field names, or `None` for positions.
    names: tuple[Hashable, ...] | None
    # For each child: its own `TreeSpec`, `None`, or the spec of a leaf.
    children: tuple[Hashable, ...]


class _Key(NamedTuple):
    """Stands for a key that is not a string. Keys that are equal have the same text, on every rank."""

    text: str

    def __repr__(self) -> str:
        return self.text


def flatten(data: Any, leaves: list[Any], leaf_spec: Callable[[Any], Hashable]) -> Hashable:
    """Append the leaves of `data` to `leaves`, and return its treespec with `leaf_spec(leaf)` in place of each."""
    if data is None:
        return None
    found = None if type(data) in _PLAIN_LEAVES else children_of(data)
    if found is None:
        leaves.append(data)
        return leaf_spec(data)
    keys, children = found
    names: tuple[Hashable, ...] | None
    if isinstance(data, dict | Mapping):
        kind = "dict"
        names = tuple(keys if _ONLY_STRINGS.issuperset(map(type, keys)) else map(_comparable_key, keys))
    elif isinstance(data, list | tuple):
        names = getattr(data, "_fields", None)
        kind = type(data).__name__ if names is not None else "list" if isinstance(data, list) else "tuple"
    else:
        kind, names = type(data).__name__, tuple(keys)
    if _PLAIN_LEAVES.issuperset(map(type, children)):
        leaves += children
        return TreeSpec(kind, names, tuple(map(leaf_spec, children)))
    return TreeSpec(kind, names, tuple([flatten(child, leaves, leaf_spec) for child in children]))


def unflatten(like: Any, leaves: Iterator[Any]) -> Any:
    """New containers like those of `like`, around the next of `leaves` in the order of `flatten`."""
    if like is None:
        return None
    found = None if type(like) in _PLAIN_LEAVES else children_of(like)
    if found is None:
        return next(leaves)
    keys, children = found
    new = [next(leaves) if type(child) in _PLAIN_LEAVES else unflatten(child, leaves) for child in children]
    return with_children(like, keys, new)


class Outline(NamedTuple):
    """A treespec in an order that is the same on every rank, however each rank filled its dicts."""

    # For each leaf: its position in the order of `flatten`, its path, and its spec.
    leaves: list[tuple[int, str, Any]]
    # The structure that the paths do not show, such as `['a']: empty list`.
    containers: list[str]


def outline(treespec: Hashable, path: str = "", first_position: int = 0) -> Outline:
    """List the leaves and containers of a result of `flatten`, with the keys of each dict sorted."""
    label = f"{path}: " if path else ""
    if treespec is None:
        return Outline([], [f"{label}None"])
    if not isinstance(treespec, TreeSpec):
        return Outline([(first_position, path, treespec)], [])
    if treespec.names is None:
        steps = [f"[{index}]" for index in range(len(treespec.children))]
    else:
        steps = [f"[{name!r}]" if treespec.kind == "dict" else f".{name}" for name in treespec.names]
    if len(set(steps)) < len(steps):
        raise ValueError(f"data{path} has different keys that print alike, so ranks cannot match them. Use strings.")
    parts = {}
    for step, child in zip(steps, treespec.children, strict=True):
        parts[step] = outline(child, path + step, first_position)
        first_position += len(parts[step].leaves)
    ordered = [parts[step] for step in (sorted(steps) if treespec.kind == "dict" else steps)]
    own = f"{label}{treespec.kind}" if steps else f"{label}empty {treespec.kind}"
    return Outline(
        [leaf for part in ordered for leaf in part.leaves],
        [own, *(container for part in ordered for container in part.containers)],
    )


def _comparable_key(key: Any) -> Hashable:
    """`1`, `1.0` and `np.int64(1)` are the same key of a dict but print differently, so print them alike."""
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        return _Key(str(int(key)))
    if isinstance(key, tuple):
        return _Key(repr(tuple(map(_comparable_key, key))))
    if isinstance(key, frozenset):
        return _Key(f"{{{', '.join(sorted(repr(_comparable_key(item)) for item in key))}}}")
    return _Key(repr(key))
