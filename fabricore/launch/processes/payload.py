"""Sending the job to ranks that are not forks of the caller, and sending results back.

The ranks never run the caller's script. Its functions and classes are pickled by value, and put into a new `__main__`
on the rank. Everything else is pickled by name, and imported from the same file that the caller has it from.
"""

import contextlib
import functools
import inspect
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from fabricore._utils.text import name_error
from fabricore.errors import UnpicklableArgumentError
from fabricore.launch.forkserver import messages
from fabricore.launch.imports import ModuleFiles
from fabricore.launch.job import Job
from fabricore.serialization import classes
from fabricore.serialization.buffers import Buffer, buffer_of
from fabricore.serialization.pickler import Packed, Packer, Unpacker, allocate_leaves, from_bytes


@dataclass(frozen=True)
class _Header:
    """The message before the raw bytes of a `PackedObject`, from which the receiver allocates room for them."""

    stream_bytes: int
    # The type and shape of each tensor and array.
    specs: Sequence[Any]


class PackedObject:
    """A pickled object that can be written to any number of sockets. Tensors go straight from their own memory."""

    def __init__(self, packed: Packed) -> None:
        self._header = _Header(len(packed.stream), packed.specs)
        self._buffers = [buffer_of(packed.stream), *packed.buffers()]

    def send(self, connection: socket.socket) -> None:
        messages.send(connection, self._header)
        for buffer in self._buffers:
            if buffer.size:
                connection.sendall(_view(buffer))


def receive_packed(connection: socket.socket) -> Callable[[torch.device], Unpacker]:
    """Read a `PackedObject`, and return a function that makes its unpickler, given the device for its GPU tensors.

    Unpickling is a step of its own because it runs the user's code, and so may be slow or fail.
    """
    header: _Header = messages.receive(connection)
    stream, leaves = bytearray(header.stream_bytes), allocate_leaves(header.specs)
    for buffer in (buffer_of(stream), *map(buffer_of, leaves)):
        if buffer.size:
            messages.receive_into(connection, _view(buffer))
    return functools.partial(Unpacker, stream, header.specs, leaves)


def _view(buffer: Buffer) -> memoryview:
    return buffer.as_array().data


# On a lasting rank: its own `Fabric` and strategy, which stand for the caller's in a job. It is per process on purpose,
# since unpickling is given no context.
residents: list[object] = []


def _resident(position: int) -> object:
    return residents[position]


