"""Keeping the ranks in the same epoch of a divided loader, since shards of different epochs would overlap.

One rank may look at a batch alone, so a loop cannot begin with a collective call. Instead each rank notes in the event
log how it has left each loop. A loop in which the ranks talked to each other was begun by all. Any other counts as an
epoch only if every rank has noted the same of it.
"""

import itertools
from typing import Any

from fabricore._utils.poll import poll
from fabricore.collectives.communicator import Communicator
from fabricore.control.events import COLLECTIVES, Claim
from fabricore.control.monitor import Monitor, StatusReplies

_FIRST_POLL_SECONDS = 0.001  # Ranks that run the same code arrive within milliseconds of each other.
_LONGEST_POLL_SECONDS = 0.05  # Keeps a long wait from loading the store.
_STATUS_EVERY_SECONDS = 0.3  # Every rank answers a status request, so they are made only when some rank is late.
_LONGEST_WAIT_SECONDS = 30.0  # For a rank that waits for this one in a way that cannot be seen, as for a file.
_SHARE_OF_TIMEOUT = 0.25  # The wait must end well before the ranks that wait for this one give up.


class EpochAgreement:
    """For one loader, whose `key` is the same on all ranks. A loop is named by its epoch and its first `clock`."""

    def __init__(self, communicator: Communicator, monitor: Monitor, key: str) -> None:
        self._communicator, self._monitor, self._key = communicator, monitor, key

    def clock(self) -> int:
        """The collective calls that this rank has made on the world."""
        return self._communicator.sequence_numbers[COLLECTIVES]

    def calls(self) -> int:
        """Its calls of any kind, on any group."""
        return sum(map(sum, map(dict.values, list(self._monitor.sequence_numbers.values()))))

    def _name(self, epoch: int, clock: int, is_finished: bool) -> str:
        return f"{self._key}/{epoch}/{clock}/{'finished' if is_finished else 'cut'}"

    def leave(self, epoch: int, clock: int, is_finished: bool) -> None:
        """This does not wait."""
        # The garbage collector may end a loop on any thread.
        if not (self._communicator.is_closed or self._monitor.is_this_thread()):
            rank = self._communicator.global_rank
            self._monitor.post(Claim(f"{self._name(epoch, clock, is_finished)}/{rank}", rank), patience=0)

    def was_common(self, epoch: int, clock: int, is_finished: bool) -> bool:
        """Whether all ranks have left this loop in this way.

        A rank that gives up waiting claims the answer. That holds unless all notes come before it in the log, so all
        ranks that ask get the same one.
        """
        name, claims = self._name(epoch, clock, is_finished), self._monitor.claims
        if self._communicator.is_closed:
            return True
        has_timed_out = not self._wait(name, epoch, clock)
        if self._missing(name):
            # A rank that has finished a loop is ahead of slower ones far more often than it is alone.
            self._monitor.post(Claim(name, has_timed_out and is_finished))
        elif name not in claims:
            return True
        earlier = set(itertools.takewhile(name.__ne__, list(claims)))
        return bool(claims.get(name, True)) or all(f"{name}/{rank}" in earlier for rank in self._communicator.ranks)

    def claim(self, name: str, value: Any) -> Any:
        """The value of the first rank to claim `name`."""
        key = f"{self._key}/{name}"
        if key not in self._monitor.claims and not self._communicator.is_closed:
            self._monitor.post(Claim(key, value))
        return self._monitor.claims.get(key, value)

    def _missing(self, name: str) -> list[int]:
        return [rank for rank in self._communicator.ranks if f"{name}/{rank}" not in self._monitor.claims]

    def _wait(self, name: str, epoch: int, clock: int) -> bool:
        """Until all ranks have noted `name`, or one has gone on without. Returns false after a timeout."""
        monitor, communicator = self._monitor, self._communicator
        other_names = {self._name(epoch, at, how) for at in (clock, self.clock()) for how in (False, True)} - {name}
        replies: StatusReplies | None = None
        seconds = min(_LONGEST_WAIT_SECONDS, communicator.timeout * _SHARE_OF_TIMEOUT)
        next_request = _STATUS_EVERY_SECONDS
        try:
            for waited in poll(_FIRST_POLL_SECONDS, max_interval=_LONGEST_POLL_SECONDS, timeout=seconds):
                communicator.check_usable()
                missing = set(self._missing(name)) - {communicator.global_rank}
                has_gone_on = any(f"{other}/{rank}" in monitor.claims for other in other_names for rank in missing)
                has_left = any(
                    each.rank in missing and communicator.id in each.sequence_numbers for each in monitor.exits
                )
                if not missing or name in monitor.claims or has_gone_on or has_left or monitor.store_is_lost:
                    return True
                if replies is not None and any(self._is_ahead(replies, rank) for rank in missing):
                    return True
                if waited > next_request:
                    next_request += _STATUS_EVERY_SECONDS
                    if replies is not None:
                        monitor.end_status_request(replies)
                    replies = monitor.request_status()
                monitor.nudge()
            return False
        finally:
            if replies is not None:
                monitor.end_status_request(replies)

    def _is_ahead(self, replies: StatusReplies, rank: int) -> bool:
        """Whether that rank has entered a collective call that this one has not."""
        theirs = replies.by_rank[rank].sequence_numbers if rank in replies.by_rank else {}
        mine = self._monitor.copy_sequence_numbers()
        return any(theirs[key][COLLECTIVES] > mine[key][COLLECTIVES] for key in theirs.keys() & mine.keys())
