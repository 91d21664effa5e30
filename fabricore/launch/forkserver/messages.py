"""Pickled messages, with descriptors, over Unix sockets between the processes of one launch."""

import os
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

_LENGTH = struct.Struct("<Q")


def send(connection: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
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
        try:
            first, passed, _, _ = socket.recv_fds(connection, len(head), 8)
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
    while buffer:
        try:
            count = connection.recv_into(buffer)
        except ConnectionError as error:
            raise EOFError from error
        if not count:
            raise EOFError
        buffer = buffer[count:]
