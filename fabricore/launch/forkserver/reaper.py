"""The parent of a launch's ranks. It outlives them, and the caller too, by just long enough to end every descendant.

It has one thread and no other job, so it cannot be stuck when the caller dies.
"""

import contextlib
import ctypes
import multiprocessing
import os
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from fabricore.launch.forkserver import messages

PARENT_POLL = 0.2
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# Lets multiprocessing's resource tracker remove its semaphores, which it does once its clients are gone.
_LEFTOVER_GRACE = 0.5
_SCRATCH = "FABRICORE_SCRATCH"

RankMain = Callable[[socket.socket], None]


class Command(NamedTuple):
    """A program to run as a rank. If the rank has a control socket, its descriptor is added to `arguments`."""

    arguments: list[str]
    environment: dict[str, str]
    directory: str | None


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def use_keepers_scratch() -> None:
    """In a rank. Loader workers keep sockets in a temporary folder, which stays if they are killed. This one goes."""
    settings = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    folder = os.environ.pop(_SCRATCH, "")
    # A socket's whole path must fit in 104 bytes.
    settings["tempdir"] = folder if 0 < len(os.fsencode(folder)) < 80 else None


class Reaper:
    """Serves one launch.

    Takes `("start", rank, command)` with the rank's descriptors, and `("signal", rank, number)`. Sends
    `("started", rank, pid)` and `("exited", rank, exitcode)`. The launch is over when the caller stops writing.
    """

    def __init__(self, connection: socket.socket, caller: int, rank_main: RankMain | None) -> None:
        self._connection = connection
        self._caller = caller
        self._rank_main = rank_main
        self._running: dict[int, int] = {}
        self._groups: list[int] = []
        self._selector = selectors.PollSelector()
        self._alarm, self._alarm_writer = socket.socketpair()
        self._scratch = ""

    def serve(self) -> None:
        # Orphans become our children instead of init's, even those that left their process group.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._alarm_writer.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._alarm_writer.fileno(), warn_on_full_buffer=False)
        # A scheduler signals every process of a job. The ranks must get their chance to save.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        for source in (self._connection, self._alarm):
            self._selector.register(source, selectors.EVENT_READ)
        try:
            with contextlib.suppress(OSError):
                self._scratch = tempfile.mkdtemp(prefix="pymp-")
            with contextlib.suppress(EOFError, ConnectionError):
                messages.send(self._connection, ("ready",))
                while os.getppid() == self._caller:
                    self._step()
        finally:
            self._end_descendants()
            shutil.rmtree(self._scratch, ignore_errors=True)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._close()

    def _close(self) -> None:
        for resource in (self._selector, self._alarm, self._alarm_writer, self._connection):
            resource.close()

    def _step(self) -> None:
        for key, _ in self._selector.select(PARENT_POLL):
            if key.fileobj is self._alarm:
                self._alarm.recv(4096)
                continue
            descriptors: list[int] = []
            verb, rank, argument = messages.receive(self._connection, descriptors)
            if verb == "start":
                self._start(rank, argument, descriptors)
            else:
                for pid in [pid for pid, running in self._running.items() if running == rank]:
                    os.kill(pid, argument)
        for pid, exitcode in _reap()[0]:
            if pid in self._running:
                messages.send(self._connection, ("exited", self._running.pop(pid), exitcode))

    def _start(self, rank: int, command: Command | None, descriptors: list[int]) -> None:
        keeper = os.getpid()
        try:
            pid = os.fork()
            if pid == 0:
                self._become_rank(keeper, command, descriptors)
        except OSError as error:
            messages.send(self._connection, ("refused", rank, error))
            return
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._running[pid] = rank
        self._groups.append(pid)
        messages.send(self._connection, ("started", rank, pid))

    def _become_rank(self, keeper: int, command: Command | None, descriptors: list[int]) -> NoReturn:
        exitcode = 1
        try:
            os.setpgid(0, 0)
            die_with_parent(keeper)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(number, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            self._close()
            for standard, descriptor in enumerate(descriptors[:3]):
                os.dup2(descriptor, standard)
                os.close(descriptor)
            control = descriptors[3:]
            (os.environ if command is None else command.environment)[_SCRATCH] = self._scratch
            if command is None:
                assert self._rank_main is not None
                with socket.socket(fileno=control[0]) as connection:
                    self._rank_main(connection)
                exitcode = 0
            else:
                if command.directory is not None:
                    os.chdir(command.directory)
                for descriptor in control:
                    os.set_inheritable(descriptor, True)
                os.execve(command.arguments[0], [*command.arguments, *map(str, control)], command.environment)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(exitcode)

    def _end_descendants(self) -> None:
        for pid in self._running:
            os.kill(pid, signal.SIGKILL)
        patience = time.monotonic() + _LEFTOVER_GRACE
        while _reap()[1]:
            number = signal.SIGTERM if time.monotonic() < patience else signal.SIGKILL
            for pid in children_of(os.getpid()):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
            time.sleep(0.005)
        if sys.platform != "linux":
            # With no subreaper, process groups are the only hold on grandchildren.
            for group in self._groups:
                with contextlib.suppress(OSError):
                    os.killpg(group, signal.SIGKILL)


def _reap() -> tuple[list[tuple[int, int]], bool]:
    """The children that have exited, with their exit codes, and whether any are left."""
    exited: list[tuple[int, int]] = []
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return exited, False
        if pid == 0:
            return exited, True
        exited.append((pid, os.waitstatus_to_exitcode(status)))


def parents() -> dict[int, int]:
    """Every visible process's parent. Empty without /proc."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            found[int(entry.name)] = int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1])
    return found


def children_of(parent: int) -> list[int]:
    return [pid for pid, its_parent in parents().items() if its_parent == parent]


def main(caller: str, descriptor: str) -> None:
    """A keeper that only runs commands."""
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    Reaper(connection, int(caller), None).serve()
