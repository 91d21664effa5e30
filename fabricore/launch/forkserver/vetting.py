"""Importing modules ahead of the ranks, and finding those for which that is not the same as importing on a rank.

An import is harmless if it learns nothing that differs by rank, and leaves nothing that a fork would lose or share or
that would change a rank which never asked for it. The process that finds otherwise is spoiled, and ends at once.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import importlib.abc
import importlib.util
import logging
import mmap
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Collection
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

from fabricore._utils import accelerator, torch_compat
from fabricore._utils.poll import poll
from fabricore._utils.text import name_error
from fabricore.launch.forkserver import usage
from fabricore.launch.forkserver.installed import Sources, is_installed, is_standard
from fabricore.launch.forkserver.usage import ImportContext, file_of
from fabricore.launch.inherit.process import torch_settings

_LONGEST_IMPORT_SECONDS = 120  # One that takes longer is taken to hang.
# Variables that differ by rank or by launch, besides those that ranks have been seen to change.
_DIFFERS = re.compile(r"(^|_)RANK$|WORLD_SIZE$|^MASTER_|^OMP_NUM_THREADS$|^PYTEST_CURRENT_TEST$")
_RANK_IN_NATIVE_CODE = (b"LOCAL_RANK\0", b"WORLD_SIZE\0", b"\0RANK\0")
# Reading or setting these at import has no effect that a rank would miss.
_IGNORED = re.compile(r"(COLUMNS|LINES|KMP_\w+|(TORCHINDUCTOR|TRITON)_CACHE_DIR|PYTORCH_NVML_BASED_CUDA_CHECK)$")
# These go through all variables, and take only those with their own prefix.
_READ_BY_PREFIX = ("fsspec.config", "hypothesis.internal.observability")
# These are refused before they run, since starting MPI even once can disturb a job.
_STARTS_MPI = ("mpi4py", "horovod")
# jemalloc, which pyarrow brings, starts this thread again in a fork.
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
_THREAD_EXIT_SECONDS = 0.1  # A thread that has been joined is listed for a moment longer.
_THREAD_POLL_SECONDS = 0.001
_SIGNALS = sorted(signal.valid_signals())
_PASSES_CALLS_ON = (
    *(__name__, torch_compat.__name__, "torch.distributed.distributed_c10d"),
    *("os", "collections.abc", "_collections_abc", "pathlib", "posixpath"),
)

# Gets the module to leave to the ranks from now on, and why. It ends the process.
Refuse = Callable[[str, str], NoReturn]


class Importer(importlib.abc.MetaPathFinder):
    """Imports under watch, and remembers on what the result depends.

    Args:
        context: The state to import under, which this process takes on.
        chosen: The top-level names that the user has asked for, which need not be installed.
        announce: Is told each module before it is imported, since that may kill the process.
        refuse: Is called if an import is not harmless.
    """

    def __init__(
        self, context: ImportContext, chosen: Collection[str], announce: Callable[[str], None], refuse: Refuse
    ) -> None:
        self._context, self._chosen, self._announce, self._refuse = context, chosen, announce, refuse
        self._sources = Sources(context.path)
        self._variables_read: set[str] = set()
        self._has_read_directory = False
        self._entropies: list[int] = []
        self._changed_by_ranks: Collection[str] = ()
        self._refused: Collection[str] = ()
        # torch itself may have been built with it.
        self._had_mpi = "/libmpi" in Path("/proc/self/maps").read_text()
        # The module that is blamed for whatever happens now, or "" outside an import.
        self._current = ""
        sys.path[:], sys.argv = context.path, list(context.argv)
        for name in os.environ.keys() - context.environment.keys():
            if not _IGNORED.match(name):
                del os.environ[name]
        os.environ.update(context.environment)
        # The first call makes a trial file.
        tempfile.gettempdir()

    def suits(self, context: ImportContext, changed_by_ranks: Collection[str]) -> bool:
        """Whether ranks would get the same by importing all of it themselves."""
        mine = self._context
        return (
            self._variables_read.isdisjoint(changed_by_ranks)
            and all(context.environment.get(name) == mine.environment.get(name) for name in self._variables_read)
            and (context.directory == mine.directory or not self._has_read_directory)
            and context.argv == mine.argv
            and self._sources.are_current(context.path)
        )

    def import_all(self, names: list[str], refused: Collection[str], changed_by_ranks: Collection[str]) -> None:
        self._refused, self._changed_by_ranks = refused, changed_by_ranks
        with contextlib.suppress(OSError):
            os.chdir(self._context.directory or "/")
        before, functions = set(sys.modules), _functions()
        with contextlib.ExitStack() as stack:
            self._watch(stack)
            state = _process_state()
            for name in names:
                if name not in sys.modules:
                    self._import(name, state)
        for name in sys.modules.keys() - before:
            self._sources.add_module(name)
            usage.preloaded.add(name)
        self._check_patches(functions)
        self._note_numpy_generators()
        os.chdir("/")

    def _import(self, name: str, state: dict[str, object]) -> None:
        # Packages run before their modules, so the outermost one that is new answers for all.
        parts = name.split(".")
        prefixes = (".".join(parts[: length + 1]) for length in range(len(parts)))
        self._current = next(prefix for prefix in prefixes if prefix not in sys.modules)
        self._announce(self._current)
        count = len(sys.modules)
        signal.alarm(_LONGEST_IMPORT_SECONDS)
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            # A package can put modules into `sys.modules` under names that no import finds.
            if parts[0] in self._chosen or not f"{name}.".startswith(f"{error.name}."):
                self._harm(f"it raises {name_error(error)}")
        except BaseException as error:
            self._harm(f"it raises {name_error(error)}")
        signal.alarm(0)
        blamed, self._current = self._current, ""
        if (problem := self._leftover(usage.modules_since(count), state)) is not None:
            self._refuse(blamed, problem)

    def _harm(self, reason: str) -> NoReturn:
        self._refuse(self._current, reason)

    # What an import does

    def _watch(self, stack: contextlib.ExitStack) -> None:
        """An audit hook would see more, but could not be removed, and would slow every rank."""

        def on_call(owner: Any, name: str, observe: Callable[..., object]) -> None:
            original = getattr(owner, name)

            # A module may keep this function, so outside an import it only calls the original.
            @functools.wraps(original)
            def watched(*args: Any, **kwargs: Any) -> Any:
                if self._current:
                    observe(*args, **kwargs)
                return original(*args, **kwargs)

            replace(owner, name, watched)

        def replace(owner: Any, name: str, watched: object) -> None:
            stack.callback(restore, owner, name, watched, getattr(owner, name))
            setattr(owner, name, watched)

        def restore(owner: Any, name: str, watched: object, original: object) -> None:
            # An import that has replaced it in turn is refused for that.
            if getattr(owner, name) is watched:
                setattr(owner, name, original)

        def forbid(owner: Any, name: str, reason: str, exempt: Collection[str] = ()) -> None:
            on_call(owner, name, lambda *_, **__: _calling_module() in exempt or self._harm(reason))

        environ, register = type(os.environ), atexit.register
        on_call(environ, "__getitem__", self._on_read)
        on_call(environ, "__setitem__", self._on_write)
        on_call(environ, "__delitem__", self._on_write)
        forbid(environ, "__iter__", "it reads all variables", _READ_BY_PREFIX)
        on_call(ctypes.CDLL, "__getitem__", lambda _, name: "getenv" in str(name) and self._harm("it calls getenv"))
        on_call(os, "getcwd", self._on_getcwd)
        forbid(subprocess.Popen, "__init__", "it runs a program", ("ctypes.util", "platform"))
        forbid(os, "system", "it runs a program")
        forbid(tempfile, "mkdtemp", "it makes a temporary folder")
        forbid(tempfile, "mkstemp", "it makes a temporary file")
        # All ranks would draw the same numbers from a generator that was seeded here.
        on_call(random.Random, "seed", self._on_seed)
        replace(np.random.bit_generator, "randbits", self._draw_entropy)
        on_call(atexit, "register", lambda *a, **k: usage.exit_registrations.append(lambda: register(*a, **k)))
        stack.enter_context(torch_compat.watched_default_group(self._on_group_read))
        sys.meta_path.insert(0, self)
        stack.callback(sys.meta_path.remove, self)

    def _on_read(self, _: object, key: Any) -> None:
        name = os.fsdecode(key) if isinstance(key, str | bytes) else ""
        if _IGNORED.match(name) or _calling_module() in _READ_BY_PREFIX:
            return
        if _DIFFERS.search(name) or name in self._changed_by_ranks:
            self._harm(f"it reads {name}")
        self._variables_read.add(name)

    def _on_write(self, environ: Any, key: Any, value: object = None) -> None:
        if not _IGNORED.match(os.fsdecode(key)) and environ.get(key) != value:
            self._harm(f"it sets {os.fsdecode(key)}")

    def _on_getcwd(self) -> None:
        # torch notes it only as the default place for debugging output.
        self._has_read_directory |= not _calling_module().startswith("torch.")

    def _on_seed(self, generator: random.Random, a: object = None, version: int = 2) -> None:
        usage.unseeded.discard(generator)
        if a is None:
            usage.unseeded.add(generator)

    def _draw_entropy(self, bits: int) -> int:
        self._entropies.append(secrets.randbits(bits))
        return self._entropies[-1]

    def _note_numpy_generators(self) -> None:
        """Find those that NumPy has seeded from the system and that are still in use."""
        for found in gc.get_objects() if self._entropies else ():
            if issubclass(type(found), np.random.BitGenerator):
                entropy = getattr(found._seed_seq, "entropy", None)
                if isinstance(entropy, int) and entropy in self._entropies:
                    usage.unseeded_in_numpy.append(found)
        self._entropies.clear()

    def _on_group_read(self) -> None:
        # torch's own modules look at it only to make it the default of an argument, where `None` means the same.
        if self._current and not _calling_module().startswith("torch."):
            self._harm("it asks torch for its rank")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Note each search. The usual finders then make it."""
        if self._current and path is None:
            self._sources.add_search(name)
        elif self._current and name.partition(".")[0] in _STARTS_MPI:
            self._harm("it starts MPI")

    # What an import leaves

    def _leftover(self, modules: list[str], state: dict[str, object]) -> str | None:
        """The harm that the import of these new modules has done, if any."""
        if other := next((name for name in modules if name in self._refused), None):
            return f"it imports {other}, which cannot be preloaded"
        files = {name: file for name in modules if (file := file_of(sys.modules[name])) and not is_standard(file)}
        for name, file in files.items():
            # A module may also be entered under another's name, or have a file that does not exist.
            if name.partition(".")[0] not in self._chosen and not is_installed(name, file) and os.path.isfile(file):
                return f"it imports {name}, which is not part of an installed package"
        if native := [file for file in files.values() if file.endswith(tuple(EXTENSION_SUFFIXES))]:
            if any(map(_may_read_the_rank, native)):
                return "its native code may read the rank"
            if "/libmpi" in Path("/proc/self/maps").read_text() and not self._had_mpi:
                return "it starts MPI"
        if torch.cuda.is_initialized() or (torch.backends.cuda.is_built() and accelerator.cuda_driver_has_started()):
            return "it starts CUDA"
        if _has_other_threads():
            # OpenBLAS and the like end their threads before a fork, and start new ones when they need them.
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
            if all(_has_other_threads() for _ in poll(_THREAD_POLL_SECONDS, timeout=_THREAD_EXIT_SECONDS)):
                return "it starts a thread"
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
            return "it starts a process"
        return next((f"it changes {name}" for name, value in _process_state().items() if value != state[name]), None)

    def _check_patches(self, functions: list[tuple[str, Any, str, Any]]) -> None:
        """A package that patches torch, say, would change the ranks of launches that do not import it."""
        for owner, namespace, key, function in functions:
            if (replacement := namespace.get(key)) is not function and isinstance(replacement, FunctionType):
                origin = str(replacement.__globals__.get("__name__")).partition(".")[0]
                if origin in usage.preloaded and origin not in sys.stdlib_module_names:
                    self._refuse(origin, f"it replaces {owner}.{key}")


