"""Acting on a module of the caller's once a rank has imported it, which may be in the middle of the function."""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher(importlib.abc.MetaPathFinder):
    """Runs callbacks after the first import of their modules. It joins `sys.meta_path` when it has any."""

    def __init__(self) -> None:
        self._callbacks: dict[str, list[Callable[[], None]]] = {}
        self._preparations: dict[str, list[Callable[[], None]]] = {}

    def around_import(self, name: str, before: Callable[[], None], after: Callable[[], None]) -> None:
        """For a module that has not been imported: call one function just before it runs, and one afterwards."""
        self._preparations.setdefault(name, []).append(before)
        self.after_import(name, after)

    def after_import(self, name: str, callback: Callable[[], None]) -> None:
        """Call `callback` when the module `name` has been imported, which may be now or never."""
        if name in sys.modules:
            callback()
            return
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self._callbacks.setdefault(name, []).append(callback)

    def not_during_import(self, name: str, callback: Callable[[], None]) -> Callable[[], None]:
        """A function that calls `callback` at once or, while the module `name` is being imported, when that ends."""

        def call() -> None:
            if name in sys.modules and name in self._callbacks:
                self._callbacks[name].append(callback)
            else:
                callback()

        # The end of an import is seen only if the module was watched when it began.
        self.after_import(name, lambda: None)
        return call

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # While the entry is taken out, the search below passes this finder by.
        callbacks = self._callbacks.pop(name, None)
        if callbacks is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._callbacks[name] = callbacks
        if spec is not None and hasattr(spec.loader, "exec_module") and name not in sys.modules:
            spec.loader = _NotifyingLoader(spec, lambda: self._importing(name))  # type: ignore[assignment]
        return spec

    @contextlib.contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        for preparation in self._preparations.pop(name, ()):
            preparation()
        yield
        for callback in self._callbacks.pop(name, ()):
            callback()


class _NotifyingLoader:
    """Stands in for a module's loader only until the module runs, so that the module sees its real one."""

    def __init__(self, spec: ModuleSpec, importing: Callable[[], AbstractContextManager[None]]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._importing = importing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        with self._importing():
            self._loader.exec_module(module)
