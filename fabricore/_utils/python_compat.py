"""What differs between versions of Python, and the private names of its standard library that fabricore uses.

This module imports no torch, because the reaper runs without it.
"""

import atexit
import ctypes
import importlib
import multiprocessing
import multiprocessing.util
import os
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from fabricore.errors import RemoteError


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`, also on Python 3.10 and on a frozen dataclass."""
    BaseException.__setattr__(error, "__notes__", [*getattr(error, "__notes__", ()), note])
    if sys.version_info < (3, 11):
        # Python 3.10 prints causes but not notes.
        last = error
        while (earlier := last.__cause__ or last.__context__) is not None:
            last = earlier
        BaseException.__setattr__(last, "__cause__", RemoteError(note))


def uncaught_exception() -> BaseException | None:
    """What ends the interpreter, for `atexit` functions. At a prompt, the last exception ended nothing."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def interpreter_flags() -> list[str]:
    """The flags that start another Python like this one, such as `-O` and `-W`. multiprocessing asks the same way."""
    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined,no-any-return]


def raw_environment() -> dict[bytes, bytes]:
    """A copy of the variables. Copying `os.environ` decodes each, which takes a tenth of an empty run."""
    return dict(os.environ._data)  # type: ignore[attr-defined]


def frames_of_all_threads() -> list[FrameType]:
    """Every frame on the stack of any thread. No public function reaches the stacks of other threads."""
    return [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]


def clear_exit_functions() -> None:
    """Forget what `atexit` and `weakref.finalize` would call at exit. Neither has a public list or way to clear it."""
    atexit._clear()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    # `finalize` registers with `atexit` only once, so without this the finalizers made from now on would never run.
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def run_exit_functions() -> None:
    """Call what `atexit` holds, ahead of an `os._exit` that would skip it. There is no public way."""
    atexit._run_exitfuncs()


def call_before_executors_stop(function: Callable[[], object]) -> None:
    """Call `function` at exit, while `concurrent.futures` still takes work. `atexit` is too late for that."""
    # These functions run last to first, so that of the executors has to be registered already.
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(function)  # type: ignore[attr-defined]


def run_threading_exit_functions() -> None:
    """Call what Python calls before it joins threads at exit. `concurrent.futures` stops its idle workers there."""
    for function in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        function()


def run_multiprocessing_finalizers() -> None:
    """Remove multiprocessing's semaphores, sockets and pools, as the end of one of its own processes does."""
    multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]


def reset_multiprocessing_after_fork() -> None:
    """After a plain `os.fork`, do what multiprocessing does privately at the start of its own forks."""
    # A daemon process may have no children, but a rank needs loader workers even if its caller is a daemon.
    _multiprocessing_settings().pop("daemon", None)
    # The parent's children are not ours to join or to end.
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
    # Python's own fork server, which starts loader workers from 3.14 on, can be used only by its parent.
    if (module := sys.modules.get("multiprocessing.forkserver")) and module._forkserver._forkserver_pid is not None:
        os.close(module._forkserver._forkserver_alive_fd)
        vars(module._forkserver).update(_forkserver_pid=None, _forkserver_address=None, _forkserver_alive_fd=None)


def set_multiprocessing_temp_folder(folder: str | None) -> None:
    """Choose where multiprocessing keeps its sockets, here and in children. TMPDIR would move the user's files too."""
    _multiprocessing_settings()["tempdir"] = folder


def _multiprocessing_settings() -> dict[str, object]:
    """The settings that a process of multiprocessing hands down to its children."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def reduce_mock(mock: Any) -> tuple[Any, ...] | None:
    """How to pickle a mock, with its configuration and without its calls. `None` if this is no mock."""
    module = sys.modules["unittest.mock"]
    if not issubclass(type(mock), module.NonCallableMock):
        return None
    # Each mock has a class of its own, which holds its magic methods.
    records = ("_mock_call", "_mock_mock_calls", "method_calls", "_mock_await")
    state = {name: value for name, value in vars(mock).items() if not name.startswith(records)}
    magic = {name: value for name, value in vars(type(mock)).items() if isinstance(value, module.NonCallableMock)}
    return type(mock).__bases__[-1], (), (state, magic), None, None, _restore_mock


def _restore_mock(mock: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    vars(mock).update(state[0])
    for name, method in state[1].items():
        setattr(type(mock), name, method)


def raise_in_main_thread(error: BaseException) -> None:
    """Raise `error` at the main thread's next bytecode. Unlike a signal, this needs no handler to be installed."""
    # It may land in the handler of an error that only follows from it, such as a lost connection.
    error.__suppress_context__ = True
    # The interpreter takes only a class, and calls it to get the exception.
    kind = type(type(error).__name__, (type(error),), {"__new__": lambda *_: error})
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(threading.main_thread().ident or 0), ctypes.py_object(kind)
    )
