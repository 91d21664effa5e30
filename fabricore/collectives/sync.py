"""Keeping ranks together through work that may end, or fail, on only some of them."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from fabricore._utils.timeouts import FOREVER
from fabricore.collectives import Collective, objects
from fabricore.collectives.collective import channel_of
from fabricore.collectives.communicator import Communicator
from fabricore.control.events import LARGEST_EVENT, RankExit
from fabricore.control.fingerprint import Call, describe
from fabricore.data.loader import now, open_loops
from fabricore.serialization.exceptions import ExceptionInfo

T = TypeVar("T")

_LOCKSTEP = describe(
    "lockstep", order_hint="Every rank must go through the same `lockstep` loop, and leave it together."
)
_IN_TURN = (
    "Every rank must enter `rank_zero_first`. Inside it the ranks take turns, so they cannot make collective calls."
)
_END: object = object()
_taking_turns: weakref.WeakSet[Communicator] = weakref.WeakSet()


def lockstep(collective: Collective, items: Iterator[T]) -> Iterator[T]:
    communicator = channel_of(collective)
    while True:
        asked = now()
        item = next(items, _END)
        if not all(communicator.run(_LOCKSTEP, Communicator.agree, b"" if item is _END else b"+")):
            break
        yield item  # type: ignore[misc]
    # Otherwise a checkpoint would find the ranks with more data still in this epoch.
    for loop in open_loops():
        if loop.time > asked:
            loop.end_epoch()


def _first_failure(
    communicator: Communicator, call: Call, error: Exception | None, timeout: float | None = None
) -> ExceptionInfo | None:
    """That of the lowest rank that has one, on every rank."""
    if error is not None and communicator.fault is not None:
        raise error
    notes = communicator.run(call, Communicator.agree, b"" if error is None else b"!", timeout=timeout)
    if not any(notes):
        return None
    mine = None if error is None else ExceptionInfo.capture(error, communicator.rank).within(LARGEST_EVENT)
    failure: ExceptionInfo = objects.broadcast(communicator, call, mine, notes.index(b"!"))
    return failure


def run_or_raise_on_all(collective: Collective, call: Call, work: Callable[[], T]) -> T:
    """Do local `work`. If it raises on any rank, that exception is raised on all, and the group stays usable."""
    communicator = channel_of(collective)
    try:
        result = work()
    except Exception as error:
        _first_failure(communicator, call, error)
        raise
    if (failure := _first_failure(communicator, call, None)) is not None:
        raise failure.rebuild()
    return result


@contextlib.contextmanager
def first_then_rest(collective: Collective, is_first: bool) -> Iterator[None]:
    """The waits have no deadline, but end if a rank dies, raises or makes another call."""
    communicator = channel_of(collective)
    if communicator in _taking_turns:
        yield
        return

    def meet(stage: str, error: Exception | None = None) -> None:
        call = describe("rank_zero_first", stage, _IN_TURN, _IN_TURN)
        failure = _first_failure(communicator, call, error, FOREVER.total_seconds())
        if failure is not None and error is None:
            raise RankExit(failure.rank, failure.host, "raised", failure=failure).as_error()

    if not is_first:
        meet("")
    _taking_turns.add(communicator)
    try:
        yield
    except Exception as error:
        meet("" if is_first else "end", error)
        raise
    finally:
        _taking_turns.discard(communicator)
    if is_first:
        meet("")
    meet("end")
