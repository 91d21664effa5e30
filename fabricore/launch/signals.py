"""The signals that end a rank while still letting its `finally` blocks run."""

import os
import signal
import sys
from collections.abc import Callable
from types import FrameType

# Not SIGTERM or SIGINT: the user's handlers for those may save with collectives, or only set a flag.
STOP = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2


class Stopped(SystemExit):
    """Unwinds a busy rank because another has failed."""

    def __init__(self) -> None:
        super().__init__(1)


class Terminated(SystemExit):
    """Unwinds a rank that got SIGTERM and has no handler of its own."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


def raise_on_stop(
    make_error: Callable[[], BaseException | None] = Stopped, ambient: BaseException | None = None
) -> None:
    """The supervisor repeats the signal, so it can be ignored while the rank is cleaning up anyway."""
    raised = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal raised
        if not raised and sys.exc_info()[1] in (None, ambient) and (error := make_error()) is not None:
            raised = True
            raise error

    signal.signal(STOP, handle)


def raise_on_sigterm() -> None:
    rank = os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        if os.getpid() != rank:
            die_of_sigterm()
        # A scheduler signals the rank and the caller, which passes it on. Once is enough.
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise Terminated

    signal.signal(signal.SIGTERM, handle)


def die_of_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
