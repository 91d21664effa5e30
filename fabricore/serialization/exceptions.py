"""Carrying an exception to another process, whatever it is."""

import builtins
import contextlib
import socket
import time
import traceback
from dataclasses import dataclass
from typing import Any

from fabricore._utils.python_compat import add_note
from fabricore._utils.stack import below_launcher, without_our_frames
from fabricore._utils.text import name_error, shorten
from fabricore.errors import FabricoreError, RemoteError
from fabricore.serialization.pickler import from_bytes, pack

_LONGEST_TEXT = 50_000  # Characters of a message or a traceback. Every rank downloads them from the store.
_LONGEST_CHAIN = 50  # Causes and contexts. A retry loop can chain thousands.


@dataclass(frozen=True)
class _ChainedException:
    """One exception of a chain, with what pickle would lose."""

    # Pickles of it, the most complete one first. The receiver takes the first that it can load.
    pickles: tuple[bytes, ...]
    text: str
    # Whether it is the `__cause__` of the one before it in the chain, as opposed to its `__context__`.
    is_cause: bool


@dataclass(frozen=True)
class ExceptionInfo:
    """An exception as plain data, which any process can unpickle."""

    rank: int
    host: str
    time: float
    summary: str
    traceback: str
    # The exception, and then what led to it.
    chain: tuple[_ChainedException, ...]

    @classmethod
    def capture(cls, error: BaseException, rank: int, ambient: BaseException | None = None) -> "ExceptionInfo":
        """`ambient` was being handled before the rank's work began, and is no part of the chain."""
        moment = time.time()
        chain: list[_ChainedException] = []
        seen = {id(ambient), id(None)}
        current, is_cause = error, False
        while id(current) not in seen and len(chain) < _LONGEST_CHAIN:
            seen.add(id(current))
            chain.append(_ChainedException(_pickles_of(current), _text_of(current), is_cause))
            is_cause = current.__cause__ is not None
            current = current.__cause__ if is_cause or current.__suppress_context__ else current.__context__  # type: ignore[assignment]
        return cls(rank, socket.gethostname(), moment, _text_of(error), _format(error), tuple(chain))

    def within(self, size: int) -> "ExceptionInfo":
        """This, or a copy with only types and texts if its pickles are larger than `size` bytes."""
        if sum(len(pickled) for entry in self.chain for pickled in entry.pickles) <= size:
            return self
        chain = tuple(_ChainedException(entry.pickles[-1:], entry.text, entry.is_cause) for entry in self.chain[:5])
        return ExceptionInfo(self.rank, self.host, self.time, self.summary, self.traceback, chain)

    @property
    def origin(self) -> str:
        return f"rank {self.rank} (host {self.host})"

    def as_remote_error(self) -> RemoteError:
        """What a rank gets that was waiting for the failed one."""
        return RemoteError(f"{self.origin} raised {shorten(self.summary, 2000)}\n{self.traceback}", self.rank)

    def rebuild(self) -> BaseException:
        """The exception as its own type, or a `RemoteError`, with the rank and the traceback attached."""
        errors = [_rebuild(entry, self.rank) for entry in self.chain]
        for later, earlier, entry in zip(errors, errors[1:], self.chain[1:], strict=False):
            # This bypasses the exception's own `__setattr__`, which raises in a frozen dataclass.
            BaseException.__setattr__(later, "__cause__" if entry.is_cause else "__context__", earlier)
        error = errors[0]
        if type(error) is RemoteError and str(error) == self.summary:
            error.args = self.as_remote_error().args
        else:
            add_note(error, f"Raised on {self.origin}:\n{self.traceback}")
        # These two are public: the manual tells users to read them.
        BaseException.__setattr__(error, "remote_rank", self.rank)
        BaseException.__setattr__(error, "remote_traceback", self.traceback)
        return error


def _text_of(error: BaseException) -> str:
    return shorten(name_error(error), _LONGEST_TEXT)


def _format(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    frames = below_launcher(report.stack)
    if isinstance(error, FabricoreError):
        # The frames in which we detected the fault would only hide the user's line.
        frames = without_our_frames(frames)
    report.stack = traceback.StackSummary.from_list(frames)
    parts = [shorten(part, _LONGEST_TEXT // 5) for part in report.format()]
    if isinstance(error, FabricoreError) and "\n" in str(error):
        parts = [part.replace(str(error), str(error).partition("\n")[0] + " [...]") for part in parts]
    return shorten("".join(parts), _LONGEST_TEXT).rstrip()


def _dump(obj: Any) -> bytes | None:
    try:
        return pack(obj).to_bytes()
    except Exception:
        return None


def _portable(value: Any) -> Any:
    """The value if it survives pickling, else its `repr`."""
    with contextlib.suppress(Exception):
        from_bytes(pack(value).to_bytes())
        return value
    if isinstance(value, BaseException):
        return _Parts(value)
    if isinstance(value, list) and value and all(isinstance(item, BaseException) for item in value):
        return [_portable(item) for item in value]
    with contextlib.suppress(Exception):
        return repr(value)
    return object.__repr__(value)


class _Parts:
    """Pickles an exception without its constructor, whose signature need not match `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        slots = [name for cls in type(error).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__"]
        fields = [*slots, *_BUILTIN_FIELDS.get(_builtin_base(type(error)).__name__, ()), *vars(error)]
        if isinstance(error, OSError):
            fields += [name for name in ("errno", "strerror", "filename") if getattr(error, name) is not None]
        values = {name: getattr(error, name) for name in fields if hasattr(error, name)}
        state = {name: _portable(value) for name, value in values.items() if value is not error}
        return _assemble, (type(error), tuple(map(_portable, error.args)), state)


# The attributes of built-in exceptions that are neither in `args` nor in `__dict__`.
_BUILTIN_FIELDS = {"SystemExit": ("code",), "ImportError": ("name", "path"), "StopIteration": ("value",)}


def _builtin_base(cls: type[BaseException]) -> type[BaseException]:
    bases: tuple[type[BaseException], ...] = cls.__mro__
    return next(filter(lambda base: getattr(builtins, base.__name__, None) is base, bases))


def _assemble(cls: type[BaseException], arguments: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    error = _builtin_base(cls).__new__(cls, *arguments)
    BaseException.__init__(error, *arguments)
    for name, value in state.items():
        object.__setattr__(error, name, value)
    return error


class _Bare:
    """Pickles only an exception's type and text."""

    def __init__(self, error: BaseException) -> None:
        self._arguments: tuple[Any, ...] = (type(error), (_text_of(error).partition(": ")[2],), {})

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, self._arguments


def _pickles_of(error: BaseException) -> tuple[bytes, ...]:
    whole = _dump(error)
    # Pickle calls the constructor with `args`, which garbles the text of many exceptions without failing.
    if whole is None or not _is_faithful(whole, error):
        whole = _dump(_Parts(error))
    return tuple(pickled for pickled in (whole, _dump(_Bare(error))) if pickled is not None)


def _is_faithful(pickled: bytes, error: BaseException) -> bool:
    try:
        copy = from_bytes(pickled)
    except Exception:
        return False
    return type(copy) is type(error) and name_error(copy) == name_error(error)


def _rebuild(entry: _ChainedException, rank: int) -> BaseException:
    for pickled in entry.pickles:
        with contextlib.suppress(Exception):
            error = from_bytes(pickled)
            if isinstance(error, BaseException):
                return error
    return RemoteError(entry.text, rank)
