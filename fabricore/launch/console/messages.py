"""What a rank asks of the caller's console, and how it connects."""

import socket
from dataclasses import dataclass
from typing import Any

from fabricore._utils.env import read_variable

# The variable that holds the name of the console's socket.
ADDRESS = "FABRICORE_CONSOLE"


@dataclass(frozen=True)
class Publish:
    """Call a method of the notebook's display publisher. The caller hangs up once it has."""

    method: str
    arguments: dict[str, Any]


def connect() -> socket.socket | None:
    """A new connection to the console, or `None` if no caller of ours serves one."""
    if (name := read_variable(ADDRESS)) is None:
        return None
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)
    if connection.connect_ex(f"\0{name}"):
        connection.close()
        return None
    return connection
