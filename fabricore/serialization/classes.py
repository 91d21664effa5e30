"""The identity of classes that cannot be imported, such as those of a script or a notebook.

cloudpickle sends such a class by value, every time, and writes the copy over the receiver's own. Here each has a
token. A receiver that knows the token, or has the same script, uses its own class and leaves it alone.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

# These tables are per process, as classes are.
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
# Classes that are being unpickled, and have not been given their attributes yet.
_unfinished: weakref.WeakSet[type] = weakref.WeakSet()
# Classes that every process of this launch has, so that their token is enough.
shared: dict[int, type] = {}


def token_of(cls: type) -> str:
    """The random name by which other processes know this class."""
    if cls not in _tokens:
        _remember(os.urandom(12).hex(), cls)
    return _tokens[cls]


def _remember(token: str, cls: type) -> type:
    _classes[token] = cls
    _tokens.setdefault(cls, token)
    return cls


def share(classes: Iterable[type]) -> None:
    """Record that every process of this launch has these classes."""
    shared.update((id(cls), cls) for cls in classes)


def find_in(module: str, qualified_name: str) -> Any:
    """What the name refers to, or `None`. Imports nothing, not even through a lazy module."""
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def script_name(definition: Any) -> str | None:
    """The name of a class or function in `__main__`, if it is still the one that goes by it."""
    if definition.__module__ == "__main__" and find_in("__main__", definition.__qualname__) is definition:
        return str(definition.__qualname__)
    return None


def tokenize_all() -> list[type]:
    """Give every class that cannot be imported a token, so that forks inherit the tokens with the classes."""
    seen: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        for cls in subclasses:
            if id(cls) not in seen:
                seen[id(cls)] = cls
                pending.append(cls)
    found = []
    for cls in seen.values():
        module = vars(cls).get("__module__")
        if isinstance(module, str) and (module == "__main__" or find_in(module, cls.__qualname__) is not cls):
            with contextlib.suppress(TypeError):  # A metaclass can make its classes unhashable.
                token_of(cls)
                found.append(cls)
    return found


def by_value(cls: type, reduction: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turn cloudpickle's reduction of a class into one that only builds what the receiver lacks."""
    make, arguments, state, _, _, set_state = reduction
    return _begin, (token_of(cls), script_name(cls), make, arguments), (set_state, state), None, None, _finish


def _known(token: str, name: str | None) -> type | None:
    cls = _classes.get(token)
    if cls is None and name is not None:
        cls = find_in("__main__", name)
    return cls if isinstance(cls, type) else None


def _begin(token: str, name: str | None, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    cls = _known(token, name)
    if cls is None:
        cls = _remember(token, make(*arguments))
        _unfinished.add(cls)
    return cls


def _finish(cls: type, rest: tuple[Callable[[type, Any], None], Any]) -> None:
    if cls in _unfinished:
        _unfinished.discard(cls)
        set_state, state = rest
        set_state(cls, state)


def resolve(token: str, name: str | None, label: str, build: Callable[[bytes], type], definition: bytes | None) -> type:
    """Unpickle a class that was sent by reference."""
    cls = _known(token, name)
    if cls is not None:
        return cls
    if definition is None:
        raise LookupError(f"The class {label} is not defined on this rank. Define it on every rank, or in a module.")
    return build(definition)
