"""The store that a launcher serves to its ranks, and the variables that tell them where it is."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from fabricore.collectives import link
from fabricore.collectives.link import Link
from fabricore.collectives.monitor import Monitor
from fabricore.collectives.options import read_variable
from fabricore.collectives.rendezvous import loopback_interfaces, read_integer

LOOPBACK = "127.0.0.1"
RESTART_COUNT = "FABRICORE_RESTART_COUNT"


@dataclass(frozen=True)
class Plan:
    """The ranks that this caller starts."""

    devices: tuple[torch.device, ...]
    num_nodes: int
    node_rank: int
    timeout: float
    max_restarts: int

    @property
    def world_size(self) -> int:
        return len(self.devices) * self.num_nodes

    @property
    def ranks(self) -> range:
        return range(self.node_rank * len(self.devices), (self.node_rank + 1) * len(self.devices))


@dataclass(frozen=True)
class Venue:
    plan: Plan
    address: str
    port: int
    prefix: str
    link: Link
    monitor: Monitor

    def variables(self, rank: int, restart_count: int = 0) -> dict[str, str]:
        plan = self.plan
        values = {
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
            "RANK": rank,
            "WORLD_SIZE": plan.world_size,
            "LOCAL_RANK": rank - plan.ranks[0],
            "LOCAL_WORLD_SIZE": len(plan.devices),
            "NODE_RANK": plan.node_rank,
            link.LAUNCHER_STORE: f"{self.port}:{self.prefix}",
            RESTART_COUNT: restart_count,
        }
        if plan.num_nodes == 1:
            values.update({name: value for name, value in loopback_interfaces().items() if not read_variable(name)})
        return {name: str(value) for name, value in values.items()}


@contextlib.contextmanager
def open_venue(plan: Plan) -> Iterator[Venue]:
    # Binding to port 0 and handing the socket over leaves no moment at which another launch could take the port.
    listener = link.listen(LOOPBACK, read_integer("MASTER_PORT", read_variable("MASTER_PORT") or 0, 0, 65535))
    port, prefix = listener.getsockname()[1], os.urandom(8).hex()
    store_link = Link(dist.PrefixStore(prefix, link.serve(listener, LOOPBACK, plan.timeout)), True, True)
    with contextlib.closing(store_link):
        monitor = Monitor(store_link, None, plan.world_size)
        try:
            yield Venue(plan, LOOPBACK, port, prefix, store_link, monitor)
        finally:
            monitor.stop()
