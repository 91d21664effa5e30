"""`ranks.map`: giving each item to whichever rank is free.

The ranks are in one long run, in which each serves a socket to the caller. A thread supervises that run, while the
caller's own deals out items whenever it is asked for a result.
"""

import contextlib
import itertools
import os
import reprlib
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Client, Connection, wait
from typing import Any, NamedTuple

from fabricore._utils.python_compat import add_note
from fabricore._utils.text import name_error
from fabricore.collectives.groups import resolve_communicator
from fabricore.errors import SerializationError, UsageError
from fabricore.serialization.exceptions import ExceptionInfo
from fabricore.serialization.pickler import from_bytes, pack

# Runs a function with its arguments on all ranks, and returns their results.
RunAll = Callable[..., list[Any]]

_ALONE = "The function of `map` runs on one rank, so it cannot make collective calls or run a sharded model. Use `run`."
# For each rank, so many results may wait behind a slow item. The ranks then wait too.
_AHEAD = 64
# Where the caller is a rank, each takes so many items between two exchanges of results.
_PER_EXCHANGE = 8


class _NoCollectives(UsageError):
    pass


class _Outcome(NamedTuple):
    result: Any = None
    failure: ExceptionInfo | None = None


def _apply(fabric: Any, function: Callable[..., Any], item: Callable[[], Any]) -> bytes:
    """On a rank. Returns a pickled `_Outcome`."""
    communicator = resolve_communicator(fabric.strategy.collective)
    # The other ranks wait for items, where nothing would notice that this one waits for them.
    is_guarded = communicator.size > 1 and communicator.error is None
    if is_guarded:
        communicator.error = _NoCollectives(_ALONE)
    try:
        return _pickled(_Outcome(function(fabric, item())), "The result")
    except Exception as error:
        cause = UsageError(_ALONE).with_traceback(error.__traceback__) if isinstance(error, _NoCollectives) else error
        return pack(_Outcome(None, ExceptionInfo.capture(cause, fabric.global_rank))).to_bytes()
    finally:
        if is_guarded and isinstance(communicator.error, _NoCollectives):
            communicator.error = None


def _pickled(value: Any, what: str) -> bytes:
    try:
        return pack(value).to_bytes()
    except Exception as error:
        raise SerializationError(f"{what} cannot be pickled ({name_error(error)}). Use plain data.") from error


def _serve(fabric: Any, function: Callable[..., Any], address: str) -> None:
    with contextlib.suppress(EOFError, ConnectionError, FileNotFoundError), Client(address, "AF_UNIX") as caller:
        caller.send_bytes(b"%d" % os.getpid())
        while data := caller.recv_bytes():
            caller.send_bytes(_apply(fabric, function, lambda: from_bytes(data)))


def _result_of(outcome: bytes | Exception, number: int, name: str) -> Any:
    """`name` is empty for an error of the items' own iterator."""
    if isinstance(outcome, bytes):
        result, failure = from_bytes(outcome)
        if failure is None:
            return result
    error = failure.rebuild() if isinstance(outcome, bytes) else outcome
    if name:
        add_note(error, f"This was item {number} of `map`: {name}")
    raise error


