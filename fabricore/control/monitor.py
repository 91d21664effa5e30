"""The thread that follows the news, and answers roll calls while the rank is busy elsewhere.

All store calls of a running rank are made here, because they block without end when a link is cut.
"""

import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable

from fabricore._utils.stack import main_stack
from fabricore.control.deadlock import WaitForEdge
from fabricore.control.events import AbortEvent, EventLog, RankExit, RankStatus, SequenceNumbers, StatusRequest
from fabricore.control.store import StoreConnection
from fabricore.errors import FabricoreError

_IDLE_POLL = 0.2


class StatusReplies:
    """The answers to one roll call, as they come in."""

    def __init__(self, world_size: int) -> None:
        self.token = f"roll/{os.urandom(8).hex()}"
        self.answers: dict[int, RankStatus] = {}
        self._closes = time.monotonic() + 1.0 + 0.005 * world_size

    def is_over(self, ranks: list[int]) -> bool:
        return all(rank in self.answers for rank in ranks) or time.monotonic() > self._closes


class Monitor:
    def __init__(
        self, link: StoreConnection, rank: int | None, world_size: int, tick: Callable[[], None] | None = None
    ) -> None:
        """`rank` is `None` for a launcher, which listens but is no rank. `tick` is called at every poll."""
        self.rank = rank
        self.world_size = world_size
        self.exits: list[RankExit] = []
        self.verdicts: dict[str, FabricoreError] = {}
        self.sequence_numbers: dict[str, SequenceNumbers] = {}
        self.store_is_lost = False
        # Every rank's last long wait, as of the last `survey`.
        self.stalls: dict[int, WaitForEdge] = {}
        self._own_stall: WaitForEdge | None = None
        self._wants_survey = False
        # The store serves every rank, so the more there are, the less often each may ask.
        self.poll_interval = world_size / 2000
        self._link = link
        self._tick = tick
        self._outbox: deque[tuple[object, threading.Event]] = deque()
        self._rolls: dict[StatusReplies, EventLog | None] = {}
        self._wake = threading.Event()
        self._stopping = False
        self._news = EventLog(link.store, "news")
        self._thread = threading.Thread(target=self._run, name="fabricore-monitor", daemon=True)
        self._thread.start()

    def nudge(self) -> None:
        """Look for news now."""
        self._wake.set()

    def post(self, entry: object, patience: float = 1.0) -> None:
        """Publish, and wait until the log has been read up to the entry, or for `patience` seconds."""
        if not self.store_is_lost:
            done = threading.Event()
            self._outbox.append((entry, done))
            if self.is_this_thread():
                self._poll()
            self.nudge()
            done.wait(patience)

    def publish_stall(self, stall: WaitForEdge) -> None:
        self._own_stall = stall

    def survey(self) -> None:
        self._wants_survey = True

    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def request_status(self) -> StatusReplies:
        roll = StatusReplies(self.world_size)
        self._rolls = {**self._rolls, roll: None}
        self.post(StatusRequest(roll.token), patience=0)
        return roll

    def end_status_request(self, roll: StatusReplies) -> None:
        self._rolls = {other: log for other, log in self._rolls.items() if other is not roll}

    def stop(self) -> None:
        self._stopping = True
        self.nudge()
        if not self.is_this_thread():
            self._thread.join(1.0)

    def _run(self) -> None:
        try:
            while True:
                self._wake.wait(max(_IDLE_POLL, self.poll_interval))
                self._wake.clear()
                if self._tick is not None:
                    self._tick()
                if self._stopping and not self._outbox:
                    return
                if not self.store_is_lost:
                    self._poll()
                while self.store_is_lost and self._outbox:
                    self._outbox.popleft()[1].set()
                if self._stopping:
                    return
        finally:
            # Holding the store would keep its connection, and perhaps its server, open.
            self._rolls = {}
            del self._news, self._link, self._tick

    def _poll(self) -> None:
        posts = [self._outbox.popleft() for _ in range(len(self._outbox))]
        try:
            if not self._link.is_open():
                raise ConnectionError
            for entry, _ in posts:
                self._news.add(entry)
            stalls = self._swap_stalls()
            self._take(self._news.read())
            # A stall may have ended in an error since. Its verdict is in the news, so that is read afterwards.
            self.stalls = {rank: stall for rank, stall in stalls.items() if stall.communicator not in self.verdicts}
            rolls = self._rolls
            for roll, log in rolls.items():
                rolls[roll] = log = log or EventLog(self._link.store, roll.token)
                roll.answers.update((answer.rank, answer) for answer in log.read())
        except (RuntimeError, OSError, ValueError):
            self.store_is_lost = True
        for _, done in posts:
            done.set()

    def _swap_stalls(self) -> dict[int, WaitForEdge]:
        store, own, self._own_stall = self._link.store, self._own_stall, None
        if own is not None:
            store.set(f"stall/{self.rank}", pickle.dumps(own))  # type: ignore[arg-type]
        if not self._wants_survey:
            return {}
        self._wants_survey = False
        keys = {rank: f"stall/{rank}" for rank in range(self.world_size)}
        return {rank: pickle.loads(store.get(key)) for rank, key in keys.items() if store.check([key])}

    def _take(self, entries: list[object]) -> None:
        for entry in entries:
            if isinstance(entry, RankExit):
                self.exits.append(entry)
            elif isinstance(entry, AbortEvent):
                self.verdicts.setdefault(entry.communicator, entry.error)
            elif isinstance(entry, StatusRequest) and self.rank is not None:
                EventLog(self._link.store, entry.token).add(
                    RankStatus(self.rank, self.copy_sequence_numbers(), main_stack())
                )

    def copy_sequence_numbers(self) -> dict[str, SequenceNumbers]:
        return {communicator: ledger.copy() for communicator, ledger in self.sequence_numbers.copy().items()}
