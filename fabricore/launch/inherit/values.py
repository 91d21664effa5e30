"""Describing the values in modules, so that two processes can tell where theirs differ.

A value becomes a tree of `Node`s, which is equal in two processes that have run the same code. Objects are asked for
their parts as pickle asks them. What cannot be pickled, such as a lock, is described by its type alone.
"""

import copyreg
import functools
import hashlib
import io
import sys
import zlib
from collections.abc import Collection, Iterator, Mapping
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from fabricore.launch.installed import contents_of, is_users
from fabricore.serialization.classes import find_in
from fabricore.serialization.handles import is_loose_handle
from fabricore.serialization.pickler import pack

# An attribute's name, or a key in a tuple of one. A path is the name of a module and then steps.
Step = str | tuple[Any]
Path = tuple[Step, ...]
# By module, the names to look at, or `None` for all.
Scope = Mapping[str, Collection[str] | None]

SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))
# What these packages put into other modules serves the caller's own session, and no rank misses it.
TOOLS = frozenset(
    "fabricore _pytest pytest_mock _pydevd_bundle _pydev_bundle coverage debugpy IPython ipykernel "
    "matplotlib_inline".split()
)
_MOST_PARTS = 1000  # A larger container is compared, and sent, as a whole.
_MAX_DEPTH = 60  # Keeps the walk along a linked list within Python's limit on recursion.
_LONGEST_TEXT = 64  # Characters. A longer one is replaced by its hash.
_INSIDE = "(inside)"  # A step into a value that is compared as a whole. No place can be reached through it.


class Node(NamedTuple):
    """One value. Only if two have the same `kind` and `text` do their `parts` correspond."""

    kind: str
    text: str = ""
    parts: "dict[Step, Node] | None" = None
    # Set if this is the very object that was met earlier at that path.
    alias: Path | None = None


