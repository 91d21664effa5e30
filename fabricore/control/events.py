"""The events that ranks publish in the store, beside their collectives, and the log that holds them."""

import contextlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch.distributed as dist

from fabricore._utils.text import name_exit
from fabricore.control.fingerprint import Call
from fabricore.control.signing import Signer
from fabricore.control.store import delete_keys
from fabricore.errors import FabricoreError, RankDiedError, mark_secondary, reported_exit
from fabricore.serialization.exceptions import ExceptionInfo

# How many calls a rank has entered on one communicator. Collectives are counted under `COLLECTIVES`, and
# point-to-point calls under the global rank of the peer, or in the backend under a tuple that also has the tag.
# Comparing them tells whether a rank has reached a call.
SequenceNumbers = dict[Hashable, int]
COLLECTIVES = -1
# A rank's latest plain torch.distributed collectives, by the name of the group and their number in it.
PlainCalls = dict[tuple[str, int], Call]

LARGEST_EVENT = 2**20  # Bytes of a pickled exception. Every rank downloads each event, and the store has a limit.

# Begins each entry of a log, so that the next one is found whatever a stranger has appended. It is random, so that no
# entry holds it.
_MARK = bytes.fromhex("f3a1c07e5b9d24e8861fd04a73bc59e2")
_LENGTH_BYTES = 4  # The store takes values of a few MiB at most.
_PAGE_BYTES = 2**16  # About a hundred events. A read downloads no more of the old ones than this.


@dataclass(frozen=True)
class RankExit:
    """A rank will make no more calls on the communicators in `sequence_numbers` or, if `final`, on any.

    `how` is one of:

    - `"finished"`: the launched function has returned.
    - `"exiting"`: the interpreter is exiting, and only the launcher will learn with which code.
    - `"left"`: the rank has torn the group down, and may set up another.
    - `"raised"`: an exception, which is in `failure`, has ended the rank.
    - `"died"`: the process is gone, and another one publishes this for it.
    """

    rank: int
    host: str
    how: Literal["finished", "exiting", "left", "raised", "died"]
    # By the communicator's id. A rank that had entered a call before it ended is not blamed for that call.
    sequence_numbers: dict[str, SequenceNumbers] = field(default_factory=dict)
    final: bool = False
    exitcode: int | None = None
    failure: ExceptionInfo | None = None
    # Set if this is a secondary failure: the rank that failed first. The fields above then describe that rank's end.
    root_rank: int | None = None
    plain_calls: PlainCalls = field(default_factory=dict)
    # For a lasting rank that has only left a run: the number of that run. The event counts in no other.
    run: int | None = None
    # Whether `failure` is the root cause even if other ranks report theirs earlier.
    is_known_cause: bool = False

    @property
    def is_failure(self) -> bool:
        return self.how in ("raised", "died")

    def for_the_event_log(self, size: int = LARGEST_EVENT) -> "RankExit":
        """A copy that is final, and small enough for the store."""
        return replace(self, final=True, failure=self.failure and self.failure.within(size))

    def as_error(self) -> FabricoreError:
        """What the surviving ranks raise for this failure."""
        if self.failure is not None:
            return mark_secondary(self.failure.as_remote_error(), self)
        rank = self.rank if self.root_rank is None else self.root_rank
        text = f"rank {rank} (host {self.host}) {name_exit(self.exitcode)}."
        return mark_secondary(RankDiedError(text, rank, self.exitcode), self)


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
    """A communicator can no longer be used. Its members all raise the error of the first such event in the log."""

    communicator_id: str
    error: FabricoreError


@dataclass(frozen=True)
class Claim:
    """Settles a question without a collective, such as which rank shows a warning. A key's first claim holds."""

    key: str
    value: Any


@dataclass(frozen=True)
class SigtermHandled:
    """All ranks now call `should_stop`, so SIGTERM asks them to finish and is not to end them or their caller."""


@dataclass(frozen=True)
class StopRequested:
    """A rank has had a signal that `should_stop` answers. If the ranks are started again, the new ones are told."""


