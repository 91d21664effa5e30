"""On a rank: making pdb talk to the user, through the caller's console if there is one.

Every way into pdb ends in `Pdb.interaction`: `breakpoint()`, `pdb.set_trace()`, `torch.distributed.breakpoint()`, and
debuggers built on it, such as ipdb. So that one method is wrapped while the process is a rank. `PYTHONBREAKPOINT` and
`sys.breakpointhook` are left to Python.
"""

import contextlib
import fcntl
import functools
import io
import os
import socket
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Literal

from fabricore._utils.env import read_choice, read_variable
from fabricore._utils.stack import PACKAGE
from fabricore.collectives.world import World
from fabricore.errors import FabricoreError, is_secondary
from fabricore.launch.console.host import DebuggerQuit
from fabricore.launch.console.messages import Attach, Detach, Line, Read, Write, connect
from fabricore.launch.console.terminal import input_descriptor
from fabricore.launch.failures import WAS_DEBUGGED, is_connection_error
from fabricore.launch.forkserver.messages import receive, send
from fabricore.launch.imports import ImportWatcher
from fabricore.launch.output import flush_standard_streams

POST_MORTEM = "FABRICORE_POST_MORTEM"
# The value of PYTHONBREAKPOINT for a script that is run again, until it has joined its world.
EARLY_HOOK = f"{__name__}.set_trace"

_NO_TERMINAL = (
    "rank {} has stopped in a debugger, but there is no terminal to read commands from. Run the job in a terminal or a "
    "notebook, or set PYTHONBREAKPOINT=0 to pass over breakpoints."
)

# These are per process on purpose, as `pdb.Pdb` is. `_undo` is set while the wrapper is.
_undo: contextlib.ExitStack | None = None
_rank = 0
_is_caller = False


def wants_post_mortem() -> bool:
    return read_choice(POST_MORTEM, "0", "1") == "1"


def install(rank: int, is_caller: bool = False) -> None:
    """Wrap pdb, once it has been imported. `is_caller` tells that this process also serves the console."""
    global _undo, _rank, _is_caller
    _rank, _is_caller = rank, is_caller
    if os.environ.get("PYTHONBREAKPOINT") == EARLY_HOOK:
        del os.environ["PYTHONBREAKPOINT"]
    if _undo is not None:
        return
    _undo = undo = contextlib.ExitStack()

    def wrap() -> None:
        # A notebook puts a subclass of its own under that name.
        base = next(cls for cls in sys.modules["pdb"].Pdb.__mro__ if cls.__module__ == "pdb")
        original = base.interaction
        base.interaction = functools.partialmethod(_interaction, original)
        undo.callback(setattr, base, "interaction", original)

    def stop_watching() -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not watcher]

    watcher = ImportWatcher()
    watcher.after_import("pdb", wrap)
    undo.callback(stop_watching)


def uninstall() -> None:
    global _undo
    if _undo is not None:
        _undo.close()
        _undo = None


def set_trace() -> None:
    """`breakpoint()` in a script that is being run again, before it has called `launch`."""
    import pdb

    install(int(read_variable("RANK") or 0))
    pdb.Pdb().set_trace(sys._getframe(1))


def debug_uncaught_exceptions() -> None:
    """For a rank that runs a script. The hook stays, since a `with` block has left the world by the time it runs."""
    previous = sys.excepthook

    def post_mortem_hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if not post_mortem(error):
            previous(kind, error, frames)

    if getattr(previous, "__name__", None) != post_mortem_hook.__name__:
        sys.excepthook = post_mortem_hook


def post_mortem(error: BaseException) -> bool:
    """Open pdb where `error` was raised, if it is this rank's own and the first. Returns whether the user saw it."""
    if not isinstance(error, Exception) or isinstance(error, BdbQuit) or hasattr(error, WAS_DEBUGGED):
        return False
    if is_secondary(error) or is_connection_error(error) or (frames := _users_frames(error)) is None:
        return False
    import pdb

    debugger, was_installed = pdb.Pdb(), _undo is not None
    debugger.reset()
    vars(debugger)["_failure"] = "".join(traceback.format_exception(type(error), error, frames))
    install(_rank, _is_caller)
    try:
        debugger.interaction(None, frames)
    finally:
        if not was_installed:
            uninstall()
    if "_failure" in vars(debugger):
        return False
    BaseException.__setattr__(error, WAS_DEBUGGED, True)
    return True


def _users_frames(error: BaseException) -> TracebackType | None:
    """The traceback without the frames that only called the user's code, or that raised on its behalf."""
    entries, entry, kept = [], error.__traceback__, None
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    for entry in reversed(entries):
        frame = entry.tb_frame
        is_ours = frame.f_code.co_filename.startswith((PACKAGE, contextlib.__file__))
        if not is_ours and "__tracebackhide__" not in frame.f_code.co_varnames:
            kept = TracebackType(kept, frame, entry.tb_lasti, entry.tb_lineno)
    return kept


