"""Choosing the network interface for gloo and NCCL, where the user has not."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

from fabricore._utils.env import where_unset

_SIOCGIFADDR = 0x8915  # Linux's ioctl for the IPv4 address of an interface.


def loopback_interfaces() -> dict[str, str]:
    """The variables that keep a group on one host from listening on the network."""
    name = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    return where_unset({"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name})


def interfaces_toward(address: str | None) -> dict[str, str]:
    """The variables that make a group on several hosts reachable.

    gloo listens on the address of the host's name, which on many hosts is loopback. In that case this names the
    interface that leads to `address`. NCCL finds a real interface by itself.
    """
    if address is None or _host_name_is_reachable():
        return {}
    with contextlib.suppress(OSError):
        family, _, _, _, target = socket.getaddrinfo(address, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # On a datagram socket this sends nothing, and only asks the routing table.
            return where_unset({"GLOO_SOCKET_IFNAME": _interface_with(probe)})
    return {}


def _host_name_is_reachable() -> bool:
    with contextlib.suppress(OSError):
        family, _, _, _, own = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind(own)
        return not ipaddress.ip_address(own[0]).is_loopback
    return False


def _interface_with(probe: socket.socket) -> str | None:
    packed = socket.inet_pton(probe.family, probe.getsockname()[0].partition("%")[0])
    if probe.family == socket.AF_INET6:
        rows = [line.split() for line in Path("/proc/net/if_inet6").read_text().splitlines()]
        return next((row[-1] for row in rows if row[0] == packed.hex()), None)
    for _, name in socket.if_nameindex():
        with contextlib.suppress(OSError):
            if fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == packed:
                return name
    return None
