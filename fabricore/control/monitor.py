"""The thread that follows the event log, and answers status requests while the rank is busy elsewhere.

Once a group is set up, all calls to the store are made on this thread, because they block without end when a link is
cut. Other threads read the monitor's attributes, which it only appends to or replaces, so they need no lock.
"""

import contextlib
import logging
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

import torch.distributed as dist

from fabricore._utils.poll import Clock, running_clock
from fabricore._utils.stack import main_stack
from fabricore.control.deadlock import HelperThread, WaitForEdge
from fabricore.control.events import (
    AbortEvent,
    Claim,
    EventLog,
    Pause,
    RankExit,
    RankStatus,
    SequenceNumbers,
    SigtermHandled,
    StatusRequest,
    StopRequested,
)
from fabricore.control.store import StoreConnection, delete_keys
from fabricore.control.traffic import Traffic
from fabricore.errors import FabricoreError

_IDLE_POLL_SECONDS = 0.2  # How often the log is read, unless a wait that has just begun asks for more.
_REPLY_POLL_SECONDS = 0.04  # The same while this rank waits for replies to a status request.
_STORE_POLLS_PER_SECOND = 2000  # Over all ranks. One server answers them all, so each of many ranks asks less often.
_REPLY_SECONDS = 1.0  # How long ranks get to answer a status request. It covers several idle polls.
_REPLY_SECONDS_PER_RANK = 0.005  # Added to that, since the store takes the replies one at a time.
_STOP_SECONDS = 1.0  # How long `stop` waits for a thread that may be blocked in a call to the store.
_PAUSE_SECONDS = 30.0  # How long a `Pause` counts. Its holder may be lost with its host, and never end it.
_REPEAT_PAUSE_SECONDS = 10.0  # Leaves room for a store that is slow.


@contextlib.contextmanager
def _surviving() -> Iterator[None]:
    """A diagnostic that fails must not cost the job its monitor. If the store is lost, reading the log finds that."""
    try:
        yield
    except Exception:
        logging.getLogger("fabricore").debug("A step of the monitor has failed.", exc_info=True)


