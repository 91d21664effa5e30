"""Naming ranks that wait for each other when one of them is in a plain torch.distributed call on gloo.

No code of ours runs in such a call. So the monitor's thread watches where the main thread is. Once that has not moved
for a while, it reads the call from torch's flight recorder and publishes it, and ranks that wait in plain calls look
for a cycle or a mismatch among the published ones. Until a rank stalls, this costs one look at a frame for each poll.
"""

import linecache
import os
import sys
import threading
from collections.abc import Hashable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from fabricore._utils import torch_compat
from fabricore._utils.python_compat import raise_in_main_thread
from fabricore._utils.stack import call_site
from fabricore._utils.text import name_ranks
from fabricore.control.deadlock import WaitForEdge, cycle_through, is_only_caller
from fabricore.control.events import COLLECTIVES, AbortEvent, PlainCalls, SequenceNumbers
from fabricore.control.fingerprint import Call, CallReport, explain_mismatch
from fabricore.control.monitor import Monitor
from fabricore.errors import DesyncError, copy_error
from fabricore.transport.gloo import close_connections

_STALL_SECONDS = 2.0  # How long a rank stays in one place before it publishes, and between its looks at the others.
_CLOSING_SECONDS = 1.0  # Time for every rank to learn of a deadlock, before a lost connection would tell it less.
_IDLE_BYTES = 2**16  # A process that writes more than this in that time is sending data, and is not stalled.
_RECENT_CALLS = 16  # A rank that has passed a mismatched call does not get far before it needs the other one.
_HINT = "Every rank must make the same calls in the same order, with the same dtypes and shapes."
# For these, all ranks pass the same sizes.
_SAME_SIZES = ("all_reduce", "broadcast", "reduce", "all_gather")
# In these, a rank may not need every other rank.
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
# Where torch's own code waits for a collective that it started earlier.
_WAITING_FILES = tuple(
    os.path.join("torch", *path.split("/")) for path in ("distributed/", "_ops.py", "autograd/graph.py")
)


class _Stall(NamedTuple):
    """What a stalled rank publishes. `number` tells one of its stalls from the next."""

    number: int
    edge: WaitForEdge
    recent: PlainCalls


def recent_plain_calls() -> PlainCalls:
    """This rank's last collectives on gloo. It is cheap if there were none."""
    has_any = any(map(torch_compat.calls_so_far, _gloo_groups().values()))
    return _describe(torch_compat.recorded_collectives()[-_RECENT_CALLS:]) if has_any else {}


def plain_mismatch(by_rank: Mapping[int, tuple[PlainCalls, str, str]]) -> DesyncError | None:
    """The error for the first collective that two ranks made differently. Each has its calls, its line and its host."""
    for key in sorted(set().union(*(calls for calls, _, _ in by_rank.values()))):
        reports = {rank: CallReport(calls[key], *place) for rank, (calls, *place) in by_rank.items() if key in calls}
        if len({report.call.fingerprint for report in reports.values()}) > 1:
            return DesyncError(explain_mismatch(f"at plain torch.distributed collective {key[1]}", reports))
    return None


