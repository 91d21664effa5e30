"""Telling the user's own modules from installed ones. This module imports no torch."""

import contextlib
import functools
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_SITE_FOLDERS = ("site-packages", "dist-packages")
# These count as installed even where they run from a checkout.
_NEVER_THE_USERS = frozenset(("fabricore", "numpy", "torch"))

# What tells one version of a file or folder from the next.
Stamp = tuple[int, ...] | None


def contents_of(module: object) -> dict[str, Any]:
    """The variables of a module. `vars` and `getattr` would make a lazy one load."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def file_of(module: object) -> str | None:
    file = contents_of(module).get("__file__")
    return file if isinstance(file, str) else None


def is_standard(name: str) -> bool:
    file = file_of(sys.modules.get(name))
    return name.partition(".")[0] in sys.stdlib_module_names and (file is None or file.startswith(_STANDARD_LIBRARY))


def is_users(name: str) -> bool:
    """Whether an imported module is Python source that no installer has put there. An editable package is."""
    module = sys.modules.get(name)
    file = file_of(module)
    return file is not None and contents_of(module).get("__name__") == name != "__main__" and is_users_file(name, file)


@functools.cache
def is_users_file(name: str, file: str) -> bool:
    if not file.endswith(".py") or file.startswith(_STANDARD_LIBRARY) or name.partition(".")[0] in _NEVER_THE_USERS:
        return False
    if any(f"{os.sep}{folder}{os.sep}" in file for folder in _SITE_FOLDERS):
        return False
    depth, parents = name.count(".") + file.endswith("__init__.py"), Path(file).parents
    return depth >= len(parents) or file not in _recorded_files(parents[depth])


@functools.cache
def _recorded_files(folder: Path) -> set[str]:
    """What `pip install --target` has put in a folder."""
    files: set[str] = set()
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(".dist-info") and (record := folder / name / "RECORD").exists():
                files.update(
                    os.path.join(folder, line.partition(",")[0]) for line in record.read_text("utf-8").splitlines()
                )
    return files


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def installation_stamps() -> list[Stamp]:
    """These change when a package is installed, upgraded or removed."""
    return [
        stamp_of(folder) for folder in (*site.getsitepackages(), site.getusersitepackages()) if folder != sys.prefix
    ]