def _interaction(debugger: Any, original: Callable[..., None], frame: Any, *args: Any) -> None:
    """One stop of the debugger."""
    if isinstance(debugger.stdin, _ConsoleStream):
        # The `debug` command has started a second debugger inside a stop.
        original(debugger, frame, *args)
        return
    flush_standard_streams()
    # Otherwise `continue` makes the next Ctrl-C open the debugger, while the caller is ending the ranks.
    debugger.nosigint = True
    # A debugger with streams of its own, such as remote-pdb, needs no terminal.
    connection = connect() if debugger.use_rawinput else None
    is_post_mortem = frame is None
    stop = _on_own_streams(debugger) if connection is None else _on_console(debugger, connection, is_post_mortem)
    prompt, debugger.prompt = debugger.prompt, f"[rank {_rank}] {debugger.prompt}"
    try:
        with stop as is_granted:
            if is_granted:
                if (failure := vars(debugger).pop("_failure", None)) is not None:
                    debugger.message(f"rank {_rank} has failed:\n{failure}")
                original(debugger, frame, *args)
    except _NoTerminal:
        debugger.set_quit()
        if not is_post_mortem:
            raise FabricoreError(_NO_TERMINAL.format(_rank)) from None
        print(f"fabricore: rank {_rank} cannot open pdb, because there is no terminal.", file=sys.stderr)
    finally:
        debugger.prompt = prompt
    if not is_post_mortem and (debugger.quitting or not is_granted):
        debugger.set_quit()
        raise DebuggerQuit


class _NoTerminal(BaseException):
    """pdb would catch an `Exception` in some places."""


@contextlib.contextmanager
def _on_own_streams(debugger: Any) -> Iterator[bool]:
    """Under another launcher, which has given the rank whatever standard input it has."""
    with contextlib.ExitStack() as stack:
        descriptor = input_descriptor() if debugger.use_rawinput else None
        if descriptor is not None and os.path.samestat(os.fstat(descriptor), os.stat(os.devnull)):
            raise _NoTerminal
        if (world := World.current()) is not None:
            world.monitor.pause(True)
            stack.callback(world.monitor.pause, False)
        # torchrun's ranks share one terminal, and take turns by a lock on it.
        with contextlib.suppress(OSError):
            if descriptor is not None and os.isatty(descriptor):
                fcntl.lockf(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.lockf, descriptor, fcntl.LOCK_UN)
        yield True


@contextlib.contextmanager
def _on_console(debugger: Any, connection: socket.socket, is_post_mortem: bool) -> Iterator[bool]:
    """Wait for this rank's turn, and yield whether it has come."""
    import cmd

    with connection, contextlib.ExitStack() as stack:
        stream = _ConsoleStream(connection)
        if stream.ask(Attach(_rank, is_post_mortem)) is None:
            yield False
            return
        # ipdb's own loop insists on a real terminal. With a `mode`, Python 3.14 exits by itself at `q`.
        replaced = {"stdin": stream, "stdout": stream, "use_rawinput": False, "mode": None}
        stack.enter_context(_attributes_set(debugger, replaced | {"cmdloop": cmd.Cmd.cmdloop.__get__(debugger)}))
        if not _is_caller:
            # These are for `interact`. In the caller, the console itself needs them.
            stack.enter_context(_attributes_set(sys, {"stdin": stream, "stdout": stream}))
        how: Literal["continue", "step", "quit"] = "continue"
        try:
            yield True
            how = "quit" if debugger.quitting else "continue" if is_post_mortem or debugger.stoplineno < 0 else "step"
        except BdbQuit:
            how = "quit"
            raise
        finally:
            stream.finish_line()
            stream.ask(Detach(how))


@contextlib.contextmanager
def _attributes_set(owner: object, values: dict[str, Any]) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            vars(owner).pop(name, None)
        vars(owner).update(before)


class _ConsoleStream(io.TextIOBase):
    """The input and output of a debugger. The unfinished line before a read is the prompt of that read."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unfinished_line = ""

    def ask(self, request: object) -> Any:
        """The caller's answer, or `None` if it hangs up."""
        try:
            send(self._connection, request)
            return receive(self._connection)
        except (EOFError, ConnectionError):
            return None

    def write(self, text: str) -> int:
        lines, end, self._unfinished_line = (self._unfinished_line + text).rpartition("\n")
        if end:
            with contextlib.suppress(OSError):
                send(self._connection, Write(lines + end))
        return len(text)

    def finish_line(self) -> None:
        if self._unfinished_line:
            self.write("\n")

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        prompt, self._unfinished_line = self._unfinished_line, ""
        line: Line = self.ask(Read(prompt)) or Line("")
        if line.text is None:
            raise _NoTerminal
        return line.text
