"""The caller's side of the reaper: the three ways to get one, and the idle fork server between launches.

- `fork_server_reaper`: the ranks are forks of the fork server. This is the default for `launch(fn)` on Linux.
- `command_reaper`: the ranks are new programs. This serves script mode and `FABRICORE_START=spawn`.
- `forked_reaper`: the ranks are forks of the caller. This serves `strategy="ddp_fork"`.

This module imports no torch, because `assert_no_leaks` and `shutdown` must work without it.
"""

import atexit
import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator

from fabricore._utils.python_compat import interpreter_flags
from fabricore.launch.forkserver import messages
from fabricore.launch.forkserver.preload import chosen_modules
from fabricore.launch.forkserver.reaper import RankMain, Reaper
from fabricore.launch.installed import Stamp, installation_stamps, stamp_of
from fabricore.launch.output import flush_standard_streams

# Nothing reads these variables while torch is imported, so the fork server need not be replaced when they change.
_HARMLESS_PREFIXES = ("PYTEST_", "FABRICORE_", "MASTER_", "COV_CORE_", "JPY_")
_HARMLESS_VARIABLES = frozenset(
    "_ PWD OLDPWD SHLVL COLUMNS LINES RANK LOCAL_RANK NODE_RANK WORLD_SIZE LOCAL_WORLD_SIZE "
    "TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR PL_GLOBAL_SEED PL_SEED_WORKERS".split()
)
# The program of a new interpreter. Its first argument is `sys.path`, and the others go to the function.
_BOOT_SOURCE = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from {module} import {function}; {function}(*sys.argv[2:])"
)
# These modules are started by name, so a search for imports does not find their uses.
_SERVER_MODULE = "fabricore.launch.forkserver.server"
_REAPER_MODULE = "fabricore.launch.forkserver.reaper"

_CLEAN_UP_SECONDS = 30.0  # A killed rank that holds much memory, or a GPU, can take many seconds to exit.
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


def interpreter() -> list[str]:
    """The command for this Python, with the flags that it was started with."""
    return [sys.executable, *interpreter_flags()]


def boot_command(module: str, function: str = "main") -> list[str]:
    """A command that calls a function with the caller's `sys.path`, and without running the caller's `__main__`."""
    return [*interpreter(), "-c", _BOOT_SOURCE.format(module=module, function=function), json.dumps(_absolute_path())]


def _absolute_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and (entry or has_directory())]


def has_directory() -> bool:
    """Whether the working directory still exists. `os.getcwd` raises once it has been deleted."""
    return os.path.exists(".") and os.stat(".").st_nlink > 0


