"""Deciding, while a rank waits in a call, whether the others can still come, and which rank is at fault if not."""

import logging
import math
import textwrap
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NoReturn

from fabricore._utils.poll import poll
from fabricore._utils.text import name_ranks
from fabricore.control.deadlock import WaitForEdge, cycle_through, is_only_caller
from fabricore.control.events import COLLECTIVES, AbortEvent, RankExit, SequenceNumbers
from fabricore.control.fingerprint import Call, CallReport, explain_mismatch
from fabricore.control.monitor import Monitor, StatusReplies
from fabricore.control.peers import Process
from fabricore.errors import CollectiveTimeoutError, DesyncError, FabricoreError, copy_error

log = logging.getLogger("fabricore")

CHECK_INTERVAL_SECONDS = 0.04  # The longest that a transport blocks before signal handlers and the watchdog run.
NOTICE_AFTER = 60.0  # Seconds after which a wait is logged once, so that a slow rank does not look like a hang.

# Seconds to wait after learning that a rank is gone, by how it was learned, because a better account may follow.
_GRACE_SECONDS = {
    "died": CHECK_INTERVAL_SECONDS / 2,  # The log may hold more than one event about the same death.
    "exiting": 0.7,  # Its launcher will publish the exit code, which says whether it failed.
    "vanished": 0.4,  # Its process is gone, and its launcher will publish how it ended.
}
_PROCESS_CHECK_SECONDS = 0.2  # How often /proc is asked whether the awaited ranks on this host still exist.
_DEADLOCK_CHECK_SECONDS = 0.2  # Shorter waits are common, and are not worth the calls to the store.
_LONGEST_PROBE_SECONDS = 10.0  # A wait with no longer a timeout may be a probe, which blocks nobody for good.
_DIAGNOSIS_SECONDS = 1.0  # The least time for the event that explains a lost connection to arrive.
_SHORTEST_EXTENSION_SECONDS = 5.0  # For a call that every rank reached just before its deadline.
_SLOW_REPLY_SECONDS = 6.0  # Several round trips to the store, with packets lost and sent again.
_LEAST_TRAFFIC_BYTES = 2**15  # More than the checks of a call send, so this much is data.
_MOST_STACKS = 8  # Different stacks in one error. More would hide its first line.
_SILENT = "_silent_ranks"  # The attribute of a timeout that holds the processes whose stacks could be forced.
_CYCLE_HINT = (
    "Ranks that share groups must use them in the same order. A `send` lasts until it is received: "
    "to send and receive at once, use `exchange`."
)


@dataclass(frozen=True)
class PendingOp:
    """The call in which a rank waits. All ranks here are global."""

    communicator_id: str
    rank: int
    # The members of the group.
    processes: Mapping[int, Process]
    call: Call
    site: str
    timeout: float
    # How many collectives this rank has entered on the communicator, this one included.
    sequence_number: int
    # For a point-to-point call: its number among this rank's calls with each peer. `None` for a collective.
    peer_sequence_numbers: Mapping[int, int] | None = None
    # The key under which the peers count those calls, if it is not this rank's number.
    peer_key: Hashable = None
    # Whether one of those peers is enough, as in a receive from any source.
    is_any_source: bool = False
    # The members that have not arrived, if the transport can see that without the store.
    absent: Callable[[], list[int] | None] = lambda: None

    @property
    def is_collective(self) -> bool:
        return self.peer_sequence_numbers is None

    @property
    def awaited(self) -> list[int]:
        return [rank for rank in self.peer_sequence_numbers or self.processes if rank != self.rank]

    def required_of(self, rank: int) -> tuple[Hashable, int]:
        """A key of that rank's sequence numbers, and the number under it once the rank has entered this call."""
        if self.peer_sequence_numbers is None:
            return COLLECTIVES, self.sequence_number
        return self.peer_key or self.rank, self.peer_sequence_numbers.get(rank, 0)

    def has_arrived(self, rank: int, theirs: Mapping[str, SequenceNumbers]) -> bool:
        key, number = self.required_of(rank)
        return theirs.get(self.communicator_id, {}).get(key, 0) >= number

    def __str__(self) -> str:
        number = f" (collective {self.sequence_number})" if self.is_collective else ""
        return f"{self.call}{number} at {self.site}"


