"""Choosing, among all that went wrong in a launch, the root cause."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist

from fabricore._utils.text import shorten
from fabricore.control.events import Ended, cause_of
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError, SerializationError
from fabricore.serialization.exceptions import Failure, add_note

_CONNECTION_LOST = re.compile(r"gloo.*(Connection (closed|reset)|Read error|Broken pipe|pair closure)", re.I | re.S)
_MOST_NOTES = 8


@dataclass(frozen=True)
class Mishap:
    """One rank's failure or death."""

    ended: Ended
    time: float
    # Whether it only follows from another rank's, as a broken socket does.
    is_echo: bool = False
    # Whether it is the group's verdict, which every rank repeats.
    is_shared: bool = False

    def as_error(self) -> BaseException:
        return self.ended.as_error() if self.ended.failure is None else self.ended.failure.rebuild()


def is_connection_error(error: BaseException) -> bool:
    """Whether plain torch.distributed failed because a peer went away."""
    if isinstance(error, dist.DistNetworkError | dist.DistBackendError):
        return True
    return type(error) is RuntimeError and _CONNECTION_LOST.search(str(error)[:2000]) is not None


def mishap_of(error: BaseException, rank: int, ambient: BaseException | None) -> Mishap:
    """Sum up the exception that ended this rank."""
    # If a `finally` block made a collective call on the way out, the first exception is why the ranks diverged.
    context = error.__context__
    if isinstance(error, DesyncError) and context not in (None, ambient) and not isinstance(context, FabricoreError):
        assert context is not None
        failure = Failure.capture(context, rank, ambient)
        return Mishap(Ended(rank, failure.host, "raised", failure=failure), failure.time - 60)
    failure = Failure.capture(error, rank, ambient)
    ended = cause_of(error) or Ended(rank, failure.host, "raised", failure=failure)
    is_echo = cause_of(error) is not None or hasattr(error, "_is_echo") or is_connection_error(error)
    return Mishap(
        ended, failure.time, is_echo, isinstance(error, DesyncError | CollectiveTimeoutError | SerializationError)
    )


def root_error(mishaps: Sequence[Mishap], finished: Sequence[int]) -> BaseException:
    """The earliest failure that is no echo, with the other independent ones attached."""
    first, *later = sorted(mishaps, key=lambda mishap: (mishap.is_echo, mishap.time))
    error = first.as_error()
    if first.is_echo and finished and is_connection_error(error):
        desync = DesyncError(
            f"rank {min(finished)} has finished, but rank {first.ended.rank} waits for it in a plain torch.distributed "
            "call. Every rank must make the same calls in the same order."
        )
        desync.__cause__ = error
        error = desync
    others = {mishap.ended.rank: mishap for mishap in reversed(later) if not (mishap.is_echo or mishap.is_shared)}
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
