"""Taking nested data apart into leaves, and putting it together again around new ones."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_ONLY_TEXT = frozenset({str})
# The usual leaves, which skip the search for a kind of container.
_PLAIN_LEAVES = frozenset({Tensor, float, int, bool})


class Branch(NamedTuple):
    """The form of a container. Forms are hashable, so what follows from one can be cached."""

    # "dict" for any mapping, "list", "tuple", or the name of a named tuple or dataclass.
    kind: str
    # Keys or field names, or `None` for positions.
    names: tuple[Hashable, ...] | None
    children: tuple[Hashable, ...]


class _Key(NamedTuple):
    """Stands for a key that is not a string. Keys that are equal have the same text, on every rank."""

    text: str

    def __repr__(self) -> str:
        return self.text


def flatten(data: Any, leaves: list[Any], form_of: Callable[[Any], Hashable]) -> Hashable:
    """Add the leaves of `data` in its own order, and return its form: `Branch`es and `None`s around `form_of(leaf)`."""
    names: tuple[Hashable, ...] | None = None
    if data is None:
        return None
    if isinstance(data, dict | Mapping):
        kind, names, items = "dict", tuple(data), list(data.values())
        if not _ONLY_TEXT.issuperset(map(type, names)):
            names = tuple(map(_stand_in, names))
    elif isinstance(data, list | tuple):
        names, items = getattr(data, "_fields", None), list(data)
        kind = type(data).__name__ if names is not None else "list" if isinstance(data, list) else "tuple"
    elif _is_dataclass(data):
        kind, names = type(data).__name__, _field_names(data)
        items = [getattr(data, name) for name in _field_names(data)]
    else:
        leaves.append(data)
        return form_of(data)
    if _PLAIN_LEAVES.issuperset(map(type, items)):
        leaves += items
        return Branch(kind, names, tuple(map(form_of, items)))
    return Branch(kind, names, tuple([flatten(item, leaves, form_of) for item in items]))


def rebuild(data: Any, leaves: Iterator[Any]) -> Any:
    """Containers like those of `data`, around new leaves."""
    if data is None:
        return None
    if isinstance(data, dict | Mapping):
        values = {key: next(leaves) if type(v) in _PLAIN_LEAVES else rebuild(v, leaves) for key, v in data.items()}
        return values if type(data) is dict else _same_mapping(data, values)
    if isinstance(data, list | tuple):
        kind: Any = tuple if isinstance(data, torch.Size) else type(data)
        return getattr(kind, "_make", kind)([rebuild(item, leaves) for item in data])
    if not _is_dataclass(data):
        return next(leaves)
    # Without `__init__`, which may validate or derive fields, and past `frozen`.
    result = copy.copy(data)
    for name in _field_names(data):
        object.__setattr__(result, name, rebuild(getattr(data, name), leaves))
    return result


class Outline(NamedTuple):
    """A form in the order that is the same on every rank, however each filled its dicts."""

    # The position among the leaves, the path and the form of each leaf.
    leaves: list[tuple[int, str, Any]]
    # What the paths do not show, such as `['a']: empty list`.
    remarks: list[str]


def outline(form: Hashable) -> Outline:
    return _outline(form, "", 0)


def _outline(form: Hashable, path: str, first: int) -> Outline:
    label = f"{path}: " if path else ""
    if form is None:
        return Outline([], [f"{label}None"])
    if not isinstance(form, Branch):
        return Outline([(first, path, form)], [])
    if form.names is None:
        steps = [f"[{index}]" for index in range(len(form.children))]
    else:
        steps = [f"[{name!r}]" if form.kind == "dict" else f".{name}" for name in form.names]
    if len(set(steps)) < len(steps):
        raise ValueError(f"data{path} has different keys that print alike, so ranks cannot match them. Use strings.")
    parts = {}
    for step, child in zip(steps, form.children, strict=True):
        parts[step] = _outline(child, path + step, first)
        first += len(parts[step].leaves)
    ordered = [parts[step] for step in (sorted(steps) if form.kind == "dict" else steps)]
    remarks = [f"{label}{form.kind}" if steps else f"{label}empty {form.kind}"]
    return Outline(
        [leaf for part in ordered for leaf in part.leaves],
        remarks + [remark for part in ordered for remark in part.remarks],
    )


def _stand_in(key: Any) -> Hashable:
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        return _Key(str(int(key)))
    if isinstance(key, tuple):
        return _Key(repr(tuple(map(_stand_in, key))))
    if isinstance(key, frozenset):
        return _Key(f"{{{', '.join(sorted(repr(_stand_in(item)) for item in key))}}}")
    return _Key(repr(key))


def _is_dataclass(data: Any) -> bool:
    return dataclasses.is_dataclass(data) and not isinstance(data, type)


def _field_names(data: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(data) if hasattr(data, field.name))


def _same_mapping(original: Mapping[Any, Any], values: dict[Any, Any]) -> Any:
    if not isinstance(original, MutableMapping):
        return values
    result = copy.copy(original)
    if not isinstance(original, dict):
        # A shallow copy shares the dict inside, and writing to that would change the caller's data.
        inner = {name: v for name, v in getattr(result, "__dict__", {}).items() if isinstance(v, MutableMapping)}
        if not inner:
            return values
        vars(result).update({name: copy.copy(mapping) for name, mapping in inner.items()})
    for key, value in values.items():
        result[key] = value
    return result
