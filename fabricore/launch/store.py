"""The store that the caller serves to its ranks, and the variables that tell them where it is.

The store lives in the caller and not in rank 0, so it outlasts any rank and can tell the others of a rank's death.
When several nodes are started by hand, the caller on node 0 serves it. The callers of all nodes then meet there, and
check that their settings agree, before any rank starts.
"""

import contextlib
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch.distributed as dist

from fabricore._utils import trace_file
from fabricore._utils.env import object_limit, read_integer, read_variable, wants_shared_memory
from fabricore._utils.poll import poll, running_clock
from fabricore._utils.text import name_ranks
from fabricore.control.events import EventLog, RankExit
from fabricore.control.key_file import new_secret
from fabricore.control.monitor import Monitor
from fabricore.control.network import loopback_interfaces
from fabricore.control.signing import SECRET, Signer
from fabricore.control.store import (
    LAUNCHER_STORE,
    StoreConnection,
    address_for_nodes,
    await_server,
    client,
    listen,
    serve,
)
from fabricore.control.watchdog import NOTICE_AFTER, log
from fabricore.errors import CollectiveTimeoutError, FabricoreError, UsageError
from fabricore.launch.config import LaunchConfig

LOOPBACK = "127.0.0.1"
# The variable that tells a rank how often the ranks have been started again.
RESTART_COUNT = "FABRICORE_RESTART_COUNT"
# A rank that has joined its world sets this variable to its process id. A program that the rank starts inherits RANK
# and the rest, and learns from this one that they are not meant for it.
RANK_PROCESS = "FABRICORE_RANK_PROCESS"

# The prefix of all keys in a launch of several nodes. It can be fixed, since node 0 serves a new store for each launch.
_NODES_PREFIX = "nodes"
# The key that node 0 sets when it stops waiting for the other nodes.
_GIVEN_UP_KEY = "given up"

# How long nodes get to meet at a loopback address, which only those on one machine can. It covers their imports.
LOOPBACK_MEETING_SECONDS = 10.0

_FIRST_POLL_SECONDS = 0.002  # Nodes that were started together arrive within milliseconds of each other.
_LONGEST_POLL_SECONDS = 0.1  # Keeps a long wait from loading the store.
_ERROR_LINGER_SECONDS = 0.5  # Node 0 keeps the store up for several polls, so that the others raise the same error.
_LATE_NODE_SECONDS = 15.0  # How long after the others a node that was started with them may still be importing.
_EXIT_LINGER_SECONDS = 2.0  # The longest that node 0 keeps the store up for others to read how the launch ended.
_LAST_READ_SECONDS = 0.1  # A node reads the log once more after it has published that it has left.
_EXIT_POLL_SECONDS = 0.005  # Short, because this wait delays the return of `launch`.

# Identifies this process, and so is shared by all its launches on purpose: they add to one trace file, and a node
# recognises by it a store that is left from its own previous launch.
_PROCESS_TOKEN = os.urandom(8).hex()


@dataclass(frozen=True)
class LaunchStore:
    """The caller's connection to the store of one launch, and the monitor that reads the ranks' events from it."""

    config: LaunchConfig
    address: str
    port: int
    prefix: str
    connection: StoreConnection
    monitor: Monitor
    trace_path: str | None

    def variables(self, rank: int, restart_count: int = 0) -> dict[str, str]:
        """The environment variables that make a process the given global rank."""
        config = self.config
        values: dict[str, object] = {
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
            "RANK": rank,
            "WORLD_SIZE": config.world_size,
            "LOCAL_RANK": rank - config.ranks[0],
            "LOCAL_WORLD_SIZE": len(config.devices),
            "NODE_RANK": config.node_rank,
            LAUNCHER_STORE: f"{self.port}:{self.prefix}",
            RESTART_COUNT: restart_count,
            # The caller may itself be a rank of another world, whose mark must not be inherited.
            RANK_PROCESS: "",
        }
        if config.num_nodes == 1:
            values[SECRET] = self.connection.signer.secret
            values.update(loopback_interfaces())
            if self.trace_path is not None:
                values.update({trace_file.TRACE: self.trace_path, trace_file.RUN: f"{_PROCESS_TOKEN}:{self.prefix}"})
        return {name: str(value) for name, value in values.items()}

    def summarise_trace(self) -> None:
        """Sum up what the ranks have written to the trace file, if FABRICORE_TRACE is set. Call it once they end."""
        if self.trace_path is not None and self.config.num_nodes == 1:
            trace_file.TraceFile(self.trace_path, _PROCESS_TOKEN, self.prefix).summarise()


def check_variables(config: LaunchConfig) -> None:
    """Raise here, before any process starts, for a bad variable that would otherwise fail on every rank."""
    wants_shared_memory()
    object_limit()
    trace_file.trace_path()
    _port(config)
    unset = [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if not read_variable(name)]
    if config.num_nodes > 1 and unset:
        raise UsageError(
            f"num_nodes={config.num_nodes} needs {', '.join(unset)}. On every node set MASTER_ADDR to the address of "
            "node 0, MASTER_PORT to a free port there, and NODE_RANK to the node's own number."
        )