class PlainStallCheck:
    """The monitor's thread calls this at each poll.

    Args:
        monitor: This rank's.
        host: The name of this rank's host.
    """

    def __init__(self, monitor: Monitor, host: str) -> None:
        self._monitor, self._host = monitor, host
        self._position: object = None
        self._next_look = 0.0
        self._written: int | None = None
        self._count = 0
        # Once a deadlock is found: the id of the main thread's group, and when to close its connections.
        self._closing: tuple[str, float] | None = None
        self._stall: _Stall | None = None
        # The stalls that showed a deadlock at the last look. One of them may just have ended, so it takes two looks.
        self._suspects: dict[int, int] | None = None

    def __call__(self, store: dist.Store) -> None:
        monitor, now = self._monitor, self._monitor.clock.monotonic()
        if self._closing is not None:
            self._close_when_due(store, now)
            return
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        # In a call of ours the main thread keeps moving, but its counts do not.
        edge = monitor.last_edge
        edge = edge if edge is not None and edge.sequence_numbers == monitor.copy_sequence_numbers() else None
        is_plain = frame is not None and _may_wait_in_plain_call(frame)
        position = (frame, frame.f_lasti) if frame is not None and is_plain else edge
        if position != self._position:
            self._position, self._next_look, self._written = position, now + _STALL_SECONDS / 4, None
            self._withdraw(store)
        if position is None:
            return
        if is_plain and self._stall is not None and (error := monitor.aborts.get(self._stall.edge.communicator_id)):
            # The exception is raised once the call returns, and then takes the place of that for the lost connection.
            raise_in_main_thread(copy_error(error))
            self._closing = self._stall.edge.communicator_id, now + _CLOSING_SECONDS
            return
        if now < self._next_look:
            return
        before, self._written, self._next_look = self._written, _bytes_written(), now + _STALL_SECONDS
        if before is None or self._written - before > _IDLE_BYTES:
            self._withdraw(store)
        elif self._stall is None:
            self._publish(store, frame if is_plain else None, edge)
        if is_plain and self._stall is not None:
            self._look_at_others(store, self._stall)

    def _key(self, rank: int | None) -> str:
        return f"stall/{rank}"

    def _withdraw(self, store: dist.Store) -> None:
        if self._stall is not None:
            store.delete_key(self._key(self._monitor.rank))
        self._stall = self._suspects = None

    def _publish(self, store: dist.Store, frame: FrameType | None, edge: WaitForEdge | None) -> None:
        groups, recorded = _gloo_groups(), torch_compat.recorded_collectives()
        if frame is not None:
            edge = self._plain_edge(frame, groups, recorded) if is_only_caller(threading.main_thread()) else None
        if edge is None or not groups:
            return
        # The recorder keeps only the latest calls. The group's own count includes sends, so it is an upper bound.
        counts = {name: torch_compat.calls_so_far(group) for name, group in groups.items()}
        counts |= {entry.group: entry.number for entry in recorded}
        numbers: dict[str, SequenceNumbers] = {_id_of(name): {COLLECTIVES: count} for name, count in counts.items()}
        for name, theirs in edge.sequence_numbers.items():
            numbers[name] = {**numbers.get(name, {}), **theirs}
        self._count += 1
        if frame is not None:
            # Names of groups repeat, so an abort from before this stall is that of an earlier group.
            self._monitor.aborts.pop(edge.communicator_id, None)
        self._stall = _Stall(self._count, edge._replace(sequence_numbers=numbers), _describe(recorded[-_RECENT_CALLS:]))
        key = self._key(self._monitor.rank)
        store.set(key, self._monitor.signer.dumps(key, self._stall))  # type: ignore[arg-type]

    def _plain_edge(
        self, frame: FrameType, groups: Mapping[str, dist.ProcessGroup], recorded: list[torch_compat.Recorded]
    ) -> WaitForEdge | None:
        """What the main thread waits for, or `None` if that is not certain."""
        me, function = self._monitor.rank, frame.f_code.co_name
        is_direct = frame.f_globals.get("__name__") == dist.all_reduce.__module__
        arguments = dict(frame.f_locals) if is_direct else {}
        group: Any = arguments.get("group") or dist.group.WORLD
        pending = [
            entry for entry in recorded if not entry.is_over and (not is_direct or groups.get(entry.group) is group)
        ]
        numbers = self._monitor.copy_sequence_numbers()
        required: dict[int, tuple[Hashable, int]]
        if is_direct and function in ("send", "recv"):
            name = next((name for name, each in groups.items() if each is group), None)
            if name is None or (peer := _named_rank(arguments, group)) is None:
                return None
            call = Call(function, f"{'to' if function == 'send' else 'from'} {peer}", _HINT, _HINT)
            numbers[_id_of(name)] = {(function, peer, arguments["tag"]): 1}
            required = {peer: (("recv" if function == "send" else "send", me, arguments["tag"]), 1)}
        elif len({entry.group for entry in pending}) == 1 and pending[0].group in groups:
            name, (call,) = pending[0].group, _describe(pending[:1]).values()
            awaited = set(dist.get_process_group_ranks(groups[name]))
            if call.op in _ROOTED and len(awaited) > 2:
                root = _named_rank(arguments, groups[name]) if function == call.op else None
                awaited = (
                    awaited if root == me and call.op != "broadcast" else {rank for rank in awaited if rank == root}
                )
            required = dict.fromkeys(awaited - {me}, (COLLECTIVES, pending[0].number))
        else:
            return None
        site = f"{call_site(threading.main_thread().ident)}, in plain torch.distributed"
        if groups[name] is not dist.group.WORLD:
            site += f" on group {name[:8]} of {name_ranks(dist.get_process_group_ranks(groups[name]))}"
        return WaitForEdge(_id_of(name), required, numbers, CallReport(call, site, self._host))

    def _look_at_others(self, store: dist.Store, mine: _Stall) -> None:
        monitor = self._monitor
        assert monitor.rank is not None
        # Only ranks that this one waits for, directly or through others, can be in a cycle with it.
        stalls, unseen = {monitor.rank: mine}, list(mine.edge.required)
        for rank in unseen:
            # Unlike `get`, this does not block if the key has just been deleted.
            if rank in stalls or (data := store.compare_set(self._key(rank), "-", "-")) == b"-":
                continue
            if (stall := monitor.signer.loads(self._key(rank), data)) is not None:
                stalls[rank] = stall
                unseen += set(stalls[rank].edge.required) - set(unseen)
        edges = {rank: stall.edge for rank, stall in stalls.items()}
        error = plain_mismatch({rank: (stall.recent, *stall.edge.report[1:]) for rank, stall in stalls.items()})
        involved = list(stalls) if error else cycle_through(monitor.rank, edges)
        before, self._suspects = self._suspects, {rank: stalls[rank].number for rank in involved}
        if involved and before == self._suspects:
            reports = {rank: edges[rank].report for rank in involved}
            error = error or DesyncError(explain_mismatch("and wait for each other", reports))
            for communicator_id in {edges[rank].communicator_id for rank in involved}:
                monitor.publish(AbortEvent(communicator_id, error))

    def _close_when_due(self, store: dist.Store, now: float) -> None:
        assert self._closing is not None
        communicator_id, due = self._closing
        if now >= due:
            self._closing = self._position = None
            self._withdraw(store)
            for name, group in _gloo_groups().items():
                if _id_of(name) == communicator_id:
                    close_connections(torch_compat.cpu_backend(group))