def _calling_module() -> str:
    """The module whose code has led to a watched call, not counting those that only pass it on."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") in _PASSES_CALLS_ON:
        frame = frame.f_back
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def _may_read_the_rank(file: str) -> bool:
    with open(file, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as code:
        return code.find(b"getenv") >= 0 and any(code.find(name) >= 0 for name in _RANK_IN_NATIVE_CODE)


def _has_other_threads() -> bool:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            name = Path(f"/proc/self/task/{thread}/comm").read_text().strip() if int(thread) != os.getpid() else None
            if name is not None and name not in _FORK_SAFE_THREADS:
                return True
    return False


def _process_state() -> dict[str, object]:
    """By name, what a rank would share with the others, or would lose when it takes on the caller's state."""
    numpy_state: Any = np.random.get_state()
    return {
        "the open files": len(os.listdir("/proc/self/fd")),
        "signal handlers": [signal.getsignal(number) for number in _SIGNALS],
        "the working directory": os.readlink("/proc/self/cwd"),
        "sys.path": list(sys.path),
        "the standard streams": (sys.stdin, sys.stdout, sys.stderr),
        "the interpreter's hooks": (sys.excepthook, threading.excepthook, sys.gettrace(), sys.getprofile()),
        "the recursion limit": sys.getrecursionlimit(),
        "the root logger": (logging.root.level, list(logging.root.handlers)),
        "the random state": (torch.get_rng_state().numpy().tobytes(), numpy_state[1].tobytes(), numpy_state[2]),
        "torch's settings": torch_settings(),
    }


def _functions() -> list[tuple[str, Any, str, Any]]:
    """What can be called in each module and in its classes: the owner's name, its namespace, a key and the value."""
    found = []
    for name, module in sys.modules.copy().items():
        contents = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        namespaces = {name: contents}
        for key, value in contents.items():
            if (
                issubclass(type(value), type)
                and (own := type.__getattribute__(value, "__dict__")).get("__module__") == name
            ):
                namespaces[f"{name}.{key}"] = own
        for owner, namespace in namespaces.items():
            found += [(owner, namespace, key, value) for key, value in namespace.items() if callable(value)]
    return found
