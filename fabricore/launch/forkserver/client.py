"""The caller's side of keepers: the three ways to get one, and the idle template between launches."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator

from fabricore.launch.forkserver import messages
from fabricore.launch.forkserver.reaper import RankMain, Reaper
from fabricore.launch.output import flush_standard_streams

# Nothing reads these while torch is imported, so the template need not be replaced when they change.
_HARMLESS_PREFIXES = ("PYTEST_", "FABRICORE_", "MASTER_", "COV_CORE_", "JPY_")
_HARMLESS = frozenset(
    "_ PWD OLDPWD SHLVL COLUMNS LINES RANK LOCAL_RANK NODE_RANK WORLD_SIZE LOCAL_WORLD_SIZE "
    "TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR PL_GLOBAL_SEED PL_SEED_WORKERS".split()
)
_BOOT = "; ".join(
    ["import json, sys", "sys.path[:] = json.loads(sys.argv[1])", "from {0} import {1}", "{1}(*sys.argv[2:])"]
)
_CLEAN_UP_TIME = 30.0


def interpreter() -> list[str]:
    """This Python, with the flags it was started with."""
    return [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]


def boot_command(module: str, function: str = "main") -> list[str]:
    """Runs a function of this package with the caller's `sys.path`, and without touching its `__main__`."""
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and (entry or _has_directory())]
    return [*interpreter(), "-c", _BOOT.format(f"fabricore.launch.{module}", function), json.dumps(path)]


def _has_directory() -> bool:
    return os.path.exists(".") and os.stat(".").st_nlink > 0


class ReaperHandle:
    """A keeper that serves this launch. When it is given back, no process of the launch is left."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.is_ready = False
        # Modules that the ranks turned out to need.
        self.preload: set[str] = set()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115

    def last_words(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip()

    def _start(self, module: str, end: socket.socket) -> subprocess.Popen[bytes]:
        # In its own session it misses the terminal's Ctrl-C, which the caller passes on in good order.
        return subprocess.Popen(
            [*boot_command(module), str(os.getpid()), str(end.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[end.fileno()],
            start_new_session=True,
        )

    def _finish(self) -> bool:
        """Whether the keeper has cleaned up and hung up."""
        with self.connection, self._log:
            if not self.is_ready:
                return False
            try:
                self.connection.settimeout(_CLEAN_UP_TIME)
                self.connection.shutdown(socket.SHUT_WR)
                while self.connection.recv(2**16):
                    pass
            except OSError:
                return False
        return True


class _Template:
    def __init__(self, lease: ReaperHandle) -> None:
        self.signature = _signature()
        self.preloaded: set[str] = set()
        # The caller connects anew for each launch, so it holds no descriptor in between.
        self.address = f"\0fabricore-template-{os.urandom(16).hex()}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.address)
            listener.listen()
            self.process = lease._start("forkserver.server", listener)

    def preload(self, modules: Iterable[str]) -> None:
        """Import these now, while nobody waits for a launch."""
        if new := set(modules) - self.preloaded:
            self.preloaded |= new
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.connect(self.address)
                messages.send(connection, ("preload", sorted(new)))

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


_idle: _Template | None = None
_idle_lock = threading.Lock()


def _signature() -> tuple[object, ...]:
    names = [name for name in os.environ if name not in _HARMLESS and not name.startswith(_HARMLESS_PREFIXES)]
    return interpreter(), os.getuid(), {name: os.environ.get(name) for name in names}


def _swap_idle(template: _Template | None) -> _Template | None:
    global _idle
    with _idle_lock:
        template, _idle = _idle, template
    return template


def idle_server_pid() -> int | None:
    template = _idle
    return None if template is None else template.process.pid


def shutdown() -> None:
    """End the idle template process now instead of at exit. The next launch starts a new one."""
    if (template := _swap_idle(None)) is not None:
        template.end()


def _forget_template() -> None:
    """A fork of the caller is not the template's parent."""
    global _idle, _idle_lock
    if _idle is not None:
        _idle.process.returncode = 0
    _idle, _idle_lock = None, threading.Lock()


atexit.register(shutdown)
os.register_at_fork(after_in_child=_forget_template)


@contextlib.contextmanager
def template_keeper() -> Iterator[ReaperHandle]:
    lease = ReaperHandle(socket.socket(socket.AF_UNIX))
    template = _swap_idle(None)
    try:
        if template is not None and (template.signature != _signature() or not _connect(lease, template)):
            template.end()
            template = None
        if template is None:
            template = _Template(lease)
            _connect(lease, template)
        yield lease
    finally:
        is_clean = lease._finish()
        if template is not None and is_clean and template.process.poll() is None:
            template.preload(lease.preload)
            # Launches from several threads each have a template. One is enough to keep.
            template = _swap_idle(template)
        if template is not None:
            template.end()


def _connect(lease: ReaperHandle, template: _Template) -> bool:
    if template.process.poll() is not None or lease.connection.connect_ex(template.address):
        return False
    messages.send(lease.connection, ("launch", None))
    return True


@contextlib.contextmanager
def command_keeper() -> Iterator[ReaperHandle]:
    """A keeper without torch, whose ranks are new programs."""
    ours, theirs = socket.socketpair()
    lease, process = ReaperHandle(ours), None
    try:
        with theirs:
            process = lease._start("forkserver.reaper", theirs)
        yield lease
    finally:
        lease._finish()
        if process is not None:
            process.kill()
            process.wait()


@contextlib.contextmanager
def fork_keeper(rank_main: RankMain) -> Iterator[ReaperHandle]:
    """A fork of the caller, whose forks are the ranks."""
    ours, theirs = socket.socketpair()
    lease, caller, pid = ReaperHandle(ours), os.getpid(), None
    try:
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
                    os._exit(0)
        yield lease
    finally:
        lease._finish()
        if pid is not None:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
