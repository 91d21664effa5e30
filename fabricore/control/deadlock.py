"""Finding ranks that wait for each other in different groups, or in point-to-point calls.

Comparing fingerprints cannot find these, because the ranks never exchange any. So a rank that has waited for a while
publishes its edges of the wait-for graph. An edge may be out of date when it is read, but a cycle of edges still
proves a deadlock: none of its ranks can leave its call before the next one has left its own.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from fabricore._utils import torch_compat
from fabricore._utils.poll import running_clock
from fabricore.control.events import SequenceNumbers
from fabricore.control.fingerprint import CallReport

# How long a thread that has made no call yet gets to make its first, before the other threads count as deadlocked.
_FIRST_CALL_SECONDS = 8.0

# The threads that have made calls. It is per process on purpose: any of them may use any group.
calling_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
# When a wait first found each of the other threads.
_first_seen: "weakref.WeakKeyDictionary[threading.Thread, float]" = weakref.WeakKeyDictionary()
# For threads that run or wait for asynchronous calls: whether it can make no call until one that runs has ended.
blocked_threads: dict[threading.Thread, Callable[[], bool]] = {}


class HelperThread(threading.Thread):
    """A thread of fabricore's that never makes a call which the user's threads on other ranks could be waiting for."""


class WaitForEdge(NamedTuple):
    """What one blocked rank waits for."""

    communicator_id: str
    # For each rank that must come: a key of that rank's sequence numbers, and the number that it must reach.
    required: dict[int, tuple[Hashable, int]]
    # The blocked rank's own, on all its communicators. They cannot advance while it is blocked.
    sequence_numbers: dict[str, SequenceNumbers]
    report: CallReport

    def waits_for(self, rank: int, theirs: "WaitForEdge") -> bool:
        """Whether `rank`, which published `theirs`, is blocked in a call before the one that this edge needs."""
        key, number = self.required[rank]
        reached = theirs.sequence_numbers.get(self.communicator_id)
        return reached is not None and reached.get(key, 0) < number


def is_only_caller(caller: threading.Thread | None = None) -> bool:
    """Whether no other thread than this one, or `caller`, makes calls, and so could still end a seeming deadlock."""
    me, main = caller or threading.current_thread(), threading.main_thread()
    # Autograd's threads stay for good, but run Python only during a backward pass, for which the main thread waits.
    running = sys._current_frames().keys() - {me.ident, main.ident if torch_compat.is_in_backward() else None}
    others = (each for each in threading.enumerate() if each.ident in running and not isinstance(each, HelperThread))
    now = running_clock.monotonic()
    # This is a list, so that every thread's time begins at the same look.
    may_call = [
        thread is main or thread in calling_threads or now - _first_seen.setdefault(thread, now) < _FIRST_CALL_SECONDS
        for thread in others
        if not blocked_threads.get(thread, bool)()
    ]
    return not any(may_call)


def cycle_through(start: int, edges: Mapping[int, WaitForEdge]) -> list[int]:
    """The shortest cycle of ranks, each waiting for the next, that includes `start`. Empty if there is none."""
    paths = [[start]] if start in edges else []
    seen = {start}
    # A breadth-first search: the list grows while the loop runs.
    for path in paths:
        edge = edges[path[-1]]
        for rank in edge.required:
            if rank in edges and edge.waits_for(rank, edges[rank]):
                if rank == start:
                    return path
                if rank not in seen:
                    seen.add(rank)
                    paths.append([*path, rank])
    return []