@dataclass(frozen=True)
class Pause:
    """A debugger is open, so no deadline draws nearer. It counts until its `holder` ends it, or fails to repeat it."""

    holder: str
    is_paused: bool


@dataclass(frozen=True)
class StatusRequest:
    """Asks every live rank to add its `RankStatus` to the log called `reply_to`."""

    reply_to: str


@dataclass(frozen=True)
class RankStatus:
    """How far a rank has come on each communicator, and where its main thread is."""

    rank: int
    sequence_numbers: dict[str, SequenceNumbers]
    stack: str
    # What this rank's connections have carried, by the id of each communicator that has any.
    bytes_moved: dict[str, int] = field(default_factory=dict)


class EventLog:
    """A list in the store that any process may append to, and that all read in the same order.

    The entries are concatenated, each signed, and behind a mark and its length. A counter lets a reader see that
    nothing is new without downloading them.

    The store can only send a whole value, so a log that `is_paged` goes on under a new key when one is full. An entry
    counts only if it starts within `_PAGE_BYTES`, and a writer that finds its own beyond that repeats it on the next
    page. So all readers see one order, and a writer that dies leaves no gap for them to wait at.

    Attributes:
        foreign_entries: How many entries have been left out, because they were not signed with this secret.
    """

    def __init__(self, store: dist.Store, name: str, signer: Signer | None = None, is_paged: bool = True) -> None:
        self.foreign_entries = 0
        self._store = store
        self._signer = signer or Signer()
        self._entries_key, self._count_key = f"{name}/entries", f"{name}/count"
        self._count_seen = 0
        self._is_paged = is_paged
        # Where the next read begins.
        self._page = self._bytes_seen = 0

    def add(self, entry: object) -> None:
        data = self._encode(entry)
        frame = _MARK + len(data).to_bytes(_LENGTH_BYTES, "little") + data
        page = self._page
        while True:
            key = self._key_of(page)
            if not self._is_paged or not self._store.check([self._key_of(page + 1)]):
                self._store.append(key, frame)  # type: ignore[attr-defined]
                if not self._is_paged or self._store.get(key).rfind(frame) < _PAGE_BYTES:
                    break
            page += 1
        self._store.add(self._count_key, 1)

    def read(self) -> list[Any]:
        """The entries that are new since the last read."""
        # Adding nothing takes one round trip where `get` takes two, and does not block on a key that is missing.
        count = self._store.add(self._count_key, 0)
        if count == self._count_seen:
            return []
        self._count_seen, entries = count, []
        while True:
            if not self._is_page_full:
                entries += self._read_page()
            if not self._is_page_full or not self._store.check([self._key_of(self._page + 1)]):
                return entries
            self._page, self._bytes_seen = self._page + 1, 0

    def clear(self) -> None:
        """Delete a log that has one page, and that nobody is using."""
        delete_keys(self._store, self._entries_key, self._count_key)

    @property
    def _is_page_full(self) -> bool:
        return self._is_paged and self._bytes_seen >= _PAGE_BYTES

    def _key_of(self, page: int) -> str:
        return f"{self._entries_key}/{page}" if page else self._entries_key

    def _read_page(self) -> list[Any]:
        stray, *frames = self._store.get(self._key_of(self._page))[self._bytes_seen :].split(_MARK)
        self._bytes_seen += len(stray)
        entries = []
        for frame in frames:
            if self._is_page_full:
                break
            self._bytes_seen += len(_MARK) + len(frame)
            end = _LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES], "little")
            entries += self._decode(frame[_LENGTH_BYTES:end])
            stray = stray or frame[end:]
        if stray:
            self._signer.report_forgery()
        return entries

    def _encode(self, entry: Any) -> bytes:
        return self._signer.dumps(self._entries_key, entry)

    def _decode(self, data: bytes) -> list[Any]:
        """The entry, or none."""
        self.foreign_entries += not self._signer.is_genuine(self._entries_key, data)
        entry = None
        # An event may hold an exception that cannot be rebuilt here, and those after it must still be read.
        with contextlib.suppress(Exception):
            entry = self._signer.loads(self._entries_key, data)
        return [] if entry is None else [entry]
