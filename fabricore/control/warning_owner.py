"""Choosing the one rank that shows a warning which several ranks, or only one, may run into."""

from fabricore.control.catching_up import wait_for_ranks
from fabricore.control.events import Claim
from fabricore.control.monitor import Monitor

_LONGEST_WAIT_SECONDS = 5.0  # For rank 0, which may be busy for hours without making a collective call.


def owns_warning(monitor: Monitor, communicator_id: str, timeout: float, topic: str) -> bool:
    """Whether this rank shows the warnings on `topic`. The first rank to claim a topic in the event log does.

    Rank 0 is preferred, since it is the one that users watch. Another rank claims a topic only once rank 0 has gone
    past this point without claiming it, or is too late. `communicator_id` and `timeout` are those of the world.
    """
    assert monitor.rank is not None
    key = f"{communicator_id}/{topic}"
    if monitor.rank != 0:
        wait_for_ranks(
            monitor, communicator_id, timeout, _LONGEST_WAIT_SECONDS, lambda: [] if key in monitor.claims else [0]
        )
    if key not in monitor.claims:
        monitor.post(Claim(key, monitor.rank))
    # If the store does not answer, a warning that is shown twice is better than one that is lost.
    owner: int = monitor.claims.setdefault(key, monitor.rank)
    return owner == monitor.rank
