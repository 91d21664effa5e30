"""The warm server: a fork of the fork server that has also imported the packages which ranks use.

The fork server itself never runs their code. So it can serve a launch at any moment, and can make a new warm server
when an import has spoiled the old one or its files have changed.
"""

import contextlib
import gc
import importlib
import mmap
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from fabricore.launch.forkserver import messages, usage
from fabricore.launch.forkserver.installed import is_installed, is_standard
from fabricore.launch.forkserver.reaper import PARENT_CHECK_SECONDS, RankMain, Reaper, die_with_parent, outlive_parent
from fabricore.launch.forkserver.usage import ImportContext, Usage
from fabricore.launch.forkserver.vetting import Importer
from fabricore.launch.inherit.process import find_thread_pools_again

_NOTE_BYTES = 1024  # For the name of a module and the reason for refusing it.
_MOST_REFUSALS_IN_A_PACKAGE = 2  # Each costs a new warm server, so after these the whole package is left to the ranks.

# Slow to import, and known to be harmless. The fork server imports each itself, once a rank has.
_TRUSTED = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.distributed.tensor.parallel",
    "pytest",
)
# What those import, and fabricore's own dependencies. None of them is a reason for a second process.
_BASIC = frozenset(
    "torch torchgen functorch triton sympy mpmath numpy networkx jinja2 markupsafe dill fsspec filelock tqdm "
    "typing_extensions safetensors cloudpickle lightning_utilities packaging fabricore "
    "pytest _pytest py pluggy iniconfig pygments exceptiongroup tomli coverage".split()
)


@dataclass(frozen=True)
class _Import:
    """From the fork server to the warm one, which answers `_Done`, or ends if it cannot."""

    modules: list[str]
    refused: set[str]
    context: ImportContext
    variables: set[str]


@dataclass(frozen=True)
class _Serve:
    """The same, with a launch's connection. `_Done` comes once when the launch is accepted and once when it is over."""

    context: ImportContext
    variables: set[str]


@dataclass(frozen=True)
class _Done:
    pass


