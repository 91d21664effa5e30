"""Carrying the caller's configuration of `logging` to the ranks, and their records back to the caller's handlers.

A rank gets the levels and filters, and a stand-in for each handler. What a module sets up when it is imported happens
on the rank by itself, and perhaps differently for each rank, so a handler is stood in for only where it has none alike.
"""

import contextlib
import functools
import io
import logging
import os
import pickle
import select
import socket
import sys
import threading
import warnings
from dataclasses import dataclass
from typing import Any

from fabricore._utils.text import name_error
from fabricore.errors import UnpicklableArgumentError
from fabricore.launch.console.messages import connect
from fabricore.launch.forkserver.messages import send
from fabricore.launch.imports import ImportWatcher
from fabricore.serialization.pickler import Packer, from_bytes

_ANSWER_SECONDS = 0.1  # How long a record waits for the caller, which does not look between the runs of lasting ranks.


@dataclass(frozen=True)
class Record:
    """From a rank to the caller's console, which answers once the record has its place among the ranks' output."""

    handler: int
    # Each attribute is pickled by itself, so that one which the caller cannot load does not lose the record.
    attributes: dict[str, tuple[bytes, str]]

    def rebuild(self) -> logging.LogRecord:
        values = {}
        for name, (pickled, text) in self.attributes.items():
            try:
                values[name] = pickle.loads(pickled)
            except Exception:
                values[name] = text
        return logging.makeLogRecord(values)


@dataclass(frozen=True)
class _Part:
    """A handler or a filter of a logger."""

    # Says which of the rank's own would be the same: the class, or the name of a function.
    kind: str
    # Its `id` in the caller.
    identity: int
    package: str
    # Of a handler.
    level: int | None
    # Of a filter, or else why it cannot be pickled.
    pickled: bytes | str = b""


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
    def capture(cls, handlers: dict[int, logging.Handler]) -> "LoggingState":
        """This adds to `handlers` those that a `Record` may name."""
        configured = [logger for logger in _all_loggers() if _is_configured(logger)]
        handlers.update((id(handler), handler) for logger in configured for handler in logger.handlers)
        return cls(
            list(map(_state_of, configured)),
            logging.root.manager.disable,
            dict(logging._levelToName),
            getattr(warnings.showwarning, "__module__", None) == "logging",
        )

    @staticmethod
    def outline() -> object:
        """It is quicker to get than the state, and differs whenever that does."""
        loggers = [
            (each.level, each.propagate, each.disabled, each.filters[:], each.handlers[:]) for each in _all_loggers()
        ]
        levels = [handler.level for *_, handlers in loggers if handlers for handler in handlers]
        return loggers, levels, logging.root.manager.disable, warnings.showwarning

    def apply(self, watcher: ImportWatcher, console: str) -> None:
        """Configure this process. May be repeated with a later state."""
        _channel.console = console
        # As setting a level does, this empties the cache of every logger.
        if logging.root.manager.disable != self.disabled_up_to:
            logging.disable(self.disabled_up_to)
        for level, name in self.level_names.items():
            logging.addLevelName(level, name)
        if self.captures_warnings:
            logging.captureWarnings(True)
        for name in _states.keys() - {state.name for state in self.loggers}:
            _configure(_LoggerState(name, logging.NOTSET, True, False, [], [], None))
        _states.clear()
        for state in self.loggers:
            _states[state.name] = state
            _configure(state)
            if state.module is not None and state.module not in sys.modules:
                # A library sets its logger's level when it is imported, and expects to find it without handlers.
                before, after = (functools.partial(step, state.name) for step in (_withdraw, _configure_again))
                watcher.around_import(state.module, before, after)


# On a rank: the state of each logger, and the filters that have been copied. They are per process, as loggers are.
_states: dict[str, _LoggerState] = {}
_copied_filters: dict[int, Any] = {}


def _configure(state: _LoggerState) -> None:
    logger = logging.getLogger(state.name)
    # Setting a level empties the cache of every logger.
    if logger.level != state.level:
        logger.setLevel(state.level)
    logger.propagate, logger.disabled = state.propagate, state.disabled
    # In a fork of the caller, the handlers are copies whose memory and buffers nobody reads.
    inherited = {part.identity for part in state.handlers}
    own = [each for each in logger.handlers if not isinstance(each, _StandIn) and id(each) not in inherited]
    logger.handlers = [*own, *map(_StandIn, _lacking(own, state.handlers))]
    filters = [each for each in logger.filters if all(each is not copy for copy in _copied_filters.values())]
    # While the import of the logger's module is still to come, filters wait for it, since they may cause it.
    if state.module is None or state.module in sys.modules:
        filters += [_copy_filter(part, state.name) for part in _lacking(filters, state.filters)]
    logger.filters = filters


def _configure_again(name: str) -> None:
    if name in _states:
        _configure(_states[name])


