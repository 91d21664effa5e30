"""Carrying the caller's configuration of `logging` to the ranks.

A rank gets copies of the handlers, as a fork would. What a module sets up when it is imported happens on the rank by
itself, and perhaps differently for each rank, so a handler is copied only where the rank has none like it.
"""

import contextlib
import fcntl
import functools
import io
import logging
import os
import queue
import sys
import threading
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

from fabricore._utils.stack import warn_at_users_line
from fabricore.launch.imports import ImportWatcher
from fabricore.serialization.pickler import Packer, from_bytes

# The top-level packages whose handlers and filters belong to one process. torch sets up its own on each rank.
_LEFT_BEHIND = frozenset(("_pytest", "torch"))
_LOCK_TYPE = type(threading.RLock())


@dataclass(frozen=True)
class _Part:
    """A handler or a filter of a logger."""

    # Says which of the rank's own would be the same: the class, or the name of a function.
    kind: str
    # Its `id` in the caller.
    identity: int
    description: str
    # `None` if it cannot be copied.
    pickled: bytes | None
    # Whether unpickling it imports nothing.
    is_standard: bool
    # Whether it is a handler that is better copied at its first use.
    may_wait: bool

    def copy(self) -> Any:
        with contextlib.suppress(Exception):
            return None if self.pickled is None else from_bytes(self.pickled)
        return None


@dataclass(frozen=True)
class _LoggerState:
    name: str
    level: int
    propagate: bool
    disabled: bool
    handlers: list[_Part]
    filters: list[_Part]
    # The caller's module that the logger is named after, and whose import may configure it.
    module: str | None


@dataclass(frozen=True)
class LoggingState:
    """Every logger that is not as `getLogger` makes it, and the settings of `logging` itself."""

    loggers: list[_LoggerState]
    disabled_up_to: int
    level_names: dict[int, str]
    captures_warnings: bool

    @classmethod
    def capture(cls) -> "LoggingState":
        named = [entry for entry in list(logging.root.manager.loggerDict.values()) if isinstance(entry, logging.Logger)]
        states = [_state_of(logger) for logger in (logging.root, *named) if _is_configured(logger)]
        names = {level: logging.getLevelName(level) for level in range(logging.CRITICAL * 2)}
        return cls(
            states,
            logging.root.manager.disable,
            {level: name for level, name in names.items() if name != f"Level {level}"},
            getattr(warnings.showwarning, "__module__", None) == "logging",
        )

    def apply(self, watcher: ImportWatcher) -> list[str]:
        """Configure this process. Returns a description of each handler or filter that could not be copied."""
        logging.disable(self.disabled_up_to)
        for level, name in self.level_names.items():
            logging.addLevelName(level, name)
        if self.captures_warnings:
            logging.captureWarnings(True)
        copier = _Copier()
        for state in self.loggers:
            is_pending = state.module is not None and state.module not in sys.modules
            copier.configure(state, is_pending)
            if is_pending:
                # A library sets its logger's level when it is imported, and expects to find it without handlers.
                again = functools.partial(copier.configure, state, False)
                watcher.around_import(state.module or "", functools.partial(copier.withdraw, state), again)
        return copier.lost


class _Copier:
    """Configures the rank's loggers. It can do so again after an import has changed one."""

    def __init__(self) -> None:
        self.lost: list[str] = []
        # By `_Part.identity`. A handler that serves several loggers has one copy.
        self._copies: dict[int, Any] = {}

    def configure(self, state: _LoggerState, is_pending: bool) -> None:
        """While the import of the logger's module `is_pending`, filters wait for it, since they may cause it."""
        logger = logging.getLogger(state.name)
        logger.setLevel(state.level)
        logger.propagate, logger.disabled = state.propagate, state.disabled
        logger.handlers = self._merge(logger.handlers, state.handlers)
        filters = [part for part in state.filters if part.is_standard or not is_pending]
        logger.filters = self._merge(logger.filters, filters)

    def withdraw(self, state: _LoggerState) -> None:
        """Take the copies of handlers off a logger again."""
        logger = logging.getLogger(state.name)
        logger.handlers = self._merge(logger.handlers, [])

    def _merge(self, present: list[Any], wanted: list[_Part]) -> list[Any]:
        merged = [item for item in present if all(item is not copy for copy in self._copies.values())]
        own = Counter(map(_kind_of, merged))
        for part in wanted:
            own[part.kind] -= 1
            if own[part.kind] < 0:
                if part.identity not in self._copies:
                    self._copies[part.identity] = _Deferred(part) if part.may_wait else part.copy()
                    self.lost += [part.description] if self._copies[part.identity] is None else []
                merged.append(self._copies[part.identity])
        return [item for item in merged if item is not None]


