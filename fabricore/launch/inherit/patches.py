"""Finding what the caller has changed in other modules, which ranks import afresh and so do not see.

The caller lists *suspects* in two ways. It searches modules and their classes for functions that belong elsewhere, and
it reads the script for assignments to what the script has imported. Most suspects are harmless, since an import on
the rank does the same. So a rank compares each with its own, and only a difference is reported.
"""

import ast
import contextlib
import dis
import enum
import functools
import inspect
import itertools
import linecache
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, ValuesView
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from fabricore.launch.inherit.process import notebook_cells
from fabricore.serialization.classes import find_in

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_SITE_PACKAGES = tuple(folder + os.sep for folder in (*site.getsitepackages(), site.getusersitepackages()))
# Their state describes one process, or is carried to the ranks in another way.
_NOT_COMPARED = frozenset(("fabricore", "sys", "tempfile", "warnings", "__main__", "__mp_main__", "_pytest"))
# What these put into other modules serves the caller's own session, and no rank misses it.
_TOOLS = frozenset(
    "fabricore _pytest pytest_mock _pydevd_bundle coverage debugpy IPython ipykernel matplotlib_inline".split()
)
_MUTATORS = frozenset("add append clear discard extend insert pop remove setdefault update".split())
_MAX_ITEMS = 1000  # A longer container is compared by its length alone, which keeps a launch quick.
_MAX_DEPTH = 3  # Of nested containers. It also ends the walk in one that contains itself.
_MISSING = "missing"

# An attribute's name, or a key in a tuple of one.
Step = str | tuple[Any]


@dataclass(frozen=True)
class Suspect:
    """Something below a module, and a summary of its value in the caller."""

    module: str
    path: tuple[Step, ...]
    summary: str
    # The module that defines the value, whose import is the likeliest to make the patch.
    origin: str
    # Libraries add names to each other's modules as they are imported, which changes no existing behaviour.
    must_exist: bool = False

    @property
    def name(self) -> str:
        return self.module + "".join(f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in self.path)

    def differs_here(self) -> bool:
        """Whether this process, which has imported the module, has another value."""
        summary = _summary_at(self.module, self.path)
        return summary != self.summary and not (self.must_exist and summary == _MISSING)


def find_suspects(function: Callable[..., Any]) -> list[Suspect]:
    """What the caller may have patched, apart from what the launched `function` evidently patches itself."""
    code = function.__code__ if isinstance(function, FunctionType) else None
    # A module that the function imports makes its patches on the rank as well, only later.
    instructions = dis.get_instructions(code) if code is not None else ()
    own_imports = {step.argval.partition(".")[0] for step in instructions if step.opname == "IMPORT_NAME"}
    found: dict[tuple[str, tuple[Step, ...]], tuple[str, bool]] = {
        (module, finding.path): (finding.origin, finding.is_from_library)
        for module, finding in _foreign_code()
        if finding.origin.partition(".")[0] not in own_imports
    }
    for target, is_in_function in sorted(_assigned_by_script(code), key=lambda pair: pair[1]):
        if is_in_function:
            found.pop(target, None)
        else:
            found[target] = "__main__", False
    return [
        Suspect(module, path, _summary_at(module, path), origin, must_exist)
        for (module, path), (origin, must_exist) in found.items()
    ]


# Values


def _summary_at(module: str, path: tuple[Step, ...]) -> str:
    try:
        return _summary(_look_up(module, path), _MAX_DEPTH)
    except Exception:
        return _MISSING


def _look_up(module: str, path: tuple[Step, ...]) -> Any:
    """This runs no `__getattr__`, which in a lazy module would import, and no property."""
    value: Any = sys.modules[module]
    for step in path:
        value = inspect.getattr_static(value, step) if isinstance(step, str) else dict.__getitem__(value, step[0])
    return value


def _summary(value: Any, depth: int) -> str:
    """Text that is equal in two processes which have run the same code, and seldom otherwise."""
    value = _unwrapped(value)
    kind = type(value)
    if kind is FunctionType:
        # `functools.wraps` copies the function's names, but not those of its code.
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_name}"
    if issubclass(kind, type) or kind is type(len):
        return f"{value.__module__}.{value.__qualname__}"
    if value is None or issubclass(kind, int | float | str | bytes | enum.Enum | os.PathLike | torch.dtype):
        return repr(value)
    if depth and issubclass(kind, dict | list | tuple | set | frozenset):
        if len(value) > _MAX_ITEMS:
            return f"{len(value)} items"
        items = [_summary(item, depth - 1) for item in (dict.items(value) if issubclass(kind, dict) else value)]
        return str(items if issubclass(kind, list | tuple) else sorted(items))
    return kind.__qualname__


