"""The caller's side of the console."""

import contextlib
import functools
import math
import os
import selectors
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from fabricore._utils.poll import running_clock
from fabricore.control.monitor import Monitor
from fabricore.launch.console.host import hosts, running_shell
from fabricore.launch.console.messages import ADDRESS, Attach, Attached, Detach, Publish, Read, Write, address_of
from fabricore.launch.console.terminal import Terminal
from fabricore.launch.forkserver import messages

_MESSAGE_SECONDS = 10.0  # For the rest of a message whose first bytes have come. Its sender may have been stopped.
_STEP_SECONDS = 1.0  # How long a rank keeps its turn after `next`. If its line takes longer, it may wait for another.


class Owner(Protocol):
    """What the console needs of its supervisor."""

    def interruptible(self) -> AbstractContextManager[None]: ...

    def catch_up(self) -> None: ...

    def quit(self, error: BaseException) -> None: ...


class Console:
    """Serves the ranks' requests, as part of the supervisor's steps. Debuggers get the terminal one at a time.

    Args:
        owner: The supervisor.
        selector: The supervisor's. It calls the data of each key that can be read.
        monitor: Pauses the deadlines of all ranks while a debugger is open.

    Attributes:
        variables: What the ranks need in their environment.
        services: By the type of a further request, a function that gets it and a function with which to reply.
    """

    def __init__(self, owner: Owner, selector: selectors.BaseSelector, monitor: Monitor) -> None:
        self.services: dict[type, Callable[[Any, Callable[[object], None]], None]] = {}
        self._owner = owner
        self._selector = selector
        self._monitor = monitor
        self._terminal = Terminal(selector, self._ask)
        self._listener = socket.socket(socket.AF_UNIX)
        self._connections: set[socket.socket] = set()
        # The debuggers that have stopped, in their order, and the one among them that has the terminal.
        self._debuggers: dict[socket.socket, Attach] = {}
        self._active: socket.socket | None = None
        # The rank that is stepping, and until when the others wait for its next stop.
        self._stepping: tuple[int | None, float] = (None, -math.inf)
        self._is_open = False
        self.allow_debuggers()
        self._folder = None if sys.platform == "linux" else tempfile.TemporaryDirectory()
        name = f"fabricore-console-{os.urandom(16).hex()}" if self._folder is None else f"{self._folder.name}/console"
        self.variables = {ADDRESS: name}
        self._listener.bind(address_of(name))
        self._listener.listen(socket.SOMAXCONN)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def allow_debuggers(self) -> None:
        """At the start of a launch or of a run."""
        self._refuses = self._had_post_mortem = False

    def refuse_debuggers(self) -> None:
        """Have the next step dismiss them all, because the ranks are to end. Any thread may call this."""
        self._refuses = True

    def step(self) -> None:
        """Give the terminal to the debugger whose turn it is, or take it back."""
        if not (self._debuggers or self._is_open):
            return
        for connection in list(self._debuggers) if self._refuses else ():
            self._hang_up(connection)
        if self._active is not None:
            return
        rank, until = self._stepping
        is_reserved = running_clock.monotonic() < until and not self._refuses
        for connection, request in self._debuggers.items():
            if request.rank == rank or not is_reserved:
                self._activate(connection, request)
                return
        if not is_reserved:
            self._leave()

    def close(self) -> None:
        if self._is_open:
            hosts[-1].leave_debugger()
        for connection in (self._listener, *self._connections):
            connection.close()
        if self._folder is not None:
            self._folder.cleanup()

    def _activate(self, connection: socket.socket, request: Attach) -> None:
        self._active, self._stepping = connection, (None, -math.inf)
        if not self._is_open:
            self._monitor.pause(True)
        self._owner.catch_up()
        if not self._is_open:
            self._is_open = True
            hosts[-1].enter_debugger(request.is_post_mortem)
        _reply(connection, Attached())

    def _leave(self) -> None:
        if self._is_open:
            self._is_open = False
            hosts[-1].leave_debugger()
            self._monitor.pause(False)

    def _accept(self) -> None:
        connection = self._listener.accept()[0]
        # An abstract address has no file permissions, so any local process can connect.
        if self._folder is None and messages.peer_uid(connection) != os.geteuid():
            connection.close()
            return
        connection.settimeout(_MESSAGE_SECONDS)
        self._connections.add(connection)
        self._selector.register(connection, selectors.EVENT_READ, functools.partial(self._read, connection))

    def _read(self, connection: socket.socket) -> None:
        try:
            request = messages.receive(connection)
        except (EOFError, TimeoutError):
            request = None
        match request:
            case _ if type(request) in self.services:
                self.services[type(request)](request, functools.partial(_reply, connection))
                return
            case Write(text):
                self._terminal.write(text)
                return
            case Read(prompt):
                self._terminal.read(prompt, functools.partial(_reply, connection))
                return
            # Ranks that run the same code fail alike, and one look at that is enough.
            case Attach(_, is_post_mortem) if not (is_post_mortem and self._had_post_mortem):
                self._had_post_mortem |= is_post_mortem
                self._debuggers[connection] = request
                return
            case Detach(how):
                self._detach(self._debuggers[connection], how)
            case Publish(method, arguments) if (shell := running_shell()) is not None:
                self._owner.catch_up()
                getattr(shell.display_pub, method)(**arguments)
        self._hang_up(connection)

    def _detach(self, debugger: Attach, how: str) -> None:
        if how == "step":
            self._stepping = debugger.rank, running_clock.monotonic() + _STEP_SECONDS
        elif how == "quit":
            self.refuse_debuggers()
            if (error := hosts[-1].quit_error(debugger.is_post_mortem)) is not None:
                self._owner.quit(error)

    def _ask(self, prompt: str) -> str:
        """`input`, which blocks the supervisor."""
        try:
            with self._owner.interruptible():
                return input(prompt)
        except KeyboardInterrupt:
            # The signal has been counted, and is forwarded in the next step.
            raise EOFError from None

    def _hang_up(self, connection: socket.socket) -> None:
        if connection is self._active:
            self._active = None
            self._terminal.cancel()
        self._debuggers.pop(connection, None)
        self._selector.unregister(connection)
        self._connections.remove(connection)
        connection.close()


def _reply(connection: socket.socket, message: object) -> None:
    # A rank that has died is reported by the reaper.
    with contextlib.suppress(OSError):
        messages.send(connection, message)
