"""Choosing the root cause among all that went wrong in a launch.

When one rank fails, the ranks that wait for it fail too. Those secondary failures say nothing new, and may well reach
the caller first, so each failure is classified on its rank and the caller raises the earliest primary one.
"""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch.distributed as dist

from fabricore._utils.python_compat import add_note
from fabricore._utils.text import shorten
from fabricore.control.events import RankExit, rank_exit_of
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError, SerializationError, is_secondary
from fabricore.launch.signals import Stopped
from fabricore.serialization.exceptions import ExceptionInfo

# The attribute that marks an exception which pdb has been opened for.
WAS_DEBUGGED = "_was_debugged"

# gloo raises a plain `RuntimeError` when a peer goes away, so only the text tells.
_CONNECTION_LOST = re.compile(r"gloo.*(Connection (closed|reset)|Read error|Broken pipe|pair closure)", re.I | re.S)
# NCCL has one type for that and for a rank's own faults, such as a wrong call or a lack of memory.
_PEER_LOST = re.compile(r"ncclRemoteError|remote process exited|was aborted|Connection (closed|reset|refused)", re.I)
_MAX_SEARCHED_CHARACTERS = 2000  # gloo's message is short, and the pattern is slow on a user's very long one.
_MAX_NOTES = 8  # Other ranks' failures that are printed. All of them are in `other_failures`.
_MAX_NOTE_CHARACTERS = 2000  # Keeps the other ranks' tracebacks from burying the root cause.


class Priority(IntEnum):
    """Which failure the caller raises: one of the lowest value, and among those the earliest."""

    KNOWN_CAUSE = 0
    OWN = 1
    SECONDARY = 2


@dataclass(frozen=True)
class RankFailure:
    """One rank's failure or death."""

    rank_exit: RankExit
    # In seconds since the epoch, so that failures on different hosts can be ordered.
    time: float
    # Whether it only follows from another rank's, as a broken socket does.
    is_secondary: bool = False
    # Whether it is an error of the whole group, such as a `DesyncError`, which every rank raises alike.
    is_shared: bool = False

    @property
    def priority(self) -> Priority:
        if self.is_secondary:
            return Priority.SECONDARY
        return Priority.KNOWN_CAUSE if self.rank_exit.is_known_cause else Priority.OWN

    def as_error(self) -> BaseException:
        """The exception for the caller: the rank's own if it raised one, and otherwise a `RankDiedError`."""
        raised = self.rank_exit.failure
        return self.rank_exit.as_error() if raised is None else raised.rebuild()


def is_connection_error(error: BaseException) -> bool:
    """Whether plain torch.distributed failed because a peer went away."""
    if isinstance(error, dist.DistNetworkError):
        return True
    if isinstance(error, dist.DistBackendError):
        return _PEER_LOST.search(str(error)[:_MAX_SEARCHED_CHARACTERS]) is not None
    return type(error) is RuntimeError and _CONNECTION_LOST.search(str(error)[:_MAX_SEARCHED_CHARACTERS]) is not None


def failure_of(error: BaseException, rank: int, ambient: BaseException | None) -> RankFailure:
    """Describe the exception that ended this rank. `ambient` was being handled before the rank's work began."""
    # If a `finally` block made a collective call on the way out, the first exception is why the ranks diverged.
    context = None if error.__suppress_context__ else error.__context__
    if isinstance(error, DesyncError) and context not in (None, ambient) and not isinstance(context, FabricoreError):
        assert context is not None
        info = ExceptionInfo.capture(context, rank, ambient)
        return RankFailure(RankExit(rank, info.host, "raised", failure=info, is_known_cause=True), info.time)
    info = ExceptionInfo.capture(error, rank, ambient)
    # The failure that the user has looked at is the one to raise, whatever other ranks have reported meanwhile.
    own_exit = RankExit(rank, info.host, "raised", failure=info, is_known_cause=hasattr(error, WAS_DEBUGGED))
    return RankFailure(
        rank_exit_of(error) or own_exit,
        info.time,
        is_secondary=is_secondary(error) or isinstance(error, Stopped) or is_connection_error(error),
        is_shared=isinstance(error, DesyncError | CollectiveTimeoutError | SerializationError),
    )


def root_error(failures: Sequence[RankFailure], finished: Sequence[int]) -> BaseException:
    """The failure that comes first by `Priority`, with the independent failures of other ranks attached.

    `finished` are the ranks whose function returned. If there is nothing but a lost connection, they are its cause.
    """
    first, *later = sorted(failures, key=lambda failure: (failure.priority, failure.time))
    root_rank = first.rank_exit.rank
    error = first.as_error()
    if first.is_secondary and finished and is_connection_error(error):
        desync = DesyncError(
            f"rank {min(finished)} has finished, but rank {root_rank} waits for it in a plain torch.distributed "
            "call. Every rank must make the same calls in the same order."
        )
        desync.__cause__ = error
        error = desync
    # In reverse, so that the earliest failure of each rank is the one that stays.
    independent = {
        failure.rank_exit.rank: failure
        for failure in reversed(later)
        if not (failure.is_secondary or failure.is_shared)
    }
    independent.pop(root_rank, None)
    other_failures = {rank: failure.as_error() for rank, failure in sorted(independent.items())}
    for rank, other in list(other_failures.items())[:_MAX_NOTES]:
        text = getattr(other, "remote_traceback", None) or str(other)
        add_note(error, f"Also, rank {rank} failed on its own:\n{shorten(text, _MAX_NOTE_CHARACTERS)}")
    # This is a documented attribute. It is set past the class's own `__setattr__`, which a frozen dataclass refuses.
    BaseException.__setattr__(error, "other_failures", other_failures)
    if isinstance(error, SystemExit):
        # Python prints nothing for an uncaught `SystemExit`, so the job would end with no hint of the rank.
        print(f"fabricore: rank {root_rank} raised {error!r}.", file=sys.stderr)
    return error
