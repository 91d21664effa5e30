"""Everyday objects as plain data, which `weights_only=True` loads, and back.

A path is stored as its text, an array as a tensor, a deque as a list and a dataclass as a dict. A *recipe* beside the
data says what each was. Following one imports nothing and calls nothing that the file names: it makes the types of
`_KINDS`, and fills blank instances of dataclasses, named tuples and enums that the program has defined already.
"""

import ast
import contextlib
import dataclasses
import datetime
import decimal
import fractions
import importlib
import pathlib
import random
import sys
import uuid
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from fabricore._utils.rng import generator_state, set_generator_state

# `None` for data that stands for itself. For an object: its "kind", the "details" of that, and the "inner" recipe of
# its data. For a dict, list or tuple: the recipes of its "items" by key or position, and those of its "keys".
Recipe = dict[str, Any] | None

_SCALARS = frozenset({type(None), bool, int, float, complex, str})
_DICTS = (dict, OrderedDict, Counter)
_TORCH_VALUES = (torch.Size, torch.dtype, torch.device, torch.layout)
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, set, dict, deque, Counter, OrderedDict)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_ARRAY_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))


class OfMissingClass(SimpleNamespace):
    """Stands for an object whose class is not defined here. It has a dataclass's attributes, or else a `value`."""

    __slots__ = ("class_name",)


class _Kind(NamedTuple):
    # Gives the plain data, in which other objects may be left, and the details.
    store: Callable[[Any], tuple[Any, Any]]
    rebuild: Callable[[Any, Any], Any]


def _text(kind: Any, parse: Any = None, show: Callable[[Any], str] = str) -> _Kind:
    return _Kind(lambda value: (show(value), None), lambda text, _: (parse or kind)(text))


def _items(kind: Any) -> _Kind:
    return _Kind(lambda value: (list(value), None), lambda items, _: kind(items))


def _record(kind: Any) -> _Kind:
    return _Kind(lambda value: (OrderedDict(vars(value)), None), lambda fields, _: _with_attributes(kind(), fields))


def _with_attributes(obj: Any, attributes: Any) -> Any:
    """Past `__setattr__` and properties, which are the program's code."""
    slots = _slots_of(type(obj))
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(obj, value)
        elif hasattr(obj, "__dict__"):
            vars(obj)[name] = value
    return obj


def _slots_of(cls: type) -> dict[str, Any]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if type(member).__name__ == "member_descriptor"}


def attributes_of(obj: Any) -> dict[str, Any]:
    slots = {name: getattr(obj, name) for name in _slots_of(type(obj)) if hasattr(obj, name)}
    return {**getattr(obj, "__dict__", {}), **({} if isinstance(obj, OfMissingClass) else slots)}


def _name_dtype(dtype: np.dtype[Any]) -> str:
    return repr(dtype_to_descr(dtype))


def _read_dtype(name: str) -> np.dtype[Any]:
    return descr_to_dtype(ast.literal_eval(name))


def _store_array(array: Any) -> tuple[Any, Any]:
    array = np.asarray(array)
    if array.dtype == object:
        return list(array.flat), ("object", array.shape)
    if array.dtype not in _ARRAY_DTYPES:
        return torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy()), (
            _name_dtype(array.dtype),
            array.shape,
        )
    # A view would share its memory with other arrays, which `torch.save` refuses if their dtypes differ.
    return torch.from_numpy(np.require(array, requirements=["C", "W", "O"])), None


def _rebuild_array(data: Any, details: Any) -> Any:
    if details is None:
        return data.numpy()
    name, shape = details
    if name == "object":
        return np.fromiter(data, object, len(data)).reshape(shape)
    # `frombuffer` refuses a dtype with objects, whose bytes would be taken for addresses.
    dtype = _read_dtype(name)
    return (np.frombuffer(data.numpy(), dtype) if data.numel() else np.zeros(shape, dtype)).reshape(shape)


def _generator(make: Callable[[Any], Any]) -> _Kind:
    def rebuild(state: Any, _: Any) -> Any:
        set_generator_state(generator := make(state), state)
        return generator

    return _Kind(lambda generator: (generator_state(generator), None), rebuild)


def _bit_generator(state: Any) -> Any:
    return {name: getattr(np.random, name) for name in _BIT_GENERATORS}[state["bit_generator"]]()


