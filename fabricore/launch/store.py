"""The store that a launcher serves to its ranks, and the variables that tell them where it is."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch.distributed as dist

from fabricore._utils import trace_file
from fabricore._utils.env import object_limit, read_integer, read_variable, wants_shared_memory
from fabricore.control import store as link
from fabricore.control.monitor import Monitor
from fabricore.control.network import loopback_interfaces
from fabricore.control.store import StoreConnection
from fabricore.errors import UsageError
from fabricore.launch import nodes
from fabricore.launch.config import LaunchConfig

LOOPBACK = "127.0.0.1"
RESTART_COUNT = "FABRICORE_RESTART_COUNT"
# Set by a rank that has joined its world. A program that it starts inherits its variables, but not its place.
RANK_PROCESS = "FABRICORE_RANK_PROCESS"

_run = os.urandom(8).hex()


@dataclass(frozen=True)
class LaunchStore:
    plan: LaunchConfig
    address: str
    port: int
    prefix: str
    link: StoreConnection
    monitor: Monitor
    trace: str | None

    def variables(self, rank: int, restart_count: int = 0) -> dict[str, str]:
        plan = self.plan
        values: dict[str, object] = {
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
            "RANK": rank,
            "WORLD_SIZE": plan.world_size,
            "LOCAL_RANK": rank - plan.ranks[0],
            "LOCAL_WORLD_SIZE": len(plan.devices),
            "NODE_RANK": plan.node_rank,
            link.LAUNCHER_STORE: f"{self.port}:{self.prefix}",
            RESTART_COUNT: restart_count,
            RANK_PROCESS: "",
        }
        if plan.num_nodes == 1:
            values.update(loopback_interfaces())
            if self.trace is not None:
                values.update({trace_file.TRACE: self.trace, trace_file.RUN: f"{_run}:{self.prefix}"})
        return {name: str(value) for name, value in values.items()}

    def summarise_trace(self) -> None:
        if self.trace is not None and self.plan.num_nodes == 1:
            trace_file.TraceFile(self.trace, _run, self.prefix).summarise()


def check_variables(plan: LaunchConfig) -> None:
    """Raise here, before any process starts, what would otherwise fail on every rank."""
    wants_shared_memory()
    object_limit()
    trace_file.trace_path()
    _port(plan)
    if plan.num_nodes > 1 and (
        unset := [n for n in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if not read_variable(n)]
    ):
        raise UsageError(
            f"num_nodes={plan.num_nodes} needs {', '.join(unset)}. On every node set MASTER_ADDR to the address of "
            "node 0, MASTER_PORT to a free port there, and NODE_RANK to the node's own number."
        )


def _port(plan: LaunchConfig) -> int:
    # In a program that a rank has started, the port is that rank's.
    value = None if read_variable(RANK_PROCESS) else read_variable("MASTER_PORT")
    return 0 if value is None else read_integer("MASTER_PORT", value, 0 if plan.num_nodes == 1 else 1, 65535)


@contextlib.contextmanager
def open_launch_store(plan: LaunchConfig) -> Iterator[LaunchStore]:
    port = _port(plan)
    with contextlib.ExitStack() as stack:
        if plan.num_nodes == 1:
            # Binding to port 0 and handing the socket over leaves no moment at which another launch could take it.
            listener = link.listen(LOOPBACK, port)
            address, port, prefix = LOOPBACK, listener.getsockname()[1], os.urandom(8).hex()
            connection = StoreConnection(
                dist.PrefixStore(prefix, link.serve(listener, address, plan.timeout)), True, True
            )
        else:
            address, prefix = (read_variable("MASTER_ADDR") or "").strip("[]"), nodes.PREFIX
            if plan.node_rank == 0:
                stack.callback(StoreConnection(nodes.serve_nodes(plan, address, port)).close)
            connection = nodes.meet_nodes(plan, address, port)
        stack.callback(connection.close)
        monitor = Monitor(connection, None, plan.world_size)
        stack.callback(monitor.stop)
        if plan.num_nodes > 1:
            stack.callback(nodes.check_out, plan, monitor)
        yield LaunchStore(plan, address, port, prefix, connection, monitor, trace_file.trace_path())
