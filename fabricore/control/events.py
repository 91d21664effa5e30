"""What ranks tell each other through the store, beside their collectives."""

import io
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch.distributed as dist

from fabricore._utils.text import name_exit
from fabricore.errors import FabricoreError, RankDiedError, mark_secondary, reported_exit
from fabricore.serialization.exceptions import ExceptionInfo

# How many calls a rank has entered on one channel: collectives under `EVERYONE`, pairings under the peer's rank.
SequenceNumbers = dict[int, int]
EVERYONE = -1

LARGEST_EVENT = 2**20


@dataclass(frozen=True)
class RankExit:
    """A rank will make no more calls on the channels in `sequence_numbers`, or, if `final`, on any."""

    rank: int
    host: str
    how: Literal["finished", "exiting", "left", "raised", "died"]
    sequence_numbers: dict[str, SequenceNumbers] = field(default_factory=dict)
    final: bool = False
    exitcode: int | None = None
    failure: ExceptionInfo | None = None
    # The rank whose failure it was, if this one only ended because of it. `host` is then that rank's too.
    root_rank: int | None = None

    @property
    def is_failure(self) -> bool:
        return self.how in ("raised", "died")

    def for_the_event_log(self) -> "RankExit":
        """Final, and small enough for the store."""
        return replace(self, final=True, failure=self.failure and self.failure.within(LARGEST_EVENT))

    def as_error(self) -> FabricoreError:
        """For a failure, what the ranks that are still there raise."""
        error: FabricoreError
        if self.failure is not None:
            error = self.failure.as_remote_error()
        else:
            rank = self.rank if self.root_rank is None else self.root_rank
            error = RankDiedError(f"rank {rank} (host {self.host}) {name_exit(self.exitcode)}.", rank, self.exitcode)
        return mark_secondary(error, self)


def rank_exit_of(error: BaseException, known: Iterable[RankExit] = ()) -> RankExit | None:
    """The failure on another rank that `error` reports, if it reports one.

    Our own errors carry it. A user's exception that `root_cause` has rebuilt is looked up among the `known` exits.
    """
    rank_exit: RankExit | None = reported_exit(error)
    if rank_exit is None and (traceback := getattr(error, "remote_traceback", None)) is not None:
        return next((other for other in known if other.failure and other.failure.traceback == traceback), None)
    return rank_exit


def root_cause(error: BaseException) -> BaseException:
    """The other rank's own exception if `error` reports one, and otherwise `error` itself."""
    rank_exit = rank_exit_of(error)
    return error if rank_exit is None or rank_exit.failure is None else rank_exit.failure.rebuild()


@dataclass(frozen=True)
class AbortEvent:
    """A channel is broken. The first verdict in the log is the one that every member raises."""

    communicator: str
    error: FabricoreError


@dataclass(frozen=True)
class StatusRequest:
    """Asks every live rank for an `RankStatus`, in the log called `token`."""

    token: str


@dataclass(frozen=True)
class RankStatus:
    rank: int
    sequence_numbers: dict[str, SequenceNumbers]
    stack: str


class EventLog:
    """A list in the store that anyone may add to, and that all read in the same order."""

    def __init__(self, store: dist.Store, name: str) -> None:
        self._store = store
        self._entries, self._count = f"{name}/entries", f"{name}/count"
        self._count_seen = b"0"
        self._bytes_seen = 0
        store.add(self._count, 0)

    def add(self, entry: object) -> None:
        self._store.append(self._entries, pickle.dumps(entry))  # type: ignore[attr-defined]
        self._store.add(self._count, 1)

    def read(self) -> list[Any]:
        """The entries that are new since the last read."""
        count = self._store.get(self._count)
        if count == self._count_seen:
            return []
        data = self._store.get(self._entries)
        stream = io.BytesIO(data)
        stream.seek(self._bytes_seen)
        self._count_seen, self._bytes_seen = count, len(data)
        entries = []
        while stream.tell() < len(data):
            entries.append(pickle.load(stream))
        return entries
