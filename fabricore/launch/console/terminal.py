"""In the caller: showing a debugger's text to the user, and reading the user's lines."""

import builtins
import contextlib
import os
import select
import selectors
import sys
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import TextIO

from fabricore.launch.console.messages import Line


class Terminal:
    """The standard input is read when it is ready, so that the supervisor goes on while the user thinks.

    Args:
        selector: The supervisor's.
        ask: Calls `input`, for a program such as Jupyter that has replaced it or the stream.
    """

    def __init__(self, selector: selectors.BaseSelector, ask: Callable[[str], str]) -> None:
        self._selector = selector
        self._ask = ask
        # Lines that were typed ahead.
        self._unread = b""
        self._waits_on: int | None = None
        self._has_answered = False

    def write(self, text: str) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError), contextlib.ExitStack() as stack:
            stream: TextIO = sys.stdout
            descriptor = input_descriptor()
            if descriptor is not None and os.isatty(descriptor) and not (stream and stream.isatty()):
                # Under `> log`, nobody would see the prompt.
                stream = stack.enter_context(open(os.ttyname(descriptor), "w", errors="replace", opener=_no_control))
            stream.write(text)
            stream.flush()

    def read(self, prompt: str, answer: Callable[[Line], None]) -> None:
        """Call `answer` with the user's next line, now or in a later step."""
        self.cancel()
        if (descriptor := input_descriptor()) is None:
            answer(self._ask_host(prompt))
        elif os.isatty(descriptor) or self._has_answered or _is_ready(descriptor):
            self.write(prompt)
            self._answer_or_wait(descriptor, answer)
        else:
            # A pipe that holds no commands may well stay open and silent for ever.
            answer(Line(None))

    def cancel(self) -> None:
        """Stop waiting for a line."""
        if self._waits_on is not None:
            self._selector.unregister(self._waits_on)
            self._waits_on = None

    def _ask_host(self, prompt: str) -> Line:
        try:
            return Line(self._ask(prompt) + "\n")
        except EOFError:
            return Line("")
        except (OSError, RuntimeError, ValueError):
            # A notebook that is run without a user raises a `NotImplementedError`, and so do the likes of it.
            return Line(None)

    def _answer_or_wait(self, descriptor: int, answer: Callable[[Line], None]) -> None:
        def on_readable() -> None:
            self.cancel()
            try:
                data = os.read(descriptor, select.PIPE_BUF)
            except OSError:
                data = b""
            if data or self._unread:
                self._unread += data or b"\n"
                self._answer_or_wait(descriptor, answer)
            else:
                answer(Line("" if self._has_answered or os.isatty(descriptor) else None))

        line, end, rest = self._unread.partition(b"\n")
        if end:
            self._unread, self._has_answered = rest, True
            answer(Line((line + end).decode(sys.stdin.encoding, "replace")))
        else:
            self._waits_on = descriptor
            self._selector.register(descriptor, selectors.EVENT_READ, on_readable)


def input_descriptor() -> int | None:
    """That of the standard input, if `input` reads from there."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return sys.stdin.fileno() if isinstance(builtins.input, BuiltinFunctionType) else None
    return None


def _is_ready(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(0))


def _no_control(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOCTTY)