_TYPES: dict[Any, _Kind] = {
    **{kind: _text(pathlib.Path) for kind in (pathlib.PosixPath, pathlib.WindowsPath)},
    **{kind: _text(kind) for kind in (pathlib.PurePosixPath, pathlib.PureWindowsPath)},
    **{kind: _text(kind) for kind in (decimal.Decimal, fractions.Fraction, uuid.UUID)},
    **{kind: _text(kind, kind.fromisoformat, kind.isoformat) for kind in (datetime.date, datetime.datetime)},
    **{kind: _items(kind) for kind in (set, frozenset)},
    **{kind: _record(kind) for kind in (Namespace, SimpleNamespace)},
    # Empty bytes are pickled as a call that `weights_only=True` refuses.
    bytes: _Kind(lambda _: ("", None), lambda *_: b""),
    range: _Kind(lambda value: ((value.start, value.stop, value.step), None), lambda data, _: range(*data)),
    datetime.timedelta: _Kind(
        lambda value: ((value.days, value.seconds, value.microseconds), None), lambda data, _: datetime.timedelta(*data)
    ),
    deque: _Kind(lambda value: (list(value), value.maxlen), deque),
    defaultdict: _Kind(
        lambda value: (dict(value), getattr(value.default_factory, "__name__", None)),
        lambda items, name: defaultdict(_FACTORIES.get(name), items),
    ),
    np.ndarray: _Kind(_store_array, _rebuild_array),
    random.Random: _generator(lambda _: random.Random()),
    torch.Generator: _generator(lambda _: torch.Generator()),
    np.random.Generator: _generator(lambda state: np.random.Generator(_bit_generator(state))),
    np.random.RandomState: _generator(lambda state: np.random.RandomState(_bit_generator(state))),
}
_KINDS = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}": entry for kind, entry in _TYPES.items()}
_KINDS["numpy.generic"] = _Kind(_store_array, lambda data, details: _rebuild_array(data, details)[()])
_KINDS["numpy.dtype"] = _text(None, _read_dtype, _name_dtype)


def _kind_of(value: Any) -> str | None:
    """`None` for what has to be pickled: a subclass may hold more, and a function or a time zone is code."""
    kind = type(value)
    if kind in _TYPES:
        is_whole = not (
            (kind is defaultdict and value.default_factory not in (None, *_FACTORIES.values()))
            or (kind is datetime.datetime and not isinstance(value.tzinfo, datetime.timezone | None))
            or (kind is torch.Generator and value.device.type != "cpu")
            or (kind is np.ndarray and value.dtype.hasobject and value.dtype != object)
        )
        return f"{kind.__module__.partition('.')[0]}.{kind.__name__}" if is_whole else None
    if isinstance(value, np.generic | np.dtype):
        return "numpy.generic" if isinstance(value, np.generic) else "numpy.dtype"
    if isinstance(value, Enum):
        return "enum"
    if isinstance(value, tuple) and hasattr(kind, "_fields") and not getattr(value, "__dict__", None):
        return "namedtuple"
    return "dataclass" if _is_plain_dataclass(kind) else None


def _is_plain_dataclass(cls: type) -> bool:
    """Whether an instance is its attributes and nothing more. A frozen one with slots gets two hooks from Python."""
    hooks = (
        getattr(cls, name, None) for name in ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    )
    is_default = all(getattr(hook, "__module__", None) in (None, "dataclasses") for hook in hooks)
    return dataclasses.is_dataclass(cls) and is_default and not issubclass(cls, dict | list | tuple | BaseException)


_CLASS_TESTS: dict[str, Callable[[type], bool]] = {
    "dataclass": _is_plain_dataclass,
    "namedtuple": lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"),
    "enum": lambda cls: issubclass(cls, Enum),
}


class Encoder:
    """Objects that are one in the input are one in the output.

    Attributes:
        pickled: What had no plain form, and was left as it is.
    """

    def __init__(self) -> None:
        self.pickled: list[Any] = []
        # By id, each with the object, so that the id is not used again.
        self._done: dict[int, tuple[Any, tuple[Any, Recipe] | None]] = {}

    def encode(self, value: Any) -> tuple[Any, Recipe]:
        kind = type(value)
        if kind in _SCALARS or kind in (torch.Tensor, torch.nn.Parameter, *_TORCH_VALUES) or (kind is bytes and value):
            return value, None
        if id(value) not in self._done:
            # An object that contains itself meets this, and is pickled.
            self._done[id(value)] = value, None
            self._done[id(value)] = value, self._encode_new(value)
        if (result := self._done[id(value)][1]) is None:
            self.pickled.append(value)
        return result or (value, None)

    def _encode_new(self, value: Any) -> tuple[Any, Recipe]:
        if type(value) in (list, tuple, *_DICTS):
            return self._encode_contents(value)
        if type(value) is set and _SCALARS.issuperset(map(type, value)):
            return value, None
        if (kind := _kind_of(value)) is None:
            self.pickled.append(value)
            return value, None
        if kind in _KINDS:
            data, details = _KINDS[kind].store(value)
        else:
            details = type(value).__module__, type(value).__qualname__
            data = value.value if kind == "enum" else tuple(value) if kind == "namedtuple" else attributes_of(value)
            data = OrderedDict(data) if kind == "dataclass" else data
        data, inner = self.encode(data)
        if type(data) is OrderedDict:
            # So that `torch.load(path)["args"].lr` reads a namespace or a dataclass.
            vars(data).update((name, item) for name, item in data.items() if not hasattr(OrderedDict, str(name)))
        return data, {"kind": kind, "details": details, "inner": inner}

    def _encode_contents(self, container: Any) -> tuple[Any, Recipe]:
        is_dict = isinstance(container, dict)
        if _SCALARS.issuperset(map(type, [*container, *container.values()] if is_dict else container)):
            return container, None
        items: dict[Any, Any] = {}
        recipe: dict[str, dict[Any, Any]] = {"items": {}, "keys": {}}
        for key, item in container.items() if is_dict else enumerate(container):
            plain_key, key_recipe = self.encode(key)
            if key_recipe and (
                not _is_hashable(plain_key) or plain_key in items or container.get(plain_key, item) is not item
            ):
                self.pickled.append(plain_key := key)
            elif key_recipe:
                recipe["keys"][plain_key] = key_recipe
            items[plain_key], item_recipe = self.encode(item)
            if item_recipe:
                recipe["items"][plain_key] = item_recipe
        return (_like(container, items), recipe) if any(recipe.values()) else (container, None)


