"""How many bytes a group's connections have carried, which tells a slow link from a dead one."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

# `tcpi_bytes_acked` and `tcpi_bytes_received` in Linux's `struct tcp_info`.
_COUNTERS = struct.Struct("120xQQ")


def _sockets() -> dict[str, int]:
    """A descriptor of each of this process's sockets, by a name that no other socket has. Empty without /proc."""
    found = {}
    with contextlib.suppress(OSError):
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if (name := os.readlink(f"/proc/self/fd/{descriptor}")).startswith("socket:"):
                    found[name] = int(descriptor)
    return found


class Traffic:
    """gloo has no counters and does not show its sockets, so this notes which ones it opens and asks the kernel."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    @contextlib.contextmanager
    def connecting(self) -> Iterator[None]:
        """A block whose new sockets are the group's."""
        before = _sockets().keys()
        yield
        self._names |= _sockets().keys() - before

    def bytes_moved(self) -> int:
        """In both directions, so far."""
        total = 0
        for descriptor in [descriptor for name, descriptor in _sockets().items() if name in self._names]:
            with (
                contextlib.suppress(OSError, struct.error),
                socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as duplicate,
            ):
                total += sum(
                    _COUNTERS.unpack(duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTERS.size))
                )
        return total
