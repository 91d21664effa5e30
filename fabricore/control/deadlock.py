"""Finding ranks that wait for each other in different groups, or in point-to-point calls.

The agreement check cannot see these, since the ranks never meet. A stall may be out of date when it is read, but a
ring of them is still proof: none of its ranks can leave its call before the next one has left its own.
"""

import threading
from collections.abc import Mapping
from typing import NamedTuple

from fabricore.control.events import SequenceNumbers
from fabricore.control.fingerprint import Report

# Threads that are known to make no collective calls.
_BYSTANDERS = ("fabricore-", "QueueFeederThread", "_pin_memory_loop", "tqdm_monitor")


class WaitForEdge(NamedTuple):
    """A rank's long wait."""

    communicator: str
    # For each rank that must come: the entry of its ledger, and the count that it must reach.
    needs: dict[int, tuple[int, int]]
    sequence_numbers: dict[str, SequenceNumbers]
    report: Report

    def is_held_by(self, rank: int, theirs: "WaitForEdge") -> bool:
        entry, count = self.needs[rank]
        return (
            self.communicator in theirs.sequence_numbers
            and theirs.sequence_numbers[self.communicator].get(entry, 0) < count
        )


def is_only_caller() -> bool:
    """Whether no other thread could make the call that this rank seems to owe."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    return all(any(name in thread.name for name in _BYSTANDERS) for thread in others)


def cycle_through(start: int, stalls: Mapping[int, WaitForEdge]) -> list[int]:
    """The shortest ring of ranks, each waiting for the next, that includes `start`. Empty if there is none."""
    paths = [[start]] if start in stalls else []
    seen = {start}
    for path in paths:
        stall = stalls[path[-1]]
        for rank in stall.needs:
            if rank in stalls and stall.is_held_by(rank, stalls[rank]):
                if rank == start:
                    return path
                if rank not in seen:
                    seen.add(rank)
                    paths.append([*path, rank])
    return []
