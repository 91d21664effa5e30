"""The messages between the caller and its fork server or reaper, and how any message of a launch is sent.

A message is a pickled dataclass behind its length, on a Unix socket, and may bring file descriptors along. The
messages between the caller and a rank are in `processes.messages`, because they need torch and the reaper must not.
"""

import os
import pickle
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fabricore.launch.installed import Stamp

_LENGTH = struct.Struct("<Q")  # The bytes of the pickle that follows.
_CREDENTIALS = struct.Struct("3i")  # Linux's `struct ucred`: process id, user id and group id.
_MAX_DESCRIPTORS = 8  # In one message. `StartRank` has the most, which is four.


@dataclass(frozen=True)
class Preload:
    """From the caller to an idle fork server: import what these ranks did, so that later ones need not."""

    modules: list[str]


@dataclass(frozen=True)
class BeginLaunch:
    """From the caller to an idle fork server: be the reaper of a launch on this connection."""


@dataclass(frozen=True)
class Command:
    """A program to run as a rank. If the rank has a control socket, its descriptor is added to `arguments`."""

    arguments: list[str]
    environment: dict[str, str]
    directory: str | None


@dataclass(frozen=True)
class StartRank:
    """From the caller to the reaper, with the rank's stdin, stdout, stderr and, if it has one, its control socket."""

    rank: int
    # `None` for a rank that is a plain fork of the reaper.
    command: Command | None


@dataclass(frozen=True)
class SignalRank:
    """From the caller to the reaper. Only a rank's parent knows for sure that its id has not been reused."""

    rank: int
    number: int
    # Spare a rank that has no handler for the signal, and would die of it.
    only_if_handled: bool = False


@dataclass(frozen=True)
class Ready:
    """From the reaper to the caller: ranks can be started, and will be cleaned up."""

    # A new fork server tells these: why it could not import what the user has named, and the files of what it could.
    warnings: list[str] = field(default_factory=list)
    files: dict[str, Stamp] = field(default_factory=dict)


@dataclass(frozen=True)
class RankStarted:
    """From the reaper to the caller, in answer to `StartRank`."""

    rank: int
    pid: int


@dataclass(frozen=True)
class StartFailed:
    """From the reaper to the caller: the system refused a new process."""

    rank: int
    error: OSError


@dataclass(frozen=True)
class RankExited:
    """From the reaper to the caller: a rank's process has ended."""

    rank: int
    # Negative for a signal.
    exitcode: int


def send(connection: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    """Send one message. The receiver gets its own copies of `descriptors`."""
    data = pickle.dumps(message, 5)
    if descriptors:
        socket.send_fds(connection, [_LENGTH.pack(len(data))], descriptors)
        connection.sendall(data)
    else:
        connection.sendall(_LENGTH.pack(len(data)) + data)


def receive(connection: socket.socket, descriptors: list[int] | None = None) -> Any:
    """The next message. Its descriptors are added to `descriptors`. Raises `EOFError` if the other end is gone."""
    head = bytearray(_LENGTH.size)
    first = b""
    if descriptors is not None:
        # Descriptors arrive with the first bytes of the length, and a plain `recv` of those would discard them.
        try:
            first, passed, _, _ = socket.recv_fds(connection, len(head), _MAX_DESCRIPTORS)
        except ConnectionError as error:
            raise EOFError from error
        for descriptor in passed:
            os.set_inheritable(descriptor, False)
        descriptors.extend(passed)
        head[: len(first)] = first
    receive_into(connection, memoryview(head)[len(first) :])
    data = bytearray(_LENGTH.unpack(head)[0])
    receive_into(connection, memoryview(data))
    return pickle.loads(data)


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    """Fill all of `buffer`. Raises `EOFError` if the other end is gone before that."""
    while buffer:
        try:
            count = connection.recv_into(buffer)
        except ConnectionError as error:
            raise EOFError from error
        if not count:
            raise EOFError
        buffer = buffer[count:]


def peer_pid(connection: socket.socket) -> int:
    """The id of the process at the other end of a Unix socket. Only Linux tells it this way."""
    return _credentials(connection)[0]


def peer_uid(connection: socket.socket) -> int:
    """The user whose process that is."""
    return _credentials(connection)[1]


def _credentials(connection: socket.socket) -> tuple[int, ...]:
    return _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