def _is_hashable(value: Any) -> bool:
    return all(map(_is_hashable, value)) if type(value) is tuple else type(value) in _SCALARS


def _like(container: Any, items: dict[Any, Any]) -> Any:
    if not isinstance(container, dict):
        return type(container)(items.values())
    result = type(container)(items)
    if isinstance(container, OrderedDict):
        # The versions of a module's `state_dict`.
        vars(result).update(vars(container))
    return result


class Decoder:
    """Undoes `Encoder`. Arrays share the memory of the tensors that held them.

    Args:
        may_import: Whether the module of a class may be imported, as unpickling would.

    Attributes:
        lacks_classes: Whether any result holds an `OfMissingClass`.
    """

    def __init__(self, may_import: bool) -> None:
        self._may_import, self.lacks_classes = may_import, False
        self._done: dict[tuple[int, int], Any] = {}
        self._classes: dict[tuple[str, str, str], Any] = {}

    def decode(self, data: Any, recipe: Recipe) -> Any:
        if recipe is None:
            return data
        if (key := (id(data), id(recipe))) not in self._done:
            self._done[key] = self._decode_new(data, recipe)
        return self._done[key]

    def _decode_new(self, data: Any, recipe: dict[str, Any]) -> Any:
        if (kind := recipe.get("kind")) is None:
            pairs = data.items() if isinstance(data, dict) else enumerate(data)
            keys, items = recipe["keys"], recipe["items"]
            return _like(data, {self.decode(k, keys.get(k)): self.decode(item, items.get(k)) for k, item in pairs})
        data = self.decode(data, recipe["inner"])
        if kind in _KINDS:
            return _KINDS[kind].rebuild(data, recipe["details"])
        module, name = recipe["details"]
        if (key := (kind, module, name)) not in self._classes:
            self._classes[key] = self._find_class(module, name, _CLASS_TESTS[kind])
        cls = self._classes[key]
        if cls is not None and kind == "dataclass":
            return _with_attributes(object.__new__(cls), data)
        if cls is not None and kind == "namedtuple" and len(data) == len(cls._fields):
            return tuple.__new__(cls, data)
        if cls is not None and kind == "enum":
            with contextlib.suppress(ValueError):
                return cls(data)
        self.lacks_classes = True
        stand_in = _with_attributes(OfMissingClass(), data if kind == "dataclass" else {"value": data})
        stand_in.class_name = f"{module}.{name}"
        return stand_in

    def _find_class(self, module: str, name: str, fits: Callable[[type], bool]) -> type | None:
        if self._may_import:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            # Not `getattr`, with which a lazy module would import more.
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type) and fits(found):
            return found
        # A class from a function's body has no such address. Nor has one of the script on the ranks of `launch(fn)`.
        named = (cls for cls in reversed(_all_classes()) if cls.__qualname__ == name and cls.__module__ == module)
        return next(filter(fits, named), None)


def _all_classes() -> list[type]:
    classes: list[type] = [object]
    seen = {id(object)}
    for cls in classes:
        children: list[type] = type.__subclasses__(cls)
        classes += [child for child in children if id(child) not in seen]
        seen.update(map(id, children))
    return classes


def missing_class_in(value: Any) -> str | None:
    """The name of a class that `value` needs, and that was not found."""
    (encoder := Encoder()).encode(value)
    return next((item.class_name for item in encoder.pickled if isinstance(item, OfMissingClass)), None)