def _port(config: LaunchConfig) -> int:
    """The port that the user has chosen, or 0 for any free one."""
    # In a program that a rank has started, MASTER_PORT is taken by that rank's world.
    value = None if read_variable(RANK_PROCESS) else read_variable("MASTER_PORT")
    return 0 if value is None else read_integer("MASTER_PORT", value, 0 if config.num_nodes == 1 else 1, 65535)


@contextlib.contextmanager
def open_launch_store(config: LaunchConfig) -> Iterator[LaunchStore]:
    """Serve or join the store for the length of the block. With several nodes, this waits until all have come."""
    port = _port(config)
    with contextlib.ExitStack() as stack:
        if config.num_nodes == 1:
            # Binding to port 0 and handing the socket over leaves no moment at which another launch could take it.
            listener = listen(LOOPBACK, port)
            address, port, prefix = LOOPBACK, listener.getsockname()[1], os.urandom(8).hex()
            connection = StoreConnection(
                dist.PrefixStore(prefix, serve(listener, address, config.timeout)),
                serves=True,
                supervised=True,
                signer=Signer(new_secret()),
            )
        else:
            address, prefix = (read_variable("MASTER_ADDR") or "").strip("[]"), _NODES_PREFIX
            if config.node_rank == 0:
                stack.callback(StoreConnection(_serve_nodes(config, address_for_nodes(address), port)).close)
            join = _join_nodes_on_localhost if address == "localhost" else _join_nodes
            connection = join(config, address, port)
        stack.callback(connection.close)
        monitor = Monitor(connection, None, config.world_size)
        stack.callback(monitor.stop)
        if config.num_nodes > 1:
            stack.callback(_leave_nodes, config, monitor, connection)
        yield LaunchStore(config, address, port, prefix, connection, monitor, trace_file.trace_path())


@dataclass(frozen=True)
class _NodeInfo:
    """What the caller of each node publishes when it arrives."""

    node_rank: int
    num_nodes: int
    devices: int
    host: str
    # Random tokens. An entry of the same process but another launch shows that the store is an old one.
    process: str
    launch: str


def _serve_nodes(config: LaunchConfig, address: str, port: int) -> dist.Store:
    try:
        return serve(listen(address, port), address, config.timeout)
    except FabricoreError as error:
        raise FabricoreError(f"{error} If that is this job, NODE_RANK=0 is a duplicate node rank.") from error


def loopback_problem(address: str) -> str:
    """What to tell a user whose world has several nodes, and a MASTER_ADDR that leads to none of the others."""
    return (
        f"MASTER_ADDR={address} makes each node look for rank 0 on itself, but this job has several nodes. Set "
        "MASTER_ADDR to the name or address of rank 0's host, on every node."
    )


def _join_nodes_on_localhost(config: LaunchConfig, address: str, port: int) -> StoreConnection:
    """Most likely the address is left from a script for one node, so do not wait long for nodes that cannot come."""
    try:
        return _join_nodes(replace(config, timeout=min(config.timeout, LOOPBACK_MEETING_SECONDS)), address, port)
    except CollectiveTimeoutError as error:
        hint = f"If all nodes are on this machine, write {LOOPBACK}."
        raise CollectiveTimeoutError(f"{loopback_problem(address)} {hint} {error}", error.missing_ranks) from None


def _join_nodes(config: LaunchConfig, address: str, port: int) -> StoreConnection:
    """Connect to node 0's store, and wait until every node has come, in any order."""
    process, launch = f"{_PROCESS_TOKEN}{os.getpid()}", os.urandom(8).hex()
    me = _NodeInfo(config.node_rank, config.num_nodes, len(config.devices), socket.gethostname(), process, launch)
    deadline = running_clock.monotonic() + config.timeout
    while True:
        # Node 0 connects through MASTER_ADDR like every other node. If two hosts were both given NODE_RANK=0, they
        # then reach the same store and the duplicate is reported.
        sentinel = await_server(address, port, config.timeout, deadline)
        with contextlib.ExitStack() as stack, contextlib.suppress(dist.DistNetworkError):
            stack.enter_context(sentinel)
            store = dist.PrefixStore(_NODES_PREFIX, client(address, port, config.timeout))
            connection = StoreConnection(store, supervised=True, sentinel=sentinel)
            stack.callback(connection.close)
            if _wait_for_nodes(config, me, connection, deadline):
                stack.pop_all()
                return connection


