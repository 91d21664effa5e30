"""The reaper: the parent of a launch's ranks, which ends all their descendants when the launch or the caller ends.

The caller cannot do this itself, since it may be killed. The reaper has one thread and no other job, so it cannot be
stuck at that moment. This module imports no torch, so a reaper that only runs commands starts quickly.
"""

import contextlib
import ctypes
import os
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from fabricore._utils.poll import poll
from fabricore._utils.python_compat import set_multiprocessing_temp_folder
from fabricore.launch.forkserver import messages
from fabricore.launch.forkserver.messages import Command
from fabricore.launch.signals import has_handler

PARENT_CHECK_SECONDS = 0.2  # A fork of a dead caller may hold its socket open, so the parent's id is checked too.
_SIGTERM_GRACE_SECONDS = 0.5  # Lets multiprocessing's resource tracker remove its semaphores before it is killed.
_REAP_INTERVAL_SECONDS = 0.005  # Short, because `launch` does not return until every descendant has gone.
_MAX_SCRATCH_PATH_BYTES = 80  # The path of a socket inside the folder must fit in 104 bytes.

_PR_SET_PDEATHSIG = 1  # From linux/prctl.h: get a signal when the parent dies.
_PR_SET_CHILD_SUBREAPER = 36  # From linux/prctl.h: adopt orphaned descendants.

# Tells a rank the temporary folder that the reaper removes at the end of the launch.
_SCRATCH_VARIABLE = "FABRICORE_SCRATCH"

# What a forked rank runs. It gets the rank's control socket.
RankMain = Callable[[socket.socket], None]


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent(parent: int) -> None:
    """In a new fork: have the kernel kill this process when `parent` dies."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # No signal comes if the parent has died between the fork and the request.
    if os.getppid() != parent:
        os._exit(1)


def use_scratch_folder() -> None:
    """In a rank: put the sockets of loader workers in the reaper's folder. A killed worker would leave its own."""
    folder = os.environ.pop(_SCRATCH_VARIABLE, "")
    set_multiprocessing_temp_folder(folder if 0 < len(os.fsencode(folder)) < _MAX_SCRATCH_PATH_BYTES else None)


class Reaper:
    """Starts, signals and waits for the ranks of one launch, on the caller's behalf.

    It takes `StartRank` and `SignalRank`, and sends `Ready`, `RankStarted`, `StartFailed` and `RankExited`. The launch
    is over when the caller stops writing or dies. The reaper closes the connection once no descendant is left.
    """

    def __init__(self, connection: socket.socket, caller: int, rank_main: RankMain | None) -> None:
        self._connection = connection
        self._caller = caller
        self._rank_main = rank_main
        # The rank of each child that has not been waited for, by process id.
        self._running: dict[int, int] = {}
        self._process_groups: list[int] = []
        self._selector = selectors.PollSelector()
        # Python writes here when SIGCHLD arrives, which wakes the selector as soon as a child exits.
        self._wakeup, self._wakeup_writer = socket.socketpair()
        self._scratch = ""

    def serve(self, ready: messages.Ready | None = None) -> None:
        """Run until the launch is over and all its processes have gone."""
        # Orphans become our children instead of init's, even those that left their process group.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._wakeup_writer.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        # A scheduler signals every process of a job. If the reaper died of that, the ranks would be killed unsaved.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        for source in (self._connection, self._wakeup):
            self._selector.register(source, selectors.EVENT_READ)
        try:
            with contextlib.suppress(OSError):
                self._scratch = tempfile.mkdtemp(prefix="pymp-")
            with contextlib.suppress(EOFError, ConnectionError):
                messages.send(self._connection, ready or messages.Ready())
                while os.getppid() == self._caller:
                    self._step()
        finally:
            self._end_descendants()
            shutil.rmtree(self._scratch, ignore_errors=True)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._close()

    def _close(self) -> None:
        for resource in (self._selector, self._wakeup, self._wakeup_writer, self._connection):
            resource.close()

    def _step(self) -> None:
        """Wait briefly for a request or the exit of a child, and deal with what has happened."""
        for key, _ in self._selector.select(PARENT_CHECK_SECONDS):
            if key.fileobj is self._wakeup:
                self._wakeup.recv(4096)
                continue
            descriptors: list[int] = []
            match messages.receive(self._connection, descriptors):
                case messages.StartRank(rank, command):
                    self._start(rank, command, descriptors)
                case messages.SignalRank(rank, number, only_if_handled):
                    for pid in [pid for pid, its_rank in self._running.items() if its_rank == rank]:
                        if not only_if_handled or has_handler(pid, number):
                            os.kill(pid, number)
        for pid, exitcode in _reap()[0]:
            if pid in self._running:
                messages.send(self._connection, messages.RankExited(self._running.pop(pid), exitcode))

    def _start(self, rank: int, command: Command | None, descriptors: list[int]) -> None:
        reaper = os.getpid()
        try:
            pid = os.fork()
            if pid == 0:
                self._become_rank(reaper, command, descriptors)
        except OSError as error:
            messages.send(self._connection, messages.StartFailed(rank, error))
            return
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._running[pid] = rank
        self._process_groups.append(pid)
        messages.send(self._connection, messages.RankStarted(rank, pid))

    def _become_rank(self, reaper: int, command: Command | None, descriptors: list[int]) -> NoReturn:
        """In a new fork: undo the reaper's signal handling, take over the descriptors, and run the rank."""
        exitcode = 1
        try:
            os.setpgid(0, 0)
            die_with_parent(reaper)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(number, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            self._close()
            for standard, descriptor in enumerate(descriptors[:3]):
                os.dup2(descriptor, standard)
                os.close(descriptor)
            control = descriptors[3:]
            (os.environ if command is None else command.environment)[_SCRATCH_VARIABLE] = self._scratch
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
        """Kill the ranks, and then each generation of orphans as it becomes our children."""
        for pid in self._running:
            os.kill(pid, signal.SIGKILL)
        for waited in poll(_REAP_INTERVAL_SECONDS):
            if not _reap()[1]:
                break
            for pid in own_children():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGTERM if waited < _SIGTERM_GRACE_SECONDS else signal.SIGKILL)
        if sys.platform != "linux":
            # With no subreaper, process groups are the only hold on grandchildren.
            for group in self._process_groups:
                with contextlib.suppress(OSError):
                    os.killpg(group, signal.SIGKILL)


def _reap() -> tuple[list[tuple[int, int]], bool]:
    """Without blocking, return the id and exit code of each child that has exited, and whether any are left."""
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
    """The parent of every visible process, by process id. Empty on a system without /proc."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            # The name of the command comes before the fields, and may itself hold spaces and brackets.
            found[int(entry.name)] = int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1])
    return found


def own_children() -> list[int]:
    me = os.getpid()
    with contextlib.suppress(OSError):
        # Most kernels have this list, which is much faster than reading about every process.
        return [int(pid) for pid in Path(f"/proc/{me}/task/{me}/children").read_bytes().split()]
    return [pid for pid, parent in parents().items() if parent == me]


def main(caller: str, descriptor: str) -> None:
    """The entry point of a reaper that is a new interpreter, and so can only run commands."""
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    Reaper(connection, int(caller), None).serve()
