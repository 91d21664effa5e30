"""Waiting for other ranks to get to a point of the program that they may never get to, without a collective call."""

from collections.abc import Callable, Collection

from fabricore._utils.poll import poll
from fabricore.control.events import COLLECTIVES
from fabricore.control.monitor import Monitor, StatusReplies

_FIRST_POLL_SECONDS = 0.001  # Ranks that run the same code arrive within milliseconds of each other.
_LONGEST_POLL_SECONDS = 0.05  # Keeps a long wait from loading the store.
_STATUS_EVERY_SECONDS = 0.3  # Every rank answers a status request, so they are made only when some rank is late.
_SHARE_OF_TIMEOUT = 0.25  # The wait must end well before the ranks that wait for this one give up.


def wait_for_ranks(
    monitor: Monitor, communicator_id: str, timeout: float, longest: float, awaited: Callable[[], Collection[int]]
) -> bool:
    """Until no rank is `awaited`, or one of them has left or gone past this point. Returns false if it gives up.

    `communicator_id` and `timeout` are those of the world. It waits for at most `longest` seconds.
    """
    replies: StatusReplies | None = None
    seconds, next_request = min(longest, timeout * _SHARE_OF_TIMEOUT), _STATUS_EVERY_SECONDS
    try:
        for waited in poll(_FIRST_POLL_SECONDS, max_interval=_LONGEST_POLL_SECONDS, timeout=seconds):
            ranks = awaited()
            has_left = any(each.rank in ranks and communicator_id in each.sequence_numbers for each in monitor.exits)
            is_ahead = replies is not None and any(_is_ahead(monitor, replies, rank) for rank in ranks)
            if not ranks or has_left or is_ahead or monitor.store_is_lost:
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


def _is_ahead(monitor: Monitor, replies: StatusReplies, rank: int) -> bool:
    """Whether that rank has entered a collective call that this one has not."""
    theirs = replies.by_rank[rank].sequence_numbers if rank in replies.by_rank else {}
    mine = monitor.copy_sequence_numbers()
    return any(theirs[key][COLLECTIVES] > mine[key][COLLECTIVES] for key in theirs.keys() & mine.keys())
