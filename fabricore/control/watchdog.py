"""Deciding, while a rank waits, whether the others can still come, and whom to blame if not."""

import logging
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from fabricore._utils.stack import call_site
from fabricore._utils.text import name_ranks
from fabricore.control.deadlock import WaitForEdge, cycle_through, is_only_caller
from fabricore.control.events import EVERYONE, AbortEvent, RankExit, SequenceNumbers
from fabricore.control.fingerprint import Call, Report, explain_disagreement
from fabricore.control.monitor import Monitor, StatusReplies
from fabricore.control.peers import Process
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError, copy_error
from fabricore.transport.base import SLICE

log = logging.getLogger("fabricore")

NOTICE_AFTER = 60.0
# Time for better news to arrive: a launcher knows a dead rank's exit code, and whether an exiting one failed.
_PATIENCE = {"died": SLICE / 2, "exiting": 0.7, "vanished": 0.4}
_LOOK_AT_PROCESSES_EVERY = 0.2
_STALL_AFTER, _LONGEST_PROBE = 0.2, 10.0
_MOST_STACKS = 8
_RING_HINT = (
    "Ranks that share groups must use them in the same order. A `send` lasts until it is received: "
    "to send and receive at once, use `exchange`."
)


@dataclass(frozen=True)
class PendingOp:
    """What a rank is waiting for. All ranks here are global."""

    communicator: str
    rank: int
    processes: Mapping[int, Process]
    call: Call
    ledger: SequenceNumbers
    timeout: float
    # The peers of a point-to-point call. `None` in a collective.
    partners: Sequence[int] | None
    # Whether one of the partners is enough.
    any_partner: bool
    absent: Callable[[], list[int] | None]

    @property
    def awaited(self) -> list[int]:
        return [rank for rank in self.partners or self.processes if rank != self.rank]

    def need_of(self, rank: int) -> tuple[int, int]:
        """The entry of that rank's ledger, and the count that it has once the rank is here."""
        if self.partners is None:
            return EVERYONE, self.ledger[EVERYONE]
        return self.rank, self.ledger.get(rank, 0) + self.any_partner

    def has_arrived(self, rank: int, theirs: SequenceNumbers) -> bool:
        entry, count = self.need_of(rank)
        return theirs.get(entry, 0) >= count

    def __str__(self) -> str:
        number = f" (collective {self.ledger[EVERYONE]})" if self.partners is None else ""
        return f"{self.call}{number} at {call_site()}"


