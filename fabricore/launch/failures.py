"""Choosing, among all that went wrong in a launch, the root cause."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist

from fabricore._utils.python_compat import add_note
from fabricore._utils.text import shorten
from fabricore.control.events import RankExit, rank_exit_of
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError, SerializationError, is_secondary
from fabricore.launch.signals import Stopped
from fabricore.serialization.exceptions import ExceptionInfo

_CONNECTION_LOST = re.compile(r"gloo.*(Connection (closed|reset)|Read error|Broken pipe|pair closure)", re.I | re.S)
_MOST_NOTES = 8


@dataclass(frozen=True)
class RankFailure:
    """One rank's failure or death."""

    ended: RankExit
    time: float
    # Whether it only follows from another rank's, as a broken socket does.
    is_secondary: bool = False
    # Whether it is the group's verdict, which every rank repeats.
    is_shared: bool = False

    def as_error(self) -> BaseException:
        return self.ended.as_error() if self.ended.failure is None else self.ended.failure.rebuild()


def is_connection_error(error: BaseException) -> bool:
    """Whether plain torch.distributed failed because a peer went away."""
    if isinstance(error, dist.DistNetworkError | dist.DistBackendError):
        return True
    return type(error) is RuntimeError and _CONNECTION_LOST.search(str(error)[:2000]) is not None


def failure_of(error: BaseException, rank: int, ambient: BaseException | None) -> RankFailure:
    """Sum up the exception that ended this rank."""
    # If a `finally` block made a collective call on the way out, the first exception is why the ranks diverged.
    context = error.__context__
    if isinstance(error, DesyncError) and context not in (None, ambient) and not isinstance(context, FabricoreError):
        assert context is not None
        failure = ExceptionInfo.capture(context, rank, ambient)
        return RankFailure(RankExit(rank, failure.host, "raised", failure=failure), failure.time - 60)
    failure = ExceptionInfo.capture(error, rank, ambient)
    ended = rank_exit_of(error) or RankExit(rank, failure.host, "raised", failure=failure)
    follows = is_secondary(error) or isinstance(error, Stopped) or is_connection_error(error)
    return RankFailure(
        ended, failure.time, follows, isinstance(error, DesyncError | CollectiveTimeoutError | SerializationError)
    )


def root_error(mishaps: Sequence[RankFailure], finished: Sequence[int]) -> BaseException:
    """The earliest failure that is no echo, with the other independent ones attached."""
    first, *later = sorted(mishaps, key=lambda mishap: (mishap.is_secondary, mishap.time))
    error = first.as_error()
    if first.is_secondary and finished and is_connection_error(error):
        desync = DesyncError(
            f"rank {min(finished)} has finished, but rank {first.ended.rank} waits for it in a plain torch.distributed "
            "call. Every rank must make the same calls in the same order."
        )
        desync.__cause__ = error
        error = desync
    others = {mishap.ended.rank: mishap for mishap in reversed(later) if not (mishap.is_secondary or mishap.is_shared)}
    others.pop(first.ended.rank, None)
    attached = {rank: mishap.as_error() for rank, mishap in sorted(others.items())}
    for rank, other in list(attached.items())[:_MOST_NOTES]:
        text = getattr(other, "remote_traceback", None) or str(other)
        add_note(error, f"Also, rank {rank} failed on its own:\n{shorten(text, 2000)}")
    vars(error)["other_failures"] = attached
    if isinstance(error, SystemExit):
        # Python prints nothing for this one.
        print(f"fabricore: rank {first.ended.rank} raised {error!r}.", file=sys.stderr)
    return error