class Watchdog:
    """Looks after one wait. A transport makes it after waiting for one interval, and calls `check` after each.

    It has no thread of its own, so errors are raised in the rank's own call. Time is that of the monitor's clock.
    """

    def __init__(self, monitor: Monitor, op: PendingOp) -> None:
        self._monitor = monitor
        self._op = op
        self._now = monitor.clock.monotonic
        self._began = self._now() - CHECK_INTERVAL_SECONDS
        # These two are in the monitor's `deadline_time`.
        self._deadline = monitor.deadline_time() - CHECK_INTERVAL_SECONDS + op.timeout
        self._notice_at = self._deadline - op.timeout + NOTICE_AFTER
        self._is_extended = False
        # By rank, what its connections had carried when it last replied.
        self._moved: dict[int, int] = {}
        # The same for this rank's own. It is first read half-way to the deadline, which most waits never reach.
        self._moved_here: int | None = None
        self._nudge_at = 0.0
        self._replies: StatusReplies | None = None
        self._edge: WaitForEdge | None = None
        is_probe = op.timeout <= _LONGEST_PROBE_SECONDS
        self._deadlock_check_at = math.inf if is_probe else self._began + _DEADLOCK_CHECK_SECONDS
        self._process_check_at = self._began + _PROCESS_CHECK_SECONDS
        self._vanished: list[int] = []
        # When this wait first learned that a rank is gone, by the rank and a key of `_GRACE_SECONDS`.
        self._first_seen: dict[tuple[int, str], float] = {}

    def check(self) -> None:
        """Raise if waiting any longer is useless. This does not block."""
        self._check_events()
        self._check_for_deadlock(self._now())
        now = self._monitor.deadline_time()
        if self._moved_here is None and now >= self._deadline - self._op.timeout / 2:
            self._moved_here = self._own_traffic()
        # Both the notice and the timeout name the late ranks, so each first asks all ranks where they are.
        if self._replies is None:
            if now >= min(self._deadline, self._notice_at):
                self._replies = self._monitor.request_status()
        elif self._replies.is_over(self._op.awaited) and not self._may_yet_reply(self._replies, now):
            replies, self._replies = self._replies, None
            self._monitor.end_status_request(replies)
            if now >= self._deadline:
                self._time_out(replies)
            else:
                self._give_notice(replies)

    def diagnose(self, symptom: Exception | None) -> NoReturn:
        """The transport has failed or was aborted. Raise the cause, or `symptom` if no cause can be found."""
        op, monitor = self._op, self._monitor
        replies = monitor.request_status()
        try:
            for waited in poll(CHECK_INTERVAL_SECONDS / 4, clock=monitor.clock):
                if waited >= _DIAGNOSIS_SECONDS and replies.is_over(op.awaited):
                    break
                self._check_events()
        finally:
            monitor.end_status_request(replies)
        departed = {event.rank for event in monitor.exits if op.communicator_id in event.sequence_numbers}
        silent = [rank for rank in self._silent(replies) if rank not in departed]
        # This rank's own reply shows that the store works, so a rank that has not replied is gone.
        if silent and op.rank in replies.by_rank:
            self._abort(self._death_of(silent[0]))
        self._abort(FabricoreError(f"rank {op.rank} lost its connection in {op}: {symptom}"))

    def _check_events(self) -> None:
        op, monitor = self._op, self._monitor
        if (now := self._now()) >= self._nudge_at:
            # A failure is most likely early in a wait. Later the monitor's own, slower polls are enough.
            self._nudge_at = now + max(monitor.poll_interval, now - self._began)
            monitor.nudge()
        if op.communicator_id in monitor.aborts:
            raise copy_error(monitor.aborts[op.communicator_id])
        exits, awaited = self._exits(), op.awaited
        finished = []
        for event in exits.values():
            is_awaited = event.rank in awaited
            if is_awaited and op.has_arrived(event.rank, event.sequence_numbers):
                # It has done its part of this call, so this rank is only waiting for data or for a third one.
                continue
            if event.is_failure and (event.final or is_awaited) and self._grace_is_over(event.rank, event.how):
                self._abort(event.as_error())
            if not event.is_failure and is_awaited and self._grace_is_over(event.rank, event.how):
                finished.append(event)
        if finished and (not op.is_any_source or len(finished) == len(awaited)):
            self._abort(self._finished_error(finished))
        for rank in self._find_vanished():
            if rank not in exits and self._grace_is_over(rank, "vanished"):
                self._abort(self._death_of(rank))

    def _check_for_deadlock(self, now: float) -> None:
        op, monitor = self._op, self._monitor
        if now >= self._deadlock_check_at:
            # Each check reads one key for every rank, so checks get rarer as the wait and the world grow.
            pause = max(_DEADLOCK_CHECK_SECONDS, (now - self._began) / 4, 100 * monitor.poll_interval)
            self._deadlock_check_at = now + pause
            if self._edge is None and not op.is_any_source and is_only_caller():
                self._edge = self._make_edge()
                monitor.publish_edge(self._edge)
            # With one group and no point-to-point calls there can be no cycle, and most jobs are like that.
            if self._edge is not None and (len(monitor.sequence_numbers) > 1 or not op.is_collective):
                monitor.request_edges()
        if self._edge is not None and monitor.edges:
            edges = {**monitor.edges, op.rank: self._edge}
            if cycle := cycle_through(op.rank, edges):
                text = explain_mismatch("and wait for each other", {rank: edges[rank].report for rank in cycle})
                for other in {edges[rank].communicator_id for rank in cycle} - {op.communicator_id}:
                    monitor.post(AbortEvent(other, DesyncError(text)), patience=0)
                self._abort(DesyncError(text))

    def _make_edge(self) -> WaitForEdge:
        op = self._op
        call = Call(op.call.op, op.call.arguments, _CYCLE_HINT, _CYCLE_HINT)
        site = f"{op.site}, in the group of {name_ranks(op.processes)}"
        required = {rank: op.required_of(rank) for rank in op.awaited}
        report = CallReport(call, site, op.processes[op.rank].host)
        return WaitForEdge(op.communicator_id, required, self._monitor.copy_sequence_numbers(), report)

    def _exits(self) -> dict[int, RankExit]:
        """The first exit of each other rank that concerns this communicator, in the order of the log."""
        exits: dict[int, RankExit] = {}
        for event in self._monitor.exits:
            if event.rank != self._op.rank and (event.final or self._op.communicator_id in event.sequence_numbers):
                earlier = exits.get(event.rank)
                # A rank that said it was exiting turns out to have failed if its launcher reports an exit code.
                if earlier is None or (earlier.how == "exiting" and event.is_failure and event.exitcode):
                    exits[event.rank] = event
        return exits

    def _grace_is_over(self, rank: int, how: str) -> bool:
        now = self._now()
        return now - self._first_seen.setdefault((rank, how), now) >= _GRACE_SECONDS.get(how, 0)

    def _find_vanished(self) -> list[int]:
        """The awaited ranks whose processes are gone. Under another launcher, no event reports a rank's death."""
        op, now = self._op, self._now()
        if now >= self._process_check_at:
            self._process_check_at = now + _PROCESS_CHECK_SECONDS
            states = {rank: op.processes[rank].state() for rank in op.awaited}
            self._vanished = [rank for rank, state in states.items() if state == "gone"]
            # Rank 0 or its node's launcher serves the store. On another host, losing that is the only sign of it.
            if self._monitor.store_is_lost and 0 in states and states[0] is None:
                self._vanished.append(0)
        return self._vanished

    def _death_of(self, rank: int) -> FabricoreError:
        return RankExit(rank, self._op.processes[rank].host, "died").as_error()

    def _finished_error(self, finished: list[RankExit]) -> DesyncError:
        op = self._op
        who = name_ranks(event.rank for event in finished)
        has = "has" if len(finished) == 1 else "have"
        what = "left the group" if finished[0].how == "left" else "finished"
        host = f" on host {finished[0].host}" if finished[0].host != op.processes[op.rank].host else ""
        return DesyncError(f"{who} {has} {what}{host}, but rank {op.rank} waits in {op}.\n{op.call.order_hint}")

    def _silent(self, replies: StatusReplies) -> list[int]:
        """The awaited ranks that did not reply."""
        op = self._op
        if op.rank in replies.by_rank:
            return [rank for rank in op.awaited if rank not in replies.by_rank]
        # Not even this rank's own reply came, so the store is out of reach. Use what can be seen without it.
        absent = op.absent()
        if absent and op.is_collective:
            return absent
        here = op.processes[op.rank].network
        suspects = [
            rank for rank, process in op.processes.items() if process.network != here or process.state() == "stopped"
        ]
        return [rank for rank in op.awaited if rank in suspects] or op.awaited

    def _late(self, replies: StatusReplies) -> list[int]:
        """The awaited ranks that have not entered this call, as far as anyone can tell."""
        op = self._op
        behind = [
            rank
            for rank in op.awaited
            if rank in replies.by_rank and not op.has_arrived(rank, replies.by_rank[rank].sequence_numbers)
        ]
        done = {rank for rank, event in self._exits().items() if op.has_arrived(rank, event.sequence_numbers)}
        return sorted({*behind, *self._silent(replies)} - done)

    def _give_notice(self, replies: StatusReplies) -> None:
        op = self._op
        self._notice_at = math.inf
        late = self._late(replies)
        waiting = [rank for rank in op.processes if rank not in late] if op.is_collective else [op.rank]
        # One rank speaks for all that wait.
        if late and op.rank == min(waiting):
            waited = self._now() - self._began
            log.warning("%s: waiting for %s in %s, for %.0f s so far.", *map(name_ranks, (waiting, late)), op, waited)

    def _time_out(self, replies: StatusReplies) -> None:
        op = self._op
        late = self._late(replies)
        extension = max(op.timeout, _SHORTEST_EXTENSION_SECONDS)
        moved = {rank: status.bytes_moved.get(op.communicator_id, 0) for rank, status in replies.by_rank.items()}
        here = self._own_traffic()
        gain = max([here - (self._moved_here or 0), *(now - self._moved.get(rank, now) for rank, now in moved.items())])
        # A rank that seems late may still be receiving the last call's data. If all are there, the last one may have
        # arrived just before the deadline, and only a second look tells whether data moves.
        if gain >= (_LEAST_TRAFFIC_BYTES if late else 1) or not (late or self._is_extended):
            self._moved_here, self._moved, self._is_extended = here, self._moved | moved, not late
            self._deadline = self._monitor.deadline_time() + extension
            return
        waited = f"rank {op.rank} waited {op.timeout:g} s in {op}"
        if not late:
            problem = f"Every rank is there, but no data moves between them: none has for {extension:g} s."
            self._abort(CollectiveTimeoutError(f"{waited}. {problem}"))
        self._abort(timeout_error(f"{name_ranks(late)} did not arrive: {waited}.", late, replies, op.processes))

    def _may_yet_reply(self, replies: StatusReplies, now: float) -> bool:
        """Replies that cross a slow link queue behind the call's own data, so they get more time.

        They go by way of the store, so those of ranks on this host may cross it too.
        """
        op = self._op
        if op.communicator_id not in self._monitor.traffic or not 0 <= now - self._deadline < _SLOW_REPLY_SECONDS:
            return False
        spans_hosts = len({process.network for process in op.processes.values()}) > 1
        return spans_hosts and any(rank not in replies.by_rank for rank in op.awaited)

    def _own_traffic(self) -> int:
        traffic = self._monitor.traffic.get(self._op.communicator_id)
        return 0 if traffic is None else traffic.bytes_moved()

    def _abort(self, error: FabricoreError) -> NoReturn:
        """Publish `error`, and raise whichever error was published first, so that all members raise the same one."""
        communicator_id = self._op.communicator_id
        self._monitor.post(AbortEvent(communicator_id, error))
        raise copy_error(self._monitor.aborts.get(communicator_id, error))