class Preloader:
    """The fork server's side. It learns what to import, and keeps a warm server that has done so.

    Args:
        caller: The id of the caller's process.
        rank_main: What a rank runs.
        close_inherited: Drops the fork server's own sockets and handler, in a fork of it.
        patience: Seconds for which a launch may wait for imports that are under way.
    """

    def __init__(self, caller: int, rank_main: RankMain, close_inherited: Callable[[], None], patience: float) -> None:
        self._caller, self._rank_main, self._close_inherited = caller, rank_main, close_inherited
        self._patience = patience
        self._chosen = usage.chosen_modules() or []
        self._wanted = dict.fromkeys(self._chosen)
        self._variables: set[str] = set()
        # By module, why it is left to the ranks.
        self._refused: dict[str, str] = {}
        self._context: ImportContext | None = None
        # The warm server writes here what it is importing, and why it refuses that. This outlasts a crash.
        self._note = mmap.mmap(-1, _NOTE_BYTES)
        self.pid: int | None = None
        self.connection: socket.socket | None = None
        self._sent: set[str] = set()
        self._is_importing = self._is_worth_waiting = False

    def learn(self, used: Usage, context: ImportContext) -> None:
        """Start on what the ranks of a launch have imported."""
        self._variables |= used.variables
        names = [name for name, file in used.modules.items() if not is_standard(file) and is_installed(name, file)]
        is_basic = all(name.partition(".")[0] in _BASIC or self._is_refused(name) for name in names)
        if self.pid is not None or not is_basic:
            # A new warm server has all its work ahead. An old one has little to add, or has had a launch's time.
            self._context, self._is_worth_waiting = context, self.pid is not None
            self._wanted |= dict.fromkeys(names)
            self._send_imports()
        if is_basic:
            _import_trusted(used)

    def serve(self, connection: socket.socket, launch: messages.BeginLaunch) -> bool:
        """Have the warm server serve this launch to its end. Returns `False` if it cannot now, or is of no use."""
        self._variables |= launch.needs.variables
        if not launch.needs.may_import and not self._chosen:
            return False
        self._context = launch.context
        is_served = self._hand_over(connection, launch.context)
        if not is_served and self._chosen:
            # What the user has named is there for every launch, the first included.
            self._send_imports()
            is_served = self._hand_over(connection, launch.context)
        return is_served

    def _hand_over(self, connection: socket.socket, context: ImportContext) -> bool:
        self._wait(float("inf") if self._chosen else self._patience if self._is_worth_waiting else 0)
        self._is_worth_waiting = False
        for name in self._chosen:
            reason = next((text for module, text in self._refused.items() if _is_within(name, module)), None)
            if reason is not None:
                text = f"FABRICORE_PRELOAD names {name}, but each rank imports it by itself, because {reason}."
                messages.send(connection, messages.NotPreloaded(text))
                self._chosen = [other for other in self._chosen if other != name]
        if self.connection is None or self._is_importing:
            return False
        try:
            messages.send(self.connection, _Serve(context, self._variables), [connection.fileno()])
            messages.receive(self.connection)
        except (EOFError, OSError):
            self.end()
            return False
        # The caller learns that the launch is cleaned up when the last copy of this socket closes.
        connection.close()
        # A scheduler signals every process of a job, and the ranks must have time to save.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        self._is_importing = True
        self._wait(float("inf"))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return True

    def _wait(self, seconds: float) -> None:
        """Until the warm server is idle or there is none."""
        deadline = time.monotonic() + seconds
        while self._is_importing and self.connection is not None:
            if os.getppid() != self._caller:
                # A warm server cleans up its launch when it finds this process gone.
                os._exit(0)
            poller = select.poll()
            poller.register(self.connection, select.POLLIN)
            if poller.poll(1000 * min(max(deadline - time.monotonic(), 0), PARENT_CHECK_SECONDS)):
                self.read_answer()
            elif time.monotonic() >= deadline:
                return

    def read_answer(self) -> None:
        """Call this when `connection` is readable."""
        assert self.connection is not None
        was_importing, self._is_importing = self._is_importing, False
        try:
            messages.receive(self.connection)
        except EOFError:
            self.end()
            module, _, reason = self._note[:].rstrip(b"\0").decode(errors="replace").partition("\n")
            if module:
                self._refuse(module, reason or "importing it crashes or hangs")
            if not was_importing:
                return
        self._send_imports()

    def _refuse(self, module: str, reason: str) -> None:
        package = module.partition(".")[0]
        earlier = sum(_is_within(other, package) for other in self._refused)
        self._refused[package if earlier + 1 >= _MOST_REFUSALS_IN_A_PACKAGE else module] = reason

    def _is_refused(self, name: str) -> bool:
        return any(_is_within(name, module) for module in self._refused)

    def _send_imports(self) -> None:
        """Give the warm server what it lacks, starting one if need be. A busy one gets it after its answer."""
        names = [name for name in self._wanted if name not in self._sent and not self._is_refused(name)]
        if self._is_importing or not names or self._context is None:
            return
        try:
            connection = self.connection or self._start(self._context, names[0])
            messages.send(connection, _Import(names, set(self._refused), self._context, self._variables))
        except OSError:
            self.end()
            return
        self._sent.update(names)
        self._is_importing = True

    def _start(self, context: ImportContext, first: str) -> socket.socket:
        self.connection, theirs = socket.socketpair()
        # Whatever ends a new warm server costs one module, so that it is not started again and again.
        _write(self._note, first)
        server = os.getpid()
        with theirs:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    self._close_inherited()
                    chosen = {name.partition(".")[0] for name in usage.chosen_modules() or ()}
                    _WarmServer(theirs, server, self._note, context, chosen, self._rank_main).run()
                finally:
                    os._exit(0)
        return self.connection

    def end(self) -> None:
        """End the warm server, if there is one."""
        if self.pid is not None:
            # A launch's reaper waits for all children, and may have got this one.
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(self.pid, os.WNOHANG)[0] == 0:
                    os.kill(self.pid, signal.SIGKILL)
                    os.waitpid(self.pid, 0)
        if self.connection is not None:
            self.connection.close()
        self.pid, self.connection, self._sent, self._is_importing = None, None, set(), False


def _is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def _write(note: mmap.mmap, text: str) -> None:
    note[:] = text.encode(errors="replace")[:_NOTE_BYTES].ljust(_NOTE_BYTES, b"\0")


def _import_trusted(used: Usage) -> None:
    """If one fails, the rank that needs it will import it again and report why."""
    for name in used.modules.keys() & _TRUSTED:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    if sys.modules["torch"].cuda.is_initialized():
        sys.exit("an import initialised CUDA, so this process can no longer be forked")


class _WarmServer:
    def __init__(
        self,
        control: socket.socket,
        server: int,
        note: mmap.mmap,
        context: ImportContext,
        chosen: set[str],
        rank_main: RankMain,
    ) -> None:
        self._control, self._server, self._note, self._rank_main = control, server, note, rank_main
        self._importer = Importer(context, chosen, lambda module: _write(note, module), self._refuse)

    def run(self) -> None:
        """Return once a rank would import something else than this process has, or the fork server is gone."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        while True:
            descriptors: list[int] = []
            request = messages.receive(self._control, descriptors)
            if not self._importer.suits(request.context, request.variables):
                return
            if isinstance(request, _Import):
                self._import(request)
            else:
                messages.send(self._control, _Done())
                Reaper(socket.socket(fileno=descriptors[0]), self._server, self._run_rank).serve()
            messages.send(self._control, _Done())

    def _import(self, request: _Import) -> None:
        # An import may hang. A launch, on the other hand, must be cleaned up after the fork server's death.
        die_with_parent(self._server)
        self._importer.import_all(request.modules, request.refused, request.variables)
        _write(self._note, "")
        outlive_parent()
        find_thread_pools_again()
        gc.freeze()

    def _refuse(self, module: str, reason: str) -> NoReturn:
        _write(self._note, f"{module}\n{reason}")
        os._exit(0)

    def _run_rank(self, control: socket.socket) -> None:
        self._control.close()
        self._rank_main(control)
