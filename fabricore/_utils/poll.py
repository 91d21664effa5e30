"""The one way to wait for a condition that nothing signals."""

import math
import time
from collections.abc import Iterator
from typing import Protocol

_BACKOFF_FACTOR = 1.3  # Small enough that a wait overshoots its condition by at most a third.


class Clock(Protocol):
    """The part of the `time` module that waiting needs. Tests pass one that only pretends to sleep."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


def poll(
    interval: float, *, max_interval: float | None = None, timeout: float = math.inf, clock: Clock = time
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