def _unwrapped(value: Any) -> Any:
    kind = type(value)
    if kind in (staticmethod, classmethod, MethodType):
        return _unwrapped(value.__func__)
    if kind in (functools.partial, functools.partialmethod):
        return _unwrapped(value.func)
    return _unwrapped(value.fget) if kind is property else value


# Functions and classes in places where they do not belong


@dataclass(frozen=True)
class _Finding:
    path: tuple[str, ...]
    # The module that defines the value.
    origin: str
    is_from_library: bool


@dataclass(frozen=True)
class _Search:
    """The result of searching one module. It holds until a name in one of the `namespaces` is bound anew."""

    findings: list[_Finding]
    namespaces: list[ValuesView[Any]]
    checksum: int


# By the module's name. Searching some hundred thousand names would take longer than all the rest of a repeat launch.
_searches: dict[str, tuple[ModuleType, _Search]] = {}


def _foreign_code() -> Iterator[tuple[str, _Finding]]:
    """The findings in every module, each with the module's name."""
    modules = sys.modules.copy()
    for name in _searches.keys() - modules.keys():
        _searches.pop(name, None)
    for name, module in modules.items():
        known, search = _searches.get(name, (None, None))
        if search is None or known is not module or _checksum(search.namespaces) != search.checksum:
            search = _search(name, module)
            _searches[name] = module, search
        for finding in search.findings:
            yield name, finding


def _checksum(namespaces: list[ValuesView[Any]]) -> int:
    """No Python code runs in this, so no other thread can change a namespace in the meantime."""
    return sum(map(id, itertools.chain.from_iterable(namespaces)))


def _search(name: str, module: ModuleType) -> _Search:
    contents, package, own_kind = _contents_of(module), name.partition(".")[0], _kind_of_module(name)
    if package in _NOT_COMPARED or contents.get("__name__") != name:
        return _Search([], [], 0)
    namespaces: dict[tuple[str, ...], Any] = {(): contents}
    for key, value in contents.copy().items():
        if issubclass(type(value), type) and _origin_of(value) == name:
            namespaces[key,] = type.__getattribute__(value, "__dict__")
    findings = []
    for owner, namespace in namespaces.items():
        for key, value in namespace.copy().items():
            origin = _origin_of(value)
            if origin is None or origin == name or origin.partition(".")[0] in _TOOLS:
                continue
            kind = _kind_of_module(origin)
            is_import = not owner and issubclass(type(value), FunctionType | type) and value.__name__ == key
            if kind == "user" and (origin == "__main__" or own_kind != "user" or not is_import):
                findings.append(_Finding((*owner, key), origin, is_from_library=False))
            elif "standard" not in (kind, own_kind) and origin.partition(".")[0] != package:
                # Libraries tell each other which class of warning or error to raise.
                is_error = issubclass(type(value), type) and issubclass(value, BaseException)
                if not is_import and not is_error:
                    findings.append(_Finding((*owner, key), origin, is_from_library=True))
    views = [namespace.values() for namespace in namespaces.values()]
    return _Search(findings, views, _checksum(views))


def _origin_of(value: Any) -> str | None:
    """The module that defines a function, a class, or the class of a callable object."""
    value = _unwrapped(value)
    if type(value) is FunctionType:
        origin = value.__globals__.get("__name__")
    elif callable(value):
        cls = value if issubclass(type(value), type) else type(value)
        origin = type.__getattribute__(cls, "__dict__").get("__module__")
    else:
        return None
    return origin if type(origin) is str else None


