"""Choosing the one rank that shows a warning which several ranks, or only one, may run into."""

from fabricore._utils.poll import poll
from fabricore.control.events import COLLECTIVES, Claim
from fabricore.control.monitor import Monitor, StatusReplies

_FIRST_POLL_SECONDS = 0.001  # Ranks that run the same code arrive within milliseconds of each other.
_LONGEST_POLL_SECONDS = 0.05  # Keeps a long wait from loading the store.
_STATUS_EVERY_SECONDS = 0.5  # Every rank answers a status request, so they are made only when rank 0 is late.
_LONGEST_WAIT_SECONDS = 5.0  # For rank 0, which may be busy for hours without making a collective call.
_SHARE_OF_TIMEOUT = 0.25  # The wait must end well before the ranks that wait for this one give up.


def owns_warning(monitor: Monitor, communicator_id: str, timeout: float, topic: str) -> bool:
    """Whether this rank shows the warnings on `topic`. The first rank to claim a topic in the event log does.

    Rank 0 is preferred, since it is the one that users watch. Another rank claims a topic only once rank 0 has gone
    past this point without claiming it, or is too late. `communicator_id` and `timeout` are those of the world.
    """
    assert monitor.rank is not None
    key = f"{communicator_id}/{topic}"
    if monitor.rank != 0:
        _wait_for_rank_zero(monitor, communicator_id, min(_LONGEST_WAIT_SECONDS, timeout * _SHARE_OF_TIMEOUT), key)
    if key not in monitor.claims:
        monitor.post(Claim(key, monitor.rank))
    # If the store does not answer, a warning that is shown twice is better than one that is lost.
    return monitor.claims.setdefault(key, monitor.rank) == monitor.rank


def _wait_for_rank_zero(monitor: Monitor, communicator_id: str, seconds: float, key: str) -> None:
    """Wait until `key` is claimed, or rank 0 has left or has entered a collective call that this rank has not."""
    entered = monitor.sequence_numbers.get(communicator_id, {}).get(COLLECTIVES, 0)
    replies: StatusReplies | None = None
    next_request = _STATUS_EVERY_SECONDS
    for waited in poll(_FIRST_POLL_SECONDS, max_interval=_LONGEST_POLL_SECONDS, timeout=seconds):
        status = None if replies is None else replies.by_rank.get(0)
        is_ahead = status is not None and status.sequence_numbers.get(communicator_id, {}).get(COLLECTIVES, 0) > entered
        has_left = any(event.rank == 0 and communicator_id in event.sequence_numbers for event in monitor.exits)
        if key in monitor.claims or is_ahead or has_left or monitor.store_is_lost:
            break
        if waited > next_request:
            next_request += _STATUS_EVERY_SECONDS
            if replies is not None:
                monitor.end_status_request(replies)
            replies = monitor.request_status()
        monitor.nudge()
    if replies is not None:
        monitor.end_status_request(replies)