def timeout_error(
    headline: str, late: list[int], replies: StatusReplies, processes: Mapping[int, Process]
) -> CollectiveTimeoutError:
    """The error for ranks that are `late`, with each one's stack or the reason why there is none."""
    ranks_by_place: dict[str, list[int]] = {}
    silent: dict[int, Process] = {}
    for rank in late:
        process = processes[rank]
        if rank in replies.by_rank and (stack := replies.by_rank[rank].stack):
            place = f"(host {process.host}) at:\n{textwrap.indent(stack.rstrip(), '  ')}"
        elif rank not in replies.by_rank and replies.by_rank and process.can_force_stack:
            # The store works and this rank's monitor is silent, so native code probably holds its GIL.
            silent[rank] = process
            place = f"(host {process.host}): silent inside native code."
        elif process.state() == "stopped":
            place = f"(host {process.host}): stopped by SIGSTOP or a debugger, so there is no stack."
        else:
            place = f"(host {process.host}): no answer. It is frozen, or the link to it is cut."
        ranks_by_place.setdefault(place, []).append(rank)
    lines = [f"  {name_ranks(ranks)} {place}" for place, ranks in ranks_by_place.items()]
    if len(lines) > _MOST_STACKS:
        lines[_MOST_STACKS:] = [f"  ... and {len(lines) - _MOST_STACKS} more places."]
    advice = "If that work is only slow, raise `timeout`, or put work for rank 0 alone under `rank_zero_first`."
    error = CollectiveTimeoutError("\n".join([headline, *lines, advice]), late)
    vars(error)[_SILENT] = silent
    return error


def add_forced_stacks(error: BaseException | None) -> str:
    """Add to a `timeout_error` where its silent ranks are, and return what was added.

    Only for an error that ends the job. One that is caught may be followed by hours of work, which a dump could crash.
    """
    silent: dict[int, Process] = vars(error).pop(_SILENT, {}) if isinstance(error, CollectiveTimeoutError) else {}
    stacks = {rank: process.force_stack() for rank, process in list(silent.items())[:_MOST_STACKS]}
    text = "\n".join(f"rank {rank} is in native code at:\n{stack.rstrip()}" for rank, stack in stacks.items() if stack)
    if error is not None and text:
        error.args = (f"{error}\n{text}",)
    return text