class Watchdog:
    """One long wait. Transports call `check` between slices of it."""

    def __init__(self, monitor: Monitor, situation: PendingOp) -> None:
        self._monitor = monitor
        self._situation = situation
        self._began = self._last_look = time.monotonic() - SLICE
        self._deadline = self._began + situation.timeout
        self._notice_at = self._began + NOTICE_AFTER
        self._roll: StatusReplies | None = None
        self._extended = False
        self._stall: WaitForEdge | None = None
        # A wait with a short deadline is a probe, after which the rank may go on. It holds nobody for long.
        self._survey_at = self._began + _STALL_AFTER if situation.timeout > _LONGEST_PROBE else float("inf")
        self._nudge_at = 0.0
        self._first_seen: dict[tuple[int, str], float] = {}
        self._vanished: list[int] = []

    def check(self) -> None:
        self._check_news()
        now = time.monotonic()
        self._check_for_deadlock(now)
        if self._roll is None:
            if now >= min(self._deadline, self._notice_at):
                self._roll = self._monitor.request_status()
        elif self._roll.is_over(self._situation.awaited):
            roll, self._roll = self._roll, None
            self._monitor.end_status_request(roll)
            if now >= self._deadline:
                self._time_out(roll)
            else:
                self._give_notice(roll)

    def explain(self, symptom: Exception | None) -> NoReturn:
        situation = self._situation
        roll = self._monitor.request_status()
        at_least_until = time.monotonic() + 1.0
        try:
            while not roll.is_over(situation.awaited) or time.monotonic() < at_least_until:
                self._check_news()
                time.sleep(SLICE / 4)
        finally:
            self._monitor.end_status_request(roll)
        departed = {ended.rank for ended in self._monitor.exits if situation.communicator in ended.sequence_numbers}
        silent = [rank for rank in self._silent(roll) if rank not in departed]
        if silent and situation.rank in roll.answers:
            self._conclude(self._death_of(silent[0]).as_error())
        self._conclude(FabricoreError(f"rank {situation.rank} lost its connection in {situation}: {symptom}"))

    def _check_news(self) -> None:
        situation, monitor = self._situation, self._monitor
        if (now := time.monotonic()) >= self._nudge_at:
            self._nudge_at = now + monitor.poll_interval
            monitor.nudge()
        if situation.communicator in monitor.verdicts:
            raise copy_error(monitor.verdicts[situation.communicator])
        ends = self._ends()
        awaited = situation.awaited
        finished = []
        for ended in ends.values():
            theirs = ended.sequence_numbers.get(situation.communicator, {})
            if ended.rank in awaited and situation.has_arrived(ended.rank, theirs):
                continue
            if ended.is_failure and (ended.final or ended.rank in awaited) and self._has_waited(ended.rank, ended.how):
                self._conclude(ended.as_error())
            if not ended.is_failure and ended.rank in awaited and self._has_waited(ended.rank, ended.how):
                finished.append(ended)
        if finished and (not situation.any_partner or len(finished) == len(awaited)):
            self._conclude(self._desertion(finished))
        for rank in self._look_for_vanished():
            if rank not in ends and self._has_waited(rank, "vanished"):
                self._conclude(self._death_of(rank).as_error())

    def _check_for_deadlock(self, now: float) -> None:
        situation, monitor = self._situation, self._monitor
        if now >= self._survey_at:
            self._survey_at = now + max(_STALL_AFTER, (now - self._began) / 4, 100 * monitor.poll_interval)
            if self._stall is None and not situation.any_partner and is_only_caller():
                call = situation.call._replace(order_hint=_RING_HINT, argument_hint=_RING_HINT)
                group = f"in the group of {name_ranks(situation.processes)}"
                report = Report(call, f"{call_site()}, {group}", situation.processes[situation.rank].host)
                needs = {rank: situation.need_of(rank) for rank in situation.awaited}
                self._stall = WaitForEdge(situation.communicator, needs, monitor.copy_sequence_numbers(), report)
                monitor.publish_stall(self._stall)
            # With one group and no pairs there can be no ring, and most jobs are like that.
            if self._stall is not None and (len(monitor.sequence_numbers) > 1 or situation.partners is not None):
                monitor.survey()
        if self._stall is not None and monitor.stalls:
            stalls = {**monitor.stalls, situation.rank: self._stall}
            if ring := cycle_through(situation.rank, stalls):
                text = explain_disagreement("and wait for each other", {rank: stalls[rank].report for rank in ring})
                for communicator in {stalls[rank].communicator for rank in ring} - {situation.communicator}:
                    monitor.post(AbortEvent(communicator, DesyncError(text)), patience=0)
                self._conclude(DesyncError(text))

    def _ends(self) -> dict[int, RankExit]:
        """How each other rank has ended, as far as this channel is concerned, in the order that they did."""
        ends: dict[int, RankExit] = {}
        for ended in self._monitor.exits[:]:
            if ended.rank != self._situation.rank and (
                ended.final or self._situation.communicator in ended.sequence_numbers
            ):
                earlier = ends.get(ended.rank)
                if earlier is None or (earlier.how == "exiting" and ended.is_failure and ended.exitcode):
                    ends[ended.rank] = ended
        return ends

    def _has_waited(self, rank: int, why: str) -> bool:
        now = time.monotonic()
        return now - self._first_seen.setdefault((rank, why), now) >= _PATIENCE.get(why, 0)

    def _look_for_vanished(self) -> list[int]:
        situation, now = self._situation, time.monotonic()
        if now - self._last_look >= _LOOK_AT_PROCESSES_EVERY:
            self._last_look = now
            states = {rank: situation.processes[rank].state() for rank in situation.awaited}
            self._vanished = [rank for rank, state in states.items() if state == "gone"]
            # The store is served by rank 0 or by its node's launcher.
            if self._monitor.store_is_lost and 0 in states and states[0] is None:
                self._vanished.append(0)
        return self._vanished

    def _death_of(self, rank: int) -> RankExit:
        return RankExit(rank, self._situation.processes[rank].host, "died")

    def _desertion(self, finished: list[RankExit]) -> DesyncError:
        situation = self._situation
        who = name_ranks(ended.rank for ended in finished)
        has = "has" if len(finished) == 1 else "have"
        what = "left the group" if finished[0].how == "left" else "finished"
        elsewhere = finished[0].host != situation.processes[situation.rank].host
        host = f" on host {finished[0].host}" if elsewhere else ""
        return DesyncError(
            f"{who} {has} {what}{host}, but rank {situation.rank} waits in {situation}.\n{situation.call.order_hint}"
        )

    def _silent(self, roll: StatusReplies) -> list[int]:
        """The awaited ranks that did not answer. If not even our own answer came, the store is out of reach."""
        situation = self._situation
        if situation.rank in roll.answers:
            return [rank for rank in situation.awaited if rank not in roll.answers]
        absent = situation.absent()
        if absent and situation.partners is None:
            return absent
        here = situation.processes[situation.rank].network
        suspects = [
            rank
            for rank, process in situation.processes.items()
            if process.network != here or process.state() == "stopped"
        ]
        return [rank for rank in situation.awaited if rank in suspects] or situation.awaited

    def _late(self, roll: StatusReplies) -> list[int]:
        situation = self._situation
        behind = [
            rank
            for rank in situation.awaited
            if rank in roll.answers
            and not situation.has_arrived(rank, roll.answers[rank].sequence_numbers.get(situation.communicator, {}))
        ]
        done = {
            rank
            for rank, ended in self._ends().items()
            if situation.has_arrived(rank, ended.sequence_numbers.get(situation.communicator, {}))
        }
        return sorted({*behind, *self._silent(roll)} - done)

    def _give_notice(self, roll: StatusReplies) -> None:
        situation = self._situation
        self._notice_at = float("inf")
        late = self._late(roll)
        waiting = [situation.rank]
        if situation.partners is None:
            waiting = [rank for rank in situation.processes if rank not in late]
        if late and situation.rank == min(waiting):
            waited = time.monotonic() - self._began
            log.warning(
                "%s: waiting for %s in %s, for %.0f s so far.", *map(name_ranks, (waiting, late)), situation, waited
            )

    def _time_out(self, roll: StatusReplies) -> None:
        situation = self._situation
        late = self._late(roll)
        if not late and not self._extended:
            # Everyone is here, if only just.
            self._extended = True
            self._deadline = time.monotonic() + max(situation.timeout, 5)
            return
        waited = f"rank {situation.rank} waited {situation.timeout:g} s in {situation}"
        if not late:
            self._conclude(CollectiveTimeoutError(f"{waited}. Every rank is there, but no data moves between them."))
        self._conclude(timeout_error(f"{name_ranks(late)} did not arrive: {waited}.", late, roll, situation.processes))

    def _conclude(self, error: FabricoreError) -> NoReturn:
        """Raise the first verdict that any member has reached, so that all tell the same story."""
        communicator = self._situation.communicator
        self._monitor.post(AbortEvent(communicator, error))
        raise copy_error(self._monitor.verdicts.get(communicator, error))


