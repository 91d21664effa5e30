"""Telling installed modules from the user's own, and whether those that were imported are still the ones on disk."""

import functools
import os
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

from fabricore.launch.forkserver.usage import file_of

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_SITE_FOLDERS = ("site-packages", "dist-packages")


def is_installed(name: str, file: str) -> bool:
    """Whether an installer has put the module there. An editable package stays in its project's folder."""
    if any(f"{os.sep}{folder}{os.sep}" in file for folder in _SITE_FOLDERS):
        return True
    depth = name.count(".") + os.path.basename(file).startswith("__init__.")
    parents = Path(file).parents
    return depth < len(parents) and file in _recorded_files(parents[depth], _stamp(str(parents[depth])))


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not any(folder in file for folder in _SITE_FOLDERS)


@functools.lru_cache(maxsize=64)
def _recorded_files(folder: Path, stamp: object) -> set[str]:
    """What `pip install --target` has put in a folder. `stamp` only keeps the cache from serving a changed one."""
    lines = (line for file in folder.glob("*.dist-info/RECORD") for line in file.read_text("utf-8").splitlines())
    return {os.path.join(folder, line.partition(",")[0]) for line in lines}


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _origin(name: str, path: list[str]) -> object:
    spec = PathFinder.find_spec(name, path)
    return spec and (spec.origin or list(spec.submodule_search_locations or ()))


class Sources:
    """The files that this process has imported ahead, and where it found or missed each top-level name."""

    def __init__(self, path: list[str]) -> None:
        # A package that is installed later changes its folder, and perhaps what another's optional imports find.
        self._stamps = {entry: _stamp(entry) for entry in path if entry.endswith(_SITE_FOLDERS)}
        self._origins: dict[str, object] = {}
        self._checked_path: object = None

    def add_search(self, name: str) -> None:
        self._origins[name] = _origin(name, sys.path)

    def add_module(self, name: str) -> None:
        if (file := file_of(sys.modules.get(name))) is not None:
            self._stamps.setdefault(file, _stamp(file))

    def are_current(self, path: list[str]) -> bool:
        """Whether a fresh process with this `sys.path` would import the same code."""
        if any(_stamp(file) != stamp for file, stamp in self._stamps.items()):
            return False
        folders = [(entry, _stamp(entry)) for entry in path]
        if folders != self._checked_path:
            PathFinder.invalidate_caches()
            if any(_origin(name, path) != origin for name, origin in self._origins.items()):
                return False
            self._checked_path = folders
        return True
