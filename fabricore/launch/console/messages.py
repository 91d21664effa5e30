"""What a rank asks of the caller's console, and how it connects."""

import socket
import sys
from dataclasses import dataclass
from typing import Any, Literal

from fabricore._utils.env import read_variable

# The variable that holds the name of the console's socket.
ADDRESS = "FABRICORE_CONSOLE"


@dataclass(frozen=True)
class Publish:
    """Call a method of the notebook's display publisher. The caller hangs up once it has."""

    method: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Attach:
    """A debugger has stopped. The caller answers `Attached` when its turn has come, or else hangs up."""

    rank: int
    is_post_mortem: bool


@dataclass(frozen=True)
class Attached:
    """The debugger has the terminal, and all deadlines are paused."""


@dataclass(frozen=True)
class Write:
    """Whole lines from the debugger."""

    text: str


@dataclass(frozen=True)
class Read:
    """The debugger waits for a `Line`."""

    prompt: str


@dataclass(frozen=True)
class Line:
    """What the user has typed. It is empty at the end of the input, and `None` if there is no terminal."""

    text: str | None


@dataclass(frozen=True)
class Detach:
    """The user has let the rank go on, or has quit. The caller hangs up."""

    how: Literal["continue", "step", "quit"]


def address_of(name: str) -> str:
    """Only Linux has addresses that leave no file behind. Elsewhere the name is a path."""
    return f"\0{name}" if sys.platform == "linux" else name


def connect(name: str | None = None) -> socket.socket | None:
    """A new connection to the console of that name or of the environment, or `None` if no caller serves one."""
    if (name := name or read_variable(ADDRESS)) is None:
        return None
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)
    if connection.connect_ex(address_of(name)):
        connection.close()
        return None
    return connection
