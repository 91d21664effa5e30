"""Keeping the ranks in the same epoch of a divided loader, since shards of different epochs would overlap.

One rank may look at a batch alone, so a loop cannot begin with a collective call. Instead each rank notes in the event
log how it has left each loop. A loop in which the ranks talked to each other was begun by all. Any other counts as an
epoch only if every rank has noted the same of it.
"""

import itertools
from typing import Any

from fabricore.collectives.communicator import Communicator
from fabricore.control.catching_up import wait_for_ranks
from fabricore.control.events import COLLECTIVES, Claim
from fabricore.control.monitor import Monitor

_LONGEST_WAIT_SECONDS = 30.0  # For a rank that waits for this one in a way that cannot be seen, as for a file.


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

        def awaited() -> set[int]:
            communicator.check_usable()
            missing = set(self._missing(name)) - {communicator.global_rank}
            has_gone_on = any(f"{other}/{rank}" in monitor.claims for other in other_names for rank in missing)
            return set() if name in monitor.claims or has_gone_on else missing

        return wait_for_ranks(monitor, communicator.id, communicator.timeout, _LONGEST_WAIT_SECONDS, awaited)
