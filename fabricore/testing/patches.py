"""Making the patches of a test's `monkeypatch` again on ranks that have imported their modules afresh.

A launch would carry most of them by itself. Made by the rank's own `monkeypatch`, they can also be undone there.
"""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest

from fabricore.errors import UnpicklableArgumentError
from fabricore.serialization.pickler import Packer
from fabricore.testing.fixtures import pickled_as


@dataclass(frozen=True)
class _Patch:
    # A module and the attributes that lead from it to the patched object, or else that object and no attributes.
    root: Any
    path: tuple[str, ...]
    is_item: bool
    key: Any
    # Empty if the attribute or item was deleted.
    value: tuple[Any, ...]

    def apply(self, patcher: pytest.MonkeyPatch) -> None:
        target = functools.reduce(getattr, self.path, self.root)
        if self.is_item and self.value:
            patcher.setitem(target, self.key, self.value[0])
        elif self.is_item:
            patcher.delitem(target, self.key, raising=False)
        elif self.value:
            patcher.setattr(target, self.key, self.value[0], raising=False)
        else:
            patcher.delattr(target, self.key, raising=False)


def is_patcher(value: Any) -> bool:
    """Whether this is `monkeypatch`, or the `mocker` of pytest-mock."""
    return isinstance(value, pytest.MonkeyPatch) or type(value).__module__ == "pytest_mock.plugin"


def undo(patcher: Any) -> None:
    (patcher.undo if isinstance(patcher, pytest.MonkeyPatch) else patcher.stopall)()


def replayed_when_unpickled(patcher: Any) -> AbstractContextManager[None]:
    """A block in which `patcher` is pickled as a new one. That of `monkeypatch` makes the same patches."""
    if not isinstance(patcher, pytest.MonkeyPatch):
        # The launch carries its patches. `mocker` asks its configuration only whether to use the package `mock`.
        is_standalone = patcher.mock_module.__name__ == "mock"
        return pickled_as(patcher, type(patcher), (SimpleNamespace(getini=lambda name: is_standalone),))
    patches = list(_patches_of(patcher))
    for patch in patches:
        try:
            Packer(defining=True).pack(patch)
        except Exception as error:
            raise UnpicklableArgumentError(
                f"A fixture's patch of {patch.key!r} cannot be pickled, so it cannot reach the ranks ({error}). Give "
                "that fixture the argument `fabric`, and it will run on each rank."
            ) from error
    # The patches are the state, and not arguments, because a patched value may refer back to the patcher.
    return pickled_as(patcher, pytest.MonkeyPatch, (), patches, None, None, _replay)


def _replay(patcher: pytest.MonkeyPatch, patches: list[_Patch]) -> None:
    for patch in patches:
        patch.apply(patcher)


def _patches_of(patcher: pytest.MonkeyPatch) -> Iterator[_Patch]:
    """Ranks inherit the variables, the working directory and `sys.path` in any case."""
    for target, name, _ in patcher._setattr:
        # `getattr` would unwrap a class's static methods, and find those of its bases.
        is_own = name in _attributes(target)
        value = (_attributes(target)[name],) if is_own else (getattr(target, name),) if hasattr(target, name) else ()
        yield _Patch(*_place_of(target), False, name, value)
    for mapping, key, _ in patcher._setitem:
        if mapping is not os.environ:
            yield _Patch(*_place_of(mapping), True, key, (mapping[key],) if key in mapping else ())


def _place_of(target: Any) -> tuple[Any, tuple[str, ...]]:
    """Where a rank finds its own `target`. Modules and classes are pickled by name, but other objects are copied."""
    if isinstance(target, ModuleType | type):
        return target, ()
    modules = [module for name, module in sys.modules.copy().items() if name != "__main__"]
    places = [(module, (name,), value) for module in modules for name, value in _attributes(module).items()]
    for module, path, value in places:
        if value is target:
            return module, path
    for module, path, owner in places:
        for name, value in _attributes(owner).items():
            if value is target:
                return module, (*path, name)
    return target, ()


def _attributes(owner: Any) -> dict[str, Any]:
    """This runs none of the object's code, which in a lazy module would import."""
    try:
        return dict((type if issubclass(type(owner), type) else object).__getattribute__(owner, "__dict__"))
    except (AttributeError, TypeError):
        return {}
