"""The caller's side of the console."""

import contextlib
import functools
import os
import selectors
import socket
import sys
from collections.abc import Callable

from fabricore.launch.console.display import running_shell
from fabricore.launch.console.messages import ADDRESS, Publish
from fabricore.launch.forkserver import messages

_MESSAGE_SECONDS = 10.0  # For the rest of a message whose first bytes have come. Its sender may have been stopped.


class Console:
    """Serves the ranks' requests, as part of the supervisor's steps.

    Args:
        selector: The supervisor's. It calls the data of each key that can be read.
        catch_up: Forwards all that the ranks have printed so far.

    Attributes:
        variables: What the ranks need in their environment.
    """

    def __init__(self, selector: selectors.BaseSelector, catch_up: Callable[[], None]) -> None:
        self.variables = {ADDRESS: ""}
        self._selector = selector
        self._catch_up = catch_up
        self._listener = socket.socket(socket.AF_UNIX)
        self._connections: set[socket.socket] = set()
        # Only Linux has addresses that leave no file behind.
        if sys.platform == "linux":
            name = self.variables[ADDRESS] = f"fabricore-console-{os.urandom(16).hex()}"
            self._listener.bind(f"\0{name}")
            self._listener.listen()
            selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def close(self) -> None:
        for connection in (self._listener, *self._connections):
            connection.close()

    def _accept(self) -> None:
        connection = self._listener.accept()[0]
        # An abstract address has no file permissions, so any local process can connect.
        if messages.peer_uid(connection) != os.geteuid():
            connection.close()
            return
        connection.settimeout(_MESSAGE_SECONDS)
        self._connections.add(connection)
        self._selector.register(connection, selectors.EVENT_READ, functools.partial(self._read, connection))

    def _read(self, connection: socket.socket) -> None:
        with contextlib.suppress(EOFError, TimeoutError):
            request: Publish = messages.receive(connection)
            self._catch_up()
            if (shell := running_shell()) is not None:
                getattr(shell.display_pub, request.method)(**request.arguments)
        self._hang_up(connection)

    def _hang_up(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        self._connections.remove(connection)
        connection.close()
