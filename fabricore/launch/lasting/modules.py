"""Running the user's modules again on a lasting rank once their files have been edited."""

import os
import site
import sys
import sysconfig
import time
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType

from fabricore._utils.stack import PACKAGE

_INSTALLED = (
    PACKAGE,
    *(os.path.join(folder, "") for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages())),
    *(os.path.join(folder, "") for folder in site.getsitepackages() if folder != sys.prefix),
)


class EditedModules:
    """Knows the imported modules that are not installed, and which version of its file each has run."""

    def __init__(self) -> None:
        self._seen: set[str] = {"__main__"}
        # In the order in which their imports ended, so a module comes after those that it needs.
        self._versions: dict[ModuleType, tuple[int, int] | None] = {}
        self._reloaded_at = time.time_ns()

    def add_new(self) -> None:
        """Begin to watch the modules that have been imported since the last call."""
        if len(sys.modules) == len(self._seen):
            return
        modules = sys.modules.copy()
        for name, module in modules.items():
            if name not in self._seen and type(module) is ModuleType:
                file = vars(module).get("__file__")
                if isinstance(file, str) and file.endswith(".py") and not file.startswith(_INSTALLED):
                    version = _version_of(module)
                    # A file that was saved during the run may have been imported before that.
                    is_certain = version is not None and not self._reloaded_at < version[0] <= time.time_ns()
                    self._versions.setdefault(module, version if is_certain else None)
        self._seen = set(modules)

    def reload(self) -> None:
        """Run each edited module again. One that raises is tried again at the next call."""
        self._reloaded_at = time.time_ns()
        for module, known in self._versions.items():
            if (version := _version_of(module)) not in (known, None):
                before, file = dict(vars(module)), str(module.__file__)
                # `importlib.reload` trusts cached bytecode, which misses an edit of the same size in the same second.
                loader = SourceFileLoader(module.__name__, file)
                exec(loader.source_to_code(loader.get_data(file), file), vars(module))
                self._versions[module] = version
                self._rebind(module, before)

    def _rebind(self, module: ModuleType, before: dict[str, object]) -> None:
        """Give the new definitions to the modules that have taken the old ones with `from ... import`."""
        new = {
            id(old): vars(module)[name]
            for name, old in before.items()
            if isinstance(old, type | FunctionType) and old.__module__ == module.__name__ and name in vars(module)
        }
        for other in (*self._versions, sys.modules["__main__"]):
            vars(other).update({name: new[id(value)] for name, value in vars(other).items() if id(value) in new})


def _version_of(module: ModuleType) -> tuple[int, int] | None:
    try:
        status = os.stat(str(module.__file__))
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