def _withdraw(name: str) -> None:
    logger = logging.getLogger(name)
    logger.handlers = [each for each in logger.handlers if not isinstance(each, _StandIn)]


def _lacking(present: list[Any], wanted: list[_Part]) -> list[_Part]:
    own, lacking = list(map(_kind_of, present)), []
    for part in wanted:
        own.remove(part.kind) if part.kind in own else lacking.append(part)
    return lacking


def _copy_filter(part: _Part, logger: str) -> Any:
    if isinstance(part.pickled, str):
        raise UnpicklableArgumentError(
            f"The filter {part.kind} of the logger {logger!r} cannot be pickled, so it cannot reach the ranks "
            f"({part.pickled}). Add it to a handler, since those run in the caller."
        )
    _copied_filters[part.identity] = from_bytes(part.pickled)
    return _copied_filters[part.identity]


class _StandIn(logging.Handler):
    """Sends records to one of the caller's handlers."""

    def __init__(self, part: _Part) -> None:
        super().__init__(part.level or logging.NOTSET)
        self._part = part

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._part.kind != "NullHandler":
                _channel.send(Record(self._part.identity, _attributes_of(record)))
            if self._is_only_pytests(record) and logging.lastResort and record.levelno >= logging.lastResort.level:
                logging.lastResort.handle(record)
        except Exception:
            self.handleError(record)

    def _is_only_pytests(self, record: logging.LogRecord) -> bool:
        """pytest's handlers only collect. A warning that no other handler takes is still printed, by the last one."""
        logger: logging.Logger | None = logging.getLogger(record.name)
        handlers: list[Any] = []
        while logger is not None:
            handlers += [each for each in logger.handlers if each.level <= record.levelno]
            logger = logger.parent if logger.propagate else None
        return self in handlers[-1:] and all(
            type(each) is _StandIn and each._part.package == "_pytest" for each in handlers
        )


class _Channel:
    """A process's connection to the console. A fork, such as a loader worker, makes its own."""

    def __init__(self) -> None:
        self.console = ""
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        if (connection := getattr(self, "_connection", None)) is not None:
            connection.close()
        self._connection: socket.socket | None = None
        self._lock = threading.RLock()

    def send(self, record: Record) -> None:
        with self._lock:
            # The connection is taken out meanwhile, so that nothing follows a message which an interrupt has cut.
            connection, self._connection = self._connection or connect(self.console), None
            if connection is None:
                return
            with contextlib.ExitStack() as stack, contextlib.suppress(ConnectionError):
                stack.enter_context(connection)
                send(connection, record)
                # Waiting for the answer keeps records and printed lines in their order.
                poller = select.poll()
                poller.register(connection, select.POLLIN)
                if poller.poll(_ANSWER_SECONDS * 1000):
                    connection.recv(2**16)
                if self._connection is None:
                    self._connection = connection
                    stack.pop_all()


_channel = _Channel()


def _attributes_of(record: logging.LogRecord) -> dict[str, tuple[bytes, str]]:
    """The arguments and the exception are turned into text here, where their objects are."""
    values = {**vars(record), "args": None, "exc_info": None}
    if record.args:
        values["msg"] = record.getMessage()
    if record.exc_info and not record.exc_text:
        values["exc_text"] = logging.Formatter().formatException(record.exc_info)
    attributes = {}
    for name, value in values.items():
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(value)
        attributes[name] = pickled, "" if type(value) is str else str(value)
    return attributes


def _all_loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(entry for entry in named if isinstance(entry, logging.Logger))]


def _is_configured(logger: logging.Logger) -> bool:
    return bool(logger.level or logger.handlers or logger.filters or logger.disabled or not logger.propagate)


def _state_of(logger: logging.Logger) -> _LoggerState:
    module = "" if logger is logging.root else logger.name
    while module and module not in sys.modules:
        module = module.rpartition(".")[0]
    # torch sets up its own handlers on each rank, from settings that are carried with its others.
    handlers = [
        _Part(_kind_of(each), id(each), _package_of(each), each.level)
        for each in logger.handlers
        if "torch" not in (_package_of(each), _package_of(each.formatter))
    ]
    filters = [
        _Part(_kind_of(each), id(each), _package_of(each), None, _pickled(each))
        for each in logger.filters
        if _package_of(each) not in ("_pytest", "torch")
    ]
    return _LoggerState(logger.name, logger.level, logger.propagate, logger.disabled, handlers, filters, module or None)


def _package_of(item: Any) -> str:
    return str(getattr(item, "__module__", "")).partition(".")[0]


def _kind_of(item: Any) -> str:
    is_in_memory = type(getattr(item, "stream", None)) is io.StringIO
    return str(getattr(item, "__qualname__", type(item).__qualname__)) + " in memory" * is_in_memory


def _pickled(value: object) -> bytes | str:
    try:
        return Packer(defining=True).pack(value).to_bytes()
    except Exception as error:
        return name_error(error)