def timeout_error(
    headline: str, late: list[int], roll: StatusReplies, processes: Mapping[int, Process]
) -> CollectiveTimeoutError:
    """The time-out error, with where each late rank is."""
    places: dict[str, list[int]] = {}
    for rank in late:
        process = processes[rank]
        stack = None
        if rank in roll.answers:
            stack = roll.answers[rank].stack
        elif roll.answers:
            stack = process.force_stack()
        if stack:
            silence = "" if rank in roll.answers else ", silent inside native code,"
            place = f"(host {process.host}){silence} at:\n{textwrap.indent(stack.rstrip(), '  ')}"
        elif process.state() == "stopped":
            place = f"(host {process.host}): stopped by SIGSTOP or a debugger, so there is no stack."
        else:
            place = f"(host {process.host}): no answer. It is frozen, or the link to it is cut."
        places.setdefault(place, []).append(rank)
    lines = [f"  {name_ranks(ranks)} {place}" for place, ranks in places.items()]
    if len(lines) > _MOST_STACKS:
        lines[_MOST_STACKS:] = [f"  ... and {len(lines) - _MOST_STACKS} more places."]
    advice = "If that work is only slow, raise `timeout`, or put work for rank 0 alone under `rank_zero_first`."
    return CollectiveTimeoutError("\n".join([headline, *lines, advice]), late)