class _Wakeup:
    """Wakes one waiting thread. An interrupt can leave a `threading.Event` locked for good, but not a `SimpleQueue`."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        self._queue.put(None)

    def wait(self, seconds: float) -> None:
        """Return once `set` has been called since the last wait, or after `seconds`."""
        with contextlib.suppress(Empty):
            self._queue.get(timeout=seconds)
            while True:
                self._queue.get_nowait()


class StatusReplies:
    """The replies to one `StatusRequest`, by global rank, as they come in."""

    def __init__(self, world_size: int, clock: Clock) -> None:
        self.log_name = f"status/{os.urandom(8).hex()}"
        self.by_rank: dict[int, RankStatus] = {}
        self._clock = clock
        self._deadline = clock.monotonic() + _REPLY_SECONDS + _REPLY_SECONDS_PER_RANK * world_size

    def is_over(self, ranks: list[int]) -> bool:
        """Whether all of `ranks` have replied, or have had the time to."""
        return all(rank in self.by_rank for rank in ranks) or self._clock.monotonic() > self._deadline


class Monitor:
    """One process's view of the event log. Its thread starts at once.

    Args:
        connection: The store.
        rank: The global rank, or `None` in a launcher, which follows events but answers no status request.
        world_size: The number of ranks that use the store.
        on_poll: Called on the monitor's thread before each poll.
        clock: The time by which this process's waits are measured.
    """

    def __init__(
        self,
        connection: StoreConnection,
        rank: int | None,
        world_size: int,
        on_poll: Callable[[], None] | None = None,
        clock: Clock = running_clock,
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self.clock = clock
        self.signer = connection.signer
        self.poll_interval = world_size / _STORE_POLLS_PER_SECOND
        # The number of the run that this process is in, if it is a lasting rank.
        self.run: int | None = None
        self._exits: list[RankExit] = []
        # The error of each aborted communicator, by its id.
        self.aborts: dict[str, FabricoreError] = {}
        # The live counters of this rank's communicators, by id. Each communicator adds its own.
        self.sequence_numbers: dict[str, SequenceNumbers] = {}
        # Each rank's latest edge, by global rank. It is filled only by the poll that follows `request_edges`.
        self.edges: dict[int, WaitForEdge] = {}
        # By communicator id: run at each poll, and return an error to abort that communicator with.
        self.stall_checks: dict[str, Callable[[dist.Store], FabricoreError | None]] = {}
        # By communicator id, for those that use the network.
        self.traffic: dict[str, Traffic] = {}
        # The value of each key's first `Claim`.
        self.claims: dict[str, Any] = {}
        # What this rank last published with `publish_edge`. It holds while the rank's sequence numbers are the same.
        self.last_edge: WaitForEdge | None = None
        self.is_sigterm_handled = self.is_stop_requested = False
        self.store_is_lost = False
        self._connection = connection
        self._on_poll = on_poll
        self._events = EventLog(connection.store, "events", self.signer)
        self._outbox: deque[tuple[object, _Wakeup]] = deque()
        self._status_requests: dict[StatusReplies, EventLog | None] = {}
        self._edge_to_publish: WaitForEdge | None = None
        self._has_edge_key = self._wants_edges = False
        # The seconds of the pauses so far, and the start and end of the latest one.
        self._paused = (0.0, 0.0, 0.0)
        self._pause_ends: dict[str, float] = {}
        self._pause_holder = os.urandom(8).hex()
        self._repeat_pause_at = math.inf
        # The ids of the communicators that this rank has left, and the keys of theirs that are yet to be deleted.
        self._left: set[str] = set()
        self._old_keys: deque[tuple[dist.Store, str]] = deque()
        self._wake = _Wakeup()
        self._stopping = False
        self._thread = HelperThread(target=self._run, name="fabricore-monitor", daemon=True)
        self._thread.start()

    @property
    def exits(self) -> list[RankExit]:
        """Every `RankExit` so far, in the order of the log, apart from those of other runs."""
        return [event for event in self._exits[:] if event.run is None or event.run == self.run]

    def deadline_time(self) -> float:
        """The time by which deadlines are measured. It stands still while any rank is in a debugger."""
        now, (earlier, start, end) = self.clock.monotonic(), self._paused
        return now - earlier - max(0.0, min(now, end) - start)

    def pause(self, is_paused: bool) -> None:
        """Stop the deadlines of all ranks, or let them go on."""
        self._repeat_pause_at = self.clock.monotonic() + _REPEAT_PAUSE_SECONDS if is_paused else math.inf
        self.post(Pause(self._pause_holder, is_paused))

    def nudge(self) -> None:
        """Make the thread poll now."""
        self._wake.set()

    def post(self, entry: object, patience: float = 1.0) -> None:
        """Publish an event, and wait for at most `patience` seconds until the log has been read up to it."""
        if not self.store_is_lost:
            done = _Wakeup()
            self._outbox.append((entry, done))
            if self.is_this_thread():
                self._poll()
            self.nudge()
            done.wait(patience)

    def forget(self, communicator_id: str, keys: Iterable[tuple[dist.Store, str]]) -> None:
        """This rank is leaving a communicator. The next poll deletes its `keys`, so that groups can come and go."""
        self._left.add(communicator_id)
        self._old_keys.extend(keys)
        self.traffic.pop(communicator_id, None)

    def publish(self, event: object) -> None:
        """`post` for a stall check, which runs inside a poll."""
        self._events.add(event)

    def publish_edge(self, edge: WaitForEdge) -> None:
        """Make the next poll tell the other ranks what this one is blocked on."""
        self._edge_to_publish = self.last_edge = edge

    def request_edges(self) -> None:
        """Make the next poll fill `edges`."""
        self._wants_edges = True

    def request_status(self) -> StatusReplies:
        """Ask every rank where it is. The replies are collected until `end_status_request`."""
        replies = StatusReplies(self.world_size, self.clock)
        # The dict is replaced, because the monitor's thread may be iterating over it.
        self._status_requests = {**self._status_requests, replies: None}
        self.post(StatusRequest(replies.log_name), patience=0)
        return replies

    def end_status_request(self, replies: StatusReplies) -> None:
        self._status_requests = {other: log for other, log in self._status_requests.items() if other is not replies}

    def copy_sequence_numbers(self) -> dict[str, SequenceNumbers]:
        """A snapshot, which is safe to take while another thread makes calls."""
        return {key: numbers.copy() for key, numbers in self.sequence_numbers.copy().items()}

    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def stop(self) -> None:
        """Publish what is still queued, and end the thread."""
        self._stopping = True
        self.nudge()
        if not self.is_this_thread():
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        try:
            while True:
                interval = _REPLY_POLL_SECONDS if self._status_requests else _IDLE_POLL_SECONDS
                self._wake.wait(max(interval, self.poll_interval))
                if self._on_poll is not None:
                    with _surviving():
                        self._on_poll()
                if self._stopping and not self._outbox:
                    return
                if not self.store_is_lost:
                    self._poll()
                while self.store_is_lost and self._outbox:
                    self._outbox.popleft()[1].set()
                if self._stopping:
                    return
        finally:
            # A reference to the store would keep its connection, and perhaps its server, open.
            self._status_requests = {}
            self.stall_checks.clear()
            self._old_keys.clear()
            del self._events, self._connection, self._on_poll

    def _poll(self) -> None:
        posts = [self._outbox.popleft() for _ in range(len(self._outbox))]
        try:
            if not self._connection.is_open():
                raise ConnectionError
            if self.clock.monotonic() >= self._repeat_pause_at:
                self._repeat_pause_at += _REPEAT_PAUSE_SECONDS
                self._events.add(Pause(self._pause_holder, True))
            for entry, _ in posts:
                with _surviving():
                    self._events.add(entry)
            while self._old_keys:
                delete_keys(*self._old_keys.popleft())
            for communicator_id, check in self.stall_checks.copy().items():
                with _surviving():
                    if communicator_id not in self.aborts and (error := check(self._connection.store)) is not None:
                        self._events.add(AbortEvent(communicator_id, error))
            # The events are read after the edges. A wait that has ended in an error since it published its edge has
            # then left an abort event, and its edge is dropped.
            edges = {}
            with _surviving():
                edges = self._exchange_edges()
            for event in self._events.read():
                with _surviving():
                    self._handle(event)
            self.edges = {rank: edge for rank, edge in edges.items() if edge.communicator_id not in self.aborts}
            requests = self._status_requests
            for replies, log in requests.items():
                requests[replies] = log = log or self._reply_log(replies.log_name)
                replies.by_rank.update((status.rank, status) for status in log.read())
        except (RuntimeError, OSError, ValueError):
            self.store_is_lost = True
        for _, done in posts:
            done.set()

    def _reply_log(self, name: str) -> EventLog:
        """All ranks write to it at once, and would chase each other from page to page."""
        return EventLog(self._connection.store, name, self.signer, is_paged=False)

    def _exchange_edges(self) -> dict[int, WaitForEdge]:
        store = self._connection.store
        own, self._edge_to_publish = self._edge_to_publish, None
        if own is not None or (self.rank is not None and not self._has_edge_key):
            self._has_edge_key = True
            key = f"edge/{self.rank}"
            store.set(key, self.signer.dumps(key, own))  # type: ignore[arg-type]
        if not self._wants_edges:
            return {}
        self._wants_edges = False
        keys = {rank: f"edge/{rank}" for rank in range(self.world_size)}
        # Every monitor sets its key when it starts, so this usually takes two calls however many ranks there are.
        if not store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if store.check([key])}
        values = zip(keys, store.multi_get(list(keys.values())), strict=True)
        return {rank: edge for rank, value in values if (edge := self.signer.loads(keys[rank], value)) is not None}

    def _is_obsolete(self, event: RankExit) -> bool:
        """Whether it says only that a rank has left groups which this one has left too."""
        ids = event.sequence_numbers.keys()
        return event.how == "left" and not event.final and bool(ids) and ids <= self._left

    def _handle(self, event: object) -> None:
        if isinstance(event, RankExit):
            if event.run is not None:
                # No rank is more than one run behind another, so older events would only pile up.
                self._exits = [other for other in self._exits if other.run is None or other.run >= event.run - 1]
            if event.how == "left":
                self._exits = [other for other in [*self._exits, event] if not self._is_obsolete(other)]
            else:
                self._exits.append(event)
        elif isinstance(event, AbortEvent):
            self.aborts.setdefault(event.communicator_id, event.error)
        elif isinstance(event, Claim):
            self.claims.setdefault(event.key, event.value)
        elif isinstance(event, SigtermHandled):
            self.is_sigterm_handled = True
        elif isinstance(event, StopRequested):
            self.is_stop_requested = True
        elif isinstance(event, Pause):
            now, (earlier, start, end) = self.clock.monotonic(), self._paused
            self._pause_ends[event.holder] = now + _PAUSE_SECONDS * event.is_paused
            self._paused = earlier + max(0.0, min(now, end) - start), now, max(self._pause_ends.values())
        elif isinstance(event, StatusRequest) and self.rank is not None:
            # A rank that gave no reply would be taken for dead, so it replies with whatever it can find out.
            status = RankStatus(self.rank, self.copy_sequence_numbers(), "")
            with _surviving():
                status = replace(status, stack=main_stack())
            with _surviving():
                status.bytes_moved.update((key, traffic.bytes_moved()) for key, traffic in self.traffic.copy().items())
            self._reply_log(event.reply_to).add(status)
