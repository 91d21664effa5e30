"""Keeping ranks in step through local work that may fail on only some of them."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from fabricore._utils.timeouts import FOREVER
from fabricore.collectives.communicator import Communicator
from fabricore.control.events import LARGEST_EVENT, RankExit
from fabricore.control.fingerprint import Call
from fabricore.serialization.exceptions import ExceptionInfo

T = TypeVar("T")

_FAILED = b"!"
_RANK_ZERO_FIRST_HINT = (
    "Every rank must enter `rank_zero_first`. Inside it the ranks take turns, so they cannot make collective calls."
)
# The communicators on which this rank is inside `first_then_rest`, where a nested block must not wait again.
_inside_first_then_rest: weakref.WeakSet[Communicator] = weakref.WeakSet()


def _first_failure(
    communicator: Communicator, call: Call, error: Exception | None, timeout: float | None = None
) -> ExceptionInfo | None:
    """A barrier that returns, on every rank, the exception of the lowest rank that passes one."""
    if error is not None and communicator.error is not None:
        # The work failed in a collective, which has told the other ranks already.
        raise error
    payloads = communicator.all_gather_inline(call, b"" if error is None else _FAILED, timeout=timeout)
    if not any(payloads):
        return None
    mine = None if error is None else ExceptionInfo.capture(error, communicator.global_rank).within(LARGEST_EVENT)
    failure: ExceptionInfo = communicator.broadcast_object(call, mine, payloads.index(_FAILED))
    return failure


def run_or_raise_on_all(communicator: Communicator, call: Call, work: Callable[[], T]) -> T:
    """Do local `work`. If it raises on any rank, that exception is raised on all, and the group stays usable."""
    try:
        result = work()
    except Exception as error:
        _first_failure(communicator, call, error)
        raise
    if (failure := _first_failure(communicator, call, None)) is not None:
        raise failure.rebuild()
    return result


@contextlib.contextmanager
def first_then_rest(communicator: Communicator, is_first: bool) -> Iterator[None]:
    """A block that the ranks with `is_first` finish before the others start it, and that all leave together.

    Such a block often downloads data, so the waits have no deadline. They still end if a rank dies, raises or makes
    another call.
    """
    if communicator in _inside_first_then_rest:
        yield
        return

    def barrier(stage: str, error: Exception | None = None) -> None:
        call = Call("rank_zero_first", stage, _RANK_ZERO_FIRST_HINT, _RANK_ZERO_FIRST_HINT)
        failure = _first_failure(communicator, call, error, FOREVER.total_seconds())
        if failure is not None and error is None:
            raise RankExit(failure.rank, failure.host, "raised", failure=failure).as_error()

    # The first barrier comes after the block on the first ranks, and before it on the others.
    if not is_first:
        barrier("")
    _inside_first_then_rest.add(communicator)
    try:
        yield
    except Exception as error:
        barrier("" if is_first else "end", error)
        raise
    finally:
        _inside_first_then_rest.discard(communicator)
    if is_first:
        barrier("")
    barrier("end")
