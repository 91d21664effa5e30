"""Finders for a rank's imports: to act once a module is imported, and to get a module from a given file or code."""

import contextlib
import importlib.abc
import importlib.util
import marshal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

# The `__file__` and the `__path__` of modules, by name.
ModuleFiles = dict[str, tuple[str | None, list[str] | None]]


class _ThreadsImports(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.pending: list[str] = []


class ImportWatcher(importlib.abc.MetaPathFinder):
    """Runs callbacks after the first import of their modules. It joins `sys.meta_path` when it has any."""

    def __init__(self) -> None:
        self._callbacks: dict[str, list[Callable[[], None]]] = {}
        self._preparations: dict[str, list[Callable[[], None]]] = {}
        self._watched: set[str] = set()
        self._searching: set[str] = set()
        self._after_outermost: Callable[[list[str]], None] = lambda names: None
        self._thread = _ThreadsImports()
        self._offers: dict[str, Callable[[str], Mapping[str, ModuleType]]] = {}

    def offer(self, packages: set[str], take: Callable[[str], Mapping[str, ModuleType]]) -> None:
        """When one of these is imported, `take` may return modules that have run already, with that one among them."""
        for name in packages:
            self._watch({name})
            self._offers[name] = take

    def around_import(self, name: str, before: Callable[[], None], after: Callable[[], None]) -> None:
        """For a module that has not been imported: call one function just before it runs, and one afterwards."""
        self._preparations.setdefault(name, []).append(before)
        self.after_import(name, after)

    def after_import(self, name: str, callback: Callable[[], None]) -> None:
        """Call `callback` when the module `name` has been imported, which may be now or never."""
        if name in sys.modules:
            callback()
        else:
            self._watch({name})
            self._callbacks.setdefault(name, []).append(callback)

    def after_outermost(self, names: set[str], callback: Callable[[list[str]], None]) -> None:
        """Watch these too. When no watched import is under way any longer, `callback` gets those that have been."""
        self._watch(names)
        self._after_outermost = callback

    def add_pending(self, names: list[str]) -> None:
        """In a `held` block: have the callback of `after_outermost` get these, as if they had just been imported."""
        self._thread.pending += names

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A block that counts as one import."""
        thread = self._thread
        thread.depth += 1
        try:
            yield
            # The callback may itself import.
            while thread.depth == 1 and thread.pending:
                names, thread.pending = list(dict.fromkeys(thread.pending)), []
                try:
                    self._after_outermost(names)
                except BaseException:
                    # These modules stay imported, so the next import or run must try again.
                    thread.pending += names
                    raise
        finally:
            thread.depth -= 1

    def _watch(self, names: set[str]) -> None:
        self._watched |= names
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._watched or name in self._searching or name in sys.modules:
            return None
        # The search below then passes this finder by.
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec, lambda: self._importing(name))  # type: ignore[assignment]
        return spec

    @contextlib.contextmanager
    def _importing(self, name: str) -> Iterator[bool]:
        """Yields whether the module has yet to run."""
        with self.held():
            ready = self._offers.pop(name)(name) if name in self._offers else {}
            # Python returns what it finds here once the module has run, and so drops the empty one that it has made.
            sys.modules.update(ready)
            names = list(ready) or [name]
            self.add_pending(names)
            for preparation in [call for each in names for call in self._preparations.get(each, ())]:
                preparation()
            yield not ready
            for each in names:
                self._preparations.pop(each, None)
                for callback in self._callbacks.pop(each, ()):
                    callback()


class _NotifyingLoader:
    """Stands in for a module's loader only until the module runs, so that the module sees its real one."""

    def __init__(self, spec: ModuleSpec, importing: Callable[[], AbstractContextManager[bool]]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._importing = importing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        with self._importing() as must_run:
            if must_run:
                self._loader.exec_module(module)


class ModuleFinder(importlib.abc.MetaPathFinder):
    """Finds modules at the very files that the caller has them from, even where `sys.path` leads to others."""

    def __init__(self, files: ModuleFiles) -> None:
        self._files = files

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._files:
            return None
        file, search = self._files[name]
        # The usual finders come first, so that their loaders, such as that of an editable install, stay in use.
        for finder in sys.meta_path:
            spec = None if finder is self else finder.find_spec(name, path, target)
            if spec is not None and (file is None or spec.origin == file):
                return spec
        if file is not None:
            return importlib.util.spec_from_file_location(name, file, submodule_search_locations=search)
        # A package without a file is a namespace package.
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = search or []
        return spec


class CodeFinder(importlib.abc.MetaPathFinder):
    """Has modules run other code than their files hold. It takes each one's file and marshalled code, by name."""

    def __init__(self, modules: Mapping[str, tuple[str, bytes | None]]) -> None:
        self._modules = modules

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        file, code = self._modules[name]
        loader = None if code is None else _CodeLoader(name, file, code)
        return importlib.util.spec_from_file_location(name, file, loader=loader)


class _CodeLoader(SourceFileLoader):
    """Runs the given code, while tracebacks and `inspect` still find the source in the file."""

    def __init__(self, name: str, file: str, code: bytes) -> None:
        super().__init__(name, file)
        self._code = code

    def get_code(self, name: str) -> CodeType:
        code: CodeType = marshal.loads(self._code)
        return code