class _Deferred(logging.Handler):
    """Copies a handler when the first record reaches it.

    Many libraries of the caller's give their loggers handlers, and copying those would import them on every rank.
    """

    def __init__(self, part: _Part) -> None:
        super().__init__()
        self._part = part

    @functools.cached_property
    def _handler(self) -> logging.Handler:
        if (handler := self._part.copy()) is None:
            warn_at_users_line(
                f"The ranks lack {self._part.description}, which cannot be copied. Add it inside the launched "
                'function, or pass a strategy with start_method="popen".'
            )
        return handler or logging.NullHandler()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= self._handler.level:
            self._handler.handle(record)


def _is_configured(logger: logging.Logger) -> bool:
    return bool(logger.level or logger.handlers or logger.filters or logger.disabled or not logger.propagate)


def _state_of(logger: logging.Logger) -> _LoggerState:
    module = "" if logger is logging.root else logger.name
    while module and module not in sys.modules:
        module = module.rpartition(".")[0]
    handlers, filters = (
        [_part_of(item, logger) for item in items if _LEFT_BEHIND.isdisjoint(_packages_of(item))]
        for items in (logger.handlers, logger.filters)
    )
    return _LoggerState(logger.name, logger.level, logger.propagate, logger.disabled, handlers, filters, module or None)


def _packages_of(item: Any) -> set[str]:
    """Where the classes of a handler and of its formatter come from."""
    parts = [part for part in (item, getattr(item, "formatter", None)) if part is not None]
    return {str(getattr(part, "__module__", "")).partition(".")[0] for part in parts}


def _kind_of(item: Any) -> str:
    return str(getattr(item, "__qualname__", type(item).__qualname__))


def _part_of(item: Any, logger: logging.Logger) -> _Part:
    try:
        pickled = _HandlerPacker(defining=True).pack(item).to_bytes()
    except Exception:
        pickled = None
    description = f"the {_kind_of(item)} of the logger {logger.name!r}"
    is_standard = _packages_of(item) <= {"logging", "__main__"}
    may_wait = isinstance(item, logging.Handler) and logger is not logging.root and not is_standard
    return _Part(_kind_of(item), id(item), description, pickled, is_standard, may_wait)


class _HandlerPacker(Packer):
    """Pickles handlers without their locks and open files, and the standard streams as the receiver's own."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, logging.Handler):
            state = {name: value for name, value in vars(obj).items() if name != "lock"}
            if isinstance(obj, logging.FileHandler):
                # The caller has truncated the file if it wanted to, and every rank adds to it.
                state.update(stream=None, mode="a", delay=True)
                if obj.stream is not None:
                    _append_from_now_on(obj.stream)
            return _empty_handler, (type(obj),), state
        if isinstance(obj, io.IOBase) or obj is sys.stdout or obj is sys.stderr:
            return _reduce_stream(obj)
        if type(obj) is _LOCK_TYPE:
            return threading.RLock, ()
        if isinstance(obj, queue.Queue):
            raise TypeError("Only this process reads the queue")
        if isinstance(obj, threading.local):
            return type(obj), ()
        return super().reducer_override(obj)


def _reduce_stream(stream: Any) -> tuple[Any, ...]:
    for name in ("stdout", "stderr"):
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    if not isinstance(stream, io.TextIOWrapper):
        # What a rank wrote to its copy of a stream in memory would never be read.
        raise TypeError(f"{type(stream).__name__} belongs to this process")
    if isinstance(path := getattr(stream, "name", None), str) and os.path.isfile(path) and stream.writable():
        _append_from_now_on(stream)
        return open, (os.path.abspath(path), "a", -1, stream.encoding)
    # A stream without a path was a standard one when the handler was made, as in Jupyter and under pytest.
    return getattr, (sys, "stderr")


def _append_from_now_on(stream: Any) -> None:
    """Otherwise the caller's next line would go where its last one ended, over those of the ranks."""
    fcntl.fcntl(stream, fcntl.F_SETFL, fcntl.fcntl(stream, fcntl.F_GETFL) | os.O_APPEND)


def _empty_handler(cls: type[logging.Handler]) -> logging.Handler:
    """`Handler.__init__` makes the lock, and has `logging.shutdown` flush the handler."""
    handler = cls.__new__(cls)
    logging.Handler.__init__(handler)
    return handler
