"""What ranks tell each other through the store, beside their collectives."""

import io
import pickle
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch.distributed as dist

from fabricore._utils.text import name_exit
from fabricore.errors import FabricoreError, RankDiedError
from fabricore.serialization.exceptions import Failure

# How many calls a rank has entered on one channel: collectives under `EVERYONE`, pairings under the peer's rank.
Ledger = dict[int, int]
EVERYONE = -1

LARGEST_NEWS = 2**20


@dataclass(frozen=True)
class Ended:
    """A rank will make no more calls on the channels in `ledgers`, or, if `final`, on any."""

    rank: int
    host: str
    how: Literal["finished", "exiting", "left", "raised", "died"]
    ledgers: dict[str, Ledger] = field(default_factory=dict)
    final: bool = False
    exitcode: int | None = None
    failure: Failure | None = None
    # The rank whose failure it was, if this one only ended because of it. `host` is then that rank's too.
    culprit: int | None = None

    @property
    def is_failure(self) -> bool:
        return self.how in ("raised", "died")

    def for_the_news(self) -> "Ended":
        """Final, and small enough for the store."""
        return replace(self, final=True, failure=self.failure and self.failure.within(LARGEST_NEWS))

    def as_error(self) -> FabricoreError:
        """For a failure, what the ranks that are still there raise."""
        error: FabricoreError
        if self.failure is not None:
            error = self.failure.as_remote_error()
        else:
            rank = self.rank if self.culprit is None else self.culprit
            error = RankDiedError(f"rank {rank} (host {self.host}) {name_exit(self.exitcode)}.", rank, self.exitcode)
        vars(error)["_ended"] = self
        return error


def cause_of(error: BaseException | None) -> Ended | None:
    """The other rank's failure of which this error is only the echo."""
    ended = getattr(error, "_ended", None)
    return ended if isinstance(ended, Ended) else None


@dataclass(frozen=True)
class Verdict:
    """A channel is broken. The first verdict in the log is the one that every member raises."""

    channel: str
    error: FabricoreError


@dataclass(frozen=True)
class RollCall:
    """Asks every live rank for an `Answer`, in the log called `token`."""

    token: str


@dataclass(frozen=True)
class Answer:
    rank: int
    ledgers: dict[str, Ledger]
    stack: str


class Log:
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
