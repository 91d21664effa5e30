"""Finding what a block of code left behind.

This module imports no torch. If nothing else has imported it either, no process group can have leaked.
"""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from fabricore._utils.env import is_windows

# A variable of these that is left set would make a later `Fabric` join a world that no longer exists.
_RENDEZVOUS_VARIABLES = (
    "MASTER_ADDR MASTER_PORT RANK LOCAL_RANK NODE_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK "
    "GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME FABRICORE_STORE"
).split()
# Python starts these on demand and keeps them until it exits.
_PYTHONS_OWN = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")


@contextlib.contextmanager
def assert_no_leaks() -> Iterator[None]:
    """A context manager that checks that its block leaves nothing of a distributed run behind.

    The idle fork server and multiprocessing's own helper processes do not count. If the block raises, that exception
    is passed on and nothing is checked. Tests with the `distributed` marker are checked in this way already.

    Raises:
        AssertionError: If the block leaves a process, a process group, a shared-memory segment or a changed
            rendezvous variable such as MASTER_PORT. The message lists each.

    Example:
        >>> with assert_no_leaks():
        ...     Fabric(accelerator="cpu", devices=2).launch(train)
    """
    before = _inventory()
    variables = {name: os.environ.get(name) for name in _RENDEZVOUS_VARIABLES}
    yield
    if _inventory().keys() - before.keys():
        # What only a reference cycle holds is no leak. Collecting is slow, so it is done only when it matters.
        gc.collect()
    leaks = [text for key, text in _inventory().items() if key not in before]
    leaks += [
        f"environment variable {name}={os.environ.get(name)!r}, which was {value!r}"
        for name, value in variables.items()
        if os.environ.get(name) != value
    ]
    if leaks:
        raise AssertionError("\n  ".join(["Leaked:", *leaks]))


def _inventory() -> dict[object, str]:
    """A description of everything that could be a leak, each under a key that identifies it."""
    return {**_groups(), **_processes(), **_segments()}


def _processes() -> dict[object, str]:
    """The descendants of this process, except those that are meant to stay."""
    if is_windows():
        return {}
    # Every pytest run imports this module, also on Windows, where the launcher cannot be imported.
    from fabricore.launch.forkserver import client
    from fabricore.launch.forkserver.reaper import parents

    family, parent_of = [os.getpid()], parents()
    for member in family:
        family += [pid for pid, parent in parent_of.items() if parent == member]
    found: dict[object, str] = {}
    for pid in family[1:]:
        with contextlib.suppress(OSError):
            command = Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace").strip()
            is_pythons_own = parent_of[pid] == os.getpid() and any(name in command for name in _PYTHONS_OWN)
            if pid != client.idle_server_pid() and not is_pythons_own:
                found["process", pid] = f"process {pid}: {command[:200] or '(exited, but never waited for)'}"
    return found


def _groups() -> dict[object, str]:
    """The process groups of torch.distributed."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or is_windows() or not distributed.is_available():
        return {}
    from fabricore._utils import torch_compat
    from fabricore.collectives.world import World

    World.current()  # Lets go of a default group that was destroyed directly.
    return {
        ("group", id(group)): f"process group {group.group_name!r} of {group.size()} rank(s)"
        for group in torch_compat.process_groups()
    }


def _segments() -> dict[object, str]:
    """The shared memory that this process maps. A name in /dev/shm alone could be any process's."""
    try:
        rows = [
            line.split(maxsplit=5)
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "/dev/shm/" in line or "/memfd:fabricore" in line
        ]
    except OSError:
        return {}
    # Semaphores and tensors that loaders have shared live as long as their Python objects, and leave no file.
    # The last two fields of a row are the inode and the path.
    return {
        ("segment", row[4]): f"shared-memory segment {row[5]}"
        for row in rows
        if not (row[5].startswith(("/dev/shm/sem.", "/dev/shm/torch_")) and row[5].endswith("(deleted)"))
    }