def _wait_for_nodes(config: LaunchConfig, me: _NodeInfo, connection: StoreConnection, deadline: float) -> bool:
    """Publish this node and wait for the others. Returns `False` if the store closes first.

    A node that is ahead of node 0 reaches the store of the previous launch. It then waits for that store to close.
    """
    arrivals = EventLog(connection.store, "arrivals", connection.signer)
    seen: list[_NodeInfo] = arrivals.read()
    is_old_store = any(other.process == me.process and other != me for other in seen)
    # If the sentinel reached the old store and the client the new one, this is a second visit to the new one.
    if not is_old_store and me not in seen:
        arrivals.add(me)
    has_warned = False
    for waited in poll(_FIRST_POLL_SECONDS, max_interval=_LONGEST_POLL_SECONDS):
        if not connection.is_open():
            break
        missing = [0]
        if not is_old_store:
            seen += arrivals.read()
            missing = sorted(set(range(config.num_nodes)) - {node.node_rank for node in seen})
            if missing and arrivals.foreign_entries:
                if me.node_rank == 0:
                    _linger_for_late_nodes(arrivals, config.num_nodes - len(seen))
                raise UsageError(f"Another node's messages have a wrong signature. {connection.signer.advice}")
            # A surplus node that comes after the others have started fails alone, and leaves their launch running.
            _check_nodes(seen if me in seen[config.num_nodes :] else seen[: config.num_nodes], me, missing)
            if not missing:
                return True
        # The store ends when node 0 gives up. It says so first, or the others would report node 0 as the missing one.
        if running_clock.monotonic() > deadline or (not is_old_store and connection.store.check([_GIVEN_UP_KEY])):
            if me.node_rank == 0:
                connection.store.set(_GIVEN_UP_KEY, "")
                time.sleep(_ERROR_LINGER_SECONDS)
            ranks = [node * me.devices + local for node in missing for local in range(me.devices)]
            raise CollectiveTimeoutError(
                f"{name_ranks(missing, 'node')} ({name_ranks(ranks)}) did not arrive within {config.timeout:g} s. "
                f"Start the script on all {config.num_nodes} nodes, each with its own NODE_RANK and the same "
                "MASTER_ADDR and MASTER_PORT.",
                ranks,
            )
        if waited > NOTICE_AFTER and not has_warned:
            has_warned = True
            log.warning("node %d: waiting for %s, for a minute so far.", me.node_rank, name_ranks(missing, "node"))
    return False


def _linger_for_late_nodes(arrivals: EventLog, unseen: int) -> None:
    """A node that found the store closed would wait for the whole timeout, and never learn why the job has stopped."""
    for _ in poll(_LONGEST_POLL_SECONDS, timeout=_LATE_NODE_SECONDS):
        unseen -= len(arrivals.read())
        if unseen <= arrivals.foreign_entries:
            break
    time.sleep(_ERROR_LINGER_SECONDS)


def _check_nodes(nodes: list[_NodeInfo], me: _NodeInfo, missing: list[int]) -> None:
    """Raise `UsageError` if two nodes have the same number, or if one differs from this node in its sizes."""
    problem = None
    for node_rank, count in Counter(node.node_rank for node in nodes).items():
        if count > 1:
            hosts = " and ".join(node.host for node in nodes if node.node_rank == node_rank)
            absent = f", and {name_ranks(missing, 'node')} did not arrive" if missing else ""
            problem = (
                f"Duplicate node rank: NODE_RANK={node_rank} was given on {hosts}{absent}. Give each node its own."
            )
    for other in nodes:
        if (other.num_nodes, other.devices) != (me.num_nodes, me.devices):
            problem = (
                f"node {other.node_rank} has num_nodes={other.num_nodes} and devices={other.devices}, but node "
                f"{me.node_rank} has num_nodes={me.num_nodes} and devices={me.devices}. Make them the same."
            )
    if problem is not None:
        if me.node_rank == 0:
            time.sleep(_ERROR_LINGER_SECONDS)
        raise UsageError(problem)


def _leave_nodes(config: LaunchConfig, monitor: Monitor, connection: StoreConnection) -> None:
    """Publish that this node has left. Node 0 then keeps the store up until all have, or for a short time.

    A call to a store that closes meanwhile prints a C++ stack. So the others fall silent, and wait for it to close
    before their next launch can connect.
    """
    # The prefix stands where the name of a communicator would, which tells this event from those of ranks.
    monitor.post(RankExit(config.ranks[0], socket.gethostname(), "left", {_NODES_PREFIX: {}}))
    if config.node_rank != 0:
        monitor.stop()
        for _ in poll(_EXIT_POLL_SECONDS, timeout=_EXIT_LINGER_SECONDS):
            if not connection.is_open():
                break
        return
    for _ in poll(_EXIT_POLL_SECONDS, timeout=_EXIT_LINGER_SECONDS):
        if sum(_NODES_PREFIX in event.sequence_numbers for event in monitor.exits) >= config.num_nodes:
            time.sleep(_LAST_READ_SECONDS)
            return
        monitor.nudge()