class Snapshot:
    """The values of some modules of this process, now.

    Attributes:
        root: Its parts are the modules.
        places: By `id`, where each object was first met.
        aliases: The further places of such objects, each with the first.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.places: dict[int, Path] = {}
        self.aliases: dict[Path, Path] = {}
        self.watch = Watch()
        # This keeps the ids in `places` taken.
        self._objects: list[object] = []
        self._unpicklable = 0
        self.root = Node("modules", parts={name: self._module(name, keys) for name, keys in scope.items()})

    def _module(self, name: str, keys: Collection[str] | None) -> Node:
        variables = self.watch.add(contents_of(sys.modules.get(name)))
        # Importing a submodule adds it to its package, and pytest adds names that are no identifiers.
        own = (key for key in variables if key.isidentifier() and not _is_dunder(key))
        chosen = (key for key in own if variables[key] is not sys.modules.get(f"{name}.{key}", self))
        return self._branch("module", (name,), {key: variables[key] for key in chosen if keys is None or key in keys})

    def _branch(self, kind: str, path: Path, parts: Mapping[Any, Any], text: str = "") -> Node:
        return Node(kind, text, {step: self._node(value, (*path, step)) for step, value in parts.items()})

    def _digest(self, values: Collection[Any], path: Path, is_ordered: bool = True) -> str:
        if SCALARS.issuperset(map(type, values)):
            texts = list(map(repr, values))
        else:
            texts = [repr(self._node(value, (*path, _INSIDE))) for value in values]
        return _shortened(",".join(texts if is_ordered else sorted(texts)))

    def _node(self, value: Any, path: Path) -> Node:
        cls = type(value)
        if cls in SCALARS:
            return Node(cls.__name__, _shortened(hex(value) if cls is int else repr(value)))
        if len(path) > _MAX_DEPTH:
            return Node("deep")
        if cls in (tuple, frozenset):
            return Node(cls.__name__, self._digest(value, path, is_ordered=cls is tuple))
        if cls in (staticmethod, classmethod, property):
            functions = (value.fget, value.fset, value.fdel) if cls is property else (value.__func__,)
            return Node(identity(value), self._digest(functions, path))
        if (named := _named(value, path)) is not None:
            return named
        if (first := self.places.setdefault(id(value), path)) is not path:
            self.aliases[path] = first
            return Node("alias", alias=first)
        self._objects.append(value)
        if issubclass(cls, dict | list | set):
            self.watch.add(value)
        try:
            return self._contents(value, path)
        except Exception:
            self._unpicklable += 1
            return Node(_name_of(cls), "unpicklable")

    def _contents(self, value: Any, path: Path) -> Node:
        cls = type(value)
        if cls is dict:
            if _is_small_table(value):
                return self._branch("dict", path, {(key,): item for key, item in value.items()})
            return Node("large dict", self._digest(list(value), path) + self._digest(list(value.values()), path))
        if cls is list and len(value) <= _MOST_PARTS:
            return self._branch(f"list of {len(value)}", path, {(index,): item for index, item in enumerate(value)})
        if cls in (list, set):
            return Node(f"{cls.__name__} of {len(value)}", self._digest(value, path, is_ordered=cls is list))
        if cls is FunctionType:
            cells = {(index,): cell for index, cell in enumerate(value.__closure__ or ())}
            parts = {**vars(value), "__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
            node = self._branch(identity(value), path, parts)
            closure = self._branch("closure", (*path, "__closure__"), cells)
            return node._replace(parts={**(node.parts or {}), "__closure__": closure})
        if cls is CellType:
            return self._branch("cell", path, {"cell_contents": value.cell_contents})
        if issubclass(cls, type):
            return self._branch(identity(value), path, _own_members(value, self.watch.add(vars(value))))
        if cls is np.memmap:
            return Node("memmap", repr((value.filename, value.offset, value.dtype, value.shape)))
        if issubclass(cls, Tensor) or (cls is np.ndarray and not value.dtype.hasobject):
            packed = pack(value)
            sums = [zlib.crc32(buffer.as_array().data) for buffer in packed.buffers() if buffer.size]
            return Node(
                f"{_name_of(cls)} {value.dtype} {value.shape}", repr((sums, getattr(value, "requires_grad", 0)))
            )
        return self._object(value, path)

    def _object(self, value: Any, path: Path) -> Node:
        cls, unpicklable = type(value), self._unpicklable
        own, is_users_class = _attributes_of(value), is_users(str(cls.__module__))
        self.watch.add(own)
        try:
            reduction = copyreg.dispatch_table[cls](value) if cls in copyreg.dispatch_table else value.__reduce_ex__(4)
        except Exception:
            self._unpicklable += 1
            reduction = None, (), own
        if isinstance(reduction, str):
            return Node(identity(value), reduction)
        make, arguments, state, items, entries = (*reduction, None, None, None)[:5]
        table = dict(entries or ())
        is_plain = state is None or (type(state) is dict and all(own.get(key, self) is state[key] for key in state))
        if items is not None or not is_plain or not _is_small_table(table):
            node = Node(_name_of(cls), self._digest((make, arguments, state, list(items or ()), table), path))
        else:
            parts = {**(state or {}), **{(key,): item for key, item in table.items()}}
            node = self._branch(_name_of(cls), path, parts, self._digest((make, arguments), path))
        if self._unpicklable == unpicklable or is_users_class:
            return node
        # A library's object around a lock or a socket, such as a thread pool, has an inner state that fits only its
        # own process. Its public attributes are the settings.
        public = {step: part for step, part in (node.parts or {}).items() if not str(step).startswith("_")}
        return Node(f"{node.kind} of one process", parts=public)


class Watch:
    """Tells cheaply whether some dicts, lists and sets still hold the objects that they did."""

    def __init__(self) -> None:
        self._containers: list[Any] = []
        self._copies: list[Any] = []

    def add(self, container: Any) -> Any:
        """Returns a copy, which no other thread changes."""
        base: Any = next((base for base in (dict, list, set) if isinstance(container, base)), type(container))
        self._containers.append(container)
        # `dict.copy` would call a subclass's `__getitem__`, with which transformers builds a layer for each entry.
        is_subclass = base is dict and type(container) is not dict
        self._copies.append(dict(list(dict.items(container))) if is_subclass else base.copy(container))
        return self._copies[-1]

    def is_unchanged(self) -> bool:
        try:
            # Identical items count as equal without being asked, so this runs no Python code unless one is new.
            return self._containers == self._copies
        except Exception:
            return False


def _own_members(cls: type, members: dict[str, Any]) -> dict[str, Any]:
    if origin_of(step := members.get("step")) == Optimizer.__module__:
        # The first instance of an optimizer wraps the `step` of its class, and so will a rank's.
        wrapped = getattr(step, "__wrapped__", step)
        members = {**members, "step": wrapped}
        if any(vars(base).get("step") is wrapped for base in cls.__mro__[1:]):
            del members["step"]
    # Python and libraries keep caches under names such as `__slotnames__`.
    return {name: member for name, member in members.items() if not _is_dunder(name) or callable(member)}


def _named(value: Any, path: Path) -> Node | None:
    """The node of a value that belongs to a library or to another place, and so is not looked into."""
    cls = type(value)
    if issubclass(cls, ModuleType):
        return Node("module", str(contents_of(value).get("__name__")))
    if issubclass(cls, io.IOBase) or value is sys.stdout or value is sys.stderr:
        return Node("stream")
    if cls is FunctionType or issubclass(cls, type):
        if (origin := origin_of(value)) == "__main__":
            # The script may define it anew under the same name.
            return Node(identity(value), str(id(value)))
        home = home_of(value)
        return None if is_users(origin or "") and home in (None, path) else Node(identity(value))
    module = str(cls.__module__)
    if module == "unittest.mock":
        return Node("mock", str(id(value)))
    if is_loose_handle(value):
        return Node("handle", str(id(value)))
    if module.partition(".")[0] in TOOLS:
        return Node(_name_of(cls))
    # Libraries keep objects for all to import, such as `os.environ` and loguru's `logger`.
    for owner in () if is_users(module) or module == "__main__" else {module, module.partition(".")[0]}:
        variables = contents_of(sys if owner == "builtins" else sys.modules.get(owner))
        if isinstance(path[-1], str) and len(path) == 2 and id(value) in map(id, list(variables.values())):
            return Node(identity(value), min(key for key, each in list(variables.items()) if each is value))
    return None


def unwrapped(value: Any) -> Any:
    """The function inside a method, a property or a partial."""
    cls = type(value)
    if cls in (staticmethod, classmethod, MethodType):
        return unwrapped(value.__func__)
    if cls in (functools.partial, functools.partialmethod):
        return unwrapped(value.func)
    return unwrapped(value.fget) if cls is property else value


def origin_of(value: Any) -> str | None:
    """The module that defines a function, a class, or the class of another object."""
    value = unwrapped(value)
    cls = type(value)
    if cls is FunctionType:
        # `functools.wraps` copies `__module__`, but not this.
        origin = value.__globals__.get("__name__")
    elif cls is BuiltinFunctionType:
        origin = value.__module__ or "builtins"
    else:
        origin = type.__getattribute__(value if issubclass(cls, type) else cls, "__dict__").get(
            "__module__", "builtins"
        )
    return origin if type(origin) is str else None


def home_of(definition: Any) -> Path | None:
    """The place that a function or class names as its own, if it is found there."""
    module, name = str(definition.__module__), definition.__qualname__
    return (module, *name.split(".")) if unwrapped(find_in(module, name)) is definition else None


def identity(value: Any) -> str:
    """Text that tells one function, class or other callable from another, and is the same in every process."""
    cls, inner = type(value), unwrapped(value)
    if inner is not value:
        return f"{cls.__name__} of {identity(inner)}"
    if cls is FunctionType:
        code = value.__code__
        line = code.co_firstlineno if code.co_name == "<lambda>" else ""
        return f"{origin_of(value)}.{code.co_name}{line} as {value.__qualname__}"
    if issubclass(cls, type) or cls is BuiltinFunctionType:
        return _name_of(value)
    name = _attributes_of(value).get("__name__") or (value.__name__ if cls is np.ufunc else "")
    return f"{_name_of(cls)} {name if type(name) is str else ''}"


def differences(ours: Node | None, theirs: Node | None, path: Path = ()) -> Iterator[Path]:
    """The innermost places at which two trees differ. `None` is a value that is not there."""
    if ours is None or theirs is None or ours._replace(parts=None) != theirs._replace(parts=None):
        # torch.compile adds globals such as `__compiled_fn_1` to the module of a function that it has run.
        is_compilers = theirs is None and len(path) == 2 and str(path[1]).startswith("__")
        if ours is not theirs and not is_compilers:
            yield path
    # A function has parts only in the place that is its home, and a patch may have taken that.
    elif ours.parts is not None and theirs.parts is not None and ours.parts != theirs.parts:
        for step in ours.parts | theirs.parts:
            yield from differences(ours.parts.get(step), theirs.parts.get(step), (*path, step))


def node_at(root: Node, path: Path) -> Node | None:
    node: Node | None = root
    for step in path:
        node = None if node is None or node.parts is None else node.parts.get(step)
    return node


def look_up(path: Path) -> Any:
    """The value in this process. This runs no `__getattr__`, which in a lazy module would import, and no property."""
    value: Any = sys.modules[str(path[0])]
    for step in path[1:]:
        if not isinstance(step, str):
            value = dict.__getitem__(value, step[0]) if isinstance(value, dict) else value[step[0]]
        else:
            own = _attributes_of(value)
            value = getattr(value, step) if step not in own and type(value) in (FunctionType, CellType) else own[step]
    return value


def name_path(path: Path) -> str:
    return "".join(f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in path)[1:]


def _attributes_of(owner: Any) -> Any:
    try:
        return (type if issubclass(type(owner), type) else object).__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return {}


def _is_small_table(table: dict[Any, Any]) -> bool:
    return len(table) <= _MOST_PARTS and SCALARS.issuperset(map(type, table))


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _name_of(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
