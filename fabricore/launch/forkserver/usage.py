"""What decides which imports the fork server may make ahead: what ranks have used, and what they would import under.

This module imports no torch, because the client must work without it.
"""

import dis
import itertools
import os
import random
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from fabricore._utils.env import read_variable

_IMPORTERS = frozenset(("import_module", "__import__", "exec", "run_path", "run_module", "importorskip"))
_ENVIRONMENT = frozenset(("environ", "putenv", "unsetenv", "setenv", "delenv"))
_SETTERS = frozenset(("putenv", "unsetenv", "setenv", "delenv", "setdefault", "update", "pop"))
_STORES = frozenset((dis.opmap["STORE_SUBSCR"], dis.opmap["DELETE_SUBSCR"]))

# These describe the process, and a rank has them from the warm server whose fork it is.
# The modules that were imported there.
preloaded: set[str] = set()
# The calls of `atexit.register` that those imports made, which a rank repeats after dropping its parent's exit work.
exit_registrations: list[Callable[[], object]] = []
# The generators that those imports seeded from the system. Each rank does so again, or all would draw the same.
unseeded: "weakref.WeakSet[random.Random]" = weakref.WeakSet()
unseeded_in_numpy: list[Any] = []

_modules_at_start = 0


@dataclass
class Usage:
    """What ranks did that a later launch is likely to do again."""

    # The file of each module that they imported, in the order in which the imports ended.
    modules: dict[str, str] = field(default_factory=dict)
    # The names of the variables whose values were not the caller's.
    variables: set[str] = field(default_factory=set)

    def update(self, other: "Usage") -> None:
        self.modules |= other.modules
        self.variables |= other.variables


def begin_rank() -> None:
    """Call this in a new rank, once it has dropped its parent's exit work."""
    global _modules_at_start
    _modules_at_start = len(sys.modules)
    for register in exit_registrations:
        register()
    for generator in unseeded:
        generator.seed()
    for bits in unseeded_in_numpy:
        bits.__init__()


def measure(callers_environment: Mapping[str, str]) -> Usage:
    """What this rank has used since `begin_rank`."""
    files = {name: file_of(sys.modules.get(name)) for name in modules_since(_modules_at_start)}
    changed = {name for name, _ in dict(os.environ).items() ^ callers_environment.items()}
    return Usage({name: file for name, file in files.items() if file}, changed)


def modules_since(count: int) -> list[str]:
    """The names after the first `count` in `sys.modules`. Touching the others would copy their pages in a fork."""
    return list(itertools.islice(reversed(sys.modules), max(len(sys.modules) - count, 0)))[::-1]


def chosen_modules() -> list[str] | None:
    """Those that FABRICORE_PRELOAD names, or `None` if it turns preloading off."""
    names = (read_variable("FABRICORE_PRELOAD") or "").replace(",", " ").split()
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError(f'FABRICORE_PRELOAD must be "none" or modules such as "transformers,peft", not {names}.')
    return None if [name.lower() for name in names] == ["none"] else names


def file_of(module: object) -> str | None:
    """This runs no `__getattr__`, which in a lazy module would import."""
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return file if isinstance(file, str) else None


@dataclass(frozen=True)
class ImportContext:
    """All of the caller's state under which a rank would import."""

    path: list[str]
    directory: str | None
    argv: list[str]
    environment: dict[str, str]


# What ranks have or can get without a warm server.
_AT_HAND = sys.stdlib_module_names | {"__main__", "cloudpickle", "fabricore", "numpy", "torch"}


@dataclass
class Needs:
    """What the code of a job shows of its imports, before it has run."""

    # Whether it may import anything that a warm server could hold.
    may_import: bool = False
    # Names of variables that it may set. A package that reads one must be imported after that, on the rank.
    variables: set[str] = field(default_factory=set)

    def add_module(self, name: str) -> None:
        self.may_import |= name.partition(".")[0] not in _AT_HAND

    def add_code(self, code: CodeType) -> None:
        names, operations = set(code.co_names), code.co_code[::2]
        self.may_import |= not names.isdisjoint(_IMPORTERS)
        if dis.opmap["IMPORT_NAME"] in operations:
            for step in dis.get_instructions(code):
                if step.opname == "IMPORT_NAME":
                    self.add_module(step.argval)
        stores = not (names.isdisjoint(_SETTERS) and _STORES.isdisjoint(operations))
        sets_variables = stores and not names.isdisjoint(_ENVIRONMENT)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self.add_code(constant)
            elif sets_variables:
                items = constant if type(constant) is tuple else (constant,)
                self.variables.update(item for item in items if type(item) is str)