def _contents_of(module: object) -> dict[str, Any]:
    """`vars` would make a lazy module load."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _kind_of_module(name: str) -> str:
    if name in ("__main__", "unittest.mock"):
        return "user"
    file = _contents_of(sys.modules.get(name)).get("__file__")
    return _kind_of_file(file) if isinstance(file, str) else "standard"


@functools.cache
def _kind_of_file(file: str) -> str:
    """Whether code is from the "standard" library, an installed "library", or the "user"."""
    if file.startswith(_SITE_PACKAGES) or f"{os.sep}site-packages{os.sep}" in file:
        return "library"
    return "standard" if file.startswith((_STANDARD_LIBRARY, "<frozen")) else "user"


# Assignments in the script


@dataclass(frozen=True)
class _Source:
    """What one file or notebook cell says. Each path begins with a name in it, and comes with its line."""

    imports: dict[str, str]
    assignments: list[tuple[tuple[Step, ...], int]]
    calls: list[tuple[tuple[Step, ...], int]]


def _assigned_by_script(code: Any) -> Iterator[tuple[tuple[str, tuple[Step, ...]], bool]]:
    """Modules and paths that the user's code on the stack assigns to, and whether it does so within `code`."""
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()) if _is_users(frame)}
    files.update(notebook_cells(), filter(None, [getattr(sys.modules["__main__"], "__file__", None)]))
    sources = {file: _read("".join(linecache.getlines(file))) for file in files if _kind_of_file(file) == "user"}
    # A notebook imports in one cell and assigns in another.
    imports = {name: target for source in sources.values() for name, target in source.imports.items()}
    lines = {line for *_, line in code.co_lines()} if code is not None else set()
    for file, source in sources.items():
        known = imports | source.imports
        for paths, is_call in ((source.assignments, False), (source.calls, True)):
            for (root, *rest), line in paths:
                if (place := _split((*known.get(str(root), "").split("."), *rest))) is not None:
                    targets = _set_by_call(*place) if is_call else [place]
                    yield from ((target, line in lines and file == code.co_filename) for target in targets)


def _is_users(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] != "fabricore"


def _split(path: tuple[Step, ...]) -> tuple[str, tuple[Step, ...]] | None:
    """Divide a path into the innermost module on it and the rest. `None` if it leads to nothing worth comparing."""
    module, steps = str(path[0]), path[1:2]
    if module not in sys.modules or not steps:
        return None
    for step in path[2:]:
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            value = _look_up(module, steps)
            if (name := _contents_of(value).get("__name__")) and sys.modules.get(name) is value:
                module, steps = name, ()
            elif issubclass(type(value), type) and find_in(value.__module__, value.__name__) is value:
                # The search of modules finds a class where it is defined, and one patch should get one name.
                module, steps = value.__module__, (value.__name__,)
        steps = (*steps, step)
    return None if module.partition(".")[0] in _NOT_COMPARED else (module, steps)


def _set_by_call(module: str, path: tuple[Step, ...]) -> list[tuple[str, tuple[Step, ...]]]:
    """The globals that a function of the user's sets to its arguments, as `config.set_scale(2)` would."""
    try:
        function = _look_up(module, path)
    except (AttributeError, LookupError, TypeError):
        return []
    if type(function) is not FunctionType or _kind_of_file(function.__code__.co_filename) != "user":
        return []
    code, owner = function.__code__, function.__globals__.get("__name__", "__main__")
    if owner.partition(".")[0] in _NOT_COMPARED:
        return []
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [
        (owner, (store.argval,))
        for load, store in itertools.pairwise(dis.get_instructions(code))
        if store.opname == "STORE_GLOBAL" and load.opname.startswith("LOAD_FAST") and load.argval in arguments
    ]


@functools.lru_cache(maxsize=1024)
def _read(text: str) -> _Source:
    source = _Source({}, [], [])
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, Warning):
        return source
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                for alias in names:
                    top = alias.name.partition(".")[0]
                    source.imports[alias.asname or top] = alias.name if alias.asname else top
            case ast.ImportFrom(str(module), names, 0):
                source.imports.update({alias.asname or alias.name: f"{module}.{alias.name}" for alias in names})
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                _note(source.assignments, node)
            case ast.Call(ast.Attribute(container, method)) if method in _MUTATORS:
                _note(source.assignments, container)
            case ast.Call(
                ast.Name("setattr") | ast.Attribute(_, "setattr" | "object"), [owner, ast.Constant(str(name)), *_]
            ):
                _note(source.assignments, owner, name)
            case ast.Call(ast.Name("patch") | ast.Attribute(_, "patch" | "setattr"), [ast.Constant(str(dotted)), *_]):
                source.imports[dotted] = dotted
                source.assignments.append(((dotted,), node.lineno))
            case ast.Call(function):
                _note(source.calls, function)
    return source


def _note(paths: list[tuple[tuple[Step, ...], int]], node: ast.expr, *more: Step) -> None:
    """Add the path that an expression such as `a.b["c"]` spells. A key that is not a constant ends it."""
    line, steps = node.lineno, list(more)
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            steps.insert(0, node.attr)
        else:
            steps = [(node.slice.value,), *steps] if isinstance(node.slice, ast.Constant) else []
        node = node.value
    if isinstance(node, ast.Name):
        paths.append(((node.id, *steps), line))
