"""The settings of the caller's process, as they are at the moment of the launch.

A fork of the fork server has those of that server, which may have started long ago.
"""

import contextlib
import functools
import importlib
import linecache
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from fabricore._utils.env import read_variable
from fabricore._utils.python_compat import raw_environment
from fabricore.control.peers import usable_cores


def working_directory() -> str | None:
    """The working directory, or `None` if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


@dataclass(frozen=True)
class ProcessEnv:
    """The settings of the process and the interpreter that must be in place before the user's code is imported."""

    environment: dict[str, str]
    directory: str | None
    path: list[str]
    argv: list[str]
    umask: int | None
    affinity: set[int] | None
    recursion_limit: int
    dont_write_bytecode: bool
    # The source of notebook cells, for tracebacks and `inspect`.
    cells: dict[str, Any]

    @classmethod
    def capture(cls) -> "ProcessEnv":
        return cls(
            dict(os.environ),
            working_directory(),
            [entry for entry in sys.path if isinstance(entry, str)],
            [str(argument) for argument in sys.argv],
            _umask(),
            os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
            sys.getrecursionlimit(),
            sys.dont_write_bytecode,
            notebook_cells(),
        )

    @staticmethod
    def outline() -> object:
        """It is quicker to get than all of this, and differs whenever there are `ProcessNews`."""
        return raw_environment(), working_directory(), sys.path[:], list(linecache.cache)

    def apply(self) -> None:
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in self.environment.items() if os.environ.get(name) != value})
        if self.directory is not None:
            os.chdir(self.directory)
        if self.umask is not None:
            os.umask(self.umask)
        if self.affinity is not None:
            os.sched_setaffinity(0, self.affinity)
        sys.path[:], sys.argv = self.path, self.argv
        sys.setrecursionlimit(self.recursion_limit)
        sys.dont_write_bytecode = self.dont_write_bytecode
        linecache.cache.update(self.cells)
        # Files and folders may have appeared since the fork server last searched for a module.
        sys.path_importer_cache.clear()
        importlib.invalidate_caches()


@dataclass(frozen=True)
class ProcessNews:
    """What has changed in the caller between two runs of lasting ranks. What a rank has set itself otherwise stays."""

    # `None` for a variable that has been removed.
    variables: dict[str, str | None]
    directory: str | None
    path: list[str] | None
    cells: dict[str, Any]

    @classmethod
    def between(cls, old: ProcessEnv, new: ProcessEnv) -> "ProcessNews":
        return cls(
            {name: new.environment.get(name) for name, _ in old.environment.items() ^ new.environment.items()},
            None if new.directory == old.directory else new.directory,
            None if new.path == old.path else new.path,
            {name: entry for name, entry in new.cells.items() if name not in old.cells},
        )

    def apply(self, ranks_own: Collection[str]) -> None:
        """`ranks_own` are the variables that make this process a rank."""
        for name, value in self.variables.items():
            if name not in ranks_own:
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        if self.directory is not None:
            os.chdir(self.directory)
        if self.path is not None:
            sys.path[:] = [*self.path, *(entry for entry in sys.path if entry not in self.path)]
        linecache.cache.update(self.cells)


def notebook_cells() -> dict[str, Any]:
    """The entries of `linecache` that hold the cells which have been run."""
    return {
        name: entry for name, entry in dict(linecache.cache).items() if len(entry) == 4 and _is_cell(name, entry[1])
    }


def _is_cell(name: str, modified: float | None) -> bool:
    """Whether an entry of `linecache` is a notebook cell, which has no file and so no time of modification."""
    return modified is None and ("ipython-input" in name or "ipykernel" in name)


def _umask() -> int | None:
    """Read the umask from /proc. `os.umask` can only read it by changing it, which other threads would see."""
    with contextlib.suppress(OSError), open("/proc/self/status") as status:
        return next((int(line.split()[1], 8) for line in status if line.startswith("Umask:")), None)
    return None


def threads_per_rank(ranks: int) -> int:
    """An equal share of the usable cores, unless the user has set OMP_NUM_THREADS."""
    chosen = (read_variable("OMP_NUM_THREADS") or "").partition(",")[0]
    return int(chosen) if chosen.isdigit() and int(chosen) else max(1, usable_cores() // ranks)


@functools.cache
def thread_pools() -> Any:
    """The loaded BLAS and OpenMP libraries. Finding them is slow, so the fork server does it for all its forks."""
    return ThreadpoolController()


def use_threads(count: int) -> None:
    """Limit torch and NumPy to `count` threads, so that the ranks of a node do not compete for its cores."""
    torch.set_num_threads(count)
    limit_thread_pools(count)


def limit_thread_pools(count: int) -> None:
    # These sized their pools for the whole machine when they were imported. scikit-learn brings its own OpenMP.
    is_chosen = any(read_variable(name) for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"))
    for pool in thread_pools().lib_controllers:
        if not (is_chosen and pool.user_api == "blas") and pool.get_num_threads() != count:
            pool.set_num_threads(count)
