"""Ctrl-C and SIGTERM in the caller of `launch(fn)`."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from fabricore._utils.env import read_variable
from fabricore.launch import signals
from fabricore.launch.supervisor import Supervisor


def sigterm_grace() -> float:
    value = read_variable("FABRICORE_SIGTERM_GRACE") or "15"
    try:
        return float(value)
    except ValueError:
        raise ValueError(f"FABRICORE_SIGTERM_GRACE={value!r} is not a number of seconds.") from None


class Interruptions:
    """Holds back Ctrl-C and SIGTERM during a launch, so that no number of them can cut the clean-up short."""

    def __init__(self) -> None:
        self.interrupts = self.terminations = 0
        self._passed_on = (0, 0)
        self._breaks_in = False
        self._grace = sigterm_grace()
        self._previous: dict[int, Any] = {}

    @property
    def any_so_far(self) -> bool:
        return bool(self.interrupts or self.terminations)

    @property
    def are_fatal(self) -> bool:
        return bool(self.interrupts or (self.terminations and not callable(self._previous[signal.SIGTERM])))

    def __enter__(self) -> "Interruptions":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            self.interrupts += 1
        else:
            self.terminations += 1
        if self._breaks_in and self.are_fatal:
            self._breaks_in = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def breaking_in(self) -> Iterator[None]:
        """For a long wait before any rank has started."""
        self._breaks_in = True
        try:
            yield
        finally:
            self._breaks_in = False

    def pass_on(self, supervisor: Supervisor) -> None:
        interrupts, terminations = self._passed_on
        self._passed_on = self.interrupts, self.terminations
        if self._passed_on[0] > interrupts:
            if not interrupts:
                supervisor.interrupt()
            if self.interrupts > 1:
                supervisor.kill_in(0)
        if self._passed_on[1] > terminations:
            # A caller that handles SIGTERM itself means to live on, so the ranks may take their time.
            supervisor.terminate(float("inf") if callable(self._previous[signal.SIGTERM]) else self._grace)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.terminations:
            signal.raise_signal(signal.SIGTERM)
            if not callable(self._previous[signal.SIGTERM]):
                raise signals.Terminated  # Process 1 of a container does not die of signals.
        if self.interrupts:
            if callable(handler := self._previous[signal.SIGINT]) and handler is not signal.default_int_handler:
                handler(signal.SIGINT, None)
            raise KeyboardInterrupt from None
