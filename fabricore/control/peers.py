"""Looking at processes on this host: whether they live, and where they are."""

import contextlib
import faulthandler
import functools
import math
import os
import signal
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fabricore._utils.poll import poll
from fabricore._utils.stack import LAUNCHER, MAX_STACK_DEPTH, PACKAGE

# Nothing else may send this. SIGURG would not do: sockets raise it, and Go libraries send it to their own threads.
_STACK_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 8
_DUMP_POLL_SECONDS = 0.03  # Far longer than writing a dump takes, so a poll that finds nothing new ends it.
_DUMP_TIMEOUT_SECONDS = 0.3  # A process in uninterruptible sleep never writes one.

# For each version of cgroups: the controller's name, its folder, and the files that hold the quota and the period.
_CPU_HIERARCHIES = (
    ("", "", ("cpu.max",)),
    ("cpu", "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")),
    ("cpu", "cpu,cpuacct", ("cpu.cfs_quota_us", "cpu.cfs_period_us")),
)


class Process(NamedTuple):
    """What another rank needs in order to find this process, and to tell whether it is on the same host."""

    host: str
    # Equal for two processes exactly when each can find the other under /proc. Empty without /proc.
    pid_namespace: str
    pid: int
    # The file that `StackDump` has the process write its stack to.
    stack_descriptor: int | None = None
    # Equal for two processes exactly when they share a loopback interface.
    network: str = ""

    def state(self) -> str | None:
        """`"gone"`, `"stopped"` or `"running"`. `None` if the process cannot be seen from here."""
        if not self.pid_namespace or self.pid_namespace != _pid_namespace():
            return None
        try:
            letter = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
        except (FileNotFoundError, ProcessLookupError, IndexError):
            return "gone"
        except OSError:
            return None
        return {b"Z": "gone", b"X": "gone", b"T": "stopped", b"t": "stopped"}.get(letter, "running")

    @property
    def can_force_stack(self) -> bool:
        return self.stack_descriptor is not None and self.network == _network() and self.state() == "running"

    def force_stack(self) -> str | None:
        """The stack of a process that cannot answer for itself, because native code holds its GIL.

        The dump reads frames without the GIL, and can crash a process that is running Python. So it is only for a
        job that has failed, and for a process that is silent although it reaches the store the way we do.
        """
        if not self.can_force_stack:
            return None
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/fd/{self.stack_descriptor}", "rb") as file:
            file.seek(0, os.SEEK_END)
            os.kill(self.pid, _STACK_SIGNAL)
            dump = b""
            for _ in poll(_DUMP_POLL_SECONDS, timeout=_DUMP_TIMEOUT_SECONDS):
                more = file.read()
                if dump and not more:
                    break
                dump += more
            # The kernel hands the signal to the main thread, whose innermost frame comes first.
            lines = dump.decode(errors="replace").rpartition("(most recent call first):\n")[2].splitlines(True)
            inner = next((lines[:depth] for depth, line in enumerate(lines) if LAUNCHER in line), lines)
            theirs = [line for line in inner if PACKAGE not in line] or inner
            return "".join(reversed(theirs[:MAX_STACK_DEPTH])) or None
        return None


def this_process(stack_descriptor: int | None = None) -> Process:
    return Process(socket.gethostname(), _pid_namespace(), os.getpid(), stack_descriptor, _network())


def _network() -> str:
    try:
        return f"{_boot_id()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _pid_namespace() -> str:
    try:
        # In a container, /proc may belong to another PID namespace than this process does.
        if os.readlink("/proc/self") != str(os.getpid()):
            return ""
        return f"{_boot_id()} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return ""


@functools.cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class StackDump:
    """Makes `Process.force_stack` work on this process until it is closed."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        if _pid_namespace() and signal.getsignal(_STACK_SIGNAL) == signal.SIG_DFL:
            with contextlib.suppress(OSError):
                self.descriptor = _nameless_file()
                faulthandler.register(_STACK_SIGNAL, self.descriptor, all_threads=False)

    def close(self) -> None:
        if self.descriptor is not None:
            faulthandler.unregister(_STACK_SIGNAL)
            os.close(self.descriptor)
            self.descriptor = None


def _nameless_file() -> int:
    # Pythons that were built against an old C library, such as conda's, lack `memfd_create`.
    if hasattr(os, "memfd_create"):
        return os.memfd_create("fabricore-stack")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def usable_cores() -> int:
    """The cores that this process may run on, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *cpu_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))])


def cpu_quotas(root: Path, membership: Path) -> Iterator[int]:
    """The quota, in whole cores, of each cgroup that limits this process: its own and those above it.

    `root` is where cgroups are mounted, and `membership` has a line `id:controllers:path` for each hierarchy.
    """
    paths = {}
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths.update(dict.fromkeys(controllers.split(","), path))
    for controller, mount, files in _CPU_HIERARCHIES:
        # A container may be told the host's path while it has only its own cgroup mounted, at the top.
        own = Path(paths.get(controller, "").lstrip("/"))
        for folder in (own, *own.parents):
            # With no limit, version 2 has "max" and version 1 has -1.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((root / mount / folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)
