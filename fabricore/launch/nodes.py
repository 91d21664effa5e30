"""Several nodes started by hand: their launchers meet at node 0's store before any rank starts."""

import contextlib
import os
import socket
import time
from collections import Counter
from typing import NamedTuple

import torch.distributed as dist

from fabricore._utils.text import name_ranks
from fabricore.control import store as link
from fabricore.control.events import EventLog, RankExit
from fabricore.control.monitor import Monitor
from fabricore.control.store import StoreConnection
from fabricore.control.watchdog import NOTICE_AFTER, log
from fabricore.errors import CollectiveTimeoutError, FabricoreError, UsageError
from fabricore.launch.config import LaunchConfig

# Node 0 serves a new store for every launch, so this prefix holds nothing from another.
PREFIX = "nodes"
_LINGER = 2.0
_process_token = os.urandom(8).hex()


class _Arrival(NamedTuple):
    node_rank: int
    num_nodes: int
    devices: int
    host: str
    process: str
    launch: str


def meet_nodes(plan: LaunchConfig, address: str, port: int) -> StoreConnection:
    """Wait until every node has come, in any order."""
    process, launch = f"{_process_token}{os.getpid()}", os.urandom(8).hex()
    me = _Arrival(plan.node_rank, plan.num_nodes, len(plan.devices), socket.gethostname(), process, launch)
    deadline = time.monotonic() + plan.timeout
    while True:
        # Node 0 comes in by the front door too. If it is one of two, it then meets the other.
        sentinel = link.await_server(address, port, plan.timeout, deadline)
        with contextlib.ExitStack() as stack, contextlib.suppress(dist.DistNetworkError):
            stack.enter_context(sentinel)
            store = dist.PrefixStore(PREFIX, link.client(address, port, plan.timeout))
            connection = StoreConnection(store, supervised=True, sentinel=sentinel, address=address)
            stack.callback(connection.close)
            if _wait_for_all(plan, me, connection, deadline):
                stack.pop_all()
                return connection


def _wait_for_all(plan: LaunchConfig, me: _Arrival, connection: StoreConnection, deadline: float) -> bool:
    """False if the store closes first. A node that is ahead reaches the store of the last launch."""
    arrivals = EventLog(connection.store, "arrivals")
    seen: list[_Arrival] = arrivals.read()
    is_old_store = any(other.process == me.process and other != me for other in seen)
    # If the sentinel reached the old store and the client the new one, this is a second visit.
    if not is_old_store and me not in seen:
        arrivals.add(me)
    notice_at, pause = time.monotonic() + NOTICE_AFTER, 0.002
    while connection.is_open():
        missing = [0]
        if not is_old_store:
            seen += arrivals.read()
            missing = sorted(set(range(plan.num_nodes)) - {arrival.node_rank for arrival in seen})
            # Whoever comes after all have started is alone in being wrong.
            _check(seen if me in seen[plan.num_nodes :] else seen[: plan.num_nodes], me, missing)
            if not missing:
                return True
        # Node 0 takes the store along when it gives up, so its verdict is left there for the others.
        if time.monotonic() > deadline or (not is_old_store and connection.store.check(["given up"])):
            if me.node_rank == 0:
                connection.store.set("given up", "")
                time.sleep(0.5)
            ranks = [node * me.devices + local for node in missing for local in range(me.devices)]
            raise CollectiveTimeoutError(
                f"{name_ranks(missing, 'node')} ({name_ranks(ranks)}) did not arrive within {plan.timeout:g} s. Start "
                f"the script on all {plan.num_nodes} nodes, each with its own NODE_RANK and the same MASTER_ADDR and "
                "MASTER_PORT.",
                ranks,
            )
        if time.monotonic() > notice_at:
            notice_at = float("inf")
            log.warning("node %d: waiting for %s, for a minute so far.", me.node_rank, name_ranks(missing, "node"))
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return False


def _check(arrivals: list[_Arrival], me: _Arrival, missing: list[int]) -> None:
    problem = None
    for node, count in Counter(arrival.node_rank for arrival in arrivals).items():
        if count > 1:
            hosts = " and ".join(arrival.host for arrival in arrivals if arrival.node_rank == node)
            absent = f", and {name_ranks(missing, 'node')} did not arrive" if missing else ""
            problem = f"Duplicate node rank: NODE_RANK={node} was given on {hosts}{absent}. Give each node its own."
    for other in arrivals:
        if (other.num_nodes, other.devices) != (me.num_nodes, me.devices):
            problem = (
                f"node {other.node_rank} has num_nodes={other.num_nodes} and devices={other.devices}, but node "
                f"{me.node_rank} has num_nodes={me.num_nodes} and devices={me.devices}. Make them the same."
            )
    if problem is not None:
        if me.node_rank == 0:
            time.sleep(0.5)  # The others must get to see it too.
        raise UsageError(problem)


def serve_nodes(plan: LaunchConfig, address: str, port: int) -> dist.Store:
    try:
        return link.serve(link.listen(address, port), address, plan.timeout)
    except FabricoreError as error:
        raise FabricoreError(f"{error} If that is this job, NODE_RANK=0 is a duplicate node rank.") from error


def check_out(plan: LaunchConfig, monitor: Monitor) -> None:
    """Node 0 keeps the store up until the others have left, or have had time to read how the launch ended."""
    monitor.post(RankExit(plan.ranks[0], socket.gethostname(), "left", {PREFIX: {}}))
    deadline = time.monotonic() + _LINGER
    while plan.node_rank == 0 and time.monotonic() < deadline:
        if sum(PREFIX in ended.sequence_numbers for ended in monitor.exits[:]) >= plan.num_nodes:
            return
        monitor.nudge()
        time.sleep(0.005)