class _ScriptGlobals(dict[str, Any]):
    """Unpickles as the variables of `__main__`. Functions from earlier runs then see what later runs define."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _script_globals, ()


def _script_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _JobPacker(Packer):
    """A pickler that records which definitions and modules the job refers to.

    `its_residents` are the caller's counterparts of `residents`, if the job is for lasting ranks.
    """

    def __init__(self, its_residents: Sequence[object]) -> None:
        super().__init__(defining=True)
        self._residents = {id(resident): position for position, resident in enumerate(its_residents)}
        if its_residents:
            # cloudpickle keeps here what it sends in place of each function's globals.
            self.globals_ref[id(_script_globals())] = _ScriptGlobals()
        # The script's top-level functions and classes, by name.
        self.script: dict[str, Any] = {}
        # The classes that are pickled by value.
        self.classes: list[type] = []
        # The modules that the ranks will import.
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._residents:
            return _resident, (self._residents[id(obj)],)
        reduction = super().reducer_override(obj)
        if issubclass(type(obj), type | FunctionType):
            if reduction is NotImplemented or getattr(obj, "__module__", None) == "builtins":
                self.modules.add(obj.__module__)
                return reduction
            if isinstance(obj, type):
                self.classes.append(obj)
            if (name := classes.script_name(obj)) is not None and "." not in name:
                self.script[name] = obj
        elif type(obj) is ModuleType:
            self.modules.add(obj.__name__)
        return reduction


class _Definitions:
    """Unpickles as the packer's `script` and `classes`.

    It is pickled last, when the packer has seen the whole job. What it lists is in the pickler's memo by then, so the
    rank gets the very objects that the job uses and not second copies.
    """

    def __init__(self, packer: _JobPacker) -> None:
        self._packer = packer

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ([dict(self._packer.script), list(self._packer.classes)],)


@dataclass
class Payload:
    """A pickled job, with what a rank needs in order to unpickle it."""

    job: PackedObject
    packer: Packer = field(repr=False)
    # Where the job's modules are, for those that were loaded from a path that `import` would not search.
    module_files: ModuleFiles
    # Results name these by token, so they must live as long as the launch.
    classes: list[type] = field(repr=False)
    # The script's top-level functions and classes in the job, by name.
    script: dict[str, Any] = field(repr=False)


def pack_job(job: Job, its_residents: Sequence[object] = (), functions: Sequence[FunctionType] = ()) -> Payload:
    """Pickle the job once for all ranks. Raises `UnpicklableArgumentError`, which names the part at fault.

    For lasting ranks, `its_residents` are not sent, and the script's `functions` are sent along.
    """

    def pack() -> tuple[_JobPacker, Packed]:
        packer = _JobPacker(its_residents)
        return packer, packer.pack((job, functions, _Definitions(packer)))

    try:
        packer, packed = pack()
        # A module that was made in memory cannot be imported from anywhere, so its contents travel.
        if in_memory := [module for module in map(sys.modules.get, packer.modules) if _is_in_memory_only(module)]:
            with _by_value(in_memory):
                packer, packed = pack()
    except Exception as error:
        advice = "keep it in `fabric.local`" if its_residents else 'use strategy="ddp_fork", which pickles nothing'
        raise UnpicklableArgumentError(
            f"{_name_unpicklable_part(job)} cannot be pickled, so it cannot reach the ranks ({name_error(error)}). "
            f"Make it inside the function, {'and' if its_residents else 'or'} {advice}."
        ) from error
    files = {}
    for name in packer.modules:
        while name and (module := sys.modules.get(name)) is not None and name != "__main__":
            search = vars(module).get("__path__")
            files[name] = (vars(module).get("__file__"), search and list(search))
            name = name.rpartition(".")[0]
    return Payload(PackedObject(packed), packer, files, packer.classes, packer.script)


def _is_in_memory_only(module: Any) -> bool:
    """Whether this is a top-level module with neither a file nor a loader, as `types.ModuleType` makes one."""
    if type(module) is not ModuleType or module.__name__ == "__main__" or "." in module.__name__:
        return False
    spec = module.__spec__
    return "__file__" not in vars(module) and "__path__" not in vars(module) and (spec is None or spec.loader is None)


@contextlib.contextmanager
def _by_value(modules: Sequence[Any]) -> Iterator[None]:
    """Have cloudpickle send the contents of these modules during the block, and leave its registry as it was."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def can_pickle(obj: Any) -> bool:
    try:
        Packer(defining=True).pack(obj)
    except Exception:
        return False
    return True


def _name_unpicklable_part(job: Job) -> str:
    """Find what cannot be pickled, by trying each argument and then each variable that the function uses."""
    name = getattr(job.function, "__qualname__", repr(job.function))
    parameters: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        positional = inspect.signature(job.function).parameters.values()
        parameters = [p.name for p in positional if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    parts = []
    for position, value in enumerate(job.args):
        label = f"Argument {position} of {name}" if position else "The Fabric, with its callbacks and loggers,"
        if position and position < len(parameters):
            label += f", `{parameters[position]}`,"
        parts.append((label, value))
    parts += [(f"The argument `{key}` of {name}", value) for key, value in job.kwargs.items()]
    if not can_pickle(job.function):
        with contextlib.suppress(TypeError, ValueError):
            used = inspect.getclosurevars(job.function)
            parts += [
                (f"`{key}`, which {name} uses,", value) for key, value in {**used.nonlocals, **used.globals}.items()
            ]
    return next((label for label, value in parts if not can_pickle(value)), f"The function {name}")


def new_main(script_file: str | None) -> None:
    """Give a rank an empty `__main__` for the script's definitions, where plain pickle looks for them."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    if script_file is not None:
        main.__file__ = script_file
    main.__spec__ = ModuleSpec(_MainName("__main__"), None)


class _MainName(str):
    """The name of a rank's `__main__`, which brings the script's definitions along when it is pickled.

    multiprocessing sends a spawned child the name of the main module, for the child to import it again. With this
    name, loader workers find the definitions with no script to run, and so need no `__main__` guard.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        # On a lasting rank, `__main__` also holds variables, which definitions bring along if they use them.
        script = {
            name: value
            for name, value in vars(sys.modules["__main__"]).items()
            if issubclass(type(value), type | FunctionType) and value.__module__ == "__main__"
        }
        return _publish, (list(sys.path), Packer(defining=True).pack(script).to_bytes())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()


def _publish(path: list[str], script: bytes) -> str:
    """In a spawned child of a rank: put the definitions in `__main__`, and return the name that was pickled."""
    sys.path[:] = path
    vars(sys.modules["__main__"]).update(from_bytes(script))
    return "__main__"
