"""Finding where the caller may have patched installed modules.

Their state describes one process, and is far too large to compare at each launch. So only *suspects* are listed:
functions and classes that sit where they were not defined, and public constants. Most are harmless, since the library's
own import has put them there. A rank compares each with its own, and only one that differs is a patch.
"""

import functools
import pickle
import sys
from collections import OrderedDict
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from fabricore.launch.inherit.values import (
    SCALARS,
    TOOLS,
    Path,
    Watch,
    home_of,
    identity,
    look_up,
    origin_of,
    unwrapped,
)
from fabricore.launch.installed import contents_of, is_standard, is_users

# Their state is carried to the ranks in another way, or not at all.
_NOT_SEARCHED = TOOLS | {"sys", "warnings", "__main__", "__mp_main__"}
# Importing Lightning wraps `torch.compile`, for Lightning's own use. Every rank would take seconds to do the same.
_HARMLESS = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
# Where the wrappers of `lru_cache`, `torch.no_grad` and `torch.autocast` come from.
_DECORATORS = ("functools", "torch.utils._contextlib", "torch.amp.autocast_mode")
_SHORTEST_ID = 24  # Characters. A UUID has 32 or 36.
_LARGEST_TABLE = 1000  # Entries of a dict that is searched, such as a library's table of activation functions.


class Suspect(NamedTuple):
    """A place in a library, and what the caller has there."""

    path: Path
    summary: str
    # The module that defines the value, whose import is the likeliest to make the patch. `None` for a constant.
    origin: str | None
    # Libraries add names to each other's modules as they are imported, which changes no existing behaviour.
    must_replace: bool

    def rival(self) -> str | None:
        """The summary of what this process has in that place, or `None` if the caller's value is no patch of it."""
        try:
            value = look_up(self.path)
        except LookupError:
            return None if self.must_replace else ""
        own = _summary(value)
        if self.origin is None:
            # Libraries draw ids as they are imported. Proving that of one would cost two more imports of the library.
            is_id = type(value) is str and len(own) == len(self.summary) >= _SHORTEST_ID
            is_alike = type(value) in SCALARS and not is_id
        else:
            is_alike = callable(unwrapped(value))
        return None if own == self.summary or (self.must_replace and not is_alike) else own


@dataclass
class Search:
    """What one module holds. It is kept for later launches, and stands until the `watch` sees a change."""

    module: object
    is_users: bool
    watch: Watch
    # The pickled suspects, which a rank unpickles only if it imports the module. They are dropped once a rank that had
    # run none of the user's code has found them all in its own module, as that holds for every later rank too.
    suspects: bytes
    # The modules during whose import these suspects may yet be put in place.
    makers: set[str]


# By the module's name. Searching some hundred thousand names would take longer than all the rest of a repeat launch.
_searches: dict[str, Search] = {}


def search_all() -> dict[str, Search]:
    """The searches of this process's modules that are the user's or have suspects."""
    modules = sys.modules.copy()
    for name in _searches.keys() - modules.keys():
        _searches.pop(name, None)
    found = {}
    for name, module in modules.items():
        search = _searches.get(name)
        if search is None or search.module is not module or not search.watch.is_unchanged():
            search = _searches[name] = _search(name, module)
        if search.suspects or search.is_users:
            found[name] = search
    return found


def _search(name: str, module: object) -> Search:
    search = Search(module, is_users(name), Watch(), b"", set())
    if search.is_users or name.partition(".")[0] in _NOT_SEARCHED or contents_of(module).get("__name__") != name:
        return search
    suspects, has_constants = [], _is_public(name) and not is_standard(name)
    for key, value in search.watch.add(contents_of(module)).items():
        # The prompt keeps its last result under this name.
        if type(key) is not str or key == "_":
            continue
        cls, members = type(value), {}
        if cls in SCALARS and has_constants and key.isupper() and _is_public(key):
            suspects.append(Suspect((name, key), _summary(value), None, must_replace=True))
        elif issubclass(cls, type) and origin_of(value) == name and value.__name__ == key:
            members = search.watch.add(type.__getattribute__(value, "__dict__"))
        elif issubclass(cls, dict) and _is_public(key) and _is_plain_table(value):
            members = {(entry,): each for entry, each in search.watch.add(value).items() if type(entry) is str}
        places = [((name, key), value), *(((name, key, step), each) for step, each in members.items())]
        suspects += filter(None, (_suspect(path, each) for path, each in places if type(each) not in SCALARS))
    if suspects:
        search.suspects = pickle.dumps(suspects)
        for maker in {name, *(suspect.origin for suspect in suspects if suspect.origin)}:
            parts = maker.split(".")
            search.makers.update(".".join(parts[: length + 1]) for length in range(len(parts)))
    return search


def _suspect(path: Path, value: Any) -> Suspect | None:
    module, key, origin = str(path[0]), path[-1], origin_of(value)
    if origin not in sys.modules:
        # Code from `exec` or `runpy`, which is also how mocks with `autospec` are made.
        return Suspect(path, identity(value), "__main__", must_replace=True) if callable(unwrapped(value)) else None
    if origin in _HARMLESS or (package := origin.partition(".")[0]) in TOOLS:
        return None
    inner = unwrapped(value)
    if origin in ("__main__", "unittest.mock") or (origin != module and is_users(origin)):
        return None if module == "unittest.mock" else Suspect(path, identity(value), origin, must_replace=False)
    if not isinstance(key, str) or not callable(inner):
        return None
    if package != module.partition(".")[0] and not is_standard(origin) and not is_standard(module):
        # Libraries tell each other which class of warning or error to raise.
        is_suspect = not (issubclass(type(inner), type) and issubclass(inner, BaseException))
    else:
        is_suspect = _is_public(key.strip("_") if key.endswith("__") else key) and _is_swap(path, value, origin)
    return Suspect(path, identity(value), origin, must_replace=True) if is_suspect else None


def _is_swap(path: Path, value: Any, origin: str) -> bool:
    """Whether one public thing has the place of another, or has had one of the usual decorators applied to it.

    A library's own wrappers are its own business, as when an optimizer's first instance wraps the `step` of its class.
    """
    inner, key = unwrapped(value), str(path[-1])
    if origin in _DECORATORS or issubclass(type(inner), nn.Module):
        return True
    if not issubclass(type(inner), FunctionType | BuiltinFunctionType | type):
        # NumPy's functions are objects with a name.
        return identity(inner).rpartition(" ")[2] not in ("", key)
    is_in_place = inner.__name__ == key if len(path) == 2 else inner.__qualname__ == f"{path[1]}.{key}"
    is_foreign = type(value) in (functools.partial, functools.partialmethod) or (
        is_standard(str(path[0])) and not is_standard(origin)
    )
    is_public = type(inner) is BuiltinFunctionType or (_is_public(origin) and home_of(inner) is not None)
    return (is_foreign or not is_in_place) and is_public


def _summary(value: Any) -> str:
    return ascii(value) if type(value) in SCALARS else identity(value)


def _is_public(name: str) -> bool:
    return "._" not in f".{name}"


def _is_plain_table(table: Any) -> bool:
    """Whether a `Watch` can compare it without running its code."""
    compare: object = type(table).__eq__
    return compare in (dict.__eq__, OrderedDict.__eq__) and dict.__len__(table) <= _LARGEST_TABLE