def _id_of(group_name: str) -> str:
    return f"plain/{group_name}"


def _gloo_groups() -> dict[str, dist.ProcessGroup]:
    groups = [group for group in torch_compat.process_groups() if type(group) is dist.ProcessGroup]
    return {group.group_name: group for group in groups if "cpu:gloo" in dist.get_backend_config(group)}


def _may_wait_in_plain_call(frame: FrameType) -> bool:
    code = frame.f_code
    if any(part in code.co_filename for part in _WAITING_FILES):
        return True
    return "wait" in code.co_names and ".wait(" in linecache.getline(code.co_filename, frame.f_lineno)


def _named_rank(arguments: Mapping[str, object], group: dist.ProcessGroup) -> int | None:
    """The global rank that a call of torch's names as its peer or root."""
    for name in ("src", "dst"):
        if isinstance(rank := arguments.get(name), int):
            return rank
        if isinstance(rank := arguments.get(f"group_{name}"), int):
            return dist.get_global_rank(group, rank)
    return None


def _describe(entries: list[torch_compat.Recorded]) -> PlainCalls:
    return {
        (entry.group, entry.number): Call(entry.op, entry.inputs if entry.op in _SAME_SIZES else "", _HINT, _HINT)
        for entry in entries
    }


def _bytes_written() -> int:
    """By this process, to sockets and files. It is always 0 without Linux's /proc."""
    path = Path("/proc/self/io")
    return int(path.read_text().partition("wchar:")[2].split()[0]) if path.exists() else 0