class ReaperHandle:
    """The connection to the reaper of one launch. Once it is closed, no process of the launch is left."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        # Whether the reaper has sent `Ready` and has not died since. The supervisor keeps this up to date.
        self.is_ready = False
        # What the ranks turned out to need, for the fork server to import after the launch.
        self.preload: dict[str, None] = {}
        # From the reaper's `Ready`.
        self.files: dict[str, Stamp] = {}
        self._output = tempfile.TemporaryFile()  # noqa: SIM115

    def read_output(self) -> str:
        """What the process from `start_process` has printed, which explains why it died if it did."""
        self._output.seek(0)
        return self._output.read().decode(errors="replace").strip()

    def start_process(self, module: str, its_socket: socket.socket) -> subprocess.Popen[bytes]:
        """Run the `main` of `module` in a new interpreter, with this process's id and the socket as arguments."""
        # In a session of its own it does not get the terminal's Ctrl-C, which the caller forwards to the ranks itself.
        return subprocess.Popen(
            [*boot_command(module), str(os.getpid()), str(its_socket.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[its_socket.fileno()],
            start_new_session=True,
        )

    def close(self) -> bool:
        """End the launch, and return whether the reaper has confirmed its clean-up by closing its own end."""
        with self.connection, self._output:
            if not self.is_ready:
                return False
            try:
                self.connection.settimeout(_CLEAN_UP_SECONDS)
                self.connection.shutdown(socket.SHUT_WR)
                while self.connection.recv(2**16):
                    pass
            except OSError:
                return False
        return True


class _ForkServer:
    """A fork server that this process has started. Its output goes to the handle of its first launch."""

    def __init__(self, handle: ReaperHandle) -> None:
        self.conditions = _conditions()
        # Those of the modules that the user has had it import.
        self.files: dict[str, Stamp] = {}
        # The caller connects anew for each launch, so that it holds no descriptor in between.
        self._address = f"\0fabricore-fork-server-{os.urandom(16).hex()}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen()
            self.process = handle.start_process(_SERVER_MODULE, listener)

    def begin_launch(self, handle: ReaperHandle) -> bool:
        """Connect the handle to this server. Returns `False` if the server has died."""
        if self.process.poll() is not None or handle.connection.connect_ex(self._address):
            return False
        messages.send(handle.connection, messages.BeginLaunch())
        return True

    def is_up_to_date(self) -> bool:
        return self.conditions == _conditions() and all(stamp_of(file) == stamp for file, stamp in self.files.items())

    def preload(self, modules: list[str]) -> None:
        """Have the server import what these ranks did, while nobody waits for a launch."""
        if modules and chosen_modules() is not None:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.connect(self._address)
                messages.send(connection, messages.Preload(modules))

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


# One idle server for the whole process, on purpose: it holds nothing of any `Fabric`, and sharing it is what makes the
# first launch of a second `Fabric` fast. A launch takes it out of here, so two launches never use it at once.
_idle_server: _ForkServer | None = None
_idle_server_lock = threading.Lock()


def _conditions() -> tuple[object, ...]:
    """All that can affect the server's imports, or that its forks inherit and could not undo, such as a limit."""
    variables = {
        name: os.environ.get(name)
        for name in list(os.environ)
        if name not in _HARMLESS_VARIABLES and not name.startswith(_HARMLESS_PREFIXES)
    }
    imports = interpreter(), variables, installation_stamps(), (chosen := chosen_modules()), chosen and _absolute_path()
    user = os.getuid(), os.geteuid(), os.getegid(), os.getgroups()
    return imports, user, list(map(resource.getrlimit, _LIMITS)), os.getpriority(os.PRIO_PROCESS, 0)


def _swap_idle_server(server: _ForkServer | None) -> _ForkServer | None:
    """Make `server` the idle one, and return the one that was."""
    global _idle_server
    with _idle_server_lock:
        previous, _idle_server = _idle_server, server
    return previous


def idle_server_pid() -> int | None:
    """The process id of the fork server that waits for the next launch, if there is one."""
    server = _idle_server
    return None if server is None else server.process.pid


def shutdown() -> None:
    """End the idle fork server now instead of at exit.

    The fork server is the one process that stays after `launch(fn)`, to make the next launch fast. Ending it frees
    its memory, and the next launch starts a new one. Launches that are running are not affected. If there is no idle
    server, this does nothing.

    Example:
        >>> Fabric(accelerator="cpu", devices=2).launch(train)
        >>> fabricore.shutdown()
    """
    if (server := _swap_idle_server(None)) is not None:
        server.end()


def _forget_idle_server() -> None:
    """In a fork of the caller, which is not the server's parent and must neither use nor end it."""
    global _idle_server, _idle_server_lock
    if _idle_server is not None:
        # Otherwise `Popen` warns, when it is collected, that its process still runs.
        _idle_server.process.returncode = 0
    # Another thread may have held the lock at the moment of the fork.
    _idle_server, _idle_server_lock = None, threading.Lock()


atexit.register(shutdown)
os.register_at_fork(after_in_child=_forget_idle_server)


def preload(modules: list[str]) -> None:
    """Have the idle server import these, for ranks that have ended without a report."""
    if (server := _idle_server) is not None:
        server.preload(modules)


@contextlib.contextmanager
def fork_server_reaper() -> Iterator[ReaperHandle]:
    """Use the idle fork server as the reaper, or a new one, and keep it afterwards if it has cleaned up."""
    handle = ReaperHandle(socket.socket(socket.AF_UNIX))
    server = _swap_idle_server(None)
    try:
        if server is not None and not (server.is_up_to_date() and server.begin_launch(handle)):
            server.end()
            server = None
        if server is None:
            server = _ForkServer(handle)
            # If it has died already, the supervisor finds the connection closed and reports the server's output.
            server.begin_launch(handle)
        yield handle
    finally:
        is_clean = handle.close()
        if server is not None and is_clean and server.process.poll() is None:
            server.files |= handle.files
            server.preload(list(handle.preload))
            # Launches from several threads each have a server. One is enough to keep.
            server = _swap_idle_server(server)
        if server is not None:
            server.end()


@contextlib.contextmanager
def command_reaper() -> Iterator[ReaperHandle]:
    """Start a reaper in a new interpreter without torch. Each of its ranks runs a `Command`."""
    ours, theirs = socket.socketpair()
    handle, process = ReaperHandle(ours), None
    try:
        with theirs:
            process = handle.start_process(_REAPER_MODULE, theirs)
        yield handle
    finally:
        handle.close()
        if process is not None:
            process.kill()
            process.wait()


@contextlib.contextmanager
def forked_reaper(rank_main: RankMain) -> Iterator[ReaperHandle]:
    """Fork the caller to get a reaper. Each of its ranks is a further fork, which calls `rank_main`."""
    ours, theirs = socket.socketpair()
    handle, caller, pid = ReaperHandle(ours), os.getpid(), None
    try:
        # Text that is still buffered would be written once more by every fork.
        flush_standard_streams()
        with theirs, warnings.catch_warnings():
            # Python warns of forking with threads. The user chose it, and the ranks use one thread each.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
            if pid == 0:
                try:
                    os.setsid()
                    ours.close()
                    Reaper(theirs, caller, rank_main).serve()
                finally:
                    # The fork must never return into the caller's code.
                    os._exit(0)
        yield handle
    finally:
        handle.close()
        if pid is not None:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
