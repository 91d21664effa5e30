"""Reaching the key-value store through which ranks find each other and publish events."""

import contextlib
import errno
import ipaddress
import select
import socket
from dataclasses import dataclass, field, replace
from datetime import timedelta

import torch.distributed as dist

from fabricore._utils.env import read_variable
from fabricore._utils.poll import poll, running_clock
from fabricore._utils.timeouts import torch_timeout
from fabricore._utils.torch_compat import torch_is_at_least
from fabricore.control.signing import Signer
from fabricore.errors import CollectiveTimeoutError, FabricoreError

# `port:prefix` of the store that fabricore's launcher serves to its ranks.
LAUNCHER_STORE = "FABRICORE_STORE"
DEFAULT_PREFIX = "fabricore"  # Keeps our keys apart from torch's in a store that is shared with it.

_EVERY_INTERFACE = "0.0.0.0"
_FIRST_RETRY_SECONDS = 0.002  # Ranks that start together find the server within milliseconds.
_LONGEST_RETRY_SECONDS = 0.25  # Node 0 may be started minutes after the others.
_CONNECT_SECONDS = 5.0  # For one attempt. A host that is still booting may not answer at all.


@dataclass
class StoreConnection:
    """A store, and what this process knows about its server."""

    store: dist.Store
    # Whether the store ends with this process.
    serves: bool = False
    # Whether a launcher of ours serves the store, which then holds nothing from another run.
    supervised: bool = False
    # An idle socket to the server, which becomes readable when the server goes away. Polling it is silent, whereas a
    # call to a store that is gone prints a C++ stack.
    sentinel: socket.socket | None = None
    signer: Signer = field(default_factory=Signer)

    def server_address(self) -> str | None:
        """The number by which this process has reached the server over the network, if it has."""
        with contextlib.suppress(OSError):
            if self.sentinel is not None and not is_loopback(address := self.sentinel.getpeername()[0]):
                return str(address)
        return None

    def is_open(self) -> bool:
        """Whether the server is still there, as far as this process can tell without calling it."""
        if self.sentinel is None:
            return True
        poller = select.poll()
        poller.register(self.sentinel, select.POLLIN)
        return not poller.poll(0)

    def close(self) -> None:
        if self.sentinel is not None:
            self.sentinel.close()
        # A torch store has no `close`. It disconnects, and stops its server, when its last reference goes.
        vars(self).pop("store", None)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def address_for_nodes(address: str) -> str:
    """Where rank 0 serves the store of several nodes.

    As in torch, it may call itself `localhost` while the others have its real address. A loopback address in numbers
    keeps the store off the network, and is how to try several nodes on one machine.
    """
    return _EVERY_INTERFACE if address == "localhost" else address


def listen(address: str, port: int) -> socket.socket:
    """Listen on `address` if it is loopback, else on every interface."""
    try:
        if is_loopback(address):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            return socket.create_server((address, port), family=family, backlog=1024)
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        return socket.create_server(("", port), backlog=4096)
    except OSError as error:
        reason = "is already in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error.strerror})"
        raise FabricoreError(f"MASTER_PORT {port} {reason}. Choose another port, or end what holds it.") from error


def serve(listener: socket.socket, address: str, timeout: float) -> dist.TCPStore:
    """Run a store on the socket, which it takes over."""
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address if is_loopback(address) else "127.0.0.1",
        port,
        is_master=True,
        timeout=torch_timeout(timeout),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=_uses_libuv(address),
    )


def _uses_libuv(address: str) -> bool:
    """Whether to use the libuv server. It scales to thousands of ranks, but leaves two descriptors open for good."""
    # In old versions it cannot take over a socket, and in new ones there is no other server.
    return torch_is_at_least("2.16" if is_loopback(address) else "2.8")


def connect(address: str, port: int, rank: int, timeout: float) -> StoreConnection:
    """Join the store at `address`. Rank 0 serves it, unless a launcher does."""
    launcher_port, _, prefix = (read_variable(LAUNCHER_STORE) or "").partition(":")
    if launcher_port == str(port):
        if is_loopback(address):
            return StoreConnection(dist.PrefixStore(prefix, client(address, port, timeout)), supervised=True)
        # The launcher on another host may end before this rank does.
        return replace(_watched_client(address, port, timeout, prefix), supervised=True)
    if rank != 0 or read_variable("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _watched_client(address, port, timeout, DEFAULT_PREFIX)
    try:
        server = serve(listen(address, port), address, timeout)
    except FabricoreError as busy:
        try:
            # A reference to an earlier group keeps its server alive. If that is what holds the port, share it.
            server = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, multi_tenant=True)
        except RuntimeError:
            raise busy from None
    return StoreConnection(dist.PrefixStore(DEFAULT_PREFIX, server), serves=True)


def _watched_client(address: str, port: int, timeout: float, prefix: str) -> StoreConnection:
    sentinel = await_server(address, port, timeout)
    try:
        store = dist.PrefixStore(prefix, client(address, port, timeout))
    except BaseException:
        sentinel.close()
        raise
    return StoreConnection(store, sentinel=sentinel)


def adopt(store: dist.Store, timeout: float) -> StoreConnection:
    """Use the store of a group that someone else made."""
    inner = store
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    if not isinstance(inner, dist.TCPStore):
        return StoreConnection(dist.PrefixStore(DEFAULT_PREFIX, store))
    # A client of our own does not keep their server alive after they destroy their group.
    return connect(inner.host, inner.port, rank=-1, timeout=timeout)


def client(address: str, port: int, timeout: float) -> dist.TCPStore:
    """Connect to a server that is known to be up."""
    return dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=max(timeout, 30)))


def await_server(address: str, port: int, timeout: float, deadline: float | None = None) -> socket.socket:
    """Connect as soon as something listens. The store's own retries sleep for seconds and ignore Ctrl-C."""
    remaining = timeout if deadline is None else deadline - running_clock.monotonic()
    for _ in poll(_FIRST_RETRY_SECONDS, max_interval=_LONGEST_RETRY_SECONDS, timeout=remaining):
        try:
            running_clock.monotonic(blocks_for=_CONNECT_SECONDS)
            connection = socket.create_connection((address, port), timeout=min(timeout, _CONNECT_SECONDS))
        except OSError as error:
            problem = str(error)
        else:
            # The server of an earlier group may close just now, and the connection then has no peer.
            with contextlib.suppress(OSError):
                # Connecting to a free port on this host can, rarely, pick that very port and connect to itself.
                if connection.getsockname() != connection.getpeername():
                    return connection
            connection.close()
            problem = "nothing listens there"
    raise CollectiveTimeoutError(
        f"rank 0 (node 0) did not answer at {address}:{port} within {timeout:g} s: {problem}. "
        "Check that it was started, and that MASTER_ADDR and MASTER_PORT are the same everywhere. If it calls itself "
        "localhost, it answers other hosts only when it knows of them, from `num_nodes` or LOCAL_WORLD_SIZE.",
        [0],
    )


def delete_keys(store: dist.Store, *keys: str) -> None:
    """Keys are only deleted to save room, so a store that cannot do it keeps them."""
    with contextlib.suppress(RuntimeError):
        for key in keys:
            store.delete_key(key)
