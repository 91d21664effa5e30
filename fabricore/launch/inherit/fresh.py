"""A fresh import of the user's modules, as the caller made it: from the same source, and with no rank's variables.

Python does not record which version of a file a module has run, so that is worked out when a launch first sees it.
"""

import contextlib
import importlib
import importlib.util
import marshal
import os
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path

import numpy as np
import torch

from fabricore._utils.text import name_error
from fabricore.launch.forkserver import preload
from fabricore.launch.imports import CodeFinder
from fabricore.launch.inherit.process import ProcessEnv
from fabricore.launch.inherit.values import Node, Scope, Snapshot
from fabricore.launch.installed import contents_of

_PYC_HEADER = struct.Struct("<4sIII")  # Python's version, flags, and the time and size of the source.


@dataclass(frozen=True)
class Version:
    """What a module of the caller's has run."""

    # `importlib.reload` gives the module a new one.
    spec: object
    file: str
    # The source, or else marshalled code. It is `None` if the file has been edited and no copy is left.
    original: bytes | None
    is_source: bool = True

    @property
    def code(self) -> bytes | None:
        if self.original is None or not self.is_source:
            return self.original
        return marshal.dumps(compile(self.original, self.file, "exec", dont_inherit=True))


# By the module's name. It is per process on purpose, as modules are.
versions: dict[str, Version] = {}


def record_version(name: str) -> None:
    variables = contents_of(sys.modules.get(name))
    spec, file = variables.get("__spec__"), variables.get("__file__", "")
    if name not in versions or versions[name].spec is not spec or versions[name].file != file:
        try:
            versions[name] = _find_version(spec, file, type(variables.get("__loader__")) is SourceFileLoader)
        except OSError:
            versions[name] = Version(spec, file, None)


def _find_version(spec: object, file: str, is_cached: bool) -> Version:
    before = os.stat(file)
    source = Path(file).read_bytes()
    with contextlib.suppress(OSError, struct.error):
        # The import has left bytecode behind, and that tells which source it was made from.
        cached = Path(importlib.util.cache_from_source(file)).read_bytes()
        _, flags, *made_from = _PYC_HEADER.unpack_from(cached)
        if is_cached and not sys.dont_write_bytecode and not flags:
            is_edited = made_from != [int(before.st_mtime) % 2**32, before.st_size]
            return Version(spec, file, cached[_PYC_HEADER.size :] if is_edited else source, not is_edited)
    # If reading has moved the time of access, the file system keeps it, and nobody had read the file since its edit.
    is_edited = before.st_atime_ns < before.st_mtime_ns and os.stat(file).st_atime_ns != before.st_atime_ns
    return Version(spec, file, None if is_edited else source)


@dataclass(frozen=True)
class FreshImport:
    """Takes the place of a `WorkerSpec` for a process that only imports. It answers with what `run` returns."""

    process_env: ProcessEnv
    prepare: Callable[[], None] | None
    # By name, the file and the marshalled code of the user's modules, in the order in which a rank has imported them.
    modules: dict[str, tuple[str, bytes | None]]
    scope: Scope

    def run(self) -> Node | str:
        """The values, or else why there are none."""
        self.process_env.apply()
        sys.modules.update(preload.take_aside("transformers"))
        # Weights that a module draws as it is imported are no property of the process, so they must come out alike.
        torch.manual_seed(0)
        np.random.seed(0)
        try:
            if self.prepare is not None:
                self.prepare()
            CodeFinder(self.modules).install()
            for name in (*self.modules, *self.scope):
                importlib.import_module(name)
        except BaseException as error:
            return name_error(error)
        return Snapshot(self.scope).root
