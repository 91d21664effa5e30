"""The one way to wait for a condition that nothing signals."""

import math
import time
from collections.abc import Iterator
from typing import Protocol

_BACKOFF_FACTOR = 1.3  # Small enough that a wait overshoots its condition by at most a third.
_LONGEST_GAP_SECONDS = 0.25  # Just over the pause of an idle monitor. So much of each suspension still counts.


class Clock(Protocol):
    """The part of the `time` module that waiting needs. Tests pass one that only pretends to sleep."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class RunningClock:
    """Monotonic time, less that in which this process was suspended, as by Ctrl-Z or a scheduler's SIGSTOP.

    A process is not told of that. But whatever waits reads the clock several times a second, so a long gap between
    two readings is taken for a suspension.
    """

    def __init__(self) -> None:
        # The last reading, the time left out so far, and the longest gap that counts in full. Threads and signal
        # handlers replace the tuple whole, and need no lock.
        self._state = (time.monotonic(), 0.0, _LONGEST_GAP_SECONDS)

    def monotonic(self, blocks_for: float = 0.0) -> float:
        """`blocks_for` is how long this thread may now go without a reading."""
        last, left_out, longest = self._state
        now = time.monotonic()
        left_out += max(0.0, now - last - longest)
        self._state = (now, left_out, _LONGEST_GAP_SECONDS + blocks_for)
        return now - left_out

    def sleep(self, seconds: float, /) -> None:
        self.monotonic(blocks_for=seconds)
        time.sleep(seconds)


# One for the process, since all its threads are suspended together.
running_clock = RunningClock()


def poll(
    interval: float, *, max_interval: float | None = None, timeout: float = math.inf, clock: Clock = running_clock
) -> Iterator[float]:
    """Yield the seconds waited so far, at once and then after each pause, until `timeout` has passed.

    Pauses start at `interval` seconds and grow to `max_interval`, if that is given. The `else` of a `for` loop over
    this runs on a timeout.
    """
    began = clock.monotonic()
    waited = 0.0
    while True:
        yield waited
        if waited >= timeout:
            return
        clock.sleep(interval)
        interval = min(interval * _BACKOFF_FACTOR, max_interval or interval)
        waited = clock.monotonic() - began