def map_in_place(run_all: RunAll, size: int, function: Callable[..., Any], items: Iterable[Any]) -> Iterator[Any]:
    """Every rank has the same items, and gets all results."""

    def work(fabric: Any, some: list[Any]) -> list[bytes]:
        return [_apply(fabric, function, lambda: item) for item in some[fabric.global_rank :: size]]  # noqa: B023

    unread, numbers, failure = iter(items), itertools.count(), None
    while True:
        some: list[Any] = []
        try:
            some.extend(itertools.islice(unread, 1 if size == 1 else size * _PER_EXCHANGE))
        except Exception as error:
            # It comes after the results of the items before it.
            failure = error
        by_rank = run_all(work, some) if some else []
        for place, item in enumerate(some):
            yield _result_of(by_rank[place % size][place // size], next(numbers), reprlib.repr(item))
        if failure is not None:
            raise failure
        if not some:
            return


class Dealer:
    """One call of `map` on ranks that are processes of their own. It can be paused, to let another run take place."""

    def __init__(self, run_all: RunAll, size: int, function: Callable[..., Any], items: Iterable[Any]) -> None:
        self._run_all, self._size, self._function = run_all, size, function
        self._unread: Iterator[Any] | None = iter(items)
        # By the number of each item that has been read and not yet given back.
        self._names: dict[int, str] = {}
        self._outcomes: dict[int, bytes | Exception] = {}
        self._count = 0
        self._free: list[Connection] = []
        self._busy: dict[Connection, int] = {}
        self._pids: dict[Connection, int] = {}
        self._thread: threading.Thread | None = None
        # What has ended the long run.
        self._failure: BaseException | None = None

    def results(self, take_turn: Callable[["Dealer"], None]) -> Iterator[Any]:
        """`take_turn` pauses whichever other dealer has the ranks."""
        try:
            for number in itertools.count():
                while True:
                    self._deal(take_turn)
                    if number in self._outcomes or not self._busy:
                        break
                    self._collect()
                if number in self._outcomes:
                    yield _result_of(self._outcomes.pop(number), number, self._names.pop(number))
                elif self._failure is not None:
                    raise self._failure
                else:
                    return
        except KeyboardInterrupt:
            # The terminal signals only the caller.
            for rank in self._busy:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pids[rank], signal.SIGINT)
            raise
        finally:
            self._end_run()
            self._unread, self._outcomes = None, {}

    def _deal(self, take_turn: Callable[["Dealer"], None]) -> None:
        while self._unread is not None and self._failure is None and len(self._names) < _AHEAD * self._size:
            if len(self._busy) == self._size:
                return
            number, name = self._count, ""
            try:
                # This may pause us, if the items come from another `map`.
                name = reprlib.repr(item := next(self._unread))
                data = _pickled(item, "The item")
            except StopIteration:
                self._unread = None
                return
            except Exception as error:
                self._unread, self._outcomes[number], self._names[number] = None, error, name
                return
            if self._thread is None:
                take_turn(self)
                self._begin_run()
            self._count, self._names[number] = number + 1, name
            if self._failure is None:
                self._busy[rank := self._free.pop(0)] = number
                # If the rank has died, the next read tells.
                with contextlib.suppress(ConnectionError):
                    rank.send_bytes(data)

    def _collect(self) -> None:
        ready: list[Any] = wait(list(self._busy))
        is_broken = False
        for rank in ready:
            try:
                self._outcomes[self._busy[rank]] = rank.recv_bytes()
            except (EOFError, OSError):
                is_broken = True
            else:
                del self._busy[rank]
                self._free.append(rank)
        if is_broken:
            self._end_run()
            self._failure = self._failure or UsageError("A rank has left the function of `map` without a result.")

    def _begin_run(self) -> None:
        def supervise(address: str) -> None:
            try:
                self._run_all(_serve, self._function, address)
            except BaseException as error:
                self._failure = error

        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := os.path.join(folder, "map"))
            listener.listen(self._size)
            self._thread = threading.Thread(target=supervise, args=(address,), name="fabricore-map", daemon=True)
            self._thread.start()
            while len(self._free) < self._size and self._thread.is_alive():
                if wait([listener], 0.05):
                    self._free.append(rank := Connection(listener.accept()[0].detach()))
                    with contextlib.suppress(EOFError, OSError):
                        self._pids[rank] = int(rank.recv_bytes())

    def pause(self) -> None:
        """Wait for the items that are under way, and leave the ranks free."""
        while self._busy:
            self._collect()
        self._end_run()

    def _end_run(self) -> None:
        for rank in (*self._free, *self._busy):
            rank.close()
        self._free, self._busy, self._pids = [], {}, {}
        if self._thread is not None:
            self._thread.join()
            self._thread = None
