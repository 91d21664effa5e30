"""Freeing a rank that waits for its accelerator behind a collective that can never finish.

Such a rank is in `.item()` or `synchronize()`, where neither a watchdog nor a signal handler runs, and it would stay
there until NCCL's timeout.
"""

import contextlib
import sys
import threading

import torch

from fabricore._utils import torch_compat
from fabricore._utils.poll import Clock
from fabricore._utils.python_compat import raise_in_main_thread

_BLOCKED_SECONDS = 0.5  # Short, so that the rank unwinds before its launcher kills it.


class DeviceWatch:
    """The monitor's thread calls `check` at each poll, once it knows that the job has failed."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._position: object = None
        self._blocked_since = 0.0
        self._has_aborted = False

    def check(self, device: torch.device, error: BaseException) -> None:
        """Abort torch's groups and raise `error` in the main thread, if that is blocked on `device`.

        A rank that still runs is left alone, since it may have caught the error and be saving its work. So is one
        whose device only computes, or still gets from one collective to the next.
        """
        if self._has_aborted:
            return
        position, now = _blocked_position(device), self._clock.monotonic()
        if position is None or position != self._position:
            self._position, self._blocked_since = position, now
        elif now - self._blocked_since >= _BLOCKED_SECONDS:
            self._has_aborted = True
            # An aborted collective leaves garbage, which the blocked call then returns. The exception is set first,
            # so that it is raised before the next line can use that value.
            raise_in_main_thread(error)
            torch_compat.abort_process_groups()


def _blocked_position(device: torch.device) -> object:
    """Where the main thread and the device stand, or `None` if no collective can be holding them up."""
    if not is_busy(device):
        return None
    recorded = torch_compat.nccl_collectives()
    oldest = next((number for number, has_ended in recorded if not has_ended), None)
    # Without a record, any work on the device may be a collective.
    if recorded and oldest is None:
        return None
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame and (id(frame), frame.f_lasti, oldest)


def is_busy(device: torch.device) -> bool:
    """Whether work is queued on the device's default stream. This never waits."""
    # The query fails on a device that has had an error, and then the main thread is not blocked either.
    with contextlib.suppress(RuntimeError):
        return not torch.accelerator.current_stream(device).query()
    return False
