"""Calls that a rank makes without first checking that the others make them too.

Between hosts and on accelerators, a check before each gradient bucket or FSDP unit would cost a round trip each. So
such a call is only added to a rolling fingerprint, which the communicator's next checked call compares. Ranks that
made different calls may never get that far, because they block in them. Their monitor threads then compare the calls.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist

from fabricore._utils.poll import Clock
from fabricore.control.fingerprint import CallReport, explain_mismatch, fingerprint_of
from fabricore.control.signing import Signer
from fabricore.errors import DesyncError

_STALL_SECONDS = 1.0  # A rank that has made no call for this long may be blocked. Shorter pauses are common.


class DeferredCalls:
    """One rank's calls on one communicator since the last checked one."""

    def __init__(self) -> None:
        # By sequence number. The monitor's thread copies this dict, so it is replaced and never cleared.
        self.reports: dict[int, CallReport] = {}
        self.fingerprint = b""

    def add(self, sequence_number: int, report: CallReport) -> None:
        self.reports[sequence_number] = report
        self.fingerprint = self.followed_by(report.call.fingerprint)

    def followed_by(self, fingerprint: bytes) -> bytes:
        """The fingerprint of all these calls and then one more."""
        return fingerprint_of((self.fingerprint + fingerprint).hex())

    def confirm(self) -> None:
        """A check has shown that every member made the same calls."""
        self.reports, self.fingerprint = {}, b""


def first_mismatch(histories: Mapping[int, Mapping[int, CallReport]]) -> DesyncError | None:
    """The error for the earliest sequence number at which two ranks' calls differ. `histories` go by global rank."""
    for number in sorted(set().union(*histories.values())):
        reports = {rank: history[number] for rank, history in histories.items() if number in history}
        if len({report.call.fingerprint for report in reports.values()}) > 1:
            return DesyncError(explain_mismatch(f"at collective {number}", reports))
    return None


class History(NamedTuple):
    """A rank's unconfirmed calls by sequence number, with the checked call that it waits in, if any."""

    reports: dict[int, CallReport]
    has_deferred: bool


class StallCheck:
    """Run by the monitor's thread. Compares a stalled rank's calls with those of the members before and after it.

    If any two members' calls differ, then so do those of two neighbours. So a stall costs each rank three store calls
    a second at most, whatever the size of the group.

    Args:
        communicator_id: Keeps different communicators' keys apart.
        ranks: The members' global ranks.
        rank: This member's global rank.
        sequence_number: Returns how many collectives this rank has entered.
        history: Returns this rank's calls.
        clock: The monitor's.
        signer: The monitor's.
    """

    def __init__(
        self,
        communicator_id: str,
        ranks: Sequence[int],
        rank: int,
        sequence_number: Callable[[], int],
        history: Callable[[], History],
        clock: Clock,
        signer: Signer,
    ) -> None:
        position = ranks.index(rank)
        self._prefix = f"{communicator_id}/deferred"
        self._rank = rank
        self._neighbours = {ranks[position - 1], ranks[(position + 1) % len(ranks)]} - {rank}
        self._sequence_number = sequence_number
        self._history = history
        self._clock = clock
        self._signer = signer
        self._last_number = self._published_number = -1
        self._stalled_since = self._next_look = 0.0

    def __call__(self, store: dist.Store) -> DesyncError | None:
        now, number = self._clock.monotonic(), self._sequence_number()
        if number != self._last_number:
            self._last_number, self._stalled_since, self._next_look = number, now, now + _STALL_SECONDS
        if now < self._next_look:
            return None
        self._next_look = now + max(_STALL_SECONDS / 2, (now - self._stalled_since) / 4)
        mine = self._history()
        if not mine.reports:
            return None
        if number != self._published_number:
            own_key = f"{self._prefix}/{self._rank}"
            store.set(own_key, self._signer.dumps(own_key, mine))  # type: ignore[arg-type]
            self._published_number = number
        # Two ranks that wait in checked calls find a mismatch by themselves, so only those with deferred ones look.
        keys = {rank: f"{self._prefix}/{rank}" for rank in self._neighbours if mine.has_deferred}
        found = {rank: self._signer.loads(key, store.get(key)) for rank, key in keys.items() if store.check([key])}
        theirs = {rank: history.reports for rank, history in found.items() if history is not None}
        return first_mismatch({self._rank: mine.reports, **theirs})
