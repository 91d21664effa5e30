"""Running the user's modules again on a lasting rank once their files have been edited."""

import ast
import contextlib
import importlib.util
import sys
import time
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType

from fabricore.launch.installed import Stamp, is_users, stamp_of


class EditedModules:
    """Knows the user's imported modules, and which version of its file each has run."""

    def __init__(self) -> None:
        self._seen: set[str] = {"__main__"}
        # In the order in which their imports ended, so a module comes after those that it needs.
        self._versions: dict[ModuleType, Stamp] = {}
        self._reloaded_at = time.time_ns()

    def add_new(self) -> None:
        """Begin to watch the modules that have been imported since the last call."""
        if len(sys.modules) == len(self._seen):
            return
        modules = sys.modules.copy()
        for name, module in modules.items():
            if name not in self._seen and type(module) is ModuleType and is_users(name):
                version = stamp_of(str(module.__file__))
                # A file that was saved during the run may have been imported before that.
                is_certain = version is not None and not self._reloaded_at < version[-1] <= time.time_ns()
                self._versions.setdefault(module, version if is_certain else None)
        self._seen = set(modules)

    def reload(self) -> list[str]:
        """Run again each edited module and those that import it, and return their names.

        If one raises, it and the rest are tried again at the next call.
        """
        self._reloaded_at = time.time_ns()
        stamps = {module: stamp_of(str(module.__file__)) for module in self._versions}
        stale = {module.__name__ for module, stamp in stamps.items() if stamp not in (self._versions[module], None)}
        if not stale:
            return []
        loaders = {
            module: SourceFileLoader(module.__name__, str(module.__file__)) for module in stamps if stamps[module]
        }
        needs = {module: _imports_of(module, loader) for module, loader in loaders.items()}
        while more := {module.__name__ for module in loaders if needs[module] & stale} - stale:
            stale |= more
        # An edit may have added an import of a module that was first imported later.
        order: list[ModuleType] = []
        waiting = [module for module in loaders if module.__name__ in stale]
        while waiting:
            names = {module.__name__ for module in waiting}
            order.append(next((each for each in waiting if not needs[each] & names), waiting[0]))
            waiting.remove(order[-1])
        self._versions |= dict.fromkeys(order)
        for module in order:
            before, loader = dict(vars(module)), loaders[module]
            # `importlib.reload` trusts cached bytecode, which misses an edit of the same size in the same second.
            exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(module))
            self._versions[module] = stamps[module]
            self._rebind(module, before)
        return [module.__name__ for module in order]

    def _rebind(self, module: ModuleType, before: dict[str, object]) -> None:
        """Give the new definitions to the cells that have taken the old ones with `from ... import`."""
        new = {
            id(old): vars(module)[name]
            for name, old in before.items()
            if isinstance(old, type | FunctionType) and old.__module__ == module.__name__ and name in vars(module)
        }
        main = vars(sys.modules["__main__"])
        main.update({name: new[id(value)] for name, value in main.items() if id(value) in new})


def _imports_of(module: ModuleType, loader: SourceFileLoader) -> set[str]:
    """The modules that its own body imports. An import inside a function finds the new values by itself."""
    names: set[str] = set()
    nodes: list[ast.AST] = [ast.parse(loader.get_data(loader.path), loader.path)]
    for node in nodes:
        if isinstance(node, ast.Import):
            names.update(name for alias in node.names for name in (alias.name, alias.name.partition(".")[0]))
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
                parts = [f"{source}.{alias.name}" for alias in node.names]
                names.update(part if part in sys.modules else source for part in parts)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            nodes += ast.iter_child_nodes(node)
    return names - {module.__name__}
